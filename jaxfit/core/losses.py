"""Robust losses, defined as SciPy defines them: the cost is scale²·rho((residual/scale)²)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit.core.objectives import Predict, Squares, Terms
from jaxfit.core.points import Points


class Loss(NamedTuple):
    rho: Callable[[Array], Array]
    tuning: float  # the scale, in standard deviations, that is 95% efficient for Gaussian noise


LOSSES = {
    "huber": Loss(lambda z: jnp.where(z <= 1, z, 2 * jnp.sqrt(jnp.maximum(z, 1)) - 1), 1.345),
    "soft_l1": Loss(lambda z: 2 * z / (jnp.sqrt(1 + z) + 1), 1.287),
    "cauchy": Loss(jnp.log1p, 2.385),
    "arctan": Loss(jnp.arctan, 2.571),
}


@dataclass(frozen=True)
class Robust(Squares):
    """A loss applied to the residuals of another objective. Its scale is a fixed parameter."""

    loss: str
    inner: Squares
    estimates_scale: bool
    nuisance = ("loss_scale",)
    quadratic = False
    cost_is_squares = False
    flat_is_mean = False

    def faults(self, columns: dict[str, Any]) -> dict[str, Any]:
        return self.inner.faults(columns)

    def locate(self, predict: Predict, own: Sequence[Array], point: Points) -> Points:
        return self.inner.locate(predict, (), point)._replace(extra={"scale": own[0]})

    def terms(self, outputs: Sequence[Array], point: Points) -> Terms:
        _, residual, [(_, factor)] = self.inner.terms(outputs, point)
        cost, slope, curvature = self.shape(residual, point.extra["scale"])
        root = jnp.sqrt(self.working_curvature(slope, curvature))
        return Terms(
            cost, residual, [(jnp.where(root > 0, residual * slope / root, 0), factor * root)]
        )

    def shape(self, residual: Array, scale: Array) -> tuple[Array, Array, Array]:
        """The cost, then its slope and curvature as multiples of those of residual²."""
        z = (residual / scale) ** 2
        ones = jnp.ones_like(z)
        rho = LOSSES[self.loss].rho
        (cost, slope), (_, bend) = jax.jvp(lambda z: jax.jvp(rho, (z,), (ones,)), (z,), (ones,))
        return scale**2 * cost, slope, slope + 2 * z * bend

    def working_curvature(self, slope: Array, curvature: Array) -> Array:
        """The true curvature vanishes or turns negative in the tails, where the slope stands in."""
        return jnp.maximum(curvature, 0.2 * slope)
