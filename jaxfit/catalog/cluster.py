"""Run tasks on a Dask cluster."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from jaxfit._backend.devices import using

T = TypeVar("T")


def run_on_cluster(
    client: Any, tasks: Iterable[tuple[int, Callable[[], T]]], device: str | None
) -> Iterator[tuple[int, T]]:
    """The tasks' results in order, with only enough under way to keep the workers busy.

    A task's points travel inside it, rather than being scattered, so that the scheduler can give
    it to another worker when one dies.
    """
    under_way: deque[tuple[int, Any]] = deque()
    try:
        for index, task in tasks:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                under_way.append((index, client.submit(fit_part, task, device, pure=False)))
            while len(under_way) > 2 * max(sum(client.nthreads().values()), 1):
                index, future = under_way.popleft()
                yield index, future.result()
        while under_way:
            index, future = under_way.popleft()
            yield index, future.result()
    finally:
        client.cancel([future for _, future in under_way])


def fit_part(task: Callable[[], T], device: str | None) -> T:
    """Run a task on the worker's device of that name. Dask's dashboard shows this function's."""
    with using(device):
        return task()
