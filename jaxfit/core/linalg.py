"""The linearised problem min |r - J step|², as normal equations or as a QR factor.

Both forms are solved by one elimination, which makes each column of [J r] orthogonal to the
earlier ones. On the Gram matrix that is Cholesky's method; on rows it is modified Gram-Schmidt,
which does not square the condition number. A shared parameter comes last and has its inner
products added over the group, which is the Schur complement of the curves' own blocks.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxfit.core.cholesky import Cholesky
from jaxfit.core.groups import Groups
from jaxfit.core.routines import in_routine, once
from jaxfit.core.rows import numbers
from jaxfit.core.sums import add_up

# Beyond this many parameters, code that is written out entry by entry compiles too slowly.
WIDE = 8


class Normal(NamedTuple):
    """``[J r]ᵀ[J r]``, shaped ``(P + 1, P + 1, C)``."""

    matrix: Array

    def squares(self) -> Array:
        """The squared norm of each column of [J r]."""
        return diagonal(self.matrix)

    def products(self, matrix: Array, column: Array | int) -> Array:
        return lax.dynamic_index_in_dim(matrix, column, 0, keepdims=False)

    def damped(self, damping: Array) -> Array:
        return self.matrix + _on_diagonal(damping, len(self.matrix))

    def gain(self, step: Array) -> Array:
        """|r|² - |r - J step|²."""
        curvature = add_up(self.matrix[:-1, :-1] * step, axis=1)
        return add_up(step * (2 * self.matrix[-1, :-1] - curvature))

    def resolution(self) -> float:
        """The share of a column's squared norm below which what is left of it is rounding."""
        return 500 * float(jnp.finfo(self.matrix.dtype).eps)


class Triangle(NamedTuple):
    """The R of ``[J r] = QR``, shaped ``(P + 1, P + 1, C)``."""

    matrix: Array

    def squares(self) -> Array:
        return add_up(self.matrix**2)

    def products(self, matrix: Array, column: Array | int) -> Array:
        return add_up(lax.dynamic_index_in_dim(matrix, column, 1) * matrix)

    def damped(self, damping: Array) -> Array:
        return jnp.concatenate(
            [self.matrix, _on_diagonal(jnp.sqrt(damping), len(self.matrix))[:-1]]
        )

    def gain(self, step: Array) -> Array:
        change = add_up(self.matrix[:, :-1] * step, axis=1)
        return add_up(change * (2 * self.matrix[:, -1] - change))

    def resolution(self) -> float:
        return (500 * float(jnp.finfo(self.matrix.dtype).eps)) ** 2

    def including(self, rows: Array) -> "Triangle":
        """The factor once further ``(K, P + 1, C)`` rows are added."""

        def remove(column: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            rows, factor = carry
            products = jnp.where(numbers(factor) >= column, self.products(rows, column), 0)
            row = jnp.where(products[column] == 0, 0, products * lax.rsqrt(products[column]))
            return _subtract(
                rows, column, products, products[column] > 0
            ), lax.dynamic_update_index_in_dim(factor, row, column, 0)

        start = jnp.concatenate([self.matrix, rows]), jnp.zeros_like(self.matrix)
        return Triangle(lax.fori_loop(0, len(self.matrix), remove, start)[1])


System = Normal | Triangle


class Factors(NamedTuple):
    """The outcome of an elimination: ``(JᵀJ + damping)⁻¹ = basis · diag(weights) · basisᵀ``."""

    step: Array  # (P, C): the solution
    basis: Array  # (P, P, C): column k combines the parameters into the k-th orthogonal direction
    weights: Array  # (P, C): one over that direction's curvature; zero if it is held or singular

    def apply(self, vector: Array, groups: Groups) -> Array:
        """The inverse times a vector."""
        along = groups.join(add_up(self.basis * groups.split(vector)[:, None]))
        return add_up(self.basis * (along * self.weights), axis=1)

    def project(self, rows: Array) -> Array:
        """``(N, P, C)`` rows of J in the basis that makes J orthonormal."""
        return matmul(*once((rows, self.basis * jnp.sqrt(self.weights))))

    def inverse(self) -> Array:
        return matmul(self.basis * self.weights, self.basis.swapaxes(0, 1))


def gradient(system: System, groups: Groups) -> Array:
    """Jᵀr: the direction in which the cost falls."""
    return groups.join(system.products(system.matrix, len(system.matrix) - 1)[:-1])


def solve(
    system: System,
    groups: Groups,
    held: Array,
    damping: Array | None = None,
    shift: Array | None = None,
) -> Factors | Cholesky:
    """``eliminate``, for callers that need only the step and the inverse's action."""
    if isinstance(system, Triangle) or groups.shared or len(held) > WIDE:
        return eliminate(system, groups, held, damping, shift)
    return Cholesky.solve(system.matrix, _floor(system, groups, held), damping, shift)


def eliminate(
    system: System,
    groups: Groups,
    held: Array,
    damping: Array | None = None,
    shift: Array | None = None,
) -> Factors:
    """Solve for the step of the parameters that are not ``held``. Those move by ``shift``."""
    count = len(held)
    floor = _floor(system, groups, held)
    matrix = system.matrix if damping is None else system.damped(groups.split(damping))
    # The identity rides along below the matrix and records what is done to the columns.
    stacked = jnp.concatenate([matrix, _on_diagonal(jnp.ones_like(floor), count + 1)[:-1]])
    if shift is not None:
        moved = add_up(stacked[:, :-1] * shift, axis=1)
        stacked -= jnp.where(numbers(system.matrix) == count, moved[:, None], 0)

    def remove(column: Array, carry: tuple[Array, Array], pool: Groups) -> tuple[Array, Array]:
        stacked, weights = carry
        products = pool.total(system.products(stacked[: len(matrix)], column))
        usable = products[column] > floor[column]
        weights = jnp.where((numbers(held) == column) & usable, 1 / products[column], weights)
        return _subtract(stacked, column, products, usable), weights

    carry, own = (stacked, jnp.zeros_like(floor)), count - groups.shared
    if own:
        carry = lax.fori_loop(0, own, lambda k, c: remove(k, c, Groups()), carry)
    if groups.shared:
        carry = lax.fori_loop(own, count, lambda k, c: remove(k, c, groups), carry)
    record = carry[0][len(matrix) :]
    return Factors(-record[:, -1], record[:, :-1], carry[1])


def diagonal(matrix: Array) -> Array:
    """Each lane's diagonal, as a slice: ``jnp.diagonal`` is a gather, and does not vectorise."""
    return matrix.reshape(-1, matrix.shape[-1])[:: len(matrix) + 1]


def matmul(left: Array, right: Array) -> Array:
    """A matrix product in each lane."""
    if len(right) <= 12:
        return add_up(left[:, :, None] * right, axis=1)
    if not in_routine() or right.shape[1] > 64 or right.shape[2] == 1:
        # On a GPU the default precision is TF32, which ruins normal equations.
        return jnp.einsum("ikc,kjc->ijc", left, right, precision=lax.Precision.HIGHEST)

    # A routine cannot call the library for it, and over many lanes a loop is faster anyway.
    def add_term(k: Array, total: Array) -> Array:
        return total + lax.dynamic_index_in_dim(left, k, 1) * lax.dynamic_index_in_dim(right, k, 0)

    return lax.fori_loop(0, len(right), add_term, jnp.zeros_like(left[:, :1] * right[0]))


def _floor(system: System, groups: Groups, held: Array) -> Array:
    """The pivot at or below which a parameter is left where it is."""
    return jnp.where(held, jnp.inf, system.resolution() * groups.join(system.squares()[:-1]))


def _subtract(matrix: Array, column: Array, products: Array, usable: Array) -> Array:
    """Take from each later column its projection on this one."""
    later = usable & (numbers(products) > column)
    shares = jnp.where(later, products * (1 / products[column]), 0)
    # With the column set aside first, the matrix is updated where it lies.
    along, shares = once((lax.dynamic_index_in_dim(matrix, column, 1), shares))
    return matrix - along * shares


def _on_diagonal(values: Array, size: int) -> Array:
    padded = jnp.pad(values, ((0, size - len(values)), (0, 0)))
    return jnp.where(jnp.eye(size, dtype=bool)[:, :, None], padded, 0)
