"""The five jobs of the manual's first page, run as it prints them, on the data that it names."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import optimize

import jaxfit
from jaxfit.cli import main

ROOT = Path(__file__).parents[1]


def commands(page):
    """The flags of each `jaxfit fit` on a page, by the name of its file."""
    text = (ROOT / page).read_text(encoding="utf-8").replace("\\\n", "")
    found = re.findall(r"^jaxfit fit (\S+) (.*)", text, re.MULTILINE)
    return {name: shlex.split(flags) for name, flags in found}


@pytest.fixture
def run(reference_data, tmp_path, monkeypatch):
    """Runs a file's job, on all of its rows or on these, and gives the table that it writes."""
    monkeypatch.chdir(tmp_path)

    def run(name, rows=None):
        path, flags = Path(name), commands("docs/index.md")[name]
        if rows is None:
            [path] = reference_data.rglob(name)
        else:
            rows.to_parquet(path)
        assert main(["fit", str(path), *flags]) == 0
        output, report = (flags[flags.index(flag) + 1] for flag in ("-o", "--report"))
        page = Path(report).read_text(encoding="utf-8")
        assert "<h2>Best fits</h2>" in page
        assert ("(95%: " in page) == ("--interval" in flags)  # profiles are slow to compile
        if output.endswith(".xlsx"):
            return pd.read_excel(output, engine="openpyxl", dtype={"cell_line": str})
        return pd.read_csv(output)

    return run


def test_the_readme_has_the_manuals_five_jobs():
    assert commands("README.md") == commands("docs/index.md")
    assert len(commands("README.md")) == 5


@pytest.mark.slow
def test_a_supernova_survey(run, reference_data):
    fits = run("ztf_snia.csv")
    known = fits.merge(pd.read_csv(reference_data / "ztf_snia_best.csv"))
    assert (len(fits), len(known)) == (2354, 1310)
    assert (known.chi2 <= 1.01 * known.best_chi2).all()
    assert ((fits.status == "too_few_points") == (fits.n_points < 4)).all()

    ok = known[known.status == "converged"].query("fall > rise")
    assert len(ok) > 1000
    assert_allclose(ok.t_peak - ok.t0, ok.rise * np.log(ok.fall / ok.rise - 1), atol=0.01)


@pytest.mark.slow
def test_variable_stars(run, reference_data):
    points = pd.read_parquet(reference_data / "rrlyrae.parquet")
    published = points.groupby("star").period.first()[::20]
    fits = run("rrlyrae.parquet", points[points.star.isin(published.index)].drop(columns="period"))
    assert len(fits) == 5 * len(published)
    assert (fits.groupby("star").period.nunique() == 1).all()
    assert (abs(fits.groupby("star").period.first() / published - 1) < 1e-4).mean() >= 0.85


@pytest.mark.slow
def test_a_microlensing_season(run, reference_data):
    published = pd.read_csv(reference_data / "ogle_published.csv")
    fits = run("ogle.parquet").merge(published, on="event", suffixes=("", "_published"))
    assert len(fits) == 136
    assert (fits.chi2 <= 1.001 * fits.chi2_published).all()

    ok = fits[fits.status == "converged"]
    assert len(ok) > 80
    assert (abs(ok.t0 - ok.t0_published) < 1).mean() > 0.9
    assert abs(np.median(ok.t_e / ok.t_e_published) - 1) < 0.02


@pytest.mark.slow
def test_a_plate_screen(run, reference_data):
    """These plates come with no fits, so each clear response is fitted again by SciPy."""
    wells = pd.read_parquet(reference_data / "gdsc_plates.parquet")
    fits = run("gdsc_plates.parquet").set_index(["cell_line", "drug"])
    means = wells.pivot_table("signal", "plate", "role").loc[wells.plate].set_index(wells.index)
    wells = wells.assign(share=(wells.signal - means.blank) / (means.control - means.blank))
    curves = wells[wells.role == "drug"].groupby(["cell_line", "drug"])
    assert fits.n_points.to_dict() == curves.size().to_dict()

    def hill(dose, e0, einf, log_ec50, slope):
        return e0 + (einf - e0) / (1 + (np.exp(log_ec50) / dose) ** slope)

    def refit(key):
        dose, share = curves.get_group(key)[["dose_uM", "share"]].to_numpy(float).T
        start = [1, share.min(), np.log(dose).mean(), 1]
        found = optimize.least_squares(lambda p: hill(dose, *p) - share, start)
        return 2 * found.cost, np.exp(found.x[2])

    clear = fits.query("status == 'converged' and call == 'down'")
    assert len(clear) > 200
    chi2, ec50 = np.transpose([refit(key) for key in clear.index])
    assert (clear.chi2 <= 1.001 * chi2).all()
    assert np.isclose(clear.ec50, ec50, rtol=0.01, atol=0).mean() > 0.95


@pytest.mark.slow
def test_a_binding_experiment(run):
    [fit] = run("klotz1.csv").itertuples()
    assert_allclose(fit.k1, 0.958641, rtol=1e-4)  # the lecture's, of whose data these are rounded
    assert fit.k1_low < 0.958641 < fit.k1_high
    assert (fit.status, fit.preferred) == ("converged", "klotz1")


def test_a_brief_event_among_years_of_baseline_is_drawn_to_its_peak_over_whole_dates():
    hjd = np.linspace(2_458_000, 2_461_000, 3001)
    flux = 1 + 10 * np.exp(-0.5 * ((hjd - 2_460_742) / 1.5) ** 2)
    flare = jaxfit.fit("gaussian", hjd, flux, 0.1, fixed={"center": 2_460_742, "width": 1.5})
    axes = Figure().subplots()
    flare.plot(ax=axes)
    axes.figure.draw_without_rendering()

    [line] = (line for line in axes.lines if line.get_linestyle() == "-")
    assert_allclose(line.get_ydata().max(), 11, rtol=0.01)
    assert "2460000" in [label.get_text() for label in axes.get_xticklabels()]
