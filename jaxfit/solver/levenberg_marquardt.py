"""Levenberg-Marquardt in its trust-region form, for every lane of a chunk at once.

With residuals r and the model's Jacobian J, both in units of the noise, the cost F near θ is

    F(θ + d) ≈ F(θ) − (2 dᵀJᵀr − dᵀJᵀJ d),

where the bracket is the *predicted reduction*. Each ``_iterate`` is one pass over the data:

1. Evaluate F, JᵀJ and Jᵀr at the trial point.
2. Accept or refuse it by the ratio of the actual to the predicted reduction, and resize the trust
   region to match (``_assess_trial``). A trial that has climbed the side of a curved valley first
   gets a short step back down: the second-order correction of ``valleys``.
3. Solve for the Gauss-Newton step. Its predicted reduction is the *decrement*: the squared distance
   to the minimum, in standard errors times the noise's variance (``_gauss_newton``).
4. Stop if that distance is negligible, or if steps achieve nothing (``_stopping_status``).
5. Damp the step until it fits the trust region and the bounds, which gives the next trial point
   (``_next_trial``). Close to the minimum it may be a quasi-Newton step (``_with_secant``).

Steps 2 and 5 follow MINPACK's ``lmder`` (Moré, "The Levenberg-Marquardt algorithm: implementation
and theory", Lecture Notes in Mathematics 630). The QR pass, which only the curves in doubt reach,
also copes with valleys that have no end and, if it stalls, with ``kinks``. A first reading can skip
``bundle``, ``cuts`` and ``valley``, which are None in the fast pass.

Arrays are ``(C,)`` unless they say otherwise. ``once`` changes no value: it tells the compiler to
store one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend.routines import once, subroutine
from jaxfit._backend.sums import add_up
from jaxfit._backend.unrolling import while_loop
from jaxfit.solver import kinks, trust_region, valleys
from jaxfit.solver.groups import Groups
from jaxfit.solver.linalg import Factors, QRFactor, System, gradient, solve
from jaxfit.solver.normal_equations import WIDE, Cholesky, NormalEquations
from jaxfit.solver.trust_region import Region, constrained_step, pressed
from jaxfit.status import Status

RUNNING = -1  # the status of a curve that has not ended
POSTPONED = -2  # and of one that was left for a later call

_ACCEPTABLE_RATIO = 1e-4  # of the actual to the predicted reduction, as in MINPACK
_RIDGE = 1e-3  # the cost of a logarithm's longest step, in variances of the noise
_RIDGE_SHARE = 0.1  # and the most that it may be of the decrement
_RIDGE_TOLERANCE = 1e-3  # a change of ridge that alters the decrement by less is ignored
_CONTRACTION = 0.8  # a decrement that falls to this share of the last is progress
_STALL_STEPS = 3  # steps without progress, after which a fit ends
_CLOSE_ENOUGH = 1e-6  # the decrement, in variances, at which a fit that can go no further converged
_ROUNDING_MARGIN = 10  # by which a model may round worse than its size suggests
_LARGEST_COST_NOISE = 1e-3  # in variances, for a cost that is not a sum of squares
_NEAR = 1.0  # the squared length of a step, in standard errors, over which the curvature is steady
_MOST_GAIN = 10  # the factor by which a quasi-Newton step's gain may differ from the decrement


class QuadraticModel(NamedTuple):
    """The cost at a point and its quadratic model there."""

    cost: Array  # each lane's own part of F
    system: System  # JᵀJ, Jᵀr and rᵀr
    patched: Array  # some derivative was not finite and was replaced, or the cost was relaxed


class Task(NamedTuple):
    """What stays the same through a minimisation."""

    evaluate: Callable[[Array], QuadraticModel]  # at (P, C) parameters
    groups: Groups  # which lanes are fitted together
    low: Array  # (P, C): the lower bounds
    high: Array  # (P, C): the upper bounds
    max_step: Array | None  # (P, C): the longest move in one step, finite for a logarithm
    dof: Array  # the group's degrees of freedom
    magnitude: Array  # Σ (y/sigma)², which sets the rounding error of the residuals
    largest_variance: Array  # of the residuals: 1 where sigma is absolute, else infinity
    tol: Array  # scalar: the distance to the minimum, in standard errors, at which to stop
    max_iter: Array  # the most steps to take
    cautious: Array  # scalar: whether to keep steps short relative to the start
    linear: bool  # the quadratic model is exact
    damped: bool  # if not, this is Gauss-Newton, whose steps are only ever shortened
    least_squares: bool = True  # the cost is the sum of the rows' squared residuals
    stages: Callable | None = None  # (task, state, stragglers): minimises by way of easier costs


class State(NamedTuple):
    """What one iteration hands to the next. The lanes of a group agree on its totals."""

    params: Array  # (P, C): the best point so far
    quadratic: QuadraticModel  # at that point
    status: Array  # RUNNING, or the Status that the fit ended with
    iterations: Array  # steps tried: -1 until the start has been evaluated
    scale: Array  # (P, C): D, the largest norm that each column of J has had
    radius: Array  # of the trust region |D·step| <= radius
    decrement: Array  # the Gauss-Newton step's predicted reduction
    newton_step: Array | None  # (P, C): that step, where the last steps are quasi-Newton
    stagnant: Array  # steps since there was measurable progress
    trial: Array  # (P, C): the point to evaluate next
    step: Array  # (P, C): trial − params, which costs a GPU a launch to work out again
    predicted_reduction: Array  # of the cost, at the trial
    corrected: Array  # the trial is a refused one with a second-order correction
    bundle: kinks.Bundle | None  # where kinks are followed, points that were tried
    valley: valleys.Valley | None  # in the QR pass, how the fit has been moving


def select(condition: Array, yes: Any, no: Any) -> Any:
    """Choose between two trees of arrays, lane by lane."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def begin(
    start: Array,
    status: Array,
    form: Callable[[Array], System],
    follow_kinks: bool = False,
    secant: bool = False,
) -> State:
    """The state whose first iteration evaluates ``start``. ``form`` is the type of its system."""
    zero, size, count = jnp.zeros_like(start[0]), len(start) + 1, jnp.zeros_like(status)
    empty = form(jnp.zeros((size, size, *zero.shape), zero.dtype))
    zeros, qr = 0 * start, isinstance(empty, QRFactor)
    return State(
        params=start,
        quadratic=QuadraticModel(zero, empty, zero > 0),
        status=status,
        iterations=count - 1,
        scale=zeros,
        radius=zero,
        decrement=zero,
        newton_step=zeros if secant else None,
        stagnant=count,
        trial=start,
        step=zeros,
        predicted_reduction=zero,
        corrected=zero > 0,
        bundle=kinks.Bundle.empty(start) if follow_kinks else None,
        valley=valleys.Valley.at(start) if qr else None,
    )


def restart(state: State, start: Array) -> State:
    """``begin`` again in the same way, with every lane running."""
    running = jnp.full_like(state.status, RUNNING)
    form, secant = type(state.quadratic.system), state.newton_step is not None
    return begin(start, running, form, state.bundle is not None, secant)


def minimize(task: Task, state: State, stragglers: Array) -> State:
    """Iterate until no more than ``stragglers`` lanes are still running."""
    if task.stages:
        return task.stages(task._replace(stages=None), state, stragglers)

    def busy(state: State) -> Array:
        return (state.status == RUNNING).sum(dtype=jnp.int32) > stragglers

    def loop() -> State:
        return while_loop(busy, lambda old: _iterate(task, old), state, NormalEquations, WIDE + 1)

    return subroutine(loop)()


def _iterate(task: Task, old: State) -> State:
    at_trial = task.evaluate(old.trial)
    state = once(_assess_trial(task, old, at_trial))
    state, local = _local_model(state, at_trial)

    newton = _gauss_newton(task, state, local)
    state = _with_progress(task, old, state, newton)
    status = jnp.where(state.status == RUNNING, _stopping_status(task, state), state.status)
    state = state._replace(status=status)

    if old.newton_step is not None:
        state = state._replace(newton_step=newton.factors.step)
        newton = _with_secant(task, old, state, newton)
    trial = _next_trial(task, state, local, newton)
    trial, step = once((trial, trial - state.params))
    predicted = task.groups.total(local.predicted_reduction(trial - local.origin))
    if newton.updated is not None:  # at the minimum of any quadratic model it is stepᵀJᵀr
        along = task.groups.dot(step, gradient(local.system, task.groups))
        predicted = jnp.where(newton.updated, along, predicted)
    # A corrected step is held to what was predicted for it before the correction.
    predicted = jnp.where(state.corrected, old.predicted_reduction, predicted)
    bundle = _bundle_with_room(state, local, trial, newton)
    return state._replace(trial=trial, step=step, predicted_reduction=predicted, bundle=bundle)


# Accepting or refusing the trial point


def _assess_trial(task: Task, old: State, at_trial: QuadraticModel) -> State:
    """Accept the trial point, refuse it, or have it corrected; and resize the trust region."""
    groups, first = task.groups, old.iterations < 0
    finite = jnp.isfinite(at_trial.cost + add_up(at_trial.system.squares()))
    status = jnp.where((old.status == RUNNING) & first & ~finite, int(Status.NONFINITE), old.status)
    running = status == RUNNING
    group_running = groups.anywhere(running)

    fall = jnp.where(finite, old.quadratic.cost - at_trial.cost, -jnp.inf)
    actual_reduction = groups.total(jnp.where(running, fall, 0))
    noise = _cost_noise(task, old)
    measurable = jnp.abs(old.predicted_reduction) > noise
    ratio = _reduction_ratio(actual_reduction, old.predicted_reduction, noise)
    correctable = _correctable(task, old, ratio) & measurable
    correct = group_running & correctable & valleys.needs_correction(old.valley, ratio)
    accept = group_running & ~correct & (first | (ratio > _ACCEPTABLE_RATIO))
    accept, correct = once((accept, correct))

    quadratic = select(accept & running, at_trial, old.quadratic)
    squares = quadratic.system.squares()
    residual_norm = jnp.sqrt(groups.total(squares[-1]))
    scale = trust_region.cautious_scale(old.scale, old.trial, residual_norm, task.cautious & first)
    scale = jnp.maximum(scale, jnp.sqrt(groups.join(squares[:-1])))

    length = trust_region.length(old.step, scale, groups)
    radius = trust_region.updated_radius(old.radius, length, ratio, correctable, correct)
    opening = trust_region.first_radius(old.trial, scale, residual_norm, groups, running)
    opening = jnp.where(task.linear or not task.damped, jnp.inf, opening)
    bundle, reopen = old.bundle, first
    if old.bundle is not None:
        bundle = old.bundle.after_trial(ratio, old.predicted_reduction, _variance(task, old), noise)
        reopen |= bundle.in_use & ~old.bundle.in_use  # the region shrank for want of the cuts
    return old._replace(
        params=jnp.where(accept, old.trial, old.params),
        quadratic=quadratic,
        status=status,
        iterations=old.iterations + group_running,
        scale=scale,
        radius=jnp.where(reopen, opening, radius),
        stagnant=jnp.where(first | (actual_reduction > noise), 0, old.stagnant + ~measurable),
        corrected=correct,
        bundle=bundle,
        valley=old.valley and old.valley.after_trial(ratio, correct),
    )


def _reduction_ratio(actual: Array, predicted: Array, noise: Array) -> Array:
    """ρ = actual / predicted reduction, which is 1 if the quadratic model is right.

    Where rounding keeps the cost from telling two points apart the gradient still can, so there the
    model is trusted.
    """
    unmeasurable = (jnp.abs(predicted) <= noise) & (actual >= -noise)
    return jnp.where(unmeasurable, 1, jnp.where(predicted > 0, actual / predicted, -1))


def _correctable(task: Task, old: State, ratio: Array) -> Array:
    """Whether the trial may have a second-order correction before it is given up."""
    first = task.damped & (old.iterations >= valleys.PLAIN_ITERATIONS) & ~old.corrected
    return first if old.valley is None else first | old.valley.worth_repeating(ratio)


# The model of the cost


class _Local(NamedTuple):
    """The model of the cost around the point that the next step sets out from."""

    origin: Array  # (P, C)
    system: Any  # a System: the quadratic model
    cuts: kinks.Cuts | None  # what is known of kinks nearby

    def predicted_reduction(self, step: Array) -> Array:
        smooth = self.system.predicted_reduction(step)
        return smooth if self.cuts is None else smooth - self.cuts.heights(step).max(0)


def _local_model(state: State, at_trial: QuadraticModel) -> tuple[State, _Local]:
    """A correction sets out from the refused trial, and any other step from the best point.

    Where kinks are followed, the trial joins the state's bundle first.
    """
    origin, (cost, system, _) = select(
        state.corrected, (state.trial, at_trial), (state.params, state.quadratic)
    )
    if state.bundle is None:
        return state, _Local(origin, system, None)
    assert isinstance(at_trial.system, QRFactor)
    running = state.status == RUNNING
    bundle = once(state.bundle.including(state.trial, at_trial.cost, at_trial.system, running))
    return state._replace(bundle=bundle), _Local(origin, system, bundle.cuts(origin, cost, system))


def _bundle_with_room(
    state: State, local: _Local, trial: Array, newton: "_GaussNewton"
) -> kinks.Bundle | None:
    """The bundle without a point that shapes neither the next step nor the Gauss-Newton one."""
    if state.bundle is None or (cuts := local.cuts) is None:
        return None
    slack = jnp.fmin(cuts.slack(trial - local.origin), cuts.slack(newton.factors.step))
    return state.bundle.with_room(slack, state.params, state.trial, state.status == RUNNING)


# The Gauss-Newton step


class _GaussNewton(NamedTuple):
    """The step that no trust region restrains."""

    factors: Factors | Cholesky  # the step, and the inverse of JᵀJ
    decrement: Array  # its predicted reduction
    held: Array  # (P, C): the parameters that a bound keeps where they are
    ridge: Array  # (P, C): the least damping for the step that is taken
    outdated: Array | bool = False  # ``factors`` had too much more ridge to serve for that step
    weights: Array | None = None  # (K, C): of the cuts
    updated: Array | None = None  # the lanes whose step ``_with_secant`` has replaced


def _gauss_newton(task: Task, state: State, local: _Local) -> _GaussNewton:
    """Solve (JᵀJ + ridge) d = Jᵀr.

    A logarithm can run off to infinity for ever smaller reductions. A ridge of _RIDGE·s²/max_step²
    ends that, and is far too little to matter to a parameter that the data have any hold on.
    """
    if task.max_step is None:
        return _solve_within_bounds(task, state, local, None)
    ridge = once(_RIDGE * _variance(task, state))
    newton = _solve_within_bounds(task, state, local, ridge / task.max_step**2)
    step, decrement = newton.factors.step, once(newton.decrement)
    # The step that is taken gets less, or it would crawl for the last of the way.
    less = jnp.minimum(ridge, _RIDGE_SHARE * decrement)
    change = (ridge - less) * task.groups.dot(step, step / task.max_step**2)
    outdated = change > _RIDGE_TOLERANCE * decrement
    return newton._replace(decrement=decrement, ridge=less / task.max_step**2, outdated=outdated)


def _solve_within_bounds(
    task: Task, state: State, local: _Local, ridge: Array | None
) -> _GaussNewton:
    """The step of the parameters that are not pressed against a bound."""
    groups, (origin, system, cuts) = task.groups, local
    on_bounds, none = (origin <= task.low, origin >= task.high), jnp.zeros_like(origin)
    if cuts is None:
        held = pressed(*on_bounds, gradient(system, groups))
        factors = solve(system, groups, held, ridge)
        return _GaussNewton(
            factors, groups.total(system.predicted_reduction(factors.step)), held, none
        )
    ridge, running = none if ridge is None else ridge, groups.anywhere(state.status == RUNNING)
    step = kinks.gauss_newton(system, cuts, groups, on_bounds, ridge, running)
    decrement = step.decrement(system, cuts, ridge, groups)
    return _GaussNewton(step.factors, decrement, step.held, none, weights=step.weights)


def _with_secant(task: Task, old: State, state: State, newton: _GaussNewton) -> _GaussNewton:
    """Close to the minimum, a quasi-Newton step in the place of the Gauss-Newton one.

    JᵀJ lacks the Hessian's term Σ rᵢ·∇²rᵢ, so Gauss-Newton converges only linearly. The last step s
    changed g = Jᵀr by −y, which shows the true curvature along s. One BFGS update of (JᵀJ)⁻¹ takes
    that in (Nocedal and Wright, "Numerical Optimization", equation 6.17):

        α = sᵀg / sᵀy,   d = (JᵀJ)⁻¹(g − αy),   step = d + (α − yᵀd / sᵀy)·s.

    JᵀJ has hardly changed, so (JᵀJ)⁻¹y is the difference of the last two Gauss-Newton steps. After
    a refused trial y is zero, and nothing is updated. The stopping tests never read this step.
    """
    assert old.newton_step is not None
    groups, plain, s = task.groups, newton.factors.step, old.step
    g = gradient(state.quadratic.system, groups)
    y = gradient(old.quadratic.system, groups) - g
    curvature = groups.dot(s, y)
    alpha = groups.dot(s, g) / curvature
    d = plain - alpha * (old.newton_step - plain)
    step = jnp.where(newton.held, 0, d + (alpha - groups.dot(y, d) / curvature) * s)
    gain = groups.dot(g, step) / newton.decrement
    updated = (curvature > 0) & (curvature < _NEAR * _variance(task, state)) & ~old.corrected
    updated = once(updated & (gain > 1 / _MOST_GAIN) & (gain < _MOST_GAIN))
    step = once(jnp.where(updated, step, plain))
    return newton._replace(factors=newton.factors._replace(step=step), updated=updated)


def _with_progress(task: Task, old: State, state: State, newton: _GaussNewton) -> State:
    """Record what the stopping tests read. They are of the best point, not of a refused trial."""
    decrement = jnp.where(state.corrected, old.decrement, newton.decrement)
    # A fall of the decrement is progress, even if the cost cannot show it.
    stagnant = jnp.where(decrement < _CONTRACTION * old.decrement, old.stagnant, state.stagnant)
    bundle, valley = state.bundle, state.valley
    if bundle is not None and newton.weights is not None:
        current = (state.status == RUNNING) & ~state.corrected
        bundle = bundle._replace(weights=jnp.where(current, newton.weights, bundle.weights))
    if valley is not None:
        cost = task.groups.total(state.quadratic.cost)
        valley = valley.marked(state.params, cost, state.iterations, _variance(task, state))
    return state._replace(decrement=decrement, stagnant=stagnant, bundle=bundle, valley=valley)


# The stopping tests


def _stopping_status(task: Task, state: State) -> Array:
    """RUNNING, or why the fit ends. A short step proves nothing, as damping can make any short."""
    stalled = state.stagnant >= _STALL_STEPS
    converged = _within_tolerance(task, state) | (stalled & _at_noise_floor(task, state))
    status = jnp.where(state.iterations >= task.max_iter, int(Status.MAX_ITERATIONS), RUNNING)
    status = jnp.where(stalled, int(Status.STALLED), status)
    status = jnp.where(_running_away(task, state, stalled), int(Status.UNDETERMINED), status)
    return jnp.where(converged, int(Status.CONVERGED), status).astype(state.status.dtype)


def _within_tolerance(task: Task, state: State) -> Array:
    """decrement <= tol²·s² + |rounding error of r|²: within ``tol`` errors of the minimum."""
    within = state.decrement <= task.tol**2 * _variance(task, state) + rounding(task, state)
    # A linear model's step is exact, so it is always worth taking.
    return within & (state.iterations > 0) if task.linear else within


def _at_noise_floor(task: Task, state: State) -> Array:
    """Whether what is left to gain is too little for the cost to show, or to matter.

    A model can round worse than its size suggests: by cancelling, or by integrating an ODE.
    """
    variance, noise = _variance(task, state), _cost_noise(task, state)
    if not task.least_squares:  # one point's cost can drown the others', but not their gradient
        largest = _LARGEST_COST_NOISE * variance + _ROUNDING_MARGIN * rounding(task, state)
        noise = jnp.minimum(noise, largest)
    return state.decrement <= _CLOSE_ENOUGH * variance + _ROUNDING_MARGIN * noise


def _running_away(task: Task, state: State, stalled: Array) -> Array | bool:
    """Whether a parameter has doubled while the cost stayed level, and there is no end in sight.

    A fit that nears a minimum has less left to gain than it has gained, and one that does not,
    more. A logarithm's ridge hides that.
    """
    if (valley := state.valley) is None:
        return False
    logarithmic = task.max_step is not None and task.max_step < jnp.inf
    doubled = valley.doubled(state.params, state.scale, _variance(task, state), logarithmic)
    receding = state.decrement > valley.cost - task.groups.total(state.quadratic.cost)
    away = task.groups.anywhere((doubled & (receding | logarithmic)).any(0))
    stalled &= state.bundle is not None  # or else a kink may be all that is in the way
    return away & (stalled | valley.level_for_long(state.iterations))


def _variance(task: Task, state: State) -> Array:
    """s², the variance of the noise: rᵀr / dof, or the known one if that is smaller."""
    estimate = _sum_of_squares(task, state) / jnp.maximum(task.dof, 1)
    return jnp.minimum(estimate, task.largest_variance)


def _sum_of_squares(task: Task, state: State) -> Array:
    """A group's rᵀr.

    Another cost divides its rows by the root of a curvature. Far from the optimum that can be so
    slight that their squares say nothing of the misfit, and the cost is the better measure.
    """
    squares = task.groups.total(state.quadratic.system.squares()[-1])
    if task.least_squares:
        return squares
    return jnp.minimum(squares, task.groups.total(jnp.abs(state.quadratic.cost)) + task.dof)


def rounding(task: Task, state: State) -> Array:
    """|e|² = ε²·(|y|² + Σ |Jⱼθⱼ|²), where e is the rounding error of a group's residuals."""
    terms = add_up(state.quadratic.system.squares()[:-1] * state.params**2)
    return jnp.finfo(terms.dtype).eps ** 2 * task.groups.total(task.magnitude + terms)


def _cost_noise(task: Task, state: State) -> Array:
    """The rounding error of a group's cost: |r + e|² − |r|², and that of the sum itself."""
    error, squares = rounding(task, state), _sum_of_squares(task, state)
    summing = jnp.finfo(error.dtype).eps * task.groups.total(jnp.abs(state.quadratic.cost))
    return 2 * jnp.sqrt(squares) * jnp.sqrt(error) + error + 4 * summing


# The next trial point


def _next_trial(task: Task, state: State, local: _Local, newton: _GaussNewton) -> Array:
    """The origin plus the best step within the trust region. It lands on a bound exactly."""
    groups, (origin, system, cuts) = task.groups, local
    to_low, to_high = task.low - origin, task.high - origin
    max_step = jnp.inf if task.max_step is None else task.max_step
    radius = valleys.relative_length(state.valley, state.corrected) * state.radius
    region = Region(
        low=jnp.maximum(to_low, -max_step),
        high=jnp.minimum(to_high, max_step),
        held=newton.held,
        scale=state.scale,
        radius=radius if task.damped else radius + jnp.inf,
        ridge=newton.ridge,
    )
    running = groups.anywhere(state.status == RUNNING)
    adjust = cuts and (lambda factors, lanes: cuts.applied(factors, groups, lanes)[0])
    step = constrained_step(
        system, groups, region, newton.factors, running, newton.outdated, adjust
    )
    if not task.damped:
        step *= jnp.minimum(1, state.radius / trust_region.length(step, state.scale, groups))
    return jnp.where(step <= to_low, task.low, jnp.where(step >= to_high, task.high, origin + step))


# Minimising again and again, as clipping and a robust loss's scale do


class _Round(NamedTuple):
    state: State
    weighting: Any  # whatever is revised between fits: a mask of points, or a scale
    iterations: Array  # of all rounds so far


def refit_until_settled(
    refit: Callable[[State, Any, Array], tuple[State, Any, Array, Array]],
    state: State,
    weighting: Any,
    stragglers: Array,
) -> tuple[State, Any]:
    """Repeat ``refit(state, weighting, stragglers)`` until no lane's weighting changes.

    It gives the fit, the next weighting, the lanes for which that differs, and their next start.
    """

    def once_more(last: _Round) -> _Round:
        allowed = jnp.maximum(stragglers - (last.state.status == POSTPONED).sum(), 0)
        state, revised, changed, start = refit(last.state, last.weighting, allowed)
        ran = last.state.status == RUNNING
        changed &= ran & (state.status >= 0) & (state.status < Status.NONFINITE)
        done = state._replace(status=jnp.where(state.status < 0, POSTPONED, state.status))
        return _Round(
            select(changed, restart(state, start), done),
            select(ran, revised, last.weighting),
            last.iterations + jnp.where(ran, jnp.maximum(state.iterations, 0), 0),
        )

    first = _Round(state, weighting, jnp.zeros_like(state.iterations))
    last = lax.while_loop(lambda r: (r.state.status == RUNNING).any(), once_more, first)
    return last.state._replace(iterations=last.iterations), last.weighting
