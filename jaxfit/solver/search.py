"""One attempt at each curve's best minimum: draw, score, and refine the best draw.

It works by least squares, on the nonlinear parameters θ alone. The model is Σ aₖ·fₖ(x, θ), and
wherever θ is tried the aₖ are solved for: the variable projection of Golub and Pereyra.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.expressions import expression_of
from jaxfit._backend.routines import in_routine, once, pick, placed, stack
from jaxfit._backend.sums import Tiling, add_up, over_tiles
from jaxfit.parameters import Coordinates
from jaxfit.solver import clipping
from jaxfit.solver import levenberg_marquardt as lm
from jaxfit.solver.draws import Draw, Landmarks, Limits, quasi_random
from jaxfit.solver.groups import Groups
from jaxfit.solver.linalg import solve
from jaxfit.solver.normal_equations import NormalEquations
from jaxfit.solver.objective import LeastSquares
from jaxfit.solver.points import Chunk, Points, Summary, abscissa, load, summarize, without
from jaxfit.solver.problem import Problem, Setup
from jaxfit.solver.structure import Structure, structure_of
from jaxfit.solver.trust_region import Region, constrained_step

REVERSED = 0.2  # the handicap of a negative scale, in variances, so that it never wins a tie

_DRAWS = 8  # in an attempt, for each nonlinear parameter
_MOST_DRAWS = 64
_RUGGED = 3  # times as many draws, where few of them can be good
_ITERATIONS = 20
_MORE_DRAWS, _MORE_ITERATIONS = 4, 16  # the attempts after which each is doubled
_TOLERANCE = 0.1  # standard errors: enough to tell one minimum from another
_SPIKE = 6.0  # times the mean distance of a point from the median of it and its neighbours
_MARGIN = 0.02  # of the way from the edge of a family's domain to the data's mean


@dataclass(frozen=True)
class Separable:
    """A chunk's least-squares problem. Its methods take and give ``(all parameters, C)`` values."""

    setup: Setup
    structure: Structure
    tiling: Tiling
    constants: Sequence[Array]
    points: Points
    count: Array
    summary: Summary
    inputs: Mapping[str, Array]
    low: Array  # (all parameters, C)
    high: Array

    @classmethod
    def of(
        cls, setup: Setup, tiling: Tiling, constants: Sequence[Array], chunk: Chunk
    ) -> "Separable":
        """With ``setup.clip``, it leaves out the points that may be outliers."""
        parameters, count = setup.parameters, chunk.length.max()
        points = load(chunk, setup.objective, tiling)[0]._replace(extra={})
        summary = summarize(points, count, tiling)
        if setup.clip:
            points = without(points, _suspects(points, summary, len(parameters.free)))
        box = parameters.box(chunk.inputs, summary, Groups())
        endless = jnp.full_like(chunk.inputs["start"], jnp.inf)
        low = once(placed(box.low, parameters.free, -endless))
        high = once(placed(box.high, parameters.free, endless))
        structure = structure_of(setup.function, parameters)
        if setup.linear:  # the fit itself solves for them
            structure = structure._replace(linear=())
        return cls(
            setup, structure, tiling, constants, points, count, summary, chunk.inputs, low, high
        )

    def best_of(self, count: Any, candidate: Callable[[Array], Array]) -> Array:
        """The candidate that costs least, or the first if none has a cost."""

        def consider(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            cost, values = self.solved(once(candidate(index)))
            cost = jnp.fmin(cost, jnp.inf)
            return once(lm.select((cost < best[0]) | (index == 0), (cost, values), best))

        return lax.fori_loop(0, count, consider, (self.low[0], self.low))[1]

    def solved(self, values: Array) -> tuple[Array, Array]:
        """The least cost over the linear parameters, and the values with those at their best."""
        linear = self.structure.linear
        if not linear:
            return (self.residuals(values) ** 2).sum(0), values
        low, high = pick(self.low, linear), pick(self.high, linear)
        origin = jnp.clip(jnp.zeros_like(low), low, high)
        cost, system, _ = self._problem(linear, values).evaluate(origin)
        zeros = jnp.zeros_like(origin)
        box = Region(low - origin, high - origin, low == high, zeros, None, zeros)
        newton = solve(system, Groups(), box.held)
        step = constrained_step(system, Groups(), box, newton, jnp.isfinite(cost))
        best = jnp.where(step <= box.low, low, jnp.where(step >= box.high, high, origin + step))
        return cost - system.predicted_reduction(step), once(placed(best, linear, values))

    def refined(self, values: Array, by_factors: Array, max_iter: Any) -> tuple[Array, Array]:
        """Levenberg-Marquardt on θ: the cost, and the values. Some move ``by_factors``."""
        linear, nonlinear = self.structure[:2]
        start = pick(values, nonlinear)
        coordinates = Coordinates(signs := once(jnp.where(by_factors, jnp.sign(start), 0)))
        signs = jnp.concatenate([jnp.zeros_like(values[: len(linear)]), signs])

        def at(params: Array) -> Array:
            moved = once(placed(coordinates.outward(params)[0], nonlinear, values))
            return self.solved(moved)[1] if linear else moved

        def evaluate(params: Array) -> lm.QuadraticModel:
            here = at(params)
            problem = self._problem((*linear, *nonlinear), here)
            problem = replace(problem, coordinates=Coordinates(signs))
            if not linear:
                return problem.evaluate(params)
            _, system, patched = problem.evaluate(jnp.concatenate([pick(here, linear), params]))
            inside = pick((here > self.low) & (here < self.high), linear)
            system = _projected(system, inside)
            return lm.QuadraticModel(system.matrix[-1, -1], system, patched)

        n_points = self.summary.n_points
        task = lm.Task(
            evaluate=evaluate,
            groups=Groups(),
            low=coordinates.inward(pick(self.low, nonlinear)),
            high=coordinates.inward(pick(self.high, nonlinear)),
            max_step=coordinates.max_step,
            dof=n_points - len(linear) - len(nonlinear),
            magnitude=self.summary.magnitude,
            largest_variance=jnp.asarray(jnp.inf, start.dtype),
            tol=jnp.asarray(_TOLERANCE, start.dtype),
            max_iter=max_iter,
            cautious=jnp.asarray(False),
            linear=False,
            damped=True,
        )
        status = jnp.where(n_points > 0, lm.RUNNING, 0).astype(jnp.int32)
        state = lm.begin(coordinates.inward(start), status, NormalEquations)
        state = lm.minimize(task, state, jnp.asarray(0))
        return jnp.where(state.iterations > 0, state.quadratic.cost, jnp.nan), at(state.params)

    def residuals(self, values: Array) -> Array:
        """``(N, C)``, weighted."""
        problem = self._problem((), values)

        def fill(done: tuple[Array, Array], tile: Points) -> tuple[Array, Array]:
            misfit = replace(problem, points=tile).terms(values[:0]).misfit
            misfit = jnp.where(tile.weight > 0, misfit, 0)
            return lax.dynamic_update_slice_in_dim(done[0], misfit, done[1], 0), done[1] + len(
                misfit
            )

        empty = jnp.zeros_like(self.points.y), jnp.int32(0)
        return once(over_tiles(fill, empty, self.points, self.count, self.tiling.rows)[0])

    def within_domain(self, values: Array, levels: Sequence[int], given: Array) -> Array:
        """The values, with those that the curve itself takes where its noise allows a mean."""
        floor, ceiling = self.setup.objective.domain
        if floor == -jnp.inf or not levels:
            return values
        mean = self.summary.mean
        margin = _MARGIN * jnp.minimum(mean - floor, ceiling - mean) + 1e-9
        level = self.setup.parameters.mask(levels) & jnp.isnan(given)
        return jnp.where(level, jnp.clip(values, floor + margin, ceiling - margin), values)

    def _problem(self, free: Sequence[int], values: Array) -> Problem:
        parameters = self.setup.parameters
        bare = replace(parameters.with_free(free), names=parameters.names[: parameters.n_model])
        setup = Setup(self.setup.function, LeastSquares(), bare, trusted=True)
        data = self.tiling, self.constants, self.points, self.count
        return Problem(setup, *data, values[: parameters.n_model], inputs=self.inputs)


def _projected(system: Any, free: Array) -> NormalEquations:
    """The Schur complement of the first parameters, of which those that are not ``free`` stay."""
    floor = system.resolution() * system.squares()

    def eliminate(k: Array, matrix: Array) -> Array:
        row = matrix[k]
        usable = free[k] & (row[k] > floor[k])
        row, shares = once((row, jnp.where(usable, row / row[k], 0)))
        return matrix - row[:, None] * shares

    matrix = lax.fori_loop(0, len(free), eliminate, system.matrix)[len(free) :, len(free) :]
    # What is left of a square can round to below zero.
    square = np.eye(len(matrix), dtype=bool)[:, :, None]
    return NormalEquations(once(jnp.where(square, jnp.abs(matrix), matrix)))


def _suspects(points: Points, summary: Summary, parameters: int) -> Array:
    """The most extreme point, and those that are far from the median of five around them."""
    y, counted = points.y, points.weight > 0
    shifted = jnp.pad(jnp.where(counted, y, jnp.nan), ((2, 2), (0, 0)), constant_values=jnp.nan)
    rows = [shifted[begin : begin + len(y)] for begin in (0, 1, 3, 4)]
    # A neighbour that is missing is replaced by the one on the other side.
    a, b, c, d = (jnp.where(jnp.isnan(p), q, p) for p, q in zip(rows, rows[::-1], strict=True))
    first, second = (
        jnp.fmax(jnp.fmin(a, b), jnp.fmin(c, d)),
        jnp.fmin(jnp.fmax(a, b), jnp.fmax(c, d)),
    )
    median = jnp.clip(y, jnp.fmin(first, second), jnp.fmax(first, second))
    distance = once(jnp.nan_to_num(jnp.abs(y - median)) * points.weight)
    spikes = jnp.zeros_like(counted)
    for _ in range(2):  # the largest would hide the others
        spikes = distance > _SPIKE * jnp.where(spikes, 0, distance).sum(0) / summary.n_points
    spikes &= summary.n_points > 2 * parameters + 2
    return spikes | clipping.most_extreme(points, summary, parameters)


class Effort(NamedTuple):
    """The numbers that are common to all attempts."""

    draws: Any
    max_iter: Any
    seed: Any

    @classmethod
    def of(cls, structure: Structure, seed: int, made: int = 0) -> "Effort":
        """It grows with the attempts that were ``made``, as the curve proves to be hard."""
        draws = min(_DRAWS * len(structure.nonlinear), _MOST_DRAWS)
        draws *= (_RUGGED if structure.rugged else 1) * (1 + (made >= _MORE_DRAWS))
        offset = np.random.SeedSequence(seed).generate_state(1)[0]
        return cls(
            np.int32(draws), np.int32(_ITERATIONS * (1 + (made >= _MORE_ITERATIONS))), offset
        )


class Found(NamedTuple):
    """Where an attempt ended. The arrays have the curves on their last axis."""

    values: Any  # (all parameters, C)
    scales: Any  # likewise: which were drawn by their size
    cost: Any  # NaN if it found no finite one
    flat_cost: Any  # that of a constant
    n_points: Any
    trend: Any  # the residuals' correlation with their neighbours', in standard errors, or NaN
    reversed: Any  # how many of the scales are negative


def attempt(problem: Separable, effort: Effort, number: Array, given: Array, best: Array) -> Found:
    """Each curve's attempt of this ``number``, which decides its draws.

    Those keep the values that are ``given``, and favour the points that the ``best`` fit so far
    misses. Either may be NaN. In even attempts every scale is positive.
    """
    parameters, structure, points = problem.setup.parameters, problem.structure, problem.points
    deviations = once((points.y - problem.summary.mean) * points.weight)
    values, cost, scales, signed = given, None, {}, []
    if structure.nonlinear:
        chances = _running_total(_chances(points, problem.residuals(best), deviations))
        root = expression_of(problem.setup.function, parameters.n_model, problem.constants)
        curve, limits = once((_landmarks(problem), _limits(problem, given, best)))
        first = (number.astype(jnp.int32) * effort.draws).astype(jnp.uint32) + effort.seed
        either_sign, exponents = number.astype(jnp.int32) % 2 == 1, set()

        def draw(index: Array) -> Array:
            uniform = quasi_random(first + index.astype(jnp.uint32), given.dtype)
            shares = stack([next(uniform) for _ in structure.nonlinear])
            rows = _first_above(chances, shares * chances[-1])
            pointwise = problem.setup.function.pointwise
            new = Draw(parameters, structure, pointwise, curve, limits, rows, uniform, either_sign)
            new.complete(root)
            scales.update(new.scales)
            exponents.update(new.exponents)
            return placed([new.values[i] for i in structure.nonlinear], structure.nonlinear, given)

        drawn = jnp.isnan(pick(given, structure.nonlinear)).any()
        values = problem.best_of(jnp.where(drawn, effort.draws, 1), draw)
        signed = [index for index in scales if scales[index]]
        positive = [*scales.keys() - {*signed}, *parameters.logarithmic]
        # In one attempt of four, a scale may pass through zero.
        barred = parameters.mask([*{*signed} - exponents]) & (number.astype(jnp.int32) % 4 < 3)
        by_factors = parameters.mask(positive) | barred
        cost, values = problem.refined(
            values, pick(by_factors, structure.nonlinear), effort.max_iter
        )
    else:
        values = problem.solved(given)[1]

    residuals = problem.residuals(values)
    squares = (residuals**2).sum(0)
    if cost is None or not parameters.priors:
        cost = squares
    trend = (residuals[1:] * residuals[:-1]).sum(0) / squares * jnp.sqrt(problem.summary.n_points)
    return Found(
        values,
        jnp.broadcast_to(parameters.mask([*scales]), values.shape),
        jnp.where(jnp.isfinite(cost), cost, jnp.nan),
        (deviations**2).sum(0),
        problem.summary.n_points,
        jnp.where(_in_order(points), trend, jnp.nan),
        add_up(jnp.where(parameters.mask(signed) & (values < 0), 1.0, 0)),
    )


def best_attempt(problem: Separable, given: Array, first: Array, attempts: int) -> Array:
    """The values that the best of a fixed number of attempts ends at, all within one program.

    Each begins with what is ``given``, but the first with ``first``.
    """
    effort = Effort.of(problem.structure, seed=0)

    def once_more(number: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        start = jnp.where(number == 0, first, given)
        found = attempt(problem, effort, jnp.full_like(given[0], number), start, best[1])
        score = found.cost * (1 + REVERSED * found.reversed / found.n_points)
        return lm.select(score < best[0], (score, found.values), best)

    return lax.fori_loop(0, attempts, once_more, (jnp.full_like(given[0], jnp.inf), first))[1]


def _chances(points: Points, residuals: Array, deviations: Array) -> Array:
    """Of each point to be drawn: half evenly, and half by its squared residual."""
    total, counted = (residuals**2).sum(0), (points.weight > 0).astype(residuals.dtype)
    squares = once(jnp.where(jnp.isfinite(total), residuals, deviations) ** 2)
    return counted / counted.sum(0) + jnp.nan_to_num(squares / squares.sum(0))


def _running_total(values: Array) -> Array:
    if not in_routine():
        return jnp.cumsum(values, 0)
    return lax.scan(lambda total, row: (total + row,) * 2, jnp.zeros_like(values[0]), values)[1]


def _first_above(totals: Array, targets: Array) -> Array:
    """By bisection, the first row of the rising ``(N, C)`` totals above each ``(K, C)`` target."""
    steps = len(totals).bit_length()

    def halve(step: Array, below: Array) -> Array:
        trial = below + lax.shift_right_logical(jnp.int32(1 << (steps - 1)), step)
        reached = jnp.take_along_axis(totals, trial - 1, 0, mode="clip") <= targets
        return jnp.where(reached, trial, below)

    return lax.fori_loop(jnp.int32(0), jnp.int32(steps), halve, jnp.zeros(targets.shape, jnp.int32))


def _landmarks(problem: Separable) -> Landmarks:
    """A point of no weight is a copy of another, so none need be masked."""
    x, summary = jax.tree.leaves(problem.points.x), problem.summary
    least = [jnp.where(each != 0, each, jnp.inf).min(0) for each in x]
    ends = least, [each.max(0) for each in x]
    return Landmarks(x, problem.points.y, ends, summary.n_points, summary.y_size)


def _limits(problem: Separable, given: Array, best: Array) -> Limits:
    inputs = problem.inputs
    boxed = jnp.isfinite(inputs["high"] - inputs["low"])
    priors = inputs.get("prior_mean"), inputs.get("prior_weight")
    return Limits(
        jnp.clip(given, problem.low, problem.high), problem.low, problem.high, boxed, *priors, best
    )


def _in_order(points: Points) -> Array:
    """Whether x mostly keeps one direction, so that neighbouring rows are neighbours in x."""
    x, counted = abscissa(points.x), points.weight > 0
    turns = once(jnp.where(counted[1:] & counted[:-1], jnp.sign(x[1:] - x[:-1]), 0))
    return jnp.abs(turns.sum(0)) > jnp.abs(turns).sum(0) / 2
