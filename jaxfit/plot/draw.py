"""Draws on Matplotlib axes: a curve's panel, and a histogram."""

from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.path import Path
from matplotlib.transforms import Affine2D

from jaxfit.plot.panels import Panel, Style
from jaxfit.status import Status

# From Okabe and Ito's palette, which is safe for colour-blind readers.
DATA, FIT, DOUBTFUL, CLIPPED, FAINT = "#222222", "#0072b2", "#e69f00", "#d55e00", "#8a8a8a"
VERBATIM = {"parse_math": False, "usetex": False}  # an id or a column's name may hold $ or _
_CROWDED = 1000  # points, beyond which error bars hide more than they show
_PLAIN = "{x:g}"
_ARROW = Path(  # a bar at the origin, a shaft down from it, and a head
    [(-0.3, 0), (0.3, 0), (0, 0), (0, -1), (-0.25, -0.62), (0, -1), (0.25, -0.62)],
    [Path.MOVETO, Path.LINETO, Path.MOVETO, Path.LINETO, Path.MOVETO, Path.LINETO, Path.LINETO],
)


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


def draw_limits(
    axes: Any, x: np.ndarray, y: np.ndarray, side: np.ndarray, size: float = 9, **marks: Any
) -> None:
    """Limits as arrows of ``size`` points, which start at y and point to where the value lies.

    ``side`` is 1 for an upper limit and −1 for a lower one, and a point with 0 is not drawn. If the
    y axis is to be inverted, do that first. ``marks`` go to ``Axes.plot``.
    """
    marks = {
        "color": DATA,
        "linestyle": "none",
        "markersize": 2 * size,
        "fillstyle": "none",
        **marks,
    }
    for sign, label in (1, "upper limit"), (-1, "lower limit"):
        if (chosen := side == sign).any():
            arrow = _ARROW.transformed(
                Affine2D().scale(1, -sign if axes.yaxis_inverted() else sign)
            )
            axes.plot(x[chosen], y[chosen], marker=arrow, **{"label": label, **marks})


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


def histogram(axes: Any, values: np.ndarray, log: bool) -> int:
    """Draw finite ``values``, and give how many lie so far out that they were left off."""
    low, high = np.percentile(values, [2, 98])
    log = log or 0 < 300 * low < high
    log = log and low > 0
    with np.errstate(all="ignore"):
        scaled = np.log10(np.maximum(values, 1e-300)) if log else values
    lower, upper = np.percentile(scaled, [10, 90])
    shown = (
        scaled[abs(scaled - (lower + upper) / 2) <= 2 * (upper - lower)]
        if upper > lower
        else scaled
    )
    first, last = shown.min(), shown.max()
    pad = 0 if last - first > 1e-9 * abs(last) else max(abs(last) / 20, 0.5)
    edges = np.linspace(first - pad, last + pad, int(np.clip(2 * len(shown) ** 0.5, 5, 50)) + 1)
    axes.stairs(np.histogram(shown, edges)[0], 10**edges if log else edges, fill=True, color=FIT)
    axes.axvline(np.median(values), color=DATA, linewidth=0.8, linestyle="--")
    if log:
        axes.set_xscale("log")
        if last - first < 2.5:
            steps = (1, 2, 5) if last - first > 0.7 else range(1, 10)
            axes.xaxis.set_major_locator(ticker.LogLocator(subs=steps))
            axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    else:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(ticker.MaxNLocator(4, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8, length=2.5)
    return len(values) - len(shown)
