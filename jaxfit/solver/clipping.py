"""k-sigma clipping: fit, give no weight to the points that are too far from the fit, and repeat.

The rule is to drop the points at k sigma or more, but in one round only those beyond half of the
largest residual. That protects good points from an outlier that pulls the fit a little. Two more
safeguards cover one that pulls it so far that its own residual is no longer the largest:

- If deleting a single influential point would explain nearly all of the misfit, it goes alone.
- A nonlinear model can leave the data altogether to reach a gross outlier. So its first fit is made
  without the most extreme point, which comes back unless it proves to be one.

Any other point that is dropped stays out, unless ``readmit`` lets it back a few times. So the mask
comes to rest, as it otherwise only shrinks.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxfit._backend.routines import numbers
from jaxfit._backend.sums import add_up
from jaxfit.parameters import Parameters
from jaxfit.solver import levenberg_marquardt as lm
from jaxfit.solver.covariance import Solution
from jaxfit.solver.groups import Groups
from jaxfit.solver.linalg import eliminate
from jaxfit.solver.objective import MakeTask
from jaxfit.solver.points import Points, Summary, summarize
from jaxfit.solver.problem import Problem, Settings
from jaxfit.solver.scale import Readings, readings_of, robust_scale, rounding_scale
from jaxfit.status import Status

OF_THE_WORST = 0.5  # the share of the largest residual that a point must exceed, to go this round
GROSS = 25.0  # standard deviations from the fit to the other points, which make a gross outlier
INFLUENTIAL = 0.05  # the leverage below which a point cannot hide by pulling the fit
DOMINANT = 4.0  # how many times the rest of chi2 one point must account for, to go alone
ABOVE_ROUNDING = 100.0  # the factor by which a misfit must exceed its rounding error to be real
SPARE_POINTS = 3  # beyond the parameters, that it takes to leave one out or to judge it as gross
LEAST_ROOM = 1e-8  # for 1 − h, which is zero for a point that the fit passes through
READMISSIONS = 3  # for each point, so that a mask that cycles comes to rest
OVERCLIPPED = 1 / 4  # the share of a curve's points beyond which their loss is not to be trusted


class Mask(NamedTuple):
    """Which points count in the next fit."""

    keep: Array  # (N, C)
    provisional: Array  # (C,): the one point that is out was only left out of the first fit
    returns: Array  # (N, C): how often each point has come back
    exhausted: Array  # (C,): more should go, but too few would be left


def fit_and_clip(
    problem: Problem,
    summary: Summary,
    make_task: MakeTask,
    first: lm.State,
    stragglers: Array,
    settings: Settings,
) -> tuple[lm.State, Mask]:
    """Alternate fitting with revising the mask, until that stays as it is."""
    readings = readings_of(problem) if problem.setup.robust_clip else None
    weight = problem.points.weight

    def refit(state: lm.State, mask: Mask, stragglers: Array) -> tuple:
        kept = problem.weighted(weight * mask.keep)
        task = make_task(kept, summarize(kept.points, kept.count, kept.tiling), state.status)
        state = lm.minimize(task, state, stragglers)

        # A curve that could not be fitted must add nothing to its group's sums.
        fitted = state.status < Status.NONFINITE
        whole = problem.weighted(jnp.where(fitted, weight, 0))
        last = mask._replace(keep=mask.keep & (whole.points.weight > 0))
        revised, restart = _revise(whole, task, state, last, readings, settings.k)
        changed = problem.groups.anywhere((revised.keep != mask.keep).any(0) & fitted)
        return state, revised, changed, jnp.where(restart, first.params, state.params)

    return lm.refit_until_settled(refit, first, _first_mask(problem, summary), stragglers)


def report(
    solution: Solution, mask: Mask, offered: Array, points: Points
) -> tuple[Solution, Array]:
    """The solution with its count of clipped points, and the ``(N, C)`` points that were kept."""
    fitted = solution.status < Status.NONFINITE
    clipped = jnp.where(fitted, offered - solution.n_points, 0)
    over = (solution.status >= 0) & (solution.status <= Status.UNDETERMINED)
    over &= (clipped > OVERCLIPPED * offered) | mask.exhausted
    status = jnp.where(over, int(Status.OVERCLIPPED), solution.status)
    solution = solution._replace(status=status, n_clipped=clipped, n_points=offered - clipped)
    return solution, jnp.where(fitted, mask.keep, points.weight > 0)


def most_extreme(points: Points, summary: Summary, parameters: int) -> Array:
    """``(N, C)``: each curve's point that is farthest from its mean, if the fit can spare one."""
    distance = jnp.abs(points.y - summary.mean) * points.weight
    return (numbers(distance) == distance.argmax(0)) & (
        summary.n_points >= parameters + SPARE_POINTS
    )


def _first_mask(problem: Problem, summary: Summary) -> Mask:
    counted = problem.points.weight > 0
    out = jnp.zeros_like(counted)
    if not problem.setup.linear:
        out = counted & most_extreme(problem.points, summary, len(problem.setup.parameters.free))
    provisional = problem.groups.anywhere(out.any(0))
    return Mask(counted & ~out, provisional, out.astype(jnp.int8) * 0, jnp.zeros_like(provisional))


class _Misfits(NamedTuple):
    """What the latest fit says of a chunk's points. Totals are over each group."""

    size: Array  # (N, C): |residual|/sigma
    leverage: Array  # (N, C)
    deletion_chi2: Array  # (N, C): the change in chi2 if the point were dropped, or added
    chi2: Array  # of the points that are kept
    dof: Array
    residual_scale: Array  # the size of one standard deviation: 1, or a robust scale
    least_variance: Array  # that the noise can have, given its rounding


def _revise(
    problem: Problem,
    task: lm.Task,
    state: lm.State,
    mask: Mask,
    readings: Readings | None,
    k: Array,
) -> tuple[Mask, Array]:
    """The next mask, and which curves should start afresh, as an outlier had captured their fit."""
    setup, groups = problem.setup, problem.groups
    out, pinned = (problem.points.weight > 0) & ~mask.keep, task.low == task.high
    misfits = _measure(problem, task, state, mask.keep, pinned, readings)
    threshold, gross = k * misfits.residual_scale, jnp.maximum(GROSS, k) ** 2

    drop, beyond = _beyond_threshold(misfits, mask.keep, threshold, groups)
    # An outlier can stay below the threshold by inflating the scale that it is judged by.
    suspect = beyond | (setup.robust_clip & jnp.isfinite(misfits.residual_scale))
    culprit, alone = _single_culprit(misfits, mask.keep, beyond, suspect, gross, groups)
    drop = jnp.where(alone, culprit, drop)

    # The point that was left out of the first fit comes back before any other goes.
    back = out & mask.provisional & ~_is_gross(misfits, gross)
    drop &= ~groups.anywhere(back.any(0))
    exhausted = (mask.keep & ~drop).sum(0) < _points_needed(setup.parameters, pinned)
    drop &= ~exhausted

    returns = mask.returns
    if setup.readmit:
        settled = ~groups.anywhere((drop | back).any(0))
        returning = out & settled & (misfits.size < threshold) & (returns < READMISSIONS)
        back, returns = back | returning, returns + returning
    restart = alone & groups.anywhere(drop.any(0))
    restart |= mask.provisional & (state.status != Status.CONVERGED)
    return Mask((mask.keep & ~drop) | back, jnp.zeros_like(exhausted), returns, exhausted), restart


def _is_gross(misfits: _Misfits, gross: Array) -> Array:
    """Whether adding a point would raise chi2 by more than so many variances of the others."""
    variance = jnp.maximum(misfits.chi2 / jnp.maximum(misfits.dof, 1), misfits.least_variance)
    return misfits.deletion_chi2 > gross * variance


def _points_needed(parameters: Parameters, pinned: Array) -> Array:
    """One for each of a curve's own parameters that neither its bounds nor a prior settles."""
    own = parameters.among([*{*parameters.unshared} - {*parameters.priors}])
    return jnp.maximum((own & ~pinned).sum(0), bool(parameters.priors))


def _beyond_threshold(
    misfits: _Misfits, keep: Array, threshold: Array, groups: Groups
) -> tuple[Array, Array]:
    """The points at the threshold and beyond half of the worst, and which groups have any."""
    size = misfits.size
    worst = groups.largest(jnp.where(keep, size, 0).max(0))
    return keep & (size >= threshold) & (
        (size > OF_THE_WORST * worst) | (size == worst)
    ), worst >= threshold


def _single_culprit(
    misfits: _Misfits, keep: Array, beyond: Array, suspect: Array, gross: Array, groups: Groups
) -> tuple[Array, Array]:
    """Each group's most influential point, and whether it accounts for nearly all of chi2."""
    candidates = jnp.where(keep & (misfits.leverage > INFLUENTIAL), misfits.deletion_chi2, 0)
    largest, dof = groups.largest(candidates.max(0)), misfits.dof
    rest = jnp.maximum(misfits.chi2 - largest, 0)
    dominant = (largest > DOMINANT * rest) & (dof > 1)
    is_gross = (largest > gross * jnp.maximum(rest / (dof - 1), misfits.least_variance)) & (
        dof > SPARE_POINTS
    )
    culprit = (numbers(candidates) == candidates.argmax(0)) & (candidates == largest)
    return culprit, (beyond & dominant) | (suspect & is_gross)


def _measure(
    problem: Problem,
    task: lm.Task,
    state: lm.State,
    keep: Array,
    pinned: Array,
    readings: Readings | None,
) -> _Misfits:
    """With ``readings``, the unit is the residuals' robust scale."""
    groups, absolute = problem.groups, problem.setup.objective.absolute
    counted = problem.points.weight > 0
    size = jnp.nan_to_num(jnp.abs(problem.terms(state.params).misfit), nan=jnp.inf)
    rounding = ABOVE_ROUNDING * jnp.sqrt(lm.rounding(task, state))
    unit, least = jnp.ones_like(rounding), jnp.maximum(rounding**2, absolute)
    if readings is not None:
        least = jnp.maximum(least, rounding_scale(size, counted, readings, groups) ** 2)
        used = groups.total(keep.sum(0))
        unit = robust_scale(size, counted, readings, groups, used - task.dof, interpolates=False)
        # Fitted residuals are smaller than the errors behind them, by the degrees of freedom used.
        unit *= jnp.sqrt(used / jnp.maximum(task.dof, 1))
        # An exact fit has no scale of its own. A given sigma is only ever widened.
        unit = jnp.where(unit > rounding / jnp.sqrt(used), unit, jnp.where(absolute, 0, jnp.inf))
        unit = jnp.maximum(unit, absolute)

    # Deleting a point of leverage h lowers chi2 by r²/(1 − h), and adding one raises it r²/(1 + h).
    leverage = _leverage(problem, state, pinned)
    deletion_chi2 = size**2 / jnp.where(keep, jnp.maximum(1 - leverage, LEAST_ROOM), 1 + leverage)
    chi2 = groups.total(jnp.where(keep, size**2, 0).sum(0))
    return _Misfits(size, leverage, deletion_chi2, chi2, task.dof, unit, least)


def _leverage(problem: Problem, state: lm.State, pinned: Array) -> Array:
    """h = j·(JᵀJ)⁻¹·jᵀ: the variance of the fit at each point, in units of the point's own."""
    factors = eliminate(state.quadratic.system, problem.groups, pinned)
    along = factors.project(problem.rows(state.params)[:, :-1])
    return add_up(along**2, axis=1)
