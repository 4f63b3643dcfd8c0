"""Intervals and tests that take an estimate to be normal about the truth."""

from collections.abc import Mapping

import numpy as np
from scipy import special

from jaxfit.fits import Fits
from jaxfit.inference.derive import Quantity
from jaxfit.inference.noise import is_estimated, understatement, wald_reach

Limits = dict[str, tuple[np.ndarray, np.ndarray]]


def log_scaled(fits: Fits, quantities: Mapping[str, Quantity]) -> set[str]:
    """The names whose intervals are on the log scale: concentrations and time scales."""
    scales = set(fits.model.scales) & set(fits.model.logarithmic)
    return scales | {name for name, quantity in quantities.items() if quantity.positive}


def shifted(value: np.ndarray, error: np.ndarray, steps: np.ndarray, log: bool) -> np.ndarray:
    """The value moved by so many standard errors, on the log scale if asked and if positive."""
    with np.errstate(all="ignore"):
        move = np.where(error == 0, 0, steps * error)
        return (
            np.where(value > 0, value * np.exp(move / value), value + move) if log else value + move
        )


def wald_limits(fits: Fits, level: float, quantities: Mapping[str, Quantity]) -> Limits:
    reach, logs, limits = wald_reach(fits, level), log_scaled(fits, quantities), {}
    for name in fits.params:
        value, error = np.ravel(fits.params[name]), np.ravel(fits.stderr[name])
        low, high = (shifted(value, error, sign * reach, name in logs) for sign in (-1, 1))
        is_scatter = name == "scatter" and name not in fits.model.names
        limits[name] = np.maximum(low, 0) if is_scatter else low, high
    return limits


def t_test(fits: Fits, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The flat ratio of an estimate to its error, and its two-sided p-value. NaN if it is fixed."""
    with np.errstate(all="ignore"):
        t = np.ravel(fits.params[name]) / np.ravel(fits.stderr[name])
    t = np.where(np.isinf(t) & (fits.solution.dispersion > 0), np.nan, t)
    tail = (
        special.stdtr(fits.solution.dof, -abs(t) / understatement(fits))
        if is_estimated(fits)
        else special.ndtr(-abs(t))
    )
    return t, 2 * tail
