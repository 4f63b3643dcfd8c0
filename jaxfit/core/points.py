"""A chunk's data: which points count, and what they say before any model is fitted."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit.core.routines import once

_CONSUMED = "sigma", "where", "y_cov"  # columns that end up in the weights


class Points(NamedTuple):
    """Arrays of ``(N, C)``, or one curve's or point's share of them under ``vmap``."""

    x: Any  # an array, or a tuple of predictors
    y: Array
    weight: Array  # 1/sigma, and zero for a point that is left out
    extra: dict[str, Array]  # whatever else the objective reads


def present(columns: dict[str, Any], xp: Any = jnp) -> Any:
    """Which points have all of their values. ``xp`` is the array library that holds them."""
    keep = ~_flag_any(xp.isnan, columns)
    if "where" in columns:
        keep &= columns["where"] != 0
    if "trials" in columns:
        keep &= (columns["trials"] != 0) | (columns["y"] != 0)
    return keep & (columns["sigma"] != xp.inf) if "sigma" in columns else keep


def faults(columns: dict[str, Any], xp: Any = jnp) -> dict[str, Any]:
    """The points that no objective can use, by cause."""
    found = {"an infinite value": _flag_any(xp.isinf, columns)}
    if "sigma" in columns:
        found["a sigma of zero or less"] = columns["sigma"] <= 0
    return found


def weights(columns: dict[str, Any], keep: Array) -> Array:
    """1/sigma for the points to ``keep``, and zero for the others."""
    weight = jnp.where(keep, 1 / columns["sigma"] if "sigma" in columns else 1, 0)
    return weight.astype(columns["y"].dtype)


def gather(columns: dict[str, Any], weight: Array, first: Array) -> Points:
    """The points. As 0·NaN is NaN, those of no weight become copies of row ``first``."""

    def mend(column: Array) -> Array:
        nonlocal first
        inner = tuple(range(1, column.ndim - 1))
        index = jnp.expand_dims(first, (0, *inner))
        stand_in = jnp.take_along_axis(column, index, 0, mode="clip")
        stand_in = jnp.where(jnp.isfinite(stand_in), stand_in, 1)
        column = jnp.where(jnp.expand_dims(weight > 0, inner), column, stand_in)
        column, first = once((column, first))  # one after another, or XLA sees work for threads
        return column

    rest = {name: column for name, column in columns.items() if name not in _CONSUMED}
    rest = jax.tree.map(mend, rest)
    x, y = rest.pop("x"), rest.pop("y")
    return Points(x, y, weight, rest)


def abscissa(x: Any) -> Array:
    """The predictor whose range a result reports: a tuple's first, or a design's last."""
    first = jax.tree.leaves(x)[0]
    return first if first.ndim == 2 else first[:, -1]


def _flag_any(test: Any, columns: dict[str, Any]) -> Any:
    flags = test(columns["y"])
    # A covariance has entries for absent points too, and is judged when it is factorised.
    for column in jax.tree.leaves({**columns, "y": None, "y_cov": None}):
        found = test(column)
        flags = flags | (found.any(1) if found.ndim > flags.ndim else found)
    return flags
