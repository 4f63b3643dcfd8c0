"""What a fit says of its points and their noise, as its own noise model measures them."""

from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.batch.map_curves import per_point
from jaxfit.data.curves import Curves
from jaxfit.inference.fits import Fits, group_total, whole_group
from jaxfit.inference.propagation import AtSolution, Root, covariance_root
from jaxfit.inference.refits import estimates, settled
from jaxfit.noise.base import Estimate
from jaxfit.solver.covariance import Solution
from jaxfit.solver.points import Chunk
from jaxfit.solver.problem import Problem, Setup
from jaxfit.solver.scale import readings_of, robust_scale


@dataclass(frozen=True)
class FitsSample:
    """Fits as a noise model reads them: see ``noise.base.Sample``."""

    fits: Fits
    only_used: Curves | None = None  # to take the place of the fitted curves

    @property
    def solution(self) -> Solution:
        return self.fits.solution

    @cached_property
    def curves(self) -> Curves:
        return self.fits.job.curves if self.only_used is None else self.only_used

    @cached_property
    def columns(self) -> dict[str, Any]:
        return self.curves.flat()

    @cached_property
    def used(self) -> np.ndarray:
        return self.fits.used_points if self.only_used is None else self.curves.present()

    @cached_property
    def mean(self) -> np.ndarray:
        return np.where(self.used, self.fits.mean_at(positions(self.fits, self.curves)), np.nan)

    @property
    def cost(self) -> np.ndarray:
        return self.pooled(self.solution.data_cost)

    @property
    def n_points(self) -> np.ndarray:
        return whole_group(self.fits, "n_points")

    @property
    def has_points(self) -> bool:
        return self.fits.snapshot is not None

    def own(self, name: str) -> Estimate:
        index, parameters = self.fits.names.index(name), self.fits.parameters
        n_points = self.n_points if index in parameters.shared else self.solution.n_points
        return Estimate(*estimates(self.fits)[name], index in parameters.free, n_points)

    def total(self, values: np.ndarray) -> np.ndarray:
        return self.pooled(self.curves.total(np.where(self.used, values, 0)))

    def pooled(self, values: np.ndarray) -> np.ndarray:
        return group_total(self.fits, values)

    def each(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(values, self.curves.lengths)

    def robust_scale(self) -> np.ndarray:
        fits, fitted = self.fits, self.n_points - self.solution.dof
        if not len(fitted):
            return np.empty(0)
        job = replace(settled(fits), inputs={"n_fitted": fitted.astype(float)})
        setup = _misfit_setup(fits)
        parameters = replace(setup.parameters, n_shared=fits.parameters.n_shared)
        kernel = _Scale(setup._replace(parameters=parameters))
        return job.run(kernel, fits.values[: len(fits.names)], groups=job.groups)[0]


def tail_of(level: float) -> float:
    """The probability beyond each end of an interval."""
    if not isinstance(level, Real) or not 0 < level < 1:
        raise ValueError(f"level must be a probability between 0 and 1, as 0.95, not {level!r}.")
    return (1 - float(level)) / 2


def wald_reach(fits: Fits, level: float) -> np.ndarray:
    """For each curve, how many of its reported errors an interval reaches to each side."""
    reach = fits.noise.critical_value(tail_of(level), fits.solution.dof)
    return reach * fits.noise.understatement(FitsSample(fits))


def misfits(fits: Fits) -> np.ndarray:
    """Flat residuals in sigmas, whose squares add up to chi2: for a family, deviance residuals."""
    return _run(fits, _Misfit)


def pearson_residuals(fits: Fits) -> np.ndarray:
    """Flat residuals over the standard deviation that the noise model gives them."""
    return _run(fits, _Pearson)


def leverages(fits: Fits) -> np.ndarray:
    """The flat diagonal of the hat matrix."""
    root, blind = covariance_root(fits, least_squares=True)
    # A move that the data cannot see does not move the fit at their points.
    seen = Root(np.where(blind, 0, root), np.zeros_like(blind))
    return np.minimum(_run(fits, _Leverage, seen), 1)


def positions(fits: Fits, curves: Curves | None = None) -> Curves:
    """The fitted curves with no more than it takes to evaluate the model on them."""
    curves = fits.job.curves if curves is None else curves
    columns = {name: curves.columns[name] for name in curves.columns.keys() & {"x", "offset"}}
    columns["y"] = np.broadcast_to(0.0, curves.columns["y"].shape)
    if not fits.source.pointwise:
        columns["where"] = curves.present().reshape(columns["y"].shape)
    return replace(curves, columns=columns)


def _misfit_setup(fits: Fits, qr: bool = False) -> Setup:
    return Setup(None, fits.noise.without_loss, fits.parameters.bare(count=len(fits.names)), qr=qr)


def _run(fits: Fits, kind: type[AtSolution], root: Root | None = None) -> np.ndarray:
    values = fits.values[: len(fits.names)]
    kernel = kind(_misfit_setup(fits, qr=root is not None and not fits.model.built_in))
    return per_point(fits.source, fits.job.curves, root.inputs(values) if root else values, kernel)


class _Misfit(AtSolution):
    def look(self, problem: Problem, params: Array, chunk: Chunk) -> tuple[Any, Array]:
        return chunk.length, problem.terms(params).misfit


class _Scale(AtSolution):
    def look(self, problem: Problem, params: Array, chunk: Chunk) -> tuple[Array, None]:
        misfit, parameters = problem.terms(params).misfit, chunk.inputs["n_fitted"]
        counted = (problem.points.weight > 0) & jnp.isfinite(misfit)
        readings, groups = readings_of(problem), problem.groups
        return robust_scale(misfit, counted, readings, groups, parameters, interpolates=True), None


class _Pearson(AtSolution):
    def look(self, problem: Problem, params: Array, chunk: Chunk) -> tuple[Any, Array]:
        return chunk.length, problem.terms(params).rows[0][0]


class _Leverage(AtSolution):
    def look(self, problem: Problem, params: Array, chunk: Chunk) -> tuple[Any, Array]:
        return chunk.length, Root.of(chunk).variance(problem.rows(params)[:, :-1])
