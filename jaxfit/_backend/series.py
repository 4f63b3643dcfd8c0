"""Sines and logarithms that vectorise, for the solver's passes over the points.

On a CPU, XLA calls the C library for these one number at a time, which can be most of a model's
cost. The series here are plain arithmetic. They err by no more than a few roundings of the argument
or of the result would.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from math import factorial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxfit._backend.rewrites import rewritten
from jaxfit._backend.routines import in_routine, once

_SINE = [(-1) ** k * (2 * np.pi) ** (2 * k + 1) / factorial(2 * k + 1) for k in range(11)]
_ARTANH = [2 / (2 * k + 1) for k in range(11)]
_ROOT_HALF = int(np.float64(0.5**0.5).view(np.int64))
_MANTISSA_BITS = 52


def vectorised(function: Any) -> Any:
    """A traced model, in a routine with series for its float64 sines, cosines and logarithms."""
    return _with_series(function) if in_routine() else function


def log(x: Array) -> Array:
    """``jnp.log``, in a routine by its series."""
    return _logarithm(x) if in_routine() and x.dtype == np.float64 else jnp.log(x)


@lru_cache(maxsize=256)
def _with_series(function: Any) -> Any:
    jaxpr = rewritten(function._quick, _series)
    return replace(function, signature=(function.signature, _series), jaxpr=jaxpr)


def _series(eqn: JaxprEqn) -> Callable | None:
    function = {"sin": _sine, "cos": _cosine, "log": _logarithm}.get(eqn.primitive.name)
    return function if function and eqn.invars[0].aval.dtype == np.float64 else None  # type: ignore


def _odd_polynomial(coefficients: list[float], x: Array) -> Array:
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * (x * x) + coefficient
    return total * x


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


_sine.defjvps(lambda change, _, x: change * _cosine(x))
_cosine.defjvps(lambda change, _, x: -change * _sine(x))
_logarithm.defjvps(lambda change, _, x: change / x)
