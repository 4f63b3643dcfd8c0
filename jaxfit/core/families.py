"""Exponential families. The cost is the deviance, so the solver does damped Fisher scoring."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit.core.objectives import Squares, Terms
from jaxfit.core.points import Points


class Link(NamedTuple):
    """The mean for a linear predictor, 1 - mean to full precision, and the way back."""

    mean: Callable[[Array], Array]
    complement: Callable[[Array], Array]
    predictor: Callable[[Array], Array]


LINKS = {
    "identity": Link(lambda eta: eta, lambda eta: 1 - eta, lambda mean: mean),
    "log": Link(jnp.exp, lambda eta: -jnp.expm1(eta), jnp.log),
    "logit": Link(jax.nn.sigmoid, lambda eta: jax.nn.sigmoid(-eta), jax.scipy.special.logit),
    "probit": Link(
        jax.scipy.special.ndtr, lambda eta: jax.scipy.special.ndtr(-eta), jax.scipy.special.ndtri
    ),
    "inverse": Link(lambda eta: 1 / eta, lambda eta: 1 - 1 / eta, lambda mean: 1 / mean),
}


@dataclass(frozen=True)
class Family(Squares):
    """A distribution around the mean ``link(model + offset)``. This base is the Gaussian."""

    link: str = "identity"
    quadratic = False
    cost_is_squares = False

    def variance(self, mean: Array, complement: Array) -> Array:
        return jnp.ones_like(mean)

    def deviance(self, y: Array, mean: Array, complement: Array) -> Array:
        return (y - mean) ** 2

    def moments(self, value: Array, point: Points) -> tuple[Array, Array, Array]:
        """The mean, its complement, and its derivative with respect to the model's value."""
        link, eta = LINKS[self.link], value + point.extra.get("offset", 0)
        mean, slope = jax.jvp(link.mean, (eta,), (jnp.ones_like(eta),))
        if self.link == "logit":  # JAX's own derivative rounds to zero in the upper tail
            slope = mean * link.complement(eta)
        return mean, link.complement(eta), slope

    def terms(self, outputs: Sequence[Array], point: Points) -> Terms:
        mean, complement, slope = self.moments(outputs[0], point)
        variance = self.variance(mean, complement)
        allowed = (mean >= self.domain[0]) & (complement >= 1 - self.domain[1])
        cost = jnp.where(allowed, self.deviance(point.y, mean, complement), jnp.nan)
        cost = jnp.where(point.weight > 0, point.weight**2 * jnp.maximum(cost, 0), 0)
        factor = jnp.where(variance > 0, point.weight * jax.lax.rsqrt(variance), 0)
        miss = jnp.where(point.y == self.domain[1], complement, point.y - mean)
        return Terms(cost, jnp.sign(miss) * jnp.sqrt(cost), [(miss * factor, slope * factor)])


@dataclass(frozen=True)
class Poisson(Family):
    domain = (0.0, jnp.inf)

    def faults(self, columns: dict[str, Any]) -> dict[str, Any]:
        return {"a negative count": columns["y"] < 0}

    def variance(self, mean: Array, complement: Array) -> Array:
        return mean

    def deviance(self, y: Array, mean: Array, complement: Array) -> Array:
        return 2 * _divergence(y, mean)


@dataclass(frozen=True)
class Binomial(Family):
    """``y`` counts successes in ``trials``, and the mean is the chance of one."""

    domain = (0.0, 1.0)

    def faults(self, columns: dict[str, Any]) -> dict[str, Any]:
        return {
            "a negative count": columns["y"] < 0,
            "more successes than trials": columns["y"] > columns.get("trials", 1),
        }

    def prepare(self, points: Points, columns: dict[str, Any]) -> Points:
        trials = points.extra.get("trials", 1)
        share = points.y / jnp.where(trials > 0, trials, 1)
        return points._replace(y=share, weight=points.weight * trials**0.5)

    def variance(self, mean: Array, complement: Array) -> Array:
        return mean * complement

    def deviance(self, y: Array, mean: Array, complement: Array) -> Array:
        return 2 * (_divergence(y, mean) + _divergence(1 - y, complement))


@dataclass(frozen=True)
class Gamma(Family):
    domain = (0.0, jnp.inf)

    def faults(self, columns: dict[str, Any]) -> dict[str, Any]:
        return {"a y of zero or less": columns["y"] <= 0}

    def variance(self, mean: Array, complement: Array) -> Array:
        return mean**2

    def deviance(self, y: Array, mean: Array, complement: Array) -> Array:
        return 2 * _divergence(jnp.ones_like(y), y / mean)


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


def _divergence(y: Array, mean: Array) -> Array:
    """y·ln(y/mean) - y + mean, in a form that does not cancel when the two are close."""
    ratio = jnp.where(y > 0, mean / jnp.where(y > 0, y, 1), 1)
    return jnp.where(y > 0, y * ((ratio - 1) - jnp.log(ratio)), mean)
