"""The example that fits a HATS catalog from LSDB."""

import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_lsdb_partitions():
    found = runpy.run_path(str(EXAMPLES / "lsdb_partitions.py"), run_name="__main__")
    assert len(found["fits"]) == 2000
    assert 0.63 < found["within"] < 0.73
