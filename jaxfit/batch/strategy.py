"""Which minimisations are run, so that easy curves are quick and hard ones are right.

Every curve gets the fast solver from its best start. Those that this leaves in doubt get the
model's other starts or, if it has none, a cautious run from the same one. A fit that misses the
signal gets scattered starts too. The best of these is then finished by the QR solver, if it is
still in doubt. Large errors in x get a wider search.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxfit._backend import devices
from jaxfit._backend.devices import share
from jaxfit.batch import branches
from jaxfit.batch.job import Job, Outcome, join_labels, subset
from jaxfit.batch.packing import length_classes
from jaxfit.batch.resident import resident
from jaxfit.batch.starts import (
    first_starts,
    guessed,
    guessing,
    has_coarse_grid,
    nearly_settled,
    scattered_starts,
    with_solution,
)
from jaxfit.solver.covariance import Solution
from jaxfit.solver.fit import FAST_ITERATIONS
from jaxfit.status import Status

_CROWD = 256  # curves in a group, among which some will always be slow
_WELL_MEASURED = 0.15  # a relative error below which other starts find nothing better
_RESCUES = 16  # scattered starts for a curve whose guess was led astray

_CATALOG = 500  # among this many curves, some nearly always need the QR solver
_seen: set[int] = set()


def solve(job: Job, progress: Callable[[int], Any] | None = None) -> tuple[Outcome, np.ndarray]:
    """The outcome for every curve, and the values of all parameters, fixed ones included."""
    if job.source.pointwise and len(job.curves):
        return _solve(job, progress)
    if not len(job.curves):
        outcome, values = solve(_one_empty_curve(job))
        return outcome.take(np.arange(0)), values[:, :0]
    # A model that is not pointwise would see the points that are left out, so they are deleted.
    present = job.curves.present()
    if present.all():
        return _solve(job, progress)
    outcome, values = _solve(replace(job, curves=job.curves.only(present)), progress)
    if outcome.kept is not None:
        present[present] = outcome.kept
        outcome = outcome._replace(kept=present)
    return outcome._replace(lengths=job.curves.lengths), values


def _solve(job: Job, progress: Callable[[int], Any] | None) -> tuple[Outcome, np.ndarray]:
    with resident(job.curves, job.groups):
        return _search(job, progress)


def _search(job: Job, progress: Callable[[int], Any] | None) -> tuple[Outcome, np.ndarray]:
    compile_ahead(job)
    coarse, limit = has_coarse_grid(job), job.options.max_iter
    starts = first_starts(job, coarse)
    fast = min(limit, FAST_ITERATIONS)
    if job.groups is not None and not job.setup.linear and np.bincount(job.groups).max() > _CROWD:
        starts = nearly_settled(job, starts[0], fast)[None]
    best = job.attempt(starts[0], fast, groups=job.groups, progress=progress)
    solution = best.solution

    several = coarse or len(starts) > 1
    if several and len(rows := _rows(job, ~_well_measured(job, solution))):
        others = guessed(job, job.start[:, rows], rows) if coarse else starts[1:, :, rows]
        _try(job, best, others, rows, fast)
        if job.groups is None and len(rows := rows[_misses_the_signal(solution, rows)]):
            start, so_far = starts[0][:, rows], best.take(rows).solution
            _try(job, best, scattered_starts(job.take(rows), start, so_far, _RESCUES), rows, fast)
    if (job.options.starts or 1) > 1 and not job.setup.linear:
        further = scattered_starts(job, starts[0], solution, (job.options.starts or 1) - 1)
        _try(job, best, further, np.arange(len(job.curves)), fast)

    spent = (solution.status == Status.MAX_ITERATIONS) & (fast == limit)
    if not several and not job.setup.linear and solution.status.any():
        failed = np.isin(
            solution.status, (Status.UNDETERMINED, Status.MAX_ITERATIONS, Status.STALLED)
        )
        rows = _rows(job, failed & (solution.doubtful > 0) & ~spent)
        _try(job, best, starts[..., rows], rows, fast, cautious=True)

    _finish(job, best, starts[0], ~spent)
    if branches.has_errors_in_x(job):
        before = solution.params.copy()
        rows = _rows(job, branches.ambiguous(job, solution))
        # The fast solver cannot tell the minima of an ill-conditioned curve apart.
        qr = solution.doubtful[rows] > 0
        _search_branches(job, best, starts[0], rows[~qr], qr=False)
        _search_branches(job, best, starts[0], rows[qr], qr=True)
        spent = (solution.status == Status.MAX_ITERATIONS) & (fast == limit)
        _finish(job, best, starts[0], (solution.params != before).any(0) & ~spent)
    return best, starts[0]


def _finish(job: Job, best: Outcome, start: np.ndarray, eligible: np.ndarray) -> None:
    """Hand the ``eligible`` curves that are in doubt to the QR solver."""
    rows, limit = _rows(job, (best.solution.doubtful > 0) & eligible), job.options.max_iter
    if len(rows):
        so_far = best.take(rows).solution
        onward = with_solution(job, start[:, rows], so_far)
        left = limit - FAST_ITERATIONS if limit > FAST_ITERATIONS else limit
        again = job.attempt(onward, left, rows, subset(job.groups, rows), True)
        again.solution.iterations[:] += so_far.iterations
        best.update(rows, again)


def _search_branches(
    job: Job, best: Outcome, start: np.ndarray, rows: np.ndarray, qr: bool
) -> None:
    """Try further starts in rounds. A curve stays in while they keep ending at other minima."""
    max_iter = min(job.options.max_iter, FAST_ITERATIONS)
    for round_ in range(branches.ROUNDS):
        if not len(rows):
            return
        so_far, rivalled = best.take(rows).solution, np.zeros(len(job.curves), bool)
        starts = branches.starts(job, rows, start[:, rows], so_far, round_, qr)
        rivalled[rows] = _try(job, best, starts, rows, max_iter, qr=qr)
        rows = _rows(job, rivalled)


def _try(
    job: Job,
    best: Outcome,
    starts: Sequence[np.ndarray] | np.ndarray,
    rows: np.ndarray,
    max_iter: int,
    qr: bool = False,
    cautious: bool = False,
) -> np.ndarray:
    """Fit the curves at ``rows`` from each start, and keep whatever improves on ``best``.

    With errors in x, tells for each whether some start ended at a rival minimum.
    """
    rivalled = np.zeros(len(rows), bool)
    if not len(rows):
        return rivalled
    groups, at_once = subset(job.groups, rows), max(1, 2**14 // len(rows))
    for begin in range(0, len(starts), at_once):
        batch = list(starts[begin : begin + at_once])
        labels = join_labels([groups] * len(batch))
        found = job.attempt(
            np.hstack(batch), max_iter, np.tile(rows, len(batch)), labels, qr, cautious
        )
        for offset in range(0, len(batch) * len(rows), len(rows)):
            rival = found.take(offset + np.arange(len(rows)))
            holder = best.take(rows).solution
            wins = np.flatnonzero(_beats(job, rival.solution, holder, groups))
            if "x_sigma" in job.curves.columns:
                rivalled |= branches.are_rivals(rival.solution, holder)
            best.update(rows[wins], rival.take(wins))
    return rivalled


def _beats(job: Job, new: Solution, old: Solution, groups: np.ndarray | None) -> np.ndarray:
    """A lower score wins. Between two that are the same minimum, the better status does."""

    def pooled(values: np.ndarray) -> np.ndarray:
        return values if groups is None else np.bincount(groups, np.nan_to_num(values))[groups]

    with np.errstate(all="ignore"):
        new_score, old_score = (pooled(_score(job, solution)) for solution in (new, old))
        new_fitted, old_fitted = (pooled(1.0 * ~np.isnan(s.cost)) for s in (new, old))
        tie = np.abs(new_score - old_score) <= 1e-8 * np.abs(old_score)
    better = np.where(tie, pooled(new.status) < pooled(old.status), new_score < old_score)
    return np.where(new_fitted == old_fitted, better, new_fitted > old_fitted)


def _score(job: Job, solution: Solution) -> np.ndarray:
    if not job.setup.clip:
        return job.noise.score(solution)
    # A clipped point costs what it would have at the threshold.
    penalty = job.options.clip.k**2 * solution.n_clipped
    if job.noise.absolute:
        return solution.cost + penalty
    return (
        solution.cost
        / solution.n_points
        * np.exp(penalty / (solution.n_points + solution.n_clipped))
    )


def _well_measured(job: Job, solution: Solution) -> np.ndarray:
    """Curves that leave no room for another minimum: a tight, unbounded fit of every point."""
    parameters = job.parameters
    shapes = np.flatnonzero(np.isin(parameters.free, parameters.logarithmic + parameters.scales))
    with np.errstate(all="ignore"):
        # Where the model fits badly the errors mean little, so they are widened to match.
        excess = np.fmax(solution.chi2 / (solution.dof * solution.dispersion), 1)
        variance = solution.cov[shapes, shapes] * excess / solution.params[shapes] ** 2
    tight = (variance < _WELL_MEASURED**2).all(0) & ~solution.at_bound.any(0)
    settled = tight & (solution.status == Status.CONVERGED) & (solution.n_clipped == 0)
    return settled | (solution.status >= Status.TOO_FEW_POINTS)


def _misses_the_signal(solution: Solution, rows: np.ndarray) -> np.ndarray:
    """Which of these curves vary far beyond their known errors, in a way that the fit misses.

    A stray point far from the rest can lead every node of a guess astray.
    """
    chi2, dof = solution.chi2[rows], solution.dof[rows]
    with np.errstate(all="ignore"):
        poor = chi2 > 3 * (dof + 1) * solution.dispersion[rows]
    return poor & (chi2 > solution.flat_cost[rows] / 2)


def _rows(job: Job, flags: np.ndarray) -> np.ndarray:
    """The flagged curves, with the others of their groups."""
    if job.groups is not None:
        flags = np.bincount(job.groups, flags)[job.groups] > 0
    return np.flatnonzero(flags)


def _one_empty_curve(job: Job) -> Job:
    """A stand-in for an empty batch, whose outcome has the right fields."""
    lead = 2 if job.curves.dense else 1
    curves = job.curves.map(lambda a: np.full((1, 1, *a.shape[lead:]), np.nan))
    blank = np.full((len(job.names), 1), np.nan)
    return replace(
        job,
        curves=replace(curves, shape=(1,), ragged_offsets=None),
        start=blank,
        low=blank,
        high=blank,
        inputs=dict.fromkeys(job.inputs, blank),
        groups=None if job.groups is None else np.zeros(1, int),
    )


def compile_ahead(job: Job) -> None:
    """Where a guess comes before the fit, run each program once on one curve, all at once."""
    guess = guessing(job)
    if guess is None or job.groups is not None or not job.source.pointwise:
        return
    machine = devices.machine()
    if machine.accelerated or devices.cores() == 1:  # on a GPU one curve has a program of its own
        return
    qr = len(job.curves) >= _CATALOG and bool(guess.guess.linear) and not job.setup.linear
    key = hash(
        (guess, job.source.for_length(1)[0], qr, *job.curves.columns, *length_classes(job.curves))
    )
    if key in _seen:
        return
    _seen.add(key)
    rows, start = job.curves.lengths.argmax(0, keepdims=True), np.ones((len(job.start), 1))
    runs: list[Callable] = [partial(job.attempt, start, 1, rows)]
    if qr:
        runs.append(partial(job.attempt, start, 1, rows, qr=True))
    runs.append(partial(job.run, guess, start, np.True_, rows))

    def work(_: int, queue: Iterator[Callable]) -> None:
        with jax.default_device(machine.devices[0]):  # the caller's choice holds only in its thread
            for run in queue:
                run()

    share(work, [runs], len(runs))
