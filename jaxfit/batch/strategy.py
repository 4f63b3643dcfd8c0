"""Which minimisations are run, so that easy curves are quick and hard ones are right.

1. Each curve gets the fast solver from its start: the user's, a hint, or what a search found.
2. A fit from a hint that is not tight is checked by a search.
3. A fit that failed from the user's start is run again with cautious steps.
4. What is still in doubt is finished by the QR solver.
5. With large errors in x, the minima on other branches of the curve are tried.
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
from jaxfit.batch.search import is_exact, search, structure, within_errors
from jaxfit.batch.starts import (
    choose_starts,
    hints_kernel,
    nearly_settled,
    scattered_starts,
    searched_starts,
    with_solution,
    with_their_groups,
)
from jaxfit.data.arrays import group_sums
from jaxfit.solver.covariance import Solution
from jaxfit.solver.fit import FAST_ITERATIONS
from jaxfit.status import Status

_CROWD = 256  # curves in a group, among which some will always be slow
_WELL_MEASURED = 0.15  # a relative error below which other starts find nothing better
_PERFECT = 1e-8  # the share of a constant's cost at which a fit passes through every point
_DECISIVE = 16.0  # the gain, in variances, for which a search overrules a user's own hint
_SCATTERED = 64  # starts for a fit with a link that is worse than a constant
_FAILED = Status.UNDETERMINED, Status.MAX_ITERATIONS, Status.STALLED
_LANES = 2**14  # fits from further starts that are run at a time

_CATALOG = 500  # among this many curves, some nearly always need the search and the QR solver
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
        return _minimize(job, progress)


def _minimize(job: Job, progress: Callable[[int], Any] | None) -> tuple[Outcome, np.ndarray]:
    compile_ahead(job)
    starts, everyone = choose_starts(job, progress), np.arange(len(job.curves))
    start, fast = starts.values[0], _fast_iterations(job)
    if job.groups is not None and not job.setup.linear and np.bincount(job.groups).max() > _CROWD:
        start = nearly_settled(job, start, fast)
    counted = progress and starts.searched.any()
    best = job.attempt(start, fast, groups=job.groups, progress=None if counted else progress)
    if progress and counted:
        progress(int((~starts.searched).sum()))
    solution, lost = best.solution, starts.lost.copy()
    _try(job, best, starts.values[1:], everyone)

    if starts.hinted.any():
        rows = with_their_groups(job, starts.hinted & ~_is_tight(job, solution))
        lost[rows] = _search_further(job, best, start, rows, job.start[:, rows])
    if job.missing and job.noise.saturates:  # even a linear model can then have many minima
        lost |= solution.chi2 > solution.flat_cost
        _try_scattered(job, best, start, with_their_groups(job, lost), _SCATTERED)
    if (count := job.options.starts or 1) > 1 and not job.setup.linear:
        _try_more_starts(job, best, start, count)

    spent = (solution.status == Status.MAX_ITERATIONS) & (fast == job.options.max_iter)
    if not job.setup.linear and solution.status.any():
        failed = np.isin(solution.status, _FAILED) & (solution.doubtful > 0) & ~spent
        rows = with_their_groups(job, failed & ~starts.hinted & ~starts.searched)
        _try(job, best, start[None, :, rows], rows, cautious=True)

    _finish(job, best, start, ~spent)
    if branches.has_errors_in_x(job):
        before = solution.params.copy()
        rows = with_their_groups(job, branches.ambiguous(job, solution))
        # The fast solver cannot tell the minima of an ill-conditioned curve apart.
        qr = solution.doubtful[rows] > 0
        _search_branches(job, best, start, rows[~qr], qr=False)
        _search_branches(job, best, start, rows[qr], qr=True)
        spent = (solution.status == Status.MAX_ITERATIONS) & (fast == job.options.max_iter)
        _finish(job, best, start, (solution.params != before).any(0) & ~spent)
    if lost.any():
        lost &= (solution.status == Status.CONVERGED) & (solution.chi2 > solution.flat_cost / 2)
        solution.status[lost] = Status.UNDETERMINED
    return best, start


def _search_further(
    job: Job,
    best: Outcome,
    start: np.ndarray,
    rows: np.ndarray,
    given: np.ndarray,
    attempts: int | None = None,
) -> np.ndarray:
    """Search for better fits than these curves have. Tells for which the search was ``lost``."""
    if not len(rows):
        return np.zeros(0, bool)
    so_far, model = best.take(rows).solution, job.source.model
    found = searched_starts(job, rows, given, with_solution(job, start[:, rows], so_far), attempts)
    if is_exact(job):
        users = attempts is None and (model.users_guess or not model.guess)
        gain = np.where(users & (so_far.status == Status.CONVERGED), _DECISIVE, 1e-6)
        with np.errstate(all="ignore"):
            no_better = found.cost > so_far.cost * (1 - gain / (so_far.dof + gain))
        found.starts[..., no_better] = np.nan
    _try(job, best, found.starts, rows)
    return found.lost


def _try_more_starts(job: Job, best: Outcome, start: np.ndarray, count: int) -> None:
    """``starts=count``: so many attempts, in which the user's starts are redrawn too."""
    everyone = np.arange(len(job.curves))
    if structure(job).nonlinear:
        given = np.where(job.parameters.mask(job.parameters.free_in_model), np.nan, start)
        _search_further(job, best, start, everyone, given, count)
    if not is_exact(job):  # this cost can have minima that least squares has not
        _try_scattered(job, best, start, everyone, count - 1)


def _try_scattered(
    job: Job, best: Outcome, start: np.ndarray, rows: np.ndarray, count: int
) -> None:
    if len(rows):
        so_far = best.take(rows).solution
        _try(job, best, scattered_starts(job.take(rows), start[:, rows], so_far, count), rows)


def _fast_iterations(job: Job) -> int:
    return min(job.options.max_iter, FAST_ITERATIONS)


def _finish(job: Job, best: Outcome, start: np.ndarray, eligible: np.ndarray) -> None:
    """Hand the ``eligible`` curves that are in doubt to the QR solver."""
    rows, limit = (
        with_their_groups(job, (best.solution.doubtful > 0) & eligible),
        job.options.max_iter,
    )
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
    for round_ in range(branches.ROUNDS):
        if not len(rows):
            return
        so_far, rivalled = best.take(rows).solution, np.zeros(len(job.curves), bool)
        starts = branches.starts(job, rows, start[:, rows], so_far, round_, qr)
        rivalled[rows] = _try(job, best, starts, rows, qr=qr)
        rows = with_their_groups(job, rivalled)


def _try(
    job: Job,
    best: Outcome,
    starts: Sequence[np.ndarray] | np.ndarray,
    rows: np.ndarray,
    qr: bool = False,
    cautious: bool = False,
) -> np.ndarray:
    """Fit the curves at ``rows`` from each start, and keep whatever improves on ``best``.

    A start that is all NaN is passed over. With errors in x, tells for each curve whether some
    start ended at a rival minimum.
    """
    rivalled = np.zeros(len(rows), bool)
    at_once = max(1, _LANES // max(len(rows), 1))
    for begin in range(0, len(starts) if len(rows) else 0, at_once):
        batch = starts[begin : begin + at_once]
        places = [np.flatnonzero(~np.isnan(start).all(0)) for start in batch]
        if not len(lanes := np.concatenate(places)):
            continue
        values = np.hstack([start[:, at] for start, at in zip(batch, places, strict=True)])
        labels = join_labels([subset(job.groups, rows[at]) for at in places])
        found = job.attempt(values, _fast_iterations(job), rows[lanes], labels, qr, cautious)
        for at, end in zip(places, np.cumsum([*map(len, places)]), strict=True):
            rival, holder = found.take(np.arange(end - len(at), end)), best.take(rows[at]).solution
            wins = np.flatnonzero(_beats(job, rival.solution, holder, subset(job.groups, rows[at])))
            if "x_sigma" in job.curves.columns:
                rivalled[at] |= branches.are_rivals(rival.solution, holder)
            best.update(rows[at[wins]], rival.take(wins))
    return rivalled


def _beats(job: Job, new: Solution, old: Solution, groups: np.ndarray | None) -> np.ndarray:
    """A lower score wins. Between two that are the same minimum, the better status does."""
    pooled = partial(group_sums, groups)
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


def _is_tight(job: Job, solution: Solution) -> np.ndarray:
    """Curves that leave no room for another minimum: a close, unbounded fit of every point."""
    parameters = job.parameters
    shapes = np.flatnonzero(np.isin(parameters.free, parameters.logarithmic + parameters.scales))
    with np.errstate(all="ignore"):
        # Where the model fits badly the errors mean little, so they are widened to match.
        excess = np.fmax(solution.chi2 / (solution.dof * solution.dispersion), 1)
        variance = solution.cov[shapes, shapes] * excess / solution.params[shapes] ** 2
        vouched = job.noise.absolute & within_errors(solution.chi2, solution.dof)
    tight = (variance < _WELL_MEASURED**2).all(0) & (
        vouched | ~(solution.chi2 > solution.flat_cost / 2)
    )
    tight &= (solution.status == Status.CONVERGED) & (solution.n_clipped == 0)
    perfect = (solution.dof <= 0) & (solution.chi2 < _PERFECT * solution.flat_cost)
    return (
        (tight & ~solution.at_bound.any(0)) | perfect | (solution.status >= Status.TOO_FEW_POINTS)
    )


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
    """Where starts are to be found, run each program once on one curve, all at once."""
    if not job.missing or job.groups is not None or not job.source.pointwise:
        return
    machine = devices.machine()
    if machine.accelerated or devices.cores() == 1:  # on a GPU one curve has a program of its own
        return
    hints, draws = hints_kernel(job, job.start), not job.setup.linear and structure(job).nonlinear
    many = bool(draws) and len(job.curves) >= _CATALOG and job.source.model.built_in
    unhinted = {*(draws or ())} & {*job.missing} - {
        *job.source.model.indices([*job.source.model.defaults])
    }
    searches = bool(many or (unhinted and (not job.source.guess or job.source.model.parts)))
    function, widths = job.source.for_length(1)[0], length_classes(job.curves)
    key = hash((job.setup, hints, function, many, searches, *job.curves.columns, *widths))
    if key in _seen or not (hints or searches):
        return
    _seen.add(key)
    rows, start = job.curves.lengths.argmax(0, keepdims=True), np.ones((len(job.start), 1))
    runs: list[Callable] = [partial(search, job, rows, start, start, 1)] * searches
    runs += [partial(job.attempt, start, 1, rows, qr=qr) for qr in (False, True)[: 1 + many]]
    runs += [partial(job.run, hints, start, None, rows, defaults=start)] if hints else []

    def work(_: int, queue: Iterator[Callable]) -> None:
        with jax.default_device(machine.devices[0]):  # the caller's choice holds only in its thread
            for run in queue:
                run()

    share(work, [runs], len(runs))
