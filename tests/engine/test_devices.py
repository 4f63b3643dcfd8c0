"""A GPU's schedule, run on the CPU. tests/cuda compiles its programs for real cards."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxfit
from benchmarks.cards import gpu_schedule
from jaxfit import models
from jaxfit._backend import devices, programs
from jaxfit.batch import resident
from tests.engine.common import decay, decays, numpy_decay, scipy_fit, scipy_minimum, values

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU runs the real thing"),
]


def use_two_devices():
    """Runs in a process of its own, as the number of devices is fixed when JAX starts."""
    used, make_program = set(), programs.program
    programs.program = lambda *key: (used.add(key[3]), make_program(*key))[1]
    x, y, sigma = decays(20_000)
    with jax.enable_x64(True):
        on_device = jnp.asarray(y)
    with gpu_schedule() as log:
        result = jaxfit.fit(decay, x, on_device, sigma, p0=[10, 1])
    assert result._fits.job.curves.columns["y"] is on_device
    assert log.sent < 1.1 * (x.nbytes + sigma.nbytes)
    assert used == set(jax.devices())
    assert result.ok.all()
    for i in 0, 9876, 19_999:
        expected = scipy_fit(numpy_decay, x[i], y[i], sigma[i], [10, 1])
        assert_allclose(values(result.params)[i], expected.x, rtol=1e-6)

    used.clear()
    with devices.using("cpu:1"):
        assert devices.chosen_name() == "cpu:1"
        jaxfit.fit(models.power_law, x[:200], y[:200], sigma[:200])  # compiled in other threads
        with gpu_schedule():
            assert_allclose(result.predict(0), result.params["height"])
    assert used == {jax.devices()[1]}


def test_work_goes_to_every_device_or_to_the_default_one():
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "2"}
    code = "from tests.engine.test_devices import use_two_devices as run; run()"
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[2]
    )
    assert done.returncode == 0


@pytest.mark.parametrize(
    ("name", "cause"), [("gpu", "'cuda' extra"), ("cpu:99", "the last is cpu:"), ("0", "must be")]
)
def test_a_device_that_is_not_there_is_refused(name, cause):
    with pytest.raises(ValueError, match=cause):
        devices.using(name)


FORMS = {
    "as it is": lambda a: a,
    "by columns": np.asfortranarray,
    "big-endian": lambda a: a.astype(">f8"),
    "short integers": lambda a: a.astype(np.int16),
    "long doubles": lambda a: a.astype(np.longdouble),
    "strided and reversed": lambda a: np.repeat(a[::-1], 2, 1)[::-1, ::2],
}


@pytest.mark.parametrize("form", FORMS)
def test_points_are_sent_once_and_as_they_are_held(form):
    random, x = np.random.default_rng(0), np.arange(19.0)
    y = FORMS[form](np.round(random.normal(100 + 7 * x, 20, (1003, 19))))
    sigma = random.uniform(10, 30, (1003, 1))
    with gpu_schedule() as log:
        result = jaxfit.fit(models.line, x, y, sigma)
    assert log.sent < 1.1 * (min(y.nbytes, 8 * y.size) + x.nbytes + sigma.nbytes)
    slope, intercept = np.polyfit(x, np.float64(y).T, 1)
    assert_allclose(values(result.params), np.c_[intercept, slope], rtol=1e-9)
    assert_allclose(result.stderr["slope"], sigma[:, 0] / np.sqrt(19 * x.var()))


def ragged_decays(curves):
    lengths = np.random.default_rng(1).integers(8, 21, curves)
    lengths[[0, 5, -1]] = 0
    return [[row[:n] for row, n in zip(a, lengths, strict=True)] for a in decays(curves)]


@pytest.mark.parametrize("free_memory", [2**33, 2**22], ids=["resident", "too large to stay"])
def test_retries_of_a_ragged_batch_in_parts(free_memory, monkeypatch, quiet):
    monkeypatch.setattr(resident, "_PART_BYTES", 2**20)
    monkeypatch.setattr("jaxfit.batch.packing._CROWDED", 1000)
    x, y, sigma = ragged_decays(9000)
    with gpu_schedule(free_memory=free_memory) as log:
        result = jaxfit.fit(decay, x, y, sigma, p0=[10, 1])
    assert len(log.calls) > 4
    assert all(call.memory <= free_memory / 8 for call in log.calls)
    if free_memory == 2**33:
        assert log.sent < 1.2 * 3 * np.concatenate(x).nbytes
    assert_array_equal(np.flatnonzero(~result.ok), [0, 5, 8999])
    for i in np.argsort(result.iterations)[[3, 4000, -2, -1]]:
        expected = scipy_fit(numpy_decay, x[i], y[i], sigma[i], [10, 1])
        assert_allclose(values(result.params)[i], expected.x, rtol=1e-5)
    with gpu_schedule(free_memory=free_memory):
        assert_allclose(result.residuals[i], -expected.fun * sigma[i], atol=1e-5)


def test_a_global_fit_repeats_bit_for_bit_wherever_its_groups_lie(monkeypatch):
    monkeypatch.setattr(resident, "_PART_BYTES", 2**14)
    x, y, sigma = decays(90)
    groups = np.random.default_rng(0).integers(0, 20, 90)  # scattered, and of unequal sizes

    def fit(rows):
        options = {"p0": [10, 1], "shared": "rate", "groups": groups[rows]}
        return values(jaxfit.fit(decay, x[rows], y[rows], sigma[rows], **options).params)

    order = np.argsort(-groups, kind="stable")
    with gpu_schedule():
        found = fit(np.arange(90))
        assert_array_equal(fit(order), found[order])
    own = groups == 7
    expected = scipy_minimum(
        lambda p: ((numpy_decay(x[own], p[1:, None], p[0]) - y[own]) / sigma[own]).ravel(),
        [1, *[10] * own.sum()],
    )
    assert_allclose(found[own], np.c_[expected.x[1:], [expected.x[0]] * own.sum()], rtol=1e-5)


@pytest.mark.parametrize("curves", [1, 4097, 33_000, 700_001])
def test_few_lanes_are_wasted(curves):
    line = jaxfit.fit(models.line, [0, 1, 2], [1, 3, 5])
    with gpu_schedule() as log:
        assert_allclose(line[np.newaxis][np.zeros(curves, int)].predict(np.r_[:40.0])[-1, -1], 79)
    assert curves <= sum(call.layout.lanes for call in log.calls) <= max(1.25 * curves, 2048)


def test_a_curve_that_cannot_fit_in_memory_is_refused():
    x = np.linspace(0, 1, 5000)
    with gpu_schedule(free_memory=2**16), pytest.raises(MemoryError, match="--device cpu"):
        jaxfit.fit(models.line, x, x)


def test_a_float32_model_never_gets_tf32():
    mixing = np.eye(20, dtype=np.float32)
    x, y, sigma = decays(1)
    with jax.default_matmul_precision("tensorfloat32"):
        result = jaxfit.fit(lambda x, a: a * x @ mixing, x, y, sigma, dtype="float32")
    (product,) = [
        eqn
        for eqn in result._fits.source.for_length(20)[0].jaxpr.eqns
        if eqn.primitive.name == "dot_general"
    ]
    assert product.params["precision"] == (jax.lax.Precision.HIGHEST,) * 2


def test_a_fork_after_a_fit_gets_an_error_and_not_a_hang():
    code = """if True:
        import multiprocessing, jaxfit
        def slope(y):
            return jaxfit.fit(jaxfit.models.line, [0, 1, 2], y).params["slope"]
        slope([1, 2, 4])
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(slope, ([1, 2, 5],)).get(120)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "RuntimeError: This process was forked after a fit" in done.stderr
