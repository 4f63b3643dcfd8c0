"""What the guesses read off one curve. Points of no weight are copies of a real one."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.solver.points import Summary


class Bump(NamedTuple):
    summit: Array  # the x of the highest point
    centre: Array  # the centroid of the part above half height
    width: Array  # roughly, the half width at half height


def above_half(y: Array, weight: Array) -> tuple[Array, Array]:
    """How far each point stands above half of the curve's height, and the highest one's index."""
    # A point counts for what it is sure to be, so that a noisy one cannot pass for the peak.
    relative = jnp.where(weight > 0, weight.max() / weight - 1, jnp.inf)
    doubt = jnp.minimum(relative / weight.max(), y.max() - y.min())
    assured = y - doubt
    half = (assured.max() + jnp.minimum((y + doubt).min(), assured.max())) / 2
    index = jnp.where(weight > 0, assured, -jnp.inf).argmax()
    excess = jnp.where(weight > 0, jnp.maximum(assured - half, 0), 0)
    return jnp.where(excess.max() > 0, excess, weight > 0), index


def bump(x: Array, y: Array, weight: Array) -> Bump:
    excess, index = above_half(y, weight)
    offset = x - x[index]
    shift = (excess * offset).sum() / excess.sum()
    spread = (excess * jnp.abs(offset - shift)).sum() / excess.sum()
    neighbour = jnp.where(offset != 0, jnp.abs(offset), jnp.inf).min()
    width = jnp.maximum(2.5 * spread, neighbour / 2)
    return Bump(x[index], x[index] + shift, jnp.where(jnp.isfinite(width), width, 1))


def log_range(x: Array, nodes: int, beyond: float) -> Array:
    """Evenly spaced logarithms across the positive x, and a factor ``beyond`` each end."""
    low, high = jnp.where(x > 0, x, jnp.inf).min() / beyond, x.max() * beyond
    return low * jnp.exp(jnp.log(high / low) * np.linspace(0, 1, nodes))


def concentrations(summary: Summary) -> tuple[Array, Array]:
    """The range beyond which no experiment at these doses could place a concentration."""
    return summary.x_min_positive / 1e4, summary.x_max * 1e4


def durations(summary: Summary) -> tuple[Array, Array]:
    """Likewise for a time scale or a width."""
    span = summary.x_max - summary.x_min
    span = jnp.where(span > 0, span, jnp.nan)
    return span / 1e7, span * 1e3
