"""The mixture for one curve, as a NumPyro model with the labels summed out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array, lax

from jaxfit._backend.programs import Function
from jaxfit._backend.routines import subroutine
from jaxfit._backend.sums import Tiling, over_tiles
from jaxfit.solver.points import Points

NOISE, SCATTER = "noise", "scatter"  # a factor on sigma, and a term added to it in quadrature
FRACTION, MEAN, LOG_VARIANCE = "outlier_fraction", "outlier_mean", "outlier_log_variance"
OUTLIERS = FRACTION, MEAN, LOG_VARIANCE


class Structure(NamedTuple):
    """What a sampler is compiled for."""

    names: tuple[str, ...]  # the model's parameters, then the noise's and the outliers'
    roles: tuple[str, ...]  # of those that are not the model's. Without sigma a scatter is NOISE.
    free: tuple[int, ...]  # in the sampler's order: nonlinear, linear, then the others
    linear: tuple[int, ...]  # the positions in `free` of those that are measured from their best
    logarithmic: tuple[int, ...]  # those whose default prior is log-normal

    @property
    def own(self) -> int:
        """How many of the parameters are the model's."""
        return len(self.names) - len(self.roles)

    def nuisance(self, values: Iterable) -> dict[str, Any]:
        """Of a value for each parameter, those that are not the model's, by their roles."""
        return dict(zip(self.roles, list(values)[self.own :], strict=True))

    @property
    def shapes(self) -> int:
        """How many of the model's free parameters come before the linear ones."""
        return sum(index < self.own for index in self.free) - len(self.linear)


class Curve(NamedTuple):
    """One curve's points, and arrays with a number for each free parameter."""

    points: Points
    values: Any  # of all parameters: the best start
    low: Array
    high: Array
    loc: Array  # of the default prior
    scale: Array
    sigma: Any = None  # a typical one, to compare a scatter with


def point_weight(nuisance: Mapping[str, Array], weight: Array) -> Array:
    """One over an inlier's standard deviation, from one over its sigma."""
    if SCATTER in nuisance:
        return weight * lax.rsqrt(1 + (nuisance[SCATTER] * weight) ** 2)
    return weight / nuisance.get(NOISE, 1)


def point_density(mean: Array, nuisance: Mapping[str, Array], point: Points) -> tuple[Array, Array]:
    """A point's log density, less a constant, and the probability that it is an outlier."""
    weight = point_weight(nuisance, jnp.where(point.weight > 0, point.weight, 1))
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
        numpyro.factor("y", self.add_up(self._log_densities, self.prior_model(curve), curve)[0])

    def prior_model(self, curve: Curve) -> list[Any]:
        free = []
        for index, loc, scale in zip(self.structure.free, curve.loc, curve.scale, strict=True):
            name = self.structure.names[index]
            family = dist.LogNormal if index in self.structure.logarithmic else dist.Normal
            default = family(loc, scale, validate_args=False)
            free.append(numpyro.sample(name, self.priors.get(name, default)))
        return free

    def predict(self, free: Sequence[Array], curve: Curve, x: Any) -> Array:
        values = self._values(free, curve)[: self.structure.own]
        model: Callable = lambda x: self.function(self.constants, x, values)  # noqa: E731
        if self.function.pointwise and jax.tree.leaves(x)[0].ndim:
            model = jax.vmap(model)
        return model(x)

    def slope(self, free: Sequence[Array], curve: Curve, x: Any, position: int) -> Array:
        """The model's derivative by one free parameter.

        Autodiff gives NaN where a term has saturated, as in a Hill curve at dose zero. The sampler
        stays exact with zero in its place, since gradients only make its proposals.
        """

        def moved(value: Array) -> Array:
            return self.predict([*free[:position], value, *free[position + 1 :]], curve, x)

        derivative = jax.jacfwd(moved)(free[position])
        return jnp.where(jnp.isfinite(derivative), derivative, 0)

    def nuisance(self, free: Sequence[Array], curve: Curve) -> dict[str, Array]:
        return self.structure.nuisance(self._values(free, curve))

    def widening(self, free: Sequence[Array], curve: Curve) -> Array:
        """How many times noisier a typical point is than at the best start."""
        start, now = self.structure.nuisance(curve.values), self.nuisance(free, curve)
        return point_weight(start, 1 / curve.sigma) / point_weight(now, 1 / curve.sigma)

    def outlier_probability(self, free: Sequence[Array], curve: Curve) -> Array:
        mean = self.predict(free, curve, curve.points.x)
        return point_density(mean, self.nuisance(free, curve), curve.points)[1]

    def derivatives(self, free: Sequence[Array], curve: Curve, tile: Points) -> tuple:
        """The points' log densities, the derivatives of those by the model's value and by each
        free nuisance parameter, and the model's own derivatives."""
        structure, nuisance = self.structure, self.nuisance(free, curve)
        moving = [structure.roles[i - structure.own] for i in structure.free if i >= structure.own]

        def density(mean: Array, *values: Array) -> Array:
            return point_density(mean, nuisance | dict(zip(moving, values, strict=True)), tile)[0]

        mean = self.predict(free, curve, tile.x)
        spread = [jnp.broadcast_to(nuisance[name], mean.shape) for name in moving]
        value, pull_back = jax.vjp(density, mean, *spread)
        by_mean, *by_nuisance = pull_back(jnp.ones_like(value))
        jacobian = [self.slope(free, curve, tile.x, i) for i in range(len(free) - len(moving))]
        return value, by_mean, by_nuisance, jacobian

    def add_up(self, terms: Callable, inputs: list[Array], curve: Curve) -> list[Array]:
        """Differentiable sums over the points, in one pass that stores nothing.

        ``terms(inputs, curve, tile)`` gives a list of terms, and then their derivatives by each of
        the inputs.
        """

        def sums(inputs: list[Array], curve: Curve) -> list[list[Array]]:
            return self._fold(lambda tile: terms(inputs, curve, tile), curve.points)

        def jvp(primals: tuple, tangents: tuple) -> tuple[list[Array], list[Any]]:
            totals, *derivatives = sums(*primals)
            rows = zip(*derivatives, strict=True)
            return totals, [sum(map(jnp.multiply, row, tangents[0])) for row in rows]

        total = jax.custom_jvp(lambda inputs, curve: sums(inputs, curve)[0])
        total.defjvp(jvp)
        return total(inputs, curve._replace(values=list(curve.values)))

    def _values(self, free: Sequence[Array], curve: Curve) -> list[Array]:
        moved = dict(zip(self.structure.free, free, strict=True))
        return [moved.get(index, value) for index, value in enumerate(curve.values)]

    def _log_densities(self, free: list[Array], curve: Curve, tile: Points) -> list[list[Array]]:
        value, by_mean, by_nuisance, jacobian = self.derivatives(free, curve, tile)
        return [[term] for term in (value, *(by_mean * j for j in jacobian), *by_nuisance)]

    def _fold(self, terms: Callable[[Points], Any], points: Points) -> Any:
        """Sum a tree of terms over the points that have weight, as the tiling says."""
        rows, style = self.tiling
        if style == "native":
            rows = 1  # a point at a time, so that under vmap the lanes fill the vectors

        def first(tile: Points) -> Points:
            return jax.tree.map(lambda a: a[0] if style == "native" else a[:rows], tile)

        @jax.jit  # traced once, for its structure and for the loop
        def counted(tile: Points) -> Any:
            return jax.tree.map(lambda term: jnp.where(tile.weight > 0, term, 0), terms(tile))

        def update(totals: Any, tile: Points) -> Any:
            return jax.tree.map(lax.add, totals, jax.tree.map(jnp.sum, counted(first(tile))))

        zeros = jax.tree.map(lambda a: jnp.zeros((), a.dtype), counted.eval_shape(first(points)))
        return subroutine(lambda: over_tiles(update, zeros, points, self.count, rows))()
