"""What a run is, for its output's metadata, and its finished parts, for resuming it."""

import hashlib
import inspect
import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pyarrow as pa

import jaxfit
from jaxfit._backend.tracing import model_digest
from jaxfit.catalog.fitting import LINEAR, TableFit
from jaxfit.catalog.sources import Files
from jaxfit.catalog.writers import whole_file
from jaxfit.data.categories import with_categories
from jaxfit.models.base import as_model
from jaxfit.models.ties import tie
from jaxfit.parameters import Prior

_MANIFEST = "run.json"
_LISTED_VALUES = 64
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class Checkpoint:
    """A folder with a description of the run, and Arrow files for each finished part.

    A part's last file lists the sizes of its others. Its owner must hold the output's lock.
    """

    def __init__(self, folder: Path, run: dict[str, Any], resume: bool) -> None:
        self.folder, self.scratch = folder, folder / "scratch"
        described = json.dumps(run, sort_keys=True)
        # Parts carry their run's mark, so that even without the lock two runs never mix rows.
        self._mark = hashlib.sha256(described.encode()).hexdigest()[:12]
        manifest = folder / _MANIFEST
        if resume and manifest.exists():
            _refuse_changes(json.loads(manifest.read_text()), json.loads(described))
        elif manifest.exists():
            self.remove()
        elif folder.exists() and any(not p.name.startswith(".") for p in folder.iterdir()):
            raise FileExistsError(f"{folder} is in the way: the run keeps its progress there.")
        folder.mkdir(exist_ok=True)
        with whole_file(manifest) as file:
            file.write(described.encode())
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        self._sizes: dict[int, dict[str, int]] = {}
        for path in folder.glob(f"{self._mark}-done-*"):
            with suppress(json.JSONDecodeError):  # the run was killed as it wrote this
                self._sizes[int(path.name.rpartition("-")[2])] = json.loads(path.read_text())
        self._sizes = {i: sizes for i, sizes in self._sizes.items() if self._is_whole(i)}

    @property
    def done(self) -> set[int]:
        return set(self._sizes)

    def save(self, index: int, batches: list[dict[str, pa.Table]]) -> None:
        """Keep a part, whose batches each have a table of every kind."""
        if not self.folder.is_dir():
            raise self._lost()
        self._path(index, "done").unlink(missing_ok=True)
        sizes = {}
        for kind in batches[0] if batches else ():
            table = _joined([batch[kind] for batch in batches])
            with pa.OSFile(str(self._path(index, kind)), "wb") as file:
                with pa.ipc.new_stream(file, table.schema) as writer:
                    writer.write_table(table)
                sizes[kind] = file.tell()
        self._path(index, "done").write_text(json.dumps(sizes))
        self._sizes[index] = sizes

    def tables(self, kind: str) -> Iterator[pa.Table]:
        """Every part in order, or an error. Partitions can differ in their types; these do not."""
        parts = [index for index in sorted(self._sizes) if kind in self._sizes[index]]
        empty = [self._read(index, kind, lambda r: r.schema.empty_table()) for index in parts]
        schema = _joined(empty).schema if parts else None
        for index in parts:
            yield self._read(index, kind, lambda reader: reader.read_all()).cast(schema)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _path(self, index: int, kind: str) -> Path:
        return self.folder / f"{self._mark}-{kind}-{index:09}"

    def _is_whole(self, index: int) -> bool:
        paths = {self._path(index, kind): size for kind, size in self._sizes[index].items()}
        return all(path.exists() and path.stat().st_size == size for path, size in paths.items())

    def _read(self, index: int, kind: str, read: Callable[[Any], pa.Table]) -> pa.Table:
        if not self._is_whole(index):
            raise self._lost()
        with pa.OSFile(str(self._path(index, kind))) as file:
            return read(pa.ipc.open_stream(file))

    def _lost(self) -> OSError:
        return FileNotFoundError(
            f"Finished fits were removed from {self.folder} during the run, so the output "
            "was not written. Run again with resume to fit them anew."
        )


def _joined(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive")


def _refuse_changes(before: dict[str, Any], now: dict[str, Any]) -> None:
    if changed := [key for key in before | now if before.get(key) != now.get(key)]:
        raise ValueError(
            f"The run cannot be resumed, because these have changed: {', '.join(changed)}. "
            "Put them back, or start afresh without resume."
        )


def describe(
    table_fit: TableFit, options: dict[str, Any], rival: TableFit | None = None
) -> dict[str, Any]:
    """The model, the options that were given and the version, as JSON holds them."""
    options = options | ({"versus": _model_name(rival)} if rival else {})
    return {
        "model": _model_name(table_fit),
        "options": _as_json(options),
        "version": jaxfit.__version__,
    }


def fingerprint(
    table_fit: TableFit,
    files: Files | None,
    description: dict[str, Any],
    rival: TableFit | None = None,
) -> dict[str, Any]:
    """Everything that decides the result, under the name by which a change is reported."""
    paths = files.on_disk if files else []
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return description["options"] | {
        "the input files": _digest(repr(stamps).encode()),
        "the model": [_model_digest(each) for each in (table_fit, rival) if each],
        "the version of jaxfit": description["version"],
    }


def _model_name(table_fit: TableFit) -> str:
    model = table_fit.model
    return LINEAR if model == LINEAR else as_model(model, table_fit.options.get("p0")).name


def _model_digest(table_fit: TableFit) -> str:
    if table_fit.model == LINEAR:
        return LINEAR
    model = as_model(table_fit.model, table_fit.options.get("p0"))
    facts: list[Any] = [model.name, model.names, dict(model.defaults), dict(model.bounds)]
    for function in () if model.built_in else (model.function, model.guess):
        with suppress(OSError, TypeError):  # not every callable has a source
            facts.append(inspect.getsource(function))  # type: ignore[arg-type]
    model, selection = tie(model, table_fit.options.get("tied", {})), table_fit.selection
    if not model.built_in:
        function = with_categories(model, selection.categorical).function
        facts.append(model_digest(function, len(selection.x), len(model.names)))
    return _digest(_ADDRESS.sub("", repr(facts)).encode())


def _as_json(value: Any) -> Any:
    """An option's value, in enough detail that any change to it shows."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {str(name): _as_json(item) for name, item in value.items()}
    if isinstance(value, Prior):
        given = value._asdict().items()
        return _as_json({n: v for n, v in given if v is not Prior._field_defaults[n]})
    if isinstance(value, list | tuple):
        return [*map(_as_json, value)]
    if hasattr(value, "__dataclass_fields__"):
        return _as_json(asdict(value))
    if hasattr(value, "log_prob"):  # a NumPyro distribution
        return {type(value).__name__: _as_json(jax.tree.leaves(value))}
    if hasattr(value, "iloc"):  # a pandas Series
        return {
            "index": _digest(repr(value.index.tolist()).encode()),
            "values": _as_json(value.to_numpy()),
        }
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        if array.size <= _LISTED_VALUES:
            return _as_json(array.tolist())
        data = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
        return f"array of shape {array.shape}, {_digest(data)}"
    return _ADDRESS.sub("", repr(value))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
