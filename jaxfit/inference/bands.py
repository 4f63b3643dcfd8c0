"""Confidence bands for the fitted curve, and prediction bands for a new point."""

from itertools import pairwise
from typing import Any

import jax
import numpy as np
from scipy import special

from jaxfit.batch.curves import Curves
from jaxfit.batch.evaluate import per_point
from jaxfit.core.families import LINKS, Binomial, Gamma, Poisson
from jaxfit.core.objectives import Squares
from jaxfit.core.setup import Setup
from jaxfit.fits import Fits
from jaxfit.inference.noise import given_variances, noise_factor, wald_reach
from jaxfit.inference.residuals import positions
from jaxfit.inference.spread import Variance, scaled_error, spread_of
from jaxfit.options import check_choice

_BLOCK = 2**15  # points whose arithmetic stays in the cache


def band(
    fits: Fits, x: Any, level: float, kind: str, sigma: Any, trials: Any, offset: Any
) -> tuple[Any, Any]:
    check_choice("kind of band", kind, ("confidence", "prediction"))
    _refuse_unused(fits, kind, sigma, trials)
    if x is None and offset is not None:
        raise ValueError("offset goes with x. Without x, the band is at the fitted points.")
    curves, single = (positions(fits), False) if x is None else fits.points_at(x, offset)
    reach, offsets, lengths = wald_reach(fits, level), curves.offsets, curves.lengths
    values, variances = _linearise(fits, curves)
    if kind == "prediction":
        factor, setting = noise_factor(fits), _noise_setting(fits, curves, x is None, sigma, trials)
        scatter = fits.values[-1] if "scatter" in fits.setup.objective.nuisance else 0 * factor

    # A block's limits overwrite what they came from, to spare the memory.
    edges = [*np.unique(offsets[:-1] // _BLOCK, return_index=True)[1], len(curves)]
    for first, last in pairwise(edges):
        points, owner = (
            slice(*offsets[[first, last]]),
            np.repeat(np.arange(first, last), lengths[first:last]),
        )
        with np.errstate(all="ignore"):
            error = scaled_error(variances[points], fits.solution.dispersion[owner])
            mean, *sides = _confidence(
                fits, values[points], np.where(error == 0, 0, reach[owner] * error)
            )
            if kind == "prediction":
                noise = _noise(
                    fits, mean, reach[owner], factor[owner], setting[points], scatter[owner]
                )
                sides = _widen(fits, mean, sides, noise)
        values[points], variances[points] = np.clip(sides, *fits.setup.objective.domain)
    low, high = curves.shaped(values), curves.shaped(variances)
    return (low[..., 0][()], high[..., 0][()]) if single else (low, high)


def _refuse_unused(fits: Fits, kind: str, sigma: Any, trials: Any) -> None:
    objective = fits.setup.objective
    if kind == "confidence" and (sigma is not None or trials is not None):
        raise ValueError('sigma and trials describe a new point, so they need kind="prediction".')
    if trials is not None and not isinstance(objective, Binomial):
        raise ValueError('trials has no meaning without family="binomial".')
    if sigma is not None and isinstance(objective, Poisson | Binomial | Gamma):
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
    free = tuple(index for index in fits.setup.free if index < count)
    if not free:
        return values, np.zeros_like(values)
    spread = spread_of(fits)
    kernel = Variance(Setup(None, Squares(), free, sturdy=not fits.model.built_in), count)
    root = spread.root[np.less(fits.setup.free, count)]
    return values, per_point(
        fits.source, curves, spread._replace(root=root).under(fits.values[:count]), kernel
    )


def _noise_setting(
    fits: Fits, curves: Curves, at_data: bool, sigma: Any, trials: Any
) -> np.ndarray:
    """Each new point's variance or trials: as given, or else as the fitted points had them."""
    for name, given in {"sigma": sigma, "trials": trials}.items():
        if given is not None:
            blank = curves.shaped(np.zeros(curves.lengths.sum()))
            values = Curves.read({"y": blank, name: given}).flat()[name].astype(float)
            if (values < 0).any():
                raise ValueError(f"{name} must not be negative.")
            return values**2 if name == "sigma" else values
    data = fits.job.curves
    counts = data.flat().get("trials")
    own = given_variances(fits) if counts is None else counts
    if at_data:
        return own
    typical = data.total(np.where(fits.used_points, own, 0)) / np.maximum(fits.solution.n_points, 1)
    return np.repeat(typical if counts is None else typical.round(), curves.lengths)


def _noise(
    fits: Fits,
    mean: np.ndarray,
    reach: np.ndarray,
    factor: np.ndarray,
    setting: np.ndarray,
    scatter: np.ndarray,
) -> list[np.ndarray]:
    """The limits that a new point would have if the mean were known."""
    objective = fits.setup.objective
    if not isinstance(objective, Poisson | Binomial | Gamma):
        width = reach * np.sqrt(setting * factor + scatter)
        return [mean - width, mean + width]

    from scipy import stats

    tails = special.ndtr(-reach), special.ndtr(reach)
    if isinstance(objective, Gamma):
        return [stats.gamma.ppf(tail, 1 / factor, scale=mean * factor) for tail in tails]
    if isinstance(objective, Poisson):
        return [stats.poisson.ppf(tail, mean) for tail in tails]
    return [stats.binom.ppf(tail, setting, mean) / setting for tail in tails]


def _widen(fits: Fits, mean: np.ndarray, fit: list, noise: list) -> list[np.ndarray]:
    """Add the two half-widths in quadrature, side by side, which is exact for Gaussian noise."""
    sides = zip((-1, 1), fit, noise, strict=True)
    if isinstance(fits.setup.objective, Gamma):  # its noise is a factor
        return [
            mean * np.exp(sign * np.hypot(np.log(np.maximum(a, 0) / mean), np.log(b / mean)))
            for sign, a, b in sides
        ]
    return [mean + sign * np.hypot(a - mean, b - mean) for sign, a, b in sides]
