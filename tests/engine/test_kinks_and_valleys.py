"""Minima at kinks of the cost, true stalls, and fits that run away along a valley."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxfit
from jaxfit import Status, models
from tests.engine.common import decay, numpy_decay, scipy_fit, values

pytestmark = pytest.mark.slow

X, SIGMA, START = np.linspace(0, 10, 24), 0.3, [0, 0.5, -1, 5.1]


def stick(x, level, slope, bend, knee):
    return level + slope * x + bend * jnp.maximum(x - knee, 0)


def design(knee):
    return np.column_stack([X**0, X, np.maximum(X - knee, 0)]) / SIGMA


def least_cost(y, knee):
    """With the knee fixed, a broken stick is a linear fit."""
    return np.linalg.lstsq(design(knee), y / SIGMA)[1][0]


@pytest.fixture(scope="module")
def sticks():
    random = np.random.default_rng(0)
    truth = START + random.normal(0, [0.1, 0.1, 0.1, 0.5], (2000, 4))  # knees across several points
    exact = np.array([SIGMA * design(each[3]) @ each[:3] for each in truth])
    y = random.normal(exact, SIGMA)
    result = jaxfit.fit(stick, X, y, SIGMA, p0=START)
    at_kink = np.flatnonzero(abs(result.params["knee"][:, None] - X).min(1) < 1e-6)
    assert len(at_kink) > 200
    return y, truth, result, at_kink


def test_a_fit_that_ends_at_a_kink_is_at_the_minimum(sticks):
    y, _, result, at_kink = sticks
    assert result.ok.all()
    for i in at_kink:
        knee = X[abs(X - result.params["knee"][i]).argmin()]
        least = least_cost(y[i], knee)
        assert result.chi2[i] == pytest.approx(least, abs=1e-6)
        assert least < min(least_cost(y[i], knee + side) for side in (-1e-5, 1e-5))


def test_the_errors_at_a_kink_are_its_flatter_sides_and_cover_the_truth(sticks):
    _, truth, result, at_kink = sticks
    found, errors = values(result.params)[at_kink], values(result.stderr)[at_kink]
    for (*_, bend, knee), error in zip(found[:50], errors, strict=False):
        sides = [np.c_[design(knee), -bend * (knee + side < X) / SIGMA] for side in (-1e-3, 1e-3)]
        flatter = min(sides, key=lambda side: np.linalg.det(side.T @ side))
        # Exactly on its corner, the derivative of `maximum` is the mean of the two.
        allowed = [np.diag(np.linalg.inv(j.T @ j)) ** 0.5 for j in (flatter, np.mean(sides, 0))]
        assert np.isclose(error, allowed, rtol=1e-3).all(1).any()
    distance = abs(found - truth[at_kink]) / errors
    *others, knee = (distance < 1).mean(0)
    assert_allclose(others, 0.683, atol=0.08)
    assert 0.65 < knee < 0.82  # the flatter side's error is the larger of the two
    assert_allclose((distance < 1.96).mean(0), 0.95, atol=0.04)


def test_a_kink_is_followed_along_a_bound_and_whatever_the_neighbours(sticks):
    y, _, result, at_kink = sticks
    fewer = jaxfit.fit(stick, X, y[at_kink[::-3]], SIGMA, p0=START)
    assert_array_equal(values(fewer.params), values(result.params)[at_kink[::-3]])

    bounded = jaxfit.fit(stick, X, y, SIGMA, p0=START, bounds={"level": (0, None)})
    knees = bounded.params["knee"]
    both = bounded.at_bound["level"] & (abs(knees[:, None] - X).min(1) < 1e-6)
    assert bounded.ok.all()
    assert both.sum() > 50
    least = [
        np.linalg.lstsq(design(knees[i])[:, 1:], y[i] / SIGMA)[1][0] for i in both.nonzero()[0]
    ]
    assert_allclose(bounded.chi2[both], least, atol=1e-6)


def test_each_curve_of_a_global_fit_may_be_at_its_own_kink(sticks):
    y = sticks[0][:60]
    result = jaxfit.fit(stick, X, y, SIGMA, p0=START, shared=["slope"])
    knees = result.params["knee"]
    assert result.ok.all()
    assert (abs(knees[:, None] - X).min(1) < 1e-5).sum() > 4
    own = np.zeros((60, len(X), 60, 2))
    own[range(60), :, range(60)] = [design(knee)[:, ::2] for knee in knees]
    whole = np.c_[own.reshape(y.size, -1), np.tile(X / SIGMA, 60)]
    least = np.linalg.lstsq(whole, y.ravel() / SIGMA)[1][0]
    assert result.chi2.sum() == pytest.approx(least, abs=1e-5)


def test_a_solution_at_a_kink_moves_along_it_with_the_data(sticks):
    y, _, result, at_kink = sticks
    knee, change = result.params["knee"][at_kink[0]], np.cos(X)

    def fitted(y):
        return jnp.stack(list(jaxfit.solve(stick, X, y, SIGMA, p0=START).params.values()))

    with jax.enable_x64(True):
        moved = jax.jvp(fitted, (y[at_kink[0]],), (change,))[1]
    assert_allclose(moved, [*np.linalg.lstsq(design(knee), change / SIGMA)[0], 0], atol=1e-4)


def test_a_jump_or_the_edge_of_the_models_domain_is_still_a_stall(quiet):
    def cliff(x, level, slope, beyond):
        return level + slope * x + jnp.where(slope > 0.1, beyond * x**2, 0)

    y = np.random.default_rng(0).normal(0.3 * X, SIGMA, (20, len(X)))
    result = jaxfit.fit(cliff, X, y, SIGMA, p0=[0, -1, 0], fixed={"beyond": [1, 1e300] * 10})
    assert (result.status == Status.STALLED).all()
    assert_allclose(result.params["slope"], 0.1)


def test_a_fit_that_runs_away_ends_soon_as_undetermined():
    """Growth that never slows is a logistic curve with its plateau and midpoint at infinity."""

    def logistic(x, plateau, midpoint, rate):
        return plateau / (1 + jnp.exp(rate * (midpoint - x)))

    y = np.random.default_rng(0).normal(np.exp(0.3 * X), SIGMA, (100, len(X)))
    with pytest.warns(jaxfit.FitWarning, match="does not determine plateau, midpoint"):
        result = jaxfit.fit(logistic, X, y, SIGMA, p0=[30, 8, 0.5])
    limit = [scipy_fit(numpy_decay, X, each, SIGMA, [1, -0.3]) for each in y]
    # The first correction to an exponential is minus its square. Do the data ask for that?
    levels_off = np.array([f.fun @ numpy_decay(X, *f.x) ** 2 > 0 for f in limit])
    assert 30 < levels_off.sum() < 70
    assert_array_equal(result.status, np.where(levels_off, Status.CONVERGED, Status.UNDETERMINED))
    assert np.percentile(result.iterations, 90) < 200
    excess = result.chi2 - [2 * f.cost for f in limit]
    assert excess[~levels_off].max() < 0.02


def test_a_rate_that_runs_off_to_where_it_has_no_effect_is_undetermined(quiet):
    y = np.random.default_rng(0).normal(3.0 * (X == 0), SIGMA / 10, (60, len(X)))
    y[:, 2:] = 0  # so the best rate is ln(y₀/y₁)/x₁ if there is one, and otherwise infinite
    result = jaxfit.fit(decay, X, y, SIGMA / 10, p0=[3, 2])
    assert_array_equal(result.status, np.where(y[:, 1] > 0, Status.CONVERGED, Status.UNDETERMINED))


def test_villar_fits_to_real_supernovae_seldom_stop_short(reference_data, quiet):
    table = pd.read_csv(reference_data / "ztf_snia.csv").groupby(["object", "band"])
    curves = [rows for _, rows in table if len(rows) >= 12]
    columns = ([rows[name] for rows in curves] for name in ("mjd", "flux", "flux_err"))
    result = jaxfit.fit(models.villar, *columns, fixed={"baseline": 0})
    assert np.isin(result.status, (Status.STALLED, Status.MAX_ITERATIONS)).mean() <= 0.01
