"""Draws on Matplotlib axes: a curve's panel, and a periodogram."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.path import Path
from matplotlib.transforms import Affine2D

from jaxfit.plot.panels import MOST_SERIES, Panel, Series, Style, Table

# From Okabe and Ito's palette, which is safe for colour-blind readers.
_BLUE, _RED, _GREEN, _AMBER = "#0072b2", "#d55e00", "#009e73", "#e69f00"
_PURPLE, _SKY, _BLACK = "#cc79a7", "#56b4e9", "#222222"
DATA, FIT, DOUBTFUL, CLIPPED, FAINT = _BLACK, _BLUE, _AMBER, _RED, "#8a8a8a"
COLOURS = _BLUE, _RED, _GREEN, _AMBER, _PURPLE, _SKY, _BLACK
# Photometric filters by wavelength, so that g is not drawn in red beside an r in green.
_FILTERS = {"u": _SKY, "b": _BLUE, "g": _GREEN, "v": _GREEN, "r": _RED, "i": _AMBER}
_FILTERS |= {"z": _PURPLE, "y": _BLACK}

VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}  # an id may hold $ or _
_CROWDED = 1000  # points, beyond which error bars hide more than they show
_NEAR = 0.7  # of the data's range: how far beyond it the axes stretch for anything else
_POWER_BINS = 1500  # about as many as a periodogram has pixels
_PLAIN = "{x:g}"
_ARROW = Path(  # a shaft down from the origin, and a head
    [(0, 0), (0, -1), (-0.25, -0.62), (0, -1), (0.25, -0.62)],
    [Path.MOVETO, Path.LINETO, Path.MOVETO, Path.LINETO, Path.LINETO],
)
_BARRED_ARROW = Path.make_compound_path(Path([(-0.3, 0), (0.3, 0)]), _ARROW)
_SIDES = {1: "upper limit", -1: "lower limit"}


def palette(panels: Iterable[Panel]) -> dict[str, str]:
    """A colour for each label of these panels' series, or none if there are too many."""
    return colours_of(series.label for panel in panels for series in panel.series)


def colours_of(named: Iterable[str]) -> dict[str, str]:
    labels = list(dict.fromkeys(filter(None, named)))
    usual = {_FILTERS.get(label.lower()) for label in labels} - {None}
    if len(usual) == len(labels):
        labels.sort(key=lambda label: list(_FILTERS).index(label.lower()))
        return {label: _FILTERS[label.lower()] for label in labels}
    if len(labels) <= len(COLOURS):
        return dict(zip(labels, COLOURS, strict=False))
    spectrum = map(to_hex, colormaps["turbo"](np.linspace(0.03, 0.97, len(labels))))
    return dict(zip(labels, spectrum, strict=True)) if len(labels) <= MOST_SERIES else {}


def draw(
    panel: Panel,
    style: Style,
    colours: Mapping[str, str],
    main: Axes,
    below: Axes | None = None,
    small: bool = False,
) -> None:
    """The data, the fit and its band on ``main``, and the residuals ``below``.

    ``colours`` is a ``palette`` that has the panel's series.
    """
    crowd = int((~panel.column("clipped")).sum())
    bottom, top = _y_range(panel, with_errors=crowd <= _CROWDED)
    main.set_ylim((top, bottom) if style.invert_y else (bottom, top))
    for series in panel.series:
        colour = colours.get(series.label)
        _draw_points(main, series.points, series.label or "data", colour, crowd, small)
        _draw_fit(main, series, colour, panel.ok, style.band_name)
    _tidy(main, small)

    if below is not None:
        reach, least = _residual_range(panel, top - bottom)
        below.set_ylim((reach, -reach) if style.invert_y else (-reach, reach))
        plain = FIT if panel.ok else DOUBTFUL
        below.axhline(0, color=FAINT if panel.series[0].label else plain, linewidth=0.8)
        for label, points, _ in panel.series:
            residuals = {name: points[name] for name in ("x", "clipped", "side")}
            residuals["y"] = points["residual"]
            _draw_points(below, residuals, None, colours.get(label), crowd, small)
        below.yaxis.set_major_locator(ticker.MaxNLocator(3, symmetric=True))
        below.yaxis.set_major_formatter(_PLAIN)
        if not (abs(panel.column("residual")) > least / 100).any():
            below.set_yticks([0])
        main.tick_params(labelbottom=False)
        _tidy(below, small)

    lowest = below or main
    if panel.log:
        _log_axis(lowest, panel.column("x"))
        return
    if isinstance(labels := lowest.xaxis.get_major_formatter(), ticker.ScalarFormatter):
        labels.set_powerlimits((-5, 8))  # a Julian date is not written as 2.4605 × 10⁶
    if small:
        most = 3 if (panel.column("x") > 1e6).any() else 4  # seven digits need more room
        lowest.xaxis.set_major_locator(ticker.MaxNLocator(most, steps=[1, 2, 5, 10]))
        lowest.xaxis.get_offset_text().set_fontsize(8)


def draw_limits(
    axes: Axes,
    x: np.ndarray,
    y: np.ndarray,
    side: Any,
    size: float = 9,
    *,
    off_scale: bool = False,
    **marks: Any,
) -> None:
    """Limits as arrows of ``size`` points, from a bar at y towards where the value lies.

    ``side`` is 1 for an upper limit and −1 for a lower one, and a point with 0 is not drawn. If the
    y axis is to be inverted, do that first. An arrow that stands at the edge for a limit that is
    ``off_scale`` is pale and has no bar. ``marks`` go to ``Axes.plot``.
    """
    usual = {"color": DATA, "linestyle": "none", "markersize": 2 * size, "fillstyle": "none"}
    marks = {**usual, "alpha": 0.55 if off_scale else None, **marks}
    for sign, name in _SIDES.items():
        if np.any(chosen := side == sign):
            flip = Affine2D().scale(1, -sign if axes.yaxis_inverted() else sign)
            arrow = (_ARROW if off_scale else _BARRED_ARROW).transformed(flip)
            label = name + ", off scale" * off_scale
            axes.plot(x[chosen], y[chosen], **{"marker": arrow, "label": label, **marks})


def add_legend(
    parent: Any, drawn: Iterable[Axes], colours: Mapping[str, str], **options: Any
) -> Legend:
    """A legend on a figure or axes: each series' colour, then each kind of mark on ``drawn``."""
    entries: dict[str, Any] = {
        label: Line2D([], [], color=colour, marker="o", markersize=4)
        for label, colour in colours.items()
    }
    marks: dict[str, Any] = {}
    for axes in drawn:
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            marks.setdefault(label, handle)
    for label in sorted(marks, key=lambda label: (label != "data", label != "fit", label)):
        entries.setdefault(label, marks[label])
    # The labels are set afterwards, as Matplotlib would leave out one that begins with _.
    legend = parent.legend(entries.values(), [""] * len(entries), frameon=False, **options)
    for text, label in zip(legend.get_texts(), entries, strict=True):
        text.set(text=label, **VERBATIM)
    if colours:  # the marks that follow stand for every series
        for handle in legend.legend_handles[len(colours) :]:
            handle.set(color=FAINT, **{"alpha": 0.3} if isinstance(handle, Patch) else {})
    return legend


def _draw_points(
    axes: Axes, points: Table, label: str | None, colour: str | None, crowd: int, small: bool
) -> None:
    """Measurements as dots, limits as arrows and clipped points as crosses.

    The y axis has its range already. What lies beyond that is marked at its edge.
    """
    x, y, side, clipped = (points[name] for name in ("x", "y", "side", "clipped"))
    crowded, dots = crowd > _CROWDED, ~clipped & (side == 0)
    errors = {} if crowded else {"yerr": "sigma", "xerr": "x_sigma"}
    size = 1.7 if crowded else (3.2 if small or crowd > 200 else 4.7)
    axes.errorbar(
        x[dots],
        y[dots],
        **{key: points[name][dots] for key, name in errors.items() if name in points},
        fmt="o",
        color=colour or DATA,
        markersize=size,
        markeredgewidth=0,
        ecolor=colour or FAINT,
        elinewidth=0.7,
        rasterized=crowded,
        label=label if dots.any() else None,
    )

    edge = np.clip(y, *axes.get_ybound())
    within, beyond = edge == y, (edge != y) & ~np.isnan(y)
    arrows: dict[str, Any] = {"size": 2 * size, "color": colour or DATA, "clip_on": False}
    arrows |= {"markeredgewidth": 0.4 if crowded else 0.8, "rasterized": crowded}
    draw_limits(axes, x, y, side * within, **arrows)
    draw_limits(axes, x, edge, side * beyond, off_scale=True, **arrows)
    marks: dict[str, Any] = {"color": colour or CLIPPED, "markersize": 4.5 if small else 6}
    for where, marker, name in (within, "x", "clipped"), (beyond, "d", "clipped, off scale"):
        if (chosen := clipped & where).any():
            axes.plot(x[chosen], edge[chosen], marker, label=name, clip_on=False, **marks)


def _draw_fit(axes: Axes, series: Series, colour: str | None, ok: bool, band_name: str) -> None:
    """A fit that is not ok is amber or, where colours tell the series apart, dashed."""
    curve = series.curve
    if not np.isfinite(curve["y"]).any():
        return
    dashes, label = ("-" if ok else "--", None) if colour else ("-", "fit")
    colour = colour or (FIT if ok else DOUBTFUL)
    axes.plot(curve["x"], curve["y"], color=colour, linestyle=dashes, linewidth=1.5, label=label)
    if "low" in curve:
        # Matplotlib leaves out what is infinite, and an unbounded band should fill the picture.
        bottom, top = axes.get_ybound()
        low, high = np.clip([curve["low"], curve["high"]], 2 * bottom - top, 2 * top - bottom)
        shade: dict[str, Any] = {"color": colour, "alpha": 0.15 if series.label else 0.2}
        axes.fill_between(curve["x"], low, high, linewidth=0, label=band_name, **shade)


def _y_range(panel: Panel, with_errors: bool) -> tuple[float, float]:
    y, side, used = panel.column("y"), panel.column("side"), ~panel.column("clipped")
    measured, spread = used & (side == 0), np.zeros(1)
    if with_errors and measured.any() and "sigma" in panel.series[0].points:
        sigma = panel.column("sigma")[measured]
        spread = np.minimum(sigma, 3 * np.median(sigma))  # a few huge errors may run off the axes
    essential = np.r_[y[measured] - spread, y[measured] + spread]
    essential = np.r_[essential, _telling_limits(y[used], side[used])]
    curves = [column for s in panel.series for name, column in s.curve.items() if name != "x"]
    return _range(essential, np.concatenate([y, *curves]))


def _residual_range(panel: Panel, height: float) -> tuple[float, float]:
    """How far the residuals' axis reaches to each side, and the least that it would."""
    residual, side = panel.column("residual"), panel.column("side")
    # Without a unit of noise, rounding errors are still not worth a scale.
    least = 1 if "sigma" in panel.series[0].points or side.any() else height / 1e4
    # A limit that the fit keeps to needs no room, however wide its margin.
    sizes = np.r_[residual[~panel.column("clipped") & (side * residual <= 0)], least]
    return _range(np.r_[sizes, -sizes], abs(residual))[1], least


def _telling_limits(y: np.ndarray, side: np.ndarray) -> np.ndarray:
    """The limits that exclude some measured value or, if there is none, the tighter half."""
    found = [y[:0]]
    for sign in _SIDES:
        limits, measured = sign * y[side == sign], sign * y[side == 0]
        if len(limits):
            loosest = measured.max() if len(measured) else np.median(limits)
            found.append(sign * limits[limits <= loosest])
    return np.concatenate(found)


def _range(essential: np.ndarray, optional: np.ndarray) -> tuple[float, float]:
    """A range for all ``essential`` values, and for the others as far as they are near."""
    essential, optional = essential[np.isfinite(essential)], optional[np.isfinite(optional)]
    if not len(essential):
        return -1.0, 1.0
    low, high = essential.min(), essential.max()
    span = high - low or abs(high) / 10 or 1
    near = optional[(optional > low - _NEAR * span) & (optional < high + _NEAR * span)]
    return near.min(initial=low) - span / 14, near.max(initial=high) + span / 14


def _tidy(axes: Axes, small: bool) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    if small:
        axes.tick_params(labelsize=8, length=2.5)
        axes.yaxis.get_offset_text().set_fontsize(8)


def _number_decades(axes: Axes, decades: float) -> None:
    """A logarithmic x axis with plain numbers, and enough of them if it is short."""
    axes.set_xscale("log")
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    if decades < 2.5:
        steps = (1, 2, 5) if decades > 0.7 else range(1, 10)
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=steps))
        axes.xaxis.set_major_formatter(_PLAIN)


def _log_axis(axes: Axes, x: np.ndarray) -> None:
    """Logarithmic, but linear from the lowest dose down to zero if there is a zero dose."""
    low, high = x[x > 0].min(), x.max()
    decades = np.log10(high / low)
    if x.min() > 0:
        _number_decades(axes, decades)
        return
    gap = max(decades / 6, 0.2)
    axes.set_xscale("symlog", linthresh=low, linscale=gap)
    axes.set_xlim(-0.3 * low, high * 10 ** (0.3 * gap))
    powers = np.arange(np.ceil(np.log10(low) - 0.05), np.log10(high) + 0.3 * gap)
    major = 10 ** powers[:: 1 + len(powers) // 7] if len(powers) > 1 else np.unique([low, high])
    minor = np.outer(10 ** np.arange(np.floor(np.log10(low)), np.log10(high)), range(1, 10)).ravel()
    axes.xaxis.set_major_locator(ticker.FixedLocator([0, *major]))
    axes.xaxis.set_minor_locator(ticker.FixedLocator(minor[minor >= low]))
    if len(powers) < 2 or abs(powers).max() < 4:
        axes.xaxis.set_major_formatter(_PLAIN)
    # The customary break in the axis.
    slash: dict = {
        "marker": [(-0.5, -1), (0.5, 1)],
        "color": DATA,
        "markersize": 7,
        "linestyle": "none",
    }
    place: dict = {"transform": axes.get_xaxis_transform(), "clip_on": False}
    axes.plot([0.45 * low, 0.55 * low], [0, 0], **slash, **place)


def draw_periodogram(
    axes: Axes,
    frequency: np.ndarray,
    power: np.ndarray,
    marked: Mapping[str, float],
    small: bool = False,
) -> None:
    """The power against the period, with ``marked`` periods by label: the best, and any rival.

    The axis stretches to a marked period that was not searched.
    """
    period, power = _extremes_by_bin(1 / frequency, power)
    _tidy(axes, small)
    if not len(period):
        axes.set(xticks=[], yticks=[])
        return
    axes.plot(period, power, color="0.3", linewidth=0.6)
    for (label, value), colour in zip(marked.items(), (FIT, _RED), strict=False):
        # Pale and behind the curve, so that the height of the peak itself still shows.
        axes.axvline(value, color=colour, linewidth=4, alpha=0.2, zorder=1)
        top: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        axes.plot(value, 0.985, "v", color=colour, label=label, **top)
    span = np.r_[period, list(marked.values())]
    _number_decades(axes, np.log10(span.max() / span.min()))
    axes.margins(x=0.02)
    axes.set_ylim(0, 1.12 * power.max() or 1)


def _extremes_by_bin(period: np.ndarray, power: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest power in each narrow bin of ln period. Every nth would miss peaks."""
    period, power = period[np.isfinite(power)], power[np.isfinite(power)]
    if not len(period):
        return period, power
    bins = np.digitize(period, np.geomspace(period.min(), period.max(), _POWER_BINS))
    order = np.lexsort((power, bins))
    steps = np.diff(bins[order], prepend=-1, append=-1) != 0
    kept = np.sort(order[steps[:-1] | steps[1:]])
    return period[kept], power[kept]
