"""Robust fits to start the chains from, one for each account of which points are the outliers.

Least squares on random subsets of a curve's points gives candidates, of which some hold no outlier.
Rounds of expectation-maximisation then refine each, and rank them.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxfit.batch.job import Job
from jaxfit.batch.map_curves import per_point
from jaxfit.batch.starts import first_starts, scattered_starts, with_solution
from jaxfit.batch.strategy import solve
from jaxfit.data.curves import Curves
from jaxfit.inference.fits import Fits

_CANDIDATES = 24
_MODES = 4
_ROUNDS = 3
_ITERATIONS = 15
_FRACTION = 0.15  # of outliers, as far as the search is concerned
_IGNORED = 1e12  # times sigma. A model that is not pointwise must still see the point.
_HOPELESS = 15  # how far below the best log density a mode cannot matter
_DISTINCT = 9  # the chi-squared between the curves of two different modes

_SCATTER_STEPS = 5


class Allowance(NamedTuple):
    """What the search may assume of each curve's noise. The arrays are ``(curves,)``."""

    outliers: bool
    least_noise: np.ndarray
    least_scatter: np.ndarray
    most_scatter: np.ndarray
    trusted: np.ndarray | None = None  # flat: points that cannot be outliers


class Found(NamedTuple):
    """A block of curves' modes, best first. A curve that has fewer repeats its best."""

    values: np.ndarray  # (modes, the model's parameters, curves)
    noise: np.ndarray  # (modes, curves): the factor on sigma
    scatter: np.ndarray  # (modes, curves)
    outliers: np.ndarray  # (modes, points): the probability that each is one
    errors: np.ndarray  # (the model's free parameters, curves), at the best
    score: np.ndarray  # (curves,): the log posterior density of the best

    def where(self, chosen: np.ndarray, other: "Found", curves: Curves) -> "Found":
        """These modes for the chosen curves, and the other's for the rest."""
        masks = Found(*[chosen] * len(self))._replace(outliers=np.repeat(chosen, curves.lengths))
        return Found(*map(np.where, masks, self, other))


class _Verdict(NamedTuple):
    """On ``(candidates, curves)``, or ``(candidates, points)`` where it says so."""

    score: np.ndarray
    noise: np.ndarray
    scatter: np.ndarray
    inlier: np.ndarray  # per point
    residual: np.ndarray  # per point
    deviation: np.ndarray  # per point: an inlier's standard deviation


def search(job: Job, plain: Fits, allowance: Allowance, log_prior: Callable) -> Found:
    """``job`` is ragged, with a sigma and no absent point. ``plain`` is its least-squares fit."""
    count = len(job.curves)
    many = job.take(np.tile(np.arange(count), _CANDIDATES))
    subsets = _weighted(many, _subsets(job))
    values, handicap = _starts(job, plain, subsets)

    verdict, weighted = None, subsets
    for _ in range(_ROUNDS + 1):
        values = with_solution(many, values, weighted.attempt(values, _ITERATIONS).solution)
        verdict = _judge(many, values, verdict, allowance)
        weighted = _reweighted(many, verdict.inlier, verdict.deviation)
    assert verdict is not None
    verdict = _Verdict(*(part.reshape(_CANDIDATES, -1) for part in verdict))
    values = values.reshape(len(values), _CANDIDATES, count)
    verdict = verdict._replace(score=verdict.score + log_prior(values) - handicap)
    chosen = _distinct(job.curves, verdict)

    curve, point = np.arange(count), np.arange(verdict.inlier.shape[1])
    by_point = np.repeat(chosen, job.curves.lengths, axis=1), point
    inlier, values = verdict.inlier[by_point], values[:, chosen, curve].swapaxes(0, 1)
    best = replace(_reweighted(job, inlier[0], verdict.deviation[by_point][0]), start=values[0])
    solution = solve(replace(best, options=replace(job.options, starts=None)))[0].solution
    score, noise, scatter = (part[chosen, curve] for part in verdict[:3])
    errors = np.sqrt(np.diagonal(solution.cov).T)
    return Found(values, noise, scatter, 1 - inlier, errors, score[0])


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
    """By turns the full fit, the model's guess from the subset, and a scattered start.

    The last kind has a handicap, so that a mirror image (of a width, say) does not win a tie.
    """
    size, count = plain.values.shape
    guesses = first_starts(subsets).reshape(-1, size, _CANDIDATES, count)
    scattered = scattered_starts(job, plain.values, plain.solution, _CANDIDATES // 3)
    starts = [
        (plain.values, guesses[turn // 3 % len(guesses), :, turn], scattered[turn // 3])[turn % 3]
        for turn in range(_CANDIDATES)
    ]
    return np.hstack(starts), 0.5 * (np.arange(_CANDIDATES)[:, None] % 3 == 2)


def _subsets(job: Job) -> np.ndarray:
    """Flat weights. The first subset is whole, and the others hold from P + 1 points up to half."""
    curves, smallest = job.curves, len(job.parameters.free) + 1
    kept = np.ones((_CANDIDATES, curves.offsets[-1]), bool)
    for length in np.unique(curves.lengths):
        # Curves of one length get the same subsets, so that none depends on its neighbours.
        random = np.random.default_rng([job.options.seed, length])
        ranks = random.permuted(np.tile(np.arange(length), (_CANDIDATES - 1, 1)), axis=1)
        sizes = np.geomspace(smallest, max(length / 2, smallest), _CANDIDATES - 1).round()
        alike = np.flatnonzero(curves.lengths == length)
        kept[1:, curves.points_of(alike)] = np.tile(ranks < sizes[:, None], len(alike))
    return np.where(kept.ravel(), 1, 1 / _IGNORED)


def _weighted(job: Job, weight: np.ndarray) -> Job:
    columns = job.curves.columns | {"sigma": job.curves.columns["sigma"] / weight}
    return replace(job, curves=replace(job.curves, columns=columns))


def _reweighted(job: Job, inlier: np.ndarray, deviation: np.ndarray) -> Job:
    weight = np.fmax(np.sqrt(inlier), 1 / _IGNORED) * job.curves.columns["sigma"] / deviation
    return replace(_weighted(job, weight), setup=job.setup.with_absolute(True))


def _judge(job: Job, values: np.ndarray, last: _Verdict | None, allowance: Allowance) -> _Verdict:
    """The mixture's log likelihood, with the outliers spread as all of the curve's y are."""
    curves = job.curves
    y, sigma, lengths = curves.columns["y"], curves.columns["sigma"], curves.lengths
    least_noise, *limits = (np.tile(limit, _CANDIDATES) for limit in allowance[1:4])
    residual = y - per_point(job.source, curves, values)
    noise, scatter = np.fmax(_noise(job, residual / sigma, last), least_noise), limits[0]
    if last is not None and (limits[0] < limits[1]).any():
        scatter = np.clip(_scatter(job, residual, last), *limits)

    deviation = deviations(curves, noise, scatter)
    near = -0.5 * (residual / deviation) ** 2 - np.log(deviation)
    density = near
    if allowance.outliers:
        mean, variance = (np.repeat(part, lengths) for part in moments(curves))
        variance += deviation**2
        far = -0.5 * ((y - mean) ** 2 / variance + np.log(variance))
        density = np.logaddexp(near, far + np.log(_FRACTION / (1 - _FRACTION)))
    if allowance.trusted is not None:
        density = np.where(np.tile(allowance.trusted, _CANDIDATES), near, density)
    inlier = np.nan_to_num(np.exp(near - density))
    return _Verdict(curves.total(density), noise, scatter, inlier, residual, deviation)


def _noise(job: Job, misfit: np.ndarray, last: _Verdict | None) -> np.ndarray:
    """The factor on sigma. An absolute sigma has one only at first, to forgive a rough start."""
    curves, size = job.curves, len(job.parameters.free)
    if job.noise.absolute and last is not None:
        return np.ones(len(curves))
    if last is None:
        noise = np.fmax(_trimmed_scale(curves, misfit, size), 1 if job.noise.absolute else 0)
    else:
        squares = curves.total(np.where(last.inlier > 0, last.inlier * misfit**2, 0))
        # The last estimate counts as two points, or a few points fitted exactly would take over.
        spare = np.maximum(curves.total(last.inlier) - size, 0)
        noise = np.sqrt((squares + 2 * last.noise**2) / (spare + 2))
    sizes = curves.columns["y"] / curves.columns["sigma"]
    rounding = 1e-12 * np.sqrt(curves.total(sizes**2) / curves.lengths)
    return np.fmax(np.where(np.isfinite(noise), noise, 1), np.where(rounding > 0, rounding, 1e-12))


def _scatter(job: Job, residual: np.ndarray, last: _Verdict) -> np.ndarray:
    """The inliers' likeliest scatter s, by Fisher scoring: Σ (r² − V) / V² = 0, V = σ² + s²."""
    curves, given = job.curves, job.curves.columns["sigma"] ** 2
    squares = np.where(last.inlier > 0, residual**2, 0)
    variance = curves.total(last.inlier * squares) / curves.total(last.inlier)
    for _ in range(_SCATTER_STEPS):
        weight = last.inlier / (given + np.repeat(variance, curves.lengths)) ** 2
        variance = np.fmax(curves.total(weight * (squares - given)) / curves.total(weight), 0)
    return np.sqrt(variance)


def _trimmed_scale(curves: Curves, misfit: np.ndarray, parameters: int) -> np.ndarray:
    """The median misfit as a standard deviation, less the points that a fit can pass through."""
    scale = np.empty(len(curves))
    for length in np.unique(curves.lengths):
        alike = np.flatnonzero(curves.lengths == length)
        rank = min((length + parameters) // 2, length - 1)
        sizes = abs(misfit[curves.points_of(alike)]).reshape(-1, length)
        scale[alike] = np.partition(sizes, rank, axis=1)[:, rank] / 0.6745
    return scale


def _distinct(curves: Curves, verdict: _Verdict) -> np.ndarray:
    """``(modes, curves)``: the numbers of the best candidates whose curves differ."""
    point = np.arange(verdict.residual.shape[1])
    score = np.where(np.isnan(verdict.score), -np.inf, verdict.score)
    score = np.where(score >= score.max(0) - _HOPELESS, score, -np.inf)
    chosen = [score.argmax(0)]
    while len(chosen) < _MODES:
        last = np.repeat(chosen[-1], curves.lengths), point
        apart = (verdict.residual - verdict.residual[last]) / verdict.deviation[last]
        distance = np.add.reduceat(apart**2, curves.offsets[:-1], axis=1)
        score = np.where(distance > _DISTINCT, score, -np.inf)
        chosen.append(np.where(score.max(0) > -np.inf, score.argmax(0), chosen[0]))
    return np.array(chosen)
