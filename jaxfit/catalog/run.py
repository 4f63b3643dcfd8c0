"""Take a table through a job in parts, here or on a cluster."""

import sys
from collections.abc import Callable, Container, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from jaxfit.catalog.batches import read_batches
from jaxfit.catalog.cluster import run_on_cluster
from jaxfit.catalog.curves import Curves, group_curves
from jaxfit.catalog.database import Database, open_database
from jaxfit.catalog.files import Files
from jaxfit.catalog.job import Job
from jaxfit.catalog.plan import Plan, make_plan
from jaxfit.catalog.points import Points
from jaxfit.catalog.sources import open_source

T = TypeVar("T")


@dataclass(frozen=True)
class Catalog:
    """A table that has been checked against a job, and is ready to be read in batches."""

    job: Job
    table: Any
    database: Database
    keys: list[str]
    plan: Plan

    def batches(self) -> Iterator[Curves]:
        count = 0
        for points in read_batches(self.database, self.plan):
            curves = group_curves(points, self.keys, first=count)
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
    ) -> Iterator[tuple[int, list[T]]]:
        """What `work` makes of the batches of each part, in order, except for the parts `done`."""
        tasks: Iterable[Callable[[], list[T]]]
        if client is not None and self._files_stand_alone:
            total = len(self.table.paths)
            tasks = (partial(_run_file, self.job, self.table.only(i), work) for i in range(total))
        else:
            total = len(self.plan.starts)
            tasks = (partial(_run_batch, curves, work) for curves in self.batches())
        with closing(_read_ahead(tasks, self.database.connection.interrupt)) as ready:
            left = (
                (i, task)
                for i, task in enumerate(_counted(ready, total, progress))
                if i not in done
            )
            if client is None:
                yield from ((index, task()) for index, task in left)
            else:
                yield from run_on_cluster(client, left)

    @property
    def _files_stand_alone(self) -> bool:
        """Whether each worker can read a partition for itself."""
        partitioned = isinstance(self.table, Files) and len(self.table.paths) > 1
        whole = not self.plan.spans_files and not self.job.array_lengths
        return partitioned and self.table.format == "parquet" and whole


@contextmanager
def open_catalog(job: Job, table: Any, scratch: Path | None = None) -> Iterator[Catalog]:
    """`table` is a table in memory, or `Files`."""
    with open_database(scratch) as database:
        points = Points(database, open_source(database, table, job.request), job.request)
        plan = make_plan(database, points, job.batch_points)
        yield Catalog(job, table, database, points.keys, plan)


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
