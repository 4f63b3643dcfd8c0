"""Reductions over each curve's points, in the form that the back end runs fastest."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxfit._backend.routines import subroutine
from jaxfit._backend.subexpressions import streamlined

LANES = 64  # the curves in a CPU's chunk
_LONG_COLUMN = 2**17  # bytes
_SHORT_AXIS = 20  # the most terms that a sum is written out for


class Reduction(NamedTuple):
    """A way to reduce many values to one."""

    combine: Callable[[Any, Any], Array]  # two values
    neutral: float  # the result for none


SUM = Reduction(lax.add, 0.0)
MIN = Reduction(lax.min, jnp.inf)
MAX = Reduction(lax.max, -jnp.inf)


class Tiling(NamedTuple):
    """How a chunk's points are walked: ``rows`` at a time, and how their terms are added up.

    ``native`` adds row to row inside one machine-code routine, which is fastest on a CPU, and
    ``spread`` does so after dealing one long curve's points out over the lanes. ``joint`` reduces
    all of a tile's terms in one launch on a GPU, and ``separate`` reduces each by itself.
    """

    rows: int
    style: Literal["native", "spread", "joint", "separate"]

    @property
    def compiled_whole(self) -> bool:
        """Whether the program is a CPU routine."""
        return self.style in ("native", "spread")


NATIVE = Tiling(4, "native")


def over_tiles(update: Callable, initial: Any, data: Any, count: Array, rows: int) -> Any:
    """Thread ``update(carry, tile)`` through the first ``count`` points of ``data``.

    The count is data, not a shape, so one program serves curves of many lengths at their own cost.
    """
    if rows == len(jax.tree.leaves(data)[0]):
        return update(initial, data)

    def cut(index: Array) -> Any:
        return jax.tree.map(
            lambda a: lax.dynamic_slice_in_dim(a, index * rows, rows, allow_negative_indices=False),
            data,
        )

    def visit(index: Array, carry: Any) -> Any:
        return update(carry, cut(index))

    # XLA takes the reads of long columns for work for several threads.
    long = any(array.nbytes >= _LONG_COLUMN for array in jax.tree.leaves(data))
    tiles = lax.div(count + rows - 1, jnp.full_like(count, rows))  # // has code for the signs
    return lax.fori_loop(0, tiles, subroutine(visit) if long else visit, initial)


def fold(
    terms: Callable[[Any], Sequence[Array]],
    reductions: Sequence[Reduction],
    data: Any,
    count: Array,
    tiling: Tiling,
) -> list[Array]:
    """Reduce each of the ``(rows, C)`` arrays that ``terms(tile)`` gives, to ``(C,)``."""
    spread, sample = tiling.style == "spread", jax.tree.leaves(data)[0]
    neutrals = [jnp.array(each.neutral, sample.dtype) for each in reductions]

    def combine(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        return [each.combine(a, b) for each, a, b in zip(reductions, left, right, strict=True)]

    def of_tile(tile: Any) -> list[Array]:
        return list(terms(jax.tree.map(_dealt, tile) if spread else tile))

    def update(of_tile: Callable, totals: list[Array], tile: Any) -> list[Array]:
        values = of_tile(tile)
        if tiling.style == "joint":
            return combine(totals, lax.reduce(_points_last(values), neutrals, combine, (1,)))
        if tiling.style == "separate":
            pairs = zip(values, reductions, strict=True)
            return combine(totals, [lax.reduce(v, r.neutral, r.combine, (0,)) for v, r in pairs])
        for row in range(len(values[0])):
            totals = combine(totals, [lax.index_in_dim(v, row, keepdims=False) for v in values])
        return totals

    totals = [lax.broadcast(each, (LANES,) if spread else sample.shape[-1:]) for each in neutrals]
    rows = NATIVE.rows * LANES if spread else tiling.rows
    tile = jax.tree.map(lambda a: jax.ShapeDtypeStruct((rows, *a.shape[1:]), a.dtype), data)
    totals = subroutine(
        lambda: over_tiles(partial(update, streamlined(of_tile, tile)), totals, data, count, rows)
    )()
    if not spread:
        return totals
    pairs = zip(totals, reductions, strict=True)
    return [lax.reduce(part, each.neutral, each.combine, (0,))[None] for part, each in pairs]


def _points_last(terms: list[Array]) -> list[Array]:
    """The terms as ``(C, rows)``, and laid out so in memory.

    A GPU then adds a curve's points within a warp. Down the columns it would take 8 KB of shared
    memory for each term, of the 48 KB that there are.
    """
    return [with_layout_constraint(term.T, Layout(major_to_minor=(0, 1))) for term in terms]


def _dealt(column: Array) -> Array:
    """One curve's points, dealt out over the lanes."""
    return jnp.moveaxis(column.reshape(-1, LANES, *column.shape[1:-1]), 1, -1)


def add_up(values: Array, axis: int = 0) -> Array:
    """A sum along a short axis. Written out, it vectorises over lanes and fuses with its inputs."""
    if values.shape[axis] > _SHORT_AXIS:
        return values.sum(axis)
    parts = [lax.index_in_dim(values, i, axis, keepdims=False) for i in range(values.shape[axis])]
    return reduce(lax.add, parts)


@jax.custom_vjp
def matvec(matrix: Array, vector: Array) -> Array:
    """A constant matrix times a vector. The gradient of ``add_up`` would not vectorise."""
    return add_up(matrix * vector, axis=1)


matvec.defvjp(
    lambda matrix, vector: (matvec(matrix, vector), matrix),
    lambda matrix, change: (None, matvec(matrix.T, change)),
)


def stored_rows(rows: list, probe: Array, tiling: Tiling) -> tuple[list, Array]:
    """Have a GPU write just [J r] and a flag to memory, between the model and the sums.

    XLA will not fuse the two, and left to itself it stores up to twice as many arrays.
    """
    if tiling.style != "joint":
        return rows, probe
    rows, finite = lax.optimization_barrier((rows, jnp.isfinite(probe)))
    return rows, jnp.where(finite, 0, jnp.full_like(probe, jnp.nan))
