"""Gaussian noise: independent, or with a full covariance."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.routines import for_each
from jaxfit.data.curves import Curves
from jaxfit.noise.base import Noise, Prediction, Sample
from jaxfit.solver.objective import LeastSquares, Predict, Terms
from jaxfit.solver.points import Points

LOG_2PI = np.log(2 * np.pi)
MOST_CORRELATED_POINTS = 10_000
_RANK_MARGIN = 8.0  # by this factor an eigenvalue must exceed its usual rounding error, √N·ε
_POWER_STEPS = 4
_EXACT_BITS = 15  # values that need no more, such as small whole numbers, were never rounded


@dataclass(frozen=True)
class Gaussian(LeastSquares, Noise):
    """y = model + s·sigma·N(0, 1). If sigma is ``absolute`` s is 1, and otherwise it is unknown."""

    @property
    def description(self) -> str:
        return f"least squares, {self._source_of_errors}"

    @property
    def distribution(self) -> Hashable:
        return Gaussian

    def log_likelihood(self, sample: Sample) -> np.ndarray:
        """−2 ln L = chi2/s² + ln det(2π·s²·V), where the likeliest s² is chi2/n."""
        cost, n = sample.cost, sample.n_points
        misfit = cost if self.absolute else n * (1 + np.log(cost / n))
        return -(misfit + self._log_determinant(sample) + n * LOG_2PI) / 2

    def simulate(
        self, sample: Sample, count: int, random: np.random.Generator
    ) -> dict[str, np.ndarray]:
        noise = random.standard_normal((count, len(sample.mean)))
        return {"y": sample.mean + self._unit(sample) * self._coloured(sample, noise)}

    def prediction(self, sample: Sample, tail: float) -> Prediction:
        reach = self.critical_value(tail, sample.solution.dof)
        return normal_limits(reach * np.sqrt(self.dispersion(sample)))

    def chi2_is_testable(self, sample: Sample) -> np.ndarray | bool:
        return self.absolute

    @property
    def _source_of_errors(self) -> str:
        return "absolute sigma" if self.absolute else "errors from the residuals"

    def _unit(self, sample: Sample) -> np.ndarray:
        return sample.each(np.sqrt(sample.solution.dispersion))

    def _log_determinant(self, sample: Sample) -> np.ndarray | float:
        """That of the covariance V that was given."""
        if "sigma" not in sample.curves.columns:
            return 0.0
        return 2 * sample.total(np.log(sample.columns["sigma"], dtype=float))

    def _coloured(self, sample: Sample, white: np.ndarray) -> np.ndarray:
        """Standard normal draws, given the covariance V."""
        return white * sample.columns.get("sigma", 1)


def normal_limits(reach: np.ndarray) -> Prediction:
    """mean ± reach·sigma, with a ``reach`` for each curve."""

    def limits(mean: np.ndarray, variance: np.ndarray, curve: np.ndarray) -> list[np.ndarray]:
        return [mean + sign * reach[curve] * np.sqrt(variance) for sign in (-1, 1)]

    return limits


@dataclass(frozen=True)
class Correlated(Gaussian):
    """Generalised least squares: with y_cov = L·Lᵀ, the cost is |L⁻¹·(y − model)|²."""

    columns = ("y_cov",)
    pointwise = False
    unusable = "a y_cov that is singular to within rounding, or not positive definite"

    def prepare(self, points: Points, columns: dict[str, Any]) -> Points:
        def whitener(covariance: Array, keep: Array) -> Array:
            identity = jnp.eye(len(keep), dtype=covariance.dtype)
            both = jnp.outer(keep, keep)
            factor = jnp.linalg.cholesky(jnp.where(both, covariance, identity))
            inverse = jax.scipy.linalg.solve_triangular(factor, identity * keep, lower=True)
            least = _least_eigenvalue(inverse * jnp.linalg.norm(factor, axis=1))
            noise = _precision(jnp.where(both, covariance, 0)) * keep.sum(dtype=least.dtype) ** 0.5
            return jnp.where((least > _RANK_MARGIN * noise) | ~keep.any(), inverse, jnp.nan)

        curves = jnp.moveaxis(columns["y_cov"], -1, 0), points.weight.T > 0
        matrix = jnp.moveaxis(for_each(whitener, *curves), 0, -1)
        weight = jnp.diagonal(matrix).T
        return points._replace(weight=weight, extra={"whitener": matrix})

    def outputs(self, predict: Predict, own: Sequence[Array], point: Points) -> list[Array]:
        return [jnp.dot(point.extra["whitener"], predict(point.x) - point.y, precision="highest")]

    def terms(self, outputs: Sequence[Array], point: Points) -> Terms:
        return Terms(outputs[0] ** 2, -outputs[0], [(-outputs[0], jnp.ones_like(point.y))])

    @property
    def description(self) -> str:
        return f"generalised least squares, {self._source_of_errors}"

    @property
    def distribution(self) -> Hashable:
        return Correlated

    def settings_of(self, curves: Curves) -> np.ndarray:
        return np.diagonal(np.asarray(curves.columns["y_cov"]), axis1=1, axis2=2).ravel()

    def rough_sigma(self, curves: Curves) -> np.ndarray:
        return np.sqrt(self.settings_of(curves))

    def _log_determinant(self, sample: Sample) -> np.ndarray:
        return sample.pooled(np.linalg.slogdet(_covariance_of_used(sample))[1])

    def _coloured(self, sample: Sample, white: np.ndarray) -> np.ndarray:
        factor = np.linalg.cholesky(_covariance_of_used(sample))
        return (factor @ white.T.reshape(*factor.shape[:2], -1)).reshape(white.shape[::-1]).T


def check_covariance(matrix: Any, curves: Curves) -> None:
    """Refuse a y_cov, as the user gave it, that cannot be that of these curves."""
    size = curves.columns["y"].shape[-1]
    if not curves.dense or getattr(matrix, "shape", ())[-2:] != (size, size):
        raise ValueError("y_cov must be shaped (..., N, N), for curves of one length N.")
    if size > MOST_CORRELATED_POINTS:
        raise ValueError(f"y_cov has {size} points, over the limit of {MOST_CORRELATED_POINTS}.")
    matrix = np.asarray(matrix)
    spread = np.sqrt(np.abs(np.diagonal(matrix, axis1=-2, axis2=-1)))
    if (np.abs(matrix - matrix.mT) > 1e-6 * spread[..., None] * spread[..., None, :]).any():
        raise ValueError("y_cov must be symmetric.")


def _covariance_of_used(sample: Sample) -> np.ndarray:
    """Each curve's y_cov, with the identity's rows and columns for the points that are not used."""
    columns = sample.curves.columns
    keep = sample.used.reshape(columns["y"].shape)
    both = keep[:, :, None] & keep[:, None, :]
    return np.where(both, columns["y_cov"], np.eye(keep.shape[1]))


def _least_eigenvalue(whitener: Array) -> Array:
    """That of the correlation matrix with this whitener, by the power method on its inverse.

    The pivots of a factorisation do not tell: those of a singular matrix can all be far above ε.
    """
    vector = whitener[(whitener**2).sum(1).argmax()]
    for _ in range(_POWER_STEPS):
        white = jnp.dot(whitener, vector / jnp.linalg.norm(vector), precision="highest")
        vector = jnp.dot(white, whitener, precision="highest")
    return 1 / jnp.linalg.norm(vector)


def _precision(values: Array) -> Array:
    """The ε that the values were rounded to: float32's, if they fill its digits and no more."""

    def within(bits: int) -> Array:
        return (jax.lax.reduce_precision(values, 8, bits) == values).all()

    single = jnp.finfo(jnp.float32)
    rounded = within(single.nmant) & ~within(_EXACT_BITS)
    return jnp.where(rounded, single.eps, jnp.finfo(values.dtype).eps).astype(values.dtype)
