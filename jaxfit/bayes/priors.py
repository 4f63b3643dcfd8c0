"""Each curve's default priors and starts. Every scale comes from the curve's own data."""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxfit.batch.job import Job
from jaxfit.bayes.density import FRACTION, LOG_VARIANCE, MEAN, NOISE
from jaxfit.bayes.request import Request
from jaxfit.bayes.search import Found, moments, search
from jaxfit.bayes.target import Brief
from jaxfit.core.survey import Survey
from jaxfit.fits import Fits

_WIDTH = 5  # of a prior, in changes that would move the curve by the spread of its points
_LOG_WIDTH = 1.5  # of the priors on the logarithms of the noise and of the outliers' variance
_FLAT = 1e3  # a normal this many times wider than its bounds is flat between them
_FAR = 1e4  # prior widths, beyond which a bound would only cost the sampler digits


def make_brief(request: Request, job: Job, plain: Fits, rows: np.ndarray) -> Brief:
    """For the curves numbered ``rows``, which ``job`` holds and ``plain`` is the fit of."""
    names, own = request.structure.names, request.structure.own
    low, high = request.low[:, rows], request.high[:, rows]
    with np.errstate(all="ignore"):
        found = search(job, plain.values, FRACTION in names, partial(_log_prior, request))
        known = _model_priors(job, plain, found, request.structure.logarithmic)
        known |= {
            names.index(name): prior
            for name, prior in _nuisance_priors(job, found).items()
            if name in names[own:]
        }
        modes = np.repeat(request.fixed[None, :, rows], len(found.values), axis=0)
        modes[:, :own] = found.values
        loc, scale = np.zeros_like(low), np.ones_like(low)
        for position, index in enumerate(request.structure.free):
            loc[index], scale[index], start = known[index]
            warp, unwarp = (
                (np.log, np.exp) if index in request.structure.logarithmic else (_same,) * 2
            )
            error = found.errors[position] if index < own else np.inf
            reach = abs(unwarp(loc[index] + 0.1 * scale[index]) - unwarp(loc[index]))
            if index in request.structure.logarithmic:
                reach = 0.1 * abs(start[0])
            if names[index] not in request.priors:
                centre = np.clip(loc[index], warp(low[index]), warp(high[index]))
                far = unwarp(centre - _FAR * scale[index]), unwarp(centre + _FAR * scale[index])
                low[index] = np.where(np.isinf(low[index]), -np.inf, np.fmax(low[index], far[0]))
                high[index] = np.where(np.isinf(high[index]), np.inf, np.fmin(high[index], far[1]))
                span = warp(high[index]) - warp(low[index])
                boxed = np.isfinite(span) & (span > 0)
                loc[index] = np.where(boxed, centre, loc[index])
                scale[index] = np.where(boxed, _FLAT * span, scale[index])
                # A fit that the data do not determine can end anywhere.
                near = 3 * scale[index] + 1e3 * np.nan_to_num(0 * error)
                loose = ~(error < reach)
                pulled = unwarp(np.clip(warp(start), centre - near, centre + near))
                start = np.where(loose & (index < own), pulled, start)
            margin = np.fmin(np.fmin(error / 2, reach), (high[index] - low[index]) / 50)
            inside = np.where(start > low[index], start, low[index] + margin)
            modes[:, index] = np.where(inside < high[index], inside, high[index] - margin)
    return Brief(modes, loc, scale, low, high)


def _model_priors(job: Job, plain: Fits, found: Found, logarithmic: tuple) -> dict[int, tuple]:
    """The centre and width of each free parameter's default prior, and its starts."""
    curves, model, inlier = job.curves, job.source.model, 1 - found.outliers[0] + 1e-30
    precision = inlier / (curves.columns["sigma"] * np.repeat(found.noise[0], curves.lengths)) ** 2
    mean, variance = moments(curves, inlier)
    # An error times this is the change that would move the curve by the spread of its points.
    leverage = np.sqrt(variance * curves.total(precision) + curves.lengths)
    largest = np.maximum.reduceat(abs(curves.columns["y"]) * (inlier > 0.01), curves.offsets[:-1])
    solution = plain.solution
    survey = Survey(
        solution.n_points, solution.x_min, solution.x_max, solution.x_min_positive, mean, mean
    )
    with jax.enable_x64(True):
        limits = job.setup.limits(survey) if job.setup.limits else {}

    priors = {}
    for index, error in zip(job.setup.free, found.errors, strict=True):
        value = found.values[0, index]
        if index in logarithmic:
            least, most = (np.log(np.asarray(limit)) for limit in limits[index])
            loc, scale = (least + most) / 2, (most - least) / 6
            loc, scale = np.where(scale > 0, loc, np.log(value)), np.where(scale > 0, scale, 3)
        elif job.names[index] in model.levels and not job.setup.linear:
            typical = np.sqrt(curves.lengths / curves.total(precision))
            loc, scale = mean, 2 * np.fmax(np.fmax(largest, typical), abs(value) - 2 * error)
        else:
            size = np.where(value == 0, 1, abs(value))
            loc, scale = (
                value,
                _WIDTH * np.where(np.isfinite(error) & (error > 0), error * leverage, size),
            )
        priors[index] = loc, scale, found.values[:, index]
    return priors


def _nuisance_priors(job: Job, found: Found) -> dict[str, tuple]:
    curves = job.curves
    mean, variance = moments(curves)
    variance += found.noise[0] ** 2 * curves.lengths / curves.total(curves.columns["sigma"] ** -2.0)
    # The starts blend the points that look like outliers with two that stand for the prior.
    shares = [outlier + 2 / np.repeat(curves.lengths, curves.lengths) for outlier in found.outliers]
    counts = np.array([curves.total(share) for share in shares])
    centres, spreads = np.array([moments(curves, share) for share in shares]).swapaxes(0, 1)
    return {
        NOISE: (np.log(found.noise[0]), _LOG_WIDTH, found.noise),
        FRACTION: (0.5, 1, (counts - 1) / (curves.lengths + 2)),
        MEAN: (mean, 2 * np.sqrt(variance), centres),
        LOG_VARIANCE: (np.log(4 * variance), _LOG_WIDTH, np.log(spreads + variance)),
    }


def _log_prior(request: Request, values: np.ndarray) -> Any:
    """The log density of the user's priors at values of the model's parameters."""
    priors = {i: request.priors[n] for i, n in enumerate(request.job.names) if n in request.priors}
    with jax.enable_x64(True):
        return np.asarray(_sum_of_log_probs(priors, values)) if priors else 0


@jax.jit
def _sum_of_log_probs(priors: dict, values: jax.Array) -> Any:
    # A candidate can sit on the edge of the support, where the density is zero or infinite.
    terms = (prior.log_prob(values[index]) for index, prior in priors.items())
    return sum(jax.numpy.nan_to_num(term, nan=-50, neginf=-50, posinf=0) for term in terms)


def _same(values: Any) -> Any:
    return values
