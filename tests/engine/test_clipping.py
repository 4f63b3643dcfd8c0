import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxfit
from benchmarks import workloads
from jaxfit import Clip, Status, models
from tests import hogg
from tests.engine.common import values


def lines(curves, points=20, seed=0):
    random = np.random.default_rng(seed)
    x = random.uniform(0, 10, (curves, points))
    return x, 1 + 2 * x + random.uniform(-1.7, 1.7, x.shape), random


def with_one_outlier(y, size, random):
    wild = np.arange(y.shape[1]) == random.integers(y.shape[1], size=(len(y), 1))
    return y + wild * size * random.choice([-1, 1], (len(y), 1)), wild


def by_the_definition(x, y, k):
    keep = np.ones(len(x), bool)
    while True:
        miss = abs(y - np.polyval(np.polyfit(x[keep], y[keep], 1), x)) * keep
        if miss.max() < k:
            return keep
        keep &= (miss < k) | (miss <= miss.max() / 2)


def test_the_mask_is_the_one_that_the_definition_gives(quiet):
    x, y, random = lines(300)
    y += 4 * random.normal(size=y.shape) * (random.uniform(size=y.shape) < 0.2)
    result = jaxfit.fit(models.line, x, y, 1.0, clip=3)
    expected = np.array([by_the_definition(*curve, 3) for curve in zip(x, y, strict=True)])
    assert (result.used == expected).all(1).mean() > 0.99
    assert (abs(result.residuals[result.used]) < 3).all()
    assert_array_equal(result.status == Status.OVERCLIPPED, result.n_clipped > 5)


@pytest.mark.parametrize("size", [100, 1000])
@pytest.mark.parametrize("points", [7, 20])
def test_one_wild_point_on_a_line_costs_no_good_ones(size, points):
    x, y, random = lines(500, points)
    y, wild = with_one_outlier(y, size, random)
    assert_array_equal(jaxfit.fit(models.line, x, y, 1.0, clip=4).used, ~wild)


@pytest.mark.parametrize("size", [100, 1000])
def test_one_wild_point_on_a_supernova_costs_no_good_ones(size, quiet):
    _, x, y, sigma, _ = workloads.bazin(500, points=45)
    clean = jaxfit.fit(models.bazin, x, y, sigma, clip=6)
    y, wild = with_one_outlier(y, size * sigma, np.random.default_rng(1))
    result = jaxfit.fit(models.bazin, x, y, sigma, clip=6)
    assert not clean.n_clipped.any()
    assert (result.used == ~wild).all(1).mean() >= 0.995


def test_without_sigma_the_unit_is_the_robust_scale():
    x, y, random = lines(200)
    y, wild = with_one_outlier(y, 100, random)
    for unit in 1e-12, 1e12:
        assert_array_equal(jaxfit.fit(models.line, x, unit * y, clip=6).used, ~wild)
    exact = jaxfit.fit(models.line, x, 0.1 + x / 3, clip=2)
    assert not exact.n_clipped.any()
    assert_array_equal(jaxfit.fit(models.line, x, 0.1 + x / 3 + wild, clip=3).used, ~wild)


def test_a_robust_scale_widens_a_sigma_that_is_too_small(quiet):
    x, y, random = lines(100)
    y, wild = with_one_outlier(y, 100, random)
    assert (jaxfit.fit(models.line, x, y, 0.01, clip=6).status == Status.OVERCLIPPED).all()
    assert_array_equal(
        jaxfit.fit(models.line, x, y, 0.01, clip=Clip(6, scale="robust")).used, ~wild
    )
    assert not jaxfit.fit(models.line, x, y, 50.0, clip=Clip(6, scale="robust")).n_clipped.any()


def test_readmission_brings_a_point_back_and_always_ends(quiet):
    result = jaxfit.fit(models.line, hogg.x, hogg.y, hogg.sigma_y, clip=Clip(5, readmit=True))
    used = result.used
    assert_array_equal(used, abs(result.residuals) < 5 * hogg.sigma_y)
    assert used[5]
    expected = np.polyfit(hogg.x[used], hogg.y[used], 1, w=1 / hogg.sigma_y[used])
    assert_allclose(values(result.params), expected[::-1])

    x, y, _ = lines(2000, 8)
    tight = jaxfit.fit(models.line, x, y, 1.0, clip=Clip(0.3, readmit=True))
    assert (tight.n_points >= 2).all()
    assert np.isfinite(values(tight.params)).all()
