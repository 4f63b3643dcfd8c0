"""Gaussian noise whose variance is fitted together with the model, by maximum likelihood."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy from scipy import special

from jaxfit.data.curves import Curves
from jaxfit.noise.base import Estimate, Prediction, Sample
from jaxfit.noise.errors_in_x import Ellipse, ErrorsInX, sigma_of
from jaxfit.noise.gaussian import LOG_2PI, Gaussian
from jaxfit.solver.objective import NoiseParameter, Predict, Terms
from jaxfit.solver.points import Points, Summary
from jaxfit.solver.problem import Problem

_FEWEST_DOF = 4  # below this Satterthwaite's approximation gives absurd widths


@dataclass(frozen=True)
class Scatter(Gaussian):
    """An unknown variance is added to each point's: the cost is Σ miss²/V + ln V.

    With errors in x, the miss and V are those from the tangent, as in ``ErrorsInX``.
    """

    weighted: bool  # whether the points have a sigma of their own
    straight: bool = False  # as in ErrorsInX

    parameters = (NoiseParameter("scatter", squared=True),)
    misfit_name = "residual / σ"
    quadratic = False
    cost_is_squares = False

    def variance(self, own: Any, given: Any) -> Any:
        """V, for the fitted variance and a point's own sigma², which is 1 if it has none."""
        return own + self.weighted * given

    def faults(self, columns: dict[str, Any]) -> dict[str, Any]:
        return ErrorsInX().faults(columns) if "x_sigma" in columns else {}

    def size(self, point: Points) -> Array:
        return jnp.zeros_like(point.y)  # unknown, and the row of ln V leaves no fit exact

    def locate(self, predict: Predict, own: Sequence[Array], point: Points) -> Points:
        if "x_sigma" not in point.extra:
            return point
        shift = Ellipse.around(point, predict, own[0]).nearest(self.straight)
        return point._replace(extra={**point.extra, "shift": shift})

    def outputs(self, predict: Predict, own: Sequence[Array], point: Points) -> list[Array]:
        if "x_sigma" not in point.extra:
            return [predict(point.x) - point.y, self.variance(own[0], sigma_of(point) ** 2)]
        ellipse = Ellipse.around(point, predict, own[0])
        # ln V is not stationary at the nearest point. A Newton step from it goes nowhere, but has
        # the derivative of that point with respect to the parameters.
        shift = point.extra["shift"]
        slope, curvature = jax.value_and_grad(jax.grad(ellipse.distance))(shift)
        miss, variance, _ = ellipse.tangent(shift - slope / curvature)
        return [-miss, variance]

    def terms(self, outputs: Sequence[Array], point: Points) -> Terms:
        """Fisher scoring: the information on the miss is 1/V, and that on V is 1/2V²."""
        excess, variance = outputs
        counted = (point.weight > 0).astype(variance.dtype)
        factor = counted * jax.lax.rsqrt(jnp.where(point.weight > 0, variance, 1))
        misfit = -excess * factor
        cost = misfit**2 + jnp.where(point.weight > 0, jnp.log(variance), 0)
        spread = (misfit**2 - counted) * 0.5**0.5, factor**2 * 0.5**0.5
        return Terms(cost, misfit, [(misfit, factor), spread])

    def with_starts(self, problem: Problem, summary: Summary) -> Problem:
        """Begin with all of the residuals' variance."""
        parameters, values = problem.setup.parameters, problem.values
        plain = replace(problem, setup=problem.setup.least_squares(()), values=values[:-1])
        misses = plain.weighted(self._first_weights(problem.points)).terms(values[:0])
        variance = jnp.nan_to_num(misses.cost.sum(0) / summary.n_points, posinf=1)
        if parameters.n_model in parameters.shared:
            variance = problem.groups.largest(variance)
        return problem.with_own(jnp.where(problem.own[0] >= 0, problem.own[0], variance))

    def _first_weights(self, points: Points) -> Array:
        return (points.weight > 0).astype(points.y.dtype)

    @property
    def description(self) -> str:
        return "maximum likelihood with intrinsic scatter"

    @property
    def uses_students_t(self) -> bool:
        return True

    def for_model(self, straight: bool) -> Self:
        return replace(self, straight=straight)

    def log_likelihood(self, sample: Sample) -> np.ndarray:
        return -(sample.cost + sample.n_points * LOG_2PI) / 2

    def simulate(
        self, sample: Sample, count: int, random: np.random.Generator
    ) -> dict[str, np.ndarray]:
        shape, drawn = (count, len(sample.mean)), {"y": sample.mean}
        if self.weighted:
            errors = ErrorsInX() if "x_sigma" in sample.columns else Gaussian()
            drawn = errors.simulate(sample, count, random)
        scatter = sample.each(np.sqrt(self._estimate(sample).value))
        return drawn | {"y": drawn["y"] + scatter * random.standard_normal(shape)}

    def understatement(self, sample: Sample) -> np.ndarray | float:
        """A maximum-likelihood variance ignores the degrees of freedom that the mean has used."""
        if not self._estimate(sample).free:
            return 1.0
        return np.sqrt(np.maximum(sample.n_points, 1) / np.maximum(sample.solution.dof + 1, 1))

    def settings_of(self, curves: Curves) -> np.ndarray:
        return super().settings_of(curves) * self.weighted

    def prediction(self, sample: Sample, tail: float) -> Prediction:
        """The scatter's bias is removed, and its doubt allowed for by Satterthwaite's dof.

        Both are the same amounts at every point, so they matter most where sigma is smallest.
        """
        own, dof = self._estimate(sample), sample.solution.dof
        reach, inflation = self.critical_value(tail, dof), np.square(self.understatement(sample))
        # The variance of the points that decide the scatter: Var(scatter²) = 2 / Σ V⁻².
        typical = own.error * np.sqrt(own.n_points / 2)
        with np.errstate(all="ignore"):
            bias = np.fmax(typical * (inflation - 1), _lift(own.value, own.error))

        def limits(mean: np.ndarray, given: np.ndarray, curve: np.ndarray) -> list[np.ndarray]:
            variance, steps = given + own.value[curve], reach[curve]
            if own.free:
                variance += bias[curve]
                effective = dof[curve] * (variance / (typical * inflation)[curve]) ** 2
                effective = np.fmax(effective, np.fmin(dof[curve], _FEWEST_DOF))
                steps = np.where(dof[curve] > 0, -special.stdtrit(effective, tail), np.inf)
            return [mean + sign * steps * np.sqrt(variance) for sign in (-1, 1)]

        return limits

    def chi2_is_testable(self, sample: Sample) -> np.ndarray | bool:
        return not self._estimate(sample).free

    def r_squared(self, cost: np.ndarray, flat: np.ndarray, n_points: np.ndarray) -> np.ndarray:
        """1 − (L₀/L)^(2/n), which for equal variances is the usual R²."""
        return -np.expm1((cost - flat) / n_points)

    def _estimate(self, sample: Sample) -> Estimate:
        return sample.own(self.parameters[0].name)


def _lift(estimate: np.ndarray, error: np.ndarray) -> np.ndarray:
    """How far a normal's mean rises when it is cut off at zero, as a variance must be.

    A scatter that the data can hardly see is often estimated as zero, though it need not be.
    """
    z = estimate / error
    return error * np.exp(-(z**2) / 2) / (np.sqrt(2 * np.pi) * special.ndtr(z))
