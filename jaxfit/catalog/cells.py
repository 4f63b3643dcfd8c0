"""Cells of text: read the numbers among them, and name any cell that is in doubt."""

import warnings
from collections.abc import Callable

from jaxfit.catalog.database import Database, literal
from jaxfit.catalog.request import Reading
from jaxfit.catalog.wide import is_number

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "--")
_THOUSANDS = r"[+-]?[1-9]\d{0,2},\d{3}"


def as_number(cell: str, type: str = "DOUBLE") -> str:
    """SQL for a cell's value. It can be trusted once `check_numbers` has passed the column."""
    return f"try_cast(replace({cell}, ',', '.') AS {type})"


def unmarked(number: str, reading: Reading) -> str:
    """SQL for a number, or null if it is one that the user's marks call missing, such as -99."""
    marks = ", ".join(mark.replace(",", ".") for mark in reading.missing if is_number(mark))
    return f"if({number} IN ({marks}), NULL, {number})" if marks else number


def infer_type(database: Database, rows: str, cell: str, reading: Reading) -> str:
    """The type that a column's cells spell, going by most of them."""
    [(cells, numbers, integers, truths)] = database.rows(f"""
        SELECT count(*), count({as_number(cell)}),
            count(*) FILTER (regexp_full_match(trim({cell}), '[+-]?\\d{{1,38}}')),
            count(*) FILTER (lower(trim({cell})) IN ('true', 'false'))
        FROM ({rows}) WHERE NOT {_is_missing(cell, reading)}""")
    if integers == cells:
        return "HUGEINT"
    if truths == cells:
        return "BOOLEAN"
    return "DOUBLE" if 2 * numbers >= cells else "VARCHAR"


def check_numbers(
    database: Database,
    rows: str,
    cells: dict[str, str],
    reading: Reading,
    describe: Callable[[str, int, int], str],
) -> None:
    """Raise for a cell that is no number, or whose comma could mean two things.

    `cells` gives each column of `rows` the condition under which its cells count, and
    `describe(column, position, slot)` says where a cell is.
    """

    def example(test: Callable[[str], str]) -> str | None:
        searches = [
            f"SELECT '{cell}', position, slot, {cell} FROM ({rows}) WHERE {counts} AND {test(cell)}"
            for cell, counts in cells.items()
        ]
        for cell, position, slot, text in database.rows(" UNION ALL ".join(searches) + " LIMIT 1"):
            return f"{describe(cell, position, slot)} holds {text!r}"
        return None

    def unreadable(cell: str) -> str:
        return f"if({as_number(cell)} IS NULL, NOT {_is_missing(cell, reading)}, false)"

    def has(mark: str) -> Callable[[str], str]:
        return lambda cell: (
            f"if(contains({cell}, '{mark}'), NOT {_is_missing(cell, reading)}, false)"
        )

    def has_decimal_comma(cell: str) -> str:
        return f"{has(',')(cell)} AND NOT regexp_full_match(trim({cell}), '{_THOUSANDS}')"

    if not cells:
        return
    if bad := example(unreadable):
        raise ValueError(
            f"{bad}, which is not a number. Correct it, "
            "or list it in the option `missing` to leave such points out."
        )
    if not (comma := example(has(","))):
        return
    if point := example(has(".")):
        raise ValueError(
            f"The numbers use both commas and points. {comma}. {point}. "
            "Write them with one decimal mark and no thousands separators."
        )
    if not reading.decimal_comma and not example(has_decimal_comma):
        raise ValueError(
            f"{comma}, whose comma may mark decimals or thousands. "
            "Set the option `decimal_comma`, or remove the thousands separators."
        )


def warn_of_lookalikes(database: Database, rows: str, cell: str, name: str) -> None:
    """`Treated` and `treated.` may be slips, but `r` and `R` are two bands: none is merged."""
    for one, other in database.rows(f"""
        SELECT min(label), max(label) FROM (SELECT DISTINCT {cell} AS label FROM ({rows}))
        WHERE length(label) > 1 GROUP BY regexp_replace(lower(label), '[\\s\\pZ]|\\.$', '', 'g')
        HAVING count(*) > 1 LIMIT 1"""):
        warnings.warn(
            f"Column {name!r} holds both {one!r} and {other!r}, which are fitted apart.",
            stacklevel=2,
        )


def warn_of_measurements(database: Database, rows: str, cell: str, name: str) -> None:
    """In a wide table, a control that is headed `DMSO` and not 0 would pass for a label."""
    fraction = f"{as_number(cell)} % 1 > 0"
    if database.rows(f"SELECT 1 FROM ({rows}) HAVING 2 * count_if({fraction}) > count({cell})"):
        warnings.warn(
            f"Column {name!r} holds numbers, but its name is no x, so it is taken as a label. "
            "To fit its points, put their x in the header.",
            stacklevel=2,
        )


def _is_missing(cell: str, reading: Reading) -> str:
    marks = ", ".join(literal(mark.strip().lower()) for mark in (*MISSING, *reading.missing))
    return f"(lower(trim(coalesce({cell}, ''))) IN ({marks}))"
