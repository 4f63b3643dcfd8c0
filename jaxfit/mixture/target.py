"""A chunk's posteriors, in coordinates that make each one nearly a standard normal.

Each curve has a lane per chain. Parameters become unbounded coordinates z, and a ``Frame`` whitens
those. Positions are ``(lanes, D)``, and the chunk's own arrays have the curves last.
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
from numpyro.handlers import block
from numpyro.infer.util import log_density

from jaxfit._backend.programs import Function
from jaxfit._backend.routines import for_each
from jaxfit._backend.sums import Tiling, add_up
from jaxfit.mixture.coordinates import bounded, from_parameters, to_parameters, unbounded
from jaxfit.mixture.density import Curve, Density, Structure, point_weight
from jaxfit.solver.objective import LeastSquares
from jaxfit.solver.points import Chunk, load


class Brief(NamedTuple):
    """What a sampler is told of each curve. The arrays end in ``(parameters, curves)``."""

    modes: np.ndarray  # the starts, best first, with the fixed parameters' values
    loc: np.ndarray  # of the default priors
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def chunk(self, lengths: np.ndarray, streams: np.ndarray) -> Chunk:
        """As the scheduler takes it. ``streams`` numbers each curve's random numbers."""
        return Chunk({}, lengths, {**self._asdict(), "stream": streams.astype(float)})


class Frame(NamedTuple):
    """z = origin + factor · position, with a lower-triangular factor."""

    origin: Array  # (C, D)
    factor: Array  # (C, D, D)

    def locate(self, z: Array) -> Array:
        """The positions of ``(C, K, D)`` coordinates."""
        return _solve_lower(self.factor, (z - self.origin[:, None]).mT).mT


class Lane(NamedTuple):
    curve: Curve
    frame: Frame

    def z(self, position: Array) -> Array:
        return self.frame.origin + add_up(self.frame.factor * position, axis=1)


@dataclass(frozen=True)
class Target:
    density: Density
    curves: Curve  # with the curves on the first axis
    modes: Array  # (C, modes, D), as z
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
        modes, streams = chunk.inputs["modes"], chunk.inputs["stream"]
        density = Density(structure, function, constants, priors, tiling, chunk.length.max())
        free = np.array(structure.free)
        sides = (chunk.inputs[name][free] for name in ("low", "high", "loc", "scale"))
        curves = Curve(load(chunk, LeastSquares(), tiling)[0], modes[0], *sides)
        curves, modes = jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), (curves, modes[:, free]))

        def prepare(curve: Curve, modes: Array) -> tuple[Curve, Array]:
            inlier = 1 - density.outlier_probability(list(modes[0]), curve)
            weight = point_weight(structure.nuisance(curve.values), curve.points.weight)
            points = curve.points._replace(extra={"precision": inlier * weight**2})
            curve = curve._replace(
                points=points, sigma=jnp.sum(points.weight > 0) / points.weight.sum()
            )
            return curve, jax.vmap(partial(from_parameters, density, curve))(modes)

        return cls(density, *jax.vmap(prepare)(curves, modes), streams.astype(jnp.uint32), chains)

    def potential(self, lane: Lane, position: Array) -> Array:
        values, log_slope = to_parameters(self.density, lane.curve, lane.z(position))
        return -self._log_density(self.density.model, values, lane.curve) - log_slope

    def lanes(self, frame: Frame) -> Lane:
        """Every chain's own copy of its curve, for ``over_lanes``."""
        lanes = jax.tree.map(self.spread, Lane(self.curves, frame))
        points = jax.tree.map(lambda a: jnp.moveaxis(a, 0, self._lane_axis), lanes.curve.points)
        return lanes._replace(curve=lanes.curve._replace(points=points))

    def over_lanes(self, function: Callable) -> Callable:
        """Map ``function(lane, arguments)`` over lanes, which the arguments have first."""
        axes: Any = (self._lane_axis, *[0] * (len(Curve._fields) - 1))
        return jax.vmap(function, (Lane(Curve(*axes), 0), 0))  # type: ignore[arg-type]

    def spread(self, values: Array) -> Array:
        """From ``(C, ...)`` to ``(lanes, ...)``."""
        return jnp.repeat(values, self.chains, axis=0)

    def by_chain(self, values: Array) -> Array:
        """From ``(lanes, ...)`` to ``(C, chains, ...)``."""
        return values.reshape(-1, self.chains, *values.shape[1:])

    def keys(self, seed: Array) -> Array:
        """A random key for each lane, which does not depend on the curve's neighbours."""
        root = jax.random.wrap_key_data(seed, impl="threefry2x32")
        by_curve = jax.vmap(partial(jax.random.fold_in, root))(self.streams)
        return jax.vmap(partial(jax.random.split, num=self.chains))(by_curve).ravel()

    def first_positions(self, frame: Frame) -> Array:
        """The chains take the modes in turn."""
        modes = frame.locate(self.modes)
        return modes[:, np.arange(self.chains) % modes.shape[1]].reshape(-1, modes.shape[2])

    def first_frame(self) -> Frame:
        """The frame that the curvature at the best start gives."""
        rows = jax.vmap(self._curvature_rows)(self.curves)
        # QR does not square the condition number. Reversing the columns makes R⁻¹ lower-triangular.
        root = for_each(lambda a: jnp.linalg.qr(a[:, ::-1], mode="r")[::-1, ::-1], rows)
        identity = jnp.broadcast_to(jnp.eye(root.shape[-1]), root.shape)
        linear = np.isin(np.arange(root.shape[-1]), self.density.structure.linear)
        root = jnp.where(linear[:, None], identity, root)  # these are in units of their errors
        return Frame(self.modes[:, 0], _solve_lower(root, identity))

    def report(self, frame: Frame, positions: Array) -> tuple[Array, Array]:
        """From ``(draws, lanes, D)``, the parameters as ``(D, chains, draws, C)``, and the
        ``(N, C)`` probabilities that the points are outliers."""
        lanes = self.lanes(frame)

        def look(lane: Lane, position: Array) -> tuple[Array, Array]:
            free = to_parameters(self.density, lane.curve, lane.z(position))[0]
            return jnp.stack(free), self.density.outlier_probability(free, lane.curve)

        def add(total: Array, position: Array) -> tuple[Array, Array]:
            free, probability = self.over_lanes(look)(lanes, position)
            return total + probability, free

        zero = jnp.zeros((positions.shape[1], self.curves.points.y.shape[1]))
        total, draws = lax.scan(add, zero, positions)
        draws = self.by_chain(draws.swapaxes(0, 1))
        return draws.transpose(3, 1, 2, 0), self.by_chain(total).mean(1).T / len(positions)

    @property
    def _lane_axis(self) -> int:
        return -1 if self.density.tiling.style == "native" else 0

    def _log_density(self, model: Callable, values: Sequence[Array], curve: Curve) -> Array:
        structure = self.density.structure
        sites = {structure.names[i]: value for i, value in zip(structure.free, values, strict=True)}
        with block():  # SVI calls this from within a model of its own
            return log_density(model, (curve,), {}, sites)[0]

    def _curvature_rows(self, curve: Curve) -> Array:
        """A matrix whose Gram matrix is the information in the points and the priors."""
        density, points = self.density, curve.points
        start, low, high = curve.values[np.array(density.structure.free)], curve.low, curve.high

        def log_prior(z: Array) -> tuple[Array, Array]:
            values, log_slopes = bounded(z, low, high)
            total = self._log_density(density.prior_model, list(values), curve) + log_slopes.sum()
            return total, values

        at = (unbounded(start, low, high),), (jnp.ones_like(start),)
        (force, _), (stiffness, slopes) = jax.jvp(jax.grad(log_prior, has_aux=True), *at)
        # Near a bound the prior has a slope and no curvature, and is about one unit of z wide.
        least = jnp.where(stiffness == 0, force**2, 0)
        least = jnp.where(jnp.isfinite(low) | jnp.isfinite(high), 0.3, least)

        _, _, scores, jacobian = density.derivatives(list(start), curve, points)
        blocks = [j * jnp.sqrt(points.extra["precision"]) for j in jacobian], scores
        data = block_diag(*(jnp.stack(part, 1) for part in blocks if part))
        counted = jnp.tile(points.weight > 0, len(data) // len(points.y))[:, None]
        data = jnp.where(counted & jnp.isfinite(data), data * slopes, 0)
        return jnp.concatenate([data, jnp.diag(jnp.sqrt(jnp.fmax(abs(stiffness), least)))])


def _solve_lower(matrices: Array, sides: Array) -> Array:
    return for_each(lambda a, b: solve_triangular(a, b, lower=True), matrices, sides)
