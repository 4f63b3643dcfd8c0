"""Compiled programs on disk, and what does and does not need another."""

import json
import os
import subprocess
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit
from jaxfit._backend import cache, keys
from jaxfit._backend.tracing import Tracer

DEVICE = jax.devices()[0]
X = np.linspace(0.1, 2, 12)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFIT_CACHE_DIR", str(tmp_path))
    return tmp_path / "programs"


def times(factor, name=None):
    """Three times the factor, by way of the cache, and whether the program was traced."""
    traced = []

    def lower():
        traced.append(True)
        return jax.jit(lambda x: factor * x).lower(np.float32(0)), "notes"

    program, notes = cache.compiled(lower, DEVICE, {}, name or factor)
    assert notes == "notes"
    return float(program(np.float32(3))), bool(traced)


def test_a_hit_is_not_traced_and_the_folder_is_private(folder):
    assert [times(2), times(2), times(5)] == [(6, True), (6, False), (15, True)]
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))


def test_a_users_own_code_is_traced_but_compiled_once(folder, compilations):
    class Own(NamedTuple):
        pass

    assert [times(2, [Own()]), times(2, [Own()])] == [(6, True), (6, True)]
    assert len(compilations) == 1
    assert times(5, [Own()]) == (15, True)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:900] + b"?" + data[901:]],
)
def test_a_damaged_entry_is_replaced(folder, damage):
    times(2)
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [times(2), times(2)] == [(6, True), (6, False)]


def test_an_entry_under_anothers_name_is_not_used(folder):
    times(2), times(5)
    first, second = folder.iterdir()
    contents = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(contents)
    assert [times(2), times(5)] == [(6, True), (15, True)]


@pytest.mark.parametrize("part", ["_source", "_versions", "_hardware"])
def test_other_source_versions_or_hardware_compile_anew(folder, monkeypatch, part):
    times(2)
    monkeypatch.setattr(keys, part, lambda *_: "other")
    assert times(2) == (6, True)


def test_a_folder_that_others_can_write_to_is_not_read(folder):
    times(2)
    folder.chmod(0o777)
    assert times(2) == (6, True)


def test_a_folder_that_is_off_impossible_or_full_only_costs_time(folder, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(cache.os, "replace", full)
    assert [times(2), times(2)] == [(6, True)] * 2
    assert not list(folder.iterdir())
    monkeypatch.undo()
    (folder / "file").touch()
    for root in ("", folder / "file"):
        monkeypatch.setenv("JAXFIT_CACHE_DIR", str(root))
        assert [times(2), times(2)] == [(6, True)] * 2


def test_the_least_recently_used_go_first_and_other_files_stay(folder, monkeypatch):
    times(2), times(3)
    files = list(folder.iterdir())
    monkeypatch.setattr(cache, "_MOST_BYTES", 2.5 * files[0].stat().st_size)
    (folder / "notes.txt").touch()
    for file in folder.iterdir():
        os.utime(file, (0, 0))
    times(2), times(4)
    assert [times(2), times(4), times(3)] == [(6, False), (12, False), (9, True)]
    assert (folder / "notes.txt").exists()


def test_a_long_compile_says_so(folder, monkeypatch, caplog):
    class Elapsed(cache.Timer):
        def start(self):
            self.function()

    monkeypatch.setattr(cache, "Timer", Elapsed)
    monkeypatch.setattr(cache, "_told", -np.inf)
    times(2), times(3)
    assert caplog.text.count("compiling") == 1


def test_a_users_derivative_rule_is_never_taken_on_trust():
    def key(function):
        x = jax.ShapeDtypeStruct((), "float32")
        return keys.key(DEVICE, Tracer(lambda x, a: function(a * x), "f", x, 1).whole(3)[0])

    whole, by_argument = jax.custom_jvp(jnp.sin), jax.custom_jvp(jnp.sin)
    whole.defjvp(lambda primals, tangents: (jnp.sin(*primals), tangents[0]))
    by_argument.defjvps(lambda tangent, *_: tangent)
    assert key(whole) is key(by_argument) is None
    assert key(jax.nn.softplus) == key(jax.nn.softplus) != key(jnp.sin)
    assert key(jax.nn.softplus)


SCRIPT = """
import json, sys, jax, jax.numpy as jnp, numpy as np, jaxfit
events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
x = np.linspace(0.1, 2, 12)
def model(x, a):
    return a * {}
found = jaxfit.fit(model, x, 3 * x**2, p0=dict(a=1))
print(json.dumps([float(found.params["a"]), any("backend_compile" in e for e in events)]))
"""


def in_processes(*shapes, **environment):
    """Each one's fitted factor, and whether it compiled."""
    options = {"stdout": subprocess.PIPE, "env": os.environ | environment}
    runs = [subprocess.Popen([sys.executable, "-c", SCRIPT.format(s)], **options) for s in shapes]
    return [json.loads(run.communicate()[0]) for run in runs]


def test_processes_share_programs_and_see_an_edited_model(folder):
    assert [a for a, _ in in_processes("x**2", "x**2")] == pytest.approx([3, 3])
    same, edited = in_processes("x**2", "x**3")
    assert same == [pytest.approx(3), False]
    assert edited == [pytest.approx(3 * np.sum(X**5) / np.sum(X**6)), True]


@pytest.mark.slow
def test_a_model_that_calls_lapack_loads_in_a_new_process(folder):
    shape = "jnp.linalg.solve(jnp.diag(1 / x), x)"
    assert in_processes(shape) + in_processes(shape) == [[pytest.approx(3), c] for c in (1, 0)]


@pytest.mark.slow
def test_jaxs_own_cache_takes_its_place(folder, tmp_path):
    theirs = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    found = in_processes("x**2", **theirs) + in_processes("x**2", **theirs)
    assert [a for a, _ in found] == pytest.approx([3, 3])
    assert list((tmp_path / "jax").iterdir()) and not folder.exists()


def test_a_changed_number_in_a_closure_compiles_nothing(compilations):
    def at(z, power):
        return lambda x, a, rate: a * (x / (1 + z)) ** power * jnp.exp(-rate * x * z)

    for number, (z, power) in enumerate([(0.3, 1.5), (1, 2.0), (0.5, 0.5), (np.float64(2), 1.0)]):
        y = 3 * (X / (1 + z)) ** power * np.exp(-0.7 * X * z)
        compilations.clear()
        found = jaxfit.fit(at(z, power), X, y, 0.01, p0={"a": 2, "rate": 1})
        assert found.params == pytest.approx({"a": 3, "rate": 0.7})
        assert not (number and compilations)


def test_too_many_lengths_of_a_model_that_mixes_points_are_refused_at_once(compilations):
    x = [np.linspace(0, 1, length) for length in range(10, 310)]
    with pytest.raises(ValueError, match=r"300 lengths.*another predictor"):
        jaxfit.fit(lambda x, a, b: a * jnp.cumsum(jnp.exp(-b * x)), x, x, p0=[1, 1])
    assert not compilations
