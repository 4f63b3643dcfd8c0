"""What is minimised: each objective maps a prediction to a cost, a slope and a curvature.

An objective names the ``outputs`` that depend on the parameters, usually just the model's value.
For each it gives a ``residual`` and a ``factor`` such that, with J the output's Jacobian, the cost
falls along 2·residual·factor·J and curves as 2·(factor·J)². That is a least-squares row, so one
solver serves them all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit._backend import jaxprs
from jaxfit.solver.points import Points
from jaxfit.solver.problem import Predict, Squares, Terms

_RANK_MARGIN = 8.0  # by this factor an eigenvalue must exceed its usual rounding error, √N·ε
_POWER_STEPS = 4
_EXACT_BITS = 15  # values that need no more, such as small whole numbers, were never rounded


@dataclass(frozen=True)
class Correlated(Squares):
    """Generalised least squares: squares of the residuals whitened by a full covariance."""

    pointwise = False
    flat_is_mean = False

    def prepare(self, points: Points, columns: dict[str, Any]) -> Points:
        def whitener(covariance: Array, keep: Array) -> Array:
            identity = jnp.eye(len(keep), dtype=covariance.dtype)
            both = jnp.outer(keep, keep)
            factor = jnp.linalg.cholesky(jnp.where(both, covariance, identity))
            inverse = jax.scipy.linalg.solve_triangular(factor, identity * keep, lower=True)
            least = _least_eigenvalue(inverse * jnp.linalg.norm(factor, axis=1))
            noise = _precision(jnp.where(both, covariance, 0)) * keep.sum(dtype=least.dtype) ** 0.5
            return jnp.where((least > _RANK_MARGIN * noise) | ~keep.any(), inverse, jnp.nan)

        curves = jnp.moveaxis(columns["y_cov"], -1, 0), points.weight.T > 0
        matrix = jnp.moveaxis(jaxprs.for_each(whitener, *curves), 0, -1)
        weight = jnp.diagonal(matrix).T
        return points._replace(weight=weight, extra={"whitener": matrix})

    def outputs(self, predict: Predict, own: Sequence[Array], point: Points) -> list[Array]:
        return [jnp.dot(point.extra["whitener"], predict(point.x) - point.y, precision="highest")]

    def terms(self, outputs: Sequence[Array], point: Points) -> Terms:
        return Terms(outputs[0] ** 2, -outputs[0], [(-outputs[0], jnp.ones_like(point.y))])


def _least_eigenvalue(whitener: Array) -> Array:
    """That of the correlation matrix with this whitener, by the power method on its inverse.

    The pivots of a factorisation do not tell: those of a singular matrix can all be far above ε.
    """
    vector = whitener[(whitener**2).sum(1).argmax()]
    for _ in range(_POWER_STEPS):
        white = jnp.dot(whitener, vector / jnp.linalg.norm(vector), precision="highest")
        vector = jnp.dot(white, whitener, precision="highest")
    return 1 / jnp.linalg.norm(vector)


def _precision(values: Array) -> Array:
    """The ε that the values were rounded to: float32's, if they fill its digits and no more."""

    def within(bits: int) -> Array:
        return (jax.lax.reduce_precision(values, 8, bits) == values).all()

    single = jnp.finfo(jnp.float32)
    rounded = within(single.nmant) & ~within(_EXACT_BITS)
    return jnp.where(rounded, single.eps, jnp.finfo(values.dtype).eps).astype(values.dtype)
