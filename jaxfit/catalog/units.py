"""The units of columns, which are converted wherever two columns must agree."""

import re
import warnings
from typing import Any

import pyarrow as pa

from jaxfit.status import require

SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
DURATION = "duration in "
"""Before a unit, it marks a column of durations that is stored as numbers."""
ERRORS = {"sigma": "y", "x_sigma": "x0"}
"""The roles that take the unit of another."""
_MOLAR = re.compile("^([mµμunpf]?)M$")  # which astropy lacks
_TIME_FORMATS = {"jd": "d", "mjd": "d", "plot_date": "d", "jyear": "yr", "byear": "yr"}


def unit_of(column: Any) -> str | None:
    """The unit of an astropy column, once it has been turned into numbers."""
    if is_time_delta(column):
        return f"{DURATION}s"
    if hasattr(column, "jd1"):  # a Time, in its own format where that is a number
        form = column.format if column.value.dtype.kind == "f" else "mjd"
        return _TIME_FORMATS.get(form.replace("decimalyear", "jyear"), "s")
    unit = getattr(column, "unit", None)
    return str(unit) or None if hasattr(unit, "is_equivalent") else None


def is_time_delta(column: Any) -> bool:
    return hasattr(column, "jd1") and "sec" in column.FORMATS


def duration_units(name: str, type: pa.DataType) -> dict[str, str]:
    """The durations in a column, by their dotted names. Parquet keeps them as bare integers."""
    if pa.types.is_duration(type):
        return {name: f"{DURATION}{type.unit}"}
    if pa.types.is_struct(type):
        return {k: v for f in type for k, v in duration_units(f"{name}.{f.name}", f.type).items()}
    return (
        duration_units(name, type.value_type)
        if pa.types.is_nested(type) and hasattr(type, "value_type")
        else {}
    )


def factor(unit: str | None, target: str | None, what: str) -> float:
    """What converts a difference in one unit to another. `what` names the two columns."""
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
    return float(one - zero)
