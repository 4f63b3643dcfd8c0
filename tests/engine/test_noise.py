"""Families, robust losses, correlated errors, errors in x and intrinsic scatter."""

import jax.numpy as jnp
import numpy as np
import odrpack
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxfit
from jaxfit import Status, models
from tests import hogg
from tests.engine.common import decay, decays, numpy_decay, scipy_fit, values

pytestmark = pytest.mark.slow

X = np.linspace(-1, 1, 20)
DESIGN = np.column_stack([X**0, X])
LINKS = sm.families.links


def test_dobson(reference_data):
    table = pd.read_csv(reference_data / "small/dobson.csv")
    design = pd.get_dummies(table[["outcome", "treatment"]].astype(str), drop_first=True)
    result = jaxfit.fit_linear(sm.add_constant(design), table.counts, family="poisson")
    assert_allclose([result.chi2, result.aic], [5.1291, 56.76132], atol=5e-5)
    assert_allclose([result.params["const"], result.stderr["const"]], [3.045, 0.1709], atol=5e-4)


def test_budworm(reference_data):
    table = pd.read_csv(reference_data / "small/budworm.csv")
    male = table.sex == "M"
    design = np.column_stack([np.ones(12), male, table.ldose, male * table.ldose])
    result = jaxfit.fit_linear(design, table.numdead, family="binomial", trials=table.total)
    assert_allclose(values(result.params), [-2.9935, 0.1750, 0.9060, 0.3529], atol=5e-5)
    assert_allclose(result.chi2, 4.9937, atol=5e-5)


def test_clotting(reference_data):
    table = pd.read_csv(reference_data / "small/clotting.csv")
    result = jaxfit.fit_linear(sm.add_constant(np.log(table.u)), table.lot1, family="gamma")
    assert_allclose(values(result.params), [-0.0165544, 0.0153431], atol=5e-8)
    assert_allclose(values(result.stderr), [0.0009275, 0.0004150], atol=1e-7)


@pytest.mark.filterwarnings("ignore:The .* link function")
@pytest.mark.parametrize(
    ("family", "link", "reference"),
    [
        ("poisson", None, sm.families.Poisson()),
        ("poisson", "identity", sm.families.Poisson(LINKS.Identity())),
        ("binomial", "probit", sm.families.Binomial(LINKS.Probit())),
        ("gamma", "log", sm.families.Gamma(LINKS.Log())),
    ],
)
def test_glms_agree_with_statsmodels(family, link, reference):
    random = np.random.default_rng(1)
    offset, trials = random.uniform(0, 0.3, 20), random.integers(5, 30, 20)
    y = {
        "poisson": random.poisson(9 + 7 * X),
        "binomial": random.binomial(trials, stats.norm.cdf(X)),
        "gamma": random.gamma(5, np.exp(X)),
    }[family]
    counted = {"trials": trials} if family == "binomial" else {}
    result = jaxfit.fit_linear(
        DESIGN, y, family=family, link=link, offset=offset, tol=1e-9, **counted
    )
    response = np.column_stack([y, trials - y]) if counted else y
    expected = sm.GLM(response, DESIGN, reference, offset=offset).fit(tol=1e-14)
    assert result.ok
    assert_allclose(values(result.params), expected.params, rtol=1e-6)
    assert_allclose(result.cov, expected.cov_params(), rtol=1e-6, atol=1e-14)
    assert_allclose(result.predict(DESIGN, offset), expected.fittedvalues, rtol=1e-6)
    assert_allclose(
        [result.chi2, result.aic, result.bic], [expected.deviance, expected.aic, expected.bic_llf]
    )


def test_an_all_zero_group_and_a_negative_count_are_flagged(quiet):
    design = np.column_stack([X**0, X > 0])
    counts = np.array(
        [np.where(X > 0, 0, 4), np.where(X > 0, -1, 4), 0 * X, np.where(X > 0.9, 0, 4)]
    )
    result = jaxfit.fit_linear(design, counts, family="poisson", offset=0.0)
    assert list(result.ok) == [False, False, False, True]
    assert list(result.status[:2]) == [Status.UNDETERMINED, Status.BAD_DATA]
    assert_allclose(result.stderr["c0"][0], 40**-0.5)
    assert result.stderr["c1"][0] == np.inf


def test_separation_is_flagged(quiet):
    overlapping = (X > 0) ^ (abs(X) < 0.1)
    result = jaxfit.fit_linear(DESIGN, [X > 0, overlapping], family="binomial")
    assert list(result.ok) == [False, True]
    expected = sm.Logit(overlapping, DESIGN).fit(disp=0)
    assert_allclose(values(result.params)[1], expected.params, atol=1e-4)


def test_poisson_counts_of_a_faint_peak_need_no_start():
    x = np.linspace(-6, 6, 24)
    counts = np.random.default_rng(2).poisson(0.5 + 30 * np.exp(-0.5 * x**2), (50, 24))
    result = jaxfit.fit(models.gaussian, x, counts, family="poisson")

    def cost(p, y):
        return -stats.poisson.logpmf(y, p[3] + p[0] * np.exp(-0.5 * ((x - p[1]) / p[2]) ** 2)).sum()

    assert result.ok.all()
    for y, found in zip(counts[:5], values(result.params), strict=False):
        best = optimize.minimize(cost, [30, 0, 1, 0.5], (y,), "Nelder-Mead", tol=1e-9)
        assert cost(found, y) <= best.fun + 1e-7


def deviance(y, mean):
    return 2 * special.kl_div(y, mean).sum(-1)


def constrained_minimum(cost, start, inside, **options):
    """SLSQP's lowest cost among the parameters at which ``inside`` is nowhere negative."""
    constraint = {"type": "ineq", "fun": inside}
    found = optimize.minimize(cost, start, constraints=constraint, tol=1e-12, **options)
    assert inside(found.x).min() > -1e-8
    return found.fun


@pytest.mark.parametrize("top", [365, 3650])
def test_a_poisson_glm_reaches_its_minimum_across_hundreds_of_e_folds(top):
    random = np.random.default_rng(0)
    offsets = random.uniform(0, top, (30, 20))
    counts = random.poisson(offsets / top * np.exp(2 + X))
    result = jaxfit.fit_linear(DESIGN, counts, family="poisson", offset=offsets)
    assert result.ok.all()
    for y, offset, found, chi2 in zip(
        counts, offsets, result.params["c1"], result.chi2, strict=True
    ):
        slope = optimize.brentq(
            lambda b, y=y, o=offset: y @ X / y.sum() - special.softmax(o + b * X) @ X, -1e5, 1e5
        )
        eta = np.log(y.sum()) + special.log_softmax(offset + slope * X)
        assert_allclose([found, chi2], [slope, 2 * (special.xlogy(y, y) - y * eta).sum()], 1e-6)


def test_a_gamma_glm_is_the_same_in_any_units():
    y = np.random.default_rng(0).gamma(5, np.exp(X))
    units = np.array([[1], [1e-20], [1e20]])
    result = jaxfit.fit_linear(DESIGN, units * y, family="gamma", link="log", offset=0.0)
    expected = sm.GLM(y, DESIGN, sm.families.Gamma(LINKS.Log())).fit(tol=1e-14)
    assert result.ok.all()
    assert_allclose(result.params["c1"], expected.params[1], atol=1e-5)


def test_a_peak_on_no_background_has_its_baseline_at_a_bound():
    x = np.linspace(-6, 6, 24)

    def peak(x, amplitude, center, width, baseline, exp=jnp.exp):
        return baseline + amplitude * exp(-0.5 * ((x - center) / width) ** 2)

    def mean(p):
        return peak(x, *p, np.exp)

    counts = np.random.default_rng(1).poisson(mean([20, 0, 1, 0]), (100, 24))
    built_in = jaxfit.fit(models.gaussian, x, counts, family="poisson")
    own = jaxfit.fit(peak, x, counts, family="poisson")
    assert (built_in.params["baseline"] >= 0).all()
    for result in built_in, own:
        assert result.ok.all()
        assert (result.predict(x) >= 0).all()
        assert result.at_bound["baseline"].mean() > 0.8
        assert not result.at_bound["amplitude"].any()
        # A dozen empty channels allow a background of about a twenty-fourth of a count.
        assert 0.02 < np.median(result.stderr["baseline"]) < 0.06
    for result, lowest in (built_in, 0), (own, None):
        for y, found in zip(counts[:5], result.chi2, strict=False):
            best = constrained_minimum(
                lambda p, y=y: deviance(y, np.maximum(mean(p), 1e-300)),
                [20, 0, 1, 0.1],
                mean,
                bounds=[(None, None)] * 3 + [(lowest, None)],
            )
            assert_allclose(found, best, atol=1e-5)


def test_an_identity_link_stops_at_either_edge():
    random = np.random.default_rng(2)
    counts = random.poisson(10 * np.maximum(X + 0.5, 0), (20, 20))
    result = jaxfit.fit_linear(DESIGN, counts, family="poisson", link="identity", offset=0.0)
    # With the mean at X = -1 held at zero, the rest is a Poisson rate.
    rate = counts.sum(1) / (X + 1).sum()
    assert result.ok.all()
    assert result.at_bound["c0"].all()
    assert_allclose(values(result.params), np.c_[rate, rate], rtol=1e-6)

    dead = random.binomial(10, np.clip(0.5 + 0.6 * X, 0, 1), (20, 20))
    result = jaxfit.fit_linear(DESIGN, dead, family="binomial", link="identity", trials=10)
    assert result.ok.all()
    assert (abs(result.predict(DESIGN) - 0.5) <= 0.5).all()
    for y, found in zip(dead[:5], result.chi2, strict=False):

        def cost(p, y=y):
            chance = np.clip(DESIGN @ p, 1e-15, 1 - 1e-15)
            return deviance(y, 10 * chance) + deviance(10 - y, 10 * (1 - chance))

        best = constrained_minimum(cost, [0.5, 0.3], lambda p: np.r_[DESIGN @ p, 1 - DESIGN @ p])
        assert_allclose(found, best, atol=1e-5)


def test_a_mean_that_only_nears_the_edge_is_not_at_a_bound(quiet):
    counts = [4 * (X < 0), 0 * X]
    result = jaxfit.fit(lambda x, a, b: jnp.exp(a + b * (x > 0)), X, counts, family="poisson")
    assert list(result.status) == [Status.UNDETERMINED] * 2
    assert not result.at_bound["b"].any()


def test_binomial_plateaus_are_chances(reference_data):
    table = pd.read_csv(reference_data / "small/selenium.csv").query("type == 1")
    dose, dead, total = (table[name].to_numpy(float) for name in ("conc", "dead", "total"))
    result = jaxfit.fit(models.hill, dose, dead, family="binomial", trials=total)

    def cost(p):
        chance = p[0] + (p[1] - p[0]) * dose ** p[3] / (dose ** p[3] + np.exp(p[2] * p[3]))
        return deviance(dead, total * chance) + deviance(total - dead, total * (1 - chance))

    bounds = [(1e-6, 1), (0, 1), (None, None), (0.1, None)]
    best = optimize.minimize(cost, [0.05, 0.9, 5.5, 1.5], bounds=bounds, tol=1e-14)
    assert (result.params["einf"], result.at_bound["einf"], best.x[1]) == (1, True, 1)
    assert_allclose(result.chi2, best.fun, rtol=1e-6)


def test_shares_are_not_taken_for_counts():
    dead = np.random.default_rng(0).binomial(20, special.expit(3 * X))
    with pytest.raises(ValueError, match=r"shares.*y \* trials"):
        jaxfit.fit_linear(DESIGN, [dead / 20, X > 0], family="binomial", trials=20)
    expected_counts = 20 * special.expit(5 * X)
    with pytest.warns(jaxfit.FitWarning, match="Curve 1 has shares"):
        result = jaxfit.fit_linear(
            DESIGN, [dead, dead / 20, expected_counts], family="binomial", trials=20
        )
    assert list(result.status) == [Status.CONVERGED, Status.BAD_DATA, Status.CONVERGED]
    assert_allclose(result.params["c1"][2], 5, rtol=1e-5)


@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy", "arctan"])
def test_losses_agree_with_scipy(loss):
    x, y, sigma = (array[0] for array in decays(1))
    y[[3, 11]] += 4
    result = jaxfit.fit(decay, x, y, sigma, p0=[17, 0.6], loss=loss, loss_scale=2, tol=1e-8)
    expected = scipy_fit(numpy_decay, x, y, sigma, [17, 0.6], loss=loss, f_scale=2)
    assert result.ok
    assert_allclose(values(result.params), expected.x, rtol=1e-6)


def test_the_default_scale_comes_from_the_residuals_and_errors_are_sandwiches():
    expected = sm.RLM(hogg.y, sm.add_constant(hogg.x)).fit(conv="coefs", tol=1e-12, maxiter=500)
    units = np.array([1, 1e-15, 1e15])[:, None]
    result = jaxfit.fit(models.line, hogg.x, units * hogg.y, loss="huber")
    assert_allclose(values(result.params), units * expected.params, rtol=1e-4)

    design, limit = expected.model.exog, 1.345 * expected.scale
    bread = np.linalg.inv(design.T @ (design * (abs(expected.resid) < limit)[:, None]))
    pull, inside = np.clip(expected.resid, -limit, limit), abs(expected.resid) < limit
    weighted = design * np.where(inside, 1, 0.2 * pull / expected.resid)[:, None] ** 0.5
    leverage = np.diag(weighted @ np.linalg.pinv(weighted))
    meat = design.T * (pull**2 + 2 * leverage * (pull @ pull) / 18) @ design
    assert_allclose(result.cov[0], bread @ meat @ bread, rtol=1e-3)
    assert_allclose(result.p_flat, result.p_flat[0], rtol=1e-4)


def test_a_full_covariance_agrees_with_gls():
    cov = 0.6 ** abs(np.subtract.outer(range(20), range(20))) * np.outer(2 + X, 2 + X)
    y = np.random.default_rng(3).multivariate_normal(1 + 2 * X, cov, 2)
    y[1, 5] = np.nan
    result = jaxfit.fit_linear(DESIGN, y, y_cov=cov, absolute_sigma=False)
    for curve, keep in enumerate(np.isfinite(y)):
        expected = sm.GLS(y[curve, keep], DESIGN[keep], cov[np.ix_(keep, keep)]).fit()
        assert_allclose(values(result.params)[curve], expected.params, rtol=1e-9)
        assert_allclose(result.cov[curve], expected.cov_params(), rtol=1e-9)
        assert_allclose(
            [result.aic[curve], result.p_flat[curve]], [expected.aic, expected.f_pvalue]
        )
    many = jaxfit.fit_linear(DESIGN, np.tile(y, (10_000, 1)), y_cov=cov, absolute_sigma=False)
    assert_allclose(many.cov[-2:], result.cov)  # batched LAPACK calls would deadlock
    with pytest.warns(jaxfit.FitWarning, match="not positive definite"):
        assert list(jaxfit.fit_linear(DESIGN, y, y_cov=[cov, -cov]).ok) == [True, False]


@pytest.mark.parametrize(("dtype", "jitter"), [("float64", 1e-12), ("float32", 1e-4)])
def test_a_singular_covariance_is_refused_and_an_ill_conditioned_one_is_not(dtype, jitter, quiet):
    random = np.random.default_rng(0)
    sample = np.array([np.cov(each) for each in random.normal(size=(100, 20, 20))])  # of rank 19
    smooth = np.exp(-0.5 * np.subtract.outer(X, X) ** 2) + jitter * np.eye(20)
    units = 10 ** random.uniform(-4, 4, (100, 20, 1))
    rescale, y = units * units.mT, random.normal(size=(100, 20))
    for singular in sample, sample * rescale, sample.astype(np.float32).astype(float):
        result = jaxfit.fit_linear(DESIGN, y, y_cov=singular, dtype=dtype)
        assert (result.status == Status.BAD_DATA).all()
    result = jaxfit.fit_linear(DESIGN, y, y_cov=smooth * rescale, dtype=dtype)
    assert (result.status != Status.BAD_DATA).all()
    result = jaxfit.fit_linear(DESIGN, 1 + 2 * X, y_cov=smooth, dtype=dtype)
    assert result.ok
    assert_allclose(result.cov, np.linalg.inv(DESIGN.T @ np.linalg.solve(smooth, DESIGN)), 0, 1e-3)


def blurred_lines(count):
    """x, y, sigma, x_sigma and xy_corr of eight points, with errors as large as the range of x."""
    random, shape = np.random.default_rng(3), (count, 8)
    true = random.uniform(0, 3, shape)
    x_sigma, sigma = random.uniform(0.2, 1.5, shape), random.uniform(0.05, 1.5, shape)
    correlation = random.uniform(-0.9, 0.9, shape)
    return (
        random.normal(true, x_sigma),
        random.normal(1 + 3 * true, sigma),
        sigma,
        x_sigma,
        correlation,
    )


def scan_of_slopes(x, y, sigma, x_sigma, correlation, scatter=0.0):
    """One curve's Σ r²/V and Σ ln V at slopes all round the circle, with the best intercepts."""
    slope = np.tan(np.linspace(-np.pi / 2, np.pi / 2, 1002)[1:-1])[:, None]
    variance = sigma**2 + scatter**2 + slope * x_sigma * (slope * x_sigma - 2 * correlation * sigma)
    miss = y - slope * x
    miss -= np.average(miss, -1, 1 / variance, keepdims=True)
    return (miss**2 / variance).sum(-1), np.log(variance).sum(-1)


@pytest.mark.parametrize(
    ("model", "epoch"),
    [(models.line, 0), (models.line, 2459000), (lambda x, slope, root: slope * (x - root), 0)],
)
def test_a_line_with_large_errors_in_x_has_the_least_cost_of_any_slope(model, epoch):
    x, y, sigma, x_sigma, correlation = data = blurred_lines(200)
    result = jaxfit.fit(model, x + epoch, y, sigma, x_sigma=x_sigma, xy_corr=correlation)
    least = [scan_of_slopes(*curve)[0].min() for curve in zip(*data, strict=True)]
    assert result.ok.all()
    assert (result.chi2 < np.add(least, 1e-4)).all()


def test_so_has_a_line_with_scatter():
    x, y, sigma, x_sigma, correlation = data = blurred_lines(60)
    y[::2, 0] += 15
    result = jaxfit.fit(
        models.line, x, y, sigma, x_sigma=x_sigma, xy_corr=correlation, scatter=True
    )
    for curve, aic in zip(zip(*data, strict=True), result.aic, strict=True):
        least = min(sum(scan_of_slopes(*curve, s)).min() for s in (0, *np.geomspace(0.3, 15, 12)))
        assert aic - 6 - 8 * np.log(2 * np.pi) < least + 1e-4


def test_each_point_finds_the_nearest_branch_of_a_parabola(quiet):
    random, shape = np.random.default_rng(5), (20, 14)
    true = random.uniform(0, 3, shape)
    x_sigma, sigma = random.uniform(0.2, 0.9, shape), random.uniform(0.03, 0.3, shape)
    x, y = random.normal(true, x_sigma), random.normal(2 - 3 * true + true**2, sigma)
    result = jaxfit.fit(models.polynomial(2), x, y, sigma, x_sigma=x_sigma)
    shift, polynomial = np.linspace(-6, 6, 60_001)[:, None], np.polynomial.polynomial
    for i, found in enumerate(values(result.params)):
        height = (y[i] - polynomial.polyval(x[i] + shift * x_sigma[i], found)) / sigma[i]
        assert_allclose(result.chi2[i], (shift**2 + height**2).min(0).sum(), atol=0.01)
        # ODRPACK is told where each point truly lies.
        rival = odrpack.odr_fit(
            polynomial.polyval,
            *(x[i], y[i], np.array([2.0, -3, 1])),
            weight_x=x_sigma[i] ** -2,
            weight_y=sigma[i] ** -2,
            delta0=true[i] - x[i],
        )
        assert result.chi2[i] < rival.sum_square + 1e-4


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, (35.947, 2.20053)), ({"scatter": True, "fixed": {"scatter": 0}}, (39.686, 2.17647))],
)
def test_hoggs_table_with_errors_in_x_and_y(options, expected):
    errors = {"x_sigma": hogg.sigma_x[4:], "xy_corr": hogg.rho_xy[4:]}
    result = jaxfit.fit(models.line, hogg.x[4:], hogg.y[4:], hogg.sigma_y[4:], **errors, **options)
    assert result.ok
    assert_allclose(values(result.params)[:2], expected, rtol=2e-5)


def test_errors_in_x_agree_with_odrpack():
    x, y, sigma = (array[0] for array in decays(1))
    x = x + 0.1 * np.random.default_rng(4).normal(size=20)
    result = jaxfit.fit(decay, x, y, sigma, x_sigma=0.1, p0=[10, 0.5], tol=1e-8)
    expected = odrpack.odr_fit(
        lambda x, p: numpy_decay(x, *p),
        *(x, y, np.array([10, 0.5])),
        weight_x=100.0,
        weight_y=sigma**-2,
        diff_scheme="central",
        sstol=1e-15,
        partol=1e-15,
    )
    assert result.ok
    assert_allclose(values(result.params), expected.beta, rtol=1e-6)
    assert_allclose(result.cov, expected.cov_beta, rtol=1e-4)
    assert_allclose(result.chi2, expected.sum_square, rtol=1e-8)


def test_scatter_is_the_maximum_likelihood_and_may_be_zero():
    inflated = hogg.sigma_y * np.array([[1], [20]])
    result = jaxfit.fit(models.line, hogg.x, [hogg.y, hogg.y], inflated, scatter=True)

    def cost(p):
        return -stats.norm.logpdf(hogg.y, p[0] + p[1] * hogg.x, np.hypot(hogg.sigma_y, p[2])).sum()

    best = optimize.minimize(cost, [200, 1, 50], method="Nelder-Mead", tol=1e-10)
    assert result.ok.all()
    assert_allclose(values(result.params)[0], best.x, rtol=1e-4)
    assert_allclose(result.aic[0], 2 * best.fun + 6)
    variance = hogg.sigma_y**2 + best.x[2] ** 2
    assert_allclose(
        result.stderr["scatter"][0], (2 * best.x[2] ** 2 / variance**2).sum() ** -0.5, 1e-4
    )
    assert result.params["scatter"][1] == 0
    assert list(result.at_bound["scatter"]) == [False, True]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"family": "poisson", "sigma": 1.0}, "family.*sigma"),
        ({"loss": "huber", "clip": 3}, "loss.*clip"),
        ({"y_cov": np.eye(20), "sigma": 1.0}, "y_cov.*sigma"),
        ({"x_sigma": 1.0}, "x_sigma.*sigma"),
        ({"xy_corr": 0.5, "sigma": 1.0}, "xy_corr.*x_sigma"),
        ({"loss_scale": 2}, "loss_scale.*loss"),
        ({"trials": 5}, "trials.*binomial"),
        ({"link": "log"}, "link.*fit_linear"),
        ({"family": "poison"}, "Did you mean 'poisson'"),
        ({"scatter": True, "sigma": 1.0, "absolute_sigma": False}, "scatter.*absolute_sigma"),
        ({"y_cov": np.triu(np.ones((20, 20)))}, "symmetric"),
    ],
)
def test_what_cannot_be_combined_is_refused_by_name(options, named):
    with pytest.raises(ValueError, match=named):
        jaxfit.fit(lambda x, a: a * jnp.exp(x), X, X**2, **options)


@pytest.mark.parametrize("fill", [1e16, 9.97e36])
def test_a_fill_value_does_not_swell_the_scale_of_a_loss(fill):
    x = np.arange(20.0)
    y = np.random.default_rng(0).normal(1 + 2 * x, 0.1, (20, 20))
    y[:, 5] += 30
    y[:, 15] = fill
    result = jaxfit.fit(models.line, x, y, loss="huber")
    assert result.ok.all()
    assert_allclose(result.params["slope"], 2, atol=0.03)
