"""Spreadsheets, whose cells are then read as those of a text file are."""

import unicodedata
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa

from jaxfit.catalog.database import Database
from jaxfit.catalog.files import Files
from jaxfit.catalog.request import Request
from jaxfit.catalog.sources.base import Picker, Source, stage
from jaxfit.catalog.sources.header import LEADING_CELLS, Header, find_header
from jaxfit.catalog.sources.remarks import without_remarks
from jaxfit.catalog.wide import is_x
from jaxfit.status import require, unknown

_DAY_ZERO = datetime(1899, 12, 31)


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


def read(database: Database, files: Files, request: Request) -> Source:
    calamine = require("python_calamine", "excel")
    picker, staged = Picker(files, request), []
    for index, path in enumerate(files.paths):
        try:
            with calamine.CalamineWorkbook.from_path(path) as book:
                sheet, header = _choose_sheet(book, files, index, request)
        except calamine.CalamineError as error:
            raise ValueError(f"{files.name(index)} cannot be read: {error}") from None
        positions = picker.pick(index, header.names)
        picker.note(index, header.units)
        measured = request.measured_in(header.names)  # a merged measurement is still one
        rows = range(header.skip, len(sheet))
        columns = [[sheet.cell(row, i, i not in measured) for row in rows] for i in positions]
        leading = range(min(LEADING_CELLS, sheet.width))
        leads = [next(filter(None, (sheet.cell(row, i) for i in leading)), "") for row in rows]
        *picked, lead = (pa.array([c or None for c in cs], pa.string()) for cs in (*columns, leads))
        staged.append(stage(database, picked, index, lead=lead))
    source = picker.source(staged)
    filled = ", ".join(f"c{i}" for i in range(len(source.header)))
    source = replace(source, sql=f"{source.sql} WHERE coalesce({filled}) IS NOT NULL")
    return without_remarks(database, source, request)


def _choose_sheet(book: Any, files: Files, index: int, request: Request) -> tuple[_Sheet, Header]:
    """The sheet that was asked for, or else the one that has the requested columns."""
    names, wanted = book.sheet_names, request.reading.sheet
    if wanted is not None:
        if str(wanted) not in names:
            raise unknown("sheet", wanted, names)
        names = [str(wanted)]
    sheets, headers = {}, {}
    for name in names:
        sheet = sheets[name] = _Sheet(book, name, files.paths[index])
        rows = ([sheet.cell(row, i) for i in range(sheet.width)] for row in range(len(sheet)))
        if (header := find_header(rows, request, files.path_columns)).width:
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
