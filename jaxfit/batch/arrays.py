"""Anything array-like, as a NumPy array or a Ragged, with NaN for what is missing."""

from typing import Any

import jax
import numpy as np

from jaxfit.ragged import Ragged


def numeric(name: str, value: Any) -> Any:
    """``value`` as real numbers. Arrays keep their type and memory; chunks are converted later."""
    if type(value) is np.ndarray and value.dtype.kind in "fiub":
        return value
    if isinstance(value, Ragged):
        return Ragged(numeric(name, value.values), np.asarray(value.offsets, np.int64))
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is being traced. Under jit, vmap or grad, use jaxfit.solve.")
    if isinstance(value, jax.Array) and is_on_accelerator(value):
        return value
    if hasattr(getattr(value, "type", None), "value_type") and hasattr(value, "filter"):
        return _from_arrow_lists(name, value)
    if hasattr(value, "filled") and hasattr(value, "mask"):  # numpy.ma, and astropy's masked arrays
        plain = numeric(name, np.asarray(getattr(value, "unmasked", value)))
        return np.where(value.mask, np.nan, plain)
    if not isinstance(value, list | tuple):
        value = np.asarray(value)
    nested = isinstance(value, list | tuple) or (value.dtype == object and value.ndim == 1)
    if nested and len(value) and np.ndim(value[0]) > 0:
        return _from_rows(name, value)
    array = np.asarray(value)
    if array.dtype == object:
        return _from_objects(name, array)
    if array.dtype.kind not in "fiub":
        advice = " Give times as numbers, such as days." if array.dtype.kind in "mM" else ""
        raise TypeError(f"{name} must hold real numbers, but its type is {array.dtype}.{advice}")
    return array


def is_on_accelerator(array: jax.Array) -> bool:
    return any(device.platform != "cpu" for device in array.devices())


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The indices ``starts[i] + arange(lengths[i])``, end to end."""
    return np.repeat(starts - offsets_of(lengths)[:-1], lengths) + np.arange(lengths.sum())


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def _from_rows(name: str, rows: Any) -> Any:
    if set(map(type, rows)) != {np.ndarray}:
        rows = [numeric(name, [] if row is None else row) for row in rows]
        if Ragged in set(map(type, rows)):
            raise ValueError(
                f"{name} has lists of lists that differ in length: give one list of curves."
            )
    try:
        lengths, values = np.fromiter(map(len, rows), int, len(rows)), np.concatenate(list(rows))
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} must be an array, or a list of 1-D arrays with one for each curve."
        ) from None
    if (lengths == lengths[0]).all():
        return numeric(name, values.reshape(len(rows), *rows[0].shape))
    return Ragged(numeric(name, values), offsets_of(lengths))


def _from_arrow_lists(name: str, lists: Any) -> Ragged:
    import pyarrow.compute as pc

    lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
    return Ragged(numeric(name, np.asarray(pc.list_flatten(lists))), offsets_of(lengths))


def _from_objects(name: str, array: np.ndarray) -> np.ndarray:
    import pandas as pd

    try:
        return np.where(pd.isna(array), np.nan, array).astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold real numbers: {error}") from error
