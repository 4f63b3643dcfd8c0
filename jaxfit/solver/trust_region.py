"""The trust region |D·d| <= radius: how large it is, and the best step d within it and a box.

That step solves (JᵀJ + λD²) d = Jᵀr with the least damping λ >= 0 that makes it fit. D holds the
largest norm that each column of J has had, so nothing here depends on the parameters' units. The
method is Moré's ("The Levenberg-Marquardt algorithm: implementation and theory", Lecture Notes in
Mathematics 630), as in MINPACK's ``lmder``; the bounds are an addition.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.routines import on_accelerator, once
from jaxfit.solver.groups import Groups
from jaxfit.solver.linalg import Factors, System, solve
from jaxfit.solver.normal_equations import Cholesky, NormalEquations

# Ratios of the actual to the predicted reduction. The first two are MINPACK's.
POOR_RATIO, _GOOD_RATIO, _VERY_POOR_RATIO = 0.25, 0.75, -2
_SHRINKAGE, _FAST_SHRINKAGE = 0.5, 0.25
_GROWTH, _SLOW_GROWTH = 2, 1.5
_LEAST_FIRST_RADIUS = 1e-2  # relative to |r|
_RADIUS_TOLERANCE = 1.1  # a step may be this much longer than the radius
_FAST_ROUNDS = 2  # of the search for λ, on the normal equations
_MOST_ROUNDS = 12  # and otherwise, besides one for each bound that may be met


def length(step: Array, scale: Array, groups: Groups) -> Array:
    """|D·step|, over each group's parameters."""
    return jnp.sqrt(groups.dot(scale * step, scale * step))


def cautious_scale(scale: Array, start: Array, residual_norm: Array, cautious: Array) -> Array:
    """Dⱼ = |r| / |θⱼ| where ``cautious``: doubling θⱼ is as long a step as removing all of r.

    Otherwise a parameter with a small column is cheap to move, and one step can take it to where it
    no longer has any effect.
    """
    return jnp.where(cautious & (start != 0), residual_norm / jnp.abs(start), scale)


def first_radius(
    start: Array, scale: Array, residual_norm: Array, groups: Groups, running: Array
) -> Array:
    """|D·θ|, so that the first step can change the parameters by about their own size.

    An amplitude that starts at zero leaves the shape's columns zero. After a short step they would
    be small, with the danger that ``cautious_scale`` describes, so then there is no limit.
    """
    radius = jnp.maximum(length(start, scale, groups), _LEAST_FIRST_RADIUS * residual_norm)
    zero_column = groups.anywhere(running & (scale == 0).any(0))
    return jnp.where(zero_column, jnp.inf, radius)


def updated_radius(
    radius: Array, step_length: Array, ratio: Array, correctable: Array, correcting: Array
) -> Array:
    """Shrink the region after a poorly predicted step, and widen it after a well predicted one.

    In between it grows slowly if the step was ``correctable``, since a longer one would be too.
    While ``correcting`` a step it stays at that step's length.
    """
    used = jnp.minimum(step_length, radius)
    shrunk = used * jnp.where(ratio < _VERY_POOR_RATIO, _FAST_SHRINKAGE, _SHRINKAGE)
    kept = jnp.maximum(radius, jnp.where(correctable, _SLOW_GROWTH, 0) * step_length)
    radius = jnp.where(correcting, used, jnp.where(ratio < POOR_RATIO, shrunk, kept))
    return jnp.where(ratio > _GOOD_RATIO, jnp.maximum(radius, _GROWTH * step_length), radius)


def pressed(at_low: Array, at_high: Array, downhill: Array) -> Array:
    """The parameters that are on a bound, with the cost falling on its far side."""
    return (at_low & (downhill <= 0)) | (at_high & (downhill >= 0))


class Region(NamedTuple):
    """Where a step may go. All but ``radius`` are ``(P, C)``."""

    low: Array  # the least step for each parameter
    high: Array  # and the greatest
    held: Array  # the parameters that stay where they are
    scale: Array  # D
    radius: Array | None  # the greatest |D·step|, if there is one
    ridge: Array  # added to the diagonal of JᵀJ, whatever the radius


class _Constraints(NamedTuple):
    """What a step is solved under."""

    damping: Array  # λ
    held: Array  # (P, C): the active set, of parameters that are not solved for
    shift: Array  # (P, C): how far those move, to reach their bounds


class _Candidate(NamedTuple):
    """A step, and what is still wrong with it."""

    constraints: _Constraints
    factors: Factors | Cholesky  # of JᵀJ + λD²
    step: Array  # (P, C)
    length: Any  # |D·step|, over the parameters that are not held
    too_long: Any  # for the radius
    crossing: Array  # (P, C): the step fits the radius, but takes this parameter out of the box
    unsettled: Array  # the lanes whose step must be solved for again
    rounds: Array  # how many steps have been solved for


def constrained_step(
    system: System,
    groups: Groups,
    region: Region,
    undamped: Factors | Cholesky,
    active: Array,
    outdated: Array | bool = False,
    adjust: Callable | None = None,
) -> Array:
    """The ``(P, C)`` step of the ``active`` lanes, found by tightening the ``undamped`` one.

    Where that is ``outdated`` it is solved for again even if it fits. ``adjust(factors, lanes)``
    amends each solution, for a model of the cost that is more than the quadratic one.
    """
    scale, radius = region.scale, region.radius
    if radius is None and len(scale) == 1:  # there is no other parameter to solve for again
        return jnp.clip(undamped.step, region.low, region.high)

    def check(
        constraints: _Constraints,
        factors: Factors | Cholesky,
        step: Array,
        new: Array,
        rounds: Array,
    ) -> _Candidate:
        moving, length, too_long = ~constraints.held, None, np.False_
        if radius is not None:
            scaled = jnp.where(moving, scale * step, 0)
            length = once(jnp.sqrt(groups.dot(scaled, scaled)))
            too_long = new & (length > _RADIUS_TOLERANCE * radius)
        if radius is not None and isinstance(system, NormalEquations):
            # The whole chunk waits on each round, so the fast pass settles for the direction.
            shorten = too_long & (rounds >= _FAST_ROUNDS)
            step *= jnp.where(moving, jnp.where(shorten, radius / length, 1), 1)
            too_long &= ~shorten
        crossing = new & ~too_long & moving & ((step < region.low) | (step > region.high))
        again = too_long | groups.anywhere(reduce(jnp.logical_or, crossing))
        return _Candidate(constraints, factors, step, length, too_long, crossing, again, rounds + 1)

    def solve_again(last: _Candidate) -> _Candidate:
        damping = (
            last.constraints.damping if radius is None else _raised_damping(last, groups, region)
        )
        constraints = once(_Constraints(damping, *_stopped_at_first_bound(last, groups, region)))
        damping, held, shift = constraints
        factors = solve(system, groups, held, region.ridge + damping * scale**2, shift)
        factors = adjust(factors, last.unsettled) if adjust else factors
        step = once(jnp.where(last.unsettled, factors.step, last.step))
        return check(constraints, factors, step, last.unsettled, last.rounds)

    def busy(last: _Candidate) -> Array:
        return (last.unsettled & (last.rounds < _MOST_ROUNDS + len(scale))).any()

    # A GPU would spend a launch on copying each plain array of zeros, and one on a scalar count.
    unconstrained = _Constraints(jnp.zeros_like(scale[0]), region.held, 0 * scale)
    rounds = jnp.zeros(active.shape if on_accelerator() else (), jnp.int32)
    first = check(unconstrained, undamped, undamped.step, active, rounds)
    first = first._replace(unsettled=first.unsettled | (active & outdated))
    return jnp.clip(lax.while_loop(busy, solve_again, first).step, region.low, region.high)


def _raised_damping(last: _Candidate, groups: Groups, region: Region) -> Array:
    """For a step that is too long, one iteration of Newton's method on 1/|D·d| = 1/radius:

        λ += (|D·d| / radius − 1) · |D·d|² / qᵀ(JᵀJ + λD²)⁻¹q,  with q = D²d.

    1/|D·d| is concave in λ, so this never overshoots.
    """
    q = once(jnp.where(last.constraints.held, 0, region.scale**2 * last.step))
    slope = groups.dot(q, last.factors.apply(q, groups))
    increase = (last.length / region.radius - 1) * last.length**2 / slope
    return last.constraints.damping + jnp.where(last.too_long, increase, 0)


def _stopped_at_first_bound(
    last: _Candidate, groups: Groups, region: Region
) -> tuple[Array, Array]:
    """``held`` and ``shift``, with the first parameter to leave the box stopped at its bound.

    The others are then solved for again. Merely cutting its move short would leave them
    compensating for a move that it did not make.
    """
    allowed = jnp.clip(last.step, region.low, region.high)
    fraction = jnp.where(last.crossing, allowed / last.step, jnp.inf)
    first = last.crossing & (-fraction == groups.largest(-reduce(jnp.minimum, fraction)))
    return last.constraints.held | first, jnp.where(first, allowed, last.constraints.shift)
