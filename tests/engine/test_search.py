"""Fits with no starts. ``python -m benchmarks.accuracy`` runs all of the formulas."""

import decimal
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import jaxfit
from benchmarks.formulas import PRACTICE, as_good
from jaxfit import Status
from jaxfit._backend import series
from tests.engine.common import values

pytestmark = pytest.mark.slow

MELT, BINDING = PRACTICE["Boltzmann melt"], PRACTICE["two-site binding"]
T = MELT.x


def melt(x, low, high, tm, width):
    return low + (high - low) / (1 + jnp.exp((tm - x) / width))


def share_as_good(formula, result, y, truth):
    return as_good(result.chi2, formula.scipy_loop(y, truth), result.dof).mean()


@pytest.mark.parametrize(
    "name", ["damped oscillation", "two Gaussians on a line", "broken power law", "logistic growth"]
)
def test_a_formula_fits_as_well_as_from_the_truth(name, quiet):
    formula = PRACTICE[name]
    y, truth = formula.simulate(100)
    assert share_as_good(formula, jaxfit.fit(formula.function(), formula.x, y), y, truth) >= 0.98


def test_terms_that_are_alike_come_in_order_unless_they_are_told_apart():
    y, truth = BINDING.simulate(100)
    result = jaxfit.fit(BINDING.function(), BINDING.x, y)
    assert share_as_good(BINDING, result, y, truth) == 1
    assert_allclose(np.log(values(result.params)), np.log(truth), atol=1)
    other = jaxfit.fit(BINDING.function(), BINDING.x, y, bounds={"k1": (3e-8, None)})
    assert_allclose(other.params["k1"], result.params["k2"], rtol=1e-3)


def test_a_width_is_positive_whichever_way_the_curve_goes():
    y, truth = MELT.simulate(100)
    for sign in 1, -1:
        result = jaxfit.fit(melt, T, sign * y)
        assert_allclose(result.params["width"], truth[:, 3], rtol=0.3)


def test_units_change_nothing():
    y, _ = MELT.simulate(100)
    plain, scaled = jaxfit.fit(melt, T, y), jaxfit.fit(melt, 1e-12 * T + 1e-6, 1e20 * y)
    assert_allclose(scaled.chi2, 1e40 * plain.chi2, rtol=1e-6)


def test_neighbours_change_nothing(quiet):
    """Among curves of pure noise, which have many minima and take many attempts."""
    y = np.random.default_rng(0).normal(size=(100, len(T)))
    y[50], y[51] = np.nan, 0
    together = jaxfit.fit(melt, T, y)
    assert_array_equal(
        values(jaxfit.fit(melt, T, y[9:2:-1]).params), values(together.params)[9:2:-1]
    )
    assert together.status[50] == Status.TOO_FEW_POINTS


def test_the_larger_of_two_transitions_is_found_unless_a_start_says_otherwise():
    signal = 3 * special.expit((315 - T) / 1.5) + 9 * special.expit((T - 350) / 1.5)
    y = np.random.default_rng(0).normal(signal, 0.1, (100, len(T)))
    assert_allclose(jaxfit.fit(melt, T, y).params["tm"], 350, atol=2)
    # A full start is kept for its own curve, though the others are searched.
    lesser = [5, 1, np.r_[312, np.full(99, np.nan)], np.r_[1, np.full(99, np.nan)]]
    early = np.where(T < 352, y, np.nan)
    mixed = jaxfit.fit(melt, T, early, p0=lesser)
    local = jaxfit.fit(melt, T, early, p0=[5, 1, 312, 1])
    assert mixed.chi2[0] == local.chi2[0] and mixed.params["tm"][0] < 320


def test_defaults_are_hints():
    def hinted(x, low=0.0, high=1.0, tm=1.0, width=1.0):
        return melt(x, low, high, tm, width)

    y, truth = MELT.simulate(100)
    assert share_as_good(MELT, jaxfit.fit(hinted, T, y), y, truth) == 1
    # Where they lead to a good fit it stands, and this one is a mirror image.
    mirrored = jaxfit.model(melt, guess={"low": 2e4, "high": 6e3, "tm": 335, "width": -5})
    near = abs(truth[:, 2] - 335) < 10
    assert (jaxfit.fit(mirrored, T, y[near]).params["width"] < 0).all()


def test_outliers_do_not_lead_a_robust_fit_astray():
    y, truth = MELT.simulate(100)
    wild = y + 20 * truth[:, 1:2] * np.isin(np.arange(len(T)), [5, 6, 40, 66])
    result = jaxfit.fit(melt, T, wild, 0.02 * np.ptp(y, axis=1, keepdims=True), loss="cauchy")
    assert_allclose(result.params["tm"], truth[:, 2], atol=1)


def test_a_shared_parameter():
    random = np.random.default_rng(0)
    tm = random.uniform(315, 350, (4, 5, 1))
    y = random.normal(special.expit((T - tm) / 2.5), 0.02)
    result = jaxfit.fit(melt, T, y, shared="width")
    assert_allclose(result.params["tm"], tm[..., 0], atol=0.5)
    assert_allclose(result.params["width"], 2.5, rtol=0.05)


def test_parameters_inside_a_loop():
    def decay(t, first, rate):
        return jax.lax.scan(
            lambda y, dt: (y * jnp.exp(-rate * dt),) * 2, first, jnp.diff(t, prepend=0)
        )[1]

    t = np.linspace(0, 3e-6, 20)
    assert_allclose(values(jaxfit.fit(decay, t, 7e4 * np.exp(-1e6 * t)).params), [7e4, 1e6])


def test_solve_searches_too():
    y, truth = MELT.simulate(10)
    with jax.enable_x64(True):
        assert_allclose(jaxfit.solve(melt, T, y).params["tm"], truth[:, 2], atol=1)


def test_a_fit_with_a_link_that_is_worse_than_a_constant_is_not_ok():
    """An exposure that was left unlogged lets the fit reach only a point or two."""
    random, x = np.random.default_rng(0), np.linspace(0, 1, 20)
    days = random.integers(1, 366, (10, 20)).astype(float)
    y = random.normal(days / 365 * np.exp(2 + x), 1)
    with pytest.warns(jaxfit.FitWarning):
        result = jaxfit.fit_linear(np.vander(x, 2), y, link="log", offset=days)
    assert not result.ok[result.chi2 > 20 * y.var(1)].any()
    assert (result.chi2 > 20 * y.var(1)).any()


def test_the_series_are_right_to_rounding():
    random = np.random.default_rng(0)
    angle, size = random.uniform(-9, 9, 999), np.exp(random.uniform(-700, 700, 999))
    size = np.r_[size, random.uniform(0.5, 2, 999), 1 + 1e-9, 1, 0, -1, np.inf, np.nan]
    with jax.enable_x64(True), np.errstate(all="ignore"):
        assert_allclose(series._sine(angle), np.sin(angle), atol=3e-15, rtol=0)
        assert_allclose(series._cosine(angle), np.cos(angle), atol=3e-15, rtol=0)
        assert_allclose(series._logarithm(size), np.log(size), rtol=1e-15)


@pytest.mark.parametrize(
    ("name", "exact"), [("_exponential", np.exp), ("_logistic", lambda x: 1 / (1 + np.exp(-x)))]
)
def test_the_exponential_is_right_to_rounding_from_end_to_end(name, exact):
    random = np.random.default_rng(0)
    edges = [0, 1e-300, 709.78, 709.79, -708, 746, -746, 1e300, -1e300, np.inf, -np.inf, np.nan]
    x = np.r_[random.uniform(-708, 708, 9999), random.uniform(-2, 2, 9999), edges]
    with jax.enable_x64(True), np.errstate(all="ignore"):
        found, expected = jax.jit(getattr(series, name))(x), exact(x.astype(np.longdouble))
        assert_allclose(found, expected.astype(float), rtol=6e-16)


def test_the_exponential_does_not_depend_on_the_users_decimal_context():
    with decimal.localcontext(prec=4):
        fresh = runpy.run_path(series.__file__)
    with jax.enable_x64(True):
        assert_allclose(fresh["_exponential"](np.array([30.0])), np.exp(30), rtol=1e-15)
