"""Rewriting a jaxpr, by rules that put a function in the place of an equation.

Two rules apply to models. One makes their derivatives cheaper, and the other shows how much they
depend on the digits that their float32 constants have lost.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jaxfit._backend.jaxprs import equations

Rule = Callable[[JaxprEqn], Callable | None]

_ROUND_BITS = 11  # a value that ends in so many zeros is exact, but for one chance in 2,000


def rewritten(jaxpr: Any, rule: Rule) -> Any:
    """The jaxpr with each equation for which ``rule`` gives a function replaced by a call of it."""

    def within(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(within, value))
        return rewritten(value, rule) if hasattr(value, "eqns") else value

    def replaced(eqn: JaxprEqn) -> JaxprEqn:
        if function := rule(eqn):
            (call,) = jax.make_jaxpr(jax.jit(function))(*(var.aval for var in eqn.invars)).eqns
            return call.replace(invars=eqn.invars, outvars=eqn.outvars)
        if not any(
            rule(each) for jaxpr in jaxprs_in_params(eqn.params) for each in equations(jaxpr)
        ):
            return eqn
        return eqn.replace(params={name: within(value) for name, value in eqn.params.items()})

    if getattr(jaxpr, "jaxpr", jaxpr) is not jaxpr:  # it is closed over constants
        return jaxpr.replace(jaxpr=rewritten(jaxpr.jaxpr, rule))
    return jaxpr.replace(eqns=[replaced(eqn) for eqn in jaxpr.eqns])


# Powers and quotients whose derivatives come cheaply from their values


def quicker(eqn: JaxprEqn) -> Callable | None:
    """What to put in the place of a real ``**`` or ``/``.

    XLA calls the scalar ``pow`` once for a value and again for a derivative, which is most of the
    time of a dose-response fit, whereas ``exp`` is vectorised. And JAX divides anew for the
    derivative by each parameter, where one reciprocal serves them all.
    """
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
    """bᵉ = exp(e ln|b|), with the sign and the special cases of ``pow``."""
    size = jnp.exp(exponent * jnp.log(jnp.abs(base)))
    whole, even = (jnp.round(value) == value for value in (exponent, exponent / 2))
    value = jnp.where(base < 0, jnp.where(even, size, jnp.where(whole, -size, jnp.nan)), size)
    return jnp.where((exponent == 0) | (base == 1), 1, value)


def _power_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """d(bᵉ) = bᵉ (e db / b + ln|b| de), with its limits at b = 0."""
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
    """d(a/b) = (da − (a/b) db) · (1/b)."""
    (above, below), (by_above, by_below) = primals, tangents
    value = _quotient(above, below)
    change = [] if isinstance(by_above, SymbolicZero) else [by_above]
    if not isinstance(by_below, SymbolicZero):
        change.append(-value * by_below)
    return value, jnp.broadcast_to(sum(change[1:], change[0]) * (1 / below), value.shape)


_quotient.defjvp(_quotient_jvp, symbolic_zeros=True)


# Float32 values, moved by their rounding errors


def misrounded(eqn: JaxprEqn) -> Callable | None:
    """What to put in the place of a conversion from float32 to double precision: the same
    conversion, of a value that is off by its rounding error."""
    if eqn.primitive.name != "convert_element_type":
        return None
    narrow, wide = eqn.invars[0].aval.dtype, eqn.params["new_dtype"]  # type: ignore[attr-defined]
    if narrow != np.float32 or wide not in (np.float64, np.complex128):
        return None

    return lambda a: eqn.primitive.bind(a.astype(float) + rounding_error(a), **eqn.params)


def rounding_error(value: Array) -> Array:
    """The most that a float32 value can have lost, with a sign that is as good as random."""
    bits = lax.bitcast_convert_type(value, jnp.uint32)
    sign = jnp.where(lax.population_count(bits) % 2, 1, -1)
    return jnp.where(bits % 2**_ROUND_BITS == 0, 0, sign * jnp.spacing(value) / 2)
