"""Confidence bands for the fitted curve, and prediction bands for a new point."""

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
from jaxfit.inference.noise import critical_value, given_variances, noise_factor
from jaxfit.inference.residuals import positions
from jaxfit.inference.spread import Variance, scaled_error, spread_of
from jaxfit.options import check_choice


def band(
    fits: Fits, x: Any, level: float, kind: str, sigma: Any, trials: Any, offset: Any
) -> tuple[Any, Any]:
    check_choice("kind of band", kind, ("confidence", "prediction"))
    _refuse_unused(fits, kind, sigma, trials)
    if x is None and offset is not None:
        raise ValueError("offset goes with x. Without x, the band is at the fitted points.")
    curves, single = (positions(fits), False) if x is None else fits.points_at(x, offset)
    reach = np.repeat(critical_value(fits, level), curves.lengths)
    with np.errstate(all="ignore"):
        mean, low, high = _confidence(fits, curves, reach)
        if kind == "prediction":
            noise = _noise_setting(fits, curves, x is None, sigma, trials)
            low, high = _widen(fits, mean, (low, high), _noise(fits, curves, mean, reach, noise))
    domain = fits.setup.objective.domain
    low, high = (curves.shaped(np.clip(side, *domain, out=side)) for side in (low, high))
    return (low[..., 0][()], high[..., 0][()]) if single else (low, high)


def _refuse_unused(fits: Fits, kind: str, sigma: Any, trials: Any) -> None:
    objective = fits.setup.objective
    if kind == "confidence" and (sigma is not None or trials is not None):
        raise ValueError('sigma and trials describe a new point, so they need kind="prediction".')
    if trials is not None and not isinstance(objective, Binomial):
        raise ValueError('trials has no meaning without family="binomial".')
    if sigma is not None and isinstance(objective, Poisson | Binomial | Gamma):
        raise ValueError("sigma cannot be combined with family, which gives the variance itself.")


def _confidence(fits: Fits, curves: Curves, reach: np.ndarray) -> list[np.ndarray]:
    """The mean and its limits. A GLM's are set on the linear predictor, where errors are normal."""
    value = per_point(fits.source, curves, fits.values[: len(fits.model.names)]).astype(float)
    if "offset" in curves.columns:
        value += curves.flat()["offset"]
    error = _errors(fits, curves)
    width = np.where(error == 0, 0, reach * error)
    sides: list = [value, value - width, value + width]
    link = getattr(fits.setup.objective, "link", "identity")
    if link == "identity":
        return sides
    with jax.enable_x64(True):
        mean, low, high = (np.array(LINKS[link].mean(side)) for side in sides)
    if link == "inverse":  # it falls, and has a pole
        low, high = np.where(high > mean, -np.inf, high), np.where(low < mean, np.inf, low)
    return [mean, low, high]


def _errors(fits: Fits, curves: Curves) -> np.ndarray:
    """The standard error of the model's value at each point."""
    count = len(fits.model.names)
    moving = np.less(fits.setup.free, count)
    if not moving.any():
        return np.zeros(curves.lengths.sum())
    spread = spread_of(fits)
    free = tuple(index for index in fits.setup.free if index < count)
    kernel = Variance(Setup(None, Squares(), free, sturdy=not fits.model.built_in), count)
    rows = spread._replace(root=spread.root[moving]).under(fits.values[:count])
    variance = per_point(fits.source, curves, rows, kernel)
    return scaled_error(variance, np.repeat(fits.solution.dispersion, curves.lengths))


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
    typical = data.total(np.where(fits.used_points, own, 0)) / fits.solution.n_points
    return np.repeat(typical if counts is None else typical.round(), curves.lengths)


def _noise(
    fits: Fits, curves: Curves, mean: np.ndarray, reach: np.ndarray, setting: np.ndarray
) -> list[np.ndarray]:
    """The limits that a new point would have if the mean were known."""
    objective, factor = fits.setup.objective, np.repeat(noise_factor(fits), curves.lengths)
    if not isinstance(objective, Poisson | Binomial | Gamma):
        variance = setting * factor
        if "scatter" in objective.nuisance:
            variance += np.repeat(fits.values[-1], curves.lengths)
        return [mean - reach * np.sqrt(variance), mean + reach * np.sqrt(variance)]

    from scipy import stats

    tails = special.ndtr(-reach), special.ndtr(reach)
    if isinstance(objective, Gamma):
        return [stats.gamma.ppf(tail, 1 / factor, scale=mean * factor) for tail in tails]
    if isinstance(objective, Poisson):
        return [stats.poisson.ppf(tail, mean) for tail in tails]
    return [stats.binom.ppf(tail, setting, mean) / setting for tail in tails]


def _widen(fits: Fits, mean: np.ndarray, fit: tuple, noise: list) -> list[np.ndarray]:
    """Add the two half-widths in quadrature, side by side, which is exact for Gaussian noise."""
    sides = zip((-1, 1), fit, noise, strict=True)
    if isinstance(fits.setup.objective, Gamma):  # its noise is a factor
        return [
            mean * np.exp(sign * np.hypot(np.log(np.maximum(a, 0) / mean), np.log(b / mean)))
            for sign, a, b in sides
        ]
    return [mean + sign * np.hypot(a - mean, b - mean) for sign, a, b in sides]
