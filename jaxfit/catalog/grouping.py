"""Group points into curves, with no Python loop over either."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfit.catalog.curves import Curves


class Grouping:
    """The curves in a table of points, whose columns are named as `Points.query` names them."""

    def __init__(self, points: pa.Table, key_names: list[str]) -> None:
        keys = points.select([f"key{i}" for i in range(len(key_names))])
        self._values = points.drop_columns(keys.column_names)
        self._order, self.offsets = _arrange([*map(_comparable, keys.columns)], len(points))
        heads = self.offsets[:-1]
        if self._order is not None:
            heads = self._order[heads]
            self._values = self._values.combine_chunks()  # or each batch would combine them again
        ids = [_plain(_take(key, heads)) for key in keys.columns]
        self.keys: Any = pa.table(ids, names=key_names) if ids else None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def curves(self, start: int, stop: int, first: int) -> Curves:
        """Some of the curves. Columns of floats that are in order already are not copied."""
        offsets = self.offsets[start : stop + 1]
        rows = slice(offsets[0], offsets[-1])
        if self._order is None:
            values = self._values[rows]
        else:
            values = pc.take(self._values, self._order[rows], boundscheck=False)
        columns = {
            name: (column if name == "keep" else column.cast(pa.float64(), safe=False)).to_numpy()
            for name, column in zip(values.column_names, values.columns, strict=True)
        }
        keys = None if self.keys is None else self.keys[start:stop]
        return Curves(keys, columns, offsets - offsets[0], first)


def label(columns: Sequence[pa.ChunkedArray], length: int) -> np.ndarray:
    """Number the distinct rows of some columns in order of appearance. Null is a value too."""

    def pair(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return _encode(pa.chunked_array([left.astype(np.int64) * length + right]))

    return reduce(pair, map(_encode, columns)) if columns else np.zeros(length, np.int32)


def stable_order(labels: np.ndarray) -> np.ndarray:
    """`argsort`, by way of NumPy's two fast sorts: radix up to 16 bits, and that of bare values."""
    largest = labels.max(initial=0)
    if largest < 2**16:
        return np.argsort(labels.astype(np.min_scalar_type(largest)), kind="stable")
    pairs = np.left_shift(labels, 32, dtype=np.int64)
    pairs |= np.arange(len(labels), dtype=np.uint32)
    pairs.sort()
    return np.bitwise_and(pairs, 2**32 - 1, out=pairs)


def _arrange(keys: list[pa.ChunkedArray], length: int) -> tuple[np.ndarray | None, np.ndarray]:
    """The order that brings each curve's rows together, or None if they are, and the offsets."""
    if not keys or length < 2:
        return None, np.unique([0, length])
    # Runs of equal keys are labelled rather than rows, where there are far fewer.
    changes = reduce(pc.or_, (pc.not_equal(key[1:], key[:-1]) for key in keys)).fill_null(True)
    if 3 * pc.sum(changes).as_py() > length:
        labels = label(keys, length)
    else:
        edges = np.concatenate(
            [[0], pc.indices_nonzero(changes).to_numpy() + 1, [length]], dtype=int
        )
        runs = label([_take(key, edges[:-1]) for key in keys], len(edges) - 1)
        if runs[-1] == len(runs) - 1:  # every run is a new curve
            return None, edges
        labels = np.repeat(runs, np.diff(edges))
    return stable_order(labels), np.concatenate([[0], np.bincount(labels).cumsum()])


def _encode(column: pa.ChunkedArray) -> np.ndarray:
    chunks = column.dictionary_encode(null_encoding="encode").chunks
    return pa.chunked_array([chunk.indices for chunk in chunks], pa.int32()).to_numpy()


def _take(column: pa.ChunkedArray, rising: np.ndarray) -> pa.ChunkedArray:
    """Arrow's own `take` first joins the chunks, which is a copy, and fails at 2 GB of text."""
    starts = np.cumsum([0, *map(len, column.chunks)])
    parts = np.split(rising, np.searchsorted(rising, starts[1:-1]))
    taken = [
        c.take(part - start) for c, part, start in zip(column.chunks, parts, starts, strict=False)
    ]
    return pa.chunked_array(taken, column.type)


def _comparable(key: pa.ChunkedArray) -> pa.ChunkedArray:
    """Categories as integers. Their dictionary may hold a value twice."""
    if not pa.types.is_dictionary(key.type):
        return key
    whole = key.cast(pa.dictionary(pa.int32(), key.type.value_type)).combine_chunks()
    return pa.chunked_array([whole.dictionary.dictionary_encode().indices.take(whole.indices)])


def _plain(ids: pa.ChunkedArray) -> pa.Array:
    """Ids in the one type that they have from any kind of table."""
    type = ids.type.value_type if pa.types.is_dictionary(ids.type) else ids.type
    return ids.cast(pa.string() if type == pa.large_string() else type).combine_chunks()
