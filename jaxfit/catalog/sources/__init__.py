"""Present every kind of input in one way: as a query over numbered rows."""

from typing import Any

from jaxfit.catalog.database import Database
from jaxfit.catalog.files import Files
from jaxfit.catalog.request import Request
from jaxfit.catalog.sources import astro, excel, memory, parquet, text
from jaxfit.catalog.sources.base import Source

_READERS = {
    "parquet": parquet.read,
    "text": text.read,
    "fits": astro.read,
    "ecsv": astro.read,
    "excel": excel.read,
}


def open_source(database: Database, table: Any, request: Request) -> Source:
    read: Any = _READERS[table.format] if isinstance(table, Files) else memory.read
    return read(database, table, request)
