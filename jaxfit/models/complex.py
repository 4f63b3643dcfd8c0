"""A model of complex values as a model of real points: each real part, then its imaginary one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend.tracing import unjitted
from jaxfit.models.base import Model, call_guess


@dataclass(frozen=True)
class Predictors:
    """The user's x, which arrives as real columns followed by a flag for the imaginary parts."""

    complex: tuple[bool, ...]  # for each predictor, whether it takes two columns
    several: bool  # whether x was a tuple

    def join(self, columns: Any) -> Any:
        """The columns as the model takes them."""
        rest = iter(columns)
        x = [lax.complex(next(rest), next(rest)) if flag else next(rest) for flag in self.complex]
        return tuple(x) if self.several else x[0]


@dataclass(frozen=True, eq=False)
class Parts:
    """Evaluates the complex model, and takes at each point the part that its flag asks for."""

    model: Model
    predictors: Predictors
    pointwise: bool

    def __call__(self, x: tuple[Array, ...], *params: Array) -> Array:
        *columns, imaginary = x
        if not self.pointwise:  # it must see each x once
            columns = [column[::2] for column in columns]
        value = unjitted(self.model.function)(self.predictors.join(columns), *params)
        if not jnp.iscomplexobj(value):
            raise TypeError(
                f"y is complex, but the model {self.model.name} returns real values. Fit y.real, "
                "y.imag or abs(y), or write a model that gives both parts."
            )
        if not self.pointwise:
            value = jnp.repeat(jnp.broadcast_to(value, columns[0].shape), 2)[: len(imaginary)]
        return jnp.where(imaginary > 0, value.imag, value.real)


def in_parts(model: Model, predictors: Predictors, pointwise: bool) -> Model:
    """The real model that is fitted in the place of a complex one."""
    guess = (
        _Guess(model.guess, model.name, model.names, predictors)
        if model.guess and model.users_guess
        else None
    )
    return Model(
        Parts(model, predictors, pointwise),
        model.name,
        model.names,
        model.defaults,
        model.bounds,
        guess,
        model.quantities,
        users_guess=True,
        ties=model.ties,
    )


@dataclass(frozen=True)
class _Guess:
    """Shows a user's guess the complex y."""

    guess: Callable
    model_name: str
    names: tuple[str, ...]
    predictors: Predictors

    def __call__(self, x: tuple[Array, ...], y: Array, weight: Array) -> Any:
        # Rows are in order but may repeat, so a part's partner is the nearest of the other kind.
        imaginary, row = x[-1] > 0, jnp.arange(len(y))
        real_row = lax.cummax(jnp.where(imaginary, 0, row))
        imag_row = lax.cummin(jnp.where(imaginary, row, len(y) - 1), reverse=True)
        x, y = self.predictors.join(x), lax.complex(y[real_row], y[imag_row])
        return call_guess(self.guess, self.model_name, self.names, x, y, weight=weight)
