"""Reductions over each curve's points, in the form that the back end runs fastest."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Reduction(NamedTuple):
    combine: Callable[[Any, Any], Array]
    neutral: float


SUM = Reduction(lax.add, 0.0)
MIN = Reduction(lax.min, jnp.inf)
MAX = Reduction(lax.max, -jnp.inf)


class Tiling(NamedTuple):
    """How a chunk's points are walked: ``rows`` at a time, and how the terms are added up.

    ``carried`` keeps a running total per row, ``joint`` reduces all terms of a tile in one loop,
    and ``separate`` reduces each by itself.
    """

    rows: int
    style: Literal["carried", "joint", "separate"]


def over_tiles(update: Callable, initial: Any, data: Any, count: Array, rows: int) -> Any:
    """Thread ``update(carry, tile)`` through the first ``count`` points of ``data``.

    The count is data, not a shape, so one program serves curves of many lengths at their own cost.
    """
    if rows == len(jax.tree.leaves(data)[0]):
        return update(initial, data)

    def visit(index: Array, carry: Any) -> Any:
        tile = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, index * rows, rows), data)
        return update(carry, tile)

    return lax.fori_loop(0, (count + rows - 1) // rows, visit, initial)


def fold(
    terms: Callable[[Any], Sequence[Array]],
    reductions: Sequence[Reduction],
    data: Any,
    count: Array,
    tiling: Tiling,
) -> Array:
    """Reduce each of the ``(rows, C)`` arrays that ``terms(tile)`` gives, to one row each."""
    sample = jax.tree.leaves(data)[0]
    lanes = sample.shape[-1]
    neutrals = [jnp.array(each.neutral, sample.dtype) for each in reductions]

    def combine(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        return [each.combine(a, b) for each, a, b in zip(reductions, left, right, strict=True)]

    def reduce(values: Sequence[Array]) -> list[Array]:
        if tiling.style == "joint":
            return lax.reduce(list(values), neutrals, combine, (0,))
        pairs = zip(values, reductions, strict=True)
        return [lax.reduce(v, each.neutral, each.combine, (0,)) for v, each in pairs]

    if tiling.style == "carried":
        totals = [jnp.full((tiling.rows, lanes), neutral) for neutral in neutrals]
        totals = over_tiles(
            lambda totals, tile: combine(totals, terms(tile)), totals, data, count, tiling.rows
        )
        return jnp.stack(reduce(totals))
    return over_tiles(
        lambda totals, tile: jnp.stack(combine(list(totals), reduce(terms(tile)))),
        jnp.stack([jnp.full(lanes, neutral) for neutral in neutrals]),
        data,
        count,
        tiling.rows,
    )


def add_up(values: Array, axis: int = 0) -> Array:
    """A sum along a short axis. Written out, it vectorises over lanes and fuses with its inputs."""
    if values.shape[axis] > 12:
        return values.sum(axis)
    first, *rest = jnp.unstack(values, axis=axis)
    return sum(rest, first)
