"""The words and numbers that warnings, summaries, pictures and reports have in common."""

import numpy as np

from jaxfit.batch.harmonics import Doubt
from jaxfit.batch.map_curves import per_point
from jaxfit.batch.periodogram import MOST_FREQUENCIES
from jaxfit.batch.periods import COLUMNS, DOUBT
from jaxfit.inference.fits import Fits
from jaxfit.solver.points import faults
from jaxfit.status import Status, warn_of_worst

_NOT_FINITE = "starts where the model is not finite"
_CONCENTRATIONS = {"ec50", "km", "kd", "k1"}  # a built-in that has one takes doses as its x


def fitted_names(fits: Fits) -> list[str]:
    """The entries of ``params`` that were not fixed."""
    free = {fits.names[index] for index in fits.parameters.free}
    return [name for name in fits.params if name in free or name in fits.derived]


def label_of(single: Fits) -> str:
    """The keys or coordinates of a single curve, if it has any."""
    if single.keys is not None:
        return " ".join(str(column[0].as_py()) for column in single.keys.columns)
    if single.coords is not None:
        return " ".join(f"{name}={c.values.ravel()[0]}" for name, c in single.coords.coords.items())
    return ""


def digits_for(value: float, error: float, least: int = 5, beyond: int = 3) -> int:
    """Significant digits that show ``beyond`` of the error's, even in a Julian date."""
    with np.errstate(all="ignore"):
        needed = np.floor(np.log10(np.abs(value))) - np.floor(np.log10(error)) + beyond
    return int(np.clip(needed, least, 12)) if np.isfinite(needed) else max(least, 6)


def significant(value: float, digits: int) -> str:
    """So many digits, trailing zeros included, and 3400 in place of 3.4e+03."""
    text = f"{value:#.{digits}g}"
    if value == 0 or ("e+" in text and abs(value) < 1e6):
        return f"{float(text):.0f}"
    return text.removesuffix(".")


def with_error(value: float, error: float) -> str:
    """Two digits of the error, and the value as far as the same place."""
    error = float(f"{error:.2g}")
    return f"{significant(value, digits_for(value, error, 2, 2))} ± {significant(error, 2)}"


def between(limits: tuple[float, float], error: float) -> str:
    """An interval's limits, to the digits of the error or else to three."""
    low, high = map(float, limits)
    low_text, high_text = (
        significant(limit, digits_for(limit, min(error, high - low), 3, 2))
        if np.isfinite(limit)
        else f"{'−' * (limit < 0)}∞"
        for limit in (low, high)
    )
    return f"{low_text} to {high_text}"


def warn_with_example(fits: Fits) -> None:
    """Warn of the curves that are not ok, and explain one of those that fared worst."""
    warn_of_worst(fits.status, lambda index: explain(fits[index]))


def explain(single: Fits) -> str:
    """What happened to one curve that is not ok, as the rest of a sentence."""
    solution = single.solution
    if not (solution.x_min[0] < 0 and _CONCENTRATIONS.intersection(single.model.logarithmic)):
        return _cause(single)
    negative = (
        f"has negative doses, down to {solution.x_min[0]:.4g}: {single.model.name} takes the dose "
        "itself, not its logarithm"
    )
    decisive = solution.status[0] == Status.NONFINITE or solution.x_max[0] <= 0
    return negative if decisive else f"{_cause(single)}, and {negative}"


def _cause(single: Fits) -> str:
    if DOUBT in single.remembered and (doubt := _doubt_of_period(single)):
        return doubt
    match single.solution.status[0]:
        case Status.BAD_DATA:
            if single.snapshot is None:
                return "has data that cannot be fitted"
            return _bad_parameters(single) or _bad_data(single)
        case Status.NO_CONTROL:
            return "has points on a plate with no usable control or blank"
        case Status.TOO_FEW_POINTS:
            return (
                f"has {single.n_points} usable points for {len(single.parameters.free)} parameters"
            )
        case Status.NONFINITE:
            return _nonfinite(single) if single.snapshot else _NOT_FINITE
        case Status.OVERCLIPPED:
            return f"lost {single.n_clipped} points to clipping, and kept {single.n_points}"
        case Status.UNDETERMINED:
            return _undetermined(single)
    return f"stopped short of a minimum after {single.iterations} iterations"


def _doubt_of_period(single: Fits) -> str | None:
    """Why a search's period is not ok, unless the fit has a graver fault."""
    rival, lead, alarm, doubt = (single.remembered[name][0] for name in (*COLUMNS, DOUBT))
    if doubt == Doubt.NO_RANGE:
        return "has bounds on its period that are not finite, positive and in order"
    if doubt == Doubt.TOO_WIDE:
        return f"spans so long a time that its search needs over {MOST_FREQUENCIES:,} frequencies"
    if single.solution.status[0] != Status.UNDETERMINED or np.isnan(alarm):
        return None
    worse = f"worse by only {lead:.3g} in chi2" if lead > 0 else "as well"
    reasons = {
        Doubt.RIVAL: f"but its rival {rival:.7g} fits {worse}",
        Doubt.OUTSIDE: f"but {rival:.7g}, outside of the bounds, may be the true one",
        Doubt.NOISE: f"which may be that of noise: the false-alarm probability is {alarm:.2g}",
        Doubt.EDGE: "which is on a bound, so that a better one lies beyond it",
        Doubt.STRAYED: "which is not the one that the search found: look for outliers",
    }
    return f"has the period {single.params['period']:.7g}, {reasons[doubt]}" if doubt else None


def _bad_parameters(single: Fits) -> str | None:
    job, model = single.job, single.model
    for index, name in enumerate(model.names):
        start, free = job.start[index, 0], index in single.parameters.free
        if free and job.low[index, 0] > job.high[index, 0]:
            return f"has a lower bound on {name} that is above its upper bound"
        if index in job.parameters.priors and np.isnan(job.inputs["prior_weight"][index, 0]):
            return f"has a prior on {name} with an infinite mean, or a width of zero or less"
        if np.isinf(start) or (np.isnan(start) and not free and name not in model.anchored):
            return f"has {start} as the {'start' if free else 'fixed value'} of {name}"
    return None


def _bad_data(single: Fits) -> str:
    curves = single.job.curves
    columns, present = curves.flat(), curves.present()
    causes = {**faults(columns, np), **single.noise.faults(columns)}
    found = [
        f"{cause} at {_points(at & present)}"
        for cause, at in causes.items()
        if (at & present).any()
    ]
    whole = single.noise.curve_faults(columns, present)
    found += [cause for cause, faulty in whole.items() if faulty]
    if found:
        return f"has {' and '.join(found)}"
    if single.noise.unusable:
        return f"has {single.noise.unusable}"
    return (
        "has a start or fixed value that is not finite, bounds that cross, or values that overflow"
    )


def _nonfinite(single: Fits) -> str:
    curves = single.job.curves
    values = per_point(single.source, curves, single.start[: len(single.model.names)])
    wrong = ~np.isfinite(values) & curves.present()
    if wrong.any():
        x = curves.flat()["x"]
        # A power or a logarithm of x fails at negative x, and perhaps at zero.
        signed = single.source.point == () and (x[wrong] <= 0).all() and (x[wrong] < 0).any()
        return f"{_NOT_FINITE}, at {_points(wrong)}{', where x is negative' * bool(signed)}"
    return "starts where the model overflows, or is outside the range that its family allows"


def _undetermined(single: Fits) -> str:
    if single.dof <= 0:
        return "has no degree of freedom left"
    errors, model = single.stderr, single.model
    vague = [name for name in single.names if errors[name] > abs(single.params[name])]
    infinite = [name for name in single.names if not np.isfinite(errors[name])]
    scales = [
        name
        for name in single.names
        if (name in model.scales and name in vague)
        or (name in model.logarithmic and single.at_bound[name])
    ]
    loose = infinite or scales or vague
    if not loose and single.job.missing and single.chi2 > single.solution.flat_cost[0] / 2:
        return "misses most of the signal, and the search found no better fit: give p0 or bounds"
    return f"does not determine {', '.join(loose) or 'all of its parameters'}"


def _points(flags: np.ndarray) -> str:
    rows = np.flatnonzero(flags)
    listed = ", ".join(map(str, rows[:8])) + (", ..." if len(rows) > 8 else "")
    return f"row {listed}" if len(rows) == 1 else f"rows {listed}"
