"""Exponential families. The cost is the deviance, so the solver does damped Fisher scoring."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special

from jaxfit.solver.points import Points
from jaxfit.solver.problem import Squares, Terms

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
class Family(Squares):
    """A distribution around the mean ``link(model + offset)``. This base is the Gaussian."""

    link: str = "identity"
    quadratic = False
    cost_is_squares = False

    def terms(self, outputs: Sequence[Array], point: Points) -> Terms:
        eta = outputs[0] + point.extra.get("offset", 0)
        mean, slope = jax.jvp(LINKS[self.link].mean, (eta,), (jnp.ones_like(eta),))
        cost, misfit, [(residual, factor)] = super().terms([mean], point)
        return Terms(jnp.where(point.weight > 0, cost, 0), misfit, [(residual, factor * slope)])


@dataclass(frozen=True)
class Restricted(Family):
    """A family whose mean is confined to its ``domain``.

    ``core.relaxation`` gives the points further columns: a ``floor`` on the variance and, while it
    searches, the ``lowest`` and ``highest`` predictor beyond which the cost is a parabola.
    """

    domain = (0.0, jnp.inf)

    @property
    def edges(self) -> tuple[int, ...]:
        """The ends of the domain at which an optimum can lie."""
        return tuple(end for end in LINKS[self.link].reaches if end in self.domain)

    def likelihood(self, y: Array, mean: Mean, complement: Mean) -> tuple[Array, Array, Array]:
        """The deviance, its score, and the root of Fisher's information, for a unit weight."""
        raise NotImplementedError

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
        mean, complement = self._means(within)
        cost, score, root = self.likelihood(point.y, mean, complement)
        allowed = (mean.value >= 0) & (complement.value >= 1 - self.domain[1])
        cost = jnp.where(allowed, jnp.maximum(cost, 0), jnp.nan)
        for edge in self.edges if "floor" in extra else ():
            gap = (mean, complement)[edge]
            floored = jnp.abs(gap.slope) * jax.lax.rsqrt(extra["floor"])
            penalised = (point.y == edge) & (eta != within) & (gap.value < 0.5)
            root = jnp.where((gap.value < extra["floor"]) | penalised, floored, root)
        if extra.keys() & {"lowest", "highest"}:
            # Fisher's information is next to nothing for a count where none is expected, and a step
            # from it would be next to endless. No step can gain more than the cost that there is.
            overreach = jnp.where(eta == within, _OVERREACH, 1)
            least = jnp.abs(score) * weight * jax.lax.rsqrt(overreach * (1 + weight**2 * cost))
            root, beyond = jnp.maximum(root, least), eta - within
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


@dataclass(frozen=True)
class Poisson(Restricted):
    def faults(self, columns: dict[str, Any]) -> dict[str, Any]:
        return {"a negative count": columns["y"] < 0}

    def likelihood(self, y: Array, mean: Mean, complement: Mean) -> tuple[Array, Array, Array]:
        return 2 * mean.divergence(y), y * mean.rate - mean.slope, jnp.sqrt(mean.slope * mean.rate)

    def size(self, point: Points) -> Array:
        return jnp.sqrt(point.y) * point.weight


@dataclass(frozen=True)
class Binomial(Restricted):
    """``y`` counts successes in ``trials``, and the mean is the chance of one."""

    domain = (0.0, 1.0)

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

    def likelihood(self, y: Array, mean: Mean, complement: Mean) -> tuple[Array, Array, Array]:
        deviance = 2 * (mean.divergence(y) + complement.divergence(1 - y))
        score = y * mean.rate + (1 - y) * complement.rate
        return deviance, score, jnp.sqrt(-mean.rate * complement.rate)

    def safe_range(self, y: Array, typical: Array, reach: Array) -> tuple[Any, Any]:
        gap = jnp.maximum((1 - y) / reach, jnp.finfo(y.dtype).eps)
        return y / reach if 0 in self.edges else None, 1 - gap if 1 in self.edges else None


@dataclass(frozen=True)
class Gamma(Restricted):
    @property
    def edges(self) -> tuple[int, ...]:
        return ()  # no y is zero

    def faults(self, columns: dict[str, Any]) -> dict[str, Any]:
        return {"a y of zero or less": columns["y"] <= 0}

    def likelihood(self, y: Array, mean: Mean, complement: Mean) -> tuple[Array, Array, Array]:
        excess = y / mean.value - 1
        return 2 * (excess + mean.log_over(y)), excess * mean.rate, jnp.abs(mean.rate)

    def safe_range(self, y: Array, typical: Array, reach: Array) -> tuple[Any, Any]:
        return (None, y * reach) if self.link == "inverse" else (y / reach, None)

    def size(self, point: Points) -> Array:
        return point.weight


@dataclass(frozen=True)
class Working(Squares):
    """The least-squares problem that starts a GLM: the link of each y, halfway to the mean."""

    family: Family

    def faults(self, columns: dict[str, Any]) -> dict[str, Any]:
        return self.family.faults(columns)

    def prepare(self, points: Points, columns: dict[str, Any]) -> Points:
        points = self.family.prepare(points, columns)
        weight = points.weight**2
        prior = 0.5 * isinstance(self.family, Poisson | Binomial)  # keeps all-zero counts inside
        average = ((weight * points.y).sum(0) + prior) / (weight.sum(0) + 2 * prior)
        eta = LINKS[self.family.link].predictor(average + 0.5 * (points.y - average))
        target = eta - points.extra.get("offset", 0)
        factor = jnp.abs(self.family.terms([target], points).rows[0][1])
        usable = jnp.isfinite(target + factor)
        return Points(points.x, jnp.where(usable, target, 0), jnp.where(usable, factor, 0), {})


FAMILIES = {"gaussian": Family, "poisson": Poisson, "binomial": Binomial, "gamma": Gamma}

CANONICAL_LINKS = {
    "gaussian": "identity",
    "poisson": "log",
    "binomial": "logit",
    "gamma": "inverse",
}
