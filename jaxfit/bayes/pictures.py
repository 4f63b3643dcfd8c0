"""Pictures of a posterior: its data by outlier probability, and a corner plot."""

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfit.bayes.bands import curve_quantiles, tails
from jaxfit.messages import require, unknown

if TYPE_CHECKING:
    from jaxfit.bayes.posterior import Posterior

_GALLERY = 12  # the most curves of a batch that are shown
_COLUMNS = 4
_COLOUR = "tab:blue"


def plot(posterior: "Posterior", ax: Any = None) -> Any:
    pyplot = require("matplotlib.pyplot", "plot")
    count = min(prod(posterior.shape), _GALLERY)
    if not count or (ax is not None and count > 1):
        raise ValueError("Choose one curve to plot, as in posterior[0].plot().")
    axes = [ax]
    if ax is None:
        columns = min(count, _COLUMNS)
        rows = -(-count // columns)
        size = (3.2 * columns + 1, 2.6 * rows) if count > 1 else None
        _, grid = pyplot.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained")
        axes = list(grid.ravel()[:count])
        for spare in grid.ravel()[count:]:
            spare.remove()
    for number, panel in enumerate(axes):
        index = np.unravel_index(number, posterior.shape)
        single = posterior[index]
        dots = _panel(single, panel)
        label = single.keys.to_pylist()[0].values() if single.keys else index
        panel.set_title(", ".join([*map(str, label), *([] if single.ok else ["not ok"])]))
    figure = axes[0].figure
    figure.colorbar(dots, ax=axes, label="outlier probability")
    return figure


def corner(posterior: "Posterior", names: Sequence[str] | None = None) -> Any:
    pyplot = require("matplotlib.pyplot", "plot")
    if prod(posterior.shape) != 1:
        raise ValueError("A corner plot is of one curve: choose it, as in posterior[0].corner().")
    names = [names] if isinstance(names, str) else list(names or posterior.r_hat)
    for name in set(names) - set(posterior.r_hat):
        raise unknown("free parameter", name, posterior.r_hat)
    draws = [posterior.samples[name].ravel() for name in names]
    if np.isnan(draws).any():
        raise ValueError("This curve could not be sampled, so it has no draws to plot.")
    size = len(names)
    figure, grid = pyplot.subplots(
        size, size, figsize=(1.7 * size + 1,) * 2, sharex="col", squeeze=False, layout="constrained"
    )
    ranges = [_span(values) for values in draws]
    for (row, column), ax in np.ndenumerate(grid):
        if column > row:
            ax.remove()
            continue
        if column == row:
            ax.hist(draws[row], 40, ranges[row], histtype="step", color=_COLOUR)
            for value in np.quantile(draws[row], [0.16, 0.5, 0.84]):
                ax.axvline(value, color="0.5", linestyle=":")
            ax.set_yticks([])
        else:
            ax.plot(draws[column], draws[row], ".", color=_COLOUR, markersize=2, alpha=0.25)
            ax.set(ylim=ranges[row], ylabel=names[row] if column == 0 else None)
            ax.tick_params(labelleft=column == 0)
        ax.set(xlim=ranges[column], xlabel=names[column] if row == size - 1 else None)
    return figure


def _panel(single: "Posterior", ax: Any) -> Any:
    curves = single.plain.job.curves
    columns, present = curves.flat(), curves.present()
    several = isinstance(columns["x"], tuple)
    x, y = (columns["x"][0] if several else columns["x"])[present], columns["y"][present]
    if single.draws is not None and not np.isnan(single.draws).any():
        shares = [0.5, *tails(0.95)]
        along, positive = np.sort(x), x[x > 0]
        if not several and len(positive) > 2 and x.min() >= 0 and _spans_decades(positive):
            ax.set_xscale("symlog" if x.min() == 0 else "log", **_threshold(x, positive))
        if several or not single.plain.source.pointwise:
            # Such a model is defined only where it was measured.
            own = tuple(c[present] for c in columns["x"]) if several else x
            middle, low, high = (q[x.argsort()] for q in curve_quantiles(single, own, shares))
        else:
            scale = ax.xaxis.get_transform()
            along = scale.inverted().transform(np.linspace(*scale.transform(along[[0, -1]]), 200))
            middle, low, high = curve_quantiles(single, along, shares)
        ax.fill_between(along, low, high, color=_COLOUR, alpha=0.25, linewidth=0)
        ax.plot(along, middle, color=_COLOUR)
    if "sigma" in columns:
        ax.errorbar(x, y, abs(columns["sigma"][present]), fmt="none", ecolor="0.6", zorder=2)
    shade = np.ravel(single.outlier_probability)[present]
    style = {"cmap": "Reds", "vmin": 0, "vmax": 1, "edgecolors": "0.2", "plotnonfinite": True}
    return ax.scatter(x, y, c=shade, zorder=3, **style)


def _spans_decades(positive: np.ndarray) -> bool:
    """Whether x is nearer to evenly spaced in its logarithm, as a dilution series is."""
    return bool(np.median(positive) < 0.1 * positive.max())


def _threshold(x: np.ndarray, positive: np.ndarray) -> dict[str, float]:
    return {"linthresh": positive.min()} if x.min() == 0 else {}


def _span(values: np.ndarray) -> tuple[float, float]:
    """Axis limits that a few far draws cannot stretch."""
    low, high = np.quantile(values, [0.002, 0.998])
    margin = 0.1 * (high - low) or 0.5
    return low - margin, high + margin
