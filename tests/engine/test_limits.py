"""Upper and lower limits, against SciPy's optimiser on the likelihood written out by hand."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_hess3

import jaxfit
from jaxfit import Status, models
from jaxfit.noise.censored import limit_terms

pytestmark = pytest.mark.slow

X = np.linspace(0, 10, 24)


def data(count=None, seed=1):
    """A line that is lost below 2 and saturates at 9."""
    y = np.random.default_rng(seed).normal(X, 1, X.shape if count is None else (count, len(X)))
    return y.clip(2, 9), {"upper_limit": y < 2, "lower_limit": y > 9}


def log_likelihood(y, flags, mean, sigma):
    noise = stats.norm(mean, sigma)
    return np.select(list(flags.values()), [noise.logcdf(y), noise.logsf(y)], noise.logpdf(y)).sum()


def maximise(function, start):
    options = {"xatol": 1e-9, "fatol": 1e-13}
    return optimize.minimize(lambda p: -function(p), start, method="Nelder-Mead", options=options)


@pytest.mark.parametrize("kind", ["known", "unknown", "scatter"])
def test_estimates_errors_aic_and_profiles(kind):
    y, flags = data()
    sigma, start = {"known": (1.2, []), "unknown": (None, [1]), "scatter": (0.3, [1])}[kind]

    def likelihood(p):
        return log_likelihood(y, flags, p[0] + p[1] * X, np.linalg.norm([sigma or 0, *p[2:]]))

    result = jaxfit.fit(models.line, X, y, sigma, scatter=kind == "scatter", **flags)
    expected = maximise(likelihood, [0, 1, *start])
    assert result.ok
    assert result.names[2:] == {"known": (), "unknown": ("noise",), "scatter": ("scatter",)}[kind]
    assert_allclose(list(result.params.values()), expected.x, atol=1e-5)
    cov = np.linalg.inv(-approx_hess3(expected.x, likelihood))
    assert_allclose(result.cov, cov, atol=1e-5)
    assert_allclose(result.aic, 2 * expected.fun + 2 * len(expected.x), 1e-9)

    flat = maximise(lambda p: likelihood([p[0], 0, *p[1:]]), [5, *start])
    assert_allclose(result.p_flat, stats.chi2.sf(2 * (flat.fun - expected.fun), 1), 1e-4)
    reach = stats.norm.ppf(0.975) if kind == "known" else stats.t.ppf(0.975, result.dof)
    for slope in result.interval()["slope"]:
        held = maximise(lambda p, slope=slope: likelihood([p[0], slope, *p[1:]]), [0, *start])
        assert_allclose(2 * (held.fun - expected.fun), reach**2, 5e-3)
    low, high = result.interval(method="bootstrap")["slope"]
    assert_allclose(high - low, 2 * reach * result.stderr["slope"], 0.15)
    low, high = result.band(5.0, kind="prediction")
    assert_allclose(high - low, 2 * reach * np.linalg.norm([sigma or 0, *expected.x[2:]]), 0.15)

    checks, measured = result.diagnostics(), ~np.any([*flags.values()], 0)
    assert np.isnan(checks.p_chi2)
    assert_allclose(checks.skew, stats.skew(result.residuals[measured]))
    assert "limits" in result.summary()


def test_a_batch_with_curves_that_have_no_limits_only_limits_or_a_bad_one():
    y, flags = data(5)
    sigma = np.ones_like(y)
    upper, lower = flags.values()
    upper[0], lower[0], upper[1], lower[1] = False, False, True, False
    sigma[2, upper[2]], lower[3, upper[3]] = np.nan, True
    with pytest.warns(jaxfit.FitWarning, match="a limit that has no sigma at rows 0, 1"):
        result = jaxfit.fit(models.line, X, y, sigma, **flags)
    assert list(result.status) == [0, Status.UNDETERMINED, Status.BAD_DATA, Status.BAD_DATA, 0]
    assert_allclose(result.params["slope"][0], np.polyfit(X, y[0], 1)[0])
    assert_allclose(result.diagnostics().p_chi2[0], stats.chi2.sf(result.chi2[0], 22))


def test_limits_alone_do_not_determine_a_fitted_noise():
    y, flags = data(2)
    flags["upper_limit"][1], flags["lower_limit"][1] = True, False
    with pytest.warns(jaxfit.FitWarning):
        assert list(jaxfit.fit(models.line, X, y, **flags).ok) == [True, False]


def test_a_supernova_between_non_detections():
    t, truth = np.arange(-30.0, 90, 4), [100, 0, 0, 3, 20]
    y = np.random.default_rng(0).normal(models.bazin(t, *truth), 4)
    flags = {"upper_limit": y < 20, "lower_limit": y > np.inf}
    y = np.maximum(y, 20)
    result = jaxfit.fit(
        models.bazin, t, y, 4, upper_limit=flags["upper_limit"], fixed={"baseline": 0}
    )

    def likelihood(p):
        mean = p[0] * np.exp(-(t - p[1]) / p[3]) * special.expit((t - p[1]) / p[2])
        return log_likelihood(y, flags, mean, 4)

    assert result.ok
    expected = maximise(likelihood, np.delete(truth, 1)).x
    assert_allclose(np.delete(list(result.params.values()), 1), expected, atol=1e-3)


def test_a_limit_that_is_missed_by_any_distance_has_finite_terms():
    z = np.array([-1e9, -1e4, -91, -89, -21, -19, -3, 0, 3, 37, 1e4])
    with jax.enable_x64(True):
        cost, residual, factor = map(np.asarray, limit_terms(jax.numpy.asarray(z)))
    assert_allclose(cost, -2 * special.log_ndtr(z), 1e-9, 1e-290)
    assert_allclose(
        residual * factor, (2 / np.pi) ** 0.5 / special.erfcx(-z / 2**0.5), 1e-7, 1e-290
    )
    assert_allclose(factor[:4], 1, 1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"upper_limit": X + 1}, "true or false"),
        ({"upper_limit": X < 2, "loss": "huber"}, "cannot be combined with loss"),
        ({"lower_limit": X < 2, "x_sigma": 1}, "cannot be combined with x_sigma"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        jaxfit.fit(models.line, X, X, 1, **options)
