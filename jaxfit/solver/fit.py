"""One chunk from raw columns to a solution: set up, minimise, clip or rescale, and conclude."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxfit._backend.routines import pick
from jaxfit._backend.sums import SUM, Tiling, fold
from jaxfit.noise import relaxation
from jaxfit.noise.errors_in_x import Scatter
from jaxfit.noise.glm import Restricted
from jaxfit.noise.robust import Robust, fit_and_rescale
from jaxfit.parameters import Box, bounds
from jaxfit.solver import levenberg_marquardt as lm
from jaxfit.solver.clipping import fit_and_clip
from jaxfit.solver.covariance import Solution, conclude
from jaxfit.solver.groups import Groups
from jaxfit.solver.linalg import QRFactor
from jaxfit.solver.normal_equations import NormalEquations
from jaxfit.solver.points import Chunk, Points, Summary, load, summarize
from jaxfit.solver.problem import Problem, Settings, Setup, Squares
from jaxfit.status import Status

FAST_ITERATIONS = 100  # after which a curve is handed to the QR solver
_LOG_STRIDE = 2.0  # a logarithmic parameter changes by at most e² in a step


def fit_chunk(
    setup: Setup, tiling: Tiling, constants: Sequence[Array], settings: Settings, chunk: Chunk
) -> tuple[Solution, Array | None]:
    """Fit every curve of a chunk. With clipping, also give the ``(N, C)`` points that were kept."""
    groups, count = Groups(chunk.labels, setup.shared), chunk.length.max()
    points, bad = load(chunk, setup.objective, tiling)
    summary = summarize(points, count, tiling)
    problem = Problem(setup, tiling, constants, points, count, chunk.inputs["start"], groups)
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
    state = lm.begin(problem.inward(start), status, QRFactor if setup.qr else NormalEquations)
    stragglers = (status == lm.RUNNING).sum() * settings.straggler_share

    family = relaxation.family_of(setup.objective)
    magnitude = None if setup.objective.quadratic else _typical_magnitude(problem)

    def task(problem: Problem, summary: Summary, status: Array) -> lm.Task:
        return lm.Task(
            problem.evaluate,
            groups,
            problem.inward(box.low),
            problem.inward(box.high),
            stride,
            _degrees_of_freedom(summary.n_points, status < Status.NONFINITE, box, groups),
            jnp.where(
                status < Status.NONFINITE, summary.magnitude if magnitude is None else magnitude, 0
            ),
            _largest_variance(problem, settings),
            settings.tol,
            settings.max_iter,
            settings.cautious,
            setup.linear,
            setup.damped,
            setup.objective.cost_is_squares,
            relaxation.Stages(family, problem) if family else None,
        )

    mask, given = None, summary.n_points
    if setup.clip:
        state, mask = fit_and_clip(problem, summary, task, state, stragglers, settings)
        problem = problem.weighted(points.weight * mask.keep)
        summary = summarize(problem.points, count, tiling)
    elif isinstance(setup.objective, Robust) and setup.objective.estimates_scale:
        state, problem = fit_and_rescale(problem, summary, task, state, stragglers)
    else:
        state = lm.minimize(task(problem, summary, status), state, stragglers)

    ended = task(problem, summary, state.status)
    if isinstance(setup.objective, Restricted) and setup.objective.edges:
        problem, ended, box = relaxation.Stages(setup.objective, problem).bounded(ended, state, box)
    solution = conclude(problem, ended, state, summary, box, settings)
    if mask is None:
        return solution, None
    clipped = jnp.where(solution.status < Status.NONFINITE, given - summary.n_points, 0)
    over = (solution.status >= 0) & (solution.status <= Status.UNDETERMINED)
    over &= (clipped > given / 4) | mask.exhausted
    status = jnp.where(over, int(Status.OVERCLIPPED), solution.status)
    n_points = given - clipped
    keep = jnp.where(solution.status < Status.NONFINITE, mask.keep, points.weight > 0)
    return solution._replace(status=status, n_clipped=clipped, n_points=n_points), keep


def _with_first_scatter(problem: Problem, summary: Summary) -> Problem:
    """Where the intrinsic variance has no start, begin with all of the residuals' variance."""
    plain = problem.setup._replace(objective=Squares(), free=())
    unweighted = problem.weighted((problem.points.weight > 0).astype(problem.values.dtype))
    misses = replace(unweighted, setup=plain, values=problem.values[:-1]).terms(problem.values[:0])
    variance = jnp.nan_to_num(misses.cost.sum(0) / summary.n_points, posinf=1)
    if problem.setup.shared and problem.setup.free[-1] == len(problem.values) - 1:  # it is shared
        variance = problem.groups.largest(variance)
    given = problem.values[-1]
    return problem.with_own(jnp.where(given >= 0, given, variance))


def _typical_magnitude(problem: Problem) -> Array:
    """Σ (y/noise)² with each term at their geometric mean, which a wild point cannot inflate."""
    objective = problem.setup.objective

    def logs(tile: Points) -> list[Array]:
        size = jnp.abs(getattr(objective, "inner", objective).size(tile))
        return [jnp.log(jnp.where(size > 0, size, 1)), (size > 0).astype(size.dtype)]

    total, count = fold(logs, [SUM, SUM], problem.points, problem.count, problem.tiling)
    return count * jnp.exp(2 * total / jnp.maximum(count, 1))


def _largest_variance(problem: Problem, settings: Settings) -> Array:
    """The variance that the residuals are known not to exceed, outliers apart."""
    robust = isinstance(problem.setup.objective, Robust)
    unknown = problem.values[-1] ** 2 if robust else jnp.inf
    return jnp.where(settings.absolute, 1, unknown).astype(problem.values.dtype)


def _first_status(bad: Array, n_points: Array, box: Box, groups: Groups) -> Array:
    own = (box.low != box.high)[: len(box.low) - groups.shared].sum(0)
    enough = ~bad & (n_points >= jnp.maximum(own, 1))
    enough &= _degrees_of_freedom(n_points, enough, box, groups) >= 0
    status = jnp.where(enough, lm.RUNNING, int(Status.TOO_FEW_POINTS))
    return jnp.where(bad, int(Status.BAD_DATA), status).astype(jnp.int32)


def _degrees_of_freedom(n_points: Array, fitted: Array, box: Box, groups: Groups) -> Array:
    moving, own = box.low != box.high, len(box.low) - groups.shared
    return groups.total(jnp.where(fitted, n_points - moving[:own].sum(0), 0)) - moving[own:].sum(0)
