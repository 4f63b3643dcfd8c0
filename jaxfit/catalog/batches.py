"""Read a plan's points, one batch at a time."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from jaxfit.catalog.curves import Curves
from jaxfit.catalog.database import Database, stream
from jaxfit.catalog.grouping import Grouping, stable_order
from jaxfit.catalog.plan import Plan

_STREAMED_ROWS = 1 << 17
_DEALT_ROWS = 1 << 20


def read_batches(database: Database, plan: Plan, key_names: list[str]) -> Iterator[Curves]:
    """A batch for each of the plan's starts. A filter may empty some, and omit the last ones."""
    relation = database.connection.sql(plan.query)
    if plan.shuffled:
        tables = _deal(relation.to_arrow_reader(_DEALT_ROWS), plan.starts, database)
    else:
        tables = _cut(relation.to_arrow_reader(_STREAMED_ROWS), plan.starts)
    count = 0
    for points in tables:
        grouping = Grouping(points.drop_columns("position"), key_names)
        yield grouping.curves(0, len(grouping), first=count)
        count += len(grouping)


def _cut(reader: pa.RecordBatchReader, starts: list[int]) -> Iterator[pa.Table]:
    ends = iter(starts[1:])
    end = next(ends, None)
    held: list[pa.RecordBatch] = []
    for rows in stream(reader):
        while end is not None and len(rows) and rows["position"][-1].as_py() >= end:
            inside = int(np.searchsorted(rows["position"].to_numpy(), end))
            yield pa.Table.from_batches([*held, rows[:inside]])
            held, rows, end = [], rows[inside:], next(ends, None)
        held.append(rows)
    yield pa.Table.from_batches(held, reader.schema)


def _deal(
    reader: pa.RecordBatchReader, starts: list[int], database: Database
) -> Iterator[pa.Table]:
    """Deal the rows into a scratch file for each batch.

    That is one pass. A sort that kept each curve's points in order took over twice as long.
    """
    piles = [database.scratch_file() for _ in starts]
    for pile in piles:
        pile.write_bytes(reader.schema.serialize())
    pile_of_rank = np.repeat(np.arange(len(starts)), np.diff([*starts, starts[-1] + 1]))
    for rows in stream(reader):
        pile_of_row = pile_of_rank.take(rows["rank"].to_numpy(), mode="clip")
        dealt, counts = rows.take(stable_order(pile_of_row)), np.bincount(pile_of_row)
        for pile, count, end in zip(piles, counts, np.cumsum(counts), strict=False):
            with pile.open("ab") as file:
                file.write(dealt.slice(end - count, count).serialize())

    for pile, start in zip(piles, starts, strict=True):
        with pa.OSFile(str(pile)) as file:
            rows = pa.ipc.open_stream(file).read_all().combine_chunks()
        pile.unlink()
        position = rows["position"].to_numpy()
        if np.any(position[1:] < position[:-1]):  # a join need not keep the rows' order
            rows = rows.take(np.argsort(position, kind="stable"))
        order = stable_order(rows["rank"].to_numpy() - start)
        yield rows.drop_columns("rank").take(order)
