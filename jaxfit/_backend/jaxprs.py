"""Reading a jaxpr: the questions about a model that its trace answers, so that the user need not.

Is it the same computation as before? Does each point's value depend on that point alone? In which
inputs is it affine? Where a primitive leaves doubt, the answer is the one that is safe but slower.
"""

import hashlib
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var, jaxprs_in_params

_CONTROL_FLOW = {"while", "scan", "cond"}
_CALLS = {"jit", "closed_call", "custom_jvp_call", "remat2", *_CONTROL_FLOW}


# What it holds


def equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    """A jaxpr's equations, with those of the calls and loops inside it."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def numpy_constants(closed: Any) -> list[np.ndarray]:
    """The NumPy arrays in a closed jaxpr, at any depth. Those of no dimensions are literals."""
    jaxpr = getattr(closed, "jaxpr", closed)
    atoms = [*jaxpr.outvars, *(var for eqn in jaxpr.eqns for var in eqn.invars)]
    values = [*getattr(closed, "consts", ()), *(v.val for v in atoms if type(v) is Literal)]
    found = [value for value in values if isinstance(value, np.ndarray)]
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _CALLS:
            params = (*eqn.params.values(), *eqn.params.get("branches", ()))
            found += [
                c for inner in params if hasattr(inner, "eqns") for c in numpy_constants(inner)
            ]
    return found


def copies(consts: Sequence) -> list:
    """Plain copies of a trace's constants, which may be views of arrays that will change."""
    return [c if isinstance(c, jax.core.Tracer) else np.array(c) for c in consts]


def detached(closed: Any) -> Any:
    """The closed jaxpr with copies of all that it holds, in its equations and loops too."""
    return _with_copies(closed, copies(closed.consts))


def with_numbers_as_constants(closed: Any) -> Any:
    """The closed jaxpr with its real literals as further constants, which no program bakes in."""
    variables, numbers = [], []

    def lifted(atom: Any) -> Any:
        if not (isinstance(atom, Literal) and atom.aval.dtype.kind == "f"):  # type: ignore[attr-defined]
            return atom
        variables.append(Var(atom.aval))
        numbers.append(np.array(atom.val, atom.aval.dtype))  # type: ignore[attr-defined]
        return variables[-1]

    def with_lifted(eqn: JaxprEqn) -> JaxprEqn:
        # A power of ten is quicker with its base known, and that is the formula's own.
        kept = int(eqn.primitive.name == "pow" and getattr(eqn.invars[0], "val", None) == 10)
        return eqn.replace(invars=[*eqn.invars[:kept], *map(lifted, eqn.invars[kept:])])

    eqns = list(map(with_lifted, closed.eqns))
    jaxpr = closed.jaxpr.replace(eqns=eqns, constvars=[*closed.jaxpr.constvars, *variables])
    return closed.replace(jaxpr=jaxpr, consts=[*closed.consts, *numbers])


def _with_copies(closed: Any, consts: list) -> Any:
    def own(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(own, value))
        if _is_array_literal(value):
            return Literal(value.val.copy(), value.aval)
        if hasattr(value, "consts"):
            inner = [c.copy() if isinstance(c, np.ndarray) else c for c in value.consts]
            return _with_copies(value, inner)
        return value

    def copied(eqn: JaxprEqn) -> JaxprEqn:
        if any(map(_is_array_literal, eqn.invars)):
            eqn = eqn.replace(invars=list(map(own, eqn.invars)))
        # Most jitted functions are jax.numpy's own, whose derivatives JAX caches by identity.
        holds_arrays = getattr(eqn.params.get("jaxpr"), "consts", None)
        if holds_arrays or eqn.primitive.name in _CONTROL_FLOW:
            eqn = eqn.replace(params={name: own(value) for name, value in eqn.params.items()})
        return eqn

    jaxpr = closed.jaxpr.replace(eqns=list(map(copied, closed.eqns)))
    return closed.replace(jaxpr=jaxpr, consts=consts)


def _is_array_literal(var: Any) -> bool:
    return isinstance(var, Literal) and isinstance(var.val, np.ndarray)


# Whether it is the same computation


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
        return (repr(value) if type(value).__hash__ is None else value) if shapes else None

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


def _is_rule(key: str) -> bool:
    """Custom derivatives are held as functions that are new with each trace."""
    return key.endswith(("_thunk", "_fun", "bwd", "out_trees"))


# Whether it is pointwise

# These can move values along an axis and leave its length alone.
_MIXING = (
    *("cum", "sort", "rev", "conv_", "reduce_window"),
    *("fft", "scatter", "pad", "iota", "random"),
)
# What these do with an axis cannot be seen.
_OPAQUE = ("callback", "ffi", "custom_", "dynamic_update", "triangular", "tridiagonal", "top_k")


def keeps_points_apart(jaxpr: Any, size: int) -> bool:
    """Whether no value ever passes along the axis of length ``size``, which no other axis has."""
    return all(_keeps_axis(eqn, size) for eqn in equations(getattr(jaxpr, "jaxpr", jaxpr)))


def is_elementwise(jaxpr: Any, size: int) -> bool:
    """Whether every array that runs along the points has no other axis."""
    results = (var for eqn in equations(getattr(jaxpr, "jaxpr", jaxpr)) for var in eqn.outvars)
    shapes = {getattr(var.aval, "shape", ()) for var in results}
    return all(len(shape) == 1 for shape in shapes if size in shape)


def _keeps_axis(eqn: JaxprEqn, size: int) -> bool:
    inputs, outputs = ([getattr(v.aval, "shape", ()) for v in s] for s in (eqn.invars, eqn.outvars))
    if not any(size in shape for shape in (*inputs, *outputs)):
        return True
    name = eqn.primitive.name
    if name in _CALLS:  # it is judged by the equations inside it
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


# In which inputs it is affine

# These are linear in all of their operands at once.
_LINEAR = {
    *("broadcast_in_dim", "concatenate", "stack", "unstack", "split", "slice", "squeeze"),
    *("transpose", "reshape", "copy", "copy_p", "reduce_sum", "add", "add_any", "sub", "neg"),
    *("real", "imag", "complex", "conj"),
}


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
        if name in _LINEAR or to_float or (name == "select_n" and not operands[0]):
            result = max(operands)
        elif name in ("mul", "dot_general") or (name == "div" and not operands[1]):
            result = sum(operands)
        else:
            result = 2 * any(operands)
        known.update(dict.fromkeys(eqn.outvars, result))
    return [degree(var) for var in jaxpr.outvars]


# Whether it calls LAPACK

_LAPACK = {"cholesky", "eig", "eigh", "lu", "qr", "schur", "svd", "triangular_solve"}


def calls_lapack(jaxpr: Any) -> bool:
    """If so, a CPU must take its curves one at a time: ``routines.for_each`` says why."""
    return any(eqn.primitive.name in _LAPACK for eqn in equations(jaxpr))
