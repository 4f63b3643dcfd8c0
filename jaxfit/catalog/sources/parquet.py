"""Parquet files, which are read in place."""

from functools import partial
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet as pq

from jaxfit.catalog.database import Database
from jaxfit.catalog.files import Files
from jaxfit.catalog.request import Request
from jaxfit.catalog.sources.base import Picker, Source, parquet_scan, position_sql


def read(database: Database, files: Files, request: Request) -> Source:
    picker, scans = Picker(files, request), []
    # Only files of one header share a scan: DuckDB would pair other names by rules of its own.
    for header, run in groupby(range(len(files.paths)), partial(_header, files)):
        indices = list(run)
        aliases = ", ".join(f"in{position}" for position in range(len(header)))
        picked = ", ".join(f"in{p} AS c{i}" for i, p in enumerate(picker.pick(indices[0], header)))
        paths = [files.paths[i] for i in indices]
        scans.append(f"""
            SELECT {position_sql(indices[0], "file_index", "file_row_number")} AS position, {picked}
            FROM {parquet_scan(paths)} AS files({aliases})""")
    return Source(" UNION ALL ".join(scans), picker.header, files)


def _header(files: Files, index: int) -> list[str]:
    try:
        with pq.ParquetFile(files.paths[index]) as file:
            return file.schema_arrow.names
    except pa.ArrowInvalid as error:
        raise ValueError(f"{files.name(index)} is not a whole Parquet file. {error}") from None
