"""Minima at kinks of the cost, found by a bundle method. Only a fit that stalls needs it.

Where a model has a corner (``abs``, ``maximum``, ``interp``), the cost has a kink wherever that
corner passes a data point. A minimum often lies on one, and the gradient is zero on neither side of
it. The quadratic model m knows only its own side, so its steps cross the kink and are refused.

The *bundle* remembers K of the points that were evaluated. Each gives a *cut*: the plane by which
the cost there differs from m, in value and in gradient. The model becomes

    m(d) + maxₖ (2 nₖᵀd − αₖ),

whose minimum slides along the kinks. By duality it is the minimum of m(d) + Σ μₖ (2 nₖᵀd − αₖ) for
some weights μ >= 0 with a sum of 1: the usual step, for the gradient Jᵀr − Σ μₖnₖ. So the decrement
vanishes where the gradients from both sides of a kink balance. Across a jump α is large, they
cannot, and the fit still stalls. This is a proximal bundle method with JᵀJ as its metric (Kiwiel,
"Proximity control in bundle methods for convex nondifferentiable minimization", Mathematical
Programming 46, 1990).

In a global fit each curve has its own kinks, and so its own cuts and weights.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend.routines import numbers, once
from jaxfit._backend.sums import add_up
from jaxfit.solver.groups import Groups
from jaxfit.solver.linalg import Factors, QRFactor, eliminate, gradient
from jaxfit.solver.normal_equations import NormalEquations, diagonal, matmul
from jaxfit.solver.trust_region import POOR_RATIO, pressed

_POINTS = 6  # K: the best point, the latest, a place for the next, and one for each of three kinks
_SHORT_STEP = 1e-5  # its predicted reduction, in variances of the noise
_NOISE_MARGIN = 10  # or in rounding errors of the cost, if that is more
_LOCALITY = 0.1  # the least α, as a share of |J·offset|²
_DUAL_ROUNDS = 30  # a single curve needs a few; the curves of a group take turns
_DUAL_ROUNDING = 100  # the duality gap that counts as zero, in rounding errors
_FULL_LENGTH = 0.9  # a move that is nearly the best one is taken whole, to reach its constraint
_ACTIVE_WEIGHT = 1e-3  # a point with more than this is one of the sides of the minimum
_FLAT_SIDE = 1e-2  # the share of √det(JᵀJ) below which a side leaves a parameter undetermined


class Cuts(NamedTuple):
    """The planes 2 nᵀd − α. That of the point where m was formed is zero."""

    normal: Array  # (P, K, C): n, the amount by which m overstates Jᵀr at the cut's point
    error: Array  # (K, C): α >= 0, how far the plane lies below the cost at d = 0

    def heights(self, step: Array) -> Array:
        """``(K, C)``: each plane's value. The greatest adds to the quadratic model."""
        return 2 * add_up(self.normal * step[:, None]) - self.error

    def slack(self, step: Array) -> Array:
        """``(K, C)``: how far each plane is from shaping this step, relative to its own size."""
        heights = once(self.heights(step))
        return (heights.max(0) - heights) / (jnp.abs(heights + self.error) + self.error)

    def applied(self, factors: Factors, groups: Groups, active: Array) -> tuple[Factors, Array]:
        """``factors`` with its step moved to the minimum under the cuts, and the ``(K, C)`` μ."""
        root = once(factors.basis * jnp.sqrt(factors.weights))  # root·rootᵀ = (JᵀJ + damping)⁻¹
        whitened = once(matmul(root.swapaxes(0, 1), self.normal))
        start = _first(self.error == self.error.min(0)).astype(root.dtype)
        weights = _dual_weights(whitened, once(self.heights(factors.step)), start, groups, active)
        change = add_up(root * _combined(whitened, weights, groups), axis=1)
        return factors._replace(step=factors.step - change), weights


class Bundle(NamedTuple):
    """Points at which the cost was evaluated."""

    params: Array  # (P, K, C)
    matrix: Array  # (P + 1, P + 1, K, C): the QR factor at each
    cost: Array  # (K, C): the lane's own; NaN for an empty place
    weights: Array  # (K, C): μ, for the latest Gauss-Newton step
    in_use: Array  # (C,): a kink has shown itself. Until then the fit has no cuts

    @classmethod
    def empty(cls, params: Array) -> "Bundle":
        size, zero = len(params), jnp.zeros((_POINTS, params.shape[-1]), params.dtype)
        params, matrix = (lax.broadcast(zero, shape) for shape in [(size,), (size + 1, size + 1)])
        return cls(params, matrix, zero + jnp.nan, zero, zero[0] > 0)

    def after_trial(
        self, ratio: Array, predicted: Array, variance: Array, noise: Array
    ) -> "Bundle":
        """Put the cuts to use once even a very short step is predicted poorly.

        On a smooth cost it would not be. There the cuts would only hinder steps along a valley.
        """
        short = predicted < _SHORT_STEP * variance + _NOISE_MARGIN * noise
        return self._replace(in_use=self.in_use | (short & (predicted > 0) & (ratio < POOR_RATIO)))

    def including(self, params: Array, cost: Array, system: QRFactor, lanes: Array) -> "Bundle":
        """The bundle with this point in the first empty place of these ``lanes``."""
        place = once(_first(~jnp.isfinite(self.cost)) & lanes)
        return self._replace(
            params=jnp.where(place, params[:, None], self.params),
            matrix=jnp.where(place, system.matrix[:, :, None], self.matrix),
            cost=jnp.where(place, cost, self.cost),
            weights=jnp.where(place, 0, self.weights),
        )

    def cuts(self, origin: Array, cost: Array, system: QRFactor) -> Cuts:
        """The cuts for the quadratic model at ``origin``. For a point at the offset d,

            n = Jᵀ(r − Jd) − (Jᵀr)ₖ  and  α = 2 nᵀd − (Fₖ − m(d)).

        The cost need not be convex, so a cut says little far from its point. It is lowered to
        max(|α|, _LOCALITY·|Jd|²), and then only near points can show that a fit has converged.
        """
        jacobian, residual = system.matrix[:, :-1], system.matrix[:, -1:]
        offset = self.params - origin[:, None]
        change = once(matmul(jacobian, offset))
        downhill = add_up(self.matrix[:, :-1] * self.matrix[:, -1:])
        normal = once(matmul(jacobian.swapaxes(0, 1), residual - change) - downhill)
        excess = self.cost - cost + add_up(change * (2 * residual - change))
        error = jnp.abs(2 * add_up(normal * offset) - excess)
        error = once(jnp.maximum(error, _LOCALITY * add_up(change**2)))
        usable = jnp.isfinite(error) & self.in_use
        return once(Cuts(jnp.where(usable, normal, 0), jnp.where(usable, error, 0)))

    def with_room(self, slack: Array, best: Array, latest: Array, lanes: Array) -> "Bundle":
        """Empty the place whose cut has most ``slack``, but never the best point or the latest."""
        needed = (self.params == best[:, None]).all(0) | (self.params == latest[:, None]).all(0)
        slack = jnp.where(needed, -1, jnp.nan_to_num(slack))
        slack = once(jnp.where(jnp.isfinite(self.cost), slack, jnp.inf))
        dropped = _first(slack == slack.max(0)) & lanes
        return self._replace(cost=jnp.where(dropped, jnp.nan, self.cost))

    def flattest_side(self, system: QRFactor) -> tuple[QRFactor, Array]:
        """What to take the errors from at a minimum, and whether it is flat on that side.

        Each side of a kink has its own JᵀJ, and rounding decides on which side a fit ends. The side
        with the least determinant gives the widest errors. Away from a kink that is ``system``.
        """

        def log_determinant(matrix: Array) -> Array:
            size = len(matrix)
            pivots = matrix.reshape(size * size, *matrix.shape[2:])[: -1 : size + 1]
            return add_up(jnp.log(jnp.abs(pivots)))

        change = log_determinant(self.matrix) - log_determinant(system.matrix)
        is_side = (self.weights > _ACTIVE_WEIGHT) & jnp.isfinite(self.cost) & (change < 0)
        change = once(jnp.where(is_side, change, 0))
        least = change.min(0)
        side = add_up(jnp.where(_first(change == least), self.matrix, 0), axis=2)
        return QRFactor(jnp.where(least < 0, side, system.matrix)), least < jnp.log(_FLAT_SIDE)


class Step(NamedTuple):
    """The Gauss-Newton step under cuts."""

    factors: Factors
    held: Array  # (P, C): the parameters that a bound keeps where they are
    weights: Array  # (K, C): μ

    def decrement(self, system: QRFactor, cuts: Cuts, ridge: Array, groups: Groups) -> Array:
        """|Jd|² + 2 dᵀ·ridge·d + Σ μα: at least the predicted reduction, even if μ is not exact."""
        step = self.factors.step
        change = add_up(system.matrix[:, :-1] * step, axis=1)
        own = add_up(change**2) + add_up(self.weights * cuts.error)
        return groups.total(own) + 2 * groups.dot(step, ridge * step)


def gauss_newton(
    system: QRFactor,
    cuts: Cuts,
    groups: Groups,
    on_bounds: tuple[Array, Array],
    ridge: Array,
    active: Array,
) -> Step:
    """The step that no trust region restrains, for parameters ``on_bounds`` (low, high).

    Whether a parameter is pressed against its bound depends on μ, and μ on which parameters are
    held. So all that are on a bound are held first, and those that then pull away are let go.
    """

    def solve(carry: tuple[Step, Array, Array]) -> tuple[Step, Array, Array]:
        _, held, rounds = carry
        factors, weights = cuts.applied(eliminate(system, groups, held, ridge), groups, active)
        downhill = gradient(system, groups) - _combined(cuts.normal, weights, groups)
        return Step(factors, held, weights), pressed(*on_bounds, downhill), rounds + 1

    def busy(carry: tuple[Step, Array, Array]) -> Array:
        step, held, rounds = carry
        return (rounds == 0) | ((rounds == 1) & ((step.held != held) & active).any())

    held, zeros = on_bounds[0] | on_bounds[1], jnp.zeros_like(ridge)
    blank = Step(Factors(zeros, zeros * zeros[:, None], zeros), held, jnp.zeros_like(cuts.error))
    return lax.while_loop(busy, solve, (blank, held, jnp.int32(0)))[0]


class _Dual(NamedTuple):
    weights: Array  # (K, C): μ
    face_solved: Array  # no better μ has the same zeros
    unsettled: Array  # the lanes that have a duality gap
    rounds: Array


def _dual_weights(
    whitened: Array, heights: Array, start: Array, groups: Groups, active: Array
) -> Array:
    """The μ >= 0 with Σ μ = 1 that maximise μᵀh − |Zμ|², by an active-set method.

    Z, ``(P, K, C)``, holds the ``whitened`` normals, and h the cuts' ``heights`` at the uncut step.
    The gradient of that function is their heights at the step for μ.
    """
    rounding = _DUAL_ROUNDING * jnp.finfo(heights.dtype).eps * jnp.abs(heights)

    def improve(last: _Dual) -> _Dual:
        weights = last.weights
        slope = once(heights - 2 * add_up(whitened * _combined(whitened, weights, groups)[:, None]))
        gap = groups.total(slope.max(0) - add_up(weights * (slope + rounding)))
        unsettled = last.unsettled & (gap > 0)

        entering = _first(slope == slope.max(0)) & last.face_solved
        move = _newton_on_face(whitened, slope, weights, (weights > 0) | entering)
        room = jnp.where(move < 0, weights / -move, jnp.inf)
        fraction = jnp.minimum(room.min(0), 1)
        move, blocked = once((move * fraction, room <= fraction))
        if groups.shared:  # each curve moved as if the others stood still, so they may overshoot
            shift = _combined(whitened, move, groups)
            best = groups.total(add_up(move * slope)) / (2 * groups.dot(shift, shift))
            short = best < _FULL_LENGTH
            move, blocked = move * jnp.where(short, jnp.maximum(best, 0), 1), blocked & ~short
        moved = jnp.where(blocked, 0, jnp.maximum(weights + move, 0))
        weights = jnp.where(unsettled, moved, weights)
        return _Dual(weights, fraction == 1, unsettled, last.rounds + 1)

    def busy(last: _Dual) -> Array:
        return last.unsettled.any() & (last.rounds < _DUAL_ROUNDS)

    unsettled = active & groups.anywhere(heights.max(0) > add_up(start * heights))
    first = _Dual(start, jnp.ones_like(unsettled), unsettled, jnp.int32(0))
    return lax.while_loop(busy, improve, first).weights


def _newton_on_face(whitened: Array, slope: Array, weights: Array, free: Array) -> Array:
    """The best move of the ``free`` weights, with the largest making up for the others."""
    largest = once(_first(weights == weights.max(0)))
    edges = once(whitened - add_up(whitened * largest, axis=1)[:, None])
    rise = once((slope - add_up(slope * largest)) / 2)
    gram = once(matmul(edges.swapaxes(0, 1), edges))
    rows = jnp.concatenate([gram, rise[:, None]], axis=1), jnp.pad(rise, ((0, 1), (0, 0)))[None]
    system = NormalEquations(jnp.concatenate(rows))
    # Between two parallel cuts the move is unbounded. This makes it only very long.
    damping = 2 * system.resolution() * (diagonal(gram) + jnp.abs(rise))
    move = eliminate(system, Groups(), ~free | largest, damping).step
    return once(move - largest * add_up(move))


def _combined(vectors: Array, weights: Array, groups: Groups) -> Array:
    """``(P, C)``: Σ μₖvₖ, over all of a group's cuts."""
    return once(groups.join(add_up(vectors * weights, axis=1)))


def _first(flags: Array) -> Array:
    """Only the first of each lane's ``(K, C)`` flags."""
    index = numbers(flags)
    return index == jnp.where(flags, index, len(flags)).min(0)
