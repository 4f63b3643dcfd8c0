"""``interval``: checks the request and chooses the method."""

import warnings
from numbers import Integral
from typing import Any

import numpy as np

from jaxfit.inference.bootstrap import bootstrap_limits
from jaxfit.inference.fits import Fits
from jaxfit.inference.profile import profile_limits
from jaxfit.inference.refits import obstacle
from jaxfit.inference.residuals import tail_of
from jaxfit.inference.wald import Limits, wald_is_exact, wald_limits
from jaxfit.options import check_choice, check_positive
from jaxfit.status import FitWarning


def interval(
    fits: Fits,
    level: float,
    method: str | None,
    samples: int | None,
    seed: int | None,
) -> dict[str, tuple[Any, Any]]:
    if method is not None:
        check_choice("method of interval", method, ("wald", "profile", "bootstrap"))
    tail = tail_of(level)
    if method != "bootstrap" and (samples is not None or seed is not None):
        raise ValueError('samples and seed have no meaning without method="bootstrap".')
    if method in ("profile", "bootstrap") and (reason := obstacle(fits)):
        raise ValueError(f"A {method} interval {reason}.")

    if method is None:
        limits = default_limits(fits, level)
        if caveat := approximation(fits):
            warnings.warn(f'{caveat} Pass method="wald" to accept them.', FitWarning, stacklevel=3)
    elif method == "wald":
        limits = wald_limits(fits, level)
    elif method == "profile":
        limits = profile_limits(fits, level, fits.quantities)
    else:
        fewest = round(1 / tail) - 1  # so that one data set lies in each tail
        samples = max(999, fewest) if samples is None else samples
        check_positive("samples", samples, Integral)
        if samples < fewest:
            raise ValueError(f"A level of {level} needs samples={fewest} or more, not {samples}.")
        seed = fits.request.options.seed if seed is None else seed
        limits = bootstrap_limits(fits, level, samples, seed)
    limits = _open_beyond_doses(fits, limits)
    return {name: (fits.shaped(low), fits.shaped(high)) for name, (low, high) in limits.items()}


def default_limits(fits: Fits, level: float) -> Limits:
    """Profiles, without the refits where Wald's limits are the same or are all that can be had."""
    limits = wald_limits(fits, level)
    if needs_profile(fits) and not obstacle(fits):
        exact = wald_is_exact(fits)
        found = profile_limits(fits, level, fits.quantities, parameters=not exact, linear_cost=True)
        limits |= {name: found[name] for name in (fits.quantities if exact else found)}
    return _open_beyond_doses(fits, limits)


def needs_profile(fits: Fits) -> bool:
    return bool(fits.quantities) or not wald_is_exact(fits)


def approximation(fits: Fits) -> str | None:
    """A sentence, if the default limits should be profiles and cannot be."""
    if needs_profile(fits) and (reason := obstacle(fits)):
        return f"These are Wald intervals, which can be too narrow. A profile interval {reason}."
    return None


def _open_beyond_doses(fits: Fits, limits: Limits) -> Limits:
    """A dose that is reported only within the tested ones has no limit outside them either."""
    lowest, top, limits = fits.solution.x_min_positive, fits.solution.x_max, dict(limits)
    for name in (name for name, quantity in fits.quantities.items() if quantity.notes):
        low, high = limits[name]
        limits[name] = np.where(low < lowest, 0, low), np.where(high > top, np.inf, high)
    return limits
