"""``solve``: the same solver with JAX arrays in and out, for ``jit``, ``vmap`` and ``grad``."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from math import prod
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from jaxfit.api.arguments import read_columns
from jaxfit.api.constraints import Named, is_traced, plain_parameters, read_parameters
from jaxfit.api.request import make_setup, precision
from jaxfit.batch.source import source_for
from jaxfit.data.arrays import Ragged, numeric
from jaxfit.data.grids import grid_axes
from jaxfit.models.base import Model, as_model
from jaxfit.noise import choose_noise
from jaxfit.options import Clip, Options, checks_keywords
from jaxfit.solver.implicit import Lacking, solve_chunk
from jaxfit.solver.points import Chunk
from jaxfit.status import Status

_TAKEN = "p0 bounds fixed clip where absolute_sigma method tol max_iter dtype".split()  # noqa: SIM905
_REFUSED = {
    option.name: f"solve does not take {option.name}. Its options are {', '.join(_TAKEN)}."
    for option in fields(Options)
    if option.name not in _TAKEN
}


class Solved(NamedTuple):
    """A pytree of JAX arrays in the batch's shape. The fields mean what a ``FitResult``'s do."""

    params: dict[str, Array]
    """The estimates, by name."""
    stderr: dict[str, Array]
    """Their standard errors."""
    cov: Array
    """``(..., P, P)``, in the order of the model's signature."""
    chi2: Array
    """Σ (residual/sigma)²."""
    at_bound: dict[str, Array]
    """By name, whether the parameter ended on a bound."""
    dof: Array
    """The points less the free parameters."""
    n_points: Array
    """The points in the final fit."""
    iterations: Array
    """The solver's steps."""
    used: Array
    """``(..., N)``: whether each point entered the final fit."""
    status: Array
    """The codes of ``Status``."""
    ok: Array
    """Whether the fit converged."""


@checks_keywords(_REFUSED)
def solve(
    model: Callable | str,
    x: Any,
    y: ArrayLike,
    sigma: ArrayLike | None = None,
    *,
    p0: Mapping[str, ArrayLike] | Sequence[ArrayLike] | float | None = None,
    bounds: Mapping[str, tuple[ArrayLike | None, ArrayLike | None]] | None = None,
    fixed: Mapping[str, ArrayLike] | None = None,
    clip: float | Clip | None = None,
    where: ArrayLike | None = None,
    absolute_sigma: bool | None = None,
    method: Literal["lm", "gauss-newton"] = "lm",
    tol: float = Options.tol,
    max_iter: int = Options.max_iter,
    dtype: Literal["float64", "float32"] = "float64",
) -> Solved:
    """Weighted least squares as a differentiable JAX function.

    ``params``, ``stderr``, ``cov`` and ``chi2`` have derivatives by ``x``, ``y``, ``sigma``, the
    ``fixed`` values and whatever the model closes over. They are zero for a parameter that is held
    at a bound and for a curve that is not ``ok``, whose NaNs reach no other curve's gradient.

    Parameters
    ----------
    model, x, y, sigma
        As for ``fit``, with ``y`` shaped ``(..., N)``. Curves are of one length: pad with NaN.
    p0, bounds, fixed, clip, where, absolute_sigma, method, tol, max_iter
        As for ``fit``.
    dtype
        The precision. For float64, JAX's own ``jax_enable_x64`` must be on.

    Returns
    -------
    Solved
        JAX arrays in the shape of the batch.

    Examples
    --------
    >>> with jax.enable_x64(True):
    ...     x = jnp.array([1.0, 2.0])
    ...     slope = lambda y: solve(lambda x, a: a * x, x, y, p0=[1]).params["a"]
    ...     print(jax.grad(slope)(jnp.array([1.1, 1.9])))
    [0.2 0.4]
    """
    given = locals()
    return _solve(model, x, y, sigma, Options.read({name: given[name] for name in _TAKEN}))


def _solve(model: Callable | str, x: Any, y: Any, sigma: Any, checked: Options) -> Solved:
    if checked.clip and checked.clip.fdr:
        raise ValueError("solve does not take Clip(fdr=...). Give a threshold, Clip(k).")
    dtype = precision(checked)
    if dtype == jnp.float64 and not jax.enable_x64.value:
        raise ValueError(
            "solve follows JAX's precision, which is float32 here. Call jax.config.update("
            '"jax_enable_x64", True) first, or pass dtype="float32".'
        )
    described = as_model(model, checked.p0)
    noise = choose_noise(checked, sigma is not None)
    named = read_parameters(described, noise, checked)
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
    setup = make_setup(source, size, noise, named.parameters, checked)._replace(function=function)

    known = {**named.p0, **named.fixed}
    absent = [name for name in described.names if name not in known]
    bare = [name for name in absent if name not in described.defaults]
    guess = source.guess if absent else None
    lacking = Lacking(described.indices(absent), described.indices(bare), guess)
    defaults = {name: described.defaults[name] for name in absent if name not in bare}
    inputs = {"start": per_curve(known), "low": per_curve(named.low), "high": per_curve(named.high)}
    chunk = Chunk(columns, jnp.full(prod(batch), size, jnp.int32), inputs)
    settings = checked.settings(dtype, noise.absolute)
    solution, values, cov, used = solve_chunk(
        setup, lacking, constants, settings, chunk, per_curve(defaults)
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
    at_bound = (
        jnp.zeros(values.shape, bool).at[jnp.array(setup.parameters.free)].set(solution.at_bound)
    )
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
