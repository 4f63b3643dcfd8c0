"""Unbounded coordinates for one curve's free parameters.

Bounds are removed by logarithms. A parameter in which the model is linear, such as an amplitude,
is measured from its least-squares value given the others, in units of its error there. That
straightens the ridges and funnels of a poorly determined curve, which no constant metric can.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.sums import add_up
from jaxfit.mixture.density import Curve, Density
from jaxfit.solver.points import Points


def to_parameters(density: Density, curve: Curve, z: Array) -> tuple[list[Array], Array]:
    """The free parameters at ``z``, and the log of the map's Jacobian less a constant."""
    low, high = curve.low, curve.high
    plain, log_slopes = bounded(z, low, high)
    values, linear = list(plain), np.isin(np.arange(len(z)), density.structure.linear)
    terms = [add_up(jnp.where(linear, 0, log_slopes))]

    def place(position: int, centre: Array, width: Array) -> Array:
        values[position], term = bounded(
            centre + width * z[position], low[position], high[position]
        )
        terms.append(term + jnp.log(width))
        return values[position]

    _each_linear(density, curve, values, place)
    return values, sum(terms[1:], terms[0])


def from_parameters(density: Density, curve: Curve, values: Array) -> Array:
    z = list(unbounded(values, curve.low, curve.high))

    def measure(position: int, centre: Array, width: Array) -> Array:
        z[position] = (z[position] - centre) / width
        return values[position]

    _each_linear(density, curve, list(values), measure)
    return jnp.stack(z)


def bounded(z: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """The identity, exponential or logistic map, and its log slope less a constant.

    NumPyro's transforms are chosen when compiling. Here which bounds are finite is data.
    """
    has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
    both, either = has_low & has_high, has_low | has_high
    from_low = has_low & ~(both & (z > 0))
    exponent = jnp.where(either, jnp.where(from_low, z, -z), 0)
    growth = jnp.exp(exponent)
    damping = 1 + jnp.where(both, growth, 0)
    distance = jnp.where(both, high - low, 1) * growth / damping
    value = jnp.where(from_low, low + distance, high - distance)
    return jnp.where(either, value, z), exponent - 2 * jnp.log(damping)


def unbounded(value: Array, low: Array, high: Array) -> Array:
    has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
    z = jnp.log(jnp.where(has_low, value - low, 1) / jnp.where(has_high, high - value, 1))
    return jnp.where(low == high, 0, jnp.where(has_low | has_high, z, value))


def _each_linear(density: Density, curve: Curve, values: list[Array], visit: Callable) -> None:
    """Give ``visit(position, centre, width)`` each linear parameter's z given those before it.

    It returns the parameter's value. Any smooth centre and width leave the posterior exact.
    """
    structure = density.structure
    if not structure.linear:
        return
    starts = [curve.values[structure.free[position]] for position in structure.linear]
    size, noise = len(starts), density.widening(values, curve)
    # The normal equations for a step from the start, as a lower triangle and a last row.
    sums = iter(_normal_sums(density, values[: structure.shapes], curve))
    matrix = [[next(sums) / noise**2 for _ in range(min(i + 1, size))] for i in range(size + 1)]
    for k, (position, start) in enumerate(zip(structure.linear, starts, strict=True)):
        low, high = curve.low[position], curve.high[position]
        boxed = jnp.isfinite(high - low) & (high > low)
        walls, prior = jnp.where(boxed, 6 / (high - low) ** 2, 0), curve.scale[position] ** -2
        matrix[k][k] = matrix[k][k] * (1 + 1e-12) + walls + prior
        matrix[size][k] += prior * (curve.loc[position] - start)
        matrix[size][k] += jnp.where(boxed, walls * ((low + high) / 2 - start), 0)
    for k in reversed(range(size)):
        for i in (*range(k), size):
            share = matrix[max(i, k)][min(i, k)] / matrix[k][k]
            for j in range(min(i + 1, k)):
                matrix[i][j] -= share * matrix[k][j]

    steps: list[Array] = []
    for k, (position, start) in enumerate(zip(structure.linear, starts, strict=True)):
        pull = matrix[size][k] - sum(map(jnp.multiply, matrix[k], steps))
        mean, error = start + pull / matrix[k][k], jax.lax.rsqrt(matrix[k][k])
        value = visit(position, *_truncated(mean, error, curve.low[position], curve.high[position]))
        steps.append(value - start)


def _truncated(mean: Array, error: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """Roughly, the centre and width in z of a normal distribution cut off at the bounds."""
    centre = width = jnp.zeros_like(mean)
    for sign, bound in (1, low), (-1, high):
        there = jnp.isfinite(bound)
        inside = sign * (mean - jnp.where(there, bound, mean)) / error
        # Its distance from the bound, in errors, tends to `inside`, or to 1/|inside| if outside.
        outer = (jnp.sqrt(inside**2 + 4) + abs(inside)) / 2
        distance = jnp.where(inside >= 0, outer, 1 / outer)
        centre += jnp.where(there, sign * jnp.log(error * distance), 0)
        width += jnp.where(there, jax.lax.rsqrt(1 + distance**2), 0)
    either = jnp.isfinite(low) | jnp.isfinite(high)
    centre, width = jnp.where(either, centre, mean), jnp.where(either, width, error)
    return jnp.where(low == high, 0, centre), jnp.where(low == high, 1, width)


def _normal_sums(density: Density, shapes: list[Array], curve: Curve) -> list[Array]:
    """The entries of [J r]ᵀ[J r] but the last, for the linear parameters at their starts."""
    structure = density.structure

    def products(shapes: list[Array], curve: Curve, tile: Points) -> list[Array]:
        free = [*shapes, *(curve.values[index] for index in structure.free[len(shapes) :])]
        columns = [density.slope(free, curve, tile.x, position) for position in structure.linear]
        row = [*columns, tile.y - density.predict(free, curve, tile.x)]
        weighted = [tile.extra["precision"] * entry for entry in row]
        return [a * b for i, a in enumerate(weighted) for b in columns[: i + 1]]

    def with_derivatives(shapes: list[Array], curve: Curve, tile: Points) -> list[list[Array]]:
        def along(i: int) -> list[Array]:
            moved = lambda value: products([*shapes[:i], value, *shapes[i + 1 :]], curve, tile)  # noqa: E731
            return [jnp.where(jnp.isfinite(d), d, 0) for d in jax.jacfwd(moved)(shapes[i])]

        return [products(shapes, curve, tile), *map(along, range(len(shapes)))]

    return density.add_up(with_derivatives, shapes, curve)
