"""The robust scale on tied, rounded and exact readings, and robust errors for few points."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxfit
from jaxfit import models

pytestmark = pytest.mark.slow

X = np.arange(24.0)
SHAPE = 200, 24


def rounded(mean, noise=0.4):
    return np.random.default_rng(0).normal(mean, noise, SHAPE).round()


def slope_errors(y):
    return np.array([stats.linregress(X, row).stderr for row in y])


ROUNDED = {
    "drifting": rounded(99.9 + 0.01 * X),
    "nearly constant": rounded(100, 0.25),
    "about zero": rounded(0),
    "noisier than a step": rounded(100 + X / 24, 1.2),
    "steep": rounded(1 + 10 * X),
    "tenths in float32": (rounded(370) / 10).astype(np.float32).astype(float),
    "less a blank": (rounded(30) + X) / 10 - X / 10,
    "in other units": 0.37 * rounded(100, 0.6) + 5.1,
}


@pytest.mark.parametrize("kind", ROUNDED)
def test_rounded_readings_keep_their_noise(kind):
    y = ROUNDED[kind]
    plain = slope_errors(y)
    y, plain = y[plain > 1e-9], plain[plain > 1e-9]
    robust = jaxfit.fit(models.line, X, y, loss="huber")
    assert robust.ok.all() and (robust.stderr["slope"] > 0.25 * plain).all()
    assert np.nanmax(abs(robust.diagnostics().standardized_residuals)) < 5
    assert not jaxfit.fit(models.line, X, y, clip=5).n_clipped.any()


def test_an_outlier_among_rounded_readings_goes_alone():
    y, wild = rounded(100), np.broadcast_to(X == 7, SHAPE)
    assert_array_equal(jaxfit.fit(models.line, X, y + 25.7 * wild, clip=5).used, ~wild)


@pytest.mark.parametrize(("intercept", "slope"), [(1, 2), (0.1, 1 / 3), (5, 0), (0, 0)])
def test_exact_data_shed_their_outliers(intercept, slope):
    spikes = np.zeros((3, 24))
    spikes[0, 5], spikes[1, [3, 11, 17]], spikes[2, [8, 15]] = 3, 30, (50, -21.5)
    y = intercept + slope * X + spikes
    assert_array_equal(jaxfit.fit(models.line, X, y, clip=3).used, spikes == 0)
    robust = jaxfit.fit(models.line, X, y, loss="huber")
    assert_allclose(robust.predict(X), y - spikes, atol=1e-8)


def test_readings_held_at_a_floor_do_not_hide_the_noise_of_the_others():
    x = np.where(X < 14, 0, X)  # the line passes exactly through the tied readings
    y = np.where(x > 0, np.random.default_rng(0).normal(2 * x, 1, SHAPE), 0)
    assert jaxfit.fit(models.line, x, y, clip=5).n_clipped.mean() < 0.1
    robust = jaxfit.fit(models.line, x, y, loss="huber")
    assert_allclose(np.median(robust.stderr["slope"]), 1 / np.linalg.norm(x), 0.2)


@pytest.mark.parametrize("points", [4, 6, 24])
def test_robust_intervals_and_bands_cover(points):
    x = np.linspace(0, 10, points)
    y, new = np.random.default_rng(0).normal(1 + 2 * x, 1, (2, 4000, points))
    result = jaxfit.fit(models.line, x, y, loss="huber")
    pairs = [(result.interval(method=method)["slope"], 2) for method in (None, "wald")]
    pairs += [(result.interval(method="bootstrap", samples=39)["slope"], 2)] * (points == 6)
    pairs += [(result.band(x), 1 + 2 * x), (result.band(x, kind="prediction"), new)]
    shares = [np.mean((low <= value) & (value <= high)) for (low, high), value in pairs]
    assert_allclose(shares, 0.955, atol=0.025 if points < 6 else 0.018)
