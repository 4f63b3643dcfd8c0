"""The parametric, studentised bootstrap: every curve's simulated data sets as one batch."""

from dataclasses import replace

import numpy as np

from jaxfit.batch.job import Job
from jaxfit.batch.strategy import solve
from jaxfit.data.curves import Curves
from jaxfit.inference.derive import evaluate, shortest_turn
from jaxfit.inference.fits import Fits, has_family, has_scatter, is_robust
from jaxfit.inference.refits import blocks, copies, estimates, reported, settled
from jaxfit.inference.residuals import covariance_of_used, tail_of, wald_reach
from jaxfit.inference.wald import Limits, log_scaled, shifted
from jaxfit.noise.glm import Binomial, Poisson

_BLOCK = 2**21  # simulated points at a time
_TOL = 1e-3  # standard errors, far below the noise of a quantile
_FEW_SIGNS = 15  # degrees of freedom
_SIDES = np.array([[-1], [1]])

_LARGEST_MEAN = 1e18  # NumPy draws counts as 64-bit integers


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
        # So it is where random signs, on the few residuals of a robust fit, vary too little.
        few = is_robust(part) & (part.solution.dof < _FEW_SIGNS)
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
    for index in job.setup.free:
        own = 0 if index in job.setup.logarithmic else -np.inf
        low, high = np.where(np.isnan(job.low[index]), own, job.low[index]), job.high[index]
        limits[fits.names[index]] = limits[fits.names[index]].clip(low, np.fmin(high, np.inf))
    return reported(fits, limits)


def _refits(fits: Fits, samples: int, random: np.random.Generator) -> Fits:
    """The fits of simulated copies of the batch, one whole copy after another."""
    job = settled(fits)
    # Each data set takes its own scale for a loss, as the real one did.
    setup = job.setup._replace(objective=fits.setup.objective)
    job = replace(job, setup=setup, options=replace(job.options, tol=max(job.options.tol, _TOL)))
    size = job.curves.columns.get("y_cov", job.curves.columns["y"]).size
    at_once, parts = max(2 * _BLOCK // size, 1), []
    for done in range(0, samples, at_once):
        count = min(at_once, samples - done)
        copy, rows = np.divmod(np.arange(count * len(job.curves)), len(job.curves))
        again = copies(job, rows, copy)
        columns = dict(again.curves.columns)
        with np.errstate(all="ignore"):
            for name, drawn in simulate(fits, job, count, random).items():
                columns[name] = drawn.reshape(columns["y"].shape)
        outcome, start = solve(replace(again, curves=replace(again.curves, columns=columns)))
        request = job.source, setup, job.absolute, rows.shape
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


def simulate(
    fits: Fits, job: Job, count: int, random: np.random.Generator
) -> dict[str, np.ndarray]:
    """New columns for the curves of ``job``, shaped ``(count, all points)``."""
    curves = job.curves
    bare = {name: curves.columns[name] for name in curves.columns.keys() & {"x", "y", "offset"}}
    mean = np.where(curves.present(), fits.mean_at(replace(curves, columns=bare)), np.nan)
    mean = np.broadcast_to(mean, (count, len(mean)))
    if is_robust(fits):
        # A loss describes no distribution, so each residual keeps its size and takes a random sign.
        return {"y": mean + (curves.flat()["y"] - mean) * random.choice([-1.0, 1.0], mean.shape)}
    return (_from_family if has_family(fits) else _from_gaussian)(fits, curves, mean, random)


def _from_family(
    fits: Fits, curves: Curves, mean: np.ndarray, random: np.random.Generator
) -> dict[str, np.ndarray]:
    objective = fits.setup.objective
    dispersion = np.repeat(fits.solution.dispersion, curves.lengths)
    valid = (mean < _LARGEST_MEAN) & (dispersion < np.inf)
    mean = np.where(valid, np.clip(mean, *objective.domain), 0)
    y: np.ndarray
    if isinstance(objective, Poisson):
        y = random.poisson(mean)
    elif isinstance(objective, Binomial):
        trials = np.where(valid, curves.flat().get("trials", 1), 0)
        y = random.binomial(np.floor(trials).astype(np.int64), mean)
    else:
        shape = 1 / np.where(valid, np.maximum(dispersion, 1e-30), 1)
        y = random.gamma(shape, mean / shape)
    return {"y": np.where(valid, y, np.nan)}


def _from_gaussian(
    fits: Fits, curves: Curves, mean: np.ndarray, random: np.random.Generator
) -> dict[str, np.ndarray]:
    columns, size = curves.flat(), mean.shape
    unit = np.repeat(np.sqrt(fits.solution.dispersion), curves.lengths)
    noise, drawn = random.standard_normal(size), {}
    if "y_cov" in columns:
        factor = np.linalg.cholesky(covariance_of_used(curves, curves.present()))
        noise = (factor @ noise.T.reshape(*factor.shape[:2], -1)).reshape(size[::-1]).T
    if "x_sigma" in columns:
        across, correlation = random.standard_normal(size), columns.get("xy_corr", 0)
        drawn["x"] = columns["x"] + unit * columns["x_sigma"] * across
        noise = correlation * across + np.sqrt(1 - correlation**2) * noise
    noise *= unit * columns.get("sigma", 0 if has_scatter(fits) else 1)
    if has_scatter(fits):
        noise += np.repeat(np.sqrt(fits.values[-1]), curves.lengths) * random.standard_normal(size)
    return drawn | {"y": mean + noise}
