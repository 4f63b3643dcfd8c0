"""What a curve's answer must not depend on."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxfit
from jaxfit import models
from tests.engine.common import decay, decays, values

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")]
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=25)
seeds, decades = st.integers(0, 2**32 - 1), st.integers(-20, 20)


def doses(seed):
    random = np.random.default_rng(seed)
    x = np.tile(np.repeat([0, *np.logspace(-2, 2, 7)], 3), (5, 1))
    truth = random.uniform([-1, 5, 0.3, 0.8], [1, 10, 3, 2], (5, 4)).T[..., None]
    return x, models.hill(x, *truth) + 0.2 * random.normal(size=x.shape), np.full(x.shape, 0.2)


def flares(seed):
    random = np.random.default_rng(seed)
    x = np.linspace(-25, 100, 45) + random.uniform(-1, 1, (5, 45))
    truth = random.uniform([500, -9, -5, 2, 15], [900, 9, 5, 6, 40], (5, 5)).T[..., None]
    return x, models.bazin(x, *truth) + 10 * random.normal(size=x.shape), np.full(x.shape, 10.0)


def assert_same(result, expected, scale=1, shift=0):
    assert result.ok.all()
    assert expected.ok.all()
    errors = values(expected.stderr)
    assert (
        abs((values(result.params) - shift) / scale - values(expected.params)) < 1e-4 * errors
    ).all()
    assert_allclose(values(result.stderr) / scale, errors, rtol=1e-4)


@seeded
@given(seeds, st.integers(1, 700))
def test_neighbours_and_place_in_the_batch(seed, size):
    x, y, sigma = decays(size, seed=seed)
    place = seed % size
    alone = jaxfit.fit(decay, x[place], y[place], sigma[place])
    among = jaxfit.fit(decay, x, y, sigma)[place]
    assert_array_equal(values(among.params), values(alone.params))
    assert (among.status, among.iterations) == (alone.status, alone.iterations)


@seeded
@given(seeds, st.integers(1, 24))
def test_padding_and_the_order_of_points(seed, extra):
    curves = doses(seed)
    order = np.random.default_rng(seed).permutation(24 + extra)
    padded = (np.pad(a, ((0, 0), (0, extra)), constant_values=np.nan)[:, order] for a in curves)
    assert_same(jaxfit.fit(models.hill, *padded), jaxfit.fit(models.hill, *curves))


@seeded
@given(seeds)
def test_a_masked_point_equals_a_deleted_one(seed):
    x, y, sigma = doses(seed)
    keep = np.random.default_rng(seed).uniform(size=x.shape) > 0.1
    deleted = ([row[k] for row, k in zip(a, keep, strict=True)] for a in (x, y, sigma))
    masked = np.where(keep, x, -777), np.ma.array(np.where(keep, y, 99), mask=~keep), sigma
    assert_same(jaxfit.fit(models.hill, *masked), jaxfit.fit(models.hill, *deleted))


@seeded
@given(seeds, decades, decades)
def test_units(seed, across, up):
    a, b = 10.0**across, 10.0**up
    for model, curves, scale in [
        (models.hill, doses(seed), [b, b, a, 1]),
        (models.bazin, flares(seed), [b, b, a, a, a]),
        (decay, decays(5, seed=seed), [b, 1 / a]),
    ]:
        starts = (np.array([10, 1]), np.array([10, 1]) * scale) if model is decay else (None, None)
        scaled = jaxfit.fit(model, a * curves[0], b * curves[1], b * curves[2], p0=starts[1])
        assert_same(scaled, jaxfit.fit(model, *curves, p0=starts[0]), np.array(scale))


@seeded
@given(seeds)
def test_julian_dates(seed):
    x, y, sigma = flares(seed)
    shifted = jaxfit.fit(models.bazin, x + 2_460_000, y, sigma)
    assert_same(
        shifted, jaxfit.fit(models.bazin, x, y, sigma), shift=np.array([0, 0, 2_460_000, 0, 0])
    )


@seeded
@given(seeds, st.lists(st.tuples(st.integers(0, 2), st.floats()), min_size=1, max_size=8))
def test_broken_curves_leave_the_good_ones_alone(seed, damage):
    curves = np.array(decays(150, seed=seed))
    expected = jaxfit.fit(decay, *curves)[::10]
    random = np.random.default_rng(seed)
    broken = np.arange(150)[:, None] % 10 > 0
    for column, value in damage:
        curves[
            column, broken & (random.uniform(size=(150, 20)) < random.uniform(size=(150, 1)))
        ] = value
    result = jaxfit.fit(decay, *curves)
    assert_array_equal(result[::10].cov, expected.cov)
    assert_array_equal(values(result.params)[::10], values(expected.params))
    assert np.isfinite(result.cov[result.ok]).all()
