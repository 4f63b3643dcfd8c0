"""Spreadsheets, whose cells are then read as those of a text file are."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from jaxfit.catalog.database import Database
from jaxfit.catalog.files import Files
from jaxfit.catalog.request import Request
from jaxfit.catalog.sources.base import Picker, Source, stage
from jaxfit.catalog.sources.header import SEARCHED_ROWS, Header, find_header
from jaxfit.messages import require, unknown


def read(database: Database, files: Files, request: Request) -> Source:
    fastexcel = require("fastexcel", "excel")
    picker, staged = Picker(files, request), []
    for index, path in enumerate(files.paths):
        try:
            book = fastexcel.read_excel(path)
            columns, header = _choose_sheet(book, files, index, request)
        except fastexcel.FastExcelError as error:
            problem = str(error).splitlines()[0]
            raise ValueError(f"{files.name(index)} cannot be read: {problem}") from None
        picked = [columns[i][header.skip :] for i in picker.pick(index, header.names)]
        staged.append(stage(database, picked, index))
    source = picker.source(staged)
    filled = ", ".join(f"c{i}" for i in range(len(source.header)))
    return Source(f"{source.sql} WHERE coalesce({filled}) IS NOT NULL", source.header, files)


def _choose_sheet(
    book: Any, files: Files, index: int, request: Request
) -> tuple[list[pa.Array], Header]:
    """The sheet that was asked for, or else the one that has the requested columns."""
    sheets, wanted = book.sheet_names, request.reading.sheet
    if wanted is not None:
        if str(wanted) not in sheets:
            raise unknown("sheet", wanted, sheets)
        sheets = [str(wanted)]
    cells, headers = {}, {}
    for sheet in sheets:
        cells[sheet] = _cells(book, sheet)
        top = [column[:SEARCHED_ROWS].fill_null("").to_pylist() for column in cells[sheet]]
        rows = map(list, zip(*top, strict=True))
        if (header := find_header(rows, request, files.path_columns)).width:
            headers[sheet] = header
    if not headers:
        raise ValueError(f"{files.name(index)} is empty.")
    most = max(header.matches for header in headers.values())
    best = [sheet for sheet, header in headers.items() if header.matches == most]
    if len(best) > 1:
        raise ValueError(f"{files.name(index)}: choose a sheet out of {', '.join(best)}.")
    return cells[best[0]], headers[best[0]]


def _cells(book: Any, sheet: str) -> list[pa.Array]:
    """A sheet's columns as text, with every digit of its numbers, and errors such as #DIV/0!."""
    texts, errors = book.load_sheet(sheet, header_row=None, dtypes="string").to_arrow_with_errors()
    numbers = book.load_sheet(sheet, header_row=None, dtypes="float").to_arrow()
    columns = []
    for text, number in zip(texts.columns, numbers.columns, strict=True):
        # The text of a number stops at nine decimals, which would turn 1e-12 molar into 0.
        plain = pc.match_substring_regex(text, r"^-?\d+(\.\d+)?$")
        rounded = pc.not_equal(pc.if_else(plain, text, None).cast(pa.float64()), number)
        exact = pc.if_else(rounded.fill_null(False), number.cast(pa.string()), text)
        trimmed = pc.utf8_normalize(pc.utf8_trim_whitespace(exact), "NFC")
        columns.append(pc.if_else(pc.equal(trimmed, ""), None, trimmed))

    spoiled: dict[int, list[str | None]] = {}
    for error in errors.errors if errors else []:
        row, column = error.offset_position
        if "Error(NA)" not in error.detail:  # #N/A marks a missing value on purpose
            if column not in spoiled:
                spoiled[column] = columns[column].to_pylist()
            spoiled[column][row] = "#ERROR"
    return [pa.array(spoiled[i]) if i in spoiled else c for i, c in enumerate(columns)]
