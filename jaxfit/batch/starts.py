"""Where each curve's minimisations begin."""

from dataclasses import replace

import numpy as np

from jaxfit.batch.job import Job, Start
from jaxfit.data.curves import compact
from jaxfit.solver.covariance import Solution

_ROUGH_ITERATIONS = 20  # of a fit that serves only as a start


def first_starts(job: Job, coarse: bool = False) -> np.ndarray:
    """``(starts, parameters, curves)``, the most promising first. If ``coarse``, just one."""
    setup, starts = job.setup, job.start[None]
    if not job.missing:
        return agreed(job, starts)

    if guessing(job):
        starts = guessed(job, job.start, coarse=coarse)
        if job.parameters.shared:
            # Once the shared parameters have one value, the others can be guessed to suit it.
            shared = job.parameters.mask(job.parameters.shared)
            starts = guessed(job, np.where(shared, agreed(job, starts[:1])[0], job.start))
    elif not setup.linear and _is_linear(job):
        starts = _completed(job, least_squares_start(job, job.start)[None], job.start)
    else:
        given = job.start if job.start.strides[-1] else job.start[:, :1]
        starts = np.broadcast_to(_completed(job, given, given), starts.shape)
    if job.parameters.priors and not setup.linear:
        # The priors' centres are the first start of a model with no guess, and else the last.
        centres = np.where(np.isnan(job.start), job.prior_centres, job.start)
        centred = np.where(np.isnan(centres), starts[0], centres)[None]
        starts = np.concatenate([starts, centred] if guessing(job) else [centred, starts])
    return agreed(job, starts)


def guessed(
    job: Job, given: np.ndarray, rows: np.ndarray | None = None, coarse: bool = False
) -> np.ndarray:
    """The starts that the model's guess finds for the curves at ``rows``, to complete ``given``."""
    kernel = guessing(job)
    assert kernel
    starts = job.run(kernel, given, np.bool_(coarse), rows)[0]
    return _completed(job, starts[:1] if coarse else starts, given)


def guessing(job: Job) -> Start | None:
    """The kernel that runs the model's guess, if it has one and the job needs it."""
    guess = job.source.guess if job.missing else None
    if guess and ({*guess.anchors} & {*job.missing} or not job.setup.linear):
        parameters = replace(job.parameters, n_shared=0, priors=(), log_priors=(), constraint=None)
        return Start(job.setup.with_absolute(False)._replace(parameters=parameters), guess)
    return None


def has_coarse_grid(job: Job) -> bool:
    """Whether to begin with a few nodes of the guess, so that easy curves skip the rest."""
    simple = job.groups is None and not job.setup.clip and not job.parameters.priors
    return simple and job.source.model.coarse > 0 and guessing(job) is not None


def scattered_starts(job: Job, start: np.ndarray, best: Solution, count: int) -> list[np.ndarray]:
    """Further starts around ``start``. All curves get the same draws, so none affects another."""
    from scipy.special import ndtri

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


def _completed(job: Job, starts: np.ndarray, given: np.ndarray) -> np.ndarray:
    """What the user gave; failing that ``starts``, then the signature's defaults, then 1."""
    defaults = job.source.model.defaults
    last_resort = [[defaults.get(name, 0 if job.setup.linear else 1)] for name in job.names]
    wanted = np.isin(np.arange(len(job.names)), job.missing)[:, None] & np.isnan(compact(given))
    if wanted.all() and np.isfinite(starts).all():
        return starts
    return np.where(wanted, np.where(np.isfinite(starts), starts, last_resort), given)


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
    starts, groups = np.array(starts), job.groups
    firsts = np.cumsum(np.bincount(groups)) - np.bincount(groups)
    for start in starts:
        for index in job.parameters.shared:
            known = np.bincount(groups, ~np.isnan(start[index])).astype(int)
            middle = firsts + np.maximum(known - 1, 0) // 2
            start[index] = start[index][np.lexsort((start[index], groups))[middle[groups]]]
    return starts
