"""What the picture of one curve shows, as plain arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit.data.curves import Curves
from jaxfit.inference.bands import KINDS, band
from jaxfit.inference.derive import notes_of
from jaxfit.inference.fits import Fits, group_labels
from jaxfit.inference.intervals import default_limits, needs_profile
from jaxfit.inference.refits import obstacle
from jaxfit.inference.residuals import misfits, positions, tail_of
from jaxfit.inference.wording import between, fitted_names, label_of, with_error
from jaxfit.options import check_choice, check_positive
from jaxfit.status import Status, unknown


@dataclass(frozen=True)
class Style:
    """docs/pictures.md says what each means. None leaves the choice to the data."""

    band: str | None = "confidence"
    level: float = 0.95
    residuals: bool = True
    xscale: str | None = None
    fold: bool | float | None = None
    invert_y: bool = False
    xlabel: str | None = None
    ylabel: str | None = None

    @classmethod
    def read(cls, options: dict[str, Any], *others: str) -> "Style":
        names = [option.name for option in fields(cls)]
        for name in options.keys() - names:
            raise TypeError(*unknown("option", name, [*names, *others]).args)
        if isinstance(options.get("band"), bool):
            options = {**options, "band": "confidence" if options["band"] else None}
        style = cls(**options)
        tail_of(style.level)
        if style.band is not None:
            check_choice("kind of band", style.band, KINDS)
        if style.xscale is not None:
            check_choice("xscale", style.xscale, ("linear", "log"))
        if not isinstance(style.fold, bool | None):
            check_positive("fold", style.fold)
        return style


_EVEN, _AT_DATA = 256, 128  # points of the drawn curve


class Axis(NamedTuple):
    """How one curve's x is shown: as it is, by its logarithm, or as the phase of a period."""

    log: bool = False
    period: float | None = None
    epoch: float = 0.0

    @classmethod
    def choose(
        cls,
        single: Fits,
        x: np.ndarray,
        xscale: str | None = None,
        fold: bool | float | None = None,
    ) -> "Axis":
        """For the finite ``x`` of a single curve."""
        if not len(x):
            return cls()
        if period := _period(single, x, fold):
            epoch = single.params.get("epoch", np.nan)
            return cls(False, period, epoch if np.isfinite(epoch) else x.min())
        if xscale == "log" and x.min() < 0:
            raise ValueError('xscale="log" cannot show a negative x.')
        if xscale or x.min() < 0 or x.max() == 0:
            return cls(xscale == "log" and x.max() > 0)
        return cls(_is_dilution_series(np.unique(x[x > 0]), "ec50" in single.names))

    def place(self, x: np.ndarray) -> np.ndarray:
        return (x - self.epoch) / self.period % 1 if self.period else x

    def grid(self, x: np.ndarray) -> np.ndarray:
        """Where to evaluate the model: evenly, and more finely where the data are dense."""
        size = _EVEN + _AT_DATA
        if not len(x):
            return np.full(size, np.nan)
        if self.period:
            return self.epoch + self.period * np.linspace(1e-6, 1 - 1e-6, size)
        even = np.linspace(x.min(), x.max(), _EVEN)
        if self.log:
            lowest = x[x > 0].min()
            even = np.geomspace(lowest, x.max(), _EVEN)
            if x.min() == 0:
                even = np.r_[np.linspace(0, lowest, 32), np.geomspace(lowest, x.max(), _EVEN - 32)]
        return np.sort(np.r_[even, np.quantile(x, np.linspace(0, 1, _AT_DATA))])


def _period(single: Fits, x: np.ndarray, fold: bool | float | None) -> float | None:
    if not isinstance(fold, bool | None):
        return float(fold)
    if fold and "period" not in single.params:
        raise ValueError("fold=True needs a parameter called period. Give fold the period instead.")
    period = abs(single.params.get("period", np.nan))
    unreadable = single.model.built_in and fold is None and np.ptp(x) > 5 * period
    return period if (fold or unreadable) and period > 0 else None


def _is_dilution_series(doses: np.ndarray, dose_response: bool) -> bool:
    """Whether these span decades, and are spread more evenly by their logarithm."""
    low, middle, high = doses[0], np.median(doses), doses[-1]
    if high < (10 if dose_response else 100) * low:
        return False
    linear, log = (middle - low) / (high - low), np.log(middle / low) / np.log(high / low)
    return dose_response or (linear < 0.15 and abs(log - 0.5) < abs(linear - 0.5))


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
    axes = [
        Axis.choose(one, p["x"], style.xscale, style.fold)
        for one, p in zip(singles, each, strict=True)
    ]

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
