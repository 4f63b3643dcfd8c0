"""A loop whose algebra on a few parameters is rewritten for a GPU, one entry at a time.

XLA's GPU compiler fuses operations of one shape. A step of the solver moves between ``(C,)``,
``(P, C)`` and ``(P, P, C)``, and each change of shape costs a launch and a trip to memory. With
every entry a ``(C,)`` vector of its own, a step fuses into a few launches with a thread per curve.
An operation that has no rule here is run as it is, on its operands put together again.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxfit._backend.routines import on_accelerator

_ELEMENTWISE = frozenset(
    """
    abs add and convert_element_type div eq exp ge gt integer_pow is_finite le log lt max min mul
    ne neg not or rsqrt select_n sign sqrt square sub
    """.split()  # noqa: SIM905
)
_REDUCTIONS = {
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_or": lax.bitwise_or,
    "reduce_and": lax.bitwise_and,
}


class _Entries(np.ndarray):
    """An array of ``(C,)`` vectors, shaped like the array that it stands for less its last axis."""


def while_loop(
    condition: Callable, body: Callable, state: Any, symmetric_type: type, longest_axis: int
) -> Any:
    """``lax.while_loop``, unrolled on a GPU if ``state`` is small and holds a symmetric matrix.

    A node of ``symmetric_type`` wraps one such matrix, of which only a triangle is carried from one
    trip to the next. An array is small if no axis but the lanes' is longer than ``longest_axis``.
    """
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, symmetric_type))
    symmetric = [isinstance(node, symmetric_type) for node in nodes]
    leaves, tree = jax.tree.flatten(state)
    unroller = _Unroller(leaves[0].shape[-1], longest_axis)
    # With few lanes, their axis could not be told from one of parameters.
    suitable = on_accelerator() and any(symmetric) and unroller.lanes > longest_axis**2
    if not (suitable and all(unroller.is_small(leaf.shape) for leaf in leaves)):
        return lax.while_loop(condition, body, state)
    steps = (partial(unroller.run, jax.make_jaxpr(each)(state)) for each in (condition, body))
    return tree.unflatten(map(_whole, unroller.loop(*steps, leaves, symmetric)))  # type: ignore


class _Unroller:
    """An interpreter of jaxprs, whose values are arrays or their ``_Entries``."""

    def __init__(self, lanes: int, longest_axis: int) -> None:
        self.lanes, self.longest_axis = lanes, longest_axis

    def is_small(self, shape: tuple[int, ...]) -> bool:
        return self._is_few(shape) and max(shape[:-1], default=0) <= self.longest_axis

    def run(self, closed: Any, *args: Any) -> list:
        jaxpr = closed.jaxpr
        known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *args), strict=True))

        def read(var: Any) -> Any:
            return var.val if isinstance(var, Literal) else known[var]

        for eqn in jaxpr.eqns:
            operands = list(map(read, eqn.invars))
            results = self._on_entries(eqn, operands) or _as_it_is(jaxpr, eqn, operands)
            known.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def loop(
        self, condition: Callable, body: Callable, first: Sequence, symmetric: Sequence[bool]
    ) -> list:
        shapes = [np.shape(v) if isinstance(v, _Entries) else np.shape(v)[:-1] for v in first]
        # For each entry of each value, the number of the carried vector that holds it.
        places = [np.arange(prod(shape)).reshape(shape) for shape in shapes]
        places = [np.minimum(p, p.T) if s else p for p, s in zip(places, symmetric, strict=True)]

        def carried(values: Sequence) -> list[dict]:
            pairs = zip(map(self._split, values), places, strict=True)
            return [{int(k): entries.flat[k] for k in place.flat} for entries, place in pairs]

        def restored(carry: list[dict]) -> list[_Entries]:
            pairs = zip(carry, places, strict=True)
            return [_entries((held[k] for k in place.flat), place.shape) for held, place in pairs]

        last = lax.while_loop(
            lambda carry: condition(*restored(carry))[0],
            lambda carry: carried(body(*restored(carry))),
            carried(first),
        )
        return restored(last)

    def _on_entries(self, eqn: JaxprEqn, operands: list) -> list | None:
        name, params = eqn.primitive.name, eqn.params
        inputs, outputs = ([v.aval.shape for v in each] for each in (eqn.invars, eqn.outvars))  # type: ignore
        if name == "jit":
            return self.run(params["jaxpr"], *operands)
        if not outputs or all(len(shape) < 2 for shape in (*inputs, *outputs)):
            return None
        if all(map(self.is_small, outputs)):
            if name == "while":
                return self._inner_loop(params, operands)
            if name == "broadcast_in_dim":
                return [self._broadcast(operands[0], outputs[0], params["broadcast_dimensions"])]
            if name in _ELEMENTWISE:
                entries = np.broadcast_arrays(*map(self._split, operands))
                bind = partial(eqn.primitive.bind, **params)
                return [
                    _entries(
                        map(bind, *(each.flat for each in entries), strict=False), outputs[0][:-1]
                    )
                ]
        split = name == "stack" or any(isinstance(each, _Entries) for each in operands)
        if split and all(map(self._is_few, (*inputs, *outputs))):
            rule = _rearrangement(name, params)
            parts = rule(*map(self._split, operands)) if rule else []
            return [_entries(part.flat, s[:-1]) for part, s in zip(parts, outputs, strict=False)]
        return None

    def _inner_loop(self, params: dict, operands: list) -> list:
        middle = params["cond_nconsts"]
        end = middle + params["body_nconsts"]
        condition = partial(self.run, params["cond_jaxpr"], *operands[:middle])
        body = partial(self.run, params["body_jaxpr"], *operands[middle:end])
        return self.loop(condition, body, operands[end:], [False] * len(operands[end:]))

    def _broadcast(self, value: Any, shape: tuple[int, ...], axes: tuple[int, ...]) -> _Entries:
        if len(shape) - 1 not in axes:
            value = jnp.expand_dims(_whole(value), -1)
        added = tuple(axis for axis in range(len(shape) - 1) if axis not in axes)
        spread = np.broadcast_to(np.expand_dims(self._split(value), added), shape[:-1])
        return _entries(spread.flat, shape[:-1])

    def _is_few(self, shape: tuple[int, ...]) -> bool:
        return shape[-1:] == (self.lanes,) and 0 < prod(shape[:-1]) <= self.longest_axis**2

    def _split(self, value: Any) -> _Entries:
        if isinstance(value, _Entries):
            return value
        shape = np.shape(value)[:-1]
        rows = jnp.broadcast_to(value, (*shape, self.lanes))
        return _entries(rows.reshape(-1, self.lanes) if shape else [rows], shape)


def _rearrangement(name: str, params: Any) -> Callable[..., list[np.ndarray]] | None:
    """For an operation that leaves the lanes alone: from its operands' entries to its results'."""

    def total(entries: np.ndarray) -> list[np.ndarray]:
        axes = params["axes"]
        lines = np.moveaxis(entries, axes, range(len(axes)))
        lines = lines.reshape(prod(lines.shape[: len(axes)]), -1).T
        return [_entries((reduce(_REDUCTIONS[name], line) for line in lines), (len(lines),))]

    def cut(entries: np.ndarray) -> list[np.ndarray]:
        steps = params["strides"] or [1] * entries.ndim
        slices = map(
            slice, params["start_indices"][:-1], params["limit_indices"], steps, strict=False
        )
        return [entries[tuple(slices)]]

    rules: dict[str, Any] = {
        **dict.fromkeys(_REDUCTIONS, total),
        "slice": cut,
        "reshape": lambda entries: [] if params["dimensions"] else [entries],
        "squeeze": lambda entries: [entries],
        "transpose": lambda entries: [entries.transpose(params["permutation"][:-1])],
        "concatenate": lambda *parts: [np.concatenate(parts, params["dimension"])],
        "stack": lambda *parts: [np.stack(parts, params["axis"])],
        "unstack": lambda whole: np.split(whole, whole.shape[params["axis"]], params["axis"]),
    }
    return rules.get(name)


def _as_it_is(jaxpr: Any, eqn: JaxprEqn, operands: list) -> list:
    pairs = zip(eqn.invars, operands, strict=True)
    given = {var: value for var, value in pairs if not isinstance(var, Literal)}
    alone = Jaxpr(
        (), list(given), eqn.outvars, [eqn], debug_info=jaxpr.debug_info.with_unknown_names()
    )
    return jax.core.eval_jaxpr(alone, (), *map(_whole, given.values()))


def _entries(vectors: Iterable, shape: tuple[int, ...]) -> _Entries:
    return np.fromiter(iter(vectors), object, prod(shape)).reshape(shape).view(_Entries)


def _whole(value: Any) -> Any:
    if not isinstance(value, _Entries):
        return value
    return jnp.stack(list(value.flat)).reshape(*value.shape, -1) if value.ndim else value.item()
