"""A model may read NumPy arrays, whatever else JAX has done with them, and at any precision."""

import pickle
import subprocess
import sys
from contextlib import nullcontext
from functools import cache, partial, wraps
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxfit
from jaxfit.batch.source import Source
from jaxfit.catalog.call import fit_to_file
from jaxfit.models.base import as_model

pytestmark = pytest.mark.slow

X = np.linspace(0.1, 5.9, 20)


@pytest.fixture(params=["interpolated", "multiplied", "converted", "scalar"])
def template(request):
    """A model, an array that it reads, and its shape by NumPy."""
    knots, bump = np.linspace(0, 6, 20), np.exp(-X / 3) / 3
    gain = np.array(1 / 3)
    return {
        "interpolated": (
            lambda x, a: a * jnp.interp(x, knots, bump),
            bump,
            lambda: np.interp(X, knots, bump),
        ),
        "multiplied": (lambda x, a: a * bump, bump, lambda: bump),
        "converted": (lambda x, a: a * jnp.asarray(bump), bump, lambda: bump),
        "scalar": (lambda x, a: a * x * gain, gain, lambda: X * gain),
    }[request.param]


@pytest.mark.parametrize("wrap", [lambda model: model, jax.jit])
def test_the_model_can_be_called_in_float32_before_and_after_a_fit(template, wrap):
    model, array, shape = template
    model = wrap(model)
    for _ in range(2):
        assert_allclose(model(jnp.asarray(X), jnp.float32(2)), 2 * shape(), rtol=1e-5)
        assert_allclose(jaxfit.fit(model, X, 3 * shape()).params["a"], 3, rtol=1e-12)
    array *= 2
    assert_allclose(jaxfit.fit(model, X, 3 * shape()).params["a"], 3, rtol=1e-12)


def test_a_change_is_seen_in_float32_and_then_float64(template):
    model, array, shape = template
    for dtype, rtol in ("float32", 1e-5), ("float32", 1e-5), ("float64", 1e-12):
        array *= 2
        assert_allclose(jaxfit.fit(model, X, 3 * shape(), dtype=dtype).params["a"], 3, rtol=rtol)


class Pair(NamedTuple):
    gain: float
    bump: np.ndarray


def in_globals(source, name, **known):
    exec(source, scope := {"__name__": "script", "jax": jax, **known})
    return scope[name]


def in_module(bump):
    module = ModuleType("templates")
    module.bump = bump
    return in_globals("f = lambda x, a: a * templates.bump", "f", templates=module)


def in_instance(bump):
    class Template:
        def __init__(self):
            self.inner = SimpleNamespace(bump=bump, outer=self)

        def model(self, x, a):
            return a * self.inner.outer.inner.bump

    return Template().model


def in_helper(bump):
    helper = jax.jit(lambda a, index: a * bump * index.at[0].get())
    return lambda x, a: helper(a, np.ones(1))


METHODS = """
class Template:
    def __call__(self, x, a):
        return a * self.shape()
    def shape(self):
        return bump
"""
CUSTOM = """
f = jax.custom_jvp(lambda x, a: a * bump)
f.defjvp(lambda primals, tangents: (f(*primals), tangents[1] * bump))
g = lambda x, a: f(x, a)
"""
PLACES = {
    "global": lambda b: in_globals("f = lambda x, a: [a * b for _ in 'a'][0]", "f", b=b),
    "module": in_module,
    "default": lambda b: lambda x, a, *, bump=b: a * bump,
    "partial": lambda b: partial(lambda bump, x, a: a * bump, b),
    "containers": lambda b: partial(lambda all, x, a: a * all["g"][0].bump, {"g": [Pair(1, b)]}),
    "instance": in_instance,
    "class": lambda b: type("T", (), {"bump": b, "__call__": lambda s, x, a: a * s.bump})(),
    "method": lambda b: in_globals(METHODS, "Template", bump=b)(),
    "jitted helper": in_helper,
    "inner jit": lambda b: lambda x, a: jax.jit(lambda a: a * b)(a),
    "transformed": lambda b: jax.checkpoint(lambda x, a: a * b),
    "custom_jvp": lambda b: in_globals(CUSTOM, "g", bump=b),
}


def traced(model):
    """The model as a fit traces it: its value and slope at a = 1, to be evaluated later."""
    function, constants = Source(as_model(model), (), np.dtype(float)).for_length(len(X))
    call = jax.vmap(function, (None, 0, None)) if function.pointwise else function

    def value_and_slope():
        with jax.enable_x64(True):
            both = partial(jax.jvp, lambda a: call(constants, jnp.array(X.tolist()), [a]))
            return np.array(both((jnp.float64(1),), (jnp.float64(1),)))

    return value_and_slope


@pytest.mark.parametrize("place", PLACES)
def test_an_array_is_read_in_full_wherever_it_is_kept(place):
    bump = np.exp(-X / 3) / 3
    model = PLACES[place](bump)
    earlier = traced(model)
    users = jax.jit(lambda x, a: model(x, a))
    assert_allclose(users(X, 1.0), bump, rtol=1e-6)
    bump *= 2
    assert_allclose(traced(model)(), [bump, bump], rtol=1e-15)
    if place != "custom_jvp":  # JAX traces its rule only when it is first differentiated
        assert_allclose(earlier(), [bump / 2, bump / 2], rtol=1e-15)


@pytest.mark.parametrize("shape", [(), (20,)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_array_out_of_reach_is_read_in_full_or_refused(dtype, shape):
    load = cache(lambda: np.full(shape, 1 / 3, dtype))

    def model(x, a):
        return a * x * load()

    earlier = traced(model)
    users = jax.jit(model)
    assert_allclose(users(X, 1.0), X / 3, rtol=1e-6)
    assert_allclose(earlier()[0], X * load(), rtol=1e-15)
    if dtype == "float64":
        with pytest.raises(RuntimeError, match=r"model model reads .* rounded to float32"):
            jaxfit.fit(model, X, X)
        model = lambda x, a: a * x * load().copy()  # noqa: E731
    assert_allclose(traced(model)()[0], X * load(), rtol=1e-15)


def test_a_model_that_assigns_a_global_is_traced_as_it_is():
    source = "def f(x, a):\n global gain\n gain = 2\n return g(a) * bump\ng = lambda a: a * gain"
    assert_allclose(traced(in_globals(source, "f", gain=1, bump=X / 3))()[0], 2 * X / 3)


def test_a_guess_may_read_an_array_that_the_users_jit_has_rounded():
    rates = np.array([1.0, 5.0])
    guess = jax.jit(lambda x, y: {"rate": rates + 0 * y[0]})
    guess(X, X)
    rates[1] = 9.01
    model = jaxfit.model(lambda x, rate: jnp.sin(rate * x), guess=guess)
    assert_allclose(jaxfit.fit(model, X, np.sin(9 * X)).params["rate"], 9)


def test_describing_a_model_for_a_file_does_not_round_its_fit(tmp_path):
    bump = np.exp(-X / 3) / 3
    table = pd.DataFrame({"id": 1, "x": X, "y": 3 * bump})
    table.to_parquet(source := tmp_path / "curves.parquet")
    output = tmp_path / "fits.parquet"
    fit_to_file(lambda x, a: a * jnp.asarray(bump) + 0 * x, source, output, x="x", y="y", by="id")
    assert_allclose(pd.read_parquet(output).a, 3, rtol=1e-12)


def test_only_an_outermost_jit_is_taken_off():
    class Scaled:
        @partial(jax.jit, static_argnums=0)
        def model(self, x, a):
            return 2 * a * x

    slope = jax.jit(lambda x, a: a * x)
    doubled = wraps(slope)(lambda x, a: 2 * slope(x, a))
    for model in Scaled().model, doubled:
        assert_allclose(jaxfit.fit(model, X, 6 * X).params["a"], 3)


def test_residuals_may_close_over_their_data():
    y = X / 3
    residuals = jax.jit(lambda p: p[0] * X - y)
    for _ in range(2):
        assert_allclose(residuals(jnp.zeros(1)), -y, rtol=1e-6)
        assert_allclose(jaxfit.least_squares(residuals, [1.0]).x, 1 / 3, rtol=1e-12)


def test_float32_constants_of_the_users_own_are_not_taken_for_rounded_ones():
    narrow = np.array([1, 0], np.float32)
    helper = jax.jit(lambda x: jnp.polyval(jnp.array([1, 0], jnp.float32), x))

    def model(x, a):
        return a * (jnp.polyval(narrow, x) + helper(x))

    assert_allclose(jaxfit.fit(model, X, 6 * X).params["a"], 3)


@pytest.mark.parametrize(
    ("epoch", "noise", "harmful"),
    [(2459001.1, 1e-3, True), (59001.1, 1e-3, True), (59001.1, 1, False), (59000, 0, False)],
)
def test_an_epoch_that_float32_has_rounded(epoch, noise, harmful):
    """Float32 holds a Julian date to 0.25 day, and a modified one to 0.004."""
    narrow, t = jnp.array(float(epoch)), epoch + X
    y = np.random.default_rng(0).normal(1 + 2 * X, noise)
    with pytest.raises(ValueError, match=r"float32.* a by") if harmful else nullcontext():
        result = jaxfit.fit(lambda t, a, b: a + b * (t - narrow), t, y)
        assert_allclose(result.params["a"], np.polyfit(X, y, 1)[1], atol=0.01)


def test_a_fixed_value_that_float32_has_rounded():
    y = np.random.default_rng(0).normal(np.cos(X), 1e-3)
    fixed = {"period": 2 * np.pi, "epoch": jnp.array(2459001.1)}
    with pytest.raises(ValueError, match=r"float32.* b1 by"):
        jaxfit.fit(jaxfit.models.fourier(1), 2459001.1 + X, y, fixed=fixed)


@pytest.mark.parametrize("origin", [0, 5000.03])
def test_a_float32_template_is_harmless(origin):
    knots = origin + np.linspace(0, 6, 20)
    bump = np.exp(-((knots - origin - 3) ** 2))
    table = jnp.array(knots), jnp.array(bump)
    y = 3 * np.interp(origin + X, knots, bump)
    result = jaxfit.fit(lambda x, a: a * jnp.interp(x, *table), origin + X, y)
    assert_allclose(result.params["a"], 3, rtol=1e-3)


def test_a_result_with_lambdas_opens_in_another_process():
    model = jaxfit.model(
        jax.jit(lambda x, a: a * x),
        guess=lambda x, y: {"a": 1},
        quantities={"at_two": lambda a: model(2.0, a)},
    )
    result = jaxfit.fit(model, X, 3 * X).derive("at_two", square=lambda a: a**2)
    program = (
        "import pickle, sys\n"
        "result = pickle.load(sys.stdin.buffer)\n"
        "result = result.derive(both=lambda at_two, square: at_two + square)\n"
        "print(result.predict(5), result.params['both'])"
    )
    command = [sys.executable, "-c", program]
    printed = subprocess.check_output(command, input=pickle.dumps(result)).split()
    assert_allclose(list(map(float, printed)), [15, 15])


def test_a_model_that_changed_before_it_was_pickled_does_not_predict():
    gain = 1.0
    result = jaxfit.fit(lambda x, a: a * x * gain, X, 3 * X)
    gain = 2.0
    loaded = pickle.loads(pickle.dumps(result))
    assert_allclose(loaded.params["a"], 3)
    with pytest.raises(ValueError, match="changed before"):
        loaded.predict(1)
