"""The public samples, checked against what other libraries read from them."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from astropy.table import Table


@pytest.fixture(autouse=True)
def samples(reference_data, monkeypatch):
    monkeypatch.chdir(reference_data)


def points(x, y):
    return [(a, b) for a, b in zip(x, y, strict=True) if not np.isnan(a + b)]


def grouped(frame, by, x, y):
    return {key: points(rows[x], rows[y]) for key, rows in frame.groupby(by, sort=False)}


@pytest.mark.parametrize("half", ["HEAD", "PHOT"])
def test_snana(read, half):
    head, phot = (Table.read(f"formats/DES-SN5YR_LOWZ_{h}.FITS.gz") for h in ("HEAD", "PHOT"))
    mjd, flux = np.array(phot["MJD"]), np.array(phot["FLUXCAL"])
    found = read(f"formats/DES-SN5YR_LOWZ_{half}.FITS.gz", x="MJD", y="FLUXCAL", by="SNID")
    assert found == {
        name.strip(): points(mjd[first - 1 : last], flux[first - 1 : last])
        for name, first, last in head.iterrows("SNID", "PTROBS_MIN", "PTROBS_MAX")
    }


def test_ecsv(read):
    table = Table.read(path := "formats/tev-000119-lc.ecsv")
    assert read(path, x="time_min", y="flux") == {(): points(table["time_min"], table["flux"])}


@pytest.mark.parametrize(
    ("name", "key", "x"),
    [
        ("agn_example", "objectId", "cjd"),
        ("sso_ztf_lc_aggregated_202504_three_obj", "ssnamenr", "Phase"),
    ],
)
def test_list_columns(read, name, key, x):
    path = f"formats/{name}.parquet"
    found = read(path, x=x, y="cmagpsf", by=[key, "cfid"])
    rows = pd.read_parquet(path).dropna(subset=x).explode([x, "cmagpsf", "cfid"])
    expected = grouped(rows.astype({x: float, "cmagpsf": float}), [key, "cfid"], x, "cmagpsf")
    assert {key: curve for key, curve in found.items() if curve} == expected


def test_a_null_nested_curve(read):
    found = read(
        "formats/vsx-x-ztfdr22_lc-m31.parquet",
        x="ztf.lc.hmjd",
        y="ztf.lc.mag",
        by=["Name", "ztf.filterid"],
        where="ztf.lc.catflags == 0",
    )
    assert found == {("S And", None): []}


def test_hats(read):
    path = "formats/hats_synthetic"
    found = read(path, x="sources.mjd", y="sources.mag", by=["id", "sources.band"])
    objects = pq.read_table(f"{path}/dataset").to_pylist()
    rows = pd.DataFrame({"id": row["id"], **row["sources"]} for row in objects)
    rows = rows.explode(list(objects[0]["sources"]))
    assert found == grouped(rows, ["id", "band"], "mjd", "mag")


def test_magnitudes_that_mark_missing_points(read):
    found = read("rrlyrae.parquet", x="mjd", y="mag", by=["star", "band"], where="mag < 90")
    rows = pd.read_parquet("rrlyrae.parquet").query("mag < 90")
    assert found == grouped(rows, ["star", "band"], "mjd", "mag")


def test_the_wide_screen_matches_its_long_form(read):
    rows = pd.read_csv("sarcoma.csv")
    rows = rows[rows.name.isin(rows.name.unique()[:200])]
    assert read("sarcoma_wide.tsv", wide=True) == grouped(rows, "name", "dose_nM", "viability")
