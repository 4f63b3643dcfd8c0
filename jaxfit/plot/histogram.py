"""The distribution of one number over a catalog."""

from typing import Any

import numpy as np
from matplotlib import ticker

from jaxfit.plot.style import DATA, FIT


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
