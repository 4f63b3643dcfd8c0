"""What ``fit`` takes and what it gives."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.api as sm
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import jaxfit
from jaxfit import FitResult, Status, models
from tests.engine.common import decay, decays, numpy_decay, scipy_fit, values

P0 = {"height": 10, "rate": 1}


def test_a_batch_of_any_shape_agrees_with_scipy():
    x, y, sigma = decays(600)
    result = jaxfit.fit(decay, *(array.reshape(2, 3, 100, 20) for array in (x, y, sigma)), p0=P0)
    assert result.ok.all()
    assert result.used.shape == (2, 3, 100, 20)
    for curve in range(0, 600, 47):
        one = result[np.unravel_index(curve, (2, 3, 100))]
        expected = scipy_fit(numpy_decay, x[curve], y[curve], sigma[curve], [10, 1])
        assert_allclose(values(one.params), expected.x, rtol=1e-6)
        assert_allclose(one.cov, expected.cov, rtol=1e-5)
        assert_allclose(one.residuals, -expected.fun * sigma[curve], atol=1e-5)
        assert (one.dof, one.x_min, one.x_max) == (18, x[curve, 0], x[curve, -1])
        assert one.status is Status.CONVERGED
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    "form",
    [
        list,
        lambda rows: [row.tolist() for row in rows],
        pd.Series,
        pa.array,
        lambda rows: tuple(rows)[:],
    ],
)
def test_ragged_curves(form, quiet):
    lengths = [20, 0, 7, 1, 13, 2]
    x, y, sigma = ([row[:n] for row, n in zip(array, lengths, strict=True)] for array in decays(6))
    result = jaxfit.fit(decay, x, form(y), form(sigma), p0=P0)
    few, exact = Status.TOO_FEW_POINTS, Status.UNDETERMINED
    assert list(result.status) == [0, few, 0, few, 0, exact]
    assert [len(row) for row in result.used] == lengths == list(result.n_points)
    assert_allclose(
        values(result.params)[4], scipy_fit(numpy_decay, x[4], y[4], sigma[4], [9, 1]).x, 1e-5
    )
    assert_allclose(result.predict(x)[2], numpy_decay(x[2], *values(result.params)[2]))


def test_every_way_to_leave_a_point_out():
    x, y, sigma = (array[0] for array in decays(1))
    out = np.arange(20) == 7
    expected = scipy_fit(numpy_decay, x[~out], y[~out], sigma[~out], [10, 1]).x
    for change in [
        {"x": np.where(out, np.nan, x)},
        {"y": np.ma.array(np.where(out, np.inf, y), mask=out)},
        {"y": [None if gone else value for gone, value in zip(out, y, strict=True)]},
        {"y": pd.Series(y, dtype="Float64").mask(out)},
        {"sigma": np.where(out, np.inf, sigma)},
        {"sigma": np.where(out, -1, sigma), "where": ~out},
    ]:
        result = jaxfit.fit(decay, **{"x": x, "y": y, "sigma": sigma, "p0": P0, **change})
        assert_array_equal(result.used, ~out)
        assert_allclose(values(result.params), expected, rtol=1e-6)


@pytest.mark.parametrize("given", [True, False])
def test_estimated_noise_is_counted_as_statsmodels_counts_it(given):
    x, y, sigma = (array[0] for array in decays(1))
    result = jaxfit.fit(models.line, x, y, sigma if given else None, absolute_sigma=False)
    expected = sm.WLS(y, sm.add_constant(x), sigma**-2 if given else 1).fit()
    assert_allclose(result.cov, expected.cov_params())
    assert_allclose(
        [result.aic, result.bic, result.p_flat], [expected.aic, expected.bic, expected.f_pvalue]
    )


def test_values_per_curve_and_bounds():
    x, y, sigma = decays(3)
    caps = np.array([0.2, 5, np.nan])
    result = jaxfit.fit(decay, x, y, sigma, p0=[y[:, 0], 1], bounds={"rate": (None, caps)})
    expected = scipy_fit(numpy_decay, x[0], y[0], sigma[0], [10, 0.1], bounds=(0, [np.inf, 0.2]))
    assert result.ok.all()
    assert list(result.at_bound["rate"]) == [True, False, False]
    assert result.params["rate"][0] == 0.2
    assert_allclose(values(result.params)[0], expected.x, rtol=1e-6)
    assert_allclose(result.cov[0], expected.cov, rtol=1e-5)


def test_fixing_the_rate_leaves_a_linear_fit():
    x, y, sigma = decays(3)
    rates = np.array([0.5, 0.7, np.nan])
    with pytest.warns(jaxfit.FitWarning, match="1 of 3 curves are not ok: 1 bad_data") as caught:
        result = jaxfit.fit(decay, x, y, sigma, fixed={"rate": rates})
    shape = np.exp(-rates[:, None] * x) / sigma
    assert [warning.filename for warning in caught] == [__file__]
    assert_allclose(result.params["height"], (shape * y / sigma).sum(1) / (shape**2).sum(1))
    assert_array_equal(result.params["rate"], rates)
    assert not result.stderr["rate"].any()
    assert list(result.iterations[:2]) == [1, 1]


def test_gauss_newton_and_the_limit_on_iterations(quiet):
    x, y, sigma = decays(40)
    result = jaxfit.fit(decay, x, y, sigma, p0=P0, method="gauss-newton")
    assert result.ok.all()
    assert_allclose(
        values(result.params)[9], scipy_fit(numpy_decay, x[9], y[9], sigma[9], [9, 1]).x, 1e-6
    )
    cut = jaxfit.fit(decay, x, y, sigma, p0=[1, 3], max_iter=2)
    assert (cut.status == Status.MAX_ITERATIONS).all()
    assert (cut.iterations == 2).all()
    assert (cut.chi2 < (((y - numpy_decay(x, 1, 3)) / sigma) ** 2).sum(1)).all()


def test_noise_free_data_converge():
    x = np.linspace(0, 5, 20)
    result = jaxfit.fit(decay, x, numpy_decay(x, 7, 0.3), 1.0, tol=1e-14)
    assert result.ok
    assert_allclose(values(result.params), [7, 0.3], rtol=1e-13)


def test_more_starts_find_a_lower_minimum():
    def wave(x, height, frequency):
        return height * jnp.sin(frequency * x)

    x = np.linspace(0, 6, 24)
    y = 2 * np.sin(np.array([[4.0], [7.0]]) * x) + 0.01 * np.cos(50 * x)
    call = {"sigma": 0.1, "p0": [1, 1], "bounds": {"frequency": (0.5, 9)}}
    assert (jaxfit.fit(wave, x, y, **call).chi2 > 1000).all()
    assert_allclose(
        jaxfit.fit(wave, x, y, starts=30, seed=1, **call).params["frequency"], [4, 7], 1e-3
    )


def test_float32_is_accurate_or_refused():
    x, y, sigma = decays(5)
    result = jaxfit.fit(decay, x, y, sigma, p0=P0, dtype="float32")
    assert result.ok.all()
    assert result.cov.dtype == np.float32
    assert_allclose(
        values(result.params)[0], scipy_fit(numpy_decay, x[0], y[0], sigma[0], [9, 1]).x, 1e-4
    )
    with pytest.raises(ValueError, match="Subtract a reference"):
        jaxfit.fit(models.line, x + 2_460_000, y, dtype="float32")


def test_long_curves_and_many_coefficients():
    random = np.random.default_rng(0)
    design = pd.DataFrame(random.normal(size=(5000, 30))).add_prefix("gene ")
    y = random.normal(size=(2, 5000))
    result = jaxfit.fit_linear(design, y)
    expected = sm.OLS(y[1], design).fit()
    assert result.names == tuple(design.columns)
    assert_allclose(result.cov[1], expected.cov_params(), atol=1e-15)
    assert_allclose(result.predict(design.iloc[:, ::-1])[1], expected.fittedvalues, atol=1e-12)


def test_one_long_curve():
    x, y, sigma = (array[0] for array in decays(1, 10_001))
    y[5] = np.nan
    result = jaxfit.fit(decay, x, y, sigma, p0=P0)
    expected = scipy_fit(numpy_decay, *(np.delete(a, 5) for a in (x, y, sigma)), [10, 1])
    assert_allclose([*values(result.params), result.chi2], [*expected.x, 2 * expected.cost], 1e-7)
    assert (result.n_points, result.x_min, result.x_max) == (10_000, x[0], x[-1])


@jax.default_device("cpu")  # a GPU has a program for each size of batch
def test_new_sizes_starts_bounds_and_tolerances_compile_nothing(compilations):
    jaxfit.fit(decay, *decays(3), p0=P0)
    compilations.clear()
    jaxfit.fit(
        decay, *decays(5000, 17), p0=[8, 0.7], tol=1e-7, bounds={"rate": (0, 9)}, max_iter=70
    )
    jaxfit.fit(decay, *(array[0] for array in decays(1)), p0=P0, absolute_sigma=False)
    assert compilations == []


def test_the_table_and_what_a_result_survives(quiet):
    x, y, sigma = decays(4)
    y[1] = np.nan
    result = jaxfit.fit(decay, x, y, sigma, p0=P0, bounds={"height": (0, 1), "rate": (5, 6)})
    table = result.to_pandas()
    assert " ".join(table.columns) == (
        "height height_err rate rate_err chi2 dof n_points n_clipped x_min x_max p_flat "
        "at_bound status"
    )
    assert list(table.status[:2]) == ["converged", "too_few_points"]
    assert list(table.at_bound[:2]) == ["height,rate", ""]
    residuals = y - numpy_decay(x, 1, 5)
    y[:] = 0
    assert_allclose(result.residuals, residuals)
    joined = FitResult.concatenate([result[:1], pickle.loads(pickle.dumps(result[1:]))])
    pd.testing.assert_frame_equal(joined.without_data().to_pandas(), table)
    assert_array_equal(joined.aic, result.aic)
    assert len(jaxfit.fit(decay, x[:0], y[:0], sigma[:0]).to_pandas()) == 0


def test_xarray_keeps_its_coordinates():
    time = np.linspace(0, 5, 20)
    rates = xr.DataArray([0.3, 0.6, 0.9], {"well": ["A1", "A2", "A3"]})
    y = numpy_decay(xr.DataArray(time, {"time": time}), 7, rates).transpose("time", "well")
    result = jaxfit.fit(decay, "time", y, 0.1, dim="time", p0={"rate": 2 * rates})
    xr.testing.assert_allclose(result.to_xarray().rate, rates)
    assert list(result.to_pandas().well) == ["A1", "A2", "A3"]


def test_the_progress_bar(capsys):
    jaxfit.fit(decay, *decays(200), p0=P0, progress=True)
    assert "200/200" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"p0": {"hieght": 1}}, "Did you mean 'height'"),
        ({"p0": [1, 2, 3]}, "p0 has 3 entries"),
        ({"p0": [1], "fixed": {"height": 3}}, "as a dict"),
        ({"p0": {"rate": [1, 2]}}, "one per curve"),
        ({"bounds": {"rate": (2, 1)}}, "wrong way round"),
        ({"bounds": (0, 1)}, "dict by parameter"),
        ({"fixed": P0}, "Every parameter is fixed"),
        ({"x": np.ones(19)}, r"shape \(19,\)"),
        ({"x": np.ones((2, 3, 20))}, "tuple"),
        ({"y": [[1, 2], [1], [3]]}, "differ in length"),
        ({"y": np.full((3, 20), "a")}, "real numbers"),
        ({"x": np.arange(20) + 1j}, "imaginary parts"),
        ({"starts": 10**9}, "limit of 10000"),
        ({"model": lambda x, *c: 1 / 0, "p0": np.ones(20_000)}, "limit of 500"),
        ({"clip": -1}, "positive"),
        ({"method": "trf"}, "gauss-newton"),
        ({"maxiter": 5}, "Did you mean 'max_iter'"),
        ({"dtype": "int32"}, "float64"),
        ({"model": models.fourier(2)}, "needs its period"),
        ({"model": models.gaussian2d}, "tuple of 2"),
    ],
)
def test_a_fault_in_the_call_is_named(change, words):
    call = {"model": decay, **dict(zip(("x", "y", "sigma"), decays(3), strict=True)), **change}
    with (
        pytest.raises((TypeError, ValueError), match=words),
        warnings.catch_warnings(action="error"),
    ):
        jaxfit.fit(**call)


def test_part_of_a_ragged_batch_needs_no_new_program(compilations, monkeypatch):
    monkeypatch.setenv("JAXFIT_CACHE_DIR", "")
    curves = [[row[: 9 if i else None] for i, row in enumerate(a)] for a in decays(5, points=60)]
    result = jaxfit.fit(decay, *curves, p0=[10, 1])
    whole = result.residuals
    before = len(compilations)
    assert_array_equal(result[1:3].residuals[0], whole[1])
    assert len(compilations) == before
