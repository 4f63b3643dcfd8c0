"""Runs from file to file: their outputs, and stopping and resuming them."""

import json
import operator
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import jaxfit
from jaxfit.catalog import fit_to_file
from jaxfit.catalog.fitting import TableFit, read_call
from jaxfit.catalog.run import open_catalog
from jaxfit.catalog.tabulation import Tabulation
from tests import hogg

OPTIONS = {"x": "x", "y": "y", "sigma": "sigma", "by": "id", "batch_points": 200}


@pytest.fixture
def catalog(lines, tmp_path):
    lines.to_parquet(tmp_path / "lines.parquet")
    return tmp_path / "lines.parquet"


@pytest.fixture
def fitted(monkeypatch):
    """The batches that have been fitted. The third of all is interrupted, as by Ctrl-C."""
    batches, fit = [], TableFit.fit

    def interrupted(table_fit, curves):
        batches.append(curves.first)
        if len(batches) == 3:
            raise KeyboardInterrupt
        return fit(table_fit, curves)

    monkeypatch.setattr(TableFit, "fit", interrupted)
    return batches


def test_residuals_flags_and_metadata(lines, tmp_path):
    outlier = lines.index[lines.id == lines.id.mode()[0]][3]
    lines.loc[outlier, "y"] += 30
    output, residuals = tmp_path / "fits.parquet", tmp_path / "points.csv"
    options = OPTIONS | {"clip": 6, "where": "x < 9.9"}
    counts = fit_to_file("line", lines, output, residuals=residuals, **options)

    assert counts == {"converged": 40}
    assert json.loads(pq.read_schema(output).metadata[b"jaxfit"]) == {
        "model": "line",
        "options": options,
        "version": jaxfit.__version__,
    }
    points = pd.read_csv(residuals)
    assert points.id.tolist() == lines.id.tolist()
    assert points.index[points.clipped].tolist() == [outlier]
    assert points.used.tolist() == ((lines.x < 9.9) & (lines.index != outlier)).tolist()
    curve = lines[(lines.id == lines.id[outlier]) & (lines.x < 9.9)]
    good = curve.drop(outlier)
    line = np.polyfit(good.x, good.y, 1, w=1 / good.sigma)
    np.testing.assert_allclose(points.residual[curve.index], curve.y - np.polyval(line, curve.x))
    assert {path.name for path in tmp_path.iterdir()} == {"fits.parquet", "points.csv"}


def test_a_mixture_names_its_curves_and_its_outliers(tmp_path):
    table = pd.DataFrame({"id": "hogg", "x": hogg.x, "y": hogg.y, "sigma": hogg.sigma_y})
    output, residuals = tmp_path / "fits.tsv", tmp_path / "points.csv"
    options = {"mixture": True, "interval": True, "residuals": residuals}
    fit_to_file("line", table, output, **OPTIONS, **options)
    [fit] = pd.read_csv(output, sep="\t").itertuples()
    assert fit.id == "hogg"
    assert fit.slope_low < 2.255 < fit.slope_high  # the median, by integration on a grid
    assert pd.read_csv(residuals).outlier_probability[1:4].min() > 0.8


def test_a_resumed_run_fits_only_the_rest_and_gives_the_same_file(catalog, tmp_path, fitted):
    output = tmp_path / "fits.csv"
    with pytest.raises(KeyboardInterrupt):
        fit_to_file("line", catalog, output, **OPTIONS)
    assert not output.exists()
    fit_to_file("line", catalog, output, resume=True, **OPTIONS)
    assert min(fitted[3:]) == fitted[2]
    fit_to_file("line", catalog, tmp_path / "straight.csv", **OPTIONS)
    assert output.read_bytes() == (tmp_path / "straight.csv").read_bytes()
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize(
    "second", [{"output": "fits.csv"}, {"output": "b.csv", "residuals": "r.csv"}]
)
def test_a_second_run_cannot_take_an_output(catalog, tmp_path, monkeypatch, second):
    def intrude(result):
        with pytest.raises(FileExistsError, match="Another run is writing"):
            fit_to_file("line", catalog, **second, **OPTIONS)

    monkeypatch.chdir(tmp_path)
    fit_to_file("line", catalog, "fits.csv", residuals="r.csv", on_result=intrude, **OPTIONS)
    assert len(pd.read_csv("fits.csv")) == 40


def test_a_killed_run_leaves_no_lock(catalog, tmp_path):
    hold = "import sys, filelock; l = filelock.FileLock(sys.argv[1]); l.acquire(); print(); input()"
    command = [sys.executable, "-uc", hold, tmp_path / ".fits.csv.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(FileExistsError, match="Another run"):
            fit_to_file("line", catalog, tmp_path / "fits.csv", **OPTIONS)
        holder.kill()
    assert fit_to_file("line", catalog, tmp_path / "fits.csv", resume=True, **OPTIONS).total() == 40


@pytest.mark.parametrize(
    "damage",
    [os.remove, lambda part: os.truncate(part, 100), lambda part: shutil.rmtree(part.parent)],
)
def test_no_output_lacks_a_part(catalog, tmp_path, damage):
    def spoil(result):
        for part in tmp_path.glob("*.partial/*-fits-*0"):
            damage(part)

    output = tmp_path / "fits.csv"
    with pytest.raises(FileNotFoundError, match="removed from"):
        fit_to_file("line", catalog, output, on_result=spoil, **OPTIONS)
    assert not output.exists()
    fit_to_file("line", catalog, output, resume=True, **OPTIONS)
    assert pd.read_csv(output).id.nunique() == 40


def test_what_fits_cannot_hold_is_refused_before_the_fit(lines, tmp_path, fitted):
    def line(x, β):
        return β * x

    output = tmp_path / "fits.fits"
    with pytest.raises(ValueError, match="FITS cannot name a column 'β'"):
        fit_to_file(line, lines, output, **OPTIONS)
    with pytest.raises(ValueError, match="FITS cannot name a column 'étoile'"):
        fit_to_file("line", {"étoile": ["a"], "1": [2], "2": [3]}, output, wide=True)
    with pytest.raises(ValueError, match="holds 999 columns"):
        fit_to_file("linear", lines, output, x=[f"x{i}" for i in range(500)], y="y")
    assert not fitted


@pytest.mark.parametrize("key", ["status", "slope_low", "aic", "used"])
def test_a_key_with_the_name_of_a_result_is_refused_before_the_fit(tmp_path, fitted, key):
    extras = {"interval": True, "diagnostics": True, "residuals": tmp_path / "points.csv"}
    for table, options in [
        ({key: [1], "t": [1], "od": [1]}, {"x": "t", "y": "od", "by": key}),
        ({key: ["a"], "1": [2], "2": [3]}, {"wide": True}),
    ]:
        with pytest.raises(ValueError, match=f"would be called '{key}'"):
            fit_to_file("line", table, tmp_path / "fits.csv", **options, **extras)
    assert not fitted


def test_every_column_is_known_before_the_fit(lines):
    table_fit = read_call("line", **OPTIONS)
    tabulation = Tabulation(interval="wald", diagnostics=True, residuals=True)
    with open_catalog(table_fit, lines) as catalog:
        tables, _ = tabulation(table_fit, next(catalog.batches()))
    for kind, names in tabulation.column_names(table_fit).items():
        assert {"id", *names} == {*tables[kind].column_names}


def test_an_interval_leaves_its_method_to_the_result(lines, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(jaxfit.FitResult, "interval", lambda *_, **kw: calls.append(kw) or {})
    for interval in True, "wald":
        fit_to_file("line", lines[:20], tmp_path / "fits.csv", interval=interval, **OPTIONS)
    assert calls == [{}, {"method": "wald"}]


def test_resuming_refuses_what_has_changed(catalog, tmp_path, fitted):
    combine = operator.add

    def line(x, intercept, slope):
        return combine(intercept, slope * x)

    def run(**changes):
        return fit_to_file(line, catalog, tmp_path / "fits.csv", resume=True, **OPTIONS | changes)

    with pytest.raises(KeyboardInterrupt):
        run()
    with pytest.raises(ValueError, match="have changed: clip"):
        run(clip=5)
    combine = operator.sub
    with pytest.raises(ValueError, match="have changed: the model"):
        run()
    combine = operator.add
    os.utime(catalog, (0, 0))
    with pytest.raises(ValueError, match="have changed: the input files"):
        run()


def test_the_input_is_never_overwritten(catalog, tmp_path):
    before = catalog.read_bytes()
    (tmp_path / "link.parquet").symlink_to(catalog)
    for table, output in [(catalog, catalog), (catalog, tmp_path / "link.parquet")]:
        with pytest.raises(ValueError, match="part of the input"):
            fit_to_file("line", table, output, **OPTIONS)
    with pytest.raises(ValueError, match="part of the input"):
        fit_to_file("line", tmp_path, tmp_path / "a.csv", residuals=catalog, **OPTIONS)
    assert catalog.read_bytes() == before


def test_a_refused_run_leaves_nothing_behind(catalog, tmp_path):
    with pytest.raises(ValueError, match="must end in one of"):
        fit_to_file("line", catalog, tmp_path / "fits.json", **OPTIONS)
    with pytest.raises(ValueError, match="no rows that pass the filter"):
        fit_to_file("line", catalog, tmp_path / "fits.csv", **OPTIONS, where="id < 0")
    with pytest.raises(ValueError, match="Unknown column"):
        fit_to_file("line", catalog, tmp_path / "fits.csv", **OPTIONS | {"y": "z"})
    assert list(tmp_path.iterdir()) == [catalog]
