import os
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

# Most of the time goes to compiling, so the processes of one run share what they compile.
_PROGRAMS = TemporaryDirectory(prefix="jaxfit-tests-")
os.environ.setdefault("JAXFIT_CACHE_DIR", _PROGRAMS.name)
os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)


@pytest.fixture(scope="session")
def reference_data():
    """The folder of public reference data, which is not part of the repository."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("JAXFIT_REFERENCE_DATA", default))
    if not folder.is_dir():
        pytest.skip("no reference data: set JAXFIT_REFERENCE_DATA to its folder")
    return folder
