"""Sums and products of models, whose parts keep their names and all that is known of them.

A name that repeats is numbered. A sum keeps only its first constant term, and a product notes its
``factors``, so that a fit can hold the scale that is one too many: see ``redundancy``.
"""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.tracing import unjitted
from jaxfit.data.units import Y
from jaxfit.models.base import MOST_PARAMETERS, Model, Part, as_model, call_guess, python_name
from jaxfit.models.dose_response import WithinDoses
from jaxfit.models.redundancy import Structure, find_structure, held_factor
from jaxfit.parameters import signature_of

_FAMILIES, _CANDIDATES = 4, 48  # how many pairings of the parts' guesses are tried


@dataclass(frozen=True, eq=False)
class Combined:
    """The sum or product of two models."""

    operator: str
    sides: tuple[Part, Part]
    names: tuple[str, ...]
    # Kept for when it is combined again:
    stems: Mapping[str, str]  # each parameter's name before it was numbered
    quantity_stems: Mapping[str, str]
    structure: Structure

    def __call__(self, x: Any, *params: Array) -> Array:
        values = dict(zip(self.names, params, strict=True))
        left, right = (
            unjitted(side.model.function)(x, *_own_values(side, values).values())
            for side in self.sides
        )
        return left + right if self.operator == "+" else left * right


def _own_values(part: Part, values: Mapping[str, Any]) -> dict[str, Any]:
    """A part's parameters by its own names, with 0 for a constant that was left out."""
    zero = jnp.zeros((), jnp.result_type(float, *values.values()))
    return {n: values[part.names[n]] if n in part.names else zero for n in part.model.names}


def combine(left: Callable | str, operator: str, right: Callable | str) -> Model:
    """``left + right`` or ``left * right``, for models, functions or formulas."""
    models = _as_part(left), _as_part(right)
    return (_combine_built_ins if all(m.built_in for m in models) else _combine)(operator, *models)


def _as_part(given: Any) -> Model:
    if not (callable(given) or isinstance(given, str)):
        raise TypeError(
            "A model can be added to or multiplied by a model, a function or a formula, not "
            f"{type(given).__name__}. For a constant, use models.polynomial(0), and fix its c0."
        )
    model = as_model(given)
    if model.ties:
        raise ValueError(f"{model.name} has tied parameters. Combine the models first, then tie.")
    return model


@lru_cache(maxsize=256)
def _combine_built_ins(operator: str, left: Model, right: Model) -> Model:
    """The same parts give the same model, so that its programs are found again."""
    recipe = combine, (left, operator, right)
    return replace(_combine(operator, left, right), built_in=True, recipe=recipe)


def _combine(operator: str, left: Model, right: Model) -> Model:
    models, adding = (left, right), operator == "+"
    if left.predictors and right.predictors and left.predictors != right.predictors:
        raise ValueError(
            f"{left.name} takes {left.predictors} predictor(s) and {right.name} takes "
            f"{right.predictors}, so they cannot be combined."
        )
    first, second = _structure(left), _structure(right)
    left_out = second.constant if adding and first.constant else None
    kept = left.names, tuple(name for name in right.names if name != left_out)
    if sum(map(len, kept)) > MOST_PARAMETERS:
        raise ValueError(f"The model would be over the limit of {MOST_PARAMETERS} parameters.")
    renames, stems = _numbered(kept, [getattr(m.function, "stems", {}) for m in models])
    quantities, quantity_stems = _numbered(
        [list(model.quantities) for model in models],
        [getattr(model.function, "quantity_stems", {}) for model in models],
        taken=stems,
    )
    sides = Part(left, renames[0]), Part(right, renames[1])
    first, second = _renamed_structure(first, renames[0]), _renamed_structure(second, renames[1])

    def names_of(field: str, maps: Sequence[Mapping] = renames) -> tuple[str, ...]:
        pairs = zip(models, maps, strict=True)
        return tuple(n for model, new in pairs for n in _renamed(getattr(model, field), new))

    def values_of(field: str) -> dict[str, Any]:
        known = ((getattr(model, field), new) for model, new in sides)
        return {new[n]: values[n] for values, new in known for n in values if n in new}

    factors = [
        tuple(_renamed(scales, new) for scales in product)
        for model, new in sides
        for product in model.factors
    ]
    dimensions, levels, limited = values_of("dimensions"), [], set(stems)
    if adding:
        structure = first.plus(second)
        if left.levels and right.levels:  # beside a slope, a baseline is not a value of the curve
            levels = [name for name in names_of("levels") if name == structure.constant]
    else:
        structure = first.times(second)
        factors += [(first.scales, second.scales)] * bool(first.scales and second.scales)
        # One factor has the unit and the size of y, and the other is a pure number.
        pure = renames[held_factor(first.scales, second.scales)].values()
        dimensions = {
            n: powers for n, powers in dimensions.items() if not powers[1] or n not in pure
        }
        limited -= {*first.scales, *second.scales}

    parts = tuple(part for side in sides for part in _leaves(side))
    guesses = _modulations(factors, parts) + _pieces(parts, "guess")
    limits = _pieces(sides, "limits")
    return Model(
        Combined(operator, sides, tuple(stems), stems, quantity_stems, structure),
        f" {operator} ".join(_bracketed(model, operator) for model in models),
        tuple(stems),
        values_of("defaults"),
        values_of("bounds"),
        _Guess(guesses) if guesses else None,
        {
            new[name]: _quantity(function, side, new)
            for side, new in zip(sides, quantities, strict=True)
            for name, function in side.model.quantities.items()
        },
        users_guess=left.users_guess or right.users_guess,
        parts=parts,
        factors=tuple(factors),
        interchangeable=_peaks(parts) if adding and all(map(_is_sum, models)) else (),
        predictors=left.predictors or right.predictors,
        x_unit=left.x_unit or right.x_unit,
        required=names_of("required"),
        anchored=names_of("anchored"),
        dimensions=dimensions,
        linear=structure.linear,
        levels=tuple(levels),
        logarithmic=names_of("logarithmic"),
        scales=names_of("scales"),
        limits=_Limits(limits, frozenset(limited)) if limits else None,
        positive_quantities=names_of("positive_quantities", quantities),
        angles=names_of("angles", quantities),
    )


def _is_sum(model: Model) -> bool:
    """Whether there is no product within it."""
    function = model.function
    if not isinstance(function, Combined):
        return True
    return function.operator == "+" and all(_is_sum(side.model) for side in function.sides)


def _peaks(parts: Sequence[Part]) -> tuple[tuple[str, ...], ...]:
    """The parameters of a sum's peaks, led by their centres, if they are all of one kind."""
    peaks = [part for part in parts if "center" in part.names]
    if len(peaks) < 2 or len({part.model for part in peaks}) > 1:
        return ()
    others = [n for n in peaks[0].model.names if n not in ("center", "baseline")]
    whole = all(name in part.names for part in peaks for name in others)
    return tuple(tuple(part.names[n] for n in ("center", *others)) for part in peaks if whole)


def _structure(model: Model) -> Structure:
    function = model.function
    found = function.structure if isinstance(function, Combined) else find_structure(model)
    # Linear parameters are solved for, which must not overrule the starts that a user has chosen.
    chosen = model.users_guess or model.defaults
    return found._replace(linear=model.linear or (() if chosen else found.linear))


# Names.


def _numbered(
    names: Sequence[Sequence[str]], stems: Sequence[Mapping[str, str]], taken: Collection[str] = ()
) -> tuple[list[dict[str, str]], dict[str, str]]:
    """Each side's new names, and the stem of each. Stems that repeat get _1, _2, ..."""
    roots = [{n: stem.get(n, n) for n in side} for side, stem in zip(names, stems, strict=True)]
    uses = Counter([*taken, *(stem for side in roots for stem in side.values())])
    renames: list[dict[str, str]] = [{} for _ in roots]
    new_stems: dict[str, str] = {}
    for side, new in zip(roots, renames, strict=True):
        for name, stem in side.items():
            numbered = (f"{stem}_{k}" for k in count(1))
            unused = (each for each in numbered if each not in uses and each not in new_stems)
            new[name] = stem if uses[stem] == 1 else next(unused)
            new_stems[new[name]] = stem
    return renames, new_stems


def _renamed(names: Iterable[str], new: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(new[name] for name in names if name in new)


def _renamed_structure(structure: Structure, new: Mapping[str, str]) -> Structure:
    constant, scales, linear = structure
    return Structure(new.get(constant or ""), _renamed(scales, new), _renamed(linear, new))


def _leaves(side: Part) -> list[Part]:
    """The side's own parts, or else the side itself, with the names that they have in the whole."""
    return [
        Part(part.model, {own: side.names[n] for own, n in part.names.items() if n in side.names})
        for part in side.model.parts
    ] or [side]


def _bracketed(model: Model, operator: str) -> str:
    """A part's name within the name of the whole."""
    inner = getattr(model.function, "operator", None)
    bare = inner in ("*", operator) or re.fullmatch(r"[\w:<>]+", model.name)
    return model.name if bare else f"({model.name})"


# The parts' guesses, limits and quantities, under the new names.


class _Piece(NamedTuple):
    """A part's guess or limits. Programs are keyed on these, so they compare by value."""

    function: Callable
    name: str
    names: tuple[tuple[str, str | None], ...]  # each parameter, and its name in the whole


def _pieces(parts: Iterable[Part], field: str) -> tuple[_Piece, ...]:
    return tuple(
        _Piece(getattr(model, field), model.name, tuple((n, new.get(n)) for n in model.names))
        for model, new in parts
        if getattr(model, field)
    )


def _modulations(factors: Iterable[tuple], parts: Iterable[Part]) -> tuple[_Piece, ...]:
    """Guesses for the scales beside a held one, such as the amplitude in 1 + amplitude·f."""
    beside = {name for pair in factors for name in pair[held_factor(*pair)][1:]}
    return tuple(
        _Piece(_depths if model.dimensions.get(own, Y) == Y else _level, model.name, ((own, name),))
        for model, new in parts
        for own, name in new.items()
        if name in beside and own not in model.defaults
    )


def _depths(x: Any, y: Array) -> list:
    return [np.array([-0.7, -0.3, 0.3, 3])]


def _level(x: Any, y: Array) -> list:
    return [0.0]


@dataclass(frozen=True)
class _Guess:
    """Pairs the parts' candidates at random, so that two parts of one kind start apart."""

    pieces: tuple[_Piece, ...]

    def __call__(self, x: Any, y: Array, weight: Array, low: Mapping[str, Array]) -> dict:
        random, found = np.random.default_rng(0), {}
        for guess, model_name, pairs in self.pieces:
            names = dict(pairs)
            lowest = {own: low[new] if new else 0.0 for own, new in pairs}
            proposed = call_guess(guess, model_name, list(names), x, y, weight=weight, low=lowest)
            grids = jnp.broadcast_arrays(*proposed.values())
            size = grids[0].size if grids else 1
            order = np.resize(random.permutation(size), _FAMILIES * _CANDIDATES)
            chosen = random.permutation(order).reshape(_FAMILIES, -1) if size > 1 else 0
            for own, grid in zip(proposed, grids, strict=True):
                if names[own]:
                    found[names[own]] = grid.ravel()[chosen]
        return found


@dataclass(frozen=True)
class _Limits:
    pieces: tuple[_Piece, ...]
    names: frozenset[str]  # the parameters that keep their limits

    def __call__(self, summary: Any) -> dict[str | None, tuple]:
        found: dict[str | None, tuple] = {}
        for limits, _, pairs in self.pieces:
            own = limits(summary)
            found |= {new: own[name] for name, new in pairs if name in own and new in self.names}
        return found


def _quantity(function: Callable, side: Part, others: Mapping[str, str]) -> Callable:
    if isinstance(function, WithinDoses):
        return replace(function, dose=_Quantity(function.dose, side, others))
    return _Quantity(function, side, others)


@dataclass(frozen=True, eq=False)
class _Quantity:
    """A quantity of one part, which asks for all of the parameters and passes on that part's."""

    function: Callable
    side: Part
    others: Mapping[str, str]  # the new names of the part's quantities, which it may ask for

    def _extras(self) -> dict[str, str]:
        """What it asks for beside parameters, such as x_max, and the new name of each."""
        own = set(map(python_name, self.side.model.names))
        return {
            key: self.others.get(key, key)
            for key, argument in signature_of(self.function).parameters.items()
            if key not in own
            and argument.kind not in (argument.VAR_KEYWORD, argument.POSITIONAL_ONLY)
            if argument.default is argument.empty or key in self.others
        }

    @property
    def __signature__(self) -> inspect.Signature:
        kinds = inspect.Parameter
        extras = [kinds(name, kinds.KEYWORD_ONLY) for name in self._extras().values()]
        asks = signature_of(self.function).parameters.values()
        settings = [each for each in asks if each.kind is kinds.POSITIONAL_ONLY]  # as NN in ecNN
        return inspect.Signature([*settings, *extras, kinds("params", kinds.VAR_KEYWORD)])

    def __call__(self, /, *settings: Any, **known: Any) -> Any:
        model, new = self.side
        own = _own_values(self.side, {name: known[name] for name in new.values()})
        asks = signature_of(self.function).parameters
        if not any(argument.kind is argument.VAR_KEYWORD for argument in asks.values()):
            own = {python_name(name): own[name] for name in own if python_name(name) in asks}
        extras = {key: known[name] for key, name in self._extras().items()}
        if "fixed" in extras:
            fixed = (n for n in model.names if n not in new or new[n] in extras["fixed"])
            extras["fixed"] = frozenset(fixed)
        return self.function(*settings, **own, **extras)
