import pickle
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

import jaxfit
from jaxfit import models
from tests import hogg


def hill(dose, e0, einf, ec50, slope):
    return e0 + (einf - e0) * dose**slope / (dose**slope + ec50**slope)


@pytest.fixture(scope="module")
def ryegrass(reference_data):
    table = pd.read_csv(reference_data / "small" / "ryegrass.csv")
    return jaxfit.fit(models.hill, table["conc"], table["rootl"])


def test_effective_concentrations_of_ryegrass(ryegrass):
    found = ryegrass.derive(
        ec10=lambda ec50, slope: ec50 / 9 ** (1 / slope), ec90=lambda ec50, ec10: ec50**2 / ec10
    )
    assert_allclose([found.params["ec10"], found.params["ec90"]], [1.4637, 6.3886], atol=1e-4)


def test_own_quantities_and_their_errors(ryegrass):
    def quantities(params):
        ic50 = optimize.brentq(
            lambda dose: hill(dose, *params) - params[0] / 2, 0.1, 30, xtol=1e-14
        )
        area = integrate.quad(lambda u: hill(np.exp(u), *params), np.log(0.94), np.log(30))[0]
        return np.array([ic50, area / np.log(30 / 0.94)])

    params, found = np.array([*ryegrass.params.values()]), ryegrass.derive("ic50", "auc")
    gradients = optimize.approx_fprime(params, quantities, 1e-7)
    errors = np.sqrt(np.diag(gradients @ ryegrass.cov @ gradients.T))
    assert_allclose([found.params["ic50"], found.params["auc"]], quantities(params), 1e-9)
    assert_allclose([found.stderr["ic50"], found.stderr["auc"]], errors, 1e-5)
    assert_allclose(
        np.prod(found.interval(method="wald")["ic50"]), found.params["ic50"] ** 2
    )  # in logs
    assert list(found.to_pandas())[8:12] == ["ic50", "ic50_err", "auc", "auc_err"]
    assert list(pickle.loads(pickle.dumps(found._fits.quantities))) == ["ic50", "auc"]


def test_a_changed_closure_is_read_anew_and_an_old_one_is_kept():
    result, where = jaxfit.fit(models.line, hogg.x, hogg.y), np.array([100.0])

    def height(intercept, slope, x_min):
        return intercept + slope * (x_min + where)

    first = result.derive(height=height)
    where[0] = 200
    line = np.poly1d(np.polyfit(hogg.x, hogg.y, 1))
    assert_allclose(result.derive(height=height).params["height"], line(47 + 200))
    assert_allclose(first.params["height"], line(47 + 100))
    assert_allclose(first.interval(method="profile")["height"], result.band(47 + 100), 1e-4)


def test_the_intervals_of_an_angle_run_on_past_zero():
    model = jaxfit.model(models.line, quantities={"phi31": lambda slope: slope % (2 * jnp.pi)})
    model = replace(model, angles=("phi31",))
    y = hogg.y - hogg.x  # leaves a slope within its error of zero
    line, result = stats.linregress(hogg.x, y), jaxfit.fit(model, hogg.x, y).derive("phi31")
    expected = np.array(stats.t.interval(0.95, 18, line.slope, line.stderr))
    assert expected[0] < 0 < expected[1]
    expected += line.slope % (2 * np.pi) - line.slope
    assert_allclose(result.interval(method="profile")["phi31"], expected, 1e-3)
    drawn = result.interval(method="bootstrap", samples=4000)["phi31"]
    assert_allclose(drawn, expected, atol=0.15 * line.stderr)


@pytest.mark.parametrize(
    ("names", "functions", "message"),
    [
        (["t_peak"], {}, "no quantities of its own"),
        ([jnp.exp], {}, "functions by keyword"),
        ([], {"slope": lambda slope: slope}, "parameter already"),
        ([], {"z": 3}, "must be a function"),
        ([], {"z": lambda slop: slop}, "Did you mean 'slope'"),
        ([], {"z": lambda slope: np.log(slope)}, "Use jax.numpy"),
        ([], {"z": lambda slope: slope * jnp.ones(2)}, "one number"),
    ],
)
def test_faults_are_named(names, functions, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxfit.fit(models.line, hogg.x, hogg.y).derive(*names, **functions)
