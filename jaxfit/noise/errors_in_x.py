"""Errors in x as well as in y: orthogonal distance regression."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.routines import once
from jaxfit.noise.base import Sample
from jaxfit.noise.gaussian import Gaussian
from jaxfit.solver.levenberg_marquardt import select
from jaxfit.solver.objective import Predict
from jaxfit.solver.points import Points

_CHORDS = 16  # that stand for the curve in the search for its nearest place
_DESCENTS = 4  # at the most, for one point
_BLIND_REACH = 5.0  # in sigmas: how far to look for a curve that has no value at the measured x


@dataclass(frozen=True)
class ErrorsInX(Gaussian):
    """Errors in x too: the squared distance from each point to the curve, in its error ellipse.

    With the curve replaced by its tangent at the nearest point, that distance is the vertical miss
    over the effective variance V = σy² + slope²·σx² − 2·slope·ρ·σx·σy.
    """

    straight: bool = False  # whether the model is a line, and so its own tangent
    columns = ("x_sigma", "xy_corr")
    quadratic = False

    def faults(self, columns: dict[str, Any]) -> dict[str, Any]:
        found = {"a negative x_sigma": columns["x_sigma"] < 0}
        if "xy_corr" in columns:
            found["an xy_corr outside (-1, 1)"] = abs(columns["xy_corr"]) >= 1
        return found

    def size(self, point: Points) -> Array:
        across = jnp.abs(point.x) / point.extra["x_sigma"]
        return jnp.fmin(jnp.abs(point.y) * point.weight, across)

    def locate(self, predict: Predict, own: Sequence[Array], point: Points) -> Points:
        ellipse = Ellipse.around(point, predict, 0)
        shift = ellipse.nearest(self.straight)
        miss, variance, onward = ellipse.tangent(shift)
        if not self.straight:
            smooth = jnp.abs(onward - shift) < jnp.finfo(shift.dtype).eps ** 0.25
            miss, variance = select(smooth, (miss, variance), ellipse.corner(shift))
        factor = (point.weight > 0) * jax.lax.rsqrt(variance)
        # At the nearest point the distance is stationary in x, so x need not be differentiated.
        x = point.x + shift * ellipse.x_sigma
        return Points(x, predict(x) + miss, factor, {})

    @property
    def description(self) -> str:
        return f"orthogonal regression, {self._source_of_errors}"

    @property
    def distribution(self) -> Hashable:
        return ErrorsInX

    def for_model(self, straight: bool) -> Self:
        return replace(self, straight=straight)

    def simulate(
        self, sample: Sample, count: int, random: np.random.Generator
    ) -> dict[str, np.ndarray]:
        columns, unit = sample.columns, self._unit(sample)
        up, across = random.standard_normal((2, count, len(sample.mean)))
        correlation = columns.get("xy_corr", 0)
        up = correlation * across + np.sqrt(1 - correlation**2) * up
        return {
            "x": columns["x"] + unit * columns["x_sigma"] * across,
            "y": sample.mean + unit * columns["sigma"] * up,
        }


class Ellipse(NamedTuple):
    """One point's errors in x and y. A ``shift`` is a distance along x in units of its sigma."""

    point: Points
    predict: Predict
    x_sigma: Array
    tilt: Array  # ρ·σy
    y_variance: Array

    @classmethod
    def around(cls, point: Points, predict: Predict, scatter: Array | float) -> "Ellipse":
        sigma = sigma_of(point)
        tilt = point.extra.get("xy_corr", 0) * sigma
        return cls(point, predict, point.extra["x_sigma"], tilt, sigma**2 + scatter)

    def distance(self, shift: Array) -> Array:
        return shift**2 + self.height(shift) ** 2

    def height(self, shift: Array) -> Array:
        """With ``shift``, the coordinates of the curve in which the ellipse is a unit circle."""
        above = self.point.y - self.predict(self.point.x + shift * self.x_sigma)
        return (above + self.tilt * shift) * jax.lax.rsqrt(self.y_variance - self.tilt**2)

    def corner(self, shift: Array) -> tuple[Array, Array]:
        """The miss and variance for the distance to a kink or an end, which has no tangent."""
        height, spread = self.height(shift), (self.y_variance - self.tilt**2) ** 0.5
        height = jnp.where(height != 0, height, jnp.finfo(height.dtype).eps)
        obliquity = 1 + (shift / height) ** 2
        return height * spread * obliquity, spread**2 * obliquity

    def tangent(self, shift: Array) -> tuple[Array, Array, Array]:
        """The miss from the tangent at ``shift``, its variance, and the tangent's nearest point."""
        value, rise = jax.jvp(self.predict, (self.point.x + shift * self.x_sigma,), (self.x_sigma,))
        rise = jnp.where(self.x_sigma > 0, rise, 0)
        miss = self.point.y - value + rise * shift
        variance = self.y_variance + rise * (rise - 2 * self.tilt)
        return miss, variance, (rise - self.tilt) * miss / variance

    def nearest(self, straight: bool) -> Array:
        """The shift of the curve's nearest place: sought from the point, then on other branches."""
        zero = jnp.zeros_like(self.point.y)
        if straight:
            return self.tangent(zero)[2]

        def improve(state: tuple) -> tuple:
            shift, best, _, rounds = state
            start = self._other_branch(shift, best, jnp.where(rounds > 0, _CHORDS + 1, 0))
            found, distance = self._descend(jnp.where(rounds > 0, start, 0))
            better = distance < best * (1 - 100 * jnp.finfo(best.dtype).eps)
            return *once(select(better, (found, distance), (shift, best))), better, rounds + 1

        def unfinished(state: tuple) -> Array:
            return (state[3] < 2) | (state[2] & (state[3] < _DESCENTS))

        return jax.lax.while_loop(unfinished, improve, (zero, zero + jnp.inf, zero > 0, 0))[0]

    def _other_branch(self, shift: Array, best: Array, nodes: Array) -> Array:
        """The next nearest place at which the distance has a minimum, or NaN if there is none.

        A nearer place than ``best`` lies within √best along x. The curve there is taken as chords,
        since a steep branch can pass close to the point between two nodes that are both far off.
        """
        reach = jnp.where(best < jnp.inf, jnp.sqrt(best), _BLIND_REACH)
        width = 2 * reach / _CHORDS

        def follow(node: Array, state: tuple) -> tuple:
            left, falling, place, least = state
            begin = width * (node - 1) - reach
            right = once(self.height(begin + width))
            rise = right - left
            share = -(begin * width + left * rise) / (width**2 + rise**2)
            along = jnp.clip(share, 0, 1)
            here = begin + along * width
            distance = here**2 + (left + along * rise) ** 2
            wins = falling & (share < 1) & (distance < least)
            wins &= (jnp.abs(here - shift) > width / 2) | (best == jnp.inf)
            return once((right, ~(share < 1), *select(wins, (here, distance), (place, least))))

        unset = shift + jnp.nan
        return jax.lax.fori_loop(0, nodes, follow, (unset, best > 0, unset, shift + jnp.inf))[2]

    def _descend(self, start: Array) -> tuple[Array, Array]:
        """A local minimum of the distance, and its value.

        This is Gauss-Newton on the one unknown, with the step halved wherever it does not help.
        """
        precision = jnp.finfo(self.point.y.dtype).eps ** 0.5

        def improve(state: tuple) -> tuple:
            shift, best, step, rounds = state
            trial = shift + step
            distance, onward = once((self.distance(trial), self.tangent(trial)[2] - trial))
            # A secant on successive steps, since they converge slowly where the curve bends.
            onward *= jnp.where(rounds > 0, jnp.clip(step / (step - onward), 0.2, 5), 1)
            better = distance <= best + 0.01 * precision * (1 + best)  # within rounding
            found = select(better, (trial, distance, onward), (shift, best, step / 2))
            return *once(found), rounds + 1

        def unfinished(state: tuple) -> Array:
            return (state[3] == 0) | ((jnp.abs(state[2]) > precision) & (state[3] < 60))

        zero = jnp.zeros_like(self.point.y)
        first = start, zero + jnp.inf, zero, 0
        shift, best, step, _ = jax.lax.while_loop(unfinished, improve, first)
        return shift + jnp.where(jnp.abs(step) <= precision, step, 0), best


def sigma_of(point: Points) -> Array:
    """The point's sigma, or 1 if it has no weight."""
    return 1 / jnp.where(point.weight > 0, point.weight, 1)
