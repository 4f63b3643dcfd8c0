"""Has XLA compile a stretch of small operations as one machine-code routine.

On a CPU each operation is otherwise dispatched by itself, which costs more than the operation does
on a chunk that fits the cache. XLA does this to very small loops on its own; the attribute here
asks it to for larger ones. Nothing is fused across a routine's edge, so that what one returns is
computed once, however many sums read it.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn, jaxprs_in_params

# A routine cannot call XLA's run-time library (sort, scatter, dot, FFT, LAPACK, callbacks).
_SELF_CONTAINED = frozenset(
    """
    abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh bitcast_convert_type
    broadcast_in_dim cbrt ceil clamp closed_call concatenate cond convert_element_type copy cos cosh
    custom_jvp_call div dynamic_slice dynamic_update_slice eq erf erf_inv erfc exp exp2 expm1 floor
    gather ge gt integer_pow iota is_finite jit le lgamma log log1p logistic lt max min mul ne neg
    not or pad pow reduce reduce_and reduce_max reduce_min reduce_or reduce_sum rem reshape round
    rsqrt scan select_n shift_right_arithmetic sign sin sinh slice split sqrt square squeeze stack
    stop_gradient sub tan tanh tile transpose unstack while xla_metadata_value xor
    """.split()  # noqa: SIM905
)


def routine(function: Callable) -> Callable:
    """``function`` as one routine if it can be one, and otherwise as it is."""

    def call(*args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)

        def replay(consts: Any, *leaves: Any) -> Any:
            return jax.core.eval_jaxpr(closed.jaxpr, consts, *leaves)

        inputs = closed.consts, *jax.tree.leaves(args)
        if all(eqn.primitive.name in _SELF_CONTAINED for eqn in equations(closed.jaxpr)):
            # XLA aborts on an outermost routine with an argument that it never reads. The outer
            # of two hands every argument to the inner, and so reads them all.
            outputs = _marked(_marked(replay))(*inputs)
        else:
            outputs = replay(*inputs)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return call


def _marked(function: Callable) -> Callable:
    def call(*args: Any) -> Any:
        outputs = jax.jit(function)(*args)
        return set_xla_metadata(outputs, xla_cpu_small_call="true", inlineable="false")

    return call


def equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    """A jaxpr's equations, with those of the calls and loops inside it."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)
