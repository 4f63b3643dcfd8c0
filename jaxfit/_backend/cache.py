"""Compiles a program, or loads it from the folder in which every process keeps its programs.

A program is looked for first under a key of what it is made from, which spares tracing it. Where
that holds a user's own Python, it is traced, and looked for under a key of its StableHLO. Whatever
goes wrong with the folder or a file, the program is just compiled.
"""

import hashlib
import logging
import os
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from threading import Timer
from typing import Any

import jax
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from platformdirs import user_cache_path

from jaxfit._backend import keys

_MOST_BYTES = 2**30  # beyond which the programs that have gone unused for longest are deleted
_SUFFIX = ".program"
_PATIENCE = 3  # seconds of compiling, after which the user is told
_REMINDER = 60  # seconds before the user is told again
_told = -float("inf")


def compiled(
    lower: Callable[[], tuple[Any, Any]], device: Any, options: dict[str, Any], *made_from: Any
) -> tuple[Any, Any]:
    """``lower()`` gives a lowered program and notes on it. This gives it compiled, and the notes.

    ``made_from`` must be all that ``lower`` depends on.
    """
    folder = _folder()
    key = folder and keys.key(device, options, *made_from)
    if folder and key and (found := _load(folder, key, device)):
        return found
    with _announced():
        lowered, notes = lower()
        # A callback is Python of this process. And it is tracing that has JAX load LAPACK.
        text = lowered.as_text() if folder else ""
        if not folder or "callback" in text:
            return lowered.compile(options), notes
        if not key or "custom_call @" in text.replace("custom_call @xla_metadata", ""):
            key = keys.key(device, options, text)
            if key and (found := _load(folder, key, device)):
                return found[0], notes
        program = lowered.compile(options)
    if key:
        _store(folder, key, program, notes)
    return program, notes


def _folder() -> Path | None:
    """None if it is turned off, cannot be made, or is open to others: its files are code."""
    root, settings = os.environ.get("JAXFIT_CACHE_DIR"), jax.config.values
    if root == "" or not settings["jax_enable_compilation_cache"]:
        return None
    if settings["jax_compilation_cache_dir"]:
        return None  # the user has chosen JAX's cache, and what that loads cannot be saved again
    try:
        folder = (Path(root).expanduser() if root else user_cache_path("jaxfit")) / "programs"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError, RuntimeError:  # the second is for a user with no home
        return None
    private = os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)
    return folder if private else None


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _load(folder: Path, key: str, device: Any) -> tuple[Any, Any] | None:
    file = folder / f"{key}{_SUFFIX}"
    with suppress(Exception):
        data = file.read_bytes()
        checksum, payload = data[:32], data[32:]
        if checksum == _checksum(key, payload):
            (code, inputs, outputs), notes = pickle.loads(payload)
            program = deserialize_and_load(code, inputs, outputs, device.client, [device])
            with suppress(OSError):
                os.utime(file)
            return program, notes
    return None


def _store(folder: Path, key: str, program: Any, notes: Any) -> None:
    """A file gets its name only once it is whole, so another process never reads a part of one."""
    with suppress(Exception):
        payload = pickle.dumps((serialize(program), notes))
        _make_room(folder, len(payload))
        with NamedTemporaryFile(dir=folder, suffix=_SUFFIX, delete=False) as file:
            try:
                file.write(_checksum(key, payload) + payload)
                file.close()
                os.replace(file.name, folder / f"{key}{_SUFFIX}")
            finally:
                Path(file.name).unlink(missing_ok=True)


def _make_room(folder: Path, size: int) -> None:
    found = []
    for file in folder.glob(f"*{_SUFFIX}"):
        with suppress(FileNotFoundError):  # another process is making room too
            status = file.stat()
            found.append((status.st_mtime, status.st_size, file))
    for _, each, file in sorted(found, reverse=True):
        if (size := size + each) > _MOST_BYTES:
            file.unlink(missing_ok=True)


@contextmanager
def _announced() -> Iterator[None]:
    timer = Timer(_PATIENCE, _tell)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _tell() -> None:
    global _told
    if (now := time.monotonic()) > _told + _REMINDER:
        _told = now
        message = "jaxfit: compiling, which is done once for each model and kind of fit."
        logging.getLogger("jaxfit").warning(message)
