"""The JAX settings that the engine runs under, whatever the user has chosen for their own code."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax


@contextmanager
def jax_settings(x64: bool) -> Iterator[None]:
    """They hold in this thread only, so each worker must enter them itself."""
    with (
        jax.enable_x64(x64),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.disable_jit(False),
        jax.debug_nans(False),  # NaN and infinity are ordinary results here
        jax.debug_infs(False),
    ):
        yield
