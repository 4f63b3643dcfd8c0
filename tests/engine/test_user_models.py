"""Users' own models work as they are written."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

import jaxfit
from jaxfit._backend.tracing import model_digest
from jaxfit.batch.source import Source
from jaxfit.models.base import as_model
from tests.engine.common import decay, decays, numpy_decay, scipy_fit, values

pytestmark = pytest.mark.slow

X, Y, SIGMA = (array[0] for array in decays(1))
EXPECTED = scipy_fit(numpy_decay, X, Y, SIGMA, [10, 1]).x
TEMPLATE = np.linspace(0, 1, 9)


def general(x, height, law, rate=0.5, *, power=1):
    return decay(x, height, rate) if law == "decay" else height * x**power


class Decay:
    __hash__ = None

    def __call__(self, x, height, rate, verbose=False):
        return decay(x, height, rate)


@pytest.mark.parametrize(
    "model", [partial(general, law="decay"), Decay(), lambda x, *p: decay(x, *p)]
)
def test_any_callable(model):
    assert_allclose(values(jaxfit.fit(model, X, Y, SIGMA, p0=[10, 1]).params), EXPECTED, rtol=1e-6)


def test_a_changed_closure_gives_the_new_answer(compilations):
    gain = np.array([1.0])

    def model(x, height):
        return gain[0] * jnp.asarray(gain)[0] * height * x

    first = jaxfit.fit(model, X, 36 * X)
    gain[0] = 3
    assert_allclose(
        [first.params["height"], jaxfit.fit(model, X, 36 * X).params["height"]], [36, 4]
    )
    assert_allclose(first.predict(1), 36)


@pytest.mark.parametrize(
    ("model", "pointwise"),
    [
        (lambda x, a: jnp.interp(x - a, TEMPLATE, TEMPLATE**2), True),
        (lambda x, a: jnp.polyval(jnp.array([a, 1, 2]), x), True),
        (lambda x, a: jnp.sin(a * x[:, None] * TEMPLATE).sum(1), True),
        (lambda x, a: jnp.where(x > a, jax.nn.softplus(x), jnp.zeros_like(x)), True),
        (lambda x, a: a * (x - x.min()), False),
        (lambda x, a: a * (x - x[0]), False),
        (lambda x, a: a * x[::-1], False),
        (lambda x, a: a * x / len(x), False),
        (lambda x, a: a * jnp.arange(len(x)), False),
        (lambda x, a: a * np.arange(len(x)), False),
        (lambda x, a: a * jnp.cumsum(x), False),
        (lambda x, a: a * jnp.roll(x, 1), False),
        (lambda x, a: a * jnp.sort(x), False),
        (lambda x, a: a * x + TEMPLATE, False),
        (lambda x, a: jnp.convolve(a * x, TEMPLATE, "same"), False),
        (lambda x, a: jnp.interp(x - a, x, x**2), False),
        (lambda x, a: jax.lax.scan(lambda c, v: (a * c + v, c), 0.0, x)[1], False),
    ],
)
def test_pointwise_models_are_told_from_the_others(model, pointwise):
    assert Source(as_model(model), (), np.dtype(float)).pointwise == pointwise


@pytest.mark.parametrize(
    ("model", "line"),
    [
        (lambda x, a, b: jnp.exp(a) * (x - b) / b, True),
        (lambda x, a, b: a + b * x * x, False),
        (lambda x, a, b: jnp.where(x > a, x, b), False),
    ],
)
def test_a_line_in_x_is_recognised(model, line):
    function, _ = Source(as_model(model), (), np.dtype(float)).for_length(1)
    assert function.is_linear_in_x(2) == line


def test_a_models_digest_follows_what_it_reads():
    def digest(table, gain=1.0):
        helper = jax.jit(lambda x: jnp.interp(x, TEMPLATE, table) * gain)
        return model_digest(lambda x, a: a * jax.nn.relu(helper(x)), 1, 1)

    assert digest(2 * TEMPLATE) == digest(2 * TEMPLATE)
    assert len({digest(-TEMPLATE), digest(1e-12 - TEMPLATE), digest(-TEMPLATE, 2.0)}) == 3
    assert model_digest(lambda x, a: a * x + TEMPLATE, 1, 1) is None


def test_a_model_that_is_not_pointwise_sees_its_own_points_alone():
    def model(x, height, rate, xp=jnp):
        return height * xp.exp(-rate * (x - x.mean()))

    x, y, sigma = ([array[0], array[1, :12], array[2]] for array in decays(3))
    y[2][:8] = np.nan
    result = jaxfit.fit(model, x, y, sigma)
    for i, keep in enumerate(map(np.isfinite, y)):
        expected = scipy_fit(partial(model, xp=np), x[i][keep], y[i][keep], sigma[i][keep], [1, 1])
        assert_allclose(values(result.params)[i], expected.x, rtol=1e-5)
        assert_allclose(result.residuals[i][keep], -expected.fun * sigma[i][keep], atol=1e-4)


def test_a_model_that_calls_lapack():
    def model(x, height, rate):
        return decay(x, height, jnp.linalg.eigvalsh(jnp.array([[rate, 0], [0, 99]]))[0])

    result = jaxfit.fit(model, X, np.tile(Y, (300, 1)), SIGMA, p0=[10, 1])
    assert_allclose(values(result.params)[-1], EXPECTED, rtol=1e-6)


def test_an_amplitude_that_starts_at_zero_does_not_fling_the_shape():
    def peak(x, floor, height, centre, width):
        return floor + height * jnp.exp(-0.5 * ((x - centre) / width) ** 2)

    random, x = np.random.default_rng(0), np.linspace(0, 7, 24)
    truth = random.uniform([0, 5, 2.6, 0.7], [3, 50, 3.4, 1.3], (300, 4))
    floor, height, centre, width = truth.T[..., None]
    y = floor + height * np.exp(-0.5 * ((x - centre) / width) ** 2)
    result = jaxfit.fit(peak, x, y, 0.1, p0=[np.arange(300) % 2, 0, 3, 1])
    assert_allclose(values(result.params), truth, atol=1e-6)


def test_several_predictors():
    def plane(xs, a, b):
        return a * xs[0] + b * xs[1]

    result = jaxfit.fit(plane, (X, X**2), [2 * X + 3 * X**2, X])
    assert_allclose(values(result.params), [[2, 3], [1, 0]], atol=1e-12)
    assert_allclose(result.predict((1, 10)), [32, 1])


def test_a_parameter_that_also_acts_outside_a_saturated_term():
    def model(x, lo, hi, middle, h):
        return lo + (hi - lo) / (1 + ((hi - lo) / (middle - lo) - 1) * (2 / x) ** h)

    x = np.repeat([0, 0.1, 0.5, 2, 8, 40], 3)
    with np.errstate(divide="ignore"):
        y = model(x, 1, 9, 4, 1.3) + 0.2 * np.random.default_rng(0).normal(size=18)
        expected = scipy_fit(model, x, y, 0.2, [0.5, 10, 5, 1])
    result = jaxfit.fit(model, x, y, 0.2, p0=[0.5, 10, 5, 1])
    assert result.ok
    assert_allclose(values(result.params), expected.x, rtol=1e-5)
    assert_allclose(values(result.stderr), expected.stderr, rtol=1e-5)


def test_powers_keep_their_meaning():
    x = np.array([-2.0, -1, 0, 0.5, 1, 3])
    function, constants = Source(as_model(lambda x, n: x**n), (), np.dtype(float)).for_length(6)
    with jax.enable_x64(True), np.errstate(all="ignore"):
        for n in -1.0, 0.0, 0.5, 2.0, 3.0:
            found = jax.vmap(lambda x: function(constants, x, [jnp.float64(n)]))(x)  # noqa: B023
            assert_allclose(found, x**n, rtol=1e-14)


def test_a_guess_and_bounds_of_ones_own():
    def guess(x, y):
        assert len(x) < 1000  # a guess may refuse lengths that its curves never have
        return {"height": y[0], "rate": jnp.array([0.1, 1, 10]) / x[-1]}

    model = jaxfit.model(decay, guess=guess, bounds={"rate": (0, 1e-10)})
    y = np.append(1e20 * Y, np.nan)
    call = np.append(1e10 * X, 0), y, np.append(1e20 * SIGMA, 1)
    assert_allclose(values(jaxfit.fit(model, *call).params), EXPECTED * [1e20, 1e-10], rtol=1e-6)
    assert jaxfit.fit(model, *call, bounds={"rate": (2e-10, None)}).params["rate"] == 2e-10
    assert_allclose(model(1.0, height=2, rate=3), 2 * np.exp(-3), rtol=1e-15)


def test_a_guess_is_read_anew_too():
    known = {}
    model = jaxfit.model(lambda x, rate: jnp.sin(rate * x), guess=lambda x, y: known)
    for rate in 1.0, 9.0:
        known["rate"] = rate + 0.01
        assert_allclose(jaxfit.fit(model, X, np.sin(rate * X)).params["rate"], rate)


def test_jaxs_debugging_switches_do_not_stop_a_fit():
    with jax.debug_nans(True), jax.debug_infs(True), jax.disable_jit():
        result = jaxfit.fit(decay, X, Y, SIGMA, p0=[10, 1])
    assert_allclose(values(result.params), EXPECTED, rtol=1e-6)


def test_a_fit_under_jit_is_pointed_to_solve():
    with pytest.raises(TypeError, match=r"use jaxfit\.solve"):
        jax.jit(lambda y: jaxfit.fit(decay, X, y).chi2)(Y)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda x, a: np.exp(a * x), "jnp.exp for np.exp"),
        (lambda x, a: math.exp(a) * x, "math module"),
        (lambda x, a: math.exp(x) * a, "math module"),
        (lambda x, a: x if a > 0 else -x, "jnp.where"),
        (lambda x, a: a if x > 0 else -a, "jnp.where"),
        (lambda x, a: a * x[x > 0], "jnp.where"),
        (lambda x, a: x.__setitem__(0, a), "assigns by index"),
        (lambda x, a: a * x[1:], "one value for each point"),
        (lambda x, a: odeint(lambda y, t: -y, a, x), "only in reverse mode"),
        (lambda x: x, "no parameters"),
        (42, "must be a function"),
    ],
)
def test_a_model_that_jax_cannot_trace_is_told_what_to_change(model, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jaxfit.fit(model, X, Y)


def test_annotations_may_name_types_that_are_not_imported():
    def line(x: Unimported, a: Unimported, b: Unimported):  # noqa: F821
        return a + b * x

    x = np.arange(5.0)
    assert jaxfit.fit(line, x, 1 + 2 * x).params == pytest.approx({"a": 1, "b": 2})
