"""Dates, durations and units. MJD 60339 is 30 January 2024, by astropy's `Time`."""

from datetime import date, datetime, time, timedelta

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from astropy import units as u
from astropy.table import QTable
from astropy.time import Time, TimeDelta
from pytest import approx

DATES = pd.to_datetime(["2024-01-30 00:00", "2024-02-01 18:00"])
MJD = [60339, 60341.75]


@pytest.mark.parametrize(
    "cells",
    [
        "2024-01-30|2024-02-01 18:00",
        "2024-01-30T00:00:00Z|2024-02-01T20:00:00+02:00",
        "2024/01/30|2024/02/01 18:00:00.0",
        "30.01.2024|1.2.2024 18:00",
        "30/01/2024|01/02/2024 18:00:00",
        "1/30/2024|2/1/2024 6:00 PM",
        "30-Jan-2024|February 1, 2024 18:00",
    ],
)
def test_dates_in_text(column, saved, cells):
    path = saved("x\ty\n{}\t1\n{}\t2\n".format(*cells.split("|")))
    assert column("x0", path) == MJD
    assert column("keep", path, where="x > '2024-01-31'") == [False, True]


def test_serial_numbers_stay_numbers(column, saved):
    with pytest.warns(UserWarning, match="serial numbers"):
        assert column("x0", saved("date,y\n45321,1\n"), x="date") == [45321]


def test_durations_in_text(column, read, saved):
    path = saved("x,y\n-0:00:30,1\n0:10:00.5,2\n30:00:00,3\n1 days 02:00:00,4\n")
    assert column("x0", path) == [-30, 600.5, 108_000, 93_600]
    assert read(saved("id,0:00:00,0:10:00\na,1,2\n"), wide=True) == {"a": [(0, 1), (600, 2)]}
    path = saved("id,2024-01-30,2024-01-31\na,1,2\n")
    assert read(path, wide=True) == {"a": [(60339, 1), (60340, 2)]}


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (DATES, MJD),
        (DATES.tz_localize("UTC").tz_convert("Asia/Tokyo"), MJD),
        (DATES.to_numpy().astype("M8[h]"), MJD),
        ([date(2024, 1, 30), None], [60339, np.nan]),
        ([time(0, 10), time(1)], [600, 3600]),
        (np.array([1, 2], "m8[h]"), [3600, 7200]),
        (np.array([1, "NaT"], "m8[ms]"), [1e-3, np.nan]),
        (np.array([1, 1500], "m8[ns]"), [1e-9, 1.5e-6]),
    ],
)
def test_typed_dates_and_durations(column, tmp_path, x, expected):
    table = {"x": x, "y": [1, 2]}
    pd.DataFrame(table).to_parquet(path := tmp_path / "table.parquet")
    expected = approx(expected, rel=1e-15, abs=0, nan_ok=True)
    for source in table, pd.DataFrame(table), pl.read_parquet(path), path:
        assert column("x0", source) == expected


def test_periods_and_times_in_fits(column, tmp_path):
    assert column("x0", {"x": DATES.to_period("h"), "y": [1, 2]}) == MJD
    QTable({"x": Time(MJD, format="mjd"), "y": [1, 2]}).write(tmp_path / "time.fits")
    assert column("x0", tmp_path / "time.fits") == MJD


def test_durations_in_lists_and_as_listed_x(column, tmp_path):
    table = pa.table({"lc": [[{"x": timedelta(minutes=1), "y": 2}]]})
    pq.write_table(table, path := tmp_path / "nested.parquet")
    for source in table, path:
        assert column("x0", source, x="lc.x", y="lc.y") == [60]
    assert column("x0", {"a": [1], "b": [2]}, x=DATES, y=["a", "b"]) == MJD
    assert column("x0", {"x": TimeDelta([2] * u.day), "y": [1]}) == [172_800]


def test_dates_and_durations_in_a_spreadsheet(column, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["x", "elapsed", "y"])
    book.active.append([date(2024, 1, 30), time(0, 10), 1])
    book.active.append([datetime(2024, 2, 1, 18), timedelta(hours=30, seconds=1.5), 2])
    book.save(path := tmp_path / "kinetics.xlsx")
    assert column("x0", path) == MJD
    assert column("x0", path, x="elapsed") == [600, 108_001.5]


def test_beside_dates_a_duration_is_in_days(column):
    table = {"x": DATES, "y": [1, 2], "span": pd.to_timedelta(["6h", "6h"])}
    assert column("x_sigma", table, x_sigma="span") == approx([0.25] * 2)
    assert column("value0", table, fixed={"period": "span"}) == approx([0.25] * 2)
    table = QTable({"x": Time(MJD, format="mjd"), "y": [1, 2], "span": [6, 12] * u.h})
    assert column("x_sigma", table, x_sigma="span") == approx([0.25, 0.5])


@pytest.mark.parametrize("suffix", [None, "fits", "ecsv", "parquet", "tbl"])
def test_an_error_takes_the_unit_of_its_value(column, tmp_path, suffix):
    source = QTable({"x": [1] * u.km, "dx": [5] * u.m, "y": [2] * u.deg, "dy": [36] * u.arcsec})
    if suffix:
        path = tmp_path / f"table.{suffix}"
        source.write(path, format="ascii.ipac" if suffix == "tbl" else None)
        source = path
    assert column("sigma", source, sigma="dy") == approx([0.01])
    assert column("x_sigma", source, x_sigma="dx", where="dx == 5") == approx([0.005])
    with pytest.raises(ValueError, match="'dx' and 'y' are in m and deg"):
        column("sigma", source, sigma="dx")


def test_errors_are_differences(column):
    for y, error, expected in (u.ABmag, u.mmag, 0.002), (u.deg_C, u.K, 2):
        table = {"x": [1], "y": [20] * y, "dy": [2] * error}
        assert column("sigma", table, sigma="dy") == approx([expected])


def test_files_and_listed_columns_take_the_first_unit(column, saved, tmp_path):
    QTable({"x": [1], "y": [2] * u.Jy}).write(tmp_path / "a.ecsv")
    QTable({"x": [1, 2], "y": [3, -99] * u.mJy}).write(tmp_path / "b.ecsv")
    assert column("y", tmp_path, missing=-99) == approx([2, 0.003, np.nan], nan_ok=True)
    table = {"a": [2] * u.Jy, "b": [3] * u.mJy}
    assert column("y", table, x=[1, 2], y=["a", "b"]) == approx([2, 0.003])
    for units in "mag,mmag", "[µM],[nM]":
        assert column("sigma", saved(f"x,y,dy\nd,{units}\n1,2,3\n"), sigma="dy") == approx([0.003])


def test_files_whose_units_have_different_zeros_are_not_mixed(saved, column):
    files = [saved("x,y\ns,K\n1,300\n", "a.csv"), saved("x,y\ns,deg_C\n1,27\n", "b.csv")]
    with pytest.raises(ValueError, match="deg_C and K, whose zeros differ"):
        column("y", files)
