"""Settings that shorten a short run. They are the process's, so only the command makes them."""

import os
import sys
from importlib import import_module
from pathlib import Path

import jax
import pyarrow as pa
from platformdirs import user_cache_path


def prepare_process() -> None:
    _keep_compiled_programs()
    _skip_idle_imports()


def _keep_compiled_programs() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = user_cache_path("jaxfit")
    if os.access(next(filter(Path.exists, (folder, *folder.parents))), os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _skip_idle_imports() -> None:
    """Each of these takes a third of a second, and is done without if it fails."""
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
