"""Cut a table's points into batches of whole curves, moving its rows only if they must move.

``Grouping`` finds the curves among points that are in memory. A long table of plain numbers in
memory needs nothing more (``is_direct``). For any other, ``make_plan`` finds where the query of
points can be cut, and ``read_batches`` streams it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfit.catalog.columns import DURATION, UNIT_FROM
from jaxfit.catalog.database import Database, open_database, stream
from jaxfit.catalog.query import PointQuery
from jaxfit.catalog.selection import Selection, find
from jaxfit.catalog.sources import ROW_BITS
from jaxfit.catalog.structured import read_memory, units_of
from jaxfit.data.arrays import Ragged
from jaxfit.noise import LIMITS

CURVE_COST = 16  # a curve's result takes the memory of about so many points
_FLAGS = ("keep", *LIMITS)
_TEXT = (pa.string(), pa.large_string())
_STREAMED_ROWS = 1 << 17
_PARTITIONED_ROWS = 1 << 20


@dataclass(frozen=True)
class CurveBatch:
    """Curves in the order in which they first appear, each with its points in their own order."""

    keys: pa.Table | None
    """A row for each curve, or None for a table that is one curve."""
    columns: dict[str, np.ndarray]
    """A value for each point, by the names that `PointQuery.query` gives them."""
    offsets: np.ndarray
    """Curve i has the points `offsets[i]:offsets[i + 1]`."""
    first: int = 0
    """How many curves came before this batch."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, column: str) -> Ragged:
        return Ragged(self.columns[column], self.offsets)

    @property
    def curve_of_point(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    @property
    def wanted(self) -> np.ndarray:
        """Which points pass the filter and have an x, as the blank row of an empty list has not."""
        x = self.columns["x0"]
        has_x = x.astype(bool) if x.dtype == object else ~np.isnan(x)
        return has_x & self.columns.get("keep", True)

    def constant(self, column: str, name: str) -> np.ndarray:
        """The one value that each curve has in a column. Empty and filtered cells do not count."""
        values = np.where(self.columns.get("keep", True), self.columns[column], np.nan)
        low = np.fmin.reduceat(values, self.offsets[:-1])
        high = np.fmax.reduceat(values, self.offsets[:-1])
        if len(varying := np.flatnonzero(low < high)):
            i = varying[0]
            curve = f" in {self.keys.slice(i, 1).to_pylist()[0]}" if self.keys else ""
            raise ValueError(
                f"Column {name!r} gives a parameter's value, so it must be constant within each "
                f"curve, but it runs from {low[i]} to {high[i]}{curve}."
            )
        return low


class Grouping:
    """The curves in a table of points, whose columns are named as `PointQuery.query` names them."""

    def __init__(self, points: pa.Table, key_names: list[str]) -> None:
        keys = points.select([f"key{i}" for i in range(len(key_names))])
        self._values = points.drop_columns(keys.column_names)
        self._order, self.offsets = _arrange([*map(_comparable, keys.columns)], len(points))
        heads = self.offsets[:-1]
        if self._order is not None:
            heads = self._order[heads]
            self._values = self._values.combine_chunks()  # or each batch would combine them again
        ids = [_plain(_take(key, heads)) for key in keys.columns]
        self.keys: Any = pa.table(ids, names=key_names) if ids else None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def curves(self, start: int, stop: int, first: int) -> CurveBatch:
        """Some of the curves. Columns of floats that are in order already are not copied."""
        offsets = self.offsets[start : stop + 1]
        rows = slice(offsets[0], offsets[-1])
        if self._order is None:
            values = self._values[rows]
        else:
            values = pc.take(self._values, self._order[rows], boundscheck=False)
        columns = {
            name: _as_fitted(name, column).to_numpy()
            for name, column in zip(values.column_names, values.columns, strict=True)
        }
        keys = None if self.keys is None else self.keys[start:stop]
        return CurveBatch(keys, columns, offsets - offsets[0], first)


def _as_fitted(role: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Flags, plates and text stay as they are, and all else becomes floats."""
    stays = role in (*_FLAGS, "plate") or column.type in _TEXT
    return column if stays else column.cast(pa.float64(), safe=False)


def label(columns: Sequence[pa.ChunkedArray], length: int) -> np.ndarray:
    """Number the distinct rows of some columns in order of appearance. Null is a value too."""

    def pair(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return _encode(pa.chunked_array([left.astype(np.int64) * length + right]))

    return reduce(pair, map(_encode, columns)) if columns else np.zeros(length, np.int32)


def stable_order(labels: np.ndarray) -> np.ndarray:
    """`argsort`, by way of NumPy's two fast sorts: radix up to 16 bits, and that of bare values."""
    largest = labels.max(initial=0)
    if largest < 2**16:
        return np.argsort(labels.astype(np.min_scalar_type(largest)), kind="stable")
    pairs = np.left_shift(labels, 32, dtype=np.int64)
    pairs |= np.arange(len(labels), dtype=np.uint32)
    pairs.sort()
    return np.bitwise_and(pairs, 2**32 - 1, out=pairs)


def _arrange(keys: list[pa.ChunkedArray], length: int) -> tuple[np.ndarray | None, np.ndarray]:
    """The order that brings each curve's rows together, or None if they are, and the offsets."""
    if not keys or length < 2:
        return None, np.unique([0, length])
    # Runs of equal keys are labelled rather than rows, where there are far fewer.
    changes = reduce(pc.or_, (pc.not_equal(key[1:], key[:-1]) for key in keys)).fill_null(True)
    if 3 * pc.sum(changes).as_py() > length:
        labels = label(keys, length)
    else:
        edges = np.concatenate(
            [[0], pc.indices_nonzero(changes).to_numpy() + 1, [length]], dtype=int
        )
        runs = label([_take(key, edges[:-1]) for key in keys], len(edges) - 1)
        if runs[-1] == len(runs) - 1:  # every run is a new curve
            return None, edges
        labels = np.repeat(runs, np.diff(edges))
    return stable_order(labels), np.concatenate([[0], np.bincount(labels).cumsum()])


def _encode(column: pa.ChunkedArray) -> np.ndarray:
    chunks = column.dictionary_encode(null_encoding="encode").chunks
    return pa.chunked_array([chunk.indices for chunk in chunks], pa.int32()).to_numpy()


def _take(column: pa.ChunkedArray, rising: np.ndarray) -> pa.ChunkedArray:
    """Arrow's own `take` first joins the chunks, which is a copy, and fails at 2 GB of text."""
    starts = np.cumsum([0, *map(len, column.chunks)])
    parts = np.split(rising, np.searchsorted(rising, starts[1:-1]))
    taken = [
        c.take(part - start) for c, part, start in zip(column.chunks, parts, starts, strict=False)
    ]
    return pa.chunked_array(taken, column.type)


def _comparable(key: pa.ChunkedArray) -> pa.ChunkedArray:
    """Categories as integers. Their dictionary may hold a value twice."""
    if not pa.types.is_dictionary(key.type):
        return key
    whole = key.cast(pa.dictionary(pa.int32(), key.type.value_type)).combine_chunks()
    return pa.chunked_array([whole.dictionary.dictionary_encode().indices.take(whole.indices)])


def _plain(ids: pa.ChunkedArray) -> pa.Array:
    """Ids in the one type that they have from any kind of table."""
    type = ids.type.value_type if pa.types.is_dictionary(ids.type) else ids.type
    return ids.cast(pa.string() if type == pa.large_string() else type).combine_chunks()


@dataclass(frozen=True)
class Plan:
    query: str
    starts: list[int]
    """The `position` at which each batch begins or, for shuffled rows, the `rank`."""
    size: int
    """The number of points, before any filter."""
    groups: int
    """Likewise that of the curves, or of the groups of them that must stay together."""
    shuffled: bool
    """If so, `query` also gives each curve's `rank` in the order of appearance."""
    spans_files: bool
    """Whether some curve has rows in more than one file."""


def make_plan(database: Database, points: PointQuery, batch_points: int) -> Plan:
    """Find where each curve's rows begin and end, and so where the table can be cut.

    A cut is safe before a curve if all earlier curves have ended. Rows therefore need not be
    sorted, nor even adjacent, to stream: the bands of one object can be interleaved.
    """
    keys = points.together
    database.connection.execute(f"""
        CREATE TABLE extents AS
        SELECT *, (row_number() OVER earlier - 1)::UINTEGER AS rank,
            coalesce(max(last) OVER earlier, -1) < first AS safe,
            coalesce(sum(size + {CURVE_COST}) OVER earlier, 0)::BIGINT AS before
        FROM (
            SELECT {"".join(f"{key}, " for key in keys)} min(position) AS first,
                max(position) AS last, sum({points.points_per_row})::BIGINT AS size
            FROM ({points.rows}) GROUP BY ALL HAVING size > 0)
        WINDOW earlier AS (ORDER BY first ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)""")
    [(groups, size, cost, largest, spans_files)] = database.rows(f"""
        SELECT count(*), sum(size), sum(size + {CURVE_COST}), max(size + {CURVE_COST}),
            bool_or(first >> {ROW_BITS} <> last >> {ROW_BITS})
        FROM extents""")
    if not size:
        return Plan(points.query(points.rows), [0], 0, 0, shuffled=False, spans_files=False)

    def cut(at: str, where: str) -> list[tuple[int, int]]:
        return database.rows(f"""
            SELECT min({at}), min(before) FROM extents WHERE {where}
            GROUP BY before // {batch_points} ORDER BY ALL""")

    starts, costs = zip(*cut("first", where="safe"), strict=True)
    if np.diff([*costs, cost]).max() <= 2 * batch_points + largest:
        return Plan(points.query(points.rows), list(starts), size, groups, False, spans_files)

    same = " AND ".join(f"rows.{key} {_equals(database, key)} extents.{key}" for key in keys)
    ranked = f"SELECT rows.*, rank FROM ({points.rows}) AS rows JOIN extents ON {same}"
    ranks = [rank for rank, _ in cut("rank", where="true")]
    return Plan(points.query(ranked, also="rank"), ranks, size, groups, True, spans_files)


def _equals(database: Database, key: str) -> str:
    """The comparison that also matches null ids takes twice as long, so it needs a reason."""
    has_nulls = database.rows(f"SELECT 1 FROM extents WHERE {key} IS NULL LIMIT 1")
    return "IS NOT DISTINCT FROM" if has_nulls else "="


def read_batches(database: Database, plan: Plan, key_names: list[str]) -> Iterator[CurveBatch]:
    """A batch for each of the plan's starts. A filter may empty some, and omit the last ones."""
    relation = database.connection.sql(plan.query)
    if plan.shuffled:
        tables = _partition(relation.to_arrow_reader(_PARTITIONED_ROWS), plan.starts, database)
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


def _partition(
    reader: pa.RecordBatchReader, starts: list[int], database: Database
) -> Iterator[pa.Table]:
    """Distribute the rows over scratch files, one for each batch.

    That is one pass. A sort that kept each curve's points in order took over twice as long.
    """
    buckets = [database.scratch_file() for _ in starts]
    for bucket in buckets:
        bucket.write_bytes(reader.schema.serialize())
    bucket_of_rank = np.repeat(np.arange(len(starts)), np.diff([*starts, starts[-1] + 1]))
    for rows in stream(reader):
        bucket_of_row = bucket_of_rank.take(rows["rank"].to_numpy(), mode="clip")
        ordered, counts = rows.take(stable_order(bucket_of_row)), np.bincount(bucket_of_row)
        for bucket, count, end in zip(buckets, counts, np.cumsum(counts), strict=False):
            with bucket.open("ab") as file:
                file.write(ordered.slice(end - count, count).serialize())

    for bucket, start in zip(buckets, starts, strict=True):
        with pa.OSFile(str(bucket)) as file:
            rows = pa.ipc.open_stream(file).read_all().combine_chunks()
        bucket.unlink()
        position = rows["position"].to_numpy()
        if np.any(position[1:] < position[:-1]):  # a join need not keep the rows' order
            rows = rows.take(np.argsort(position, kind="stable"))
        order = stable_order(rows["rank"].to_numpy() - start)
        yield rows.drop_columns("rank").take(order)


def is_direct(table: pa.Table, selection: Selection) -> bool:
    """Whether there is no list to open, no cell to parse, and no mark or unit to apply."""
    if not selection.x or selection.references or selection.reading.missing:
        return False
    if selection.y_columns(table.column_names) is not None:
        return False
    if any(find(name, table.column_names) is None for name in selection.names):
        return False
    units = units_of(table)
    unit = {r: units.get(table.column_names[_index(table, n)]) for r, n in selection.roles.items()}
    if any(unit.get(error) not in (None, unit[value]) for error, value in UNIT_FROM.items()):
        return False
    if any(each.startswith(DURATION) for each in units.values()):
        return False
    if any(_is_number(_column(table, name).type) for name in selection.labels.values()):
        return False
    numbers = (_column(table, name).type for name in selection.roles.values())
    return all(map(_is_number, numbers)) and all(map(_is_id, table.schema.types))


def direct_points(table: pa.Table, selection: Selection) -> pa.Table:
    """What `PointQuery.query` gives, where DuckDB sees only what filters and limits read."""
    names = {f"key{i}": name for i, name in enumerate(selection.by)} | selection.roles
    points = pa.table({role: _column(table, name) for role, name in names.items()})
    for role, name in selection.labels.items():
        points = points.append_column(role, _column(table, name).cast(pa.large_string()))
    if selection.where is None and not selection.limits:
        return points
    with open_database() as database:
        query = PointQuery(database, read_memory(database, table), selection)
        chosen = database.connection.sql(query.query(query.rows))
        flags = [name for name in _FLAGS if name in chosen.columns]
        chosen = chosen.select("position", *flags).to_arrow_table()
    points = points if len(chosen) == len(points) else points.take(chosen["position"])
    for name in flags:
        points = points.append_column(name, chosen[name])
    return points


def batch_edges(grouping: Grouping, selection: Selection, batch_points: int) -> list[int]:
    """The curve at which each batch begins, and the end. No group of a global fit is cut."""
    count = len(grouping)
    starts = np.arange(count)
    if selection.share_within is not None:
        groups = label([grouping.keys[name] for name in selection.share_within], count)
        # Groups are numbered as they appear, so those before a safe cut are below all after it.
        before, after = np.maximum.accumulate(groups), np.minimum.accumulate(groups[::-1])[::-1]
        starts = np.append(starts[:1], starts[1:][before[:-1] < after[1:]])
    batch = (grouping.offsets[starts] + CURVE_COST * starts) // batch_points
    return [0, *starts[1:][np.diff(batch) > 0], count]


def direct_batches(grouping: Grouping, edges: list[int], copy: bool) -> Iterator[CurveBatch]:
    """A result keeps its points, so it needs a `copy` of those that their owner can change."""
    for start, stop in pairwise(edges):
        curves = grouping.curves(start, stop, first=start)
        if copy:
            curves = replace(curves, columns={k: v.copy() for k, v in curves.columns.items()})
        yield curves


def _column(table: pa.Table, name: object) -> pa.ChunkedArray:
    return table.column(_index(table, name))


def _index(table: pa.Table, name: object) -> int:
    return find(str(name), table.column_names) or 0


def _is_number(type: pa.DataType) -> bool:
    return pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_boolean(type)


def _is_id(type: pa.DataType) -> bool:
    type = type.value_type if pa.types.is_dictionary(type) else type
    return _is_number(type) or type in _TEXT
