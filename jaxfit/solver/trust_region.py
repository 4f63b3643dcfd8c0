"""The step that lowers the linearised cost most, within a trust region and a box."""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend.routines import on_accelerator, once
from jaxfit.solver.groups import Groups
from jaxfit.solver.linalg import Factors, System, solve
from jaxfit.solver.normal_equations import Cholesky, NormalEquations


class Region(NamedTuple):
    """Where a step may go: between ``low`` and ``high``, with ``|scale · step| <= radius``."""

    low: Array
    high: Array
    held: Array  # the parameters that stay where they are
    scale: Array
    radius: Array
    drag: Array  # damping that applies whatever the radius


class _Restraint(NamedTuple):
    damping: Array
    held: Array
    shift: Array  # how far the held parameters move


class _Search(NamedTuple):
    restraint: _Restraint
    factors: Factors | Cholesky
    step: Array
    length: Array
    too_long: Array
    crossing: Array  # (P, C): the step fits the radius, but takes this parameter out of the box
    open: Array  # lanes whose step must be solved for again
    rounds: Array


def constrained_step(
    system: System,
    groups: Groups,
    region: Region,
    undamped: Factors | Cholesky,
    active: Array,
    outdated: Array | bool = False,
) -> Array:
    """Damp the step until it fits the region. An ``outdated`` one is solved for again regardless.

    A parameter that would cross its bound stops there and the others are solved for again: merely
    cutting its move short would leave them compensating for a move that it did not make.
    """
    scale, radius = region.scale, region.radius

    def review(
        restraint: _Restraint, factors: Factors | Cholesky, step: Array, fresh: Array, rounds: Array
    ) -> _Search:
        moving = ~restraint.held
        moved = jnp.where(moving, scale * step, 0)
        length = once(jnp.sqrt(groups.dot(moved, moved)))
        too_long = fresh & (length > 1.1 * radius)
        if isinstance(system, NormalEquations):
            # The whole chunk waits on each round, so the fast pass settles for the direction.
            enough = too_long & (rounds >= 2)
            step *= jnp.where(moving, jnp.where(enough, radius / length, 1), 1)
            too_long &= ~enough
        crossing = fresh & ~too_long & moving & ((step < region.low) | (step > region.high))
        again = too_long | groups.anywhere(reduce(jnp.logical_or, crossing))
        return _Search(restraint, factors, step, length, too_long, crossing, again, rounds + 1)

    def solve_again(search: _Search) -> _Search:
        damping, held, shift = restraint = once(_tightened(search, groups, region))
        factors = solve(system, groups, held, region.drag + damping * scale**2, shift)
        step = once(jnp.where(search.open, factors.step, search.step))
        return review(restraint, factors, step, search.open, search.rounds)

    def unsettled(search: _Search) -> Array:
        return (search.open & (search.rounds < 12 + len(scale))).any()

    # Equal starts, such as plain zeros, would each cost a GPU a launch to copy them.
    none = _Restraint(jnp.zeros_like(radius), region.held, 0 * scale)
    rounds = jnp.zeros(radius.shape if on_accelerator() else (), jnp.int32)  # and so would a scalar
    first = review(none, undamped, undamped.step, active, rounds)
    first = first._replace(open=first.open | (active & outdated))
    return jnp.clip(lax.while_loop(unsettled, solve_again, first).step, region.low, region.high)


def _tightened(search: _Search, groups: Groups, region: Region) -> _Restraint:
    """More damping for a step that is too long, or else a stop at the first bound it crosses."""
    (damping, held, shift), step, length = search.restraint, search.step, search.length
    # Newton's method on 1/length, which is concave in the damping and so never overshoots.
    pull = once(jnp.where(held, 0, region.scale**2 * step))
    rate = groups.dot(pull, search.factors.apply(pull, groups))
    damping += jnp.where(search.too_long, (length / region.radius - 1) * length**2 / rate, 0)

    allowed = jnp.clip(step, region.low, region.high)
    lateness = jnp.where(search.crossing, allowed / step, jnp.inf)
    first = search.crossing & (-lateness == groups.largest(-reduce(jnp.minimum, lateness)))
    return _Restraint(damping, held | first, jnp.where(first, allowed, shift))
