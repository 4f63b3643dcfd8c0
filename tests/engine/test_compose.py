"""Sums and products of models."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxfit
from jaxfit import models
from jaxfit.models import exponential, gaussian, hill, line, lookup, power_law
from jaxfit.models.redundancy import redundant_scales
from tests.engine.common import scipy_fit, values

pytestmark = pytest.mark.slow

X = np.linspace(1, 30, 48)


def bell(x, amplitude, center, width):
    return amplitude * np.exp(-0.5 * ((x - center) / width) ** 2)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("gaussian + line", "amplitude center width baseline slope"),
        ("line + gaussian", "intercept slope amplitude center width"),
        ("power_law + gaussian", "amplitude_1 index amplitude_2 center width baseline"),
        ("hill + line + hill", "e0 einf_1 ec50_1 slope_1 slope_2 einf_2 ec50_2 slope_3"),
        ("hill + (line + hill)", "e0 einf_1 ec50_1 slope_1 slope_2 einf_2 ec50_2 slope_3"),
        ("line * line + polynomial(1)", "intercept_1 slope_1 intercept_2 slope_2 c0 c1"),
    ],
)
def test_a_name_that_repeats_is_numbered_and_a_sum_has_one_constant(text, names):
    model = lookup(text)
    assert model.names == tuple(names.split())
    assert pickle.loads(pickle.dumps(model)) is model


def test_a_sum_is_the_sum_of_its_parts():
    model = sum([gaussian] * 3)
    assert model is lookup("gaussian+gaussian + gaussian")
    expected = 7 + bell(X, 1, 5, 2) + bell(X, 2, 15, 3) + bell(X, 3, 25, 1)
    assert_allclose(model(X, 1, 5, 2, 7, 2, 15, 3, width_3=1, center_3=25, amplitude_3=3), expected)
    assert model.logarithmic == ("width_1", "width_2", "width_3")
    assert [part.names["center"] for part in model.parts] == ["center_1", "center_2", "center_3"]
    assert (models.bazin + gaussian).bounds == {"amplitude_1": (0, None)}


def test_formulas_and_functions_are_parts_too():
    def decay(t, floor, amplitude, tau=2.0):
        return floor + amplitude * jnp.exp(-t / tau)

    model = "c + amplitude_1 * x" + (gaussian + decay)
    assert model.names == (
        "c",
        "amplitude_1",
        "amplitude_2",
        "center",
        "width",
        "amplitude_3",
        "tau",
    )
    expected = 1 + 2 * X + bell(X, 3, 9, 2) + 4 * np.exp(-X / 2)
    assert_allclose(pickle.loads(pickle.dumps(model))(X, 1, 2, 3, 9, 2, 4), expected)
    assert (line + "lo + (hi - lo) / (1 + k / x)").names == ("intercept", "slope", "hi", "k")
    assert (line + "a * (x != 400) + log(b)").names == ("intercept", "slope", "a", "b")
    assert (models.gaussian2d + (lambda xy, c, a: c + a * xy[0])).names[-2:] == ("baseline", "a")


def test_a_part_is_read_afresh_and_in_double_precision():
    epochs = np.array([2_460_000.123])

    def drift(t, rate):
        return rate * (t - jnp.sum(epochs))

    jax.jit(drift)(1.0, 1.0)  # which leaves a float32 copy of the array with JAX
    model = gaussian + drift
    for _ in range(2):
        epochs += 0.01
        assert model(2_460_001.0, 0, 0, 1, 0, 1) == pytest.approx(2_460_001 - epochs[0], abs=1e-8)


def test_a_formula_with_a_built_ins_name_in_it_is_a_formula():
    assert lookup("line * x + hill * x^2").names == ("line", "hill")
    assert lookup("top / (1 + dose^hill)", ["dose"]).names == ("top", "hill")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lookup("gaussian + lin"), "Did you mean 'line'"),
        (lambda: lookup("line - gaussian"), "only be added or multiplied"),
        (lambda: gaussian + models.gaussian2d, "cannot be combined"),
        (lambda: 2 * gaussian, "polynomial"),
        (lambda: gaussian + "a * exp(-t)", "x does not appear"),
    ],
)
def test_a_bad_combination_is_explained(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_sum_is_fitted_with_no_start_and_keeps_its_quantities():
    def curve(x, amplitude, center, width, baseline, slope):
        return bell(x, amplitude, center, width) + baseline + slope * x

    random = np.random.default_rng(0)
    truth = random.uniform([2, 8, 1, -9, -0.3], [5, 22, 2, 9, 0.3], (20, 5))
    y = random.normal(curve(X, *truth.T[..., None]), 0.1)
    peak = jaxfit.model(gaussian, quantities={"slope": lambda amplitude, width: amplitude / width})
    result = jaxfit.fit(peak + line, X, y, 0.1)
    assert result.ok.all()
    expected = np.array([scipy_fit(curve, X, y[i], 0.1, truth[i]).x for i in range(20)])
    assert_allclose(values(result.params), expected, atol=1e-4)
    found = result.derive("slope_1").params["slope_1"]
    assert_allclose(found, expected[:, 0] / expected[:, 2], atol=1e-3)


def test_quantities_are_those_of_each_part():
    twice = models.bazin + models.bazin
    params = dict(zip(twice.names, [5.0, 1, 0, 2, 20, 7, 50, 3, 30], strict=True))
    t_peak = 50 + 3 * np.log(9)
    assert twice.quantities["t_peak_2"](**params) == pytest.approx(t_peak)
    assert twice.quantities["peak_2"](**params) == pytest.approx(7 * 0.9 * 9**-0.1, rel=1e-5)
    model = hill * exponential
    params = dict(zip(model.names, [1.0, 0, 3, 1, 1, 1, 1], strict=True))
    ic50 = model.quantities["ic50"](**params, x_min=1.0, fixed=frozenset({"e0"}))
    assert ic50 == pytest.approx(3, rel=1e-5)


def test_each_phase_of_a_biphasic_curve_has_its_effective_doses():
    dose = np.geomspace(1e-3, 1e4, 48)
    y = 1 - 0.4 / (1 + 0.1 / dose) - 0.5 / (1 + (100 / dose) ** 2)
    start = [1, 0.6, 0.1, 1, -0.5, 100, 2]
    result = jaxfit.fit(hill + hill, dose, y, 0.01, p0=start).derive("ec90_1", "ec90_2")
    assert_allclose([result.params["ec90_1"], result.params["ec90_2"]], [0.9, 300], rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "given", "held"),
    [
        (line * gaussian, {}, {"baseline": 1}),
        (line * gaussian, {"p0": {"baseline": 2}}, {"baseline": 2}),
        (line * gaussian, {"fixed": {"baseline": 0}}, {"amplitude": 1}),
        (line * gaussian, {"fixed": {"intercept": 3}}, {}),
        (line * gaussian, {"bounds": {"slope": (0, 1)}}, {}),
        (line * gaussian, {"constrained": ["slope"]}, {}),
        (power_law * exponential, {}, {"amplitude_1": 1}),
        (line * models.klotz1, {}, {}),
        (line * gaussian * gaussian, {}, {"baseline_1": 1, "baseline_2": 1}),
    ],
)
def test_a_product_holds_the_scale_that_is_one_too_many(model, given, held):
    assert redundant_scales(model, **{"fixed": {}, "p0": {}, "bounds": {}, **given}) == held


def test_an_absorption_line_on_a_continuum_is_fitted_with_no_start():
    def curve(x, intercept, slope, amplitude, center, width):
        return (intercept + slope * x) * (1 + bell(x, amplitude, center, width))

    random = np.random.default_rng(0)
    truth = random.uniform([80, -1, -0.8, 8, 1], [120, 1, -0.3, 22, 2], (20, 5))
    y = random.normal(curve(X, *truth.T[..., None]), 1)
    result = jaxfit.fit(line * gaussian, X, y, 1)
    assert result.ok.all()
    expected = np.array([[*scipy_fit(curve, X, y[i], 1, truth[i]).x, 1] for i in range(20)])
    assert_allclose(values(result.params), expected, atol=1e-3)
    assert not result.stderr["baseline"].any()
