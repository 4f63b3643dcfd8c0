"""The row filter: an SQL expression, parsed so that its names are matched like any other."""

import json
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import duckdb

from jaxfit.catalog.database import literal

Node = dict[str, Any]


@dataclass(frozen=True)
class Condition:
    """One of the terms that `where` joins with AND."""

    tree: Node

    @property
    def names(self) -> list[str]:
        return [_name(node) for node in _nodes(self.tree, "COLUMN_REF")]

    def sql(self, alias: Callable[[str, bool], str]) -> str:
        """The term with each column replaced by `alias(name, is compared with text)`."""
        tree = deepcopy(self.tree)
        for comparison in _comparisons(tree):
            constants = _nodes(comparison, "CONSTANT")
            textual = any(node["literal"]["kind"] == "STRING" for node in constants)
            for node in _nodes(comparison, "COLUMN_REF"):
                node["column_names"] = [alias(_name(node), textual)]
        return _call("json_deserialize_sql", json.dumps(_select(tree))).removeprefix("SELECT ")


def parse_where(where: str) -> list[Condition]:
    if not isinstance(where, str):
        raise TypeError('For a table, where is an expression over its columns, as "flag == 0".')
    query = _parse(where)
    if query["error"]:
        raise ValueError(f"The filter {where!r} is not understood: {query['error_message']}.")
    # Whatever else parses after SELECT, such as a second statement, would be ignored or run.
    tree = query["statements"][0]["node"].get("select_list", [None])[0]
    if query != _select(tree) or any(_nodes(tree, "SUBQUERY")):
        raise ValueError(f"The filter {where!r} must be one expression. Join terms with AND.")
    terms = tree["children"] if tree["type"] == "CONJUNCTION_AND" else [tree]
    return [Condition(term) for term in terms]


def _select(tree: Node) -> Node:
    query = _parse("0")
    query["statements"][0]["node"]["select_list"] = [tree]
    return query


def _parse(expression: str) -> Node:
    return json.loads(_call("json_serialize_sql", f"SELECT ({expression}\n)"))


def _call(function: str, argument: str) -> str:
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
