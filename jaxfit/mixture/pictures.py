"""Pictures of a posterior: its data by outlier probability, and a corner plot."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfit.inference.wording import label_of
from jaxfit.mixture.bands import curve_quantiles, tails
from jaxfit.mixture.density import SCATTER
from jaxfit.plot.draw import FIT, VERBATIM
from jaxfit.plot.panels import Axis
from jaxfit.status import require, unknown

if TYPE_CHECKING:
    from jaxfit.mixture.posterior import Posterior

pyplot = require("matplotlib.pyplot", "plot")

_GALLERY = 12  # the most curves of a batch that are shown
_COLUMNS = 4


def plot(posterior: "Posterior", ax: Any = None) -> Any:
    count = min(prod(posterior.shape), _GALLERY)
    if not count:
        raise ValueError("There are no curves to plot.")
    if ax is not None and count > 1:
        raise ValueError("ax takes one curve, such as posterior[0].")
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
        label = label_of(replace(single.plain, keys=single.keys)) or ", ".join(map(str, index))
        panel.set_title(", ".join(filter(None, [label, "" if single.ok else "not ok"])), **VERBATIM)
    figure = axes[0].figure
    figure.colorbar(dots, ax=axes, label="outlier probability")
    return figure


def corner(posterior: "Posterior", names: Sequence[str] | None = None) -> Any:
    if prod(posterior.shape) != 1:
        raise ValueError("A corner plot is of one curve: choose it, as in posterior[0].corner().")
    names = [names] if isinstance(names, str) else list(names or posterior.varying)
    for name in set(names) - set(posterior.r_hat):
        raise unknown("free parameter", name, posterior.r_hat)
    draws = [posterior.samples[name].ravel() for name in names]
    if np.isnan(draws[0]).any():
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
            ax.hist(draws[row], 40, range=ranges[row], histtype="step", color=FIT)
            for value in np.quantile(draws[row], [0.16, 0.5, 0.84]):
                ax.axvline(value, color="0.5", linestyle=":")
            ax.set_yticks([])
        else:
            ax.plot(draws[column], draws[row], ".", color=FIT, markersize=2, alpha=0.25)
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
        axis = Axis.choose(single.plain, x, fold=False)
        if axis.log:
            ax.set_xscale("symlog", linthresh=x[x > 0].min())
        if several or not single.plain.source.pointwise:
            # Such a model is defined only where it was measured.
            along, found = np.sort(x), curve_quantiles(single, None, shares)
            middle, low, high = (np.ravel(each).view(float)[present][x.argsort()] for each in found)
        else:
            along = axis.grid(x)
            middle, low, high = curve_quantiles(single, along, shares)
        ax.fill_between(along, low, high, color=FIT, alpha=0.25, linewidth=0)
        ax.plot(along, middle, color=FIT)
    if "sigma" in columns:
        sigma = abs(columns["sigma"][present])
        scatter = np.ravel(single.structure.nuisance(single.params.values()).get(SCATTER, 0))[0]
        if scatter > 0:
            label = f"with a scatter of {scatter:.3g}"
            ax.errorbar(x, y, np.hypot(sigma, scatter), fmt="none", ecolor="0.8", label=label)
            ax.legend(fontsize="small", frameon=False)
        ax.errorbar(x, y, sigma, fmt="none", ecolor="0.5", zorder=2)
    shade = np.ravel(single.outlier_probability).view(float)[present]
    style = {"cmap": "Reds", "vmin": 0, "vmax": 1, "edgecolors": "0.2", "plotnonfinite": True}
    return ax.scatter(x, y, c=shade, zorder=3, **style)


def _span(values: np.ndarray) -> tuple[float, float]:
    """Axis limits that a few far draws cannot stretch."""
    low, high = np.quantile(values, [0.002, 0.998])
    margin = 0.1 * (high - low) or 0.5
    return low - margin, high + margin
