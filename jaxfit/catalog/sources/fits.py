"""A table in a FITS file, with its null values masked."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from jaxfit.catalog.names import fold
from jaxfit.catalog.request import Request
from jaxfit.status import require, unknown

_JD_OF_MJD_ZERO = 2400000.5


def load(path: Path, request: Request) -> Any:
    """An astropy table. `Table.read` alone misses TNULL in scaled columns and ASCII tables."""
    fits, tables = require("astropy.io.fits", "astro"), require("astropy.table", "astro")
    with fits.open(path, character_as_bytes=True) as hdus:
        found = {
            i: h for i, h in enumerate(hdus) if isinstance(h, fits.TableHDU | fits.BinTableHDU)
        }
        hdu = _choose(found, path, request)
        nulls = _text_nulls if isinstance(hdu, fits.TableHDU) else _binary_nulls
        masks = {column.name: nulls(hdu.data, column) for column in hdu.columns}
        for column in hdu.columns:
            column.null = None
        table = tables.Table.read(
            hdu, format="fits", mask_invalid=False, unit_parse_strict="silent"
        )
    for name, mask in masks.items():
        if mask is not None and name in table.colnames and mask.any():
            column = tables.MaskedColumn(table[name], mask=mask, copy=False)
            table.replace_column(name, column, copy=False)
    for column in hdu.columns:
        if str(column.format) == "2D" and column.coord_type and table[column.name].ndim == 2:
            # A time in two parts, for precision. astropy writes a `Time` so, as a Julian date.
            whole, part = np.asarray(table[column.name]).T
            origin = _JD_OF_MJD_ZERO if hdu.header.get("JDREF") == 0 else 0
            table[column.name] = tables.Column(whole - origin + part, unit=column.coord_unit)
    return table


def _choose(hdus: dict[int, Any], path: Path, request: Request) -> Any:
    """The extension that was asked for, or else the first with the most requested columns."""
    if not hdus:
        raise ValueError("it holds no table.")
    if (sheet := request.reading.sheet) is not None:
        for index, hdu in hdus.items():
            if fold(str(sheet)) in (str(index), fold(hdu.name)):
                return hdu
        raise unknown("extension", sheet, [hdu.name or str(i) for i, hdu in hdus.items()])
    wanted = {*map(fold, request.names)}
    matches = {i: len(wanted & {*map(fold, hdu.columns.names)}) for i, hdu in hdus.items()}
    first, *others = (i for i in hdus if matches[i] == max(matches.values()))
    if others:
        warnings.warn(
            f"{path.name} has several tables with these columns. Only extension {first} is read; "
            "choose another with `sheet`.",
            stacklevel=2,
        )
    return hdus[first]


def _text_nulls(data: Any, column: Any) -> np.ndarray:
    """astropy reads an integer that is blank or null as 0."""
    cells = np.strings.strip(data.view(np.ndarray)[column.name])
    data[column.name]  # it is parsed now, and kept, while its TNULL is still there
    return (cells == b"") | (cells == str(column.null or "").strip().encode())


def _binary_nulls(data: Any, column: Any) -> np.ndarray | None:
    """TNULL is the value as it is stored, before TSCAL and TZERO."""
    if column.null is None:
        return None
    values = data[column.name]
    if values.dtype == object:  # arrays of varying length have no mask
        for row, cell in enumerate(values):
            np.ndarray.__setitem__(values, row, np.ma.masked_equal(cell, column.null))
        return None
    nulls = data.view(np.ndarray)[column.name].reshape(values.shape) == column.null
    # For unsigned integers, astropy writes the value after TZERO instead.
    return nulls | (values == column.null) if values.dtype.kind == "u" else nulls
