"""``solve`` under JAX's transformations. Derivatives are checked against refits by SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxfit
from jaxfit import Status
from tests.engine.common import decay, decays, numpy_decay, scipy_fit, values

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64(True):
        yield


def shifted(x, height, rate, floor):
    return decay(x, height, rate) + floor


def test_derivatives_match_finite_differences_in_both_modes():
    x, y, sigma = (array[0] for array in decays(1, 8))
    inputs, direction = (x, y, sigma, 0.3), (x[::-1] / 5, np.cos(y), sigma**2, 1.0)

    def fitted(x, y, sigma, floor):
        found = jaxfit.solve(shifted, x, y, sigma, p0=[10, 1, 0], fixed={"floor": floor})
        return jnp.stack(
            [found.params["height"], found.params["rate"], found.chi2, found.stderr["rate"]]
        )

    def reference(step):
        x, y, sigma, floor = (a + step * b for a, b in zip(inputs, direction, strict=True))
        found = scipy_fit(numpy_decay, x, y - floor, sigma, [10, 1])
        return np.array([*found.x, 2 * found.cost, found.stderr[1]])

    expected = (
        8 * (reference(0.01) - reference(-0.01)) - reference(0.02) + reference(-0.02)
    ) / 0.12
    value, forward = jax.jvp(fitted, inputs, direction)
    jacobians = jax.jit(jax.jacrev(fitted, range(4)))(*inputs)
    reverse = sum(np.dot(a, b) for a, b in zip(jacobians, direction, strict=True))
    assert_allclose(value, reference(0), rtol=1e-7)
    assert_allclose(forward, expected, rtol=1e-6)
    assert_allclose(reverse, expected, rtol=1e-6)


def test_failures_bounds_and_zero_doses_leave_gradients_clean():
    dose = np.array([0, 0.1, 0.3, 1, 3, 10, 30])
    x, y = np.tile(dose, (5, 1)), np.tile([0.02, 0.1, 0.2, 0.52, 0.73, 0.9, 0.99], (5, 1))
    x[1, 2], y[2], y[3, 1], y[4, 3] = -1, np.nan, np.inf, np.nan
    highest = np.array([9, 9, 9, 9, 0.5])

    def half_dose(top, x, y, highest):
        def hill(x, half, slope):
            return top / (1 + (half / x) ** slope)

        found = jaxfit.solve(hill, x, y, p0=[1, 1.1], bounds={"half": (0, highest)})
        return jnp.where(found.ok, found.params["half"], 0), found.status

    def total(top, y):
        half, status = jax.vmap(half_dose, (None, 0, 0, 0))(top, x, y, highest)
        return half.sum(), status

    (by_top, by_y), status = jax.grad(total, (0, 1), has_aux=True)(1.0, y)

    def reference(top):
        return scipy_fit(lambda x, k, h: top * x**h / (x**h + k**h), dose, y[0], 1, [1, 1]).x[0]

    assert list(status) == [0, Status.NONFINITE, Status.TOO_FEW_POINTS, Status.BAD_DATA, 0]
    assert_allclose(by_top, (reference(1.0005) - reference(0.9995)) / 1e-3, rtol=1e-5)
    assert by_y[0, 1:].all()
    assert not by_y[1:].any()


def test_a_batch_with_a_guess_and_clipping_in_float32():
    x, y, sigma = decays(6)
    y[:, 4] += 30
    with jax.enable_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        jaxfit.solve(decay, x, y, p0=[1, 1])
    arrays = (array.reshape(2, 3, 20) for array in (x, y, sigma))
    found = jaxfit.solve(
        jaxfit.models.exponential, *arrays, fixed={"baseline": 0}, clip=6, dtype="float32"
    )
    expected = scipy_fit(numpy_decay, *(np.delete(a[5], 4) for a in (x, y, sigma)), [10, 1])
    assert found.ok.all()
    assert found.cov.shape == (2, 3, 3, 3)
    assert found.cov.dtype == np.float32
    assert (found.used == (np.arange(20) != 4)).all()
    assert_allclose(values(found.params)[1, 2], [*expected.x, 0], rtol=1e-4)


def test_other_options_are_refused_by_name():
    with pytest.raises(ValueError, match="does not take loss"):
        jaxfit.solve(decay, *decays(1), p0=[1, 1], loss="huber")
