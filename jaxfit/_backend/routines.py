"""Has XLA compile a stretch of small operations as one machine-code routine.

On a CPU each operation is otherwise dispatched by itself, which costs more than the operation does
on a chunk that fits the cache. XLA does this to very small loops on its own; the attribute here
asks it to for larger ones. Outside ``routine``, as in code that is traced ``for_accelerator``,
``subroutine`` and ``once`` do nothing. The file ends with the forms of stacking and indexing that a
routine can hold.

XLA may take a routine apart again, which changes no answer and costs up to a third of the speed.
It does so at a loop whose body has work for several threads: make that body a ``subroutine``.
``TF_CPP_MIN_LOG_LEVEL=0 TF_CPP_VMODULE=thunk_emitter=2`` shows where, with "as a call thunk".
"""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from math import prod
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn

from jaxfit._backend.jaxprs import equations
from jaxfit._backend.rewrites import rewritten

# A routine cannot call XLA's run-time library (sort, scatter, dot, FFT, LAPACK, callbacks).
_SELF_CONTAINED = frozenset(
    """
    abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh bitcast_convert_type
    broadcast_in_dim cbrt ceil clamp closed_call concatenate cond convert_element_type copy cos cosh
    custom_jvp_call div dynamic_slice dynamic_update_slice eq erf erf_inv erfc exp exp2 expm1 floor
    gather ge gt integer_pow iota is_finite jit le lgamma log log1p logistic lt max min mul ne neg
    not or pad pow reduce reduce_and reduce_max reduce_min reduce_or reduce_sum rem reshape round
    rsqrt scan select_n shift_right_arithmetic shift_right_logical sign sin sinh slice split sqrt
    square squeeze stack stop_gradient sub tan tanh tile transpose unstack while xla_metadata_value
    xor
    """.split()  # noqa: SIM905
)
# A program that holds routines must be compiled with these.
ROUTINE_OPTIONS = {
    "xla_backend_optimization_level": 1,  # for such short loops more is only slower
    "xla_cpu_experimental_ynn_fusion_type": "",  # a routine cannot call the YNNPACK library
    # Nor can it call the thread pool. And folding moves constants in, leaving arguments unread.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,constant_folding",
    # With this it sees less work for several threads, for which it would take a routine apart.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
_target = ContextVar("what the code is being traced for", default="")

_STAGE_ROWS = 8  # rows, and also the numbers in a vector
_REDUCTIONS: dict[str, Callable] = {
    "reduce_sum": lax.reduce_sum,
    "reduce_min": lax.reduce_min,
    "reduce_max": lax.reduce_max,
    "reduce_and": lax.reduce_and,
    "reduce_or": lax.reduce_or,
    "argmin": lax.reduce_min,
    "argmax": lax.reduce_max,
}


def routine(function: Callable) -> Callable:
    """``function`` as one routine if it can be one, and otherwise as its subroutines."""
    return _traced_for("routine", lambda *args: _as_routine(function, args, _vectorising))


def for_accelerator(function: Callable) -> Callable:
    """``function``, traced in the forms that a GPU runs fastest."""
    return _traced_for("accelerator", function)


def subroutine(function: Callable) -> Callable:
    """A part that is fused with nothing around it, and is a routine even if the whole is not."""
    return lambda *args: _as_routine(function, args) if in_routine() else function(*args)


def once(values: Any) -> Any:
    """The values, stored. XLA would otherwise work them out anew for each of their readers."""
    return _marked(_same)(values) if in_routine() else values


def in_routine() -> bool:
    """Whether the caller is being traced inside ``routine``."""
    return _target.get() == "routine"


def on_accelerator() -> bool:
    """Whether the caller is being traced inside ``for_accelerator``."""
    return _target.get() == "accelerator"


def _traced_for(target: Literal["routine", "accelerator"], function: Callable) -> Callable:
    def call(*args: Any) -> Any:
        token = _target.set(target)
        try:
            return function(*args)
        finally:
            _target.reset(token)

    return call


def _as_routine(function: Callable, args: tuple, rule: Callable | None = None) -> Any:
    """``function(*args)`` rewritten by ``rule``, and marked unless it calls XLA's library."""
    closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    jaxpr = rewritten(closed.jaxpr, rule) if rule else closed.jaxpr

    def replay(consts: Any, *leaves: Any) -> Any:
        return jax.core.eval_jaxpr(jaxpr, consts, *leaves)

    # XLA aborts on an outermost routine with an argument that it never reads. The outer of two
    # hands every argument to the inner, and so reads them all.
    possible = all(eqn.primitive.name in _SELF_CONTAINED for eqn in equations(closed.jaxpr))
    call = _marked(_marked(replay)) if possible else replay
    outputs = call(closed.consts, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _marked(function: Callable) -> Callable:
    """``function`` as a call that XLA keeps whole and compiles as one kernel."""

    def call(*args: Any) -> Any:
        outputs = jax.jit(function)(*args)
        return set_xla_metadata(outputs, xla_cpu_small_call="true", inlineable="false")

    return call


def _same(values: Any) -> Any:
    return values


def _vectorising(eqn: JaxprEqn) -> Callable | None:
    """What to put in the place of an operation that XLA would do one number at a time."""
    if eqn.primitive.name == "rsqrt":  # unless the root is stored, XLA makes this an rsqrt again
        return lambda square: 1 / once(lax.sqrt(square))
    return in_stages(eqn, once)


def in_stages(eqn: JaxprEqn, store: Callable[[Array], Array]) -> Callable | None:
    """What to put in the place of a reduction over a chunk's points. ``store`` ends a stage.

    Inside a routine XLA vectorises only short reductions, so a long one is made of several.
    """
    name = eqn.primitive.name
    if name not in _REDUCTIONS or len(eqn.params["axes"]) != 1:
        return None
    (axis,), shape = eqn.params["axes"], eqn.invars[0].aval.shape  # type: ignore[attr-defined]
    unit = _STAGE_ROWS if axis == len(shape) - 1 else 1  # each part must still fill its vectors

    def parts(length: int) -> int:
        equal = [count for count in range(2, _STAGE_ROWS + 1) if length % (count * unit) == 0]
        return max(equal, default=1) if length > 2 * _STAGE_ROWS else 1

    def staged(values: Array, reduce: Callable = _REDUCTIONS[name]) -> Array:
        while (count := parts(values.shape[axis])) > 1:
            values = values.reshape(*shape[:axis], count, -1, *shape[axis + 1 :])
            values = store(reduce(values, (axis,)))
        return reduce(values, (axis,))

    def position(values: Array) -> Array:
        best = (values == jnp.expand_dims(staged(values), axis)) | jnp.isnan(values)
        index = lax.broadcasted_iota(eqn.params["index_dtype"], shape, axis)
        return staged(jnp.where(best, index, shape[axis]), lax.reduce_min)

    if parts(shape[axis]) == 1 or prod(shape) < _STAGE_ROWS * shape[axis]:
        return None
    return position if name.startswith("arg") else staged


def for_each(function: Callable, *arrays: Any) -> Any:
    """``vmap(function)(*arrays)`` for a function that calls LAPACK: on a CPU, one at a time.

    jaxlib splits a batched call over XLA's thread pool and waits for it from inside that pool. Once
    as many calls are under way as there are threads, they all wait for ever.
    """
    return lax.platform_dependent(
        arrays,
        cpu=lambda arrays: lax.map(lambda each: function(*each), arrays),
        default=lambda arrays: jax.vmap(function)(*arrays),
    )


def stack(rows: Sequence[Array]) -> Array:
    """``jnp.stack``, on a CPU as plain copies: fused with other work, it stops that vectorising."""
    if on_accelerator():
        return jnp.stack(rows)
    return once(jnp.concatenate(once(list(rows)))).reshape(len(rows), *rows[0].shape)


@jax.custom_vjp
def entries(vector: Array) -> list[Array]:
    """``list(vector)``. The work on its gradient's entries is kept apart, so that it vectorises."""
    return once(list(vector))


entries.defvjp(
    lambda vector: (entries(vector), None),
    lambda _, changes: (once(jnp.stack(once(changes))),),
)


def pick(array: Array, indices: Sequence[int]) -> Array:
    """``array[indices]``, as a slice if they are consecutive."""
    first, end = indices[0], indices[0] + len(indices)
    if [*indices] == [*range(first, end)]:
        return array[first:end]
    rows = array.at[np.array(indices)]
    return once(rows.get(wrap_negative_indices=False, mode="promise_in_bounds"))


def placed(rows: Any, indices: Iterable[int], into: Array) -> Array:
    """``into.at[indices].set(rows)``, without a scatter."""
    for index, row in zip(indices, rows, strict=True):
        into = jnp.where(np.arange(len(into))[:, None] == index, row, into)
    return into


def numbers(array: Array) -> Array:
    """Each row's number, as a column."""
    return lax.broadcasted_iota(jnp.int32, (len(array), 1), 0)
