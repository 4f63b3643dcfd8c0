"""The parametric, studentised bootstrap: every curve's simulated data sets as one batch."""

from dataclasses import replace

import numpy as np

from jaxfit.batch.job import Job
from jaxfit.batch.strategy import solve
from jaxfit.inference.derive import evaluate
from jaxfit.inference.fits import Fits
from jaxfit.inference.refits import blocks, copies, estimates, reported, settled
from jaxfit.inference.residuals import FitsSample, tail_of, wald_reach
from jaxfit.inference.wald import Limits, log_scaled, shifted
from jaxfit.parameters import shortest_turn

_BLOCK = 2**21  # simulated points at a time
_TOL = 1e-3  # standard errors, far below the noise of a quantile
_SIDES = np.array([[-1], [1]])


def bootstrap_limits(fits: Fits, level: float, samples: int, seed: int) -> Limits:
    random, tail, logs = np.random.default_rng(seed), tail_of(level), log_scaled(fits)
    limits = {name: np.full((2, len(fits.solution.cost)), np.nan) for name in fits.params}
    for rows, part in blocks(fits, _BLOCK / samples):
        refits = _refits(part, samples, random)
        replicas = estimates(refits) | evaluate(refits, fits.quantities)
        # A refit that ends on a bound or is singular cannot show how far it would have strayed. If
        # there are enough to fill a tail, the interval is made at least as wide as Wald's.
        solution, wald = refits.solution, wald_reach(part, level)
        cut_short = (solution.at_bound > 0).any(0) | np.isinf(solution.cov).any((0, 1))
        # So it is where the noise model's simulations vary too little.
        few = np.maximum(part.solution.dof, 0) < part.noise.fewest_to_simulate
        least = np.where(few | (cut_short.reshape(samples, -1).mean(0) >= tail), wald, -np.inf)
        for name, (value, error) in estimates(part).items():
            values, errors = (array.reshape(samples, -1) for array in replicas[name])
            if name in fits.quantities and fits.quantities[name].angle:
                values = value + shortest_turn(values - value)
            pivots = _studentised(values, errors, value, name in logs)
            reach = _SIDES * -_quantiles(pivots, (1 - tail, tail))
            reach = np.where(np.isinf(error), 1, np.maximum(reach, least))
            limits[name][:, rows] = shifted(value, error, _SIDES * reach, name in logs)

    job = fits.job
    for index in job.parameters.free:
        own = 0 if index in job.parameters.logarithmic else -np.inf
        low, high = np.where(np.isnan(job.low[index]), own, job.low[index]), job.high[index]
        limits[fits.names[index]] = limits[fits.names[index]].clip(low, np.fmin(high, np.inf))
    return reported(fits, limits)


def _refits(fits: Fits, samples: int, random: np.random.Generator) -> Fits:
    """The fits of simulated copies of the batch, one whole copy after another."""
    job = settled(fits)
    # Each data set takes its own scale for a loss, as the real one did.
    setup = job.setup._replace(objective=fits.noise)
    job = replace(job, setup=setup, options=replace(job.options, tol=max(job.options.tol, _TOL)))
    size = job.curves.columns.get("y_cov", job.curves.columns["y"]).size
    sample = FitsSample(fits, job.curves)
    at_once, parts = max(2 * _BLOCK // size, 1), []
    for done in range(0, samples, at_once):
        count = min(at_once, samples - done)
        copy, rows = np.divmod(np.arange(count * len(job.curves)), len(job.curves))
        again = copies(job, rows, copy)
        columns = dict(again.curves.columns)
        with np.errstate(all="ignore"):
            for name, drawn in fits.noise.simulate(sample, count, random).items():
                columns[name] = drawn.reshape(columns["y"].shape)
        inputs = {**again.inputs, **_redrawn_priors(fits, again, rows, random)}
        curves = replace(again.curves, columns=columns)
        outcome, start = solve(replace(again, curves=curves, inputs=inputs))
        request = job.source, setup, rows.shape
        parts.append(Fits(*request, outcome.solution, start, groups=None, kept=None, snapshot=None))
    return Fits.concatenate(parts) if parts[1:] else parts[0]


def _studentised(value: np.ndarray, error: np.ndarray, truth: np.ndarray, log: bool) -> np.ndarray:
    with np.errstate(all="ignore"):
        miss = value - truth
        if log:
            miss = np.where((value > 0) & (truth > 0), value * np.log(value / truth), miss)
        return np.where(miss == 0, 0, miss / error)


def _quantiles(values: np.ndarray, shares: tuple[float, ...]) -> np.ndarray:
    """Down each column, at rank share·(count + 1). NaN if half of the data sets gave no fit."""
    ordered, count = np.sort(values, axis=0), (~np.isnan(values)).sum(0)
    rank = np.clip(np.multiply.outer(shares, count + 1).round(9) - 1, 0, np.maximum(count - 1, 0))
    below, above = (
        np.take_along_axis(ordered, f(rank).astype(int), 0) for f in (np.floor, np.ceil)
    )
    with np.errstate(invalid="ignore"):
        between = np.where(below == above, below, below + rank % 1 * (above - below))
    return np.where(2 * count > len(values), between, np.nan)


def _redrawn_priors(
    fits: Fits, job: Job, rows: np.ndarray, random: np.random.Generator
) -> dict[str, np.ndarray]:
    """A prior counts as a measurement of its parameter, so each data set has its own."""
    parameters = job.parameters
    if not parameters.priors:
        return {}
    weight, values = job.inputs["prior_weight"], job.start
    unit = 1 if job.noise.absolute else np.sqrt(fits.solution.dispersion[rows])
    with np.errstate(all="ignore"):
        values = np.where(parameters.mask(parameters.squared), np.sqrt(values), values)
        values = np.where(parameters.mask(parameters.log_priors), np.log(values), values)
        return {"prior_mean": values + unit / weight * random.standard_normal(weight.shape)}
