"""Draws a panel on Matplotlib axes."""

from typing import Any

import numpy as np
from matplotlib import ticker

from jaxfit.plot.panel import Panel
from jaxfit.plot.style import CLIPPED, DATA, DOUBTFUL, FAINT, FIT, Style
from jaxfit.status import Status

_CROWDED = 1000  # points, beyond which error bars hide more than they show
_PLAIN = "{x:g}"


def draw(panel: Panel, style: Style, main: Any, below: Any = None, small: bool = False) -> None:
    """The data, the fit and its band on ``main``, and the residuals ``below``."""
    points, curve, used = panel.points, panel.curve, ~panel.points["clipped"]
    colour = FIT if panel.status == Status.CONVERGED else DOUBTFUL
    errors = {} if used.sum() > _CROWDED else {"yerr": "sigma", "xerr": "x_sigma"}
    bars = {key: points[name][used] for key, name in errors.items() if name in points}
    marks = _marks(used.sum(), small)
    x, y = points["x"], points["y"]
    main.errorbar(x[used], y[used], **bars, **marks, ecolor=FAINT, elinewidth=0.7, label="data")

    spread = bars.get("yerr", np.zeros(1))
    spread = np.minimum(spread, 3 * np.median(spread)) if len(spread) else spread
    essential = np.r_[y[used] - spread, y[used] + spread]
    optional = [y[~used], curve["y"], *(curve[side] for side in ("low", "high") if side in curve)]
    bottom, top = _limits(essential, np.concatenate(optional))
    if np.isfinite(curve["y"]).any():
        # Matplotlib leaves out what is infinite, and an unbounded band should fill the picture.
        outer = 2 * bottom - top, 2 * top - bottom
        main.plot(curve["x"], curve["y"], color=colour, linewidth=1.5, label="fit")
        if "low" in curve:
            sides = (np.clip(curve[side], *outer) for side in ("low", "high"))
            label = f"{100 * style.level:g}% {style.band}"
            main.fill_between(curve["x"], *sides, color=colour, alpha=0.2, linewidth=0, label=label)
    _draw_clipped(main, x[~used], y[~used], (bottom, top), small)
    main.set_ylim((top, bottom) if style.invert_y else (bottom, top))

    if below is not None:
        residual = points["residual"]
        below.axhline(0, color=colour, linewidth=0.8)
        below.plot(x[used], residual[used], **marks)
        least = 1 if "sigma" in points else (top - bottom) / 1e4  # rounding is not worth a scale
        sizes = np.r_[residual[used], least]
        reach = _limits(np.r_[sizes, -sizes], abs(residual[~used]))[1]
        _draw_clipped(below, x[~used], residual[~used], (-reach, reach), small)
        below.set_ylim((reach, -reach) if style.invert_y else (-reach, reach))
        below.yaxis.set_major_locator(ticker.MaxNLocator(3, symmetric=True))
        below.yaxis.set_major_formatter(_PLAIN)
        if not (abs(residual) > least / 100).any():
            below.set_yticks([0])
        main.tick_params(labelbottom=False)
    lowest = main if below is None else below
    for axes in {main, lowest}:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(**{"labelsize": 8, "length": 2.5} if small else {})
    if panel.log:
        _log_axis(lowest, x)
    elif small:
        lowest.xaxis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5, 10]))
        lowest.xaxis.get_offset_text().set_fontsize(8)


def _marks(count: int, small: bool) -> dict[str, Any]:
    size = 1 if count > _CROWDED else (2.5 if small or count > 200 else 4)
    dots = {"marker": "o", "linestyle": "none", "color": DATA, "markeredgewidth": 0}
    return {**dots, "markersize": size + 0.7, "rasterized": bool(count > _CROWDED)}


def _limits(essential: np.ndarray, optional: np.ndarray) -> tuple[float, float]:
    """A range for all ``essential`` values, and for the others as far as they are near."""
    essential, optional = essential[np.isfinite(essential)], optional[np.isfinite(optional)]
    if not len(essential):
        return -1.0, 1.0
    low, high = essential.min(), essential.max()
    span = high - low or abs(high) / 10 or 1
    near = optional[(optional > low - 0.7 * span) & (optional < high + 0.7 * span)]
    return near.min(initial=low) - span / 14, near.max(initial=high) + span / 14


def _draw_clipped(axes: Any, x: np.ndarray, y: np.ndarray, limits: tuple, small: bool) -> None:
    """Crosses, or for wild points diamonds at the edge, so that they do not flatten the rest."""
    marks = {"linestyle": "none", "color": CLIPPED, "markersize": 4.5 if small else 6}
    edge, within = np.clip(y, *limits), (y >= limits[0]) & (y <= limits[1])
    if within.any():
        axes.plot(x[within], y[within], marker="x", label="clipped", **marks)
    if (beyond := ~within & ~np.isnan(y)).any():
        label = "clipped, off scale"
        axes.plot(x[beyond], edge[beyond], marker="d", clip_on=False, label=label, **marks)


def _log_axis(axes: Any, x: np.ndarray) -> None:
    """Logarithmic, but linear from the lowest dose down to zero if there is a zero dose."""
    low, high = x[x > 0].min(), x.max()
    decades = np.log10(high / low)
    if x.min() > 0:
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter(ticker.NullFormatter() if decades > 1 else _PLAIN)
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
    slash = {"marker": [(-0.5, -1), (0.5, 1)], "color": DATA, "markersize": 7, "linestyle": "none"}
    place = {"transform": axes.get_xaxis_transform(), "clip_on": False}
    axes.plot([0.45 * low, 0.55 * low], [0, 0], **slash, **place)
