"""Long, nested and wide tables alike as one query, with a row for each point."""

import warnings
from collections.abc import Iterable
from functools import cached_property

import duckdb

from jaxfit.catalog import cells
from jaxfit.catalog.columns import Column, Columns, gathered
from jaxfit.catalog.database import Database, cause, literal
from jaxfit.catalog.files import FILENAME
from jaxfit.catalog.names import find_nested
from jaxfit.catalog.request import Request
from jaxfit.catalog.sources.base import ROW_BITS, Source
from jaxfit.catalog.wide import is_number

_FLOATS = ("float", "double")
_NOT_NUMBERS = ("date", "time", "interval", "uuid", "map", "union")
_ROW_NUMBER = Column(f"position & {(1 << ROW_BITS) - 1}", "bigint", 0, ("row",))


class Points:
    """The query for a request's points, built in two steps so that a join can come between.

    `rows` has one row for each of the table's, and `query(rows)` one for each point, with:
    `position`; `key0`, ... for the names in `keys`; `x0`, ..., `y`, `sigma` and the like;
    `value0`, ... for the request's `per_curve`; and `keep`, if a filter leaves points out.
    """

    def __init__(self, database: Database, source: Source, request: Request) -> None:
        self._database, self._source, self._request = database, source, request
        self._columns = Columns(database, source)
        self._aliases: dict[Column, str] = {}
        self._filtered = {name: self._columns.named(name) for name in request.filtered}
        self._numbers = self._choose_numbers()
        self._keys = self._choose_keys()
        for column in [*self._keys.values(), *self._numbers.values(), *self._filtered.values()]:
            self._aliases.setdefault(column, f"v{len(self._aliases)}")
        outer = ", ".join(f"{column.sql} AS {alias}" for column, alias in self._aliases.items())
        rows = source.with_empty_files(database) if FILENAME in self._keys else source.sql
        self.rows = f"SELECT position, {outer} FROM ({rows})"
        self.keys = list(self._keys)
        if self._depth:  # DuckDB holds 2,048 rows at a time, however long their curves are
            database.connection.execute("RESET memory_limit")

        self._compared: dict[str, str] = {}
        self._compared_as_numbers: list[Column] = []
        self._select, self._keep = self._filters()
        self._check_numbers()
        self._check_labels()

    @property
    def together(self) -> list[str]:
        """The columns of `rows` whose equal values must reach one batch."""
        names = self.keys if self._request.share_within is None else self._request.share_within
        return [self._aliases[self._keys[name]] for name in names if not self._keys[name].depth]

    @property
    def points_per_row(self) -> str:
        y = self._numbers["y"]
        flat = "flatten(" * (y.depth - 1) + self._aliases[y] + ")" * (y.depth - 1)
        return f"greatest(len({flat}), 1)" if y.depth else "1"

    def query(self, rows: str, also: str | None = None) -> str:
        outputs = [also] if also else []
        outputs += [f"{self._aliases[c]} AS key{i}" for i, c in enumerate(self._keys.values())]
        for role, column in self._numbers.items():
            value = f"coalesce({self._number(column)}, 'nan')"
            # Lists of unequal length cannot be paired. Infinity marks that curve as bad data.
            torn = role in ("x0", "y") and self._depth
            outputs.append(f"if(torn, 'inf', {value}) AS {role}" if torn else f"{value} AS {role}")
        if self._keep != "true":
            outputs.append(f"{self._keep} AS keep")
        return (
            f"SELECT position, {', '.join(outputs)} FROM ({self._flat(rows)}) WHERE {self._select}"
        )

    def _choose_numbers(self) -> dict[str, Column]:
        request, named = self._request, self._columns.named
        numbers = {
            role: named(names) if isinstance(names, str) else gathered([*map(named, names)])
            for role, names in request.roles.items()
        }
        if request.listed_x:
            listed = ", ".join(f"'{x}'::DOUBLE" for x in request.listed_x)
            numbers["x0"] = Column(f"[{listed}]", "double", 1, ("x",))
        if request.wide:
            y = gathered([c for c in self._unassigned if is_number(c.names[0])])
            numbers["x0"] = Column(f"[{', '.join(map(literal, y.names))}]", "varchar", 1, y.names)
            numbers["y"] = y
        return numbers

    def _choose_keys(self) -> dict[str, Column]:
        keys = {name: self._columns.named(name) for name in self._request.by}
        labels = {c.names[0]: c for c in self._unassigned if not is_number(c.names[0])}
        if any(not column.depth for column in keys.values()):
            if idle := [name for name, c in labels.items() if c not in self._filtered.values()]:
                warnings.warn(f"Left out, as not numbers: {', '.join(idle)}.", stacklevel=2)
            return keys
        # Nothing that was named tells the files, or the rows that hold whole curves, apart.
        implied = labels or ({"row": _ROW_NUMBER} if self._numbers["y"].depth else {})
        if self._source.files and self._source.files.root:
            implied = {FILENAME: self._columns.named(FILENAME)} | implied
        return implied | keys

    @cached_property
    def _unassigned(self) -> list[Column]:
        """The columns of a wide table that are its measurements and its labels."""
        header = self._source.header if self._request.wide else []
        found = [find_nested(name, header) for name in self._request.assigned]
        assigned = {position for position, _ in filter(None, found)}
        return [self._columns.at(i) for i in range(len(header)) if i not in assigned]

    @property
    def _depth(self) -> int:
        return max(column.depth for column in self._aliases)

    def _flat(self, rows: str) -> str:
        """Open the lists, level by level. An empty or null one leaves a point of nulls."""
        rows = f"SELECT *, false AS torn, 0 AS slot FROM ({rows})"
        for level in range(1, self._depth + 1):
            lists = [alias for column, alias in self._aliases.items() if column.depth >= level]
            opened = ", ".join(f"unnest({alias}) AS {alias}" for alias in lists)
            lengths = ", ".join(f"len({alias})" for alias in lists)
            slots = max(len(column.names) for column in self._aliases)
            rows = f"""
                SELECT * REPLACE ({opened}, unnest(range({slots})) AS slot,
                    torn OR coalesce(least({lengths}) < greatest({lengths}), false) AS torn)
                FROM ({rows})"""
        compared = "".join(f", {sql} AS {alias}" for sql, alias in self._compared.items())
        return f"SELECT *{compared} FROM ({rows})"

    def _number(self, column: Column) -> str:
        alias = self._aliases[column]
        if column.type.startswith(_NOT_NUMBERS):
            raise ValueError(
                f"Column {column.names[0]!r} is of type {column.type}. Convert it to numbers."
            )
        number = cells.as_number(f"{alias}::VARCHAR") if column.is_text else alias
        return f"{cells.unmarked(number, self._request.reading)}::DOUBLE"

    def _filters(self) -> tuple[str, str]:
        """The terms of `where` that choose curves, and those that choose points within them."""
        select: list[str] = []
        keep: list[str] = []
        for condition in self._request.conditions:
            columns = [self._filtered[name] for name in condition.names]
            whole = all(c in self._keys.values() or (self._depth and not c.depth) for c in columns)
            (select if whole else keep).append(condition.sql(self._comparable))
        terms = [f"coalesce({' AND '.join(t)}, false)" if t else "true" for t in (select, keep)]
        if self._request.conditions:
            try:
                self._database.connection.sql(
                    f"SELECT {', '.join(terms)} FROM ({self._flat(self.rows)})"
                )
            except duckdb.Error as error:
                raise ValueError(
                    f"The filter {self._request.where!r} cannot be applied. {cause(error)} "
                    "It is SQL, so its terms are combined with `and`, `or` and `not`."
                ) from None
        return terms[0], terms[1]

    def _comparable(self, name: str, with_text: bool) -> str:
        """The alias of a column as a filter means it: "007" is text only beside other text."""
        column, reading = self._filtered[name], self._request.reading
        sql = self._aliases[column]
        type = column.type
        if column.is_text and not with_text:
            type = cells.infer_type(self._database, self._flat(self.rows), sql, reading).lower()
            if type != "varchar":
                sql = cells.as_number(sql, type)
            if type == "double":
                self._compared_as_numbers.append(column)
        if type in _FLOATS or type.endswith(("int", "integer")):
            sql = cells.unmarked(sql, reading)
        if type in _FLOATS:
            sql = f"nullif({sql}, 'nan')"  # to DuckDB, NaN is greater than any number
        return self._compared.setdefault(sql, f"w{len(self._compared)}")

    def _check_numbers(self) -> None:
        def texts(columns: Iterable[Column], counts: str) -> dict[str, str]:
            return {self._aliases[column]: counts for column in columns if column.is_text}

        def describe(alias: str, position: int, slot: int) -> str:
            names = next(column.names for column, a in self._aliases.items() if a == alias)
            row = self._source.describe_row(self._database, position)
            return f"{row}, column {names[slot if len(names) > 1 else 0]!r},"

        counted = texts(self._numbers.values(), f"{self._select} AND {self._keep}")
        counted |= texts(self._compared_as_numbers, self._select)
        flat = self._flat(self.rows)
        cells.check_numbers(self._database, flat, counted, self._request.reading, describe)

    def _check_labels(self) -> None:
        """Warn of the slips that are made in tables typed by hand."""
        files, request = self._source.files, self._request
        for name, column in self._keys.items() if files and files.typed_by_hand else ():
            cell = self._aliases[column]
            if name in request.by:
                cells.warn_of_lookalikes(self._database, self.rows, cell, name)
            elif column in self._unassigned and column not in self._filtered.values():
                cells.warn_of_measurements(self._database, self.rows, cell, name)
