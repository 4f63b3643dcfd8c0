import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxfit
from tests.engine.common import decays

pytestmark = pytest.mark.slow

LIGAND = np.logspace(-3, 2, 18)
BOUND = LIGAND / (1 + LIGAND) + 0.03 * np.random.default_rng(0).normal(size=(5, 18))
TIGHT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}


def residual(k1, ligand, data):
    return data - k1 * ligand / (1 + k1 * ligand)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    assert found.success is True
    for name in "x", "cost", "fun", "jac", "grad", "active_mask":
        assert np.shape(found[name]) == np.shape(expected[name])
        assert_allclose(found[name], expected[name], rtol=1e-5, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (0, 0.7), optimize.Bounds(0, 0.7)])
def test_only_the_import_changes(bounds):
    call = {"args": (LIGAND, BOUND[0]), "bounds": bounds}
    found = jaxfit.least_squares(residual, 0.5, **call)
    assert_same(found, optimize.least_squares(residual, 0.5, **call, **TIGHT))
    assert found.optimality < 1e-6
    assert found.status in (1, 2)


def test_a_loss_and_keywords():
    x, y, sigma = (array[0] for array in decays(1))
    y[3] += 5

    def misfit(p, x, y, *, sigma, xp):
        return (p[0] * xp.exp(-p[1] * x) - y) / sigma

    call = {"args": (x, y), "loss": "soft_l1", "f_scale": 1.5, **TIGHT}
    found = jaxfit.least_squares(misfit, [10, 1], kwargs={"sigma": sigma, "xp": jnp}, **call)
    expected = optimize.least_squares(
        misfit, [10, 1], "cs", kwargs={"sigma": sigma, "xp": np}, **call
    )
    assert_same(found, expected)


def test_a_batch_with_a_broken_member():
    data = BOUND.copy()
    data[2, 0] = np.nan
    with pytest.warns(jaxfit.FitWarning, match="1 of 5"):
        found = jaxfit.least_squares(residual, 1.0, args=(LIGAND, data.T), in_axes=(None, 1))
    assert list(found.success) == [True, True, False, True, True]
    assert found.jac.shape == (5, 18, 1)
    expected = optimize.least_squares(residual, 1.0, args=(LIGAND, data[4]), **TIGHT)
    assert_allclose([*found.x[4], found.cost[4]], [*expected.x, expected.cost], rtol=1e-6)


def test_batched_arguments_of_any_shape():
    def rosenbrock(p, target):
        return jnp.array([10 * (p[1] - p[0] ** 2), target - p[0]])

    targets = np.array([1.0, 2, -3])
    found = jaxfit.least_squares(rosenbrock, [-1.2, 1], (targets,), in_axes=0)
    assert_allclose(found.x, np.column_stack([targets, targets**2]))
    cut_short = jaxfit.least_squares(rosenbrock, [-1.2, 1], (np.float64(1),), max_nfev=2)
    assert (cut_short.status, cut_short.success, cut_short.nfev) == (0, False, 2)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="not finite"):
        jaxfit.least_squares(residual, -1.0, args=(LIGAND * 0 + 1, BOUND[0]))
    with pytest.raises(ValueError, match="x0 between"):
        jaxfit.least_squares(residual, 2.0, args=(LIGAND, BOUND[0]), bounds=(0, 1))
    with pytest.raises(TypeError, match=r"jax\.numpy"):
        jaxfit.least_squares(lambda p: np.exp(p), 1.0)
    with pytest.raises(TypeError, match="callback"):
        jaxfit.least_squares(residual, 1.0, callback=print)
