"""Pictures of a posterior: its data by outlier probability, and a corner plot."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import jax
import numpy as np

from jaxfit.data.curves import Curves
from jaxfit.inference.wording import label_of
from jaxfit.mixture.density import SCATTER
from jaxfit.mixture.posterior import Posterior, tails
from jaxfit.noise.censored import side_of
from jaxfit.plot.draw import FIT, VERBATIM, draw_limits
from jaxfit.plot.panels import Axis
from jaxfit.status import require, unknown

pyplot = require("matplotlib.pyplot", "plot")

_GALLERY = 12  # the most curves of a batch that are shown
_COLUMNS = 4
_MOST_LINES = 8  # in a panel


def plot(posterior: Posterior, ax: Any = None) -> Any:
    """See ``Posterior.plot``."""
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
        label = label_of(single._plain) or ", ".join(map(str, index))
        panel.set_title(", ".join(filter(None, [label, "" if single.ok else "not ok"])), **VERBATIM)
    figure = axes[0].figure
    figure.colorbar(dots, ax=axes, label="outlier probability")
    return figure


def corner(posterior: Posterior, names: Sequence[str] | None = None) -> Any:
    """See ``Posterior.corner``."""
    if prod(posterior.shape) != 1:
        raise ValueError("A corner plot is of one curve: choose it, as in posterior[0].corner().")
    names = [names] if isinstance(names, str) else list(names or posterior.varying)
    for name in set(names) - posterior._draws.keys():
        raise unknown("free parameter", name, posterior._draws)
    draws = [posterior.samples[name].ravel() for name in names]
    if not np.ravel(posterior.sampler)[0]:
        raise ValueError("This curve could not be sampled, so it has no draws to plot.")
    finite = np.isfinite(draws).all(0)  # a derived quantity may have no value for some draws
    if not finite.any():
        raise ValueError(f"No draw has a value for all of {', '.join(names)}.")
    draws, size = [values[finite] for values in draws], len(names)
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


def _panel(single: Posterior, ax: Any) -> Any:
    """Draw one curve. Gives its dots, for the colour bar."""
    curves = single._plain.job.curves
    present = curves.present()
    columns = jax.tree.map(lambda column: column[present], curves.flat())
    x, y = jax.tree.leaves(columns["x"])[0], columns["y"]
    side = np.broadcast_to(side_of(columns), y.shape)
    if single._samples.draws is not None and single.sampler:
        axis = Axis.choose(single._plain, x, fold=False)
        if axis.log:
            ax.set_xscale("symlog", linthresh=x[x > 0].min())
        for along, (middle, low, high) in _bands(single, columns["x"], axis):
            ax.fill_between(along, low, high, color=FIT, alpha=0.25, linewidth=0)
            ax.plot(along, middle, color=FIT)

    measured = side == 0
    if "sigma" in columns:
        bars, sigma = (x[measured], y[measured]), abs(columns["sigma"][measured])
        medians = (single.params[name] for name in single.names)
        scatter = single._variables.nuisance(medians).get(SCATTER, 0)
        if scatter > 0:
            label = f"with a scatter of {scatter:.3g}"
            ax.errorbar(*bars, np.hypot(sigma, scatter), fmt="none", ecolor="0.8", label=label)
            ax.legend(fontsize="small", frameon=False)
        ax.errorbar(*bars, sigma, fmt="none", ecolor="0.5", zorder=2)
    draw_limits(ax, x, y, side, size=12, color="0.3")
    shade = single._samples.outlier_probability[present]  # type: ignore[index]
    style = {"cmap": "Reds", "vmin": 0, "vmax": 1, "edgecolors": "0.2", "plotnonfinite": True}
    return ax.scatter(x, y, np.where(measured, 36, 12), c=shade, zorder=3, **style)


def _bands(single: Posterior, x: Any, axis: Axis) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Values of the first predictor, and the model's median and 95% band there.

    If the other predictors take only a few values, as a light curve's bands do, each has a line.
    """
    shares, (first, *rest) = [0.5, *tails(0.95)], jax.tree.leaves(x)
    settings = np.unique(np.transpose(rest), axis=0) if rest else [()]
    if not single._plain.source.pointwise or len(settings) > _MOST_LINES:
        # Such a model is drawn only where it was measured.
        curves = Curves({"x": x, "y": 0 * first}, (1,), np.array([0, len(first)]))
        yield np.sort(first), single._curve_quantiles(curves, shares)[:, first.argsort()]
        return
    along = axis.grid(first)
    for setting in settings:
        grid = (along, *(np.full_like(along, value) for value in setting))
        columns = {"x": grid if isinstance(x, tuple) else along, "y": 0 * along}
        curves = Curves(columns, (1,), np.array([0, len(along)]))
        yield along, single._curve_quantiles(curves, shares)


def _span(values: np.ndarray) -> tuple[float, float]:
    """Axis limits that a few far draws cannot stretch."""
    low, high = np.quantile(values, [0.002, 0.998])
    margin = 0.1 * (high - low) or 0.5
    return low - margin, high + margin
