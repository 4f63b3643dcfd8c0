"""Holds a derived quantity at a value with a stiff spring, as a bound holds a parameter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.programs import Function
from jaxfit.batch.job import Job
from jaxfit.batch.source import Source
from jaxfit.inference.derive import RANGE, Quantity, shortest_turn
from jaxfit.solver.points import Points
from jaxfit.solver.problem import Predict, Squares, Terms

_ROWS = *RANGE, "target", "stiffness"  # fixed parameters, after the job's own


def tethered(job: Job, quantity: Quantity, rows: np.ndarray) -> Job:
    """The job with ``(stiffness · (quantity − target))²`` added to the cost of each point.

    ``rows`` holds each curve's RANGE, target and stiffness. A positive quantity's target is a log.
    """
    unbounded = np.full_like(rows, np.nan)
    return replace(
        job,
        source=_Source(job.source, quantity),
        names=(*job.names, *_ROWS),
        setup=job.setup._replace(objective=_Objective(job.setup.objective), linear=False),
        start=np.vstack([job.start, rows]),
        low=np.vstack([job.low, unbounded]),
        high=np.vstack([job.high, unbounded]),
    )


class _Source(Source):
    def __init__(self, inner: Source, quantity: Quantity) -> None:
        vars(self).update(vars(inner))
        self._quantity = quantity

    def for_length(self, length: int) -> tuple[Any, list]:
        model, own = super().for_length(length)
        source, log, angle = self._quantity.smooth, self._quantity.positive, self._quantity.angle
        quantity, others = source.for_length(1)
        counts = len(own), len(self.model.names), len(source.model.names)
        return _Function(model, quantity, log, angle, *counts), [*own, *others]


@dataclass(frozen=True)
class _Function:
    """Gives the model's value, the spring's stretch, and the noise model's own parameters."""

    model: Function
    quantity: Function
    log: bool
    angle: bool
    model_constants: int
    model_parameters: int
    quantity_parameters: int

    @property
    def pointwise(self) -> bool:
        return self.model.pointwise

    @property
    def calls_lapack(self) -> bool:
        return self.model.calls_lapack or self.quantity.calls_lapack

    @property
    def reversible(self) -> bool:
        return self.model.reversible and self.quantity.reversible

    def __call__(self, constants: Sequence[Array], x: Any, params: Sequence[Array]) -> Any:
        *extent, target, stiffness = params[-len(_ROWS) :]
        point = jnp.stack(extent) if self.quantity.pointwise else jnp.stack(extent)[None]
        split, count = self.model_constants, self.model_parameters
        value = self.quantity(constants[split:], point, params[: self.quantity_parameters]).sum()
        miss = (jnp.log(value) if self.log else value) - target
        stretch = stiffness * (shortest_turn(miss) if self.angle else miss)
        fitted = self.model(constants[:split], x, params[:count])
        return fitted, jnp.where(stiffness > 0, stretch, 0), params[count : -len(_ROWS)]


@dataclass(frozen=True)
class _Objective(Squares):
    inner: Squares
    quadratic = False
    cost_is_squares = False
    flat_is_mean = False

    @property
    def pointwise(self) -> bool:  # type: ignore[override]
        return self.inner.pointwise

    def prepare(self, points: Points, columns: dict[str, Any]) -> Points:
        return self.inner.prepare(points, columns)

    def locate(self, predict: Predict, own: Sequence[Array], point: Points) -> Points:
        return self.inner.locate(*_unpack(predict, point)[:2], point)

    def outputs(self, predict: Predict, own: Sequence[Array], point: Points) -> list[Array]:
        model, nuisance, stretch = _unpack(predict, point)
        return [*self.inner.outputs(model, nuisance, point), stretch * (point.weight > 0)]

    def terms(self, outputs: Sequence[Array], point: Points) -> Terms:
        *rest, stretch = outputs
        cost, misfit, rows = self.inner.terms(rest, point)
        return Terms(cost + stretch**2, misfit, [*rows, (-stretch, jnp.ones_like(stretch))])


def _unpack(predict: Any, point: Points) -> tuple[Predict, Sequence[Array], Array]:
    _, stretch, nuisance = predict(point.x)
    return lambda x: predict(x)[0], nuisance, stretch
