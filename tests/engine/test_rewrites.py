"""The forms that computations are rewritten into for speed give what the plain ones do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxfit
from benchmarks import workloads
from jaxfit._backend import programs
from jaxfit._backend.rewrites import quicker, rewritten
from jaxfit._backend.routines import ROUTINE_OPTIONS, entries, in_stages, once, routine, subroutine
from jaxfit._backend.subexpressions import streamlined
from jaxfit._backend.sums import matvec
from tests.engine.common import scipy_fit, values


def rewrite(function, rule, *args):
    closed = jax.make_jaxpr(function)(*args)
    jaxpr = rewritten(closed.jaxpr, rule)
    assert str(jaxpr) != str(closed.jaxpr)
    return lambda *args: jax.core.eval_jaxpr(jaxpr, closed.consts, *args)


@pytest.mark.parametrize(("shape", "axis"), [((72, 8), 0), ((8, 256), 1)])
def test_reductions_in_stages_agree_with_numpy(shape, axis):
    def reductions(xp, a):
        names = "sum", "min", "max", "argmin", "argmax"
        flags = xp.any(a > 8, axis), xp.all(a > 0, axis)
        return *(getattr(xp, name)(a, axis) for name in names), *flags

    array = np.random.default_rng(0).integers(0, 10, shape).astype(np.float32)  # with many ties
    array[3, 5], array[6, 2] = np.nan, -np.inf
    staged = rewrite(lambda a: reductions(jnp, a), lambda e: in_stages(e, lambda a: a), array)
    for found, expected in zip(jax.jit(staged)(array), reductions(np, array), strict=True):
        assert_array_equal(found, expected)


def test_a_quotient_keeps_its_value_and_has_the_textbook_derivatives():
    above, below = np.array([3.0, -7.0, 1e200]), np.array([49.0, 0.1, 1e200])
    with jax.enable_x64(True):
        divide = rewrite(jnp.divide, quicker, above, below)
        slopes = jax.grad(lambda *args: divide(*args)[0].sum(), (0, 1))(above, below)
        assert_array_equal(divide(above, below)[0], above / below)
    assert_allclose(slopes, [1 / below, -above / below / below], rtol=1e-15)


@pytest.mark.parametrize("looped", [False, True])
def test_many_parameters_with_and_without_reverse_mode(looped):
    def lines(xp, x, *params):
        peaks = zip(params[::3], params[1::3], params[2::3], strict=True)
        return sum(height / (1 + ((x - at) / width) ** 2) for height, at, width in peaks)

    def model(x, *params):
        y = lines(jnp, x, *params)
        if looped:  # a while loop has no reverse mode
            y = jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, 2 * s[1]), (0, y / 2))[
                1
            ]
        return y

    x, start = np.linspace(0, 12, 70), [3, 2, 0.5, 5, 6, 0.8, 2, 10, 0.4]
    y = lines(np, x, *start) + np.random.default_rng(0).normal(0, 0.05, 70)
    result = jaxfit.fit(model, x, y, 0.05, p0=start)
    expected = scipy_fit(lambda *args: lines(np, *args), x, y, 0.05, start)
    assert_allclose(values(result.params), expected.x, rtol=1e-6)
    assert_allclose(result.cov, np.linalg.inv(expected.jac.T @ expected.jac), rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize("finish", [jnp.abs, jnp.sort])  # a sort leaves only the parts as routines
def test_a_routine_may_take_large_constants_and_leave_arguments_unread(finish):
    table, x = np.arange(5000, dtype=np.float32), np.ones(5000, np.float32)

    def function(x, unread):
        doubled = 2 * jnp.asarray(table)
        return finish(subroutine(lambda: x * doubled)() + once(doubled) + table)

    compiled = jax.jit(routine(function), compiler_options=ROUTINE_OPTIONS)
    with jax.default_device("cpu"):
        assert_array_equal(compiled(x, x + 1), 5 * table)


def test_a_streamlined_pass_does_each_thing_once_and_gives_the_same(capsys):
    def terms(rate, x):
        jax.debug.print("a pass")
        shared = [((x * jnp.exp(rate) + 1) * x + 2) * x + 3 for _ in range(4)]
        jnp.cos(x)  # which nothing reads
        return [jnp.where(x > k, value, k) for k, value in enumerate(shared)]

    def run(rate, x):
        each = streamlined(lambda x: terms(rate, x), x)
        traced.append(str(jax.make_jaxpr(each)(x)))
        return each(x)

    traced, x = [], np.linspace(0, 5, 16, dtype=np.float32)
    found = jax.jit(routine(run), compiler_options=ROUTINE_OPTIONS)(np.float32(0.3), x)
    cubic = np.polyval([np.exp(0.3), 1, 2, 3], x)
    assert_allclose(found, [np.where(x > k, cubic, k) for k in range(4)], rtol=1e-6)
    counts = {name: traced[0].count(f"= {name} ") for name in ("exp", "cos", "mul")}
    assert counts == {"exp": 0, "cos": 0, "mul": 3}
    assert "xla_cpu_small_call" in traced[0]  # the cubic is stored
    jax.effects_barrier()
    assert capsys.readouterr().out == "a pass\n"


def test_gradients_that_are_written_by_hand_and_the_inverse_root():
    matrix, vector = np.arange(9.0).reshape(3, 3), np.array([0.5, 2, 1])

    def total(vector):
        return sum(map(jax.lax.rsqrt, entries(matvec(matrix, vector))))

    value, gradient = jax.jit(routine(jax.value_and_grad(total)))(vector)
    assert_allclose(value, ((matrix @ vector) ** -0.5).sum(), rtol=1e-6)
    assert_allclose(gradient, -0.5 * (matrix @ vector) ** -1.5 @ matrix, rtol=1e-6)


def kernel_counts(monkeypatch, name):
    """For each program of a standard fit, how many kernels XLA's run time has to dispatch."""
    compile_program, counts = programs.program.__wrapped__, []

    def counting(*args):
        program = compile_program(*args)
        # The saved program lists its steps, each with its kind as a protobuf string.
        counts.append(program.call.runtime_executable().serialize().count(b"\n\x06kernel"))
        return program

    monkeypatch.setattr(programs, "program", counting)
    monkeypatch.setenv("JAXFIT_CACHE_DIR", "")
    job = workloads.STANDARD[name](60)
    with jax.default_device("cpu"):
        assert jaxfit.fit(job.model(jnp), job.x, job.y, job.sigma, p0=job.p0).ok.all()
    return counts


@pytest.mark.parametrize("name", workloads.STANDARD)
def test_a_plain_fit_is_compiled_as_one_routine(monkeypatch, name):
    (count,) = kernel_counts(monkeypatch, name)
    assert 1 <= count <= 3  # XLA may fill a constant array outside it


def test_a_fit_whose_routine_is_lost_is_many_kernels(monkeypatch):
    monkeypatch.setattr("jaxfit._backend.routines._marked", lambda function: function)
    assert min(kernel_counts(monkeypatch, "binding")) > 50
