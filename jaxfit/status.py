"""How a curve's fit ended, and the wording of warnings and errors."""

import inspect
import traceback
import warnings
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from enum import IntEnum
from importlib import import_module
from itertools import takewhile
from types import ModuleType
from typing import Any

import numpy as np


class Status(IntEnum):
    """The outcome of one curve's fit. Only ``CONVERGED`` counts as ``ok``."""

    CONVERGED = 0
    """A minimum was found, and the data determine every parameter."""
    UNDETERMINED = 1
    """The fit is as good as it can be, but the data leave some parameter open."""
    OVERCLIPPED = 2
    """So many points were taken for outliers that the model is in doubt."""
    MAX_ITERATIONS = 3
    """The solver was still making progress after ``max_iter`` steps."""
    STALLED = 4
    """No step lowers the cost, but this is not a minimum: the model may jump here."""
    NONFINITE = 5
    """The model is not finite at the start."""
    TOO_FEW_POINTS = 6
    """There are fewer usable points than parameters to fit."""
    BAD_DATA = 7
    """A value cannot be fitted, such as an infinite y or a sigma of zero."""
    NO_CONTROL = 8
    """The curve is to be normalised, and its plate has no usable control."""


class FitWarning(UserWarning):
    """Some curves of a call did not end as ``CONVERGED``, or their intervals are approximate."""


def count_statuses(status: Any) -> dict[str, int]:
    """How many curves ended with each status that occurs, by its lower-case name."""
    counts = np.bincount(np.ravel(status), minlength=len(Status))
    return {each.name.lower(): int(counts[each]) for each in Status if counts[each]}


def warn_of_worst(status: Any, explain: Callable[[tuple], str]) -> None:
    """``warn_of_failures``, with ``explain(index)`` for one of the curves that fared worst."""
    if not np.any(status):
        return
    index = np.unravel_index(np.argmax(status), np.shape(status))
    subject = f"Curve {', '.join(map(str, index))}" if index else "It"
    warn_of_failures(status, f"{subject} {explain(index)}.")


def warn_of_failures(status: Any, example: str = "") -> None:
    """Give one warning that counts the curves that are not ``ok``, if there are any."""
    if not np.any(status):
        return
    counts = count_statuses(status)
    counts.pop("converged", None)
    listed = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    message = f"{sum(counts.values()):,} of {np.size(status):,} curves are not ok: {listed}."
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    inside = takewhile(
        lambda frame: frame.f_globals.get("__name__", "").startswith("jaxfit."), frames
    )
    warnings.warn(f"{message} {example}".strip(), FitWarning, stacklevel=len(list(inside)) + 1)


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
