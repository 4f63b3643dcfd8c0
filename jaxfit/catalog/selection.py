"""What a call asks of a table: which columns, under which names, and how to read them."""

import csv
import re
import unicodedata
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from jaxfit.catalog.database import Condition
from jaxfit.status import unknown

PER_POINT = ("sigma", "x_sigma", "xy_corr", "trials", "offset")
OF_LIMITS = {"limit_y": "y", "limit_sigma": "sigma"}
"""The roles that stand in for another in the rows that are limits."""
MARKS = {"<": "[<≤]", ">": "[>≥]"}
"""What may begin a cell of y to show that it is a limit, and a pattern for it."""
COLUMN = "column"
"""The key of a table that has a curve in each column."""
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "--")
_SEVERAL = re.compile(r"[*?\[,]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_TIME = re.compile(r"(\d+[./-]\d+[./-]\d+[ T]?)?(\d+:\d\d(:\d\d(\.\d+)?)?)?(?<=\d)Z?", re.ASCII)
_LOOSE_NUMBER = re.compile(r"(?<!\w)\d")


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file, where it cannot say so itself."""

    sheet: str | int | None = None
    delimiter: str | None = None
    encoding: str = "utf-8"
    decimal_comma: bool | None = None
    missing: Sequence[str] = ()

    @classmethod
    def take(cls, options: dict[str, Any]) -> "ReadOptions":
        """Move the options that belong here out of `options`."""
        given = {f.name: options.pop(f.name) for f in fields(cls) if f.name in options}
        given["missing"] = as_names(given.get("missing"))
        return cls(**given)

    def is_missing(self, cell: str) -> bool:
        return fold(cell) in map(fold, (*MISSING, *self.missing))


@dataclass(frozen=True)
class Selection:
    """The columns to read, and their parts in the fit."""

    x: tuple[str, ...] = ()
    """One column for each predictor."""
    categorical: tuple[int, ...] = ()
    """Which of the predictors are text."""
    per_point: dict[str, str | tuple[str, ...]] = field(default_factory=dict)
    """The columns of `y`, `sigma` and the like. A wide table has several for each."""
    limits: dict[str, str | tuple[str, ...] | Condition] = field(default_factory=dict)
    """For each of `LIMITS` that is given: its columns, its test, or one of `MARKS`."""
    listed_x: tuple[float, ...] = ()
    """In a wide table, the x of each column of `y`."""
    wide: bool = False
    """Whether the header gives x, and so says which columns are `y`."""
    log_x: bool = False
    """Whether x is the decimal logarithm of what the model takes."""
    by: tuple[str, ...] = ()
    references: dict[str, tuple[str, ...] | Condition] = field(default_factory=dict)
    """For `control` and `blank`, if they are given: their columns, or their test."""
    normalize_within: tuple[str, ...] = ()
    per_curve: tuple[str, ...] = ()
    """Columns that give a value for each curve, such as a start, a bound or a prior's mean."""
    share_within: tuple[str, ...] | None = None
    """The columns that define the groups of a global fit; None if nothing is shared."""
    where: str | None = None
    reading: ReadOptions = ReadOptions()

    @cached_property
    def conditions(self) -> list[Condition]:
        """The terms of `where`."""
        return [] if self.where is None else Condition.parse(self.where).terms

    @cached_property
    def filtered(self) -> list[str]:
        """The columns that `where` names."""
        return [name for condition in self.conditions for name in condition.names]

    @cached_property
    def tested(self) -> list[str]:
        """The columns that any expression names."""
        given = *self.limits.values(), *self.references.values()
        tests = [test for test in given if isinstance(test, Condition)]
        return [*self.filtered, *(name for test in tests for name in test.names)]

    @cached_property
    def flags(self) -> dict[str, str | tuple[str, ...]]:
        """The columns that say which points are limits."""
        given = self.limits.items()
        return {r: c for r, c in given if not isinstance(c, Condition) and c not in MARKS}

    @cached_property
    def reference_columns(self) -> dict[str, tuple[str, ...]]:
        """The names and patterns of the columns that hold controls and blanks, or mark them."""
        return {r: names for r, names in self.references.items() if isinstance(names, tuple)}

    @cached_property
    def labels(self) -> dict[str, str]:
        """The predictors that are text, by the names that they have in a batch."""
        return {f"x{i}": self.x[i] for i in self.categorical}

    @cached_property
    def roles(self) -> dict[str, str | tuple[str, ...]]:
        """The columns of numbers, by the names that they have in a batch."""
        predictors = {f"x{i}": name for i, name in enumerate(self.x) if i not in self.categorical}
        values = {f"value{i}": name for i, name in enumerate(self.per_curve)}
        return {**predictors, **self.per_point, **values}

    @cached_property
    def assigned(self) -> list[str]:
        """The columns that the call gives a part in the fit."""
        columns = (self.roles | self.labels | self.flags).values()
        keys = *self.by, *self.normalize_within
        return [*keys, *(name for names in columns for name in as_names(names))]

    @cached_property
    def names(self) -> list[str]:
        """Every column that the call names."""
        references = (name for names in self.reference_columns.values() for name in names)
        return list(dict.fromkeys([*self.assigned, *self.tested, *references]))

    @cached_property
    def single_names(self) -> list[str]:
        """Where y is several columns, the names that must still be one column each."""
        names = [*self.assigned, *self.tested]
        for name in as_names(self.per_point.get("y")):
            names.remove(name)
        return names

    def y_columns(self, header: Sequence[str]) -> list[int] | None:
        """The positions of the columns that y's names and patterns fit, if it may be several.

        It is None for one column, and for a list that is paired with one of x. A pattern passes
        over the columns that have another role.
        """
        y = self.per_point.get("y")
        if y is None or self.listed_x:
            return None
        if isinstance(y, str) and self.x and (not _SEVERAL.search(y) or _is_in(y, header)):
            return None
        taken = {i for name in self.single_names for i in _spelt_as(name, header)}
        if self.x:
            taken |= {i for found in self.references_in(header).values() for i in found}
        return _matching(as_names(y), header, taken)

    def references_in(self, header: Sequence[str]) -> dict[str, list[int]]:
        """The positions of the columns of controls, and of blanks."""
        return {role: _matching(names, header) for role, names in self.reference_columns.items()}

    def measured_in(self, header: Sequence[str]) -> list[int]:
        """The positions of the columns of y."""
        names = {*map(fold, as_names(self.per_point.get("y")))}
        named = [
            i for i, name in enumerate(header) if fold(name) in names or (self.wide and is_x(name))
        ]
        return self.y_columns(header) or named

    def numbers_in(self, header: Sequence[str]) -> list[int]:
        """The positions of the columns that the fit takes as numbers."""
        names = {fold(name) for names in self.roles.values() for name in as_names(names)}
        named = [i for i, name in enumerate(header) if fold(name) in names]
        return sorted({*named, *self.measured_in(header)})

    def pick(self, header: Sequence[str], in_path: Sequence[str] = ()) -> list[int]:
        """The positions of the columns to read, in an order that is the same for every file.

        `in_path` are further columns, which come from the file's path.
        """
        y, references = self.y_columns(header), self.references_in(header)
        single = [*self.assigned, *self.tested] if y is None else self.single_names
        several = [name for names in self.reference_columns.values() for name in names]
        if y is not None:
            several += as_names(self.per_point["y"])
            in_path = [*in_path, COLUMN] if self.x else in_path
        # A name that is no column's may yet be a field of one, or is a mistake.
        single = [*single, *(n for n in _parts(several, header) if not _matching([n], header))]
        found = {name: find_nested(name, header) for name in single}
        if y == [] and all(found.values()):
            raise ValueError(f"No column is left for y, of {', '.join(header)}.")
        if absent := [n for n in found if not found[n] and not find_nested(n, in_path)]:
            first, *rest = sorted(absent, key=lambda name: name in self.by)
            hint = f" Nor is there {' or '.join(map(repr, rest))}." if rest else ""
            hint += " In a filter, text goes in single quotes." * (first in self.tested)
            hint += " Nor is it an SQL test." * (first in self.flags.values() and " " in first)
            if sum(map(is_x, header)) > len(header) / 2:
                hint += " If there is no header, use col1, col2, ...; if it holds x, set wide."
            raise ValueError(f"{unknown('column', first, [*header, *in_path])}{hint}")
        positions = [position for position, _ in filter(None, found.values())]
        positions += [*(y or ()), *(i for each in references.values() for i in each)]
        if self.wide:
            others = [i for i in range(len(header)) if i not in positions]
            check_header(header, others)
            positions += others
        return list(dict.fromkeys(positions))


def as_names(names: Any) -> tuple[str, ...]:
    if names is None:
        return ()
    several = isinstance(names, Iterable) and not isinstance(names, str)
    return tuple(map(str, names)) if several else (str(names),)


def fold(name: str) -> str:
    """A name without what people do not mean by it: case and stray spaces."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def find(name: str, header: Sequence[str]) -> int | None:
    """The column's position. The exact spelling wins, so `r` and `R` can be different bands."""
    matches = _spelt_as(name, header)
    if len(matches) > 1:
        places = " and ".join(str(i + 1) for i in matches)
        raise ValueError(f"The name {name!r} fits columns {places}. Rename one of them.")
    return matches[0] if matches else None


def find_nested(name: str, header: Sequence[str]) -> tuple[int, str] | None:
    """The position of the column that holds `lc.mjd`, and the field left to look up in it."""
    parts = name.split(".")
    for length in range(len(parts), 0, -1):
        position = find(".".join(parts[:length]), header)
        if position is not None:
            return position, ".".join(parts[length:])
    return None


def _spelt_as(name: str, header: Sequence[str]) -> list[int]:
    exact = [i for i, column in enumerate(header) if column == name]
    return exact or [i for i, column in enumerate(header) if fold(column) == fold(name)]


def _is_in(name: str, header: Sequence[str]) -> bool:
    """Whether a name that looks like a pattern or a list, as `M*` does, is a column or a field."""
    return bool(_spelt_as(name, header) or _spelt_as(name.partition(".")[0], header))


def _parts(names: Iterable[str], header: Sequence[str]) -> list[str]:
    """The names, where one that is no column's may be several between commas."""
    lists = (
        [n] if _spelt_as(n, header) else next(csv.reader([n], skipinitialspace=True), [])
        for n in names
    )
    return [name for each in lists for name in each]


def _matching(names: Iterable[str], header: Sequence[str], taken: Container[int] = ()) -> list[int]:
    """The positions of all the columns that have one of these names, or fit it as a pattern."""
    found = []
    for name in _parts(names, header):
        fitting = (i for i, column in enumerate(header) if fnmatchcase(fold(column), fold(name)))
        found += _spelt_as(name, header) or [i for i in fitting if i not in taken]
    return list(dict.fromkeys(found))


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text.strip()) is not None


def is_x(text: str) -> bool:
    """Whether a cell of a header is a number, a percentage, a date or a duration."""
    number = text.replace("\N{MINUS SIGN}", "-").removesuffix("%")
    return is_number(number) or _TIME.fullmatch(text.strip()) is not None


def check_header(header: Sequence[str], others: Sequence[int]) -> None:
    """Raise unless each of the columns `others` is clearly a measurement or clearly a label."""
    measured = [i for i in others if is_x(header[i])]
    if sum(map(is_x, header)) < 2:
        raise ValueError(
            "In a wide table the header gives x, but it has fewer than two numbers: "
            + ", ".join(header[:20])
        )
    for i in sorted(set(others) - set(measured)):
        among_numbers = measured and measured[0] < i < measured[-1]
        if among_numbers or _LOOSE_NUMBER.search(header[i]):
            raise ValueError(
                f"In a wide table the header gives x, but {header[i]!r} is not a number. "
                "Give every column its own x, replicates too, or name it in `by` if it is a label."
            )
    if _numbered_repeats([header[i] for i in measured]):
        raise ValueError(
            "The header looks like repeats that pandas has numbered (10, 10.1, 10.2). "
            "Fit the original file, or list the columns in y and their numbers in x."
        )


def _numbered_repeats(names: list[str]) -> bool:
    originals = [name for name in names if "." not in name]
    repeats = len(names) // max(len(originals), 1)
    numbered = {f"{name}.{k}" for name in originals for k in range(1, repeats)}
    return len(originals) > 1 and 1 < repeats < 10 and numbered | {*originals} == {*names}
