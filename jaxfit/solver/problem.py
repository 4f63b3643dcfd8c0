"""A model, an objective and a chunk's points, as one function of the free parameters.

``Problem.evaluate`` is the pass over the points that each step of the solver makes. It gives the
cost, and the linearised problem min |r − J·step|². For least squares rᵢ = (yᵢ − f(xᵢ, θ))/σᵢ, and
Jᵢⱼ = (∂f(xᵢ, θ)/∂θⱼ)/σᵢ by automatic differentiation.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend.routines import on_accelerator, once, stack
from jaxfit._backend.series import vectorised
from jaxfit._backend.sums import Tiling, add_up, over_tiles
from jaxfit.parameters import Coordinates, Parameters
from jaxfit.solver.groups import Groups
from jaxfit.solver.levenberg_marquardt import QuadraticModel
from jaxfit.solver.linalg import QRFactor, System
from jaxfit.solver.normal_equations import WIDE, NormalEquations, sum_products
from jaxfit.solver.objective import LeastSquares, Objective, Predict, Terms
from jaxfit.solver.points import Points


class Setup(NamedTuple):
    """Everything that shapes a program."""

    function: Any  # the model as a Function, which the batch fills in for each length of curve
    objective: Objective
    parameters: Parameters
    linear: bool = False  # the cost is quadratic in the free parameters
    damped: bool = True  # Levenberg-Marquardt, and not Gauss-Newton
    qr: bool = False  # QR in place of the normal equations, and differences where autodiff fails
    kinks: bool = False  # with QR: follow the cost's kinks
    clip: bool = False
    robust_clip: bool = False  # clip in units of the residuals' own scale
    readmit: bool = False  # a clipped point may come back
    trusted: bool = False  # where autodiff gives NaN for this model, the derivative is zero

    def with_absolute(self, absolute: Any) -> "Setup":
        return self._replace(objective=replace(self.objective, absolute=absolute))

    def least_squares(self, free: Sequence[int], **changes: Any) -> "Setup":
        """Plain least squares for the same model, in these of its parameters."""
        parameters = self.parameters.bare(free, self.parameters.n_model)
        return Setup(self.function, LeastSquares(), parameters, **changes)


class Settings(NamedTuple):
    """Numbers that can change without compiling again."""

    tol: Any  # the distance from the optimum at which to stop, in standard errors
    max_iter: Any
    absolute: Any  # the objective's, so that absolute_sigma needs no program of its own
    k: Any  # the clipping threshold
    cautious: Any  # whether to keep steps short relative to the start
    straggler_share: Any  # of a chunk's curves, which may be left for a later call
    constraint_constants: Any = ()  # the arrays that a Constraint's function reads


@dataclass(frozen=True)
class Problem:
    """The cost of a chunk's curves. Its methods take ``params``: ``(P, C)`` coordinates."""

    setup: Setup
    tiling: Tiling
    constants: Sequence[Array]  # the arrays that the model reads
    points: Points
    count: Array  # how many rows hold points in any lane
    values: Array  # (all parameters, C): read for the fixed ones
    groups: Groups = Groups()  # noqa: RUF009
    coordinates: Coordinates = Coordinates()  # noqa: RUF009
    inputs: Mapping[str, Array] = field(default_factory=dict)  # read for priors and a constraint
    constraint_constants: Sequence[Array] = ()

    def weighted(self, weight: Array) -> "Problem":
        """The problem with other ``(N, C)`` weights."""
        return replace(self, points=self.points._replace(weight=weight))

    @property
    def own(self) -> Array:
        """``(K, C)``: the values of the objective's own parameters."""
        return self.values[self.setup.parameters.n_model :]

    def with_own(self, *values: Array) -> "Problem":
        """The problem with other values for those."""
        of_model = self.values[: self.setup.parameters.n_model]
        return replace(self, values=jnp.concatenate([of_model, *(v[None] for v in values)]))

    def evaluate(self, params: Array) -> QuadraticModel:
        """The cost and its quadratic model, in one pass over the points."""
        values, dtheta_du = self.coordinates.outward(params)
        linearize = partial(self._linearize, values)
        if self.setup.qr or len(params) > WIDE:
            cost, probe, system = self._include_tiles(linearize)
        else:
            cost, probe, system = sum_products(
                linearize,
                len(params),
                self.points,
                self.count,
                self.tiling,
                cost_is_squares=self.setup.objective.cost_is_squares,
                stored=not self.setup.linear,
            )
        if self.setup.parameters.penalised:
            rows = self._penalty_rows(values)
            cost, system = cost + add_up(rows[:, -1] ** 2), system.including(rows)
        if self.coordinates.signs is not None:
            # By the chain rule, J in the solver's coordinates has each column times dθ/du.
            dtheta_du = _with_residual(dtheta_du)
            factor = dtheta_du if self.setup.qr else dtheta_du * dtheta_du[:, None]
            system = type(system)(system.matrix * factor)
        sound = self.setup.trusted or self.setup.qr
        patched = jnp.zeros(cost.shape, bool) if sound else ~jnp.isfinite(probe)
        return QuadraticModel(cost, system, patched)

    def terms(self, params: Array) -> Terms:
        """The objective at each point, ``(N, C)``."""
        return self._each_point(self._terms, self.coordinates.outward(params)[0], self.points)

    def rows(self, params: Array) -> Array:
        """[J r] for each point's first output, ``(N, P + 1, C)``."""
        values, dtheta_du = self.coordinates.outward(params)
        return _stack(self._linearize(values, self.points)[1][:1]) * _with_residual(dtheta_du)

    def penalty_rows(self, params: Array) -> Array:
        """[J r] for the priors and any constraint, ``(terms, P + 1, C)``."""
        values, dtheta_du = self.coordinates.outward(params)
        return self._penalty_rows(values) * _with_residual(dtheta_du)

    def _penalty_rows(self, values: Array) -> Array:
        parameters = self.setup.parameters
        return parameters.penalty_rows(values, self.values, self.inputs, self.constraint_constants)

    def _include_tiles(self, linearize: Callable) -> tuple[Array, Array, System]:
        """As ``sum_products``, for systems that take their rows as matrices, a tile at a time."""

        def update(totals: tuple, tile: Points) -> tuple:
            cost, rows, probe = linearize(tile)
            system = totals[2].including(_stack(rows))
            return totals[0] + add_up(cost), totals[1] + add_up(probe), system

        zero, size = jnp.zeros_like(self.values[0]), len(self.setup.parameters.free) + 1
        form = QRFactor if self.setup.qr else NormalEquations
        totals = zero, zero, form(jnp.broadcast_to(zero, (size, size, len(zero))))
        return over_tiles(update, totals, self.points, self.count, self.tiling.rows)

    def _linearize(self, values: Array, tile: Points) -> tuple[Array, list, Array]:
        """``_rows`` for a tile. The QR pass mends derivatives that are not finite."""
        found = self._each_point(self._rows, values, tile)
        if self.setup.trusted or not self.setup.qr:
            return found
        mend = partial(self._each_point, partial(self._rows, differences=True), values, tile)
        return lax.cond(jnp.isfinite(found[2].sum()), lambda: found, mend)

    def _each_point(self, function: Callable, values: Array, tile: Points) -> Any:
        """Map ``function(free, fixed, point)`` over a tile, or over its curves if they go whole."""
        wide = len(values) > WIDE and not self._reverse_mode
        mapped = jax.vmap(function, in_axes=-1, out_axes=-1)
        if self.setup.function.pointwise and self.setup.objective.pointwise:
            mapped = jax.vmap(mapped, in_axes=(None, None, 0))
        lanes = tile.y.shape[-1]  # more than there are curves, if one is spread over them
        free, fixed = (jnp.broadcast_to(rows, (len(rows), lanes)) for rows in (values, self.values))
        return mapped(free if wide else list(free), list(fixed), tile)

    @property
    def _reverse_mode(self) -> bool:
        """Whether to differentiate backwards, which gives a point's many derivatives in one go."""
        setup = self.setup
        return (
            len(setup.parameters.free) > WIDE
            and setup.function.reversible
            and setup.objective.pointwise
        )

    def _bind(self, free: Any, fixed: list[Array]) -> tuple[Predict, list[Array]]:
        """The model as a function of x alone, and the objective's own parameters."""
        params = list(fixed)
        for position, value in zip(self.setup.parameters.free, free, strict=True):
            params[position] = value
        split = self.setup.parameters.n_model

        def predict(x: Any) -> Array:
            return vectorised(self.setup.function)(self.constants, x, params[:split])

        whole = self.setup.function.pointwise and not self.setup.objective.pointwise
        return jax.vmap(predict) if whole else predict, params[split:]

    def _terms(self, free: Any, fixed: list[Array], point: Points) -> Terms:
        objective, bound = self.setup.objective, self._bind(free, fixed)
        point = objective.locate(*bound, point)
        return objective.terms(objective.outputs(*bound, point), point)

    def _rows(
        self, free: Any, fixed: list[Array], point: Points, differences: bool = False
    ) -> tuple[Array, list, Array]:
        """A point's cost, its [J r] for each output, and a sum that is finite if all of J was."""
        objective = self.setup.objective
        point = objective.locate(*self._bind(free, fixed), point)

        def outputs(free: Any) -> list[Array]:
            return objective.outputs(*self._bind(free, fixed), point)

        terms = objective.terms(outputs(free), point)
        jacobians = (backward if self._reverse_mode else forward)(outputs, free)
        probe = jnp.zeros_like(point.y)
        if not self.setup.trusted:
            probe = reduce(lax.add, map(_total, jacobians))
        # Autodiff gives NaN where a term has saturated, as a Hill curve does at dose zero. Zero is
        # nearly always the true derivative there, and the QR pass makes sure.
        spare = jax.tree.map(jnp.zeros_like, jacobians)
        if differences:
            spare = by_differences(outputs, free)
        jacobians = jax.tree.map(lambda a, b: jnp.where(jnp.isfinite(a), a, b), jacobians, spare)
        rows = [
            [*(column * factor for column in jacobian), residual]
            if isinstance(jacobian, list)
            else jnp.moveaxis(jnp.concatenate([jacobian * factor, residual[None]]), 0, -1)
            for jacobian, (residual, factor) in zip(jacobians, terms.rows, strict=True)
        ]
        return terms.cost, rows, probe


def _total(jacobian: Any) -> Array:
    return reduce(lax.add, jacobian) if isinstance(jacobian, list) else jacobian.sum(0)


def _stack(rows: list) -> Array:
    parts = [stack(row).swapaxes(0, 1) if isinstance(row, list) else row for row in rows]
    return jnp.concatenate(parts)


def _with_residual(dtheta_du: Array) -> Array:
    return once(jnp.concatenate([dtheta_du, jnp.ones_like(dtheta_du[:1])]))


# Three ways to the derivatives of a point's outputs by the free parameters. Each gives, for each
# output, a list by parameter, or one array if the parameters came as an array.


def forward(outputs: Callable, free: Any) -> list:
    """Forward mode, which suits any model."""
    if not isinstance(free, list):
        return [jnp.moveaxis(jacobian, -1, 0) for jacobian in jax.jacfwd(outputs)(free)]
    # One jacfwd per parameter drops the terms that do not depend on it, and their NaNs with them.
    columns = [_column(outputs, free, i) for i in range(len(free))]
    return [list(jacobian) for jacobian in zip(*columns, strict=True)]


def _column(outputs: Callable, free: list, index: int) -> list:
    def moved(value: Any) -> list:
        return outputs((*free[:index], value, *free[index + 1 :]))

    if on_accelerator():  # jacfwd's axis of one direction would keep XLA from fusing the columns
        return jax.jvp(moved, (free[index],), (jnp.ones_like(free[index]),))[1]
    return jax.jacfwd(moved)(free[index])


def backward(outputs: Callable, free: list) -> list:
    """Reverse mode, whose cost does not grow with the parameters, for outputs of one number."""
    count = len(outputs(free))
    return [jax.grad(lambda free, i: outputs(free)[i])(free, i) for i in range(count)]


def by_differences(outputs: Callable, free: Any) -> list:
    """One-sided differences, from whichever side changes less."""
    centre = jnp.stack(list(free))
    steps = jnp.finfo(centre.dtype).eps ** 0.5 * jnp.where(centre == 0, 1, jnp.abs(centre))
    steps = jnp.concatenate([steps, -steps])
    moves = jnp.tile(jnp.eye(len(centre), dtype=centre.dtype), (2, 1)) * steps[:, None]
    jacobians = []
    for moved, here in zip(jax.vmap(outputs)(centre + moves), outputs(free), strict=True):
        up, down = jnp.split(((moved - here).T / steps).T, 2)
        slope = jnp.where(jnp.isnan(down) | (jnp.abs(up) < jnp.abs(down)), up, down)
        slope = jnp.where(jnp.isfinite(slope), slope, 0)
        jacobians.append(list(slope) if isinstance(free, list) else slope)
    return jacobians
