"""Which of a table's columns have which role, in each of its layouts.

============ ====================================================================================
Long         A row for each point. Nested tables are long ones, once their lists are opened.
Wide         A row for each curve and a column for each x, which is listed or is in the header.
By column    x down one column, and a curve in each of the others, as Prism and plate readers have.
============ ====================================================================================

The last two become nested: their columns of y are gathered into a list in each row.
"""

import re
import warnings
from collections.abc import Iterable
from dataclasses import replace
from itertools import compress

from jaxfit.catalog.columns import Columns, SqlColumn, gathered, split_marks
from jaxfit.catalog.database import Condition, Database, literal
from jaxfit.catalog.notation import is_filled
from jaxfit.catalog.selection import COLUMN, MARKS, Selection, find_nested, fold, is_x
from jaxfit.catalog.sources import FILENAME, ROW_BITS, Rows

_ROW_NUMBER = SqlColumn(f"position & {(1 << ROW_BITS) - 1}", "bigint", 0, ("row",))
_QUANTITY = r"((?:(?<![^\s_(=])[-−])?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?) ?([^\W\d_]*)"
_MOLAR = {"M": 0, "mM": -3, "uM": -6, "µM": -6, "μM": -6, "nM": -9, "pM": -12, "fM": -15}


class Roles:
    """The columns of a source, by what they do. Each dict is keyed as `PointQuery` names them."""

    def __init__(self, database: Database, source: Rows, selection: Selection) -> None:
        self._database, self._source, self._selection = database, source, selection
        self._columns = Columns(database, source)
        self._virtual: dict[str, SqlColumn] = {}
        self._unfitted: list[SqlColumn] = []
        self.numbers: dict[str, SqlColumn] = {}
        """x, y, their errors, and the values for each curve."""
        self.flags: dict[str, SqlColumn] = {}
        """Those that say which points are limits, controls and blanks."""
        self.titles: dict[str, SqlColumn] = {}
        """In a wide table, those that have no other role. They may tell its curves apart."""
        self.is_gathered = self._gather()
        """Whether y is several columns."""
        if not self.is_gathered:
            named = selection.reference_columns.items()
            self.flags = {role: self._flag(role, names) for role, names in named}
        for roles, columns in (selection.roles, self.numbers), (selection.flags, self.flags):
            columns |= {r: self._column(r, names) for r, names in roles.items() if r not in columns}
        self.labels = {role: self._named(name) for role, name in selection.labels.items()}
        """The predictors that are text."""
        self.tested = {name: self._named(name) for name in selection.tested}
        """Those in expressions, by the names that they have there."""
        self.plates = {name: self._named(name) for name in selection.normalize_within}
        """Those that tell plates apart, by name."""
        self._take_marks()
        self.keys = self._choose_keys()
        """Those that tell curves apart, by name."""

    def all(self) -> list[SqlColumn]:
        roles = self.keys, self.numbers, self.labels, self.flags, self.tested, self.plates
        return list(dict.fromkeys(column for each in roles for column in each.values()))

    def _named(self, name: str) -> SqlColumn:
        return self._virtual.get(fold(name)) or self._columns.named(name)

    def _column(self, role: str, names: str | tuple[str, ...]) -> SqlColumn:
        if isinstance(names, str):
            return self._named(names)
        if len(names) + len(self._unfitted) != len(self.numbers["y"].names):
            raise ValueError(f"{role} has {len(names)} columns, but needs one for each of y's.")
        padding = [SqlColumn("NULL", "double", 0, column.names) for column in self._unfitted]
        return gathered([*map(self._named, names), *padding])

    def _flag(self, role: str, names: tuple[str, ...]) -> SqlColumn:
        if len(names) > 1:
            raise ValueError(f"In a long table, {role} is one test, such as \"role = '{role}'\".")
        return self._named(names[0])

    def _gather(self) -> bool:
        """Make one column of several that hold y. Controls and blanks that do not come last."""
        selection, header, at = self._selection, self._source.header, self._columns.at
        several = selection.y_columns(header)
        if not (selection.wide or selection.listed_x or several is not None):
            return False
        references = {r: [*map(at, found)] for r, found in selection.references_in(header).items()}
        controls, blanks = references.get("control", []), references.get("blank", [])
        if selection.wide:
            found = [find_nested(name, header) for name in selection.assigned]
            assigned = {position for position, _ in filter(None, found)}
            others = [at(i) for i in range(len(header)) if i not in assigned]
            y = [column for column in others if is_x(column.names[0])]
            self.titles = {c.names[0]: c for c in others if c not in (*y, *controls, *blanks)}
        elif several is None:
            y = [*map(self._named, selection.per_point["y"])]
        else:
            y = [column for column in map(at, several) if selection.x or column not in blanks]
            y = self._without_notes(y) if selection.x else y
        self._unfitted = [c for c in dict.fromkeys([*controls, *blanks]) if c not in y]
        every, names = [*y, *self._unfitted], [column.names[0] for column in y]
        self.numbers["y"] = gathered(every)

        def listed(cells: list[str], type: str, names: tuple[str, ...]) -> SqlColumn:
            cells = cells + [f"NULL::{type}"] * (len(every) - len(cells))
            return SqlColumn(f"[{', '.join(cells)}]", type, 1, names)

        for role, columns in references.items():
            self.flags[role] = listed([str(c in columns) for c in every], "boolean", (role,))
        if selection.wide:
            self.numbers["x0"] = listed([*map(literal, names)], "varchar", self.numbers["y"].names)
        elif selection.x:  # the columns are different curves, which need not share a unit
            self.numbers["y"] = replace(self.numbers["y"], units=())
            self._virtual[COLUMN] = listed([*map(literal, names)], "varchar", (COLUMN,))
        else:
            x = selection.listed_x
            if not x:
                doses = iter(_x_in_names([c.names[0] for c in y if c not in controls]))
                untreated = float("-inf") if selection.log_x else 0.0
                x = tuple(untreated if column in controls else next(doses) for column in y)
            self.numbers["x0"] = listed([f"'{each}'::DOUBLE" for each in x], "double", ("x",))
        return True

    def _without_notes(self, columns: list[SqlColumn]) -> list[SqlColumn]:
        """A pattern such as `*` may fit a column of remarks, which has words and no number."""
        texts = [column for column in columns if column.is_text and not column.depth]
        if not texts:
            return columns
        tests = (
            f"bool_or({is_filled(cell, self._selection.reading)}) "
            rf"AND NOT bool_or(regexp_matches({cell}, '^\PL*\pN'))"
            for cell in (f"{column.sql}::VARCHAR" for column in texts)
        )
        [found] = self._database.rows(f"SELECT {', '.join(tests)} FROM ({self._source.sql})")
        notes = list(compress(texts, found))
        if not notes or len(notes) == len(columns):  # the first cell that is read will be named
            return columns
        _warn_left_out(dict.fromkeys(column.names[0] for column in notes))
        return [column for column in columns if column not in notes]

    def _take_marks(self) -> None:
        """Move the < or > that begins some cells of y into a column of flags."""
        for role, mark in self._selection.limits.items():
            if not isinstance(mark, Condition) and mark in MARKS:
                marked = self.numbers["y"]
                y, self.flags[role] = split_marks(marked, str(mark))
                self.tested = {n: y if c == marked else c for n, c in self.tested.items()}
                self.numbers["y"] = y

    def _choose_keys(self) -> dict[str, SqlColumn]:
        keys = {name: self._named(name) for name in self._selection.by}
        keys |= {name: c for name, c in self._virtual.items() if c not in keys.values()}
        if any(not column.depth for column in keys.values()):
            if idle := [name for name, c in self.titles.items() if c not in self.tested.values()]:
                _warn_left_out(idle)
            return keys
        # Nothing that was named tells the files, or the rows that hold whole curves, apart.
        in_rows = self.numbers["y"].depth and not self._virtual
        implied = self.titles or ({"row": _ROW_NUMBER} if in_rows else {})
        if self._source.files and self._source.files.root:
            implied = {FILENAME: self._named(FILENAME)} | implied
        return implied | keys


def _warn_left_out(names: Iterable[str]) -> None:
    warnings.warn(f"Left out, as not numbers: {', '.join(names)}.", stacklevel=3)


def _x_in_names(names: list[str]) -> list[float]:
    """The numbers in names such as `Raw 30nM`. Molar ones are put in the unit of the first."""
    quantities = []
    for name in names:
        # The 1 of `30nM_rep1` is part of a word, and counts only if there is no other number.
        found = re.findall(rf"(?<![^\W_])(?<!\.){_QUANTITY}", name) or re.findall(_QUANTITY, name)
        if len(found) != 1:
            raise ValueError(
                f"With wide, each column of y gives its x, but {name!r} does not hold exactly one "
                "number. Leave it out of y, name it as the control, or list the numbers in x."
            )
        quantities.append((float(found[0][0].replace("−", "-")), found[0][1]))
    units = list(dict.fromkeys(unit for number, unit in quantities if number))
    if len(units) < 2:
        return [number for number, _ in quantities]
    if not {*units} <= _MOLAR.keys():
        listed = " and ".join(map(repr, units))
        raise ValueError(f"The columns of y give x in {listed}. List their numbers in x instead.")
    return [
        number * 10.0 ** (_MOLAR.get(unit, 0) - _MOLAR[units[0]]) for number, unit in quantities
    ]
