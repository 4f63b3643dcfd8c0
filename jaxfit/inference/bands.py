"""Confidence bands for the fitted curve, and prediction bands for a new point."""

from typing import Any

import jax
import numpy as np

from jaxfit.batch.curves import Curves
from jaxfit.batch.evaluate import per_point
from jaxfit.core.families import LINKS, Binomial
from jaxfit.core.objectives import Squares
from jaxfit.core.setup import Setup
from jaxfit.fits import Fits
from jaxfit.inference.blocks import in_blocks
from jaxfit.inference.noise import wald_reach
from jaxfit.inference.prediction import NewPoints, noise_setting
from jaxfit.inference.residuals import positions
from jaxfit.inference.spread import Variance, scaled_error, spread_of
from jaxfit.inference.traits import has_family, mean_indices
from jaxfit.options import check_choice

KINDS = "confidence", "prediction"
_BLOCK = 2**15  # points whose arithmetic stays in the cache


def band(
    fits: Fits, x: Any, level: float, kind: str, sigma: Any, trials: Any, offset: Any
) -> tuple[Any, Any]:
    check_band(fits, kind, sigma, trials)
    if x is None and offset is not None:
        raise ValueError("offset goes with x. Without x, the band is at the fitted points.")
    curves, single = (positions(fits), False) if x is None else fits.points_at(x, offset)
    reach, noise = wald_reach(fits, level), None
    if kind == "prediction":
        noise = NewPoints(fits, level, noise_setting(fits, curves, x is None, sigma, trials))
    values, variances = _linearise(fits, curves)

    # A block's limits overwrite what they came from, to spare the memory.
    for rows in in_blocks(np.arange(len(curves)), curves.lengths, _BLOCK):
        points = slice(curves.offsets[rows[0]], curves.offsets[rows[-1] + 1])
        owner = np.repeat(rows, curves.lengths[rows])
        with np.errstate(all="ignore"):
            error = scaled_error(variances[points], fits.solution.dispersion[owner])
            width = np.where(error == 0, 0, reach[owner] * error)
            mean, *sides = _confidence(fits, values[points], width)
            if noise:
                sides = noise.widen(mean, sides, points, owner)
        values[points], variances[points] = np.clip(sides, *fits.setup.objective.domain)
    low, high = curves.shaped(values), curves.shaped(variances)
    return (low[..., 0][()], high[..., 0][()]) if single else (low, high)


def check_band(fits: Fits, kind: str, sigma: Any = None, trials: Any = None) -> None:
    check_choice("kind of band", kind, KINDS)
    if kind == "confidence" and (sigma is not None or trials is not None):
        raise ValueError('sigma and trials describe a new point, so they need kind="prediction".')
    if trials is not None and not isinstance(fits.setup.objective, Binomial):
        raise ValueError('trials has no meaning without family="binomial".')
    if sigma is not None and has_family(fits):
        raise ValueError("sigma cannot be combined with family, which gives the variance itself.")


def _confidence(fits: Fits, value: np.ndarray, width: np.ndarray) -> list[np.ndarray]:
    """The mean and its limits. A GLM's are set on the linear predictor, where errors are normal."""
    sides: list = [value, value - width, value + width]
    link = getattr(fits.setup.objective, "link", "identity")
    if link == "identity":
        return sides
    with jax.enable_x64(True):
        mean, low, high = (np.array(LINKS[link].mean(side)) for side in sides)
    if link == "inverse":  # it falls, and has a pole
        low, high = np.where(high > mean, -np.inf, high), np.where(low < mean, np.inf, low)
    return [mean, low, high]


def _linearise(fits: Fits, curves: Curves) -> tuple[np.ndarray, np.ndarray]:
    """The model's value at each point, with any offset, and its variance per unit of dispersion."""
    count = len(fits.model.names)
    values = per_point(fits.source, curves, fits.values[:count])
    if "offset" in curves.columns:
        values += curves.flat()["offset"]
    free = mean_indices(fits)
    if not free:
        return values, np.zeros_like(values)
    spread = spread_of(fits)
    kernel = Variance(Setup(None, Squares(), free, sturdy=not fits.model.built_in), count)
    root = spread.root[np.less(fits.setup.free, count)]
    rows = spread._replace(root=root).under(fits.values[:count])
    return values, per_point(fits.source, curves, rows, kernel)
