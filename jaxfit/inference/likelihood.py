"""Information criteria, counted as statsmodels counts them, and the test against a constant."""

from dataclasses import replace

import numpy as np
from scipy import special

from jaxfit.batch.source import source_for
from jaxfit.batch.strategy import solve
from jaxfit.inference.fits import (
    Fits,
    estimates_dispersion,
    fits_scatter,
    group_total,
    has_scatter,
    is_robust,
    mean_indices,
)
from jaxfit.inference.residuals import covariance_of_used
from jaxfit.models import polynomial
from jaxfit.noise.glm import Binomial, Gamma, Poisson
from jaxfit.noise.robust import Robust


def information_criterion(fits: Fits, name: str) -> np.ndarray:
    """``aic`` or ``bic``, flat. In a global fit it is the group's."""
    if name in fits.remembered:
        return fits.remembered[name]
    points = group_total(fits, fits.solution.n_points)
    with np.errstate(all="ignore"):
        penalty = (points - fits.solution.dof) * (2 if name == "aic" else np.log(points))
        return _minus_twice_log_likelihood(fits, points) + penalty


def p_flat(fits: Fits) -> np.ndarray:
    """The chance that noise about a constant would be fitted this much better than by one, flat."""
    if "p_flat" in fits.remembered:
        return fits.remembered["p_flat"]
    solution = fits.solution
    gain, extra = flat_cost(fits) - solution.cost, max(len(mean_indices(fits)) - 1, 1)
    estimated = estimates_dispersion(fits)
    return nested_p_value(gain, extra, solution.dispersion, solution.dof, estimated)


def flat_cost(fits: Fits) -> np.ndarray:
    """The cost of the best constant, which in a GLM is added to the offset."""
    if fits.setup.objective.flat_is_mean and "offset" not in fits.request.curves.columns:
        return fits.solution.flat_cost
    return _cost_of_constant(fits)


def nested_p_value(
    gain: np.ndarray,
    extra: np.ndarray | int,
    dispersion: np.ndarray,
    dof: np.ndarray,
    estimated: bool,
) -> np.ndarray:
    """For ``extra`` parameters that save ``gain``: by F if the noise was estimated, else by χ²."""
    with np.errstate(all="ignore"):
        statistic = np.where(gain <= 0, 0, gain / dispersion)
        if estimated:
            return special.fdtrc(extra, dof, statistic / extra)
        return special.chdtrc(extra, statistic)


def _cost_of_constant(fits: Fits) -> np.ndarray:
    """Fit a constant to the same points, under the same objective."""
    job, count = fits.job, len(fits.model.names)
    curves, objective = job.curves, job.setup.objective
    if isinstance(objective, Robust):
        objective = replace(objective, estimates_scale=False)
    blank = np.broadcast_to(0.0, curves.columns["y"].shape)
    columns = {**curves.columns, "x": blank, "where": fits.used_points.reshape(blank.shape)}
    free = (0, 1) if fits_scatter(fits) else (0,)
    open_row = np.full((1, len(curves)), np.nan)
    constant = replace(
        job,
        source=source_for(polynomial(0), (), job.source.dtype),
        curves=replace(curves, columns=columns),
        names=("c0", *objective.nuisance),
        setup=type(job.setup)(None, objective, free, linear=objective.quadratic),
        start=np.vstack([open_row, job.start[count:] if 1 in free else fits.values[count:]]),
        low=np.vstack([open_row, job.low[count:]]),
        high=np.vstack([open_row, job.high[count:]]),
        groups=None,
        options=type(job.options)(),
    )
    return solve(constant)[0].solution.cost


def _minus_twice_log_likelihood(fits: Fits, points: np.ndarray) -> np.ndarray:
    objective, cost = fits.setup.objective, group_total(fits, fits.solution.cost)
    if is_robust(fits):
        return np.full_like(cost, np.nan)  # a loss is not a likelihood
    if has_scatter(fits):
        return cost + points * np.log(2 * np.pi)
    curves, used = fits.job.curves, fits.used_points
    columns = curves.flat()
    y = columns["y"]

    def total(values: np.ndarray) -> np.ndarray:
        return group_total(fits, curves.total(np.where(used, values, 0)))

    def saturated(count: np.ndarray) -> np.ndarray:
        count = count.astype(float)
        return special.gammaln(count + 1) + count - special.xlogy(count, count)

    if isinstance(objective, Poisson):
        return cost + 2 * total(saturated(y))
    if isinstance(objective, Binomial):
        trials = columns.get("trials", np.ones(len(y)))
        return cost + 2 * total(saturated(y) + saturated(trials - y) - saturated(trials))
    if isinstance(objective, Gamma):
        shape = 1 / fits.solution.dispersion
        return shape * cost + 2 * points * (saturated(shape) - np.log(shape)) + 2 * total(np.log(y))

    volume = np.zeros_like(cost)
    if "y_cov" in columns:
        volume = group_total(fits, np.linalg.slogdet(covariance_of_used(curves, used))[1])
    elif "sigma" in columns:
        volume = 2 * total(np.log(columns["sigma"], dtype=float))
    if fits.absolute:
        return cost + volume + points * np.log(2 * np.pi)
    return volume + points * (np.log(2 * np.pi * cost / points) + 1)
