"""Lays panels out: one curve in full, or a gallery of a batch."""

from math import ceil, prod
from numbers import Integral
from textwrap import shorten
from typing import Any

import numpy as np

from jaxfit.inference.fits import Fits
from jaxfit.options import check_positive
from jaxfit.plot.draw import CLIPPED, DATA, FAINT, VERBATIM, draw
from jaxfit.plot.panels import Panel, Style, make_panels
from jaxfit.status import Status

_LISTED = 12  # estimates beside a single curve


def plot(
    fits: Fits,
    *,
    curves: Any = None,
    ax: Any = None,
    limit: int = 12,
    columns: int = 4,
    **options: Any,
) -> Any:
    """A Matplotlib figure of one curve, or of the first ``limit`` curves of a batch.

    Parameters
    ----------
    curves
        An index into the batch, to choose the curves and keep their numbers as labels.
    ax
        Axes to draw a single curve on, without its residuals. By default a figure is made.
    limit, columns
        The most curves that a gallery shows, and how many go in a row.
    **options
        ``band``, ``level``, ``residuals``, ``xscale``, ``fold``, ``invert_y``, ``xlabel`` and
        ``ylabel``. See docs/pictures.md.
    """
    if not isinstance(fold := options.get("fold"), bool | None):
        options["fold"] = fits.along_x("fold", fold)
    style = Style.read(options, "curves", "ax", "limit", "columns")
    rows = np.arange(prod(fits.shape)).reshape(fits.shape)
    rows = np.ravel(rows if curves is None else rows[curves])
    total = len(rows)
    check_positive("limit", limit, Integral)
    check_positive("columns", columns, Integral)
    if not total:
        raise ValueError("There are no curves to plot.")
    if ax is not None and (total > 1 or options.get("residuals")):
        raise ValueError("ax takes one curve, such as result[0], and has no room for residuals.")
    panels = make_panels(fits, rows[:limit], style)
    if ax is not None:
        draw(panels[0], style, ax)
        _label(panels[0], style, ax, None)
        return ax.figure

    from matplotlib import pyplot

    figure = pyplot.figure()
    if total == 1:
        _single(figure, panels[0], style, fits.model.name)
    else:
        some = f"the first {len(panels)} of " * (len(panels) < total)
        _gallery(figure, panels, style, columns, f"{fits.model.name}: {some}{total:,} curves")
    return figure


def add_axes(figure: Any, cell: Any, style: Style) -> tuple[Any, Any]:
    """Axes for the curve and, if they are wanted, for the residuals under it."""
    if not style.residuals:
        return figure.add_subplot(cell), None
    upper, lower = cell.subgridspec(2, 1, height_ratios=[3.2, 1], hspace=0.06)
    main = figure.add_subplot(upper)
    return main, figure.add_subplot(lower, sharex=main)


def describe(panel: Panel) -> str:
    ok = panel.status == Status.CONVERGED
    return panel.quality if ok else f"{panel.status.name.lower()}: {panel.quality}"


def _single(figure: Any, panel: Panel, style: Style, model: str) -> None:
    figure.set(size_inches=(8.4, 4.8), layout_engine="constrained")
    main, below = add_axes(figure, figure.add_gridspec()[0], style)
    draw(panel, style, main, below)
    _label(panel, style, main, below)
    main.set_title(f"{model}: {panel.label}" if panel.label else model, loc="left", **VERBATIM)
    more = len(panel.estimates) - _LISTED
    lines = [*panel.estimates[:_LISTED], *[f"and {more} more"] * (more > 0)]
    legend = figure.legend(
        title="\n".join(["", *describe(panel).replace(": ", ", ").split(", "), "", *lines, ""]),
        loc="outside right upper",
        alignment="left",
        frameon=False,
        fontsize=9,
        title_fontsize=9,
    )
    legend.get_title().set(**VERBATIM)


def _x_text(style: Style) -> dict[str, Any]:
    """A label that was asked for may hold mathtext, but a design matrix's column is only text."""
    return {} if style.xlabel else VERBATIM


def _label(panel: Panel, style: Style, main: Any, below: Any) -> None:
    (below or main).set_xlabel(panel.x_name, **_x_text(style))
    main.set_ylabel(panel.y_name)
    if below:
        below.set_ylabel(panel.residual_name)


def _gallery(figure: Any, panels: list[Panel], style: Style, columns: int, title: str) -> None:
    # Margins in inches: an automatic layout would take longer than all of the drawing.
    columns = min(columns, len(panels))
    rows = ceil(len(panels) / columns)
    width, height = 3.2 * columns + 0.4, 2.8 * rows + 0.7
    figure.set_size_inches(width, height)
    margins = {"left": 0.8 / width, "right": 1 - 0.2 / width, "bottom": 0.6 / height}
    grid = figure.add_gridspec(
        rows, columns, **margins, top=1 - 0.9 / height, wspace=0.22, hspace=0.42
    )
    for panel, cell in zip(panels, grid, strict=False):
        main, below = add_axes(figure, cell, style)
        draw(panel, style, main, below, small=True)
        label = panel.label if len(panel.label) < 40 else f"{panel.label[:19]}…{panel.label[-19:]}"
        main.set_title(label, loc="left", fontsize=9, color=DATA, pad=14, **VERBATIM)
        colour = FAINT if panel.status == Status.CONVERGED else CLIPPED
        remark = shorten(describe(panel), 52)
        main.text(0, 1.03, remark, transform=main.transAxes, fontsize=7.5, color=colour)
    figure.suptitle(title, y=1 - 0.12 / height, **VERBATIM)
    x_name = " or ".join(dict.fromkeys(panel.x_name for panel in panels))
    figure.supxlabel(x_name, y=0.08 / height, fontsize=10, **_x_text(style))
    figure.supylabel(panels[0].y_name, x=0.08 / width, fontsize=10)
