"""The GPU's schedule, run on the CPU, and the solvers lowered for CUDA."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxfit
from jaxfit import models
from jaxfit.batch import arrays, layout, programs, schedule
from tests.engine.common import decay, decays, numpy_decay, scipy_fit, values

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU runs the real thing")


def as_if_accelerated(monkeypatch):
    monkeypatch.setattr(layout, "machine", lambda: layout.Machine(tuple(jax.devices()), True))
    monkeypatch.setattr(arrays, "is_on_accelerator", lambda array: True)


def fit_on_every_device():
    """Runs in a process of its own, as the number of devices is fixed when JAX starts."""
    patch, used = pytest.MonkeyPatch(), set()
    as_if_accelerated(patch)
    patch.setattr(layout, "_ACCELERATOR_CELLS", 24 * 512)
    store = schedule.Outputs.store
    patch.setattr(schedule.Outputs, "store", lambda *a: (used.update(a[2].devices()), store(*a)))
    x, y, sigma = decays(20_000)
    with jax.enable_x64(True):
        on_device = jnp.asarray(y)
    result = jaxfit.fit(decay, x, on_device, sigma, p0=[10, 1])
    assert result.job.curves.columns["y"] is on_device
    assert len(used) == 2
    assert result.ok.all()
    for i in 0, 9876, 19_999:
        expected = scipy_fit(numpy_decay, x[i], y[i], sigma[i], [10, 1])
        assert_allclose(values(result.params)[i], expected.x, rtol=1e-6)
        assert_allclose(result[i].residuals, -expected.fun * sigma[i], atol=1e-5)


def test_device_arrays_are_spread_over_several_devices():
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "2"}
    code = "from tests.engine.test_devices import fit_on_every_device as run; run()"
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[2]
    )
    assert done.returncode == 0


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_the_solvers_lower_for_cuda(monkeypatch, quiet, dtype):
    as_if_accelerated(monkeypatch)
    lowered = []

    class Lowered(Exception):
        pass

    def export(kernel, function, layout, device, tree, shapes, x64):
        arguments = tree.unflatten(jax.ShapeDtypeStruct(*shape) for shape in shapes)
        variants = [kernel]
        if hasattr(kernel, "setup") and not hasattr(kernel, "guess"):
            variants.append(kernel._replace(setup=kernel.setup._replace(sturdy=True)))
        with jax.enable_x64(x64):
            for each in variants:
                run = jax.jit(programs.block_function(each, function, layout, {}))
                lowered.append(jax.export.export(run, platforms=["cuda"])(*arguments).mlir_module())
        raise Lowered

    monkeypatch.setattr(schedule, "program", export)
    monkeypatch.setattr("jaxfit.batch.strategy.compile_ahead", lambda job: None)
    x, y, sigma = decays(5)
    for call in [
        lambda: jaxfit.fit(models.exponential, x, y, sigma, dtype=dtype),
        lambda: jaxfit.fit(decay, x, y, clip=3, shared=["rate"], dtype=dtype),
        lambda: jaxfit.fit_linear(np.vander(x[0], 14), y, dtype=dtype),
    ]:
        with pytest.raises(Lowered):
            call()
    products = [
        line
        for text in lowered
        for line in text.splitlines()
        if "dot_general" in line and "stablehlo" in line
    ]
    assert len(lowered) == 5
    assert products
    assert all("HIGHEST" in line for line in products)
    assert not any("xla_cpu" in text for text in lowered)
