"""The least noise that rounded or tied readings can be said to have.

A curve can pass exactly through many such readings. The mixture's likelihood then grows without
limit as the noise shrinks, and every other reading becomes an outlier.
"""

import numpy as np

from jaxfit.data.curves import Curves

_TIED = 1 / 3  # the share of the readings that one value must hold to draw the curve to itself
_DIVISIONS = 6  # of Euclid's algorithm. A step that needs more is too fine to matter.
_SLACK = 1e-3  # of a step, by which readings that were stored as float32 may miss it


def least_noise(curves: Curves, residual: np.ndarray) -> np.ndarray:
    """For each curve, as a factor on sigma. ``residual`` is that of least squares.

    A reading stands for an interval one step wide, so its density cannot exceed 1 / step, as that
    of a normal narrower than step / √(2π) does. Least squares' own noise is always enough.
    """
    y, sigma = curves.columns["y"], curves.columns["sigma"]
    least = np.empty(len(curves))
    for length in np.unique(curves.lengths):
        alike = np.flatnonzero(curves.lengths == length)
        points = curves.points_of(alike).reshape(-1, length)
        readings, typical = y[points], np.median(sigma[points], axis=1)
        step = np.fmax(_rounding_step(readings), _step_from_tie(readings, residual[points]))
        plain = np.sqrt(np.mean((residual[points] / sigma[points]) ** 2, axis=1))
        least[alike] = np.fmin(step / typical / np.sqrt(2 * np.pi), plain)
    return least


def _rounding_step(readings: np.ndarray) -> np.ndarray:
    """The greatest common divisor of the gaps in each row, or zero if there is none."""
    gaps = np.diff(np.sort(readings), axis=1)
    step, remainders = np.zeros(len(gaps)), gaps
    for _ in range(_DIVISIONS):
        left = remainders > _SLACK * step[:, None]
        step = np.where(left.any(1), remainders.min(1, where=left, initial=np.inf), step)
        remainders = abs(gaps - step[:, None] * np.round(gaps / step[:, None]))
    return np.where((remainders > _SLACK * step[:, None]).any(1), 0, step)


def _step_from_tie(readings: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Where many readings have one value, as at a detector's limit, how far the rest lie from it.

    So that a signal does not count, that is at most twice their distance from the fitted curve.
    """
    from scipy import stats

    value, count = stats.mode(readings, axis=1, keepdims=True)
    distances = np.ma.masked_where([readings == value] * 2, [readings - value, 2 * residuals])
    step = np.ma.median(abs(distances), axis=2).min(0).filled(0)
    return np.where(count[:, 0] > max(_TIED * readings.shape[1], 2), step, 0)
