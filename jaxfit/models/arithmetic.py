"""Powers and quotients whose derivatives come cheaply from their values.

XLA calls the scalar ``pow`` once for a value and again for a derivative, which is most of the time
of a dose-response fit, whereas ``exp`` is vectorised. And JAX divides anew for the derivative by
each parameter, where one reciprocal serves them all.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Literal


def quicker(eqn: JaxprEqn) -> Callable | None:
    """What to put in the place of a real ``**`` or ``/``."""
    name, types = eqn.primitive.name, [getattr(var.aval, "dtype", None) for var in eqn.invars]
    if name == "div" and types[0] in (np.float32, np.float64):
        return _quotient
    if name != "pow" or any(kind != np.float64 for kind in types):
        return None
    base = eqn.invars[0]
    if isinstance(base, Literal) and 0 < float(base.val) < np.inf and float(base.val) != 1:
        return lambda _, exponent: jnp.exp(exponent * np.log(float(base.val)))
    return _power


@jax.custom_jvp
def _power(base: Array, exponent: Array) -> Array:
    size = jnp.exp(exponent * jnp.log(jnp.abs(base)))
    whole, even = (jnp.round(value) == value for value in (exponent, exponent / 2))
    value = jnp.where(base < 0, jnp.where(even, size, jnp.where(whole, -size, jnp.nan)), size)
    return jnp.where((exponent == 0) | (base == 1), 1, value)


def _power_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (base, exponent), (by_base, by_exponent) = primals, tangents
    value = _power(base, exponent)
    safe = jnp.where(base == 0, 1, base)
    change = []
    if not isinstance(by_base, SymbolicZero):
        at_zero = jnp.where(exponent < 1, jnp.inf, exponent == 1)
        change.append(by_base * jnp.where(base == 0, at_zero, exponent * value / safe))
    if not isinstance(by_exponent, SymbolicZero):
        change.append(by_exponent * value * jnp.where(base == 0, 0, jnp.log(jnp.abs(base))))
    return value, sum(change[1:], change[0])


_power.defjvp(_power_jvp, symbolic_zeros=True)


@jax.custom_jvp
def _quotient(above: Array, below: Array) -> Array:
    return above / below


def _quotient_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (above, below), (by_above, by_below) = primals, tangents
    value = _quotient(above, below)
    change = [] if isinstance(by_above, SymbolicZero) else [by_above]
    if not isinstance(by_below, SymbolicZero):
        change.append(-value * by_below)
    return value, jnp.broadcast_to(sum(change[1:], change[0]) * (1 / below), value.shape)


_quotient.defjvp(_quotient_jvp, symbolic_zeros=True)
