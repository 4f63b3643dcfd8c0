"""Starting values from a model's guess: score its candidates, with the linear parameters solved."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit.core import clipping
from jaxfit.core.groups import Groups
from jaxfit.core.linalg import solve
from jaxfit.core.objectives import Squares
from jaxfit.core.points import Points
from jaxfit.core.problem import Problem
from jaxfit.core.setup import Chunk, Setup
from jaxfit.core.solver import bounds
from jaxfit.core.steps import constrained_step
from jaxfit.core.sums import Tiling
from jaxfit.core.survey import load, survey, without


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
    usually_first: bool = False  # whether to try the first family by itself before the others


def find_starts(
    setup: Setup,
    guess: Guess,
    tiling: Tiling,
    constants: Sequence[Array],
    chunk: Chunk,
    families: Array | int = 99,
) -> Array:
    """``(families, parameters, C)`` starts, best first. They fill the NaNs of ``chunk.start``.

    Only so many ``families`` are scored; the starts from the others come last, and mean nothing.
    """
    objective, count = setup.objective, chunk.length.max()
    points, _ = load(chunk, objective if objective.pointwise else Squares(), tiling)
    points = points._replace(extra={})
    summary = survey(points, count, tiling)
    if setup.clip and not guess.anchors:
        points = without(points, clipping.suspect(points, summary, len(setup.free)))
    box = bounds(setup._replace(shared=0), chunk, summary, Groups())
    given, endless = ~jnp.isnan(chunk.start), jnp.full_like(chunk.start, jnp.inf)
    low = jnp.where(given, chunk.start, _placed(box.low, setup.free, -endless))
    high = jnp.where(given, chunk.start, _placed(box.high, setup.free, endless))

    seen = points if guess.weighted else _stretched(points)
    propose = jax.vmap(lambda *curve: _on_grid(guess.propose(*curve)), in_axes=-1, out_axes=-1)
    proposed = propose(seen.x, seen.y, seen.weight, low)
    shape = next(iter(proposed.values())).shape if proposed else (1, 1, len(chunk.length))
    linear = tuple(index for index in guess.linear if index in setup.free and not setup.linear)
    rows = [
        jnp.broadcast_to(proposed.get(i, 0 if i in guess.linear else jnp.nan), shape).astype(
            low.dtype
        )
        for i in range(len(low))
    ]
    nodes = jnp.where(given, chunk.start, jnp.clip(jnp.stack(rows, 2), low, high))
    if not linear and shape[:2] == (1, 1):
        return nodes[0]

    model = Setup(setup.function, Squares(), linear)
    size = len(low) - len(objective.nuisance)

    def score(node: Array) -> tuple[Array, Array]:
        problem = Problem(model, tiling, constants, points, count, node[:size])
        return _solve_linear(problem, node, low, high)

    def best_of(family: Array) -> tuple[Array, Array]:
        def consider(best: tuple, node: Array) -> tuple[tuple, None]:
            cost, node = score(node)
            return (jnp.fmin(cost, best[0]), jnp.where(cost < best[0], node, best[1])), None

        return lax.scan(consider, (jnp.full_like(low[0], jnp.inf), family[0]), family)[0]

    def next_family(index: Array, found: tuple) -> tuple:
        pairs = zip(found, best_of(nodes[index]), strict=True)
        return tuple(lax.dynamic_update_index_in_dim(rows, row, index, 0) for rows, row in pairs)

    unscored = jnp.full_like(nodes[:, 0, 0], jnp.inf), nodes[:, 0]
    costs, starts = lax.fori_loop(0, jnp.minimum(families, len(nodes)), next_family, unscored)
    if objective.domain[0] > -jnp.inf:
        floor, ceiling = objective.domain
        margin = 0.02 * jnp.minimum(summary.mean - floor, ceiling - summary.mean) + 1e-9
        level = jnp.array([i in guess.levels for i in range(len(low))])[:, None] & ~given
        starts = jnp.where(level, jnp.clip(starts, floor + margin, ceiling - margin), starts)
    return _in_order(starts, costs)


def _in_order(starts: Array, costs: Array) -> Array:
    """Sorted by counting who is ahead, as there are few and a routine cannot sort."""
    place = jnp.arange(len(costs))[:, None]
    ahead = (costs < costs[:, None]) | ((costs == costs[:, None]) & (place < place[:, None]))
    chosen = ahead.sum(1) == place[:, None]
    return jnp.where(chosen[:, :, None], starts, 0).sum(1)


def _placed(rows: Array, indices: tuple[int, ...], into: Array) -> Array:
    return jnp.stack(
        [rows[indices.index(i)] if i in indices else into[i] for i in range(len(into))]
    )


def _solve_linear(problem: Problem, node: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """The lowest cost at a node, and the node with its linear parameters at their best."""
    linear, groups = problem.setup.free, problem.groups
    if not linear:
        return problem.terms(node[:0]).cost.sum(0), node

    def pick(values: Array) -> Array:
        return jnp.stack([values[index] for index in linear])

    params, held = pick(node), pick(low) == pick(high)
    cost, system, _ = problem.evaluate(params)
    room = pick(low) - params, pick(high) - params
    everywhere, no_radius = jnp.isfinite(cost), jnp.full_like(cost, jnp.inf)
    undamped = solve(system, groups, held)
    step = constrained_step(
        system, groups, undamped, held, 0 * params, room, 0 * params, no_radius, everywhere
    )
    return cost - system.gain(step), _placed(params + step, linear, node)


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
