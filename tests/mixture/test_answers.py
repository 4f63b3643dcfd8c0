"""The posteriors, against published figures, integration on a grid and closed forms."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from benchmarks.calibration import PROBLEMS, calibrate
from jaxfit import FitWarning, fit_mixture, models
from jaxfit.mixture import stages
from jaxfit.mixture.samplers import Transitions
from jaxfit.mixture.specification import specify
from tests import hogg

pytestmark = pytest.mark.slow

# For these priors, a grid integration and a long emcee run agree on the quantiles below.
FLAT = {
    "slope": dist.Uniform(0, 10),
    "intercept": dist.Uniform(-200, 200),
    "outlier_fraction": dist.Uniform(0, 1),
    "outlier_mean": dist.Uniform(-1000, 1000),
    "outlier_log_variance": (0, 20),
}
SLOPE, INTERCEPT = [2.139, 2.255, 2.371], [13.3, 32.5, 51.7]


def quantiles(posterior, name):
    return np.quantile(posterior.samples[name], [0.16, 0.5, 0.84])


@pytest.mark.parametrize("method", ["auto", "nuts"])
def test_hoggs_table_with_flat_priors(method):
    posterior = fit_mixture(models.line, hogg.x, hogg.y, hogg.sigma_y, priors=FLAT, method=method)
    assert posterior.ok
    assert posterior.sampler == {"auto": "HMC", "nuts": "NUTS"}[method]
    np.testing.assert_allclose(quantiles(posterior, "slope"), SLOPE, atol=0.02)
    np.testing.assert_allclose(quantiles(posterior, "intercept"), INTERCEPT, atol=3)
    assert posterior.params["outlier_fraction"] == pytest.approx(0.278, abs=0.02)
    found = posterior.outlier_probability[[0, 1, 2, 3, 11]]
    np.testing.assert_allclose(found, [0.27, 1, 1, 1, 0.33], atol=0.05)


def test_chains_that_fail_are_run_again_or_are_not_ok(monkeypatch):
    crawl = stages.Pass("HMC", Transitions(leapfrog_steps=1, thinning=1, target_acceptance=1.5))
    monkeypatch.setitem(stages._STAGES, "hmc", [crawl])
    monkeypatch.setitem(stages._STAGES, "auto", [crawl, stages._STAGES["nuts"][0]])
    with pytest.warns(FitWarning, match="r_hat"):
        assert not fit_mixture(models.line, hogg.x, hogg.y, hogg.sigma_y, method="hmc").ok
    rescued = fit_mixture(models.line, hogg.x, hogg.y, hogg.sigma_y)
    assert rescued.ok and rescued.sampler == "NUTS"


def test_default_priors_find_the_same_line_and_outliers(weak):
    assert weak.ok
    assert weak.params["slope"] == pytest.approx(SLOPE[1], abs=0.05)
    assert np.flatnonzero(weak.outlier_probability > 0.5).tolist() == [1, 2, 3]


def test_svi_is_near_the_exact_answer():
    posterior = fit_mixture(models.line, hogg.x, hogg.y, hogg.sigma_y, priors=FLAT, method="svi")
    assert posterior.sampler == "SVI"
    np.testing.assert_allclose(quantiles(posterior, "slope"), SLOPE, atol=0.04)
    np.testing.assert_allclose(quantiles(posterior, "intercept"), INTERCEPT, atol=7)
    assert np.flatnonzero(posterior.outlier_probability > 0.5).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("x_unit", "x_origin", "y_unit", "y_origin"),
    [(1e-9, 0, 1e20, 0), (1e12, 0, 1e-30, 0), (1, 2459000.5, 1, -1e7)],
)
def test_units_and_origins_do_not_matter(x_unit, x_origin, y_unit, y_origin):
    x, y = hogg.x * x_unit + x_origin, hogg.y * y_unit + y_origin
    posterior = fit_mixture(models.line, x, y, hogg.sigma_y * y_unit)
    assert posterior.ok
    np.testing.assert_allclose(quantiles(posterior, "slope") * x_unit / y_unit, SLOPE, atol=0.025)
    assert np.flatnonzero(posterior.outlier_probability > 0.5).tolist() == [1, 2, 3]


@pytest.mark.parametrize("stage", [0, 2], ids=["jumps", "gaussian mixture"])
def test_separate_modes_get_their_true_weights(stage, monkeypatch):
    monkeypatch.setitem(stages._STAGES, "auto", [stages._STAGES["auto"][stage]])
    # Half of the points lie on each of two crossing lines.
    x = np.arange(-7.5, 8)
    y = np.where(np.arange(16) % 2, x, -x) + np.random.default_rng(3).normal(0, 0.25, 16)
    pinned = {"outlier_fraction": 0.4, "outlier_mean": 0, "outlier_log_variance": 3.5}
    bounds = {name: (value, value) for name, value in pinned.items()}
    priors = {"intercept": (-2, 2), "slope": (-2, 2)}
    posterior = fit_mixture(models.line, x, y, 0.3, priors=priors, bounds=bounds)

    intercept, slope = np.meshgrid(*[np.linspace(-2, 2, 400)] * 2)
    near = stats.norm.pdf(y, intercept[..., None] + slope[..., None] * x, 0.3)
    density = (0.6 * near + 0.4 * stats.norm.pdf(y, 0, (np.exp(3.5) + 0.3**2) ** 0.5)).prod(-1)
    rising = density[slope > 0].sum() / density.sum()
    assert 0.1 < rising < 0.9
    assert posterior.ok
    assert np.mean(posterior.samples["slope"] > 0) == pytest.approx(rising, abs=0.06)


def test_moves_by_a_gaussian_mixture_keep_the_posterior_exact(monkeypatch):
    mostly_moves = Transitions(1, 1, 0.95, mixture_moves=12)
    stage = stages._STAGES["auto"][2]._replace(transitions=mostly_moves)
    monkeypatch.setitem(stages._STAGES, "auto", [stage])
    posterior = fit_mixture(models.line, hogg.x, hogg.y, hogg.sigma_y, priors=FLAT)
    assert posterior.ok
    np.testing.assert_allclose(quantiles(posterior, "slope"), SLOPE, atol=0.02)
    assert posterior.params["outlier_fraction"] == pytest.approx(0.278, abs=0.02)


def test_many_parameters_are_differentiated_backwards_if_that_is_finite():
    x = np.linspace(-1, 1, 20)
    y = np.random.default_rng(0).normal(np.cos(3 * x), 0.1)
    model = models.polynomial(7)
    priors = dict.fromkeys(model.names, dist.Normal(0, 2))
    posterior = fit_mixture(model, x, y, 0.1, priors=priors, outliers=False)
    design = np.vander(x, 8, increasing=True) / 0.1
    cov = np.linalg.inv(design.T @ design + np.eye(8) / 4)
    error, mean = np.sqrt(np.diag(cov)), cov @ design.T @ y / 0.1
    assert min(posterior.ess.values()) > 1000
    assert (abs([*posterior.params.values()] - mean) < 0.15 * error).all()
    np.testing.assert_allclose([*posterior.stderr.values()], error, rtol=0.1)

    def onset(x, start, a, b, c, d, e, f, g):
        rise = jnp.where(x > start, jnp.sqrt(x - start), 0)
        return rise + jnp.polyval(jnp.array([a, b, c, d, e, f, g]), x)

    for function, suits in (model, True), (onset, False):
        job = specify(function, x, y, 0.1, {}).job
        assert stages._suits_reverse_mode(job, np.zeros((8, 1))) == suits


def test_wild_and_far_out_points_do_not_capture_the_start():
    x = np.r_[np.linspace(0, 10, 16), 60, 61, 62, 63]
    y = np.tile(1 + 2 * x + np.random.default_rng(0).normal(0, 0.2, 20), (2, 1))
    y[0, 16:], y[1, 5] = [3, -8, 11, 0], 1e12
    posterior = fit_mixture(models.line, x, y, 0.2)
    assert posterior.ok.all()
    np.testing.assert_allclose(posterior.params["slope"], 2, atol=0.05)
    assert np.argwhere(posterior.outlier_probability > 0.5)[:, 1].tolist() == [16, 17, 18, 19, 5]


def test_the_plain_likelihood_gives_students_t():
    def drift(t, level, rate, offset):  # not pointwise, so it must not see the missing point
        return offset + level + rate * (t - jnp.mean(t))

    t = np.arange(13.0)
    y = 5 + 0.5 * t + np.random.default_rng(1).normal(0, 0.3, 13)
    y[-1] = np.nan
    priors = {"level": (-50, 50), "rate": (-50, 50), "noise": (0, 50)}
    options = {"fixed": {"offset": 2}, "outliers": False, "chains": 3, "draws": 700}
    posterior = fit_mixture(drift, t, y, priors=priors, **options)
    assert posterior.samples["rate"].shape == (2100,)
    assert posterior.names == ("level", "rate", "offset", "noise")
    assert (posterior.samples["offset"] == 2).all()
    assert posterior.stderr["offset"] == 0

    # A flat prior on the noise costs one degree of freedom.
    classical = stats.linregress(t[:-1] - t[:-1].mean(), y[:-1])
    expected = {
        "level": stats.t(9, classical.intercept - 2, classical.intercept_stderr * (10 / 9) ** 0.5),
        "rate": stats.t(9, classical.slope, classical.stderr * (10 / 9) ** 0.5),
    }
    for name, exact in expected.items():
        found = exact.cdf(posterior.interval(0.9)[name])
        np.testing.assert_allclose(found, [0.05, 0.95], atol=0.02)
    assert np.nansum(posterior.outlier_probability) == 0
    low, high = posterior.band(kind="prediction")
    assert ((low < y) & (y < high))[:-1].all()


def test_simulation_based_calibration():
    found = calibrate(PROBLEMS["binding"], 240, 0, method="hmc", draws=200)
    posterior, p_values, coverage, outlier = found
    assert posterior.ok.mean() > 0.98
    assert min(p_values.values()) > 0.01 / len(p_values)
    np.testing.assert_allclose(list(coverage.values()), 0.9, atol=0.065)
    assert posterior.outlier_probability.sum() == pytest.approx(outlier.sum(), rel=0.08)
