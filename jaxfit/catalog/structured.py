"""Readers of tables whose columns have types: in memory, Parquet, FITS, ECSV and IPAC."""

import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
lazy from astropy.table import Table

from jaxfit.catalog.columns import DURATION
from jaxfit.catalog.database import Database
from jaxfit.catalog.selection import Selection, fold
from jaxfit.catalog.sources import (
    Files,
    Picker,
    Rows,
    numbered,
    parquet_scan,
    position_sql,
    snana_pair,
    stage,
)
from jaxfit.data.arrays import spans
from jaxfit.data.units import unit_of
from jaxfit.status import require, unknown

_COARSE = {"M": (*"YMWhm",), "m": (*"WDhm",)}  # NumPy's units of time that Arrow lacks
_ASTROPY_KEY = b"table_meta_yaml"
_CHUNK_BYTES = 1 << 27
_OPTIONS: dict[str, dict[str, Any]] = {
    "ecsv": {"format": "ascii.ecsv"},
    # By default, a sign or digit that stands under a bar of the header would be cut off.
    "ipac": {
        "format": "ascii.ipac",
        "definition": "right",
        "guess": False,
        "fill_values": [("null", "0")],
    },
}

_JD_OF_MJD_ZERO = 2400000.5
_TIME_UNITS = {  # of astropy's numeric formats of time. The others count seconds.
    **dict.fromkeys(["jd", "mjd", "plot_date"], "d"),
    **dict.fromkeys(["jyear", "byear", "decimalyear"], "yr"),
    "sec": f"{DURATION}s",
}


def pick_columns(table: Any, selection: Selection) -> pa.Table:
    """The requested columns in Arrow's form, with their units as the table's metadata."""
    header, column = _columns(table)
    picked, units = {}, {}
    labels = {*map(fold, [*selection.by, *selection.tested, *selection.labels.values()])}
    for i in selection.pick(header):
        given, is_label = column(i), fold(header[i]) in labels
        if str(getattr(given, "dtype", "")).startswith("period") and not is_label:
            given = given.array.to_timestamp()  # in Arrow, a pandas Period is only a count
        values = _to_arrow(given)
        if unit := _astropy_unit(given):
            units[header[i]] = unit
        if values.type == pa.string_view():  # Polars' text, which few of Arrow's functions take
            values = values.cast(pa.large_string())
        elif pa.types.is_duration(values.type) and not is_label:
            units |= _duration_units(header[i], values.type)
            values = values.cast(pa.int64())  # DuckDB would round it to microseconds
        picked[i] = values
    return pa.table([*picked.values()], names=[header[i] for i in picked], metadata=units)


def units_of(picked: pa.Table) -> dict[str, str]:
    return {name.decode(): unit.decode() for name, unit in (picked.schema.metadata or {}).items()}


def read_memory(database: Database, picked: pa.Table) -> Rows:
    database.connection.register("given", numbered(picked.columns))
    return Rows("FROM given", picked.column_names, units=[units_of(picked)])


def _columns(table: Any) -> tuple[list[str], Callable[[int], Any]]:
    """A table's names, and its columns by position: only those wanted are ever converted."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(table, pandas.DataFrame):
        levels = [name for name in table.index.names if name is not None and name not in table]
        columns = [*table.items(), *((n, table.index.get_level_values(n)) for n in levels)]
        return [str(name) for name, _ in columns], lambda i: columns[i][1]
    if isinstance(table, dict) or getattr(getattr(table, "dtype", None), "names", None):
        names = list(table if isinstance(table, dict) else table.dtype.names)
        return [str(name) for name in names], lambda i: table[names[i]]
    if hasattr(table, "__arrow_c_stream__"):
        arrow = table if isinstance(table, pa.Table) else pa.table(table)
        return arrow.column_names, arrow.column
    raise TypeError(
        "The table must be a path, a dict of columns, or a pandas, Polars, Arrow or astropy "
        f"table, not {type(table).__name__}. To fit arrays, call jaxfit.fit."
    )


def _to_arrow(column: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if form := _time_format(column):
        column = column.value if form == column.format else getattr(column, form)
    if isinstance(getattr(column, "dtype", None), np.dtype):
        mask = getattr(column, "mask", None)
        values = np.asarray(getattr(column, "unmasked", column))
        return _from_numpy(values, mask if isinstance(mask, np.ndarray) else None)
    return _from_objects(column)


def _from_numpy(values: np.ndarray, mask: np.ndarray | None) -> pa.Array:
    if values.ndim > 1:  # a vector in each cell
        cells = values.reshape(-1, *values.shape[2:])
        inner = _from_numpy(cells, None if mask is None else mask.reshape(cells.shape))
        return pa.LargeListArray.from_arrays(np.arange(len(values) + 1) * values.shape[1], inner)
    if values.dtype.kind == "O":
        if _holds_arrays(values) and any(map(np.ma.is_masked, values)):
            return pa.array([cell.tolist() for cell in values])
        return _from_objects(
            [_native(cell) for cell in values] if _holds_arrays(values) else values
        )
    if values.dtype.kind == "S":  # FITS pads its text with spaces
        return pa.array(np.strings.rstrip(values), mask=mask).cast(pa.string())
    if values.dtype.kind in "mM":
        mask = np.isnat(values) if mask is None else mask | np.isnat(values)
        if np.datetime_data(values.dtype)[0] in _COARSE[values.dtype.kind]:
            values = values.astype(f"{values.dtype.kind}8[s]")
    return pa.array(_native(values), mask=mask)


def _from_objects(column: Any) -> pa.Array:
    try:
        return pa.array(column, from_pandas=True)
    except pa.ArrowInvalid, pa.ArrowTypeError, OverflowError:
        # Numbers mixed with text are read as a file's cells are, which names the odd ones.
        return pa.array([None if cell is None else str(cell) for cell in column], pa.string())


def _holds_arrays(values: np.ndarray) -> bool:
    return len(values) > 0 and isinstance(values[0], np.ndarray)


def _native(values: Any) -> Any:
    """FITS is big-endian, which Arrow refuses."""
    if not isinstance(values, np.ndarray):
        return values
    return np.asarray(values).astype(values.dtype.newbyteorder("="), copy=False)


def _astropy_unit(column: Any) -> str | None:
    """The unit of an astropy column, once `_to_arrow` has turned it into numbers."""
    if form := _time_format(column):
        return _TIME_UNITS.get(form, "s")
    return str(unit) or None if (unit := unit_of(column)) is not None else None


def _time_format(column: Any) -> str | None:
    """The format in which an astropy time is read: its own, if that is a number."""
    if not hasattr(column, "jd1"):
        return None
    if "sec" in column.FORMATS:
        return "sec"
    return column.format if column.value.dtype.kind == "f" else "mjd"


def _duration_units(name: str, type: pa.DataType) -> dict[str, str]:
    """The durations in a column, by their dotted names. Parquet keeps them as bare integers."""
    if pa.types.is_duration(type):
        return {name: f"{DURATION}{type.unit}"}
    if pa.types.is_struct(type):
        return {k: v for f in type for k, v in _duration_units(f"{name}.{f.name}", f.type).items()}
    is_list = pa.types.is_nested(type) and hasattr(type, "value_type")
    return _duration_units(name, type.value_type) if is_list else {}


def read_parquet(database: Database, files: Files, selection: Selection) -> Rows:
    picker, scans = Picker(files, selection), []
    headers = [_parquet_header(picker, index) for index in range(len(files.paths))]
    # Only files of one header share a scan: DuckDB would pair other names by rules of its own.
    for (header, positions), run in groupby(range(len(headers)), headers.__getitem__):
        indices = list(run)
        aliases = ", ".join(f"in{position}" for position in range(len(header)))
        picked = ", ".join(f"in{p} AS c{i}" for i, p in enumerate(positions))
        paths = [files.paths[i] for i in indices]
        scans.append(f"""
            SELECT {position_sql(indices[0], "file_index", "file_row_number")} AS position, {picked}
            FROM {parquet_scan(paths)} AS files({aliases})""")
    return picker.source(" UNION ALL ".join(scans))


def _parquet_header(picker: Picker, index: int) -> tuple[list[str], list[int]]:
    """A file's header, and the positions picked from it."""
    path = picker.files.paths[index]
    try:
        with pq.ParquetFile(path) as file:
            schema = file.schema_arrow
    except pa.ArrowInvalid as error:
        name = picker.files.name(index)
        raise ValueError(f"{name} is not a whole Parquet file. {error}") from None
    units: dict[str, str | None] = {}
    if _ASTROPY_KEY in (schema.metadata or {}) and find_spec("astropy"):
        empty = Table.read(path, format="parquet", schema_only=True)
        units = {name: _astropy_unit(empty[name]) for name in empty.colnames}
    positions = picker.pick(index, schema.names)
    fields = [schema.field(i) for i in positions]
    for field in fields:
        units |= _duration_units(field.name, field.type)
    picker.note(index, units, [field.type for field in fields])
    return schema.names, positions


def read_astro(database: Database, files: Files, selection: Selection) -> Rows:
    files = replace(files, paths=list(dict.fromkeys(snana_pair(path)[0] for path in files.paths)))
    picker, staged = Picker(files, selection), []
    for index, path in enumerate(files.paths):
        tables = [_load(p, files.format, selection) for p in snana_pair(path)]
        units = {name: _astropy_unit(table[name]) for table in tables for name in table.colnames}
        chunks = _snana_chunks if len(tables) == 2 else _chunks
        row = 0
        for columns in chunks(picker, index, *tables):
            picker.note(index, units, [column.type for column in columns])
            staged.append(stage(database, columns, index, row))
            row += len(columns[0])
    return picker.source(staged)


def _load(path: Path, format: str, selection: Selection) -> Any:
    table = require("astropy.table", "astro").Table
    try:
        return (
            _load_fits(path, selection)
            if format == "fits"
            else table.read(path, **_OPTIONS[format])
        )
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise ValueError(f"{path.name} cannot be read as {format.upper()}: {error}") from None


def _chunks(picker: Picker, index: int, table: Any) -> Iterator[list[pa.Array]]:
    columns = [table.columns[i] for i in picker.pick(index, table.colnames)]
    step = max(_CHUNK_BYTES // table.dtype.itemsize, 1)
    for start in range(0, max(len(table), 1), step):
        yield [_to_arrow(column[start : start + step]) for column in columns]


def _snana_chunks(picker: Picker, index: int, head: Any, phot: Any) -> Iterator[list[pa.Array]]:
    """Each object's rows of PHOT, with the columns of HEAD repeated along them."""
    names = list(dict.fromkeys([*phot.colnames, *head.colnames]))
    picked = [names[i] for i in picker.pick(index, names)]
    first = np.asarray(head["PTROBS_MIN"], np.int64) - 1  # the pointers count from one
    counts = np.maximum(np.asarray(head["PTROBS_MAX"], np.int64) - first, 0)
    if np.any((counts > 0) & ((first < 0) | (first + counts > len(phot)))):
        raise ValueError(f"{picker.files.name(index)} points beyond the rows of its PHOT file.")

    for objects in np.array_split(
        np.arange(len(head)), 1 + phot.dtype.itemsize * len(phot) // _CHUNK_BYTES
    ):
        lengths = np.maximum(counts[objects], 1)  # an object without points keeps a row of nulls
        owner = np.repeat(objects, lengths)
        absent = counts[owner] == 0
        rows = np.where(absent, 0, spans(first[objects], lengths))
        present = pa.array(np.arange(len(rows)), mask=absent)
        yield [
            _to_arrow(phot[name][rows]).take(present)
            if name in phot.colnames
            else _to_arrow(head[name][owner])
            for name in picked
        ]


def _load_fits(path: Path, selection: Selection) -> Any:
    """An astropy table. `Table.read` alone misses TNULL in scaled columns and ASCII tables."""
    fits, tables = require("astropy.io.fits", "astro"), require("astropy.table", "astro")
    with fits.open(path, character_as_bytes=True) as hdus:
        found = {
            i: h for i, h in enumerate(hdus) if isinstance(h, fits.TableHDU | fits.BinTableHDU)
        }
        hdu = _choose_extension(found, path, selection)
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


def _choose_extension(hdus: dict[int, Any], path: Path, selection: Selection) -> Any:
    """The extension that was asked for, or else the first with the most requested columns."""
    if not hdus:
        raise ValueError("it holds no table.")
    if (sheet := selection.reading.sheet) is not None:
        for index, hdu in hdus.items():
            if fold(str(sheet)) in (str(index), fold(hdu.name)):
                return hdu
        raise unknown("extension", sheet, [hdu.name or str(i) for i, hdu in hdus.items()])
    wanted = {*map(fold, selection.names)}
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
