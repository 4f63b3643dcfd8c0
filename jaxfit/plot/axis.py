"""What goes along a picture's horizontal axis."""

from typing import NamedTuple

import numpy as np

from jaxfit.inference.fits import Fits
from jaxfit.plot.style import Style

_EVEN, _AT_DATA = 256, 128  # points of the drawn curve


class Axis(NamedTuple):
    """How one curve's x is shown: as it is, by its logarithm, or as the phase of a period."""

    log: bool = False
    period: float | None = None
    epoch: float = 0.0

    @classmethod
    def choose(cls, single: Fits, x: np.ndarray, style: Style) -> "Axis":
        """For the finite ``x`` of a single curve."""
        if not len(x):
            return cls()
        if period := _period(single, x, style):
            epoch = single.params.get("epoch", np.nan)
            return cls(False, period, epoch if np.isfinite(epoch) else x.min())
        if style.xscale == "log" and x.min() < 0:
            raise ValueError('xscale="log" cannot show a negative x.')
        if style.xscale or x.min() < 0 or x.max() == 0:
            return cls(style.xscale == "log" and x.max() > 0)
        return cls(_is_dilution_series(np.unique(x[x > 0]), "ec50" in single.names))

    def place(self, x: np.ndarray) -> np.ndarray:
        return (x - self.epoch) / self.period % 1 if self.period else x

    def grid(self, x: np.ndarray) -> np.ndarray:
        """Where to evaluate the model: evenly, and more finely where the data are dense."""
        size = _EVEN + _AT_DATA
        if not len(x):
            return np.full(size, np.nan)
        if self.period:
            return self.epoch + self.period * np.linspace(1e-6, 1 - 1e-6, size)
        even = np.linspace(x.min(), x.max(), _EVEN)
        if self.log:
            lowest = x[x > 0].min()
            even = np.geomspace(lowest, x.max(), _EVEN)
            if x.min() == 0:
                even = np.r_[np.linspace(0, lowest, 32), np.geomspace(lowest, x.max(), _EVEN - 32)]
        return np.sort(np.r_[even, np.quantile(x, np.linspace(0, 1, _AT_DATA))])


def _period(single: Fits, x: np.ndarray, style: Style) -> float | None:
    if not isinstance(style.fold, bool | None):
        return float(style.fold)
    if style.fold and "period" not in single.params:
        raise ValueError("fold=True needs a parameter called period. Give fold the period instead.")
    period = abs(single.params.get("period", np.nan))
    unreadable = single.model.built_in and style.fold is None and np.ptp(x) > 5 * period
    return period if (style.fold or unreadable) and period > 0 else None


def _is_dilution_series(doses: np.ndarray, dose_response: bool) -> bool:
    """Whether these span decades, and are spread more evenly by their logarithm."""
    low, middle, high = doses[0], np.median(doses), doses[-1]
    if high < (10 if dose_response else 100) * low:
        return False
    linear, log = (middle - low) / (high - low), np.log(middle / low) / np.log(high / low)
    return dose_response or (linear < 0.15 and abs(log - 0.5) < abs(linear - 0.5))
