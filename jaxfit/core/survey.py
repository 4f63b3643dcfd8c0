"""What a chunk's points say before any model is fitted."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit.core.objectives import Squares
from jaxfit.core.points import Points, abscissa, faults, gather, present
from jaxfit.core.setup import Chunk
from jaxfit.core.sums import MAX, MIN, SUM, Tiling, fold


class Survey(NamedTuple):
    """One number per curve, over the points that have weight."""

    n_points: Array
    x_min: Array
    x_max: Array
    x_min_positive: Array  # where a logarithmic axis begins
    mean: Array
    y_size: Array  # the root mean square
    magnitude: Array  # Σ (y/sigma)²


def load(chunk: Chunk, objective: Squares, tiling: Tiling) -> tuple[Points, Array]:
    """The points that count, and which curves hold a value that cannot be fitted."""
    columns, dtype = chunk.columns, chunk.start.dtype
    size = len(columns["y"])
    row = jnp.arange(size, dtype=dtype)[:, None]

    def kept(columns: dict, row: Array) -> Array:
        return present(columns) & (row < chunk.length)

    def inspect(tile: tuple[dict, Array]) -> list[Array]:
        keep = kept(*tile)
        wrong = jnp.stack([*faults(tile[0]).values(), *objective.faults(tile[0]).values()]).any(0)
        return [jnp.where(keep, tile[1], size), (keep & wrong).astype(dtype)]

    data = columns, jnp.broadcast_to(row, columns["y"].shape)
    first, wrong = fold(inspect, [MIN, SUM], data, chunk.length.max(), tiling)
    points = gather(columns, kept(columns, row), jnp.minimum(first, size).astype(jnp.int32))
    return objective.prepare(points, columns), wrong > 0


def survey(points: Points, count: Array, tiling: Tiling) -> Survey:
    def terms(tile: Points) -> list[Array]:
        used, x, scaled = tile.weight > 0, abscissa(tile.x), tile.y * tile.weight
        lowest = jnp.where(used, x, jnp.inf)
        extremes = lowest, jnp.where(used, x, -jnp.inf), jnp.where(x > 0, lowest, jnp.inf)
        return [used.astype(x.dtype), *extremes, tile.weight**2, tile.weight * scaled, scaled**2]

    sums = fold(terms, [SUM, MIN, MAX, MIN, SUM, SUM, SUM], points, count, tiling)
    n_points, x_min, x_max, x_min_positive, weight, moment, magnitude = sums
    return Survey(
        n_points,
        x_min,
        x_max,
        x_min_positive,
        moment / weight,
        jnp.sqrt(magnitude / weight),
        magnitude,
    )


def flat_cost(
    objective: Squares, points: Points, mean: Array, count: Array, tiling: Tiling
) -> Array:
    """The cost of the best constant, for an objective whose best constant is the mean."""

    def cost(tile: Points) -> list[Array]:
        return [objective.terms([jnp.broadcast_to(mean, tile.y.shape)], tile).cost]

    return fold(cost, [SUM], points, count, tiling)[0]


def without(points: Points, dropped: Array) -> Points:
    """The points with the ``dropped`` ones left out, as if they had never been there."""
    keep = (points.weight > 0) & ~dropped
    mended = gather({"x": points.x, "y": points.y}, keep, jax.lax.argmax(keep, 0, jnp.int32))
    return Points(mended.x, mended.y, jnp.where(keep, points.weight, 0), points.extra)
