"""Reading and rewriting traced computations: what a jaxpr tells of a model."""

import hashlib
import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

Rule = Callable[[JaxprEqn], Callable | None]

_REARRANGING = {
    *("broadcast_in_dim", "concatenate", "stack", "unstack", "split", "slice", "squeeze"),
    *("transpose", "reshape", "copy", "copy_p", "reduce_sum", "add", "add_any", "sub", "neg"),
    *("real", "imag", "complex", "conj"),
}
_CALLS = {"jit", "closed_call", "custom_jvp_call", "checkpoint", "remat", "while", "scan", "cond"}
# These can move values along an axis and leave its length alone.
_MIXING = (
    "cum",
    "sort",
    "rev",
    "conv_",
    "reduce_window",
    "fft",
    "scatter",
    "pad",
    "iota",
    "random",
)
_OPAQUE = ("callback", "ffi", "custom_", "dynamic_update", "triangular", "tridiagonal", "top_k")

_PRIMITIVES = {"cholesky", "eig", "eigh", "lu", "qr", "schur", "svd", "triangular_solve"}


def equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    """A jaxpr's equations, with those of the calls and loops inside it."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def rewritten(jaxpr: Any, rule: Rule) -> Any:
    """The jaxpr with each equation for which ``rule`` gives a function replaced by a call of it."""

    def within(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(within, value))
        return rewritten(value, rule) if hasattr(value, "eqns") else value

    def replaced(eqn: JaxprEqn) -> JaxprEqn:
        if function := rule(eqn):
            (call,) = jax.make_jaxpr(jax.jit(function))(*(var.aval for var in eqn.invars)).eqns
            return call.replace(invars=eqn.invars, outvars=eqn.outvars)
        if not any(
            rule(each) for jaxpr in jaxprs_in_params(eqn.params) for each in equations(jaxpr)
        ):
            return eqn
        return eqn.replace(params={name: within(value) for name, value in eqn.params.items()})

    if getattr(jaxpr, "jaxpr", jaxpr) is not jaxpr:  # it is closed over constants
        return jaxpr.replace(jaxpr=rewritten(jaxpr.jaxpr, rule))
    return jaxpr.replace(eqns=[replaced(eqn) for eqn in jaxpr.eqns])


def signature(jaxpr: Any, shapes: bool = True) -> Hashable:
    """A value that is equal for jaxprs that compute the same function of inputs and constants.

    A jaxpr's text would not do: it leaves out the arrays inside nested calls.
    """
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    numbers: dict[Any, int] = {}

    def name(var: Any) -> Hashable:
        if isinstance(var, Literal):
            return np.asarray(var.val).tobytes(), var.aval
        return numbers.setdefault(var, len(numbers))

    def describe(value: Any) -> Hashable:
        if hasattr(value, "eqns"):
            consts = [np.asarray(const).tobytes() for const in getattr(value, "consts", ())]
            return signature(value, shapes), *consts
        if isinstance(value, tuple | list):
            return tuple(map(describe, value))
        return (value if isinstance(value, Hashable) else repr(value)) if shapes else None

    inputs = [(name(v), v.aval if shapes else None) for v in (*jaxpr.constvars, *jaxpr.invars)]
    steps = [
        (
            eqn.primitive.name,
            *map(name, (*eqn.invars, *eqn.outvars)),
            *(describe(value) for key, value in eqn.params.items() if not _is_rule(key)),
        )
        for eqn in jaxpr.eqns
    ]
    return *inputs, *steps, *map(name, jaxpr.outvars)


def digest(closed: Any) -> str:
    """A hash of a closed jaxpr and its constants that, unlike ``hash``, another process shares."""
    text = repr((signature(closed), [np.asarray(const).tobytes() for const in closed.consts]))
    return hashlib.sha256(re.sub(" at 0x[0-9a-f]+", "", text).encode()).hexdigest()


def keeps_points_apart(jaxpr: Any, size: int) -> bool:
    """Whether no value ever passes along the axis of length ``size``, which no other axis has."""
    return all(_keeps_axis(eqn, size) for eqn in equations(getattr(jaxpr, "jaxpr", jaxpr)))


def is_elementwise(jaxpr: Any, size: int) -> bool:
    """Whether every array that runs along the points has no other axis."""
    results = (var for eqn in equations(getattr(jaxpr, "jaxpr", jaxpr)) for var in eqn.outvars)
    shapes = {getattr(var.aval, "shape", ()) for var in results}
    return all(len(shape) == 1 for shape in shapes if size in shape)


def degrees(jaxpr: Any, inputs: list[int]) -> list[int]:
    """Each output's degree, given the inputs': 0 if constant, 1 if affine, and otherwise more."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))

    def degree(var: Any) -> int:
        return 0 if isinstance(var, Literal) else known.get(var, 0)

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, [degree(var) for var in eqn.invars]
        if name == "jit":
            known.update(zip(eqn.outvars, degrees(eqn.params["jaxpr"], operands), strict=True))
            continue
        to_float = name == "convert_element_type" and eqn.params["new_dtype"].kind in "fc"
        if name in _REARRANGING or to_float or (name == "select_n" and not operands[0]):
            result = max(operands)
        elif name in ("mul", "dot_general") or (name == "div" and not operands[1]):
            result = sum(operands)
        else:
            result = 2 * any(operands)
        known.update(dict.fromkeys(eqn.outvars, result))
    return [degree(var) for var in jaxpr.outvars]


def _is_rule(key: str) -> bool:
    """Custom derivatives are held as functions that are new with each trace."""
    return key.endswith(("_thunk", "_fun", "bwd", "out_trees"))


def _keeps_axis(eqn: JaxprEqn, size: int) -> bool:
    inputs, outputs = ([getattr(v.aval, "shape", ()) for v in s] for s in (eqn.invars, eqn.outvars))
    if not any(size in shape for shape in (*inputs, *outputs)):
        return True
    name = eqn.primitive.name
    if name in _CALLS:
        return eqn.params.get("length") != size
    if name.startswith(_MIXING) or any(word in name for word in _OPAQUE):
        return False
    if name in ("gather", "dynamic_slice") and size in inputs[0]:
        return False
    if (
        name == "reshape"
        and len({tuple(n for n in s if n != 1) for s in (inputs[0], *outputs)}) > 1
    ):
        return False
    return all(shape.count(size) == 1 for shape in outputs)


def for_each(function: Callable, *arrays: Any) -> Any:
    """``vmap(function)(*arrays)``, but one at a time on a CPU."""
    return jax.lax.platform_dependent(
        arrays,
        cpu=lambda arrays: jax.lax.map(lambda each: function(*each), arrays),
        default=lambda arrays: jax.vmap(function)(*arrays),
    )


def calls_lapack(jaxpr: Any) -> bool:
    return any(eqn.primitive.name in _PRIMITIVES for eqn in equations(jaxpr))


def quicker(eqn: JaxprEqn) -> Callable | None:
    """What to put in the place of a real ``**`` or ``/``."""
    name, types = eqn.primitive.name, [getattr(var.aval, "dtype", None) for var in eqn.invars]
    if name == "div" and types[0] in (np.float32, np.float64):
        return _quotient
    if name != "pow" or any(kind != np.float64 for kind in types):
        return None
    base = eqn.invars[0]
    if isinstance(base, Literal) and 0 < float(base.val) < np.inf and float(base.val) != 1:
        return lambda _, exponent: jnp.exp(exponent * np.log(float(base.val)))
    return _power


@jax.custom_jvp
def _power(base: Array, exponent: Array) -> Array:
    size = jnp.exp(exponent * jnp.log(jnp.abs(base)))
    whole, even = (jnp.round(value) == value for value in (exponent, exponent / 2))
    value = jnp.where(base < 0, jnp.where(even, size, jnp.where(whole, -size, jnp.nan)), size)
    return jnp.where((exponent == 0) | (base == 1), 1, value)


def _power_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (base, exponent), (by_base, by_exponent) = primals, tangents
    value = _power(base, exponent)
    safe = jnp.where(base == 0, 1, base)
    change = []
    if not isinstance(by_base, SymbolicZero):
        at_zero = jnp.where(exponent < 1, jnp.inf, exponent == 1)
        change.append(by_base * jnp.where(base == 0, at_zero, exponent * value / safe))
    if not isinstance(by_exponent, SymbolicZero):
        change.append(by_exponent * value * jnp.where(base == 0, 0, jnp.log(jnp.abs(base))))
    return value, sum(change[1:], change[0])


_power.defjvp(_power_jvp, symbolic_zeros=True)


@jax.custom_jvp
def _quotient(above: Array, below: Array) -> Array:
    return above / below


def _quotient_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (above, below), (by_above, by_below) = primals, tangents
    value = _quotient(above, below)
    change = [] if isinstance(by_above, SymbolicZero) else [by_above]
    if not isinstance(by_below, SymbolicZero):
        change.append(-value * by_below)
    return value, jnp.broadcast_to(sum(change[1:], change[0]) * (1 / below), value.shape)


_quotient.defjvp(_quotient_jvp, symbolic_zeros=True)
