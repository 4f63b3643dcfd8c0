"""What a model's formula says of its free parameters, whatever the data."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from jaxfit._backend.expressions import Expression, expression_of
from jaxfit.parameters import Parameters

DEEPEST = 60  # operations within one another, beyond which a formula is not read

Numbers = tuple[int, ...]


class Structure(NamedTuple):
    """The model is Σ aₖ·fₖ(x, θ), with parameters given by number."""

    linear: Numbers  # the aₖ
    nonlinear: Numbers  # θ
    parts: tuple[Numbers, ...] = ()  # the θ of each fₖ, unless they are among another's
    rugged: bool = False  # some θ is a frequency, or is used where the formula cannot be read
    alike: tuple[tuple[Numbers, ...], ...] = ()  # sets of terms that could change places


@lru_cache(maxsize=256)
def structure_of(function: Any, parameters: Parameters) -> Structure:
    """For a traced model. Of the sets in which it is jointly linear, a large one is taken."""

    def greedily(order: Numbers) -> Numbers:
        chosen: Numbers = ()
        for index in order:
            if function.is_linear((*chosen, index), parameters.n_model):
                chosen += (index,)
        return tuple(sorted(chosen))

    free = frozenset(parameters.free_in_model)
    linear = tuple(sorted(free - {*parameters.log_priors}))
    if not function.is_linear(linear, parameters.n_model):
        linear = max(greedily(linear), greedily(linear[::-1]), key=len)
    if not (nonlinear := free - {*linear}):
        return Structure(linear, ())
    root = expression_of(function, parameters.n_model)
    parts = {tuple(sorted(piece.parameters & nonlinear)) for piece in pieces(root, linear)}
    hard = (
        node for node in root.walk() if node.operation in ("wave", "opaque") and node.predictors
    )
    return Structure(
        linear,
        tuple(sorted(nonlinear)),
        tuple(sorted(part for part in parts if not any({*part} < {*other} for other in parts))),
        any(_hides(node) & nonlinear for node in hard),
        tuple(_alike(root, free, nonlinear)),
    )


def _hides(node: Expression) -> set[int]:
    """A wave's parameters, or those that are handed straight to an operation such as a loop."""
    wave = node.operation == "wave"
    return {i for each in node.operands if wave or not each.predictors for i in each.parameters}


def pieces(root: Expression, linear: Numbers) -> list[Expression]:
    """The largest pieces that hold no linear parameter: the deepest first, and constants last."""

    def has_linear(node: Expression) -> bool:
        return not node.parameters.isdisjoint(linear)

    found = [node for node in root.walk(has_linear) if not has_linear(node)]
    return sorted(found, key=lambda piece: (not piece.predictors, -piece.depth))


def _alike(
    root: Expression, free: frozenset[int], nonlinear: frozenset[int]
) -> Iterator[tuple[Numbers, ...]]:
    """Terms of the outermost sum that differ only in parameters that are free, and their own.

    Each term's parameters are listed in matching order, from the one to sort the terms by: one that
    is added to x or subtracted from it, if there is one.
    """
    terms, waiting = [], [(root, 1)]
    while waiting:
        node, sign = waiting.pop()
        if node.operation in ("add", "sub"):
            right = sign if node.operation == "add" else -sign
            waiting += [(node.operands[1], right), (node.operands[0], sign)]
        else:
            terms.append((node, sign))

    kinds = defaultdict(list)
    for k, (term, sign) in enumerate(terms):
        others = (other.parameters for j, (other, _) in enumerate(terms) if j != k)
        own = (term.parameters & free).difference(*others)
        if not own & nonlinear or term.depth > DEEPEST:
            continue
        nodes = list(term.walk())
        order = [node.number for node in nodes if node.operation == "parameter"]
        order = [index for index in order if index in own]
        sums = [node for node in nodes if node.operation in ("add", "sub") and node.predictors]
        offsets = {i for s in sums for e in s.operands if not e.predictors for i in e.parameters}
        form = sign, *(_form(node, nodes, order) for node in nodes)
        kinds[form].append(
            tuple(sorted(order, key=lambda i: (i not in nonlinear, i not in offsets)))
        )
    return (tuple(kind) for kind in kinds.values() if len(kind) > 1)


def _form(node: Expression, nodes: list[Expression], own: list[int]) -> Hashable:
    """What two terms must have in common at each of their nodes."""
    if node.operation == "parameter" and node.number in own:
        return own.index(node.number)
    if node.operation == "constant" and node.number is None:
        return node
    return node.primitive, node.operation, node.number, *map(nodes.index, node.operands)
