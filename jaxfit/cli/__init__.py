"""The `jaxfit` command. Nothing heavy is imported until the arguments have been read."""

import atexit
import gc
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from jaxfit.cli.arguments import make_parser

_MISTAKES = (ValueError, TypeError, OSError, ImportError)
_MISTAKES_IN_A_MODEL = (ArithmeticError, AttributeError, LookupError, NameError, SyntaxError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    arguments = make_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _load(arguments.command, own_process=argv is None).run(arguments)
    except BrokenPipeError:  # as in `jaxfit fit ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("jaxfit: interrupted. A run with -o can go on with --resume.", file=sys.stderr)
        return 130
    except (*_MISTAKES, *_MISTAKES_IN_A_MODEL) as error:
        place = _place_in_model(error, getattr(arguments, "model", ""))
        if arguments.traceback or not (place or isinstance(error, _MISTAKES)):
            raise
        print(f"jaxfit: error: {place}{error}", file=sys.stderr)
        return 1
    return 0


def _load(command: str, own_process: bool) -> Any:
    if not own_process:
        return import_module(f"jaxfit.cli.{command}")
    # Searching for garbage is time lost among imports, which make none, and at the exit.
    atexit.register(gc.freeze)
    gc.disable()
    module = import_module(f"jaxfit.cli.{command}")
    gc.freeze()
    gc.enable()
    return module


def _place_in_model(error: BaseException, model: str) -> str:
    """Where in the user's own file an error arose, if it did."""
    if isinstance(error, SyntaxError):
        return "SyntaxError: "  # its message has the file and line
    file = Path(model.rpartition(":")[0])
    frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename) == file]
    return f"{file}, line {frames[-1].lineno}: {type(error).__name__}: " if frames else ""


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"jaxfit: warning: {message}", file=sys.stderr)
