"""Refuses a float64 fit whose answer depends on digits that the model's constants have lost.

A ``jnp`` array made outside a model is float32 unless x64 is on. That does no harm to a template,
but moves a Julian date by hours. So wherever the model widens a float32 value, that is moved by
its rounding error, to see how far the fitted parameters would follow.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.devices import jax_settings
from jaxfit._backend.rewrites import rounding_error
from jaxfit._backend.tracing import Traced
from jaxfit.batch.job import Job
from jaxfit.solver.covariance import Solution
from jaxfit.status import Status

_CURVES, _POINTS = 8, 256  # how many are examined
_HARMLESS = 1e-5  # of the curve's own variation: float32's precision, with no digits cancelled
_CHANCE = 4  # standard errors by which noise of a known size may move a parameter


def check_rounding(job: Job, solution: Solution, start: np.ndarray) -> None:
    """``start`` has the values of the fixed parameters."""
    source, model = job.source, job.source.model
    fixed = (job.options.fixed or {}).items()
    narrow = [name for name, v in fixed if isinstance(v, jax.Array) and v.dtype == np.float32]
    if not source.x64 or (model.built_in and not narrow):
        return
    if source.pointwise and not (narrow or source.for_length(1)[0].widens_float32()):
        return
    fitted = np.flatnonzero(solution.status == Status.CONVERGED)
    for curve in np.unique(_spread(fitted, _CURVES)):
        values = np.array(start[:, curve])
        values[list(job.parameters.free)] = solution.params[:, curve]
        if found := _worst_shift(job, solution, curve, values[: len(model.names)], narrow):
            raise ValueError(
                f"The model {model.name} uses a float32 value, whose rounding can move {found[0]} "
                f"by {found[1]:.2g} times its standard error. A jnp array made outside a model is "
                "float32: make it a Python number or a float64 NumPy array."
            )


def _worst_shift(
    job: Job, solution: Solution, curve: int, values: np.ndarray, narrow: list[str]
) -> tuple[str, float] | None:
    """The parameter that rounding moves by the most standard errors, if that is more than one.

    If rounding changes the model's values by δf, the fit moves by the least-squares solution of
    J δθ = δf, with both sides divided by sigma.
    """
    one = job.curves.take(np.array(curve))
    points = np.flatnonzero(one.present())
    function, constants = job.source.for_length(len(points))
    if not (narrow or function.widens_float32()):
        return None
    points = _spread(points, _POINTS) if function.pointwise else points
    columns = jax.tree.map(lambda column: column[points].astype(float), one.flat())
    rounded = np.isin(job.source.model.names, narrow)
    with jax_settings(True):
        found = _sensitivity(function, constants, columns["x"], values, rounded)
    value, change, slopes = map(np.nan_to_num, found)
    if _rms(change) <= _HARMLESS * (value.std() or _rms(value)):
        return None

    own = [i for i, index in enumerate(job.parameters.free) if index < len(values)]
    weight = 1 / columns.get("sigma", np.ones(len(points)))
    slopes, change = slopes[:, np.take(job.parameters.free, own)] * weight[:, None], change * weight
    sizes = np.maximum(np.linalg.norm(slopes, axis=0), np.finfo(float).tiny)
    shift = np.linalg.lstsq(slopes / sizes, change)[0] / sizes
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(shift) / np.sqrt(solution.cov[own, own, curve]))
        # Rounding that no parameter absorbs is in the residuals, and so in errors taken from them.
        seen = _rms(change - slopes @ shift) / np.sqrt(solution.dispersion[curve])
    if errors.max(initial=0) <= max(1, 0 if job.noise.absolute else _CHANCE * seen):
        return None
    return job.names[job.parameters.free[own[errors.argmax()]]], errors.max()


@partial(jax.jit, static_argnums=0)
def _sensitivity(
    function: Traced, constants: list, x: Any, params: Array, rounded: Array
) -> tuple[Array, Array, Array]:
    """The model's values f ``(N,)``, their change δf under rounding, and J ``(N, P)``.

    ``rounded`` ``(P,)`` marks the parameters that were fixed at float32 values.
    """

    def evaluate(params: Array, model: Traced = function) -> Array:
        call = jax.vmap(model, (None, 0, None)) if model.pointwise else model
        return call(constants, x, list(params))

    errors = jnp.where(rounded, rounding_error(params.astype(jnp.float32)), 0)
    value = evaluate(params)
    moved = evaluate(params + errors, function.with_rounding_errors())
    return value, moved - value, jax.jacfwd(evaluate)(params)


def _spread(index: np.ndarray, count: int) -> np.ndarray:
    """So many of the indices, from first to last. They repeat if there are fewer."""
    return index[np.arange(count) * len(index) // count] if len(index) else index


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))
