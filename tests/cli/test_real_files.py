"""One command for each public sample, checked against what other libraries read from it."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from astropy.table import Table


@pytest.fixture
def samples(reference_data, monkeypatch):
    monkeypatch.chdir(reference_data)


pytestmark = pytest.mark.usefixtures("samples")


def slope(x, y, sigma):
    x, y, sigma = (np.asarray(values, float) for values in (x, y, sigma))
    known = np.isfinite(y)
    return np.polyfit(x[known] - x[0], y[known], 1, w=1 / sigma[known])[0]


@pytest.mark.parametrize("half", ["HEAD", "PHOT"])
def test_snana(fits, half):
    found = fits(
        f"formats/DES-SN5YR_LOWZ_{half}.FITS.gz --model line "
        "--x MJD --y FLUXCAL --sigma FLUXCALERR --by SNID"
    )
    head, phot = (Table.read(f"formats/DES-SN5YR_LOWZ_{h}.FITS.gz") for h in ("HEAD", "PHOT"))
    assert found.SNID.tolist() == [name.strip() for name in head["SNID"]]
    last = phot[head["PTROBS_MIN"][-1] - 1 : head["PTROBS_MAX"][-1]]
    assert found.slope.iloc[-1] == pytest.approx(
        slope(last["MJD"], last["FLUXCAL"], last["FLUXCALERR"])
    )


def test_ecsv(fits):
    path = "formats/tev-000119-lc.ecsv"
    found, table = (
        fits(f"{path} --model line --x time_min --y flux --sigma flux_err"),
        Table.read(path),
    )
    expected = slope(table["time_min"], table["flux"], table["flux_err"])
    np.testing.assert_allclose(found.slope, [expected])


@pytest.mark.parametrize(
    ("name", "key", "x"),
    [
        ("agn_example", "objectId", "cjd"),
        ("sso_ztf_lc_aggregated_202504_three_obj", "ssnamenr", "Phase"),
    ],
)
def test_list_columns(fits, name, key, x):
    path = f"formats/{name}.parquet"
    found = fits(f"{path} --model line --x {x} --y cmagpsf --sigma csigmapsf --by {key},cfid")
    points = pd.read_parquet(path).dropna(subset=x).explode([x, "cmagpsf", "csigmapsf", "cfid"])
    curves = [curve for _, curve in points.groupby([key, "cfid"], sort=False)]
    assert found.n_points[found.n_points > 0].tolist() == [c.cmagpsf.count() for c in curves]
    first = curves[0]
    assert found.slope[0] == pytest.approx(slope(first[x], first.cmagpsf, first.csigmapsf))


def test_a_null_nested_curve(fits):
    found = fits(
        "formats/vsx-x-ztfdr22_lc-m31.parquet --model line --x ztf.lc.hmjd --y ztf.lc.mag "
        "--sigma ztf.lc.magerr --by Name,ztf.filterid --where 'ztf.lc.catflags == 0'"
    )
    assert found[["Name", "status"]].values.tolist() == [["S And", "too_few_points"]]


def test_hats(fits):
    found = fits(
        "formats/hats_synthetic --model line --x sources.mjd --y sources.mag --sigma 0.1 "
        "--by id,sources.band"
    )
    objects = pq.read_table("formats/hats_synthetic/dataset").to_pylist()
    expected = {
        (row["id"], band): row["sources"]["band"].count(band)
        for row in objects
        for band in row["sources"]["band"]
    }
    assert found.set_index(["id", "sources.band"]).n_points.to_dict() == expected


def test_periods_from_a_column(fits):
    found = fits(
        "rrlyrae.parquet --model fourier:1 --x mjd --y mag --sigma mag_err --by star,band "
        "--fix period=period --where 'mag < 90'"
    )
    curves = pd.read_parquet("rrlyrae.parquet").query("mag < 90").groupby(["star", "band"])
    assert len(found) == curves.ngroups
    curve = curves.get_group((found.star[7], found.band[7]))
    phase = 2 * np.pi * curve.mjd / curve.period
    design = np.column_stack([np.ones(len(curve)), np.cos(phase), np.sin(phase)])
    weight = 1 / curve.mag_err.to_numpy()
    chi2 = np.linalg.lstsq(design * weight[:, None], curve.mag * weight)[1][0]
    assert found.chi2[7] == pytest.approx(chi2)


def test_the_wide_screen_matches_its_long_form(fits):
    found = fits("sarcoma_wide.tsv --model line --wide --sigma 1")
    curves = pd.read_csv("sarcoma.csv").groupby("name", sort=False)
    expected = [slope(c.dose_nM, c.viability, np.ones(len(c))) for _, c in list(curves)[:200]]
    np.testing.assert_allclose(found.slope, expected, rtol=1e-6)
