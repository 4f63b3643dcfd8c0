"""The normal equations JᵀJ·step = Jᵀr: forming them from the points, and solving them.

J is the ``(N, P)`` Jacobian of the weighted model and r holds the weighted residuals, so that the
step minimises |r − J·step|². A CPU need not store J: each point adds its row's products to
[J r]ᵀ[J r], which holds JᵀJ, Jᵀr and the cost rᵀr together. ``linalg`` has the QR factor that takes
their place where they are ill-conditioned, and the elimination for many or shared parameters.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.routines import in_routine, stack
from jaxfit._backend.sums import SUM, Tiling, add_up, fold, stored_rows
from jaxfit.solver.groups import Groups
from jaxfit.solver.points import Points

# Beyond this many parameters, code that is written out entry by entry compiles too slowly.
WIDE = 8
RANK_TOLERANCE = 500  # rounding errors, within which a pivot counts as zero


class NormalEquations(NamedTuple):
    """``[J r]ᵀ[J r]``, shaped ``(P + 1, P + 1, C)``."""

    matrix: Array

    def squares(self) -> Array:
        """The squared norm of each column of [J r]."""
        return diagonal(self.matrix)

    def including(self, rows: Array) -> "NormalEquations":
        """The equations once further ``(K, P + 1, C)`` rows of [J r] are added."""
        return NormalEquations(self.matrix + matmul(rows.swapaxes(0, 1), rows))

    def products(self, matrix: Array, column: Array | int) -> Array:
        """The inner products of one column of [J r] with all, from a partly eliminated matrix."""
        return lax.dynamic_index_in_dim(matrix, column, 0, keepdims=False)

    def damped(self, damping: Array) -> Array:
        """The matrix with JᵀJ + diag(damping) in the place of JᵀJ."""
        return self.matrix + on_diagonal(damping, len(self.matrix))

    def predicted_reduction(self, step: Array) -> Array:
        """|r|² − |r − J·step|² = stepᵀ·(2·Jᵀr − JᵀJ·step): the predicted fall in the cost."""
        curvature = add_up(self.matrix[:-1, :-1] * step, axis=1)
        return add_up(step * (2 * self.matrix[-1, :-1] - curvature))

    def resolution(self) -> float:
        """The share of a column's squared norm below which what is left of it is rounding."""
        return RANK_TOLERANCE * float(jnp.finfo(self.matrix.dtype).eps)


def sum_products(
    linearize: Callable[[Points], tuple[Array, list, Array]],
    parameters: int,
    points: Points,
    count: Array,
    tiling: Tiling,
    *,
    cost_is_squares: bool,
    stored: bool,
) -> tuple[Array, Array, NormalEquations]:
    """Form [J r]ᵀ[J r] = Σ rowᵀ·row over the first ``count`` points, an entry at a time.

    ``linearize(tile)`` gives each point's cost, its rows of [J r] as lists of entries, and a probe
    that is finite if its derivatives were. The results are the sums of those three. Rows that cost
    much to work out are ``stored`` between the two steps, on a device where that is faster.
    """
    size = parameters + 1
    pairs = [(i, j) for i in range(size) for j in range(i + 1)]  # the matrix is symmetric

    def products(tile: Points) -> list[Array]:
        cost, rows, probe = linearize(tile)
        if stored:
            rows, probe = stored_rows(rows, probe, tiling)
        entries = [reduce(lax.add, [row[i] * row[j] for row in rows]) for i, j in pairs]
        return [*entries, probe] if cost_is_squares else [*entries, probe, cost]

    sums = fold(products, [SUM] * (len(pairs) + 2 - cost_is_squares), points, count, tiling)
    entries = [sums[pairs.index((max(i, j), min(i, j)))] for i, j in np.ndindex(size, size)]
    cost = entries[-1] if cost_is_squares else sums[-1]
    return cost, sums[len(pairs)], NormalEquations(stack(entries).reshape(size, size, -1))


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


def on_diagonal(values: Array, size: int) -> Array:
    """``(size, size, C)`` matrices with these values down the start of their diagonals."""
    padded = jnp.pad(values, ((0, size - len(values)), (0, 0)))
    return jnp.where(jnp.eye(size, dtype=bool)[:, :, None], padded, 0)


class Cholesky(NamedTuple):
    """JᵀJ + damping = Uᵀ·D·U, with the pivots in D and the multipliers above U's unit diagonal.

    This is ``linalg.eliminate`` for a few parameters, with every loop written out. As straight-line
    arithmetic on whole lanes it is fifteen times as fast, but its compile time grows with P³.
    """

    multipliers: dict[tuple[int, int], Array]
    inverse_pivots: list[Array]  # zero for a direction that is held or singular
    step: Array

    @classmethod
    def solve(
        cls, matrix: Array, floor: Array, damping: Array | None, shift: Array | None
    ) -> "Cholesky":
        """Factorise and solve. A parameter whose pivot is at its ``floor`` moves by ``shift``."""
        size = len(floor)
        left = {(i, j): matrix[i, j] for j in range(size + 1) for i in range(min(j + 1, size))}
        for i in range(size):
            if shift is not None:
                left[i, size] -= sum(matrix[i, j] * shift[j] for j in range(size))
            if damping is not None:
                left[i, i] += damping[i]
        multipliers, inverse_pivots = {}, []
        for k in range(size):
            inverse_pivots.append(jnp.where(left[k, k] > floor[k], 1 / left[k, k], 0))
            for j in range(k + 1, size + 1):
                multipliers[k, j] = left[k, j] * inverse_pivots[k]
                for i in range(k + 1, min(j + 1, size)):
                    left[i, j] -= left[k, i] * multipliers[k, j]
        step = _back_substitute(multipliers, [multipliers.pop((k, size)) for k in range(size)])
        return cls(multipliers, inverse_pivots, step if shift is None else step + shift)

    def apply(self, vector: Array, groups: Groups) -> Array:
        """The inverse times a vector, by forward and back substitution."""
        along: list[Array] = []
        for k in range(len(vector)):
            along.append(vector[k] - sum(self.multipliers[i, k] * along[i] for i in range(k)))
        return _back_substitute(
            self.multipliers, [a * p for a, p in zip(along, self.inverse_pivots, strict=True)]
        )


def _back_substitute(multipliers: dict, values: list[Array]) -> Array:
    for k in reversed(range(len(values))):
        for j in range(k + 1, len(values)):
            values[k] = values[k] - multipliers[k, j] * values[j]
    return stack(values)
