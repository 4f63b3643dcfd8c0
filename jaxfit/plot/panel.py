"""Everything that the picture of one curve shows, as plain arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import jax
import numpy as np

from jaxfit.data.curves import Curves
from jaxfit.inference.bands import band
from jaxfit.inference.derive import notes_of
from jaxfit.inference.fits import Fits, group_labels
from jaxfit.inference.intervals import default_limits, needs_profile
from jaxfit.inference.refits import obstacle
from jaxfit.inference.residuals import misfits, positions
from jaxfit.inference.wording import between, fitted_names, label_of, with_error
from jaxfit.plot.axis import Axis
from jaxfit.plot.style import Style
from jaxfit.status import Status

_MOST_PROFILED = 4096  # curves, in the groups of those that are shown


@dataclass(frozen=True)
class Panel:
    label: str
    status: Status
    quality: str  # chi2 and the like
    estimates: tuple[str, ...]
    x_name: str
    y_name: str
    residual_name: str
    log: bool
    points: dict[str, np.ndarray]  # x, y, residual and clipped; sigma and x_sigma if given
    curve: dict[str, np.ndarray]  # x and y; low and high if there is a band


def make_panels(fits: Fits, rows: np.ndarray, style: Style, intervals: bool = False) -> list[Panel]:
    """The panels of the curves at these flat positions, whose models are evaluated as one batch."""
    if not len(rows):
        return []
    flat = replace(fits, shape=(prod(fits.shape),), coords=None)
    some = flat[rows]
    limits = _profiles(flat, rows, style.level) if intervals else [{}] * len(rows)
    curves, singles = some.job.curves, [some[i] for i in range(len(rows))]
    columns, fitted = curves.flat(), some.mean_at(positions(some))
    with np.errstate(all="ignore"):
        table = {"y": columns["y"] / some.noise.exposure(columns), "residual": misfits(some)}
    table |= {"clipped": ~some.used_points, "fitted": fitted}
    if columns.keys() & {"sigma", "y_cov"}:
        table["sigma"] = np.sqrt(np.abs(some.noise.settings_of(curves)))
    if "x_sigma" in columns:
        table["x_sigma"] = np.abs(columns["x_sigma"])
    smooth = some.source.pointwise and some.source.point == ()
    if style.band and not smooth:
        table["low"], table["high"] = _flat_band(some, None, style)
    x_name, table["x"] = _abscissa(some, curves, fitted)
    shown = curves.present() & np.isfinite(table["x"]) & np.isfinite(table["y"])
    spans = zip(curves.offsets, curves.offsets[1:], strict=False)
    each = [{name: column[a:b][shown[a:b]] for name, column in table.items()} for a, b in spans]
    axes = [Axis.choose(one, p["x"], style) for one, p in zip(singles, each, strict=True)]

    if smooth:
        lines = _on_grids(some, [a.grid(p["x"]) for a, p in zip(axes, each, strict=True)], style)
    else:
        lines = [_at_points(points, with_band=x_name != "fitted value") for points in each]
    panels = []
    parts = zip(rows, singles, axes, each, lines, limits, strict=True)
    for row, one, axis, points, line, own in parts:
        place = np.unravel_index(row, fits.shape)
        label = label_of(one if fits.coords is None else replace(one, coords=fits.coords[place]))
        label = label or f"curve {', '.join(map(str, place))}" * (prod(fits.shape) > 1)
        points["x"], line["x"] = axis.place(points["x"]), axis.place(line["x"])
        if axis.period and "x_sigma" in points:
            points["x_sigma"] = points["x_sigma"] / axis.period
        line = {name: column[np.argsort(line["x"], kind="stable")] for name, column in line.items()}
        names = _names(one, "phase" if axis.period else x_name, "sigma" in points, style)
        estimates = _estimates(one, own, style.level)
        panels.append(
            Panel(label, one.status, _quality(one), estimates, *names, axis.log, points, line)
        )
    return panels


def _abscissa(fits: Fits, curves: Curves, fitted: np.ndarray) -> tuple[str, np.ndarray]:
    """The one predictor that varies or, where there are several, the fitted value."""
    columns = curves.flat()
    x = np.column_stack(jax.tree.leaves(columns["x"])).astype(float)
    if fits.source.point == ():
        return "x", x[:, 0]
    varying = np.flatnonzero((x[curves.present()][1:] != x[curves.present()][:-1]).any(0))
    if len(varying) != 1 or "offset" in columns:
        return "fitted value", fitted
    is_design = not isinstance(fits.source.point, list)
    return fits.names[varying[0]] if is_design else "x", x[:, varying[0]]


def _flat_band(fits: Fits, x: np.ndarray | None, style: Style) -> list[np.ndarray]:
    assert style.band
    sides = band(fits, x, style.level, style.band, None, None, None)
    flat = (np.ravel(getattr(side, "values", side)) for side in sides)
    return [side.view(side.real.dtype) for side in flat]  # a complex value is two points


def _on_grids(fits: Fits, grids: list[np.ndarray], style: Style) -> list[dict[str, np.ndarray]]:
    x = np.array(grids)
    table = {"x": x, "y": fits.predict(x)}
    if style.band:
        table["low"], table["high"] = (side.reshape(x.shape) for side in _flat_band(fits, x, style))
    return [{name: column[i] for name, column in table.items()} for i in range(len(x))]


def _at_points(points: dict[str, np.ndarray], with_band: bool) -> dict[str, np.ndarray]:
    sides: dict = {name: points[name] for name in ("low", "high") if with_band and name in points}
    return {"x": points["x"], "y": points["fitted"], **sides}


def _names(single: Fits, x_name: str, weighted: bool, style: Style) -> tuple[str, str, str]:
    y_name = single.noise.mean_name
    residual = single.noise.misfit_name or ("residual / σ" if weighted else "residual")
    return style.xlabel or x_name, style.ylabel or y_name, residual


def _quality(single: Any) -> str:
    parts = [f"{single.n_points} point{'s' * int(single.n_points != 1)}"]
    if single.n_clipped:
        parts.append(f"{single.n_clipped} clipped")
    if np.isfinite(single.chi2) and single.dof > 0 and single.groups is None:
        mean = single.chi2 / single.dof
        parts.append(f"χ²/dof {mean:.3g}" if single.noise.absolute else f"rms {mean**0.5:.3g}")
    return ", ".join(parts)


def _estimates(single: Fits, limits: Mapping[str, Any], level: float) -> tuple[str, ...]:
    """The fitted and derived values, to the digits that their errors warrant."""
    lines, quantities = [], single.quantities
    for name in fitted_names(single):
        value, error = single.params[name], single.stderr[name]
        if name in quantities and (reason := notes_of(single, name, quantities[name])[0]):
            lines.append(f"{name}: {reason}")
        elif not np.isnan(value):
            lines.append(f"{name} = {with_error(value, error)}")
            if name in limits and not np.isnan(limits[name]).any():
                lines[-1] += f" ({100 * level:g}%: {between(limits[name], error)})"
    return tuple(lines)


def _profiles(flat: Fits, rows: np.ndarray, level: float) -> list[dict[str, Any]]:
    """For each of these curves, its limits by name, unless its errors say as much."""
    labels = group_labels(flat)
    needed = np.flatnonzero(np.isin(labels, labels[rows]))  # a profile refits whole groups
    if not needs_profile(flat) or len(needed) > _MOST_PROFILED:
        return [{}] * len(rows)
    whole = flat[needed]
    limits = {} if obstacle(whole) else default_limits(whole, level)
    places = np.searchsorted(needed, rows)
    return [{name: (low[i], high[i]) for name, (low, high) in limits.items()} for i in places]
