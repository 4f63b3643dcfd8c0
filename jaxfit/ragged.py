"""Curves of unequal length, stored end to end."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Ragged:
    """One value per point for many curves: curve ``i`` is ``values[offsets[i]:offsets[i + 1]]``.

    It stands wherever a list of 1-D arrays does, and costs no Python object per curve.
    """

    values: np.ndarray
    offsets: np.ndarray

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        return self.values[self.offsets[index] : self.offsets[index + 1]]
