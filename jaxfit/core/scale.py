"""A scale for the residuals that outliers cannot inflate."""

import jax.numpy as jnp
from jax import Array, lax

from jaxfit.core.groups import Groups

_MEDIAN_OF_HALF_NORMAL = 0.6744897501960817


def robust_scale(misfit: Array, counted: Array, groups: Groups) -> Array:
    """The median of ``|misfit|`` over a group's ``counted`` points, as a standard deviation."""
    size = jnp.abs(misfit)
    top = groups.largest(jnp.where(counted, size, 0).max(0))
    size = jnp.where(counted, size / jnp.where(top > 0, top, 1), jnp.inf)

    def count(flags: Array) -> Array:
        return groups.total(flags.sum(0, dtype=jnp.int32))

    # Positive floats sort as their bits do, so the median can be found a bit at a time, by
    # counting. Unlike a sort, that runs across lanes in vectors and pools a group.
    keys = lax.bitcast_convert_type(size.astype(jnp.float32), jnp.int32)
    half = count(counted) / 2

    def settle_bit(bit: Array, found: Array) -> Array:
        trial = found | (jnp.int32(1 << 29) >> bit.astype(jnp.int32))
        return jnp.where(count(keys < trial) < half, trial, found)

    key = lax.fori_loop(0, 30, settle_bit, jnp.zeros(top.shape, jnp.int32))
    lower = groups.largest(jnp.where(keys <= key, size, 0).max(0))
    above = -groups.largest(jnp.where(keys > key, -size, -jnp.inf).max(0))
    upper = jnp.where(count(keys <= key) > half, lower, above)
    return top * (lower + upper) / (2 * _MEDIAN_OF_HALF_NORMAL)
