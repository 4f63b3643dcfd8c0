"""Hits, ROUT, effective doses, areas and unknowns, against SciPy and published answers."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import jaxfit
from jaxfit import Clip, models

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")]
DOSE = np.geomspace(0.01, 100, 16)


def hill(dose, e0, einf, ec50, slope):
    return e0 + (einf - e0) / (1 + (ec50 / dose) ** slope)


def test_hits_hold_the_false_discovery_rate():
    random = np.random.default_rng(0)
    einf = np.r_[np.full(150, 0.6), np.full(50, 1.4), np.ones(1800)]
    y = random.normal(hill(DOSE, 1, einf[:, None], 1, 1), 0.1)
    y[-1] = np.nan
    result = jaxfit.fit(models.hill, DOSE, y)
    hits = result.without_data().hits(0.1)
    assert_allclose(hits.q_flat[:-1], stats.false_discovery_control(result.p_flat[:-1]))
    assert_allclose(hits.effect, np.diff(result.predict(DOSE[[0, -1]]))[:, 0], atol=1e-9)
    called = hits.call.isin(["up", "down"])
    assert called[200:].sum() <= 0.1 * called.sum()
    assert (hits.call[:150] == "down").mean() > 0.9 < (hits.call[150:200] == "up").mean()
    assert hits.call.iloc[-1] == "unclear"
    assert set(result.hits(0.1, min_effect=5).call[:-1]) == {"flat"}
    with pytest.raises(ValueError, match="between 0 and 1"):
        result.hits(5)


def test_kinobeads_agree_with_curvecurator(reference_data):
    table = pd.read_csv(reference_data / "kinobeads.tsv", sep="\t")
    raw, dose = table.filter(like="Raw").to_numpy(), [0, 3, 10, 30, 100, 300, 1e3, 3e3, 3e4]
    calls = jaxfit.fit(models.hill, dose, raw / raw[:, :1]).hits(0.1).call
    assert (calls[table["Curve Regulation"] == "down"] == "down").mean() >= 0.9
    assert (calls[table["Curve Regulation"] == "not"] != "flat").mean() <= 0.05


def rout_by_hand(x, y, fdr):
    """The steps of Motulsky and Brown (2006), for a line."""
    n, params = len(x), np.polyfit(x, y, 1)
    for _ in range(60):
        residual = y - np.polyval(params, x)
        rsdr = np.percentile(abs(residual), 68.27) * n / (n - 2)
        params = np.polyfit(x, y, 1, w=(1 + (residual / rsdr) ** 2) ** -0.5)
    order = np.argsort(abs(residual))
    for i in range(int(0.7 * n), n + 1):
        if 2 * stats.t.sf(abs(residual[order[i - 1]]) / rsdr, n - 2) < fdr * (n - i + 1) / n:
            return ~np.isin(np.arange(n), order[i - 1 :])
    return np.ones(n, bool)


def test_rout_is_the_published_method():
    x = np.linspace(0, 1, 16)
    y = x + np.random.default_rng(0).standard_t(2, (60, 16))
    result = jaxfit.fit(models.line, x, y, clip=Clip(fdr=0.05))
    kept = np.array([rout_by_hand(x, row, 0.05) for row in y])
    assert 15 < (~kept).sum() < 100
    assert_array_equal(result.used, kept)
    assert_array_equal([result.n_clipped, result.dof], [(~kept).sum(1), kept.sum(1) - 2])
    slopes = [np.polyfit(x[keep], row[keep], 1)[0] for row, keep in zip(y, kept, strict=True)]
    assert_allclose(result.params["slope"], slopes)
    assert_array_equal(type(result).concatenate([result[:9], result[9:]]).used.values, kept.ravel())
    exact = np.where(x == x[3], 5, 2 * x)
    assert list(np.flatnonzero(~jaxfit.fit(models.line, x, exact, clip=Clip(fdr=0.05)).used)) == [3]


def test_rout_finds_outliers_in_short_curves_and_spares_clean_ones():
    random = np.random.default_rng(1)
    y = random.normal(hill(DOSE, 1, 0, 1, 1.2), 0.04, (1000, 16))
    rows, at = np.arange(500), random.integers(16, size=500)
    y[rows, at] += random.choice([-0.4, 0.4], 500)
    result = jaxfit.fit(models.hill, DOSE, y, clip=Clip(fdr=0.01))
    assert result.used[rows, at].mean() <= 0.05
    assert (result.n_clipped[500:] > 0).mean() <= 0.06


def test_effective_doses_of_ryegrass(reference_data):
    """Inderjit et al. 2002, as drc gives them."""
    table = pd.read_csv(reference_data / "small" / "ryegrass.csv")
    result = jaxfit.fit(models.hill, table.conc, table.rootl)
    found = result.derive("ec10", "ec50", "ec90", "pec50").params
    expected = [1.4637, 6.3886, -np.log10(3.05796)]
    assert_allclose([found[name] for name in ("ec10", "ec90", "pec50")], expected, 1e-4)
    with pytest.raises(ValueError, match="between 0 and 100"):
        result.derive("ec100")


@pytest.mark.parametrize(("einf", "slope"), [(1, 1), (0, 60)], ids=["flat", "a step"])
def test_an_area_has_an_honest_error_where_the_parameters_have_none(einf, slope):
    random = np.random.default_rng(0)
    ec50 = 10 ** random.uniform(-1, 1, (1000, 1))
    y = random.normal(hill(DOSE, 1, einf, ec50, slope), 0.05)
    result = jaxfit.fit(models.hill, DOSE, y).derive("auc")
    truth = hill(np.geomspace(0.01, 100, 4000), 1, einf, ec50, slope).mean(1)
    loose = ~result.ok
    error = result.stderr["auc"][loose]
    assert loose.mean() > 0.3
    assert error.max() < 0.04
    assert 0.6 < np.std((result.params["auc"] - truth)[loose] / error) < 1.5


def test_unknowns_are_read_off_a_curve():
    y = np.random.default_rng(0).normal(hill(DOSE, 0, 2, 3, 1), 0.03, (2, 16))
    result = jaxfit.fit(models.hill, DOSE, y)
    params, cov = optimize.curve_fit(hill, DOSE, y[1], [0, 2, 3, 1], xtol=1e-13, ftol=1e-13)

    def inverse(p, reading=1.5):
        return p[2] * ((reading - p[0]) / (p[1] - reading)) ** (1 / p[3])

    gradient = optimize.approx_fprime(params, inverse)
    x, error = result.invert([1.5, 3, np.nan])
    assert_allclose([x[1, 0], error[1, 0] ** 2], [inverse(params), gradient @ cov @ gradient], 1e-4)
    assert np.isnan([x[:, 1:], error[:, 1:]]).all()
    by_reading = (inverse(params, 1.5 + 1e-7) - inverse(params)) / 1e-7
    added = by_reading**2 * result.chi2[1] / 12 / 3
    wider = result[1].invert(1.5, kind="prediction", replicates=3).stderr
    assert_allclose(wider**2, error[1, 0] ** 2 + added, 1e-4)


def test_a_value_that_is_taken_twice_is_ambiguous():
    x = np.linspace(-2, 2, 16)
    result = jaxfit.fit(models.polynomial(2), x, x**2, 0.1)
    found = [result.invert(1, which=which).x for which in (None, "first", "last")]
    assert_allclose(found, [np.nan, -1, 1])
