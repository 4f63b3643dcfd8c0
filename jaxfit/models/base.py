"""A model: a function of (x, *parameters), with what is known about fitting it.

``Model`` holds that knowledge. One is made by ``model`` for a user's function, by ``built_in`` for
one of the library's, and by ``as_model`` for whatever a fit was given.
"""

import copyreg
import inspect
import io
import keyword
import pickle
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import lru_cache, partial
from importlib import import_module
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
lazy import cloudpickle

from jaxfit._backend.closures import Isolated
from jaxfit._backend.tracing import explaining, unjitted
from jaxfit.data.categories import Category
from jaxfit.data.units import PURE, Powers, Units, Y, convert, split
from jaxfit.parameters import signature_of
from jaxfit.solver.guess import Guess
from jaxfit.status import unknown

MOST_PARAMETERS = 500

Bounds = tuple[Any, Any]  # (low, high), with None for a side that is open


class Part(NamedTuple):
    """One of the models in a sum or a product."""

    model: "Model"
    names: Mapping[str, str]  # its parameters' names in the whole; a constant left out has none


@dataclass(frozen=True, eq=False)
class Model:
    """A function of ``(x, *parameters)`` with its guess, bounds and quantities.

    Take one from ``jaxfit.models``, or make one with ``jaxfit.model``. Call it as you would the
    function. ``a + b`` and ``a * b`` are models too, where one side may be a formula or a function.

    Attributes
    ----------
    function : callable
        The bare function, which takes its parameters by position.
    name : str
        What messages, plots and tables call it.
    names : tuple of str
        The parameters, in order.
    defaults : dict
        The starting values that do not depend on the data.
    bounds : dict
        ``{name: (low, high)}``. Those given to a fit replace them name by name.
    guess : callable or None
        Finds starting values from one curve, as ``jaxfit.model`` describes.
    quantities : dict
        The functions of the parameters that ``result.derive`` knows by name.

    Notes
    -----
    Its other fields and methods serve the engine, and may change in any release.
    """

    function: Callable
    name: str
    names: tuple[str, ...]
    defaults: Mapping[str, float] = field(default_factory=dict)
    bounds: Mapping[str, Bounds] = field(default_factory=dict)
    guess: Callable | None = None
    quantities: Mapping[str, Callable] = field(default_factory=dict)

    _: KW_ONLY  # From here on, the fields are the engine's.

    # Where it came from.
    built_in: bool = False  # it is pointwise and reads nothing that can change, so is traced once
    users_guess: bool = False  # the guess may read what changes, so it is traced for every fit
    recipe: tuple | None = None  # (function, arguments) that finds a built-in when it is unpickled
    parts: tuple[Part, ...] = ()  # of a sum or a product, from left to right
    factors: tuple[tuple[tuple[str, ...], ...], ...] = ()  # for each product, each factor's scales
    ties: Mapping[str, Callable] = field(default_factory=dict)  # a tied value, from all **params
    # The parameters of terms that could change places. They are put in the order of their first.
    interchangeable: tuple[tuple[str, ...], ...] = ()

    # What it needs, and in which units.
    predictors: int | None = None  # how many arrays x holds, all in one unit; None for any x
    x_unit: str | None = None  # the unit that x must be in, if only one will do
    required: tuple[str, ...] = ()  # parameters that the user must give
    anchored: tuple[str, ...] = ()  # parameters that are fixed, by default at the guess
    dimensions: Mapping[str, Powers] = field(default_factory=dict)  # powers of x's unit and y's

    # What kind of number each parameter is.
    linear: tuple[str, ...] = ()  # jointly linear, so solved for at each of the guess's candidates
    levels: tuple[str, ...] = ()  # values that the curve takes, so they must suit the noise
    logarithmic: tuple[str, ...] = ()  # positive, and searched by factors
    signed: tuple[str, ...] = ()  # searched by factors too, once the guess has found their sign
    scales: tuple[str, ...] = ()  # widths, times and concentrations, lost if the error exceeds them

    # How far to search.
    limits: Callable | None = None  # Summary -> {name: (low, high)}; a fit there is undetermined

    # What kind of number each quantity is.
    positive_quantities: tuple[str, ...] = ()  # their intervals are on the log scale
    angles: tuple[str, ...] = ()  # they come round again after 2π

    def __post_init__(self) -> None:
        object.__setattr__(self, "__doc__", self.function.__doc__)

    def __call__(self, x: Any, *args: ArrayLike, **kwargs: ArrayLike) -> Any:
        """The model's values at x, for parameters given by position or by name.

        They broadcast against x, and may have units. The result is a float64 NumPy array, unless
        JAX is tracing the call.
        """
        bound = self.__signature__.bind(x, *args, **{python_name(k): kwargs[k] for k in kwargs})
        bound.apply_defaults()
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(bound.args)):
            return self.function(*bound.args)

        def wide(value: np.ndarray) -> Any:
            if value.dtype.kind == "U" or (value.dtype == object and str in map(type, value.flat)):
                return Category.of(value)
            return jnp.asarray(value.astype(complex if np.iscomplexobj(value) else float))

        columns, params = _without_units(self, x, bound.args[1:])
        with jax.enable_x64(True):
            x = tuple(map(wide, columns)) if isinstance(x, tuple) else wide(columns[0])
            function = self.function if self.built_in else Isolated(self.function)
            return np.array(function(x, *map(wide, params)))

    def __add__(self, other: Callable | str) -> "Model":
        return _combine(self, "+", other)

    def __radd__(self, other: Callable | str | int) -> "Model":
        starts_a_sum = isinstance(other, int) and other == 0  # as in sum(peaks)
        return self if starts_a_sum else _combine(other, "+", self)

    def __mul__(self, other: Callable | str) -> "Model":
        return _combine(self, "*", other)

    def __rmul__(self, other: Callable | str) -> "Model":
        return _combine(other, "*", self)

    def __repr__(self) -> str:
        name = self.name if self.name.replace(":", "").isidentifier() else f"({self.name})"
        return f"{name}(x, {', '.join(self.names)})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        # By its recipe, so that a worker finds its own copy and the programs compiled for it.
        return self.recipe if self.built_in and self.recipe else reduce_by_value(self)

    @property
    def __signature__(self) -> inspect.Signature:
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        x = inspect.Parameter("_x" if "x" in self.names else "x", kind)
        rest = [
            inspect.Parameter(python_name(name), kind, default=self.defaults.get(name, empty))
            for name in self.names
        ]
        return inspect.Signature([x, *rest], __validate_parameters__=False)

    # The solver knows parameters by number, and not by name.

    def indices(self, names: Sequence[str]) -> tuple[int, ...]:
        """The numbers of these parameters."""
        return tuple(self.names.index(name) for name in names)

    def starter(self, fingerprint: Hashable = None) -> Guess | None:
        """The guess as the solver takes it. Another ``fingerprint`` makes it another guess."""
        if self.guess is None:
            return None
        return Guess(_proposer(self.guess, self.name, self.names, fingerprint), self.built_in)

    def own_limits(self) -> Callable | None:
        """The limits as the solver takes them."""
        return _Limits(self, self.limits, self.names) if self.limits else None


def model(
    function: Callable | str,
    guess: Callable | Mapping[str, float] | None = None,
    bounds: Mapping[str, Bounds] | None = None,
    quantities: Mapping[str, Callable] | None = None,
) -> Model:
    """Give a function or a formula its own starting values, bounds and quantities.

    Parameters
    ----------
    function : callable or str
        A function of ``(x, *parameters)`` written with ``jax.numpy``, a formula, or a model, which
        keeps whatever is not replaced here.
    guess : dict or callable, optional
        A dict of starts, or a ``jax.numpy`` function of one curve's ``(x, y)`` or
        ``(x, y, weight)``, each ``(N,)``, that returns one. It never sees a left-out point, but may
        see the others more than once. If it returns arrays of candidates, the one that fits best
        is used.
    bounds : dict, optional
        ``{name: (low, high)}``, with None for an open side. Those given to ``fit`` replace them
        name by name.
    quantities : dict, optional
        ``{name: function}``, for ``result.derive(name)``. A function asks for the parameters that
        it needs by its arguments' names.

    Returns
    -------
    Model
        It can be called, fitted, and added to or multiplied by another.

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> def decay(t, height, tau):
    ...     return height * jnp.exp(-t / tau)
    >>> model(decay, guess=lambda t, y: {"height": y.max(), "tau": t.max() / 3})
    decay(x, height, tau)
    >>> model("height * exp(-x / tau)", bounds={"tau": (0, None)}).names
    ('height', 'tau')
    """
    base = as_model(function)
    if not (guess is None or callable(guess) or isinstance(guess, Mapping)):
        raise TypeError(f"guess must be a dict of starts or a function of (x, y), not {guess!r}.")
    starts = guess if isinstance(guess, Mapping) else {}
    for name in (*(bounds or {}), *starts):
        if name not in base.names:
            raise unknown("parameter", name, base.names)
    if guess is not None:
        own = guess if callable(guess) else None
        base = replace(base, guess=own, users_guess=True, linear=(), signed=(), parts=())
    return replace(
        base,
        built_in=False,
        defaults={**base.defaults, **starts},
        bounds={**base.bounds, **(bounds or {})},
        quantities={**base.quantities, **(quantities or {})},
    )


def built_in(function: Callable, name: str = "", names: Sequence[str] = (), **known: Any) -> Model:
    """Declare one of the library's models. ``known`` are fields of ``Model``.

    ``name`` and ``names`` are by default the function's own. The name must be one that
    ``models.lookup`` finds, as that is how the model is unpickled.
    """
    name = name or function.__name__.strip("_")
    names = tuple(names) or tuple(signature_of(function).parameters)[1:]
    known = {"predictors": 1, "recipe": (_lookup, (name,)), **known}
    return Model(function, name, names, built_in=True, **known)


def as_model(function: Callable | str, p0: Any = None) -> Model:
    """A model as it is, or a plain function, a built-in's name or a formula as a model.

    If the function takes ``*args``, there are as many parameters as ``p0`` has values.
    """
    if isinstance(function, Model):
        return function
    if isinstance(function, str):
        return _lookup(function)
    if not callable(function):
        raise TypeError(
            f"The model must be a function of (x, *parameters), such as jaxfit.models.line, or "
            f"a formula, not {type(function).__name__}."
        )
    name, by_position, by_keyword, defaults = read_signature(function, p0)
    if by_keyword:
        function = partial(_call_with_keywords, function, tuple(by_keyword))
    return Model(function, name, (*by_position, *by_keyword), defaults)


# These two modules are built on this one, so they are imported when they are first needed.


def _lookup(text: str) -> Model:
    return import_module("jaxfit.models").lookup(text)


def _combine(left: Any, operator: str, right: Any) -> Model:
    return import_module("jaxfit.models.compose").combine(left, operator, right)


# Calling a user's functions.


class Signature(NamedTuple):
    """What a plain function's signature says of it as a model."""

    name: str
    by_position: list[str]  # the parameters that can be passed in order, straight after x
    by_keyword: list[str]  # the others
    defaults: dict[str, float]


def read_signature(function: Callable, p0: Any) -> Signature:
    """The parameters that follow x. ``p0`` gives the length of ``*args``.

    An argument is a setting, and not a parameter, if ``partial`` has bound it, or if it has a
    default and is either keyword-only or not a number.
    """
    inner: Any = function
    preset: dict[str, Any] = {}
    while isinstance(inner, partial):
        inner, preset = inner.func, {**inner.keywords, **preset}
    name = getattr(inner, "__name__", getattr(inner, "name", type(inner).__name__))
    originals = signature_of(inner).parameters
    parameters = originals if inner is function else signature_of(function).parameters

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


def python_name(name: str) -> str:
    """A parameter's name as a function's argument: a formula's ``lambda`` is ``lambda_``."""
    return f"{name}_" if keyword.iskeyword(name) else name


def _call_with_keywords(function: Callable, keywords: tuple[str, ...], *args: Any) -> Any:
    split = len(args) - len(keywords)
    return function(*args[:split], **dict(zip(keywords, args[split:], strict=True)))


def _without_units(model: Model, x: Any, params: Sequence[Any]) -> tuple[list, list]:
    """The predictors as bare numbers, and the parameters in the units that go with those."""
    predictors = [split("x", part) for part in (x if isinstance(x, tuple) else [x])]
    x_units = tuple(unit for _, unit in predictors)
    columns = [convert("x", *pair, x_units[0] if model.predictors else None) for pair in predictors]
    given = {name: split(name, value) for name, value in zip(model.names, params, strict=True)}
    y_units = (unit for name, (_, unit) in given.items() if model.dimensions.get(name) == Y)
    units = Units(x_units, next((unit for unit in y_units if unit is not None), None))
    check_x_unit(model, units)
    return columns, [units.of_parameter(n, *v, model.dimensions.get(n)) for n, v in given.items()]


def check_x_unit(model: Model, units: Units) -> None:
    """Refuse an x that is known to be in another unit than the one that the model needs."""
    if model.x_unit and units.x[0] not in (None, PURE, model.x_unit):
        raise ValueError(
            f"The model {model.name} takes x in the unit {model.x_unit!r}, but it is in "
            f"{str(units.x[0])!r}. Convert it first."
        )


def call_guess(
    guess: Callable, model_name: str, names: Sequence[str], x: Any, y: Any, **offered: Any
) -> Mapping[str, Any]:
    """A guess's candidates by name. It is given those of the ``offered`` that it asks for."""
    guess = unjitted(guess)
    asks = signature_of(guess).parameters
    with explaining(f"The guess of {model_name}"):
        found = guess(x, y, **{key: value for key, value in offered.items() if key in asks})
    if not isinstance(found, Mapping):
        found = dict(zip(names, found, strict=True))
    for name in set(found) - set(names):
        raise unknown(f"parameter in the guess of {model_name}:", name, names)
    return found


# The guess and the limits by parameter number. Programs are keyed on these, so equal models must
# give equal ones.


@lru_cache(maxsize=256)
def _proposer(guess: Callable, model_name: str, names: tuple[str, ...], _: Hashable) -> Callable:
    def propose(x: Any, y: Any, weight: Any, low: Any) -> dict[int, Any]:
        low = dict(zip(names, low, strict=False))
        found = call_guess(guess, model_name, names, x, y, weight=weight, low=low)
        return {names.index(name): value for name, value in found.items()}

    return propose


@dataclass(frozen=True)
class _Limits:
    model: Model = field(compare=False)  # through which it is pickled
    limits: Callable
    names: tuple[str, ...]

    def __call__(self, summary: Any) -> dict[int, Bounds]:
        return {self.names.index(name): pair for name, pair in self.limits(summary).items()}

    def __reduce__(self) -> tuple:
        return Model.own_limits, (self.model,)


# Pickling.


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

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            # A model's functions may refer to it or to other models, which must share one pickle.
            if type(value) is type(model) and (value is model or not value.built_in):
                return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
            return super().reducer_override(value)

    Pickler(stream := io.BytesIO()).dump(model)
    return pickle.loads, (stream.getvalue(),)
