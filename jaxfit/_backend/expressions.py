"""A traced model as a tree of arithmetic, for code that reasons about what its parameters do.

Calls are inlined and conversions dropped, so that the tree is the formula as its author wrote it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxfit._backend.rewrites import quicker

_INLINED = {"jit", "closed_call", "custom_jvp_call", "checkpoint", "remat"}
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "cbrt": 1 / 3, "square": 2}
_OPERATIONS = {
    **{name: name for name in "add sub mul div neg abs pow exp log log1p logistic".split()},  # noqa: SIM905
    **dict.fromkeys(["lt", "le", "gt", "ge"], "compare"),
    **dict.fromkeys(["max", "min"], "extreme"),
    **dict.fromkeys(["sin", "cos", "tan"], "wave"),
    **dict.fromkeys(["expm1", "exp2"], "exp"),
    **dict.fromkeys(["eq", "ne", "is_finite", "and", "or", "not"], "logic"),
    **dict.fromkeys(["convert_element_type", "broadcast_in_dim", "reshape", "squeeze"], "same"),
    **dict.fromkeys(["copy", "stop_gradient", "real", "imag", "reduce_sum", "cumsum"], "same"),
    "add_any": "add",
    "select_n": "select",
}


@dataclass(frozen=True, eq=False)
class Expression:
    """One value in a model.

    Its ``operation`` is ``x``, ``parameter`` or ``constant`` for a leaf, and otherwise one of:

    - ``add sub mul div neg abs exp log log1p logistic``;
    - ``power``, to the fixed ``number``, and ``pow``, to an exponent that is an operand;
    - ``wave`` (sin, cos, tan), ``compare``, ``extreme`` (max, min), ``logic`` and ``select``;
    - ``interp``, of a place, a table's x and its y;
    - ``same``, which rearranges or adds up values of one kind;
    - ``function``, for any other of one argument, and ``opaque`` for all the rest.
    """

    operation: str
    operands: tuple["Expression", ...] = ()
    number: Any = None  # of a predictor or a parameter; an exponent; a literal constant's value
    parameters: frozenset[int] = frozenset()  # that it depends on
    predictors: frozenset[int] = frozenset()  # likewise
    depth: int = 0
    compute: Callable = lambda: None  # its value, from those of the operands
    primitive: str = ""  # JAX's own name for the operation

    def evaluate(self, x: Sequence[Any], params: Any, known: dict | None = None) -> Any:
        """Its value for one point, or one curve. ``params`` need hold only those that it reads."""
        known = {} if known is None else known
        if self.operation == "x":
            return self.compute(x[self.number])
        if self.operation == "parameter":
            return params[self.number]
        if self not in known:
            known[self] = self.compute(*(each.evaluate(x, params, known) for each in self.operands))
        return known[self]

    def walk(self, through: Callable[["Expression"], Any] = bool) -> Iterator["Expression"]:
        """Itself and, once each, the operands of whatever it gives for which ``through`` holds."""
        seen, waiting = {self}, [self]
        while waiting:
            yield (node := waiting.pop())
            for operand in reversed(node.operands) if through(node) else ():
                if operand not in seen:
                    seen.add(operand)
                    waiting.append(operand)


def expression_of(function: Any, parameters: int, constants: Sequence | None = None) -> Expression:
    """The tree of a traced model. Without its ``constants``, it cannot be evaluated."""
    jaxpr = function.jaxpr
    x = [
        Expression("x", (), i, predictors=frozenset([i]), compute=partial(_shaped, var.aval.shape))
        for i, var in enumerate(jaxpr.invars[: len(jaxpr.invars) - parameters])
    ]
    params = [Expression("parameter", (), i, frozenset([i])) for i in range(parameters)]
    return _read(jaxpr, constants or [None] * len(jaxpr.constvars), [*x, *params])[0]


def _read(jaxpr: Any, constants: Sequence, inputs: Sequence[Expression]) -> list[Expression]:
    known = dict(zip(jaxpr.constvars, map(_constant, constants), strict=True))
    known.update(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> Expression:
        return _constant(var.val, literal=True) if isinstance(var, Literal) else known[var]

    for eqn in jaxpr.eqns:
        operands = tuple(map(read, eqn.invars))
        if eqn.primitive.name in _INLINED and eqn.params.get("name") != "_interp":
            closed = next(value for value in eqn.params.values() if hasattr(value, "eqns"))
            (inner,) = jaxprs_in_params(eqn.params)
            results = _read(inner, getattr(closed, "consts", ()), operands)
        else:
            results = [_applied(jaxpr, eqn, operands, k) for k in range(len(eqn.outvars))]
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _applied(jaxpr: Any, eqn: JaxprEqn, operands: tuple[Expression, ...], k: int) -> Expression:
    """The equation's ``k``-th result."""
    name = eqn.primitive.name
    operation = _OPERATIONS.get(name, "function" if len(operands) == 1 else "opaque")
    number = eqn.params["y"] if name == "integer_pow" else _POWERS.get(name)
    if name == "pow" and operands[1].operation == "constant":
        number = operands[1].number
    if number is not None:
        operation = "power"
    elif eqn.params.get("name") == "_interp":
        operation = "interp"

    def compute(*values: Any) -> Any:
        if quick := quicker(eqn):
            return quick(*values)
        given = {
            v: x for v, x in zip(eqn.invars, values, strict=True) if not isinstance(v, Literal)
        }
        info = jaxpr.debug_info.with_unknown_names()
        alone = Jaxpr((), list(given), eqn.outvars, [eqn], debug_info=info)
        return jax.core.eval_jaxpr(alone, (), *given.values())[k]

    if operation == "same" and operands[0].operation == "constant":  # it is still that literal
        value = operands[0].compute
        return Expression("constant", (), operands[0].number, compute=lambda: compute(value()))
    return Expression(
        operation,
        operands,
        number,
        frozenset().union(*(each.parameters for each in operands)),
        frozenset().union(*(each.predictors for each in operands)),
        1 + max((each.depth for each in operands), default=0),
        compute,
        name,
    )


def _constant(value: Any, literal: bool = False) -> Expression:
    number = float(value) if literal and np.isrealobj(value) and not np.ndim(value) else None
    return Expression("constant", (), number, compute=lambda: value)


def _shaped(shape: tuple[int, ...], value: Any) -> Any:
    return value.reshape(shape)
