"""The scripts in examples/ run, save their figures, and reach the answers that they illustrate."""

import runpy
from pathlib import Path

import jax
import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import stats

import jaxfit

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    """Examples write to the current folder, and may change JAX's precision."""
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    x64 = jax.enable_x64.value
    yield
    jax.config.update("jax_enable_x64", x64)
    pyplot.close("all")


def run(name):
    """The example's variables, once it has saved a figure that is not blank."""
    variables = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert pyplot.imread(f"{name}.png").std() > 0.05
    return variables


def test_assumptions():
    found = run("assumptions")
    fits = found["weighted"], found["everything"], *found["clipped"].values()
    slopes = [fit.params["slope"] for fit in fits]
    assert_allclose(slopes, [2.239921, 1.076748, 1.471339, 2.018589, 1.076748], rtol=1e-6)
    assert_allclose(found["posterior"].params["slope"], 2.255, atol=0.03)
    assert list(np.flatnonzero(found["posterior"].outlier_probability > 0.9)) == [1, 2, 3]


def test_regression():
    found = run("regression")
    ols, glm, patients = found["ols"], found["glm"], found["patients"]
    expected = stats.linregress(patients.bmi, patients.target)
    assert_allclose([ols.params["bmi"], ols.stderr["bmi"]], [expected.slope, expected.stderr])
    assert abs(glm.params["age"] - 2) < 3 * glm.stderr["age"] < 0.5


def test_binding():
    found = run("binding")
    assert_allclose(found["fit"].params["k1"], found["scipy_k1"], rtol=1e-5)
    assert abs(found["direct"].mean() - 1) < 0.02
    assert abs(found["scatchard"].mean() - 1) > 0.03
    assert found["p_value"] < 0.001
    assert found["fits"].ok.all()
    assert_allclose(found["pulls"].std(), stats.t(17).std(), rtol=0.02)


def test_survey():
    with pytest.warns(jaxfit.FitWarning, match="1 too_few_points"):
        found = run("survey")
    table = pd.read_csv("fits.csv")
    assert (table.status == "converged").mean() > 0.98
    assert 0.64 < np.mean(abs(table.fall - found["fall"].ravel()) < table.fall_err) < 0.72
    assert "SN0000" in Path("report.html").read_text(encoding="utf-8")


def test_zero_points():
    found = run("zero_points")
    assert_allclose(found["learned"], found["truth"], atol=0.01)
    assert_allclose(found["history"][-1], 1, atol=0.06)
