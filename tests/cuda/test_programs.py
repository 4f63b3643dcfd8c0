"""Every kind of program compiles for a GPU, and on a CPU gives the CPU's answers.

A new kind of program gets a line in ``JOBS``.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxfit
from benchmarks import cards, cold, gpu_costs, simulated, workloads
from jaxfit import models
from jaxfit._backend import products
from jaxfit._backend.devices import jax_settings
from jaxfit.batch.resident import program_budget
from jaxfit.cli import main
from jaxfit.mixture import stages
from jaxfit.parameters import Prior
from tests.engine.common import decay, decays, numpy_decay, values

ONE_CARD = ("H100",)  # for whole fits. First programs are compiled for an A100 too.
START = {"p0": [10, 1]}
SINGLE = {"dtype": "float32"}


def check(compiled, memory):
    assert memory <= program_budget(cards.FREE_MEMORY)
    assert compiled
    for each in compiled:
        assert "xla_cpu" not in each.hlo
        scatters = re.findall(r" scatter\(.*", each.hlo)
        assert all("unique_indices=true" in line for line in scatters)  # or the order would vary
        products = re.findall(r"= \(?f32.*(?: dot\(| convolution\(|__cublas|__cudnn).*", each.hlo)
        assert all("highest" in product.lower() for product in products)  # and so not TF32


def estimates(result):
    return np.stack([result.status, result.chi2], -1), values(result.params), values(result.stderr)


def decay_fit(points, curves=200, sigma=True, **options):
    x, y, errors = decays(curves, points)
    y[::7, 3] += 3 * ("clip" in options or "loss" in options)
    return jaxfit.fit(decay, x, y, errors if sigma else None, **START, **options)


def counts(family, **options):
    random, x = np.random.default_rng(0), np.linspace(-1, 1, 30)
    y = {
        "poisson": random.poisson(np.exp(2 + x), (150, 30)),
        "binomial": random.binomial(20, 1 / (1 + np.exp(-x)), (150, 30)),
        "gamma": random.gamma(20, 0.05 / (2 + x), (150, 30)),
    }[family]
    return jaxfit.fit_linear(np.vander(x, 2), y, family=family, **options)


def linear(curves, points, columns, **options):
    random = np.random.default_rng(0)
    design = random.normal(size=(points, columns))
    y = design.sum(1) + random.normal(size=(curves, points))
    return jaxfit.fit_linear(design, y, 1, **options)


def ill_conditioned(points):
    x = np.linspace(10, 11, points)
    y = np.random.default_rng(0).normal(x, 0.1, (100, points))
    return jaxfit.fit_linear(np.vander(x, 4), y, 0.1)


def broken_sticks():
    """Some end at a kink, whose errors depend on whether the knee lands on it to the last bit."""
    x = np.linspace(0, 10, 24)
    y = np.random.default_rng(0).normal(np.maximum(x - 5.1, 0), 0.3, (100, 24))
    found = jaxfit.fit(lambda x, a, knee: a * jnp.maximum(x - knee, 0), x, y, 0.3, p0=[1, 5])
    assert found.ok.all()
    return found.chi2, values(found.params), 0.05


def correlated():
    x, y, _ = decays(20, 30)
    return jaxfit.fit(decay, x, y, y_cov=0.04 * 0.5 ** abs(np.c_[:30] - np.r_[:30]), **START)


def blurred():
    """A model that is not pointwise, with a matrix product that must not be TF32."""
    x, y, sigma = decays(100, 40)
    blur = np.float32(0.8 * np.eye(40) + 0.1 * (np.eye(40, k=1) + np.eye(40, k=-1)))
    y = y @ blur
    return jaxfit.fit(lambda x, a, k: decay(x, a, k) @ blur, x, y, sigma, **START, **SINGLE)


def plates(groups, curves, **options):
    x, y = workloads.plates(groups, curves)
    p0 = [0, 1, 1, 1]
    return jaxfit.fit(models.hill, x, y, 0.03, shared=["e0", "einf"], p0=p0, **options)


def inference():
    result = decay_fit(20, 40).derive(half_life=lambda rate: jnp.log(2) / rate)
    limits = [result.interval(method=method)["half_life"] for method in ("profile", "bootstrap")]
    found = *limits, result.band(np.r_[:5.0]), result.residuals, result.diagnostics().leverage
    return 0, np.concatenate([np.ravel(each) for each in found]), 0.1


def residual_function():
    x, y, _ = decays(100)
    found = jaxfit.least_squares(lambda p, x, y: decay(x, *p) - y, [10, 1], (x, y), in_axes=0)
    return found.jac, found.x, 0.01


JOBS = {
    "line": lambda: linear(300, 25, 2),
    "line, float32": lambda: linear(20_000, 50, 2, **SINGLE),
    "8 coefficients": lambda: linear(300, 100, 8),
    "30 coefficients, float32": lambda: linear(50, 300, 30, **SINGLE),
    "one long curve": lambda: decay_fit(300_000, 1),
    "fingerprints": lambda: (0, decay_fit(24, 12_000).residuals, 0.01),
    "long curves, float32": lambda: decay_fit(3000, 100, **SINGLE),
    "search": lambda: jaxfit.fit(decay, *decays(200, 30)),
    "search among outliers": lambda: jaxfit.fit(decay, *decays(100, 30), loss="huber"),
    "Bazin with no starts": lambda: jaxfit.fit(models.bazin, *workloads.bazin(400)[1:4]),
    "Gaussians, float32": lambda: gpu_costs.spots(20_000)[0](),
    "Gauss-Newton": lambda: decay_fit(10, method="gauss-newton"),
    "QR": lambda: ill_conditioned(200),
    "kinks": broken_sticks,
    "not pointwise, float32": blurred,
    "clip": lambda: decay_fit(60, clip=4),
    "clip with no sigma, float32": lambda: decay_fit(30, sigma=False, clip=4, **SINGLE),
    "Huber": lambda: decay_fit(40, sigma=False, loss="huber"),
    "Cauchy, float32": lambda: decay_fit(130, loss="cauchy", **SINGLE),
    "Poisson": lambda: counts("poisson"),
    "binomial, float32": lambda: counts("binomial", trials=20, link="probit", **SINGLE),
    "gamma": lambda: counts("gamma"),
    "y_cov": correlated,
    "errors in x": lambda: decay_fit(30, x_sigma=0.02, xy_corr=0.3),
    "scatter": lambda: decay_fit(50, scatter=True),
    "scatter with errors in x": lambda: decay_fit(20, scatter=True, x_sigma=0.02),
    "priors": lambda: decay_fit(30, priors={"rate": jaxfit.Prior(0, 0.1, log=True)}),
    "limits with fitted noise": lambda: decay_fit(30, sigma=False, upper_limit=np.r_[:30] > 26),
    "ROUT": lambda: decay_fit(16, sigma=False, clip=jaxfit.Clip(fdr=0.01)),
    "invert": lambda: (np.ravel(decay_fit(20, 40).invert([3, 5])), 0, 1),
    "global": lambda: plates(40, 5),
    "global, clipped, float32": lambda: plates(3, 70, clip=4, **SINGLE),
    "intervals, bands and diagnostics": inference,
    "least_squares": residual_function,
}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_compiles_and_agrees_with_the_cpu(name):
    with cards.gpu_schedule(ONE_CARD) as log:
        found = JOBS[name]()
    expected = JOBS[name]()
    assert log.calls
    for call in log.calls:
        check(call.compiled, call.memory)
    found, expected = (r if isinstance(r, tuple) else estimates(r) for r in (found, expected))
    single = "float32" in name
    assert_allclose(found[0], expected[0], rtol=1e-3 if single else 1e-5, atol=1e-6)
    assert np.all(abs(found[1] - expected[1]) <= (0.05 if single else 1e-3) * expected[2])
    assert_allclose(found[2], expected[2], rtol=1e-2 if single else 1e-3)


def test_periodograms_and_searches_compile_and_agree_with_the_cpu(monkeypatch):
    random, make_program, seen = np.random.default_rng(0), products.program, {}
    t = random.uniform(0, 300, (2, 600))
    y, sigma = random.normal(np.sin(2 * np.pi * t / 3.3), 0.1), np.full(t.shape, 0.1)
    sigma[1, 0] = 1e-5  # which needs float64

    def program(kernel, device, arguments):
        seen[kernel] = np.int32(0), *arguments
        return make_program(kernel, device, arguments)

    def run():
        power = jaxfit.periodogram(t, y, sigma, periods=(1, 10)).power
        found = jaxfit.fit(models.fourier(2), t[:, :50], y[:, :50], 0.1, bounds={"period": (1, 10)})
        return power, [found.params["period"], found.period_rival, found.rival_delta_chi2]

    expected = run()
    monkeypatch.setattr(products, "program", program)
    with cards.gpu_schedule():
        found = run()
    assert_allclose(found[0], expected[0], atol=1e-4)
    assert_allclose(found[1], expected[1], rtol=1e-3)
    assert len(seen) == 5
    options = products.compiler_options(cards.card("H100"))
    for kernel, arguments in seen.items():
        with jax_settings(True):
            jitted = products.looped(kernel, True)
            compiled = [cards.compile_for(n, jitted, arguments, options) for n in cards.CARDS]
        check(compiled, max(each.memory for each in compiled))


@pytest.mark.parametrize(("number", "name"), list(enumerate(simulated.SHAPES)))
def test_each_guess_compiles(number, name):
    x, y, sigma, _ = simulated.simulate(name, 3000 if number % 3 else 10)
    dtype = ("float64", "float32")[number % 2]
    first_call(lambda: jaxfit.fit(models.lookup(name), x, y, sigma, dtype=dtype))


def test_a_sum_with_a_template_compiles():
    x, y, sigma, _ = simulated.simulate("gaussian", 10)
    table = np.sinh(np.linspace(-2, 2, 20))
    model = models.template(table, np.exp(-(table**2) / 2)) + "slope * x"
    first_call(lambda: jaxfit.fit(model, x, y, sigma))


@pytest.mark.parametrize(("method", "points"), [("hmc", 30), ("nuts", 20), ("svi", 100)])
def test_the_mixture_compiles_and_finds_the_outlier(method, points):
    x = np.linspace(0, 5, points)
    y = np.random.default_rng(0).normal(numpy_decay(x, 10, 0.5), 0.2, (2, points))
    y[:, 7] += 5
    with cards.gpu_schedule(ONE_CARD) as log:
        posterior = jaxfit.fit_mixture(decay, x, y, 0.2, method=method, draws=200, **START)
    for call in log.calls:
        check(call.compiled, call.memory)
    assert_allclose(values(posterior.params)[:, :2], [[10, 0.5]] * 2, rtol=0.05)
    assert (posterior.outlier_probability.argmax(1) == 7).all()


def test_the_mixtures_limits_and_later_stages_compile(monkeypatch):
    monkeypatch.setitem(stages._STAGES, "hmc", [stages._STAGES["hmc"][2]])
    x = np.linspace(-1, 1, 30)
    y = np.random.default_rng(0).normal(3 * x, 0.2, (2, 30))
    model = models.polynomial(7)
    options = {"upper_limit": y < -2.5, "priors": dict.fromkeys(model.names, Prior(0, 3))}
    with cards.gpu_schedule(ONE_CARD) as log:
        posterior = jaxfit.fit_mixture(model, x, y.clip(-2.5), method="hmc", draws=200, **options)
    for call in log.calls:
        check(call.compiled, call.memory)
    assert_allclose(posterior.params["noise"], 0.2, rtol=0.4)


@pytest.mark.parametrize(
    ("points", "options"), [(100, {"dtype": "float64", "clip": 4}), (25, SINGLE)]
)
def test_solve_and_its_gradient_compile(points, options):
    def total(x, y):
        return jaxfit.solve(models.exponential, x, y, 0.1, **options).params["rate"].sum()

    shape = jax.ShapeDtypeStruct((1000, points), options["dtype"])
    gradient = jax.jit(jax.value_and_grad(total, 1))
    with jax.enable_x64(options["dtype"] == "float64"):
        compiled = [cards.compile_for(card, gradient, (shape, shape)) for card in cards.CARDS]
    for each in compiled:
        products = re.findall(r"= \(?f32.*(?: dot\(|__cublas).*", each.hlo)
        assert all("highest" in product.lower() for product in products)
        assert each.memory < 2**28


@pytest.mark.parametrize("built_in", [False, True])
def test_a_bazin_iteration_is_a_few_launches(built_in):
    call = gpu_costs.first_program(gpu_costs.bazin(65_536, built_in)[0])
    loop = gpu_costs.iteration(call)
    assert loop.launches <= 14
    assert 2400 < loop.bytes / call.layout.lanes <= 15_000


def first_call(fit, free_memory=cards.FREE_MEMORY):
    with cards.gpu_schedule(cards.CARDS, free_memory, False) as log, pytest.raises(cards.Stopped):
        fit()
    check(log.calls[0].compiled, log.calls[0].memory)
    return log.calls[0]


def test_one_curve_of_200_coefficients_takes_little_memory():
    assert first_call(lambda: linear(1, 1000, 200)).memory < 2**25


def test_many_wide_curves_keep_to_the_budget_of_a_crowded_card():
    budget = program_budget(2**31)
    assert budget / 8 < first_call(lambda: linear(10_000, 1000, 40), 2**31).memory <= budget


@pytest.mark.parametrize("name", cold.JOBS)
def test_the_command_gives_the_cpus_answers_on_real_catalogs(name, reference_data, tmp_path):
    file, *flags = cold.JOBS[name].split()

    def fit(output):
        assert main(["fit", str(reference_data / file), *flags, "-o", str(tmp_path / output)]) == 0
        return pd.read_csv(tmp_path / output)

    with cards.gpu_schedule(ONE_CARD) as log:
        found = fit("gpu.csv")
    expected = fit("cpu.csv")
    for call in log.calls:
        check(call.compiled, call.memory)
    assert (found.status == expected.status).mean() > 0.998
    assert np.isclose(found.chi2, expected.chi2, 1e-4, 1e-6, equal_nan=True).mean() > 0.998
    ok = (found.status == "converged") & (expected.status == "converged")
    for error in expected.filter(regex="_err$"):
        name = error.removesuffix("_err")
        assert (abs(found[name] - expected[name]) <= 0.01 * expected[error])[ok].all()
