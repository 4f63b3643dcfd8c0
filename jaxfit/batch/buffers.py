"""Copies curves into a call's chunks on a CPU, and any call's results back to the batch."""

from math import prod
from threading import Lock
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxfit._backend.programs import Layout, Program
from jaxfit.batch.packing import EMPTY
from jaxfit.data.arrays import offsets_of, spans
from jaxfit.data.curves import Curves
from jaxfit.solver.points import Chunk

_CACHED = 2**15  # values that fit the processor's cache with room to spare
_SCATTERED = 256  # curves out of order, from which it pays to store their results row by row


class Block(NamedTuple):
    """The chunks of one call. Its indices are slices where they can be, which copy far faster."""

    slots: np.ndarray  # (chunks, lanes): each lane's position in the batch, or EMPTY
    curves: int
    filled: slice | np.ndarray  # which of the lanes, end to end, hold a curve
    positions: slice | np.ndarray  # and where those curves are

    @classmethod
    def of(cls, slots: np.ndarray) -> "Block":
        flat = slots.ravel()
        filled = flat != EMPTY
        count, first = int(np.count_nonzero(filled)), int(flat[0])
        if (flat[:count] == np.arange(first, first + count)).all():
            return cls(slots, count, slice(count), slice(first, first + count))
        return cls(slots, count, slice(count) if filled[:count].all() else filled, flat[filled])

    def trim(
        self, table: jax.Array, points: jax.Array | None, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """A call's results for this block's lanes, with the points as ``(lanes, longest)``."""
        rows = np.asarray(table)[:, : self.slots.size]
        if points is None:
            return rows, None
        longest = lengths[self.positions].max()
        values = np.asarray(points)[: len(self.slots), :longest].swapaxes(1, 2)
        return rows, values.reshape(self.slots.size, longest)


class Stage:
    """One worker's buffers. XLA reads them in place, and rows that no curve reaches stay unset."""

    def __init__(self, curves: Curves, per_curve: Chunk, layout: Layout, dtype: np.dtype) -> None:
        self.curves, self.layout = curves, layout
        self.sources = per_curve._replace(columns={})
        lead, chunks = 2 if curves.dense else 1, layout.chunks

        def for_points(name: str, column: Any) -> np.ndarray:
            inner = (layout.width,) if name == "y_cov" else column.shape[lead:]
            return _aligned((chunks, layout.width, *inner, layout.lanes), dtype)

        def for_curves(array: np.ndarray) -> np.ndarray:
            kind = dtype if array.dtype.kind == "f" else np.dtype(np.int32)
            return _aligned((chunks, *array.shape[:-1], layout.lanes), kind)

        columns = {
            name: tuple(for_points(name, c) for c in column)
            if isinstance(column, tuple)
            else for_points(name, column)
            for name, column in curves.columns.items()
        }
        per_curve = jax.tree.map(for_curves, self.sources)
        self.block = per_curve._replace(columns=columns)
        self.point_pairs = _pairs(curves.map(np.asarray).columns, columns)
        self.curve_pairs = _pairs(self.sources, per_curve)
        self.reach = 0  # the chunks that already hold whatever is common to all curves

    def fill(self, block: Block, rows: np.ndarray | None) -> Chunk:
        """The buffers with a block's curves in them. ``rows`` maps positions to curves."""
        shape = chunks, lanes = block.slots.shape
        further, self.reach = chunks > self.reach, max(chunks, self.reach)
        positions = block.positions
        if block.curves < block.slots.size:
            # An empty lane gets a copy of a real curve, so that no model is run on stray values.
            positions = np.where(block.slots == EMPTY, block.slots[:, :1], block.slots).ravel()
        for source, buffer in self.curve_pairs:
            if source.strides[-1] or source.ndim == 1:
                taken = source[..., positions].reshape(-1, *shape)
                buffer[:chunks].reshape(chunks, -1, lanes)[:] = taken.swapaxes(0, 1)
            elif further:
                buffer[:chunks] = source[..., :1]
        lengths, labels = self.block.length[:chunks], self.block.labels
        if block.curves < block.slots.size:
            lengths[block.slots == EMPTY] = 0
        if labels is not None:
            labels[:chunks] = _local_labels(labels[:chunks], block.slots == EMPTY)

        index = positions if rows is None else rows[positions]
        if self.curves.ragged_offsets is not None:
            self._fill_ragged(self.curves.ragged_offsets[:-1][index].reshape(shape), lengths)
        else:
            for source, buffer in self.point_pairs:
                corner = buffer[slice(chunks), *map(slice, source.shape[1:])]
                if len(source) > 1 and source.strides[0]:
                    _transpose(source[index].reshape(*shape, *source.shape[1:]), corner)
                elif further:
                    corner[:] = source[0, ..., None]
        return self.block

    def _fill_ragged(self, starts: np.ndarray, lengths: np.ndarray) -> None:
        longest = lengths.max()
        if not longest:
            return
        for source, buffer in self.point_pairs:
            # Reading past a curve's end is harmless: its length masks what was read.
            last = len(source) - longest
            taken = sliding_window_view(source, longest, 0)[np.minimum(starts, last)]
            for lane in zip(*np.nonzero(starts > last), strict=True):
                taken[lane] = np.roll(taken[lane], last - starts[lane], -1)
            buffer[: len(starts), :longest] = taken.swapaxes(1, -1)


def _transpose(chunks: np.ndarray, into: np.ndarray) -> None:
    """Move the lanes to the last axis. That is twice as fast from a copy that is in the cache."""
    step = max(_CACHED // max(chunks[0].size, 1), 1)
    for begin in range(0, len(chunks), step):
        piece = chunks[begin : begin + step].copy()
        into[begin : begin + step] = piece.transpose(0, *range(2, piece.ndim), 1)


def _local_labels(labels: np.ndarray, empty: np.ndarray) -> np.ndarray:
    """Number each chunk's groups from zero. An empty lane is a group of its own."""
    changes = (labels[:, 1:] != labels[:, :-1]) | empty[:, 1:]
    return np.pad(changes.cumsum(1), ((0, 0), (1, 0)))


def _pairs(sources: Any, buffers: Any) -> list[tuple[Any, np.ndarray]]:
    return list(zip(jax.tree.leaves(sources), jax.tree.leaves(buffers), strict=True))


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array on a 64-byte boundary, which XLA takes without copying."""
    memory = np.empty(prod(shape) * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.__array_interface__["data"][0] % 64)


class Outputs:
    def __init__(self, lengths: np.ndarray, dtype: np.dtype) -> None:
        self.lengths = lengths
        self.table = np.empty((0, 0), dtype)
        self.points: np.ndarray | None = None
        self._allocating = Lock()

    def allocate(self, compiled: Program) -> None:
        with self._allocating:
            if self.table.size:
                return
            self.table = np.empty((compiled.rows, len(self.lengths)), self.table.dtype)
            self.unpack = compiled.unpack
            if compiled.point_dtype is not None:
                self.offsets = offsets_of(self.lengths)
                self.points = np.empty(self.offsets[-1], compiled.point_dtype)

    def store(
        self,
        lanes: slice | np.ndarray,
        positions: slice | np.ndarray,
        table: np.ndarray,
        points: np.ndarray | None,
    ) -> None:
        """From these lanes of a ``(rows, lanes)`` table and of ``(lanes, width)`` points."""
        if isinstance(positions, slice) or len(positions) < _SCATTERED:
            self.table[:, positions] = table[:, lanes]
        else:  # NumPy would go a column at a time, and miss the cache at each value
            for row, found in zip(self.table, table, strict=True):
                row[positions] = found[lanes]
        if self.points is None or points is None:
            return
        lengths = self.lengths[positions]
        longest = lengths.max()
        values = points[lanes, :longest]
        values = (
            values[np.arange(longest) < lengths[:, None]] if lengths.min() < longest else values
        )
        if isinstance(positions, slice):
            begin = self.offsets[positions.start]
            self.points[begin : begin + values.size] = values.ravel()
        else:
            self.points[spans(self.offsets[positions], lengths)] = values.ravel()
