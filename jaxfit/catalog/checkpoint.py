"""The finished parts of a run, kept on disk so that it can go on after a kill."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from jaxfit.catalog.writers import whole_file

_MANIFEST = "run.json"


class Checkpoint:
    """A folder with a description of the run, and Arrow files for each finished part."""

    def __init__(self, folder: Path, run: dict[str, Any], resume: bool) -> None:
        self.folder, self.scratch = folder, folder / "scratch"
        described = json.dumps(run, sort_keys=True)
        # Parts carry their run's mark, so that two runs with one output never mix their rows.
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

    @property
    def done(self) -> set[int]:
        return {int(path.name.rpartition("-")[2]) for path in self._parts("done")}

    def save(self, index: int, batches: list[dict[str, pa.Table]]) -> None:
        """Keep a part, whose batches each have a table of every kind."""
        self._path(index, "done").unlink(missing_ok=True)
        for kind in batches[0] if batches else ():
            table = pa.concat_tables(batch[kind] for batch in batches)
            with pa.ipc.new_file(str(self._path(index, kind)), table.schema) as writer:
                writer.write_table(table)
        self._path(index, "done").touch()

    def tables(self, kind: str) -> Iterator[pa.Table]:
        """The parts in order. Partitions can differ in the types of their ids; these do not."""
        paths = self._parts(kind)
        schemas = [_schema(path) for path in paths]
        schema = pa.unify_schemas(schemas, promote_options="permissive") if paths else None
        for path in paths:
            with pa.OSFile(str(path)) as file:
                yield pa.ipc.open_file(file).read_all().cast(schema)

    def remove(self) -> None:
        shutil.rmtree(self.folder)

    def _path(self, index: int, kind: str) -> Path:
        return self.folder / f"{self._mark}-{kind}-{index:09}"

    def _parts(self, kind: str) -> list[Path]:
        return sorted(self.folder.glob(f"{self._mark}-{kind}-*"))


def _schema(path: Path) -> pa.Schema:
    with pa.OSFile(str(path)) as file:
        return pa.ipc.open_file(file).schema


def _refuse_changes(before: dict[str, Any], now: dict[str, Any]) -> None:
    if changed := [key for key in before | now if before.get(key) != now.get(key)]:
        raise ValueError(
            f"The run cannot be resumed, because these have changed: {', '.join(changed)}. "
            "Put them back, or start afresh without resume."
        )
