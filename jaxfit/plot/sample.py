"""Keeps a bounded number of a stream's items."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


class Lowest:
    """The items of lowest score so far, in order. With random scores that is a fair sample."""

    def __init__(self, size: int) -> None:
        self.size, self.scores = size, np.empty(0)
        self.items: list[Any] = []

    def offer(self, scores: np.ndarray, make: Callable[[np.ndarray], Sequence[Any]]) -> None:
        """``make(rows)`` gives the items for those scores that earn a place. NaN earns none."""
        held = len(self.scores)
        merged = np.concatenate([self.scores, scores])
        order = np.argsort(merged, kind="stable")[: self.size]
        order = order[~np.isnan(merged[order])]
        is_new = order >= held
        items = [*self.items, *make(order[is_new] - held)]
        positions = np.where(is_new, held + is_new.cumsum() - 1, order)
        self.scores, self.items = merged[order], [items[i] for i in positions]
