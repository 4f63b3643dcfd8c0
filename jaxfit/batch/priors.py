"""Weighs the priors against the points, where that depends on how the fit turns out.

A prior's cost is a pure number. Without an absolute sigma the points' cost is not, and the priors
must be multiplied by its unit: the same residual variance s² that gives the errors. The fit is then
a fixed point of s², and minimises dof·ln chi2 + Σ ((θ − μ)/s)², in any units of y.

A shared parameter has a copy in each curve of its group, and each copy that is fitted bears an
equal part of its prior.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxfit.batch.job import Job, Outcome
from jaxfit.batch.starts import with_solution
from jaxfit.batch.strategy import solve
from jaxfit.data.arrays import group_sums
from jaxfit.solver.covariance import Solution

_ROUNDS = 100
_TOLERANCE = 1e-6  # the relative change in s² at which it has settled
_FAR_ABOVE = 1e4  # the factor on s² from which the priors have the first say


class _Weighting(NamedTuple):
    """Arrays with the curves on their last axis."""

    variance: np.ndarray  # s²
    copies: np.ndarray  # of the shared parameters, among which their priors are divided
    start: np.ndarray

    def apply(self, job: Job) -> Job:
        shares = np.where(job.parameters.mask(job.parameters.shared), self.copies, 1)
        weight = job.inputs["prior_weight"] * np.sqrt(self.variance / shares)
        return replace(job, start=self.start, inputs={**job.inputs, "prior_weight": weight})


def solve_with_priors(
    job: Job, progress: Callable[[int], Any] | None = None
) -> tuple[Job, Outcome, np.ndarray]:
    """As ``solve``, and the job with the weights that its priors came to have."""
    parameters, absolute = job.parameters, job.noise.absolute
    if not parameters.priors or (absolute and not {*parameters.priors} & {*parameters.shared}):
        return job, *solve(job, progress)

    everything = np.ones(len(job.curves))
    first = _Weighting(everything * absolute, _copies(job, everything), job.start)
    outcome, values = solve(first.apply(job), progress)
    first = _following(job, first, outcome.solution, values)._replace(start=job.start)
    best, score = _settle(job, first)
    if not absolute:
        # Where the priors and the points disagree, either can be right: s² has two fixed points.
        other, its_score = _settle(job, first._replace(variance=first.variance * _FAR_ABOVE))
        best = _Weighting(*(np.where(its_score < score, *p) for p in zip(other, best, strict=True)))
    weighted = best.apply(job)
    return replace(weighted, start=job.start), *solve(weighted)


def _settle(job: Job, weighting: _Weighting) -> tuple[_Weighting, np.ndarray]:
    """Refit until the weights stay as they are. Also gives dof·ln s² + the priors' own cost."""
    weighting = _Weighting(*map(np.array, weighting))
    rows, score = np.arange(len(job.curves)), np.full(len(job.curves), np.nan)
    for _ in range(_ROUNDS):
        if not len(rows):
            break
        part, last = job.take(rows), _Weighting(*(array[..., rows] for array in weighting))
        outcome, values = solve(last.apply(part))
        solution = outcome.solution
        new = _following(part, last, solution, values)
        with np.errstate(all="ignore"):
            score[rows] = solution.dof * np.log(new.variance)
            score[rows] += _pooled(part, solution.penalty) / last.variance
        for array, revised in zip(weighting, new, strict=True):
            array[..., rows] = revised
        moved = np.abs(new.variance - last.variance) > _TOLERANCE * last.variance
        rows = rows[_pooled(part, moved | (new.copies != last.copies)) > 0]
    return weighting, score


def _following(job: Job, last: _Weighting, solution: Solution, values: np.ndarray) -> _Weighting:
    fitted = ~np.isnan(solution.cost)
    variance = last.variance
    if not job.noise.absolute:
        variance = np.where(np.isfinite(solution.dispersion), solution.dispersion, variance)
    start = np.where(fitted, with_solution(job, values, solution), job.start)
    return _Weighting(variance, _copies(job, fitted), start)


def _copies(job: Job, fitted: np.ndarray) -> np.ndarray:
    return np.maximum(_pooled(job, fitted), 1)


def _pooled(job: Job, values: np.ndarray) -> np.ndarray:
    """For each curve, the sum over its group."""
    return group_sums(job.groups, np.nan_to_num(values.astype(float)))
