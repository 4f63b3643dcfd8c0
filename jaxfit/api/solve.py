"""``solve``: the same solver with JAX arrays in and out, for ``jit``, ``vmap`` and ``grad``."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.api.arguments import read_columns
from jaxfit.api.constraints import Named, is_traced, plain_parameters, read_parameters
from jaxfit.api.request import make_setup, precision
from jaxfit.batch.source import source_for
from jaxfit.data.arrays import Ragged, numeric
from jaxfit.data.grids import grid_axes
from jaxfit.models.base import Model, as_model
from jaxfit.noise.choice import choose_objective
from jaxfit.options import Options
from jaxfit.solver.implicit import solve_chunk
from jaxfit.solver.points import Chunk
from jaxfit.solver.problem import Squares
from jaxfit.status import Status

_OPTIONS = (
    "bounds",
    "fixed",
    "clip",
    "where",
    "absolute_sigma",
    "method",
    "tol",
    "max_iter",
    "dtype",
)


class Solved(NamedTuple):
    """A pytree of JAX arrays in the batch's shape. The fields mean what a ``FitResult``'s do."""

    params: dict[str, Array]
    stderr: dict[str, Array]
    cov: Array  # in the order of the model's signature
    chi2: Array
    at_bound: dict[str, Array]
    dof: Array
    n_points: Array
    iterations: Array
    used: Array
    status: Array
    ok: Array


def solve(
    model: Callable, x: Any, y: Any, sigma: Any = None, *, p0: Any = None, **options: Any
) -> Solved:
    """Weighted least squares as a differentiable JAX function.

    ``params``, ``stderr``, ``cov`` and ``chi2`` have derivatives by ``x``, ``y``, ``sigma``, the
    ``fixed`` values and whatever the model closes over. They are zero for a parameter that is held
    at a bound and for a curve that is not ``ok``, whose NaNs reach no other curve's gradient.

    Parameters
    ----------
    model, x, y, sigma, p0
        As for ``fit``. Curves are of one length: pad with NaN.
    **options
        ``bounds``, ``fixed``, ``clip``, ``where``, ``absolute_sigma``, ``method``, ``tol``,
        ``max_iter`` and ``dtype``, as for ``fit``.

    Examples
    --------
    >>> with jax.enable_x64(True):
    ...     x = jnp.array([1.0, 2.0])
    ...     slope = lambda y: solve(lambda x, a: a * x, x, y, p0=[1]).params["a"]
    ...     print(jax.grad(slope)(jnp.array([1.1, 1.9])))
    [0.2 0.4]
    """
    checked = Options.read({**options, "p0": p0})
    for name in options.keys() - {*_OPTIONS}:
        raise ValueError(f"solve does not take {name}. Its options are {', '.join(_OPTIONS)}.")
    dtype = precision(checked)
    if dtype == jnp.float64 and not jax.enable_x64.value:
        raise ValueError(
            "solve follows JAX's precision, which is float32 here. Call jax.config.update("
            '"jax_enable_x64", True) first, or pass dtype="float32".'
        )
    described = as_model(model, p0)
    named = read_parameters(described, (), checked)
    absolute = choose_objective(checked, sigma is not None)[1]
    x, y, sigma, where, named = _plain(described, x, y, sigma, named, checked)
    *batch, size = jnp.shape(y := jnp.asarray(y, dtype))

    def lanes(value: Any, *inner: int) -> Array:
        spread = jnp.broadcast_to(jnp.asarray(value, dtype), (*batch, *inner))
        return spread.reshape(prod(batch), *inner).T

    def per_curve(values: dict[str, Any]) -> Array:
        return jnp.stack([lanes(values.get(name, jnp.nan)) for name in described.names])

    columns = {"x": tuple(lanes(v, size) for v in x) if isinstance(x, tuple) else lanes(x, size)}
    given = {"y": y, "sigma": sigma, "where": where}
    columns |= {name: lanes(value, size) for name, value in given.items() if value is not None}
    source = source_for(described, [()] * len(x) if isinstance(x, tuple) else (), dtype)
    function, constants = source.for_length(size)
    setup = make_setup(source, size, Squares(), absolute, named, checked)._replace(
        function=function
    )

    known = {**named.p0, **named.fixed}
    guess = source.guess if known.keys() < {*described.names} else None
    defaults = {
        name: described.defaults.get(name, 1) for name in described.names if name not in known
    }
    inputs = {"start": per_curve(known), "low": per_curve(named.low), "high": per_curve(named.high)}
    chunk = Chunk(columns, jnp.full(prod(batch), size, jnp.int32), inputs)
    settings = checked.settings(dtype, absolute)
    solution, values, cov, used = solve_chunk(
        setup, guess, absolute, constants, settings, chunk, per_curve(defaults)
    )

    def shaped(array: Array) -> Array:
        return jnp.moveaxis(array, -1, 0).reshape((*batch, *array.shape[:-1]))

    def by_name(rows: Array) -> dict[str, Array]:
        return dict(zip(described.names, map(shaped, rows), strict=True))

    variance = jnp.diagonal(cov).T
    # A square root has no derivative at zero, and would put NaN into the gradient.
    moves = (variance > 0) & (solution.status == Status.CONVERGED)
    stderr = jnp.where(
        moves, jnp.sqrt(jnp.where(moves, variance, 1)), jnp.sqrt(lax.stop_gradient(variance))
    )
    at_bound = jnp.zeros(values.shape, bool).at[jnp.array(setup.free)].set(solution.at_bound)
    status = shaped(solution.status)
    return Solved(
        by_name(values),
        by_name(stderr),
        shaped(cov),
        shaped(solution.chi2),
        by_name(at_bound),
        shaped(solution.dof.astype(jnp.int32)),
        shaped(solution.n_points.astype(jnp.int32)),
        shaped(solution.iterations),
        used=shaped(used),
        status=status,
        ok=status == Status.CONVERGED,
    )


def _plain(model: Model, x: Any, y: Any, sigma: Any, named: Named, options: Options) -> tuple:
    """x, y, sigma, where and the parameters' values, read as ``fit`` reads them unless traced."""

    def hidden(value: Any) -> Any:
        if not is_traced(value):
            return value
        value = jnp.asarray(value)
        return np.broadcast_to(np.zeros((), value.dtype), value.shape)

    def shown(name: str, value: Any, numbers: Any) -> Any:
        if isinstance(numbers, Ragged):
            raise ValueError(f"solve needs curves of one length: pad those of {name} with NaN.")
        return value if value is None or is_traced(value) else numeric(name, numbers)

    several = isinstance(x, tuple)
    seen = tuple(map(hidden, x)) if several else hidden(x)
    unseen = replace(options, where=hidden(options.where))
    columns, form = read_columns(model, seen, hidden(y), hidden(sigma), unseen, False)
    if form.complex:
        raise TypeError("solve needs a real y: lay its real and imaginary parts end to end.")
    parts = columns["x"] if isinstance(columns["x"], tuple) else ()
    if grid_axes(parts, getattr(columns["y"], "shape", ()), lambda _: model.built_in) > 1:
        raise ValueError("solve needs an image flattened: ravel y and its coordinates.")
    y = shown("y", y, columns["y"])
    if several:
        x = tuple(shown("x", *pair) for pair in zip(x, columns["x"], strict=True))
    else:
        x = shown("x", x, columns["x"])
    sigma = shown("sigma", sigma, columns.get("sigma"))
    where = shown("where", options.where, columns.get("where"))
    return x, y, sigma, where, plain_parameters(named, model, form)
