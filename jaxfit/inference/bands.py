"""Confidence bands for the fitted curve, and prediction bands for a new point."""

from typing import Any

import jax
import numpy as np
from scipy import special

from jaxfit.batch.map_curves import per_point
from jaxfit.data.curves import Curves
from jaxfit.inference.fits import (
    Fits,
    fits_scatter,
    has_family,
    has_scatter,
    is_robust,
    mean_indices,
    shares_scatter,
    whole_group,
)
from jaxfit.inference.propagation import Variance, covariance_root, scaled_error
from jaxfit.inference.refits import estimates, in_blocks
from jaxfit.inference.residuals import (
    critical_value,
    given_variances,
    noise_factor,
    positions,
    tail_of,
    understatement,
    wald_reach,
)
from jaxfit.noise.glm import LINKS, Binomial, Gamma, Poisson
from jaxfit.options import check_choice
from jaxfit.solver.problem import Setup, Squares

KINDS = "confidence", "prediction"
_BLOCK = 2**15  # points whose arithmetic stays in the cache

_FEWEST_DOF = 4  # below this Satterthwaite's approximation gives absurd widths
_MEDIAN_WORTH = 0.5  # of the degrees of freedom, for a scale that comes from a median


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
    spread = covariance_root(fits)
    kernel = Variance(Setup(None, Squares(), free, qr=not fits.model.built_in), count)
    root = spread.root[np.less(fits.setup.free, count)]
    rows = spread._replace(root=root).under(fits.values[:count])
    return values, per_point(fits.source, curves, rows, kernel)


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
    counts = data.flat().get("trials")
    own = given_variances(fits) if counts is None else counts
    if at_data:
        return own
    typical = data.total(np.where(fits.used_points, own, 0)) / np.maximum(fits.solution.n_points, 1)
    return np.repeat(typical if counts is None else typical.round(), curves.lengths)


class NewPoints:
    """Those of a band. Its methods take a slice of them, and the curve that each belongs to."""

    def __init__(self, fits: Fits, level: float, setting: np.ndarray) -> None:
        self.fits, self.tail, self.setting = fits, tail_of(level), setting
        dof = fits.solution.dof
        if is_robust(fits):
            dof = np.maximum(_MEDIAN_WORTH * dof, np.minimum(dof, _FEWEST_DOF - 1))
        self.reach, self.factor = critical_value(fits, level, dof), noise_factor(fits)
        if fits_scatter(fits):
            count = fits.solution.n_points
            if shares_scatter(fits):
                count = whole_group(fits, "n_points")
            # The variance of the points that decide the scatter: Var(scatter²) = 2 / Σ V⁻².
            variance, error = estimates(fits)["scatter"]
            self.typical = error * np.sqrt(count / 2)
            self.inflation = np.square(understatement(fits))
            with np.errstate(all="ignore"):
                self.bias = np.fmax(self.typical * (self.inflation - 1), _lift(variance, error))

    def widen(self, mean: np.ndarray, sides: list, points: slice, owner: np.ndarray) -> list:
        """Add the half-widths in quadrature on each side, which is exact for Gaussian noise."""
        pairs = zip((-1, 1), sides, self._limits(mean, self.setting[points], owner), strict=True)
        if isinstance(self.fits.setup.objective, Gamma):  # its noise is a factor
            return [
                mean * np.exp(sign * np.hypot(np.log(np.maximum(a, 0) / mean), np.log(b / mean)))
                for sign, a, b in pairs
            ]
        return [mean + sign * np.hypot(a - mean, b - mean) for sign, a, b in pairs]

    def _limits(self, mean: np.ndarray, setting: np.ndarray, owner: np.ndarray) -> list:
        """The limits that a new point would have if the mean were known."""
        objective, reach, factor = self.fits.setup.objective, self.reach[owner], self.factor[owner]
        if not has_family(self.fits):
            variance = setting * factor
            if has_scatter(self.fits):
                variance += self.fits.values[-1, owner]
            if fits_scatter(self.fits):
                variance, reach = self._allow_for_scatter(variance, owner)
            return [mean + sign * reach * np.sqrt(variance) for sign in (-1, 1)]

        from scipy import stats

        tails = special.ndtr(-reach), special.ndtr(reach)
        if isinstance(objective, Gamma):
            return [stats.gamma.ppf(tail, 1 / factor, scale=mean * factor) for tail in tails]
        if isinstance(objective, Poisson):
            return [stats.poisson.ppf(tail, mean) for tail in tails]
        return [stats.binom.ppf(tail, setting, mean) / setting for tail in tails]

    def _allow_for_scatter(self, variance: np.ndarray, owner: np.ndarray) -> tuple[Any, Any]:
        """The variance without the scatter's bias, and its reach by Satterthwaite's freedom.

        The bias and the doubt are the same amounts at every point, so they matter most where sigma
        is smallest.
        """
        typical, inflation = self.typical[owner], self.inflation[owner]
        variance, dof = variance + self.bias[owner], self.fits.solution.dof[owner]
        effective = dof * (variance / (typical * inflation)) ** 2
        effective = np.fmax(effective, np.fmin(dof, _FEWEST_DOF))
        return variance, np.where(dof > 0, -special.stdtrit(effective, self.tail), np.inf)


def _lift(estimate: np.ndarray, error: np.ndarray) -> np.ndarray:
    """How far a normal's mean rises when it is cut off at zero, as a variance must be.

    A scatter that the data can hardly see is often estimated as zero, though it need not be.
    """
    z = estimate / error
    return error * np.exp(-(z**2) / 2) / (np.sqrt(2 * np.pi) * special.ndtr(z))
