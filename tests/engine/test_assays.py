"""The bench's models with no starts: against formulas written out again, and published answers."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxfit
from jaxfit import models
from tests.engine.common import values

pytestmark = pytest.mark.slow

MOLAR = np.repeat([0, *np.geomspace(1e-11, 1e-5, 11)], 2)
BLOCKED = np.repeat(np.geomspace(1e-10, 3e-8, 12), 2), np.tile([0, 1], 12)
ENZYME = np.tile(np.geomspace(2, 400, 6), 4), np.repeat([0, 0.01, 0.03, 0.1], 6)
SECONDS = np.linspace(0, 900, 24)
KINETIC = [(50, 90), (20, 60), (0.01, 0.04)]


def sensorgram(t, bmax, k_on, k_off, baseline, ligand=2e-8, t_off=400):
    plateau = bmax * ligand / (ligand + k_off / k_on)
    rising = plateau * (1 - np.exp(-(k_on * ligand + k_off) * np.minimum(t, t_off)))
    return baseline + np.where(t < t_off, rising, rising * np.exp(-k_off * (t - t_off)))


def step(x, change, ec50, slope):
    return change * x**slope / (x**slope + ec50**slope)


# The formula, x, the range of each free parameter, and the fixed ones.
ASSAYS = {
    "total_binding": (
        lambda x, b, kd, ns, c: c + ns * x + b * x / (kd + x),
        BLOCKED[0],
        [(900, 2000), (5e-10, 3e-9), (1e10, 3e10), (0, 99)],
    ),
    "total_and_nonspecific": (
        lambda x, b, kd, ns, c: c + ns * x[0] + (1 - x[1]) * b * x[0] / (kd + x[0]),
        BLOCKED,
        [(900, 2000), (5e-10, 3e-9), (1e10, 3e10), (0, 99)],
    ),
    "two_sites": (
        lambda x, a, k, b, m: step(x, a, k, 1) + step(x, b, m, 1),
        MOLAR,
        [(300, 900), (1e-10, 1e-9), (300, 900), (1e-7, 1e-6)],
    ),
    "competition": (
        lambda x, top, bottom, ki: bottom + (top - bottom) / (1 + x / (ki * (1 + 2 / 0.5))),
        MOLAR,
        [(3000, 5000), (100, 400), (1e-10, 1e-7)],
        {"ligand": 2e-9, "kd": 5e-10},
    ),
    "klotz_signal:2": (
        lambda x, c, a, k, m: c + a * (k * x + 2 * k * m * x**2) / (2 * (1 + k * x + k * m * x**2)),
        MOLAR,
        [(-90, 90), (500, 900), (1e9, 3e9), (1e7, 1e8)],
    ),
    "uncompetitive_inhibition": (
        lambda x, v, km, ki: v / (km / x[0] + 1 + x[1] / ki),
        ENZYME,
        KINETIC,
    ),
    "noncompetitive_inhibition": (
        lambda x, v, km, ki: v / (km / x[0] + 1) / (1 + x[1] / ki),
        ENZYME,
        KINETIC,
    ),
    "mixed_inhibition": (
        lambda x, v, km, ki, a: v / (km / x[0] * (1 + x[1] / ki) + 1 + x[1] / a / ki),
        ENZYME,
        [*KINETIC, (1, 5)],
    ),
    "boltzmann": (
        lambda t, a, b, tm, w: a + (b - a) / (1 + np.exp((tm - t) / w)),
        np.linspace(298, 368, 24),
        [(-9e4, 9e4), (-9e4, 9e4), (315, 350), (2, 5)],
    ),
    "association": (
        lambda t, a, b, k: a + (b - a) * (1 - np.exp(-k * t)),
        SECONDS,
        [(0, 9), (50, 90), (3e-3, 2e-2)],
    ),
    "dissociation": (
        lambda t, a, b, k: b + (a - b) * np.exp(-k * t),
        SECONDS,
        [(50, 90), (0, 9), (3e-3, 2e-2)],
    ),
    "association_dissociation": (
        sensorgram,
        SECONDS,
        [(50, 90), (2e5, 6e5), (2e-3, 5e-3), (-5, 5)],
        {"ligand": 2e-8, "t_off": 400},
    ),
    "biphasic": (
        lambda x, c, a, k, n, b, m, p: c + step(x, a, k, n) + step(x, b, m, p),
        np.geomspace(1e-11, 1e-5, 24),
        [(0, 9), (40, 90), (2e-10, 1e-9), (1, 2), (-90, -40), (1e-7, 5e-7), (1, 2)],
    ),
}


@pytest.mark.parametrize("name", ASSAYS)
def test_each_is_fitted_with_no_start(name, quiet):
    formula, x, ranges, *fixed = ASSAYS[name]
    random = np.random.default_rng(0)
    truth = random.uniform(*np.transpose(ranges), (100, len(ranges)))
    exact = formula(x, *truth.T[..., None])
    sigma = 0.02 * np.ptp(exact, axis=1, keepdims=True)
    y = random.normal(exact, sigma)
    result = jaxfit.fit(name, x, y, sigma, fixed=dict(*fixed))
    assert (result.chi2 <= (((y - exact) / sigma) ** 2).sum(1)).all()
    assert result.ok.mean() > 0.9
    # In the right order, too, where two parts could change places.
    estimates, errors = (values(each)[:, : len(ranges)] for each in (result.params, result.stderr))
    assert (np.mean(abs(estimates - truth) < 3 * errors, 0) > 0.9).all()


def test_a_built_in_is_not_taken_for_a_constant():
    with pytest.raises(ValueError, match="gaussian would be a constant"):
        models.lookup("gaussian + m * x")
    assert models.lookup("x^hill / (k^hill + x^hill)").names == ("hill", "k")


def test_competitive_inhibition_of_nlstools(reference_data):
    table = pd.read_csv(reference_data / "small" / "vmkmki.csv")
    result = jaxfit.fit(models.competitive_inhibition, (table.S, table.I), table.v)
    assert_allclose(values(result.params), [18.0558, 15.2147, 22.2818], 1e-4)
    assert_allclose(values(result.stderr), [0.6289, 2.5006, 4.9055], 1e-3)


def test_the_toxicity_of_four_kinds_of_selenium(reference_data):
    """Jeske et al. 2009."""
    result = jaxfit.fit_table(
        "hill",
        reference_data / "small" / "selenium.csv",
        x="conc",
        y="dead",
        by="type",
        where="conc > 0",
        family="binomial",
        trials="total",
        fixed={"e0": 0, "einf": 1},
    )
    assert_allclose(result.params["ec50"], [252.256, 378.459, 119.713, 88.805], 1e-4)
