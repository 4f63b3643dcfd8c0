"""A batch of curves, as columns of points."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from jaxfit.data.arrays import Ragged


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
