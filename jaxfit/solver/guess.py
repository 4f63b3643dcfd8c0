"""A model's hints: the best of its guess's candidates, with the linear parameters solved for."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit._backend.routines import once, placed
from jaxfit.solver.points import Points
from jaxfit.solver.search import Separable


class Guess(NamedTuple):
    """How a model proposes starts.

    ``propose(x, y, weight, low)`` sees one curve and gives ``{index: candidates}``, which broadcast
    against each other.
    """

    propose: Callable
    weighted: bool = True  # whether it knows to ignore the points of no weight


def best_hint(problem: Separable, guess: Guess | None, given: Array, defaults: Array) -> Array:
    """``(all parameters, C)``: what is ``given``, or else guessed, or else the ``defaults``.

    A nonlinear parameter that none of them has stays NaN.
    """
    known = ~jnp.isnan(given)
    low, high = (once(jnp.where(known, given, side)) for side in (problem.low, problem.high))
    problem, proposed = replace(problem, low=low, high=high), {}
    if guess:
        seen = problem.points if guess.weighted else _stretched(problem.points)
        # vmap would move the lanes to the front anyway, and do it again for each operation.
        curves = jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), (seen.x, seen.y, seen.weight, low))
        proposed = jax.vmap(lambda *curve: _flat(guess.propose(*curve)), out_axes=-1)(*once(curves))

    def candidate(index: Any) -> Array:
        guessed = [values[index].astype(low.dtype) for values in proposed.values()]
        values = placed(guessed, proposed, defaults)
        values = jnp.where(jnp.isfinite(values), values, defaults)
        return jnp.where(known, given, jnp.clip(values, low, high))

    count = max(map(len, proposed.values()), default=1)
    if count == 1 and not problem.structure.linear:
        return candidate(0)
    return problem.best_of(count, candidate)


def _flat(candidates: dict[int, Any]) -> dict[int, Array]:
    arrays = jnp.broadcast_arrays(*map(jnp.asarray, candidates.values()))
    return {index: array.ravel() for index, array in zip(candidates, arrays, strict=True)}


def _stretched(points: Points) -> Points:
    """The counted points alone, in order, each repeated about equally often to fill the rows."""
    size = len(points.y)
    rank = jnp.cumsum(points.weight > 0, 0)
    wanted = jnp.arange(size)[:, None] * rank[-1].astype(points.y.dtype) // size + 1
    index = jax.vmap(jnp.searchsorted, 1, 1)(rank, wanted.astype(rank.dtype))
    return jax.tree.map(lambda column: jnp.take_along_axis(column, index, 0, mode="clip"), points)
