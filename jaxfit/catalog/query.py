"""Long, nested and wide tables alike as one query, with a row for each point."""

import re
import warnings
from dataclasses import replace

import duckdb

from jaxfit.catalog.columns import (
    ERRORS,
    FLOATS,
    SECONDS,
    UNIT_FROM,
    SqlColumn,
    as_number,
    converted,
    fitted_unit,
    is_date,
    is_duration,
    null_if_missing,
)
from jaxfit.catalog.database import Condition, Database, cause, literal
from jaxfit.catalog.layouts import Roles
from jaxfit.catalog.notation import Cells, Notation, truth
from jaxfit.catalog.selection import Selection
from jaxfit.catalog.sources import FILENAME, Rows

_SERIALS = 40179, 49310  # 2010 to 2035 in a spreadsheet, but 1968 to 1993 as MJD


class PointQuery:
    """The query for a selection's points, built in two steps so that a join can come between.

    `rows` has one row for each of the table's, and `query(rows)` one for each point, with:
    `position`; `key0`, ... for the names in `keys`; `x0`, ..., `y`, `sigma` and the like;
    `value0`, ... for the selection's `per_curve`; `upper_limit` and `lower_limit`, if they are
    given; `plate`, if y is to be normalised; and `keep`, if a filter leaves points out.
    """

    def __init__(self, database: Database, source: Rows, selection: Selection) -> None:
        self._database, self._source, self._selection = database, source, selection
        self._roles = roles = Roles(database, source, selection)
        self._numbers, self._keys, self._tested = roles.numbers, roles.keys, roles.tested
        self._aliases = {column: f"v{i}" for i, column in enumerate(roles.all())}
        outer = ", ".join(f"{column.sql} AS {alias}" for column, alias in self._aliases.items())
        rows = source.with_empty_files(database) if FILENAME in self._keys else source.sql
        self.rows = f"SELECT position, {outer} FROM ({rows})"
        self.keys = list(self._keys)
        if self._depth:  # DuckDB holds 2,048 rows at a time, however long their curves are
            database.connection.execute("RESET memory_limit")

        self._cells = Cells(
            database, self._opened(self.rows), selection.reading, source.delimiter, self._describe
        )
        self._compared: dict[tuple[SqlColumn, str], str] = {}
        self._select, self._keep = self._filters()
        self._keep_reference = self._reference_filter()
        self._filtered = {column for column, type in self._compared if type == "double"}
        self._marked = {
            role: self._flag(role) for role in (*selection.limits, *selection.references)
        }
        self._notations = self._read_notations()
        self._check_expressions()
        self._check_cells()
        self._values = {role: self._value(role) for role in self._numbers}
        self._check_rounding()
        self._check_midnight()
        self._check_labels()

    @property
    def together(self) -> list[str]:
        """The columns of `rows` whose equal values must reach one batch."""
        names = self.keys if self._selection.share_within is None else self._selection.share_within
        return [self._aliases[self._keys[name]] for name in names if not self._keys[name].depth]

    @property
    def points_per_row(self) -> str:
        y = self._numbers["y"]
        flat = "flatten(" * (y.depth - 1) + self._aliases[y] + ")" * (y.depth - 1)
        return f"greatest(len({flat}), 1)" if y.depth else "1"

    def query(self, rows: str, also: str | None = None) -> str:
        outputs = [also] if also else []
        outputs += [f"{self._aliases[c]} AS key{i}" for i, c in enumerate(self._keys.values())]
        for role, number in self._values.items():
            value = f"coalesce({number}, 'nan')"
            # Lists of unequal length cannot be paired. Infinity marks that curve as bad data.
            if role in ("x0", "y") and self._depth:
                value = f"if(unequal, 'inf', {value})"
            outputs.append(f"{value} AS {role}")
        outputs += [
            f"{self._label(column)} AS {role}" for role, column in self._roles.labels.items()
        ]
        outputs += [f"{self._marked[role]} AS {role}" for role in self._selection.limits]
        if self._selection.references:
            outputs.append(f"{self._plate} AS plate")
        if self._keep != "true":
            outputs.append(f"{self._keep} AS keep")
        return (
            f"SELECT position, {', '.join(outputs)} FROM ({self._flat(rows)}) WHERE {self._fitted}"
        )

    def references(self) -> str:
        """A query for what normalising needs of each point.

        That is its `plate`, `within0`, ... and `y`, and whether it is a `control`, a `blank` and
        `fitted`. A row whose plate is not known is neither of the first two.
        """
        plates = [self._aliases[column] for column in self._roles.plates.values()]
        usable = [
            self._keep_reference,
            *(f"NOT {self._is_empty(c)}" for c in self._roles.plates.values()),
        ]
        outputs = [f"{cell} AS within{i}" for i, cell in enumerate(plates)]
        for role in "control", "blank":
            outputs.append(f"{_all_true([self._marked.get(role, 'false'), *usable])} AS {role}")
        y = self._values["y"]
        return f"""
            SELECT position, {self._plate} AS plate, if(isfinite({y}), {y}, NULL) AS y,
                {self._fitted} AND {self._keep} AS fitted, {", ".join(outputs)}
            FROM ({self._flat(self.rows)})"""

    @property
    def normalizes_rows(self) -> bool:
        """Columns of controls serve their own row, unless the call says what a plate is."""
        roles = self._roles
        return roles.is_gathered and bool(self._selection.reference_columns) and not roles.plates

    @property
    def _plate(self) -> str:
        """SQL for a number for each plate."""
        if plates := [self._aliases[column] for column in self._roles.plates.values()]:
            return f"hash({', '.join(plates)})"
        return "position::UBIGINT" if self.normalizes_rows else "0::UBIGINT"

    @property
    def _is_reference(self) -> str:
        return f"({' OR '.join(self._marked[r] for r in self._selection.references) or 'false'})"

    @property
    def _fitted(self) -> str:
        """SQL for whether a point is in a curve, as one that serves only to normalise is not."""
        if not self._selection.references:
            return self._select
        named = [c for name, c in self._keys.items() if name in self._selection.by or c.depth]
        no_id = " OR ".join(map(self._is_empty, named)) or "false"
        no_x = f"coalesce(isnan({self._values.get('x0', 0)}), true)"
        reference = self._is_reference
        aside = f"if({no_x}, {reference} OR {no_id}, {reference} AND ({no_id}))"
        return f"{self._select} AND NOT {aside}"

    def _is_empty(self, column: SqlColumn) -> str:
        cell = self._aliases[column]
        if column.is_text:
            return f"(coalesce(trim({cell}::VARCHAR), '') = '')"
        return f"coalesce(isnan({cell}), true)" if column.type in FLOATS else f"({cell} IS NULL)"

    @property
    def _depth(self) -> int:
        return max(column.depth for column in self._aliases)

    def _flat(self, rows: str) -> str:
        """A row for each point, with the values that expressions compare."""
        compared = [f", {self._compare(*key)} AS {alias}" for key, alias in self._compared.items()]
        return f"SELECT *{''.join(compared)} FROM ({self._opened(rows)})"

    def _opened(self, rows: str) -> str:
        """Open the lists, level by level. An empty or null one leaves a point of nulls."""
        rows = f"SELECT *, false AS unequal, 0 AS slot FROM ({rows})"
        for level in range(1, self._depth + 1):
            lists = [alias for column, alias in self._aliases.items() if column.depth >= level]
            opened = ", ".join(f"unnest({alias}) AS {alias}" for alias in lists)
            lengths = ", ".join(f"len({alias})" for alias in lists)
            slots = max(len(column.names) for column in self._aliases)
            rows = f"""
                SELECT * REPLACE ({opened}, unnest(range({slots})) AS slot,
                    unequal OR coalesce(least({lengths}) < greatest({lengths}), false) AS unequal)
                FROM ({rows})"""
        return rows

    def _read(self, column: SqlColumn) -> tuple[str, str]:
        """SQL for a column's values, once any text has been parsed, and their type."""
        if notation := self._notations.get(column):
            return notation.value(f"{self._aliases[column]}::VARCHAR"), notation.type
        return self._aliases[column], column.type

    def _value(self, role: str) -> str:
        """SQL for a role's numbers. An error takes the unit of its value."""
        column, x = self._numbers[role], self._numbers.get("x0")
        sql, type = self._read(column)
        model = self._numbers.get(UNIT_FROM.get(role, ""), column)
        if role.startswith("value") and is_duration(column, type):  # a period among dates
            model = x if x and fitted_unit(x, self._read(x)[1]) == "d" else model
        unit = fitted_unit(model, self._read(model)[1]) or fitted_unit(column, type)
        number = as_number(sql, type, column, self._selection.reading)
        return converted(number, column, type, unit, model.names[0], role in ERRORS)

    def _label(self, column: SqlColumn) -> str:
        """SQL for a text predictor. As in an id, `NA` is a label unless it is in `missing`."""
        text = f"{self._aliases[column]}::VARCHAR"
        marks = ", ".join(map(literal, self._selection.reading.missing))
        return f"if(trim({text}) IN ({marks}), NULL, {text})" if marks else text

    def _flag(self, role: str) -> str:
        """SQL for whether a point is a limit of this kind, a control or a blank."""
        selection = self._selection
        if isinstance(
            test := selection.limits.get(role, selection.references.get(role)), Condition
        ):
            return _all_true([test.sql(self._comparable)])
        column = self._roles.flags[role]
        cell = self._aliases[column]
        return _all_true([truth(f"{cell}::VARCHAR") if column.is_text else f"{cell} = 1"])

    def _filters(self) -> tuple[str, str]:
        """The terms of `where` that choose curves, and those that choose points within them."""
        select: list[str] = []
        keep: list[str] = []
        for condition in self._selection.conditions:
            columns = [self._tested[name] for name in condition.names]
            whole = all(c in self._keys.values() or (self._depth and not c.depth) for c in columns)
            (select if whole else keep).append(condition.sql(self._comparable))
        return _all_true(select), _all_true(keep)

    def _reference_filter(self) -> str:
        """SQL for whether a control or a blank counts: no term of `where` about wells is false.

        A term that chooses curves, doses or roles is not meant for it, nor is one that is null.
        """
        tests = [
            test for test in self._selection.references.values() if isinstance(test, Condition)
        ]
        others = [self._numbers.get("x0"), *map(self._roles.flags.get, self._selection.references)]
        others += [self._tested[name] for test in tests for name in test.names]
        terms = []
        for condition in self._selection.conditions if self._selection.references else ():
            columns = {self._tested[name] for name in condition.names}
            if columns - {*self._keys.values()} and columns.isdisjoint(others):
                terms.append(f"coalesce(({condition.sql(self._comparable)})::BOOLEAN, true)")
        return _all_true(terms)

    def _comparable(self, name: str, with_text: bool) -> str:
        """The alias of a column as an expression means it: "007" is text only beside other text."""
        column = self._tested[name]
        inferred = column.is_text and not with_text
        type = self._cells.infer_type(self._aliases[column]) if inferred else column.type
        return self._compared.setdefault((column, type), f"w{len(self._compared)}")

    def _compare(self, column: SqlColumn, type: str) -> str:
        """SQL for a column as an expression compares it, as values of a type."""
        sql, read_as = self._read(column)
        if column.is_text and type == "boolean":
            sql = truth(f"{self._aliases[column]}::VARCHAR")
        elif column.is_text and type != "double" and not is_date(read_as):
            sql = f"try_cast({self._aliases[column]} AS {'varchar' if type == 'enum' else type})"
        if type in FLOATS or type.endswith(("int", "integer")):
            sql = null_if_missing(sql, type, self._selection.reading)
            sql = converted(sql, column, type, fitted_unit(column, type), column.names[0])
        return f"nullif({sql}, 'nan')" if type in FLOATS else sql  # DuckDB ranks NaN above all

    def _read_notations(self) -> dict[SqlColumn, Notation]:
        compared = [column for column, type in self._compared if type == "double"]
        columns = {self._aliases[c]: c for c in [*self._numbers.values(), *compared] if c.is_text}
        return {columns[cell]: each for cell, each in self._cells.notations([*columns]).items()}

    def _describe(self, alias: str, position: int, slot: int) -> str:
        names = next(column.names for column, a in self._aliases.items() if a == alias)
        row = self._source.describe_row(self._database, position)
        return f"{row}, column {names[slot if len(names) > 1 else 0]!r},"

    def _check_expressions(self) -> None:
        tests = {
            role: self._marked[role] for role in self._marked.keys() - self._roles.flags.keys()
        }
        if self._selection.conditions:
            tests[f"The filter {self._selection.where!r}"] = f"{self._select}, {self._keep}"
        for subject, test in tests.items():
            try:
                self._database.connection.sql(f"SELECT {test} FROM ({self._flat(self.rows)})")
            except duckdb.Error as error:
                raise ValueError(
                    f"{subject} cannot be applied. {cause(error)} "
                    "It is SQL, so its terms are combined with `and`, `or` and `not`."
                ) from None

    def _check_cells(self) -> None:
        """Name a cell that cannot be read. Unless the filter reads it, it may be left out."""
        cells, kept = (
            replace(self._cells, rows=self._flat(self.rows)),
            f"{self._select} AND {self._keep}",
        )
        predictors = [column for role, column in self._numbers.items() if role[1:].isdigit()]
        for column, notation in self._notations.items():
            counts = self._select if column in self._filtered else kept
            if column == self._numbers["y"]:
                counts = f"({counts} OR {self._is_reference} AND {self._keep_reference})"
            else:  # a control's dose may well read DMSO
                counts = f"{counts} AND NOT {self._is_reference}"
            cells.check(self._aliases[column], notation, counts, is_x=column in predictors)
        for column in self._roles.flags.values():
            if column.type != "boolean":
                cells.check_flags(self._aliases[column], column.is_text, kept)
        percent = {column for column, notation in self._notations.items() if notation.percent}
        for error, value in ERRORS.items():
            if self._numbers.get(error) in percent and self._numbers[value] not in percent:
                raise ValueError(
                    f"Column {self._numbers[error].names[0]!r} holds percentages, but an error "
                    f"must be in the unit of its value, {self._numbers[value].names[0]!r}."
                )

    def _check_rounding(self) -> None:
        """Files of integers that are read with files of floats can lose their last digits."""
        for column, alias in self._aliases.items():
            if column.mixed and (column in self._keys.values() or column.type == "float"):
                large = f"abs(nullif({alias}, 'nan')) >= {FLOATS[column.type]}"
                if self._database.rows(f"SELECT 1 FROM ({self._cells.rows}) WHERE {large} LIMIT 1"):
                    raise ValueError(
                        f"Column {column.names[0]!r} holds integers in some files and floats in "
                        "others, which would round the large ones. Give it one type in all."
                    )

    def _check_midnight(self) -> None:
        """Times of day that begin at 23:50 and go on to 00:10 are not in the order of time."""
        if not (column := self._numbers.get("x0")):
            return
        type = self._read(column)[1]
        if type != "time" and not (column.is_text and type == "interval"):
            return
        day = SECONDS["d"]
        seconds = f"SELECT position, slot, {self._values['x0']} AS t FROM ({self._cells.rows})"
        if self._database.rows(f"""
            SELECT 1 FROM ({seconds}),
                (SELECT arg_min(t, (position, slot)) AS first FROM ({seconds}))
            HAVING min(t) >= 0 AND max(t) < {day}
                AND min(first - t) FILTER (t < first) > {day} - max(t) + min(t)"""):
            raise ValueError(
                f"Column {column.names[0]!r} seems to hold times of day that pass midnight. "
                "Give each its date, or count on past 24:00:00."
            )

    def _check_labels(self) -> None:
        """Warn of the mistakes that are made in tables typed by hand."""
        files, selection = self._source.files, self._selection
        if not (files and files.typed_by_hand):
            return
        if x := self._numbers.get("x0"):
            _warn_of_serial_dates(self._database, self._cells.rows, self._values["x0"], x.names[0])
        for column in self._roles.labels.values():
            _warn_of_similar_ids(self._database, self.rows, self._aliases[column], column.names[0])
        for name, column in self._keys.items():
            cell = self._aliases[column]
            if name in selection.by:
                _warn_of_similar_ids(self._database, self.rows, cell, name)
            elif column in self._roles.titles.values() and column not in self._tested.values():
                _warn_of_numeric_labels(self._database, self.rows, cell, name)


def _all_true(tests: list[str]) -> str:
    """SQL for whether tests hold. One that is null does not."""
    return f"coalesce(({' AND '.join(tests)})::BOOLEAN, false)" if tests else "true"


def _warn_of_similar_ids(database: Database, rows: str, cell: str, name: str) -> None:
    """`Treated` and `treated.` may be typos, but `r` and `R` are two bands: none is merged."""
    for one, other in database.rows(f"""
        SELECT min(label), max(label) FROM (SELECT DISTINCT {cell} AS label FROM ({rows}))
        WHERE length(label) > 1 GROUP BY regexp_replace(lower(label), '[\\s\\pZ]|\\.$', '', 'g')
        HAVING count(*) > 1 LIMIT 1"""):
        warnings.warn(
            f"Column {name!r} holds both {one!r} and {other!r}, which are fitted apart.",
            stacklevel=2,
        )


def _warn_of_serial_dates(database: Database, rows: str, number: str, name: str) -> None:
    """A date that has lost its format is a number of days too, but from another origin."""
    inside = f"bool_and({number} BETWEEN {_SERIALS[0]} AND {_SERIALS[1]})"
    if re.search("date|time", name, re.IGNORECASE) and database.rows(
        f"SELECT 1 FROM ({rows}) HAVING {inside}"
    ):
        warnings.warn(
            f"Column {name!r} may hold a spreadsheet's serial numbers for dates. They are fitted "
            "as they are, in days from 1900. Format them as dates to get MJD.",
            stacklevel=2,
        )


def _warn_of_numeric_labels(database: Database, rows: str, cell: str, name: str) -> None:
    """In a wide table, a control that is headed `DMSO` and not 0 would pass for a label."""
    fraction = f"try_cast(replace({cell}, ',', '.') AS DOUBLE) % 1 > 0"
    if database.rows(f"SELECT 1 FROM ({rows}) HAVING 2 * count_if({fraction}) > count({cell})"):
        warnings.warn(
            f"Column {name!r} holds numbers, but its name is no x, so it is taken as a label. "
            "To fit its points, put their x in the header.",
            stacklevel=2,
        )
