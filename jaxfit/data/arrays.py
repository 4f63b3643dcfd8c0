"""Anything array-like, as a NumPy array or a Ragged, with NaN for what is missing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
lazy import pandas as pd
lazy import pyarrow.compute as pc

from jaxfit._backend import devices
from jaxfit.data.units import convert, split

TEXT_ADVICE = "A predictor may be text if the model compares it with text, as in band == 'g'."


@dataclass(frozen=True)
class Ragged:
    """One value per point for many curves: curve ``i`` is ``values[offsets[i]:offsets[i + 1]]``.

    It stands wherever a list of 1-D arrays does, and costs no Python object per curve.
    """

    values: np.ndarray
    """``(all points,)``: the curves end to end."""
    offsets: np.ndarray
    """``(curves + 1,)``: where each curve begins, and then where the last one ends."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        return self.values[self.offsets[index] : self.offsets[index + 1]]


def numeric(name: str, value: Any) -> Any:
    """``value`` as real numbers. Arrays keep their type and memory; chunks are converted later."""
    if type(value) is np.ndarray and value.dtype.kind in "fiub":
        return value
    numbers = measure(name, value)[0]
    if is_complex(numbers):
        raise TypeError(f"{name} must hold real numbers, but it has imaginary parts.")
    return numbers


def measure(name: str, value: Any) -> tuple[Any, Any]:
    """``value`` as real or complex numbers, and the unit that they are in or None."""
    if type(value) is np.ndarray and value.dtype.kind in "fiubc":
        return value, None
    if isinstance(value, list | tuple) and has_rows(value):
        return _from_rows(name, value)
    if isinstance(value, list | tuple | float | int):
        return measure(name, np.asarray(value))
    if isinstance(value, Ragged):
        values, unit = measure(name, value.values)
        return Ragged(values, np.asarray(value.offsets, np.int64)), unit
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is being traced. Under jit, vmap or grad, use jaxfit.solve.")
    if isinstance(value, jax.Array) and any(map(devices.is_accelerator, value.devices())):
        return value, None
    if is_arrow_lists(value):
        return _from_arrow_lists(name, value)
    array, unit = split(name, value)
    if array.dtype == object and array.ndim == 1 and has_rows(array):
        return _from_rows(name, array)
    if array.dtype == object:
        array = _from_objects(name, array)
    if array.dtype.kind not in "fiubc":
        raise _not_numbers(name, f", but its type is {array.dtype}")
    return array, unit


def measured(name: str, value: Any, conversion: Callable, *target: Any) -> Any:
    """``value`` as numbers, after one of the conversions of ``data.units``."""
    numbers, unit = measure(name, value)
    return numbers if unit is None else each(lambda a: conversion(name, a, unit, *target), numbers)


def each(function: Callable, numbers: Any) -> Any:
    """Apply an elementwise function to an array or a Ragged."""
    if isinstance(numbers, Ragged):
        return Ragged(function(numbers.values), numbers.offsets)
    return function(numbers)


def is_complex(numbers: Any) -> bool:
    return (numbers.values if isinstance(numbers, Ragged) else numbers).dtype.kind == "c"


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The indices ``starts[i] + arange(lengths[i])``, end to end."""
    return np.repeat(starts - offsets_of(lengths)[:-1], lengths) + np.arange(lengths.sum())


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def reduce_runs(
    operation: np.ufunc, values: np.ndarray, offsets: np.ndarray, empty: float
) -> np.ndarray:
    """Each curve's flat values reduced to one, which is ``empty`` where it has none."""
    found, filled = np.full(len(offsets) - 1, empty, float), offsets[1:] > offsets[:-1]
    found[filled] = operation.reduceat(values, offsets[:-1][filled], dtype=float)
    return found


def group_sums(groups: np.ndarray | None, values: np.ndarray) -> np.ndarray:
    """For each curve, the sum over its group, without NaNs. With no groups, its own value."""
    return values if groups is None else np.bincount(groups, np.nan_to_num(values))[groups]


def is_arrow_lists(value: Any) -> bool:
    return hasattr(getattr(value, "type", None), "value_field") and hasattr(value, "filter")


def has_rows(items: Any) -> bool:
    """Whether the items must be read one by one, as they are arrays or have units of their own."""
    examples = dict(zip(map(type, items), items, strict=True))
    others = (item for item in examples.values() if not isinstance(item, str | bytes))
    return any(hasattr(item, "__len__") or hasattr(item, "as_py") for item in others)


def _from_rows(name: str, rows: Any) -> tuple[Any, Any]:
    unit = None
    if set(map(type, rows)) != {np.ndarray}:
        pairs = [None if row is None else measure(name, row) for row in rows]
        unit = next((pair[1] for pair in pairs if pair and pair[1] is not None), None)
        if any(isinstance(pair[0], Ragged) for pair in pairs if pair):
            raise ValueError(
                f"{name} has lists of lists that differ in length: give one list of curves."
            )
        single = all(pair[0].ndim == 0 for pair in pairs if pair)
        blank = np.array(np.nan if single else [])
        rows = [convert(f"Part of {name}", *pair, unit) if pair else blank for pair in pairs]
        if single:
            return np.array(rows), unit
    try:
        if rows[0].ndim == 0:
            return measure(name, np.array(list(rows)))
        lengths, values = np.fromiter(map(len, rows), int, len(rows)), np.concatenate(list(rows))
    except TypeError, ValueError:
        raise ValueError(
            f"{name} must be an array, or a list of 1-D arrays with one for each curve."
        ) from None
    values, clock = measure(name, values)
    unit = clock if unit is None else unit
    if (lengths == lengths[0]).all():
        return values.reshape(len(rows), *rows[0].shape), unit
    return Ragged(values, offsets_of(lengths)), unit


def _from_arrow_lists(name: str, lists: Any) -> tuple[Ragged, Any]:
    lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
    values, unit = measure(name, np.asarray(pc.list_flatten(lists)))
    return Ragged(values, offsets_of(lengths)), unit


def _from_objects(name: str, array: np.ndarray) -> np.ndarray:
    array = np.where(pd.isna(array), np.nan, array)
    imaginary = any(
        issubclass(kind, complex | np.complexfloating) for kind in {*map(type, array.flat)}
    )
    try:
        return array.astype(complex if imaginary else float)
    except (TypeError, ValueError) as error:
        raise _not_numbers(name, f": {error}") from error


def _not_numbers(name: str, reason: str) -> TypeError:
    advice = f" {TEXT_ADVICE}" * (name == "x")
    return TypeError(f"{name} must hold real numbers{reason}.{advice}")


def column_names(design: Any) -> tuple[str, ...]:
    """Those of a table, or of the first of a list of tables."""
    first = design[0] if isinstance(design, list | tuple) and design else design
    return tuple(map(str, _column_keys(first)))


def read_design(
    name: str, design: Any, names: tuple[str, ...], units: tuple | None = None
) -> tuple[Any, tuple]:
    """The numbers, with the columns in the order of ``names``, and their units."""
    if isinstance(design, list | tuple) and column_names(design):
        first, units = read_design(name, design[0], names, units)
        rest = (read_design(name, table, names, units)[0] for table in design[1:])
        return measure(name, [first, *rest])[0], units
    keys = [] if isinstance(design, Ragged) else _column_keys(design)
    if not keys or len(set(keys)) < len(keys):
        numbers, unit = measure(name, design)
        if units is None or unit is None:
            return numbers, units or (unit,)
        factors = np.array([convert(name, 1.0, unit, target) for target in units])
        return each(lambda array: array * factors, numbers), units

    by_name = {str(key): key for key in keys}
    if names and by_name.keys() >= {*names}:
        keys = [by_name[wanted] for wanted in names]
    elif any(key in names and key != wanted for key, wanted in zip(by_name, names, strict=False)):
        raise ValueError(f"{name} needs the columns {', '.join(names)}, not {', '.join(by_name)}.")
    columns = [measure(f"{name}'s column {key!r}", design[key]) for key in keys]
    units = units or tuple(unit for _, unit in columns)
    targets = units if len(units) == len(keys) else units[:1] * len(keys)
    numbers = [
        convert(f"{name}'s column {key!r}", *column, target)
        for key, column, target in zip(keys, columns, targets, strict=True)
    ]
    return np.column_stack(numbers), units


def _column_keys(table: Any) -> list[Any]:
    return list(getattr(table, "column_names", getattr(table, "columns", ())))
