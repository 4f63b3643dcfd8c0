"""Find the header among the first rows of a text file or a worksheet."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from jaxfit.catalog.names import fold
from jaxfit.catalog.request import Request

SEARCHED_ROWS = 1000
_POSITIONAL = re.compile(r"col\d+")


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]
    width: int
    """The number of cells in a row, counting unnamed ones at its end."""
    skip: int
    """The number of rows before the data."""
    matches: int
    """How many of the requested names it has."""


def find_header(rows: Iterable[list[str]], request: Request, in_path: Iterable[str]) -> Header:
    """The first row with the most of the requested names, which passes over titles and notes.

    Columns without a name are `col1`, `col2`, ...; asking for those alone means there is no header.
    """
    wanted = {*map(fold, request.names)} - {*map(fold, in_path)}
    positional = not request.wide and all(map(_POSITIONAL.fullmatch, wanted))
    seen: list[tuple[list[str], int]] = []
    for row in islice(rows, SEARCHED_ROWS):
        cells = [] if positional and row and row[0].startswith("#") else _uncommented(row)
        seen.append((cells, len(wanted.intersection(map(fold, cells)))))
        if wanted and seen[-1][1] == len(wanted) and len(cells) > 1:
            break

    filled = [sum(map(bool, cells)) for cells, _ in seen]
    if not any(filled):
        return Header((), 0, 0, 0)
    full = max(filled) / 2
    index = max(range(len(seen)), key=lambda i: (seen[i][1], filled[i] > full))
    cells, matches = seen[index]
    numbered = tuple(f"col{i + 1}" for i in range(len(cells)))
    if positional and not matches:
        return Header(numbered, len(cells), index, len(wanted.intersection(numbered)))
    last = max(i for i, cell in enumerate(cells) if cell)
    names = tuple(cell or number for cell, number in zip(cells[: last + 1], numbered, strict=False))
    return Header(names, len(cells), index + 1, matches)


def _uncommented(row: list[str]) -> list[str]:
    """A row's cells, trimmed, and without the `#` that NumPy and TOPCAT put before a header."""
    cells = [cell.strip() for cell in row]
    if cells and cells[0].startswith("#"):
        cells[0] = cells[0].lstrip("# ") or cells[0]
    return cells
