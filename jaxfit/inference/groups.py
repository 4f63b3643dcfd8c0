"""Totals over the groups of a global fit. In any other fit each curve is its own group."""

import numpy as np

from jaxfit.fits import Fits
from jaxfit.inference.traits import has_solution


def group_labels(fits: Fits) -> np.ndarray:
    return np.arange(len(fits.solution.cost)) if fits.groups is None else fits.groups


def group_total(fits: Fits, values: np.ndarray) -> np.ndarray:
    """For each curve, the sum over its group's fitted curves."""
    if fits.groups is None:
        return values
    fitted = has_solution(fits)
    totals = np.bincount(fits.groups, np.where(fitted, values, 0))
    return np.where(fitted, totals[fits.groups], np.nan)


def whole_group(fits: Fits, name: str) -> np.ndarray:
    """The group's "chi2", "n_points" or number of "curves", even if indexing has split it."""
    if f"group_{name}" in fits.remembered:
        return fits.remembered[f"group_{name}"]
    own = np.ones_like(fits.solution.cost) if name == "curves" else getattr(fits.solution, name)
    return group_total(fits, own)


def totals_to_remember(fits: Fits) -> dict[str, np.ndarray]:
    """What ``whole_group`` will need once the groups are split."""
    return {f"group_{name}": whole_group(fits, name) for name in ("chi2", "n_points", "curves")}


def in_split_group(fits: Fits) -> np.ndarray:
    """Which curves have lost, to indexing, some of those that they were fitted with."""
    held = group_total(fits, fits.solution.n_points)
    return has_solution(fits) & (held != whole_group(fits, "n_points"))
