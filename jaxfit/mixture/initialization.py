"""Each curve's default priors and starts. Every scale comes from the curve's own data."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit.batch.job import Job
from jaxfit.inference.fits import Fits
from jaxfit.mixture.density import FRACTION, LOG_VARIANCE, MEAN, NOISE, SCATTER
from jaxfit.mixture.misfit import modes_and_bounds
from jaxfit.mixture.modes import Modes, deviations, moments
from jaxfit.mixture.specification import FLAT, Specification
from jaxfit.solver.points import Summary

_WIDTH = 5  # of a prior, in changes that would move the curve by the spread of its points
_LOG_WIDTH = 1.5  # of the priors on the logarithms of the noise and of the outliers' variance
_WIDE_LOG_WIDTH = 3  # of that on a model's positive parameter, for which it gives no range
_FAR = 1e4  # prior widths, beyond which a bound would only cost the sampler digits
_TINY = 1e-30  # a weight that keeps an average defined when all of the points are outliers


class Initialization(NamedTuple):
    """A sampler's inputs for each curve. Arrays are ``(all parameters, curves)`` unless stated."""

    modes: np.ndarray  # (modes, all parameters, curves): best first, with the fixed values
    starts: np.ndarray  # (chains, free parameters, curves): where the chains begin
    loc: np.ndarray  # the mean of a normal prior
    scale: np.ndarray  # its standard deviation
    logged: np.ndarray  # 1 where it is on the logarithm
    low: np.ndarray  # the bounds
    high: np.ndarray
    priors: dict  # by parameter, the distributions that take the place of the normal
    stream: np.ndarray  # (curves,): which random numbers the curve gets


class _DefaultPrior(NamedTuple):
    """A normal prior on one parameter or on its logarithm, and where the search left it."""

    loc: Any  # (curves,), or one number
    scale: Any
    starts: np.ndarray  # (modes, curves)
    error: Any = np.inf  # its standard error at the best mode, if that is known

    def where(self, chosen: np.ndarray, other: "_DefaultPrior") -> "_DefaultPrior":
        return _DefaultPrior(*(np.where(chosen, *pair) for pair in zip(self, other, strict=True)))


def initialize(
    specification: Specification, plain: Fits, ends: np.ndarray | None = None
) -> Initialization:
    """``plain`` is the least-squares fit of the specification's curves.

    The chains take the modes in turn, unless they are to go on from the ``ends`` of earlier ones.
    """
    job, variables, table = specification.job, specification.variables, specification.table
    found, low, high = modes_and_bounds(specification, plain)
    defaults = _model_priors(specification, plain, found)
    of_roles = _nuisance_priors(job, found)
    defaults |= {i: of_roles[role] for i, role in enumerate(variables.roles, variables.n_model)}

    loc, scale = np.zeros_like(low), np.ones_like(low)
    modes = np.repeat(table.fixed[None], len(found.values), axis=0)
    modes[:, : variables.n_model] = found.values
    for i in variables.free:
        default, given = defaults[i], ~np.isnan(table.mean[i])
        relative = _has_log_default(specification, i)
        near = 0.1 * np.where(relative, default.starts, default.scale)
        near = np.where(table.logged[i], near, np.fmin(near, table.width[i] / 2))
        prior = default._replace(loc=table.mean[i], scale=table.width[i])
        if i in table.others:  # a normal then guides the choice of coordinates, and nothing else
            prior = prior.where(given, default)
        else:
            default, bottom, top = _truncate(default, low[i], high[i], relative)
            prior = prior.where(given, default)
            low[i], high[i] = np.where(given, low[i], bottom), np.where(given, high[i], top)
        # A chain cannot start on a bound.
        margin = np.fmin(np.fmin(prior.error / 2, near), (high[i] - low[i]) / 50)
        modes[:, i] = np.clip(prior.starts, low[i] + margin, high[i] - margin)
        loc[i], scale[i] = prior.loc, prior.scale

    free = list(variables.free)
    starts = modes[np.arange(specification.sampling.chains) % len(modes)][:, free]
    if ends is not None:
        starts = np.where((low[free] < ends) & (ends < high[free]), ends, starts)
    logged, stream = table.logged.astype(float), table.stream.astype(float)
    return Initialization(modes, starts, loc, scale, logged, low, high, table.others, stream)


def _has_log_default(specification: Specification, index: int) -> np.ndarray | bool:
    """For each curve, whether this parameter's default prior is on its logarithm."""
    variables, table = specification.variables, specification.table
    if index >= variables.n_model:
        return variables.roles[index - variables.n_model] == NOISE
    return table.logged[index]


def _truncate(default: _DefaultPrior, low: Any, high: Any, logged: Any) -> tuple:
    """The prior within its bounds, flat if it has both, and the bounds that matter to it."""

    def warp(values: Any) -> Any:
        return np.where(logged, np.log(values), values)

    def unwarp(values: Any) -> Any:
        return np.where(logged, np.exp(values), values)

    loc, scale, starts, error = default
    centre = np.clip(loc, warp(low), warp(high))
    bottom, top = (unwarp(centre + side * _FAR * scale) for side in (-1, 1))
    low = np.where(np.isinf(low), low, np.fmax(low, bottom))
    high = np.where(np.isinf(high), high, np.fmin(high, top))
    span = warp(high) - warp(low)
    boxed = np.isfinite(span) & (span > 0)
    # A fit that the data do not determine can have ended anywhere.
    adrift = ~boxed & ~np.less(error, 0.1 * np.where(logged, starts[0], scale))
    starts = np.where(
        adrift, unwarp(np.clip(warp(starts), centre - 3 * scale, centre + 3 * scale)), starts
    )
    loc, scale = np.where(boxed, centre, loc), np.where(boxed, FLAT * span, scale)
    return _DefaultPrior(loc, scale, starts, error), low, high


def _model_priors(
    specification: Specification, plain: Fits, found: Modes
) -> dict[int, _DefaultPrior]:
    """For each of the model's free parameters. docs/mixture.md has them as a table."""
    job = specification.job
    curves, model, inlier = job.curves, job.source.model, 1 - found.outliers[0] + _TINY
    precision = inlier / _variances(job, found)
    mean, variance = moments(curves, inlier)
    # An error times this is the change that would move the curve by the spread of its points.
    leverage = np.sqrt(variance * curves.total(precision) + curves.lengths)
    largest = np.maximum.reduceat(abs(curves.columns["y"]) * (inlier > 0.01), curves.offsets[:-1])
    known = {**plain.solution._asdict(), "mean": mean, "y_size": np.sqrt(mean**2 + variance)}
    summary = Summary(*map(known.get, Summary._fields))  # type: ignore[arg-type]
    with jax.enable_x64(True):
        limits = job.parameters.limits(summary) if job.parameters.limits else {}

    priors = {}
    for index, error in zip(job.parameters.free, found.errors, strict=True):
        value, starts = found.values[0, index], found.values[:, index]
        if job.names[index] in model.levels and not specification.linear_model:
            typical = np.sqrt(curves.lengths / curves.total(precision))
            loc, scale = mean, 2 * np.fmax(np.fmax(largest, typical), abs(value) - 2 * error)
        else:
            size = np.where(value == 0, 1, abs(value))
            loc = value
            scale = _WIDTH * np.where(np.isfinite(error) & (error > 0), error * leverage, size)
        normal = _DefaultPrior(loc, scale, starts, error)

        least, most = (np.log(np.asarray(limit)) for limit in limits.get(index, (0, 0)))
        loc, scale = (least + most) / 2, (most - least) / 8
        loc = np.where(scale > 0, loc, np.log(value))
        log_normal = _DefaultPrior(loc, np.where(scale > 0, scale, _WIDE_LOG_WIDTH), starts, error)
        priors[index] = log_normal.where(specification.table.logged[index], normal)
    return priors


def _nuisance_priors(job: Job, found: Modes) -> dict[str, _DefaultPrior]:
    """By role."""
    curves = job.curves
    mean, variance = moments(curves)
    typical = curves.lengths / curves.total(1 / _variances(job, found))
    variance += typical
    spread = np.sqrt(moments(curves, 1 - found.outliers[0] + _TINY)[1] + typical)
    # The starts blend the points that look like outliers with two that stand for the prior.
    shares = [outlier + 2 / np.repeat(curves.lengths, curves.lengths) for outlier in found.outliers]
    counts = np.array([curves.total(share) for share in shares])
    centres, spreads = np.array([moments(curves, share) for share in shares]).swapaxes(0, 1)
    return {
        NOISE: _DefaultPrior(np.log(found.noise[0]), _LOG_WIDTH, found.noise),
        SCATTER: _DefaultPrior(0, spread, found.scatter, np.sqrt(typical / curves.lengths)),
        FRACTION: _DefaultPrior(0.5, 1, (counts - 1) / (curves.lengths + 2)),
        MEAN: _DefaultPrior(mean, 2 * np.sqrt(variance), centres),
        LOG_VARIANCE: _DefaultPrior(np.log(4 * variance), _LOG_WIDTH, np.log(spreads + variance)),
    }


def _variances(job: Job, found: Modes) -> np.ndarray:
    """Each point's, as an inlier of the best mode."""
    return deviations(job.curves, found.noise[0], found.scatter[0]) ** 2
