import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxfit
from jaxfit import models

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")]
DOSES = np.geomspace(0.1, 100, 12)


def hill(dose, e0, einf, ec50, slope):
    return e0 + (einf - e0) * dose**slope / (dose**slope + ec50**slope)


def test_the_untreated_level_is_e0_only_if_that_was_measured_or_fixed():
    truth, doses = (1, 0.1, 0.5, 0.8), np.r_[0, DOSES]

    def crossing(level):
        return optimize.brentq(lambda dose: hill(dose, *truth) - level / 2, 0.1, 100)

    y = np.array([hill(doses, *truth)] * 2)
    y[1, 0] = np.nan
    found = jaxfit.fit(models.hill, doses, y).derive("ic50").params["ic50"]
    assert_allclose(found, [crossing(1), crossing(hill(0.1, *truth))], 1e-5)
    for held in {"fixed": {"e0": 1}}, {"bounds": {"e0": (1, 1)}}:
        found = jaxfit.fit(models.hill, doses, y, **held).derive("ic50").params["ic50"]
        assert_allclose(found, crossing(1), 1e-5)


def test_a_note_says_why_there_is_none_and_follows_its_curve():
    doses = np.r_[0, DOSES]
    shapes = [(1, 0, 3, 1), (1, 0, 300, 1), (1, 0.7, 3, 1), (1, 0, 0.03, 1), (0, 100, 3, 1)]
    y = np.array([*(hill(doses, *shape) for shape in shapes), doses * np.nan])
    notes = [None, "> top dose", "> top dose", "< lowest dose", "rising", None]
    result = jaxfit.fit(models.hill, doses, y).derive("ic50", p=lambda ic50: -jnp.log10(ic50))
    assert_allclose(result.params["ic50"], [3, *[np.nan] * 5], 1e-5)
    assert_allclose(result.params["p"], [-np.log10(3), *[np.nan] * 5], 1e-5)
    assert np.isnan(result.stderr["ic50"][1:]).all()

    joined = type(result).concatenate([result[:2].without_data(), result[2:].without_data()])
    for same in result, result.without_data(), joined, result[::-1][::-1]:
        assert same.to_arrow()["ic50_note"].to_pylist() == notes
    assert result[0].to_arrow()["ic50_note"].type == "string"
    assert "2 (> top dose)" in result.summary()
    assert "rising" in result[4].without_data().summary()


def test_percent_inhibition_and_an_inactive_drug_have_none():
    random, doses = np.random.default_rng(0), np.r_[0, np.geomspace(0.001, 1000, 13)]
    rising = jaxfit.fit(models.hill, doses, random.normal(100 * doses / (1 + doses), 3, (99, 14)))
    assert set(rising.derive("ic50").to_pandas()["ic50_note"]) == {"rising"}
    doses = np.repeat(np.geomspace(1e-4, 0.1, 7), 2)
    y = random.normal(0.92 + 0.1 * (doses == 1e-4), 0.02, (99, 14))
    assert np.isnan(jaxfit.fit(models.hill, doses, y).derive("ic50").params["ic50"]).all()


def test_its_interval_is_the_profile_and_is_open_beyond_the_doses():
    noise = np.random.default_rng(0).normal(0, 0.04, 12)
    y = noise + np.array([hill(DOSES, 1, 0.1, 1, 1), hill(DOSES, 1, 0.7, 1, 1)])
    result = jaxfit.fit(models.hill, DOSES, y).derive("ic50")

    def cost(ic50, y):  # the crossing decides einf, given the others
        def misses(p):
            first, there = hill(np.array([DOSES[0], ic50]), 0, 1, *np.exp(p[1:]))
            einf = p[0] * (1 - 0.5 / (there - first / 2))
            return hill(DOSES, p[0], einf, *np.exp(p[1:])) - y

        return 2 * optimize.least_squares(misses, [1, 0, 0]).cost

    least = optimize.minimize_scalar(cost, bounds=(0.5, 5), args=(y[0],))
    limit = least.fun * (1 + stats.t.ppf(0.975, 8) ** 2 / 8)
    expected = [optimize.brentq(lambda d: cost(d, y[0]) - limit, least.x, far) for far in (0.5, 9)]
    low, high = result.interval()["ic50"]
    assert_allclose([low[0], high[0]], expected, 1e-3)
    assert np.isnan([low[1], high[1]]).all()

    y = 1.5 * noise + hill(DOSES, 1, 0, 80, 1)
    for method in None, "wald":
        low, high = jaxfit.fit(models.hill, DOSES, y).derive("ic50").interval(method=method)["ic50"]
        assert 30 < low < 80 and high == np.inf


def test_the_most_potent_drugs_of_a_screen_are_active(reference_data):
    wells = pd.read_parquet(reference_data / "gdsc_plates.parquet")
    means = wells.pivot_table("signal", "plate", "role").loc[wells["plate"]].reset_index()
    wells["y"] = (wells["signal"] - means["blank"]) / (means["control"] - means["blank"])
    wells, keys = wells[wells["role"] == "drug"], ["cell_line", "drug"]
    bounds = {"einf": (0, 2), "slope": (0.2, 10)}
    result = jaxfit.fit_table("hill", wells, x="dose_uM", y="y", by=keys, bounds=bounds)
    by_dose = wells.groupby([*keys, "dose_uM"])["y"].mean().groupby(keys)
    table = result.derive("ic50").to_pandas().set_index(keys)
    left = (by_dose.last() / by_dose.first()).loc[table.index]  # at the top dose
    assert (left.loc[(table["ic50"] / table["x_max"]).nsmallest(100).index] < 0.55).all()
    assert table["ic50"][left < 0.35].notna().all()
