"""Long reductions as a few short ones, since XLA vectorises only those that it can write out."""

from collections.abc import Callable
from math import prod

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

_SHORT = 8  # rows, and also the numbers in a vector
_REDUCTIONS: dict[str, Callable] = {
    "reduce_sum": lax.reduce_sum,
    "reduce_min": lax.reduce_min,
    "reduce_max": lax.reduce_max,
    "reduce_and": lax.reduce_and,
    "reduce_or": lax.reduce_or,
    "argmin": lax.reduce_min,
    "argmax": lax.reduce_max,
}


def in_stages(eqn: JaxprEqn, store: Callable[[Array], Array]) -> Callable | None:
    """What to put in the place of a reduction over a chunk's points. ``store`` ends a stage."""
    name = eqn.primitive.name
    if name not in _REDUCTIONS or len(eqn.params["axes"]) != 1:
        return None
    (axis,), shape = eqn.params["axes"], eqn.invars[0].aval.shape  # type: ignore[attr-defined]
    unit = _SHORT if axis == len(shape) - 1 else 1  # each part must still fill its vectors

    def parts(length: int) -> int:
        equal = [count for count in range(2, _SHORT + 1) if length % (count * unit) == 0]
        return max(equal, default=1) if length > 2 * _SHORT else 1

    def staged(values: Array, reduce: Callable = _REDUCTIONS[name]) -> Array:
        while (count := parts(values.shape[axis])) > 1:
            values = values.reshape(*shape[:axis], count, -1, *shape[axis + 1 :])
            values = store(reduce(values, (axis,)))
        return reduce(values, (axis,))

    def position(values: Array) -> Array:
        best = (values == jnp.expand_dims(staged(values), axis)) | jnp.isnan(values)
        index = lax.broadcasted_iota(eqn.params["index_dtype"], shape, axis)
        return staged(jnp.where(best, index, shape[axis]), lax.reduce_min)

    if parts(shape[axis]) == 1 or prod(shape) < _SHORT * shape[axis]:
        return None
    return position if name.startswith("arg") else staged
