"""Levenberg-Marquardt, with MINPACK's trust region, for every lane of a chunk at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend.routines import once, subroutine
from jaxfit._backend.sums import add_up
from jaxfit._backend.unrolling import while_loop
from jaxfit.solver import levenberg_marquardt as lm
from jaxfit.solver.groups import Groups
from jaxfit.solver.linalg import Factors, System, gradient, solve
from jaxfit.solver.normal_equations import Cholesky
from jaxfit.solver.trust_region import Region, constrained_step
from jaxfit.status import Status

RUNNING = -1
_POOR, _GOOD = 0.25, 0.75  # shares of its promised gain that a step may deliver
_CORRECTION = 0.05  # the length of a correction, relative to the step that it corrects


class QuadraticModel(NamedTuple):
    """The cost at a point and its quadratic model there."""

    cost: Array
    system: System
    patched: Array  # some derivative was not finite and was replaced, or the cost was relaxed


class Task(NamedTuple):
    """What stays the same through a minimisation."""

    evaluate: Callable[[Array], QuadraticModel]
    groups: Groups
    low: Array
    high: Array
    max_step: Array | None  # (P, C): the longest move in one step, finite for a logarithm
    dof: Array
    magnitude: Array  # Σ (y/sigma)², which sets the rounding error of the residuals
    largest_variance: Array  # 1 where sigma is absolute, else infinity
    tol: Array
    max_iter: Array
    cautious: Array
    linear: bool
    damped: bool
    least_squares: bool = True  # the cost is the sum of the rows' squared residuals
    stages: Callable | None = None  # (task, state, stragglers): minimises by way of easier costs


class State(NamedTuple):
    params: Array
    quadratic: QuadraticModel
    status: Array
    iterations: Array
    scale: Array  # the largest norm that each Jacobian column has had
    radius: Array
    decrement: Array  # the undamped step's gain: the squared distance to the optimum
    idle: Array  # steps that achieved nothing measurable
    trial: Array
    move: Array  # from params to the trial
    promise: Array  # the gain that the quadratic model predicts for the trial
    corrected: Array  # the trial is a refused one, moved back towards the valley's floor


def select(condition: Array, yes: Any, no: Any) -> Any:
    """Choose between two trees of arrays, lane by lane."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def begin(start: Array, status: Array, form: Callable[[Array], System]) -> State:
    """The state whose first step evaluates ``start``."""
    zero, size = jnp.zeros_like(start[0]), len(start) + 1
    local = QuadraticModel(zero, form(jnp.zeros((size, size, *zero.shape), zero.dtype)), zero > 0)
    count = jnp.zeros_like(status)
    still = 0 * start
    return State(
        start, local, status, count - 1, still, zero, zero, count, start, still, zero, zero > 0
    )


def minimize(task: Task, state: State, stragglers: Array) -> State:
    """Step until no more than ``stragglers`` lanes are still running."""
    if task.stages:
        return task.stages(task._replace(stages=None), state, stragglers)

    def busy(state: State) -> Array:
        return (state.status == RUNNING).sum(dtype=jnp.int32) > stragglers

    return subroutine(lambda: while_loop(busy, lambda state: _step(task, state), state))()


def rounding(task: Task, state: State) -> Array:
    """The squared norm of the rounding error in a group's residuals."""
    terms = add_up(state.quadratic.system.squares()[:-1] * state.params**2)
    return jnp.finfo(terms.dtype).eps ** 2 * task.groups.total(task.magnitude + terms)


def _step(task: Task, old: State) -> State:
    """One pass over the data: judge the trial point, test for the end, and choose the next."""
    local = task.evaluate(old.trial)
    state = once(_judge(task, old, local))
    groups, correcting = task.groups, state.corrected
    params, system = select(
        correcting, (old.trial, local.system), (state.params, state.quadratic.system)
    )

    downhill = gradient(system, groups)
    held = ((params <= task.low) & (downhill <= 0)) | ((params >= task.high) & (downhill >= 0))
    newton, decrement, drag, outdated = _newton(task, state, system, held)
    decrement = jnp.where(correcting, old.decrement, decrement)
    state = state._replace(
        decrement=decrement, idle=jnp.where(decrement < 0.8 * old.decrement, old.idle, state.idle)
    )
    running = state.status == RUNNING
    status = jnp.where(running, _verdict(task, state), state.status)

    to_low, to_high = task.low - params, task.high - params
    stride = jnp.inf if task.max_step is None else task.max_step
    room = jnp.maximum(to_low, -stride), jnp.minimum(to_high, stride)
    radius = jnp.where(correcting, _CORRECTION, 1) * state.radius
    if not task.damped:  # Gauss-Newton keeps its direction, and is only ever shortened
        radius += jnp.inf
    active = groups.anywhere(status == RUNNING)
    region = Region(*room, held, state.scale, radius, drag)
    step = constrained_step(system, groups, region, newton, active, outdated)
    if not task.damped:
        step *= jnp.minimum(1, state.radius / _length(task, state, step))
    trial = jnp.where(
        step <= to_low, task.low, jnp.where(step >= to_high, task.high, params + step)
    )
    trial, move = once((trial, trial - state.params))
    promise = jnp.where(correcting, old.promise, groups.total(system.gain(trial - params)))
    return state._replace(status=status, trial=trial, move=move, promise=promise)


def _newton(
    task: Task, state: State, system: System, held: Array
) -> tuple[Factors | Cholesky, Array, Array, Array | bool]:
    """The undamped step, its gain, the drag that the step should have, and whether it had more."""
    groups = task.groups
    if task.max_step is None:
        newton = solve(system, groups, held)
        return newton, groups.total(system.gain(newton.step)), jnp.zeros_like(state.params), False
    # A logarithm can run off to infinity for ever smaller gains. A slight drag on it ends that,
    # and is far too little to matter to a parameter that the data have any hold on.
    slight = once(1e-3 * _variance(task, state))
    newton = solve(system, groups, held, slight / task.max_step**2)
    decrement = once(groups.total(system.gain(newton.step)))
    # The step itself gets less, or it would crawl for the last of the way.
    less = jnp.minimum(slight, 0.1 * decrement)
    hindrance = (slight - less) * groups.dot(newton.step, newton.step / task.max_step**2)
    return newton, decrement, less / task.max_step**2, hindrance > 1e-3 * decrement


def _judge(task: Task, old: State, local: QuadraticModel) -> State:
    """Take or refuse the trial point, and resize the trust region by how well it was predicted."""
    groups, running, first = task.groups, old.status == RUNNING, old.iterations < 0
    finite = jnp.isfinite(local.cost + add_up(local.system.squares()))
    status = jnp.where(running & first & ~finite, int(Status.NONFINITE), old.status)
    running = status == RUNNING

    fall = jnp.where(finite, old.quadratic.cost - local.cost, -jnp.inf)
    gain = groups.total(jnp.where(running, fall, 0))
    noise = _cost_noise(task, old)
    # Where the cost cannot tell two points apart the gradient still can, so trust the model.
    unmeasurable = (jnp.abs(old.promise) <= noise) & (gain >= -noise)
    ratio = jnp.where(unmeasurable, 1, jnp.where(old.promise > 0, gain / old.promise, -1))
    # A long step along a curved valley climbs its wall. Before shortening it, see whether a short
    # step from there leads back down: that allows steps many times as long.
    patient = task.damped & (old.iterations >= 8) & ~old.corrected & (jnp.abs(old.promise) > noise)
    correct = groups.anywhere(running) & patient & (ratio < _POOR) & (ratio > -1e4)
    accept = groups.anywhere(running) & ~correct & (first | (ratio > 1e-4))

    accept, correct = once((accept, correct))
    local = select(accept & running, local, old.quadratic)
    squares = local.system.squares()
    misfit = jnp.sqrt(groups.total(squares[-1]))
    # A parameter with a faint column is cheap to move, and can be flung to where it has no effect.
    # Caution makes doubling any parameter as long a step as removing the whole misfit.
    wary = task.cautious & first & (old.trial != 0)
    scale = jnp.where(wary, misfit / jnp.abs(old.trial), old.scale)
    state = old._replace(
        params=jnp.where(accept, old.trial, old.params),
        quadratic=local,
        status=status,
        iterations=old.iterations + groups.anywhere(running),
        scale=jnp.maximum(scale, jnp.sqrt(groups.join(squares[:-1]))),
        idle=jnp.where(first | (gain > noise), 0, old.idle + ~(jnp.abs(old.promise) > noise)),
    )

    length = _length(task, state, old.move)
    shrunk = jnp.minimum(length, old.radius) * jnp.where(ratio < -2, 0.25, 0.5)
    radius = jnp.where(
        ratio < _POOR, shrunk, jnp.maximum(old.radius, jnp.where(patient, 1.5, 0) * length)
    )
    radius = jnp.where(correct, jnp.minimum(length, old.radius), radius)
    radius = jnp.where(ratio > _GOOD, jnp.maximum(radius, 2 * length), radius)
    size = jnp.maximum(_length(task, state, old.trial), 1e-2 * misfit)
    # An amplitude that starts at zero leaves the shape's columns empty. Short steps would wake them
    # faint and easily flung, so the first step is left free to bring the amplitude all the way.
    dormant = groups.anywhere(running & (state.scale == 0).any(0))
    opening = jnp.where(dormant | task.linear | (not task.damped), jnp.inf, size)
    return state._replace(radius=jnp.where(first, opening, radius), corrected=correct)


def _verdict(task: Task, state: State) -> Array:
    variance = _variance(task, state)
    arrived = state.decrement <= task.tol**2 * variance + rounding(task, state)
    if task.linear:
        arrived &= state.iterations > 0  # the step is exact, so it is always worth taking
    stuck = state.idle >= 3
    # A model can round worse than its size suggests: by cancelling, or by integrating an ODE.
    noise = _cost_noise(task, state)
    if not task.least_squares:  # one point's cost can drown the others', but not their gradient
        noise = jnp.minimum(noise, 1e-3 * variance + 10 * rounding(task, state))
    at_noise_floor = state.decrement <= 1e-6 * variance + 10 * noise
    status = jnp.where(state.iterations >= task.max_iter, int(Status.MAX_ITERATIONS), RUNNING)
    status = jnp.where(stuck, int(Status.STALLED), status)
    converged = arrived | (stuck & at_noise_floor)
    return jnp.where(converged, int(Status.CONVERGED), status).astype(state.status.dtype)


def _variance(task: Task, state: State) -> Array:
    """The noise that distances are measured against: the residuals' own, if that is the smaller."""
    return jnp.minimum(_misfit(task, state) / jnp.maximum(task.dof, 1), task.largest_variance)


def _misfit(task: Task, state: State) -> Array:
    """A group's sum of squared residuals.

    Another cost divides its rows by the root of a curvature. Far from the optimum that can be so
    slight that their squares say nothing of the misfit, and the cost is the better measure.
    """
    squares = task.groups.total(state.quadratic.system.squares()[-1])
    if task.least_squares:
        return squares
    return jnp.minimum(squares, task.groups.total(jnp.abs(state.quadratic.cost)) + task.dof)


def _cost_noise(task: Task, state: State) -> Array:
    """The rounding error of a group's cost: |r + e|² - |r|², and that of the sum itself."""
    error, squares = rounding(task, state), _misfit(task, state)
    summing = jnp.finfo(error.dtype).eps * task.groups.total(jnp.abs(state.quadratic.cost))
    return 2 * jnp.sqrt(squares) * jnp.sqrt(error) + error + 4 * summing


def _length(task: Task, state: State, step: Array) -> Array:
    return jnp.sqrt(task.groups.dot(state.scale * step, state.scale * step))


POSTPONED = -2  # the status of a curve that was left for a later call


class _Round(NamedTuple):
    state: lm.State
    weighting: Any
    iterations: Array


def refit_until_settled(
    refit: Callable[[lm.State, Any, Array], tuple[lm.State, Any, Array, Array]],
    state: lm.State,
    weighting: Any,
    stragglers: Array,
) -> tuple[lm.State, Any]:
    """Repeat ``refit``, which gives the fit, the next weighting, who changed, and their start."""

    def once_more(last: _Round) -> _Round:
        allowed = jnp.maximum(stragglers - (last.state.status == POSTPONED).sum(), 0)
        state, revised, changed, start = refit(last.state, last.weighting, allowed)
        ran = last.state.status == lm.RUNNING
        changed &= ran & (state.status >= 0) & (state.status < Status.NONFINITE)
        done = state._replace(status=jnp.where(state.status < 0, POSTPONED, state.status))
        fresh = lm.begin(
            start, jnp.full_like(state.status, lm.RUNNING), type(state.quadratic.system)
        )
        return _Round(
            lm.select(changed, fresh, done),
            lm.select(ran, revised, last.weighting),
            last.iterations + jnp.where(ran, jnp.maximum(state.iterations, 0), 0),
        )

    first = _Round(state, weighting, jnp.zeros_like(state.iterations))
    last = lax.while_loop(lambda r: (r.state.status == lm.RUNNING).any(), once_more, first)
    return last.state._replace(iterations=last.iterations), last.weighting
