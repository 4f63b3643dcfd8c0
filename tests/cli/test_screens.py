"""The manual's commands for screens, on the public data that it names."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxfit.cli import main

pytestmark = pytest.mark.slow

MANUAL = Path(__file__).parents[2] / "docs" / "screens.md"


@pytest.fixture
def run(reference_data):
    def run(name):
        text = MANUAL.read_text(encoding="utf-8").replace("\\\n", "")
        [flags] = re.findall(rf"^jaxfit fit {name} (.*)", text, re.MULTILINE)
        assert main(["fit", str(reference_data / name), *shlex.split(flags)]) == 0
        return reference_data / name

    return run


def test_raw_plates_become_a_hit_list_and_a_report(run):
    wells = pd.read_parquet(run("gdsc_plates.parquet"))
    means = wells.pivot_table("signal", "plate", "role").loc[wells.plate].set_index(wells.index)
    wells["share"] = (wells.signal - means.blank) / (means.control - means.blank)
    curves = wells[wells.role == "drug"].groupby(["cell_line", "drug"]).share
    hits = pd.read_excel("hits.xlsx", engine="openpyxl", dtype={"cell_line": str})
    hits = hits.set_index(["cell_line", "drug"]).sort_index()
    assert hits.n_points.tolist() == curves.size().tolist()
    assert np.median(abs(hits.auc - curves.mean())) < 0.02
    assert not (hits.call[curves.mean() < 0.7] == "flat").any()
    assert (hits.call[curves.min() > 0.85] == "down").mean() < 0.01
    assert "The median Z′ of 917 plates is 0.58" in Path("screen.html").read_text(encoding="utf-8")


def test_the_calls_agree_with_curvecurator(run):
    published = pd.read_csv(run("kinobeads.tsv"), sep="\t", index_col="Name")["Curve Regulation"]
    calls = pd.read_csv("hits.csv", index_col="Name").call
    assert (calls[published.index[published == "down"]] == "down").mean() >= 0.9
    assert calls[published.index[published == "not"]].isin(["up", "down"]).mean() <= 0.05
