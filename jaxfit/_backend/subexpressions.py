"""Keeps a routine's pass over the points from working anything out twice.

XLA compiles a loop for each of a pass's results, and copies into it all of the cheap arithmetic
that leads there. Derivatives share most of theirs, which is then done a dozen times. Here a pass is
traced, and replayed with each common subexpression once: before the loop over the points if it
reads none of them, and otherwise stored, where that is cheaper than repeating it.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxfit._backend.routines import in_routine, once

_LEAST_WORK = 3  # operations, for a value to be stored
_LEAST_REPEATED = 8  # and how many would be repeated if it were not
_INLINED = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
_MARK = "xla_metadata_value"  # which follows the call that ``once`` or ``subroutine`` makes
_FREE = {"broadcast_in_dim", "reshape", "slice", "split", "squeeze", "transpose", "unstack"}
_NEVER_COPIED = {_MARK, "cond", "div", "exp", "jit", "log", "pow", "rsqrt", "scan", "sqrt", "while"}


@dataclass(eq=False)
class _Step:
    """One operation of a pass."""

    eqn: Any  # None for the step whose results are the tile's arrays
    operands: list  # each is a _Result, or an array that is known already
    varies: bool  # from one tile to the next

    @property
    def name(self) -> str:
        return self.eqn.primitive.name


@dataclass(frozen=True)
class _Result:
    step: _Step
    index: int


def streamlined(function: Callable, tile: Any) -> Callable:
    """``function``, for tiles shaped like this one. Call this before the loop over them.

    Custom derivatives are dropped, so any differentiating must be done within ``function``.
    """
    if not in_routine():
        return function
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(tile)
    source = _Step(None, [], varies=True)
    unique: dict[Hashable, _Step] = {}
    outputs = _flatten(closed, [_Result(source, i) for i in range(len(closed.in_avals))], unique)
    readers = _readers([*unique.values()], outputs)
    steps = [step for step in unique.values() if step in readers]
    stored = _worth_storing(steps, readers)

    def read(values: dict, operand: Any) -> Any:
        return values[operand.step][operand.index] if isinstance(operand, _Result) else operand

    def run(values: dict, varying: bool) -> dict:
        for step in (step for step in steps if step.varies == varying):
            primitive, operands = step.eqn.primitive, [read(values, each) for each in step.operands]
            with step.eqn.ctx.manager:
                found = primitive.bind(*operands, **primitive.get_bind_params(step.eqn.params))
            found = once(found) if step in stored else found
            values[step] = found if primitive.multiple_results else [found]
        return values

    invariants = run({}, varying=False)

    def replay(tile: Any) -> Any:
        values = run(invariants | {source: jax.tree.leaves(tile)}, varying=True)
        return jax.tree.unflatten(jax.tree.structure(shapes), [read(values, o) for o in outputs])

    return replay


def _flatten(closed: Any, inputs: list, unique: dict[Hashable, _Step]) -> list:
    """Add a jaxpr's steps to the ``unique`` ones, with its calls inlined. Gives its outputs."""
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *inputs], strict=True))
    marked = {id(eqn.invars[0]) for eqn in jaxpr.eqns if eqn.primitive.name == _MARK}

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, [*map(read, eqn.invars)]
        if name in _INLINED and marked.isdisjoint(map(id, eqn.outvars)):
            results = _flatten(eqn.params[_INLINED[name]], operands, unique)
        else:
            key = eqn.primitive, *eqn.params.items(), *map(_identity, operands)
            varies = any(each.varies for each in _sources(operands))
            step = unique.setdefault(key, _Step(eqn, operands, varies))
            results = [_Result(step, index) for index in range(len(eqn.outvars))]
        known.update(zip(eqn.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _identity(operand: Any) -> Hashable:
    """What is equal for operands that are sure to be."""
    if isinstance(operand, _Result):
        return operand
    if isinstance(operand, jax.Array) or np.ndim(operand):
        return id(operand)
    return jax.typeof(operand), np.asarray(operand).tobytes()


def _sources(operands: list) -> list[_Step]:
    return [each.step for each in operands if isinstance(each, _Result)]


def _is_real(step: _Step) -> bool:
    return all(jnp.issubdtype(var.aval.dtype, jnp.floating) for var in step.eqn.outvars)


def _readers(steps: list[_Step], outputs: list) -> dict[_Step, list]:
    """The steps that are needed, each with those that read it. None stands for the caller."""
    readers: dict[_Step, list] = defaultdict(list)
    for step in *_sources(outputs), *(step for step in steps if step.eqn.effects):
        readers[step].append(None)
    for step in reversed(steps):
        for source in set(_sources(step.operands) if step in readers else ()):
            readers[source].append(step)
    return readers


def _worth_storing(steps: list[_Step], readers: dict[_Step, list]) -> set[_Step]:
    """The steps that XLA would repeat at some cost. A flag costs more to store than to repeat."""
    loops: dict[_Step, set] = {}  # that each would be copied into, known by their last steps
    for step in reversed(steps):
        loops[step] = set()
        for reader in readers[step]:
            last = reader is None or reader.name in _NEVER_COPIED
            loops[step] |= {reader or step} if last else loops[reader]

    stored: set[_Step] = set()
    copied: dict[_Step, set] = {}  # the operations that would go with each
    for step in steps:
        if not step.varies or step.name in _NEVER_COPIED:
            continue
        work = {*copied.get(each, ()) for each in _sources(step.operands)}
        work |= set() if step.name in _FREE else {step}
        dear = len(work) >= _LEAST_WORK and len(work) * (len(loops[step]) - 1) >= _LEAST_REPEATED
        # Copies of a·b + c can round differently, and then clip(v) == v could fail within range.
        compared = len(work) > 1 and any(
            each and each.name in ("eq", "ne") for each in readers[step]
        )
        if (dear or compared) and len(readers[step]) > 1 and _is_real(step):
            stored.add(step)
        else:
            copied[step] = work
    return stored
