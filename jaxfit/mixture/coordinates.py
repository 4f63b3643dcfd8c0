"""The coordinates in which each posterior is nearly a standard normal, and its potential there.

Three maps lead from a chain's position to its curve's free parameters:

1. ``Whitening`` is affine, and gives the unbounded coordinates z. It stands for the mass matrix.
2. A parameter in which the model is linear, such as an amplitude, is measured from its
   least-squares value given the others, in units of its error there. That straightens the ridges
   and funnels of a poorly determined curve, which no constant mass matrix can.
3. ``bounded`` brings each coordinate within its bounds.

A chunk has C curves with D free parameters. Its chains lie end to end, so positions are
``(C · chains, D)``.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import block_diag, solve_triangular

from jaxfit._backend.programs import Function
from jaxfit._backend.routines import entries, for_each, once
from jaxfit._backend.series import log
from jaxfit._backend.sums import Tiling, add_up, matvec, over_tiles
from jaxfit.mixture.density import CurveData, Density, Variables, point_weight
from jaxfit.noise.censored import LIMITS, limit_terms, side_of
from jaxfit.solver.objective import LeastSquares
from jaxfit.solver.points import Chunk, Points, load

_BOUNDED_CURVATURE = 0.3  # of a prior near its bound, where it is about two units of z wide


class Whitening(NamedTuple):
    """z = origin + factor · position. The inverse mass matrix in z is factor · factorᵀ."""

    origin: Array  # (C, D)
    factor: Array  # (C, D, D), lower-triangular

    def positions(self, z: Array) -> Array:
        """Those of ``(C, K, D)`` coordinates."""
        return _solve_lower(self.factor, (z - self.origin[:, None]).mT).mT


class ChainData(NamedTuple):
    """A chain's own copy of what it reads."""

    curve: CurveData
    whitening: Whitening

    def z(self, position: Array) -> Array:
        return self.whitening.origin + matvec(self.whitening.factor, position)


@dataclass(frozen=True)
class ChunkPosterior:
    """The posteriors of a chunk's curves, as the samplers see them."""

    density: Density
    curves: CurveData  # with the curves on the first axis
    modes: Array  # (C, modes, D), as z
    starts: Array  # (C, chains, D), as z
    streams: Array  # (C,): which random numbers each curve gets
    chains: int  # for each curve

    @classmethod
    def of(
        cls,
        variables: Variables,
        chains: int,
        function: Function,
        tiling: Tiling,
        constants: Sequence,
        chunk: Chunk,
    ) -> "ChunkPosterior":
        """The chunk's inputs are the fields of an ``Initialization``."""
        inputs, free = chunk.inputs, np.array(variables.free)
        density = Density(variables, function, constants, tiling, chunk.length.max())
        points = load(chunk, LeastSquares(), tiling)[0]
        if points.extra.keys() & {*LIMITS}:
            points = points._replace(extra={"side": side_of(points.extra)})
        of_free = (inputs[name][free] for name in ("low", "high", "loc", "scale", "logged"))
        curves = CurveData(points, inputs["modes"][0], *of_free, inputs["priors"])  # type: ignore[call-arg]
        places = jnp.concatenate([inputs["modes"][:, free], inputs["starts"]])
        curves, places = jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), (curves, places))

        def prepare(curve: CurveData, places: Array) -> tuple[CurveData, Array]:
            curve = _with_least_squares_weights(density, curve, list(places[0]))
            return curve, jax.vmap(partial(from_parameters, density, curve))(places)

        streams = inputs["stream"].astype(jnp.uint32)
        curves, z = jax.vmap(prepare)(curves, places)
        return cls(density, curves, z[:, :-chains], z[:, -chains:], streams, chains)

    def potential(self, chain: ChainData, position: Array) -> Array:
        """Minus the log density of one chain's position."""
        values, log_slope = to_parameters(self.density, chain.curve, chain.z(position))
        return -self.density.log_posterior(values, chain.curve) - log_slope

    def chain_data(self, whitening: Whitening) -> ChainData:
        """That of every chain, for ``over_chains``."""
        data = jax.tree.map(self.spread, ChainData(self.curves, whitening))
        points = jax.tree.map(lambda a: jnp.moveaxis(a, 0, self._chain_axis), data.curve.points)
        return data._replace(curve=data.curve._replace(points=points))

    def over_chains(self, function: Callable) -> Callable:
        """Map ``function(chain_data, arguments)`` over chains, which the arguments have first."""
        axes: Any = (self._chain_axis, *[0] * (len(CurveData._fields) - 1))
        return jax.vmap(function, (ChainData(CurveData(*axes), 0), 0))  # type: ignore[arg-type]

    def spread(self, values: Array) -> Array:
        """From ``(C, ...)`` to ``(C · chains, ...)``."""
        return jnp.repeat(values, self.chains, axis=0)

    def by_curve(self, values: Array) -> Array:
        """From ``(C · chains, ...)`` to ``(C, chains, ...)``."""
        return values.reshape(-1, self.chains, *values.shape[1:])

    def keys(self, seed: Array) -> Array:
        """A random key for each chain, which does not depend on the curve's neighbours."""
        root = jax.random.wrap_key_data(seed, impl="threefry2x32")
        by_curve = jax.vmap(partial(jax.random.fold_in, root))(self.streams)
        return jax.vmap(partial(jax.random.split, num=self.chains))(by_curve).ravel()

    def first_positions(self, whitening: Whitening) -> Array:
        """Where each chain begins."""
        return lax.collapse(whitening.positions(self.starts), 0, 2)

    def first_whitening(self) -> Whitening:
        """That which the curvature at the best mode gives (Laplace's approximation)."""
        rows = jax.vmap(self._curvature_rows)(self.curves)
        # QR does not square the condition number. Reversing the columns makes R⁻¹ lower-triangular.
        root = for_each(lambda a: jnp.linalg.qr(a[:, ::-1], mode="r")[::-1, ::-1], rows)
        identity = jnp.broadcast_to(jnp.eye(root.shape[-1]), root.shape)
        linear = np.isin(np.arange(root.shape[-1]), self.density.variables.linear)
        root = jnp.where(linear[:, None], identity, root)  # these are in units of their errors
        return Whitening(self.modes[:, 0], _solve_lower(root, identity))

    def report(self, whitening: Whitening, positions: Array) -> tuple[Array, Array]:
        """From ``(draws, C · chains, D)``, the parameters as ``(D, chains, draws, C)``, and the
        ``(N, C)`` probabilities that the points are outliers."""
        data = self.chain_data(whitening)

        def parameters(chain: ChainData, position: Array) -> Array:
            return jnp.stack(to_parameters(self.density, chain.curve, chain.z(position))[0])

        draws = lax.map(partial(self.over_chains(parameters), data), positions)
        draws = draws.reshape(len(draws), -1, self.chains, draws.shape[-1])
        return draws.transpose(3, 2, 0, 1), self._outlier_probability(draws)

    def _outlier_probability(self, draws: Array) -> Array:
        """``(N, C)``: its mean over ``(draws, C, chains, D)``. The padding is not worked on."""
        density, points = self.density, jax.tree.map(lambda a: a.swapaxes(0, 1), self.curves.points)

        def of_curve(curve: CurveData, chains: Array) -> Array:
            found = jax.vmap(lambda free: density.outlier_probability(list(free), curve))(chains)
            return once(found).mean(0)

        def fill(done: tuple[Array, Array], tile: Points) -> tuple[Array, Array]:
            curves = self.curves._replace(points=jax.tree.map(lambda a: a.swapaxes(0, 1), tile))
            total, _ = lax.scan(
                lambda total, draw: (total + jax.vmap(of_curve)(curves, draw), None),
                jnp.zeros_like(curves.points.y),
                draws,
            )
            column = lax.dynamic_update_slice_in_dim(done[0], total.T / len(draws), done[1], 0)
            return column, done[1] + len(tile.y)

        empty = jnp.zeros_like(points.y), jnp.int32(0)
        return over_tiles(fill, empty, points, density.count, density.tiling.rows)[0]

    @property
    def _chain_axis(self) -> int:
        """That of the points' arrays."""
        return -1 if self.density.tiling.style == "native" else 0

    def _curvature_rows(self, curve: CurveData) -> Array:
        """A matrix whose Gram matrix is the information in the points and the priors."""
        density, points = self.density, curve.points
        start, low, high = curve.start[np.array(density.variables.free)], curve.low, curve.high

        def log_prior(z: Array) -> tuple[Array, Array]:
            values, log_slopes = bounded(z, low, high)
            return density.log_prior(list(values), curve) + log_slopes.sum(), values

        at = (unbounded(start, low, high),), (jnp.ones_like(start),)
        (gradient, _), (curvature, slopes) = jax.jvp(jax.grad(log_prior, has_aux=True), *at)
        # A prior may have a slope and no curvature, as any does near a bound.
        least = jnp.where(curvature == 0, gradient**2, 0)
        least = jnp.where(jnp.isfinite(low) | jnp.isfinite(high), _BOUNDED_CURVATURE, least)

        _, _, scores, jacobian = density.derivatives(list(start), curve, points)
        blocks = [j * jnp.sqrt(points.extra["precision"]) for j in jacobian], scores
        data = block_diag(*(jnp.stack(part, 1) for part in blocks if part))
        counted = jnp.tile(points.weight > 0, len(data) // len(points.y))[:, None]
        data = jnp.where(counted & jnp.isfinite(data), data * slopes, 0)
        return jnp.concatenate([data, jnp.diag(jnp.sqrt(jnp.fmax(abs(curvature), least)))])


def _with_least_squares_weights(density: Density, curve: CurveData, mode: list[Array]) -> CurveData:
    """The curve with the ``precision`` of each point at its best mode, where outliers have none.

    A limit stands in as the measurement whose cost has the same slope and curvature there: its y
    is the ``working_y`` of iteratively reweighted least squares.
    """
    points = curve.points
    weight = point_weight(density.variables.nuisance(curve.start), points.weight)
    extra = {"precision": (1 - density.outlier_probability(mode, curve)) * weight**2}
    if "side" in points.extra:
        side, mean = points.extra["side"], density.predict(mode, curve, points.x)
        _, residual, factor = limit_terms(side * (points.y - mean) * weight)
        shift = jnp.where(factor * weight > 0, residual / (factor * weight), 0)
        extra["working_y"] = jnp.where(side != 0, mean - side * shift, points.y)
        extra["precision"] *= jnp.where(side != 0, jnp.nan_to_num(factor) ** 2, 1)
    sigma = jnp.sum(points.weight > 0) / points.weight.sum()
    return curve._replace(points=points._replace(extra=points.extra | extra), sigma=sigma)


def _solve_lower(matrices: Array, sides: Array) -> Array:
    return for_each(lambda a, b: solve_triangular(a, b, lower=True), matrices, sides)


def to_parameters(density: Density, curve: CurveData, z: Array) -> tuple[list[Array], Array]:
    """The free parameters at ``z``, and the log of the map's Jacobian less a constant."""
    low, high = curve.low, curve.high
    plain, log_slopes = bounded(z, low, high)
    linear = np.isin(np.arange(len(z)), density.variables.linear)
    values = entries(jnp.where(linear, z, plain))
    terms = [add_up(jnp.where(linear, 0, log_slopes))]

    def place(position: int, centre: Array, width: Array) -> Array:
        values[position], term = bounded(
            centre + width * values[position], low[position], high[position]
        )
        terms.append(term + log(width))
        return values[position]

    _each_linear(density, curve, values, place)
    return values, sum(terms[1:], terms[0])


def from_parameters(density: Density, curve: CurveData, values: Array) -> Array:
    """The z of these values of the free parameters."""
    z = list(unbounded(values, curve.low, curve.high))

    def measure(position: int, centre: Array, width: Array) -> Array:
        z[position] = (z[position] - centre) / width
        return values[position]

    _each_linear(density, curve, list(values), measure)
    return jnp.stack(z)


def bounded(z: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """The identity, exponential or logistic map, and its log slope less a constant.

    NumPyro's transforms are chosen when compiling. Here which bounds are finite is data.
    """
    has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
    both, either = has_low & has_high, has_low | has_high
    from_low = has_low & ~(both & (z > 0))
    exponent = jnp.where(either, jnp.where(from_low, z, -z), 0)
    growth = jnp.exp(exponent)
    damping = 1 + jnp.where(both, growth, 0)
    distance = jnp.where(both, high - low, 1) * growth / damping
    value = jnp.where(from_low, low + distance, high - distance)
    return jnp.where(either, value, z), exponent - 2 * log(damping)


def unbounded(value: Array, low: Array, high: Array) -> Array:
    """The inverse of ``bounded``."""
    has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
    z = jnp.log(jnp.where(has_low, value - low, 1) / jnp.where(has_high, high - value, 1))
    return jnp.where(low == high, 0, jnp.where(has_low | has_high, z, value))


def _each_linear(density: Density, curve: CurveData, values: list[Array], visit: Callable) -> None:
    """Give ``visit(position, centre, width)`` each linear parameter's z given those before it.

    It returns the parameter's value. Any smooth centre and width leave the posterior exact.
    """
    variables = density.variables
    if not variables.linear:
        return
    starts = [curve.start[variables.free[position]] for position in variables.linear]
    size, noise = len(starts), density.noise_ratio(values, curve)
    # The normal equations for a step from the start, as a lower triangle and a last row.
    sums = iter(_normal_sums(density, values[: variables.n_nonlinear], curve))
    matrix = [[next(sums) / noise**2 for _ in range(min(i + 1, size))] for i in range(size + 1)]
    for k, (position, start) in enumerate(zip(variables.linear, starts, strict=True)):
        low, high = curve.low[position], curve.high[position]
        boxed = jnp.isfinite(high - low) & (high > low)
        # Two bounds count as a normal with twice the variance of a flat prior between them.
        walls, prior = jnp.where(boxed, 6 / (high - low) ** 2, 0), curve.scale[position] ** -2
        loc = curve.loc[position]
        if variables.free[position] in variables.logarithmic:
            # A log-normal counts as a normal about its median, as wide as it is at the start.
            logged = curve.logged[position] > 0
            loc = jnp.where(logged, jnp.exp(loc), loc)
            prior = jnp.where(logged, prior / jnp.maximum(loc, start) ** 2, prior)
        matrix[k][k] = matrix[k][k] * (1 + 1e-12) + walls + prior
        matrix[size][k] += prior * (loc - start)
        matrix[size][k] += jnp.where(boxed, walls * ((low + high) / 2 - start), 0)
    for k in reversed(range(size)):
        for i in (*range(k), size):
            share = matrix[max(i, k)][min(i, k)] / matrix[k][k]
            for j in range(min(i + 1, k)):
                matrix[i][j] -= share * matrix[k][j]

    steps: list[Array] = []
    for k, (position, start) in enumerate(zip(variables.linear, starts, strict=True)):
        pull = matrix[size][k] - sum(map(jnp.multiply, matrix[k], steps, strict=False))
        mean, error = start + pull / matrix[k][k], jax.lax.rsqrt(matrix[k][k])
        value = visit(position, *_truncated(mean, error, curve.low[position], curve.high[position]))
        steps.append(value - start)


def _truncated(mean: Array, error: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """Roughly, the centre and width in z of a normal distribution cut off at the bounds."""
    centre = width = jnp.zeros_like(mean)
    for sign, bound in (1, low), (-1, high):
        there = jnp.isfinite(bound)
        inside = sign * (mean - jnp.where(there, bound, mean)) / error
        # Its distance from the bound, in errors, tends to `inside`, or to 1/|inside| if outside.
        outer = (jnp.sqrt(inside**2 + 4) + abs(inside)) / 2
        distance = jnp.where(inside >= 0, outer, 1 / outer)
        centre += jnp.where(there, sign * log(error * distance), 0)
        width += jnp.where(there, jax.lax.rsqrt(1 + distance**2), 0)
    either = jnp.isfinite(low) | jnp.isfinite(high)
    centre, width = jnp.where(either, centre, mean), jnp.where(either, width, error)
    return jnp.where(low == high, 0, centre), jnp.where(low == high, 1, width)


def _normal_sums(density: Density, shapes: list[Array], curve: CurveData) -> list[Array]:
    """The entries of [J r]ᵀ[J r] but the last, for the linear parameters at their starts."""
    variables = density.variables

    def products(shapes: list[Array], curve: CurveData, tile: Points) -> list[Array]:
        free = [*shapes, *(curve.start[index] for index in variables.free[len(shapes) :])]
        columns = [density.slope(free, curve, tile.x, position) for position in variables.linear]
        row = [*columns, tile.extra.get("working_y", tile.y) - density.predict(free, curve, tile.x)]
        weighted = [tile.extra["precision"] * entry for entry in row]
        return [a * b for i, a in enumerate(weighted) for b in columns[: i + 1]]

    def with_derivatives(shapes: list[Array], curve: CurveData, tile: Points) -> list[list[Array]]:
        def along(i: int) -> list[Array]:
            moved = lambda value: products([*shapes[:i], value, *shapes[i + 1 :]], curve, tile)  # noqa: E731
            return [jnp.where(jnp.isfinite(d), d, 0) for d in jax.jacfwd(moved)(shapes[i])]

        return [products(shapes, curve, tile), *map(along, range(len(shapes)))]

    return density.add_up(with_derivatives, shapes, curve)
