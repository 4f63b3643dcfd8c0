"""Confidence bands for the fitted curve, and prediction bands for a new point."""

from typing import Any

import numpy as np

from jaxfit.batch.map_curves import per_point
from jaxfit.data.curves import Curves
from jaxfit.inference.fits import Fits
from jaxfit.inference.propagation import Root, Variance, covariance_root, scaled_error
from jaxfit.inference.refits import in_blocks
from jaxfit.inference.residuals import FitsSample, positions, tail_of, wald_reach
from jaxfit.options import check_choice

KINDS = "confidence", "prediction"
_ONE_SIGMA = 0.15865525393145707  # the probability beyond it
_BLOCK = 2**15  # points whose arithmetic stays in the cache


def band(
    fits: Fits, x: Any, level: float, kind: str, sigma: Any, trials: Any, offset: Any
) -> tuple[Any, Any]:
    check_band(fits, kind, sigma, trials)
    if x is None and offset is not None:
        raise ValueError("offset goes with x. Without x, the band is at the fitted points.")
    curves, single = (positions(fits), False) if x is None else fits.points_at(x, offset)
    setting = None
    if kind == "prediction":
        setting = noise_setting(fits, curves, x is None, sigma, trials)
    low, high = map(curves.shaped, flat_band(fits, curves, level, setting))
    return (low[..., 0][()], high[..., 0][()]) if single else (low, high)


def flat_band(
    fits: Fits, curves: Curves, level: float, setting: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The limits at these curves' points: of the mean or, given its ``setting``, of a new point."""
    reach, noise = wald_reach(fits, level), fits.noise
    if setting is not None:
        of_noise = noise.prediction(FitsSample(fits), tail_of(level))
    values, variances = linearise(fits, curves)

    # A block's limits overwrite what they came from, to spare the memory.
    for rows in in_blocks(np.arange(len(curves)), curves.lengths, _BLOCK):
        points = slice(curves.offsets[rows[0]], curves.offsets[rows[-1] + 1])
        owner = np.repeat(rows, curves.lengths[rows])
        with np.errstate(all="ignore"):
            error = scaled_error(variances[points], fits.solution.dispersion[owner])
            width = np.where(error == 0, 0, reach[owner] * error)
            # A GLM's limits are set on the linear predictor, where errors are normal.
            mean, *sides = noise.mean_within(values[points], width)
            if setting is not None:
                pairs = zip(sides, of_noise(mean, setting[points], owner), (-1, 1), strict=True)
                sides = [noise.widened(mean, *pair) for pair in pairs]
        values[points], variances[points] = np.clip(sides, *fits.noise.domain)
    return values, variances


def check_band(fits: Fits, kind: str, sigma: Any = None, trials: Any = None) -> None:
    check_choice("kind of band", kind, KINDS)
    if kind == "confidence" and (sigma is not None or trials is not None):
        raise ValueError('sigma and trials describe a new point, so they need kind="prediction".')
    if trials is not None and fits.noise.setting != "trials":
        raise ValueError('trials has no meaning without family="binomial".')
    if sigma is not None and fits.noise.setting != "sigma":
        raise ValueError("sigma cannot be combined with family, which gives the variance itself.")


def linearise(fits: Fits, curves: Curves) -> tuple[np.ndarray, np.ndarray]:
    """The model's value at each point, with any offset, and its variance per unit of dispersion."""
    count = len(fits.model.names)
    values = per_point(fits.source, curves, fits.values[:count])
    if "offset" in curves.columns:
        values += curves.flat()["offset"]
    free = fits.parameters.free_in_model
    if not free:
        return values, np.zeros_like(values)
    root, blind = covariance_root(fits)
    kernel = Variance(fits.setup.least_squares(free, qr=not fits.model.built_in))
    inputs = Root(root[np.less(fits.parameters.free, count)], blind).inputs(fits.values[:count])
    return values, per_point(fits.source, curves, inputs, kernel)


def reading_errors(
    fits: Fits, mean: np.ndarray, setting: np.ndarray, curve: np.ndarray
) -> np.ndarray:
    """The standard deviations of new points: half the range that holds one sigma's share."""
    low, high = fits.noise.prediction(FitsSample(fits), _ONE_SIGMA)(mean, setting, curve)
    return (high - low) / (2 * fits.noise.critical_value(_ONE_SIGMA, fits.solution.dof)[curve])


def noise_setting(
    fits: Fits, curves: Curves, at_data: bool, sigma: Any, trials: Any = None
) -> np.ndarray:
    """Each new point's variance or trials: as given, or else as the fitted points had them."""
    for name, given in {"sigma": sigma, "trials": trials}.items():
        if given is not None:
            values = fits.setting_at(curves, name, given)
            if (values < 0).any():
                raise ValueError(f"{name} must not be negative.")
            return values**2 if name == "sigma" else values
    data = fits.job.curves
    own = fits.noise.settings_of(data)
    if at_data:
        return own
    typical = data.total(np.where(fits.used_points, own, 0)) / np.maximum(fits.solution.n_points, 1)
    return np.repeat(typical, curves.lengths)
