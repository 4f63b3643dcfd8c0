import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def reference_data():
    """The folder of public reference data, which is not part of the repository."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("JAXFIT_REFERENCE_DATA", default))
    if not folder.is_dir():
        pytest.skip("no reference data: set JAXFIT_REFERENCE_DATA to its folder")
    return folder
