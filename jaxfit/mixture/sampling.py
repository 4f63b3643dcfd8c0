"""Samples a batch in blocks: cheaply at first, and with more care where the diagnostics fail."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit._backend import devices
from jaxfit.batch.job import Job
from jaxfit.batch.map_curves import map_curves, progress_bar
from jaxfit.batch.strategy import solve
from jaxfit.data.arrays import offsets_of
from jaxfit.data.curves import Curves
from jaxfit.inference.fits import Fits
from jaxfit.inference.refits import in_blocks
from jaxfit.mixture.chains import Chains
from jaxfit.mixture.density import Structure
from jaxfit.mixture.diagnostics import QUANTILES, Summary, summarize
from jaxfit.mixture.misfit import noise_to_keep
from jaxfit.mixture.priors import make_brief
from jaxfit.mixture.request import Request, Sampling
from jaxfit.mixture.runs import Readings, signal_runs
from jaxfit.mixture.sampler import Draws, Effort
from jaxfit.mixture.target import Brief
from jaxfit.mixture.variational import Variational
from jaxfit.status import Status

_MOST_R_HAT = 1.05
_LEAST_ESS = 50  # for each chain
_MOST_DIVERGENCES = 0.01  # as a share of the transitions
_SETTLED = Status.CONVERGED, Status.OVERCLIPPED  # which more effort would not change
_KEPT_BYTES = 2**30
_BLOCK_DRAWS = 2**21
_BLOCK_POINTS = 2**16

_QUICK, _CAREFUL = ("HMC", Effort(5, 1, 0.8)), ("HMC", Effort(6, 5, 0.88))
_PATIENT = "HMC", Effort(3, 30, 0.8)  # many jumps, for parts of a posterior that are far apart
_NUTS = "NUTS", Effort(0, 1, 0.95)
_LADDERS = {
    "auto": (_QUICK, _CAREFUL, _PATIENT, _NUTS),
    "hmc": (_QUICK, _CAREFUL, _PATIENT),
    "nuts": (("NUTS", Effort(0, 1, 0.85)), ("NUTS", Effort(0, 3, 0.95))),
    "svi": (("SVI", Effort(0, 1, 0.0)),),
}
SAMPLERS = "", "HMC", "NUTS", "SVI"


class Record(NamedTuple):
    """What sampling leaves. The arrays end in ``(curves,)``."""

    summary: Summary  # with an axis of all parameters first
    status: np.ndarray
    divergences: np.ndarray
    sampler: np.ndarray  # an index into SAMPLERS
    n_outliers: np.ndarray


class Sampled(NamedTuple):
    record: Record
    draws: np.ndarray | None  # (free parameters, curves, chains, draws)
    outlier_probability: np.ndarray  # flat, and NaN where a point was left out
    in_run: np.ndarray  # flat, over the points that were not: outliers that carry the signal


def sample(request: Request, sampling: Sampling, first: int) -> tuple[Fits, Sampled]:
    """The least-squares fit and the posteriors. ``first`` numbers the first curve's randomness."""
    present = request.job.curves.present()
    job = _bare(request.job, present)
    plain, lengths = Fits.of(request.job, *solve(job)), job.curves.lengths
    found = _blank(request, plain, sampling, lengths.sum())
    # Longest first, so that a chunk's curves are alike.
    rows = np.flatnonzero(found.record.status == Status.MAX_ITERATIONS)
    rows = rows[np.argsort(-lengths[rows], kind="stable")]
    _climb(request, job, plain, sampling, first, rows, found)
    # A linear model would follow a run by tilting as a whole, which is what outliers make it do.
    if request.open_noise and not job.setup.linear:
        rows = rows[found.record.status[rows] == Status.OVERCLIPPED]
        request, rows = _allow_for_runs(request, job, plain, sampling, rows, found.in_run)
        found.record.summary.ess[:, rows] = np.nan  # so that any new result replaces the old
        _climb(request, job, plain, sampling, first, rows, found)
    everywhere = np.full(len(present), np.nan)
    everywhere[present] = found.outlier_probability
    return plain, found._replace(outlier_probability=everywhere)


def _climb(
    request: Request,
    job: Job,
    plain: Fits,
    sampling: Sampling,
    first: int,
    pending: np.ndarray,
    found: Sampled,
) -> None:
    """Sample the ``pending`` curves into ``found``, with more effort for as long as they fail."""
    lengths = job.curves.lengths
    for rung, (algorithm, effort) in enumerate(_LADDERS[sampling.method]):
        shape = request.structure, sampling.chains, sampling.draws
        kernel = Variational(*shape) if algorithm == "SVI" else Chains(*shape, algorithm)
        seed = np.random.SeedSequence([job.options.seed, rung]).generate_state(2)
        common = request.priors, seed, Effort(*map(np.asarray, effort))
        with progress_bar(job.options.progress and len(pending) > 0, len(pending)) as advance:
            for rows in _blocks(pending, lengths, sampling):
                part = job.take(rows)
                brief = make_brief(request, part, _flat(plain, rows), rows)
                chunk = brief.chunk(lengths[rows], first + rows)
                drawn = map_curves(kernel, job.source, part.curves, chunk, common, None, advance)
                new = _assess(*drawn, part, brief, request.structure, effort.thinning)
                new.record.sampler[:] = SAMPLERS.index(algorithm)
                _keep_better(found, job.curves, new, part.curves, rows)
        pending = pending[~np.isin(found.record.status[pending], _SETTLED)]


def _allow_for_runs(
    request: Request, job: Job, plain: Fits, sampling: Sampling, rows: np.ndarray, run: np.ndarray
) -> tuple[Request, np.ndarray]:
    """The request with at least the noise that keeps each curve's run, and the curves that can."""
    low, own = np.array(request.low), request.structure.own
    for block in _blocks(rows, job.curves.lengths, sampling):
        part, trusted = job.take(block), run[job.curves.points_of(block)]
        with np.errstate(all="ignore"):
            low[own, block] = noise_to_keep(request, part, _flat(plain, block), block, trusted)
    return replace(request, low=low), rows[low[own, rows] > 0]


def _bare(job: Job, present: np.ndarray) -> Job:
    """The job as a ragged one with a sigma, and without the points that are left out."""
    flat = job.curves.flat()
    columns = {"x": flat["x"], "y": flat["y"], "sigma": flat.get("sigma", np.ones(len(present)))}
    columns = jax.tree.map(lambda column: column[present].astype(float, copy=False), columns)
    lengths = job.curves.total(present).astype(int)
    return replace(job, curves=Curves(columns, lengths.shape, offsets_of(lengths)))


def _flat(plain: Fits, rows: np.ndarray) -> Fits:
    return replace(plain, shape=plain.solution.status.shape, snapshot=None)[rows]


def _blank(request: Request, plain: Fits, sampling: Sampling, points: int) -> Sampled:
    """Room for the results. Curves that least squares could not begin on keep its status."""
    structure, status = request.structure, plain.solution.status.astype(np.int8)
    status[(request.low > request.high)[list(structure.free)].any(0)] = Status.BAD_DATA
    status[status < Status.NONFINITE] = Status.MAX_ITERATIONS
    size, count = len(structure.names), len(status)
    summary = Summary(
        np.full((size, len(QUANTILES), count), np.nan), *np.full((3, size, count), np.nan)
    )
    divergences, sampler = np.zeros((2, count), int)
    record = Record(summary, status, divergences, sampler, np.full(count, np.nan))
    shape = len(structure.free), count, sampling.chains, sampling.draws
    keep = sampling.keep_samples
    if keep is None:
        keep = 8 * prod(shape) <= _KEPT_BYTES
    draws = np.full(shape, np.nan) if keep else None
    return Sampled(record, draws, np.full(points, np.nan), np.zeros(points, bool))


def _blocks(rows: np.ndarray, lengths: np.ndarray, sampling: Sampling) -> list[np.ndarray]:
    """As many curves at a time as keep their draws, and their search, in bounded memory."""
    room = 8 if devices.machine().accelerated else 1
    cost = np.maximum(
        sampling.chains * sampling.draws / _BLOCK_DRAWS, lengths[rows] / _BLOCK_POINTS
    )
    return in_blocks(rows, cost, room)


def _assess(
    draws: Draws, probability: Any, job: Job, brief: Brief, structure: Structure, thinning: int
) -> Sampled:
    curves, free = job.curves, structure.free
    values = np.ascontiguousarray(np.moveaxis(draws.values, -1, 1))
    summarize_each = partial(summarize, correlated=draws.efficiency is None)
    with ThreadPoolExecutor(4) as pool:
        summaries = dict(zip(free, pool.map(summarize_each, values), strict=True))
    _, count, chains, length = values.shape
    nothing = np.full(count, np.nan)
    rows = [
        summaries.get(index)
        or Summary(np.tile(value, (len(QUANTILES), 1)), 0 * value, nothing, nothing)
        for index, value in enumerate(brief.modes[0])
    ]
    summary = Summary(*map(np.array, zip(*rows, strict=True)))
    least_ess = min(_LEAST_ESS, length / 5) * chains
    if draws.efficiency is not None:
        summary.ess[list(free)] = draws.efficiency * chains * length
    held = brief.low == brief.high  # at one value, which is then known exactly
    summary.r_hat[held], summary.ess[held] = 1, np.inf
    mixed = (summary.r_hat < _MOST_R_HAT) & (summary.ess >= least_ess)
    status = np.where(mixed[list(free)].all(0), Status.CONVERGED, Status.MAX_ITERATIONS)
    status[draws.divergences > _MOST_DIVERGENCES * chains * length * thinning] = Status.STALLED
    in_run = signal_runs(curves, Readings.of(job, structure, brief.modes[0], values, probability))
    status[curves.total(in_run) > 0] = Status.OVERCLIPPED
    record = Record(summary, status, draws.divergences, 0 * status, curves.total(probability))
    return Sampled(record, values, probability, in_run)


def _keep_better(
    found: Sampled, curves: Curves, new: Sampled, part: Curves, rows: np.ndarray
) -> None:
    """Store a block's results, except those that are worse than an earlier failure."""
    old_ess, new_ess = (
        np.fmin.reduce(e) for e in (found.record.summary.ess[:, rows], new.record.summary.ess)
    )
    better = np.flatnonzero(np.isin(new.record.status, _SETTLED) | ~(old_ess > new_ess))
    rows = rows[better]
    for old, fresh in zip(jax.tree.leaves(found.record), jax.tree.leaves(new.record), strict=True):
        old[..., rows] = fresh[..., better]
    into, out_of = curves.points_of(rows), part.points_of(better)
    found.outlier_probability[into] = new.outlier_probability[out_of]
    found.in_run[into] = new.in_run[out_of]
    if found.draws is not None and new.draws is not None:
        found.draws[:, rows] = new.draws[:, better]
