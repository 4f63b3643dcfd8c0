"""A result answers for the points that were fitted, or says that they have changed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxfit
from benchmarks.cards import gpu_schedule
from jaxfit import Ragged, models
from jaxfit.batch import snapshot
from tests.engine.common import decay, decays

EDITS = {
    "scaled": lambda row: 10 * row,
    "negated": lambda row: -row,
    "reversed": lambda row: row[::-1].copy(),
    "one point lost": lambda row: np.r_[row[:-1], np.nan],
    "one bit": lambda row: np.r_[np.nextafter(row[0], 0), row[1:]],
}


@pytest.mark.parametrize("column", range(3))
@pytest.mark.parametrize("edit", EDITS)
def test_any_edit_of_a_large_batch_is_noticed(edit, column):
    arrays = decays(14_000)
    result = jaxfit.fit(decay, *arrays, p0=[10, 1])
    before = result[6].residuals
    arrays[column][5] = EDITS[edit](arrays[column][5])
    for ask in (
        lambda: result[5],
        lambda: result.residuals,
        lambda: result.aic,
    ):
        with pytest.raises(RuntimeError, match="curve 5 have been changed"):
            ask()
    assert_allclose(result[6].residuals, before)
    assert len(result.to_arrow()) == 14_000  # the estimates need no points


def test_a_part_of_a_result_owns_its_points():
    x, y, _ = decays(30_000)
    part = jaxfit.fit(decay, x[0], y, 0.2, p0=[10, 1])[:20_000]
    before = part.residuals
    x += 1
    y += 1
    assert_allclose(part.residuals, before)


def test_points_that_have_not_changed_pass_however_they_are_held(monkeypatch, quiet):
    monkeypatch.setattr(snapshot, "_COPIED", 0)
    x, y, sigma = decays(50)
    y[3, 4], y[4, 5], x[5, 0] = np.nan, -np.nan, -0.0
    offsets = np.r_[0, 0, np.arange(7, 1000, 19), 1000]
    single = {"dtype": "float32"}
    results = [
        jaxfit.fit(models.line, x, y, sigma, **single),
        jaxfit.fit(models.line, np.r_[:20], y.astype(">f4"), sigma[:, :1], **single),
        jaxfit.fit(models.line, *(Ragged(a.ravel(), offsets) for a in (x, y, sigma))),
        jaxfit.fit_linear(np.vander(x[0], 2), y, y_cov=np.eye(20)),
    ]
    for result in results:
        assert (
            result._fits.job.curves.fingerprints
        )  # they came from the fit, and a later pass agrees
        assert result[2]._fits.job
        with gpu_schedule():
            assert result._fits.job
