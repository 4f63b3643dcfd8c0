"""What the pictures of curves show, as plain arrays: for a whole batch at once, then one by one."""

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
_TO_ZERO = 32  # of the even ones, between a zero dose and the lowest on a log axis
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


class Drawing(NamedTuple):
    """The pictures of a batch of curves. Each curve has one series or more, even with no points."""

    x_names: np.ndarray  # (curves,)
    residual_name: str
    axis: "Axis"
    curve: np.ndarray  # (series,): the curve of each, in rising order
    labels: np.ndarray  # (series,)
    points: Table  # those of ``Series``, end to end, with the number of their ``series``
    lines: Table  # likewise the fitted curves, each from left to right

    def series(self) -> list[list[Series]]:
        """Those of each curve."""
        found: list[list[Series]] = [[] for _ in self.x_names]
        for i, (curve, label) in enumerate(zip(self.curve, self.labels, strict=True)):
            tables = (
                take(table, slice(*np.searchsorted(table["series"], [i, i + 1])), but="series")
                for table in (self.points, self.lines)
            )
            found[curve].append(Series(label, *tables))
        return found


def flattened(fits: Fits) -> Fits:
    """The fits along one axis. A curve keeps its group's statistics when parted from it."""
    totals = {} if fits.groups is None else totals_to_remember(fits)
    remembered = {**fits.remembered, **totals}
    return replace(fits, shape=(prod(fits.shape),), coords=None, remembered=remembered)


def make_panels(fits: Fits, rows: np.ndarray, style: Style, intervals: bool = False) -> list[Panel]:
    """The panels of the curves at these flat positions, whose models are evaluated as one batch.

    With ``intervals``, an estimate has its profile interval too.
    """
    if not len(rows):
        return []
    flat = flattened(fits)
    some = flat[rows]
    singles, drawing = [some[i] for i in range(len(rows))], make_drawing(some, style)
    limits = _profiles(flat, rows, style.level) if intervals else [{}] * len(rows)
    return [
        Panel(
            label=_label(fits, row, single),
            status=single.status,
            quality=_quality(single, own),
            estimates=_estimates(single, limits[i], style.level),
            x_name=drawing.x_names[i],
            y_name=style.ylabel or fits.noise.mean_name,
            residual_name=drawing.residual_name,
            log=bool(drawing.axis.log[i]),
            series=tuple(own),
        )
        for i, (row, single, own) in enumerate(zip(rows, singles, drawing.series(), strict=True))
    ]


# The horizontal axis.


class Axis(NamedTuple):
    """How each curve's x is shown: as it is, by its logarithm, or as the phase of a period.

    The methods take the finite ``x`` of all curves, and the ``curve`` of each if there are several.
    """

    log: np.ndarray
    period: np.ndarray  # NaN for a curve that is not folded
    epoch: np.ndarray

    @classmethod
    def choose(
        cls,
        fits: Fits,
        x: np.ndarray,
        xscale: str | None = None,
        fold: bool | float | None = None,
        curve: Any = 0,
    ) -> "Axis":
        count, curve = prod(fits.shape), np.broadcast_to(curve, x.shape)
        low, high = quantiles(x, curve, count, [0, 1]).T
        period = _periods(fits, high - low, fold)
        epoch = np.ravel(fits.params.get("epoch", np.nan))
        epoch = np.where(np.isfinite(epoch), epoch, low)
        # Curves that share a period take one epoch, so that their phases agree.
        leaders, kind = _distinct(group_labels(fits), period)
        if xscale == "log" and (np.isnan(period) & (low < 0)).any():
            raise ValueError('xscale="log" cannot show a negative x.')
        log = np.isnan(period) & (low >= 0) & (high > 0) & (xscale != "linear")
        if xscale is None and log.any():
            doses = _distinct(curve, x)[0]
            doses = doses[x[doses] > 0]
            spread = quantiles(x[doses], curve[doses], count, [0, 0.5, 1]).T
            log &= _is_dilution_series(spread, "ec50" in fits.names)
        return cls(log, period, epoch[leaders][kind])

    def placed(self, table: Table, curve: np.ndarray) -> Table:
        """The table as it lies along the axes of its rows' curves."""
        if np.isnan(self.period).all():
            return table
        x, period = table["x"], self.period[curve]
        placed = {"x": np.where(np.isnan(period), x, (x - self.epoch[curve]) / period % 1)}
        if "x_sigma" in table:
            placed["x_sigma"] = table["x_sigma"] / np.nan_to_num(period, nan=1)
        return table | placed

    def grid(self, x: np.ndarray, curve: Any = 0, fitted: np.ndarray | None = None) -> np.ndarray:
        """Where to evaluate the models, end to end: evenly, and more finely among dense data.

        With the ``fitted`` value at each x, also wherever that changes fast, as in a brief flare.
        """
        count, curve, log = len(self.log), np.broadcast_to(curve, x.shape), self.log
        at_data = quantiles(x, curve, count, np.linspace(0, 1, _AT_DATA))
        if fitted is not None:
            steep = _steepest(x, fitted, curve, count, _AT_DATA // 2 - 1)
            at_data[:, 1:-1:2] = np.where(np.isnan(steep), at_data[:, 1:-1:2], steep)
        low, high = at_data[:, 0], at_data[:, -1]
        even = np.linspace(low, high, _EVEN, axis=1)
        lowest, zero = quantiles(x[x > 0], curve[x > 0], count, [0])[:, 0], log & (low == 0)
        even[log] = np.geomspace(lowest[log], high[log], _EVEN, axis=1)
        even[zero, :_TO_ZERO] = np.linspace(0, lowest[zero], _TO_ZERO, axis=1)
        even[zero, _TO_ZERO:] = np.geomspace(lowest[zero], high[zero], _EVEN - _TO_ZERO, axis=1)
        grid, folded = np.sort(np.hstack([even, at_data])), ~np.isnan(self.period)
        phases = np.linspace(1e-6, 1 - 1e-6, _EVEN + _AT_DATA)
        grid[folded] = self.epoch[folded, None] + self.period[folded, None] * phases
        return grid.ravel()


def _steepest(x: np.ndarray, y: np.ndarray, curve: np.ndarray, count: int, size: int) -> np.ndarray:
    """``(count, size)``: each curve's x at equal steps of its rise and fall, or NaN if flat."""
    order = np.lexsort((x, curve))
    order = order[np.isfinite(y[order])]
    x, y, curve = x[order], y[order], curve[order]
    steps = np.where(np.diff(curve, prepend=-1) == 0, abs(np.diff(y, prepend=0)), 0)
    totals = np.bincount(curve, steps, count)
    varies = totals > 0
    climb = np.cumsum(steps / np.where(varies, totals, 1)[curve])  # by 1 for each that varies
    places = np.searchsorted(climb, varies.cumsum()[:, None] - (np.arange(size) + 0.5) / size)
    return np.append(x, np.nan)[np.where(varies[:, None], places, -1)]


def _periods(fits: Fits, span: np.ndarray, fold: bool | float | None) -> np.ndarray:
    """The period to fold each curve on, or NaN. ``span`` is that of its x."""
    period = abs(np.ravel(fits.params.get("period", np.nan)))
    wanted = np.array(bool(fold))
    if not isinstance(fold, bool | None):
        period = np.array(fits.along_x("fold", fold), float)
    elif fold and "period" not in fits.params:
        raise ValueError("fold=True needs a parameter called period. Give fold the period instead.")
    elif fold is None:
        wanted = was_searched(fits) | (fits.model.built_in & (span > _MOST_CYCLES * period))
    return np.where(wanted & (span >= 0) & (period > 0) & (period < np.inf), period, np.nan)


def was_searched(fits: Fits) -> bool:
    """Whether the periods were found by a search."""
    return "period_rival" in fits.remembered


def _is_dilution_series(doses: np.ndarray, dose_response: bool) -> np.ndarray:
    """Whether each curve's doses span decades, and are spread more evenly by their logarithm.

    ``doses`` is ``(3, curves)``: the lowest, median and highest of the different positive ones.
    """
    low, middle, high = doses
    if dose_response:
        return high >= 10 * low
    with np.errstate(all="ignore"):
        linear, log = (middle - low) / (high - low), np.log(middle / low) / np.log(high / low)
    return (high >= 100 * low) & (linear < 0.15) & (abs(log - 0.5) < abs(linear - 0.5))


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

    def at(self, points: np.ndarray) -> "_Predictors":
        return self._replace(values=self.values[points])

    def roles(self, curve: np.ndarray) -> tuple[int, list[int]] | None:
        """The predictor for the x axis, and those whose few values divide a curve into series.

        ``curve`` is that of each point. The axis takes the numbers with the most different values.
        There are no such roles if the others, too, have many.
        """
        columns = self.values.T
        numbers = [i for i in range(len(columns)) if i not in self.texts]
        if not numbers or len(columns) == 1:
            return (0, []) if numbers else None
        variety = {i: _variety(curve, columns[i]).max(initial=0) for i in numbers}
        along = max(numbers, key=variety.__getitem__)
        numeric = [i for i in numbers if i != along and variety[i] > 1]
        across = sorted([*self.texts, *numeric])
        series = _distinct(curve, *columns[across])[1]
        thin = numeric and np.median(_variety(series, columns[along])) < _FEWEST_IN_SERIES
        many = _variety(curve, series).max(initial=0) > MOST_SERIES
        return None if thin or many else (along, across)

    def divide(self, curve: np.ndarray, count: int, across: list[int]) -> tuple[np.ndarray, ...]:
        """The series of each point, and each series' curve, label and first predictors.

        A curve's series are in the order of their text, or by number.
        """
        ranks = [self._ranks(i) for i in across]
        firsts, series = _distinct(curve, *ranks)
        examples, kind = _distinct(0 * firsts, *(rank[firsts] for rank in ranks))
        labels = [", ".join(self._word(point, i) for i in across) for point in firsts[examples]]
        empty = np.flatnonzero(np.bincount(curve, minlength=count) == 0)
        places = np.searchsorted(curve[firsts], empty)
        return (
            series + np.searchsorted(empty, curve),
            np.insert(curve[firsts], places, empty),
            np.insert(np.array(labels, object)[kind], places, ""),
            np.insert(self.values[firsts], places, np.nan, axis=0),
        )

    def _ranks(self, i: int) -> np.ndarray:
        if i not in self.texts:
            return self.values[:, i]
        codes, kind = np.unique(self.values[:, i], return_inverse=True)
        return np.argsort(np.argsort([self.texts[i][code] for code in codes]))[kind]

    def _word(self, point: int, i: int) -> str:
        value = self.values[point, i]
        return self.texts[i][value] if i in self.texts else f"{self.names[i]} = {value:g}"


def _is_design(fits: Fits) -> bool:
    return not isinstance(fits.source.point, list) and fits.source.point != ()


def _distinct(*columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first of each set of equal rows, in sorted order, and which set each row is in."""
    order = np.lexsort(columns[::-1])
    is_new = np.any([np.diff(column[order], prepend=np.nan) != 0 for column in columns], 0)
    kind = np.empty_like(order)
    kind[order] = is_new.cumsum() - 1
    return order[is_new], kind


def _variety(owner: np.ndarray, values: np.ndarray) -> np.ndarray:
    """How many different values each owner has."""
    return np.bincount(owner[_distinct(owner, values)[0]])


def quantiles(values: np.ndarray, owner: np.ndarray, count: int, shares: Any) -> np.ndarray:
    """``(count, shares)``: those of each owner's finite values, or NaN if it has none."""
    finite = np.isfinite(values)
    values, owner = values[finite], owner[finite]
    ordered = np.append(values[np.lexsort((values, owner))], np.nan)
    lengths = np.bincount(owner, minlength=count)
    first = np.where(lengths > 0, offsets_of(lengths)[:-1], len(values))[:, None]
    place = np.outer(np.maximum(lengths - 1, 0), shares)
    below, above = (ordered[first + side(place).astype(int)] for side in (np.floor, np.ceil))
    return below + (above - below) * (place % 1)


# The points and the curves.


def make_drawing(fits: Fits, style: Style) -> Drawing:
    """For fits along one axis. Nothing here is done curve by curve."""
    curves = fits.job.curves
    columns, count = curves.flat(), len(curves)
    table, predictors = _points(fits, curves, columns), _Predictors.of(fits, columns)
    curve = np.repeat(np.arange(count), curves.lengths)
    shown = curves.present() & np.isfinite(table["y"]) & np.isfinite(predictors.values).all(1)
    roles = None if fits.form.grid else predictors.at(shown).roles(curve[shown])
    if roles:
        along, across = roles
        x_name, table["x"] = predictors.names[along], predictors.values[:, along]
    else:
        x_name, table["x"], across = "fitted value", table["fitted"], []
        shown = shown & np.isfinite(table["fitted"])
    x, curve = table["x"][shown], curve[shown]
    axis = Axis.choose(fits, x, style.xscale, style.fold, curve)
    series, owner, labels, held = predictors.at(shown).divide(curve, count, across)

    if roles and fits.source.pointwise:
        # Each series' curve spans all of the data, with its other predictors held at their values.
        size = _EVEN + _AT_DATA
        values = np.repeat(held, size, axis=0)
        grid = axis.grid(x, curve, table["fitted"][shown])
        values[:, along] = grid.reshape(count, size)[owner].ravel()
        at = _curves_like(columns, values, size * np.bincount(owner))
        lines = {"x": values[:, along], "y": fits.mean_at(at), **_band(fits, at, style, False)}
        lines["series"] = np.repeat(np.arange(len(owner)), size)
        lines = axis.placed(lines, np.repeat(owner, size))
    else:
        lines = {"x": table["x"], "y": table["fitted"]}
        lines |= _band(fits, positions(fits), style, True) if roles else {}
        lines = axis.placed(take(lines, shown) | {"series": series}, curve)
        lines = take(lines, np.lexsort((lines["x"], series)))
    points = axis.placed(take(table, shown, but="fitted") | {"series": series}, curve)
    points = take(points, np.argsort(series, kind="stable"))
    x_names = np.array([style.xlabel or name for name in (x_name, "phase")], object)
    residual_name = fits.noise.misfit_name or ("residual / σ" if "sigma" in table else "residual")
    return Drawing(
        x_names[1 - np.isnan(axis.period)], residual_name, axis, owner, labels, points, lines
    )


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


def take(table: Table, rows: np.ndarray | slice, but: str = "") -> Table:
    """Some rows of every column ``but`` one."""
    return {name: column[rows] for name, column in table.items() if name != but}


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
    return (*lines, *_search_findings(single))


def _search_findings(single: Fits) -> list[str]:
    if not was_searched(single):
        return []
    names = "period_rival", "rival_delta_chi2", "false_alarm"
    rival, worse, chance = (single.remembered[name][0] for name in names)
    lines = {
        f"rival period {rival:.6g} (Δχ² {worse:.3g})": rival,
        f"false alarm {chance:.2g}": chance,
    }
    return [line for line, value in lines.items() if not np.isnan(value)]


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
