"""A scale for the residuals that outliers cannot inflate, and tied readings cannot collapse."""

from statistics import NormalDist
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend.routines import once
from jaxfit.solver.groups import Groups
from jaxfit.solver.problem import Problem

ALONE = Groups()  # each lane by itself

_PLATEAU = 0.25  # the share of the readings that must be tied, for a plateau
_FEW = 0.1  # a share of the readings that may all be outliers
_FEWEST = 3  # likewise a number
_SLACK = 0.02  # steps by which a rounded reading may miss, after a change of units or precision
_DIVISIONS = 4  # of Euclid's algorithm
_FINE = 5  # a step is fine if the readings are at least so many times as large

_NEAR = 0.2  # steps, within which a residual is one step long
_SHORT = 4  # points for each parameter, below which those that a fit passes through matter


def count(flags: Array, groups: Groups = ALONE) -> Array:
    """How many of a group's ``(N, C)`` points have the flag."""
    return groups.total(flags.sum(0, dtype=jnp.int32))


def middle_values(
    values: Array, counted: Array, groups: Groups, skipped: Array | int = 0
) -> tuple[Array, Array]:
    """The two middle ones of a group's ``counted`` values, after the ``skipped`` smallest.

    They are the same one if their number is odd.
    """

    def largest(values: Array, among: Array) -> Array:
        return groups.largest(jnp.where(among, values, -jnp.inf).max(0))

    size = values + once(largest(-values, counted))
    top = once(largest(size, counted))
    size = jnp.where(counted, jnp.abs(size) / jnp.where(top > 0, top, 1), jnp.inf)

    # Positive floats sort as their bits do, so the median can be found a bit at a time, by
    # counting. Unlike a sort, that runs across lanes in vectors and pools a group.
    keys = lax.bitcast_convert_type(size.astype(jnp.float32), jnp.int32)
    half = (count(counted, groups) + skipped) / 2

    def settle_bit(bit: Array, found: Array) -> Array:
        trial = found | (jnp.int32(1 << 29) >> bit.astype(jnp.int32))
        return jnp.where(count(keys < trial, groups) < half, trial, found)

    below = keys <= lax.fori_loop(0, 30, settle_bit, jnp.zeros(top.shape, jnp.int32))
    lower = largest(values, below)
    return lower, jnp.where(count(below, groups) > half, lower, -largest(-values, counted & ~below))


class Readings(NamedTuple):
    """Where a curve's values are tied, and to what step rounded: ``(N, C)``, in the units of y.

    Either lets a fit pass exactly through most of the points although they are noisy.
    """

    step: Array  # that a reading was rounded to, or zero
    height: Array  # its distance from the nearest plateau, or infinity if there is none


def inspect_readings(y: Array, counted: Array) -> Readings:
    low, high = jnp.where(counted, y, jnp.inf).min(0), jnp.where(counted, y, -jnp.inf).max(0)
    median = once(middle_values(y, counted, ALONE)[0])
    # Equal readings stay tied through arithmetic, such as the subtraction of a blank.
    noise = once(jnp.finfo(y.dtype).eps ** 0.75 * jnp.maximum(high, -low))

    def distance(level: Array) -> Array:
        apart = jnp.abs(y - level)
        return once(jnp.where(counted & (apart > noise), apart, 0))

    central = distance(median)
    heights = _heights([central, distance(low), distance(high)], counted)
    return Readings(_steps(central, counted, median), heights)


def _is_plateau(distance: Array, counted: Array, share: float = _PLATEAU) -> Array:
    return count(counted & (distance == 0)) > jnp.maximum(share * count(counted), 1)


def _heights(distances: list[Array], counted: Array) -> Array:
    """Readings that are held at a floor and at a ceiling need only make a plateau between them."""
    height = jnp.full_like(distances[0], jnp.inf)
    for distance in distances:
        tied = once(_is_plateau(distance, counted, _PLATEAU / 2))
        height = jnp.where(tied, jnp.minimum(height, distance), height)
    return jnp.where(_is_plateau(height, counted), height, jnp.inf)


def _steps(distance: Array, counted: Array, median: Array) -> Array:
    """The common divisor of all but a few of the readings' distances from their median."""
    few, flat = once((_FEW * count(counted), _is_plateau(distance, counted)))

    def divide(_: Array, step: Array) -> Array:
        left = _remainder(distance, step)
        return jnp.where(~flat & (count(left > 0) > few), _least_positive(left), step)

    step = lax.fori_loop(0, _DIVISIONS, divide, _least_positive(distance))
    left = once(_remainder(distance, step))
    adjacent = once((distance > 0) & (distance < 1.5 * step))
    # Beside a plateau the nearest other reading may be a spike. It is a step if many are there, if
    # it is fine and either recurs or divides the level, or if it is the last decimal place.
    neighbours = count(adjacent)
    many = neighbours > jnp.maximum(few, _FEWEST)
    fine = (jnp.abs(median) >= _FINE * step) & ((neighbours > 1) | (_remainder(median, step) == 0))
    rounded = jnp.where(flat, many | fine | _is_last_place(step, median), count(left > 0) <= few)
    own = jnp.where((left == 0) | (flat & adjacent), step, 0)
    # A steep line at even x rises by several steps at a time, and only its noise shows one.
    least = once(_least_positive(left))
    own = jnp.where((left > 0) & _is_last_place(least, median), jnp.maximum(own, least), own)
    return jnp.where(counted & rounded & jnp.isfinite(step), own, 0)


def _is_last_place(step: Array, reading: Array) -> Array:
    """Whether the step is 1, 0.1, 0.01, ..., and the reading has no further digit."""
    place = 10 ** jnp.minimum(jnp.round(jnp.log10(step)), 0)
    return (jnp.abs(step - place) < _SLACK * place) & (_remainder(reading, place) == 0)


def _remainder(values: Array, step: Array) -> Array:
    """The distance to the nearest multiple of ``step``, or zero if that is negligible."""
    left = jnp.abs(values - step * jnp.round(values / step))
    return jnp.where(left > _SLACK * step, left, 0)


def _least_positive(values: Array) -> Array:
    return jnp.where(values > 0, values, jnp.inf).min(0)


def readings_of(problem: Problem) -> Readings:
    """The curves' steps and heights, in the units of their misfits."""
    points = problem.points
    weight = problem.setup.objective.sensitivity(points)
    step, height = inspect_readings(points.y, points.weight > 0)
    return once(Readings(step * weight, height * weight))


def robust_scale(
    misfit: Array,
    counted: Array,
    readings: Readings,
    groups: Groups,
    parameters: Array,
    interpolates: bool,
    share: float = 0.5,
) -> Array:
    """The median of ``|misfit|`` over a group's ``counted`` points, as a standard deviation.

    With another ``share`` it is that quantile, likewise scaled for Gaussian noise.

    A fit that ``interpolates``, as a robust loss does once its scale is small, passes through a
    point for each of its ``parameters``. On a short curve those would be the median, so all but one
    of them are skipped.
    """
    size, counted = once((jnp.abs(misfit), counted))
    telling = once(_off_plateaus(size, counted, readings, groups, parameters))

    def widen(turn: Array, scale: Array) -> Array:
        among = once(jnp.where(turn == 0, counted, telling))
        short = interpolates & (count(among, groups) < _SHORT * parameters)
        skipped = jnp.where(short, jnp.maximum(parameters - 1, 0), 0)
        if share == 0.5:
            lower, upper = middle_values(size, among, groups, skipped)
            fraction: Array | float = 0.5
        else:  # skip so many that the middle ones are those on each side of the quantile
            total = count(among, groups)
            place = skipped + (total - skipped - 1) * share
            lower, upper = middle_values(size, among, groups, 2 * (jnp.floor(place) + 1) - total)
            fraction = (place % 1).astype(size.dtype)
        quantile = jnp.where(upper < jnp.inf, lower + fraction * (upper - lower), lower)
        return jnp.maximum(scale, quantile / NormalDist().inv_cdf((1 + share) / 2))

    # The larger of the medians over all points and over those off the plateaus, if there are any.
    turns = 1 + (count(telling) < count(counted)).any()
    return lax.fori_loop(0, turns, widen, rounding_scale(size, counted, readings, groups))


def rounding_scale(size: Array, counted: Array, readings: Readings, groups: Groups) -> Array:
    """Half a step, if a rounded reading lies one step from the fit, and otherwise zero.

    That reading shows that there is noise, which the rounding hides in the others. Exact data have
    no such reading, however many gross outliers they have.
    """
    step = readings.step
    # The evidence fades gradually, so that a scale which depends on it can settle.
    nearness = jnp.clip(2 - jnp.abs(size / step - 1) / _NEAR, 0, 1)
    return groups.largest(jnp.where(counted & (step > 0), nearness * step, 0).max(0)) / 2


def _off_plateaus(
    size: Array, counted: Array, readings: Readings, groups: Groups, parameters: Array
) -> Array:
    """The points that tell of the noise: those that the fit follows away from any plateau.

    Readings held at a floor or a ceiling have none. If the fit follows too few others, as with
    spikes on a constant, all of the points count.
    """
    followed = counted & ~(size >= readings.height / 2)
    return jnp.where(count(followed, groups) > parameters, followed, counted)
