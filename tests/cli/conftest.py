import io
import shlex

import pandas as pd
import pytest

from jaxfit.cli import main, startup


@pytest.fixture(autouse=True)
def private_process(monkeypatch, tmp_path):
    """The command's cache is a setting of the process, which other tests share."""
    monkeypatch.setattr(startup, "_keep_compiled_programs", lambda: None)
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
