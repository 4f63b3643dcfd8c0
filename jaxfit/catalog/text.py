"""Readers of tables whose cells are text: delimited files and spreadsheets."""

import codecs
import csv
import gzip
import re
import shutil
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import groupby
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from jaxfit.catalog.database import Database, file_list, literal, stream
from jaxfit.catalog.header import LEADING_CELLS, Header, data_rows, find_header
from jaxfit.catalog.selection import Selection, is_number, is_x
from jaxfit.catalog.sources import Files, Picker, Rows, is_gzipped, position_sql, stage
from jaxfit.status import require, unknown

WHITESPACE = " "
_DELIMITERS = ("\t", ";", "|", ",", WHITESPACE)  # the first that fits: a comma may mark decimals
_WORD = r'"[^"]*"|\S+'
_STAGED_CELLS = 1 << 20
_LENIENT = "header=false, null_padding=true, parallel=false, strict_mode=false"
_DAY_ZERO = datetime(1899, 12, 31)


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    header: Header
    compressed: bool
    verbatim: bool
    """Whether DuckDB can read the file as it is, and would count its lines as Python does."""


def read_text(database: Database, files: Files, selection: Selection) -> Rows:
    given = selection.reading.delimiter
    dialects = [_dialect(files, 0, selection, [given] if given else _DELIMITERS)]
    dialects += [
        _dialect(files, index, selection, [dialects[0].delimiter])
        for index in range(1, len(files.paths))
    ]
    picker, staged = Picker(files, selection), []
    # Neighbours of one dialect are read together, since there may be a file for each object.
    for dialect, run in groupby(range(len(dialects)), dialects.__getitem__):
        indices = list(run)
        positions = picker.pick(indices[0], dialect.header.names)
        for index in indices:
            picker.note(index, dialect.header.units)
        paths = [files.paths[i] for i in indices]
        if not dialect.verbatim:
            paths = [_recoded(database, files, i, selection.reading.encoding) for i in indices]
            dialect = replace(dialect, compressed=False)
        cells = ", ".join(
            f"{_tidied(position, dialect.header)} AS c{i}" for i, position in enumerate(positions)
        )
        together = ", ".join(f"c{i}" for i in range(len(positions)))
        leading = range(min(LEADING_CELLS, dialect.header.width))
        lead = ", ".join(_tidied(i, dialect.header) for i in leading)
        place = position_sql(indices[0], "file", "row_number() OVER () - 1")
        rows = f"""
            FROM (
                SELECT {place} AS position, {cells}, coalesce({lead}) AS lead, fault
                FROM ({_scan(paths, dialect)}) WHERE NOT comment AND (in0 LIKE '```%') IS NOT TRUE)
            WHERE fault IS NOT NULL OR trim(concat({together})) <> ''"""
        staged.append(_stage(database, rows, len(positions)))
    source = replace(picker.source(staged), delimiter=dialects[0].delimiter)
    for position, fault in database.rows(
        f"SELECT position, fault FROM ({source.sql}) WHERE fault IS NOT NULL LIMIT 1"
    ):
        raise ValueError(f"{source.describe_row(database, position)} {fault}")
    return data_rows(database, source, selection)


def _tidied(position: int, header: Header) -> str:
    """A cell without stray spaces, its accents in one form. A wide table's numbers need neither."""
    cell = f"in{position}"
    if is_number(header.names[position] if position < len(header.names) else ""):
        return cell
    # Trimming is slow, and most cells are plain ASCII with nothing to trim.
    tidy = f"strlen({cell}) = length({cell}) AND {cell} > '!' AND {cell}[-1] > ' '"
    return f"if({tidy}, {cell}, nullif(nfc_normalize(trim(rtrim({cell}, chr(0)))), ''))"


def _stage(database: Database, rows: str, columns: int) -> Path:
    """Keep the rows, so that the passes that follow need not parse the text again."""
    reader = database.connection.sql(rows).to_arrow_reader(_STAGED_CELLS // columns + 1)
    path = database.scratch_file()
    plain = {"use_dictionary": False, "write_statistics": False, "compression": "none"}
    with pq.ParquetWriter(path, reader.schema, **plain) as writer:
        for batch in stream(reader):
            writer.write_batch(batch)
    return path


def _recoded(database: Database, files: Files, index: int, encoding: str) -> Path:
    path = database.scratch_file()
    with _opened(files, index, encoding) as file, path.open("w", encoding="utf-8") as copy:
        shutil.copyfileobj(file, copy)
    return path


def _dialect(files: Files, index: int, selection: Selection, delimiters: Sequence[str]) -> _Dialect:
    """The delimiter under which the file is most like a table with the requested columns."""
    dialects, encoding = [], selection.reading.encoding
    # Under a wrong delimiter a whole line is one cell, which may be more than `csv` takes.
    too_long = [csv.Error] if len(delimiters) > 1 else []
    for delimiter in delimiters:
        with _opened(files, index, encoding) as file, suppress(*too_long):
            rows, padded = _rows(file, delimiter), delimiter != WHITESPACE
            header = find_header(rows, selection, files.path_columns, padded)
            verbatim = _is_utf8(encoding) and file.newlines in (None, "\n", "\r\n")
            dialects.append(_Dialect(delimiter, header, is_gzipped(files.paths[index]), verbatim))
    if not dialects:
        raise ValueError(f"{files.name(index)} cannot be read as a table: its lines are too long.")
    dialect = max(dialects, key=lambda dialect: dialect.header.rank)
    if not dialect.header.width:
        raise ValueError(f"{files.name(index)} is empty.")
    return dialect


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter != WHITESPACE:
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    lines = (re.sub(r"^\s*#\s*", "#", line) for line in lines)
    return ([word.strip('"') for word in re.findall(_WORD, line)] for line in lines)


@contextmanager
def _opened(files: Files, index: int, encoding: str) -> Iterator[TextIO]:
    path = files.paths[index]
    opener = gzip.open if is_gzipped(path) else open
    try:
        with opener(path, "rt", encoding="utf-8-sig" if _is_utf8(encoding) else encoding) as file:
            yield file
    except UnicodeError:
        raise ValueError(
            f"{files.name(index)} is not {encoding} text. Save it as UTF-8, "
            "or give its encoding (cp1252 for Excel on Windows, or utf-16)."
        ) from None
    except (csv.Error, EOFError, gzip.BadGzipFile) as error:
        raise ValueError(f"{files.name(index)} cannot be read as a table: {error}.") from None


def _scan(paths: list[Path], dialect: _Dialect) -> str:
    """A query for each line: its `file`, its cells `in0`, ..., its `fault` and `comment`."""
    width = dialect.header.width
    reader = f"""read_csv(
        {file_list(paths)}, auto_detect=false, skip={dialect.header.skip}, hive_partitioning=false,
        {_LENIENT}, compression='{"gzip" if dialect.compressed else "none"}'"""
    if dialect.delimiter == WHITESPACE:
        cells = ", ".join(f"""trim(words[{i + 1}], '"') AS in{i}""" for i in range(width))
        # One of a row's width may be data, as `#7` may be an id. A remark may follow the cells.
        fits = f"(len(words) IN (0, {width}) OR words[{width + 1}] LIKE '#%') IS TRUE"
        return f"""
            SELECT file, {cells},
                coalesce(words[1] = '#' OR (words[1] LIKE '#%' AND NOT {fits}), false) AS comment,
                CASE WHEN NOT {fits} AND words IS NOT NULL
                    THEN 'has ' || len(words) || ' cells where {width} are expected.' END AS fault
            FROM (
                SELECT file_index AS file, regexp_extract_all(line, {literal(_WORD)}) AS words
                FROM {reader}, delim='\x1f', quote='', escape='',
                    columns={{line: 'VARCHAR'}}))"""

    # A lenient reader drops surplus cells, and lets an open quote swallow the rows below it.
    # One more column than the header has catches the first; a row inside a cell, the second.
    columns = ", ".join(f"in{i}: 'VARCHAR'" for i in range(width + 1))
    whole = f"concat({', '.join(f'in{i}' for i in range(width))})"
    row_in_cell = rf"\n(.*{re.escape(dialect.delimiter)}){{{min(width - 1, 100)}}}"
    return f"""
        SELECT file_index AS file, *, coalesce(in0 LIKE '#%' AND in0 = {whole}, false) AS comment,
            CASE WHEN trim(in{width}) <> '' THEN 'has more cells than the header.'
                WHEN contains({whole}, chr(10)) AND regexp_matches({whole}, {literal(row_in_cell)})
                THEN 'opens a quote that is not closed.' END AS fault
        FROM {reader}, delim={literal(dialect.delimiter)}, quote='"', escape='"',
            columns={{{columns}}})"""


def _is_utf8(encoding: str) -> bool:
    try:
        return codecs.lookup(encoding).name.startswith("utf-8")
    except LookupError:
        raise ValueError(f"Unknown encoding {encoding!r}. Try cp1252 or utf-16.") from None


class _Sheet:
    """A worksheet's cells as text."""

    def __init__(self, book: Any, name: str, path: Path) -> None:
        merges = path.suffix.lower() != ".ods"  # calamine reads none from those
        sheet = book.get_sheet_by_name(name, load_merged_cells=merges)
        self._rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
        self._first_column = sheet.start[1] if sheet.start else 0
        self._merged: dict[tuple[int, int], Any] = {}
        for (top, left), (bottom, right) in sheet.merged_cell_ranges if merges else ():
            if top < len(self._rows) and left < len(self._rows[top]):
                value = self._rows[top][left]
                # A dose may span its replicates, but a title that spans the table is no header.
                right = min(right, len(self._rows[top])) if is_x(_text(value)) else left
                for row in range(top, min(bottom + 1, len(self._rows))):
                    self._merged |= {(row, column): value for column in range(left, right + 1)}

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def width(self) -> int:
        return len(self._rows[0]) - self._first_column if self._rows else 0

    def cell(self, row: int, column: int, spread: bool = True) -> str:
        """With `spread`, a merged cell's value stands in each of its parts."""
        column += self._first_column
        value = self._rows[row][column]
        return _text(self._merged.get((row, column), value) if spread else value)


def read_sheets(database: Database, files: Files, selection: Selection) -> Rows:
    calamine = require("python_calamine", "excel")
    picker, staged = Picker(files, selection), []
    for index, path in enumerate(files.paths):
        try:
            with calamine.CalamineWorkbook.from_path(path) as book:
                sheet, header = _choose_sheet(book, files, index, selection)
        except calamine.CalamineError as error:
            raise ValueError(f"{files.name(index)} cannot be read: {error}") from None
        positions = picker.pick(index, header.names)
        picker.note(index, header.units)
        measured = selection.measured_in(header.names)  # a merged measurement is still one
        rows = range(header.skip, len(sheet))
        columns = [[sheet.cell(row, i, i not in measured) for row in rows] for i in positions]
        leading = range(min(LEADING_CELLS, sheet.width))
        leads = [next(filter(None, (sheet.cell(row, i) for i in leading)), "") for row in rows]
        *picked, lead = (pa.array([c or None for c in cs], pa.string()) for cs in (*columns, leads))
        staged.append(stage(database, picked, index, lead=lead))
    source = picker.source(staged)
    filled = ", ".join(f"c{i}" for i in range(len(source.header)))
    source = replace(source, sql=f"{source.sql} WHERE coalesce({filled}) IS NOT NULL")
    return data_rows(database, source, selection)


def _choose_sheet(
    book: Any, files: Files, index: int, selection: Selection
) -> tuple[_Sheet, Header]:
    """The sheet that was asked for, or else the one that has the requested columns."""
    names, wanted = book.sheet_names, selection.reading.sheet
    if wanted is not None:
        if str(wanted) not in names:
            raise unknown("sheet", wanted, names)
        names = [str(wanted)]
    sheets, headers = {}, {}
    for name in names:
        sheet = sheets[name] = _Sheet(book, name, files.paths[index])
        rows = ([sheet.cell(row, i) for i in range(sheet.width)] for row in range(len(sheet)))
        if (header := find_header(rows, selection, files.path_columns)).width:
            headers[name] = header
    if not headers:
        raise ValueError(f"{files.name(index)} is empty.")
    ranks = {name: (header.matches, header.numeric) for name, header in headers.items()}
    best = [name for name, rank in ranks.items() if rank == max(ranks.values())]
    if len(best) > 1:
        raise ValueError(f"{files.name(index)}: choose a sheet out of {', '.join(best)}.")
    return sheets[best[0]], headers[best[0]]


def _text(value: Any) -> str:
    """A cell as it would be typed, with every digit of a number."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip())
    if isinstance(value, float | int):
        return repr(value).lower().removesuffix(".0")
    if isinstance(value, datetime) and value.year == 1900:  # a time of day that passed 24 hours
        value -= _DAY_ZERO
    if isinstance(value, timedelta):
        minutes, rest = divmod(abs(value), timedelta(minutes=1))
        sign = "-" * (value < timedelta())
        return f"{sign}{minutes // 60}:{minutes % 60:02}:{rest.total_seconds():09f}"
    return str(getattr(value, "value", value))  # an error, such as #DIV/0!, or a date or time
