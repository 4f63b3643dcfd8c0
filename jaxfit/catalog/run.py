"""Take a table through a fit in parts, here or on a Dask cluster."""

import sys
import warnings
from collections import deque
from collections.abc import Callable, Container, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
lazy from tqdm.auto import tqdm

from jaxfit._backend.devices import chosen_name, using
from jaxfit.catalog.batches import (
    CurveBatch,
    Grouping,
    batch_edges,
    direct_batches,
    direct_points,
    is_direct,
    make_plan,
    read_batches,
)
from jaxfit.catalog.database import Database, open_database
from jaxfit.catalog.fitting import TableFit
from jaxfit.catalog.plates import Plates
from jaxfit.catalog.query import PointQuery
from jaxfit.catalog.selection import Selection
from jaxfit.catalog.sources import Files, Rows
from jaxfit.catalog.structured import pick_columns, read_astro, read_memory, read_parquet
from jaxfit.catalog.text import read_sheets, read_text

_READERS = {
    "parquet": read_parquet,
    "text": read_text,
    "fits": read_astro,
    "ecsv": read_astro,
    "ipac": read_astro,
    "excel": read_sheets,
}


@dataclass(frozen=True)
class Catalog:
    """A table that has been checked against a call, and is ready to be read in batches."""

    table_fit: TableFit
    keys: list[str]
    points: int
    """How many there are before any filter."""
    fewest_curves: int
    """Likewise, but a row of a nested table counts as one curve, however it is split."""
    batch_count: int
    read: Callable[[], Iterator[CurveBatch]]
    interrupt: Callable[[], Any] = lambda: None
    """Stops `read` from another thread."""
    partitions: Files | None = None
    """The files, if a worker can read each of them for itself."""
    plates: Plates | None = None

    def batches(self) -> Iterator[CurveBatch]:
        count = 0
        for curves in self.read():
            count += len(curves)
            yield self.plates.attach(curves) if self.plates else curves
        if wrong := self.table_fit.array_lengths - {count}:
            raise ValueError(f"The table has {count} curves, but {wrong.pop()} values are given.")

    def run[T](
        self,
        work: Callable[[CurveBatch], T],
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
            tasks = (partial(_run_file, self.table_fit, files.only(i), work) for i in range(total))
        else:
            total = self.batch_count
            tasks = (partial(_run_batch, curves, work) for curves in self.batches())
        with closing(_read_ahead(tasks, self.interrupt)) as ready:
            numbered = enumerate(_counted(ready, total, progress))
            left = ((index, task) for index, task in numbered if index not in done)
            if client is None:
                yield from ((index, task()) for index, task in left)
            else:
                yield from _run_on_cluster(client, left, device or chosen_name())


@contextmanager
def open_catalog(table_fit: TableFit, table: Any, scratch: Path | None = None) -> Iterator[Catalog]:
    """`table` is a table in memory, or `Files`."""
    picked = table if isinstance(table, Files) else pick_columns(table, table_fit.selection)
    if not isinstance(picked, Files) and is_direct(picked, table_fit.selection):
        yield _direct_catalog(table_fit, picked, copy=not isinstance(table, pa.Table))
    else:
        with open_database(scratch) as database:
            yield _planned_catalog(table_fit, picked, database)


def _direct_catalog(table_fit: TableFit, table: pa.Table, copy: bool) -> Catalog:
    keys = list(table_fit.selection.by)
    grouping = Grouping(direct_points(table, table_fit.selection), keys)
    edges = batch_edges(grouping, table_fit.selection, table_fit.batch_points)
    read = partial(direct_batches, grouping, edges, copy)
    return Catalog(table_fit, keys, len(table), len(grouping), len(edges) - 1, read)


def _planned_catalog(table_fit: TableFit, table: Files | pa.Table, database: Database) -> Catalog:
    points = PointQuery(database, _read(database, table, table_fit.selection), table_fit.selection)
    plan = make_plan(database, points, table_fit.batch_points)
    if table_fit.array_lengths and plan.shuffled and len(points.together) < len(points.keys):
        raise ValueError(
            "The curves of this table are not fitted in the order in which they appear, so an "
            "array cannot give a value for each. Put the values in a column, and give its name."
        )
    partitioned = isinstance(table, Files) and table.format == "parquet" and len(table.paths) > 1
    selection = table_fit.selection
    plates = Plates.measure(database, points, selection) if selection.references else None
    apart = partitioned and not (plan.spans_files or table_fit.array_lengths or plates)
    read = partial(read_batches, database, plan, points.keys)
    interrupt, partitions = database.connection.interrupt, table if apart else None
    return Catalog(
        table_fit,
        points.keys,
        plan.size,
        plan.groups,
        len(plan.starts),
        read,
        interrupt,
        partitions,
        plates,
    )


def _run_batch[T](curves: CurveBatch, work: Callable[[CurveBatch], T]) -> list[T]:
    return [work(curves)] if len(curves) else []


def _run_file[T](table_fit: TableFit, file: Files, work: Callable[[CurveBatch], T]) -> list[T]:
    with open_catalog(table_fit, file) as catalog:
        return [made for _, part in catalog.run(work, progress=False) for made in part]


def _read_ahead[T](items: Iterable[T], interrupt: Callable[[], Any]) -> Generator[T]:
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


def _counted[T](items: Iterable[T], total: int, progress: bool | None) -> Iterable[T]:
    if not (sys.stderr.isatty() and total > 1 if progress is None else progress):
        return items
    return tqdm(items, total=total, desc="Fitting", unit="part")


def _read(database: Database, table: Files | pa.Table, selection: Selection) -> Rows:
    if isinstance(table, Files):
        return _READERS[table.format](database, table, selection)
    return read_memory(database, table)


def _run_on_cluster[T](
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


def fit_part[T](task: Callable[[], T], device: str | None) -> T:
    """Run a task on the worker's `device`. Dask's dashboard labels the task by this function."""
    with using(device):
        return task()
