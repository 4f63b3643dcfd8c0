"""Parquet files, which are read in place."""

import pyarrow as pa
import pyarrow.parquet as pq

from jaxfit.catalog.database import Database, file_list
from jaxfit.catalog.files import Files
from jaxfit.catalog.request import Request
from jaxfit.catalog.sources.base import ROW_BITS, Picker, Source


def read(database: Database, files: Files, request: Request) -> Source:
    # Every file is asked for its columns, because one that lacks some would read as nulls.
    picker = Picker(files, request)
    positions, *_ = [picker.pick(i, _header(files, i)) for i in range(len(files.paths))]
    aliases = ", ".join(f"in{position}" for position in range(len(_header(files, 0))))
    picked = ", ".join(f"in{position} AS c{i}" for i, position in enumerate(positions))
    query = f"""
        SELECT (file_index::BIGINT << {ROW_BITS}) + file_row_number AS position, {picked}
        FROM read_parquet({file_list(files.paths)}, union_by_name=true, hive_partitioning=false)
            AS files({aliases})"""
    return Source(query, picker.header, files)


def _header(files: Files, index: int) -> list[str]:
    try:
        with pq.ParquetFile(files.paths[index]) as file:
            return file.schema_arrow.names
    except pa.ArrowInvalid as error:
        raise ValueError(f"{files.name(index)} is not a whole Parquet file. {error}") from None
