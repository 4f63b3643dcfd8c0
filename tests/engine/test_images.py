"""An image on a meshgrid is one fit, and complex values are two points each."""

import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import jaxfit
from jaxfit import models
from jaxfit.api.arguments import unlabel
from jaxfit.api.request import make_job
from jaxfit.options import Options
from tests.engine.common import scipy_minimum, values

pytestmark = pytest.mark.slow

ROWS, COLUMNS = np.mgrid[:4, :6]
OMEGA = np.geomspace(0.01, 100, 12)
RANDOM = np.random.default_rng(0)


def spot(xy, height, x0, y0, width, sky, xp=jnp):
    return sky + height * xp.exp(-((xy[0] - x0) ** 2 + (xy[1] - y0) ** 2) / (2 * width**2))


def arrhenius(x, height, energy):
    return height * jnp.exp(-x[0] * jnp.exp(-energy / x[1]))


def impedance(omega, series, parallel, tau):
    return series + parallel / (1 + 1j * omega * tau)


SPOT = [100, 2.7, 1.4, 1.2, 10]
STACK = RANDOM.normal(spot((COLUMNS, ROWS), *SPOT, np), 1, (4, 4, 6))
Z = impedance(OMEGA, 10, 100, 0.7) + RANDOM.normal(0, 0.5, (3, 12, 2)) @ [1, 1j]


def test_a_stack_of_images_is_a_batch():
    sigma, keep = 1 + ROWS / 4, COLUMNS != ROWS
    result = jaxfit.fit(models.gaussian2d, (COLUMNS, ROWS), STACK, sigma, where=keep)
    expected = scipy_minimum(
        lambda p: ((spot((COLUMNS, ROWS), *p, np) - STACK[2]) / sigma)[keep], SPOT
    )
    fitted = spot((COLUMNS, ROWS), *expected.x, np)
    assert_allclose(result.cov[2], expected.cov, rtol=1e-4)
    assert list(result.dof) == [15] * 4
    assert_array_equal(result[2].used, keep)
    assert_allclose(result.residuals[2], STACK[2] - fitted, atol=1e-4)
    assert_allclose(result.predict((COLUMNS, ROWS))[2], fitted, rtol=1e-6)
    assert_allclose(result.predict(np.ogrid[:4, :3][::-1])[2], fitted[:, :3], rtol=1e-6)
    assert_allclose(result[2].predict((COLUMNS[0], 1)), fitted[1], rtol=1e-6)
    centres = result.params["x0"][:, None], result.params["y0"][:, None]
    assert_allclose(result.predict(centres)[2], expected.x[0] + expected.x[4], rtol=1e-6)

    cube = xr.DataArray(STACK, {"night": list("abcd"), "y": ROWS[:, 0], "x": COLUMNS[0]})
    labelled = jaxfit.fit(
        models.gaussian2d, ("x", "y"), cube.transpose("y", "night", "x"), sigma, where=keep
    )
    assert_allclose(labelled.to_xarray().y0.sel(night="c"), expected.x[2], rtol=1e-6)
    assert_allclose(labelled.predict((cube.x, cube.y))[2], fitted, rtol=1e-6)


@pytest.mark.parametrize(
    ("model", "x", "options", "shape"),
    [
        (spot, (COLUMNS, ROWS), {}, ()),
        (spot, (0.1 * ROWS + 1000, -0.3 * COLUMNS), {}, ()),
        (spot, np.mgrid[:4, :6], {}, ()),
        (spot, jnp.meshgrid(jnp.arange(6), jnp.arange(4)), {}, ()),
        (spot, np.ogrid[:4, :6], {}, ()),
        (spot, (COLUMNS**2, ROWS**2), {}, ()),
        (spot, (COLUMNS + 0.2 * ROWS, ROWS - 0.2 * COLUMNS), {}, ()),
        (models.gaussian2d, (COLUMNS[0], ROWS[:, :1]), {}, ()),
        (spot, tuple(RANDOM.uniform(size=(2, 4, 6))), {}, (4,)),
        (spot, (COLUMNS, COLUMNS % 2), {}, (4,)),
        (spot, (COLUMNS, ROWS), {"shared": "width"}, (4,)),
        (spot, (COLUMNS, ROWS), {"fixed": {"y0": [1, 2, 3, 4]}}, (4,)),
        (arrhenius, (COLUMNS, 280 + 5 * ROWS**2), {}, (4,)),
        (arrhenius, (COLUMNS[:1], 280 + 5 * ROWS[:, :1]), {}, (4,)),
        (arrhenius, (COLUMNS[0], 280 + 5 * ROWS), {}, (4,)),
    ],
)
def test_an_image_is_told_from_a_batch(model, x, options, shape):
    assert make_job(model, x, STACK[0], None, Options.read(options)).curves.shape == shape


def test_a_covariate_makes_no_image_in_xarray_or_in_least_squares():
    y = xr.DataArray(STACK[0], {"kelvin": 280 + 5 * ROWS[:, 0], "time": COLUMNS[0]})
    assert unlabel(arrhenius, ("time", "kelvin"), y, None, {})[-1].dims == ("kelvin",)
    found = jaxfit.least_squares(lambda p, x, c: p * x - c, 1, (COLUMNS + 1.0, ROWS), in_axes=0)
    assert_allclose(found.x[:, 0], np.arange(4) * 21 / 91, atol=1e-12)


def test_complex_values_are_fitted_as_their_parts():
    z = Z.copy()
    z[1, 3] = complex(1, np.nan)
    sigma, keep = 0.5 + 0.25j, ~np.isnan(z[1])

    def guess(omega, z):
        return {
            "series": z.real.min(),
            "parallel": -2 * z.imag.min(),
            "tau": 1 / omega[z.imag.argmin()],
        }

    def misfit(p):
        return (impedance(OMEGA, *p) - z[1])[keep].view(float) / np.tile([0.5, 0.25], 11)

    model, expected = jaxfit.model(impedance, guess), scipy_minimum(misfit, [5, 50, 1])
    result, fitted = jaxfit.fit(model, OMEGA, z, sigma), impedance(OMEGA, *expected.x)
    assert_allclose(values(result.params)[1], expected.x, rtol=1e-6)
    assert_allclose(result.cov[1], expected.cov, rtol=1e-5)
    assert list(result.dof) == [21, 19, 21]
    assert_array_equal(result.used[1], keep)
    assert_allclose(result[1].residuals, z[1] - fitted, atol=1e-4)
    assert_allclose(result.predict(OMEGA)[1], fitted, rtol=1e-6)
    assert_allclose(result[1].without_data().predict(OMEGA[2]), fitted[2], rtol=1e-6)
    assert_allclose(result.model(OMEGA, *expected.x), fitted)
    low, high = result[1].band(OMEGA, kind="prediction", sigma=1e3 + 1e4j)
    assert_allclose((high - low) / 2, 1.959964 * (1e3 + 1e4j), rtol=1e-5)

    ragged = jaxfit.fit(model, [OMEGA, OMEGA[keep]], [z[0], z[1, keep]], sigma)
    assert_allclose(ragged.residuals[1], (z[1] - fitted)[keep], atol=1e-4)


def test_a_complex_x_and_a_model_that_is_not_pointwise():
    s = 1j * OMEGA[:5]
    z = 3 * np.cumsum(s + 1) / 5
    result = jaxfit.fit(
        lambda s, a: a * jnp.cumsum(s + 1) / len(s), np.r_[9, s], np.r_[np.nan, z], 1
    )
    assert_allclose([result.params["a"], result.stderr["a"]], [3, 3 / np.linalg.norm(z)])


def test_a_complex_design():
    design = np.c_[np.ones(12), 1 / (1 + 0.7j * OMEGA)]
    expected = np.linalg.lstsq(np.r_[design.real, design.imag], np.r_[Z[0].real, Z[0].imag])[0]
    assert_allclose(jaxfit.fit_linear(design, Z[0], 0.5).predict(design), design @ expected)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: jaxfit.fit(models.line, OMEGA, Z), "returns real values"),
        (lambda: jaxfit.fit(impedance, OMEGA, Z.real), "y is real"),
        (lambda: jaxfit.fit(impedance, OMEGA, Z, y_cov=np.eye(12)), "y_cov cannot"),
        (lambda: jaxfit.fit_linear(OMEGA[:, None], Z), "coefficients are real"),
        (lambda: jaxfit.solve(impedance, OMEGA, Z, dtype="float32"), "imaginary parts"),
        (lambda: jaxfit.solve(spot, (COLUMNS, ROWS), STACK, dtype="float32"), "flattened"),
    ],
)
def test_what_has_no_meaning_is_refused(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
