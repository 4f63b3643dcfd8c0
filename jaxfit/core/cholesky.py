"""The normal equations of a few parameters, solved with every loop written out.

This is ``linalg.eliminate`` for the common case. As straight-line arithmetic on whole lanes it is
fifteen times as fast, but its compile time grows with the cube of the number of parameters.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxfit.core.groups import Groups
from jaxfit.core.rows import stack


class Cholesky(NamedTuple):
    """JᵀJ + damping = Uᵀ·diag(1/pivots)·U, with ``shares`` above the unit diagonal of U."""

    shares: dict[tuple[int, int], Array]
    pivots: list[Array]  # inverted; zero for a direction that is held or singular
    step: Array

    @classmethod
    def solve(
        cls, matrix: Array, floor: Array, damping: Array | None, shift: Array | None
    ) -> "Cholesky":
        size = len(floor)
        left = {(i, j): matrix[i, j] for j in range(size + 1) for i in range(min(j + 1, size))}
        for i in range(size):
            if shift is not None:
                left[i, size] -= sum(matrix[i, j] * shift[j] for j in range(size))
            if damping is not None:
                left[i, i] += damping[i]
        shares, pivots = {}, []
        for k in range(size):
            pivots.append(jnp.where(left[k, k] > floor[k], 1 / left[k, k], 0))
            for j in range(k + 1, size + 1):
                shares[k, j] = left[k, j] * pivots[k]
                for i in range(k + 1, min(j + 1, size)):
                    left[i, j] -= left[k, i] * shares[k, j]
        step = _back_substitute(shares, [shares.pop((k, size)) for k in range(size)])
        return cls(shares, pivots, step if shift is None else step + shift)

    def apply(self, vector: Array, groups: Groups) -> Array:
        along: list[Array] = []
        for k in range(len(vector)):
            along.append(vector[k] - sum(self.shares[i, k] * along[i] for i in range(k)))
        return _back_substitute(
            self.shares, [a * p for a, p in zip(along, self.pivots, strict=True)]
        )


def _back_substitute(shares: dict, values: list[Array]) -> Array:
    for k in reversed(range(len(values))):
        for j in range(k + 1, len(values)):
            values[k] = values[k] - shares[k, j] * values[j]
    return stack(values)
