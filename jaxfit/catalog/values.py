"""A column's values as the numbers that are fitted: marks left out, and units converted."""

import numpy as np

from jaxfit.catalog import units
from jaxfit.catalog.columns import Column
from jaxfit.catalog.database import literal
from jaxfit.catalog.request import Reading
from jaxfit.catalog.sources.base import ROW_BITS
from jaxfit.catalog.wide import is_number
from jaxfit.data.units import MJD_OF_1970

_FLOAT32_DIGITS = 9
_NOT_NUMBERS = ("uuid", "map", "union")


def as_number(value: str, type: str, column: Column, reading: Reading) -> str:
    """SQL for a value of some type as a double. A date is its MJD, and a duration its seconds."""
    if type in _NOT_NUMBERS:
        raise ValueError(f"Column {column.names[0]!r} is of type {type}. Convert it to numbers.")
    if is_date(type):
        return f"(epoch({value}) / {units.SECONDS['d']} + {MJD_OF_1970})"
    if _is_duration(type):
        return f"epoch({value})"
    return f"{unmarked(value, type, reading)}::DOUBLE"


def unmarked(number: str, type: str, reading: Reading) -> str:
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


def is_duration(column: Column, type: str) -> bool:
    return _is_duration(type) or (_first_unit(column) or "").startswith(units.DURATION)


def unit_of(column: Column, type: str) -> str | None:
    """The unit in which a column is fitted, unless it must take another's."""
    return "d" if is_date(type) else "s" if is_duration(column, type) else _first_unit(column)


def converted(number: str, column: Column, type: str, target: str | None, beside: str) -> str:
    """SQL for `as_number` in the unit `target`, which is that of the column `beside`."""
    given = column.units
    if is_date(type) or _is_duration(type) or not given:
        given = ((unit_of(column, type),),)
    factors = []
    for name, files in zip(column.names, given, strict=False):
        known = {unit: units.factor(unit, target, _pair(name, beside)) for unit in {*files}}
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


def _first_unit(column: Column) -> str | None:
    return next((unit for files in column.units for unit in files if unit), None)
