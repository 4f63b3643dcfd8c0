"""Starting values from a model's guess: score its candidates, with the linear parameters solved."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend.routines import numbers, once, pick, placed
from jaxfit._backend.sums import Tiling, add_up
from jaxfit.solver import clipping
from jaxfit.solver.groups import Groups
from jaxfit.solver.linalg import solve
from jaxfit.solver.objective import LeastSquares
from jaxfit.solver.points import Chunk, Points, load, summarize, without
from jaxfit.solver.problem import Problem, Setup
from jaxfit.solver.trust_region import Region, constrained_step


class Guess(NamedTuple):
    """How a model finds its starts.

    ``propose(x, y, weight, low)`` sees one curve and gives ``{index: candidates}``, which broadcast
    to ``(families, nodes)``. The best node of each family becomes a start.
    """

    propose: Callable
    linear: tuple[int, ...] = ()  # solved for at each node
    levels: tuple[int, ...] = ()  # values that the curve takes, so they must suit the noise family
    anchors: tuple[int, ...] = ()  # fixed at what it proposes
    weighted: bool = True  # whether it knows to ignore the points of no weight
    coarse: int = 0  # how many of its first nodes are enough for a well-measured curve


def find_starts(
    setup: Setup,
    guess: Guess,
    tiling: Tiling,
    constants: Sequence[Array],
    chunk: Chunk,
    coarse: Array | bool = False,
) -> Array:
    """``(families, parameters, C)`` starts, best first. They fill the NaNs of ``chunk.start``.

    If ``coarse``, only the first few nodes are scored, and only the first start means anything.
    """
    objective, parameters, count = setup.objective, setup.parameters, chunk.length.max()
    points, _ = load(chunk, objective if objective.pointwise else LeastSquares(), tiling)
    points = points._replace(extra={})
    summary = summarize(points, count, tiling)
    if setup.clip and not guess.anchors:
        points = without(points, clipping.most_extreme(points, summary, len(parameters.free)))
    box = parameters.box(chunk.inputs, summary, Groups())
    given, endless = (
        ~jnp.isnan(chunk.inputs["start"]),
        jnp.full_like(chunk.inputs["start"], jnp.inf),
    )
    low = jnp.where(given, chunk.inputs["start"], placed(box.low, parameters.free, -endless))
    high = jnp.where(given, chunk.inputs["start"], placed(box.high, parameters.free, endless))

    seen = points if guess.weighted else _stretched(points)
    # vmap would move the lanes to the front anyway, and do it again for each operation.
    curves = jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), (seen.x, seen.y, seen.weight, low))
    proposed = jax.vmap(lambda *curve: _on_grid(guess.propose(*curve)), out_axes=-1)(*once(curves))
    families, nodes = next(iter(proposed.values())).shape[:2] if proposed else (1, 1)
    linear = tuple(index for index in guess.linear if index in parameters.free and not setup.linear)

    blank = placed([0] * len(guess.linear), guess.linear, jnp.full_like(low, jnp.nan))

    def node_at(*place: Any) -> Array:
        node = placed(
            [grid[place].astype(low.dtype) for grid in proposed.values()], proposed, blank
        )
        return once(jnp.where(given, chunk.inputs["start"], jnp.clip(node, low, high)))

    if not linear and families == nodes == 1:
        return node_at(0, 0)[None]

    model = setup.least_squares(linear, trusted=True)
    size = parameters.n_model

    def score(node: Array) -> tuple[Array, Array]:
        problem = Problem(model, tiling, constants, points, count, node[:size])
        return _solve_linear(problem, node, low, high)

    def consider(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        family, place = index // nodes, index % nodes
        node = node_at(family, place)
        cost, solved = score(node)
        cost, node = jnp.fmin(cost, jnp.inf), jnp.where(cost < jnp.inf, solved, node)
        wins = once((numbers(best[0]) == family) & ((cost < best[0]) | (place == 0)))
        return jnp.where(wins, cost, best[0]), jnp.where(wins[:, None], node, best[1])

    unscored = jnp.full((families, *low.shape), jnp.inf, low.dtype)
    scored = jnp.where(coarse, guess.coarse, families * nodes)
    costs, starts = lax.fori_loop(0, scored, consider, (unscored[:, 0], unscored))
    if objective.domain[0] > -jnp.inf:
        floor, ceiling = objective.domain
        margin = 0.02 * jnp.minimum(summary.mean - floor, ceiling - summary.mean) + 1e-9
        level = jnp.array([i in guess.levels for i in range(len(low))])[:, None] & ~given
        starts = jnp.where(level, jnp.clip(starts, floor + margin, ceiling - margin), starts)
    return _in_order(starts, costs)


def _in_order(starts: Array, costs: Array) -> Array:
    """Sorted by counting who is ahead, as there are few and a routine cannot sort."""
    place = numbers(costs)
    ahead = (costs < costs[:, None]) | ((costs == costs[:, None]) & (place < place[:, None]))
    ranks, ordered = once(add_up(ahead.astype(jnp.int32), axis=1)), starts
    for rank, start in zip(ranks, starts, strict=True):
        ordered = jnp.where(rank == place[:, None], start, ordered)
    return ordered


def _solve_linear(problem: Problem, node: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """The lowest cost at a node, and the node with its linear parameters at their best."""
    linear, groups = problem.setup.parameters.free, problem.groups
    if not linear:
        return problem.terms(node[:0]).cost.sum(0), node

    params, low, high = (pick(values, linear) for values in (node, low, high))
    cost, system, _ = problem.evaluate(params)
    zeros, endless = jnp.zeros_like(params), jnp.full_like(cost, jnp.inf)
    box = Region(low - params, high - params, low == high, zeros, endless, zeros)
    step = constrained_step(
        system, groups, box, solve(system, groups, box.held), jnp.isfinite(cost)
    )
    return cost - system.gain(step), placed(params + step, linear, node)


def _on_grid(candidates: dict[int, Any]) -> dict[int, Array]:
    arrays = jnp.broadcast_arrays(*(jnp.atleast_2d(value) for value in candidates.values()))
    return dict(zip(candidates, arrays, strict=True))


def _stretched(points: Points) -> Points:
    """The counted points alone, in order, each repeated about equally often to fill the rows."""
    size = len(points.y)
    rank = jnp.cumsum(points.weight > 0, 0)
    wanted = jnp.arange(size)[:, None] * rank[-1].astype(points.y.dtype) // size + 1
    index = jax.vmap(jnp.searchsorted, 1, 1)(rank, wanted.astype(rank.dtype))
    return jax.tree.map(lambda column: jnp.take_along_axis(column, index, 0, mode="clip"), points)
