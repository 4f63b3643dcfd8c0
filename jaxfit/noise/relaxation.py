"""Minimises a family's deviance by way of relaxed ones, which have no cliffs.

A deviance is undefined past the edge of the family's domain, where its optimum may lie, and
overflows far from the data. So beyond a safe range of each point's predictor it is continued as a
parabola. A minimum that leaves every point within its range is the deviance's own, and most curves
end there. For the others the range is widened and the parabola at an edge is stiffened, stage by
stage. That is the quadratic penalty method.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend.routines import once
from jaxfit._backend.sums import SUM, fold
from jaxfit.parameters import Box
from jaxfit.solver import levenberg_marquardt as lm
from jaxfit.solver.covariance import separated
from jaxfit.solver.linalg import gradient
from jaxfit.solver.points import Points
from jaxfit.solver.problem import Problem
from jaxfit.status import Status

if TYPE_CHECKING:
    from jaxfit.noise.glm import Family

_STAGES = 12
_FIRST_REACH = 1e3  # the factor between the data and the end of the range; each stage squares it
_STIFFENING = 1e3  # of the penalty, at each stage
_RETREAT = 4.0  # the growth of the margin that keeps a mean inside the edge, at each stage
_SAME_COST = 1e-7


class _Progress(NamedTuple):
    state: lm.State
    stage: Array
    iterations: Array  # of the stages that are over


class Stages:
    """The relaxed forms of a problem, and the minimisation that runs through them."""

    def __init__(self, family: "Family", problem: Problem) -> None:
        def moments(tile: Points) -> list[Array]:
            return [tile.weight**2, tile.weight**2 * tile.y]

        trials, total = fold(moments, [SUM, SUM], problem.points, problem.count, problem.tiling)
        self.family, self.problem = family, problem
        self.one_count = 1 / jnp.maximum(trials, 1)  # the mean that gives one in the whole curve
        self.typical = (total + 1) * self.one_count

    def __call__(self, task: lm.Task, state: lm.State, stragglers: Array) -> lm.State:
        """``lm.minimize``. The state that it leaves has the exact cost and Fisher's information."""

        def busy(progress: _Progress) -> Array:
            return (progress.state.status == lm.RUNNING).sum(dtype=jnp.int32) > stragglers

        zero = jnp.zeros_like(state.iterations)
        first = _Progress(state, zero, zero)
        last = lax.while_loop(busy, lambda last: self._advance(task, last, stragglers), first)
        return last.state._replace(iterations=last.state.iterations + last.iterations)

    def bounded(self, task: lm.Task, state: lm.State, box: Box) -> tuple[Problem, lm.Task, Box]:
        """What to conclude from, with a bound at each parameter that the domain's edge holds."""
        groups, system = task.groups, state.quadratic.system
        curvature = groups.join(system.squares()[:-1])
        inside = (state.params > task.low) & (state.params < task.high)
        free = (
            inside & state.quadratic.patched & (state.status == Status.CONVERGED) & (curvature > 0)
        )
        exact = self._exact(task, state, state.quadratic.patched)
        # At an optimum only the edge can be in the way of a cost that still falls.
        pull = once(jnp.where(free, gradient(system, groups) ** 2 / curvature, 0))
        held = pull > jnp.maximum(0.05 * pull.max(0), 100 * task.tol**2)
        one_sided = self.family.one_sided(exact.points)
        held |= free & separated(exact, state, one_sided, ~inside, task.tol)  # between two edges
        held = groups.join(held.astype(jnp.int32)) > 0
        held = once(held & self._is_smooth(state, jnp.where(held, lax.rsqrt(curvature), 0)))
        values = self.problem.coordinates.outward(state.params)[0]
        return (
            exact,
            task._replace(low=jnp.where(held, state.params, task.low)),
            box._replace(low=jnp.where(held, values, box.low), own_low=box.own_low & ~held),
        )

    def _advance(self, task: lm.Task, last: _Progress, stragglers: Array) -> _Progress:
        groups, stage = task.groups, last.stage
        relaxed = task._replace(
            evaluate=self._relaxed(stage).evaluate,
            magnitude=jnp.maximum(task.magnitude, 1),  # or a curve of zeros would have no rounding
            max_iter=task.max_iter - last.iterations,
        )
        state = lm.minimize(relaxed, last.state, stragglers)
        ended = (last.state.status == lm.RUNNING) & (state.status != lm.RUNNING)
        ended &= state.status < Status.NONFINITE
        exact = self._exact(task, state, stage > 0).evaluate(state.params)
        exact = exact._replace(patched=exact.patched | (stage > 0))

        # A parabola lies below the cost that it stands in for, and a penalty above.
        noise = _SAME_COST + 100 * jnp.finfo(exact.cost.dtype).eps * exact.cost
        finite = jnp.isfinite(exact.cost)
        astray = groups.anywhere(ended & ~(finite & (exact.cost <= state.quadratic.cost + noise)))
        again = (astray | (state.status == Status.STALLED)) & (stage < _STAGES)
        again &= ended & (state.status != Status.MAX_ITERATIONS)
        failure = jnp.where(finite, int(Status.STALLED), int(Status.NONFINITE))
        status = jnp.where(astray & (state.status != Status.MAX_ITERATIONS), failure, state.status)

        done = state._replace(quadratic=exact, status=status.astype(state.status.dtype))
        fresh = lm.restart(state, state.params)
        return _Progress(
            lm.select(again, fresh, lm.select(ended, done, state)),
            stage + again,
            last.iterations + jnp.where(again, state.iterations, 0),
        )

    def _relaxed(self, stage: Array) -> Problem:
        family, y = self.family, self.problem.points.y
        limits, stage = jnp.finfo(y.dtype), stage.astype(y.dtype)
        reach = jnp.minimum(_FIRST_REACH ** (2**stage), limits.max**0.8)
        low, high = family.safe_range(y, self.typical, reach)
        columns = {}
        if family.edges:
            # The penalty is as stiff as a point of variance `floor`, and begins a margin inside.
            finest = limits.eps ** (2 / 3) * jnp.minimum(self.typical, self.typical**0.5)
            columns["floor"] = jnp.maximum(self.one_count / _STIFFENING**stage, finest)
            margin = finest * _RETREAT ** (stage - 2)
            low = jnp.where(y == 0, margin, low) if 0 in family.edges else low
            high = (
                jnp.where(y == 1, 1 - jnp.maximum(margin, limits.eps), high)
                if 1 in family.edges
                else high
            )
        names = ("highest", "lowest") if family.link == "inverse" else ("lowest", "highest")
        for name, mean in zip(names, (low, high), strict=True):
            if mean is not None:
                columns[name] = family.predictor(mean)
        return self._with(columns or {"lowest": jnp.full_like(stage, -jnp.inf)})

    def _exact(self, task: lm.Task, state: lm.State, pressed: Array) -> Problem:
        """The problem itself. On an edge Fisher's information is infinite, so there it has a floor.

        With n points of mean μ and no count the deviance is 2nμ, which rises by 1 at μ = 1/2n. A
        variance of 1/4n gives μ that standard error.
        """
        if not self.family.edges:
            return self.problem
        bounded = ((state.params <= task.low) | (state.params >= task.high)).any(0)
        return self._with({"floor": jnp.where(pressed | bounded, self.one_count / 4, 0)})

    def _is_smooth(self, state: lm.State, errors: Array) -> Array:
        """Whether a move by a small part of these errors, either way, costs little.

        It does at an edge. A parameter that only nears the edge as it runs off to infinity has an
        error many times its size, and the same move wrecks the fit.
        """
        relaxed = self._relaxed(jnp.zeros_like(state.iterations))

        def add(side: Array, total: Array) -> Array:
            move = 0.01 * (2 * side - 1).astype(errors.dtype) * errors
            return total + relaxed.terms(state.params + move).cost.sum(0)

        rise = lax.fori_loop(0, 2, add, -2 * state.quadratic.cost)
        return self.problem.groups.total(jnp.where(state.status < Status.NONFINITE, rise, 0)) < 0.1

    def _with(self, columns: dict[str, Array]) -> Problem:
        points = self.problem.points
        whole = {name: jnp.broadcast_to(each, points.y.shape) for name, each in columns.items()}
        return replace(self.problem, points=points._replace(extra={**points.extra, **once(whole)}))
