"""Settings that shorten a short run. They are the process's, so only the command makes them."""

import os
import sys
from pathlib import Path

import jax
import pyarrow as pa
from platformdirs import user_cache_path


def prepare_process() -> None:
    _keep_compiled_programs()
    _keep_pandas_out_of_arrow()


def _keep_compiled_programs() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = user_cache_path("jaxfit")
    if os.access(next(filter(Path.exists, (folder, *folder.parents))), os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _keep_pandas_out_of_arrow() -> None:
    """Arrow imports pandas, once, to see if its first array is a Series: a third of a second.

    It remembers a failure, and tries again if it is ever asked for a DataFrame.
    """
    sys.meta_path.insert(0, refusal := _RefusePandas())
    try:
        pa.array([0])
    finally:
        sys.meta_path.remove(refusal)


class _RefusePandas:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)
