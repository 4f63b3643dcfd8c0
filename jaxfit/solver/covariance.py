"""What is reported of a finished minimisation: errors, statistics and the final status."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.routines import once
from jaxfit._backend.sums import add_up
from jaxfit.noise.glm import Family
from jaxfit.noise.robust import Robust
from jaxfit.parameters import Box
from jaxfit.solver import levenberg_marquardt as lm
from jaxfit.solver.groups import Groups
from jaxfit.solver.linalg import Factors, System, eliminate
from jaxfit.solver.normal_equations import NormalEquations, diagonal, matmul
from jaxfit.solver.points import Summary, flat_cost
from jaxfit.solver.problem import Problem, Settings
from jaxfit.status import Status


class Solution(NamedTuple):
    """Arrays with the curves on their last axis, and the free parameters in the solver's order."""

    params: Any
    cov: Any
    at_bound: Any
    status: Any
    doubtful: Any  # the QR pass should have a look
    iterations: Any
    chi2: Any
    cost: Any  # the objective's value
    flat_cost: Any  # that of a constant, where the mean is the best one
    dispersion: Any  # the variance of a unit of the cost: 1 where sigma is absolute
    dof: Any  # the group's
    n_points: Any
    n_clipped: Any
    x_min: Any
    x_max: Any
    x_min_positive: Any
    loss_scale: Any = None


def conclude(
    problem: Problem, task: lm.Task, state: lm.State, summary: Summary, box: Box, settings: Settings
) -> Solution:
    setup, groups, objective = problem.setup, problem.groups, problem.setup.objective
    fitted = once(state.status < Status.NONFINITE)
    points = problem.points._replace(extra={})
    problem = problem.weighted(jnp.where(fitted, points.weight, 0))
    system, pinned = state.quadratic.system, box.low == box.high
    at_low, at_high = state.params <= task.low, state.params >= task.high
    values, stretch = problem.outward(state.params)
    values = jnp.where(at_low, box.low, jnp.where(at_high, box.high, values))

    curvature = invert(system, groups, pinned, fitted)
    unbounded, chi2 = curvature.unbounded, state.quadratic.cost
    dispersion = jnp.where(settings.absolute, 1, groups.total(system.squares()[-1]) / task.dof)
    dispersion = jnp.where(settings.absolute | (task.dof > 0), dispersion, jnp.inf)
    cov = curvature.inverse * once(dispersion)
    if objective.nuisance:
        chi2 = (problem.terms(state.params).misfit ** 2).sum(0)
    if isinstance(objective, Robust):
        cov, dispersion = sandwich(problem, state.params, curvature.factors)
    elif isinstance(objective, Family) and objective.domain[0] > -jnp.inf:
        unbounded |= separated(problem, state.params, system, at_low | at_high, settings.tol)
    unbounded = once((unbounded | ~jnp.isfinite(diagonal(cov))) & ~pinned)
    cov = once(_mark(cov * stretch * stretch[:, None], unbounded, pinned))

    # A positive parameter is lost if it ran to the end of its range, or no longer has any effect.
    positive = problem.among(setup.logarithmic) & (box.low >= 0) & ~pinned
    lost = positive & (groups.join(system.squares()[:-1]) < 1e-6 * dispersion)
    lost |= (at_low & box.own_low) | (at_high & box.own_high)
    relative = diagonal(cov) / values**2
    adrift = lost | (problem.among(setup.scales) & (relative > 1)) | (positive & (relative > 1e3))
    undetermined = (unbounded | adrift).any(0) | (task.dof <= 0)
    converged = state.status == Status.CONVERGED
    status = jnp.where(converged & undetermined, int(Status.UNDETERMINED), state.status)

    # Normal equations lose twice the digits of the condition number. Half may go.
    ill = curvature.inflation > jnp.finfo(values.dtype).eps ** -0.5
    ill = (ill | curvature.unbounded.any(0)) & ~lost.any(0)
    doubtful = fitted & (~converged | ill | state.quadratic.patched)

    flat = jnp.full_like(chi2, jnp.nan)
    if objective.flat_is_mean:
        plain = replace(objective, link="identity") if isinstance(objective, Family) else objective
        flat = flat_cost(plain, points, summary.mean, problem.count, problem.tiling)
    seen = summary.n_points > 0
    return Solution(
        params=jnp.where(fitted, values, jnp.nan),
        cov=jnp.where(fitted, cov, jnp.nan),
        at_bound=fitted & (at_low | at_high) & ~pinned,
        status=status,
        doubtful=groups.anywhere(doubtful),
        iterations=jnp.maximum(state.iterations, 0),
        chi2=jnp.where(fitted, chi2, jnp.nan),
        cost=jnp.where(fitted, state.quadratic.cost, jnp.nan),
        flat_cost=jnp.where(fitted, flat, jnp.nan),
        dispersion=dispersion,
        dof=jnp.where(fitted, task.dof, jnp.maximum(summary.n_points - (~pinned).sum(0), 0)),
        n_points=summary.n_points,
        n_clipped=jnp.zeros_like(chi2),
        x_min=jnp.where(seen, summary.x_min, jnp.nan),
        x_max=jnp.where(seen, summary.x_max, jnp.nan),
        x_min_positive=summary.x_min_positive,
        loss_scale=problem.values[-1] if isinstance(objective, Robust) else None,
    )


def _mark(cov: Array, unbounded: Array, pinned: Array) -> Array:
    """An undetermined parameter has infinite variance and no defined covariance with another."""
    unknown = np.where(np.eye(len(cov)), np.inf, np.nan).astype(cov.dtype)[:, :, None]
    cov = jnp.where(unbounded | unbounded[:, None], unknown, cov)
    return jnp.where(pinned | pinned[:, None], 0, cov)


class Curvature(NamedTuple):
    factors: Factors
    inverse: Array  # (P, P, C), over the directions that the data determine
    unbounded: Array  # (P, C): the parameter is part of a direction that they do not
    inflation: Array  # (C,): the largest variance inflation factor, which gauges the condition


def invert(system: System, groups: Groups, pinned: Array, present: Array) -> Curvature:
    """Invert JᵀJ. Rank is judged with unit columns, so that it does not depend on units."""
    factors = eliminate(system, groups, pinned)
    squares = once(groups.join(system.squares()[:-1]))
    inverse = once(factors.inverse())
    # The basis vector of a singular direction is a move that the data cannot see.
    singular = (factors.weights == 0) & ~pinned & present
    share = factors.basis**2 * squares[:, None]
    involved = share > system.resolution() ** 0.5 * squares
    unbounded = singular | (involved & singular).any(1)
    inflation = (diagonal(inverse) * squares).max(0)
    return Curvature(factors, inverse, groups.join(unbounded.astype(int)) > 0, inflation)


def sandwich(problem: Problem, params: Array, factors: Factors) -> tuple[Array, Array]:
    """A robust fit's covariance H⁻¹·Σv·jjᵀ·H⁻¹, and the dispersion that goes with its cost.

    With v = ψ² it would be too small for few points, as the fit follows each by its leverage h. The
    jackknife's v = ψ²/(1 − h)² is ψ² + 2hψ² to first order. Here that second ψ² is the mean over
    the degrees of freedom, which is steadier, and serves even a point that is fitted exactly.

    It is worked out in the basis that makes J orthonormal, where nothing is ill-conditioned.
    """
    objective, groups = problem.setup.objective, problem.groups
    assert isinstance(objective, Robust)
    counted = problem.points.weight > 0
    misfit = once(jnp.where(counted, problem.terms(params).misfit, 0))  # a failed curve's is NaN
    _, slope, curvature = objective.shape(misfit, problem.values[-1])
    stand_in = objective.working_curvature(slope, curvature)
    along = jnp.where(counted[:, None], factors.project(problem.rows(params)[:, :-1]), 0)

    def moment(weight: Array) -> Array:
        weight = once(jnp.where(stand_in > 0, weight / stand_in, 0))
        return matmul(along.swapaxes(0, 1), along * weight[:, None])

    leverage, squares = once((add_up(along**2, axis=1), (slope * misfit) ** 2))
    n = groups.total(counted.sum(0, dtype=misfit.dtype))
    rank = once(jnp.round(groups.total(leverage.sum(0))))
    pooled = once(groups.total(squares.sum(0)) / (n - rank))
    bread = NormalEquations(jnp.pad(moment(curvature), ((0, 1), (0, 1), (0, 0))))
    exact = eliminate(bread, groups, factors.weights == 0)
    lever = exact.basis * exact.weights
    meat = matmul(lever.swapaxes(0, 1), matmul(moment(squares + 2 * leverage * pooled), lever))
    if shared := groups.shared:
        meat = meat.at[-shared:, -shared:].set(groups.total(meat[-shared:, -shared:]))
    back = matmul(factors.basis * jnp.sqrt(factors.weights), exact.basis)
    cov = matmul(back, matmul(meat, back.swapaxes(0, 1)))
    lost = groups.anywhere(((exact.weights == 0) & (factors.weights > 0)).any(0))
    # Huber's correction K for few points, as statsmodels' RLM has it.
    mean, second = (groups.total((counted * curvature**k).sum(0)) / n for k in (1, 2))
    correction = 1 + rank / n * (second / mean**2 - 1)
    return jnp.where(lost, jnp.inf, cov), correction**2 * pooled / mean


def separated(problem: Problem, params: Array, system: System, held: Array, tol: Array) -> Array:
    """The parameters that rest on points fitted as certain, such as a group whose counts are all 0.

    Their optimum is at infinity, though the gain on the way there falls below any tolerance.
    """
    assert isinstance(problem.setup.objective, Family)
    groups, points = problem.groups, problem.points
    low, high = problem.setup.objective.domain
    certain = ((points.y == low) | (points.y == high)) & (points.weight > 0)
    certain = once(certain & (problem.terms(params).cost < jnp.maximum(100 * tol**2, 1e-8)))
    factors = eliminate(system, groups, held)
    along = once(jnp.where(certain[:, None], factors.project(problem.rows(params)[:, :-1]), 0))
    # Each parameter's variance, and the part of it that comes from those points.
    lever = once(factors.basis * jnp.sqrt(factors.weights))
    part = once(matmul(along, lever.swapaxes(0, 1)) ** 2).sum(0)
    return groups.join(part) > 0.5 * (lever**2).sum(1)
