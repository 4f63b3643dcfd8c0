"""Cut a table into batches of whole curves, moving its rows only if there is no other way."""

from dataclasses import dataclass

import numpy as np

from jaxfit.catalog.database import Database
from jaxfit.catalog.points import Points
from jaxfit.catalog.sources.base import ROW_BITS

CURVE_COST = 16  # a curve's result takes the memory of about so many points


@dataclass(frozen=True)
class Plan:
    query: str
    starts: list[int]
    """The `position` at which each batch begins or, for shuffled rows, the `rank`."""
    size: int
    """The number of points, before any filter."""
    shuffled: bool
    """If so, `query` also gives each curve's `rank` in the order of appearance."""
    spans_files: bool
    """Whether some curve has rows in more than one file."""


def make_plan(database: Database, points: Points, batch_points: int) -> Plan:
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
    [(size, cost, largest, spans_files)] = database.rows(f"""
        SELECT sum(size), sum(size + {CURVE_COST}), max(size + {CURVE_COST}),
            bool_or(first >> {ROW_BITS} <> last >> {ROW_BITS})
        FROM extents""")
    if not size:
        return Plan(points.query(points.rows), [0], 0, shuffled=False, spans_files=False)

    def cut(at: str, where: str) -> list[tuple[int, int]]:
        return database.rows(f"""
            SELECT min({at}), min(before) FROM extents WHERE {where}
            GROUP BY before // {batch_points} ORDER BY ALL""")

    starts, costs = zip(*cut("first", where="safe"), strict=True)
    if np.diff([*costs, cost]).max() <= 2 * batch_points + largest:
        return Plan(points.query(points.rows), list(starts), size, False, spans_files)

    same = " AND ".join(f"rows.{key} {_equals(database, key)} extents.{key}" for key in keys)
    ranked = f"SELECT rows.*, rank FROM ({points.rows}) AS rows JOIN extents ON {same}"
    ranks = [rank for rank, _ in cut("rank", where="true")]
    return Plan(points.query(ranked, also="rank"), ranks, size, True, spans_files)


def _equals(database: Database, key: str) -> str:
    """The comparison that also matches null ids takes twice as long, so it needs a reason."""
    has_nulls = database.rows(f"SELECT 1 FROM extents WHERE {key} IS NULL LIMIT 1")
    return "IS NOT DISTINCT FROM" if has_nulls else "="
