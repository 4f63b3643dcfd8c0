"""A batch's points on a GPU: sent as the user holds them, and gathered into chunks there."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend import devices
from jaxfit.data.arrays import offsets_of
from jaxfit.data.curves import Curves, compact
from jaxfit.solver.points import Chunk

_PART_BYTES = 2**29  # enough curves to fill a card, and few enough to send while others are fitted
_LEAST_SHARED = 2**13  # curves that are worth a device of their own
_POINTS_SHARE, _PROGRAM_SHARE = 1 / 2, 1 / 8  # of free memory; two programs run at a time
_LENGTH_BITS = 5  # of the arrays that are sent, so that they have few shapes to compile for
_kept: ContextVar["Batch | None"] = ContextVar("the batch that stays on its devices", default=None)


class Column(NamedTuple):
    """A column's values in the order of its memory, as two runs that may overlap.

    The runs have round lengths, so that no padding is needed and few shapes are compiled for.
    """

    head: Any
    tail: Any
    tail_begins: Any
    blank: Any  # an empty array, whose shape after two axes is that of one point's value
    strides: Any  # for (curve, point, ...), in values: zero along an axis that is broadcast


class Lanes(NamedTuple):
    """Where a chunk's curves are within their part. A dense batch needs little of this."""

    first: Any  # each lane's curve, or -1; its first point if ragged; or the first lane's curve
    length: Any  # each lane's points, or those of all


class Part:
    """Whole groups of a batch's curves, which are sent to one device when first needed."""

    def __init__(self, batch: Curves, rows: slice | np.ndarray, device: Any) -> None:
        self.batch, self.rows, self.device = batch, rows, device

    @cached_property
    def curves(self) -> Curves:
        rows = self.rows
        return self.batch.between(rows) if isinstance(rows, slice) else self.batch.take(rows)

    @cached_property
    def columns(self) -> dict[str, Any]:
        described = jax.tree.map(partial(_describe, dense=self.curves.dense), self.curves.columns)
        with jax.enable_x64(True):  # or JAX would convert them on the host
            return send(described, self.device)

    def release(self) -> None:
        vars(self).pop("columns", None)
        vars(self).pop("curves", None)

    def find(self, rows: np.ndarray | None) -> tuple[Any, Any]:
        """Which of a batch's ``rows`` (by default all) are here, and their numbers here."""
        if rows is None:
            return self.rows, slice(0, len(self.curves))
        if isinstance(self.rows, slice):
            found = np.flatnonzero((rows >= self.rows.start) & (rows < self.rows.stop))
            return found, rows[found] - self.rows.start
        found = np.flatnonzero(np.isin(rows, self.rows))
        return found, self.rows.searchsorted(rows[found])


class Batch:
    """Curves in parts, with the memory that a program may take on each part's device."""

    def __init__(self, curves: Curves, groups: np.ndarray | None) -> None:
        self.curves, self.groups = curves, groups
        home: set = getattr(curves.columns["y"], "devices", set)()
        places = sorted(devices.machine().devices, key=lambda device: device not in home)
        places = places[: max(len(curves) // _LEAST_SHARED, 1)]
        self.free = min(map(devices.free_memory, places))
        self.budget = program_budget(self.free)
        columns = jax.tree.leaves(curves.columns)
        moving = sum(compact(c).nbytes for c in columns if len(places) > 1 or _is_on_host(c))
        self.fits_in_memory = moving <= _POINTS_SHARE * self.free * len(places)
        rounds = max(-(-moving // (min(_PART_BYTES, self.budget) * len(places))), 1)
        self.parts = [
            Part(curves, rows, places[number % len(places)])
            for number, rows in enumerate(_split(curves, groups, rounds * len(places)))
        ]


def program_budget(free: int) -> int:
    """A power of two, so that small changes in the free memory do not change the programs."""
    return 2 ** int(np.log2(max(free * _PROGRAM_SHARE, 1)))


@contextmanager
def resident(curves: Curves, groups: np.ndarray | None) -> Iterator[None]:
    """Keep these curves on the GPUs, if there is room, for all the kernels that run within."""
    if not devices.machine().accelerated or kept(curves) or not len(curves):
        yield
        return
    batch = Batch(curves, groups)
    token = _kept.set(batch if batch.fits_in_memory else None)
    try:
        yield
    finally:
        _kept.reset(token)


def kept(curves: Curves) -> Batch | None:
    batch = _kept.get()
    return batch if batch and batch.curves is curves else None


def send(tree: Any, device: Any) -> Any:
    """All that goes to a device goes through here."""
    return jax.device_put(tree, device)


@partial(jax.jit, static_argnames=("lanes", "width", "dtype"))
def gather(
    columns: dict[str, Any],
    where: Lanes,
    count: Array,
    per_curve: Chunk,
    *,
    lanes: int,
    width: int,
    dtype: np.dtype,
) -> Chunk:
    """A chunk whose columns are ``(lanes, width, ...)``. It runs with 64-bit types enabled.

    A single ``where.first`` begins a run of ``count`` curves. An array of ``per_curve`` with one
    column is common to all of them.
    """
    lane = jnp.arange(lanes)
    first = where.first if where.first.ndim else jnp.where(lane < count, where.first + lane, -1)
    length = jnp.where(first >= 0, where.length, 0).astype(jnp.int32)

    def take(square: bool, column: Column) -> Array:
        inner = (width,) if square else column.blank.shape[2:]
        shape = (lanes, width, *inner)
        # Past its end a curve repeats its last point, so no model is run on stray values.
        last = jnp.expand_dims(jnp.maximum(length - 1, 0), range(1, len(shape)))
        index = jnp.maximum(first, 0).reshape(last.shape) * column.strides[0]
        for axis in range(1, len(shape)):
            along = lax.broadcasted_iota(int, shape, axis)
            along = jnp.minimum(along, last) if axis == 1 or square else along
            index += along * column.strides[axis]
        head, tail = column.head.ravel(), column.tail.ravel()
        values = jnp.where(
            index < len(head),
            jnp.take(head, index, mode="clip"),
            jnp.take(tail, index - column.tail_begins, mode="clip"),
        )
        return values.astype(dtype)

    taken = {
        name: jax.tree.map(partial(take, name == "y_cov"), column, is_leaf=_is_column)
        for name, column in columns.items()
    }
    labels, per_curve = per_curve.labels, per_curve._replace(labels=None)
    spread = jax.tree.map(lambda a: jnp.broadcast_to(a, (*a.shape[:-1], lanes)), per_curve)
    return spread._replace(columns=taken, length=length, labels=labels)


def _describe(column: Any, dense: bool) -> Column:
    """On the host these are views, unless the values are not one stretch of native numbers."""
    lead = 2 if dense else 1
    blank = np.empty((0, 0, *column.shape[lead:]), bool)
    values = compact(column) if column.size else np.zeros((1,) * column.ndim)
    if not _is_on_host(values):
        strides = np.cumprod([1, *values.shape[:0:-1]])[::-1]
        runs = values, np.zeros(1, values.dtype), np.int64(0)
    else:
        kind = np.dtype(float) if values.itemsize > 8 else values.dtype.newbyteorder("=")
        values = values.astype(kind, "K", copy=not values.flags.forc)
        strides = np.where(np.equal(values.shape, 1), 0, values.strides) // values.itemsize
        flat = values.ravel("K")
        step = 1 << max(len(flat).bit_length() - _LENGTH_BITS, 0)
        runs = flat[: len(flat) // step * step], flat[-step:], np.int64(len(flat) - step)
    return Column(*runs, blank, strides if dense else np.r_[strides[0], strides])


def _is_column(node: Any) -> bool:
    return isinstance(node, Column)


def _is_on_host(column: Any) -> bool:
    return isinstance(column, np.ndarray)


def _split(curves: Curves, groups: np.ndarray | None, count: int) -> list[slice | np.ndarray]:
    """Up to ``count`` sets of whole groups, with about equal numbers of points."""
    if count == 1:
        return [slice(0, len(curves))]
    order = None
    if groups is not None and (np.diff(groups) < 0).any():
        order = np.argsort(groups, kind="stable")
    if curves.dense:
        edges = -(-len(curves) // count) * np.arange(1, count)
    else:
        ends = curves.offsets if order is None else offsets_of(curves.lengths[order])
        edges = ends.searchsorted(ends[-1] * np.arange(1, count) // count)
    edges = edges[edges < len(curves)]
    if groups is not None:
        ordered = groups if order is None else groups[order]
        edges = ordered.searchsorted(ordered[edges])
    runs = [slice(*pair) for pair in pairwise(np.unique([0, *edges, len(curves)]).tolist())]
    return [run if order is None else np.sort(order[run]) for run in runs]
