"""Lines, polynomials and Fourier series."""

from functools import cache
from numbers import Integral

import jax.numpy as jnp
from jax import Array

from jaxfit.data.units import X, Y
from jaxfit.models.base import MOST_PARAMETERS, Model, built_in


def order(name: str, n: int, least: int, most: int = MOST_PARAMETERS) -> int:
    if not isinstance(n, Integral) or n < least:
        raise ValueError(f"{name}(n) needs a whole number of {least} or more, not {n!r}.")
    if n > most:
        raise ValueError(
            f"{name}({n}) is over the limit of {name}({most}): a curve may have up to "
            f"{MOST_PARAMETERS} free parameters."
        )
    return int(n)


def _line(x: Array, intercept: Array, slope: Array) -> Array:
    """intercept + slope·x"""
    return intercept + slope * x


line = built_in(_line, dimensions={"intercept": Y, "slope": (-1, 1)})


@cache
def polynomial(n: int) -> Model:
    """c0 + c1·x + ... + cn·xⁿ"""

    def function(x: Array, *coefficients: Array) -> Array:
        value = coefficients[-1] + 0 * x
        for coefficient in coefficients[-2::-1]:
            value = value * x + coefficient
        return value

    function.__doc__ = polynomial.__doc__
    powers = range(order("polynomial", n, 0, MOST_PARAMETERS - 1) + 1)
    dimensions = {f"c{k}": (-k, 1) for k in powers}
    return built_in(function, f"polynomial:{n}", list(dimensions), dimensions=dimensions)


@cache
def fourier(n: int) -> Model:
    """mean + Σ aₖ·cos kφ + bₖ·sin kφ, with φ = 2π(t − epoch)/period"""

    def function(t: Array, mean: Array, *rest: Array) -> Array:
        *amplitudes, period, epoch = rest
        cycles = (t - epoch) / period
        phase = 2 * jnp.pi * (cycles - jnp.round(cycles))
        first = cosine, sine = jnp.cos(phase), jnp.sin(phase)
        value = mean
        for a, b in zip(amplitudes[::2], amplitudes[1::2], strict=True):
            value = value + a * cosine + b * sine
            cosine, sine = cosine * first[0] - sine * first[1], sine * first[0] + cosine * first[1]
        return value

    function.__doc__ = fourier.__doc__
    harmonics = range(order("fourier", n, 1, (MOST_PARAMETERS - 1) // 2))
    linear = ("mean", *(f"{c}{k + 1}" for k in harmonics for c in "ab"))
    return built_in(
        function,
        f"fourier:{n}",
        (*linear, "period", "epoch"),
        guess=_mean_time,
        linear=linear,
        levels=("mean",),
        required=("period",),
        anchored=("epoch",),
        angles=("phi31",),
        dimensions=dict.fromkeys(linear, Y) | {"period": X, "epoch": X},
        quantities=dict([("r21", _r21), ("phi31", _phi31)][: n - 1]),
    )


def harmonics_of(model: Model) -> int:
    """n for ``fourier(n)``, even with ties or bounds of the user's. For any other model, 0."""
    stem, _, n = model.name.partition(":")
    return int(n) if stem == "fourier" and n.isdecimal() else 0


def _mean_time(t: Array, y: Array, weight: Array) -> dict[str, Array]:
    return {"epoch": t[0] + jnp.where(weight > 0, t - t[0], 0).sum() / (weight > 0).sum()}


def _r21(a1: Array, b1: Array, a2: Array, b2: Array) -> Array:
    return jnp.hypot(a2, b2) / jnp.hypot(a1, b1)


def _phi31(a1: Array, b1: Array, a3: Array, b3: Array) -> Array:
    """φ₃ − 3φ₁ in 0..2π, for terms written as Aₖ·cos(kφ + φₖ)."""
    return (jnp.arctan2(-b3, a3) - 3 * jnp.arctan2(-b1, a1)) % (2 * jnp.pi)
