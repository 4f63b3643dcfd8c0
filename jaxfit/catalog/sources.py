"""The files that a path means, and the numbered rows that every reader makes of them."""

import glob
import gzip
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaxfit.catalog.database import Database, file_list
from jaxfit.catalog.selection import Selection, fold

_FORMATS = {
    "parquet": (".parquet", ".pq", ".parq"),
    "text": (".csv", ".tsv", ".tab", ".dat", ".txt", ".tbl", ".ipac"),
    "fits": (".fits", ".fit", ".fts"),
    "ecsv": (".ecsv",),
    "excel": (".xlsx", ".xlsm", ".xls", ".ods"),
}
FILENAME = "filename"
_IPAC = re.compile(  # keywords and then bars, or bars and then a row without them
    rb"(\\.*\n|[ \r]*\n)*\\.*\s+\||\s*(\|[^\n]*\|[ \r]*\n){1,4} [^|\n]*(\n|\Z)"
)
_IPAC_BYTES = 1 << 18
_PRIMARY_CATALOG = re.compile(r"^\s*hats_primary_table_url\s*=\s*(.*\S)", re.MULTILINE)
_SNANA_PART = re.compile(r"(HEAD|PHOT)(?=\.FITS)")
ROW_BITS = 40
"""A row's position is its file's index, shifted left by this much, plus its number."""


@dataclass(frozen=True)
class Files:
    """Files of one format, in the order in which they are read."""

    paths: list[Path]
    format: str
    root: Path | None
    """What the files are named relative to; None for a single file that was named itself."""

    def name(self, index: int) -> str:
        path = self.paths[index]
        return path.relative_to(self.root).as_posix() if self.root else path.name

    @property
    def typed_by_hand(self) -> bool:
        return self.format in ("text", "excel")

    @property
    def on_disk(self) -> list[Path]:
        """Every file that will be read, named or not."""
        return [each for path in self.paths for each in snana_pair(path)]

    def only(self, index: int) -> "Files":
        return replace(self, paths=[self.paths[index]])

    @cached_property
    def path_columns(self) -> dict[str, list[str | None]]:
        """For each file, its name and the values of its `column=value` folders."""
        names = [self.name(index) for index in range(len(self.paths))]
        columns: dict[str, list[str | None]] = {FILENAME: [*names]}
        for index, name in enumerate(names):
            for folder in name.split("/")[:-1]:
                column, equals, value = folder.partition("=")
                if equals and value != "__HIVE_DEFAULT_PARTITION__":
                    if column not in columns:
                        columns[column] = [None] * len(names)
                    columns[column][index] = unquote(value)
        return columns


def locate(table: Any) -> Any:
    """The `Files` that one or more paths mean. Any other table is returned as it is."""
    entries = table if isinstance(table, list | tuple) and table else [table]
    if not all(isinstance(entry, str | os.PathLike) for entry in entries):
        return table
    given = [Path(os.path.abspath(os.path.expanduser(entry))) for entry in entries]
    paths = list(dict.fromkeys(path for entry in given for path in _expand(entry)))
    formats = sorted({_format_of(path) or "text" for path in paths})
    if len(formats) > 1:
        raise ValueError(
            f"The input mixes formats ({', '.join(formats)}). "
            "Choose the files with a pattern, such as 'folder/*.csv'."
        )
    if formats == ["text"] and _is_ipac(paths[0]):
        formats = ["ipac"]
    if len(given) == 1 and given == paths:
        return Files(paths, formats[0], root=None)
    return Files(paths, formats[0], Path(os.path.commonpath(map(_fixed_folder, given))))


def snana_pair(path: Path) -> list[Path]:
    """SNANA's HEAD and PHOT files, if this is one of them and both exist; or else the file."""
    pair = [path.with_name(_SNANA_PART.sub(part, path.name)) for part in ("HEAD", "PHOT")]
    return pair if pair[0] != pair[1] and all(map(Path.is_file, pair)) else [path]


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _format_of(path: Path) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return next((name for name, suffixes in _FORMATS.items() if suffix in suffixes), None)


def _is_ipac(path: Path) -> bool:
    """IRSA's tables go by several extensions, as does plain text. Only their header has bars."""
    opener = gzip.open if is_gzipped(path) else open
    with suppress(EOFError, gzip.BadGzipFile), opener(path, "rb") as file:  # named when it is read
        return _IPAC.match(file.read(_IPAC_BYTES)) is not None
    return False


def _expand(entry: Path) -> list[Path]:
    if entry.is_file():
        return [entry]
    if entry.is_dir():
        return _tables_in(entry)
    matches = sorted(map(Path, glob.glob(str(entry), recursive=True)), key=_natural_order)
    if not matches:
        raise FileNotFoundError(f"There is no file or folder {str(entry)!r}.")
    return [path for match in matches for path in _expand(match)]


def _tables_in(folder: Path) -> list[Path]:
    if (collection := folder / "collection.properties").is_file():
        # The other catalogs of a HATS collection are margins and indexes, which repeat its rows.
        if not (primary := _PRIMARY_CATALOG.search(collection.read_text(encoding="utf-8"))):
            raise ValueError(f"{collection} lacks hats_primary_table_url. Name a catalog's folder.")
        folder /= primary[1]
    if (folder / "dataset").is_dir() and any(folder.glob("*properties")):
        folder /= "dataset"  # a HATS catalog keeps its sky maps and indexes beside the data
    tables = [
        path
        for path in sorted(folder.rglob("*"), key=_natural_order)
        if _format_of(path) and path.is_file() and not _is_bookkeeping(path.relative_to(folder))
    ]
    if not tables:
        known = " ".join(suffix for suffixes in _FORMATS.values() for suffix in suffixes)
        raise FileNotFoundError(
            f"The folder {str(folder)!r} holds no tables ({known}). "
            "Choose other files with a pattern, such as 'folder/*.lc'."
        )
    return tables


def _natural_order(path: Path) -> tuple[str, Path]:
    """Puts part.2 before part.10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(24), str(path)), path


def _is_bookkeeping(path: Path) -> bool:
    """Hidden files, Excel's locks, Spark's drafts, read-me files and HATS's sample of rows."""
    hidden = any(part.startswith((".", "~$", "_temporary")) for part in path.parts)
    return hidden or path.stem.lower() in ("readme", "data_thumbnail")


def _fixed_folder(entry: Path) -> Path:
    """The deepest folder in a path that is not a pattern."""
    return next(folder for folder in (entry, *entry.parents) if folder.is_dir())


@dataclass(frozen=True)
class Rows:
    """A table's rows as a query, with the columns that a selection picked."""

    sql: str
    """A query for `position`, which rises from row to row, and the columns `c0`, `c1`, ...."""
    header: list[str]
    """The table's own names for those columns, which therefore never enter a query."""
    files: Files | None = None
    units: Sequence[Mapping[str, str]] = ()
    """For each file, the units of the columns that have one, by their dotted names."""
    mixed: set[int] = field(default_factory=set)
    """The columns whose type differs from file to file, and is an integer in some."""
    delimiter: str | None = None

    def with_empty_files(self, database: Database) -> str:
        """The query, with a row of nulls for each file that has no rows: it is still an object."""
        found = database.rows(f"SELECT DISTINCT position >> {ROW_BITS} FROM ({self.sql})")
        empty = set(range(len(self.files.paths) if self.files else 0)) - {i for (i,) in found}
        if not empty:
            return self.sql
        blanks = f"SELECT unnest({[index << ROW_BITS for index in empty]}) AS position"
        return f"FROM ({self.sql}) UNION ALL BY NAME {blanks} ORDER BY position"

    def describe_row(self, database: Database, position: int) -> str:
        """The start of a sentence about a row, as "fits.csv: data row 12"."""
        file = position >> ROW_BITS
        [(first,)] = database.rows(
            f"SELECT min(position) FROM ({self.sql}) WHERE position >= {file << ROW_BITS}"
        )
        place = f"{self.files.name(file)}: data row" if self.files else "Data row"
        return f"{place} {position - first + 1}"


class Picker:
    """Picks the requested columns from each file in turn."""

    def __init__(self, files: Files, selection: Selection) -> None:
        self.files, self.selection = files, selection
        self.header: list[str] = []
        self._picked: dict[tuple[str, ...], list[int]] = {}
        self._units: list[dict[str, str]] = [{} for _ in files.paths]
        self._types: dict[int, set[str]] = {}

    def pick(self, index: int, header: Sequence[str]) -> list[int]:
        header = tuple(header)
        if header not in self._picked:
            try:
                self._picked[header] = self._pick(header)
            except ValueError as error:
                raise ValueError(f"{self.files.name(index)}: {error}") from None
        return self._picked[header]

    def _pick(self, header: Sequence[str]) -> list[int]:
        positions = self.selection.pick(header, list(self.files.path_columns))
        names = [header[position] for position in positions]
        self.header = self.header or names
        if [*map(fold, names)] != [*map(fold, self.header)]:
            raise ValueError(f"Its columns differ from those of {self.files.name(0)}.")
        return positions

    def note(
        self, index: int, units: Mapping[str, str | None], types: Sequence[pa.DataType] = ()
    ) -> None:
        """Keep the units of a file's columns, and the types of those that were picked."""
        self._units[index] = {name: unit for name, unit in units.items() if unit}
        for position, type in enumerate(types):
            self._types.setdefault(position, set()).add(str(type))

    def source(self, rows: list[Path] | str) -> Rows:
        """The source made of a query, or of scratch files that hold the picked columns."""
        mixed = {i for i, types in self._types.items() if len(types) > 1 and "int" in str(types)}
        sql = rows if isinstance(rows, str) else f"FROM {parquet_scan(rows)}"
        return Rows(sql, self.header, self.files, self._units, mixed)


def parquet_scan(paths: list[Path]) -> str:
    """SQL for the rows of some files, in the widest of the types that they give each column."""
    return f"read_parquet({file_list(paths)}, union_by_name=true, hive_partitioning=false)"


def position_sql(first_file: int, file: str, row: str) -> str:
    """SQL for a row's position, where `file` counts from `first_file`."""
    return f"(({first_file} + {file}::BIGINT) << {ROW_BITS}) + {row}"


def numbered(columns: Sequence[pa.Array | pa.ChunkedArray], first: int = 0) -> pa.Table:
    """Columns under the names that `Rows.sql` gives them."""
    position = pa.array(np.arange(first, first + len(columns[0]), dtype=np.int64))
    return pa.table({"position": position} | {f"c{i}": c for i, c in enumerate(columns)})


def stage(
    database: Database,
    columns: Sequence[pa.Array],
    file: int,
    row: int = 0,
    lead: pa.Array | None = None,
) -> Path:
    """Put rows of a format that DuckDB does not read into a scratch file."""
    path, rows = database.scratch_file(), numbered(columns, (file << ROW_BITS) + row)
    rows = rows if lead is None else rows.append_column("lead", lead)
    pq.write_table(rows, path, row_group_size=1 << 17)
    return path
