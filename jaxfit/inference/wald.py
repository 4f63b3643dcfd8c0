"""Intervals and tests that take an estimate to be normal about the truth."""

import numpy as np
from scipy import special

from jaxfit.inference.fits import Fits, bounds_of, is_bounded
from jaxfit.inference.residuals import FitsSample, wald_reach

Limits = dict[str, tuple[np.ndarray, np.ndarray]]


def log_scaled(fits: Fits) -> set[str]:
    """The names whose intervals are on the log scale: concentrations and time scales."""
    scales = set(fits.model.scales) & set(fits.model.logarithmic)
    return scales | {name for name, quantity in fits.quantities.items() if quantity.positive}


def shifted(value: np.ndarray, error: np.ndarray, steps: np.ndarray, log: bool) -> np.ndarray:
    """The value moved by so many standard errors, on the log scale if asked and if positive."""
    with np.errstate(all="ignore"):
        move = np.where(error == 0, 0, steps * error)
        return np.where(log & (value > 0), value * np.exp(move / value), value + move)


def wald_limits(fits: Fits, level: float) -> Limits:
    reach, logs, limits = wald_reach(fits, level), log_scaled(fits), {}
    never_negative = {*fits.model.logarithmic, *(fits.names[i] for i in fits.parameters.squared)}
    for name in fits.params:
        value, error = np.ravel(fits.params[name]), np.ravel(fits.stderr[name])
        low, high = (shifted(value, error, sign * reach, name in logs) for sign in (-1, 1))
        if name in never_negative:
            low = np.where(value < 0, low, np.maximum(low, 0))  # the user's bounds may allow it
        limits[name] = low, high
    bounds = bounds_of(fits)
    for index in fits.parameters.free_in_model:
        low, high = (side.clip(*bounds[:, index]) for side in limits[fits.names[index]])
        limits[fits.names[index]] = low, high
    return limits


def wald_is_exact(fits: Fits) -> bool:
    """Whether the cost is quadratic wherever the parameters can go, so that its profile is too."""
    return fits.setup.linear and not is_bounded(fits)


def t_test(fits: Fits, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The flat ratio of an estimate to its error, and its two-sided p-value. NaN if it is fixed."""
    with np.errstate(all="ignore"):
        t = np.ravel(fits.params[name]) / np.ravel(fits.stderr[name])
    t = np.where(np.isinf(t) & (fits.solution.dispersion > 0), np.nan, t)
    if fits.noise.uses_students_t:
        return t, 2 * special.stdtr(
            fits.solution.dof, -abs(t) / fits.noise.understatement(FitsSample(fits))
        )
    return t, 2 * special.ndtr(-abs(t))
