"""Small inputs of kinds that defeat common fitters, with answers from 60-digit arithmetic."""

import json
import warnings

import numpy as np
import pytest

import jaxfit
from benchmarks.nist import FUNCTIONS
from jaxfit import Status

pytestmark = pytest.mark.slow

VALUES = """bjd_eclipse_time mjd_quadratic cgs_line_1e-17 picomolar_kd hill_zero_dose_shallow
bazin_exp_overflow big_endian_fits int32_cubic nan_in_x_and_y absolute_sigma optimum_on_bound
start_amplitude_zero optimum_at_zero step_leaves_domain""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def run(reference_data):
    cases = {
        case["name"]: case for case in json.loads((reference_data / "hard_cases.json").read_text())
    }

    def fit(name):
        case = cases[name]
        model = eval(f"lambda x, {', '.join(case['params'])}: {case['model']}", FUNCTIONS)
        x, y = (np.array(case[key], float).astype(case.get("dtype", float)) for key in "xy")
        with warnings.catch_warnings(record=True, action="always") as caught:
            result = jaxfit.fit(
                model, x, y, case["sigma"], p0=case["p0"], bounds=case.get("bounds")
            )
        return result, case["expect"], " ".join(str(warning.message) for warning in caught)

    return fit


@pytest.mark.parametrize("name", VALUES)
def test_the_right_value(run, name):
    result, expected, warning = run(name)
    assert (result.status, warning) == (Status.CONVERGED, "")
    for parameter, value in expected["params"].items():
        assert result.params[parameter] == pytest.approx(value, rel=expected["rtol"], abs=0)
        assert abs(result.params[parameter] - value) < 0.01 * result.stderr[parameter]
    for parameter, value in expected.get("stderr", {}).items():
        assert result.stderr[parameter] == pytest.approx(value, rel=expected["rtol"], abs=0)


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("zero_sigma_empty_bin", Status.BAD_DATA, "a sigma of zero or less at rows 8, 10, 11"),
        ("start_at_saddle", Status.UNDETERMINED, "does not determine s"),
        ("model_nan_at_start", Status.NONFINITE, "not finite, at row 0"),
        ("too_few_points", Status.TOO_FEW_POINTS, "3 usable points for 4 parameters"),
    ],
)
def test_the_right_outcome(run, name, status, words):
    result, _, warning = run(name)
    assert result.status == status
    assert words in warning


def test_redundant_parameters_leave_the_others_determined(run):
    result, _, warning = run("redundant_parameters")
    height, t0, tau = result.params.values()
    assert "does not determine A, t0" in warning
    assert list(np.isinf(list(result.stderr.values()))) == [True, True, False]
    assert [tau, height * np.exp(t0 / tau)] == pytest.approx([4.01892, 7.70616], rel=2e-6)


def test_an_optimum_at_infinity_is_not_ok(run):
    result, _, _ = run("no_saturation")
    assert not result.ok
    assert result.params["Bmax"] / result.params["Kd"] == pytest.approx(0.8130, abs=1e-4)
