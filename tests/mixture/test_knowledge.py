"""Limits, ties, priors for each curve and derived quantities, against integration on grids."""

import pickle

import jax.numpy as jnp
import matplotlib
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from jaxfit import FitWarning, Status, fit_mixture, models
from jaxfit.mixture import Posterior
from jaxfit.parameters import Prior
from tests import hogg

pytestmark = pytest.mark.slow

X = np.linspace(0, 9, 19)
NOISE = np.random.default_rng(2).normal(size=19)
OUTLIERS = {"outlier_fraction": 0.1, "outlier_mean": 4.0, "outlier_log_variance": 3.0}
PINNED = {name: (value, value) for name, value in OUTLIERS.items()}


def on_a_grid(mean, deviation, y, side, prior=1.0):
    """The posterior's weight at each node, and each point's probability of being an outlier."""

    def likelihood(centre, width):
        z = (y - centre) / width
        return np.where(side == 0, stats.norm.pdf(z) / width, stats.norm.cdf(side * z))

    near = 0.9 * likelihood(mean, deviation)
    far = 0.1 * likelihood(4.0, np.sqrt(np.exp(3.0) + deviation**2))
    weight = (near + far).prod(-1) * prior
    weight /= weight.sum()
    return weight, np.tensordot(weight, far / (near + far), weight.ndim)


def assert_marginal(posterior, name, values, weight):
    """The ends of the 68% interval are where the grid has them."""
    values = np.broadcast_to(values, weight.shape)
    spread = np.sqrt((weight * values**2).sum() - (weight * values).sum() ** 2)
    assert posterior.stderr[name] == pytest.approx(spread, rel=0.1)
    soft = [stats.norm.cdf(end, values, spread / 5) for end in posterior.interval(0.68)[name]]
    assert_allclose([(weight * below).sum() for below in soft], [0.165, 0.835], atol=0.04)


def line_with_limits(y, side, **options):
    limits = {"upper_limit": side > 0, "lower_limit": side < 0}
    return fit_mixture(models.line, X, y, 0.5, **limits, **options)


def test_limits_with_a_known_sigma():
    true = X + 0.5 * NOISE
    y, side = np.clip(true, 3, 7), 1 * (true < 3) - 1 * (true > 7)
    y[8], y[11], side[11] = 12, 0, 1  # a stray measurement, and a limit that cannot be right
    priors = {"intercept": (-5, 5), "slope": (0, 3)}
    posterior = line_with_limits(y, side, priors=priors, bounds=PINNED)

    intercept, slope = np.meshgrid(np.linspace(-5, 5, 250), np.linspace(0, 3, 250))
    weight, outlier = on_a_grid(intercept[..., None] + slope[..., None] * X, 0.5, y, side)
    assert posterior.ok
    assert_marginal(posterior, "intercept", intercept, weight)
    assert_marginal(posterior, "slope", slope, weight)
    assert_allclose(posterior.outlier_probability, outlier, atol=0.02)
    assert np.flatnonzero(outlier > 0.5).tolist() == [8, 11]
    low, high = posterior.band(0.0)
    assert low < (weight * intercept).sum() < high < 3  # and not at the limit

    default = line_with_limits(y, side)
    assert default.params["slope"] == pytest.approx(posterior.params["slope"], abs=0.05)
    matplotlib.use("Agg")
    ax = default.plot().axes[0]
    arrows = {line.get_label(): line.get_xdata() for line in ax.lines}
    assert_array_equal(arrows["upper limit"], X[side > 0])
    assert_array_equal(arrows["lower limit"], X[side < 0])
    assert len(ax.containers[0].lines[2][0].get_segments()) == (side == 0).sum()


def test_limits_alone_need_priors_of_ones_own():
    y, side = np.full((3, 19), 3.0), np.ones((3, 19))
    y[1, 5] = 1e12  # which is as good as no limit
    priors = {"intercept": Prior([np.nan, 0, 0], [1, 2, 0]), "slope": dist.Normal(0, 1)}
    with pytest.warns(FitWarning, match="width of zero"):
        posterior = line_with_limits(y, side, priors=priors, bounds=PINNED)
    assert posterior.status.tolist() == [Status.TOO_FEW_POINTS, 0, Status.BAD_DATA]
    assert "beside its limits" in posterior[0].explain()

    intercept, slope = np.meshgrid(np.linspace(-9, 9, 250), np.linspace(-5, 5, 250))
    prior = stats.norm.pdf(intercept, 0, 2) * stats.norm.pdf(slope)
    weight = on_a_grid(intercept[..., None] + slope[..., None] * X, 0.5, y[1], side[1], prior)[0]
    assert_marginal(posterior[1], "slope", slope, weight)


def decay(x, amplitude, rate, floor):
    return floor + amplitude * jnp.exp(-rate * x)


SCALE = 1e-6  # of y, so that a noise of 1 would be far out
READINGS = 1 + 10 * np.exp(-0.4 * X) + 0.4 * NOISE + 6 * (X == 1.5)
UNDETECTED = READINGS < 2.5


def decays(**options):
    """The same readings twice, without sigma and with a different prior for each."""
    y = np.tile(np.where(UNDETECTED, 2.5, READINGS), (2, 1)) * SCALE
    priors = {
        "amplitude": dist.LogNormal(np.log(10 * SCALE), 0.3),
        "rate": dist.Gamma(np.array([2.0, 400.0]), np.array([4.0, 900.0])),
        "noise": (0, 2 * SCALE),
    }
    fixed = OUTLIERS | {"outlier_mean": 4 * SCALE, "outlier_log_variance": 3 + 2 * np.log(SCALE)}
    options |= {"priors": priors, "fixed": fixed, "tied": {"floor": "amplitude / 10"}}
    return fit_mixture(decay, X, y, upper_limit=UNDETECTED, **options)


@pytest.fixture(scope="module")
def tied():
    return decays()


def half_life(rate):
    return jnp.log(2) / rate


@pytest.mark.parametrize(("curve", "shape", "rate"), [(0, 2, 4), (1, 400, 900)])
def test_limits_ties_and_priors_for_each_curve_without_sigma(tied, curve, shape, rate):
    axes = np.linspace(7, 13, 70), np.linspace(0.25, 0.6, 90), np.linspace(0.05, 2, 50)
    amplitude, k, noise = (a[..., None] for a in np.meshgrid(*axes, sparse=True))
    prior = stats.lognorm.pdf(amplitude, 0.3, 0, 10) * stats.gamma.pdf(k, shape, 0, 1 / rate)
    mean, y = amplitude * (0.1 + np.exp(-k * X)), np.where(UNDETECTED, 2.5, READINGS)
    weight, outlier = on_a_grid(mean, noise, y, 1 * UNDETECTED, prior[..., 0])

    posterior = tied.derive(half_life=half_life)[curve]
    assert posterior.ok
    expected = {"amplitude": SCALE * amplitude, "floor": SCALE * amplitude / 10, "rate": k}
    for name, values in (expected | {"noise": SCALE * noise, "half_life": np.log(2) / k}).items():
        assert_marginal(posterior, name, values[..., 0], weight)
    assert_allclose(posterior.outlier_probability, outlier, atol=0.02)


def test_a_tied_parameter_is_reported_as_any_other(tied):
    assert tied.names[:4] == ("amplitude", "rate", "floor", "noise")
    assert "floor" not in tied.r_hat
    assert_allclose(tied.samples["floor"], tied.samples["amplitude"] / 10)
    assert_allclose(tied.predict(1e3), tied.params["floor"])
    table = tied.without_data().to_pandas()
    assert_allclose(table["floor_err"], table["amplitude_err"] / 10)


def test_quantities_are_functions_of_the_draws(tied):
    first = tied.derive(half_life=half_life, ratio=lambda floor, noise: floor / noise)
    posterior = first.derive(cycles=lambda half_life, x_max: x_max / half_life)
    draws = posterior.samples
    assert list(posterior.params)[-3:] == ["half_life", "ratio", "cycles"]
    assert_allclose(draws["ratio"], draws["floor"] / draws["noise"])
    assert_allclose(draws["cycles"], 9 * draws["rate"] / np.log(2))
    assert_allclose(posterior.interval(0.8)["ratio"], np.quantile(draws["ratio"], [0.1, 0.9], 1))
    assert_allclose(posterior.to_pandas()["ratio_err"], draws["ratio"].std(1, ddof=1))
    assert "half_life" not in tied.params
    with pytest.raises(ValueError, match="parameter already"):
        tied.derive(noise=half_life)


def test_a_quantity_must_exist_for_most_draws(weak):
    cuts = np.quantile(weak.samples["slope"], [0.03, 0.5])
    posterior = weak.derive(
        mostly=lambda slope: jnp.sqrt(slope - cuts[0]), half=lambda slope: jnp.sqrt(slope - cuts[1])
    )
    assert posterior.params["mostly"] == pytest.approx(np.nanmedian(posterior.samples["mostly"]))
    assert posterior.stderr["mostly"] > 0
    assert np.isnan([posterior.params["half"], *posterior.interval(0.8)["half"]]).all()


def test_quantities_do_not_need_the_draws(tied):
    expected, lean = tied.derive(half_life=half_life), decays(keep_samples=False)
    assert_array_equal(lean.params["floor"], tied.params["floor"])
    lean = pickle.loads(pickle.dumps(Posterior.concatenate([lean[1:], lean[:1]])))
    found = lean.derive(half_life=half_life).without_data()
    assert_allclose(found.stderr["half_life"][::-1], expected.stderr["half_life"])
    with pytest.raises(ValueError, match="holds neither"):
        found.derive(life=half_life)


def test_an_ic50_is_only_within_the_doses():
    dose = np.geomspace(0.01, 100, 19)
    y = models.hill(dose, 1, np.array([[0], [0.7], [1.6]]), 2.0, 1) + 0.02 * NOISE
    options = {"fixed": {"e0": 1, "slope": 1}, "outliers": False, "draws": 100}
    posterior = fit_mixture(models.hill, dose, y, 0.02, **options).derive("ic50")
    einf, ec50, ic50 = (posterior.samples[name][0] for name in ("einf", "ec50", "ic50"))
    assert_allclose(ic50, ec50 * 0.5 / (0.5 - einf))
    table = posterior.without_data().to_arrow()
    assert table["ic50_note"].to_pylist() == [None, "> top dose", "rising"]
    assert_allclose(table["ic50"], [np.median(ic50), np.nan, np.nan])


def test_normal_priors_may_differ_from_curve_to_curve():
    means, widths = np.array([[1.0], [3.0]]), np.array([0.05, 0.2])
    x, y, sigma = hogg.x[4:], np.tile(hogg.y[4:], (2, 2, 1)), hogg.sigma_y[4:]
    priors = {"slope": dist.Normal(means, widths), "intercept": Prior(30.0, 100.0)}
    priors["outlier_fraction"] = (0, np.full(2, 1e-60))
    posterior = fit_mixture(models.line, x, y, sigma, priors=priors, bounds={"scatter": (0, 0)})

    design = np.c_[x**0, x] / sigma[:, None]
    for row, column in np.ndindex(2, 2):
        precision = np.diag([100.0**-2, widths[column] ** -2])
        cov = np.linalg.inv(design.T @ design + precision)
        mean = cov @ (design.T @ (hogg.y[4:] / sigma) + precision @ [30, means[row, 0]])
        found, error = posterior[row, column], cov[1, 1] ** 0.5
        assert found.params["slope"] == pytest.approx(mean[1], abs=0.15 * error)
        assert found.stderr["slope"] == pytest.approx(error, rel=0.1)
