"""A chunk's data: which points count, and what they say before any model is fitted."""

from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend.routines import once
from jaxfit._backend.sums import MAX, MIN, SUM, Tiling, fold

if TYPE_CHECKING:
    from jaxfit.solver.objective import Objective

_CONSUMED = "sigma", "where", "y_cov"  # columns that end up in the weights


class Chunk(NamedTuple):
    """The curves of one chunk."""

    columns: dict[str, Any]  # x, y, and sigma or others if given: (N, C), or (N, D, C)
    length: Any  # (C,): rows from here on are padding
    inputs: dict[str, Any]  # (..., C) floats by name: whatever else a kernel reads of each curve
    labels: Any = None  # (C,): the group, in a global fit

    @property
    def dtype(self) -> Any:
        return self.columns["y"].dtype


class Points(NamedTuple):
    """Arrays of ``(N, C)``, or one curve's or point's share of them under ``vmap``."""

    x: Any  # an array, or a tuple of predictors
    y: Array
    weight: Array  # 1/sigma, and zero for a point that is left out
    extra: dict[str, Array]  # whatever else the objective reads


def present(columns: dict[str, Any], xp: Any = jnp) -> Any:
    """Which points have all of their values. ``xp`` is the array library that holds them."""
    keep = ~_flag_any(xp.isnan, columns)
    if "where" in columns:
        keep &= columns["where"] != 0
    if "trials" in columns:
        keep &= (columns["trials"] != 0) | (columns["y"] != 0)
    return keep & (columns["sigma"] != xp.inf) if "sigma" in columns else keep


def faults(columns: dict[str, Any], xp: Any = jnp) -> dict[str, Any]:
    """The points that no objective can use, by cause."""
    found = {"an infinite value": _flag_any(xp.isinf, columns)}
    if "sigma" in columns:
        found["a sigma of zero or less"] = columns["sigma"] <= 0
    return found


def weights(columns: dict[str, Any], keep: Array) -> Array:
    """1/sigma for the points to ``keep``, and zero for the others."""
    weight = jnp.where(keep, 1 / columns["sigma"] if "sigma" in columns else 1, 0)
    return weight.astype(columns["y"].dtype)


def gather(columns: dict[str, Any], weight: Array, first: Array) -> Points:
    """The points. As 0·NaN is NaN, those of no weight become copies of row ``first``."""

    def mend(column: Array) -> Array:
        inner = tuple(range(1, column.ndim - 1))
        index = jnp.expand_dims(first, (0, *inner))
        stand_in = jnp.take_along_axis(column, index, 0, mode="clip")
        stand_in = jnp.where(jnp.isfinite(stand_in), stand_in, 1)
        return once(jnp.where(jnp.expand_dims(weight > 0, inner), column, stand_in))

    rest = {name: column for name, column in columns.items() if name not in _CONSUMED}
    rest = jax.tree.map(mend, rest)
    x, y = rest.pop("x"), rest.pop("y")
    return Points(x, y, weight, rest)


def abscissa(x: Any) -> Array:
    """The predictor whose range a result reports: a tuple's first, or a design's last."""
    first = jax.tree.leaves(x)[0]
    return first if first.ndim == 2 else first[:, -1]


def _flag_any(test: Any, columns: dict[str, Any]) -> Any:
    flags = test(columns["y"])
    # A covariance has entries for absent points too, and is judged when it is factorised.
    for column in jax.tree.leaves({**columns, "y": None, "y_cov": None}):
        found = test(column)
        flags = flags | (found.any(1) if found.ndim > flags.ndim else found)
    return flags


class Summary(NamedTuple):
    """One number per curve, over the points that have weight."""

    n_points: Array
    x_min: Array
    x_max: Array
    x_min_positive: Array  # where a logarithmic axis begins
    mean: Array
    y_size: Array  # the root mean square
    magnitude: Array  # Σ (y/sigma)²


def load(chunk: Chunk, objective: "Objective", tiling: Tiling) -> tuple[Points, Array]:
    """The points that count, and which curves hold a value that cannot be fitted."""
    columns, dtype = chunk.columns, chunk.dtype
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


def summarize(points: Points, count: Array, tiling: Tiling) -> Summary:
    def terms(tile: Points) -> list[Array]:
        used, x, scaled = tile.weight > 0, abscissa(tile.x), tile.y * tile.weight
        lowest = jnp.where(used, x, jnp.inf)
        extremes = lowest, jnp.where(used, x, -jnp.inf), jnp.where(x > 0, lowest, jnp.inf)
        return [used.astype(x.dtype), *extremes, tile.weight**2, tile.weight * scaled, scaled**2]

    sums = fold(terms, [SUM, MIN, MAX, MIN, SUM, SUM, SUM], points, count, tiling)
    n_points, x_min, x_max, x_min_positive, weight, moment, magnitude = sums
    return Summary(
        n_points,
        x_min,
        x_max,
        x_min_positive,
        moment / weight,
        jnp.sqrt(magnitude / weight),
        magnitude,
    )


def without(points: Points, dropped: Array) -> Points:
    """The points with the ``dropped`` ones left out, as if they had never been there."""
    weight = jnp.where(dropped, 0, points.weight)
    first = lax.argmax(weight > 0, 0, jnp.int32)
    return gather({"x": points.x, "y": points.y, **points.extra}, weight, first)
