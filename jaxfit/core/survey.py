"""What a chunk's points say before any model is fitted."""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxfit.core.objectives import Squares
from jaxfit.core.points import Points, abscissa, faults, gather, present, weights
from jaxfit.core.routines import once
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
    row = jnp.arange(size, dtype=jnp.int32)[:, None]
    wrong = reduce(lax.bitwise_or, {**faults(columns), **objective.faults(columns)}.values())
    # A faulty point gets an infinite weight, so that the other columns need not be read again.
    keep = present(columns) & (row < chunk.length)
    weight = once(jnp.where(keep & wrong, jnp.inf, weights(columns, keep)))

    def inspect(tile: tuple[Array, Array]) -> list[Array]:
        return [tile[0], jnp.where(tile[0] > 0, tile[1], size)]

    data = weight, jnp.broadcast_to(row.astype(dtype), weight.shape)
    heaviest, first = fold(inspect, [MAX, MIN], data, chunk.length.max(), tiling)
    points = gather(columns, weight, jnp.minimum(first, size).astype(jnp.int32))
    return objective.prepare(points, columns), heaviest == jnp.inf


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
    weight = jnp.where(dropped, 0, points.weight)
    first = lax.argmax(weight > 0, 0, jnp.int32)
    return gather({"x": points.x, "y": points.y, **points.extra}, weight, first)
