"""Values that carry a unit: astropy's quantities, dates and durations.

The numbers of x and y are fitted in the units that they came in, and every other argument is
converted to suit them. Neither astropy nor pandas is imported unless a value already is theirs.
"""

import sys
from dataclasses import dataclass
from datetime import date, timedelta
from datetime import time as time_of_day
from functools import lru_cache
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd
lazy from astropy import units
lazy from astropy.time import Time

MJD_OF_1970 = 40587
_DAY = 86400  # seconds


@dataclass(frozen=True)
class Clock:
    """The unit of dates, as Modified Julian Days on a time scale, or of durations, as seconds."""

    scale: str | None = None

    @property
    def seconds(self) -> int:
        return _DAY if self.scale else 1

    def __str__(self) -> str:
        return "dates" if self.scale else "durations"


DATES, DURATIONS = Clock("utc"), Clock()

PURE = ""  # the unit of a pure number, as astropy spells it

Powers = tuple[int, int]  # of x's unit and y's

X, Y, ONE = (1, 0), (0, 1), (0, 0)


def split(name: str, value: Any) -> tuple[Any, Any]:
    """An array or a scalar as its bare values, with NaN where masked, and its unit or None."""
    time = sys.modules.get("astropy.time")
    if time and isinstance(value, time.TimeDelta):
        return split(name, value.sec)[0], DURATIONS
    if time and isinstance(value, time.Time):
        return split(name, value.mjd)[0], Clock(value.scale)
    # The type is asked, since a DataFrame has an attribute for each of its columns.
    if hasattr(type(value), "variable"):  # xarray may wrap a Quantity
        value = value.data
    if hasattr(type(value), "as_py"):  # an Arrow scalar
        value = value.as_py()
    unit = unit_of(value)
    if hasattr(type(value), "filled") and hasattr(value, "mask"):  # numpy.ma, and astropy's masks
        bare, clock = split(name, np.asarray(getattr(value, "unmasked", value)))
        bare = bare if bare.dtype.kind in "SUV" else np.where(value.mask, np.nan, bare)
        return bare, clock if unit is None else unit
    zoned = getattr(getattr(value, "dtype", None), "tz", None)
    array = np.asarray(value, value.dtype.base if zoned else None)
    if array.dtype == object:
        array = _from_objects(name, array)
    if array.dtype.kind == "M":
        days = (array - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
        return np.asarray(days + MJD_OF_1970), DATES
    if array.dtype.kind == "m":
        if np.datetime_data(array.dtype)[0] in ("Y", "M"):
            raise TypeError(f"{name} is in months or years, whose lengths vary. Give it in days.")
        return np.asarray(array / np.timedelta64(1, "s")), DURATIONS
    return array, unit


def _from_objects(name: str, array: np.ndarray) -> np.ndarray:
    """Python's and pandas' dates and durations as NumPy's. Other objects are left as they are."""
    known = ~np.asarray(pd.isna(array))
    values = array[known]
    kinds = set(map(type, values))

    def all_are(wanted: Any) -> bool:
        return bool(kinds) and all(issubclass(kind, wanted) for kind in kinds)

    times: Any
    if all_are(date | np.datetime64):
        times = pd.to_datetime(values, utc=True).tz_localize(None)
    elif all_are(pd.Period):
        times = pd.PeriodIndex(values).to_timestamp()
    elif all_are(timedelta | np.timedelta64):
        times = pd.to_timedelta(values)
    elif all_are(time_of_day):  # as plate readers give the time elapsed
        times = pd.to_timedelta(list(map(str, values)))
    elif kinds & {np.datetime64, np.timedelta64}:  # which would pass for counts of their ticks
        raise TypeError(f"{name} mixes dates or durations with other values.")
    else:
        return array
    found = np.full(array.shape, "NaT", times.dtype)
    found[known] = times
    return found


def are_dates(unit: Any) -> bool:
    return isinstance(unit, Clock) and unit.scale is not None


def convert(name: str, numbers: Any, unit: Any, target: Any) -> Any:
    """Values on the axis that is measured in ``target``. Where either is None, they stay."""
    if unit is None or target is None or unit == target:
        return numbers
    if are_dates(unit) and are_dates(target):
        times = Time(np.ma.masked_invalid(numbers), format="mjd", scale=unit.scale)
        return split(name, getattr(times, target.scale))[0]
    if are_dates(target):
        raise _mismatch(name, unit, target)
    return convert_difference(name, numbers, unit, target)


def convert_difference(name: str, numbers: Any, unit: Any, target: Any, power: int = 1) -> Any:
    """Errors or widths along the axis that is measured in ``target``, or their squares."""
    if are_dates(unit):
        raise ValueError(f"{name} holds dates, where a duration or a number in a unit is needed.")
    if unit == DURATIONS and target is None:
        raise ValueError(
            f"{name} is a duration, but the data are plain numbers in an unknown unit. Give it as "
            "a number in that unit."
        )
    if unit is None or target is None or (unit == target and power == 1):
        return numbers
    if isinstance(unit, Clock) and isinstance(target, Clock):
        return numbers / target.seconds
    # A magnitude on a zero point, such as ABmag, is a level and not a difference.
    level = hasattr(unit, "function_unit") and unit.physical_unit != PURE
    try:
        # No equivalencies: those that the user has enabled, such as spectral(), are not linear.
        factor = _step(unit).to(_step(target) ** power, equivalencies=None)
    except TypeError, ValueError:
        factor = 0
    if level or not factor > 0:
        raise _mismatch(name, unit, target if power == 1 else _step(target) ** power)
    return numbers if factor == 1 else numbers * np.float64(factor)


def check_alike(values: dict[str, Any]) -> None:
    """Refuse values of one dimension in several units, where nothing says which is wanted."""
    units = {name: unit for name, value in values.items() if (unit := unit_of(value)) is not None}
    for (name, unit), (other, second) in combinations(units.items(), 2):
        if unit != second and _alike(unit, second) and _step(unit) != _step(second):
            raise ValueError(
                f"{name} is in the unit {_spelt(unit)} and {other} in {_spelt(second)}, but the "
                "function sees only their numbers. Give them in one unit, or as plain arrays."
            )


def unit_of(value: Any) -> Any:
    unit = getattr(value, "unit", None)
    return unit if hasattr(unit, "is_equivalent") else None


def _convert_either(name: str, numbers: Any, unit: Any, target: Any) -> Any:
    return (convert if are_dates(unit) else convert_difference)(name, numbers, unit, target)


def _convert_count(name: str, numbers: Any, unit: Any, target: Any) -> Any:
    return convert_difference(name, numbers, unit, PURE if _alike(unit, PURE) else target)


class Units(NamedTuple):
    """Those of the data. None stands for plain numbers."""

    x: tuple[Any, ...] = (None,)  # for each predictor, or each column of a design
    y: Any = None

    def conversion(self, name: str, link: str | None = None) -> tuple:
        """For an argument with a value per point: the function that converts it, and to what."""
        match name:
            case "sigma":
                return convert_difference, self.y
            case "x_sigma":
                return convert_difference, self.x[0]
            case "y_cov":
                return convert_difference, self.y, 2
            case "offset" if link in (None, "identity"):
                return _convert_either, self.y
            case "trials":
                return _convert_count, self.y
        return convert_difference, PURE

    def of_parameter(self, name: str, numbers: Any, unit: Any, powers: Powers | None) -> Any:
        """A parameter's values as the model needs them, given its dimension if that is known."""
        if unit is None:
            return numbers
        axes = [*self.x, self.y] if powers is None else [self._product(powers)]
        if are_dates(unit):
            plain = None in (self.x if powers is None else axes)
            target = next(filter(are_dates, axes), None if plain else axes[0])
            return convert(name, numbers, unit, target)
        if powers is not None:
            return convert_difference(name, numbers, unit, axes[0])
        if unit == DURATIONS:
            target = next((axis for axis in axes if _measures_time(axis)), None)
            return convert_difference(name, numbers, unit, target)
        # A distance in parsecs beside wavelengths in microns must stay in parsecs, and a line's
        # centre in nanometres must not. Only the days or seconds of times leave no such doubt.
        target = _implied_unit(self, unit)
        timed = any(isinstance(axis, Clock) for axis in self.x)
        timed = timed and _implied_unit(self._replace(x=(None,)), unit) is None
        if target is not None and target != unit and not timed:
            raise ValueError(
                f"{name} is in the unit {_spelt(unit)}, where those of x and y imply "
                f"{_spelt(target)}, and it is unclear which the model expects. Give it in the "
                "latter, or as a plain number."
            )
        return convert_difference(name, numbers, unit, target)

    def leaves_open(self, unit: Any, powers: Powers | None) -> bool:
        """Whether a parameter's value in this unit has nothing to be converted to."""
        if isinstance(unit, Clock):
            return False
        return (self._product(powers) if powers else _implied_unit(self, unit)) is None

    def _product(self, powers: Powers, predictor: int = 0) -> Any:
        factors = [
            pair for pair in zip((self.x[predictor], self.y), powers, strict=True) if pair[1]
        ]
        if any(unit is None for unit, _ in factors):
            return None
        if powers in (X, Y):
            return factors[0][0]
        found = PURE
        for unit, power in factors:
            found = _step(found) * _step(unit) ** power
        return found


@lru_cache(maxsize=256)
def _implied_unit(units: Units, unit: Any) -> Any:
    """The product of powers of x's unit and y's that has this unit's dimension, if there is one."""
    choices = product((0, 1, -1, 2, -2), (0, 1, -1), range(len(units.x)))
    made = (units._product((a, b), predictor) for a, b, predictor in choices)
    alike = [each for each in made if each is not None and _alike(unit, each)]
    return unit if unit in alike else next(iter(alike), None)


def _step(unit: Any) -> Any:
    """The astropy unit of a difference between two values."""
    if isinstance(unit, Clock):
        return units.day if unit.scale else units.s
    return units.Unit(getattr(unit, "function_unit", unit))


def _alike(unit: Any, other: Any) -> bool:
    return unit == other or _step(unit).is_equivalent(_step(other), equivalencies=None)


def _measures_time(unit: Any) -> bool:
    return unit is not None and (isinstance(unit, Clock) or _alike(unit, DURATIONS))


def _spelt(unit: Any) -> str:
    return repr(str(unit) or "dimensionless")


def _mismatch(name: str, unit: Any, target: Any) -> ValueError:
    return ValueError(
        f"{name} is in the unit {_spelt(unit)}, which does not convert to {_spelt(target)}, the "
        "unit that it needs here."
    )
