"""A chunk's posteriors, in coordinates that make each one nearly a standard normal.

Each curve has a lane per chain. Parameters become unbounded coordinates z, and a ``Frame`` whitens
those. A position is a list of scalars, so that under ``vmap`` the lanes fill the vectors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from numpyro.infer.util import log_density

from jaxfit.batch.layout import Demands
from jaxfit.bayes.density import NOISE, Curve, Density, Structure, point_density
from jaxfit.core.objectives import Squares
from jaxfit.core.setup import Chunk, Function
from jaxfit.core.sums import Tiling
from jaxfit.core.survey import load

DEMANDS = Demands(depth=64, chained=True)  # the depth keeps a call's draws to a few megabytes


class Brief(NamedTuple):
    """What a sampler is told of each curve. The arrays end in ``(parameters, curves)``."""

    modes: np.ndarray  # the starts, best first, with the fixed parameters' values
    loc: np.ndarray  # of the default priors
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def chunk(self, lengths: np.ndarray, streams: np.ndarray) -> Chunk:
        """As the scheduler takes it. ``streams`` numbers each curve's random numbers."""
        extra = np.stack([self.loc, self.scale, np.broadcast_to(streams, self.loc.shape)])
        return Chunk({}, lengths, np.concatenate([extra, self.modes]), self.low, self.high)


class Frame(NamedTuple):
    """z = origin + factor · position, with a lower-triangular factor."""

    origin: Array  # (D, C)
    factor: Array  # (C, D, D)

    def locate(self, z: Array) -> Array:
        """The positions of ``(K, D, C)`` coordinates."""
        return solve_triangular(self.factor, (z - self.origin).T, lower=True).T


class Lane(NamedTuple):
    curve: Curve
    origin: list[Array]
    factor: list[list[Array]]

    def z(self, position: Sequence[Array]) -> list[Array]:
        return [
            origin + sum(entry * along for entry, along in zip(row, position, strict=False))
            for origin, row in zip(self.origin, self.factor, strict=True)
        ]


@dataclass(frozen=True)
class Target:
    density: Density
    curves: Curve  # with the curves on the last axis
    modes: Array  # (M, D, C), as z
    streams: Array
    chains: int

    @classmethod
    def of(
        cls,
        structure: Structure,
        chains: int,
        function: Function,
        tiling: Tiling,
        constants: Sequence,
        priors: dict,
        chunk: Chunk,
    ) -> "Target":
        (loc, scale, streams), modes = chunk.start[:3], chunk.start[3:]
        points = load(chunk, Squares(), tiling)[0]
        curves = Curve(points, *map(list, (modes[0], chunk.low, chunk.high, loc, scale)))
        density = Density(structure, function, constants, priors, tiling, chunk.length.max())
        free = np.array(structure.free)
        z = _unbounded(modes[:, free], chunk.low[free], chunk.high[free])
        return cls(density, curves, z, streams[0].astype(jnp.uint32), chains)

    def parameters(self, z: Sequence[Array], curve: Curve) -> tuple[list[Array], Any]:
        """The free parameters at ``z``, and the log of the map's Jacobian."""
        free = self.density.structure.free
        pairs = [_bounded(v, curve.low[i], curve.high[i]) for v, i in zip(z, free, strict=True)]
        return [value for value, _ in pairs], sum(log_slope for _, log_slope in pairs)

    def potential(self, lane: Lane, position: Sequence[Array]) -> Array:
        return -self._log_density(self.density.model, lane.z(position), lane.curve)

    def lanes(self, frame: Frame) -> Lane:
        """Every chain's own copy of its curve, for ``over_lanes``."""
        factor = [[frame.factor[:, i, j] for j in range(i + 1)] for i in range(len(frame.origin))]
        lanes = jax.tree.map(self.spread, Lane(self.curves, list(frame.origin), factor))
        points = jax.tree.map(lambda a: jnp.moveaxis(a, -1, self._lane_axis), lanes.curve.points)
        return lanes._replace(curve=lanes.curve._replace(points=points))

    def over_lanes(self, function: Callable) -> Callable:
        """Map ``function(lane, arguments)`` over lanes, which the arguments have first."""
        axes: Any = (self._lane_axis, *[0] * (len(Curve._fields) - 1))
        return jax.vmap(function, (Lane(Curve(*axes), 0, 0), 0))  # type: ignore[arg-type]

    def spread(self, values: Array) -> Array:
        """From ``(..., C)`` to ``(..., lanes)``."""
        return jnp.tile(values, self.chains)

    def by_chain(self, values: Array) -> Array:
        """From ``(..., lanes)`` to ``(..., chains, C)``."""
        return values.reshape(*values.shape[:-1], self.chains, -1)

    def keys(self, seed: Array) -> Array:
        """A random key for each lane, which does not depend on the curve's neighbours."""
        root = jax.random.wrap_key_data(seed, impl=IMPL)
        split = lambda stream: jax.random.split(jax.random.fold_in(root, stream), self.chains)  # noqa: E731
        return jax.vmap(split, out_axes=1)(self.streams).ravel()

    def first_positions(self, modes: Array) -> Array:
        """``(D, lanes)``: the chains take the ``(M, D, C)`` modes in turn."""
        return jnp.concatenate([modes[i % len(modes)] for i in range(self.chains)], axis=-1)

    def first_frame(self) -> Frame:
        """The frame that the curvature at the best start gives."""
        rows = jax.vmap(self._curvature_rows, -1)(self.modes[0], self.curves)
        # QR does not square the condition number. Reversing the columns makes R⁻¹ lower-triangular.
        root = jnp.linalg.qr(rows[..., ::-1], mode="r")[:, ::-1, ::-1]
        identity = jnp.broadcast_to(jnp.eye(root.shape[-1]), root.shape)
        return Frame(self.modes[0], solve_triangular(root, identity, lower=True))

    def report(self, frame: Frame, positions: Array) -> tuple[Array, Array]:
        """From ``(draws, D, lanes)``, the parameters as ``(D, chains, draws, C)``, and the
        ``(N, C)`` probabilities that the points are outliers."""
        lanes = self.lanes(frame)

        def look(lane: Lane, position: list[Array]) -> tuple[list[Array], Array]:
            free = self.parameters(lane.z(position), lane.curve)[0]
            return free, self.density.outlier_probability(free, lane.curve)

        def add(total: Array, position: Array) -> tuple[Array, Array]:
            free, probability = self.over_lanes(look)(lanes, list(position))
            return total + probability, jnp.stack(free)

        zero = jnp.zeros((positions.shape[-1], len(self.curves.points.y)))
        total, draws = lax.scan(add, zero, positions)
        probability = self.by_chain(total.T).mean(1) / len(positions)
        return jnp.moveaxis(self.by_chain(draws), 0, 2), probability

    @property
    def _lane_axis(self) -> int:
        return -1 if self.density.tiling.style == "carried" else 0

    def _log_density(self, model: Callable, z: Sequence[Array], curve: Curve) -> Array:
        structure = self.density.structure
        values, log_slope = self.parameters(z, curve)
        sites = {structure.names[i]: value for i, value in zip(structure.free, values, strict=True)}
        return log_density(model, (curve,), {}, sites)[0] + log_slope

    def _curvature_rows(self, z: Array, curve: Curve) -> Array:
        """A matrix whose Gram matrix is the information in the points and the priors."""
        points, ones = curve.points, [jnp.ones(())] * len(z)
        free, slopes = jax.jvp(lambda z: self.parameters(z, curve)[0], (list(z),), (ones,))
        mean, nuisance = self.density.predict(free, curve, points.x)
        inlier = jnp.sqrt(1 - point_density(mean, nuisance, points)[1])
        _, _, scores, jacobian = self.density.derivatives(free, curve, points)
        weight = inlier * points.weight / nuisance.get(NOISE, 1)
        blocks = [[column * weight for column in jacobian], scores]
        data = jax.scipy.linalg.block_diag(*(jnp.stack(block, 1) for block in blocks if block))
        counted = jnp.tile(points.weight > 0, len(data) // len(weight))[:, None]
        data = jnp.where(counted & jnp.isfinite(data), data * jnp.stack(slopes), 0)

        pull = jax.grad(lambda z: self._log_density(self.density.prior_model, z, curve))
        force, stiffness = map(jnp.stack, jax.jvp(pull, (list(z),), (ones,)))
        # Near a bound the prior has a slope and no curvature, and is about one unit of z wide.
        bounded = jnp.stack([_has_bound(curve, i) for i in self.density.structure.free])
        least = jnp.where(bounded, 0.3, jnp.where(stiffness == 0, force**2, 0))
        return jnp.concatenate([data, jnp.diag(jnp.sqrt(jnp.fmax(abs(stiffness), least)))])


IMPL = "threefry2x32"


def _has_bound(curve: Curve, index: int) -> Array:
    return jnp.isfinite(curve.low[index]) | jnp.isfinite(curve.high[index])


def _bounded(z: Array, low: Array, high: Array) -> tuple[Array, Array]:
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
    return jnp.where(either, value, z), exponent - 2 * jnp.log(damping)


def _unbounded(value: Array, low: Array, high: Array) -> Array:
    has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
    z = jnp.log(jnp.where(has_low, value - low, 1) / jnp.where(has_high, high - value, 1))
    return jnp.where(low == high, 0, jnp.where(has_low | has_high, z, value))
