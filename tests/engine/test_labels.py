"""Arguments from pandas and xarray are paired by label, or refused."""

import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import jaxfit
from jaxfit import models
from jaxfit.api.request import make_job
from jaxfit.options import Options
from tests.engine.common import decays, values

X, Y, SIGMA = decays(3)
WELLS, TIMES = ["A1", "B1", "C1"], [f"t{i}" for i in range(20)]
MIXED = np.random.default_rng(0).permutation(20)
LINES = np.array([np.polyfit(x, y, 1, w=1 / s)[::-1] for x, y, s in zip(X, Y, SIGMA, strict=True)])


def frame(array):
    return pd.DataFrame(array, WELLS, TIMES)


def shuffled(array):
    return frame(array).iloc[[2, 0, 1], MIXED]


def job_of(x, y, sigma=None, **options):
    return make_job(models.line, x, y, sigma, Options.read(options))


@pytest.mark.parametrize(
    "labels", [range(20), TIMES, pd.MultiIndex.from_product([[1, 2], TIMES[:10]])]
)
def test_series_in_other_orders(labels):
    x, y, sigma = (pd.Series(array[0], labels) for array in (X, Y, SIGMA))
    result = jaxfit.fit(models.line, x[::-1], y, sigma.iloc[MIXED])
    assert_allclose(values(result.params), LINES[0])
    assert_allclose(result.residuals, Y[0] - np.polyval(LINES[0, ::-1], X[0]))
    assert_array_equal(
        result.band(kind="prediction", sigma=sigma[::-1]),
        result.band(kind="prediction", sigma=SIGMA[0]),
    )
    assert_array_equal(
        result.band(x.iloc[MIXED], kind="prediction", sigma=sigma),
        result.band(X[0, MIXED], kind="prediction", sigma=SIGMA[0, MIXED]),
    )


@pytest.mark.parametrize(
    ("name", "needs"),
    [
        ("where", {}),
        ("x_sigma", {"sigma": 1}),
        ("xy_corr", {"sigma": 1, "x_sigma": 1}),
        ("trials", {"family": "binomial"}),
        ("offset", {}),
    ],
)
def test_every_value_per_point(name, needs):
    counts = np.arange(60.0).reshape(3, 20)
    for given, expected in (shuffled(counts), counts), (shuffled(counts).loc["A1"], counts[0]):
        job = job_of(X, frame(Y.round()), **{name: given}, **needs)
        assert_array_equal(job.curves.columns[name], np.broadcast_to(expected, Y.shape))


def test_a_covariance_by_its_rows_and_columns():
    matrix = pd.DataFrame(0.5 ** abs(X[0, :, None] - X[0]), TIMES, TIMES)
    job = job_of(X[0], pd.Series(Y[0], TIMES), y_cov=matrix.iloc[MIXED, ::-1])
    assert_array_equal(job.curves.columns["y_cov"][0], matrix)


def test_every_value_per_curve():
    given = pd.Series([3.0, 1, 9, 2], ["C1", "A1", "not fitted", "B1"])
    options = {"bounds": {"slope": (-given, given)}, "loss": "huber", "loss_scale": given}
    job = job_of(
        X, frame(Y), fixed={"intercept": given}, p0=pd.DataFrame({"slope": given}), **options
    )
    assert_array_equal([*job.start, -job.low[1], job.high[1]], [[1, 2, 3]] * 5)
    assert list(job_of(X, frame(Y), shared="slope", groups=given > 1).groups) == [0, 1, 1]


def test_frames_and_what_their_result_is_asked():
    result = jaxfit.fit(models.line, shuffled(X), frame(Y), shuffled(SIGMA))
    assert_allclose(values(result.params), LINES)
    expected = LINES[:, :1] + LINES[:, 1:] * X
    assert_allclose(result.predict(frame(X)[::-1]), expected)
    assert_allclose(result[1:].predict(frame(X)[::-1]), expected[1:])
    with pytest.raises(ValueError, match="index"):
        result[pd.Series([True, False, False], WELLS[::-1])]


def test_a_series_for_each_curve():
    y = [pd.Series(row).iloc[MIXED[: 20 - i]] for i, row in enumerate(Y)]
    job = job_of([pd.Series(row)[::-1] for row in X], y, pd.Series(SIGMA[0]))
    assert_array_equal(job.curves.columns["x"][-18:], X[2, MIXED[:18]])
    assert_array_equal(job.curves.columns["sigma"][-18:], SIGMA[0, MIXED[:18]])
    nested = job_of(pd.Series(list(X), WELLS)[::-1], pd.Series(list(Y), WELLS))
    assert_array_equal(nested.curves.columns["x"], X)


def test_a_design_by_its_rows_and_columns():
    design, y = pd.DataFrame({"one": 1.0, "x": X[0]}), pd.Series(Y[0])
    result = jaxfit.fit_linear(design.iloc[MIXED], y, SIGMA[0])
    assert_allclose(values(result.params), LINES[0])
    assert_allclose(result.predict(design, offset=y[::-1]), design @ LINES[0] + y)
    with pytest.raises(ValueError, match="needs the columns one, x"):
        result.predict(design.set_axis(["x", "const"], axis=1))
    both = jaxfit.fit_linear([design, design.iloc[::-1, ::-1]], [y, y], SIGMA[0])
    assert_allclose(values(both.params), LINES[[0, 0]])


def test_labels_that_say_nothing_of_each_other_pair_by_position():
    doses, filtered = np.arange(20) * 2, frame(Y).set_axis([0, 2, 5])
    for x, y, sigma in [
        (
            pd.Series(X[0]),
            frame(Y).set_axis(doses, axis=1),
            frame(SIGMA).add_suffix("_err", axis=1),
        ),
        (pd.Series(X[0], range(100, 120)), pd.Series(Y[0]), pd.Series(SIGMA[0], TIMES)),
        (X[0], filtered, pd.DataFrame(SIGMA)),
    ]:
        columns = job_of(x, y, sigma).curves.columns
        assert_array_equal([columns["x"][0], columns["sigma"][0]], [X[0], SIGMA[0]])


@pytest.mark.parametrize(
    "call",
    [
        {"x": pd.Series(X[0]).drop(3), "y": pd.Series(Y[0]).drop(7)},
        {"x": pd.Series(X[0], range(5, 25)), "y": pd.Series(Y[0])},
        {"x": pd.Series(X[0], MIXED // 2), "y": pd.Series(Y[0], np.arange(20) // 2)},
        {"x": pd.Series(X[0]), "y": Y[0], "sigma": pd.Series(SIGMA[0])[::-1]},
        {"x": pd.Series([1, 2, 3], WELLS), "y": frame(Y).iloc[:, :3]},
        {"x": X, "y": pd.DataFrame(Y, [2, 0, 1]), "fixed": {"slope": pd.Series([1, 2, 3])}},
    ],
)
def test_labels_that_leave_a_doubt_are_refused(call):
    with pytest.raises(ValueError, match="index"):
        job_of(**call)


def test_xarray_beside_pandas_and_in_predict():
    x, y = (xr.DataArray(array, {"well": WELLS, "time": TIMES}) for array in (X, Y))
    result = jaxfit.fit(models.line, x.T, y, shuffled(SIGMA))
    assert_allclose(result.predict(x.T), LINES[:, :1] + LINES[:, 1:] * X)
    with pytest.raises(ValueError, match="index"):
        result.predict(x[::-1])


def test_the_other_verbs():
    x, y = pd.Series(X[0]), pd.Series(Y[0])
    with jax.enable_x64(True):
        solved = jaxfit.solve(models.line, x[::-1], y, SIGMA[0])
    assert_allclose(values(solved.params), LINES[0])
    with pytest.raises(ValueError, match=r"index of args\[1\]"):
        jaxfit.least_squares(lambda p, x, y: p[0] * x - y, 1, (x[::-1], y))


def test_plain_arrays_need_neither_pandas_nor_astropy():
    program = (
        "import sys, jaxfit, numpy as np\n"
        "x = np.arange(20)\n"
        "jaxfit.fit(jaxfit.models.line, x.astype('M8[D]'), list(x**2), 1, p0=[1, 1]).predict(2)\n"
        "assert not {'pandas', 'astropy'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
