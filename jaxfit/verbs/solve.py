"""``solve``: the same solver with JAX arrays in and out, for ``jit``, ``vmap`` and ``grad``."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit.batch.source import source_for
from jaxfit.core import implicit
from jaxfit.core.lm import select
from jaxfit.core.objectives import Squares
from jaxfit.core.points import gather, present, weights
from jaxfit.core.setup import Chunk, Settings, Setup
from jaxfit.core.solution import Solution
from jaxfit.core.solver import FAST_ITERATIONS, fit_chunk
from jaxfit.core.starts import Guess, find_starts
from jaxfit.core.sums import Tiling
from jaxfit.models.base import as_model
from jaxfit.options import Options
from jaxfit.status import Status
from jaxfit.verbs.noise import choose_objective
from jaxfit.verbs.parameters import read_parameters
from jaxfit.verbs.request import make_setup, precision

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
    *batch, size = jnp.shape(y := jnp.asarray(y, dtype))

    def lanes(value: Any, *inner: int) -> Array:
        spread = jnp.broadcast_to(jnp.asarray(value, dtype), (*batch, *inner))
        return spread.reshape(prod(batch), *inner).T

    def per_curve(values: dict[str, Any]) -> Array:
        return jnp.stack([lanes(values.get(name, jnp.nan)) for name in described.names])

    columns = {"x": tuple(lanes(v, size) for v in x) if isinstance(x, tuple) else lanes(x, size)}
    given = {"y": y, "sigma": sigma, "where": checked.where}
    columns |= {name: lanes(value, size) for name, value in given.items() if value is not None}
    source = source_for(described, [()] * len(x) if isinstance(x, tuple) else (), dtype)
    function, constants = source.for_length(size)
    setup = make_setup(source, size, Squares(), absolute, named, checked)._replace(
        function=function
    )

    known = {**named.p0, **named.fixed}
    guess = described.starter() if known.keys() < {*described.names} else None
    defaults = {
        name: described.defaults.get(name, 1) for name in described.names if name not in known
    }
    sides = per_curve(named.low), per_curve(named.high)
    chunk = Chunk(columns, jnp.full(prod(batch), size, jnp.int32), per_curve(known), *sides)
    settings = checked.settings(dtype, absolute)
    solution, values, cov, used = _solve(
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


@partial(jax.jit, static_argnums=(0, 1, 2))
def _solve(
    setup: Setup,
    guess: Guess | None,
    absolute: bool,
    constants: Sequence[Array],
    settings: Settings,
    chunk: Chunk,
    defaults: Array,
) -> tuple[Solution, Array, Array, Array]:
    """The solution, every parameter's value and covariance, and the points that were used."""
    solution, start, used = _search(
        setup, guess, *lax.stop_gradient((constants, settings, chunk, defaults))
    )
    free = jnp.array(setup.free)
    values = jnp.where(jnp.isnan(chunk.start), start, chunk.start)
    points = gather(chunk.columns, weights(chunk.columns, used), used.argmax(0))
    inputs = implicit.Inputs(points, values, constants)
    low, high = lax.stop_gradient((chunk.low[free], chunk.high[free]))
    ok, pinned = solution.status == Status.CONVERGED, low == high
    facts = implicit.Facts(ok, solution.at_bound | pinned, pinned, solution.dof)

    axes = implicit.Inputs(-1, -1, None), -1, -1  # type: ignore[arg-type]
    polish = jax.vmap(partial(implicit.polish, setup), axes, -1)
    params = jnp.fmin(
        jnp.fmax(polish(lax.stop_gradient(inputs), solution.params, facts), low), high
    )
    found = implicit.Found(jnp.where(ok, params, solution.params), solution.chi2, solution.cov)
    found = jax.vmap(partial(implicit.attach, setup, absolute), axes, -1)(inputs, found, facts)
    cov = (
        jnp.zeros((len(values), *values.shape), values.dtype).at[jnp.ix_(free, free)].set(found.cov)
    )
    return solution._replace(chi2=found.chi2), values.at[free].set(found.params), cov, used


def _search(
    setup: Setup,
    guess: Guess | None,
    constants: Sequence[Array],
    settings: Settings,
    chunk: Chunk,
    defaults: Array,
) -> tuple[Solution, Array, Array]:
    """The fast solver, and then the sturdy one for the curves that it leaves in doubt."""
    tiling, used = Tiling(len(chunk.columns["y"]), "separate"), present(chunk.columns)
    start = chunk.start if guess is None else find_starts(setup, guess, tiling, constants, chunk)[0]
    start = jnp.where(
        jnp.isnan(defaults), chunk.start, jnp.where(jnp.isfinite(start), start, defaults)
    )
    if not setup.function.pointwise:
        start = jnp.where(
            used.all(0), start, jnp.nan
        )  # shapes are fixed, so no point can be deleted
    chunk = chunk._replace(start=start)
    brief = settings._replace(max_iter=jnp.minimum(settings.max_iter, FAST_ITERATIONS))
    first = fit_chunk(setup, tiling, constants, brief, chunk)
    doubtful = first[0].doubtful & (first[0].iterations < settings.max_iter)

    def again() -> tuple:
        onward = start.at[jnp.array(setup.free)].set(first[0].params)
        rest = chunk._replace(start=onward, length=chunk.length * doubtful)
        return select(
            doubtful,
            fit_chunk(setup._replace(sturdy=True), tiling, constants, settings, rest),
            first,
        )

    solution, kept = lax.cond(doubtful.any(), again, lambda: first)
    return solution, start, used if kept is None else kept
