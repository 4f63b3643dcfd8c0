"""What is reported of a finished minimisation: errors, statistics and the final status.

The covariance is s²·(JᵀJ)⁻¹, where the dispersion s² is 1 if sigma is absolute and otherwise
chi2/dof. J includes the priors' rows.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.routines import once
from jaxfit._backend.sums import SUM, add_up, fold
from jaxfit.parameters import Box
from jaxfit.solver import levenberg_marquardt as lm
from jaxfit.solver import valleys
from jaxfit.solver.groups import Groups
from jaxfit.solver.linalg import Factors, QRFactor, System, eliminate
from jaxfit.solver.normal_equations import diagonal, matmul
from jaxfit.solver.points import Points, Summary
from jaxfit.solver.problem import Problem
from jaxfit.status import Status

NO_EFFECT = 1e-6  # the rise in chi2 for a factor of e, below which a parameter has no effect
BOUNDLESS = 1e3  # the squared relative error at which a positive parameter could be anything


class Solution(NamedTuple):
    """Arrays with the curves on their last axis, and the free parameters in the solver's order."""

    params: Any  # (P, C)
    cov: Any  # (P, P, C)
    at_bound: Any  # (P, C)
    status: Any
    doubtful: Any  # the QR pass should have a look
    iterations: Any
    chi2: Any  # the sum of the points' squared misfits
    cost: Any  # what was minimised: the objective's value, and any penalty
    flat_cost: Any  # that of a constant, where the mean is the best one
    dispersion: Any  # the variance of a unit of the cost: 1 where sigma is absolute
    dof: Any  # the group's
    n_points: Any
    n_clipped: Any
    x_min: Any
    x_max: Any
    x_min_positive: Any
    noise_settings: Any = None  # (K, C): those of the objective, such as a loss's scale
    penalty: Any = None  # the part of the cost that is the priors' and the constraint's

    @property
    def data_cost(self) -> Any:
        """The points' part of the cost."""
        return self.cost if self.penalty is None else self.cost - self.penalty


class Curvature(NamedTuple):
    """JᵀJ, inverted."""

    factors: Factors
    inverse: Array  # (P, P, C), over the directions that the data determine
    unbounded: Array  # (P, C): the parameter is part of a direction that they do not
    inflation: Array  # (C,): the largest variance inflation factor, which gauges the condition


def conclude(
    problem: Problem, task: lm.Task, state: lm.State, summary: Summary, box: Box, spare: Array
) -> Solution:
    """``spare`` counts the points and priors beyond those that the parameters need."""
    objective, parameters, groups = (
        problem.setup.objective,
        problem.setup.parameters,
        problem.groups,
    )
    fitted = once(state.status < Status.NONFINITE)
    points = problem.points._replace(extra={})
    problem = problem.weighted(jnp.where(fitted, points.weight, 0))
    system, pinned = state.quadratic.system, box.low == box.high
    at_low, at_high = state.params <= task.low, state.params >= task.high
    values, stretch = problem.coordinates.outward(state.params)
    values = jnp.where(at_low, box.low, jnp.where(at_high, box.high, values))

    chi2, squares, penalty = state.quadratic.cost, system.squares()[-1], None
    if parameters.penalised:
        penalty = once(jnp.where(fitted, add_up(problem.penalty_rows(state.params)[:, -1] ** 2), 0))
        squares = jnp.maximum(squares - penalty, 0)
    if objective.parameters or parameters.penalised:
        chi2 = (problem.terms(state.params).misfit ** 2).sum(0)
    dispersion = jnp.where(task.dof > 0, groups.total(squares) / task.dof, jnp.inf)
    dispersion = jnp.where(objective.absolute, 1, dispersion)

    side, flat = _side_of_kink(task, state)
    curvature = invert(side, groups, pinned, fitted)
    sandwich = objective.covariance(problem, state.params, curvature.factors)
    cov, dispersion = sandwich or (curvature.inverse * once(dispersion), dispersion)
    unbounded = curvature.unbounded
    if (one_sided := objective.one_sided(problem.points)) is not None:
        unbounded |= separated(problem, state, one_sided, at_low | at_high, task.tol)
    unbounded = once((unbounded | ~jnp.isfinite(diagonal(cov))) & ~pinned)
    cov = once(_mark(cov * stretch * stretch[:, None], unbounded, pinned))

    # A positive parameter is lost if it no longer has any effect, or ran to the end of its range.
    positive = parameters.among(parameters.logarithmic) & (box.low >= 0) & ~pinned
    column_squares = groups.join(system.squares()[:-1])
    lost = positive & (column_squares < NO_EFFECT * dispersion)
    lost |= (at_low & box.own_low) | (at_high & box.own_high)
    relative = diagonal(cov) / values**2
    loose = (parameters.among(parameters.scales) & (relative > 1)) | (
        positive & (relative > BOUNDLESS)
    )
    undetermined = (unbounded | lost | loose).any(0) | (spare <= 0) | flat
    converged = state.status == Status.CONVERGED
    undetermined &= converged
    if problem.setup.qr and not task.linear:
        effects = column_squares * (values / stretch) ** 2 / dispersion
        at_rest = converged | ((state.status == Status.STALLED) & problem.setup.kinks)
        undetermined |= at_rest & valleys.ran_away(values, diagonal(cov), effects)
    ill = _is_ill_conditioned(curvature) & ~lost.any(0)

    seen = summary.n_points > 0
    return Solution(
        params=jnp.where(fitted, values, jnp.nan),
        cov=jnp.where(fitted, cov, jnp.nan),
        at_bound=fitted & (at_low | at_high) & ~pinned,
        status=jnp.where(undetermined, int(Status.UNDETERMINED), state.status),
        doubtful=groups.anywhere(fitted & (~converged | ill | state.quadratic.patched)),
        iterations=jnp.maximum(state.iterations, 0),
        chi2=jnp.where(fitted, chi2, jnp.nan),
        cost=jnp.where(fitted, state.quadratic.cost, jnp.nan),
        flat_cost=jnp.where(fitted, _flat_cost(problem, points, summary.mean), jnp.nan),
        dispersion=dispersion,
        dof=jnp.where(fitted, task.dof, jnp.maximum(summary.n_points - (~pinned).sum(0), 0)),
        n_points=summary.n_points,
        n_clipped=jnp.zeros_like(chi2),
        x_min=jnp.where(seen, summary.x_min, jnp.nan),
        x_max=jnp.where(seen, summary.x_max, jnp.nan),
        x_min_positive=summary.x_min_positive,
        noise_settings=problem.values[-parameters.n_settings :] if parameters.n_settings else None,
        penalty=penalty,
    )


def _side_of_kink(task: lm.Task, state: lm.State) -> tuple[System, Array | bool]:
    """The JᵀJ to take the errors from, and whether the minimum is flat on one side of a kink."""
    system = state.quadratic.system
    if state.bundle is None:
        return system, False
    assert isinstance(system, QRFactor)
    side, flat = state.bundle.flattest_side(system)
    # Another cost takes its errors from more than the rows that it was minimised with.
    return side if task.least_squares else system, task.groups.anywhere(flat)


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


def separated(
    problem: Problem, state: lm.State, one_sided: Array, held: Array, tol: Array
) -> Array:
    """The parameters that rest on points fitted as certain, such as a group whose counts are all 0.

    Their optimum is at infinity, though the reduction on the way there falls below any tolerance.
    """
    groups, params = problem.groups, state.params
    certain = one_sided & (problem.points.weight > 0)
    certain = once(certain & (problem.terms(params).cost < jnp.maximum(100 * tol**2, 1e-8)))
    factors = eliminate(state.quadratic.system, groups, held)
    along = once(jnp.where(certain[:, None], factors.project(problem.rows(params)[:, :-1]), 0))
    # Each parameter's variance, and the part of it that comes from those points.
    lever = once(factors.basis * jnp.sqrt(factors.weights))
    part = once(matmul(along, lever.swapaxes(0, 1)) ** 2).sum(0)
    return groups.join(part) > 0.5 * (lever**2).sum(1)


def _is_ill_conditioned(curvature: Curvature) -> Array:
    """Normal equations lose twice the digits of J's condition number. Half of all may go."""
    inflated = curvature.inflation > jnp.finfo(curvature.inflation.dtype).eps ** -0.5
    return inflated | curvature.unbounded.any(0)


def _flat_cost(problem: Problem, points: Points, mean: Array) -> Array:
    """The cost of the best constant, or NaN if that takes a fit of its own."""
    objective = problem.setup.objective.of_constant
    if objective is None:
        return jnp.full_like(mean, jnp.nan)

    def cost(tile: Points) -> list[Array]:
        return [objective.terms([jnp.broadcast_to(mean, tile.y.shape)], tile).cost]

    return fold(cost, [SUM], points, problem.count, problem.tiling)[0]


def _mark(cov: Array, unbounded: Array, pinned: Array) -> Array:
    """An undetermined parameter has infinite variance and no defined covariance with another."""
    unknown = np.where(np.eye(len(cov)), np.inf, np.nan).astype(cov.dtype)[:, :, None]
    cov = jnp.where(unbounded | unbounded[:, None], unknown, cov)
    return jnp.where(pinned | pinned[:, None], 0, cov)
