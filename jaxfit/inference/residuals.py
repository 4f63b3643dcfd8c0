"""Each point's residual and leverage, as the fit's own noise model measures them."""

from dataclasses import replace
from numbers import Real
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from jaxfit.batch.map_curves import per_point
from jaxfit.data.curves import Curves
from jaxfit.inference.fits import (
    Fits,
    estimates_dispersion,
    fits_scatter,
    has_scatter,
    is_robust,
    whole_group,
)
from jaxfit.inference.propagation import AtSolution, Root, covariance_root
from jaxfit.inference.refits import settled
from jaxfit.noise.glm import Family
from jaxfit.noise.robust import Robust
from jaxfit.solver.points import Chunk
from jaxfit.solver.problem import Problem, Setup
from jaxfit.solver.scale import readings_of, robust_scale


def misfits(fits: Fits) -> np.ndarray:
    """Flat residuals in sigmas, whose squares add up to chi2: for a family, deviance residuals."""
    return _run(fits, _Misfit)


def pearson_residuals(fits: Fits) -> np.ndarray:
    """Flat residuals over the standard deviation that the noise model gives them."""
    return _run(fits, _Pearson if isinstance(fits.setup.objective, Family) else _Misfit)


def leverages(fits: Fits) -> np.ndarray:
    """The flat diagonal of the hat matrix."""
    spread = covariance_root(fits, least_squares=True)
    # A move that the data cannot see does not move the fit at their points.
    seen = Root(np.where(spread.blind, 0, spread.root), np.zeros_like(spread.blind))
    return np.minimum(_run(fits, _Leverage, seen), 1)


def residual_scale(fits: Fits, parameters: np.ndarray) -> np.ndarray:
    """The robust scale of a robust fit's misfits, in groups that fitted so many parameters."""
    job, objective, values = settled(fits), fits.setup.objective, fits.values[: len(fits.names)]
    assert isinstance(objective, Robust)
    if not len(parameters):
        return np.empty(0)
    kernel = _Scale(Setup(None, objective.inner, job.setup.free, job.setup.shared), len(values))
    rows = np.vstack([values, parameters], dtype=values.dtype)
    return job.run(kernel, rows, groups=job.groups)[0]


def positions(fits: Fits) -> Curves:
    """The fitted curves with no more than it takes to evaluate the model on them."""
    curves = fits.job.curves
    columns = {name: curves.columns[name] for name in curves.columns.keys() & {"x", "offset"}}
    columns["y"] = np.broadcast_to(0.0, curves.columns["y"].shape)
    if not fits.source.pointwise:
        columns["where"] = curves.present().reshape(columns["y"].shape)
    return replace(curves, columns=columns)


def _run(fits: Fits, kind: type[AtSolution], spread: Root | None = None) -> np.ndarray:
    objective, values = fits.setup.objective, fits.values[: len(fits.names)]
    objective = objective.inner if isinstance(objective, Robust) else objective
    careful = spread is not None and not fits.model.built_in
    kernel = kind(Setup(None, objective, fits.setup.free, qr=careful), len(values))
    rows = values if spread is None else spread.under(values)
    return per_point(fits.source, fits.job.curves, rows, kernel)


class _Misfit(AtSolution):
    def look(self, problem: Problem, params: Array, chunk: Chunk) -> tuple[Any, Array]:
        return chunk.length, problem.terms(params).misfit


class _Scale(AtSolution):
    def look(self, problem: Problem, params: Array, chunk: Chunk) -> tuple[Array, None]:
        misfit, parameters = problem.terms(params).misfit, chunk.inputs["start"][-1]
        counted = (problem.points.weight > 0) & jnp.isfinite(misfit)
        readings, groups = readings_of(problem), problem.groups
        return robust_scale(misfit, counted, readings, groups, parameters, interpolates=True), None


class _Pearson(AtSolution):
    def look(self, problem: Problem, params: Array, chunk: Chunk) -> tuple[Any, Array]:
        return chunk.length, problem.terms(params).rows[0][0]


class _Leverage(AtSolution):
    def look(self, problem: Problem, params: Array, chunk: Chunk) -> tuple[Any, Array]:
        return chunk.length, self.spread(chunk).variance(problem.rows(params)[:, :-1])


def uses_students_t(fits: Fits) -> bool:
    """Whether the errors rest on the residuals, so that they are uncertain themselves."""
    return estimates_dispersion(fits) or has_scatter(fits)


def tail_of(level: float) -> float:
    """The probability beyond each end of an interval."""
    if not isinstance(level, Real) or not 0 < level < 1:
        raise ValueError(f"level must be a probability between 0 and 1, as 0.95, not {level!r}.")
    return (1 - float(level)) / 2


def critical_value(fits: Fits, level: float, dof: np.ndarray | None = None) -> np.ndarray:
    """For each curve, how many standard errors an interval reaches to each side."""
    tail, dof = tail_of(level), fits.solution.dof if dof is None else dof
    if not uses_students_t(fits):
        return np.full(dof.shape, -special.ndtri(tail))
    distinct = np.unique(dof)  # the quantile is slow, and most curves share their dof
    values = np.where(distinct > 0, -special.stdtrit(distinct.astype(float), tail), np.inf)
    return values[np.searchsorted(distinct, dof)]


def wald_reach(fits: Fits, level: float) -> np.ndarray:
    """The critical value, for use with the errors as they are reported."""
    return critical_value(fits, level) * understatement(fits)


def understatement(fits: Fits) -> np.ndarray | float:
    """How much too small errors are, as a maximum-likelihood scatter ignores the mean's freedom."""
    if not fits_scatter(fits):
        return 1.0
    points, freedom = whole_group(fits, "n_points"), fits.solution.dof + 1
    return np.sqrt(np.maximum(points, 1) / np.maximum(freedom, 1))


def noise_factor(fits: Fits) -> np.ndarray:
    """For each curve, a good point's variance as a multiple of what its sigma or family says."""
    solution = fits.solution
    if not is_robust(fits):
        return solution.dispersion
    if fits.absolute:
        return np.ones_like(solution.dispersion)
    points = whole_group(fits, "n_points")
    with np.errstate(all="ignore"):
        return residual_scale(fits, points - solution.dof) ** 2 * points / solution.dof


def given_variances(fits: Fits) -> np.ndarray:
    """The flat variance that the user gave each point, or 1."""
    columns = fits.job.curves.columns
    if "y_cov" in columns:
        return np.diagonal(np.asarray(columns["y_cov"]), axis1=1, axis2=2).ravel()
    if "sigma" in columns:
        return np.square(np.asarray(columns["sigma"]), dtype=float).ravel()
    return np.full(columns["y"].size, 0.0 if has_scatter(fits) else 1.0)


def covariance_of_used(curves: Curves, used: np.ndarray) -> np.ndarray:
    """Each curve's y_cov, with the identity's rows and columns for the points not ``used``."""
    keep = used.reshape(curves.columns["y"].shape)
    both = keep[:, :, None] & keep[:, None, :]
    return np.where(both, curves.columns["y_cov"], np.eye(keep.shape[1]))
