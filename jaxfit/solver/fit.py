"""One chunk from raw columns to a solution: set up, minimise or clip, and conclude."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxfit._backend.routines import on_accelerator
from jaxfit._backend.sums import SUM, Tiling, fold
from jaxfit.parameters import Box
from jaxfit.solver import clipping
from jaxfit.solver import levenberg_marquardt as lm
from jaxfit.solver.covariance import Solution, conclude
from jaxfit.solver.groups import Groups
from jaxfit.solver.linalg import QRFactor
from jaxfit.solver.normal_equations import NormalEquations
from jaxfit.solver.points import Chunk, Points, Summary, load, summarize
from jaxfit.solver.problem import Problem, Settings, Setup
from jaxfit.status import Status

FAST_ITERATIONS = 100  # on the normal equations, after which a curve is handed to the QR pass


def fit_chunk(
    setup: Setup, tiling: Tiling, constants: Sequence[Array], settings: Settings, chunk: Chunk
) -> tuple[Solution, Array | None]:
    """Fit every curve of a chunk. With clipping, also give the ``(N, C)`` points that were kept."""
    setup = setup.with_absolute(settings.absolute)
    objective, parameters, inputs = setup.objective, setup.parameters, chunk.inputs
    groups, count = Groups(chunk.labels, parameters.n_shared), chunk.length.max()
    points, bad = load(chunk, objective, tiling)
    summary = summarize(points, count, tiling)
    problem = Problem(setup, tiling, constants, points, count, inputs["start"], groups)
    problem = objective.with_starts(problem, summary)
    box = parameters.box(inputs, summary, groups)
    start = parameters.first_values(problem.values, inputs, box)
    coordinates = parameters.coordinates(start, box)
    problem = replace(
        problem,
        coordinates=coordinates,
        inputs=inputs,
        constraint_constants=settings.constraint_constants,
    )

    moving = box.low != box.high
    # A prior settles its parameter as a point would, unless the points must also give the noise.
    unsettled = moving
    if parameters.priors:
        unsettled &= ~(parameters.has_prior(inputs) & objective.absolute)
    status = _first_status(bad | _is_unusable(problem, summary, box), summary, unsettled, groups)
    form = QRFactor if setup.qr else NormalEquations
    state = lm.begin(coordinates.inward(start), status, form, setup.kinks, _secant_pays(setup))
    stragglers = (status == lm.RUNNING).sum() * settings.straggler_share
    magnitude = None if objective.quadratic else _typical_magnitude(problem)

    def make_task(problem: Problem, summary: Summary, status: Array) -> lm.Task:
        fitted = status < Status.NONFINITE
        return lm.Task(
            evaluate=problem.evaluate,
            groups=groups,
            low=coordinates.inward(box.low),
            high=coordinates.inward(box.high),
            max_step=coordinates.max_step,
            dof=_degrees_of_freedom(summary, fitted, moving, groups),
            magnitude=jnp.where(fitted, summary.magnitude if magnitude is None else magnitude, 0),
            largest_variance=jnp.asarray(objective.largest_variance(problem), start.dtype),
            tol=settings.tol,
            max_iter=settings.max_iter,
            cautious=settings.cautious,
            linear=setup.linear,
            damped=setup.damped,
            least_squares=objective.cost_is_squares,
            stages=objective.stages(problem),
        )

    offered = summary.n_points
    if setup.clip:
        state, mask = clipping.fit_and_clip(
            problem, summary, make_task, state, stragglers, settings
        )
        problem = problem.weighted(points.weight * mask.keep)
        summary = summarize(problem.points, count, tiling)
    else:
        state, problem = objective.minimize(problem, summary, make_task, state, stragglers)

    task = make_task(problem, summary, state.status)
    spare = task.dof
    if parameters.priors:
        spare = _degrees_of_freedom(summary, state.status < Status.NONFINITE, unsettled, groups)
    problem, task, box = objective.at_minimum(problem, task, state, box)
    solution = conclude(problem, task, state, summary, box, spare)
    if setup.clip:
        return clipping.report(solution, mask, offered, points)
    return solution, None


def _secant_pays(setup: Setup) -> bool:
    """Whether to end with quasi-Newton steps, which save least squares a tenth of its iterations.

    They made robust and global fits slower, and have not been timed on a GPU.
    """
    plain = setup.objective.quadratic and not setup.parameters.n_shared
    return plain and setup.damped and not (setup.linear or setup.qr or on_accelerator())


def _is_unusable(problem: Problem, summary: Summary, box: Box) -> Array:
    """Curves with a start, fixed value or prior that is no number, or with bounds that cross."""
    numbers = jnp.isfinite(problem.values).all(0)
    if problem.setup.parameters.priors:
        numbers &= jnp.isfinite(problem.inputs["prior_weight"]).all(0)
    overflows = ~jnp.isfinite(summary.magnitude)
    return (~numbers & (summary.n_points > 0)) | overflows | (box.low > box.high).any(0)


def _first_status(bad: Array, summary: Summary, unknown: Array, groups: Groups) -> Array:
    """RUNNING for the curves that have sound data, and a point for each ``unknown`` parameter."""
    own = unknown[: len(unknown) - groups.shared].sum(0)
    enough = ~bad & (summary.n_points >= jnp.maximum(own, 1))
    enough &= _degrees_of_freedom(summary, enough, unknown, groups) >= 0
    status = jnp.where(enough, lm.RUNNING, int(Status.TOO_FEW_POINTS))
    return jnp.where(bad, int(Status.BAD_DATA), status).astype(jnp.int32)


def _degrees_of_freedom(summary: Summary, fitted: Array, unknown: Array, groups: Groups) -> Array:
    """The points of a group's ``fitted`` curves, less its ``(P, C)`` unknown parameters."""
    own = len(unknown) - groups.shared
    each = jnp.where(fitted, summary.n_points - unknown[:own].sum(0), 0)
    return groups.total(each) - unknown[own:].sum(0)


def _typical_magnitude(problem: Problem) -> Array:
    """Σ (y/noise)² with each term at their geometric mean, which a wild point cannot inflate."""

    def logs(tile: Points) -> list[Array]:
        size = jnp.abs(problem.setup.objective.size(tile))
        return [jnp.log(jnp.where(size > 0, size, 1)), (size > 0).astype(size.dtype)]

    total, count = fold(logs, [SUM, SUM], problem.points, problem.count, problem.tiling)
    return count * jnp.exp(2 * total / jnp.maximum(count, 1))
