"""Copies each call's results to their curves' places in the batch."""

import jax
import numpy as np

from jaxfit.batch.arrays import offsets_of, spans
from jaxfit.batch.programs import Program
from jaxfit.batch.staging import Block


class Outputs:
    def __init__(self, lengths: np.ndarray, dtype: np.dtype) -> None:
        self.lengths = lengths
        self.table = np.empty((0, 0), dtype)
        self.points: np.ndarray | None = None

    def allocate(self, compiled: Program) -> None:
        if self.table.size:
            return
        self.table = np.empty((compiled.rows, len(self.lengths)), self.table.dtype)
        self.unpack = compiled.unpack
        if compiled.point_dtype is not None:
            self.offsets = offsets_of(self.lengths)
            self.points = np.empty(self.offsets[-1], compiled.point_dtype)

    def store(self, block: Block, table: jax.Array, points: jax.Array | None) -> None:
        chunks, lanes = block.slots.shape
        found = np.asarray(table)[:, : chunks * lanes]
        self.table[:, block.positions] = found[:, block.filled]
        if self.points is None:
            return
        lengths = self.lengths[block.positions]
        longest = lengths.max()
        values = np.asarray(points)[:chunks, :longest].swapaxes(1, 2)
        values = values.reshape(chunks * lanes, longest)[block.filled]
        values = (
            values[np.arange(longest) < lengths[:, None]] if lengths.min() < longest else values
        )
        if isinstance(block.positions, slice):
            begin = self.offsets[block.positions.start]
            self.points[begin : begin + values.size] = values.ravel()
        else:
            self.points[spans(self.offsets[block.positions], lengths)] = values.ravel()
