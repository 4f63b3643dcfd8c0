"""A source's columns as SQL expressions, however deep in lists and structs they lie."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxfit.catalog.database import Database, literal
from jaxfit.catalog.names import find, find_nested, fold
from jaxfit.catalog.sources.base import ROW_BITS, Source
from jaxfit.status import unknown

FLOATS = {"float": 2**24, "double": 2**53}
"""The types of floats, and the integer at which each begins to round."""


@dataclass(frozen=True)
class Column:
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


class Columns:
    """Looks up names in a source."""

    def __init__(self, database: Database, source: Source) -> None:
        self.source = source
        relation = database.connection.sql(source.sql)
        self._types = dict(zip(relation.columns, relation.types, strict=True))

    def named(self, name: str) -> Column:
        if found := find_nested(name, self.source.header):
            return self.at(*found)
        assert self.source.files, "the request has checked its names"
        in_path = self.source.files.path_columns
        values = list(in_path.values())[find(name, list(in_path)) or 0]
        lookup = f"[{', '.join(map(literal, values))}][(position >> {ROW_BITS}) + 1]"
        return Column(lookup, "varchar", 0, (name,))

    def at(self, position: int, field: str = "") -> Column:
        name = self.source.header[position]
        sql, type, depth = _descend(f"c{position}", self._types[f"c{position}"], name, field)
        name = f"{name}.{field}" if field else name
        units = tuple(_unit(name, given) for given in self.source.units)
        mixed = position in self.source.mixed and type in FLOATS
        return Column(sql, type, depth, (name,), (units,) if any(units) else (), mixed)


def _unit(name: str, units: Mapping[str, str]) -> str | None:
    return units.get(name) or next((u for n, u in units.items() if fold(n) == fold(name)), None)


def gathered(columns: list[Column]) -> Column:
    """The columns of a wide table as one list in each row."""
    if nested := next((column for column in columns if column.depth), None):
        raise ValueError(f"Column {nested.names[0]!r} holds lists, so the table is not wide.")
    type = "varchar" if any(column.is_text for column in columns) else "double"
    cells = ", ".join(f"{column.sql}::{type}" for column in columns)
    names = tuple(column.names[0] for column in columns)
    files = max((len(column.units[0]) for column in columns if column.units), default=0)
    units = tuple(column.units[0] if column.units else (None,) * files for column in columns)
    return Column(f"[{cells}]", type, 1, names, units if files else ())


def _descend(sql: str, type: Any, name: str, field: str, depth: int = 0) -> tuple[str, str, int]:
    if type.id in ("list", "array"):
        item = f"item{depth}"
        inner, leaf, depth = _descend(item, type.children[0][1], name, field, depth + 1)
        return (
            sql if inner == item else f"list_transform({sql}, lambda {item}: {inner})",
            leaf,
            depth,
        )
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
