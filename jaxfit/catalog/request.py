"""What a call asks of a table, as distinct from what it asks of the fit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from jaxfit.catalog.condition import Condition, parse_where
from jaxfit.catalog.names import find_nested, fold
from jaxfit.catalog.wide import check_header, is_x
from jaxfit.status import unknown

PER_POINT = ("sigma", "x_sigma", "xy_corr", "trials", "offset")
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "--")


@dataclass(frozen=True)
class Reading:
    """How to read a file, where it cannot say so itself."""

    sheet: str | int | None = None
    delimiter: str | None = None
    encoding: str = "utf-8"
    decimal_comma: bool | None = None
    missing: Sequence[str] = ()

    @classmethod
    def take(cls, options: dict[str, Any]) -> "Reading":
        """Move the options that belong here out of `options`."""
        given = {f.name: options.pop(f.name) for f in fields(cls) if f.name in options}
        given["missing"] = as_names(given.get("missing"))
        return cls(**given)

    def is_missing(self, cell: str) -> bool:
        return fold(cell) in map(fold, (*MISSING, *self.missing))


@dataclass(frozen=True)
class Request:
    """The columns to read, and their parts in the fit."""

    x: tuple[str, ...] = ()
    """One column for each predictor."""
    per_point: dict[str, str | tuple[str, ...]] = field(default_factory=dict)
    """The columns of `y`, `sigma` and the like. A wide table has several for each."""
    listed_x: tuple[float, ...] = ()
    """In a wide table, the x of each column of `y`."""
    wide: bool = False
    """Whether the header gives x, and so says which columns are `y`."""
    by: tuple[str, ...] = ()
    per_curve: tuple[str, ...] = ()
    """Columns that give starts, bounds and fixed values."""
    share_within: tuple[str, ...] | None = None
    """The columns that define the groups of a global fit; None if nothing is shared."""
    where: str | None = None
    reading: Reading = Reading()

    @cached_property
    def conditions(self) -> list[Condition]:
        return [] if self.where is None else parse_where(self.where)

    @cached_property
    def filtered(self) -> list[str]:
        return [name for condition in self.conditions for name in condition.names]

    @cached_property
    def roles(self) -> dict[str, str | tuple[str, ...]]:
        """The columns of numbers, by the names that they have in a batch."""
        predictors = {f"x{i}": name for i, name in enumerate(self.x)}
        values = {f"value{i}": name for i, name in enumerate(self.per_curve)}
        return {**predictors, **self.per_point, **values}

    @cached_property
    def assigned(self) -> list[str]:
        """The columns that the call gives a part in the fit."""
        return [*self.by, *(name for names in self.roles.values() for name in as_names(names))]

    @cached_property
    def names(self) -> list[str]:
        """Every column that the call names."""
        return list(dict.fromkeys([*self.assigned, *self.filtered]))

    def measured_in(self, header: Sequence[str]) -> list[int]:
        """The positions of the columns of y."""
        names = {*map(fold, as_names(self.per_point.get("y")))}
        return [
            i for i, name in enumerate(header) if fold(name) in names or (self.wide and is_x(name))
        ]

    def numbers_in(self, header: Sequence[str]) -> list[int]:
        """The positions of the columns that the fit takes as numbers."""
        names = {fold(name) for names in self.roles.values() for name in as_names(names)}
        named = [i for i, name in enumerate(header) if fold(name) in names]
        return sorted({*named, *self.measured_in(header)})

    def pick(self, header: Sequence[str], in_path: Sequence[str] = ()) -> list[int]:
        """The positions of the columns to read, in an order that is the same for every file.

        `in_path` are further columns, which come from the file's path.
        """
        found = {name: find_nested(name, header) for name in self.names}
        if absent := [n for n in self.names if not found[n] and not find_nested(n, in_path)]:
            first, *rest = sorted(absent, key=lambda name: name in self.by)
            hint = f" Nor is there {' or '.join(map(repr, rest))}." if rest else ""
            hint += " In a filter, text goes in single quotes." * (first in self.filtered)
            if sum(map(is_x, header)) > len(header) / 2:
                hint += " If there is no header, use col1, col2, ...; if it holds x, set wide."
            raise ValueError(f"{unknown('column', first, [*header, *in_path])}{hint}")
        positions = [position for position, _ in filter(None, found.values())]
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
