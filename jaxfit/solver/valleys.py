"""Narrow, curved valleys of the cost: following one quickly, and seeing that it has no end.

A long step along a curved valley ends on its side, at a distance from the floor that is of second
order in its length. A short step from there, a *second-order correction*, leads back down. That
allows steps many times as long as those that succeed unaided. The fast pass makes one correction,
and the QR pass, which gets the narrowest valleys, makes several.

Some valleys lead to infinity, as when data that never saturate fix only vmax/km. The decrement then
stays large however far the fit goes, so the QR pass watches the parameters instead.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxfit.solver.trust_region import POOR_RATIO

PLAIN_ITERATIONS = 8  # most fits are over by then, and a correction would only delay them
_HOPELESS_RATIO = -1e4  # a step this bad is beyond one correction
_SINGLE_LENGTH = 0.05  # of a sole correction, relative to the step that it corrects
_REPEATED_LENGTH = 0.25  # the k-th of several has this to the power k, relative to the one before
_MOST_CORRECTIONS = 4
_WORTH_REPEATING = 0.1  # the share of a step's shortfall, 1 − ρ, that its correction may leave

_NEGLIGIBLE_FALL = 0.01  # of the cost, in variances of the noise
_RUNAWAY_FACTOR = 2.0
_RUNAWAY_ITERATIONS = 20
_RUNAWAY_ERROR = 1e3  # relative to the value


class Valley(NamedTuple):
    """What the QR pass remembers of its way."""

    corrections: Array  # how many the trial point has had
    ratio: Array  # ρ, the actual over the predicted reduction, of the trial before it
    params: Array  # (P, C): where the cost last fell by more than a negligible amount
    cost: Array  # the group's, there
    iterations: Array  # when that was

    @classmethod
    def at(cls, start: Array) -> "Valley":
        zero, count = jnp.zeros_like(start[0]), jnp.zeros(start.shape[1:], jnp.int32)
        return cls(count, zero, start, zero + jnp.inf, count)

    def worth_repeating(self, ratio: Array) -> Array:
        """Whether the last correction removed most of the shortfall, so that another may help."""
        allowed = (self.corrections > 0) & (self.corrections < _MOST_CORRECTIONS)
        return allowed & (1 - ratio < _WORTH_REPEATING * (1 - self.ratio))

    def after_trial(self, ratio: Array, correcting: Array) -> "Valley":
        corrections = jnp.where(correcting, self.corrections + 1, 0)
        return self._replace(corrections=corrections, ratio=ratio)

    def marked(self, params: Array, cost: Array, iterations: Array, variance: Array) -> "Valley":
        """With this as the point to measure from, if the cost has fallen enough since the last."""
        same = self.cost - cost < _NEGLIGIBLE_FALL * variance
        return self._replace(
            params=jnp.where(same, self.params, params),
            cost=jnp.where(same, self.cost, cost),
            iterations=jnp.where(same, self.iterations, iterations),
        )

    def level_for_long(self, iterations: Array) -> Array:
        """Whether the other parameters have had time to settle, since the cost last fell."""
        return iterations >= self.iterations + _RUNAWAY_ITERATIONS

    def doubled(
        self, params: Array, scale: Array, variance: Array, logarithmic: Array | bool
    ) -> Array:
        """``(P, C)``: the parameters that have doubled, or logarithms halved, for no real gain.

        A value that is near zero can double anywhere. So the move must be one that would cost more
        than a variance, (D·move)² > s², if other parameters did not make up for it.
        """
        move = params - self.params
        grown = jnp.abs(params) > _RUNAWAY_FACTOR * jnp.abs(self.params)
        grown &= (scale * move) ** 2 > variance
        return jnp.where(logarithmic, jnp.abs(move) > jnp.log(_RUNAWAY_FACTOR), grown)


def needs_correction(valley: Valley | None, ratio: Array) -> Array:
    """Whether a step that may be corrected is poor enough to need it, and not beyond help."""
    return (ratio < POOR_RATIO) & (ratio > (_HOPELESS_RATIO if valley is None else -jnp.inf))


def relative_length(valley: Valley | None, corrected: Array) -> Array:
    """The next step's greatest length over the radius: 1, unless it is a correction.

    A correction leaves the floor by the square of its own length, so each is far shorter than the
    last: 1/4, 1/64, 1/4096.
    """
    if valley is None:
        return jnp.where(corrected, _SINGLE_LENGTH, 1)
    k = valley.corrections.astype(valley.ratio.dtype)
    return _REPEATED_LENGTH ** (k * (k + 1) / 2)


def ran_away(values: Array, variances: Array, effects: Array) -> Array:
    """Whether a fit ended so far along a valley that it was rounding that stopped it.

    Two or more parameters then have errors far beyond their ``values``, although each has a large
    effect by itself, |Jⱼθⱼ|²/s². A value that merely happens to be near zero has none.
    """
    return ((variances > (_RUNAWAY_ERROR * values) ** 2) & (effects > 1)).sum(0) >= 2
