"""Write a table that comes in pieces, in the format that a file's extension names."""

import io
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from jaxfit.catalog.sources import Files, is_gzipped
from jaxfit.status import require

Pieces = Callable[[], Iterator[pa.Table]]
"""Gives one or more tables of one schema, and can be called again."""

_SHEET_ROWS, _SHEET_COLUMNS = 2**20 - 1, 2**14  # Excel's limits, beside the header
_SHEET_BATCH = 10_000  # rows that are Python objects at one time
_SHEET_INTEGER = 10**15  # Excel keeps 15 digits
_SHEET_ESCAPED = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_FITS_BLOCK = 2880
_FITS_COLUMNS = 999
_FITS_NAME = re.compile(r"[ -~]{1,68}")


def check_format(path: Path, columns: Sequence[str], rows: int = 0) -> None:
    """Raise now what `write_table` would raise at the end of a long run."""
    if _suffix(path) not in _WRITERS:
        raise ValueError(f"The name {path.name!r} must end in one of {', '.join(_WRITERS)}.")
    if _suffix(path) in (".fits", ".ecsv"):
        require("astropy", "astro")
    if _suffix(path) == ".xlsx":
        require("openpyxl", "excel")
        if rows > _SHEET_ROWS or len(columns) > _SHEET_COLUMNS:
            raise ValueError(
                f"A worksheet holds {_SHEET_ROWS:,} rows and {_SHEET_COLUMNS:,} columns, and "
                f"{path.name} needs more. Write Parquet or CSV instead."
            )
    if _suffix(path) != ".fits":
        return
    if len(columns) > _FITS_COLUMNS:
        raise ValueError(
            f"A FITS table holds {_FITS_COLUMNS} columns, and this one needs {len(columns):,} "
            "or more. Write Parquet, ECSV or CSV instead."
        )
    for name in columns:
        if not _FITS_NAME.fullmatch(name.replace("'", "''")):
            raise ValueError(
                f"FITS cannot name a column {name!r}: its names are at most 68 ASCII characters. "
                "Rename it, or write Parquet, ECSV or CSV instead."
            )


def write_table(path: Path, pieces: Pieces, metadata: dict[str, Any]) -> None:
    with whole_file(path) as file:
        _WRITERS[_suffix(path)](file, pieces, metadata)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other runs from an output. The system frees the lock when its process dies."""
    name = path.with_name(f".{path.name}.lock")
    try:
        held = FileLock(name, blocking=False).acquire()
    except Timeout:
        raise FileExistsError(
            f"Another run is writing {str(path)!r}. Wait for it, or choose another output."
        ) from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes it on release, and not before
                name.unlink()


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes its name only once it is complete."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _write_csv(file: BinaryIO, pieces: Pieces, metadata: object, delimiter: str = ",") -> None:
    for index, piece in enumerate(pieces()):
        names = _escape_formulas(pa.array(piece.column_names)).to_pylist()
        columns = [
            _escape_formulas(column.cast(pa.string())) if _is_text(column) else column
            for column in piece.columns
        ]
        options = pyarrow.csv.WriteOptions(include_header=index == 0, delimiter=delimiter)
        pyarrow.csv.write_csv(pa.table(columns, names=names), file, options)


def _escape_formulas(text: pa.Array) -> pa.Array:
    """A spreadsheet runs a cell such as `=1+1` as a formula, unless an apostrophe comes first."""
    guarded = pc.replace_substring_regex(text, r"^([=+\-@\t\r])", r"'\1")
    return pc.if_else(pc.match_substring_regex(text, r"^-\d+(\.\d+)?$"), text, guarded)


def _write_gzipped_csv(file: BinaryIO, pieces: Pieces, metadata: dict[str, Any]) -> None:
    with pa.CompressedOutputStream(file, "gzip") as compressed:
        _write_csv(compressed, pieces, metadata)


def _write_parquet(file: BinaryIO, pieces: Pieces, metadata: dict[str, Any]) -> None:
    schema = next(pieces()).schema.with_metadata({"jaxfit": json.dumps(metadata)})
    repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
    with pq.ParquetWriter(file, schema, use_dictionary=repeating) as writer:
        for piece in pieces():
            writer.write_table(piece)


def _write_ecsv(file: BinaryIO, pieces: Pieces, metadata: dict[str, Any]) -> None:
    header = _to_astropy(next(pieces()).slice(0, 0), str)
    header.meta["jaxfit"] = metadata
    text = io.StringIO()
    header.write(text, format="ascii.ecsv", delimiter=",")
    file.write(text.getvalue().encode())
    for piece in pieces():
        columns = [
            pc.if_else(column, "True", "False") if column.type == pa.bool_() else column
            for column in piece.columns
        ]
        options = pyarrow.csv.WriteOptions(include_header=False)
        pyarrow.csv.write_csv(pa.table(columns, names=piece.column_names), file, options)


def _write_fits(file: BinaryIO, pieces: Pieces, metadata: dict[str, Any]) -> None:
    """astropy encodes each piece with the same widths, and their rows are laid end to end."""
    fits = require("astropy.io.fits", "astro")
    rows, widths, nullable = 0, dict[str, int](), set[str]()
    for piece in pieces():
        rows += len(piece)
        for name, column in zip(piece.column_names, piece.columns, strict=True):
            if _is_text(column):
                longest = pc.max(pc.binary_length(column.cast(pa.string()))).as_py() or 1
                widths[name] = max(widths.get(name, 1), longest)
            elif column.null_count:
                nullable.add(name)

    size = 0
    for index, piece in enumerate(pieces()):
        table = _to_astropy(piece, bytes)
        for name in table.colnames:
            if table[name].dtype == np.int8:  # astropy would write it as true or false
                table[name] = table[name].astype(np.int16)
            if name in widths:
                table[name] = table[name].astype(f"S{widths[name]}")
            elif name in nullable and table[name].dtype.kind in "iu":
                limits = np.iinfo(table[name].dtype)
                table[name].fill_value = limits.min or limits.max
            if name not in nullable:
                table[name] = table[name].filled()
        encoded = io.BytesIO()
        fits.table_to_hdu(table, character_as_bytes=True).writeto(encoded)
        encoded.seek(0)
        primary, header = fits.Header.fromfile(encoded), fits.Header.fromfile(encoded)
        if index == 0:
            header.update(NAXIS2=rows, EXTNAME="FITS", CREATOR=f"jaxfit {metadata['version']}")
            header.update(MODEL=json.dumps(metadata["model"])[1:-1])
            header.update(OPTIONS=json.dumps(metadata["options"]))
            file.write((primary.tostring() + header.tostring()).encode("ascii"))
        size += file.write(encoded.read(len(piece) * header["NAXIS1"]))
    file.write(bytes(-size % _FITS_BLOCK))


def _write_xlsx(file: BinaryIO, pieces: Pieces, metadata: dict[str, Any]) -> None:
    openpyxl = require("openpyxl", "excel")
    book = openpyxl.Workbook(write_only=True)
    sheet, about = book.create_sheet("fits"), book.create_sheet("jaxfit")

    def cell(value: Any) -> Any:
        """Text is marked as such, or `=1+1` would be a formula. NaN is an empty cell."""
        if value is None or value != value:
            return None
        if not isinstance(value, str) and abs(value) < (
            _SHEET_INTEGER if isinstance(value, int) else np.inf
        ):
            return value
        escaped = _SHEET_ESCAPED.sub(lambda match: f"_x{ord(match[0]):04X}_", str(value))
        text = openpyxl.cell.WriteOnlyCell(sheet, escaped)
        text.data_type = "s"
        return text

    check_format(Path("the output.xlsx"), (), sum(map(len, pieces())))  # a resumed run has more
    sheet.freeze_panes = "A2"
    sheet.append([*map(cell, next(pieces()).column_names)])
    for piece in pieces():
        columns = [c.cast(pa.string()) if _is_text(c) else c for c in piece.columns]
        for batch in pa.table(columns, names=piece.column_names).to_batches(_SHEET_BATCH):
            for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                sheet.append([*map(cell, row)])
    for name, value in metadata.items():
        about.append([name, cell(value if isinstance(value, str) else json.dumps(value))])
    book.save(file)


def _to_astropy(piece: pa.Table, text: type) -> Any:
    astropy = require("astropy.table", "astro")
    table = astropy.Table()
    for name, column in zip(piece.column_names, piece.columns, strict=True):
        mask = column.is_null().to_numpy()
        if _is_text(column):
            encoded = column.cast(pa.string()).fill_null("").cast(pa.binary())
            values = encoded.to_numpy().astype(text)
        else:
            values = column.fill_null(pa.scalar(0).cast(column.type)).to_numpy()
        table[name] = astropy.MaskedColumn(
            values, mask=mask, fill_value="" if _is_text(column) else None
        )
    return table


def _is_text(column: pa.ChunkedArray) -> bool:
    """Whatever is not a plain number: ids may also be dates or decimals."""
    types = pa.types
    return not any(
        test(column.type) for test in (types.is_integer, types.is_floating, types.is_boolean)
    )


def _suffix(path: Path) -> str:
    return "".join(path.suffixes[-2:] if is_gzipped(path) else [path.suffix]).lower()


_WRITERS: dict[str, Callable[[BinaryIO, Pieces, dict[str, Any]], None]] = {
    ".csv": _write_csv,
    ".csv.gz": _write_gzipped_csv,
    ".tsv": partial(_write_csv, delimiter="\t"),
    ".parquet": _write_parquet,
    ".fits": _write_fits,
    ".ecsv": _write_ecsv,
    ".xlsx": _write_xlsx,
}


def check_outputs(outputs: list[Path], files: Files | None) -> None:
    """Refuse, before any work, what could not be written or would destroy the input."""
    inputs = files.on_disk if files else []
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise ValueError("Each output needs a file of its own.")
    for path in outputs:
        if not path.parent.is_dir():
            raise FileNotFoundError(f"There is no folder {str(path.parent)!r} to write in.")
        if not os.access(path.parent, os.W_OK):
            raise PermissionError(f"The folder {str(path.parent)!r} cannot be written in.")
        if path.is_dir():
            raise IsADirectoryError(f"The output {str(path)!r} is a folder. Name a file.")
        if path.exists() and any(map(path.samefile, inputs)):
            raise ValueError(
                f"The output {str(path)!r} is part of the input. Choose another place."
            )
