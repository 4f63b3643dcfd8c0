"""Tied parameters: those that are computed from the others, and so are not fitted."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit._backend.tracing import Tracer, explaining, unjitted
from jaxfit.models.base import Model, python_name
from jaxfit.models.formula import Expression, Parser
from jaxfit.parameters import signature_of
from jaxfit.status import unknown


class Rule(NamedTuple):
    """How one parameter follows from those that it ``reads``."""

    name: str
    reads: tuple[str, ...]
    compute: Callable[[Mapping[str, Any]], Any]


@dataclass(frozen=True)
class Tied:
    """A model's function, which ignores the values that it is given for the tied parameters."""

    function: Callable
    names: tuple[str, ...]
    rules: tuple[Rule, ...]  # each after those that it reads

    def resolve(self, params: Mapping[str, Any]) -> dict[str, Any]:
        values = dict(params)
        for rule in self.rules:
            values[rule.name] = jnp.asarray(rule.compute(values))
        return values

    def __call__(self, x: Any, *params: Array) -> Array:
        values = self.resolve(dict(zip(self.names, params, strict=True)))
        return unjitted(self.function)(x, *values.values())


@dataclass(frozen=True)
class _TiedValue:
    tied: Tied
    name: str

    def __call__(self, /, **params: Any) -> Array:
        return self.tied.resolve(params)[self.name]


@dataclass(frozen=True)
class _ByName:
    """Calls a user's function with the parameters that it asks for."""

    function: Callable
    name: str
    arguments: tuple[tuple[str, str], ...]  # each keyword, and the parameter that it stands for

    def __call__(self, values: Mapping[str, Any]) -> Array:
        with explaining(f"The tie of {self.name}"):
            value = unjitted(self.function)(**{key: values[name] for key, name in self.arguments})
        if value is None or isinstance(value, tuple | list | dict | str):
            raise ValueError(f"The tie of {self.name} must return one number.")
        return jnp.asarray(value, jnp.result_type(float, value))


def tie(model: Model, tied: Mapping[str, str | Callable]) -> Model:
    """The model with these parameters computed from the others, by formulas or functions.

    It has the same ``names``. ``ties[name](**params)`` gives a tied parameter's value.
    """
    if not isinstance(tied, Mapping):
        raise TypeError(f'tied must be a dict, such as {{"b": "2 * a"}}, not {tied!r}.')
    if not tied:
        return model
    if all(isinstance(each, str) for each in tied.values()) and model.built_in:
        return _tie_built_in(model, tuple(tied.items()))
    return replace(_tie(model, tied), built_in=False)


@lru_cache(maxsize=256)
def _tie_built_in(model: Model, tied: tuple[tuple[str, str], ...]) -> Model:
    """Formulas read nothing that can change, so this too is traced only once."""
    return replace(_tie(model, dict(tied)), recipe=(tie, (model, dict(tied))))


def _tie(model: Model, tied: Mapping[str, str | Callable]) -> Model:
    before = model.function
    if not isinstance(before, Tied):
        before = Tied(before, model.names, ())
    rules = {rule.name: rule for rule in before.rules}
    rules |= {name: _read_rule(name, given, model.names) for name, given in tied.items()}
    function = replace(before, rules=_in_order(rules))
    involved = {*rules, *(name for rule in rules.values() for name in rule.reads)}

    def untied(names: Any) -> tuple[str, ...]:
        return tuple(name for name in names if name not in rules)

    linear = _still_linear(model.linear, function)
    return replace(
        model,
        function=function,
        ties={name: _TiedValue(function, name) for name in model.names if name in rules},
        bounds={name: model.bounds[name] for name in untied(model.bounds)},
        factors=tuple(each for each in model.factors if involved.isdisjoint(sum(each, ()))),
        linear=linear,
        signed=tuple(n for n in untied(model.signed) if n in linear or n not in model.linear),
        levels=untied(model.levels),
        logarithmic=untied(model.logarithmic),
        scales=untied(model.scales),
        required=untied(model.required),
        anchored=untied(model.anchored),
    )


def _read_rule(name: str, given: str | Callable, names: tuple[str, ...]) -> Rule:
    if name not in names:
        raise unknown("parameter in tied:", name, names)
    if isinstance(given, str):
        expression = _read_formula(given, names)
        return Rule(name, expression.names, expression)
    if not callable(given):
        raise TypeError(
            f"The tie of {name} must be a formula or a function of other parameters, not "
            f"{given!r}. To hold it at a value, use `fixed`."
        )
    known, arguments = {python_name(each): each for each in names}, {}
    for key, argument in signature_of(given).parameters.items():
        if argument.kind in (argument.VAR_KEYWORD, argument.VAR_POSITIONAL):
            raise TypeError(
                f"The tie of {name} must name the parameters that it needs, as in "
                "lambda a, b: a + b."
            )
        if key in known:
            arguments[key] = known[key]
        elif argument.default is argument.empty:
            raise unknown(f"argument of the tie of {name}:", key, names)
    return Rule(name, tuple(arguments.values()), _ByName(given, name, tuple(arguments.items())))


def _read_formula(text: str, names: tuple[str, ...]) -> Expression:
    parser = Parser(text, reserved=names)
    expression = parser.expression()
    for name, token in parser.names().items():
        if name not in names:
            close = "".join(f" Did you mean {each}?" for each in get_close_matches(name, names, 1))
            raise parser.mistake(
                token, f"{name} is not one of the parameters ({', '.join(names[:40])}).{close}"
            )
    return expression


def _in_order(rules: Mapping[str, Rule]) -> tuple[Rule, ...]:
    try:
        order = list(TopologicalSorter({n: rule.reads for n, rule in rules.items()}).static_order())
    except CycleError as error:
        circle = error.args[1][::-1]
        if len(circle) == 2:
            raise ValueError(f"{circle[0]} is tied to itself. Tie it to the others.") from None
        raise ValueError(
            f"The ties go round in a circle: {' needs '.join(circle)}. Leave one of them free."
        ) from None
    return tuple(rules[name] for name in order if name in rules)


def _still_linear(linear: tuple[str, ...], tied: Tied) -> tuple[str, ...]:
    """The free parameters in which the model is still jointly linear.

    It is so in those that no nonlinear parameter follows, if the linear ones follow them linearly.
    """
    sources: dict[str, set[str]] = {}  # the free parameters behind each tied one
    for rule in tied.rules:
        sources[rule.name] = set().union(*(sources.get(name, {name}) for name in rule.reads))
    kept = set(linear) - set(sources)
    for name in sorted(sources, key=lambda name: name in linear):
        if kept & sources[name] and not (name in linear and _is_affine(tied, name, kept)):
            kept -= sources[name]
    return tuple(name for name in linear if name in kept)


def _is_affine(tied: Tied, name: str, free: set[str]) -> bool:
    def value(x: Array, *params: Array) -> Array:
        return tied.resolve(dict(zip(tied.names, params, strict=True)))[name]

    count, indices = len(tied.names), tuple(i for i, n in enumerate(tied.names) if n in free)
    with jax.enable_x64(True):
        tracer = Tracer(value, f"tie of {name}", jax.ShapeDtypeStruct((), float), count)
        return tracer.whole(1)[0].is_linear(indices, count)
