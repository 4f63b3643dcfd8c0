"""One chunk from raw columns to a solution: set up, minimise, clip or rescale, and conclude."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxfit.core import clipping, lm
from jaxfit.core.groups import Groups
from jaxfit.core.linalg import Normal, Triangle
from jaxfit.core.losses import LOSSES, Robust
from jaxfit.core.objectives import Squares
from jaxfit.core.orthogonal import Scatter
from jaxfit.core.problem import Problem
from jaxfit.core.routines import once
from jaxfit.core.rows import pick, placed
from jaxfit.core.scale import robust_scale
from jaxfit.core.setup import Chunk, Settings, Setup
from jaxfit.core.solution import Box, Solution, conclude
from jaxfit.core.sums import Tiling
from jaxfit.core.survey import Survey, load, survey
from jaxfit.status import Status

FAST_ITERATIONS = 100  # after which a curve is handed to the sturdy solver
POSTPONED = -2  # the status of a curve that was left for a later call
_LOG_STRIDE = 2.0  # a logarithmic parameter changes by at most e² in a step


def fit_chunk(
    setup: Setup, tiling: Tiling, constants: Sequence[Array], settings: Settings, chunk: Chunk
) -> tuple[Solution, Array | None]:
    """Fit every curve of a chunk. With clipping, also give the ``(N, C)`` points that were kept."""
    groups, count = Groups(chunk.labels, setup.shared), chunk.length.max()
    points, bad = load(chunk, setup.objective, tiling)
    summary = survey(points, count, tiling)
    problem = Problem(setup, tiling, constants, points, count, chunk.start, groups)
    if isinstance(setup.objective, Scatter):
        problem = _with_first_scatter(problem, summary)
    box = bounds(setup, chunk, summary, groups)
    start = jnp.clip(pick(problem.values, setup.free), box.low, box.high)
    unusable = ~jnp.isfinite(problem.values).all(0) & (summary.n_points > 0)
    bad |= unusable | ~jnp.isfinite(summary.magnitude) | (box.low > box.high).any(0)
    start = jnp.where(jnp.isfinite(start), start, 1)
    if {*setup.logarithmic, *setup.signed} & set(setup.free):
        logged = problem.among(setup.logarithmic) & (box.low >= 0) | problem.among(setup.signed)
        problem = replace(problem, signs=logged * jnp.sign(start))
    signs = problem.signs
    stride = None if signs is None else jnp.where(signs != 0, _LOG_STRIDE, jnp.inf + signs)

    status = _first_status(bad, summary.n_points, box, groups)
    state = lm.begin(problem.inward(start), status, Triangle if setup.sturdy else Normal)
    patience = (status == lm.RUNNING).sum() * settings.impatience

    def task(problem: Problem, summary: Survey, status: Array) -> lm.Task:
        return lm.Task(
            problem.evaluate,
            groups,
            problem.inward(box.low),
            problem.inward(box.high),
            stride,
            _degrees_of_freedom(summary.n_points, status < Status.NONFINITE, box, groups),
            jnp.where(status < Status.NONFINITE, summary.magnitude, 0),
            jnp.where(settings.absolute, 1, jnp.inf).astype(start.dtype),
            settings.tol,
            settings.max_iter,
            settings.cautious,
            setup.linear,
            setup.damped,
        )

    mask, given = None, summary.n_points
    if setup.clip:
        state, mask = _clip(problem, summary, task, state, patience, settings)
        problem = problem.weighted(points.weight * mask.keep)
        summary = survey(problem.points, count, tiling)
    elif isinstance(setup.objective, Robust) and setup.objective.estimates_scale:
        state, problem = _rescale(problem, summary, task, state, patience)
    else:
        state = lm.minimize(task(problem, summary, status), state, patience)

    solution = conclude(
        problem, task(problem, summary, state.status), state, summary, box, settings
    )
    if mask is None:
        return solution, None
    clipped = jnp.where(solution.status < Status.NONFINITE, given - summary.n_points, 0)
    over = (solution.status >= 0) & (solution.status <= Status.UNDETERMINED)
    over &= (clipped > given / 4) | mask.exhausted
    status = jnp.where(over, int(Status.OVERCLIPPED), solution.status)
    n_points = given - clipped
    keep = jnp.where(solution.status < Status.NONFINITE, mask.keep, points.weight > 0)
    return solution._replace(status=status, n_clipped=clipped, n_points=n_points), keep


def bounds(setup: Setup, chunk: Chunk, summary: Survey, groups: Groups) -> Box:
    """The free parameters' bounds: the user's, or else the model's own, widened to the start."""
    limits = setup.limits(summary) if setup.limits else {}
    sides = []
    for side, (given, widen) in enumerate([(chunk.low, jnp.fmin), (chunk.high, jnp.fmax)]):
        sign, given = 2 * side - 1, pick(given, setup.free)
        own = jnp.full_like(chunk.start, jnp.nan)
        own = placed([pair[side] for pair in limits.values()], limits, own)
        own = pick(jnp.where(jnp.isnan(own), sign * jnp.inf, widen(own, chunk.start)), setup.free)
        if setup.shared:
            widest = groups.largest(jnp.where(summary.n_points > 0, sign * own, -jnp.inf))
            own = own.at[-setup.shared :].set(sign * widest[-setup.shared :])
        sides += [once(jnp.where(jnp.isnan(given), own, given)), jnp.isnan(given)]
    return Box(*sides)


def _with_first_scatter(problem: Problem, summary: Survey) -> Problem:
    """Where the intrinsic variance has no start, begin with all of the residuals' variance."""
    plain = problem.setup._replace(objective=Squares(), free=())
    unweighted = problem.weighted((problem.points.weight > 0).astype(problem.values.dtype))
    misses = replace(unweighted, setup=plain, values=problem.values[:-1]).terms(problem.values[:0])
    variance = jnp.nan_to_num(misses.cost.sum(0) / summary.n_points, posinf=1)
    if (
        len(problem.values) - 1
        in problem.setup.free[len(problem.setup.free) - problem.setup.shared :]
    ):
        variance = problem.groups.largest(variance)
    given = problem.values[-1]
    return problem.with_own(jnp.where(given >= 0, given, variance))


def _first_status(bad: Array, n_points: Array, box: Box, groups: Groups) -> Array:
    own = (box.low != box.high)[: len(box.low) - groups.shared].sum(0)
    enough = ~bad & (n_points >= jnp.maximum(own, 1))
    enough &= _degrees_of_freedom(n_points, enough, box, groups) >= 0
    status = jnp.where(enough, lm.RUNNING, int(Status.TOO_FEW_POINTS))
    return jnp.where(bad, int(Status.BAD_DATA), status).astype(jnp.int32)


def _degrees_of_freedom(n_points: Array, fitted: Array, box: Box, groups: Groups) -> Array:
    moving, own = box.low != box.high, len(box.low) - groups.shared
    return groups.total(jnp.where(fitted, n_points - moving[:own].sum(0), 0)) - moving[own:].sum(0)


class _Round(NamedTuple):
    state: lm.State
    weighting: Any
    iterations: Array


def _refit_until_settled(
    refit: Callable[[lm.State, Any, Array], tuple[lm.State, Any, Array, Array]],
    state: lm.State,
    weighting: Any,
    patience: Array,
) -> tuple[lm.State, Any]:
    """Repeat ``refit``, which gives the fit, the next weighting, who changed, and their start."""

    def once_more(last: _Round) -> _Round:
        allowed = jnp.maximum(patience - (last.state.status == POSTPONED).sum(), 0)
        state, revised, changed, start = refit(last.state, last.weighting, allowed)
        ran = last.state.status == lm.RUNNING
        changed &= ran & (state.status >= 0) & (state.status < Status.NONFINITE)
        done = state._replace(status=jnp.where(state.status < 0, POSTPONED, state.status))
        fresh = lm.begin(start, jnp.full_like(state.status, lm.RUNNING), type(state.local.system))
        return _Round(
            lm.select(changed, fresh, done),
            lm.select(ran, revised, last.weighting),
            last.iterations + jnp.where(ran, jnp.maximum(state.iterations, 0), 0),
        )

    first = _Round(state, weighting, jnp.zeros_like(state.iterations))
    last = lax.while_loop(lambda r: (r.state.status == lm.RUNNING).any(), once_more, first)
    return last.state._replace(iterations=last.iterations), last.weighting


def _clip(
    problem: Problem,
    summary: Survey,
    make_task: Callable,
    opening: lm.State,
    patience: Array,
    settings: Settings,
) -> tuple[lm.State, clipping.Mask]:
    def refit(state: lm.State, mask: clipping.Mask, patience: Array) -> tuple:
        kept = problem.weighted(problem.points.weight * mask.keep)
        task = make_task(kept, survey(kept.points, kept.count, kept.tiling), state.status)
        state = lm.minimize(task, state, patience)
        alive = problem.weighted(
            jnp.where(state.status < Status.NONFINITE, problem.points.weight, 0)
        )
        revised, astray = clipping.revise(
            alive, task, state, mask._replace(keep=mask.keep & (alive.points.weight > 0)), settings
        )
        changed = (revised.keep != mask.keep).any(0) & (state.status < Status.NONFINITE)
        start = jnp.where(astray, opening.params, state.params)
        return state, revised, problem.groups.anywhere(changed), start

    return _refit_until_settled(refit, opening, clipping.first_mask(problem, summary), patience)


def _rescale(
    problem: Problem, summary: Survey, make_task: Callable, state: lm.State, patience: Array
) -> tuple[lm.State, Problem]:
    """Alternate a robust fit with taking the loss's scale from its residuals."""
    objective, groups = problem.setup.objective, problem.groups
    assert isinstance(objective, Robust)
    typical = jnp.sqrt(summary.magnitude / jnp.maximum(summary.n_points, 1))
    smallest = 1e3 * jnp.finfo(typical.dtype).eps * jnp.where(typical > 0, typical, 1)
    smallest = groups.largest(
        jnp.where(state.status == lm.RUNNING, smallest, jnp.finfo(typical.dtype).tiny)
    )

    def scale_at(state: lm.State) -> Array:
        misfit = scaled(smallest).terms(state.params).misfit
        counted = (problem.points.weight > 0) & (state.status < Status.NONFINITE)
        spread = robust_scale(misfit, counted & jnp.isfinite(misfit), groups)
        return jnp.fmax(LOSSES[objective.loss].tuning * spread, smallest)

    def scaled(scale: Array) -> Problem:
        return problem.with_own(scale)

    def refit(state: lm.State, weighting: tuple[Array, Array], patience: Array) -> tuple:
        scale, rounds = weighting
        state = lm.minimize(make_task(scaled(scale), summary, state.status), state, patience)
        revised = scale_at(state)
        changed = (jnp.abs(revised - scale) > 1e-5 * scale) & (rounds < 50)
        return state, (jnp.where(changed, revised, scale), rounds + 1), changed, state.params

    weighting = scale_at(state), jnp.zeros_like(state.status)
    state, (scale, _) = _refit_until_settled(refit, state, weighting, patience)
    return state, scaled(scale)
