"""Errors that say how to put the call right."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


def unknown(kind: str, name: object, known: Iterable[str]) -> ValueError:
    """The error for a name that is not among the known ones, with the close matches."""
    known = list(known)
    close = get_close_matches(str(name), known)
    hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
    listed = ", ".join(known[:40]) + (", ..." if len(known) > 40 else "")
    return ValueError(f"Unknown {kind} {name!r}.{hint} The choices are: {listed}.")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, which comes with jaxfit's '{extra}' extra. "
            f'In a clone of jaxfit, run: pip install ".[{extra}]"'
        ) from error
