"""Where each curve's minimisations begin: at what is given, at a hint, or where a search ends."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax import Array
lazy from scipy.special import ndtri

from jaxfit._backend.programs import Demands, Function
from jaxfit._backend.sums import Tiling
from jaxfit.batch.job import Job, demands_of, subset
from jaxfit.batch.search import Searched, levels_of, rough_setup, search, structure
from jaxfit.data.arrays import group_sums
from jaxfit.data.curves import compact
from jaxfit.solver.covariance import Solution
from jaxfit.solver.guess import Guess, best_hint
from jaxfit.solver.points import Chunk
from jaxfit.solver.problem import Setup
from jaxfit.solver.search import Separable

_ROUGH_ITERATIONS = 20  # of a fit that serves only as a start
_MEMBERS = 0.15, 0.85  # the quantiles of a group whose shared values are tried, beside its median


class Starts(NamedTuple):
    """The first starts. The flags are ``(curves,)``."""

    values: np.ndarray  # (starts, all parameters, curves): the best first, and NaN where no more
    hinted: np.ndarray  # it is a hint, so the curve is to be searched unless its fit is tight
    searched: np.ndarray
    lost: np.ndarray  # the search ran out in doubt, at a fit that plainly misses the signal


class Hints(NamedTuple):
    """The kernel that scores the model's guess, and solves for the linear parameters."""

    setup: Setup
    levels: tuple[int, ...]
    guess: Guess | None
    width: int  # how many are linear

    @property
    def demands(self) -> Demands:
        return demands_of(self.setup, self.width)

    def __call__(
        self, function: Function, tiling: Tiling, constants: Sequence, common: None, chunk: Chunk
    ) -> tuple[Array, None]:
        problem = Separable.of(self.setup._replace(function=function), tiling, constants, chunk)
        given = chunk.inputs["start"]
        values = best_hint(problem, self.guess, given, chunk.inputs["defaults"])
        return problem.within_domain(values, self.levels, given), None


def choose_starts(
    job: Job, progress: Callable[[int], Any] | None = None, attempts: int | None = None
) -> Starts:
    """Every curve's starts. A curve is searched here unless hints may be enough for it."""
    nobody = np.zeros(len(job.curves), bool)
    if not job.missing:
        return Starts(agreed(job, job.start[None]), nobody, nobody, nobody)
    hints = _hints(job, job.start)
    nonlinear = [] if job.setup.linear else list(structure(job).nonlinear)
    hinted, searched = (np.isnan(compact(a)[nonlinear]).any(0) | nobody for a in (job.start, hints))
    # The parts of a sum guess without regard to each other, and a guess knows nothing of priors.
    if job.source.model.parts or job.parameters.priors:
        searched = hinted
    rows = with_their_groups(job, searched)
    if job.groups is not None and not job.setup.linear and len(rows) < len(job.curves):
        # Once the shared parameters have one value, the others can be guessed to suit it.
        shared = job.parameters.mask(job.parameters.shared)
        suited = _hints(job, np.where(shared, agreed(job, hints[None])[0], job.start))
        hints = np.where(np.isin(job.groups, job.groups[rows]), hints, suited)

    values, searched, lost = _completed(job, hints)[None], nobody.copy(), nobody.copy()
    if len(rows):
        found = searched_starts(job, rows, job.start[:, rows], hints[:, rows], attempts, progress)
        values = np.concatenate([values, np.full((len(found.starts) - 1, *hints.shape), np.nan)])
        values[..., rows], searched[rows], lost[rows] = found.starts, True, found.lost
        values[0] = _completed(job, values[0])
    return Starts(agreed(job, values), hinted & ~searched, searched, lost)


def first_starts(job: Job) -> np.ndarray:
    """``(starts, parameters, curves)``: rough starts, at the cost of one attempt at most."""
    return choose_starts(job, attempts=1).values[:1]


def searched_starts(
    job: Job,
    rows: np.ndarray,
    given: np.ndarray,
    first: np.ndarray,
    attempts: int | None = None,
    progress: Callable[[int], Any] | None = None,
) -> Searched:
    """``search``, for curves that may be in groups.

    There each curve is first searched by itself. The shared parameters are then held at the
    group's medians, and at the values of a few of its members, while the others are searched again.
    """
    alone = search(job, rows, given, first, attempts, progress)
    for start in alone.starts:
        _put_in_order(job, rows, start)
    if job.groups is None:
        return alone
    groups, shared = job.groups[rows], job.parameters.mask(job.parameters.shared)
    shared = shared & job.parameters.mask(job.parameters.free_in_model)
    own = alone.starts[0]
    telling = min(job.parameters.shared, key=lambda i: (i not in structure(job).nonlinear, i))
    members = [own[:, _at_quantile(groups, own[telling], share)] for share in _MEMBERS]
    starts = []
    for common in agreed(replace(job, groups=groups), own[None])[0], *members:
        low, high = np.array(job.low), np.array(job.high)
        for side in low, high:
            side[:, rows] = np.where(shared & ~np.isnan(common), common, side[:, rows])
        held, begin = (np.where(shared, common, each) for each in (given, own))
        starts.append(
            search(replace(job, low=low, high=high), rows, held, begin, attempts).starts[0]
        )
    jointly = agreed(replace(job, groups=subset(job.groups, rows)), np.stack(starts))
    return Searched(jointly, np.full(len(rows), np.nan), np.zeros(len(rows), bool))


def _put_in_order(job: Job, rows: np.ndarray, values: np.ndarray) -> None:
    """Sort terms that are alike, such as peaks by their centres, if nothing tells them apart."""
    model, parameters = job.source.model, job.parameters
    distinct = {*model.indices([*model.defaults]), *parameters.priors}
    for terms in map(np.array, () if model.users_guess else structure(job).alike):
        shared = np.isin(terms, parameters.shared)
        if distinct & {*terms.flat} or (shared != shared[0]).any():
            continue
        start, low, high = (a[:, rows][terms] for a in (job.start, job.low, job.high))
        same = [(side == side[0]) | (np.isnan(side) & np.isnan(side[0])) for side in (low, high)]
        untold = (np.isnan(start) & same[0] & same[1]).all((0, 1))
        order = values[terms[:, 0]].argsort(0)[:, None]
        values[terms] = np.where(untold, np.take_along_axis(values[terms], order, 0), values[terms])


def hints_kernel(job: Job, given: np.ndarray) -> Hints | None:
    """The kernel, if the model has a guess to run or only linear parameters are left to find."""
    model, guess = job.source.model, job.source.guess
    setup = rough_setup(job)
    if model.anchored:  # such as the mean time, which is that of all the points
        setup = setup._replace(clip=False)
    if job.setup.linear:
        needed = {*model.indices(model.anchored)} & {*job.missing}
        return Hints(setup, (), guess, 0) if guess and needed else None
    linear, nonlinear = map(list, structure(job)[:2])
    absent = np.isnan(compact(given)) & np.isnan(compact(_defaults(job)))
    solvable = nonlinear and (absent[linear].any(0) & ~absent[nonlinear].any(0)).any()
    return Hints(setup, levels_of(job), guess, len(linear)) if guess or solvable else None


def _hints(job: Job, given: np.ndarray) -> np.ndarray:
    """``given``, completed as far as the model's guess, its defaults and the priors allow."""
    defaults, kernel = _defaults(job), hints_kernel(job, given)
    if kernel is None or kernel.guess is None:
        known = np.where(np.isnan(compact(given)), compact(defaults), compact(given))
        given = np.broadcast_to(known, given.shape)
    if kernel:
        return job.run(kernel, given, defaults=defaults)[0]
    if job.setup.linear or structure(job).nonlinear:
        return given
    return least_squares_start(job, job.start)


def _defaults(job: Job) -> np.ndarray:
    """The priors' centres, or else the signature's defaults, for the parameters that need them."""
    defaults = np.array([[job.source.model.defaults.get(name, np.nan)] for name in job.names])
    centres = compact(job.prior_centres)
    defaults = np.where(np.isnan(centres), defaults, centres)
    return np.broadcast_to(
        np.where(job.parameters.mask(job.missing), defaults, np.nan), job.start.shape
    )


def scattered_starts(job: Job, start: np.ndarray, best: Solution, count: int) -> list[np.ndarray]:
    """Further starts around ``start``. All curves get the same draws, so none affects another."""
    free = list(job.parameters.free_in_model)
    random = np.random.default_rng(job.options.seed)
    # A Latin hypercube: each parameter's draws cover its whole range.
    strata = random.permuted(np.tile(np.arange(count), (len(free), 1)), axis=1).T
    draws = (strata + random.uniform(size=strata.shape))[:, :, None] / count
    centre, low, high = start[free], job.low[free], job.high[free]
    positive = np.isin(free, job.parameters.logarithmic)[:, None]
    inside = (centre >= best.x_min) & (centre <= best.x_max) & ~positive
    starts = []
    with np.errstate(all="ignore"):
        for share in draws:
            values = np.where(centre == 0, ndtri(share), centre * np.exp(1.5 * ndtri(share)))
            values *= np.where((random.uniform(size=share.shape) < 0.15) & ~positive, -1, 1)
            # A start within the range of x may well be a position, so try it all along the curve.
            along = inside & (random.uniform(size=share.shape) < 0.5)
            values = np.where(along, best.x_min + share * (best.x_max - best.x_min), values)
            decades = (low > 0) & (high > 100 * low)
            boxed = np.where(decades, low * (high / low) ** share, low + share * (high - low))
            moved = np.array(start)
            moved[free] = np.where(np.isfinite(boxed), boxed, values)
            starts.append(agreed(job, moved[None])[0])
    return starts


def nearly_settled(job: Job, start: np.ndarray, max_iter: int) -> np.ndarray:
    """A start for large groups: a rough joint fit, then each curve finished by itself.

    A group takes its steps together, so its slowest curve would otherwise set the pace for all.
    """
    size = np.bincount(job.groups).max()  # type: ignore[arg-type]
    rough = replace(job, options=replace(job.options, tol=0.01 * size**0.5))
    start = with_solution(job, start, rough.attempt(start, max_iter, groups=job.groups).solution)
    own = job.parameters.unshared
    if not own:
        return start
    options = replace(job.options, tol=job.options.tol / size**0.5)
    apart = replace(
        job.with_parameters(job.parameters.with_free(own)), groups=None, options=options
    )
    return with_solution(apart, start, apart.attempt(start, max_iter).solution)


def with_solution(job: Job, start: np.ndarray, solution: Solution) -> np.ndarray:
    """``start`` with the free parameters at their fitted values, where they have any."""
    values, free = np.array(start), list(job.parameters.free)
    values[free] = np.where(np.isnan(solution.params), values[free], solution.params)
    return values


def _completed(job: Job, values: np.ndarray) -> np.ndarray:
    """The values with 1 where none was found, and with all that was not sought as it was given."""
    missing = job.parameters.mask(job.missing)
    found, given = compact(values), compact(job.start)
    if missing.all() and np.isfinite(found).all():
        return values
    found = np.where(np.isfinite(found), found, 0 if job.setup.linear else 1)
    sought = (missing & np.isnan(given)).any(0) & job.parameters.mask(job.parameters.free_in_model)
    sought = (sought & ~np.isinf(given)) | (missing & np.isnan(given))
    return np.broadcast_to(np.where(sought, found, given), values.shape)


def _is_linear(job: Job) -> bool:
    function = job.source.for_length(max(int(job.curves.lengths.max()), 1))[0]
    free = job.parameters.free_in_model
    return bool(free) and function.is_linear(free, job.parameters.n_model)


def least_squares_start(job: Job, start: np.ndarray, qr: bool = False) -> np.ndarray:
    """``start`` moved to the least-squares solution, for a job with another objective."""
    count, free, linear = job.parameters.n_model, job.parameters.free_in_model, _is_linear(job)
    parameters = replace(job.parameters.bare(free, count), limits=job.parameters.limits)
    if not linear:
        moved = {name: getattr(job.parameters, name) for name in ("logarithmic", "signed")}
        parameters = replace(parameters, **moved)
    setup = job.setup._replace(
        objective=job.noise.approximation, parameters=parameters, linear=linear, clip=False
    )
    simple = replace(job, setup=setup, low=job.low[:count], high=job.high[:count], inputs={})
    begin = np.array(start[:count])
    if linear:
        begin[list(free)] = 0
    outcome = simple.attempt(begin, 2 if linear else _ROUGH_ITERATIONS, qr=qr)
    return np.vstack([with_solution(simple, begin, outcome.solution), start[count:]])


def agreed(job: Job, starts: np.ndarray) -> np.ndarray:
    """The starts with each shared parameter at its median over the group."""
    if job.groups is None:
        return starts
    starts = np.array(starts)
    for start in starts:
        for index in job.parameters.shared:
            start[index] = start[index][_at_quantile(job.groups, start[index], 0.5)]
    return starts


def _at_quantile(groups: np.ndarray, values: np.ndarray, share: float) -> np.ndarray:
    """For each curve, the one of its group whose value is at this quantile. NaNs do not count."""
    firsts = np.cumsum(np.bincount(groups)) - np.bincount(groups)
    last = np.maximum(np.bincount(groups, ~np.isnan(values)) - 1, 0)
    rank = firsts + np.ceil(share * last - 0.5).astype(int)
    return np.lexsort((values, groups))[rank[groups]]


def with_their_groups(job: Job, flags: np.ndarray) -> np.ndarray:
    """The numbers of the flagged curves, and of the others in their groups."""
    if job.groups is not None:
        flags = group_sums(job.groups, flags) > 0
    return np.flatnonzero(flags)
