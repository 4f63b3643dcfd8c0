"""Robust fits to start the chains from, one for each account of which points are the outliers.

Least squares on random subsets of a curve's points gives candidates, of which some hold no outlier.
Rounds of expectation-maximisation (EM) then refine each, and rank them. Every fit includes the
priors and the limits, so the candidates end near modes of the posterior.

The jobs here are ragged, with a sigma and no absent point. Values for each point are flat.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import log_ndtr, ndtri

from jaxfit.batch.job import Job, Outcome
from jaxfit.batch.map_curves import per_point
from jaxfit.batch.source import Source
from jaxfit.batch.starts import first_starts, scattered_starts, with_solution
from jaxfit.batch.strategy import solve
from jaxfit.data.curves import Curves
from jaxfit.inference.fits import Fits
from jaxfit.mixture.specification import Specification
from jaxfit.noise.censored import side_of

_CANDIDATES = 24
_MODES = 4
_ROUNDS = 3  # of EM
_ITERATIONS = 15  # of least squares in a round
_SCATTER_STEPS = 5
_FRACTION = 0.15  # of outliers, as far as the search is concerned
_IGNORED = 1e12  # times sigma. A model that is not pointwise must still see the point.
_HANDICAP = 0.5  # on a random start's log density, so that a mirror image does not win a tie
_HOPELESS = 15  # how far below the best log density a mode cannot matter
_DISTINCT = 9  # the chi-squared between the curves of two different modes
_OUT_OF_SUPPORT = -50  # stands for the log of a prior density of zero
_MEDIAN_OF_HALF_NORMAL = 0.6745


class NoiseRange(NamedTuple):
    """What the search may assume of each curve's noise."""

    outliers: bool  # whether there are any
    least_noise: np.ndarray  # (curves,): the factor on sigma
    least_scatter: np.ndarray  # (curves,)
    most_scatter: np.ndarray  # (curves,)
    trusted: np.ndarray | None = None  # for each point, whether it cannot be an outlier


class Modes(NamedTuple):
    """A block of curves' modes, best first. A curve that has fewer repeats its best."""

    values: np.ndarray  # (modes, the model's parameters, curves)
    noise: np.ndarray  # (modes, curves): the factor on sigma
    scatter: np.ndarray  # (modes, curves)
    outliers: np.ndarray  # (modes, points): the probability that each is one
    errors: np.ndarray  # (the model's free parameters, curves), at the best
    score: np.ndarray  # (curves,): the log posterior density of the best

    def where(self, chosen: np.ndarray, other: "Modes", curves: Curves) -> "Modes":
        """These modes for the chosen curves, and the other's for the rest."""
        masks = Modes(*[chosen] * len(self))._replace(outliers=np.repeat(chosen, curves.lengths))
        return Modes(*map(np.where, masks, self, other, strict=False))


class _Expectation(NamedTuple):
    """The E step of EM, with the noise that it assumed."""

    score: np.ndarray  # for each candidate, its log likelihood
    noise: np.ndarray  # for each candidate, the factor on sigma
    scatter: np.ndarray  # for each candidate
    inlier: np.ndarray  # for each point, the probability that it is one
    residual: np.ndarray  # for each point; zero for a limit that the model keeps to
    deviation: np.ndarray  # for each point, its standard deviation as an inlier


def least_squares(job: Job) -> tuple[Outcome, np.ndarray]:
    """As ``solve``. Priors and limits need the size of the noise, so an unknown one is iterated."""
    if job.noise.absolute or (job.noise.quadratic and not job.parameters.priors):
        return solve(job)
    curves, sigma = job.curves, job.curves.columns["sigma"]
    misfit = curves.columns["y"] - np.repeat(moments(curves, sigma**-2)[0], curves.lengths)
    for _ in range(_ROUNDS):
        noise = np.sqrt(curves.total((misfit / sigma) ** 2) / curves.lengths)
        noise = _above_rounding(curves, noise)
        outcome, start = solve(_weighted(job, np.repeat(1 / noise, curves.lengths)))
        misfit = residuals(job, with_solution(job, start, outcome.solution))
    return outcome, start


def find_modes(specification: Specification, plain: Fits, allowed: NoiseRange) -> Modes:
    """``plain`` is the least-squares fit of the specification's curves."""
    job = specification.job
    count, lengths = len(job.curves), job.curves.lengths
    many, weights = job.take(np.tile(np.arange(count), _CANDIDATES)), _subsets(job)
    if not job.noise.absolute:
        noise = _noise(job, residuals(job, plain.values), None)
        weights = weights / np.tile(np.repeat(noise, lengths), _CANDIDATES)
    step, weighted = None, _weighted(many, weights)
    values, handicap = _starts(job, plain, weighted)

    for _ in range(_ROUNDS + 1):
        values = with_solution(many, values, weighted.attempt(values, _ITERATIONS).solution)
        step = _expectation(many, values, step, allowed)
        weighted = _reweighted(many, step.inlier, step.deviation)
    assert step is not None
    step = _Expectation(*(part.reshape(_CANDIDATES, -1) for part in step))
    values = values.reshape(len(values), _CANDIDATES, count)
    step = step._replace(score=step.score + _log_prior(specification, values) - handicap)
    chosen = _distinct(job.curves, step)

    curve, point = np.arange(count), np.arange(step.inlier.shape[1])
    by_point = np.repeat(chosen, lengths, axis=1), point
    inlier, values = step.inlier[by_point], values[:, chosen, curve].swapaxes(0, 1)
    best = replace(_reweighted(job, inlier[0], step.deviation[by_point][0]), start=values[0])
    solution = solve(replace(best, options=replace(job.options, starts=None)))[0].solution
    score, noise, scatter = (part[chosen, curve] for part in step[:3])
    errors = np.sqrt(np.diagonal(solution.cov).T)
    return Modes(values, noise, scatter, 1 - inlier, errors, score[0])


def sides(curves: Curves) -> np.ndarray:
    """For each point: 1 for an upper limit, −1 for a lower one, and 0 for a measurement."""
    return np.broadcast_to(side_of(curves.columns), curves.columns["y"].shape)


def residuals(job: Job, values: np.ndarray) -> np.ndarray:
    """y minus the model, which is zero for a limit that the model keeps to."""
    residual = job.curves.columns["y"] - per_point(job.source, job.curves, values)
    return np.where(sides(job.curves) * residual > 0, 0, residual)


def drawn_curves(source: Source, curves: Curves, values: np.ndarray) -> np.ndarray:
    """The model as ``(draws, points)``, for ``(parameters, curves, draws)`` values."""
    size, count, draws = values.shape
    copies = curves.take(np.tile(np.arange(count), draws))
    return per_point(source, copies, values.mT.reshape(size, -1)).reshape(draws, -1)


def deviations(curves: Curves, noise: Any = 1.0, scatter: Any = 0.0) -> np.ndarray:
    """Each point's standard deviation as an inlier, from each curve's noise and scatter."""
    noise, scatter = (
        np.repeat(np.broadcast_to(a, len(curves)), curves.lengths) for a in (noise, scatter)
    )
    return np.hypot(noise * curves.columns["sigma"], scatter)


def moments(curves: Curves, weight: np.ndarray | float = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean and variance of each curve's y."""
    y = curves.columns["y"]
    total = curves.total(weight + 0 * y)
    mean = curves.total(weight * y) / total
    return mean, curves.total(weight * (y - np.repeat(mean, curves.lengths)) ** 2) / total


def _starts(job: Job, plain: Fits, subsets: Job) -> tuple[np.ndarray, np.ndarray]:
    """The candidates' starts, ``(parameters, candidates · curves)``, and their handicaps.

    By turns they are the full fit, the model's guess from the subset, and a random start.
    """
    size, count = plain.values.shape
    guesses = first_starts(subsets).reshape(-1, size, _CANDIDATES, count)
    scattered = _random_starts(job, plain, _CANDIDATES // 3)
    starts = [
        (plain.values, guesses[turn // 3 % len(guesses), :, turn], scattered[turn // 3])[turn % 3]
        for turn in range(_CANDIDATES)
    ]
    return np.hstack(starts), _HANDICAP * (np.arange(_CANDIDATES)[:, None] % 3 == 2)


def _random_starts(job: Job, plain: Fits, count: int) -> np.ndarray:
    """``(count, parameters, curves)``: drawn from the priors, or else around the full fit."""
    starts = np.array(scattered_starts(job, plain.values, plain.solution, count))
    if not job.parameters.priors:
        return starts
    strata = np.tile((np.arange(count) + 0.5) / count, (len(job.names), 1))
    deviates = ndtri(np.random.default_rng(job.options.seed).permuted(strata, axis=1).T)
    drawn = job.inputs["prior_mean"] + deviates[..., None] / job.inputs["prior_weight"]
    drawn = np.where(job.parameters.mask(job.parameters.log_priors), np.exp(drawn), drawn)
    # A prior can be so wide that its draws are worse than no guess, so half keep the other kind.
    return np.where(np.isfinite(drawn) & (np.arange(count) % 2 == 0)[:, None, None], drawn, starts)


def _subsets(job: Job) -> np.ndarray:
    """Flat weights. The first subset is whole, and the others hold from P + 1 points up to half.

    Limits say too little to count towards that, so each is kept with the same probability.
    """
    curves, smallest = job.curves, len(job.parameters.free) + 1
    measured = sides(curves) == 0
    counts = curves.total(measured).astype(int)
    kept = np.ones((_CANDIDATES, curves.offsets[-1]), bool)
    for length, count in np.unique(np.c_[curves.lengths, counts], axis=0):
        # Curves of one length get the same subsets, so that none depends on its neighbours.
        random = np.random.default_rng([job.options.seed, length])
        ranks = random.permuted(np.tile(np.arange(count), (_CANDIDATES - 1, 1)), axis=1)
        sizes = np.geomspace(smallest, max(count / 2, smallest), _CANDIDATES - 1).round()[:, None]
        limits = random.uniform(size=(_CANDIDATES - 1, length - count)) < sizes / max(count, 1)
        alike = np.flatnonzero((curves.lengths == length) & (counts == count))
        points = curves.points_of(alike)
        kept[1:, points[measured[points]]] = np.tile(ranks < sizes, len(alike))
        kept[1:, points[~measured[points]]] = np.tile(limits, len(alike))
    return np.where(kept.ravel(), 1, 1 / _IGNORED)


def _weighted(job: Job, weight: np.ndarray) -> Job:
    columns = job.curves.columns | {"sigma": job.curves.columns["sigma"] / weight}
    return replace(job, curves=replace(job.curves, columns=columns))


def _reweighted(job: Job, inlier: np.ndarray, deviation: np.ndarray) -> Job:
    """The job whose solution is the M step of EM."""
    weight = np.fmax(np.sqrt(inlier), 1 / _IGNORED) * job.curves.columns["sigma"] / deviation
    return replace(_weighted(job, weight), setup=job.setup.with_absolute(True))


def _expectation(
    job: Job, values: np.ndarray, last: _Expectation | None, allowed: NoiseRange
) -> _Expectation:
    """The mixture's likelihood, with the outliers spread as all of the curve's y are."""
    curves, side = job.curves, sides(job.curves)
    y, lengths = curves.columns["y"], curves.lengths
    least_noise, *limits = (np.tile(limit, _CANDIDATES) for limit in allowed[1:4])
    miss = y - per_point(job.source, curves, values)
    residual = np.where(side * miss > 0, 0, miss)
    noise, scatter = np.fmax(_noise(job, residual, last), least_noise), limits[0]
    if last is not None and (limits[0] < limits[1]).any():
        scatter = np.clip(_scatter(job, residual, last), *limits)

    deviation = deviations(curves, noise, scatter)
    density = near = _log_likelihood(miss, deviation, side)
    if allowed.outliers:
        mean, variance = (np.repeat(part, lengths) for part in moments(curves))
        far = _log_likelihood(y - mean, np.sqrt(variance + deviation**2), side)
        density = np.logaddexp(near, far + np.log(_FRACTION / (1 - _FRACTION)))
    if allowed.trusted is not None:
        density = np.where(np.tile(allowed.trusted, _CANDIDATES), near, density)
    inlier = np.nan_to_num(np.exp(near - density))
    return _Expectation(curves.total(density), noise, scatter, inlier, residual, deviation)


def _log_likelihood(miss: np.ndarray, deviation: np.ndarray, side: np.ndarray) -> np.ndarray:
    """Each point's under a normal distribution, less a constant."""
    z, limit = miss / deviation, side != 0
    found = -0.5 * z**2 - np.log(deviation)
    found[limit] = log_ndtr(side[limit] * z[limit])
    return found


def _log_prior(specification: Specification, values: np.ndarray) -> np.ndarray:
    """``(candidates, curves)``: that of the user's priors on the model's parameters."""
    table, own = specification.table, len(values)
    mean, width, logged = (part[:own, None] for part in (table.mean, table.width, table.logged))
    z = (np.where(logged, np.log(values), values) - mean) / width
    terms = np.where(np.isnan(mean), 0, -0.5 * z**2)
    for index in table.others.keys() & range(own):
        with jax.enable_x64(True):
            terms[index] = _log_prob(table.others[index], values[index])
    return terms.sum(0)


@jax.jit
def _log_prob(prior: Any, values: jax.Array) -> jax.Array:
    # A candidate can sit on the edge of the support, where the density is zero or infinite.
    found = jax.vmap(lambda each, column: each.log_prob(column), -1, -1)(prior, values)
    return jnp.nan_to_num(found, nan=_OUT_OF_SUPPORT, neginf=_OUT_OF_SUPPORT, posinf=0)


def _telling(curves: Curves, residual: np.ndarray) -> np.ndarray:
    """The points that tell of the noise: measurements, and the limits that the model breaks."""
    return (sides(curves) == 0) | (residual != 0)


def _noise(job: Job, residual: np.ndarray, last: _Expectation | None) -> np.ndarray:
    """The factor on sigma. An absolute sigma has one only at first, to forgive a rough start."""
    curves, size = job.curves, len(job.parameters.free)
    if job.noise.absolute and last is not None:
        return np.ones(len(curves))
    misfit, telling = residual / curves.columns["sigma"], _telling(curves, residual)
    if last is None:
        noise = _trimmed_scale(curves, misfit, telling, size)
        return _above_rounding(curves, np.fmax(noise, 1 if job.noise.absolute else 0))
    squares = curves.total(np.where(last.inlier > 0, last.inlier * misfit**2, 0))
    # The last estimate counts as two points, or a few points fitted exactly would take over.
    spare = np.maximum(curves.total(last.inlier * telling) - size, 0)
    return _above_rounding(curves, np.sqrt((squares + 2 * last.noise**2) / (spare + 2)))


def _above_rounding(curves: Curves, noise: np.ndarray) -> np.ndarray:
    """A noise that can be divided by: 1 if it is unknown, and never lost in the rounding of y."""
    sizes = curves.columns["y"] / curves.columns["sigma"]
    rounding = 1e-12 * np.sqrt(curves.total(sizes**2) / curves.lengths)
    rounding = np.where((rounding > 0) & (rounding < np.inf), rounding, 1e-12)
    return np.fmax(np.where(np.isfinite(noise), noise, 1), rounding)


def _scatter(job: Job, residual: np.ndarray, last: _Expectation) -> np.ndarray:
    """The inliers' likeliest scatter s, by Fisher scoring: Σ (r² − V) / V² = 0, V = σ² + s²."""
    curves, given = job.curves, job.curves.columns["sigma"] ** 2
    inlier = last.inlier * _telling(curves, residual)
    squares = np.where(inlier > 0, residual**2, 0)
    variance = curves.total(inlier * squares) / curves.total(inlier)
    for _ in range(_SCATTER_STEPS):
        weight = inlier / (given + np.repeat(variance, curves.lengths)) ** 2
        variance = np.fmax(curves.total(weight * (squares - given)) / curves.total(weight), 0)
    return np.sqrt(variance)


def _trimmed_scale(
    curves: Curves, misfit: np.ndarray, counted: np.ndarray, parameters: int
) -> np.ndarray:
    """The median misfit as a standard deviation, less the points that a fit can pass through."""
    scale, counts = np.empty(len(curves)), curves.total(counted).astype(int)
    ranks = np.minimum((counts + parameters) // 2, counts - 1)
    sizes = np.where(counted, abs(misfit), np.nan)
    for length in np.unique(curves.lengths):
        alike = np.flatnonzero(curves.lengths == length)
        ordered = np.sort(sizes[curves.points_of(alike)].reshape(-1, length))
        scale[alike] = ordered[np.arange(len(alike)), ranks[alike]] / _MEDIAN_OF_HALF_NORMAL
    return scale


def _distinct(curves: Curves, step: _Expectation) -> np.ndarray:
    """``(modes, curves)``: the numbers of the best candidates whose curves differ."""
    point = np.arange(step.residual.shape[1])
    score = np.where(np.isnan(step.score), -np.inf, step.score)
    score = np.where(score >= score.max(0) - _HOPELESS, score, -np.inf)
    chosen = [score.argmax(0)]
    while len(chosen) < _MODES:
        last = np.repeat(chosen[-1], curves.lengths), point
        apart = (step.residual - step.residual[last]) / step.deviation[last]
        distance = np.add.reduceat(apart**2, curves.offsets[:-1], axis=1)
        score = np.where(distance > _DISTINCT, score, -np.inf)
        chosen.append(np.where(score.max(0) > -np.inf, score.argmax(0), chosen[0]))
    return np.array(chosen)
