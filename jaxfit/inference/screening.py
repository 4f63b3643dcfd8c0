"""Calling hits in a screen: which curves respond, and which way, with false discoveries held."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
lazy import pyarrow as pa

from jaxfit.inference.derive import evaluate, read_quantities
from jaxfit.inference.fits import Fits
from jaxfit.inference.likelihood import p_flat
from jaxfit.options import check_positive, check_rate

CALLS = "up", "down", "flat", "unclear"
OFF_CONTROL = "off_control"  # what a fit of normalised data remembers: see catalog.plates
_FAR_FROM_CONTROL = 0.2  # as a share of the way to the blank, where no min_effect says how far


def effects(fits: Fits) -> np.ndarray:
    """Flat: each fitted curve's change from its lowest x to its highest."""
    if fits.source.point != () or not fits.source.pointwise:
        raise ValueError("Hits need a pointwise model of a single predictor, such as a dose.")
    model = fits.model

    def effect(x_min: Array, x_max: Array, **params: Array) -> Array:
        ends = model.function(jnp.stack([x_min, x_max]), *params.values())
        return jnp.diff(jnp.broadcast_to(ends, 2))

    return evaluate(fits, read_quantities(fits, (), {"fitted effect": effect}))["fitted effect"][0]


def control_offsets(fits: Fits) -> np.ndarray:
    """Flat: how far each normalised curve lies from its control, where its shape cannot show it."""
    return fits.remembered.get(OFF_CONTROL, np.zeros(len(fits.solution.status)))


def hit_columns(fits: Fits, fdr: float, min_effect: float | None) -> list[tuple[str, Any]]:
    """The columns of ``FitResult.hits``."""
    check_calling(fdr, min_effect)
    effect, p = effects(fits), p_flat(fits)
    q, call = call_hits(effect, p, fdr, min_effect, control_offsets(fits))
    return [("effect", effect), ("p_flat", p), ("q_flat", q), ("call", call)]


def check_calling(fdr: float, min_effect: float | None) -> None:
    check_rate("fdr", fdr)
    if min_effect not in (None, 0):
        check_positive("min_effect", min_effect)


def call_hits(
    effect: np.ndarray, p: np.ndarray, fdr: float, min_effect: float | None, offset: Any = 0
) -> tuple[np.ndarray, Any]:
    """Each curve's q-value and its call, from a whole catalog's effects and p-values."""
    q = q_values(p)
    significant, large = q <= fdr, np.abs(effect) >= (min_effect or np.finfo(float).tiny)
    hit = significant & large
    # A curve is flat if it has no large effect or, where no size is named, no significant one.
    flat = ~np.isnan(q + effect) & (~large if min_effect else ~significant)
    flat &= np.abs(offset) < (min_effect or _FAR_FROM_CONTROL)
    codes = np.select([hit & (effect > 0), hit & (effect < 0), flat], [0, 1, 2], 3)
    return q, pa.array(CALLS).take(codes.astype(np.int8))


def q_values(p: np.ndarray) -> np.ndarray:
    """Benjamini and Hochberg's: the least of m·pⱼ/j over the ranks j from a p-value's own on.

    A NaN is no test, and is not counted in m.
    """
    tested = np.flatnonzero(~np.isnan(p))
    order = tested[np.argsort(p[tested])]
    q = np.full(len(p), np.nan)
    bounds = p[order] * len(order) / np.arange(1, len(order) + 1)
    q[order] = np.minimum.accumulate(bounds[::-1])[::-1]
    return q
