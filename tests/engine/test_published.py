"""Published answers. Sources are credited in docs/accuracy.md."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxfit
from benchmarks import catalogs, nist
from jaxfit import Status, models
from tests import hogg
from tests.engine.common import values

pytestmark = pytest.mark.slow

# The whole of both suites is run by `python -m benchmarks.accuracy`. These are its hardest.
NONLINEAR = "Bennett5", "BoxBOD", "MGH10", "MGH17", "Nelson"
LINEAR = "Filip", "Wampler5"


@pytest.mark.parametrize(
    ("first", "expected", "errors", "chi2"),
    [
        (4, (34.04773, 2.239921), (18.24617, 0.107780), 18.68077),
        (0, (213.27349, 1.076748), (14.39403, 0.077407), 289.96372),
    ],
)
def test_hoggs_lines(first, expected, errors, chi2):
    result = jaxfit.fit(models.line, hogg.x[first:], hogg.y[first:], hogg.sigma_y[first:])
    assert (result.status, result.iterations) == (Status.CONVERGED, 1)
    assert_allclose(values(result.params), expected, rtol=1e-6)
    assert_allclose(values(result.stderr), errors, rtol=1e-5)
    assert_allclose(result.chi2, chi2, rtol=1e-6)


def test_hoggs_quadratic():
    x, y, sigma = hogg.x[4:], hogg.y[4:], hogg.sigma_y[4:]
    design = np.vander(x, 3, increasing=True)
    for result in (
        jaxfit.fit(models.polynomial(2), x, y, sigma),
        jaxfit.fit_linear(design, y, sigma),
    ):
        assert result.names == ("c0", "c1", "c2")
        assert_allclose(values(result.params), [72.89463, 1.596050, 0.00229889], rtol=2e-6)
        assert_allclose(values(result.stderr), [38.91156, 0.579748, 0.00203386], rtol=2e-6)


@pytest.mark.parametrize(
    ("k", "widen", "expected", "dropped"),
    [
        (5, 1, (148.73237, 1.471339), [3, 4, 6, 8, 19]),
        (7, 1, (64.50183, 2.018589), [3, 4]),
        (5, 2, (213.27349, 1.076748), []),
    ],
)
def test_hoggs_clipping(k, widen, expected, dropped):
    result = jaxfit.fit(models.line, hogg.x, hogg.y, widen * hogg.sigma_y, clip=k)
    assert result.ok
    assert_allclose(values(result.params), expected, rtol=1e-6)
    assert list(np.flatnonzero(~result.used) + 1) == dropped
    assert (result.n_clipped, result.dof) == (len(dropped), 18 - len(dropped))


def test_klotz1(reference_data):
    table = pd.read_csv(reference_data / "small/klotz1.csv")
    result = jaxfit.fit(models.klotz1, table.ligand_nM, table.bound)
    assert_allclose([result.params["k1"], result.chi2 / 2], [0.958651, 0.0086583], rtol=6e-6)


def test_puromycin(reference_data):
    states = [
        rows for _, rows in pd.read_csv(reference_data / "small/Puromycin.csv").groupby("state")
    ]
    result = jaxfit.fit(
        models.michaelis_menten, *([s[c] for s in states] for c in ("conc", "rate"))
    )
    assert_allclose(values(result.params), [[212.7, 0.06412], [160.3, 0.04771]], rtol=2e-4)
    assert_allclose(values(result.stderr), [[6.947, 0.008281], [6.480, 0.007782]], rtol=2e-4)


def test_dnase_and_ryegrass(reference_data):
    run = pd.read_csv(reference_data / "small/DNase.csv").query("Run == 1")
    grass = pd.read_csv(reference_data / "small/ryegrass.csv")
    result = jaxfit.fit(models.hill, [run.conc, grass.conc], [run.density, grass.rootl])
    dnase = [-0.007897, 2.377239, np.exp(1.507403), 1 / 1.062579]
    assert result.ok.all()
    assert_allclose(values(result.params), [dnase, [7.79296, 0.48141, 3.05796, 2.98222]], rtol=1e-4)


def test_ob08092(reference_data):
    time, magnitude, error = np.loadtxt(reference_data / "small/ob08092.dat", unpack=True)
    flux = 10 ** (-0.4 * magnitude)
    result = jaxfit.fit(models.microlens, time, flux, 0.4 * np.log(10) * flux * error)
    assert result.ok
    assert_allclose(
        [*values(result.params)[1:3], result.chi2], [0.52298, 17.940, 427.204], rtol=5e-5
    )
    assert_allclose(result.params["t0"], 5379.571, atol=1e-3)


@pytest.mark.parametrize("name", NONLINEAR)
def test_nist_nonlinear(reference_data, name):
    problem = nist.nonlinear(reference_data / f"nist_nonlinear/{name}.dat")
    for tol, digits in (None, 4), (1e-9, 6):
        result = jaxfit.fit(problem.model, problem.x, [problem.y] * 2, p0=problem.starts.T, tol=tol)
        assert result.ok.all()
        assert nist.digits(values(result.params), problem.values).min() >= digits
        assert nist.digits(values(result.stderr), problem.errors).min() >= 3


@pytest.mark.parametrize("name", ["Gauss1", "Gauss3", "Hahn1", "MGH10", "Nelson"])
def test_nist_nonlinear_with_no_starts(reference_data, name):
    problem = nist.nonlinear(reference_data / f"nist_nonlinear/{name}.dat")
    result = jaxfit.fit(problem.model, problem.x, problem.y)
    assert result.ok
    assert nist.reaches(result.chi2, problem)


@pytest.mark.parametrize("name", LINEAR)
def test_nist_linear(reference_data, name):
    problem = nist.linear(reference_data / f"nist_linear/{name}.dat")
    result = jaxfit.fit_linear(problem.x, problem.y)
    assert result.ok
    assert nist.digits(values(result.params), problem.values) >= 5
    assert nist.digits(values(result.stderr), problem.errors) >= 5


@pytest.mark.parametrize(("read", "share"), [(catalogs.supernovae, 1), (catalogs.screen, 0.99)])
def test_real_catalogs_reach_the_lowest_known_cost(reference_data, quiet, read, share):
    catalog = read(reference_data)
    assert catalog.share_at_best(catalog.fit().chi2) >= share


def test_villars_model_comes_near_the_lowest_known_cost(reference_data, quiet):
    catalog = catalogs.plateaus(reference_data)
    excess = catalog.excess(result := catalog.fit())
    assert (excess < 1).mean() >= 0.98
    assert (result.ok & (excess > 4)).mean() <= 0.005
    assert (result.status == Status.STALLED).mean() <= 0.01


def test_no_lens_is_far_above_ogles_own_fit(reference_data, quiet):
    catalog = catalogs.lenses(reference_data)
    assert catalog.excess(result := catalog.fit()).max() < 10
    assert (result.status > Status.UNDETERMINED).mean() <= 0.01


def test_fourier_series_agree_with_numpy_on_every_rr_lyrae_curve(reference_data, quiet):
    (time, magnitude, error), period = catalogs.rr_lyrae(reference_data)
    result = jaxfit.fit(models.fourier(3), time, magnitude, error, fixed={"period": period})
    found, enough = values(result.params), result.n_points > 7
    assert (result.ok == enough).all()
    for i in np.flatnonzero(enough):
        phase = 2 * np.pi * np.outer(time[i] - time[i].mean(), [1, 2, 3]) / period[i]
        waves = np.stack([np.cos(phase), np.sin(phase)], -1).reshape(-1, 6)
        design = np.column_stack([time[i] ** 0, waves]) / error[i][:, None]
        expected = np.linalg.lstsq(design, magnitude[i] / error[i])[0]
        assert_allclose(found[i, :7], expected, rtol=1e-6, atol=1e-6)
