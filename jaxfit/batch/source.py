"""A model as it stood when a fit was asked for, in the form that kernels call."""

from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import jax
import numpy as np

from jaxfit._backend.closures import Isolated
from jaxfit._backend.devices import jax_settings
from jaxfit._backend.tracing import Traced, Tracer, same_trace
from jaxfit.models.base import Model, Outdated
from jaxfit.solver.guess import Guess


class Source:
    """Traces a model for predictors shaped like ``point``, one point's x."""

    def __init__(self, model: Model, point: Any, dtype: np.dtype) -> None:
        self.model, self.point, self.dtype = model, point, dtype
        self.x64 = dtype == np.float64
        shapes = tuple(point) if isinstance(point, list) else (point,)
        structs = tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
        x = structs if isinstance(point, list) else structs[0]
        self._tracer = Tracer(model.function, model.name, x, len(model.names), model.built_in)
        self._whole: dict[int, tuple[Traced, list]] = {}
        with jax_settings(self.x64):
            self._point = self._tracer.pointwise()

    def __reduce__(self) -> tuple:
        # Loading traces the model anew, so it must still be the function that was fitted.
        model = self.model
        if not model.built_in and not self._unchanged():
            model = replace(model, function=Outdated(model.name))
        return source_for, (model, self.point, self.dtype)

    def _unchanged(self) -> bool:
        """Whether the model would still be traced as it was."""
        try:
            now = Source(self.model, self.point, self.dtype)
            lengths = [1] if self.pointwise else self._whole
            return all(same_trace(self.for_length(n), now.for_length(n)) for n in lengths)
        except Exception:  # it no longer runs
            return False

    @property
    def pointwise(self) -> bool:
        """Whether each point's value depends on that point's x alone."""
        return self._point is not None

    @cached_property
    def straight(self) -> bool:
        """Whether a pointwise model is a line in x."""
        return self.for_length(1)[0].is_linear_in_x(len(self.model.names))

    @cached_property
    def guess(self) -> Guess | None:
        """The model's guess. A user's is another one whenever what it reads has changed."""
        guess = self.model.starter()
        if guess is None or not self.model.users_guess:
            return guess
        with jax_settings(self.x64):
            fingerprint = self._tracer.fingerprint(guess.propose)
        guess = self.model.starter(fingerprint)
        return guess and guess._replace(propose=Isolated(guess.propose))

    def for_length(self, length: int) -> tuple[Traced, list]:
        """The function for curves of this length, and its constants."""
        if self._point is not None:
            return self._point
        if length not in self._whole:
            with jax_settings(self.x64):
                self._whole[length] = self._tracer.whole(length)
        return self._whole[length]


def source_for(model: Model, point: Any, dtype: np.dtype) -> Source:
    """``point`` is a shape, or a list of shapes for a tuple of predictors."""
    if model.built_in:
        return _unchanging(model, isinstance(point, list), tuple(point), dtype)
    return Source(model, point, dtype)


@lru_cache(maxsize=256)
def _unchanging(model: Model, several: bool, point: tuple, dtype: np.dtype) -> Source:
    """A built-in model reads nothing that can change, so it is traced only once."""
    return Source(model, list(point) if several else point, dtype)
