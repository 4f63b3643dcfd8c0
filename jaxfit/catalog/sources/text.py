"""Delimited and whitespace-separated text, parsed once into scratch files."""

import codecs
import csv
import gzip
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import TextIO

import pyarrow.parquet as pq

from jaxfit.catalog.database import Database, file_list, literal, stream
from jaxfit.catalog.files import Files
from jaxfit.catalog.request import Request
from jaxfit.catalog.sources.base import Picker, Source, position_sql
from jaxfit.catalog.sources.header import Header, find_header
from jaxfit.catalog.wide import is_number

WHITESPACE = " "
_WORD = r'"[^"]*"|\S+'
_SAMPLE_BYTES = 1 << 16
_STAGED_CELLS = 1 << 20
_LENIENT = "header=false, null_padding=true, parallel=false, strict_mode=false"


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header: Header
    compressed: bool


def read(database: Database, files: Files, request: Request) -> Source:
    layouts = [_layout(files, 0, request, _delimiters(database, files, request))]
    layouts += [
        _layout(files, index, request, [layouts[0].delimiter])
        for index in range(1, len(files.paths))
    ]
    picker, staged = Picker(files, request), []
    # Neighbours of one layout are read together, since there may be a file for each object.
    for layout, run in groupby(range(len(layouts)), layouts.__getitem__):
        indices = list(run)
        positions = picker.pick(indices[0], layout.header.names)
        paths = [files.paths[i] for i in indices]
        if not _is_utf8(request.reading.encoding):  # DuckDB knows few others, and not Windows's
            paths = [_recoded(database, files, i, request.reading.encoding) for i in indices]
            layout = replace(layout, compressed=False)
        cells = ", ".join(
            f"{_tidied(position, layout.header)} AS c{i}" for i, position in enumerate(positions)
        )
        together = ", ".join(f"c{i}" for i in range(len(positions)))
        place = position_sql(indices[0], "file", "row_number() OVER () - 1")
        rows = f"""
            FROM (
                SELECT {place} AS position, {cells}, fault
                FROM ({_scan(paths, layout)}) WHERE NOT comment)
            WHERE fault IS NOT NULL OR trim(concat({together})) <> ''"""
        staged.append(_stage(database, rows, len(positions)))
    source = picker.source(staged)
    for position, fault in database.rows(
        f"SELECT position, fault FROM ({source.sql}) WHERE fault IS NOT NULL LIMIT 1"
    ):
        raise ValueError(f"{source.describe_row(database, position)} {fault}")
    return source


def _tidied(position: int, header: Header) -> str:
    """A cell without stray spaces, its accents in one form. A wide table's numbers need neither."""
    cell = f"in{position}"
    return cell if is_number(header.names[position]) else f"nullif(nfc_normalize(trim({cell})), '')"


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


def _delimiters(database: Database, files: Files, request: Request) -> list[str]:
    """DuckDB's choice of delimiter, and whitespace, which it does not consider."""
    if given := request.reading.delimiter:
        return [given]
    sample = database.scratch_file()
    with _opened(files, 0, request.reading.encoding) as file:
        sample.write_text("".join(file.readlines(_SAMPLE_BYTES)), encoding="utf-8")
    [(delimiter,)] = database.rows(
        f"SELECT Delimiter FROM sniff_csv({file_list([sample])[1:-1]}, {_LENIENT})"
    )
    return [delimiter, WHITESPACE]


def _layout(files: Files, index: int, request: Request, delimiters: list[str]) -> _Layout:
    layouts = []
    for delimiter in delimiters:
        with _opened(files, index, request.reading.encoding) as file:
            header = find_header(_rows(file, delimiter), request, files.path_columns)
        layouts.append(_Layout(delimiter, header, _is_compressed(files.paths[index])))
    layout = max(layouts, key=lambda layout: (layout.header.matches, layout.header.width > 1))
    if not layout.header.width:
        raise ValueError(f"{files.name(index)} is empty.")
    return layout


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter != WHITESPACE:
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    lines = (re.sub(r"^\s*#\s*", "#", line) for line in lines)
    return ([word.strip('"') for word in re.findall(_WORD, line)] for line in lines)


@contextmanager
def _opened(files: Files, index: int, encoding: str) -> Iterator[TextIO]:
    path = files.paths[index]
    opener = gzip.open if _is_compressed(path) else open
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


def _scan(paths: list[Path], layout: _Layout) -> str:
    """A query for each line: its `file`, its cells `in0`, ..., its `fault` and `comment`."""
    width = layout.header.width
    reader = f"""read_csv(
        {file_list(paths)}, auto_detect=false, skip={layout.header.skip}, hive_partitioning=false,
        {_LENIENT}, compression='{"gzip" if layout.compressed else "none"}'"""
    if layout.delimiter == WHITESPACE:
        cells = ", ".join(f"""trim(words[{i + 1}], '"') AS in{i}""" for i in range(width))
        return f"""
            SELECT file, {cells}, coalesce(words[1] LIKE '#%', false) AS comment,
                CASE WHEN len(words) NOT IN (0, {width})
                    THEN 'has ' || len(words) || ' cells where {width} are expected.' END AS fault
            FROM (
                SELECT file_index AS file, regexp_extract_all(line, {literal(_WORD)}) AS words
                FROM {reader}, delim='\x1f', quote='', escape='',
                    columns={{line: 'VARCHAR'}}))"""

    # A lenient reader drops surplus cells, and lets an open quote swallow the rows below it.
    # One more column than the header has catches the first; a row inside a cell, the second.
    columns = ", ".join(f"in{i}: 'VARCHAR'" for i in range(width + 1))
    whole = f"concat({', '.join(f'in{i}' for i in range(width))})"
    row_in_cell = rf"\n(.*{re.escape(layout.delimiter)}){{{min(width - 1, 100)}}}"
    return f"""
        SELECT file_index AS file, *, coalesce(in0 LIKE '#%' AND in0 = {whole}, false) AS comment,
            CASE WHEN trim(in{width}) <> '' THEN 'has more cells than the header.'
                WHEN contains({whole}, chr(10)) AND regexp_matches({whole}, {literal(row_in_cell)})
                THEN 'opens a quote that is not closed.' END AS fault
        FROM {reader}, delim={literal(layout.delimiter)}, quote='"', escape='"',
            columns={{{columns}}})"""


def _is_utf8(encoding: str) -> bool:
    try:
        return codecs.lookup(encoding).name.startswith("utf-8")
    except LookupError:
        raise ValueError(f"Unknown encoding {encoding!r}. Try cp1252 or utf-16.") from None


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"
