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
    """Run the command, and return its exit status. Given `argv`, it changes no global setting."""
    arguments = make_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            name = "jaxfit.cli.demo" if arguments.command == "demo" else "jaxfit.cli.commands"
            module = _start_process(name) if argv is None else import_module(name)
            getattr(module, arguments.command)(arguments)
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


def _start_process(name: str) -> Any:
    """Import a command's module, with settings that shorten a short run.

    They are the whole process's, so only the command makes them and the library never does.
    """
    gc.disable()  # imports make many objects and no garbage, so searching them is time lost
    _skip_idle_imports()
    module = import_module(name)
    gc.freeze()
    gc.enable()
    atexit.register(gc.freeze)  # and so is the last search, at the exit
    return module


def _skip_idle_imports() -> None:
    """Each of these takes a third of a second, and is done without if it fails."""
    import pyarrow as pa

    sys.meta_path.insert(0, refusal := _Refusal())
    try:
        # Arrow looks for pandas once, to see if its first array is a Series. It looks again if it
        # is ever asked for a DataFrame.
        pa.array([0])
        import_module("numpy.testing")  # which SciPy loads, and which looks for pytest
    finally:
        sys.meta_path.remove(refusal)


class _Refusal:
    def find_spec(self, name: str, *_: object) -> None:
        if name in ("pandas", "pytest"):
            raise ModuleNotFoundError(name)


def _place_in_model(error: BaseException, model: str) -> str:
    """Where in the user's own file an error arose, if it did."""
    if isinstance(error, SyntaxError):
        return "SyntaxError: "  # its message has the file and line
    file = Path(model.rpartition(":")[0])
    frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename) == file]
    return f"{file}, line {frames[-1].lineno}: {type(error).__name__}: " if frames else ""


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"jaxfit: warning: {message}", file=sys.stderr)
