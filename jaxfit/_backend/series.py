"""Quick sines, logarithms and exponentials, for the solver's passes over the points.

These can be most of a model's cost. On a CPU, XLA calls the C library for the first two, one number
at a time, and its own exponential takes 1.4 times as long as this one. The series here are plain
arithmetic. They err by no more than a few roundings of the argument or of the result would.
"""

from collections.abc import Callable
from dataclasses import replace
from decimal import Context
from fractions import Fraction
from functools import lru_cache
from itertools import batched
from math import factorial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from numpy.polynomial import Chebyshev, Polynomial

from jaxfit._backend.rewrites import rewritten
from jaxfit._backend.routines import in_routine, once

_SINE = [(-1) ** k * (2 * np.pi) ** (2 * k + 1) / factorial(2 * k + 1) for k in range(11)]
_ARTANH = [2 / (2 * k + 1) for k in range(11)]
_ROOT_HALF = int(np.float64(0.5**0.5).view(np.int64))
_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023
_LN2_HEAD = round(np.log(2) * 2**32) / 2**32  # so short that its multiples are exact
_LN2_TAIL = float(Fraction(Context(prec=40).ln(2)) - Fraction(_LN2_HEAD))  # not the user's context
_UNDERFLOW, _OVERFLOW = -708.4, 710.0  # arguments whose exponentials are zero and infinity
# 2·(eʳ − 1 − r)/r² for |r| <= ½·ln 2. Chebyshev's economisation spares two of Taylor's terms.
_EXP = (
    Polynomial([2 / factorial(k) for k in range(2, 17)])
    .convert(kind=Chebyshev, domain=[-np.log(2) / 2, np.log(2) / 2])
    .cutdeg(9)
    .convert(kind=Polynomial)
    .coef.tolist()
)


def vectorised(function: Any) -> Any:
    """A traced model, in a routine with series for those functions where they are float64."""
    return _with_series(function) if in_routine() else function


def log(x: Array) -> Array:
    """``jnp.log``, in a routine by its series."""
    return _logarithm(x) if in_routine() and x.dtype == np.float64 else jnp.log(x)


@lru_cache(maxsize=256)
def _with_series(function: Any) -> Any:
    jaxpr = rewritten(function._quick, _series)
    return replace(function, signature=(function.signature, _series), jaxpr=jaxpr)


def _series(eqn: JaxprEqn) -> Callable | None:
    function = _SERIES.get(eqn.primitive.name)
    return function if function and eqn.invars[0].aval.dtype == np.float64 else None  # type: ignore


def _polynomial(coefficients: list, x: Array) -> Array:
    """By Estrin's scheme, whose products can overlap. In Horner's, each waits for the last."""
    while len(coefficients) > 1:
        pairs = batched(coefficients, 2, strict=False)
        coefficients, x = [low + high[0] * x if high else low for low, *high in pairs], x * x
    return coefficients[0]


def _odd_polynomial(coefficients: list[float], x: Array) -> Array:
    return x * _polynomial(coefficients, x * x)


def _of_turns(turns: Array) -> Array:
    """sin 2πt by Taylor's series, with t folded into ±1/4."""
    turns -= jnp.round(turns)
    return _odd_polynomial(_SINE, jnp.clip(turns, -0.5 - turns, 0.5 - turns))


@jax.custom_jvp
def _sine(x: Array) -> Array:
    return _of_turns(x * (0.5 / np.pi))


@jax.custom_jvp
def _cosine(x: Array) -> Array:
    return _of_turns(x * (0.5 / np.pi) + 0.25)


@jax.custom_jvp
def _logarithm(x: Array) -> Array:
    """With x = 2ᵉ·m and m between √½ and √2, it is e·ln 2 + 2·artanh((m − 1)/(m + 1))."""
    bits = lax.bitcast_convert_type(x, jnp.int64)
    exponent = lax.shift_right_arithmetic(bits - _ROOT_HALF, np.int64(_MANTISSA_BITS))
    m = lax.bitcast_convert_type(bits - exponent * 2**_MANTISSA_BITS, jnp.float64)
    value = exponent.astype(jnp.int32) * np.log(2) + _odd_polynomial(_ARTANH, (m - 1) / (m + 1))
    value = jnp.where(x > 0, jnp.where(x < jnp.inf, value, x), jnp.where(x == 0, -jnp.inf, jnp.nan))
    return once(value)  # XLA takes plain arithmetic for cheap, and would repeat it for each reader


@jax.custom_jvp
def _exponential(x: Array) -> Array:
    """With x = k·ln 2 + r, it is 2ᵏ⁻¹·2eʳ. 2ᵏ would overflow a little before eˣ does."""
    x = jnp.where(x < _UNDERFLOW, _UNDERFLOW, x)  # clip() would spend more on keeping a NaN
    x = jnp.where(x > _OVERFLOW, _OVERFLOW, x)
    k = jnp.round(x * (1 / np.log(2)))
    r = x - k * _LN2_HEAD - k * _LN2_TAIL
    # Adding 2⁵² leaves a whole number in the low bits.
    bits = lax.bitcast_convert_type(k + (2.0**_MANTISSA_BITS + _EXPONENT_BIAS - 1), jnp.int64)
    power = lax.bitcast_convert_type(bits * 2**_MANTISSA_BITS, jnp.float64)
    return once(power * _polynomial([2, 2, *_EXP], r))


@jax.custom_jvp
def _logistic(x: Array) -> Array:
    return 1 / (1 + _exponential(-x))


_SERIES = {
    "sin": _sine,
    "cos": _cosine,
    "log": _logarithm,
    "exp": _exponential,
    "logistic": _logistic,
}
_exponential.defjvps(lambda change, value, _: change * value)
_logistic.defjvps(lambda change, value, _: change * (value * (1 - value)))
_sine.defjvps(lambda change, _, x: change * _cosine(x))
_cosine.defjvps(lambda change, _, x: -change * _sine(x))
_logarithm.defjvps(lambda change, _, x: change / x)
