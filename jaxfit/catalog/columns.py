"""A table's columns as SQL: found in any nesting, turned into numbers, and converted in unit."""

import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxfit.catalog.database import Database, literal
from jaxfit.catalog.selection import MARKS, ReadOptions, find, find_nested, fold, is_number
from jaxfit.catalog.sources import ROW_BITS, Rows
from jaxfit.data.units import MJD_OF_1970
from jaxfit.status import require, unknown

FLOATS = {"float": 2**24, "double": 2**53}
"""The types of floats, and the integer at which each begins to round."""

_FLOAT32_DIGITS = 9
_NOT_NUMBERS = ("uuid", "map", "union")
SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
DURATION = "duration in "
"""Before a unit, it marks a column of durations that is stored as numbers."""
ERRORS = {"sigma": "y", "limit_sigma": "y", "x_sigma": "x0"}
"""The roles that are errors, and those of their values."""
UNIT_FROM = ERRORS | {"limit_y": "y"}
"""The roles that take the unit of another."""
_MOLAR = re.compile("^([mµμunpf]?)M$")  # which astropy lacks


@dataclass(frozen=True)
class SqlColumn:
    sql: str
    type: str
    """DuckDB's name for the type of the innermost values."""
    depth: int
    """How many lists those values are inside."""
    names: tuple[str, ...]
    """What the table calls it; several names, if it gathers the columns of a wide table."""
    units: tuple[tuple[str | None, ...], ...] = ()
    """For each of those names, its unit in each file; empty if it has none."""
    mixed: bool = False
    """Whether it is a float only because some files make it one."""

    @property
    def is_text(self) -> bool:
        return self.type in ("varchar", "enum")

    def mapped(self, change: Callable[[str], str], type: str) -> "SqlColumn":
        """The column with SQL applied to each innermost value, which then has this type."""

        def inside(sql: str, depth: int) -> str:
            if not depth:
                return change(sql)
            return f"list_transform({sql}, lambda cell{depth}: {inside(f'cell{depth}', depth - 1)})"

        return replace(self, sql=inside(self.sql, self.depth), type=type)


class Columns:
    """Looks up names in a source."""

    def __init__(self, database: Database, source: Rows) -> None:
        self.source = source
        relation = database.connection.sql(source.sql)
        self._types = dict(zip(relation.columns, relation.types, strict=True))

    def named(self, name: str) -> SqlColumn:
        if found := find_nested(name, self.source.header):
            return self.at(*found)
        assert self.source.files, "the selection has checked its names"
        in_path = self.source.files.path_columns
        values = list(in_path.values())[find(name, list(in_path)) or 0]
        lookup = f"[{', '.join(map(literal, values))}][(position >> {ROW_BITS}) + 1]"
        return SqlColumn(lookup, "varchar", 0, (name,))

    def at(self, position: int, field: str = "") -> SqlColumn:
        name = self.source.header[position]
        sql, type, depth = _descend(f"c{position}", self._types[f"c{position}"], name, field)
        name = f"{name}.{field}" if field else name
        units = tuple(_unit(name, given) for given in self.source.units)
        mixed = position in self.source.mixed and type in FLOATS
        return SqlColumn(sql, type, depth, (name,), (units,) if any(units) else (), mixed)


def _unit(name: str, units: Mapping[str, str]) -> str | None:
    return units.get(name) or next((u for n, u in units.items() if fold(n) == fold(name)), None)


def gathered(columns: list[SqlColumn]) -> SqlColumn:
    """The columns of a wide table as one list in each row."""
    if nested := next((column for column in columns if column.depth), None):
        raise ValueError(f"Column {nested.names[0]!r} holds lists, so the table is not wide.")
    type = "varchar" if any(column.is_text for column in columns) else "double"
    cells = ", ".join(f"{column.sql}::{type}" for column in columns)
    names = tuple(column.names[0] for column in columns)
    files = max((len(column.units[0]) for column in columns if column.units), default=0)
    units = tuple(column.units[0] if column.units else (None,) * files for column in columns)
    return SqlColumn(f"[{cells}]", type, 1, names, units if files else ())


def _descend(sql: str, type: Any, name: str, field: str, depth: int = 0) -> tuple[str, str, int]:
    if type.id in ("list", "array"):
        item = f"item{depth}"
        inner, leaf, depth = _descend(item, type.children[0][1], name, field, depth + 1)
        sql = sql if inner == item else f"list_transform({sql}, lambda {item}: {inner})"
        return sql, leaf, depth
    if type.id == "struct":
        fields = [child for child, _ in type.children]
        if not (found := find_nested(field, fields)):
            wanted = f"{name}.{field}".rstrip(".")
            raise unknown("column", wanted, [f"{name}.{child}" for child in fields])
        position, rest = found
        child, child_type = type.children[position]
        inner = f"struct_extract_at({sql}, {position + 1})"
        return _descend(inner, child_type, f"{name}.{child}", rest, depth)
    if field:
        raise unknown("column", f"{name}.{field}", [name])
    return (f"decode({sql})", "varchar", depth) if type.id == "blob" else (sql, type.id, depth)


def split_marks(y: SqlColumn, mark: str) -> tuple[SqlColumn, SqlColumn]:
    """The numbers of cells such as `<0.5`, and whether each has the mark. `<LOD` has no number."""
    start = rf"^\s*{MARKS[mark]}=?\s*"
    if not y.is_text:
        return y, y.mapped(lambda _: "false", "boolean")

    def number(cell: str) -> str:
        return f"regexp_replace({cell}::VARCHAR, '{start}(\\pL.*)?', '')"

    marked = y.mapped(lambda cell: f"regexp_matches({cell}::VARCHAR, '{start}')", "boolean")
    return y.mapped(number, "varchar"), marked


def as_number(value: str, type: str, column: SqlColumn, reading: ReadOptions) -> str:
    """SQL for a value of some type as a double. A date is its MJD, and a duration its seconds."""
    if type in _NOT_NUMBERS:
        raise ValueError(f"Column {column.names[0]!r} is of type {type}. Convert it to numbers.")
    if is_date(type):
        return f"(epoch({value}) / {SECONDS['d']} + {MJD_OF_1970})"
    if _is_duration(type):
        return f"epoch({value})"
    return f"{null_if_missing(value, type, reading)}::DOUBLE"


def null_if_missing(number: str, type: str, reading: ReadOptions) -> str:
    """SQL for a number, or null if it is one that the user's marks call missing, such as -99."""
    marks = [float(mark.replace(",", ".")) for mark in reading.missing if is_number(mark)]
    with np.errstate(over="ignore"):
        single = np.array(marks, np.float32).tolist()
    # A float32 column may have been widened. Its 1e20 is then 1.0000000200408773e20.
    marks += [s for s in single if type == "float" or float(f"{s:.{_FLOAT32_DIGITS}g}") != s]
    listed = ", ".join(f"'{mark}'::DOUBLE" for mark in marks)
    return f"if({number}::DOUBLE IN ({listed}), NULL, {number})" if marks else number


def is_date(type: str) -> bool:
    return type.startswith(("date", "timestamp"))


def is_duration(column: SqlColumn, type: str) -> bool:
    return _is_duration(type) or (_first_unit(column) or "").startswith(DURATION)


def fitted_unit(column: SqlColumn, type: str) -> str | None:
    """The unit in which a column is fitted, unless it must take another's."""
    return "d" if is_date(type) else "s" if is_duration(column, type) else _first_unit(column)


def converted(
    number: str,
    column: SqlColumn,
    type: str,
    target: str | None,
    beside: str,
    is_error: bool = False,
) -> str:
    """SQL for `as_number` in the unit `target`, which is that of the column `beside`."""
    given = column.units
    if is_date(type) or _is_duration(type) or not given:
        given = ((fitted_unit(column, type),),)
    factors = []
    for name, files in zip(column.names, given, strict=False):
        known = {
            unit: _unit_factor(unit, target, _pair(name, beside), is_error) for unit in {*files}
        }
        factors.append([known[unit] for unit in files])
    if np.all(np.equal(factors, 1)):
        return number
    slot = "slot + 1" if len(factors) > 1 else "1"
    file = f"(position >> {ROW_BITS}) + 1" if len(factors[0]) > 1 else "1"
    return f"({number} * ({literal(str(factors))}::DOUBLE[][])[{slot}][{file}])"


def _pair(name: str, other: str) -> str:
    return f"The columns {name!r} of two files" if name == other else f"{name!r} and {other!r}"


def _is_duration(type: str) -> bool:
    return type.startswith(("interval", "time")) and not is_date(type)


def _first_unit(column: SqlColumn) -> str | None:
    return next((unit for files in column.units for unit in files if unit), None)


def _unit_factor(unit: str | None, target: str | None, what: str, is_error: bool) -> float:
    """What converts one unit to another. `what` names the two columns.

    Units with different zeros, as °C and K have, agree only for an error, which is a difference.
    """
    if unit is None or target is None:
        return 1.0
    unit, target = unit.removeprefix(DURATION), target.removeprefix(DURATION)
    if unit == target:
        return 1.0
    if unit in SECONDS and target in SECONDS:
        return SECONDS[unit] / SECONDS[target]
    units = require("astropy.units", "astro")
    both = [units.Unit(_MOLAR.sub(r"\1mol/L", u), parse_strict="silent") for u in (unit, target)]
    problem = f"{what} are in {unit} and {target}"
    if any(isinstance(each, units.UnrecognizedUnit) for each in both):
        warnings.warn(f"{problem}, which are taken to be the same unit.", stacklevel=2)
        return 1.0
    # A difference of AB magnitudes is in plain magnitudes, and one of 1 °C is 1 K.
    given, wanted = (getattr(each, "function_unit", each) for each in both)
    try:
        zero, one = given.to(wanted, [0, 1], equivalencies=units.temperature())
    except units.UnitsError:
        raise ValueError(f"{problem}, and one cannot be converted to the other.") from None
    if zero and not is_error:
        raise ValueError(f"{problem}, whose zeros differ. Convert one of them first.")
    return float(one - zero)
