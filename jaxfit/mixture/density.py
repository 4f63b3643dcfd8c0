"""The posterior density of one curve, with the points' labels summed out.

With the outliers' fraction P, mean Y and variance V, a measurement has the density

    (1 − P) · N(y; model(x), s²)  +  P · N(y; Y, V + s²)

where s is its sigma, times the ``noise`` or with the ``scatter`` added in quadrature. For an upper
limit each N(y; μ, v) becomes the probability Φ((y − μ)/√v), and for a lower one Φ((μ − y)/√v).
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import log_ndtr
from numpyro.distributions import Distribution

from jaxfit._backend.programs import Function
from jaxfit._backend.routines import subroutine
from jaxfit._backend.series import log, vectorised
from jaxfit._backend.subexpressions import streamlined
from jaxfit._backend.sums import Tiling, over_tiles
from jaxfit.solver.points import Points

NOISE, SCATTER = "noise", "scatter"  # a factor on sigma, and a term added to it in quadrature
FRACTION, MEAN, LOG_VARIANCE = "outlier_fraction", "outlier_mean", "outlier_log_variance"
OUTLIERS = FRACTION, MEAN, LOG_VARIANCE

_FAR_TAIL = 1e4  # deviations, beyond which the derivative of ln Φ would cancel to nothing


class Variables(NamedTuple):
    """The posterior's parameters, which a sampler is compiled for."""

    names: tuple[str, ...]  # the model's, then the nuisance parameters: noise and outliers
    roles: tuple[str, ...]  # of the nuisance parameters. Without sigma, a scatter's is NOISE.
    free: tuple[int, ...]  # their numbers, in the sampler's order: nonlinear, linear, nuisance
    n_linear: int  # how many are measured from their least-squares values: see ``coordinates``
    logarithmic: tuple[int, ...]  # the numbers of those whose prior may be log-normal
    backward: bool = False  # whether the model is differentiated in reverse mode

    @property
    def n_model(self) -> int:
        """How many of the parameters are the model's."""
        return len(self.names) - len(self.roles)

    @property
    def n_nonlinear(self) -> int:
        """How many of the free parameters come before the linear ones."""
        return sum(index < self.n_model for index in self.free) - self.n_linear

    @property
    def linear(self) -> range:
        """The positions of the linear parameters among the free."""
        return range(self.n_nonlinear, self.n_nonlinear + self.n_linear)

    def nuisance(self, values: Iterable) -> dict[str, Any]:
        """Of a value for each parameter, those that are not the model's, by their roles."""
        return dict(zip(self.roles, list(values)[self.n_model :], strict=True))


class CurveData(NamedTuple):
    """One curve's points and priors. D is the number of free parameters."""

    points: Points  # (N,). Where there are limits, ``extra["side"]`` is that of ``side_of``.
    start: Any  # (all parameters,): the best mode, which has the fixed values too
    low: Array  # (D,): the bounds, which truncate the priors
    high: Array
    loc: Array  # (D,): the mean of a normal prior
    scale: Array  # (D,): its standard deviation
    logged: Array  # (D,): positive where that prior is on the logarithm
    priors: Mapping[int, Distribution]  # by parameter, those that take the place of the normal
    sigma: Any = None  # a typical one, to compare a scatter with


def point_weight(nuisance: Mapping[str, Array], weight: Array) -> Array:
    """One over an inlier's standard deviation, from one over its sigma."""
    if SCATTER in nuisance:
        return weight * lax.rsqrt(1 + (nuisance[SCATTER] * weight) ** 2)
    return weight / nuisance.get(NOISE, 1)


def point_density(mean: Array, nuisance: Mapping[str, Array], point: Points) -> tuple[Array, Array]:
    """A point's log density, less a constant, and the probability that it is an outlier."""
    weight = point_weight(nuisance, jnp.where(point.weight > 0, point.weight, 1))
    near, near_factor = _component(mean, weight, point)
    if FRACTION not in nuisance:
        return near + log(near_factor), jnp.zeros_like(near)
    outlier_weight = lax.rsqrt(jnp.exp(nuisance[LOG_VARIANCE]) + weight**-2)
    far, far_factor = _component(nuisance[MEAN], outlier_weight, point)
    # logaddexp, arranged to need one exponential and one logarithm in all.
    close = near > far
    lesser = jnp.exp(jnp.where(close, far - near, near - far))
    inlier = (1 - nuisance[FRACTION]) * near_factor * jnp.where(close, 1, lesser)
    outlier = nuisance[FRACTION] * far_factor * jnp.where(close, lesser, 1)
    total = inlier + outlier
    return jnp.where(close, near, far) + log(total), outlier / total


def _component(mean: Array, weight: Array, point: Points) -> tuple[Array, Array]:
    """(a, b), where b·eᵃ is the point's likelihood under a normal of deviation 1/weight."""
    z = (point.y - mean) * weight
    if "side" not in point.extra:
        return -0.5 * z**2, weight
    side = point.extra["side"]
    within = jnp.maximum(side * z, -_FAR_TAIL)
    of_limit = log_ndtr(within) - jnp.where(side * z < within, (z**2 - within**2) / 2, 0)
    return jnp.where(side != 0, of_limit, -0.5 * z**2), jnp.where(side != 0, 1, weight)


@dataclass(frozen=True)
class Density:
    """The density of any one curve of a chunk. ``free`` is a value for each free parameter."""

    variables: Variables
    function: Function  # the model
    constants: Sequence[Array]  # those that it closes over
    tiling: Tiling
    count: Array  # how many rows hold points in any curve of the chunk

    def log_posterior(self, free: Sequence[Array], curve: CurveData) -> Array:
        """Less a constant, and within the bounds."""
        likelihood = self.add_up(self._log_densities, list(free), curve)[0]
        return self.log_prior(free, curve) + likelihood

    def log_prior(self, free: Sequence[Array], curve: CurveData) -> Array:
        """Less a constant, and within the bounds."""
        terms = []
        for position, (index, value) in enumerate(zip(self.variables.free, free, strict=True)):
            if index in curve.priors:
                terms.append(curve.priors[index].log_prob(value))
                continue
            if index in self.variables.logarithmic:
                logged = curve.logged[position] > 0
                logarithm = log(jnp.where(logged, value, 1))
                value = jnp.where(logged, logarithm, value)
                terms.append(-logarithm)
            terms.append(-0.5 * ((value - curve.loc[position]) / curve.scale[position]) ** 2)
        return sum(terms[1:], terms[0])

    def predict(self, free: Sequence[Array], curve: CurveData, x: Any) -> Array:
        """The model at x."""
        values = self._values(free, curve)[: self.variables.n_model]
        model: Callable = partial(vectorised(self.function), self.constants, params=values)
        if self.function.pointwise and jax.tree.leaves(x)[0].ndim:
            model = jax.vmap(model)
        return model(x)

    def slope(self, free: Sequence[Array], curve: CurveData, x: Any, position: int) -> Array:
        """The model's derivative by one free parameter.

        Autodiff gives NaN where a term has saturated, as in a Hill curve at dose zero. The sampler
        stays exact with zero in its place, since gradients only make its proposals.
        """

        def moved(value: Array) -> Array:
            return self.predict([*free[:position], value, *free[position + 1 :]], curve, x)

        derivative = jax.jacfwd(moved)(free[position])
        return jnp.where(jnp.isfinite(derivative), derivative, 0)

    def jacobian(self, free: Sequence[Array], curve: CurveData, x: Any) -> list[Array]:
        """The model's ``slope`` by each of its free parameters."""
        count = self.variables.n_nonlinear + self.variables.n_linear
        if not self.variables.backward or jax.tree.leaves(x)[0].ndim:
            return [self.slope(free, curve, x, position) for position in range(count)]
        gradient = jax.grad(self.predict)(list(free), curve, x)[:count]
        return [jnp.where(jnp.isfinite(each), each, 0) for each in gradient]

    def nuisance(self, free: Sequence[Array], curve: CurveData) -> dict[str, Array]:
        """The nuisance parameters by role, fixed ones included."""
        return self.variables.nuisance(self._values(free, curve))

    def noise_ratio(self, free: Sequence[Array], curve: CurveData) -> Array:
        """How many times noisier a typical point is than at the best mode."""
        start, now = self.variables.nuisance(curve.start), self.nuisance(free, curve)
        return point_weight(start, 1 / curve.sigma) / point_weight(now, 1 / curve.sigma)

    def outlier_probability(self, free: Sequence[Array], curve: CurveData) -> Array:
        """``(N,)``, given these values."""
        mean = self.predict(free, curve, curve.points.x)
        return point_density(mean, self.nuisance(free, curve), curve.points)[1]

    def derivatives(self, free: Sequence[Array], curve: CurveData, tile: Points) -> tuple:
        """The points' log densities, the derivatives of those by the model's value and by each
        free nuisance parameter, and the model's own derivatives."""
        variables, nuisance, own = (
            self.variables,
            self.nuisance(free, curve),
            self.variables.n_model,
        )
        moving = [variables.roles[index - own] for index in variables.free if index >= own]

        def density(mean: Array, *values: Array) -> Array:
            return point_density(mean, nuisance | dict(zip(moving, values, strict=True)), tile)[0]

        mean = self.predict(free, curve, tile.x)
        spread = [jnp.broadcast_to(nuisance[name], mean.shape) for name in moving]
        value, pull_back = jax.vjp(density, mean, *spread)
        by_mean, *by_nuisance = pull_back(jnp.ones_like(value))
        return value, by_mean, by_nuisance, self.jacobian(free, curve, tile.x)

    def add_up(self, terms: Callable, inputs: list[Array], curve: CurveData) -> list[Array]:
        """Differentiable sums over the points, in one pass that stores nothing.

        ``terms(inputs, curve, tile)`` gives a list of terms, and then their derivatives by each of
        the inputs.
        """

        def sums(inputs: list[Array], curve: CurveData, end: int | None = None) -> list[list]:
            return self._fold(lambda tile: terms(inputs, curve, tile)[:end], curve.points)

        def jvp(primals: tuple, tangents: tuple) -> tuple[list[Array], list[Any]]:
            totals, *derivatives = sums(*primals)
            rows = zip(*derivatives, strict=True)
            return totals, [sum(map(jnp.multiply, row, tangents[0], strict=False)) for row in rows]

        total = jax.custom_jvp(lambda inputs, curve: sums(inputs, curve, 1)[0])
        total.defjvp(jvp)
        return total(inputs, curve._replace(start=list(curve.start), priors={}))

    def _values(self, free: Sequence[Array], curve: CurveData) -> list[Array]:
        moved = dict(zip(self.variables.free, free, strict=True))
        return [moved.get(index, value) for index, value in enumerate(curve.start)]

    def _log_densities(self, free: list[Array], curve: CurveData, tile: Points) -> list[list]:
        value, by_mean, by_nuisance, jacobian = self.derivatives(free, curve, tile)
        return [[term] for term in (value, *(by_mean * j for j in jacobian), *by_nuisance)]

    def _fold(self, terms: Callable[[Points], Any], points: Points) -> Any:
        """Sum a tree of terms over the points that have weight, as the tiling says."""
        rows, style = self.tiling
        if style == "native":
            rows = 1  # a point at a time, so that under vmap the chains fill the vectors

        def first(tile: Points) -> Points:
            return jax.tree.map(lambda a: a[0] if style == "native" else a[:rows], tile)

        def counted(tile: Points) -> Any:
            return jax.tree.map(lambda term: jnp.where(tile.weight > 0, term, 0).sum(), terms(tile))

        def total() -> Any:
            each = streamlined(counted, first(points))
            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(each, first(points)))

            def update(totals: Any, tile: Points) -> Any:
                return jax.tree.map(lax.add, totals, each(first(tile)))

            return over_tiles(update, zeros, points, self.count, rows)

        return subroutine(total)()
