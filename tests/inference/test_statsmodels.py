"""Linear models and GLMs against statsmodels: bands, intervals, diagnostics and comparisons."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from sklearn.datasets import load_diabetes
from statsmodels.sandbox.stats.runs import runstest_1samp
from statsmodels.stats.diagnostic import het_breuschpagan
from statsmodels.stats.stattools import durbin_watson

import jaxfit
from tests import hogg

pytestmark = pytest.mark.slow

close = partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-12)
X = np.linspace(0, 2, 20)
DESIGN, NEW = sm.add_constant(X), sm.add_constant(np.array([-0.5, 0.7, 3]))
LINE, QUADRATIC = jaxfit.models.line, jaxfit.models.polynomial(2)


def stacked(by_name):
    return np.array(list(by_name.values()))


def check_coefficients(result, expected):
    found = result.diagnostics()
    close(stacked(result.interval(0.9, "wald")), expected.conf_int(0.1))
    close(stacked(found.t_values), expected.tvalues)
    close(stacked(found.p_values), expected.pvalues)


def check_ols(result, expected, x):
    """``x`` is how ``result`` takes the first five rows of the design."""
    check_coefficients(result, expected)
    prediction = expected.get_prediction(expected.model.exog[:5])
    close(np.transpose(result.band(x)), prediction.conf_int())
    close(np.transpose(result.band(x, 0.8, "prediction")), prediction.conf_int(True, 0.2))
    found, influence = result.diagnostics(), expected.get_influence()
    close([found.r_squared, found.r_squared_adj], [expected.rsquared, expected.rsquared_adj])
    close(found.leverage, influence.hat_matrix_diag)
    close(found.standardized_residuals, influence.resid_studentized_internal)
    close(found.cooks_distance, influence.cooks_distance[0])
    residual = expected.resid
    close(found.p_normal, stats.normaltest(residual).pvalue)
    close([found.skew, found.kurtosis], [stats.skew(residual), stats.kurtosis(residual) + 3])
    against = sm.add_constant(expected.fittedvalues)
    close(found.p_equal_variance, het_breuschpagan(residual, against)[1])
    assert np.isnan(found.p_chi2)
    return found


def test_diabetes():
    design, y = load_diabetes(return_X_y=True)
    design = sm.add_constant(design)
    expected = sm.OLS(y, design).fit()
    found = check_ols(jaxfit.fit_linear(design, y), expected, design[:5])
    close(found.durbin_watson, durbin_watson(expected.resid))
    close(found.p_runs, runstest_1samp(expected.resid, 0, correction=False)[1])


def test_paternal_age(reference_data):
    table = pd.read_csv(reference_data / "small" / "paternal_age.csv")
    age, mutations = table.iloc[:, -2].to_numpy(), table.iloc[:, -1].to_numpy()
    check_ols(
        jaxfit.fit(LINE, age, mutations), sm.OLS(mutations, sm.add_constant(age)).fit(), age[:5]
    )


def test_runs_follow_x_and_not_the_rows():
    expected = sm.OLS(hogg.y, sm.add_constant(hogg.x)).fit()
    residual = expected.resid[np.argsort(hogg.x, kind="stable")]
    dense = jaxfit.fit(LINE, hogg.x, hogg.y).diagnostics()
    ragged = jaxfit.fit(LINE, [hogg.x[:9], hogg.x], [hogg.y[:9], hogg.y]).diagnostics()
    close([dense.p_runs, ragged.p_runs[1]], runstest_1samp(residual, 0, correction=False)[1])
    close([dense.durbin_watson, ragged.durbin_watson[1]], durbin_watson(residual))
    close(ragged.leverage[1], expected.get_influence().hat_matrix_diag)


def test_weighted():
    model = sm.WLS(hogg.y, sm.add_constant(hogg.x), hogg.sigma_y**-2)
    expected = model.fit()
    result = jaxfit.fit(LINE, hogg.x, hogg.y, hogg.sigma_y, absolute_sigma=False)
    check_coefficients(result, expected)
    close(np.transpose(result.band()), expected.get_prediction().conf_int())
    close(np.transpose(result.band(kind="prediction")), expected.get_prediction().conf_int(True))
    for sigma, weight in (30, 30.0**-2), (None, 1 / np.mean(hogg.sigma_y**2)):
        new = expected.get_prediction(NEW, weights=np.full(3, weight)).conf_int(True)
        close(np.transpose(result.band(NEW[:, 1], kind="prediction", sigma=sigma)), new)
    whitened = sm.OLS(model.wendog, model.wexog).fit().get_influence()
    close(result.diagnostics().cooks_distance, whitened.cooks_distance[0])
    close(result.diagnostics().r_squared, expected.rsquared)


def test_absolute_sigma_takes_the_normal_and_tests_chi2():
    x, y, sigma = hogg.x[4:], hogg.y[4:], hogg.sigma_y[4:]
    result = jaxfit.fit(LINE, x, y, sigma)
    expected = sm.WLS(y, sm.add_constant(x), sigma**-2).fit(cov_type="fixed scale", use_t=False)
    check_coefficients(result, expected)
    close(result.diagnostics().p_chi2, stats.chi2.sf(18.68077, 14), rtol=1e-5)


def test_correlated():
    y_cov = 0.5 ** abs(np.subtract.outer(range(20), range(20))) * np.outer(1 + X, 1 + X)
    y = np.random.default_rng(1).multivariate_normal(1 + 3 * X, y_cov)
    model = sm.GLS(y, DESIGN, y_cov)
    expected, result = model.fit(), jaxfit.fit(LINE, X, y, y_cov=y_cov, absolute_sigma=False)
    check_coefficients(result, expected)
    close(np.transpose(result.band(NEW[:, 1])), expected.get_prediction(NEW).conf_int())
    whitened = sm.OLS(model.wendog, model.wexog).fit().get_influence()
    close(result.diagnostics().standardized_residuals, whitened.resid_studentized_internal)

    # A missing point leaves with its row and column.
    y[5], kept = np.nan, np.arange(20) != 5
    expected = sm.GLS(y[kept], DESIGN[kept], y_cov[np.ix_(kept, kept)]).fit()
    result = jaxfit.fit(LINE, X, y, y_cov=y_cov, absolute_sigma=False)
    close(result.aic, expected.aic)
    limits = result.interval(method="bootstrap", samples=4000)["slope"]
    close(limits, expected.conf_int()[1], atol=0.15 * expected.bse[1])


@pytest.mark.filterwarnings("ignore:The InversePower link", "ignore:divide by zero.* in power")
@pytest.mark.parametrize("family", ["poisson", "binomial", "gamma"])
def test_glm(family):
    random, options, theirs, new = np.random.default_rng(2), {}, {}, {}
    if family == "poisson":
        options = theirs = {"offset": random.uniform(0, 1, 20)}
        new = {"offset": np.array([0.1, 0.2, 0.3])}
        y = endog = random.poisson(np.exp(1 + X + options["offset"]))
    elif family == "binomial":
        options = {"trials": random.integers(5, 30, 20)}
        y = random.binomial(options["trials"], 0.2 + 0.3 * X)
        endog = np.c_[y, options["trials"] - y]
    else:
        y = endog = random.gamma(30, 1 / (1 + X) / 30)
    distribution = getattr(sm.families, family.title())()
    expected = sm.GLM(endog, DESIGN, distribution, **theirs).fit(tol=1e-13, use_t=family == "gamma")
    result = jaxfit.fit_linear(DESIGN, y, family=family, p0=[1, 1], tol=1e-9, **options)
    check_coefficients(result, expected)
    limits = np.sort(expected.get_prediction(NEW, **new).conf_int())
    close(np.transpose(result.band(NEW, **new)), limits)
    found, influence = result.diagnostics(), expected.get_influence(observed=False)
    close(found.leverage, influence.hat_matrix_diag)
    close(found.standardized_residuals, influence.resid_studentized)
    close(found.cooks_distance, influence.cooks_distance[0])
    tested = np.nan if family == "gamma" else stats.chi2.sf(expected.deviance, 18)
    close(found.p_chi2, tested)
    close(found.r_squared, 1 - expected.deviance / expected.null_deviance)

    # At these sizes the noise is nearly normal, and the bootstrap nearly Wald's.
    limits = stacked(result.interval(method="bootstrap", samples=4000))
    close((limits - expected.conf_int()) / expected.bse[:, None], 0, atol=0.2)
    trials = {"trials": 200} if family == "binomial" else {}
    new = {"offset": 3.0} if new else {}
    fitted = expected.get_prediction(NEW[1:2], **new)
    noise = expected.scale * distribution.variance(fitted.predicted) / trials.get("trials", 1)
    width = np.diff(result.band(NEW[1], kind="prediction", **new, **trials))
    close(width, 2 * 1.96 * np.sqrt(fitted.se**2 + noise), rtol=0.1)


@pytest.mark.parametrize("absolute", [False, True])
def test_line_against_quadratic(absolute):
    x, y, sigma = hogg.x[4:], hogg.y[4:], hogg.sigma_y[4:]
    small, large = (sm.WLS(y, np.vander(x, n), sigma**-2).fit() for n in (2, 3))
    a, b = (jaxfit.fit(model, x, y, sigma, absolute_sigma=absolute) for model in (LINE, QUADRATIC))
    found, gain = jaxfit.compare(a, b), small.ssr - large.ssr
    if absolute:
        assert found.test == "likelihood ratio"
        close(
            [found.statistic, found.p_value, found.delta_aic],
            [gain, stats.chi2.sf(gain, 1), 2 - gain],
        )
    else:
        assert found.test == "F"
        close([found.statistic, found.p_value, found.extra], large.compare_f_test(small))
        close(
            [found.aic_a, found.bic_b, found["delta_bic"]],
            [small.aic, large.bic, large.bic - small.bic],
        )
    close(jaxfit.compare(b, a).p_value, found.p_value)
    close(jaxfit.compare(b, a).delta_aic, -found.delta_aic)


def test_summary_reads_like_statsmodels():
    expected = sm.OLS(hogg.y, sm.add_constant(hogg.x)).fit()
    text = jaxfit.fit(LINE, hogg.x, hogg.y).summary()
    [row] = [line.split()[1:] for line in text.splitlines() if line.startswith("slope")]
    numbers = [
        expected.params,
        expected.bse,
        expected.tvalues,
        expected.pvalues,
        *expected.conf_int().T,
    ]
    close(np.array(row, float), [column[1] for column in numbers], rtol=1e-3, atol=6e-4)
    assert f"{expected.rsquared:.6g}" in text and f"{expected.aic:.6g}" in text
    assert repr(text) == text


def test_julian_dates_keep_their_digits():
    y, dates = np.random.default_rng(3).normal(X**2), 2459000 + 200 * X
    centred = np.vander(dates - 2459200, 3)
    expected = sm.OLS(y, centred).fit()
    result = jaxfit.fit(QUADRATIC, dates, y, 1, absolute_sigma=False)
    close(
        np.diff(result.band(dates), axis=0)[0],
        np.diff(expected.get_prediction().conf_int())[:, 0],
        rtol=1e-5,
    )
    close(result.diagnostics().leverage, expected.get_influence().hat_matrix_diag, rtol=1e-5)
    middle = result.derive(middle=lambda c0, c1, c2: c0 + 2459200 * (c1 + 2459200 * c2))
    close(middle.stderr["middle"], expected.bse[2], rtol=1e-5)


def test_a_singular_fit_has_a_band_only_where_the_data_are():
    y = np.random.default_rng(4).normal(size=20)
    with pytest.warns(jaxfit.FitWarning):
        result = jaxfit.fit(QUADRATIC, 1 + (X > 1), y, 1, absolute_sigma=False)
    low, high = result.band([1, 1.5, 2])
    assert (low[1], high[1]) == (-np.inf, np.inf)
    assert np.isfinite([low[::2], high[::2]]).all()
    close(result.diagnostics().leverage, 0.1)
    close(low[::2] + high[::2], [2 * y[:10].mean(), 2 * y[10:].mean()])


def test_global_fit_is_one_regression():
    y = np.random.default_rng(5).normal(np.array([[0], [1], [3]]) + X)
    ones, slopes = np.repeat(np.eye(3), 20, axis=0), np.tile(X, 3)[:, None]
    common = sm.OLS(y.ravel(), np.c_[ones, slopes]).fit()
    separate = sm.OLS(y.ravel(), np.c_[ones, ones * slopes]).fit()
    result = jaxfit.fit(LINE, X, y, shared=["slope"])
    for method in "wald", "profile":
        limits = result.interval(method=method)
        close(np.transpose(limits["intercept"]), common.conf_int()[:3])
        close(np.transpose(limits["slope"]), [common.conf_int()[3]] * 3)
    cooks = common.get_influence().cooks_distance[0].reshape(3, 20)
    close(result.diagnostics().cooks_distance, cooks)
    found = jaxfit.compare(result, jaxfit.fit(LINE, X, y))
    close(found.p_value, separate.compare_f_test(common)[1])
    close(found.delta_aic, separate.aic - common.aic)

    # One curve keeps what it has from its group.
    close(result[1].diagnostics().cooks_distance, cooks[1])
    close(np.transpose(result[1].band(X)), common.get_prediction().conf_int()[20:40])
    close(result[1].aic, common.aic)
    with pytest.raises(ValueError, match="every curve of a global fit"):
        result[1].interval(method="profile")


def test_clipped_points_count_for_nothing():
    result = jaxfit.fit(LINE, hogg.x, hogg.y, hogg.sigma_y, clip=7)
    kept = ~np.isin(np.arange(1, 21), [3, 4])
    model = sm.WLS(hogg.y[kept], sm.add_constant(hogg.x[kept]), hogg.sigma_y[kept] ** -2)
    leverage = result.diagnostics().leverage
    assert np.isnan(leverage[~kept]).all()
    close(leverage[kept], sm.OLS(model.wendog, model.wexog).fit().get_influence().hat_matrix_diag)
    expected = model.fit(cov_type="fixed scale", use_t=False).conf_int()
    close(stacked(result.interval(method="profile")), expected)
