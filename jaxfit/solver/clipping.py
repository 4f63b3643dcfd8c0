"""Which points k-sigma clipping keeps, given the latest fit.

The rule is to drop the points at k sigma or more, but in one pass only those beyond half of the
largest residual. That protects good points from an outlier that drags the fit a little. Two more
safeguards cover one that drags it so far that its own residual is no longer the largest:

- If deleting a single influential point would explain nearly all of the misfit, it goes alone.
- A nonlinear model can leave the data altogether to reach a wild point. So its first fit is made
  without the most extreme point, which comes back unless it proves to be wild.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxfit._backend.routines import numbers
from jaxfit._backend.sums import add_up
from jaxfit.solver import clipping
from jaxfit.solver import levenberg_marquardt as lm
from jaxfit.solver.levenberg_marquardt import refit_until_settled
from jaxfit.solver.linalg import eliminate
from jaxfit.solver.points import Points, Summary, summarize
from jaxfit.solver.problem import Problem, Settings
from jaxfit.solver.scale import Readings, readings_of, robust_scale, rounding_scale
from jaxfit.status import Status

WILD = 25.0  # standard deviations from the fit to the other points
READMISSIONS = 3  # per point, so that a mask that cycles comes to rest


class Mask(NamedTuple):
    keep: Array  # (N, C)
    on_trial: Array  # (C,): whether the one point that is out is only a suspect
    returns: Array  # (N, C): how often each point came back
    exhausted: Array  # (C,): more should go, but too few would be left


def suspect(points: Points, summary: Summary, parameters: int) -> Array:
    """Each curve's most extreme point, if the fit can spare one."""
    distance = jnp.abs(points.y - summary.mean) * points.weight
    return (numbers(distance) == distance.argmax(0)) & (summary.n_points > parameters + 2)


def first_mask(problem: Problem, summary: Summary) -> Mask:
    counted = problem.points.weight > 0
    out = jnp.zeros_like(counted)
    if not problem.setup.linear:
        out = counted & suspect(problem.points, summary, len(problem.setup.free))
    on_trial = problem.groups.anywhere(out.any(0))
    return Mask(counted & ~out, on_trial, out.astype(jnp.int8) * 0, jnp.zeros_like(on_trial))


def revise(
    problem: Problem,
    task: lm.Task,
    state: lm.State,
    mask: Mask,
    readings: Readings | None,
    settings: Settings,
) -> tuple[Mask, Array]:
    """The next mask, and which curves should start afresh because the fit was led astray.

    With ``readings``, the unit of the threshold is the residuals' robust scale.
    """
    setup, groups = problem.setup, problem.groups
    counted = problem.points.weight > 0
    out = counted & ~mask.keep
    misfit = jnp.nan_to_num(jnp.abs(problem.terms(state.params).misfit), nan=jnp.inf)
    noise = 100 * jnp.sqrt(lm.rounding(task, state))

    unit, floor = jnp.ones_like(noise), jnp.maximum(noise**2, settings.absolute)
    if readings is not None:
        floor = jnp.maximum(floor, rounding_scale(misfit, counted, readings, groups) ** 2)
        # Fitted residuals are smaller than the errors behind them, by the degrees of freedom used.
        used = groups.total(mask.keep.sum(0))
        unit = robust_scale(misfit, counted, readings, groups, used - task.dof, interpolates=False)
        unit *= jnp.sqrt(used / jnp.maximum(task.dof, 1))
        unit = jnp.where(
            unit > noise / jnp.sqrt(used), unit, jnp.where(settings.absolute, 0, jnp.inf)
        )
        unit = jnp.maximum(unit, settings.absolute)
    threshold = settings.k * unit
    worst = groups.largest(jnp.where(mask.keep, misfit, 0).max(0))
    beyond = worst >= threshold
    drop = mask.keep & (misfit >= threshold) & ((misfit > worst / 2) | (misfit == worst))

    # How much of the misfit each point answers for: what leaving it out, or putting it in, changes.
    leverage = _leverage(problem, state)
    share = misfit**2 / jnp.where(mask.keep, jnp.maximum(1 - leverage, 1e-8), 1 + leverage)
    total = groups.total(jnp.where(mask.keep, misfit**2, 0).sum(0))
    wild = jnp.maximum(WILD, settings.k) ** 2

    candidates = jnp.where(mask.keep & (leverage > 0.05), share, 0)
    blame = groups.largest(candidates.max(0))
    rest = jnp.maximum(total - blame, 0)
    hidden = setup.robust_clip & jnp.isfinite(unit)  # by the scale that it inflates itself
    stands_out = (blame > wild * jnp.maximum(rest / (task.dof - 1), floor)) & (task.dof > 3)
    alone = (beyond & (blame > 4 * rest) & (task.dof > 1)) | ((beyond | hidden) & stands_out)
    culprit = (numbers(candidates) == candidates.argmax(0)) & (candidates == blame)
    drop = jnp.where(alone, culprit, drop)

    variance = jnp.maximum(total / jnp.maximum(task.dof, 1), floor)
    back = out & mask.on_trial & ~(share > wild * variance)
    drop &= ~groups.anywhere(back.any(0))
    too_few = (mask.keep & ~drop).sum(0) < len(setup.free) - setup.shared
    drop &= ~too_few
    returns = mask.returns
    if setup.readmit:
        settled = ~groups.anywhere((drop | back).any(0))
        returning = out & settled & (misfit < threshold) & (returns < READMISSIONS)
        back, returns = back | returning, returns + returning
    astray = (alone & groups.anywhere(drop.any(0))) | (mask.on_trial & (state.status != 0))
    return Mask((mask.keep & ~drop) | back, jnp.zeros_like(too_few), returns, too_few), astray


def _leverage(problem: Problem, state: lm.State) -> Array:
    """The variance of the fit at each point, in units of the point's own."""
    factors = eliminate(state.quadratic.system, problem.groups, jnp.zeros(state.params.shape, bool))
    along = factors.project(problem.rows(state.params)[:, :-1])
    return add_up(along**2, axis=1)


def fit_and_clip(
    problem: Problem,
    summary: Summary,
    make_task: Callable,
    opening: lm.State,
    stragglers: Array,
    settings: Settings,
) -> tuple[lm.State, clipping.Mask]:
    """Alternate fitting with dropping the points that are too far from the fit."""
    readings = readings_of(problem) if problem.setup.robust_clip else None

    def refit(state: lm.State, mask: clipping.Mask, stragglers: Array) -> tuple:
        kept = problem.weighted(problem.points.weight * mask.keep)
        task = make_task(kept, summarize(kept.points, kept.count, kept.tiling), state.status)
        state = lm.minimize(task, state, stragglers)
        alive = problem.weighted(
            jnp.where(state.status < Status.NONFINITE, problem.points.weight, 0)
        )
        living = mask._replace(keep=mask.keep & (alive.points.weight > 0))
        revised, astray = clipping.revise(alive, task, state, living, readings, settings)
        changed = (revised.keep != mask.keep).any(0) & (state.status < Status.NONFINITE)
        start = jnp.where(astray, opening.params, state.params)
        return state, revised, problem.groups.anywhere(changed), start

    return refit_until_settled(refit, opening, clipping.first_mask(problem, summary), stragglers)
