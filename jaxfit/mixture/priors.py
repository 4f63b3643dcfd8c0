"""Each curve's default priors and starts. Every scale comes from the curve's own data."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit.batch.job import Job
from jaxfit.inference.fits import Fits
from jaxfit.mixture.density import FRACTION, LOG_VARIANCE, MEAN, NOISE, SCATTER
from jaxfit.mixture.misfit import find_modes
from jaxfit.mixture.request import Request, normal_like
from jaxfit.mixture.search import Found, deviations, moments
from jaxfit.mixture.target import Brief
from jaxfit.solver.points import Summary

_WIDTH = 5  # of a prior, in changes that would move the curve by the spread of its points
_LOG_WIDTH = 1.5  # of the priors on the logarithms of the noise and of the outliers' variance
_FLAT = 1e4  # a normal this many times wider than its bounds is flat between them
_FAR = 1e4  # prior widths, beyond which a bound would only cost the sampler digits


class _Default(NamedTuple):
    """A normal prior on a parameter or on its logarithm, and where the search left it."""

    loc: Any
    scale: Any
    starts: np.ndarray  # (modes, curves)
    error: Any = np.inf


def make_brief(request: Request, job: Job, plain: Fits, rows: np.ndarray) -> Brief:
    """For the curves numbered ``rows``, which ``job`` holds and ``plain`` is the fit of."""
    structure, logarithmic = request.structure, request.positive
    (names, roles, free, positions, _), own = structure, structure.own
    linear = [free[position] for position in positions]
    with np.errstate(all="ignore"):
        found, low, high = find_modes(request, job, plain, rows)
        loc, scale = np.zeros_like(low), np.ones_like(low)
        of_model, others = _model_priors(job, plain, found, logarithmic), _other_priors(job, found)
        modes = np.repeat(request.fixed[None, :, rows], len(found.values), axis=0)
        modes[:, :own] = found.values
        for i in free:
            default = of_model[i] if i < own else others[roles[i - own]]
            near = 0.1 * (default.starts if i in logarithmic else default.scale)
            if names[i] in request.flat:
                default = default._replace(loc=low[i], scale=_FLAT * (high[i] - low[i]))
            elif names[i] in request.priors:
                # A normal like it guides the sampler's choice of coordinates, and nothing else.
                if i in linear and (normal := normal_like(request.priors[names[i]])):
                    default = default._replace(loc=normal[0], scale=normal[1])
            else:
                default, low[i], high[i] = _truncate(default, low[i], high[i], i in logarithmic)
            # A chain cannot start on a bound.
            margin = np.fmin(np.fmin(default.error / 2, near), (high[i] - low[i]) / 50)
            modes[:, i] = np.clip(default.starts, low[i] + margin, high[i] - margin)
            loc[i], scale[i] = default.loc, default.scale
    return Brief(modes, loc, scale, low, high)


def _truncate(default: _Default, low: Any, high: Any, logarithmic: bool) -> tuple:
    """The prior within its bounds, flat if it has both, and the bounds that matter to it."""
    warp, unwarp = (np.log, np.exp) if logarithmic else (np.positive, np.positive)
    loc, scale, starts, error = default
    centre = np.clip(loc, warp(low), warp(high))
    bottom, top = (unwarp(centre + side * _FAR * scale) for side in (-1, 1))
    low = np.where(np.isinf(low), low, np.fmax(low, bottom))
    high = np.where(np.isinf(high), high, np.fmin(high, top))
    span = warp(high) - warp(low)
    boxed = np.isfinite(span) & (span > 0)
    # A fit that the data do not determine can have ended anywhere.
    adrift = ~boxed & ~np.less(error, 0.1 * (starts[0] if logarithmic else scale))
    starts = np.where(
        adrift, unwarp(np.clip(warp(starts), centre - 3 * scale, centre + 3 * scale)), starts
    )
    loc, scale = np.where(boxed, centre, loc), np.where(boxed, _FLAT * span, scale)
    return _Default(loc, scale, starts, error), low, high


def _model_priors(job: Job, plain: Fits, found: Found, logarithmic: tuple) -> dict[int, _Default]:
    curves, model, inlier = job.curves, job.source.model, 1 - found.outliers[0] + 1e-30
    precision = inlier / _variances(job, found)
    mean, variance = moments(curves, inlier)
    # An error times this is the change that would move the curve by the spread of its points.
    leverage = np.sqrt(variance * curves.total(precision) + curves.lengths)
    largest = np.maximum.reduceat(abs(curves.columns["y"]) * (inlier > 0.01), curves.offsets[:-1])
    known = {**plain.solution._asdict(), "mean": mean, "y_size": np.sqrt(mean**2 + variance)}
    survey = Summary(*map(known.get, Summary._fields))  # type: ignore[arg-type]
    with jax.enable_x64(True):
        limits = job.parameters.limits(survey) if job.parameters.limits else {}

    priors = {}
    for index, error in zip(job.parameters.free, found.errors, strict=True):
        value = found.values[0, index]
        if index in logarithmic:
            least, most = (np.log(np.asarray(limit)) for limit in limits.get(index, (0, 0)))
            loc, scale = (least + most) / 2, (most - least) / 8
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
        priors[index] = _Default(loc, scale, found.values[:, index], error)
    return priors


def _other_priors(job: Job, found: Found) -> dict[str, _Default]:
    curves = job.curves
    mean, variance = moments(curves)
    typical = curves.lengths / curves.total(1 / _variances(job, found))
    variance += typical
    spread = np.sqrt(moments(curves, 1 - found.outliers[0] + 1e-30)[1] + typical)
    # The starts blend the points that look like outliers with two that stand for the prior.
    shares = [outlier + 2 / np.repeat(curves.lengths, curves.lengths) for outlier in found.outliers]
    counts = np.array([curves.total(share) for share in shares])
    centres, spreads = np.array([moments(curves, share) for share in shares]).swapaxes(0, 1)
    return {
        NOISE: _Default(np.log(found.noise[0]), _LOG_WIDTH, found.noise),
        SCATTER: _Default(0, spread, found.scatter, np.sqrt(typical / curves.lengths)),
        FRACTION: _Default(0.5, 1, (counts - 1) / (curves.lengths + 2)),
        MEAN: _Default(mean, 2 * np.sqrt(variance), centres),
        LOG_VARIANCE: _Default(np.log(4 * variance), _LOG_WIDTH, np.log(spreads + variance)),
    }


def _variances(job: Job, found: Found) -> np.ndarray:
    """Each point's, as an inlier of the best mode."""
    return deviations(job.curves, found.noise[0], found.scatter[0]) ** 2
