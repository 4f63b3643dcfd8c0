"""What a solver is compiled for, and what it is told when it runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.routines import on_accelerator, once, stack, subroutine
from jaxfit._backend.sums import SUM, Tiling, add_up, fold, over_tiles
from jaxfit.solver.groups import Groups
from jaxfit.solver.levenberg_marquardt import QuadraticModel
from jaxfit.solver.linalg import QRFactor
from jaxfit.solver.normal_equations import WIDE, NormalEquations, matmul
from jaxfit.solver.points import Points

Predict = Callable[[Any], Array]


class Terms(NamedTuple):
    cost: Array
    misfit: Array  # the signed residual in sigmas, which clipping and chi2 read
    rows: list[tuple[Array, Array]]  # a (residual, factor) for each output


@dataclass(frozen=True)
class Squares:
    """Weighted least squares, and the base of the other objectives."""

    domain: ClassVar[tuple[float, float]] = (-jnp.inf, jnp.inf)  # of the model's values
    pointwise: ClassVar[bool] = True
    quadratic: ClassVar[bool] = True  # in the model's values
    cost_is_squares: ClassVar[bool] = True  # of the rows' residuals
    flat_is_mean: ClassVar[bool] = True  # the best constant is the weighted mean
    nuisance: ClassVar[tuple[str, ...]] = ()  # parameters of its own, after the model's

    def faults(self, columns: dict[str, Any]) -> dict[str, Any]:
        """The points that this objective cannot use, by cause."""
        return {}

    def curve_faults(self, columns: dict[str, Any], keep: Any) -> dict[str, Any]:
        """The curves whose points to ``keep`` cannot be used together, by cause."""
        return {}

    def prepare(self, points: Points, columns: dict[str, Any]) -> Points:
        """Whatever is worked out once for a chunk. A NaN marks a curve that cannot be fitted."""
        return points

    def size(self, point: Points) -> Array:
        """The point's y in units of its noise, which sets the rounding error of its residual."""
        return point.y * point.weight

    def locate(self, predict: Predict, own: Sequence[Array], point: Points) -> Points:
        """Whatever is worked out once for a set of parameters, and is not differentiated."""
        return point

    def outputs(self, predict: Predict, own: Sequence[Array], point: Points) -> list[Array]:
        return [predict(point.x)]

    def terms(self, outputs: Sequence[Array], point: Points) -> Terms:
        residual = (point.y - outputs[0]) * point.weight
        return Terms(residual**2, residual, [(residual, point.weight)])


class Setup(NamedTuple):
    """Everything that shapes a program. Parameters are numbered in the model's own order."""

    function: Any  # a Function, which the batch fills in for each length of curve
    objective: Squares
    free: tuple[int, ...]  # in the solver's order, which has the shared ones last
    shared: int = 0  # how many of those are shared
    linear: bool = False  # the cost is quadratic in the free parameters
    damped: bool = True
    qr: bool = False  # QR for the normal equations, and differences where autodiff fails
    clip: bool = False
    robust_clip: bool = False  # clip in units of the residuals' own scale
    readmit: bool = False
    logarithmic: tuple[int, ...] = ()  # positive parameters that are searched by factors
    signed: tuple[int, ...] = ()  # searched by factors too, on whichever side of zero they start
    scales: tuple[int, ...] = ()  # parameters that mean nothing if their error exceeds them
    limits: Callable | None = None  # the model's own bounds for a Summary: {index: (low, high)}
    trusted: bool = False  # where autodiff fails on this model, the derivative is zero


class Settings(NamedTuple):
    """Numbers that can change without compiling again."""

    tol: Any
    max_iter: Any
    absolute: Any  # whether sigma is known, as opposed to estimated from the residuals
    k: Any  # the clipping threshold
    cautious: Any  # whether to keep steps short relative to the start
    straggler_share: Any  # the share of a chunk's curves that may be left for a later call


@dataclass(frozen=True)
class Problem:
    setup: Setup
    tiling: Tiling
    constants: Sequence[Array]
    points: Points
    count: Array  # how many rows hold points in any lane
    values: Array  # (all parameters, C): read for the fixed ones
    groups: Groups = Groups()  # noqa: RUF009
    signs: Array | None = None  # (P, C): ±1 where the solver's coordinate is a logarithm, else 0

    def among(self, indices: Sequence[int]) -> Array:
        """``(P, 1)``: which free parameters have these numbers."""
        return jnp.array([index in indices for index in self.setup.free])[:, None]

    def weighted(self, weight: Array) -> "Problem":
        return replace(self, points=self.points._replace(weight=weight))

    def with_own(self, value: Array) -> "Problem":
        """The problem with the objective's own parameter set to ``value``."""
        return replace(self, values=jnp.concatenate([self.values[:-1], value[None]]))

    def inward(self, values: Array) -> Array:
        """The solver's coordinates for values of the free parameters."""
        if self.signs is None:
            return values
        logarithm = self.signs * jnp.log(jnp.maximum(self.signs * values, 0))
        return jnp.where(self.signs != 0, logarithm, values)

    def outward(self, params: Array) -> tuple[Array, Array]:
        """The free parameters' values, and their derivatives by the solver's coordinates."""
        if self.signs is None:
            return params, jnp.ones_like(params)
        size = once(jnp.exp(self.signs * params))
        return once(jnp.where(self.signs != 0, self.signs * size, params)), size

    def terms(self, params: Array, tile: Points | None = None) -> Terms:
        """The objective at each point."""
        return self._each_point(self._terms, self.outward(params)[0], tile or self.points)

    def rows(self, params: Array) -> Array:
        """[J r] for each point's first output, shaped ``(N, P + 1, C)``."""
        values, stretch = self.outward(params)
        return _stack(self._linearize(values, self.points)[1][:1]) * _with_residual(stretch)

    def evaluate(self, params: Array) -> QuadraticModel:
        """The cost and its quadratic model, in one pass over the points."""
        values, stretch = self.outward(params)
        stretch = _with_residual(stretch)
        linearize = partial(self._linearize, values)
        if self.setup.qr:
            cost, probe, matrix = self._accumulate(
                linearize, lambda m, r: QRFactor(m).including(r)[0]
            )
            return QuadraticModel(cost, QRFactor(matrix * stretch), jnp.zeros(cost.shape, bool))
        if len(params) > WIDE:
            cost, probe, matrix = self._accumulate(linearize, _add_gram)
        else:
            cost, probe, matrix = self._add_products(linearize)
        patched = jnp.zeros(cost.shape, bool) if self.setup.trusted else ~jnp.isfinite(probe)
        return QuadraticModel(cost, NormalEquations(matrix * (stretch * stretch[:, None])), patched)

    def _linearize(self, values: Array, tile: Points) -> tuple[Array, list, Array]:
        """``_rows`` for a tile. The QR pass mends derivatives that are not finite."""
        found = self._each_point(self._rows, values, tile)
        if self.setup.trusted or not self.setup.qr:
            return found
        mend = partial(self._each_point, partial(self._rows, differences=True), values, tile)
        return lax.cond(jnp.isfinite(found[2].sum()), lambda: found, mend)

    def _add_products(self, linearize: Callable) -> tuple[Array, Array, Array]:
        size = len(self.setup.free) + 1
        pairs = [(i, j) for i in range(size) for j in range(i + 1)]
        plain = self.setup.objective.cost_is_squares

        def products(tile: Points) -> list[Array]:
            cost, rows, probe = subroutine(linearize)(tile)
            if self.tiling.style == "joint" and not self.setup.linear:
                rows, probe = _stored(rows, probe)
            entries = [reduce(lax.add, [row[i] * row[j] for row in rows]) for i, j in pairs]
            return [*entries, probe] if plain else [*entries, probe, cost]

        reductions = [SUM] * (len(pairs) + (1 if plain else 2))
        sums = fold(products, reductions, self.points, self.count, self.tiling)
        entries = [sums[pairs.index((max(i, j), min(i, j)))] for i, j in np.ndindex(size, size)]
        matrix = stack(entries).reshape(size, size, -1)
        return sums[-2 if plain else -1], sums[len(pairs)], matrix

    def _accumulate(self, linearize: Callable, include: Callable) -> tuple[Array, Array, Array]:
        def update(totals: tuple, tile: Points) -> tuple:
            cost, rows, probe = linearize(tile)
            return (
                totals[0] + add_up(cost),
                totals[1] + add_up(probe),
                include(totals[2], _stack(rows)),
            )

        zero, size = jnp.zeros_like(self.values[0]), len(self.setup.free) + 1
        totals = zero, zero, jnp.broadcast_to(zero, (size, size, len(zero)))
        return over_tiles(update, totals, self.points, self.count, self.tiling.rows)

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
        return len(setup.free) > WIDE and setup.function.reversible and setup.objective.pointwise

    def _bind(self, free: Any, fixed: list[Array]) -> tuple[Callable, list[Array]]:
        """The model as a function of x alone, and the objective's own parameters."""
        params = list(fixed)
        for position, value in zip(self.setup.free, free, strict=True):
            params[position] = value
        split = len(params) - len(self.setup.objective.nuisance)

        def predict(x: Any) -> Array:
            return self.setup.function(self.constants, x, params[:split])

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


def _stored(rows: list, probe: Array) -> tuple[list, Array]:
    """Have a GPU write just [J r] and a flag to memory, between the model and the sums.

    XLA will not fuse the two, and left to itself it stores up to twice as many arrays.
    """
    rows, finite = lax.optimization_barrier((rows, jnp.isfinite(probe)))
    return rows, jnp.where(finite, 0, jnp.full_like(probe, jnp.nan))


def _stack(rows: list) -> Array:
    parts = [stack(row).swapaxes(0, 1) if isinstance(row, list) else row for row in rows]
    return jnp.concatenate(parts)


def _with_residual(stretch: Array) -> Array:
    return once(jnp.concatenate([stretch, jnp.ones_like(stretch[:1])]))


def _add_gram(matrix: Array, rows: Array) -> Array:
    return matrix + matmul(rows.swapaxes(0, 1), rows)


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
