"""``interval``: checks the request and chooses the method."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from jaxfit.fits import Fits
from jaxfit.inference.bootstrap import bootstrap_limits
from jaxfit.inference.derive import Quantity
from jaxfit.inference.noise import tail_of
from jaxfit.inference.profile import profile_limits
from jaxfit.inference.refits import obstacle
from jaxfit.inference.wald import wald_limits
from jaxfit.options import check_choice, check_positive


def interval(
    fits: Fits,
    quantities: Mapping[str, Quantity],
    level: float,
    method: str,
    samples: int | None,
    seed: int | None,
) -> dict[str, tuple[Any, Any]]:
    check_choice("method of interval", method, ("wald", "profile", "bootstrap"))
    tail = tail_of(level)
    if method != "bootstrap" and (samples is not None or seed is not None):
        raise ValueError('samples and seed have no meaning without method="bootstrap".')
    if method != "wald" and (reason := obstacle(fits)):
        raise ValueError(f"A {method} interval {reason}.")

    if method == "wald":
        limits = wald_limits(fits, level, quantities)
    elif method == "profile":
        limits = profile_limits(fits, level, quantities)
    else:
        fewest = round(1 / tail) - 1  # so that one data set lies in each tail
        samples = max(999, fewest) if samples is None else samples
        check_positive("samples", samples, Integral)
        if samples < fewest:
            raise ValueError(f"A level of {level} needs samples={fewest} or more, not {samples}.")
        seed = fits.job.options.seed if seed is None else seed
        limits = bootstrap_limits(fits, level, quantities, samples, seed)
    return {name: (fits.shaped(low), fits.shaped(high)) for name, (low, high) in limits.items()}
