"""Batches, bad curves and the posterior's own methods."""

import pickle

import matplotlib
import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

from jaxfit import FitWarning, Status, fit_mixture, fit_table, models
from jaxfit.mixture import Posterior
from tests import hogg


def hoggs(y=hogg.y, sigma=hogg.sigma_y, **options):
    return fit_mixture(models.line, hogg.x, y, sigma, **options)


@pytest.fixture(scope="module")
def grid():
    """Hogg's table, raised by a different amount in each cell."""
    return hoggs(hogg.y + 1000 * np.arange(6).reshape(2, 3, 1))


def test_a_batch_keeps_its_shape_and_order(grid):
    assert grid.samples["slope"].shape == (2, 3, 2000)
    assert grid.outlier_probability.shape == (2, 3, 20)
    assert grid.ok.shape == grid.r_hat["slope"].shape == grid.divergences.shape == (2, 3)
    np.testing.assert_allclose(grid.params["intercept"].ravel(), 32.5 + 1000 * np.arange(6), atol=3)
    np.testing.assert_array_equal(grid[1, 2].samples["slope"], grid.samples["slope"][1, 2])
    np.testing.assert_array_equal(grid[1].outlier_probability, grid.outlier_probability[1])


def test_curves_have_independent_draws(grid):
    correlations = np.corrcoef(grid.samples["slope"].reshape(6, -1))
    assert abs(correlations - np.eye(6)).max() < 0.15


def test_the_seed_decides_the_draws(weak):
    np.testing.assert_array_equal(hoggs().samples["slope"], weak.samples["slope"])
    assert (hoggs(seed=1).samples["slope"] != weak.samples["slope"]).all()


def test_bad_curves_leave_the_others_alone(weak):
    y, sigma = np.tile(hogg.y, (4, 1)), np.tile(hogg.sigma_y, (4, 1))
    y[1, 1:], y[2, 3], sigma[3, 0] = np.nan, np.inf, 0
    with pytest.warns(FitWarning, match="3 of 4 curves.*infinite value at row 3") as caught:
        posterior = hoggs(y, sigma)
    assert len(caught) == 1
    assert posterior.status.tolist() == [0, Status.TOO_FEW_POINTS, *[Status.BAD_DATA] * 2]
    assert np.isnan(posterior.params["slope"][1:]).all()
    assert np.isnan(posterior.outlier_probability[1:]).all()
    np.testing.assert_array_equal(posterior.samples["slope"][0], weak.samples["slope"])
    assert posterior.without_data()[2].explain() == "has data that cannot be fitted"


def test_masked_points_are_as_good_as_deleted():
    masked = hoggs(where=np.arange(20) >= 4)
    parts = ([column[4:], column] for column in (hogg.x, hogg.y, hogg.sigma_y))
    ragged = fit_mixture(models.line, *parts)
    np.testing.assert_allclose(ragged.samples["slope"][0], masked.samples["slope"])
    np.testing.assert_allclose(ragged.outlier_probability[0], masked.outlier_probability[4:])
    assert np.isnan(masked.outlier_probability[:4]).all()
    assert masked.params["slope"] == pytest.approx(2.2399, abs=0.02)  # Hogg's figure 1


def test_an_empty_batch_gives_an_empty_posterior():
    posterior = hoggs(np.empty((0, 20)))
    assert posterior.samples["slope"].shape == (0, 2000)
    assert len(posterior.to_pandas()) == 0


def test_bounds_hold_curve_by_curve():
    posterior = hoggs([hogg.y] * 2, bounds={"slope": ([2.3, -np.inf], [np.inf, 2.2])})
    slopes = posterior.samples["slope"]
    assert posterior.ok.all()
    assert slopes[0].min() > 2.3 and slopes[1].max() < 2.2
    # The unbounded posterior is close to this normal.
    cut = stats.truncnorm((2.3 - 2.255) / 0.116, np.inf, 2.255, 0.116)
    assert posterior.params["slope"][0] == pytest.approx(cut.median(), abs=0.015)


def test_summaries_are_those_of_the_draws(grid):
    draws = grid.samples["slope"]
    np.testing.assert_allclose(grid.params["slope"], np.median(draws, -1))
    np.testing.assert_allclose(grid.stderr["slope"], draws.std(-1, ddof=1))
    for level in 0.95, 0.8:
        expected = np.quantile(draws, [0.5 - level / 2, 0.5 + level / 2], axis=-1)
        np.testing.assert_allclose(grid.interval(level)["slope"], expected)


def test_bands_are_quantiles_of_the_drawn_curves(grid):
    x = np.array([0, 150, 300])
    curves = grid.samples["intercept"][..., None] + grid.samples["slope"][..., None] * x
    np.testing.assert_allclose(grid.band(x, 0.9), np.quantile(curves, [0.05, 0.95], axis=-2))
    np.testing.assert_allclose(grid.predict(150), np.median(curves[..., 1], -1))
    low, high = grid.band(x, kind="prediction", sigma=40)
    np.testing.assert_allclose(high - low, 2 * 1.96 * np.hypot(40, curves.std(-2)), rtol=0.08)
    with pytest.raises(ValueError, match="must not be negative"):
        grid.band(x, kind="prediction", sigma=-1)


def test_a_prediction_at_the_data_takes_each_points_own_sigma(weak):
    curves = weak.samples["intercept"][:, None] + weak.samples["slope"][:, None] * hogg.x
    low, high = weak.band(kind="prediction")
    expected = 2 * 1.96 * np.hypot(hogg.sigma_y, curves.std(0))
    np.testing.assert_allclose(high - low, expected, rtol=0.08)


def test_the_draws_need_not_be_kept(weak):
    lean = hoggs(keep_samples=False)
    with pytest.raises(ValueError, match="keep_samples=True"):
        _ = lean.samples
    assert lean.params == weak.params and lean.interval() == weak.interval()
    with pytest.raises(ValueError, match="keep_samples=True"):
        lean.band([1, 2])


def test_parts_join_with_their_keys(grid):
    parts = [grid[i].with_keys(pa.table({"id": [3 * i, 3 * i + 1, 3 * i + 2]})) for i in (0, 1)]
    whole = pickle.loads(pickle.dumps(Posterior.concatenate(parts)))
    table = whole.to_pandas()
    assert table["id"].tolist() == list(range(6))
    np.testing.assert_array_equal(table["slope_err"], grid.stderr["slope"].ravel())
    np.testing.assert_array_equal(whole.outlier_probability[4], grid.outlier_probability[1, 1])
    assert whole.without_data()[4:].to_pandas().equals(table[4:].reset_index(drop=True))


def test_a_table_reaches_the_mixture():
    table = {
        "id": np.repeat(["a", "b"], 20),
        "x": np.tile(hogg.x, 2),
        "s": np.tile(hogg.sigma_y, 2),
    }
    table["y"] = np.r_[hogg.y, -hogg.y]
    posterior = fit_table("line", table, x="x", y="y", sigma="s", by="id", mixture=True)
    np.testing.assert_allclose(posterior.to_pandas()["slope"], [2.255, -2.255], atol=0.05)


def test_progress_is_shown_on_request(capsys):
    hoggs(progress=True)
    assert "100%" in capsys.readouterr().err


def test_arviz_agrees_on_the_diagnostics(grid):
    import arviz

    data = grid.to_arviz()
    assert data.posterior["slope"].shape == (4, 500, 2, 3)
    for name in "slope", "outlier_log_variance":
        np.testing.assert_allclose(grid.r_hat[name], arviz.rhat(data)[name], atol=2e-3)
        np.testing.assert_allclose(grid.ess[name], arviz.ess(data)[name], rtol=0.1)


def test_pictures_show_the_posterior(weak, grid):
    matplotlib.use("Agg")
    dots = weak.plot().axes[0].collections[-1]
    np.testing.assert_array_equal(dots.get_offsets(), np.c_[hogg.x, hogg.y])
    np.testing.assert_array_equal(dots.get_array(), weak.outlier_probability)
    assert len(grid.plot().axes) == 6 + 1  # and the colour bar
    named = weak.with_keys(pa.table({"id": [r"$\nonsense$"]})).plot()
    named.draw_without_rendering()
    assert named.axes[0].get_title() == r"$\nonsense$"
    assert weak.plot(ax=named.axes[0]) is named
    pair = weak.corner(["intercept", "slope"]).axes[1].lines[0]
    np.testing.assert_array_equal(pair.get_ydata(), weak.samples["slope"])
    with pytest.raises(ValueError, match="one curve"):
        grid.corner()
