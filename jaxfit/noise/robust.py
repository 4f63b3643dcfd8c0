"""Robust losses, defined as SciPy defines them: the cost is scale²·rho((residual/scale)²)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit.solver import levenberg_marquardt as lm
from jaxfit.solver.levenberg_marquardt import refit_until_settled
from jaxfit.solver.points import Points, Summary
from jaxfit.solver.problem import Predict, Problem, Squares, Terms
from jaxfit.solver.scale import count, readings_of, robust_scale
from jaxfit.status import Status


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


def fit_and_rescale(
    problem: Problem, summary: Summary, make_task: Callable, state: lm.State, stragglers: Array
) -> tuple[lm.State, Problem]:
    """Alternate a robust fit with taking the loss's scale from its residuals."""
    objective, groups = problem.setup.objective, problem.groups
    assert isinstance(objective, Robust)
    magnitude = make_task(problem, summary, state.status).magnitude  # a fill value cannot swell it
    typical = jnp.sqrt(magnitude / jnp.maximum(summary.n_points, 1))
    smallest = 1e3 * jnp.finfo(typical.dtype).eps * jnp.where(typical > 0, typical, 1)
    smallest = groups.largest(
        jnp.where(state.status == lm.RUNNING, smallest, jnp.finfo(typical.dtype).tiny)
    )
    readings = readings_of(problem)

    def scale_at(state: lm.State) -> Array:
        misfit = problem.with_own(smallest).terms(state.params).misfit
        counted = (problem.points.weight > 0) & (state.status < Status.NONFINITE)
        parameters = count(counted, groups) - make_task(problem, summary, state.status).dof
        counted &= jnp.isfinite(misfit)
        spread = robust_scale(misfit, counted, readings, groups, parameters, interpolates=True)
        return jnp.fmax(LOSSES[objective.loss].tuning * spread, smallest)

    def refit(state: lm.State, weighting: tuple[Array, Array], stragglers: Array) -> tuple:
        scale, rounds = weighting
        state = lm.minimize(
            make_task(problem.with_own(scale), summary, state.status), state, stragglers
        )
        revised = scale_at(state)
        changed = (jnp.abs(revised - scale) > 1e-5 * scale) & (rounds < 50)
        return state, (jnp.where(changed, revised, scale), rounds + 1), changed, state.params

    weighting = scale_at(state), jnp.zeros_like(state.status)
    state, (scale, _) = refit_until_settled(refit, state, weighting, stragglers)
    return state, problem.with_own(scale)
