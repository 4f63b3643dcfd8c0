"""Exponential families. The cost is the deviance, so the solver does damped Fisher scoring."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special
lazy from scipy import stats
lazy from scipy.special import gammaln, ndtr, xlogy

from jaxfit.data.curves import Curves
from jaxfit.noise.base import Noise, Prediction, Sample
from jaxfit.noise.gaussian import Gaussian
from jaxfit.noise.relaxation import Stages
from jaxfit.parameters import Box
from jaxfit.solver import levenberg_marquardt as lm
from jaxfit.solver.objective import LeastSquares, Objective, Terms
from jaxfit.solver.points import Points
from jaxfit.solver.problem import Problem

_LARGEST_MEAN = 1e18  # NumPy draws counts as 64-bit integers
_OVERREACH = 4.0  # the most that a point's row may promise to gain, as a multiple of its cost


class Link(NamedTuple):
    """The mean for a linear predictor, 1 - mean to full precision, and the way back."""

    mean: Callable[[Array], Array]
    complement: Callable[[Array], Array]
    predictor: Callable[[Array], Array]
    reaches: tuple[int, ...] = ()  # which of the means 0 and 1 a finite predictor gives
    log_tail: Callable[[Array], Array] | None = None  # ln mean, where a float cannot hold the mean


LINKS = {
    "identity": Link(lambda eta: eta, lambda eta: 1 - eta, lambda mean: mean, (0, 1)),
    "log": Link(jnp.exp, lambda eta: -jnp.expm1(eta), jnp.log, (1,), lambda eta: eta),
    "logit": Link(
        jax.nn.sigmoid, lambda eta: jax.nn.sigmoid(-eta), special.logit, (), lambda eta: eta
    ),
    "probit": Link(
        special.ndtr, lambda eta: special.ndtr(-eta), special.ndtri, (), special.log_ndtr
    ),
    "inverse": Link(lambda eta: 1 / eta, lambda eta: 1 - 1 / eta, lambda mean: 1 / mean, (1,)),
}


class Mean(NamedTuple):
    """A mean or its complement, with what stays finite when it underflows."""

    value: Array
    slope: Array  # its derivative with respect to the predictor
    rate: Array  # slope / value
    held: Array  # whether a float holds the value
    log_tail: Array  # its logarithm where one does not

    @classmethod
    def of(cls, value: Array, slope: Array, log_tail: Callable | None, eta: Array) -> "Mean":
        limits = jnp.finfo(value.dtype)
        least = limits.tiny / limits.eps
        rate = slope / jnp.maximum(value, least)
        if log_tail is None:
            return cls(value, slope, rate, value != 0, jnp.full_like(value, -jnp.inf))
        held = (value > least) & (value < 1 / least)
        log, far_rate = jax.jvp(log_tail, (eta,), (jnp.ones_like(eta),))
        return cls(value, slope, jnp.where(held, rate, far_rate), held, log)

    def log_over(self, y: Array) -> Array:
        """ln(value / y)"""
        log = jnp.log(jnp.where(self.held, self.value, 1) / y)
        return jnp.where(self.held, log, log + self.log_tail)

    def divergence(self, y: Array) -> Array:
        """y·ln(y/value) - y + value, in a form that does not cancel when the two are close."""
        some = jnp.where(y > 0, y, 1)
        return jnp.where(y > 0, y * ((self.value / some - 1) - self.log_over(some)), self.value)


@dataclass(frozen=True)
class Linked(Noise):
    """A distribution around the mean ``link(model + offset)``."""

    link: str = "identity"

    columns: ClassVar[tuple[str, ...]] = ("offset",)
    cost_name = "Deviance"
    quadratic = False
    cost_is_squares = False
    family: ClassVar[str]
    canonical_link: ClassVar[str]
    has_dispersion: ClassVar[bool] = False  # whether the variance has an unknown factor
    pseudo_count: ClassVar[float] = 0  # added to the data's mean, to keep it inside the domain

    @property
    def description(self) -> str:
        return f"{self.family} family, {self.link} link"

    @property
    def approximation(self) -> Objective:
        return Working(self)

    @property
    def of_constant(self) -> Objective:
        return replace(self, link="identity")

    @property
    def predictor_is_mean(self) -> bool:
        return self.link == "identity"

    def predictor(self, mean: Array) -> Array:
        """The link function itself."""
        return LINKS[self.link].predictor(mean)

    def mean(self, predictor: np.ndarray) -> np.ndarray:
        if self.predictor_is_mean:
            return predictor
        with jax.enable_x64(True):
            return np.array(LINKS[self.link].mean(jnp.asarray(predictor)))

    def mean_within(self, predictor: np.ndarray, width: np.ndarray) -> list[np.ndarray]:
        mean, low, high = map(self.mean, super().mean_within(predictor, width))
        if self.link == "inverse":  # it falls, and has a pole
            low, high = np.where(high > mean, -np.inf, high), np.where(low < mean, np.inf, low)
        return [mean, low, high]


@dataclass(frozen=True)
class LinkedGaussian(Linked, Gaussian):
    """Least squares about a mean that has a link or an offset."""

    family, canonical_link, has_dispersion = "gaussian", "identity", True

    @property
    def saturates(self) -> bool:
        return not self.predictor_is_mean

    def terms(self, outputs: Sequence[Array], point: Points) -> Terms:
        eta = outputs[0] + point.extra.get("offset", 0)
        mean, slope = jax.jvp(LINKS[self.link].mean, (eta,), (jnp.ones_like(eta),))
        cost, misfit, [(residual, factor)] = super().terms([mean], point)
        return Terms(jnp.where(point.weight > 0, cost, 0), misfit, [(residual, factor * slope)])


@dataclass(frozen=True)
class Family(Linked):
    """A family whose variance follows from its mean, which is confined to its ``domain``.

    ``relaxation`` gives the points further columns: a ``floor`` on the variance and, while it
    searches, the ``lowest`` and ``highest`` predictor beyond which the cost is a parabola.
    """

    domain = (0.0, jnp.inf)
    setting: ClassVar[str | None] = None
    misfit_name = "deviance res."

    @property
    def edges(self) -> tuple[int, ...]:
        return tuple(end for end in LINKS[self.link].reaches if end in self.domain)

    @abstractmethod
    def deviance(self, y: Array, mean: Mean, complement: Mean) -> tuple[Array, Array, Array]:
        """The deviance, its score, and the root of Fisher's information, for a unit weight."""

    @abstractmethod
    def draw(self, sample: Sample, mean: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """A y for each of these ``(count, all points)`` means."""

    @abstractmethod
    def quantile(self, share: Any, mean: Any, setting: Any, dispersion: Any) -> np.ndarray:
        """That of a new point, in the units of the mean."""

    def safe_range(self, y: Array, typical: Array, reach: Array) -> tuple[Any, Any]:
        """The means up to a factor ``reach`` from the data, on the sides where the cost soars."""
        return (
            y / reach if self.link == "identity" else None,
            None if self.link == "identity" else typical * reach,
        )

    def terms(self, outputs: Sequence[Array], point: Points) -> Terms:
        extra, weight = point.extra, point.weight
        eta = outputs[0] + extra.get("offset", 0)
        within = jnp.clip(eta, extra.get("lowest"), extra.get("highest"))
        # Not eta != within: the compiler may work out eta twice, and round the two differently.
        outside = (eta < extra.get("lowest", -jnp.inf)) | (eta > extra.get("highest", jnp.inf))
        mean, complement = self._means(within)
        cost, score, root = self.deviance(point.y, mean, complement)
        allowed = (mean.value >= 0) & (complement.value >= 1 - self.domain[1])
        cost = jnp.where(allowed, jnp.maximum(cost, 0), jnp.nan)
        for edge in self.edges if "floor" in extra else ():
            gap = (mean, complement)[edge]
            floored = jnp.abs(gap.slope) * jax.lax.rsqrt(extra["floor"])
            penalised = (point.y == edge) & outside & (gap.value < 0.5)
            root = jnp.where((gap.value < extra["floor"]) | penalised, floored, root)
        if extra.keys() & {"lowest", "highest"}:
            # Fisher's information is next to nothing for a count where none is expected, and a step
            # from it would be next to endless. No step can gain more than the cost that there is.
            overreach = jnp.where(outside, 1, _OVERREACH)
            least = jnp.abs(score) * weight * jax.lax.rsqrt(overreach * (1 + weight**2 * cost))
            root, beyond = jnp.maximum(root, least), jnp.where(outside, eta - within, 0)
            cost += (root * beyond) ** 2 - 2 * score * beyond
            score -= root * (root * beyond)
        limits = jnp.finfo(eta.dtype)
        largest = (limits.eps * limits.max) ** 0.5  # so that squares can be added up
        pearson = jnp.clip(weight * score / jnp.maximum(root, limits.tiny), -largest, largest)
        cost, pearson, factor = (
            jnp.where(weight > 0, each, 0) for each in (weight**2 * cost, pearson, weight * root)
        )
        sign = -1 if self.link == "inverse" else 1  # of the mean's slope
        misfit = sign * jnp.sign(score) * jnp.sqrt(cost)
        return Terms(cost, misfit, [(sign * pearson, sign * factor)])

    def _means(self, eta: Array) -> tuple[Mean, Mean]:
        link = LINKS[self.link]
        mean, slope = jax.jvp(link.mean, (eta,), (jnp.ones_like(eta),))
        complement = link.complement(eta)
        if self.link == "logit":  # JAX's own derivative rounds to zero in the upper tail
            slope = mean * complement
        # A link that reaches neither end is symmetric.
        upper_tail = None if link.reaches else lambda eta: link.log_tail(-eta)  # type: ignore[misc]
        return Mean.of(mean, slope, link.log_tail, eta), Mean.of(
            complement, -slope, upper_tail, eta
        )

    def stages(self, problem: Problem) -> Callable:
        return Stages(self, problem)

    def at_minimum(
        self, problem: Problem, task: lm.Task, state: lm.State, box: Box
    ) -> tuple[Problem, lm.Task, Box]:
        return (
            Stages(self, problem).bounded(task, state, box) if self.edges else (problem, task, box)
        )

    def one_sided(self, points: Points) -> Array:
        return (points.y == self.domain[0]) | (points.y == self.domain[1])

    def simulate(
        self, sample: Sample, count: int, random: np.random.Generator
    ) -> dict[str, np.ndarray]:
        valid = (sample.mean < _LARGEST_MEAN) & sample.each(sample.solution.dispersion < np.inf)
        mean = np.where(valid, np.clip(sample.mean, *self.domain), 0)
        y = self.draw(sample, np.broadcast_to(mean, (count, len(mean))), random)
        return {"y": np.where(valid, y, np.nan)}

    def prediction(self, sample: Sample, tail: float) -> Prediction:
        # The tails are thinned as Student's t would thin a Gaussian's.
        reach, dispersion = self.critical_value(tail, sample.solution.dof), self.dispersion(sample)

        def limits(mean: np.ndarray, setting: np.ndarray, curve: np.ndarray) -> list[np.ndarray]:
            shares = ndtr(-reach[curve]), ndtr(reach[curve])
            return [self.quantile(share, mean, setting, dispersion[curve]) for share in shares]

        return limits


@dataclass(frozen=True)
class Poisson(Family):
    """``y`` is a count."""

    family, canonical_link, pseudo_count = "poisson", "log", 0.5

    def faults(self, columns: dict[str, Any]) -> dict[str, Any]:
        return {"a negative count": columns["y"] < 0}

    def deviance(self, y: Array, mean: Mean, complement: Mean) -> tuple[Array, Array, Array]:
        return 2 * mean.divergence(y), y * mean.rate - mean.slope, jnp.sqrt(mean.slope * mean.rate)

    def size(self, point: Points) -> Array:
        return jnp.sqrt(point.y) * point.weight

    def log_likelihood(self, sample: Sample) -> np.ndarray:
        return -sample.cost / 2 - sample.total(_saturated(sample.columns["y"]))

    def draw(self, sample: Sample, mean: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return random.poisson(mean)

    def quantile(self, share: Any, mean: Any, setting: Any, dispersion: Any) -> np.ndarray:
        return stats.poisson.ppf(share, mean)

    def chi2_is_testable(self, sample: Sample) -> np.ndarray | bool:
        return True


@dataclass(frozen=True)
class Binomial(Family):
    """``y`` counts successes in ``trials``, and the mean is the chance of one."""

    family, canonical_link, pseudo_count = "binomial", "logit", 0.5
    domain = (0.0, 1.0)
    columns = ("offset", "trials")
    setting = "trials"
    mean_name = "share of trials"

    def faults(self, columns: dict[str, Any]) -> dict[str, Any]:
        return {
            "a negative count": columns["y"] < 0,
            "more successes than trials": columns["y"] > columns.get("trials", 1),
        }

    def curve_faults(self, columns: dict[str, Any], keep: Any) -> dict[str, Any]:
        if "trials" not in columns:
            return {}
        y = columns["y"]
        fraction = (keep & (y > 0) & (y < 1) & (columns["trials"] > 1)).any(0)
        cause = "shares for y, where trials needs counts of successes: give y * trials"
        return {cause: fraction & ~(keep & (y > 1)).any(0)}

    def prepare(self, points: Points, columns: dict[str, Any]) -> Points:
        trials = points.extra.get("trials", 1)
        share = points.y / jnp.where(trials > 0, trials, 1)
        for faulty in self.curve_faults(columns, points.weight > 0).values():
            share = jnp.where(faulty, jnp.nan, share)
        return points._replace(y=share, weight=points.weight * trials**0.5)

    def deviance(self, y: Array, mean: Mean, complement: Mean) -> tuple[Array, Array, Array]:
        deviance = 2 * (mean.divergence(y) + complement.divergence(1 - y))
        score = y * mean.rate + (1 - y) * complement.rate
        return deviance, score, jnp.sqrt(-mean.rate * complement.rate)

    def safe_range(self, y: Array, typical: Array, reach: Array) -> tuple[Any, Any]:
        gap = jnp.maximum((1 - y) / reach, jnp.finfo(y.dtype).eps)
        return y / reach if 0 in self.edges else None, 1 - gap if 1 in self.edges else None

    def checked(self, curves: Curves) -> Curves:
        """Refuse a whole batch of shares, as a curve of only 0 and 1 would pass for counts."""
        if "trials" not in curves.columns:
            return curves
        if np.fmax.reduce(np.asarray(curves.columns["y"]), axis=None, initial=0) <= 1:
            for cause, found in self.curve_faults(curves.flat(), curves.present()).items():
                if found:
                    raise ValueError(f"The data have {cause}.")
        return curves

    def exposure(self, columns: dict[str, Any]) -> Any:
        return columns.get("trials", 1)

    def settings_of(self, curves: Curves) -> np.ndarray:
        return np.ones(curves.columns["y"].size) * self.exposure(curves.flat())

    def rough_sigma(self, curves: Curves) -> np.ndarray:
        return self.settings_of(curves) ** -0.5

    def log_likelihood(self, sample: Sample) -> np.ndarray:
        y, trials = sample.columns["y"], self.settings_of(sample.curves)
        ways = _saturated(y) + _saturated(trials - y) - _saturated(trials)
        return -sample.cost / 2 - sample.total(ways)

    def draw(self, sample: Sample, mean: np.ndarray, random: np.random.Generator) -> np.ndarray:
        trials = np.where(sample.used, self.settings_of(sample.curves), 0)
        return random.binomial(np.floor(trials).astype(np.int64), mean)

    def quantile(self, share: Any, mean: Any, setting: Any, dispersion: Any) -> np.ndarray:
        trials = np.round(setting)
        return stats.binom.ppf(share, trials, mean) / trials

    def chi2_is_testable(self, sample: Sample) -> np.ndarray | bool:
        """Where y is only 0 or 1, the deviance says nothing of the fit."""
        if not sample.has_points:
            return True
        return sample.curves.total(sample.used & (self.settings_of(sample.curves) > 1)) > 0


@dataclass(frozen=True)
class Gamma(Family):
    """``y`` is positive, with noise in proportion to the mean."""

    family, canonical_link, has_dispersion = "gamma", "inverse", True

    @property
    def edges(self) -> tuple[int, ...]:
        return ()  # no y is zero

    def faults(self, columns: dict[str, Any]) -> dict[str, Any]:
        return {"a y of zero or less": columns["y"] <= 0}

    def deviance(self, y: Array, mean: Mean, complement: Mean) -> tuple[Array, Array, Array]:
        excess = y / mean.value - 1
        return 2 * (excess + mean.log_over(y)), excess * mean.rate, jnp.abs(mean.rate)

    def safe_range(self, y: Array, typical: Array, reach: Array) -> tuple[Any, Any]:
        return (None, y * reach) if self.link == "inverse" else (y / reach, None)

    def size(self, point: Points) -> Array:
        return point.weight

    def sensitivity(self, point: Points) -> Array:
        return point.weight / point.y

    def log_likelihood(self, sample: Sample) -> np.ndarray:
        shape, logs = 1 / sample.solution.dispersion, sample.total(np.log(sample.columns["y"]))
        return (
            -shape * sample.cost / 2 - sample.n_points * (_saturated(shape) - np.log(shape)) - logs
        )

    def draw(self, sample: Sample, mean: np.ndarray, random: np.random.Generator) -> np.ndarray:
        dispersion = sample.each(sample.solution.dispersion)
        shape = 1 / np.where(dispersion < np.inf, np.maximum(dispersion, 1e-30), 1)
        return random.gamma(shape, mean / shape)

    def quantile(self, share: Any, mean: Any, setting: Any, dispersion: Any) -> np.ndarray:
        return stats.gamma.ppf(share, 1 / dispersion, scale=mean * dispersion)

    def widened(self, mean: np.ndarray, first: np.ndarray, second: np.ndarray, side: int) -> Any:
        """Its noise is a factor, so the two add in the logarithm."""
        logs = np.log(np.maximum(first, 0) / mean), np.log(second / mean)
        return mean * np.exp(side * np.hypot(*logs))


def _saturated(count: np.ndarray) -> np.ndarray:
    """−ln of the Poisson probability of a count whose mean is that count."""
    count = count.astype(float)
    return gammaln(count + 1) + count - xlogy(count, count)


@dataclass(frozen=True)
class Working(LeastSquares):
    """The least-squares problem that starts a GLM: the link of each y, halfway to the mean."""

    family: Linked

    def faults(self, columns: dict[str, Any]) -> dict[str, Any]:
        return self.family.faults(columns)

    def prepare(self, points: Points, columns: dict[str, Any]) -> Points:
        points = self.family.prepare(points, columns)
        weight = points.weight**2
        prior = self.family.pseudo_count
        average = ((weight * points.y).sum(0) + prior) / (weight.sum(0) + 2 * prior)
        eta = self.family.predictor(average + 0.5 * (points.y - average))
        target = eta - points.extra.get("offset", 0)
        factor = jnp.abs(self.family.terms([target], points).rows[0][1])
        usable = jnp.isfinite(target + factor)
        return Points(points.x, jnp.where(usable, target, 0), jnp.where(usable, factor, 0), {})
