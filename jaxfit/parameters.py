"""The bounds that a chunk's parameters are held within."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxfit._backend.routines import once, pick, placed
from jaxfit.solver.groups import Groups
from jaxfit.solver.points import Chunk, Summary
from jaxfit.solver.problem import Setup


class Box(NamedTuple):
    """The free parameters' bounds, ``(P, C)``, and whether each is the model's own."""

    low: Array
    own_low: Array
    high: Array
    own_high: Array


def bounds(setup: Setup, chunk: Chunk, summary: Summary, groups: Groups) -> Box:
    """The free parameters' bounds: the user's, or else the model's own, widened to the start."""
    limits = setup.limits(summary) if setup.limits else {}
    limited, start = (
        [index for index in limits if index in setup.free],
        pick(chunk.inputs["start"], setup.free),
    )
    sides, unset = [], jnp.full_like(start, jnp.nan)
    for side, (given, widen) in enumerate(
        [(chunk.inputs["low"], jnp.fmin), (chunk.inputs["high"], jnp.fmax)]
    ):
        sign, given = 2 * side - 1, pick(given, setup.free)
        own = placed([limits[i][side] for i in limited], map(setup.free.index, limited), unset)
        own = jnp.where(jnp.isnan(own), sign * jnp.inf, widen(own, start))
        if setup.shared:
            widest = groups.largest(jnp.where(summary.n_points > 0, sign * own, -jnp.inf))
            own = own.at[-setup.shared :].set(sign * widest[-setup.shared :])
        sides += [once(jnp.where(jnp.isnan(given), own, given)), jnp.isnan(given)]
    return Box(*sides)
