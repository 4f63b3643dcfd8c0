"""The devices and threads that do the work, and the JAX settings that they run under."""

import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import jax

_ASSUMED_MEMORY = 2**32  # of a device whose allocator keeps no account


class Machine(NamedTuple):
    """What a call runs on."""

    devices: tuple[Any, ...]
    accelerated: bool  # whether they get a GPU's schedule


def machine() -> Machine:
    """The device that ``jax.default_device`` names, or else every local one of JAX's back end."""
    chosen = jax.default_device.value
    devices = _local(chosen) if chosen is None or isinstance(chosen, str) else (chosen,)
    return Machine(devices, is_accelerator(devices[0]))


@cache
def _local(platform: str | None) -> tuple[Any, ...]:
    return tuple(jax.local_devices(backend=platform))


def is_accelerator(device: Any) -> bool:
    return device.platform != "cpu"


def cores() -> int:
    """How many processors this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_memory(device: Any) -> int:
    """The bytes that JAX may still allocate there."""
    account = device.memory_stats() or {}
    return (account.get("bytes_limit") or _ASSUMED_MEMORY) - account.get("bytes_in_use", 0)


def using(name: str | None) -> AbstractContextManager:
    """``jax.default_device`` for ``"cpu"``, ``"gpu"`` or ``"gpu:1"``. None changes nothing."""
    if name is None:
        return nullcontext()
    if not (parts := re.fullmatch(r"(cpu|gpu)(?::(\d+))?", str(name))):
        raise ValueError(
            f'device must be "cpu", "gpu" or a numbered one like "gpu:1": not {name!r}.'
        )
    platform, number = parts.groups()
    try:
        devices = _local(platform)
    except RuntimeError as error:
        raise ValueError(
            f"JAX finds no {platform.upper()} here. A GPU needs its driver and jaxfit's 'cuda' "
            f'extra: in a clone of jaxfit, run pip install ".[cuda]". JAX says: {error}'
        ) from None
    if int(number or 0) >= len(devices):
        raise ValueError(f"There is no {name}: the last is {platform}:{len(devices) - 1}.")
    return jax.default_device(platform if number is None else devices[int(number)])


def chosen_name() -> str | None:
    """What ``jax.default_device`` names in this thread, as ``using`` takes it in any process."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return chosen
    return f"{chosen.platform}:{_local(chosen.platform).index(chosen)}"


@contextmanager
def jax_settings(x64: bool) -> Iterator[None]:
    """They hold in this thread only, so each worker must enter them itself."""
    if _first_process() != os.getpid():
        raise RuntimeError(
            "This process was forked after a fit, and JAX would hang in it. Start processes with "
            'multiprocessing.get_context("spawn"), or fit all of the curves in one call, which '
            "already uses every core."
        )
    with (
        jax.enable_x64(x64),
        jax.default_matmul_precision("highest"),  # a GPU's default, TF32, keeps three digits
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.disable_jit(False),
        jax.debug_nans(False),  # NaN and infinity are ordinary results here
        jax.debug_infs(False),
    ):
        yield


@cache
def _first_process() -> int:
    """The process that started JAX's threads. A fork inherits this, but not the threads."""
    return os.getpid()


def share(work: Callable[[int, Iterator], None], queues: list[list], workers: int) -> None:
    """Give each queue up to so many workers, each of which is told its number among them.

    An error or an interrupt stops them all.
    """

    def guarded(worker: int, items: Iterator) -> None:
        try:
            work(worker, items)
        except BaseException:
            for queue in queues:
                queue.clear()
            raise

    first, *others = [
        (worker, items)
        for queue, items in zip(queues, map(iter, queues), strict=True)
        for worker in range(min(workers, len(queue)))
    ]
    if not others:
        return work(*first)
    with ThreadPoolExecutor(len(others)) as pool:
        futures = [pool.submit(guarded, *other) for other in others]
        guarded(*first)
    for future in futures:
        future.result()
