"""The last steps to a minimum, and batches whose curves are fitted out of order."""

import numpy as np
import pytest

import jaxfit
from tests.engine.common import decay, decays, numpy_decay, scipy_fit, values


def misfits(curves):
    """Decays with a bump that the model lacks, so that JᵀJ is far from the Hessian."""
    x, y, sigma = decays(curves)
    return x, y + 4 * np.exp(-((x - 4) ** 2)), 10 * sigma


def test_large_residuals_do_not_slow_the_last_steps():
    x, y, sigma = misfits(40)
    quick = jaxfit.fit(decay, x, y, sigma, p0=[10, 0.5], tol=1e-7)
    plain = jaxfit.fit(decay, x, y, sigma, p0=[10, 0.5], tol=1e-7, method="gauss-newton")
    assert quick.ok.all()
    assert quick.iterations.sum() < 0.7 * plain.iterations.sum()
    assert quick.iterations.max() < 0.7 * plain.iterations.max()


@pytest.mark.parametrize("lowest", [-9, 0.3])
def test_they_end_at_scipys_minimum_with_its_errors(lowest):
    x, y, sigma = misfits(20)
    result = jaxfit.fit(decay, x, y, sigma, p0=[10, 0.5], bounds={"rate": (lowest, None)})
    assert (result.params["rate"] == lowest).any() == (lowest > 0)
    box = [-np.inf, lowest], np.inf
    for i, curve in enumerate(zip(x, y, sigma, strict=True)):
        expected = scipy_fit(numpy_decay, *curve, [10, 0.5], bounds=box)
        assert (abs(values(result.params)[i] - expected.x) < 1e-4 * expected.stderr).all()
        np.testing.assert_allclose(values(result.stderr)[i], expected.stderr, rtol=1e-4)


def test_a_large_ragged_batch_gives_each_curve_its_own_answer():
    x, y, sigma = decays(3000)
    lengths = np.random.default_rng(0).integers(10, 21, len(x))
    lists = [[row[:n] for row, n in zip(a, lengths, strict=True)] for a in (x, y, sigma)]
    ragged = jaxfit.fit(decay, *lists, p0=[10, 0.5])
    dense = jaxfit.fit(
        decay, x, np.where(np.arange(20) < lengths[:, None], y, np.nan), sigma, p0=[10, 0.5]
    )
    np.testing.assert_array_equal(ragged.n_points, lengths)
    np.testing.assert_array_equal(values(ragged.params), values(dense.params))
    np.testing.assert_array_equal(ragged.cov, dense.cov)
