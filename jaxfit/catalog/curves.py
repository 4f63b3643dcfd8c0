"""Group a batch of points into curves, with no Python loop over either."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfit.ragged import Ragged


@dataclass(frozen=True)
class Curves:
    """Curves in the order in which they first appear, each with its points in their own order."""

    keys: pa.Table | None
    columns: dict[str, np.ndarray]
    offsets: np.ndarray
    first: int = 0
    """How many curves came before this batch."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, column: str) -> Ragged:
        return Ragged(self.columns[column], self.offsets)

    def constant(self, column: str, name: str) -> np.ndarray:
        """The one value that each curve has in a column. Empty and filtered cells do not count."""
        values = np.where(self.columns.get("keep", True), self.columns[column], np.nan)
        low = np.fmin.reduceat(values, self.offsets[:-1])
        high = np.fmax.reduceat(values, self.offsets[:-1])
        if len(varying := np.flatnonzero(low < high)):
            i = varying[0]
            curve = f" in {self.keys.slice(i, 1).to_pylist()[0]}" if self.keys else ""
            raise ValueError(
                f"Column {name!r} gives a parameter's value, so it must be constant within each "
                f"curve, but it runs from {low[i]} to {high[i]}{curve}."
            )
        return low


def group_curves(points: pa.Table, key_names: list[str], first: int) -> Curves:
    keys = [points[f"key{i}"].combine_chunks() for i in range(len(key_names))]
    names = [name for name in points.column_names if not name.startswith(("key", "position"))]
    columns = {name: points[name].to_numpy() for name in names}

    # Runs of equal keys are labelled, rather than rows: there are usually far fewer.
    begins = np.zeros(len(points) + 1, bool)
    begins[[0, -1]] = True
    for key in keys:
        begins[pc.run_end_encode(key).run_ends.to_numpy()] = True
    offsets = np.flatnonzero(begins)
    heads = offsets[:-1]
    runs = label([key.take(heads) for key in keys], len(heads))
    if len(runs) and runs[-1] != len(runs) - 1:  # some curve has more than one run
        labels = np.repeat(runs, np.diff(offsets))
        order = stable_order(labels)
        offsets = np.concatenate([[0], np.cumsum(np.bincount(labels))])
        heads = order[offsets[:-1]]
        columns = {name: values[order] for name, values in columns.items()}
    table = pa.table([key.take(heads) for key in keys], names=key_names) if keys else None
    return Curves(table, columns, offsets, first)


def stable_order(labels: np.ndarray) -> np.ndarray:
    """NumPy sorts integers of up to 16 bits by radix, several times as fast as wider ones."""
    return np.argsort(labels.astype(np.min_scalar_type(labels.max(initial=0))), kind="stable")


def label(columns: list[pa.Array], length: int) -> np.ndarray:
    """Number the distinct rows of some columns in order of appearance. Null is a value too."""
    labels = np.zeros(length, np.int64)
    for column in columns:
        encoded = column.dictionary_encode(null_encoding="encode")
        pairs = labels * len(encoded.dictionary) + encoded.indices.to_numpy()
        labels = pa.array(pairs).dictionary_encode().indices.to_numpy().astype(np.int64)
    return labels
