"""Lays pictures out in a figure: one curve in full, or a gallery of a batch."""

from collections.abc import Mapping, Sequence
from math import ceil, prod
from numbers import Integral
from textwrap import shorten
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec
lazy from matplotlib import pyplot

from jaxfit.batch.periods import searched_power
from jaxfit.inference.fits import Fits, group_labels
from jaxfit.options import check_positive
from jaxfit.plot.draw import (
    CLIPPED,
    DATA,
    FAINT,
    VERBATIM,
    add_legend,
    draw,
    draw_periodogram,
    palette,
)
from jaxfit.plot.panels import Panel, Style, make_panels, numbered, was_searched

_LISTED = 24  # lines of estimates and legend beside a single curve
_CELL = 3.2, 2.8  # inches for each picture of a gallery
_LEGEND = 1.7  # inches beside it, if it has a legend


class _Periodogram(NamedTuple):
    frequency: np.ndarray
    power: np.ndarray
    marked: Mapping[str, float]  # periods, by their labels


def plot_fits(
    fits: Fits, style: Style, *, curves: Any, ax: Axes | None, limit: int, columns: int
) -> Any:
    """The figure of ``FitResult.plot``."""
    rows, total = _choose(fits.shape, curves, ax, limit, columns)
    if ax is not None and style.residuals:
        raise ValueError("ax has no room for residuals.")
    panels = make_panels(fits, rows, style)
    colours, model = palette(panels), _abridged(fits.model.name, 60)
    if ax is not None:
        draw(panels[0], style, colours, ax)
        _name_axes(panels[0], style, ax, None)
        if colours:
            add_legend(ax, [], colours, fontsize=9)
        return ax.figure
    search = _search_of(fits, rows)
    if total == 1:
        return _single(panels[0], search, style, colours, model)
    return _gallery(panels, search, style, colours, columns, f"{model}: {_share(len(rows), total)}")


def plot_periodograms(
    frequency: np.ndarray,
    power: np.ndarray,
    *,
    curves: Any,
    ax: Axes | None,
    limit: int,
    columns: int,
) -> Any:
    """The figure of ``Periodogram.plot``, for ``(F,)`` frequencies and ``(..., F)`` powers."""
    shape = power.shape[:-1]
    rows, total = _choose(shape, curves, ax, limit, columns)
    found = [_with_highest_peak(frequency, power[np.unravel_index(row, shape)]) for row in rows]
    if total == 1:
        axes = ax or _new_figure((8.4, 3.6), "constrained").add_subplot()
        _full_periodogram(axes, found[0])
        if ax is None:
            axes.set_title(numbered(rows[0], shape), loc="left")
        return axes.figure
    figure, cells = _grid(len(rows), columns, f"Periodograms of {_share(len(rows), total)}", 0)
    for row, periodogram, cell in zip(rows, found, cells, strict=True):
        _small_periodogram(figure.add_subplot(cell), periodogram, numbered(row, shape))
    _name_grid(figure, "period", "power", {})
    return figure


def add_axes(figure: Figure, cell: SubplotSpec, style: Style) -> tuple[Axes, Axes | None]:
    """Axes for the curve and, if they are wanted, for the residuals under it."""
    if not style.residuals:
        return figure.add_subplot(cell), None
    grid = cell.subgridspec(2, 1, height_ratios=[3.2, 1], hspace=0.06)
    main = figure.add_subplot(grid[0])
    return main, figure.add_subplot(grid[1], sharex=main)


def _choose(
    shape: tuple[int, ...], curves: Any, ax: Axes | None, limit: int, columns: int
) -> tuple[np.ndarray, int]:
    """The flat positions of the curves to show, and how many were asked for."""
    check_positive("limit", limit, Integral)
    check_positive("columns", columns, Integral)
    rows = np.arange(prod(shape)).reshape(shape)
    rows = np.ravel(rows if curves is None else rows[curves])
    if not len(rows):
        raise ValueError("There are no curves to plot.")
    if ax is not None and len(rows) > 1:
        raise ValueError("ax takes one curve, such as result[0].")
    return rows[:limit], len(rows)


def _new_figure(inches: tuple[float, float], layout: str | None = None) -> Figure:
    return pyplot.figure(figsize=inches, layout=layout)


# One curve.


def _single(
    panel: Panel, search: _Periodogram | None, style: Style, colours: Mapping[str, str], model: str
) -> Figure:
    """The curve, beside the periodogram of any ``search``, and then its estimates and legend."""
    figure = _new_figure((12.6 if search else 8.4, 4.8), "constrained")
    grid = figure.add_gridspec(1, 2 if search else 1)
    main, below = add_axes(figure, grid[0], style)
    draw(panel, style, colours, main, below)
    _name_axes(panel, style, main, below)
    title = f"{model}: {_abridged(panel.label, 40)}" if panel.label else model
    main.set_title(title, loc="left", **VERBATIM)

    place = {"loc": "outside right upper", "alignment": "left"}
    legend = add_legend(figure, figure.axes, colours, fontsize=9, title_fontsize=9, **place)
    quality = [panel.status.name.lower()] * (not panel.ok) + list(panel.quality)
    room = max(_LISTED - len(quality) - len(legend.get_texts()), 4)
    estimates = list(panel.estimates)
    if len(estimates) > room:
        estimates[room - 1 :] = [f"and {len(estimates) - room + 1} more"]
    legend.set_title("\n".join(["", *quality, "", *estimates, ""]))
    legend.get_title().set(**VERBATIM)
    if search:
        _full_periodogram(figure.add_subplot(grid[1]), search)
    return figure


def _name_axes(panel: Panel, style: Style, main: Axes, below: Axes | None) -> None:
    (below or main).set_xlabel(panel.x_name, **_x_text(style))
    main.set_ylabel(panel.y_name)
    if below:
        below.set_ylabel(panel.residual_name)


def _x_text(style: Style) -> dict[str, Any]:
    """A label that was asked for may hold mathtext, but a column's name is only text."""
    return {} if style.xlabel else VERBATIM


# Periodograms.


def _search_of(fits: Fits, rows: np.ndarray) -> _Periodogram | None:
    """What the search for these curves' period saw, if one search found it for them all."""
    if not was_searched(fits):
        return None
    shared = fits.names.index("period") in fits.parameters.shared
    if len(np.unique(group_labels(fits)[rows] if shared else rows)) > 1:
        return None
    frequency, power = searched_power(fits.job, rows[0])
    periods = {"period": np.ravel(fits.params["period"]), "rival": fits.remembered["period_rival"]}
    # A band with too few points has no fit, while the others of its group have one.
    found = {name: np.fmax.reduce(values[rows]) for name, values in periods.items()}
    marked = {f"{name} {value:.6g}": value for name, value in found.items() if value > 0}
    return _Periodogram(frequency, power, marked) if np.isfinite(power).any() else None


def _with_highest_peak(frequency: np.ndarray, power: np.ndarray) -> _Periodogram:
    periods = [1 / frequency[np.nanargmax(power)]] if np.isfinite(power).any() else []
    return _Periodogram(frequency, power, {f"highest peak at {p:.6g}": p for p in periods})


def _full_periodogram(axes: Axes, periodogram: _Periodogram) -> None:
    draw_periodogram(axes, *periodogram)
    axes.set(xlabel="period", ylabel="power")
    if periodogram.marked:
        place = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderaxespad": 0}
        add_legend(axes, [axes], {}, fontsize=9, ncols=2, **place)


def _small_periodogram(axes: Axes, periodogram: _Periodogram, label: str) -> None:
    draw_periodogram(axes, *periodogram, small=True)
    known = bool(np.isfinite(periodogram.power).any())
    _caption(axes, label, ", ".join(periodogram.marked) if known else "no periodogram", known)


# A gallery. Its margins are set in inches: an automatic layout would take longer than the drawing.


def _gallery(
    panels: Sequence[Panel],
    search: _Periodogram | None,
    style: Style,
    colours: Mapping[str, str],
    columns: int,
    title: str,
) -> Figure:
    """The curves, and last the periodogram of a ``search`` that they have in common."""
    # Dots and a line need no legend, but colours and arrows do.
    legend = bool(colours) or any(panel.column("side").any() for panel in panels)
    figure, cells = _grid(len(panels) + bool(search), columns, title, _LEGEND * legend)
    drawn: list[Axes] = []
    for panel, cell in zip(panels, cells, strict=False):
        main, below = add_axes(figure, cell, style)
        own = colours or palette([panel])
        draw(panel, style, own, main, below, small=True)
        _caption(main, panel.label, panel.remark, panel.ok)
        if own and not colours:  # too many labels for one legend
            add_legend(main, [], own, fontsize=7)
        else:
            drawn += filter(None, [main, below])
    if search:
        _small_periodogram(figure.add_subplot(cells[-1]), search, "power against period")
    if legend:
        corner = 1 - (_LEGEND + 0.1) / figure.get_figwidth(), 1 - 0.8 / figure.get_figheight()
        add_legend(figure, drawn, colours, fontsize=8, loc="upper left", bbox_to_anchor=corner)
    x_name = " or ".join(dict.fromkeys(panel.x_name for panel in panels))
    _name_grid(figure, x_name, panels[0].y_name, _x_text(style))
    return figure


def _grid(count: int, columns: int, title: str, margin: float) -> tuple[Figure, list[SubplotSpec]]:
    """A figure with a title, a cell for each picture, and ``margin`` inches spare on the right."""
    columns = min(columns, count)
    rows = ceil(count / columns)
    width, height = _CELL[0] * columns + 0.4 + margin, _CELL[1] * rows + 0.7
    figure = _new_figure((width, height))
    figure.suptitle(title, y=1 - 0.12 / height, **VERBATIM)
    left, right = 0.8 / width, 1 - (0.2 + margin) / width
    bottom, top = 0.6 / height, 1 - 0.9 / height
    edges: dict[str, Any] = {"left": left, "right": right, "bottom": bottom, "top": top}
    grid = figure.add_gridspec(rows, columns, **edges, wspace=0.22, hspace=0.42)
    return figure, [grid[i] for i in range(count)]


def _caption(axes: Axes, label: str, remark: str, ok: bool) -> None:
    axes.set_title(_abridged(label, 40), loc="left", fontsize=9, color=DATA, pad=14, **VERBATIM)
    colour = FAINT if ok else CLIPPED
    axes.text(0, 1.04, shorten(remark, 52), transform=axes.transAxes, fontsize=7.5, color=colour)


def _name_grid(figure: Figure, x_name: str, y_name: str, x_text: Mapping[str, Any]) -> None:
    figure.supxlabel(x_name, y=0.08 / figure.get_figheight(), fontsize=10, **x_text)
    figure.supylabel(y_name, x=0.08 / figure.get_figwidth(), fontsize=10)


def _share(shown: int, total: int) -> str:
    return f"the first {shown} of " * (shown < total) + f"{total:,} curves"


def _abridged(text: str, most: int) -> str:
    """Without its middle, since ids tend to differ at one end or the other."""
    return text if len(text) < most else f"{text[: most // 2 - 1]}…{text[1 - most // 2 :]}"
