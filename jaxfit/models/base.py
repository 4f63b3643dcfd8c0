"""A model: a function of (x, *parameters), with what is known about fitting it."""

import copyreg
import inspect
import io
import keyword
import pickle
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from importlib import import_module
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit._backend.tracing import explaining, unjitted
from jaxfit.data.units import Powers, Units, Y, convert, split
from jaxfit.solver.guess import Guess
from jaxfit.status import unknown

MOST_PARAMETERS = 500


@dataclass(frozen=True, eq=False)
class Model:
    """A model function with its guess and bounds. Call it as you would the function."""

    function: Callable  # (x, *parameters), by position
    name: str
    names: tuple[str, ...]
    defaults: Mapping[str, float] = field(default_factory=dict)
    bounds: Mapping[str, tuple] = field(default_factory=dict)
    guess: Callable | None = None  # see jaxfit.model
    quantities: Mapping[str, Callable] = field(default_factory=dict)  # what `derive` knows by name
    users_guess: bool = False  # so what it reads may change between fits
    # The rest is for built-in models.
    built_in: bool = False  # it reads nothing that can change, so it is traced once
    predictors: int | None = None
    linear: tuple[str, ...] = ()  # parameters that are solved for at each of the guess's nodes
    levels: tuple[str, ...] = ()  # values that the curve itself takes
    logarithmic: tuple[str, ...] = ()  # positive, and searched by factors
    signed: tuple[str, ...] = ()  # searched by factors too, once the guess has found their sign
    scales: tuple[str, ...] = ()  # the concentrations and time scales
    limits: Callable | None = None  # Summary -> {name: (low, high)}, where a search ends
    coarse: int = 0  # how many of the guess's first nodes are enough for a well-measured curve
    required: tuple[str, ...] = ()  # parameters that the user must give
    anchored: tuple[str, ...] = ()  # parameters that are fixed, by default at the guess
    positive_quantities: tuple[str, ...] = ()  # quantities whose intervals are on the log scale
    dimensions: Mapping[str, Powers] = field(default_factory=dict)  # to convert given units
    angles: tuple[str, ...] = ()  # quantities that come round again after 2π
    ties: Mapping[str, Callable] = field(default_factory=dict)  # name -> function of **params
    recipe: tuple | None = None  # (function, arguments) that makes a built-in again when unpickled

    def __post_init__(self) -> None:
        object.__setattr__(self, "__doc__", self.function.__doc__)

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """The model's values: in float64 NumPy, unless JAX is tracing the call."""
        bound = self.__signature__.bind(x, *args, **{python_name(k): kwargs[k] for k in kwargs})
        bound.apply_defaults()
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(bound.args)):
            return self.function(*bound.args)

        parts, x_units = zip(
            *(split("x", part) for part in (x if isinstance(x, tuple) else [x])), strict=True
        )
        if self.predictors:  # a built-in's coordinates are in one unit
            parts = tuple(
                convert("x", *pair, x_units[0]) for pair in zip(parts, x_units, strict=True)
            )
        given = {name: split(name, v) for name, v in zip(self.names, bound.args[1:], strict=True)}
        levels = (unit for name, (_, unit) in given.items() if self.dimensions.get(name) == Y)
        units = Units(x_units, next((unit for unit in levels if unit is not None), None))
        params = [units.of_parameter(n, *pair, self.dimensions.get(n)) for n, pair in given.items()]

        def wide(value: np.ndarray) -> Any:
            return jnp.asarray(value.astype(complex if np.iscomplexobj(value) else float))

        with jax.enable_x64(True):
            x = tuple(map(wide, parts)) if isinstance(x, tuple) else wide(parts[0])
            return np.array(self.function(x, *map(wide, params)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        # By name, so that a worker finds its own copy and the programs compiled for it.
        return self.recipe if self.built_in and self.recipe else reduce_by_value(self)

    def __repr__(self) -> str:
        return f"{self.name}(x, {', '.join(self.names)})"

    @property
    def __signature__(self) -> inspect.Signature:
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        x = inspect.Parameter("_x" if "x" in self.names else "x", kind)
        rest = [
            inspect.Parameter(python_name(name), kind, default=self.defaults.get(name, empty))
            for name in self.names
        ]
        return inspect.Signature([x, *rest], __validate_parameters__=False)

    def starter(self, fingerprint: Hashable = None) -> Guess | None:
        """The guess as the solver takes it. Another ``fingerprint`` makes it another guess."""
        if self.guess is None:
            return None
        linear, levels = self.indices(self.linear), self.indices(self.levels)
        propose = _proposer(self.guess, self.name, self.names, fingerprint)
        return Guess(
            propose, linear, levels, self.indices(self.anchored), self.built_in, self.coarse
        )

    def own_limits(self) -> Callable | None:
        """The limits as the solver takes them."""
        return _Limits(self, self.limits, self.names) if self.limits else None

    def indices(self, names: Sequence[str]) -> tuple[int, ...]:
        return tuple(self.names.index(name) for name in names)


def model(
    function: Callable | str,
    guess: Callable | Mapping[str, float] | None = None,
    bounds: Mapping[str, tuple] | None = None,
    quantities: Mapping[str, Callable] | None = None,
) -> Model:
    """Give a function of ``(x, *parameters)`` its own starting values and bounds.

    Parameters
    ----------
    function
        The model, written with ``jax.numpy``.
    guess
        A dict of starts, or a ``jax.numpy`` function of one curve's ``(x, y)`` or
        ``(x, y, weight)`` that returns one. It never sees a left-out point, but may see the others
        more than once. If it returns arrays of candidates, the one that fits best is used.
    bounds
        ``{name: (low, high)}``. Those given to ``fit`` replace them name by name.
    quantities
        ``{name: function}``, for ``result.derive(name)``.

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> def decay(t, height, tau):
    ...     return height * jnp.exp(-t / tau)
    >>> model(decay, guess=lambda t, y: {"height": y.max(), "tau": t.max() / 3})
    decay(x, height, tau)
    """
    base = as_model(function)
    constant = guess if isinstance(guess, Mapping) else {}
    for name in (*(bounds or {}), *constant):
        if name not in base.names:
            raise unknown("parameter", name, base.names)
    if guess is not None:
        base = replace(
            base,
            guess=guess if callable(guess) else None,
            users_guess=True,
            linear=(),
            signed=(),
            coarse=0,
        )
    return replace(
        base,
        built_in=False,
        defaults={**base.defaults, **constant},
        bounds={**base.bounds, **(bounds or {})},
        quantities={**base.quantities, **(quantities or {})},
    )


def as_model(function: Callable | str, p0: Any = None) -> Model:
    """A model as it is, or a plain function, a built-in's name or a formula as a model."""
    if isinstance(function, Model):
        return function
    if isinstance(function, str):
        return _built_in(function)
    if not callable(function):
        raise TypeError(
            f"The model must be a function of (x, *parameters), such as jaxfit.models.line, or "
            f"a formula, not {type(function).__name__}."
        )
    name, by_position, by_keyword, defaults = read_signature(function, p0)
    if by_keyword:
        function = partial(_call_with_keywords, function, tuple(by_keyword))
    return Model(function, name, (*by_position, *by_keyword), defaults)


def built_in(function: Callable, name: str = "", names: Sequence[str] = (), **known: Any) -> Model:
    """Declare one of the library's models."""
    names = tuple(names or inspect.signature(function).parameters)[0 if names else 1 :]
    known.setdefault("predictors", 1)
    name = name or function.__name__.strip("_")
    return Model(function, name, names, built_in=True, recipe=(_built_in, (name,)), **known)


def python_name(name: str) -> str:
    """A parameter's name as a function's argument: a formula's ``lambda`` is ``lambda_``."""
    return f"{name}_" if keyword.iskeyword(name) else name


def _built_in(name: str) -> Model:
    return import_module("jaxfit.models").lookup(name)


def _call_with_keywords(function: Callable, keywords: tuple[str, ...], *args: Any) -> Any:
    split = len(args) - len(keywords)
    return function(*args[:split], **dict(zip(keywords, args[split:], strict=True)))


@lru_cache(maxsize=256)
def _proposer(guess: Callable, model_name: str, names: tuple[str, ...], _: Hashable) -> Callable:
    guess = unjitted(guess)
    asks = inspect.signature(guess).parameters

    def propose(x: Any, y: Any, weight: Any, low: Any) -> dict[int, Any]:
        extras = {"weight": weight, "low": dict(zip(names, low, strict=False))}
        with explaining(f"The guess of {model_name}"):
            found = guess(x, y, **{key: value for key, value in extras.items() if key in asks})
        if not isinstance(found, Mapping):
            found = dict(zip(names, found, strict=True))
        for name in set(found) - set(names):
            raise unknown(f"parameter in the guess of {model_name}:", name, names)
        return {names.index(name): value for name, value in found.items()}

    return propose


@dataclass(frozen=True)
class _Limits:
    """A model's limits by parameter number. Unlike a closure, it can be compared and pickled."""

    model: Model = field(compare=False)
    limits: Callable
    names: tuple[str, ...]

    def __call__(self, summary: Any) -> dict[int, tuple]:
        return {self.names.index(name): pair for name, pair in self.limits(summary).items()}

    def __reduce__(self) -> tuple:
        return Model.own_limits, (self.model,)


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


@dataclass(frozen=True)
class Outdated:
    """Saved in the place of a function that is no longer the one that was fitted."""

    name: str

    def __call__(self, *args: Any) -> Any:
        raise ValueError(
            f"This needs {self.name} as it was when fitted, but something that it reads was "
            "changed before the result was pickled. Bind such a value with functools.partial."
        )


def reduce_by_value(model: Any) -> tuple:
    """What ``__reduce__`` returns: the model as cloudpickle's bytes, and how to load them."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            # A model's functions may refer to it or to other models, which must share one pickle.
            if type(value) is type(model) and (value is model or not value.built_in):
                return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
            return super().reducer_override(value)

    Pickler(stream := io.BytesIO()).dump(model)
    return pickle.loads, (stream.getvalue(),)
