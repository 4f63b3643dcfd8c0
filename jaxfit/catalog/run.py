"""Take a table through a job in parts, here or on a cluster."""

import sys
from collections.abc import Callable, Container, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from jaxfit._backend.devices import chosen_name
from jaxfit.catalog import direct
from jaxfit.catalog.batches import read_batches
from jaxfit.catalog.cluster import run_on_cluster
from jaxfit.catalog.curves import Curves
from jaxfit.catalog.database import Database, open_database
from jaxfit.catalog.files import Files
from jaxfit.catalog.grouping import Grouping
from jaxfit.catalog.job import Job
from jaxfit.catalog.plan import make_plan
from jaxfit.catalog.points import Points
from jaxfit.catalog.sources import memory, open_source

T = TypeVar("T")


@dataclass(frozen=True)
class Catalog:
    """A table that has been checked against a job, and is ready to be read in batches."""

    job: Job
    keys: list[str]
    points: int
    batch_count: int
    read: Callable[[], Iterator[Curves]]
    interrupt: Callable[[], Any] = lambda: None
    """Stops `read` from another thread."""
    partitions: Files | None = None
    """The files, if a worker can read each of them for itself."""

    def batches(self) -> Iterator[Curves]:
        count = 0
        for curves in self.read():
            count += len(curves)
            yield curves
        if wrong := self.job.array_lengths - {count}:
            raise ValueError(f"The table has {count} curves, but {wrong.pop()} values are given.")

    def run(
        self,
        work: Callable[[Curves], T],
        client: Any = None,
        progress: bool | None = None,
        done: Container[int] = (),
        device: str | None = None,
    ) -> Iterator[tuple[int, list[T]]]:
        """What `work` makes of the batches of each part, in order, except for the parts `done`.

        `device` is for a cluster's workers. By default they take the one that is chosen here.
        """
        tasks: Iterable[Callable[[], list[T]]]
        if client is not None and (files := self.partitions):
            total = len(files.paths)
            tasks = (partial(_run_file, self.job, files.only(i), work) for i in range(total))
        else:
            total = self.batch_count
            tasks = (partial(_run_batch, curves, work) for curves in self.batches())
        with closing(_read_ahead(tasks, self.interrupt)) as ready:
            numbered = enumerate(_counted(ready, total, progress))
            left = ((index, task) for index, task in numbered if index not in done)
            if client is None:
                yield from ((index, task()) for index, task in left)
            else:
                yield from run_on_cluster(client, left, device or chosen_name())


@contextmanager
def open_catalog(job: Job, table: Any, scratch: Path | None = None) -> Iterator[Catalog]:
    """`table` is a table in memory, or `Files`."""
    picked = table if isinstance(table, Files) else memory.pick(table, job.request)
    if not isinstance(picked, Files) and direct.is_direct(picked, job.request):
        yield _direct_catalog(job, picked, copy=not isinstance(table, pa.Table))
    else:
        with open_database(scratch) as database:
            yield _planned_catalog(job, picked, database)


def _direct_catalog(job: Job, table: pa.Table, copy: bool) -> Catalog:
    keys = list(job.request.by)
    grouping = Grouping(direct.direct_points(table, job.request), keys)
    edges = direct.batch_edges(grouping, job.request, job.batch_points)
    read = partial(direct.direct_batches, grouping, edges, copy)
    return Catalog(job, keys, len(table), len(edges) - 1, read)


def _planned_catalog(job: Job, table: Files | pa.Table, database: Database) -> Catalog:
    points = Points(database, open_source(database, table, job.request), job.request)
    plan = make_plan(database, points, job.batch_points)
    if job.array_lengths and plan.shuffled and len(points.together) < len(points.keys):
        raise ValueError(
            "The curves of this table are not fitted in the order in which they appear, so an "
            "array cannot give a value for each. Put the values in a column, and give its name."
        )
    partitioned = isinstance(table, Files) and table.format == "parquet" and len(table.paths) > 1
    apart = partitioned and not plan.spans_files and not job.array_lengths
    read = partial(read_batches, database, plan, points.keys)
    interrupt, partitions = database.connection.interrupt, table if apart else None
    return Catalog(job, points.keys, plan.size, len(plan.starts), read, interrupt, partitions)


def _run_batch(curves: Curves, work: Callable[[Curves], T]) -> list[T]:
    return [work(curves)] if len(curves) else []


def _run_file(job: Job, file: Files, work: Callable[[Curves], T]) -> list[T]:
    with open_catalog(job, file) as catalog:
        return [made for _, part in catalog.run(work, progress=False) for made in part]


def _read_ahead(items: Iterable[T], interrupt: Callable[[], Any]) -> Generator[T, None, None]:
    """Prepare the next item while the caller works on this one."""
    remaining = iter(items)
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, remaining, None)
        try:
            while (item := coming.result()) is not None:
                coming = reader.submit(next, remaining, None)
                yield item
        finally:
            if not coming.done():  # Ctrl-C should not wait for a shuffle to end
                interrupt()


def _counted(items: Iterable[T], total: int, progress: bool | None) -> Iterable[T]:
    if not (sys.stderr.isatty() and total > 1 if progress is None else progress):
        return items
    from tqdm.auto import tqdm

    return tqdm(items, total=total, desc="Fitting", unit="part")
