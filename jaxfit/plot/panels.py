"""What the picture of one curve shows, as plain arrays, so that a report can keep it to the end."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit.data.arrays import offsets_of
from jaxfit.data.curves import Curves
from jaxfit.data.units import split
from jaxfit.inference.bands import KINDS, flat_band, noise_setting
from jaxfit.inference.derive import notes_of
from jaxfit.inference.fits import Fits, group_labels, totals_to_remember
from jaxfit.inference.intervals import default_limits, needs_profile
from jaxfit.inference.refits import obstacle
from jaxfit.inference.residuals import misfits, positions, tail_of
from jaxfit.inference.wording import between, fitted_names, label_of, with_error
from jaxfit.noise.censored import limit_distance, side_of
from jaxfit.options import check_choice, check_positive
from jaxfit.status import Status

MOST_SERIES = 12  # that colours can tell apart
_FEWEST_IN_SERIES = 3  # different x in a typical series, if numbers and not text set them apart
_EVEN, _AT_DATA = 256, 128  # points of a drawn curve
_MOST_CYCLES = 5  # that can be read without folding
_MOST_PROFILED = 4096  # curves, in the groups of those that are shown

Table = dict[str, np.ndarray]  # columns of one length


@dataclass
class Style:
    """The options of a picture, checked. ``FitResult.plot`` says what each means."""

    band: str | bool | None
    level: float
    residuals: bool
    xscale: str | None
    fold: bool | float | None
    invert_y: bool
    xlabel: str | None
    ylabel: str | None

    def __post_init__(self) -> None:
        tail_of(self.level)
        if isinstance(self.band, bool):
            self.band = "confidence" if self.band else None
        if self.band is not None:
            check_choice("kind of band", self.band, KINDS)
        if self.xscale is not None:
            check_choice("xscale", self.xscale, ("linear", "log"))
        if not isinstance(self.fold, bool | None):
            number, unit = split("fold", self.fold)
            check_positive("fold", self.fold if unit is None else float(number))

    @property
    def band_name(self) -> str:
        return f"{100 * self.level:g}% {self.band}"


class Series(NamedTuple):
    """The points of a curve that differ in x alone, as those of one filter do, and their fit."""

    label: str  # empty if these are all of the curve's points, and need no legend
    points: Table  # x, y, residual, clipped and a limit's side; sigma and x_sigma if given
    curve: Table  # x and y; low and high if there is a band


@dataclass(frozen=True)
class Panel:
    """The picture of one curve."""

    label: str
    status: Status
    quality: tuple[str, ...]  # the count of points, χ² and the like
    estimates: tuple[str, ...]
    x_name: str
    y_name: str
    residual_name: str
    log: bool  # whether the x axis is
    series: tuple[Series, ...]

    @property
    def ok(self) -> bool:
        return self.status == Status.CONVERGED

    @property
    def remark(self) -> str:
        """The quality on one line, after any status but converged."""
        return f"{self.status.name.lower()}: " * (not self.ok) + ", ".join(self.quality)

    def column(self, name: str) -> np.ndarray:
        """One of the points' columns, over all of the series."""
        return np.concatenate([series.points[name] for series in self.series])


def make_panels(fits: Fits, rows: np.ndarray, style: Style, intervals: bool = False) -> list[Panel]:
    """The panels of the curves at these flat positions, whose models are evaluated as one batch.

    With ``intervals``, an estimate has its profile interval too.
    """
    if not len(rows):
        return []
    flat = replace(fits, shape=(prod(fits.shape),), coords=None)
    if fits.groups is not None:  # a curve keeps its group's statistics when parted from it
        flat = replace(flat, remembered={**fits.remembered, **totals_to_remember(fits)})
    some = flat[rows]
    singles = [some[i] for i in range(len(rows))]
    x_name, axes, series = _series(some, singles, style)
    limits = _profiles(flat, rows, style.level) if intervals else [{}] * len(rows)
    weighted = "sigma" in series[0][0].points
    residual_name = fits.noise.misfit_name or ("residual / σ" if weighted else "residual")
    return [
        Panel(
            label=_label(fits, row, single),
            status=single.status,
            quality=_quality(single, own),
            estimates=_estimates(single, limits[i], style.level),
            x_name=style.xlabel or ("phase" if axis.period else x_name),
            y_name=style.ylabel or fits.noise.mean_name,
            residual_name=residual_name,
            log=axis.log,
            series=tuple(map(axis.placed, own)),
        )
        for i, (row, single, axis, own) in enumerate(zip(rows, singles, axes, series, strict=True))
    ]


# The horizontal axis.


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

    def placed(self, series: Series) -> Series:
        """The series as it lies along this axis, with its curve from left to right."""
        points, curve = dict(series.points), dict(series.curve)
        if self.period:
            for table in points, curve:
                table["x"] = (table["x"] - self.epoch) / self.period % 1
            if "x_sigma" in points:
                points["x_sigma"] = points["x_sigma"] / self.period
        return Series(series.label, points, _take(curve, np.argsort(curve["x"], kind="stable")))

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
    """The period to fold on, if any."""
    if not isinstance(fold, bool | None):
        return float(single.along_x("fold", fold))
    if fold and "period" not in single.params:
        raise ValueError("fold=True needs a parameter called period. Give fold the period instead.")
    period = abs(single.params.get("period", np.nan))
    if fold is None:
        fold = single.model.built_in and np.ptp(x) > _MOST_CYCLES * period
    return period if fold and 0 < period < np.inf else None


def _is_dilution_series(doses: np.ndarray, dose_response: bool) -> bool:
    """Whether these span decades, and are spread more evenly by their logarithm."""
    low, middle, high = doses[0], np.median(doses), doses[-1]
    if high < (10 if dose_response else 100) * low:
        return False
    linear, log = (middle - low) / (high - low), np.log(middle / low) / np.log(high / low)
    return dose_response or (linear < 0.15 and abs(log - 0.5) < abs(linear - 0.5))


class _Predictors(NamedTuple):
    """All that the model is given for each point: x's arrays or columns, then any offset."""

    values: np.ndarray  # (all points, predictors)
    names: tuple[str, ...]
    texts: Mapping[int, Mapping[float, str]]  # for those that are codes, the text of each

    @classmethod
    def of(cls, fits: Fits, columns: Mapping[str, Any]) -> "_Predictors":
        values = np.column_stack(jax.tree.leaves([columns["x"], columns.get("offset")]))
        count = values.shape[1] - ("offset" in columns) - fits.form.complex
        names = tuple(f"x[{i}]" for i in range(count)) if count > 1 else ("x",)
        if _is_design(fits):
            names = fits.model.names
        elif len(fits.form.columns) == count:
            names = fits.form.columns
        texts = dict(fits.form.categories)
        if fits.form.complex:  # a last predictor tells the two parts of y apart
            names, texts[count] = (*names, "part"), {0.0: "real", 1.0: "imaginary"}
        return cls(values.astype(float), (*names, "offset"), texts)

    def roles(self, members: list[np.ndarray]) -> tuple[int, list[int]] | None:
        """The predictor for the x axis, and those whose few values divide a curve into series.

        ``members`` are each curve's points. The axis takes the numbers with the most different
        values. There are no such roles if the others, too, have many.
        """
        curves = [self.values[points] for points in members]
        variety = np.max([[len(np.unique(column)) for column in curve.T] for curve in curves], 0)
        numbers = [i for i in range(len(variety)) if i not in self.texts]
        if not numbers:
            return None
        along = max(numbers, key=variety.__getitem__)
        numeric = [i for i in numbers if i != along and variety[i] > 1]
        across = sorted([*self.texts, *numeric])
        sizes = [
            [len(np.unique(curve[part, along])) for part in _equal_rows(curve[:, across])]
            for curve in curves
        ]
        thin = numeric and np.median([n for own in sizes for n in own if n]) < _FEWEST_IN_SERIES
        return None if thin or max(map(len, sizes)) > MOST_SERIES else (along, across)

    def divide(self, points: np.ndarray, across: list[int]) -> list[tuple[str, np.ndarray]]:
        """The label and the points of each of a curve's series: by their text, or by number."""
        if not len(points):
            return [("", points)]
        parts = [points[part] for part in _equal_rows(self.values[points][:, across])]
        keys = [[self._key(part[0], i) for i in across] for part in parts]
        return [
            (", ".join(text for _, text in key), part)
            for key, part in sorted(zip(keys, parts, strict=True), key=lambda pair: pair[0])
        ]

    def _key(self, point: int, i: int) -> tuple[float, str]:
        value = self.values[point, i]
        if i in self.texts:
            return 0, self.texts[i][value]
        return value, f"{self.names[i]} = {value:g}"


def _is_design(fits: Fits) -> bool:
    return not isinstance(fits.source.point, list) and fits.source.point != ()


def _equal_rows(values: np.ndarray) -> list[np.ndarray]:
    """The numbers of the rows, in sets whose rows are equal."""
    if not values.size:
        return [np.arange(len(values))]
    _, kind, counts = np.unique(values, axis=0, return_inverse=True, return_counts=True)
    return np.split(np.argsort(kind.ravel(), kind="stable"), counts.cumsum()[:-1])


# The points and the curves.


def _series(
    fits: Fits, singles: list[Fits], style: Style
) -> tuple[str, list[Axis], list[list[Series]]]:
    """What x is called, and each curve's axis and series."""
    curves = fits.job.curves
    columns = curves.flat()
    table, predictors = _points(fits, curves, columns), _Predictors.of(fits, columns)
    shown = curves.present() & np.isfinite(table["y"]) & np.isfinite(predictors.values).all(1)
    members = _within(curves, shown)
    roles = None if fits.form.grid else predictors.roles(members)
    if roles:
        along, across = roles
        x_name, table["x"] = predictors.names[along], predictors.values[:, along]
    else:
        x_name, table["x"], across = "fitted value", table["fitted"], []
        members = _within(curves, shown & np.isfinite(table["fitted"]))
    xs = [table["x"][points] for points in members]
    axes = [Axis.choose(*pair, style.xscale, style.fold) for pair in zip(singles, xs, strict=True)]
    parts = [predictors.divide(points, across) for points in members]

    if roles and fits.source.pointwise:
        # Each series' curve spans all of the data, with its other predictors held at their values.
        grids = [
            _varied(predictors.values[points], along, axis.grid(x))
            for axis, x, own in zip(axes, xs, parts, strict=True)
            for _, points in own
        ]
        lengths = np.array([len(own) * (_EVEN + _AT_DATA) for own in parts])
        values = np.concatenate(grids)
        at = _curves_like(columns, values, lengths)
        line = {"x": values[:, along], "y": fits.mean_at(at), **_band(fits, at, style, False)}
        lines = (_take(line, run) for run in np.arange(len(values)).reshape(len(grids), -1))
    else:
        line = {"x": table["x"], "y": table["fitted"]}
        line |= _band(fits, positions(fits), style, True) if roles else {}
        lines = (_take(line, points) for own in parts for _, points in own)
    series = [[Series(label, _take(table, at), next(lines)) for label, at in own] for own in parts]
    return x_name, axes, series


def _points(fits: Fits, curves: Curves, columns: dict[str, Any]) -> Table:
    """Flat: the columns of ``Series.points`` but for x, and the fitted value."""
    noise, residual = fits.noise, misfits(fits)
    side = np.broadcast_to(side_of(columns), residual.shape)
    with np.errstate(all="ignore"):
        table = {
            "y": columns["y"] / noise.exposure(columns),
            "fitted": fits.mean_at(positions(fits)),
            "residual": np.where(side == 0, residual, limit_distance(residual, side)),
            "clipped": ~fits.used_points,
            "side": side,
        }
    if columns.keys() & {"sigma", "y_cov"}:
        table["sigma"] = np.sqrt(np.abs(noise.settings_of(curves)))
    if "x_sigma" in columns:
        table["x_sigma"] = np.abs(columns["x_sigma"])
    return table


def _within(curves: Curves, flags: np.ndarray) -> list[np.ndarray]:
    """For each curve, the flat positions of its flagged points."""
    found = np.flatnonzero(flags)
    return np.split(found, np.searchsorted(found, curves.offsets[1:-1]))


def _take(table: Table, rows: np.ndarray) -> Table:
    return {name: column[rows] for name, column in table.items()}


def _varied(values: np.ndarray, along: int, grid: np.ndarray) -> np.ndarray:
    """``(grid, predictors)``: those of a series' points, with one of them replaced by the grid."""
    varied = np.full((len(grid), values.shape[1]), values[0] if len(values) else np.nan)
    varied[:, along] = grid
    return varied


def _curves_like(columns: dict[str, Any], values: np.ndarray, lengths: np.ndarray) -> Curves:
    """Curves whose x and offset are these ``(all points, predictors)``, arranged as the fit's."""
    leaves, tree = jax.tree.flatten([columns["x"], columns.get("offset")])
    blocks = np.hsplit(values, offsets_of(np.array([prod(a.shape[1:]) for a in leaves]))[1:-1])
    pairs = zip(blocks, leaves, strict=True)
    x, offset = jax.tree.unflatten(tree, [new.reshape(-1, *old.shape[1:]) for new, old in pairs])
    made = {"x": x, "y": np.zeros(len(values))} | ({} if offset is None else {"offset": offset})
    return Curves(made, lengths.shape, offsets_of(lengths))


def _band(fits: Fits, at: Curves, style: Style, at_data: bool) -> Table:
    if not style.band:
        return {}
    setting = noise_setting(fits, at, at_data, None) if style.band == "prediction" else None
    return dict(zip(("low", "high"), flat_band(fits, at, style.level, setting), strict=True))


# The words.


def numbered(row: int, shape: tuple[int, ...]) -> str:
    """A curve's place in its batch, as a label. An only curve needs none."""
    return f"curve {', '.join(map(str, np.unravel_index(row, shape)))}" * (prod(shape) > 1)


def _label(fits: Fits, row: int, single: Fits) -> str:
    if fits.coords is not None:
        single = replace(single, coords=fits.coords[np.unravel_index(row, fits.shape)])
    return label_of(single) or numbered(row, fits.shape)


def _quality(single: Any, series: list[Series]) -> tuple[str, ...]:
    """The counts of points, and how well they are fitted."""
    limits = sum((~one.points["clipped"] & (one.points["side"] != 0)).sum() for one in series)
    counts = {"point": max(single.n_points - limits, 0), "limit": limits}
    parts = [f"{n} {noun}{'s' * int(n != 1)}" for noun, n in counts.items() if n or noun == "point"]
    if single.n_clipped:
        parts.append(f"{single.n_clipped} clipped")
    if not np.isfinite(single.chi2) or single.groups is not None:
        return tuple(parts)
    if single.dof > 0:
        mean = single.chi2 / single.dof
        parts.append(f"χ²/dof {mean:.3g}" if single.noise.absolute else f"rms {mean**0.5:.3g}")
    elif single.parameters.priors and single.noise.absolute:
        parts.append(f"χ² {single.chi2:.3g}")
    return tuple(parts)


def _estimates(single: Fits, limits: Mapping[str, Any], level: float) -> tuple[str, ...]:
    """The fitted and derived values, to the digits that their errors warrant."""
    lines, quantities, parameters = [], single.quantities, single.parameters
    notes = {single.names[index]: "with prior" for index in parameters.priors}
    notes |= {single.names[index]: "tied" for index in parameters.tied}
    for name in fitted_names(single):
        value, error = single.params[name], single.stderr[name]
        if name in quantities and (reason := notes_of(single, name, quantities[name])[0]):
            lines.append(f"{name}: {reason}")
        elif not np.isnan(value):
            asides = [notes[name]] if name in notes else []
            if name in limits and not np.isnan(limits[name]).any():
                asides.append(f"{100 * level:g}%: {between(limits[name], error)}")
            aside = f" ({'; '.join(asides)})" * bool(asides)
            lines.append(f"{name} = {with_error(value, error)}{aside}")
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
