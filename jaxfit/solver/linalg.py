"""The linearised problem min |r - J step|², as normal equations or as a QR factor.

Both forms are solved by one elimination, which makes each column of [J r] orthogonal to the
earlier ones. On the Gram matrix that is Cholesky's method; on rows it is modified Gram-Schmidt,
which does not square the condition number. A shared parameter comes last and has its inner
products added over the group, which is the Schur complement of the curves' own blocks.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend.routines import numbers, once
from jaxfit._backend.sums import add_up
from jaxfit.solver.groups import Groups
from jaxfit.solver.normal_equations import (
    RANK_TOLERANCE,
    WIDE,
    Cholesky,
    NormalEquations,
    matmul,
    on_diagonal,
)


class QRFactor(NamedTuple):
    """The R of ``[J r] = QR``, shaped ``(P + 1, P + 1, C)``."""

    matrix: Array

    def squares(self) -> Array:
        """The squared norm of each column of [J r]."""
        return add_up(self.matrix**2)

    def products(self, matrix: Array, column: Array | int) -> Array:
        """The inner products of one column with every column, for a ``matrix`` of this form."""
        return add_up(lax.dynamic_index_in_dim(matrix, column, 1) * matrix)

    def damped(self, damping: Array) -> Array:
        """The matrix with rows below it that add ``damping`` to the diagonal of JᵀJ."""
        return jnp.concatenate([self.matrix, on_diagonal(jnp.sqrt(damping), len(self.matrix))[:-1]])

    def predicted_reduction(self, step: Array) -> Array:
        """|r|² − |r − J·step|²."""
        change = add_up(self.matrix[:, :-1] * step, axis=1)
        return add_up(change * (2 * self.matrix[:, -1] - change))

    def resolution(self) -> float:
        """The share of a column's squared norm below which what is left of it is rounding."""
        return (RANK_TOLERANCE * float(jnp.finfo(self.matrix.dtype).eps)) ** 2

    def including(self, rows: Array) -> "QRFactor":
        """The factor once further ``(K, P + 1, C)`` rows are added."""

        def remove(column: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            rows, factor = carry
            products = jnp.where(numbers(factor) >= column, self.products(rows, column), 0)
            row = jnp.where(products[column] == 0, 0, products * lax.rsqrt(products[column]))
            return _subtract(
                rows, column, products, products[column] > 0
            ), lax.dynamic_update_index_in_dim(factor, row, column, 0)

        start = jnp.concatenate([self.matrix, rows]), jnp.zeros_like(self.matrix)
        return QRFactor(lax.fori_loop(0, len(self.matrix), remove, start)[1])


System = NormalEquations | QRFactor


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
        """``(P, P, C)``: the inverse itself, over the directions that have weight."""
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
    if isinstance(system, QRFactor) or groups.shared or len(held) > WIDE:
        return eliminate(system, groups, held, damping, shift)
    return Cholesky.solve(system.matrix, _floor(system, groups, held), damping, shift)


def eliminate(
    system: System,
    groups: Groups,
    held: Array,
    damping: Array | None = None,
    shift: Array | None = None,
) -> Factors:
    """Solve (JᵀJ + diag(damping))·step = Jᵀr for the parameters that are not ``held``.

    Those move by ``shift``. All three are ``(P, C)``.
    """
    count = len(held)
    floor = _floor(system, groups, held)
    matrix = system.matrix if damping is None else system.damped(groups.split(damping))
    # The identity rides along below the matrix and records what is done to the columns.
    stacked = jnp.concatenate([matrix, on_diagonal(jnp.ones_like(floor), count + 1)[:-1]])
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
