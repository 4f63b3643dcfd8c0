"""A fit's parameters: which are free, shared or tied, and their bounds, priors and coordinates.

``Parameters`` is the structure, which a program is compiled for. The numbers that go with it are
inputs for each curve, shaped ``(all parameters, curves)``:

- ``start``, which also holds the values of the fixed parameters;
- ``low`` and ``high``, where NaN leaves the bound to the model;
- with priors, ``prior_mean`` and ``prior_weight``, which is 1/width, or zero for no prior.
"""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy from numpyro import distributions as dist

from jaxfit._backend.routines import once, pick, placed

if TYPE_CHECKING:
    from jaxfit._backend.programs import Function
    from jaxfit.solver.groups import Groups
    from jaxfit.solver.points import Summary

LOG_STEP = 2.0  # a logarithm changes by at most this in a step, so its parameter by e²


def signature_of(function: Callable) -> inspect.Signature:
    """With its annotations unevaluated: they may name types that only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.STRING)


class Prior(NamedTuple):
    """A normal prior, within bounds. Each number is one for all curves, or one for each.

    It stands wherever a NumPyro distribution does, and needs no import of NumPyro.
    """

    mean: Any = np.nan
    """μ. A curve for which it is NaN has only the bounds."""
    width: Any = np.nan
    """The standard deviation s, so that the cost gains ((θ − μ)/s)²."""
    low: Any = -np.inf
    """The least value."""
    high: Any = np.inf
    """The greatest value."""
    log: bool = False
    """Whether ``mean`` and ``width`` are those of ln θ."""

    @classmethod
    def of(cls, prior: Any, name: str = "a parameter") -> "Prior":
        """The numbers of a prior that ``fit`` takes.

        Parameters
        ----------
        prior
            NumPyro's ``Normal``, ``TruncatedNormal``, ``HalfNormal``, ``LogNormal`` or ``Uniform``,
            or a pair ``(low, high)``.
        name
            What it is the prior on, for the message if it is none of those.
        """
        if isinstance(prior, cls):
            return prior
        if isinstance(prior, tuple | list) and len(prior) == 2:
            low, high = prior
            return cls(low=-np.inf if low is None else low, high=np.inf if high is None else high)
        match prior:
            case dist.ExpandedDistribution():
                return cls.of(prior.base_dist, name)
            case dist.Normal():
                return cls(prior.loc, prior.scale)
            case dist.LogNormal():
                return cls(prior.loc, prior.scale, log=True)
            case dist.HalfNormal():
                return cls(0.0, prior.scale, 0.0)
            case dist.Uniform():
                return cls(low=prior.low, high=prior.high)
            case (
                dist.LeftTruncatedDistribution()
                | dist.RightTruncatedDistribution()
                | dist.TwoSidedTruncatedDistribution()
            ) if isinstance(normal := prior.base_dist, dist.Normal):
                sides = getattr(prior, "low", -np.inf), getattr(prior, "high", np.inf)
                return cls(normal.loc, normal.scale, *sides)
        other = isinstance(prior, dist.Distribution)
        raise TypeError(
            f"The prior on {name} must be NumPyro's Normal, TruncatedNormal or LogNormal, or a "
            f"pair (low, high), not {type(prior).__name__ if other else repr(prior)}."
            + " fit_mixture takes any distribution."
            * other
        )


@dataclass(frozen=True)
class Constraint:
    """Holds a function g of the parameters near a value, by the quadratic penalty method.

    The cost gains (stiffness · (g − target))². Those two are inputs for each curve, as is the
    ``x_range`` that g may depend on.
    """

    function: "Function"  # g, as a model of one point whose x is the curve's range
    log: bool  # whether the target is that of ln g
    angle: bool  # whether g comes round again after 2π

    def miss(self, constants: Sequence[Array], values: Array, inputs: Mapping[str, Array]) -> Array:
        """stiffness · (g − target), for one curve."""
        x = inputs["x_range"] if self.function.pointwise else inputs["x_range"][None]
        value = self.function(constants, x, list(values)).sum()
        miss = (jnp.log(value) if self.log else value) - inputs["target"]
        miss = inputs["stiffness"] * (shortest_turn(miss) if self.angle else miss)
        return jnp.where(inputs["stiffness"] > 0, miss, 0)


def shortest_turn(difference: Any) -> Any:
    """A difference of angles, brought within ±π."""
    return (difference + np.pi) % (2 * np.pi) - np.pi


class Box(NamedTuple):
    """The free parameters' bounds in a chunk, ``(P, C)``."""

    low: Array
    own_low: Array  # whether the bound is only where the model says that a search should end
    high: Array
    own_high: Array


class Coordinates(NamedTuple):
    """What the solver moves: u = θ, or for a parameter that ranges over decades u = ±ln|θ|."""

    signs: Array | None = None  # (P, C): that of θ where u is a logarithm, and elsewhere 0

    def inward(self, values: Array) -> Array:
        """u, for values of the free parameters."""
        if self.signs is None:
            return values
        logarithm = self.signs * jnp.log(jnp.maximum(self.signs * values, 0))
        return jnp.where(self.signs != 0, logarithm, values)

    def outward(self, params: Array) -> tuple[Array, Array]:
        """θ and dθ/du."""
        if self.signs is None:
            return params, jnp.ones_like(params)
        size = once(jnp.exp(self.signs * params))
        return once(jnp.where(self.signs != 0, self.signs * size, params)), size

    @property
    def max_step(self) -> Array | None:
        """The longest move of each u in one step."""
        signs = self.signs
        return None if signs is None else jnp.where(signs != 0, LOG_STEP, jnp.inf + signs)


@dataclass(frozen=True)
class Parameters:
    """The model's parameters, then the noise model's. The tuples hold their numbers."""

    names: tuple[str, ...] = field(compare=False)  # other names need no other program
    n_model: int  # how many are the model's
    free: tuple[int, ...]  # in the solver's order, which has the shared ones last
    n_shared: int = 0  # how many of those have one value for a whole group
    tied: tuple[int, ...] = ()  # worked out by the model from the others, so never read
    squared: tuple[int, ...] = ()  # standard deviations, which the solver holds as variances
    n_settings: int = 0  # the last ones, which tune the noise model and are not reported
    logarithmic: tuple[int, ...] = ()  # positive, and moved by factors
    signed: tuple[int, ...] = ()  # moved by factors too, on whichever side of zero they start
    scales: tuple[int, ...] = ()  # meaningless if their error exceeds them
    limits: Callable | None = None  # Summary -> {number: (low, high)}: the model's own bounds
    priors: tuple[int, ...] = ()
    log_priors: tuple[int, ...] = ()  # those of the priors that are on a logarithm
    constraint: Constraint | None = None

    @property
    def reported(self) -> tuple[str, ...]:
        """The names that a result shows."""
        return self.names[: len(self.names) - self.n_settings]

    @property
    def shared(self) -> tuple[int, ...]:
        return self.free[len(self.free) - self.n_shared :]

    @property
    def unshared(self) -> tuple[int, ...]:
        """The free parameters that each curve has to itself."""
        return self.free[: len(self.free) - self.n_shared]

    @property
    def free_in_model(self) -> tuple[int, ...]:
        return tuple(index for index in self.free if index < self.n_model)

    @property
    def free_in_noise(self) -> tuple[int, ...]:
        return tuple(index for index in self.free if index >= self.n_model)

    @property
    def by_factors(self) -> tuple[int, ...]:
        return (*self.logarithmic, *self.signed)

    @property
    def penalised(self) -> bool:
        """Whether the cost has a term for each curve, beside those for its points."""
        return bool(self.priors or self.constraint)

    def with_free(self, free: Sequence[int], n_shared: int = 0) -> "Parameters":
        """The same parameters with only these free. The others lose their priors."""
        priors = tuple(index for index in self.priors if index in free)
        return replace(self, free=tuple(free), n_shared=n_shared, priors=priors)

    def bare(self, free: Sequence[int] | None = None, count: int | None = None) -> "Parameters":
        """The first ``count`` parameters with no priors, transforms or sharing."""
        free = self.free if free is None else tuple(free)
        return Parameters(self.names[:count], self.n_model, free)

    def mask(self, indices: Sequence[int]) -> np.ndarray:
        """``(all parameters, 1)``: which have these numbers."""
        return np.isin(np.arange(len(self.names)), indices)[:, None]

    def among(self, indices: Sequence[int]) -> Array:
        """``(P, 1)``: which of the free parameters have these numbers."""
        return jnp.array([index in indices for index in self.free])[:, None]

    def box(self, inputs: Mapping[str, Array], summary: "Summary", groups: "Groups") -> Box:
        """The free parameters' bounds: the user's, or else the model's, widened to the start."""
        limits = self.limits(summary) if self.limits else {}
        limited = [index for index in limits if index in self.free]
        start, shared = pick(inputs["start"], self.free), groups.shared
        sides, unset = [], jnp.full_like(start, jnp.nan)
        for side, (name, widen) in enumerate([("low", jnp.fmin), ("high", jnp.fmax)]):
            sign, given = 2 * side - 1, pick(inputs[name], self.free)
            own = placed([limits[i][side] for i in limited], map(self.free.index, limited), unset)
            own = jnp.where(jnp.isnan(own), sign * jnp.inf, widen(own, start))
            if shared:
                widest = groups.largest(jnp.where(summary.n_points > 0, sign * own, -jnp.inf))
                own = own.at[-shared:].set(sign * widest[-shared:])
            sides += [once(jnp.where(jnp.isnan(given), own, given)), jnp.isnan(given)]
        return Box(*sides)

    def first_values(self, values: Array, inputs: Mapping[str, Array], box: Box) -> Array:
        """Where the free parameters begin: within the box, and where their priors have a value."""
        start = pick(values, self.free)
        if self.log_priors:
            median = jnp.exp(pick(inputs["prior_mean"], self.free))
            median = jnp.where(self.among(self.squared), median**2, median)
            start = jnp.where(self.among(self.log_priors) & (start <= 0), median, start)
        start = jnp.clip(start, box.low, box.high)
        return jnp.where(jnp.isfinite(start), start, 1)

    def coordinates(self, start: Array, box: Box) -> Coordinates:
        if not {*self.by_factors} & {*self.free}:
            return Coordinates()
        logged = self.among(self.logarithmic) & (box.low >= 0) | self.among(self.signed)
        return Coordinates(logged * jnp.sign(start))

    def has_prior(self, inputs: Mapping[str, Array]) -> Array:
        """``(P, C)``"""
        return pick(inputs["prior_weight"], self.free) > 0

    def penalty_rows(
        self, free: Array, fixed: Array, inputs: Mapping[str, Array], constants: Sequence[Array]
    ) -> Array:
        """``(terms, P + 1, C)``: [J r] for the priors and the constraint, whose cost is Σ r²."""
        rows = [self._prior_rows(free, inputs)] if self.priors else []
        if self.constraint:
            rows.append(self._constraint_row(free, fixed, inputs, constants)[None])
        return once(jnp.concatenate(rows))

    def _prior_rows(self, free: Array, inputs: Mapping[str, Array]) -> Array:
        """r = (μ − θ)/s, or (μ − ln θ)/s."""
        places = [self.free.index(index) for index in self.priors]
        mean, weight = (pick(inputs[name], self.priors) for name in ("prior_mean", "prior_weight"))
        value = pick(free, places)
        slope = jnp.ones_like(value)
        if (rooted := np.isin(self.priors, self.squared)[:, None]).any():
            value = jnp.where(rooted, jnp.sqrt(value), value)
            slope = jnp.where(rooted, 0.5 / value, slope)
        if (logged := np.isin(self.priors, self.log_priors)[:, None]).any():
            slope = jnp.where(logged, slope / value, slope)
            value = jnp.where(logged, jnp.log(value), value)
        slope, residual = once(
            [jnp.where(weight > 0, weight * each, 0) for each in (slope, mean - value)]
        )
        columns = np.arange(len(free) + 1)[:, None]
        jacobian = jnp.where(np.array(places)[:, None, None] == columns, slope[:, None], 0)
        return jnp.where(columns == len(free), residual[:, None], jacobian)

    def _constraint_row(
        self, free: Array, fixed: Array, inputs: Mapping[str, Array], constants: Sequence[Array]
    ) -> Array:
        def row(free: Array, fixed: Array, inputs: dict[str, Array]) -> Array:
            def miss(free: Array) -> Array:
                given = dict(zip(self.free, free, strict=True))
                values: Any = [given.get(i, fixed[i]) for i in range(len(self.reported))]
                return self.constraint.miss(constants, values, inputs)  # type: ignore[union-attr]

            slopes = jax.jacfwd(miss)(list(free))
            # As in a model, a term that has saturated can give NaN for a derivative of zero.
            return jnp.stack([*(jnp.where(jnp.isfinite(s), s, 0) for s in slopes), -miss(free)])

        own = {name: inputs[name] for name in ("x_range", "target", "stiffness")}
        return jax.vmap(row, -1, -1)(free, fixed, own)
