"""DuckDB, which reads, filters and groups the rows, and parses the user's SQL expressions."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from glob import escape
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import pyarrow as pa

_MAX_THREADS = 8  # each one buffers a row group, and reading is seldom the slow part
_MEGABYTES_PER_THREAD = 256
_ARITHMETIC = ("+", "-", "*", "/", "%")
_serial = count()

Node = dict[str, Any]


@dataclass(frozen=True)
class Database:
    """A private connection, and a folder that lasts as long as it does."""

    connection: duckdb.DuckDBPyConnection
    folder: Path

    def rows(self, query: str) -> list[tuple[Any, ...]]:
        return self.connection.sql(query).fetchall()

    def scratch_file(self) -> Path:
        """A new name, with no extension, so that a search for inputs never finds it."""
        return self.folder / str(next(_serial))


@contextmanager
def open_database(scratch: Path | None = None) -> Iterator[Database]:
    """A database of bounded memory that spills under `scratch`, or else the temporary folder."""
    threads = min(os.cpu_count() or 1, _MAX_THREADS)
    with TemporaryDirectory(prefix="jaxfit-", dir=scratch) as folder:
        settings: dict[str, Any] = {
            "threads": threads,
            "memory_limit": f"{_MEGABYTES_PER_THREAD * max(threads, 2)}MB",
            "temp_directory": folder,
            "enable_external_file_cache": False,
            "autoinstall_known_extensions": False,
            # It makes a join of a long IN list, and a join does not keep the rows in order.
            "disabled_optimizers": "in_clause",
        }
        try:
            with duckdb.connect(config=settings) as connection:
                connection.execute("SET enable_progress_bar = false")
                connection.execute("SET TimeZone = 'UTC'")  # of a date that names none
                yield Database(connection, Path(folder))
        except duckdb.Error as error:
            raise ValueError(f"The table cannot be read. {cause(error)}") from error
        except RuntimeError as error:
            if str(error) == "Query interrupted":  # how DuckDB passes on Ctrl-C
                raise KeyboardInterrupt from None
            raise


def stream(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    """A query's rows. Arrow reports a fault part-way through them as an `OSError`."""
    try:
        yield from reader
    except OSError as error:
        raise duckdb.Error(str(error)) from error


def cause(error: duckdb.Error) -> str:
    """DuckDB's message, without the query and the advice, which concern options of its own."""
    return " ".join(re.split(r"\n\n|\nPossible|You might need", str(error))[0].split())


def literal(text: str | None) -> str:
    """Text as it is written in a query."""
    return "NULL::VARCHAR" if text is None else "'" + text.replace("'", "''") + "'"


def file_list(paths: list[Path]) -> str:
    """Paths as they are written in a query, where they would otherwise be patterns."""
    return "[" + ", ".join(literal(escape(str(path))) for path in paths) + "]"


@dataclass(frozen=True)
class Condition:
    """A user's SQL expression, parsed so that its names can be matched like any other."""

    tree: Node

    @classmethod
    def parse(cls, text: str) -> "Condition":
        query = _parse(text)
        if query["error"]:
            raise ValueError(f"The filter {text!r} is not understood: {query['error_message']}.")
        # Whatever else parses after SELECT, such as a second statement, would be ignored or run.
        tree = query["statements"][0]["node"].get("select_list", [None])[0]
        if query != _select(tree) or any(_nodes(tree, "SUBQUERY")):
            raise ValueError(f"The filter {text!r} must be one expression. Join terms with AND.")
        if any(_nodes(tree, "WINDOW")):  # which would also reorder the rows
            raise ValueError(f"The filter {text!r} must test each row by itself, without OVER.")
        return cls(tree)

    @property
    def terms(self) -> list["Condition"]:
        """Those that it joins with AND."""
        joined = self.tree["type"] == "CONJUNCTION_AND"
        return [*map(Condition, self.tree["children"])] if joined else [self]

    @property
    def names(self) -> list[str]:
        return [_name(node) for node in _nodes(self.tree, "COLUMN_REF")]

    def sql(self, alias: Callable[[str, bool], str]) -> str:
        """The expression with each column replaced by `alias(name, is compared with text)`."""
        tree = deepcopy(self.tree)
        for comparison in _comparisons(tree):
            constants = _nodes(comparison, "CONSTANT")
            textual = any(node["literal"]["kind"] == "STRING" for node in constants)
            for node in _nodes(comparison, "COLUMN_REF"):
                node["column_names"] = [alias(_name(node), textual)]
        query = _sql_function("json_deserialize_sql", json.dumps(_select(tree)))
        return query.removeprefix("SELECT ")


def column_or_condition(text: str) -> str | Condition:
    """Text that is no test, as `below LOD` and `non-detection` are not, is a column's name."""
    try:
        condition = Condition.parse(text)
    except ValueError:
        return text
    if condition.tree["class"] == "COLUMN_REF":
        return condition.names[0]
    is_test = condition.names and condition.tree.get("function_name") not in _ARITHMETIC
    return condition if is_test else text


def _select(tree: Node) -> Node:
    query = _parse("0")
    query["statements"][0]["node"]["select_list"] = [tree]
    return query


def _parse(expression: str) -> Node:
    return json.loads(_sql_function("json_serialize_sql", f"SELECT ({expression}\n)"))


def _sql_function(function: str, argument: str) -> str:
    with duckdb.default_connection().cursor() as cursor:
        return cursor.sql(f"SELECT {function}({literal(argument)})").fetchall()[0][0]


def _name(reference: Node) -> str:
    return ".".join(reference["column_names"])


def _comparisons(node: Node) -> Iterator[Node]:
    if node["class"] == "CONJUNCTION" or node["type"] == "OPERATOR_NOT":
        for child in node["children"]:
            yield from _comparisons(child)
    else:
        yield node


def _nodes(tree: Any, kind: str) -> Iterator[Node]:
    if isinstance(tree, dict):
        if tree.get("class") == kind:
            yield tree
        tree = list(tree.values())
    if isinstance(tree, list):
        for child in tree:
            yield from _nodes(child, kind)
