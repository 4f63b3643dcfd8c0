"""Quantities, dates and durations are converted to suit x and y, or refused."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from astropy import units as u
from astropy.table import MaskedColumn, QTable
from astropy.time import Time, TimeDelta
from astropy.utils.masked import Masked
from numpy.testing import assert_allclose, assert_array_equal

import jaxfit
from jaxfit import models
from jaxfit.api.request import make_job
from jaxfit.data.arrays import numeric
from jaxfit.mixture.specification import specify
from jaxfit.options import Options
from tests.engine.common import decay, decays, values

pytestmark = pytest.mark.slow

X, Y, SIGMA = (array[0] for array in decays(1))
LINE = np.polyfit(X, Y, 1, w=1 / SIGMA)[::-1]
# MJD 60000 began on 25 February 2023.
DATES = np.array(["2023-02-25T00", "NaT", "2023-02-26T12"], "M8[s]")
DURATIONS = np.array([90, "NaT", 1500], "m8[ms]")
NIGHTS = np.arange("2023-02-25", "2023-03-17", dtype="M8[D]")


def job_of(x, y, sigma=None, model=models.line, **options):
    return make_job(model, x, y, sigma, Options.read(options))


def with_a_gap(times):
    times[1] = np.ma.masked
    return times


@pytest.mark.parametrize(
    ("call", "name", "expected"),
    [
        ({"sigma": 50 * u.mJy}, "sigma", 0.05),
        ({"sigma": [50 * u.mJy, 0.05 * u.Jy] * 10}, "sigma", 0.05),
        ({"sigma": MaskedColumn([50] * 20, unit="mJy")}, "sigma", 0.05),
        ({"sigma": Masked([50] * 20 * u.mJy, mask=True)}, "sigma", np.nan),
        ({"sigma": 0.05}, "sigma", 0.05),
        ({"y": Y, "sigma": 50 * u.mJy}, "sigma", 50),
        ({"y": Y * u.ABmag, "sigma": 50 * u.mmag}, "sigma", 0.05),
        ({"y": Y * u.ABmag, "sigma": 0.05 * u.ABmag}, "sigma", 0.05),
        ({"y": [Y * u.Jy, 1000 * Y * u.mJy]}, "y", [Y, Y]),
        ({"sigma": 1, "x_sigma": 50 * u.nm}, "x_sigma", 0.05),
        ({"sigma": 1, "x_sigma": 1, "xy_corr": 30 * u.percent}, "xy_corr", 0.3),
        ({"y_cov": 1e6 * np.eye(20) * u.mJy**2}, "y_cov", np.eye(20)),
        ({"y": Y * u.ABmag, "y_cov": np.eye(20) * u.mag**2}, "y_cov", np.eye(20)),
        ({"offset": 50 * u.mJy}, "offset", 0.05),
        ({"y": Y.round() * u.ct, "trials": 99 * u.ct, "family": "binomial"}, "trials", 99),
        ({"x": NIGHTS, "sigma": 1, "x_sigma": np.timedelta64(6, "h")}, "x_sigma", 0.25),
        ({"x": NIGHTS, "sigma": 1, "x_sigma": 6 * u.h}, "x_sigma", 0.25),
        ({"x": NIGHTS - NIGHTS[0], "sigma": 1, "x_sigma": 2 * u.min}, "x_sigma", 120),
        ({"x": X * u.h, "sigma": 1, "x_sigma": dt.timedelta(minutes=15)}, "x_sigma", 0.25),
    ],
)
def test_values_per_point(call, name, expected):
    found = job_of(**{"x": X * u.um, "y": Y * u.Jy, **call}).curves.columns[name]
    assert_allclose(found, np.broadcast_to(expected, found.shape))


@pytest.mark.parametrize(
    ("model", "x", "name", "value", "expected"),
    [
        (models.gaussian, X * u.um, "center", 500 * u.nm, 0.5),
        (models.gaussian, X * u.um, "amplitude", [2 * u.mJy], 0.002),
        (models.gaussian, X, "center", 500 * u.nm, 500),
        (models.line, X * u.um, "slope", 2 * u.mJy / u.nm, 2),
        (models.polynomial(2), X * u.cm, "c2", 1e4 * u.Jy / u.m**2, 1),
        (models.hill, X * u.mmol / u.L, "ec50", 3 * u.umol / u.L, 0.003),
        (models.villar, NIGHTS, "drop", 30 * u.percent, 0.3),
        (models.bazin, NIGHTS, "t0", pd.Timestamp("2023-02-25 07:00-05:00"), 60000.5),
        (models.bazin, X, "t0", dt.date(2023, 2, 26), 60001),
        (models.bazin, NIGHTS, "rise", pd.Timedelta(hours=36), 1.5),
        (models.bazin, NIGHTS - NIGHTS[0], "rise", np.timedelta64(2, "m"), 120),
        (models.exponential, NIGHTS, "rate", 1 / u.h, 24),
        (decay, NIGHTS, "rate", 1 / u.h, 24),
        (decay, NIGHTS, "rate", TimeDelta(2 * u.day), 2),
        (decay, NIGHTS, "rate", NIGHTS[3], 60003),
        (decay, X * u.s, "rate", 3 * u.Hz, 3),
        (decay, X * u.s, "rate", 300 * u.K, 300),
    ],
)
def test_values_of_parameters(model, x, name, value, expected):
    for option in "p0", "fixed":
        job = job_of(
            x, Y * u.Jy, model=model, **{option: {name: value}}, bounds={name: (value, value)}
        )
        found = [table[job.names.index(name)] for table in (job.start, job.low, job.high)]
        assert_allclose(found, expected)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ({"sigma": 1 * u.m}, "'m'.*'Jy'"),
        ({"sigma": 0.1 * u.ABmag}, r"mag\(AB\).*Jy"),
        ({"y": Y * u.ABmag, "sigma": 0.1 * u.Jy}, r"Jy.*mag\(AB\)"),
        ({"y": [Y * u.Jy, Y * u.mJy], "sigma": 1}, "sigma needs a unit"),
        ({"sigma": 1, "x_sigma": 1 * u.Hz}, "Hz.*um"),
        ({"sigma": 1, "loss": "huber", "loss_scale": 1 * u.Jy}, "Jy.*dimensionless"),
        ({"fixed": {"intercept": 1 * u.um}}, "um.*Jy"),
        ({"model": decay, "p0": {"height": 1 * u.mJy}}, "mJy.*Jy"),
        ({"model": decay, "bounds": {"rate": (300 * u.K, 1 * u.kK)}}, "kK.*K"),
        ({"x": X, "sigma": 1, "x_sigma": np.timedelta64(1, "h")}, "duration"),
        ({"x": NIGHTS, "sigma": 1, "x_sigma": NIGHTS}, "holds dates"),
        ({"x": [np.timedelta64(1, "h"), 2.0] * 10}, "mixes"),
        ({"x": np.arange(20).astype("m8[M]")}, "months"),
    ],
)
def test_what_cannot_be_converted_is_refused(call, words):
    with (
        u.set_enabled_equivalencies(u.spectral()),
        pytest.raises((TypeError, ValueError), match=words),
    ):
        job_of(**{"x": X * u.um, "y": Y * u.Jy, **call})


def test_a_loss_scale_without_sigma_is_in_the_unit_of_y():
    assert_allclose(job_of(X, Y * u.Jy, loss="huber", loss_scale=50 * u.mJy).start[-1], 0.05)


def test_the_mixtures_own_parameters():
    options = {"fixed": {"noise": 50 * u.mJy, "outlier_fraction": 10 * u.percent}}
    table = specify(models.line, X, Y * u.Jy, None, options).table
    assert_allclose(table.fixed[2:4, 0], [0.05, 0.1])


def test_a_result_takes_other_units():
    result = jaxfit.fit(models.line, X * u.um, Y * u.Jy, (SIGMA * u.Jy).to(u.mJy))
    assert_allclose(values(result.params), LINE)
    assert_allclose(result.without_data().predict(500 * u.nm), LINE @ [1, 0.5])
    assert_allclose(
        result.band([500] * u.nm, kind="prediction", sigma=300 * u.mJy),
        result.band([0.5], kind="prediction", sigma=0.3),
    )
    assert_allclose(result._fits.along_x("fold", 250 * u.nm), 0.25)
    with pytest.raises(ValueError, match=r"'s'.*'um'"):
        result.predict(1 * u.s)
    with pytest.raises(ValueError, match="different units"):
        jaxfit.FitResult.concatenate([result, jaxfit.fit(models.line, X * u.nm, Y * u.Jy, 1)])


def test_the_columns_of_a_design_keep_their_units():
    result = jaxfit.fit_linear(QTable({"one": np.ones(20), "x": X * u.um}), Y, SIGMA)
    assert_allclose(result.predict(QTable({"x": [500] * u.nm, "one": [1]})), LINE @ [1, 0.5])
    dated = jaxfit.fit_linear(pl.DataFrame({"one": 1, "x": NIGHTS}), Y, SIGMA)
    assert_allclose(
        values(dated.params), np.polyfit(60000 + np.arange(20), Y, 1, w=1 / SIGMA)[::-1]
    )


@pytest.mark.parametrize(
    "dates",
    [
        DATES,
        DATES.astype("M8[ns]"),
        list(DATES),
        DATES.tolist(),
        np.ma.array(DATES[[0, 0, 2]], mask=[0, 1, 0]),
        pd.Series(DATES),
        pd.DatetimeIndex(DATES, tz="UTC").tz_convert("Asia/Tokyo"),
        list(pd.DatetimeIndex(DATES, tz="UTC").tz_convert("Asia/Tokyo")),
        pd.Series(DATES).dt.tz_localize("UTC").dt.tz_convert("America/Lima"),
        pd.Series(DATES).astype("timestamp[s][pyarrow]"),
        pd.PeriodIndex(DATES, freq="h"),
        pa.array(DATES).cast(pa.timestamp("s", "Asia/Tokyo")),
        pl.Series(DATES.astype("M8[ms]")).dt.convert_time_zone("Asia/Tokyo"),
        xr.DataArray(DATES),
        with_a_gap(Time([2460000.5, 2460001, 2460002], format="jd")),
        [Time("2023-02-25"), None, Time("2023-02-26T12:00")],
    ],
)
def test_dates_become_modified_julian_days(dates):
    assert_array_equal(numeric("x", dates), [60000, np.nan, 60001.5])


@pytest.mark.parametrize(
    "durations",
    [
        DURATIONS,
        DURATIONS.tolist(),
        pd.Series(DURATIONS),
        pa.array(DURATIONS),
        pl.Series(DURATIONS),
        with_a_gap(TimeDelta([0.09, 0, 1.5] * u.s)),
        [dt.time(0, 0, 0, 90_000), None, dt.time(0, 0, 1, 500_000)],
    ],
)
def test_durations_become_seconds(durations):
    assert_allclose(numeric("x", durations), [0.09, np.nan, 1.5])


def test_a_fit_to_dates():
    line = np.polyfit(np.arange(20), Y, 1, w=1 / SIGMA)
    result = jaxfit.fit(models.line, [NIGHTS, NIGHTS[:9]], [Y, Y[:9]], [SIGMA, SIGMA[:9]])[0]
    assert (result.x_min, result.x_max) == (60000, 60019)
    assert_allclose(result.predict(dt.datetime(2023, 2, 27, 12)), np.polyval(line, 2.5))
    assert_allclose(models.line(NIGHTS, *result.params.values()), np.polyval(line, np.arange(20)))
    assert_array_equal(result.band(NIGHTS), result.band(60000 + np.arange(20)))
    with pytest.raises(ValueError, match=r"durations.*dates"):
        result.predict(np.timedelta64(1, "D"))


def test_times_on_another_scale():
    """TT is 32.184 s ahead of TAI."""
    times = Time(60000 + X, format="mjd", scale="tai")
    job = job_of(times, Y, model=models.bazin, p0={"t0": Time(60001, format="mjd", scale="tt")})
    assert_allclose((60001 - job.start[2]) * 86400, 32.184, rtol=1e-6)


def test_least_squares_refuses_units_that_its_function_would_not_see():
    with pytest.raises(ValueError, match=r"Jy.*mJy"):
        jaxfit.least_squares(lambda p, y, sigma: (y - p) / sigma, 1, (Y * u.Jy, SIGMA * u.mJy))
