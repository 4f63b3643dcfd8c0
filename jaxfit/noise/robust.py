"""Robust losses, defined as SciPy defines them: the cost is scale²·rho((residual/scale)²)."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.routines import once
from jaxfit._backend.sums import add_up
from jaxfit.noise.base import Noise, Prediction, Sample
from jaxfit.noise.gaussian import normal_limits
from jaxfit.solver import levenberg_marquardt as lm
from jaxfit.solver.covariance import Solution
from jaxfit.solver.groups import Groups
from jaxfit.solver.linalg import Factors, eliminate
from jaxfit.solver.normal_equations import NormalEquations, matmul
from jaxfit.solver.objective import MakeTask, NoiseParameter, Predict, Terms
from jaxfit.solver.points import Points, Summary
from jaxfit.solver.problem import Problem
from jaxfit.solver.scale import Readings, count, readings_of, robust_scale
from jaxfit.status import Status

_LEAST_CURVATURE = 0.2  # as a share of the slope
_SCALE_TOLERANCE = 1e-5  # the relative change at which a scale has settled
_SCALE_ROUNDS = 50
_ONE_SIGMA = 0.6827  # the share of Gaussian residuals that are within it
_MEDIAN_WORTH = 0.5  # of the degrees of freedom, for a scale that comes from a median
_FEWEST_DOF = 3  # to which that may lower them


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
class Robust(Noise):
    """A loss applied to the residuals of another noise model: an M-estimate."""

    loss: str
    inner: Noise
    estimates_scale: bool  # whether the scale follows the residuals, or is given

    parameters = (NoiseParameter("loss_scale", setting=True),)
    fewest_to_simulate = 15  # random signs on fewer residuals vary too little

    def faults(self, columns: dict[str, Any]) -> dict[str, Any]:
        return self.inner.faults(columns)

    def size(self, point: Points) -> Array:
        return self.inner.size(point)

    def locate(self, predict: Predict, own: Sequence[Array], point: Points) -> Points:
        return self.inner.locate(predict, (), point)._replace(extra={"scale": own[0]})

    def terms(self, outputs: Sequence[Array], point: Points) -> Terms:
        _, residual, [(_, factor)] = self.inner.terms(outputs, point)
        cost, slope, curvature = self._shape(residual, point.extra["scale"])
        root = jnp.sqrt(_working_curvature(slope, curvature))
        row = jnp.where(root > 0, residual * slope / root, 0), factor * root
        return Terms(cost, residual, [row])

    def loss_weights(self, misfit: Array, own: Array) -> tuple[Array, Array]:
        return self._shape(misfit, own[0])[1:]

    def _shape(self, residual: Array, scale: Array) -> tuple[Array, Array, Array]:
        """The cost, then its slope and curvature as multiples of those of residual²."""
        z = (residual / scale) ** 2
        ones = jnp.ones_like(z)
        rho = LOSSES[self.loss].rho
        (cost, slope), (_, bend) = jax.jvp(lambda z: jax.jvp(rho, (z,), (ones,)), (z,), (ones,))
        return scale**2 * cost, slope, slope + 2 * z * bend

    def largest_variance(self, problem: Problem) -> Array:
        return jnp.where(self.absolute, 1, problem.own[0] ** 2)

    def minimize(
        self,
        problem: Problem,
        summary: Summary,
        make_task: MakeTask,
        state: lm.State,
        stragglers: Array,
    ) -> tuple[lm.State, Problem]:
        """If the scale is not given, alternate fitting with taking it from the residuals."""
        if not self.estimates_scale:
            return super().minimize(problem, summary, make_task, state, stragglers)
        groups, readings = problem.groups, readings_of(problem)
        smallest = _smallest_scale(make_task(problem, summary, state.status), summary, state)

        def scale_at(state: lm.State) -> Array:
            misfit = problem.with_own(smallest).terms(state.params).misfit
            counted = (problem.points.weight > 0) & (state.status < Status.NONFINITE)
            parameters = count(counted, groups) - make_task(problem, summary, state.status).dof
            counted &= jnp.isfinite(misfit)
            return jnp.fmax(self._scale(misfit, counted, readings, groups, parameters), smallest)

        def refit(state: lm.State, weighting: tuple[Array, Array], stragglers: Array) -> tuple:
            scale, rounds = weighting
            task = make_task(problem.with_own(scale), summary, state.status)
            state = lm.minimize(task, state, stragglers)
            revised = scale_at(state)
            changed = jnp.abs(revised - scale) > _SCALE_TOLERANCE * scale
            changed &= rounds < _SCALE_ROUNDS
            return state, (jnp.where(changed, revised, scale), rounds + 1), changed, state.params

        weighting = scale_at(state), jnp.zeros_like(state.status)
        state, (scale, _) = lm.refit_until_settled(refit, state, weighting, stragglers)
        return state, problem.with_own(scale)

    def _scale(
        self, misfit: Array, counted: Array, readings: Readings, groups: Groups, parameters: Array
    ) -> Array:
        spread = robust_scale(misfit, counted, readings, groups, parameters, interpolates=True)
        return LOSSES[self.loss].tuning * spread

    def score(self, solution: Solution) -> np.ndarray:
        """Costs at different scales cannot be compared, so then the smaller scale wins."""
        return solution.noise_settings[0] if self.estimates_scale else solution.cost

    def covariance(self, problem: Problem, params: Array, factors: Factors) -> tuple[Array, Array]:
        """The sandwich H⁻¹·Σv·jjᵀ·H⁻¹, and the dispersion that goes with the cost.

        With v = ψ² it would be too small for few points, as the fit follows each by its leverage h.
        The jackknife's v = ψ²/(1 − h)² is ψ² + 2hψ² to first order. Here that second ψ² is the mean
        over the degrees of freedom, which is steadier, and serves even a point that is fitted
        exactly. It is worked out in the basis that makes J orthonormal, where nothing is
        ill-conditioned.
        """
        groups, counted = problem.groups, problem.points.weight > 0
        misfit = once(jnp.where(counted, problem.terms(params).misfit, 0))  # NaN if the fit failed
        slope, curvature = self.loss_weights(misfit, problem.own)
        working = _working_curvature(slope, curvature)
        along = jnp.where(counted[:, None], factors.project(problem.rows(params)[:, :-1]), 0)

        def moment(weight: Array) -> Array:
            weight = once(jnp.where(working > 0, weight / working, 0))
            return matmul(along.swapaxes(0, 1), along * weight[:, None])

        leverage, squares = once((add_up(along**2, axis=1), (slope * misfit) ** 2))
        n = groups.total(counted.sum(0, dtype=misfit.dtype))
        rank = once(jnp.round(groups.total(leverage.sum(0))))
        pooled = once(groups.total(squares.sum(0)) / (n - rank))
        # Huber's correction K for few points, as statsmodels' RLM has it.
        mean, second = (groups.total((counted * curvature**k).sum(0)) / n for k in (1, 2))
        dispersion = (1 + rank / n * (second / mean**2 - 1)) ** 2 * pooled / mean

        hessian, meat = moment(curvature), moment(squares + 2 * leverage * pooled)
        if problem.setup.parameters.penalised:  # a prior is a point whose variance is known
            rows = factors.project(problem.penalty_rows(params)[:, :-1])
            prior = once(matmul(rows.swapaxes(0, 1), jnp.where(counted.any(0), rows, 0)))
            hessian, meat = hessian + prior, meat + prior * jnp.where(self.absolute, 1, dispersion)
        bread = NormalEquations(jnp.pad(hessian, ((0, 1), (0, 1), (0, 0))))
        exact = eliminate(bread, groups, factors.weights == 0)
        lever = exact.basis * exact.weights
        meat = matmul(lever.swapaxes(0, 1), matmul(meat, lever))
        if shared := groups.shared:
            meat = meat.at[-shared:, -shared:].set(groups.total(meat[-shared:, -shared:]))
        back = matmul(factors.basis * jnp.sqrt(factors.weights), exact.basis)
        cov = matmul(back, matmul(meat, back.swapaxes(0, 1)))
        lost = groups.anywhere(((exact.weights == 0) & (factors.weights > 0)).any(0))
        return jnp.where(lost, jnp.inf, cov), dispersion

    @property
    def description(self) -> str:
        return f"{self.loss} loss, sandwich errors"

    @property
    def distribution(self) -> Hashable:
        return self.loss, self.inner.distribution

    @property
    def estimates_dispersion(self) -> bool:
        return True

    @property
    def settled(self) -> Self:
        return replace(self, estimates_scale=False)

    @property
    def without_loss(self) -> Noise:
        return self.inner

    def for_model(self, straight: bool) -> Self:
        return replace(self, inner=self.inner.for_model(straight))

    def log_likelihood(self, sample: Sample) -> np.ndarray:
        """A loss is not a likelihood."""
        return np.full_like(sample.solution.cost, np.nan)

    def simulate(
        self, sample: Sample, count: int, random: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """A loss describes no distribution, so each residual keeps its size, with a random sign."""
        signs = random.choice([-1.0, 1.0], (count, len(sample.mean)))
        return {"y": sample.mean + (sample.columns["y"] - sample.mean) * signs}

    def dispersion(self, sample: Sample) -> np.ndarray:
        if self.absolute:
            return np.ones_like(sample.solution.dispersion)
        with np.errstate(all="ignore"):
            return sample.robust_scale() ** 2 * sample.n_points / sample.solution.dof

    def prediction(self, sample: Sample, tail: float) -> Prediction:
        """For a new point that is not an outlier."""
        dof = sample.solution.dof
        dof = np.maximum(_MEDIAN_WORTH * dof, np.minimum(dof, _FEWEST_DOF))
        return normal_limits(self.critical_value(tail, dof) * np.sqrt(self.dispersion(sample)))

    def chi2_is_testable(self, sample: Sample) -> np.ndarray | bool:
        return self.absolute


@dataclass(frozen=True)
class Lorentzian(Robust):
    """The robust fit of ROUT: a Cauchy loss at the residuals' robust standard deviation, RSDR."""

    def _scale(
        self, misfit: Array, counted: Array, readings: Readings, groups: Groups, parameters: Array
    ) -> Array:
        """RSDR = P68·N/(N − K), for K parameters. A given sigma is only ever widened."""
        n = count(counted, groups)
        p68 = robust_scale(misfit, counted, readings, groups, parameters, False, _ONE_SIGMA)
        return jnp.maximum(p68 * n / jnp.maximum(n - parameters, 1), self.absolute).astype(
            p68.dtype
        )


def _working_curvature(slope: Array, curvature: Array) -> Array:
    """The true curvature vanishes or turns negative in the tails, where the slope stands in."""
    return jnp.maximum(curvature, _LEAST_CURVATURE * slope)


def _smallest_scale(task: lm.Task, summary: Summary, state: lm.State) -> Array:
    """A thousand times the rounding error of a typical y, which a fill value cannot inflate."""
    typical = jnp.sqrt(task.magnitude / jnp.maximum(summary.n_points, 1))
    limits = jnp.finfo(typical.dtype)
    smallest = 1e3 * limits.eps * jnp.where(typical > 0, typical, 1)
    return task.groups.largest(jnp.where(state.status == lm.RUNNING, smallest, limits.tiny))
