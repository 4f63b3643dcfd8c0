"""A fit, or a batch of them, in words and small tables."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from math import prod
from textwrap import wrap
from typing import Any

import numpy as np

from jaxfit.batch.periods import COLUMNS, DOUBT
from jaxfit.inference.derive import notes_of
from jaxfit.inference.diagnostics import Diagnostics, p_chi2
from jaxfit.inference.fits import Fits, has_solution
from jaxfit.inference.intervals import approximation, default_limits, needs_profile
from jaxfit.inference.likelihood import information_criterion, p_flat
from jaxfit.inference.residuals import tail_of
from jaxfit.inference.wald import t_test
from jaxfit.inference.wording import digits_for, explain, fitted_names, label_of
from jaxfit.status import Status, count_statuses

_WIDTH = 78

_REJECTION = 0.01  # the p-value below which a batch counts a chi2 as rejecting its sigma
_SIGNAL = 0.05  # the p_flat above which it counts a fit as no better than a constant


class Text(str):
    """A string that a prompt or a notebook shows as it would be printed."""

    def __repr__(self) -> str:
        return str(self)


def summary(fits: Fits, level: float) -> Text:
    tail_of(level)
    single = prod(fits.shape) == 1
    sections = _single(fits, level) if single else _batch(fits)
    title, *rest = ("\n".join(line.rstrip() for line in lines) for lines in sections if lines)
    width = max(_WIDTH, *(len(line) for section in rest for line in section.splitlines()))
    body = f"\n{'-' * width}\n".join(rest)
    return Text("\n".join([title, "=" * width, body, "=" * width]))


def _single(fits: Fits, level: float) -> list[list[str]]:
    label, status = label_of(fits), Status(int(fits.solution.status[0]))
    title = [f"Fit of {fits.model.name}{f' to {label}' * bool(label)}: {fits.noise.description}"]
    notes = []
    if status != Status.CONVERGED:
        notes.append(f"This curve {explain(fits[(0,) * len(fits.shape)])}.")
    counts = {
        "Status": status.name.lower(),
        "No. Observations": fits.n_points,
        "Df Residuals": fits.dof,
        "Clipped": fits.n_clipped,
        "Iterations": fits.iterations,
    }
    if not has_solution(fits)[0]:
        return [title, _pairs(counts, {}), notes]

    counts[fits.noise.cost_name] = fits.chi2
    checks: Any = Diagnostics(fits) if fits.snapshot else {}
    measures = {
        "R-squared": checks.get("r_squared", np.nan),
        "Adj. R-squared": checks.get("r_squared_adj", np.nan),
        "Prob (constant)": p_flat(fits),
        "Prob (chi2)": p_chi2(fits),
        "AIC": information_criterion(fits, "aic"),
        "BIC": information_criterion(fits, "bic"),
    }
    left = {
        "Prob (runs)": "p_runs",
        "Prob (Omnibus)": "p_normal",
        "Prob (equal variance)": "p_equal_variance",
    }
    right = {"Durbin-Watson": "durbin_watson", "Skew": "skew", "Kurtosis": "kurtosis"}
    tests = ({k: checks.get(name, np.nan) for k, name in side.items()} for side in (left, right))
    if fits.groups is not None:
        notes.append("In a global fit, Df Residuals, Prob (chi2), AIC and BIC are the group's.")
    if DOUBT in fits.remembered:
        rival, lead, alarm = (fits.remembered[name][0] for name in COLUMNS)
        second = f" Its rival {rival:.7g} is worse by {lead:.3g} in chi2." * bool(rival > 0)
        notes += wrap(f"The period has a false-alarm probability of {alarm:.2g}.{second}", _WIDTH)
    if needs_profile(fits):
        notes += wrap(approximation(fits) or "These are profile intervals.", _WIDTH)
    table = _coefficients(fits, level)
    return [title, _pairs(counts, measures), table, _pairs(*tests), notes]


def _coefficients(fits: Fits, level: float) -> list[str]:
    tail, letter = tail_of(level), "t" if fits.noise.uses_students_t else "z"
    rows = [
        ["", "coef", "std err", letter, f"P>|{letter}|", f"[{tail:.4g}", f"{1 - tail:.4g}]", ""]
    ]
    fitted, shared = fitted_names(fits), [fits.names[index] for index in fits.parameters.shared]
    with_priors = [fits.names[index] for index in fits.parameters.priors]
    for name, limits in default_limits(fits, level).items():
        error, (t, p) = np.ravel(fits.stderr[name])[0], t_test(fits, name)
        value, low, high = (_to_error(v, error) for v in (fits.params[name], *limits))
        if name not in fitted:
            rows.append([name, value, *[""] * 5, "fixed"])
            continue
        if name in fits.quantities and (reason := notes_of(fits, name, fits.quantities[name])[0]):
            rows.append([name, *[""] * 6, reason])
            continue
        note = "derived" if name in fits.derived else "shared" * (name in shared)
        note = "tied" if name in fits.model.ties else note
        note = note or "prior" * (name in with_priors)
        note = "at bound" if np.any(fits.at_bound.get(name)) else note
        rows.append([name, value, f"{error:.4g}", f"{t[0]:.4g}", f"{p[0]:.3f}", low, high, note])
    return _table(rows)


def _batch(fits: Fits) -> list[list[str]]:
    total, ok = prod(fits.shape), np.ravel(fits.ok)
    title = [f"{total:,} fits of {fits.model.name}: {fits.noise.description}"]
    counts = count_statuses(fits.status).items()
    statuses = [[name, f"{count:,}", f"{count / total:.1%}"] for name, count in counts]
    sections = [title, _table([["Status", "curves", "share"], *statuses])]
    if not ok.any():
        return sections
    rows = [["Converged fits", "median", "16%", "84%", "median error"]]
    for name in fitted_names(fits):
        values = fits.params[name]
        known = ok & np.isfinite(np.ravel(values))
        if known.any():
            error = np.median(np.ravel(fits.stderr[name])[known])
            middle = np.percentile(np.ravel(values)[known], [50, 16, 84])
            rows.append([name, *(_to_error(value, error) for value in middle), f"{error:.3g}"])
    lines = findings(tally(fits))
    for name, quantity in fits.quantities.items():
        reasons = Counter(filter(None, notes_of(fits, name, quantity)))
        if reasons:
            listed = ", ".join(f"{count:,} ({reason})" for reason, count in reasons.most_common())
            lines.append(f"Curves with no {name}: {listed}.")
    return [*sections, _table(rows), lines]


def _to_error(value: Any, error: float) -> str:
    number = np.ravel(value)[0]
    return f"{number:.{digits_for(number, error)}g}"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    spare = max((_WIDTH - sum(widths)) // (len(widths) - 1), 2)
    return [
        row[0].ljust(widths[0])
        + "".join(cell.rjust(w + spare) for cell, w in zip(row[1:], widths[1:], strict=True))
        for row in rows
    ]


def _pairs(left: Mapping[str, Any], right: Mapping[str, Any]) -> list[str]:
    """Two columns of named values, without those that do not apply."""

    def cells(side: Mapping[str, Any]) -> list[str]:
        values = {name: np.ravel(value)[0].item() for name, value in side.items()}
        shown = {k: f"{v:.6g}" if isinstance(v, float) else str(v) for k, v in values.items()}
        return [f"{k}:{v:>{36 - len(k)}}" for k, v in shown.items() if v != "nan"]

    return [f"{a:<41}{b}" for a, b in zip_longest(cells(left), cells(right), fillvalue="")]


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
