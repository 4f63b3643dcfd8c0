"""Real powers as exp(b·ln a).

XLA calls the scalar ``pow`` once for the value and again for a derivative, which is most of the
time of a dose-response fit. ``exp`` is vectorised, and both derivatives follow from the value.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Literal


def with_fast_powers(jaxpr: Any) -> Any:
    """The same computation, with each real ``**`` replaced."""
    return jaxpr.replace(eqns=[_replace(eqn) for eqn in jaxpr.eqns])


def _replace(eqn: Any) -> Any:
    if eqn.primitive.name != "pow" or any(v.aval.dtype != np.float64 for v in eqn.invars):
        return eqn
    base = eqn.invars[0]
    positive = isinstance(base, Literal) and 0 < float(base.val) < np.inf and float(base.val) != 1
    function = (lambda _, b: jnp.exp(b * np.log(float(base.val)))) if positive else _power
    (call,) = jax.make_jaxpr(jax.jit(function))(*(var.aval for var in eqn.invars)).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars)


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
