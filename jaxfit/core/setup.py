"""What a solver is compiled for, and what it is told when it runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from jax import Array

from jaxfit.core.objectives import Squares


class Function(Protocol):
    """A model of one curve, or of one point if it is ``pointwise``. Equal ones share a program."""

    @property
    def pointwise(self) -> bool: ...

    @property
    def calls_lapack(self) -> bool: ...

    @property
    def reversible(self) -> bool:
        """Whether it is pointwise, and can be differentiated in reverse mode."""

    def __call__(self, constants: Sequence[Array], x: Any, params: Sequence[Array]) -> Array: ...


class Setup(NamedTuple):
    """Everything that shapes a program. Parameters are numbered in the model's own order."""

    function: Any  # a Function, which the batch fills in for each length of curve
    objective: Squares
    free: tuple[int, ...]  # in the solver's order, which has the shared ones last
    shared: int = 0  # how many of those are shared
    linear: bool = False  # the cost is quadratic in the free parameters
    damped: bool = True
    sturdy: bool = False  # QR for the normal equations, and differences where autodiff fails
    clip: bool = False
    robust_clip: bool = False  # clip in units of the residuals' own scale
    readmit: bool = False
    logarithmic: tuple[int, ...] = ()  # positive parameters that are searched by factors
    signed: tuple[int, ...] = ()  # searched by factors too, on whichever side of zero they start
    scales: tuple[int, ...] = ()  # parameters that mean nothing if their error exceeds them
    limits: Callable | None = None  # the model's own bounds for a Survey: {index: (low, high)}
    trusted: bool = False  # where autodiff fails on this model, the derivative is zero


class Settings(NamedTuple):
    """Numbers that can change without compiling again."""

    tol: Any
    max_iter: Any
    absolute: Any  # whether sigma is known, as opposed to estimated from the residuals
    k: Any  # the clipping threshold
    cautious: Any  # whether to keep steps short relative to the start
    impatience: Any  # the share of a chunk's curves that may be left for a later call


class Chunk(NamedTuple):
    """The curves of one chunk."""

    columns: dict[str, Any]  # x, y, and sigma or others if given: (N, C), or (N, D, C)
    length: Any  # (C,): rows from here on are padding
    start: Any  # (all parameters, C), with the values of the fixed ones
    low: Any  # like start; NaN leaves the bound to the model
    high: Any
    labels: Any = None  # (C,): the group, in a global fit
