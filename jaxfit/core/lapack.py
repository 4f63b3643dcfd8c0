"""Keeps batches away from LAPACK on the CPU.

jaxlib splits a batched call over XLA's thread pool and waits for it from inside that pool. Once as
many calls are under way as there are threads, they all wait for ever.
"""

from collections.abc import Callable
from typing import Any

import jax

from jaxfit.core.jaxprs import equations

_PRIMITIVES = {"cholesky", "eig", "eigh", "lu", "qr", "schur", "svd", "triangular_solve"}


def for_each(function: Callable, *arrays: Any) -> Any:
    """``vmap(function)(*arrays)``, but one at a time on a CPU."""
    return jax.lax.platform_dependent(
        arrays,
        cpu=lambda arrays: jax.lax.map(lambda each: function(*each), arrays),
        default=lambda arrays: jax.vmap(function)(*arrays),
    )


def is_called_by(jaxpr: Any) -> bool:
    return any(eqn.primitive.name in _PRIMITIVES for eqn in equations(jaxpr))
