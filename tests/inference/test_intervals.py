import warnings

import lmfit
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import jaxfit
from jaxfit import models
from jaxfit.inference import bootstrap, profile
from tests import hogg

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")]
DOSES = np.r_[0, 0, np.geomspace(0.01, 100, 22)]
TRUTH = {"e0": 1, "einf": 0.1, "ec50": 1, "slope": 1.2}
X = np.linspace(0, 2, 20)
DESIGN = np.c_[np.ones(20), X]


def hill(dose, e0, einf, ec50, slope):
    return e0 + (einf - e0) * dose**slope / (dose**slope + ec50**slope)


def responses(curves, seed=0, **changes):
    mean = hill(DOSES, **TRUTH | changes)
    return np.random.default_rng(seed).normal(mean, 0.05, (curves, len(DOSES)))


def lmfit_profile(function, y, start):
    params = lmfit.create_params(**start)
    minimizer = lmfit.Minimizer(lambda p: function(DOSES, **p.valuesdict()) - y, params)
    found = lmfit.conf_interval(minimizer, minimizer.leastsq(), sigmas=[0.95])
    return {name: (limits[0][1], limits[-1][1]) for name, limits in found.items()}


def test_profile_agrees_with_lmfit():
    y = responses(3)
    result = jaxfit.fit(models.hill, DOSES, y)
    found = result.derive(ec90=lambda ec50, slope: ec50 * 9 ** (1 / slope)).interval(
        method="profile"
    )

    def by_ec90(dose, e0, einf, ec90, slope):
        return hill(dose, e0, einf, ec90 / 9 ** (1 / slope), slope)

    for curve in range(3):
        expected = lmfit_profile(hill, y[curve], TRUTH)
        start = {"e0": 1, "einf": 0.1, "ec90": 6, "slope": 1.2}
        expected["ec90"] = lmfit_profile(by_ec90, y[curve], start)["ec90"]
        for name, limits in expected.items():
            assert_allclose(np.array(found[name])[:, curve], limits, atol=5e-4 * np.ptp(limits))


def test_the_default_and_the_summary_are_the_profile():
    y = responses(1)[0]
    result, expected = jaxfit.fit(models.hill, DOSES, y), lmfit_profile(hill, y, TRUTH)["ec50"]
    assert_allclose(result.interval()["ec50"], expected, 1e-3)
    row = next(line for line in result.summary().splitlines() if line.startswith("ec50"))
    assert_allclose([float(cell) for cell in row.split()[-2:]], expected, 1e-3)


def test_the_default_covers_a_weak_binder():
    dose = np.array([0, 3, 10, 30, 100, 300, 1000, 3000, 30000.0])
    y = np.random.default_rng(1).normal(1 / (1 + dose / 10_000), 0.1, (1000, 9))
    result = jaxfit.fit(models.hill, dose, y)
    low, high = result.interval()["ec50"]
    assert ((low <= 10_000) & (high >= 10_000))[result.ok].mean() > 0.92


def test_without_the_points_the_default_is_walds_and_says_so_unless_that_is_exact():
    lean = jaxfit.fit(models.hill, DOSES, responses(1)[0]).without_data()
    with pytest.warns(jaxfit.FitWarning, match="Wald intervals.*needs the fitted points"):
        assert lean.interval() == lean.interval(method="wald")
    assert "These are Wald intervals" in lean.summary()

    line = stats.linregress(hogg.x, hogg.y)
    expected = stats.t.interval(0.95, 18, line.slope, line.stderr)
    with warnings.catch_warnings(action="error"):
        found = jaxfit.fit(models.line, hogg.x, hogg.y).without_data().interval()
    assert_allclose(found["slope"], expected)
    bounded = jaxfit.fit(models.line, hogg.x, hogg.y, bounds={"slope": (0.5, None)}).without_data()
    with pytest.warns(jaxfit.FitWarning, match="Wald intervals"):
        assert_allclose(bounded.interval()["slope"], [0.5, expected[1]])


def test_a_large_group_is_profiled_at_a_linear_cost(monkeypatch):
    curves, refitted = 40, []
    y = np.random.default_rng(0).normal(np.arange(curves)[:, None] + 2 * X, 0.3)
    # The bound is far away, so the profile is that of least squares with an intercept each.
    result = jaxfit.fit(models.line, X, y, 0.3, shared=["slope"], bounds={"slope": (0, None)})
    design = np.c_[np.kron(np.eye(curves), np.ones((20, 1))), np.tile(X, curves)]
    best = np.linalg.lstsq(design, y.ravel())[0]
    expected = np.array(
        stats.norm.interval(0.95, best, 0.3 * np.linalg.norm(np.linalg.pinv(design), axis=1))
    )

    def counting(job, solve=profile.solve):
        refitted.append(len(job.curves))
        return solve(job)

    monkeypatch.setattr(profile, "solve", counting)
    found = result.interval()
    assert_allclose(found["intercept"], expected[:, :-1], atol=1e-5)
    assert_allclose(np.array(found["slope"])[:, 0], expected[:, -1], atol=1e-5)
    assert sum(refitted) < 20 * curves


def test_profile_is_open_where_the_data_give_no_limit():
    y = responses(1, ec50=300)[0]  # it never levels off
    limits = jaxfit.fit(models.hill, DOSES, y).interval(method="profile")
    assert 10 < limits["ec50"][0] < 300 and limits["ec50"][1] == np.inf
    assert limits["einf"][0] == -np.inf and 0.1 < limits["einf"][1] < 1
    bounded = jaxfit.fit(models.hill, DOSES, y, bounds={"einf": (0, 1)}).interval(method="profile")
    assert bounded["einf"][0] == 0 and 300 < bounded["ec50"][1] < np.inf


def test_profile_of_a_weak_response_holds_all_that_a_dense_grid_allows():
    y = responses(40, einf=0.88)
    bounds = {"ec50": (0.01, 100), "slope": (0.3, 10)}
    result = jaxfit.fit(models.hill, DOSES, y, bounds=bounds)
    ec50, slope = np.meshgrid(*(np.geomspace(*pair, 60) for pair in bounds.values()))
    share = hill(DOSES, 0, 1, ec50.reshape(-1, 1), slope.reshape(-1, 1))
    # At each node the model is a straight line in the share, and e0 is its intercept.
    mean, centred = share.mean(1), share - share.mean(1, keepdims=True)
    squares = (centred**2).sum(1)
    rise = y @ centred.T / squares
    cost = 24 * y.var(1, keepdims=True) - rise**2 * squares
    spare = result.chi2[:, None] * (1 + stats.t.ppf(0.975, 20) ** 2 / 20) - cost
    half = np.sqrt(np.where(spare > 0, spare, np.nan) * (1 / 24 + mean**2 / squares))
    e0 = y.mean(1, keepdims=True) - rise * mean
    expected = np.nanmin(e0 - half, 1), np.nanmax(e0 + half, 1)
    assert_allclose(result.interval(method="profile")["e0"], expected, atol=1e-3)


def test_poisson_profile_follows_the_likelihood():
    y = np.random.default_rng(1).poisson(np.exp(X - 1))

    def rise(slope):  # the intercept has a closed form
        shape = np.exp(slope * X)
        return -2 * stats.poisson.logpmf(y, shape * y.sum() / shape.sum()).sum()

    best = optimize.minimize_scalar(rise)
    expected = [
        optimize.brentq(lambda b: rise(b) - best.fun - stats.chi2.ppf(0.9, 1), best.x, far)
        for far in (-9, 9)
    ]
    result = jaxfit.fit_linear(DESIGN, y, family="poisson", offset=0 * X, p0=[0, 1])
    assert_allclose(result.interval(0.9, "profile")["c1"], expected, atol=1e-4)


def test_wald_is_on_the_log_scale_for_a_concentration():
    y = responses(1, einf=0.85)[0]
    best, cov = optimize.curve_fit(
        lambda x, e0, einf, u, slope: hill(x, e0, einf, np.exp(u), slope), DOSES, y, [1, 0.8, 0, 1]
    )
    expected = np.exp(stats.t.interval(0.95, 20, best[2], np.sqrt(cov[2, 2])))
    assert_allclose(
        jaxfit.fit(models.hill, DOSES, y).interval(method="wald")["ec50"], expected, 1e-3
    )


def test_wald_stops_at_zero_for_a_hill_slope():
    result = jaxfit.fit(models.hill, DOSES, responses(50, einf=0.9))
    limits = stats.t.interval(0.95, 20, result.params["slope"], result.stderr["slope"])
    ok = result.ok
    assert (limits[0][ok] < 0).any() and (limits[0][ok] > 0).any()
    assert_allclose(
        np.array(result.interval(method="wald")["slope"])[:, ok], np.maximum(limits, 0)[:, ok]
    )


def test_bootstrap_of_a_line_is_students_t_and_seeded():
    x, y = hogg.x[4:10], hogg.y[4:10]
    result, line = jaxfit.fit(models.line, x, y), stats.linregress(x, y)
    found = result.interval(method="bootstrap", samples=40_000)["slope"]
    assert_allclose(
        found, stats.t.interval(0.95, 4, line.slope, line.stderr), atol=0.12 * line.stderr
    )
    first, same, other = (result.interval(method="bootstrap", seed=seed) for seed in (1, 1, 2))
    assert first == same != other


def test_an_estimate_on_a_bound_still_has_an_interval():
    y = np.random.default_rng(2).normal(2 * X, 0.3, (400, 20))
    result = jaxfit.fit(models.line, X, y, bounds={"slope": (None, 2.02)})
    assert result.at_bound["slope"].mean() > 0.3
    for method in None, "wald", "profile", "bootstrap":
        low, high = result.interval(method=method)["slope"]
        assert (high <= 2.02).all() and (low < result.params["slope"]).all()
        assert ((low <= 2) & (high >= 2)).mean() > 0.92


def test_blocks_change_nothing_but_the_draws(monkeypatch):
    result = jaxfit.fit(models.hill, DOSES, responses(6).reshape(2, 3, -1))
    whole = {method: result.interval(method=method) for method in ("profile", "bootstrap")}
    monkeypatch.setattr(profile, "_BLOCK", 400)
    monkeypatch.setattr(bootstrap, "_BLOCK", 5000)
    assert_array_equal(result.interval(method="profile")["ec50"], whole["profile"]["ec50"])
    assert_allclose(result.interval(method="bootstrap")["ec50"], whole["bootstrap"]["ec50"], 0.08)


def noisy(case, random, shape):
    """A fit of simulated curves, its true parameters, the true means, and new points."""
    if case == "hill":
        mean, (y, new) = hill(DOSES, **TRUTH), (responses(shape[0], seed) for seed in (3, 4))
        return jaxfit.fit(models.hill, DOSES, y), TRUTH, mean, new
    if case == "poisson":
        mean = np.exp(3 + X)
        y, new = random.poisson(mean, (2, *shape))
        fit = jaxfit.fit_linear(DESIGN, y, family="poisson", offset=0 * X, p0=[3, 1])
        return fit, {"c0": 3, "c1": 1}, mean, new
    x, mean, truth = X, 1 + 2 * X, {"intercept": 1, "slope": 2}
    y, new = random.normal(mean, 0.3, (2, *shape))
    options = {"loss": "huber"} if case == "huber" else {"sigma": 0.3, "x_sigma": 0.1}
    if case == "x_sigma":
        x, options["p0"] = random.normal(X, 0.1, shape), truth
    return jaxfit.fit(models.line, x, y, **options), truth, mean, new


@pytest.mark.parametrize("case", ["hill", "poisson", "huber", "x_sigma"])
def test_coverage(case):
    result, truth, mean, new = noisy(case, np.random.default_rng(5), (1000, 20))
    x = {"hill": DOSES, "poisson": None}.get(case, X)
    pairs = [(result.band(x, 0.9), mean), (result.band(x, 0.9, "prediction"), new)]
    for method, options in ("wald", {}), ("profile", {}), ("bootstrap", {"samples": 39}):
        limits = result.interval(0.9, method, **options)
        pairs += [(limits[name], value) for name, value in truth.items()]
    shares = [np.mean((low <= value) & (value <= high)) for (low, high), value in pairs]
    assert_allclose(shares, 0.9, atol=0.033)  # 3.5 standard errors


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.interval(95), "between 0 and 1"),
        (lambda r: r.interval(method="profil"), "Did you mean 'profile'"),
        (lambda r: r.interval(seed=1), 'without method="bootstrap"'),
        (lambda r: r.interval(0.99, "bootstrap", samples=50), "samples=199 or more"),
        (lambda r: r.without_data().interval(method="profile"), "needs the fitted points"),
        (lambda r: r.band(1, kind="predict"), "Did you mean 'prediction'"),
        (lambda r: r.band(1, sigma=1), 'need kind="prediction"'),
        (lambda r: r.band(1, kind="prediction", trials=5), 'without family="binomial"'),
        (lambda r: r.band([1, 2], kind="prediction", sigma=[1, 2, 3]), "sigma has shape"),
        (lambda r: r.band(1, kind="prediction", sigma=-1), "must not be negative"),
    ],
)
def test_faults_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(jaxfit.fit(models.line, hogg.x, hogg.y))
