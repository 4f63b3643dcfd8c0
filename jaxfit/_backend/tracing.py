"""A model as a jaxpr, which is what compiled programs are keyed on.

A program bakes in whatever its model read when it was traced. So a user's model is traced anew on
every call: if a global or a closure has changed, the jaxpr or its constants change with it. A
``Tracer`` makes the trace, and a ``Traced`` is its result, which kernels call as a function and of
which the rest of jaxfit asks its questions. A function that cannot be traced gets advice.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, errors

from jaxfit._backend import jaxprs
from jaxfit._backend.closures import StaleArrayError, reads_numbers, trace, unjitted
from jaxfit._backend.devices import jax_settings
from jaxfit._backend.rewrites import misrounded, quicker, rewritten

_PROBES = 7919, 7927  # curve lengths that no axis of a model's own arrays is likely to have
_WRONG_LENGTH = TypeError, ValueError, IndexError, AssertionError  # how a function refuses one


@dataclass(frozen=True)
class Traced:
    """A model of one point if it is ``pointwise``, or else of a whole curve of one length.

    The arrays and numbers that it reads are not part of it, but ``constants``, a list that is kept
    beside it. Two are equal if they compute the same function of those, x and the parameters.
    """

    signature: Hashable = field(repr=False)
    pointwise: bool
    jaxpr: Any = field(compare=False, repr=False)
    digest: int = field(compare=False, repr=False)  # the signature's hash, which is slow to take
    calls_lapack: bool

    def __hash__(self) -> int:
        return self.digest

    def __call__(self, constants: Sequence[Array], x: Any, params: Sequence[Array]) -> Array:
        inputs = zip(jax.tree.leaves(x), self.jaxpr.invars, strict=False)
        x = [column.reshape(var.aval.shape) for column, var in inputs]
        (y,) = jax.core.eval_jaxpr(self._quick, constants, *x, *params)
        return y.reshape(()) if self.pointwise else y

    @cached_property
    def _quick(self) -> Any:
        return rewritten(self.jaxpr, quicker)

    @cached_property
    def reversible(self) -> bool:
        """Whether it is pointwise, and can be differentiated in reverse mode."""
        names = (eqn.primitive.name for eqn in jaxprs.equations(self.jaxpr))
        return self.pointwise and "while" not in names

    @lru_cache(maxsize=256)  # noqa: B019
    def is_linear(self, free: tuple[int, ...], parameters: int) -> bool:
        """Whether the model is affine in these of its parameters."""
        return jaxprs.degrees(self.jaxpr, [int(i in free) for i in range(parameters)])[0] <= 1

    def is_linear_in_x(self, parameters: int) -> bool:
        """Whether the model, which has one predictor and so many parameters, is a line in x."""
        return jaxprs.degrees(self.jaxpr, [1, *[0] * parameters])[0] <= 1

    @lru_cache(maxsize=256)  # noqa: B019
    def widens_float32(self) -> bool:
        """Whether the model converts a float32 value to double precision."""
        return any(map(misrounded, jaxprs.equations(self.jaxpr)))

    def with_rounding_errors(self) -> "Traced":
        """The model with each float32 value that it widens moved by its rounding error."""
        jaxpr = rewritten(self.jaxpr, misrounded)
        return replace(self, signature=(self.signature, misrounded), jaxpr=jaxpr)


def same_trace(a: tuple[Traced, list], b: tuple[Traced, list]) -> bool:
    """Whether two models, each with its constants, compute the same thing."""
    return a[0] == b[0] and _contents(a[1]) == _contents(b[1])


def _contents(constants: Sequence) -> tuple:
    """Each constant's shape and bytes. Under the user's own ``jit``, one may have no bytes yet."""
    return tuple(
        (np.shape(c), None if isinstance(c, jax.core.Tracer) else np.asarray(c).tobytes())
        for c in constants
    )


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
        known = _known_of(jaxprs.signature(probe))
        if "point" not in known:
            known["point"] = self._of_one_point(probe)
        if known["point"] is None:
            return None
        traced, numbers = known["point"]
        return traced, [*jaxprs.copies(probe.consts), *numbers]

    def whole(self, length: int) -> tuple[Traced, list]:
        """The model of a curve of this length, and its constants."""
        return self._as_traced(self._trace((length,)), pointwise=False)

    def fingerprint(self, propose: Callable) -> Hashable:
        """A value that changes with whatever a guess reads."""
        y, low = self._numbers(_PROBES[:1]), self._numbers((self.parameters,))
        proposed: set[int] = set()  # which parameters it gives

        def noted(starts: dict) -> dict:
            proposed.update(starts)
            return starts

        try:
            with explaining(f"The guess of {self.name}"):
                closed = trace(propose, self._x(_PROBES[:1]), y, y, low, finish=noted)
        except _WRONG_LENGTH:
            return None  # the fit tells of any fault, at the curves' own length
        return jaxprs.signature(closed), *sorted(proposed), *_contents(closed.consts)

    def _of_one_point(self, probe: Any) -> tuple[Traced, list] | None:
        """The model of one point, if it is the same at each point of a curve of any length.

        With it come the constants that follow its arrays: the numbers taken out of its equations.
        """
        if not jaxprs.keeps_points_apart(probe, _PROBES[0]):
            return None
        if any(_PROBES[0] in np.shape(const) for const in probe.consts):
            return None
        # A model that reads len(x) has other numbers in it at another length.
        other = self._attempt(_PROBES[1:])
        # XLA vectorises best with no axis of length one left over, so a bare point is preferred.
        bare = jaxprs.is_elementwise(probe, _PROBES[0]) or self.trusted
        single = (bare and self._attempt(())) or self._attempt((1,))
        if not (other and single):
            return None
        same = jaxprs.signature(probe, shapes=False) == jaxprs.signature(other, shapes=False)
        same &= _contents(probe.consts) == _contents(single.consts)
        if not same:
            return None
        traced, constants = self._as_traced(single, pointwise=True)
        return traced, constants[len(single.consts) :]

    def _as_traced(self, closed: Any, pointwise: bool) -> tuple[Traced, list]:
        closed = jaxprs.detached(closed)
        if not self.trusted and reads_numbers(self.function):
            closed = jaxprs.with_numbers_as_constants(closed)
        signature, calls_lapack = jaxprs.signature(closed), jaxprs.calls_lapack(closed.jaxpr)
        traced = Traced(signature, pointwise, closed.jaxpr, hash(signature), calls_lapack)
        return traced, list(closed.consts)

    def _attempt(self, points: tuple[int, ...]) -> Any:
        try:
            return self._trace(points)
        except _WRONG_LENGTH:
            return None  # it may hold an array as long as the curve; `whole` tells other faults

    def _trace(self, points: tuple[int, ...]) -> Any:
        """The closed jaxpr for x of shape ``points``. Its result has that shape and x's type."""
        name, number = self.name, self._numbers(())

        def checked(y: Any) -> Array:
            if isinstance(y, tuple | list) or y is None or jnp.shape(y) not in ((), (1,), points):
                shape = f"shape {jnp.shape(y)}" if hasattr(y, "shape") else type(y).__name__
                raise ValueError(
                    f"The model {name} must return one value for each point of x {points}, "
                    f"but it returned {shape}."
                )
            if jnp.iscomplexobj(y):
                raise TypeError(f"The model {name} returns complex values, but y is real.")
            if jnp.shape(y) == points and y.dtype == number.dtype:
                return y
            return jnp.broadcast_to(jnp.squeeze(y), points).astype(number.dtype)

        with explaining(f"The model {name}"):
            params = [number] * self.parameters
            return trace(unjitted(self.function), self._x(points), *params, finish=checked)

    def _x(self, points: tuple[int, ...]) -> Any:
        return jax.tree.map(lambda one: _struct((*points, *one.shape), one.dtype), self.point)

    def _numbers(self, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        return _struct(shape, jax.tree.leaves(self.point)[0].dtype)


_struct = lru_cache(maxsize=256)(jax.ShapeDtypeStruct)  # one takes as long to make as an equation


@lru_cache(maxsize=256)
def _known_of(signature: Hashable) -> dict[str, tuple[Traced, list] | None]:
    """What has been found of the models with this trace, so that a second fit traces only once."""
    return {}


def output_size(function: Callable, *args: Any) -> int:
    """How many values a function gives, which returns one array."""
    (output,) = trace(function, *args).out_avals
    return output.size


def model_digest(function: Callable, predictors: int, parameters: int) -> str | None:
    """A hash of what ``function(x, *params)`` computes, which is the same in every process.

    It follows the globals, closures and helpers that the function reads. It is None for a function
    that cannot be traced on a curve of just any length.
    """
    number, x = (jax.ShapeDtypeStruct(shape, float) for shape in ((), _PROBES[:1]))
    arguments = (x,) * predictors if predictors > 1 else x, *[number] * parameters
    try:
        with jax_settings(True), explaining("The model"):
            closed = trace(unjitted(function), *arguments)
    except _WRONG_LENGTH:
        return None
    return jaxprs.digest(closed)


# Advice for a function that JAX cannot trace


class _Advice(NamedTuple):
    """What to change. JAX has no type for some faults, and those are known by their words: if the
    words change, the error is raised all the same, without the advice."""

    types: tuple[type[Exception], ...]
    words: str | None
    text: str


_ADVICE = (
    _Advice(
        (errors.TracerArrayConversionError,),
        None,
        "calls numpy or scipy on its arguments. Use jax.numpy instead (import jax.numpy as jnp; "
        "jnp.exp for np.exp), and jax.scipy for scipy.",
    ),
    _Advice(
        (errors.TracerBoolConversionError,),
        "truth value",
        "uses a Python `if`, `and`, `or`, `min` or `max` on its arguments. Use jax.numpy's "
        "jnp.where(condition, a, b), jnp.minimum or jnp.maximum instead.",
    ),
    _Advice(
        (errors.NonConcreteBooleanIndexError,),
        "JAX arrays are immutable",
        "selects or assigns by index. Use jax.numpy's jnp.where(condition, a, b) instead.",
    ),
    _Advice(
        (errors.ConcretizationTypeError, errors.TracerIntegerConversionError),
        "converted to Python scalars",
        "turns an argument into a Python number, as float(), int() and the math module do. Use "
        "jax.numpy instead (import jax.numpy as jnp; jnp.exp for math.exp).",
    ),
    _Advice(
        (),
        "custom_vjp",
        "calls a function that JAX can differentiate only in reverse mode, such as odeint. For an "
        "ODE, use diffrax with adjoint=diffrax.ForwardMode(); otherwise write a jax.custom_jvp.",
    ),
)


@contextmanager
def explaining(subject: str) -> Iterator[None]:
    """Adds advice to the errors of a trace of ``subject``, which begins the message."""
    try:
        yield
    except StaleArrayError as error:
        raise RuntimeError(f"{subject} {error}") from None
    except (TypeError, ValueError, IndexError) as error:
        found = [advice for advice in _ADVICE if isinstance(error, advice.types)]
        found += [advice for advice in _ADVICE if advice.words and advice.words in str(error)]
        if found:
            raise TypeError(f"{subject} {found[0].text}") from error
        raise
