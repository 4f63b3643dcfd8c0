"""A model may read NumPy arrays, whatever else JAX has done with them, and at any precision."""

import pickle
import subprocess
import sys
from contextlib import nullcontext
from functools import partial, wraps

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxfit
from jaxfit.catalog.call import fit_to_file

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


def test_float32_constants_of_the_users_own_leave_jax_caches_alone(monkeypatch):
    monkeypatch.delattr(jax, "clear_caches")
    narrow = np.array([1, 0], np.float32)

    def model(x, a):
        return a * (jnp.polyval(narrow, x) + jnp.polyval(jnp.array([1, 0], jnp.float32), x))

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
