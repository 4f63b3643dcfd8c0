"""How a least-squares solution moves with its data, by the implicit function theorem.

At the solution the cost's gradient g(p, data) is zero, and stays so: H·dp + (∂g/∂data)·d(data) = 0,
with H the exact Hessian. The iteration that found the solution plays no part.

At a kink g is not zero, and is normal to the kink. The solution then moves along it: gᵀdp = 0.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend.sums import Tiling
from jaxfit.solver.covariance import Solution
from jaxfit.solver.fit import FAST_ITERATIONS, fit_chunk
from jaxfit.solver.groups import Groups
from jaxfit.solver.guess import Guess, best_hint
from jaxfit.solver.levenberg_marquardt import select
from jaxfit.solver.linalg import eliminate
from jaxfit.solver.normal_equations import NormalEquations
from jaxfit.solver.points import Chunk, Points, gather, present, weights
from jaxfit.solver.problem import Settings, Setup
from jaxfit.solver.search import Separable, best_attempt
from jaxfit.status import Status

_ATTEMPTS = 4  # of a search, for each parameter that it draws


class Inputs(NamedTuple):
    """What a solution can be differentiated by."""

    points: Points
    values: Array  # of all parameters, read for the fixed ones
    constants: Sequence[Array]


class Found(NamedTuple):
    """What the solver found for one curve."""

    params: Array
    chi2: Array
    cov: Array


class Held(NamedTuple):
    """What one curve's derivatives take as given."""

    ok: Array  # whether it converged
    bound: Array  # (P,): at a bound
    pinned: Array  # (P,): between equal bounds
    dof: Array
    kink: Array  # whether the minimum is at one


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def attach(setup: Setup, inputs: Inputs, found: Found, held: Held) -> Found:
    """One curve's ``found``, with derivatives by ``inputs``. They are zero unless it is ``ok``."""
    return found


@attach.defjvp
def _attach_jvp(setup: Setup, primals: tuple, tangents: tuple) -> tuple[Found, Found]:
    inputs, _, held = primals
    found = attach(setup, *primals)  # by this same rule, so that it holds to any order
    # The selections come before and after the model, so that in either mode a failed curve's NaNs
    # are dropped rather than multiplied by zero.
    perturbation = jax.tree.map(
        lambda t: t if t.dtype == jax.dtypes.float0 else jnp.where(held.ok, t, 0), tangents[0]
    )
    residuals = _residuals(setup, inputs, found.params)

    def cost(params: Array, inputs: Inputs) -> Array:
        return (residuals(params, inputs) ** 2).sum()

    def statistics(params: Array, inputs: Inputs) -> tuple[Array, Array]:
        jacobian, chi2 = jax.jacfwd(residuals)(params, inputs), cost(params, inputs)
        cov = _inverse(jnp.dot(jacobian.T, jacobian, precision="highest"), held.pinned)
        return chi2, cov if setup.objective.absolute else cov * chi2 / held.dof

    slope = jax.jacfwd(cost)
    pull = jax.jvp(partial(slope, found.params), (inputs,), (perturbation,))[1]
    inverse = _inverse(jax.jacfwd(slope)(found.params, inputs), held.bound)
    step = -(inverse * pull).sum(1)
    normal = jnp.where(held.kink, slope(found.params, inputs), 0)
    across = (inverse * normal).sum(1)
    step -= across * (normal * step).sum() / jnp.where(held.kink, (normal * across).sum(), 1)
    moved = Found(step, *jax.jvp(statistics, (found.params, inputs), (step, perturbation))[1])
    return found, select(held.ok, moved, jax.tree.map(jnp.zeros_like, found))


def polish(setup: Setup, inputs: Inputs, params: Array, held: Held) -> tuple[Array, Array]:
    """One exact Newton step, which takes a converged curve from the tolerance to rounding error.

    Also gives whether the curve is at a kink, where that step would raise the cost.
    """
    residuals = _residuals(setup, inputs, params)
    slope = jax.jacfwd(lambda params: (residuals(params, inputs) ** 2).sum())
    better = params - (_inverse(jax.jacfwd(slope)(params), held.bound) * slope(params)).sum(1)
    before, after = ((residuals(p, inputs) ** 2).sum() for p in (params, better))
    eps, size = jnp.finfo(before.dtype).eps, ((inputs.points.y * inputs.points.weight) ** 2).sum()
    harmless = after <= before * (1 + eps**0.75)
    kink = held.ok & (after > before * (1 + eps**0.5) + eps * size)
    return jnp.where(held.ok & harmless, better, params), kink


def _residuals(setup: Setup, at: Inputs, solution: Array) -> Callable[[Array, Inputs], Array]:
    """The weighted residuals as a function of the free parameters and the inputs."""

    def merge(params: Array, values: Array) -> Array:
        return values.at[jnp.array(setup.parameters.free)].set(params)

    def predict(x: Any, values: Any, constants: Sequence[Array]) -> Array:
        def model(x: Any) -> Array:
            return setup.function(constants, x, list(values))

        return jax.vmap(model)(x) if setup.function.pointwise else model(x)

    # Where a term has saturated, autodiff gives NaN (see Problem). Such a point is given to a
    # linear stand-in, and the model sees a healthy point in its place.
    x, centre, constants = lax.stop_gradient(
        (at.points.x, merge(solution, at.values), at.constants)
    )

    def along(index: int, value: Array) -> Array:
        params = [value if i == index else fixed for i, fixed in enumerate(centre)]
        return predict(x, params, constants)

    slopes = jnp.stack([jax.jacfwd(partial(along, i))(value) for i, value in enumerate(centre)], 1)
    bends = jax.jacfwd(jax.jacfwd(lambda values: predict(x, values, constants)))(centre)
    nonfinite = setup.function.pointwise & ~jnp.isfinite(bends).all((1, 2))
    level, slopes = predict(x, centre, constants), jnp.where(jnp.isfinite(slopes), slopes, 0)

    def residuals(params: Array, inputs: Inputs) -> Array:
        values, points = merge(params, inputs.values), inputs.points
        safe = jax.tree.map(
            lambda column: jnp.where(nonfinite, column[nonfinite.argmin()], column), points.x
        )
        stand_in = level + (slopes * (values - centre)).sum(1)
        mean = jnp.where(nonfinite, stand_in, predict(safe, values, inputs.constants))
        return (points.y - mean) * points.weight

    return residuals


def _inverse(matrix: Array, held: Array) -> Array:
    padded = jnp.pad(matrix, (0, 1))[..., None]
    return eliminate(NormalEquations(padded), Groups(), held[:, None]).inverse()[..., 0]


class Lacking(NamedTuple):
    """The parameters that the call gives no start, by number, and the model's guess."""

    no_start: tuple[int, ...]
    no_default: tuple[int, ...]  # those of them that have no default either
    guess: Guess | None


@partial(jax.jit, static_argnums=(0, 1))
def solve_chunk(
    setup: Setup,
    lacking: Lacking,
    constants: Sequence[Array],
    settings: Settings,
    chunk: Chunk,
    defaults: Array,
) -> tuple[Solution, Array, Array, Array]:
    """The solution, every parameter's value and covariance, and the points that were used."""
    solution, start, used = _search(
        setup, lacking, *lax.stop_gradient((constants, settings, chunk, defaults))
    )
    free = jnp.array(setup.parameters.free)
    values = jnp.where(jnp.isnan(chunk.inputs["start"]), start, chunk.inputs["start"])
    points = gather(chunk.columns, weights(chunk.columns, used), used.argmax(0))
    inputs = Inputs(points, values, constants)
    low, high = lax.stop_gradient((chunk.inputs["low"][free], chunk.inputs["high"][free]))
    ok, pinned = solution.status == Status.CONVERGED, low == high
    held = Held(ok, solution.at_bound | pinned, pinned, solution.dof, kink=jnp.zeros_like(ok))

    axes = Inputs(-1, -1, None), -1, -1  # type: ignore[arg-type]
    polished = jax.vmap(partial(polish, setup), axes, -1)
    params, kink = polished(lax.stop_gradient(inputs), solution.params, held)
    params, held = jnp.fmin(jnp.fmax(params, low), high), held._replace(kink=kink)
    found = Found(jnp.where(ok, params, solution.params), solution.chi2, solution.cov)
    found = jax.vmap(partial(attach, setup), axes, -1)(inputs, found, held)
    cov = (
        jnp.zeros((len(values), *values.shape), values.dtype).at[jnp.ix_(free, free)].set(found.cov)
    )
    return solution._replace(chi2=found.chi2), values.at[free].set(found.params), cov, used


def _start(
    setup: Setup,
    lacking: Lacking,
    tiling: Tiling,
    constants: Sequence[Array],
    chunk: Chunk,
    defaults: Array,
) -> Array:
    """Under ``jit`` a search cannot wait to see if it is needed, so it has a fixed length."""
    given, parameters = chunk.inputs["start"], setup.parameters
    start = jnp.where(jnp.isnan(given), defaults, given)
    if lacking.guess or (lacking.no_default and not setup.linear):
        problem = Separable.of(setup, tiling, constants, chunk)
        start = best_hint(problem, lacking.guess, given if lacking.guess else start, defaults)
        drawn = {*lacking.no_default} & {*problem.structure.nonlinear}
        if drawn and not (lacking.guess and not lacking.guess.weighted):  # a user's guess stands
            start = best_attempt(problem, given, start, _ATTEMPTS * len(drawn))
    sought = parameters.mask(lacking.no_start)
    return jnp.where(sought, jnp.where(jnp.isfinite(start), start, 1), given)


def _search(
    setup: Setup,
    lacking: Lacking,
    constants: Sequence[Array],
    settings: Settings,
    chunk: Chunk,
    defaults: Array,
) -> tuple[Solution, Array, Array]:
    """The fast solver, and then the QR one for the curves that it leaves in doubt."""
    tiling, used = Tiling(len(chunk.columns["y"]), "separate"), present(chunk.columns)
    with jax.default_matmul_precision("highest"):  # as the model was traced
        start = _start(setup, lacking, tiling, constants, chunk, defaults)
    if not setup.function.pointwise:  # shapes are fixed, so no point can be deleted
        start = jnp.where(used.all(0), start, jnp.nan)
    chunk = chunk._replace(inputs=chunk.inputs | {"start": start})
    brief = settings._replace(max_iter=jnp.minimum(settings.max_iter, FAST_ITERATIONS))
    first = fit_chunk(setup, tiling, constants, brief, chunk)
    doubtful = first[0].doubtful & (first[0].iterations < settings.max_iter)

    def again() -> tuple:
        careful = setup._replace(qr=True, kinks=not setup.linear)
        onward = start.at[jnp.array(setup.parameters.free)].set(first[0].params)
        rest = chunk._replace(
            inputs=chunk.inputs | {"start": onward}, length=chunk.length * doubtful
        )
        return select(
            doubtful,
            fit_chunk(careful, tiling, constants, settings, rest),
            first,
        )

    solution, kept = lax.cond(doubtful.any(), again, lambda: first)
    return solution, start, used if kept is None else kept
