"""Traces a user's function so that it sees the NumPy arrays that it reads, as they are now.

JAX converts a NumPy array once, and reuses the conversion for as long as any trace holds it, even
if the array or the precision has changed since. A conversion that the user's ``jax.jit`` holds
would round a float64 fit, and one that jaxfit held would break the user's own float32 calls.

Conversions are looked up by the array's identity alone. So what is traced is a copy of the function
that reads new views of its arrays, which JAX has never seen, and the user's own objects are left as
they are. An array that is out of that copy's reach is read as it is, and the function is refused if
JAX hands over a rounded conversion of it.
"""

import dis
import operator
import sys
import sysconfig
from abc import ABC, ABCMeta
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial, wraps
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Generic
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit._backend.jaxprs import numpy_constants

_JITTED: Any = type(jax.jit(abs))  # a bound method or a decorator of one has the same attributes
_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_ATOMS = {float, int, str, bool, type(None), type}
_NUMBERS = float, int, np.number
# Limits on the search for arrays, so that a function which can reach a catalog is not slow to trace
_MOST_ITEMS, _MOST_REFERENCES = 256, 2000  # in one container, and in all
_MOST_DEPTH = 50  # references in a row, well within Python's limit on recursion

_second_opinion = jax.make_user_context(False)  # under it, jitted helpers are traced separately
_sound: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()  # constants already checked


class StaleArrayError(RuntimeError):
    """JAX would give a float64 trace an old 32-bit conversion of a NumPy array."""


def trace(function: Callable, *args: Any, finish: Callable = lambda value: value) -> Any:
    """The closed jaxpr of ``finish(function(*args))``.

    Its constants are views of the user's arrays. To keep it, take ``jaxprs.detached`` of it.
    """
    copier = _Copier()
    closed = _make_jaxpr(copier.of_function(function), args, finish)
    foreign = [const for const in _narrow_constants(closed) if id(const.base) not in copier.views]
    if suspects := [const for const in foreign if id(const) not in _sound]:
        with _second_opinion(True):
            _refuse_stale(suspects, _make_jaxpr(Isolated(function), args, finish))
    return closed


def reads_numbers(function: Callable) -> bool:
    """Whether a function reads numbers from outside its code, as a user's loop might change."""
    copier = _Copier()
    copier.of_function(function)
    return copier.met_number


def unjitted(function: Any) -> Callable:
    """What a ``jax.jit`` wraps. The wrapper would hand back its first trace, constants and all."""
    # One that was pickled has lost that attribute, but also its traces.
    return getattr(function, "__wrapped__", function) if type(function) is _JITTED else function


@dataclass(frozen=True)
class Isolated:
    """A user's function that a kernel calls directly. It reads new views of its arrays too."""

    function: Callable

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _Copier().of_function(self.function)(*args, **kwargs)


def _make_jaxpr(function: Callable, args: tuple, finish: Callable) -> Any:
    failures = []

    def finishing(*args: Any) -> Any:  # JAX never frees a trace that ends in an exception
        try:
            return finish(function(*args))
        except Exception as error:
            failures.append(error)

    closed = jax.make_jaxpr(finishing)(*args)
    if failures:
        raise failures.pop()
    return closed


# A copy of a function that reads new views


class _Copier:
    """Copies whatever leads from a function to a NumPy array, and shares all the rest.

    It follows closures, defaults, the globals that the code names, partials, jitted helpers,
    tuples, lists, dicts, and the attributes and methods of plain objects, but not into libraries.
    """

    def __init__(self) -> None:
        self.views: set[int] = set()  # the ids of the new views
        self.met_number = False
        self._seen: dict[Any, tuple] = {}  # (original, copy): the original keeps its id taken
        self._met_again: set[Any] = set()
        self._references = self._depth = 0
        self._assigns_globals = False

    def of_function(self, function: Callable) -> Callable:
        copy = self._copy(function)
        # Copies have their own globals, and would not see each other's assignments.
        return function if self._assigns_globals else copy

    def _copy(self, value: Any, names: tuple[str, ...] = ()) -> Any:
        """The value itself if it leads to no array. Of a module, only ``names`` are searched."""
        kind = type(value)
        self.met_number |= issubclass(kind, _NUMBERS) or (kind is np.ndarray and not value.ndim)
        if kind in _ATOMS or self._depth > _MOST_DEPTH:
            return value
        key = (id(value), names) if kind is ModuleType else id(value)
        if key in self._seen:
            self._met_again.add(key)
        else:
            self._seen[key] = value, value  # a cycle leads back to the original
            self._depth += 1
            self._seen[key] = value, self._by_type(value, names)
            self._depth -= 1
        return self._seen[key][1]

    def _by_type(self, value: Any, names: tuple[str, ...]) -> Any:
        kind: Any = type(value)
        if kind is FunctionType:
            return self._function(value)
        if issubclass(kind, np.ndarray):
            # One of no dimensions is written into the equations, where it must not change.
            view = value.view() if value.ndim else value.copy()
            self.views.add(id(view))
            return view
        if kind in (tuple, list) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            if len(value) <= _MOST_ITEMS and (new := self._changed(dict(enumerate(value)))):
                return getattr(kind, "_make", kind)(new.get(*item) for item in enumerate(value))
        elif kind is dict:
            if len(value) <= _MOST_ITEMS and (new := self._changed(value)):
                return value | new
        elif kind is CellType:
            with suppress(ValueError):  # it is empty
                if (inner := self._copy(value.cell_contents)) is not value.cell_contents:
                    return CellType(inner)
        elif kind is partial:
            parts = value.func, value.args, value.keywords
            if (copy := self._copy(parts)) is not parts:
                return partial(copy[0], *copy[1], **copy[2])
        elif kind is MethodType:
            pair = value.__func__, value.__self__
            if (copy := self._copy(pair)) is not pair:
                return MethodType(*copy)
        elif kind is _JITTED:
            if (inner := self._copy(unjitted(value))) is not unjitted(value):
                return _as_if_jitted(inner)
        elif kind is ModuleType:
            if _is_searched(value.__name__) and (new := self._named(vars(value), names)):
                module = ModuleType(value.__name__)
                vars(module).update(vars(value) | new)
                return module
        elif _is_plain(kind):
            return self._instance(value)
        return value

    def _instance(self, value: Any) -> Any:
        """The copy is made without running any of its class's own code."""
        kind, known = type(value), len(self._seen)
        inherited = self._changed(_class_attributes(value))
        new = self._changed(vars(value))
        if not (new or inherited):
            return value
        kind = type(kind.__name__, (kind,), inherited) if inherited else kind
        copy = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
        if id(value) in self._met_again:
            # It leads back to itself, as a custom_jvp does through its rule. So must the copy.
            self._seen = dict(list(self._seen.items())[:known]) | {id(value): (value, copy)}
            new = self._changed(vars(value))
        vars(copy).update(vars(value) | new)
        return copy

    def _function(self, function: FunctionType) -> Callable:
        scope, new = function.__globals__, {}
        if _is_searched(scope.get("__name__")):
            names, assigns = _names(function.__code__)
            self._assigns_globals |= assigns
            new = self._named(scope, names)
        parts = [function.__defaults__, function.__closure__, function.__kwdefaults__]
        copies = list(map(self._copy, parts))
        if not new and all(map(operator.is_, parts, copies, strict=False)):
            return function
        copy = FunctionType(function.__code__, scope | new if new else scope, None, *copies[:2])
        copy.__kwdefaults__ = copies[2]
        vars(copy).update(vars(function))
        return copy

    def _named(self, scope: Mapping, names: tuple[str, ...]) -> dict:
        return self._changed({name: scope[name] for name in names if name in scope}, names)

    def _changed(self, items: Mapping, names: tuple[str, ...] = ()) -> dict:
        """The copies of those items that lead to an array."""
        if self._references > _MOST_REFERENCES:
            return {}
        pairs = list(items.items())  # another thread may add to them
        self._references += len(pairs)
        return {key: copy for key, item in pairs if (copy := self._copy(item, names)) is not item}


def _as_if_jitted(function: Callable) -> Callable:
    """Stands in for a jitted helper: as under ``jit``, NumPy arguments arrive as JAX's arrays."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = jax.tree.map(
            lambda leaf: jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf, (args, kwargs)
        )
        return function(*args, **kwargs)

    return call


def _class_attributes(instance: Any) -> dict:
    """The methods and values that an instance has from the user's classes, for a subclass to
    replace. A pytree has none, since its subclass would not be one."""
    classes = type(instance).__mro__
    if classes[0].__module__.partition(".")[0] in ("jaxfit", "jax", "types"):
        return {}
    if not jax.tree_util.all_leaves([instance]):
        return {}
    found = {name: value for each in classes[-2::-1] for name, value in vars(each).items()}
    return {name: found[name] for name in found if name == "__call__" or name[:2] != "__"}


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[tuple[str, ...], bool]:
    """The globals and attributes that code names, inner functions too, and if it sets a global."""
    codes = list(_with_inner(code))
    steps = {step.opname for each in codes for step in dis.get_instructions(each)}
    names = dict.fromkeys(name for each in codes for name in each.co_names)
    return tuple(names), "STORE_GLOBAL" in steps


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


@lru_cache(maxsize=1024)
def _is_searched(module: str | None) -> bool:
    """Whether a module is the user's own or jaxfit's, and not an installed library."""
    if module is None or module == "__main__" or module.partition(".")[0] == "jaxfit":
        return True
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return module not in sys.builtin_module_names and not path.startswith(_LIBRARIES)


@lru_cache(maxsize=1024)
def _is_plain(kind: type) -> bool:
    """Whether an instance is no more than its attributes, so that a copy of those will serve."""
    classes = [each for each in kind.__mro__ if each not in (object, ABC, Generic)]
    hooks = {"__slots__", "__del__", "__init_subclass__"}
    special = type(kind) not in (type, ABCMeta) or any(hooks & vars(c).keys() for c in classes)
    own = bool(classes) and all(_is_searched(each.__module__) for each in classes)
    return kind in (SimpleNamespace, jax.custom_jvp) or (own and not special)


# Arrays out of the copy's reach


def _narrow_constants(closed: Any) -> list[np.ndarray]:
    """Those NumPy constants of a float64 trace whose types JAX gives to 64-bit ones without x64."""
    if not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        return []
    return [
        const
        for const in numpy_constants(closed)
        if const.dtype.char in ("fFiI" if const.ndim else "fF")  # JAX's own indices are int32
    ]


def _refuse_stale(suspects: list[np.ndarray], again: Any) -> None:
    """A constant that the function makes is new in each trace. One that is in ``again`` too is the
    conversion of a lasting array: a view, if that has 32 bits itself, or else a rounded copy."""
    lasting = set(map(id, _narrow_constants(again)))
    for const in suspects:
        if id(const) in lasting and not _is_conversion(const, const.base):
            raise StaleArrayError(
                f"reads a NumPy array of shape {const.shape} that JAX has rounded to "
                f"{const.dtype} for an earlier call, and would not read again. Use array.copy() "
                "where the function reads it, or call jax.clear_caches() before the fit."
            )
        _sound[id(const)] = const


def _is_conversion(const: np.ndarray, array: Any) -> bool:
    """Whether the constant is what JAX makes of this very array."""
    closed = jax.make_jaxpr(lambda: jnp.asarray(array))()
    return any(each is const for each in numpy_constants(closed))
