"""Programs whose work is matrix products and FFTs, which XLA leaves to its libraries."""

from collections.abc import Callable
from functools import lru_cache, partial
from threading import Lock
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend import cache, devices
from jaxfit._backend.programs import GPU_OPTIONS
from jaxfit._backend.routines import for_accelerator, routine

_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",  # each core has calls of its own
}
_COMPILING = Lock()  # threads want the same program at the same time


def program(kernel: Callable, device: Any, arguments: list) -> Callable:
    """``call(count, *arguments)`` applies the kernel to the first ``count`` of their entries.

    Its outputs are stacked as the arguments are. Equal kernels share a program.
    """
    shapes = tuple((each.shape, each.dtype) for each in arguments)
    with _COMPILING:
        return _compile(kernel, device, shapes, devices.is_accelerator(device))


@lru_cache(maxsize=256)
def _compile(kernel: Callable, device: Any, shapes: tuple, accelerated: bool) -> Callable:
    def lower() -> tuple[Any, None]:
        arguments = (jax.ShapeDtypeStruct(*each) for each in (((), "int32"), *shapes))
        with jax.default_device(device):
            return looped(kernel, accelerated).lower(*arguments), None

    return cache.compiled(lower, device, compiler_options(device), kernel, shapes, accelerated)[0]


def looped(kernel: Callable, accelerated: bool) -> Any:
    """The function that is compiled."""
    step = jax.jit((for_accelerator if accelerated else routine)(kernel))

    def run(count: Array, *arguments: Array) -> Any:
        def visit(index: Array, outputs: Any) -> Any:
            store = partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
            return jax.tree.map(store, outputs, step(*(each[index] for each in arguments)))

        most = len(arguments[0])
        shapes = jax.eval_shape(step, *(each[0] for each in arguments))
        empty = jax.tree.map(lambda a: jnp.zeros((most, *a.shape), a.dtype), shapes)
        return visit(jnp.int32(0), empty) if most == 1 else lax.fori_loop(0, count, visit, empty)

    return jax.jit(run)


def compiler_options(device: Any) -> dict[str, Any]:
    return {"cpu": _CPU_OPTIONS, "gpu": GPU_OPTIONS}.get(device.platform, {})  # type: ignore[return-value]
