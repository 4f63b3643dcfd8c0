"""Upper and lower limits: points of which it is known only that they lie to one side of y.

With z = (y − model)/σ, a measurement costs z², an upper limit −2 ln Φ(z) and a lower limit
−2 ln Φ(−z). If σ is fitted too, that is the Tobit model.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr
lazy from scipy import special

from jaxfit.data.arrays import reduce_runs
from jaxfit.data.curves import Curves, compact
from jaxfit.noise.base import Noise, Prediction, Sample
from jaxfit.noise.errors_in_x import sigma_of
from jaxfit.noise.gaussian import LOG_2PI, Gaussian, normal_limits
from jaxfit.noise.scatter import Scatter
from jaxfit.solver.objective import LeastSquares, NoiseParameter, Objective, Predict, Terms
from jaxfit.solver.points import Points, without

LIMITS = "upper_limit", "lower_limit"


def limit_terms(z: Array) -> tuple[Array, Array, Array]:
    """The cost −2 ln Φ(z), and its row: a residual and a factor, for a change in z.

    With the inverse Mills ratio λ = φ(z)/Φ(z), the cost falls by 2λ and curves as 2λ·(z + λ).
    """
    log_share = log_ndtr(z)
    ratio = jnp.exp(-(z**2 + LOG_2PI) / 2 - log_share)
    # Far beyond the limit z + λ cancels, so there it is taken from its asymptotic series.
    far = z < -(jnp.finfo(z.dtype).eps ** -0.125)
    gap = jnp.where(far, -(1 - (2 - (10 - 74 / z**2) / z**2) / z**2) / z, z + ratio)
    ratio = jnp.where(far, gap - z, ratio)
    return -2 * log_share, jnp.sqrt(ratio / gap), jnp.sqrt(ratio * gap)


def side_of(columns: dict[str, Any]) -> Any:
    """1 for an upper limit, −1 for a lower one, and 0 for a measurement."""
    upper, lower = (1.0 * columns.get(name, 0) for name in LIMITS)
    return upper - lower


def limit_distance(misfit: np.ndarray, side: np.ndarray) -> np.ndarray:
    """A limit's z = (y − model)/σ, from its misfit, whose square is −2 ln Φ(±z)."""
    return side * special.ndtri_exp(-np.square(misfit, dtype=float) / 2)


@dataclass(frozen=True)
class Measurements(LeastSquares):
    """Least squares without the limits, since a loose one is far from the curve."""

    def prepare(self, points: Points, columns: dict[str, Any]) -> Points:
        limits = side_of(points.extra) != 0
        return without(points, limits & ((points.weight > 0) & ~limits).any(0))


@dataclass(frozen=True)
class Censored(Gaussian):
    """Limits among measurements, with a sigma that is known."""

    columns = LIMITS
    quadratic = False
    cost_is_squares = False

    def outputs(self, predict: Predict, own: Sequence[Array], point: Points) -> list[Array]:
        return [(point.y - predict(point.x)) * point.weight]

    def terms(self, outputs: Sequence[Array], point: Points) -> Terms:
        """A limit's misfit is the root of its cost, as a deviance residual is."""
        z, side, counted = outputs[0], side_of(point.extra), point.weight > 0
        cost, residual, factor = limit_terms(side * z)
        limit = cost, -side * jnp.sqrt(cost), -side * residual, -factor
        cost, misfit, residual, factor = (
            jnp.where(counted, jnp.where(side != 0, of_limit, of_measurement), 0)
            for of_limit, of_measurement in zip(limit, (z**2, z, z, -jnp.ones_like(z)), strict=True)
        )
        return Terms(cost, misfit, [(residual, factor)])

    def faults(self, columns: dict[str, Any]) -> dict[str, Any]:
        upper, lower = (columns.get(name, 0 * columns["y"]) != 0 for name in LIMITS)
        found = {"both an upper and a lower limit": upper & lower}
        if "sigma" in columns:
            found["a limit that has no sigma"] = (upper | lower) & (columns["sigma"] == 0)
        return found

    @property
    def approximation(self) -> Objective:
        return Measurements()

    def one_sided(self, points: Points) -> Array:
        return side_of(points.extra) != 0

    def checked(self, curves: Curves) -> Curves:
        """A limit whose sigma is missing makes its curve bad data, and is not quietly left out."""
        columns = curves.columns
        for name in columns.keys() & {*LIMITS}:
            flags = np.asarray(compact(columns[name]))
            if flags.dtype != bool and ((flags != 0) & (flags != 1)).any():
                raise ValueError(
                    f"{name} must be true or false for each point. The limit itself goes in y."
                )
        if "sigma" in columns and np.isnan(compact(columns["sigma"])).any():
            sigma = np.asarray(columns["sigma"])
            flagged = np.any([columns[name] for name in columns.keys() & {*LIMITS}], 0)
            columns = {**columns, "sigma": np.where(flagged & np.isnan(sigma), 0, sigma)}
        return replace(curves, columns=columns)

    @property
    def description(self) -> str:
        return "maximum likelihood with limits"

    @property
    def distribution(self) -> Hashable:
        return Censored

    def measured(self, columns: dict[str, Any]) -> np.ndarray:
        return side_of(columns) == 0

    def chi2_is_testable(self, sample: Sample) -> np.ndarray | bool:
        """A limit's cost is not the square of a standard normal."""
        if not sample.has_points:
            return False
        unlimited = sample.total(~self.measured(sample.columns)) == 0
        return unlimited & super().chi2_is_testable(sample)

    def log_likelihood(self, sample: Sample) -> np.ndarray:
        """A limit has a probability, and a measurement a density."""
        constant = np.where(self.measured(sample.columns), self._log_variance(sample) + LOG_2PI, 0)
        return -(sample.cost + sample.total(constant)) / 2

    def simulate(
        self, sample: Sample, count: int, random: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """A limit is taken to be its point's threshold of detection, which a draw may pass.

        A measurement's threshold is unknown, so it gets the curve's most generous one that would
        have let it through. Where a curve has one threshold for all, that is exact.
        """
        columns, side = sample.columns, side_of(sample.columns)
        y = sample.mean + self._deviation(sample) * random.standard_normal((count, len(side)))
        drawn = {}
        for name, sign in zip(LIMITS, (1, -1), strict=True):
            if name not in columns:
                continue
            own = sign * columns["y"]
            limits = np.where(sample.used & (side == sign), own, -np.inf)
            highest = reduce_runs(np.maximum, limits, sample.curves.offsets, -np.inf)
            threshold = np.fmin(sample.each(highest), own)
            drawn[name] = sign * y < threshold
            y = np.where(drawn[name], sign * threshold, y)
        return {"y": y, **drawn}

    def _log_variance(self, sample: Sample) -> np.ndarray | float:
        """Flat: the part of ln σ² that the cost leaves out."""
        return 2 * np.log(self._deviation(sample))

    def _deviation(self, sample: Sample) -> np.ndarray:
        return sample.columns["sigma"].astype(float)


@dataclass(frozen=True)
class CensoredScatter(Censored, Scatter):
    """Limits among measurements, with an intrinsic scatter. A measurement's cost gains ln V.

    The outputs are z and ln σ. For a linear model z is linear in 1/σ and in the coefficients over
    σ, so these rows give the exact Hessian, and with it the errors of the observed information.
    """

    def outputs(self, predict: Predict, own: Sequence[Array], point: Points) -> list[Array]:
        variance = self.variance(own[0], sigma_of(point) ** 2)
        return [(point.y - predict(point.x)) * jax.lax.rsqrt(variance), jnp.log(variance) / 2]

    def terms(self, outputs: Sequence[Array], point: Points) -> Terms:
        cost, misfit, rows = super().terms(outputs, point)
        measured = (point.weight > 0) & (side_of(point.extra) == 0)
        factor = measured.astype(cost.dtype)
        cost += jnp.where(measured, 2 * outputs[1], 0)
        return Terms(cost, misfit, [*rows, (-factor, factor)])

    @property
    def description(self) -> str:
        return "maximum likelihood with limits and intrinsic scatter"

    def _log_variance(self, sample: Sample) -> float:
        return 0.0

    def _deviation(self, sample: Sample) -> np.ndarray:
        given = np.square(sample.columns.get("sigma", 1), dtype=float)
        return np.sqrt(self.variance(sample.each(self._estimate(sample).value), given))


@dataclass(frozen=True)
class Tobit(CensoredScatter):
    """Limits among measurements, with σ = noise · sigma for a fitted ``noise``."""

    parameters = (NoiseParameter("noise", squared=True),)

    def variance(self, own: Any, given: Any) -> Any:
        return own * given

    def _first_weights(self, points: Points) -> Array:
        return points.weight

    @property
    def description(self) -> str:
        return "maximum likelihood with limits and fitted noise (Tobit)"

    def settings_of(self, curves: Curves) -> np.ndarray:
        return Noise.settings_of(self, curves)

    def prediction(self, sample: Sample, tail: float) -> Prediction:
        reach = self.critical_value(tail, sample.solution.dof + 1) * self.understatement(sample)
        return normal_limits(reach * np.sqrt(self._estimate(sample).value))


def censored(has_sigma: bool, absolute: bool, scatter: bool) -> Noise:
    """The noise model for a call that has limits."""
    if scatter:
        return CensoredScatter(has_sigma, absolute=True)
    return Censored(absolute=True) if absolute else Tobit(has_sigma, absolute=True)
