"""What a user should know of a batch before trusting its table."""

from collections.abc import Mapping

import numpy as np

from jaxfit.fits import Fits
from jaxfit.inference.diagnostics import p_chi2
from jaxfit.inference.likelihood import p_flat

_REJECTION = 0.01  # the p-value below which a batch counts a chi2 as rejecting its sigma
_SIGNAL = 0.05  # the p_flat above which it counts a fit as no better than a constant


def tally(fits: Fits) -> dict[str, int]:
    """Counts for ``findings``, which add up from batch to batch."""
    ok, chance, flat = np.ravel(fits.ok), p_chi2(fits), p_flat(fits)
    flags = {
        "converged": ok,
        "tested": ~np.isnan(chance),
        "too large": chance < _REJECTION,
        "too small": chance > 1 - _REJECTION,
        "flat": ok & (flat > _SIGNAL),
        "at bound": ok & (fits.solution.at_bound > 0).any(0),
        "clipped": fits.solution.n_clipped > 0,
    }
    counts = {name: int(flag.sum()) for name, flag in flags.items()}
    return counts | {"clipped points": int(fits.solution.n_clipped.sum(dtype=float))}


def findings(counts: Mapping[str, int]) -> list[str]:
    """A sentence for each count of a ``tally`` that deserves one."""

    def share(name: str, whole: str) -> str:
        return f"{counts[name]:,} of {counts[whole]:,} ({counts[name] / counts[whole]:.1%})"

    lines = []
    if counts["tested"]:
        lines.append(
            f"chi2 rejects sigma (p < {_REJECTION}) in {share('too large', 'tested')} fits."
        )
    if counts["too small"] > 3 * _REJECTION * counts["tested"] + 3:
        lines.append(f"chi2 is too small for sigma in {share('too small', 'tested')} fits.")
    if counts["converged"]:
        flat = share("flat", "converged")
        lines.append(f"{flat} converged fits do not beat a constant (p_flat > {_SIGNAL}).")
    if counts["at bound"]:
        lines.append(
            f"{share('at bound', 'converged')} converged fits have a parameter on a bound."
        )
    if counts["clipped"]:
        points, curves = counts["clipped points"], counts["clipped"]
        lines.append(f"Clipping took {points:,} points from {curves:,} curves.")
    return lines
