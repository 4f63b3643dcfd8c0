"""Copies curves into a call's chunks: converted, transposed and padded in one move."""

from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.batch.curves import Curves
from jaxfit.batch.layout import EMPTY, Layout
from jaxfit.core.setup import Chunk


class Stage:
    """One worker's buffers. XLA reads them in place, and rows that no curve reaches stay unset."""

    def __init__(self, curves: Curves, per_curve: Chunk, layout: Layout, dtype: np.dtype) -> None:
        self.curves, self.layout = curves, layout
        self.sources = per_curve._replace(columns={})
        lead = 2 if curves.dense else 1

        def for_points(name: str, column: Any) -> np.ndarray:
            inner = (layout.width,) if name == "y_cov" else column.shape[lead:]
            return _aligned((layout.chunks, layout.width, *inner, layout.lanes), dtype)

        def for_curves(array: np.ndarray) -> np.ndarray:
            kind = dtype if array.dtype.kind == "f" else np.dtype(np.int32)
            return _aligned((layout.chunks, *array.shape[:-1], layout.lanes), kind)

        columns = {
            name: tuple(for_points(name, c) for c in column)
            if isinstance(column, tuple)
            else for_points(name, column)
            for name, column in curves.columns.items()
        }
        per_curve = jax.tree.map(for_curves, self.sources)
        self.block = per_curve._replace(columns=columns)
        self.point_pairs = _pairs(curves.columns, columns)
        self.curve_pairs = _pairs(self.sources, per_curve)

    def fill(self, slots: np.ndarray, rows: np.ndarray | None) -> Chunk:
        """The block for ``(chunks, lanes)`` positions; ``rows`` maps positions to curves."""
        chunks, empty = len(slots), slots == EMPTY
        positions = as_slice(slots) or np.where(empty, slots[:, :1], slots).ravel()
        for source, buffer in self.curve_pairs:
            taken = source[..., positions].reshape(-1, *slots.shape)
            buffer[:chunks].reshape(chunks, -1, slots.shape[1])[:] = taken.swapaxes(0, 1)
        lengths = self.block.length[:chunks]
        lengths[empty] = 0
        if self.block.labels is not None:
            self.block.labels[:chunks] = _local_labels(self.block.labels[:chunks], empty)

        index = positions if rows is None else rows[positions]
        if self.curves.ragged_offsets is not None:
            self._fill_ragged(self.curves.ragged_offsets[:-1][index].reshape(slots.shape), lengths)
            return self.block
        if any(isinstance(source, jax.Array) for source, _ in self.point_pairs):
            return self.block._replace(columns=self._gather_on_device(index, slots.shape))
        for source, buffer in self.point_pairs:
            taken = source[index].reshape(*slots.shape, *source.shape[1:])
            corner = (slice(chunks), *map(slice, source.shape[1:]))
            buffer[corner] = taken.transpose(0, *range(2, taken.ndim), 1)
        return self.block

    def _fill_ragged(self, starts: np.ndarray, lengths: np.ndarray) -> None:
        longest = lengths.max()
        if not longest:
            return
        # Reading past a curve's end is harmless: its length masks what was read.
        points = starts[:, None, :] + np.arange(longest)[:, None]
        for source, buffer in self.point_pairs:
            if not source.strides[0]:
                buffer[: len(starts), :longest] = source[0]
                continue
            taken = source.take(points, axis=0, mode="clip")
            buffer[: len(starts), :longest] = taken.swapaxes(2, -1)

    def _gather_on_device(self, index: slice | np.ndarray, shape: tuple[int, ...]) -> dict:
        rows = np.r_[index].reshape(shape)

        def gather(source: Any, buffer: np.ndarray) -> jax.Array:
            picked = source[rows] if isinstance(source, np.ndarray) else jnp.take(source, rows, 0)
            taken = jnp.moveaxis(jnp.asarray(picked, buffer.dtype), 1, -1)
            return jnp.pad(
                taken, [(0, a - b) for a, b in zip(buffer.shape, taken.shape, strict=True)]
            )

        return jax.tree.map(gather, self.curves.columns, self.block.columns)


def as_slice(slots: np.ndarray) -> slice | None:
    """The slice that holds exactly these positions in order, if there is one."""
    first, last = int(slots[0, 0]), int(slots[-1, -1])
    if last - first + 1 == slots.size and (np.diff(slots.ravel()) == 1).all():
        return slice(first, last + 1)
    return None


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
