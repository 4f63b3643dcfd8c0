"""A model as a jaxpr, which is what compiled programs are keyed on.

A program bakes in whatever its model read when it was traced. So a user's model is traced anew on
every call: if a global or a closure has changed, the jaxpr or its constants change with it.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, errors, lax
from jax.extend.core import JaxprEqn, Literal

from jaxfit._backend import jaxprs
from jaxfit._backend.devices import jax_settings
from jaxfit._backend.jaxprs import equations, quicker, rewritten

_PROBES = 7919, 7927  # curve lengths that no axis of a model's own arrays is likely to have
_WRONG_LENGTH = TypeError, ValueError, IndexError, AssertionError  # how a function refuses one

_JITTED: Any = type(jax.jit(abs))  # a bound method or a decorator of one has the same attributes

# Each kind of complaint, by its types or by its words, and the advice for it.
_ADVICE = (
    (
        errors.TracerArrayConversionError,
        None,
        "calls numpy or scipy on its arguments. Use jax.numpy instead (import jax.numpy as jnp; "
        "jnp.exp for np.exp), and jax.scipy for scipy.",
    ),
    (
        errors.TracerBoolConversionError,
        "truth value",
        "uses a Python `if`, `and`, `or`, `min` or `max` on its arguments. Use jax.numpy's "
        "jnp.where(condition, a, b), jnp.minimum or jnp.maximum instead.",
    ),
    (
        errors.NonConcreteBooleanIndexError,
        "immutable",
        "selects or assigns by index. Use jax.numpy's jnp.where(condition, a, b) instead.",
    ),
    (
        (errors.ConcretizationTypeError, errors.TracerIntegerConversionError),
        "converted to Python scalars",
        "turns an argument into a Python number, as float(), int() and the math module do. Use "
        "jax.numpy instead (import jax.numpy as jnp; jnp.exp for math.exp).",
    ),
    (
        (),
        "custom_vjp",
        "calls a function that JAX can differentiate only in reverse mode, such as odeint. For an "
        "ODE, use diffrax with adjoint=diffrax.ForwardMode(); otherwise write a jax.custom_jvp.",
    ),
)


@dataclass(frozen=True)
class Traced:
    """A model of one point if it is ``pointwise``, or else of a whole curve of one length."""

    signature: Hashable = field(repr=False)
    pointwise: bool
    jaxpr: Any = field(compare=False, repr=False)
    digest: int = field(compare=False, repr=False)
    calls_lapack: bool

    def __hash__(self) -> int:
        return self.digest

    def __call__(self, constants: Sequence[Array], x: Any, params: Sequence[Array]) -> Array:
        inputs = zip(jax.tree.leaves(x), self.jaxpr.invars, strict=False)
        x = [column.reshape(var.aval.shape) for column, var in inputs]
        (y,) = jax.core.eval_jaxpr(self._quick, constants, *x, *params)
        return y.reshape(()) if self.pointwise else y

    @cached_property
    def reversible(self) -> bool:
        return self.pointwise and all(e.primitive.name != "while" for e in equations(self.jaxpr))

    @cached_property
    def _quick(self) -> Any:
        return rewritten(self.jaxpr, quicker)

    @lru_cache(maxsize=256)  # noqa: B019
    def is_linear(self, free: tuple[int, ...], parameters: int) -> bool:
        """Whether the model is affine in these of its parameters."""
        return jaxprs.degrees(self.jaxpr, [int(i in free) for i in range(parameters)])[0] <= 1

    def is_linear_in_x(self, parameters: int) -> bool:
        """Whether the model, which has one predictor and so many parameters, is a line in x."""
        return jaxprs.degrees(self.jaxpr, [1, *[0] * parameters])[0] <= 1


@dataclass(frozen=True)
class Tracer:
    """Traces ``function(x, *params)``. ``point`` gives each predictor's shape at one point."""

    function: Callable
    name: str = field(compare=False)
    point: Any  # a ShapeDtypeStruct, or a tuple of them
    parameters: int
    trusted: bool = False  # known to work on a bare point

    def pointwise(self) -> tuple[Traced, list] | None:
        """The model of one point and its constants, or None if points affect each other."""
        probe = self._attempt(_PROBES[:1])
        if probe is None:
            return None
        traced = _analyse(_Keyed(jaxprs.signature(probe), probe, self))
        return (traced, list(probe.consts)) if traced else None

    def whole(self, length: int) -> tuple[Traced, list]:
        """The model of a curve of this length, and its constants."""
        closed = self._trace((length,))
        return _as_traced(closed, pointwise=False), list(closed.consts)

    def fingerprint(self, propose: Callable) -> Hashable:
        """A value that changes with whatever a guess reads."""
        y, low = self._numbers(_PROBES[:1]), self._numbers((self.parameters,))
        try:
            closed, proposed = trace(propose, self._x(_PROBES[:1]), y, y, low)
        except _WRONG_LENGTH:
            return None  # the fit tells of any fault, at the curves' own length
        return jaxprs.signature(closed), *proposed, *map(_describe, closed.consts)

    def _x(self, points: tuple[int, ...]) -> Any:
        return jax.tree.map(lambda point: self._numbers((*points, *point.shape)), self.point)

    def _numbers(self, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jax.tree.leaves(self.point)[0].dtype)

    def _attempt(self, points: tuple[int, ...]) -> Any:
        try:
            return self._trace(points)
        except _WRONG_LENGTH:
            return None  # it may hold an array as long as the curve; `whole` tells other faults

    def _trace(self, points: tuple[int, ...]) -> Any:
        number = self._numbers(())

        def model(x: Any, *params: Array) -> Array:
            y = unjitted(self.function)(x, *params)
            if isinstance(y, tuple | list) or y is None or jnp.shape(y) not in ((), (1,), points):
                shape = f"shape {jnp.shape(y)}" if hasattr(y, "shape") else type(y).__name__
                raise ValueError(
                    f"The model {self.name} must return one value for each point of x {points}, "
                    f"but it returned {shape}."
                )
            if jnp.iscomplexobj(y):
                raise TypeError(f"The model {self.name} returns complex values, but y is real.")
            if jnp.shape(y) == points and y.dtype == number.dtype:
                return y
            return jnp.broadcast_to(jnp.squeeze(y), points).astype(number.dtype)

        with explaining(f"The model {self.name}"):
            return trace(model, self._x(points), *[number] * self.parameters)[0]


@dataclass(frozen=True)
class _Keyed:
    signature: Hashable
    closed: Any = field(compare=False)
    tracer: Tracer = field(compare=False)


@lru_cache(maxsize=256)
def _analyse(probe: _Keyed) -> Traced | None:
    if not jaxprs.keeps_points_apart(probe.closed, _PROBES[0]):
        return None
    if any(_PROBES[0] in np.shape(const) for const in probe.closed.consts):
        return None
    # A model that reads len(x) has other numbers in it at another length.
    other = probe.tracer._attempt(_PROBES[1:])
    # XLA vectorises best with no axis of length one left over, so a bare point is preferred.
    bare = jaxprs.is_elementwise(probe.closed, _PROBES[0]) or probe.tracer.trusted
    single = (bare and probe.tracer._attempt(())) or probe.tracer._attempt((1,))
    if not (other and single):
        return None
    same = jaxprs.signature(probe.closed, shapes=False) == jaxprs.signature(other, shapes=False)
    same &= list(map(_describe, probe.closed.consts)) == list(map(_describe, single.consts))
    return _as_traced(single, pointwise=True) if same else None


def same_trace(a: tuple[Traced, list], b: tuple[Traced, list]) -> bool:
    """Whether two models, each with its constants, compute the same thing."""
    return a[0] == b[0] and list(map(_describe, a[1])) == list(map(_describe, b[1]))


def model_digest(function: Callable, predictors: int, parameters: int) -> str | None:
    """A hash of what ``function(x, *params)`` computes, which is the same in every process.

    It follows the globals, closures and helpers that the function reads. It is None for a function
    that cannot be traced on a curve of just any length.
    """
    number, x = (jax.ShapeDtypeStruct(shape, float) for shape in ((), _PROBES[:1]))
    arguments = (x,) * predictors if predictors > 1 else x, *[number] * parameters
    try:
        with jax_settings(True):
            closed, _ = trace(unjitted(function), *arguments)
    except _WRONG_LENGTH:
        return None
    return jaxprs.digest(closed)


def _as_traced(closed: Any, pointwise: bool) -> Traced:
    signature = jaxprs.signature(closed)
    calls_lapack = jaxprs.calls_lapack(closed.jaxpr)
    return Traced(signature, pointwise, closed.jaxpr, hash(signature), calls_lapack)


def _describe(const: Any) -> Hashable:
    traced = isinstance(const, jax.core.Tracer)
    return np.shape(const), None if traced else np.asarray(const).tobytes()


def trace(function: Callable, *args: Any) -> tuple[Any, Any]:
    """The closed jaxpr, which has its own copies of the constants, and the output's shapes."""
    traced = _unless_stale(function, args)
    if traced is None:
        jax.clear_caches()
    closed, shapes = traced or _trace(function, args)
    for scalar in _scalar_arrays(closed):
        scalar.val = scalar.val.copy()
    copies = [c if isinstance(c, jax.core.Tracer) else np.array(c) for c in closed.consts]
    return closed.replace(consts=copies), shapes


def unjitted(function: Any) -> Callable:
    """What a ``jax.jit`` wraps. The wrapper would hand back its first trace, constants and all."""
    # One that was pickled has lost that attribute, but also its traces.
    return getattr(function, "__wrapped__", function) if type(function) is _JITTED else function


def _unless_stale(function: Callable, args: tuple) -> tuple[Any, Any] | None:
    try:
        closed, shapes = _trace(function, args)
    except TypeError as error:
        if "float32" in str(error):  # a rounded copy may have met a float64 value
            return None
        raise
    # A copy that the function made for itself is a new one in each trace.
    rounded = _rounded_copies(closed)
    stale = rounded and rounded & _rounded_copies(_trace(function, args)[0])
    return None if stale else (closed, shapes)


def _trace(function: Callable, args: tuple) -> tuple[Any, Any]:
    failures = []

    def finishing(*args: Any) -> Any:  # JAX never frees a trace that ends in an exception
        try:
            return function(*args)
        except Exception as error:
            failures.append(error)

    traced = jax.make_jaxpr(finishing, return_shape=True)(*args)
    if failures:
        raise failures.pop()
    return traced


def _rounded_copies(closed: Any) -> set[int]:
    """The ids of a float64 trace's float32 constants, but for views of the user's own arrays."""
    if not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        return set()
    inner = [value for eqn in equations(closed.jaxpr) for value in eqn.params.values()]
    consts = [const for jaxpr in (closed, *inner) for const in getattr(jaxpr, "consts", ())]
    consts += [scalar.val for scalar in _scalar_arrays(closed)]
    narrow = [c for c in consts if isinstance(c, np.ndarray) and c.dtype == np.float32]
    return {id(c) for c in narrow if not weakref.getweakrefcount(c.base)}  # JAX watches the user's


def _scalar_arrays(closed: Any) -> list[Literal]:
    """Arrays of no dimensions are written into the equations, and not listed as constants."""
    literals = (v for eqn in closed.jaxpr.eqns for v in eqn.invars if isinstance(v, Literal))
    return [literal for literal in literals if isinstance(literal.val, np.ndarray)]


@contextmanager
def explaining(subject: str) -> Iterator[None]:
    """Around a trace of ``subject``, which begins the message."""
    try:
        yield
    except (TypeError, ValueError, IndexError) as error:
        for kinds, words, advice in _ADVICE:
            if isinstance(error, kinds) or (words and words in str(error)):
                raise TypeError(f"{subject} {advice}") from error
        raise


_ROUND_BITS = 11  # a value that ends in so many zeros is exact, but for one chance in 2,000


@lru_cache(maxsize=256)
def widens(function: Traced) -> bool:
    return any(map(_rounded, equations(function.jaxpr)))


@partial(jax.jit, static_argnums=0)
def rounding_sensitivity(
    function: Traced, constants: list, x: Any, params: Array, rounded: Array
) -> tuple[Array, Array, Array]:
    """The model's values, their change under rounding, and their Jacobian."""

    def evaluate(params: Array, model: Traced = function) -> Array:
        call = jax.vmap(model, (None, 0, None)) if model.pointwise else model
        return call(constants, x, list(params))

    moved = replace(function, jaxpr=rewritten(function.jaxpr, _rounded))
    errors = jnp.where(rounded, _rounding_error(params.astype(jnp.float32)), 0)
    value = evaluate(params)
    return value, evaluate(params + errors, moved) - value, jax.jacfwd(evaluate)(params)


def _rounded(eqn: JaxprEqn) -> Callable | None:
    """What to put in the place of a conversion from float32 to double precision."""
    if eqn.primitive.name != "convert_element_type":
        return None
    narrow, wide = eqn.invars[0].aval.dtype, eqn.params["new_dtype"]  # type: ignore[attr-defined]
    if narrow != np.float32 or wide not in (np.float64, np.complex128):
        return None

    return lambda a: eqn.primitive.bind(a.astype(float) + _rounding_error(a), **eqn.params)


def _rounding_error(value: Array) -> Array:
    """The most that a float32 value can have lost, with a sign that is as good as random."""
    bits = lax.bitcast_convert_type(value, jnp.uint32)
    sign = jnp.where(lax.population_count(bits) % 2, 1, -1)
    return jnp.where(bits % 2**_ROUND_BITS == 0, 0, sign * jnp.spacing(value) / 2)
