"""Information criteria, counted as statsmodels counts them, and the test against a constant."""

from dataclasses import replace

import numpy as np
from scipy import special

from jaxfit.batch.job import Job
from jaxfit.batch.source import source_for
from jaxfit.batch.strategy import solve
from jaxfit.inference.fits import Fits, group_total
from jaxfit.inference.residuals import FitsSample
from jaxfit.models import polynomial
from jaxfit.options import Options
from jaxfit.parameters import Parameters
from jaxfit.solver.problem import Setup


def information_criterion(fits: Fits, name: str) -> np.ndarray:
    """``aic`` or ``bic``, flat. In a global fit it is the group's."""
    if name in fits.remembered:
        return fits.remembered[name]
    points = group_total(fits, fits.solution.n_points)
    with np.errstate(all="ignore"):
        penalty = (points - fits.solution.dof) * (2 if name == "aic" else np.log(points))
        return penalty - 2 * fits.noise.log_likelihood(FitsSample(fits))


def p_flat(fits: Fits) -> np.ndarray:
    """The chance that noise about a constant would be fitted this much better than by one, flat."""
    if "p_flat" in fits.remembered:
        return fits.remembered["p_flat"]
    solution = fits.solution
    gain, extra = (
        flat_cost(fits) - solution.data_cost,
        max(len(fits.parameters.free_in_model) - 1, 1),
    )
    estimated = fits.noise.estimates_dispersion
    return nested_p_value(gain, extra, solution.dispersion, solution.dof, estimated)


def flat_cost(fits: Fits) -> np.ndarray:
    """The cost of the best constant, which in a GLM is added to the offset."""
    if fits.noise.of_constant and "offset" not in fits.request.curves.columns:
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
    job, given, count = fits.job, fits.parameters, fits.parameters.n_model
    curves, noise = job.curves, job.noise.settled
    blank = np.broadcast_to(0.0, curves.columns["y"].shape)
    columns = {**curves.columns, "x": blank, "where": fits.used_points.reshape(blank.shape)}
    free = (0, *(index - count + 1 for index in sorted(given.free_in_noise)))
    parameters = Parameters(("c0", *given.names[count:]), 1, free)
    own = np.where(given.mask(given.free), job.start, fits.values)[count:]
    start, low, high = (
        np.vstack([np.full((1, len(curves)), np.nan), rows])
        for rows in (own, job.low[count:], job.high[count:])
    )
    source = source_for(polynomial(0), (), job.source.dtype)
    setup = Setup(None, noise, parameters, linear=noise.quadratic)
    constant = Job(
        source, replace(curves, columns=columns), setup, start, low, high, None, Options()
    )
    return solve(constant)[0].solution.cost
