"""A smooth curve through a table, as a model."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxfit
from jaxfit.models import template
from tests.engine.common import scipy_fit, values

pytestmark = pytest.mark.slow


def flare(u):
    u = np.clip(u, -99, 999)
    return np.exp(-u / 12) / (1 + np.exp(-u / 3))


def sawtooth(phase):
    return sum(np.sin(2 * np.pi * k * phase) / k**1.5 for k in (1, 2, 3))


def shape(model, u):
    return jax.jit(lambda u: model(u, 1.0, 0.0, 1.0, 0.0))(u)


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize("x", [np.linspace(-1, 4, 41), 5 * np.linspace(0, 1, 60) ** 1.5 - 1])
def test_it_follows_a_smooth_table_and_levels_off_with_no_kink(x):
    model = pickle.loads(pickle.dumps(template(x, np.sin(x))))
    u = np.linspace(-2, 5, 14_001)
    found, inside = shape(model, u), (u >= -1) & (u <= 4)
    assert_allclose(found[inside], np.sin(u[inside]), atol=2e-5)
    assert_allclose([found[0], found[-1]], np.sin([-1, 4]))
    _, slopes = jax.jvp(
        lambda u: shape(model, u), [np.add.outer(x, [-1e-9, 1e-9])], [np.ones((len(x), 2))]
    )
    assert_allclose(slopes, np.cos(x)[:, None] + [0, 0], atol=2e-3)


def test_it_does_not_ring_after_a_step():
    model = template([0, 1, 2, 3, 3.01, 4, 5, 6, 8], [0, 0, 0, 0.2, 1, 1, 1, 0.8, 0.3])
    found = shape(model, np.linspace(0, 5, 2001))
    assert (np.diff(found) >= -1e-12).all()


def test_a_rough_table_gives_the_same_curve_as_a_clean_one():
    u = np.linspace(-1, 4, 50)
    clean = template([0, 1, 2, 3], [1, 5, 2, 0])
    rough = template([3, 1, np.nan, 0, 1, 2, 2.5], [0, 4, 9, 1, 6, 2, None])
    assert_allclose(shape(rough, u), shape(clean, u))


@pytest.mark.parametrize("phase", [np.arange(64) / 64, np.linspace(-0.3, 1.7, 121)])
def test_a_periodic_one_repeats(phase):
    u = np.linspace(-3, 3, 500)
    model = template(7 * phase, sawtooth(phase), period=7)
    assert_allclose(shape(model, 7 * u), sawtooth(u), atol=1e-3)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (([0, 1, 2], [1, 2]), "one length"),
        (([0, 1, 2], [1, np.inf, 2]), "infinite"),
        (([0, 0, np.nan], [1, 2, 3]), "two or more"),
        (([0, 1, 2], [1, 1, 1]), "differ"),
        (([0, 1, 2], [1, 2, 1], 0), "positive"),
    ],
)
def test_a_bad_table_is_refused(table, message):
    with pytest.raises(ValueError, match=message):
        template(*table)


@pytest.mark.parametrize(
    ("curve", "table", "period", "x", "shifts"),
    [
        (flare, np.arange(-60, 200, 0.5), None, np.linspace(59e3, 59.3e3, 96), (59_030, 59_250)),
        (sawtooth, np.linspace(0, 1, 200), 1, np.linspace(0, 4, 96), (0, 1)),
    ],
)
def test_the_shift_is_found_with_no_start(curve, table, period, x, shifts):
    def exact(x, amplitude, shift, stretch, baseline):
        return baseline + amplitude * curve((x - shift) / stretch)

    random = np.random.default_rng(0)
    truth = random.uniform(*np.transpose([(3, 9), shifts, (0.85, 1.15), (-5, 5)]), (20, 4))
    y = random.normal(exact(x, *truth.T[..., None]), 0.05)
    result = jaxfit.fit(template(table, curve(table), period), x, y, 0.05)
    assert result.ok.all()
    best = [scipy_fit(exact, x, y[i], 0.05, truth[i]) for i in range(20)]
    assert_allclose(result.chi2, [2 * each.cost for each in best], atol=0.05)
    assert_allclose(values(result.params)[:, 2], [each.x[2] for each in best], atol=1e-3)
