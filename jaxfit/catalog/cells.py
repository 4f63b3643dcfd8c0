"""Cells of text: read the numbers among them, and name any cell that is in doubt."""

import warnings
from collections.abc import Callable

from jaxfit.catalog.database import Database, literal
from jaxfit.catalog.request import Reading

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "--")
_THOUSANDS = r"[+-]?[1-9]\d{0,2},\d{3}"


def as_number(cell: str, reading: Reading, type: str = "DOUBLE") -> str:
    """SQL for a cell's value. It can be trusted once `check_numbers` has passed the column."""
    value = f"try_cast(replace({cell}, ',', '.') AS {type})"
    return f"if({_is_missing(cell, reading)}, NULL, {value})" if reading.missing else value


def infer_type(database: Database, rows: str, cell: str, reading: Reading) -> str:
    """The type that a column's cells spell, going by most of them."""
    [(cells, numbers, integers, truths)] = database.rows(f"""
        SELECT count(*), count({as_number(cell, reading)}),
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
    found: dict[str, str] = {}
    for cell, counts in cells.items():
        comma = f"contains({cell}, ',')"
        kinds = {
            "bad": f"{as_number(cell, reading)} IS NULL AND NOT {_is_missing(cell, reading)}",
            "comma": comma,
            "decimal comma": f"{comma} AND NOT regexp_full_match(trim({cell}), '{_THOUSANDS}')",
            "point": f"contains({cell}, '.') AND {as_number(cell, reading)} IS NOT NULL",
        }
        firsts = ", ".join(f"min(position) FILTER ({test})" for test in kinds.values())
        [positions] = database.rows(f"SELECT {firsts} FROM ({rows}) WHERE {counts}")
        for (kind, test), position in zip(kinds.items(), positions, strict=True):
            if position is not None and kind not in found:
                found[kind] = f"""
                    SELECT '{cell}', position, slot, {cell} FROM ({rows})
                    WHERE position = {position} AND {counts} AND {test} LIMIT 1"""

    def example(kind: str) -> str:
        [(cell, position, slot, text)] = database.rows(found[kind])
        return f"{describe(cell, position, slot)} holds {text!r}"

    if "bad" in found:
        raise ValueError(
            f"{example('bad')}, which is not a number. Correct it, "
            "or list it in the option `missing` to leave such points out."
        )
    if "comma" in found and "point" in found:
        raise ValueError(
            f"The numbers use both commas and points. {example('comma')}. {example('point')}. "
            "Write them with one decimal mark and no thousands separators."
        )
    if "comma" in found and "decimal comma" not in found and not reading.decimal_comma:
        raise ValueError(
            f"{example('comma')}, whose comma may mark decimals or thousands. "
            "Set the option `decimal_comma`, or remove the thousands separators."
        )


def warn_of_lookalikes(database: Database, rows: str, cell: str, name: str) -> None:
    """`Treated` and `treated.` may be slips, but `r` and `R` are two bands: none is merged."""
    for one, other in database.rows(f"""
        SELECT min(label), max(label) FROM (SELECT DISTINCT {cell} AS label FROM ({rows}))
        WHERE length(label) > 1 GROUP BY lower(rtrim(label, '.')) HAVING count(*) > 1 LIMIT 1"""):
        warnings.warn(
            f"Column {name!r} holds both {one!r} and {other!r}, which are fitted apart.",
            stacklevel=2,
        )


def _is_missing(cell: str, reading: Reading) -> str:
    marks = ", ".join(literal(mark.strip().lower()) for mark in (*MISSING, *reading.missing))
    return f"(lower(trim(coalesce({cell}, ''))) IN ({marks}))"
