"""Light curves of supernovae and of microlensing events."""

import inspect
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.data.units import ONE, X, Y
from jaxfit.models.base import built_in
from jaxfit.models.guesses import Bump, bump, durations


def _rise_and_decay(u: Array, rise: Array, exponent: Array) -> Array:
    """e^exponent / (1 + e^(-u/rise)), with no exponential that overflows unless the whole does."""
    scaled = u * (1 / rise)  # one division for a curve, not one for each point
    early = jnp.where(scaled < 0, scaled, 0)
    return jnp.exp(exponent + early) / (1 + jnp.exp(2 * early - scaled))


def _bazin(
    t: Array, amplitude: Array, baseline: Array, t0: Array, rise: Array, fall: Array
) -> Array:
    """baseline + amplitude·e^(−u/fall) / (1 + e^(−u/rise)), with u = t − t0"""
    return baseline + amplitude * _rise_and_decay(t - t0, rise, (t0 - t) * (1 / fall))


def _villar(
    t: Array,
    amplitude: Array,
    baseline: Array,
    t0: Array,
    rise: Array,
    fall: Array,
    plateau: Array,
    drop: Array,
) -> Array:
    """Bazin's curve, with a plateau that sinks by the share `drop` before the decay begins"""
    u = t - t0
    level = 1 - drop * jnp.minimum(u / plateau, 1)
    return baseline + amplitude * level * _rise_and_decay(
        u, rise, -jnp.maximum(u - plateau, 0) / fall
    )


def _microlens(t: Array, t0: Array, u0: Array, t_e: Array, source: Array, blend: Array) -> Array:
    """blend + source·(u² + 2) / (u·√(u² + 4)), with u² = u0² + ((t − t0)/t_e)²"""
    square = u0**2 + ((t - t0) / t_e) ** 2
    return blend + source * (square + 2) / jnp.sqrt(square * (square + 4))


def _bazin_peak(t0: Array, rise: Array, fall: Array) -> Array:
    return t0 + rise * jnp.log(fall / rise - 1)


def _villar_peak(t0: Array, rise: Array, fall: Array, plateau: Array, drop: Array) -> Array:
    # On the plateau the peak's s = u/rise solves e^s + s = c. Newton's method comes from above.
    c = plateau / (jnp.maximum(drop, 1e-12) * rise) - 1
    s = jnp.where(c > 1, jnp.log(jnp.maximum(c, 1)), c)
    for _ in range(8):
        s -= (jnp.exp(s) + s - c) / (jnp.exp(s) + 1)
    on = jnp.minimum(s * rise, plateau)
    after = jnp.maximum(rise * jnp.log(jnp.maximum(fall / rise - 1, 1e-12)), plateau)
    one, zero = jnp.ones(()), jnp.zeros(())
    heights = _villar(jnp.stack([on, after]), one, zero, zero, rise, fall, plateau, drop)
    return t0 + jnp.where(heights[0] >= heights[1], on, after)


def _peak_quantities(function: Callable, t_peak: Callable) -> dict[str, Callable]:
    """t_peak, peak and dm15, as functions of all of the model's parameters."""

    def time(**params: Array) -> Array:
        return t_peak(**{name: params[name] for name in inspect.signature(t_peak).parameters})

    def peak(**params: Array) -> Array:
        return function(time(**params), **params)

    def dm15(**params: Array) -> Array:
        return 2.5 * jnp.log10(peak(**params) / function(time(**params) + 15, **params))

    return {"t_peak": t_peak, "peak": peak, "dm15": dm15}


def _event(t: Array, y: Array, weight: Array, lowest_amplitude: Array) -> Bump:
    """The flare, or the dip if the amplitude may be negative and the curve leans that way."""
    mean = (weight**2 * y).sum() / (weight**2).sum()
    skew = (((y - mean) * weight) ** 3).sum()
    return bump(t, jnp.where((lowest_amplitude < 0) & (skew < 0), -y, y), weight)


def _guess_bazin(t: Array, y: Array, weight: Array, low: dict) -> dict[str, Array]:
    event = _event(t, y, weight, low["amplitude"])
    t0 = event.centre + event.width * np.array([-0.6, -1.2, -0.2])
    return {"t0": t0, "rise": 0.15 * event.width, "fall": 1.7 * event.width}


_BAZIN_DIMENSIONS = {"amplitude": Y, "baseline": Y, "t0": X, "rise": X, "fall": X}
bazin = built_in(
    _bazin,
    guess=_guess_bazin,
    bounds={"amplitude": (0, None)},
    limits=lambda summary: dict.fromkeys(("rise", "fall"), durations(summary)),
    linear=("amplitude", "baseline"),
    levels=("amplitude", "baseline"),
    logarithmic=("rise", "fall"),
    signed=("amplitude",),
    scales=("rise", "fall"),
    quantities=_peak_quantities(_bazin, _bazin_peak),
    dimensions=_BAZIN_DIMENSIONS,
)
villar = built_in(
    _villar,
    bounds={"amplitude": (0, None), "drop": (0, 1)},
    limits=lambda summary: dict.fromkeys(("rise", "fall", "plateau"), durations(summary)),
    linear=("amplitude", "baseline"),
    levels=("amplitude", "baseline"),
    logarithmic=("rise", "fall", "plateau"),
    signed=("amplitude",),
    scales=("rise", "fall", "plateau"),
    quantities=_peak_quantities(_villar, _villar_peak),
    dimensions=_BAZIN_DIMENSIONS | {"plateau": X, "drop": ONE},
)
microlens = built_in(
    _microlens,
    bounds={"source": (0, None)},
    limits=lambda summary: {"t_e": durations(summary), "u0": (1e-6, 1e2)},
    linear=("source", "blend"),
    logarithmic=("u0", "t_e"),
    signed=("source",),
    scales=("t_e",),
    quantities=_peak_quantities(_microlens, lambda t0: t0),
    dimensions={"t0": X, "u0": ONE, "t_e": X, "source": Y, "blend": Y},
)
