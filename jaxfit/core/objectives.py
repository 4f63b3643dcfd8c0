"""What is minimised: each objective maps a prediction to a cost, a slope and a curvature.

An objective names the ``outputs`` that depend on the parameters, usually just the model's value.
For each it gives a ``residual`` and a ``factor`` such that, with J the output's Jacobian, the cost
falls along 2·residual·factor·J and curves as 2·(factor·J)². That is a least-squares row, so one
solver serves them all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit.core import lapack
from jaxfit.core.points import Points

Predict = Callable[[Any], Array]


class Terms(NamedTuple):
    cost: Array
    misfit: Array  # the signed residual in sigmas, which clipping and chi2 read
    rows: list[tuple[Array, Array]]  # a (residual, factor) for each output


@dataclass(frozen=True)
class Squares:
    """Weighted least squares, and the base of the other objectives."""

    domain: ClassVar[tuple[float, float]] = (-jnp.inf, jnp.inf)  # of the model's values
    pointwise: ClassVar[bool] = True
    quadratic: ClassVar[bool] = True  # in the model's values
    cost_is_squares: ClassVar[bool] = True  # of the rows' residuals
    flat_is_mean: ClassVar[bool] = True  # the best constant is the weighted mean
    nuisance: ClassVar[tuple[str, ...]] = ()  # parameters of its own, after the model's

    def faults(self, columns: dict[str, Any]) -> dict[str, Any]:
        """The points that this objective cannot use, by cause."""
        return {}

    def prepare(self, points: Points, columns: dict[str, Any]) -> Points:
        """Whatever is worked out once for a chunk."""
        return points

    def locate(self, predict: Predict, own: Sequence[Array], point: Points) -> Points:
        """Whatever is worked out once for a set of parameters, and is not differentiated."""
        return point

    def outputs(self, predict: Predict, own: Sequence[Array], point: Points) -> list[Array]:
        return [predict(point.x)]

    def terms(self, outputs: Sequence[Array], point: Points) -> Terms:
        residual = (point.y - outputs[0]) * point.weight
        return Terms(residual**2, residual, [(residual, point.weight)])


@dataclass(frozen=True)
class Correlated(Squares):
    """Generalised least squares: squares of the residuals whitened by a full covariance."""

    pointwise = False
    flat_is_mean = False

    def prepare(self, points: Points, columns: dict[str, Any]) -> Points:
        def whitener(covariance: Array, keep: Array) -> Array:
            identity = jnp.eye(len(keep), dtype=covariance.dtype)
            factor = jnp.linalg.cholesky(jnp.where(jnp.outer(keep, keep), covariance, identity))
            return jax.scipy.linalg.solve_triangular(factor, identity * keep, lower=True)

        curves = jnp.moveaxis(columns["y_cov"], -1, 0), points.weight.T > 0
        matrix = jnp.moveaxis(lapack.for_each(whitener, *curves), 0, -1)
        weight = jnp.diagonal(matrix).T
        return points._replace(weight=weight, extra={"whitener": matrix})

    def outputs(self, predict: Predict, own: Sequence[Array], point: Points) -> list[Array]:
        return [jnp.dot(point.extra["whitener"], predict(point.x) - point.y, precision="highest")]

    def terms(self, outputs: Sequence[Array], point: Points) -> Terms:
        return Terms(outputs[0] ** 2, -outputs[0], [(-outputs[0], jnp.ones_like(point.y))])
