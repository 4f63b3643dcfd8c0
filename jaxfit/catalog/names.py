"""Find the column that a name means."""

import unicodedata
from collections.abc import Sequence


def fold(name: str) -> str:
    """A name without what people do not mean by it: case and stray spaces."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def find(name: str, header: Sequence[str]) -> int | None:
    """The column's position. The exact spelling wins, so `r` and `R` can be different bands."""
    matches = [i for i, column in enumerate(header) if column == name]
    matches = matches or [i for i, column in enumerate(header) if fold(column) == fold(name)]
    if len(matches) > 1:
        places = " and ".join(str(i + 1) for i in matches)
        raise ValueError(f"The name {name!r} fits columns {places}. Rename one of them.")
    return matches[0] if matches else None


def find_nested(name: str, header: Sequence[str]) -> tuple[int, str] | None:
    """The position of the column that holds `lc.mjd`, and the field left to look up in it."""
    parts = name.split(".")
    for length in range(len(parts), 0, -1):
        position = find(".".join(parts[:length]), header)
        if position is not None:
            return position, ".".join(parts[length:])
    return None
