"""Which of a function's arguments are parameters to be fitted, and which are settings."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any, NamedTuple


class Signature(NamedTuple):
    name: str
    by_position: list[str]
    by_keyword: list[str]
    defaults: dict[str, float]


def read_signature(function: Callable, p0: Any) -> Signature:
    """The parameters that follow x. ``p0`` gives the length of ``*args``."""
    inner: Any = function
    preset: dict[str, Any] = {}
    while isinstance(inner, partial):
        inner, preset = inner.func, {**inner.keywords, **preset}
    name = getattr(inner, "__name__", getattr(inner, "name", type(inner).__name__))
    originals = inspect.signature(inner).parameters
    parameters = originals if inner is function else inspect.signature(function).parameters

    by_position: list[str] = []
    by_keyword: list[str] = []
    defaults = {}
    for parameter in list(parameters.values())[1:]:
        key, default = parameter.name, parameter.default
        numeric = isinstance(default, Real) and not isinstance(default, bool)
        setting = not numeric or originals[key].kind is parameter.KEYWORD_ONLY
        if parameter.kind is parameter.VAR_POSITIONAL:
            if p0 is None or isinstance(p0, Mapping):
                raise TypeError(
                    f"The model {name} takes *{key}, so p0 must be a sequence of starts."
                )
            by_position += [f"{key}{i}" for i in range(len(p0) - len(by_position))]
        elif parameter.kind is parameter.VAR_KEYWORD or key in preset:
            continue
        elif default is parameter.empty or not setting:
            skipped = len(by_position) + 1 != list(parameters).index(key)
            named = skipped or parameter.kind is parameter.KEYWORD_ONLY
            (by_keyword if named else by_position).append(key)
            if numeric:
                defaults[key] = float(default)
    if not by_position + by_keyword:
        raise TypeError(f"The model {name} has no parameters: it must take (x, *parameters).")
    return Signature(name, by_position, by_keyword, defaults)
