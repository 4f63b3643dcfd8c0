"""Global fits, against SciPy on the stacked problem."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxfit
from jaxfit import Status, models
from tests.engine.common import decay, numpy_decay, scipy_minimum, values

pytestmark = pytest.mark.slow

SHARED = {"shared": ["rate"], "p0": [10, 1]}


def family(shape, seed=0):
    """Curves with their own heights, and one rate along the last batch axis."""
    random = np.random.default_rng(seed)
    x = np.sort(random.uniform(0, 5, (*shape, 12)))
    truth = random.uniform(5, 20, (*shape, 1)), random.uniform(0.3, 1, (*shape[:-1], 1, 1))
    return x, numpy_decay(x, *truth) + 0.2 * random.normal(size=x.shape)


def stacked(x, y, **options):
    def residuals(p):
        return np.nan_to_num((numpy_decay(x, p[:-1, None], p[-1]) - y) / 0.2).ravel()

    return scipy_minimum(residuals, [10.0] * len(x) + [0.2], **options)


def assert_matches(result, expected):
    assert result.ok.all()
    assert_allclose(result.params["height"], expected.x[:-1], rtol=1e-6)
    assert_allclose(result.params["rate"], expected.x[-1], rtol=1e-6)
    assert_allclose(result.stderr["height"], expected.stderr[:-1], rtol=1e-5)
    assert_allclose(result.cov[:, 0, 1], expected.cov[:-1, -1], rtol=1e-5)
    assert_allclose(result.stderr["rate"], expected.stderr[-1], rtol=1e-5)


def test_s_alba(reference_data):
    table = pd.read_csv(reference_data / "small/S.alba.csv")
    curves = [rows for _, rows in table.groupby("Herbicide")]
    dose, mass = ([rows[name] for rows in curves] for name in ("Dose", "DryMatter"))
    result = jaxfit.fit(models.hill, dose, mass, shared=["e0", "einf"])
    expected = [[3.854375, 0.716452, 28.638, 5.058], [3.854375, 0.716452, 66.933, 2.385]]
    assert result.ok.all()
    assert_allclose(values(result.params), expected, rtol=2e-4)
    assert list(result.dof) == [62, 62]
    assert_allclose(np.sqrt(result.chi2.sum() / 62), 0.370514, rtol=2e-6)


def test_the_last_batch_axis_is_the_group():
    x, y = family((100, 4))
    y[:, 1, :5] = np.nan
    result = jaxfit.fit(decay, x, y, 0.2, **SHARED)
    for group in 0, 57, 99:
        assert_matches(result[group], stacked(x[group], y[group]))


def test_groups_of_unequal_size_in_any_order():
    x, y = family((200,))
    labels = np.random.default_rng(1).integers(0, 50, 200) * 7
    result = jaxfit.fit(decay, x, y, 0.2, groups=labels, **SHARED)
    for label in np.unique(labels)[::6]:
        members = labels == label
        assert_matches(result[members], stacked(x[members], y[members]))


def test_bounds_on_own_and_shared_parameters():
    x, y = family((5,))
    for rate in 5, 0.25:
        result = jaxfit.fit(
            decay, x, y, 0.2, bounds={"height": (0, 12), "rate": (0, rate)}, **SHARED
        )
        assert_matches(result, stacked(x, y, bounds=(0, [12] * 5 + [rate])))
        assert result.at_bound["rate"].all() == (rate < 1)


def test_a_broken_curve_leaves_its_group_alone(quiet):
    x, y = family((6,))
    y[1, 0], y[3], x[4, 0] = np.inf, np.nan, -1e6
    result = jaxfit.fit(decay, x, y, 0.2, **SHARED)
    assert list(result.status[[1, 3, 4]]) == [
        Status.BAD_DATA,
        Status.TOO_FEW_POINTS,
        Status.NONFINITE,
    ]
    good = [0, 2, 5]
    assert_matches(result[good], stacked(x[good], y[good]))


def test_a_broken_curve_does_not_set_a_robust_groups_scale(quiet):
    x, y = family((4,))
    y[3, 0] = np.inf
    whole, rest = (jaxfit.fit(decay, x[:n], y[:n], loss="huber", **SHARED) for n in (4, 3))
    assert list(whole.ok) == [True, True, True, False]
    assert_allclose(whole.cov[:3], rest.cov)


def test_clipping():
    x, y = family((5,))
    y[2, 1] += 200
    result = jaxfit.fit(decay, x, y, 0.2, clip=5, **SHARED)
    y[2, 1] = np.nan
    assert (result.used == np.isfinite(y)).all()
    assert_matches(result, stacked(x, y))


def test_one_large_group_with_julian_dates():
    random = np.random.default_rng(2)
    days = random.uniform(0, 30, (3000, 6))
    y = random.normal(size=(3000, 1)) + 0.5 * days + random.normal(size=days.shape)
    result = jaxfit.fit(models.line, 2_460_000 + days, y, 1.0, shared="slope")
    centred = days - days.mean(1, keepdims=True)
    assert result.ok.all()
    assert_allclose(result.params["slope"], (centred * y).sum() / (centred**2).sum(), rtol=1e-8)
    assert_allclose(result.stderr["slope"], (centred**2).sum() ** -0.5, rtol=1e-7)


def test_one_large_nonlinear_group():
    x, y = family((600,))
    result = jaxfit.fit(decay, x, y, 0.2, **SHARED)

    def profiled(rate):
        shape = np.exp(-rate * x)
        return (shape * ((shape * y).sum(1) / (shape**2).sum(1))[:, None] - y).ravel() / 0.2

    expected = scipy_minimum(profiled, [1.0])
    assert result.ok.all()
    assert_allclose(result.params["rate"], expected.x[0], rtol=1e-7)
    assert_allclose(result.chi2.sum(), 2 * expected.cost)


def test_a_fixed_parameter_cannot_be_shared():
    with pytest.raises(ValueError, match="rate is fixed"):
        jaxfit.fit(decay, *family((2,)), shared=["rate"], fixed={"rate": 1})
