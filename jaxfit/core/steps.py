"""The step that lowers the linearised cost most, within a trust region and a box."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxfit.core.cholesky import Cholesky
from jaxfit.core.groups import Groups
from jaxfit.core.linalg import Factors, Normal, System, solve


class _Search(NamedTuple):
    step: Array
    damping: Array
    held: Array
    shift: Array
    open: Array  # lanes whose step must be solved for again
    rounds: Array


def constrained_step(
    system: System,
    groups: Groups,
    undamped: Factors | Cholesky,
    held: Array,
    drag: Array,
    room: tuple[Array, Array],
    scale: Array,
    radius: Array,
    active: Array,
) -> Array:
    """Damp the step until ``|scale · step|`` fits the radius, and keep it within ``room``.

    A parameter that would cross its bound stops there and the others are solved for again: merely
    cutting its move short would leave them compensating for a move that it did not make.
    """

    def review(search: _Search, factors: Factors | Cholesky) -> _Search:
        step = jnp.where(search.open, factors.step, search.step)
        pull = jnp.where(search.held, 0, scale**2 * step)
        length = jnp.sqrt(groups.dot(pull, step))
        too_long = search.open & (length > 1.1 * radius)
        if isinstance(system, Normal):
            # The whole chunk waits on each round, so the fast pass settles for the direction.
            enough = too_long & (search.rounds >= 2)
            step = jnp.where(enough & ~search.held, step * (radius / length), step)
            too_long &= ~enough
        # Newton's method on 1/length, which is concave in the damping and so never overshoots.
        rate = groups.dot(pull, factors.apply(pull, groups))
        damping = search.damping + jnp.where(too_long, (length / radius - 1) * length**2 / rate, 0)

        allowed = jnp.clip(step, *room)
        crossing = search.open & ~too_long & ~search.held & (allowed != step)
        lateness = jnp.where(crossing, allowed / step, jnp.inf)
        first = crossing & (-lateness == groups.largest(-lateness.min(0)))
        return _Search(
            step,
            damping,
            search.held | first,
            jnp.where(first, allowed, search.shift),
            too_long | groups.anywhere(first.any(0)),
            search.rounds + 1,
        )

    def solve_again(search: _Search) -> _Search:
        damping = drag + search.damping * scale**2
        return review(search, solve(system, groups, search.held, damping, search.shift))

    zeros = jnp.zeros_like(scale)
    search = review(_Search(zeros, zeros[0], held, zeros, active, jnp.int32(0)), undamped)
    limit = 12 + len(held)
    search = lax.while_loop(lambda s: s.open.any() & (s.rounds < limit), solve_again, search)
    return jnp.clip(search.step, *room)
