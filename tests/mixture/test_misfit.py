"""Misfit, rounding and runs of neighbours are not outliers."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jaxfit import FitWarning, Status, fit_mixture, models
from jaxfit.batch.source import source_for
from jaxfit.data.curves import Curves
from jaxfit.mixture.misfit import FittedPoints, least_noise, signal_runs
from tests import hogg

pytestmark = pytest.mark.slow

X = np.arange(20.0)
NOISE = np.random.default_rng(0).normal(size=20)


def test_hoggs_table_needs_no_scatter(weak):
    assert weak.params["scatter"] == weak.stderr["scatter"] == 0
    assert max(weak.r_hat.values()) < 1.05
    assert "scatter" not in weak.varying


def test_a_rough_curve_gets_a_scatter_and_still_loses_its_stray_point():
    y = 1 + 2 * X + np.outer([0.1, 1], NOISE)
    y[:, 7] += 25
    posterior = fit_mixture(models.line, X, y, 0.1)
    assert posterior.ok.all()
    assert np.argwhere(posterior.outlier_probability > 0.5).tolist() == [[0, 7], [1, 7]]

    x, clean = np.delete(X, 7), np.delete(y[1], 7)
    line = stats.linregress(x, clean)
    spread = np.std(clean - line.intercept - line.slope * x, ddof=2)
    assert posterior.to_pandas()["scatter"].tolist() == [0, pytest.approx(spread, rel=0.15)]
    assert posterior.stderr["slope"][1] == pytest.approx(line.stderr, rel=0.25)
    low, high = posterior.band(10, kind="prediction")
    np.testing.assert_allclose(high - low, 2 * 2.1 * np.array([0.1, spread]), rtol=0.15)

    matplotlib.use("Agg")
    ends = posterior[1].plot().axes[0].containers[0].lines[2][0].get_segments()[0][:, 1]
    assert np.ptp(ends) / 2 == pytest.approx(spread, rel=0.15)


def test_a_scatter_that_is_asked_for_has_its_exact_posterior():
    sigma = np.tile([0.3, 1.2], 10)
    y = 1 + 2 * X + np.hypot(sigma, 0.5) * NOISE
    priors = {"scatter": (0, 3), "intercept": (-20, 20), "slope": (-5, 5)}
    priors["outlier_fraction"] = (0, 1e-9)
    posterior = fit_mixture(models.line, X, y, sigma, scatter=True, priors=priors)

    def log_evidence(scatter):  # with the line integrated out
        deviation = np.hypot(sigma, scatter)
        design = np.c_[X**0, X] / deviation[:, None]
        chi2 = np.linalg.lstsq(design, y / deviation)[1][0]
        return -(chi2 + np.linalg.slogdet(design.T @ design)[1]) / 2 - np.log(deviation).sum()

    grid = np.linspace(0, 3, 1000)
    below = np.cumsum(np.exp([log_evidence(scatter) for scatter in grid]))
    found = np.interp(posterior.interval(0.68)["scatter"], grid, below / below[-1])
    np.testing.assert_allclose(found, [0.16, 0.84], atol=0.04)


def test_a_flare_that_the_model_cannot_follow_is_not_ok():
    y = 5 + 0.1 * NOISE
    y[8:12] += [6, 20, 14, 5]
    with pytest.warns(FitWarning, match="run of neighbouring points that carries the signal"):
        posterior = fit_mixture(models.line, X, y, 0.1)
    assert posterior.status == Status.OVERCLIPPED
    assert np.flatnonzero(posterior.outlier_probability > 0.5).tolist() == [8, 9, 10, 11]


@pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")
def test_supernovae_keep_their_peaks(reference_data):
    table = pd.read_csv(reference_data / "ztf_snia.csv").groupby(["object", "band"])
    # The first has so long a tail that, even with a scatter, it is likelier without its peak.
    curves = [table.get_group((name, "g")) for name in ("ZTF18aasdted", "ZTF19aarlefl")]
    t, flux, error = ([c[name].to_numpy() for c in curves] for name in ("mjd", "flux", "flux_err"))
    options = {"fixed": {"baseline": 0}, "method": "hmc", "draws": 100}
    posterior = fit_mixture(models.bazin, t, flux, error, **options)
    assert Status.OVERCLIPPED not in posterior.status
    for index in 0, 1:
        assert posterior[index].predict(t[index]).max() == pytest.approx(flux[index].max(), rel=0.1)


def flagged(x, bumps, fitted=None, limits=None):
    """The points in runs, if those in ``bumps`` lie so far off the curve and are outliers."""
    fitted = np.zeros(len(x)) if fitted is None else fitted
    off = np.zeros(len(fitted))
    off[list(bumps)] = list(bumps.values())
    y, side = fitted + off, np.zeros(len(off))
    for index, height in (limits or {}).items():
        y[index], side[index] = height, 1
    points = FittedPoints(y, fitted, np.full(len(off), 0.1), off != 0, side)
    order = np.random.default_rng(0).permutation(len(off))
    x = tuple(each[order] for each in x) if isinstance(x, tuple) else x[order]
    curves = Curves({"x": x}, (1,), np.array([0, len(off)]))
    return sorted(order[signal_runs(curves, points.take(order))])


def test_which_runs_carry_the_signal():
    assert flagged(X, {4: -5, 5: -9, 6: -4, 7: -8, 15: 3}) == [4, 5, 6, 7]  # an eclipse
    assert flagged(X, {4: 2, 5: 4, 6: 3}, 10 * X) == [4, 5, 6]  # a bump on a slope
    assert flagged(X, {9: 2, 10: 3}, -((X - 9.4) ** 2)) == [9, 10]  # the top of a peak
    assert not flagged(X, {4: 9, 5: 9}, 0.01 * X)  # as chance often has it
    assert not flagged(X, {4: 9, 5: -9, 6: 9, 7: -9})
    assert not flagged(X, {4: 9, 5: 2, 6: 8, 7: 3}, 10 * X)
    bands = np.tile(X, 2), np.repeat([0, 1], 20)
    assert flagged(bands, {4: 5, 5: 9, 6: 4}, np.zeros(40)) == [4, 5, 6]


def test_a_limit_breaks_a_run_only_if_it_is_deep_enough():
    flare = {4: 5, 5: 9, 7: 8, 8: 4}
    assert flagged(X, flare, limits={6: 20}) == [4, 5, 7, 8]
    assert not flagged(X, flare, limits={6: 1})


def test_replicates_are_a_run_only_at_an_end():
    dose = np.repeat(X[:10], 3)
    assert flagged(dose, {27: -9, 28: -8, 29: -9}) == [27, 28, 29]
    assert not flagged(dose, {27: -9, 28: -8})
    assert not flagged(dose, {12: -9, 13: -8, 14: -9})


def test_rounded_readings_keep_their_noise():
    random = np.random.default_rng(0)
    y = np.round(random.normal([[99.9]] * 6 + [[0]] * 6 + np.outer([0.01] * 6 + [2] * 6, X), 0.4))
    expected = [stats.linregress(np.delete(X, 7), np.delete(row, 7)).stderr for row in y]
    y[::2, 7] += 60
    posterior = fit_mixture(models.line, X, y, scatter=True, method="hmc")
    assert posterior.names[:3] == ("intercept", "slope", "scatter")  # without sigma, as in `fit`
    assert posterior.ok.all()
    assert (posterior.outlier_probability[::2, 7] > 0.9).all()
    ratio = posterior.stderr["slope"] / expected
    assert ratio.min() > 0.8 and np.median(ratio) < 1.4


@pytest.mark.parametrize(
    ("y", "step"),
    [
        (np.round(3 * X + NOISE) / 7, 1 / 7),
        (np.float32(100 + np.round(5 * X + NOISE) / 10), 0.1),
        (np.r_[[5] * 12, [4, 6] * 3, 17.3, 17.4142], 1),
        (X + NOISE, 0),
        (np.repeat(hogg.y[:10] + NOISE[:10], 2), 0),
    ],
)
def test_the_step_of_the_readings_is_found(y, step):
    columns = {"x": X, "y": y.astype(float), "sigma": np.full(20, 2.0)}
    source = source_for(models.line, (), np.dtype(float))
    least = least_noise(source, Curves(columns, (1,), np.array([0, 20])), np.full(20, 50.0))
    assert 2 * least * np.sqrt(2 * np.pi) == pytest.approx(step, abs=1e-3)
