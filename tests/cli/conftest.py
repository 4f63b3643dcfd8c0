import io
import shlex

import pandas as pd
import pytest

from jaxfit.cli import main


@pytest.fixture(autouse=True)
def scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fits(capsys):
    """Run `jaxfit fit`, and read the table that it prints."""

    def fits(arguments):
        status = main(["fit", *shlex.split(arguments)])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return pd.read_csv(io.StringIO(printed.out))

    return fits
