"""The built-in models: their formulas, their guesses and their errors."""

import pickle

import numpy as np
import pytest
from astropy import units
from numpy.testing import assert_allclose

import jaxfit
from benchmarks.simulated import SHAPES, simulate
from jaxfit import Status, models
from tests.engine.common import scipy_fit, values

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", SHAPES)
def test_each_is_fitted_with_no_start(name, quiet):
    model, formula = models.lookup(name), SHAPES[name][0]
    x, y, sigma, truth = simulate(name, 300)
    exact = formula(x, *truth.T[..., None])
    assert_allclose(model(x, *truth.T[..., None]), exact, rtol=1e-9, atol=1e-11)
    result = jaxfit.fit(model, x, y, sigma)
    assert (result.chi2 <= (((y - exact) / sigma) ** 2).sum(1)).all()
    assert result.ok.mean() > 0.9
    for i in np.flatnonzero(result.ok)[:3]:
        assert result.chi2[i] <= 2 * scipy_fit(formula, x, y[i], sigma[i], truth[i]).cost * (
            1 + 1e-6
        )


@pytest.mark.parametrize("name", ["line", "hill", "bazin"])
def test_errors_cover_the_truth(name):
    x, y, sigma, truth = simulate(name, 10_000, noise=0.003)
    result = jaxfit.fit(models.lookup(name), x, y, sigma)
    pull = abs(values(result.params) - truth) / values(result.stderr)
    for sigmas, rate in (1, 0.6827), (1.96, 0.95):
        assert_allclose((pull < sigmas).mean(0), rate, atol=3.5 * (rate * (1 - rate) / 1e4) ** 0.5)


def test_far_tails_and_zero_doses_are_finite():
    assert list(models.bazin([-1e6, 1e6], 5, 1, 0, 2, 30)) == [1, 1]
    assert list(models.villar([-1e6, 1e6], 5, 1, 0, 2, 30, 20, 0.3)) == [1, 1]
    assert list(models.logistic5([0, 3, 1e300], 1, 5, 3, 0.5, 2)) == pytest.approx([1, 3, 5])
    assert models.depletion(1e-12, 1, 1, 1) == pytest.approx(5e-13, rel=1e-9)


def test_phase_curves_agree_with_sbpy():
    # Ceres and Themis, from the tests of sbpy.photometry.
    angles = np.arange(0, 180, 20)
    ceres = [3.34, 4.379577, 4.97935, 5.557975, 6.208113, 7.035608, 8.229569, 10.194452, 14.292554]
    themis = [7.063, 8.074362, 8.680486, 9.298346, 9.965746, 10.720807, 11.523175, 12.150946]
    assert_allclose(models.hg(angles, 3.34, 0.12), ceres, atol=1e-6)
    assert_allclose(models.hg1g2(-angles, 7.063, 0.62, 0.14), [*themis, 18.653695], atol=1e-6)
    assert_allclose(models.hg(angles * units.deg, 3.34, 0.12), ceres, atol=1e-6)
    with pytest.raises(ValueError, match="takes x in the unit 'deg'"):
        jaxfit.fit(models.hg, np.radians(angles) * units.rad, ceres)


def test_a_response_that_never_levels_off_is_undetermined(quiet):
    dose = SHAPES["hill"][1]
    result = jaxfit.fit(models.hill, dose, [1 - dose**1.5 / 2e3, dose * 0 + 1], 0.01)
    assert list(result.status) == [Status.UNDETERMINED] * 2
    assert pickle.loads(pickle.dumps(result)).model is models.hill
    assert result.p_flat[0] < 1e-9 < 0.99 < result.p_flat[1]


def test_a_users_bound_replaces_the_models_own():
    x, y, sigma, truth = simulate("bazin", 50)
    result = jaxfit.fit(models.bazin, x, -y, sigma, bounds={"amplitude": (None, None)})
    assert_allclose(result.params["amplitude"], -truth[:, 0], rtol=0.1)


def test_a_period_is_refined_about_the_mean_time():
    time = 2_460_000 + np.random.default_rng(0).uniform(0, 30, 24)
    y = 15 + np.cos(2 * np.pi * (time - time.mean()) / 3.3)
    result = jaxfit.fit(models.fourier(1), time, y, 0.01, p0={"period": 3.25})
    assert_allclose(
        values(result.params) - [0, 0, 0, 0, time.mean()], [15, 1, 0, 3.3, 0], atol=1e-7
    )
    assert result.stderr["epoch"] == 0


@pytest.mark.parametrize("name", ["hil", "polynomial", "polynomial:two", "hill:2", "fourier:0"])
def test_a_wrong_name_is_explained(name):
    with pytest.raises(ValueError, match=r"Did you mean 'hill'|order|whole number"):
        models.lookup(name)


@pytest.mark.parametrize("name", ["polynomial:20000", "fourier:250", "klotz:1000000000000"])
def test_an_order_past_the_limit_is_refused(name):
    with pytest.raises(ValueError, match="over the limit"):
        models.lookup(name)
