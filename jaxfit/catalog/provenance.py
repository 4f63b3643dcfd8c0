"""Describe a run: for the output's metadata, and to tell whether it can be resumed."""

import hashlib
import inspect
import json
import re
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np

import jaxfit
from jaxfit._backend import tracing
from jaxfit.catalog.files import Files
from jaxfit.catalog.job import LINEAR, Job
from jaxfit.models.base import as_model

_LISTED_VALUES = 64
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def describe(job: Job, arguments: dict[str, Any]) -> dict[str, Any]:
    """The model, the options that were given and the version, as JSON holds them."""
    given = {name: value for name, value in arguments.items() if value is not None}
    return {
        "model": LINEAR if job.model == LINEAR else as_model(job.model, job.options.get("p0")).name,
        "options": json.loads(json.dumps(given, default=_plain)),
        "version": jaxfit.__version__,
    }


def fingerprint(job: Job, files: Files | None, description: dict[str, Any]) -> dict[str, Any]:
    """Everything that decides the result, under the name by which a change is reported."""
    paths = files.on_disk if files else []
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return description["options"] | {
        "the input files": _digest(repr(stamps).encode()),
        "the model": LINEAR if job.model == LINEAR else _model_digest(job),
        "the version of jaxfit": description["version"],
    }


def _model_digest(job: Job) -> str:
    model = as_model(job.model, job.options.get("p0"))
    facts = [model.name, model.names, dict(model.defaults), dict(model.bounds)]
    if not model.built_in:
        for function in (model.function, model.guess):
            with suppress(OSError, TypeError):  # not every callable has a source
                facts.append(inspect.getsource(function))  # type: ignore[arg-type]
        # The trace shows the globals and helpers that the model uses, but some need other shapes.
        with suppress(TypeError, ValueError, IndexError):
            x = tuple(np.ones(7) for _ in job.request.x) if job.request.x[1:] else np.ones(7)
            trace, _ = tracing.trace(tracing.unjitted(model.function), x, *[1.0] * len(model.names))
            facts += [str(trace), *(_digest(np.asarray(c).tobytes()) for c in trace.consts)]
    return _digest(_ADDRESS.sub("", repr(facts)).encode())


def _plain(value: Any) -> Any:
    if hasattr(value, "__dataclass_fields__"):
        return asdict(value)
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        if array.size <= _LISTED_VALUES:
            return array.tolist()
        return f"array of shape {array.shape}, {_digest(array.tobytes())}"
    return _ADDRESS.sub("", repr(value))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
