"""The mixture for one curve, as a NumPyro model with the labels summed out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array, lax

from jaxfit.core.points import Points
from jaxfit.core.setup import Function
from jaxfit.core.sums import Tiling, over_tiles

NOISE = "noise"
FRACTION, MEAN, LOG_VARIANCE = "outlier_fraction", "outlier_mean", "outlier_log_variance"
OUTLIERS = FRACTION, MEAN, LOG_VARIANCE
_LONG_SUM = 24  # points that a joint reduction needs in order to fill the vectors


class Structure(NamedTuple):
    """What a sampler is compiled for."""

    names: tuple[str, ...]  # the model's parameters, then the noise's and the outliers'
    own: int  # how many of those are the model's
    free: tuple[int, ...]
    logarithmic: tuple[int, ...]  # those whose default prior is log-normal


class Curve(NamedTuple):
    """One curve's points, and lists with a number for each parameter."""

    points: Points
    values: list[Array]  # read for the fixed ones
    low: list[Array]
    high: list[Array]
    loc: list[Array]  # of the default prior
    scale: list[Array]


def point_density(mean: Array, nuisance: Mapping[str, Array], point: Points) -> tuple[Array, Array]:
    """A point's log density, less a constant, and the probability that it is an outlier."""
    weight = jnp.where(point.weight > 0, point.weight, 1) / nuisance.get(NOISE, 1)
    near = -0.5 * ((point.y - mean) * weight) ** 2
    if FRACTION not in nuisance:
        return near + jnp.log(weight), jnp.zeros_like(near)
    breadth = lax.rsqrt(jnp.exp(nuisance[LOG_VARIANCE]) + weight**-2)
    far = -0.5 * ((point.y - nuisance[MEAN]) * breadth) ** 2
    # logaddexp, arranged to need one exponential and one logarithm in all.
    close = near > far
    lesser = jnp.exp(jnp.where(close, far - near, near - far))
    inlier = (1 - nuisance[FRACTION]) * weight * jnp.where(close, 1, lesser)
    outlier = nuisance[FRACTION] * breadth * jnp.where(close, lesser, 1)
    total = inlier + outlier
    return jnp.where(close, near, far) + jnp.log(total), outlier / total


@dataclass(frozen=True)
class Density:
    structure: Structure
    function: Function
    constants: Sequence[Array]
    priors: Mapping[str, dist.Distribution]  # the user's
    tiling: Tiling
    count: Array  # how many rows hold points in any curve of the chunk

    def model(self, curve: Curve) -> None:
        """The NumPyro model. ``curve.low`` and ``curve.high`` truncate its priors."""
        numpyro.factor("y", self._log_likelihood(self.prior_model(curve), curve))

    def prior_model(self, curve: Curve) -> list[Any]:
        free = []
        for index in self.structure.free:
            name = self.structure.names[index]
            family = dist.LogNormal if index in self.structure.logarithmic else dist.Normal
            default = family(curve.loc[index], curve.scale[index], validate_args=False)
            free.append(numpyro.sample(name, self.priors.get(name, default)))
        return free

    def predict(self, free: Sequence[Array], curve: Curve, x: Any) -> tuple[Array, dict]:
        """The model's values at ``x``, and the other parameters by name."""
        names, own = self.structure.names, self.structure.own
        values = list(curve.values)
        for index, value in zip(self.structure.free, free, strict=True):
            values[index] = value
        model: Callable = lambda x: self.function(self.constants, x, values[:own])  # noqa: E731
        if self.function.pointwise and jax.tree.leaves(x)[0].ndim:
            model = jax.vmap(model)
        return model(x), dict(zip(names[own:], values[own:], strict=True))

    def outlier_probability(self, free: Sequence[Array], curve: Curve) -> Array:
        return point_density(*self.predict(free, curve, curve.points.x), curve.points)[1]

    def derivatives(self, free: Sequence[Array], curve: Curve, tile: Points) -> tuple:
        """The points' log densities, the derivatives of those by the model's value and by each
        free nuisance parameter, and the model's own derivatives."""
        names, own = self.structure.names, self.structure.own
        mean, nuisance = self.predict(free, curve, tile.x)
        moving = [names[index] for index in self.structure.free if index >= own]

        def density(mean: Array, *values: Array) -> Array:
            return point_density(mean, nuisance | dict(zip(moving, values, strict=True)), tile)[0]

        def moved(position: int, value: Array) -> Array:
            return self.predict([*free[:position], value, *free[position + 1 :]], curve, tile.x)[0]

        spread = [jnp.broadcast_to(nuisance[name], mean.shape) for name in moving]
        value, pull_back = jax.vjp(density, mean, *spread)
        by_mean, *by_nuisance = pull_back(jnp.ones_like(value))
        # One pass per parameter keeps a NaN, as at a Hill curve's dose zero, to its own column.
        jacobian = [jax.jacfwd(partial(moved, i))(free[i]) for i in range(len(free) - len(moving))]
        return value, by_mean, by_nuisance, [jnp.where(jnp.isfinite(j), j, 0) for j in jacobian]

    def _log_likelihood(self, free: list[Array], curve: Curve) -> Array:
        """The sum over the points. Its gradient is added up in the same pass, and none is stored."""

        def sums(free: list[Array], curve: Curve) -> tuple[Array, list[Array]]:
            def terms(tile: Points) -> list[Array]:
                value, by_mean, by_nuisance, jacobian = self.derivatives(free, curve, tile)
                each = value, *(by_mean * column for column in jacobian), *by_nuisance
                return [jnp.where(tile.weight > 0, term, 0) for term in each]

            value, *gradient = self._add_up(terms, curve.points)
            return value, gradient

        total = jax.custom_vjp(lambda free, curve: sums(free, curve)[0])
        total.defvjp(sums, lambda gradient, scale: ([scale * part for part in gradient], None))
        return total(free, curve)

    def _add_up(self, terms: Callable[[Points], list[Array]], points: Points) -> list[Array]:
        zeros = [jnp.zeros((), points.y.dtype)] * (1 + len(self.structure.free))
        rows, style = self.tiling

        def add(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
            return [a + b for a, b in zip(left, right, strict=True)]

        def update(totals: list[Array], tile: Points) -> list[Array]:
            if style == "carried":
                return add(totals, terms(jax.tree.map(lambda column: column[0], tile)))
            if style == "joint":
                return add(totals, lax.reduce(terms(tile), zeros, add, (0,)))
            return add(totals, [term.sum() for term in terms(tile)])

        if style == "joint" and self.function.pointwise:
            rows = max(rows, _LONG_SUM)
        return over_tiles(update, zeros, points, self.count, rows)
