"""Priors and ties, against SciPy's optimisers on the same costs written out by hand."""

import pickle

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxfit
from jaxfit import Status, models
from jaxfit.parameters import Prior

pytestmark = pytest.mark.slow

X = np.linspace(0.1, 3, 14)
TIGHT = {"xtol": 1e-14, "ftol": 1e-14, "gtol": 1e-14}
PRIORS = {"height": dist.Normal(9, 0.4), "rate": dist.LogNormal(0.2, 0.1)}


def decay(x, height, rate, xp=jnp):
    return height * xp.exp(-rate * x)


def data(count=None, seed=0):
    shape = X.shape if count is None else (count, len(X))
    return np.random.default_rng(seed).normal(decay(X, 10, 0.9, np), 0.5, shape)


def by_hand(p, y, sigma=0.5, centre=9, x=X):
    priors = (p[0] - centre) / 0.4, (np.log(p[1]) - 0.2) / 0.1
    return np.r_[(y - decay(x, *p, np)) / sigma, priors]


def estimates(result):
    return np.array(list(result.params.values()))


def test_the_estimate_its_covariance_and_the_datas_own_statistics():
    y = data()
    result = jaxfit.fit(decay, X, y, 0.5, priors=PRIORS)
    expected = optimize.least_squares(by_hand, [9, 1], "3-point", args=(y,), **TIGHT)
    assert result.ok
    assert_allclose(estimates(result), expected.x, 1e-6)
    assert_allclose(result.cov, np.linalg.inv(expected.jac.T @ expected.jac), 1e-5)
    assert_allclose(result.chi2, (expected.fun[:-2] ** 2).sum(), 1e-5)
    likelihood = stats.norm.logpdf(y, decay(X, *expected.x, np), 0.5).sum()
    assert_allclose([result.aic, result.dof], [4 - 2 * likelihood, 12], 1e-5)
    assert_allclose(result.diagnostics().p_chi2, stats.chi2.sf(result.chi2, 12))

    for limit in result.interval()["rate"]:
        held = optimize.least_squares(lambda p, r=limit: by_hand([p[0], r], y), [9], **TIGHT)
        assert_allclose(2 * (held.cost - expected.cost), stats.chi2.ppf(0.95, 1), 5e-3)
    low, high = result.interval(method="bootstrap")["height"]
    assert_allclose(high - low, 2 * 1.96 * result.stderr["height"], 0.1)


def test_each_curve_has_its_own_prior_and_a_bad_one_spoils_only_its_curve():
    y, index = data(4), list("abcd")
    centres, widths = np.array([9, 11, np.nan, 9]), np.array([0.4, 0.4, 0.4, -1])
    shuffled = pd.Series(centres, index)[::-1]
    priors = PRIORS | {"height": Prior(shuffled, widths)}
    with pytest.warns(jaxfit.FitWarning, match="prior on height"):
        result = jaxfit.fit(decay, X, pd.DataFrame(y, index), 0.5, priors=priors)
    assert list(result.status) == [0, 0, 0, Status.BAD_DATA]
    for i, centre in enumerate(centres[:3]):

        def residuals(p, i=i, centre=centre):
            return np.nan_to_num(by_hand(p, y[i], centre=centre))

        assert_allclose(estimates(result[i]), optimize.least_squares(residuals, [9, 1]).x, 1e-5)
    same = jaxfit.fit(
        decay, X, y[:2], 0.5, priors=PRIORS | {"height": dist.Normal(centres[:2], widths[:2])}
    )
    assert_allclose(estimates(same), estimates(result[:2]))


def test_priors_stand_in_for_points():
    y = data()
    result = jaxfit.fit(decay, X[:1], y[:1], 0.5, priors=PRIORS)
    expected = optimize.least_squares(lambda p: by_hand(p, y[:1], x=X[:1]), [9, 1], **TIGHT)
    assert result.ok
    assert_allclose(estimates(result), expected.x, 1e-6)


@pytest.mark.parametrize("centre", [9, 13])
def test_without_sigma_the_answer_does_not_depend_on_the_unit_of_y(centre):
    y = data()

    def cost(p):
        squares = by_hand(p, y, 1, centre) ** 2
        return 12 * np.log(squares[:-2].sum()) + squares[-2:].sum()

    options = {"method": "Nelder-Mead", "options": {"xatol": 1e-9, "fatol": 1e-13}}
    found = [optimize.minimize(cost, start, **options) for start in ([10, 0.9], [centre, 1.2])]
    expected = min(found, key=lambda each: each.fun).x
    for unit in 1, 1e-6:
        priors = PRIORS | {"height": dist.Normal(centre * unit, 0.4 * unit)}
        result = jaxfit.fit(decay, X, y * unit, priors=priors)
        assert_allclose(estimates(result) / [unit, 1], expected, 1e-5)
        assert result.stderr["height"] < 0.4 * unit


def test_truncated_and_flat_priors_are_bounds():
    priors = {"height": dist.TruncatedNormal(9, 0.4, high=9.2), "rate": dist.LogNormal(0.2, 0.1)}
    result = jaxfit.fit(decay, X, data(), 0.5, priors=priors)
    expected = optimize.least_squares(
        by_hand, [9, 1], bounds=(0, [9.2, 9]), args=(data(),), **TIGHT
    )
    assert result.at_bound["height"]
    assert_allclose(estimates(result), expected.x, 1e-6)
    assert jaxfit.fit(decay, X, data(), 0.5, priors={"rate": (1, 2)}).params["rate"] == 1


def test_a_shared_parameters_prior_counts_once_however_many_curves_are_fitted():
    y = data(4)
    y[3] = np.nan

    def residuals(p):
        each = [by_hand([p[i], p[3]], y[i]) for i in range(3)]
        return np.r_[*(rows[:-1] for rows in each), each[0][-1]]

    expected = optimize.least_squares(residuals, [9, 9, 9, 1], "3-point", **TIGHT)
    with pytest.warns(jaxfit.FitWarning):
        result = jaxfit.fit(decay, X, y, 0.5, priors=PRIORS, shared="rate")
    assert_allclose([*result.params["height"][:3], result.params["rate"][0]], expected.x, 1e-6)
    variance = np.linalg.inv(expected.jac.T @ expected.jac)[3, 3]
    assert_allclose(result.stderr["rate"][0] ** 2, variance, 1e-5)


def test_a_normal_prior_keeps_a_linear_fit_linear():
    design, y = np.vander(X, 11, increasing=True), data()
    result = jaxfit.fit_linear(design, y, 0.5, priors={f"c{i}": Prior(0, 3) for i in range(11)})
    cov = np.linalg.inv(design.T @ design / 0.25 + np.eye(11) / 9)
    assert_allclose(estimates(result), cov @ design.T @ y / 0.25, atol=1e-5)
    assert result.iterations <= 3


def test_a_prior_under_a_loss_and_on_a_scatter():
    y = data()
    y[4] += 9

    def huber(p):
        rows = by_hand(p, y)
        size = abs(rows[:-2])
        return np.where(size < 1, size**2, 2 * size - 1).sum() + (rows[-2:] ** 2).sum()

    def with_scatter(p):
        likelihood = stats.norm.logpdf(y, p[0] + p[1] * X, np.hypot(0.5, p[2])).sum()
        return ((p[2] - 1) / 0.2) ** 2 - 2 * likelihood

    options = {"method": "Nelder-Mead", "options": {"xatol": 1e-8, "fatol": 1e-12}}
    result = jaxfit.fit(decay, X, y, 0.5, priors=PRIORS, loss="huber")
    assert_allclose(estimates(result), optimize.minimize(huber, [9, 1], **options).x, 1e-5)
    assert 0.2 < result.stderr["height"] < 0.4
    result = jaxfit.fit(models.line, X, y, 0.5, scatter=True, priors={"scatter": Prior(1, 0.2)})
    assert_allclose(
        estimates(result), optimize.minimize(with_scatter, [8, -3, 1], **options).x, 1e-4
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priors": {"rat": (0, 1)}}, "Did you mean 'rate'"),
        ({"priors": {"rate": dist.Cauchy(0, 1)}}, "not Cauchy. fit_mixture"),
        ({"priors": {"rate": Prior(1, 0)}}, "positive width"),
        ({"priors": {"rate": (0, 1)}, "fixed": {"rate": 1}}, "rate is fixed"),
        ({"priors": {"rate": (0, 1)}, "bounds": {"rate": (2, 3)}}, "no value"),
        ({"priors": {"rate": dist.Normal(jnp.array(59000.1), 0.01)}}, "float32"),
        ({"tied": {"rate": "height / 10"}, "fixed": {"rate": 1}}, "rate is tied"),
        ({"tied": {"rate": "height / 10"}, "priors": {"rate": (0, 1)}}, "rate is tied"),
        ({"tied": ["rate"]}, "must be a dict"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxfit.fit(decay, X, data(), 0.5, **options)


def test_a_tied_parameter_is_reported_with_its_propagated_error():
    y = data(2)
    result = jaxfit.fit(decay, X, y, 0.5, tied={"height": "12 * rate ** 2"}, p0={"rate": 1})

    def residuals(p):
        return (y[1] - decay(X, 12 * p[0] ** 2, p[0], np)) / 0.5

    expected = optimize.least_squares(residuals, [1], "3-point", **TIGHT)
    (rate,), variance = expected.x, 1 / (expected.jac**2).sum()
    one, gradient = pickle.loads(pickle.dumps(result))[1], np.array([24 * rate, 1])
    assert one.names == tuple(one.params) == ("height", "rate")
    assert_allclose(estimates(one), [12 * rate**2, rate], 1e-6)
    assert_allclose(one.cov, np.outer(gradient, gradient) * variance, 1e-5)
    assert_allclose(list(one.stderr.values()), gradient * variance**0.5, 1e-5)
    assert_allclose([one.dof, one.predict(0)], [13, 12 * rate**2], 1e-6)
    assert_allclose(one.aic, 2 * expected.cost + 14 * np.log(2 * np.pi * 0.25) + 2)
    assert_allclose(one.derive(twice=lambda height: 2 * height).params["twice"], 24 * rate**2, 1e-6)
    limits = one.interval()
    assert_allclose(limits["height"], 12 * np.square(limits["rate"]), 1e-3)
    assert "tied" in one.summary()
    assert_allclose(result.without_data().to_pandas().height_err[1], one.stderr["height"])
