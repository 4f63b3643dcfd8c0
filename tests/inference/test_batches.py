"""Batches with failed curves in them, their tables and summaries, and what compare refuses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxfit
from jaxfit import models
from jaxfit.inference import diagnostics

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::jaxfit.FitWarning"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
X = np.linspace(0, 2, 20)
LINE = models.line


def lines(curves, noise=0.3):
    return np.random.default_rng(0).normal(1 + 2 * X, noise, (curves, 20))


def everything(result):
    profile = result.interval(method="profile")
    result = result.derive(root=lambda intercept, slope: -intercept / slope)
    found = result.diagnostics()
    numbers = [result.params["root"], result.stderr["root"], found.p_values["root"]]
    numbers += [found[name] for name in found.per_curve] + [found.cooks_distance[..., 0]]
    numbers += [*result.band(0.5), *result.band(0.5, kind="prediction")]
    return np.array([*numbers, *result.interval()["root"], *profile["slope"]])


def test_failed_curves_give_nan_and_spare_their_neighbours(monkeypatch):
    y = lines(4)
    y[1, 3], y[2, 1:] = np.inf, np.nan
    result = jaxfit.fit(LINE, X, y.reshape(2, 2, 20), 0.3)
    monkeypatch.setattr(diagnostics, "_BLOCK", 20)
    found = everything(result).reshape(-1, 4)
    assert np.isnan(found[:, 1:3]).all() and np.isfinite(found[:, ::3]).all()
    assert_allclose(found[:, 3], everything(jaxfit.fit(LINE, X, y[3], 0.3)), 1e-9)
    limits = result.interval(method="bootstrap")["slope"]
    assert (np.isnan(limits) == ~result.ok).all()
    assert "an infinite value at row 3" in result[0, 1].summary()
    assert "has data that cannot be fitted" in result.without_data()[0, 1].summary()


@pytest.mark.parametrize("doses", [X - 9, X - 1])
def test_log_doses_are_named(doses):
    with pytest.warns(jaxfit.FitWarning, match="It has negative doses.*not its logarithm"):
        jaxfit.fit(models.hill, doses, lines(1)[0])


def test_a_missing_fixed_value_is_named():
    with pytest.warns(jaxfit.FitWarning, match="Curve 1 has nan as the fixed value of intercept"):
        jaxfit.fit(LINE, X, lines(2), fixed={"intercept": [1, np.nan]})


def test_a_name_is_not_an_index():
    with pytest.raises(IndexError, match=r"use params\['slope'\]"):
        jaxfit.fit(LINE, X, lines(2))["slope"]


def test_no_curves():
    result = jaxfit.fit(LINE, X, lines(0), 0.3)
    assert everything(result).shape[1:] == (0,)
    assert result.summary().startswith("0 fits of line")


def test_no_freedom_and_no_noise():
    y = np.array([1 + 2 * X] * 2)
    y[0, 2:] = np.nan
    for method in "wald", "profile", "bootstrap":
        limits = jaxfit.fit(LINE, X, y).interval(method=method)["slope"]
        assert_allclose(np.transpose(limits), [[-np.inf, np.inf], [2, 2]])
    limits = jaxfit.fit(LINE, X, y).band(1, kind="prediction")
    assert_allclose(np.transpose(limits), [[-np.inf, np.inf], [3, 3]])


def test_fixed_parameters_have_no_width_and_no_test():
    y = lines(1)[0]
    result = jaxfit.fit(LINE, X, y, fixed={"intercept": 1})
    slope = X @ (y - 1) / (X @ X)
    error = np.sqrt(np.sum((y - 1 - slope * X) ** 2) / 19 / (X @ X))
    for method in "wald", "profile":
        limits = result.interval(method=method)
        assert limits["intercept"] == (1, 1)
        assert_allclose(limits["slope"], stats.t.interval(0.95, 19, slope, error))
    assert result.band(0) == (1, 1)
    assert np.isnan(result.diagnostics().t_values["intercept"])
    assert "fixed" in result.summary()


def test_a_model_that_is_not_pointwise_sees_only_the_points_that_are_present():
    def shifted(x, intercept, slope):
        return intercept + slope * (x - x.mean())

    y = lines(1)[0]
    y[:4] = np.nan
    result = jaxfit.fit(shifted, X, y)
    centred = X[4:] - X[4:].mean()
    assert_allclose(result.diagnostics().leverage[4:], 1 / 16 + centred**2 / (centred @ centred))
    line = stats.linregress(centred, y[4:])
    expected = stats.t.interval(0.95, 14, line.intercept, line.intercept_stderr)
    assert_allclose(result.interval(method="profile")["intercept"], expected)


def test_summary_of_a_batch_counts_what_rejects_sigma():
    y = lines(200, np.repeat([0.3, 0.6], 100)[:, None])
    chi2 = np.polyfit(X, y.T, 1, full=True)[1] / 0.3**2
    rejected = (stats.chi2.sf(chi2, 18) < 0.01).sum()
    result = jaxfit.fit(LINE, X, np.r_[y, [X * np.nan]], 0.3)
    text = result.summary()
    assert f"chi2 rejects sigma (p < 0.01) in {rejected} of 200" in text
    assert ["too_few_points", "1", "0.5%"] in [line.split() for line in text.splitlines()]
    assert result.without_data().summary() == text


def test_diagnostics_by_key_and_as_a_table():
    table = {"id": ["1E5"] * 20 + ["007"] * 20, "x": np.tile(X, 2), "y": lines(2).ravel()}
    found = jaxfit.fit_table(LINE, table, x="x", y="y", by="id").diagnostics()
    frame = found.to_pandas()
    assert frame["id"].tolist() == ["1E5", "007"]
    line = stats.linregress(X, lines(2)[1])
    assert_allclose([frame["r_squared"][1], found["r_squared"][1]], line.rvalue**2)
    assert_allclose(frame["slope_p"][1], line.pvalue)
    with pytest.raises(KeyError, match="Did you mean 'r_squared'"):
        found["rsquared"]


def test_scatter_against_none_and_its_profile():
    y = lines(1, 0.4)[0]
    plain, scattered = (jaxfit.fit(LINE, X, y, 0.3, scatter=flag) for flag in (False, True))
    squares = np.polyfit(X, y, 1, full=True)[1][0]

    def rise(variance):
        return squares / variance + 20 * np.log(variance * 20 / squares) - 20

    assert_allclose(
        jaxfit.compare(plain, scattered).p_value, stats.chi2.sf(rise(0.09), 1) / 2, 1e-6
    )
    top = optimize.brentq(lambda v: rise(v) - stats.t.ppf(0.975, 17) ** 2, squares / 20, 9)
    assert_allclose(scattered.interval(method="profile")["scatter"], [0, np.sqrt(top - 0.09)], 1e-4)


def test_a_scatter_that_swamps_sigma_gives_nearly_the_intervals_of_least_squares():
    y = lines(1)[0]
    line, result = stats.linregress(X, y), jaxfit.fit(LINE, X, y, 1e-6, scatter=True)
    expected = stats.t.interval(0.95, 18, line.slope, line.stderr)
    assert_allclose(result.interval()["slope"], expected, atol=0.02 * line.stderr)
    drawn = result.interval(method="bootstrap", samples=4000)["slope"]
    assert_allclose(drawn, expected, atol=0.15 * line.stderr)
    height = line.intercept + line.slope
    error = line.stderr * np.sqrt(21 * X.var())  # of a new point at the mean of X
    expected = stats.t.interval(0.95, 18, height, error)
    assert_allclose(result.band(1, kind="prediction"), expected, atol=0.02 * error)


def test_prediction_with_a_scatter_covers_at_the_smallest_and_the_largest_sigma():
    sigma = np.linspace(0.5, 1.5, 20)
    y, new = np.random.default_rng(0).normal(1 + 2 * X, np.hypot(sigma, 1.5), (2, 20_000, 20))
    y[0] = np.nan
    low, high = jaxfit.fit(LINE, X, y, sigma, scatter=True).band(kind="prediction")
    assert_allclose(((low < new) & (new < high)).mean(0), 0.95, atol=0.006)  # 4 standard errors


def test_prediction_covers_a_precise_point_where_the_scatter_is_hard_to_see():
    random = np.random.default_rng(0)
    x, sigma = np.linspace(0, 2, 200), np.linspace(0.5, 1.5, 200)
    y = random.normal(1 + 2 * x, np.hypot(sigma, 0.25), (2000, 200))
    low, high = jaxfit.fit(LINE, x, y, sigma, scatter=True).band(1, kind="prediction", sigma=0)
    new = random.normal(3, 0.25, 2000)
    assert ((low < new) & (new < high)).mean() > 0.94


def test_robust_fits_are_compared_at_one_scale():
    y = 1 + np.random.default_rng(1).standard_t(3, (1500, 20))
    flat = jaxfit.fit(LINE, X, y, loss="huber", bounds={"slope": (0, 0)})
    p_values = jaxfit.compare(flat, jaxfit.fit(LINE, X, y, loss="huber")).p_value
    assert_allclose([(p_values < 0.05).mean(), (p_values < 0.5).mean()], [0.05, 0.5], atol=0.03)


def test_compare_needs_the_same_points_and_noise():
    y = lines(2)
    result = jaxfit.fit(LINE, X, y, 0.3)
    for other, message in [
        (result[0], "shapes are"),
        (jaxfit.fit(LINE, X, y + 1, 0.3), "differ in y"),
        (jaxfit.fit(LINE, X, y, 0.2), "differ in sigma"),
        (jaxfit.fit(LINE, X, y), "one noise model"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxfit.compare(result, other)
    y[0, 0] = np.nan
    found = jaxfit.compare(result, jaxfit.fit(LINE, X, y, 0.3))
    assert_allclose(found.delta_aic, [np.nan, 0])
    assert np.isnan(found.p_value).all()  # neither has more parameters
