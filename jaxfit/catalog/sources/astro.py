"""FITS, ECSV and IPAC tables through astropy, including SNANA's pairs of HEAD and PHOT files."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jaxfit.catalog.database import Database
from jaxfit.catalog.files import Files, halves
from jaxfit.catalog.request import Request
from jaxfit.catalog.sources import fits
from jaxfit.catalog.sources.base import Picker, Source, stage
from jaxfit.catalog.sources.memory import to_arrow
from jaxfit.catalog.units import unit_of
from jaxfit.status import require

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


def read(database: Database, files: Files, request: Request) -> Source:
    files = replace(files, paths=list(dict.fromkeys(halves(path)[0] for path in files.paths)))
    picker, staged = Picker(files, request), []
    for index, path in enumerate(files.paths):
        tables = [_load(p, files.format, request) for p in halves(path)]
        units = {name: unit_of(table[name]) for table in tables for name in table.colnames}
        chunks = _snana_chunks if len(tables) == 2 else _chunks
        row = 0
        for columns in chunks(picker, index, *tables):
            picker.note(index, units, [column.type for column in columns])
            staged.append(stage(database, columns, index, row))
            row += len(columns[0])
    return picker.source(staged)


def _load(path: Path, format: str, request: Request) -> Any:
    table = require("astropy.table", "astro").Table
    try:
        return (
            fits.load(path, request) if format == "fits" else table.read(path, **_OPTIONS[format])
        )
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise ValueError(f"{path.name} cannot be read as {format.upper()}: {error}") from None


def _chunks(picker: Picker, index: int, table: Any) -> Iterator[list[pa.Array]]:
    columns = [table.columns[i] for i in picker.pick(index, table.colnames)]
    step = max(_CHUNK_BYTES // table.dtype.itemsize, 1)
    for start in range(0, max(len(table), 1), step):
        yield [to_arrow(column[start : start + step]) for column in columns]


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
        within = np.arange(len(owner)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        absent = counts[owner] == 0
        rows = np.where(absent, 0, first[owner] + within)
        present = pa.array(np.arange(len(rows)), mask=absent)
        yield [
            to_arrow(phot[name][rows]).take(present)
            if name in phot.colnames
            else to_arrow(head[name][owner])
            for name in picked
        ]
