"""Peaks, exponentials and power laws."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.data.units import ONE, X, Y
from jaxfit.models.base import built_in
from jaxfit.models.guesses import bump, durations
from jaxfit.solver.points import Summary


def _gaussian(x: Array, amplitude: Array, center: Array, width: Array, baseline: Array) -> Array:
    """baseline + amplitude·e^(−(x − center)² / (2·width²))"""
    return baseline + amplitude * jnp.exp(-0.5 * ((x - center) / width) ** 2)


def _gaussian2d(
    xy: tuple[Array, Array], amplitude: Array, x0: Array, y0: Array, width: Array, baseline: Array
) -> Array:
    """baseline + amplitude·e^(−((x − x0)² + (y − y0)²) / (2·width²)), for a tuple (x, y)"""
    return baseline + amplitude * jnp.exp(-0.5 * ((xy[0] - x0) ** 2 + (xy[1] - y0) ** 2) / width**2)


def _exponential(x: Array, amplitude: Array, rate: Array, baseline: Array) -> Array:
    """baseline + amplitude·e^(−rate·x); a negative rate is growth"""
    return baseline + amplitude * jnp.exp(-rate * x)


def _power_law(x: Array, amplitude: Array, index: Array) -> Array:
    """amplitude·x^index"""
    return amplitude * x**index


def _peak_nodes(x: Array, y: Array, weight: Array) -> tuple[Array, Array]:
    """Centres and widths, in a row for a peak and another for a dip."""
    centres, widths = [], []
    for found in bump(x, y, weight), bump(x, -y, weight):
        # Noise elsewhere widens the estimate, so narrower ones are tried at the highest point.
        centres.append(jnp.stack([found.summit] * 5 + [found.centre] * 3))
        widths.append(found.width * np.array([0.01, 0.03, 0.1, 0.3, 0.8, 0.4, 0.9, 2]))
    return jnp.stack(centres), jnp.stack(widths)


def _guess_gaussian(x: Array, y: Array, weight: Array) -> dict[str, Array]:
    centres, widths = _peak_nodes(x, y, weight)
    return {"center": centres, "width": _resolved(widths, jnp.ptp(x) / (weight > 0).sum())}


def _guess_gaussian2d(xy: tuple[Array, Array], y: Array, weight: Array) -> dict[str, Array]:
    (x0, across), (y0, down) = (_peak_nodes(axis, y, weight) for axis in xy)
    spacing = jnp.sqrt(jnp.ptp(xy[0]) * jnp.ptp(xy[1]) / (weight > 0).sum())
    return {"x0": x0, "y0": y0, "width": _resolved((across + down) / 2, spacing)}


def _resolved(widths: Array, spacing: Array) -> Array:
    """A peak much narrower than the sampling sits on one point and has no slope to follow."""
    return jnp.maximum(widths, jnp.minimum(0.7 * spacing, widths.max(1, keepdims=True)))


def _guess_exponential(x: Array, y: Array) -> dict[str, Array]:
    folds = np.geomspace(0.2, 300, 10)
    return {"rate": np.concatenate([folds, -folds]) / jnp.ptp(x)}


def _guess_power_law(x: Array, y: Array) -> dict[str, Array]:
    return {"index": jnp.asarray(np.sinh(np.linspace(-2.5, 2.5, 24)))}


def _width_limits(summary: Summary) -> dict[str, tuple]:
    return {"width": durations(summary)}


_PEAK: dict[str, Any] = {
    "limits": _width_limits,
    "linear": ("amplitude", "baseline"),
    "levels": ("baseline",),
    "logarithmic": ("width",),
    "scales": ("width",),
    "dimensions": {"amplitude": Y, "baseline": Y, "center": X, "x0": X, "y0": X, "width": X},
}
gaussian = built_in(_gaussian, guess=_guess_gaussian, **_PEAK)
gaussian2d = built_in(_gaussian2d, guess=_guess_gaussian2d, predictors=2, **_PEAK)
exponential = built_in(
    _exponential,
    guess=_guess_exponential,
    linear=("amplitude", "baseline"),
    levels=("baseline",),
    signed=("amplitude",),
    scales=("rate",),
    dimensions={"amplitude": Y, "rate": (-1, 0), "baseline": Y},
)
power_law = built_in(
    _power_law,
    guess=_guess_power_law,
    linear=("amplitude",),
    signed=("amplitude",),
    dimensions={"index": ONE},
)
