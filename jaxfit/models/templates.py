"""A smooth curve through a table, as a model that can be scaled, shifted and stretched."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
lazy from scipy.interpolate import CubicHermiteSpline, CubicSpline

from jaxfit.data.arrays import numeric
from jaxfit.data.units import X, Y, convert_difference, split
from jaxfit.models.base import Model
from jaxfit.models.guesses import bump, durations
from jaxfit.solver.points import Summary

_SAME_X = 1e-9  # entries that are closer than this share of the table's range are one entry
_EVEN = 1e-6  # knots within this share of a step of an even grid are found by division
_STEEPEST = 3  # a cubic piece is monotonic if its end slopes are within this many times its mean
_NODES = 32  # of each kind of candidate


@dataclass(frozen=True, eq=False)
class Spline:
    """A piecewise cubic, which keeps its end values beyond its knots."""

    knots: np.ndarray  # (K,), increasing
    coefficients: np.ndarray  # (4, K - 1), of falling powers of the distance from the left knot

    @classmethod
    def through(cls, x: ArrayLike, y: ArrayLike, slopes: ArrayLike) -> "Spline":
        """The one that has these values and slopes at these knots."""
        fitted = CubicHermiteSpline(x, y, slopes)
        return cls(fitted.x, fitted.c)

    def __call__(self, u: Array) -> Array:
        u = jnp.clip(u, float(self.knots[0]), float(self.knots[-1]))
        piece = self._piece(u)
        distance = u - _entry(self.knots[:-1], piece, u.dtype)
        cubic, square, slope, value = (_entry(row, piece, u.dtype) for row in self.coefficients)
        return ((cubic * distance + square) * distance + slope) * distance + value

    def _piece(self, u: Array) -> Array:
        """Which piece each u lies on."""
        first, last, count = float(self.knots[0]), float(self.knots[-1]), len(self.knots) - 1
        step = (last - first) / count
        if np.abs(self.knots - np.linspace(first, last, count + 1)).max() < _EVEN * step:
            return jnp.clip(((u - first) * (1 / step)).astype(jnp.int32), 0, count - 1)
        piece = jnp.zeros(u.shape, jnp.int32)
        for bit in reversed(range((count - 1).bit_length())):  # bisection, with no loop to run
            further = jnp.minimum(piece + 2**bit, count - 1)
            piece = jnp.where(_entry(self.knots[:-1], further, u.dtype) <= u, further, piece)
        return piece


def _entry(table: np.ndarray, index: Array, dtype: Any) -> Array:
    entries = jnp.asarray(table.astype(dtype)).at[index]
    return entries.get(mode="promise_in_bounds", wrap_negative_indices=False)


def template(x: ArrayLike, y: ArrayLike, period: float | None = None) -> Model:
    """baseline + amplitude·T((x − shift) / stretch), for a smooth curve T through a table.

    T is a cubic spline with a continuous slope, which does not ring after a step. Beyond the table
    it keeps its first and last values, unless it has a period.

    Parameters
    ----------
    x, y : array_like, shape (K,)
        The table, in any order. Rows with a missing value are left out, and rows with one x are
        averaged. T passes through all the rest, so bin or smooth a noisy table first.
    period : float, optional
        T repeats after this much of the table's x, and so the model after ``stretch * period``.

    Returns
    -------
    Model
        Its parameters are ``amplitude``, ``shift``, ``stretch`` and ``baseline``.

    Examples
    --------
    >>> pulse = template([-2, -1, 0, 1, 2], [0, 1, 4, 1, 0])
    >>> pulse([10, 12, 99], amplitude=2, shift=10, stretch=2, baseline=1)
    array([9., 3., 1.])
    """
    x, y, period = _read_table(x, y, period)
    if period:
        x, y = np.append(x, x[0] + period), np.append(y, y[0])
    knots, values, slopes = x, y, _slopes(x, y, periodic=bool(period))
    if not period:  # one more piece at each end, over which the slope falls to nothing
        knots = np.pad(x, 1, "reflect", reflect_type="odd")
        values, slopes = np.pad(y, 1, "edge"), np.pad(slopes, 1)
    function = _Template(Spline.through(knots, values, slopes), period)
    features = _Features.of(x, y, period)
    return Model(
        function,
        "template",
        ("amplitude", "shift", "stretch", "baseline"),
        guess=features.guess,
        predictors=1,
        dimensions={"shift": X, "baseline": Y},
        linear=("amplitude", "baseline"),
        logarithmic=("stretch",),
        scales=("stretch",),
        limits=features.limits,
    )


@dataclass(frozen=True, eq=False)
class _Template:
    """baseline + amplitude·T((x − shift) / stretch)"""

    spline: Spline
    period: float | None

    def __call__(
        self, x: Array, amplitude: Array, shift: Array, stretch: Array, baseline: Array
    ) -> Array:
        u = (x - shift) * (1 / stretch)
        if self.period:
            u -= self.period * jnp.floor((u - float(self.spline.knots[0])) / self.period)
        return baseline + amplitude * self.spline(u)


def _read_table(x: Any, y: Any, period: Any) -> tuple[np.ndarray, np.ndarray, float | None]:
    """The complete rows in order of x, one for each x, and within one period if there is one."""
    x, unit = split("The template's x", x)
    x = np.asarray(numeric("The template's x", x), float)
    y = np.asarray(numeric("The template's y", split("The template's y", y)[0]), float)
    if x.ndim != 1 or x.shape != y.shape:
        raise ValueError(
            f"A template's x and y must be two columns of one length, not shaped {x.shape} and "
            f"{y.shape}."
        )
    if period is not None:
        given, period = period, convert_difference("period", *split("period", period), unit)[()]
        if not isinstance(period, Real) or not 0 < float(period) < np.inf:
            raise ValueError(f"A template's period must be one positive number, not {given!r}.")
        period = float(period)
    complete = ~(np.isnan(x) | np.isnan(y))
    x, y = x[complete], y[complete]
    if not np.isfinite([x, y]).all():
        raise ValueError("A template cannot pass through an infinite value. Leave that row out.")
    if len(x):
        near = _SAME_X * (period or np.ptp(x))
        if period:
            x = x - period * np.floor((x - x.min() + near) / period)
        order = np.argsort(x, kind="stable")
        row = np.cumsum(np.diff(x[order], prepend=x.min()) > near)
        x, y = (np.bincount(row, column[order]) / np.bincount(row) for column in (x, y))
    if len(x) < 2 or not np.ptp(y):
        raise ValueError("A template needs two or more complete rows, which differ in x and in y.")
    return x, y, period


def _slopes(x: np.ndarray, y: np.ndarray, periodic: bool) -> np.ndarray:
    """The cubic spline's slopes at the knots, limited so that it does not ring after a step.

    Where the table bends one way at three knots in a row, the slope lies between those of the two
    chords, as a convex function's does. Elsewhere it keeps both pieces monotonic. Neither limit
    touches a table that resolves its curve, so a peak between two rows keeps its height.
    """
    slopes = CubicSpline(x, y, bc_type="periodic" if periodic else "not-a-knot")(x, 1)
    run, chords = np.diff(x), np.diff(y) / np.diff(x)
    if periodic:
        run, chords = np.pad(run, 1, "wrap"), np.pad(chords, 2, "wrap")
    else:
        run, chords = np.pad(run, 1, "edge"), np.pad(chords, 2, "reflect", reflect_type="odd")
    bend, before, after = np.sign(np.diff(chords)), chords[1:-2], chords[2:-1]
    convex = np.abs(bend[:-2] + bend[1:-1] + bend[2:]) == 3
    gentler = np.where(abs(before) < abs(after), before, after) * (
        np.sign(before) == np.sign(after)
    )
    ends = np.where(convex, [before, after], [0 * gentler, _STEEPEST * gentler])
    # The steep chord between two close rows must not carry over to a long piece beside them.
    rise = np.maximum(abs(before) * run[:-1], abs(after) * run[1:])
    most = _STEEPEST * rise / np.maximum(run[:-1], run[1:])
    return np.clip(np.clip(slopes, ends.min(0), ends.max(0)), -most, most)


@dataclass(frozen=True)
class _Features:
    """What the guess needs to know of a table, in the table's own x."""

    span: float
    peak: float  # where it is highest
    trough: float  # where it is lowest
    centre: float  # where it changes, on average
    detail: float  # roughly, the width of its features: the spread of y over that of its slope
    period: float | None

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray, period: float | None) -> "_Features":
        run, rise, middle = np.diff(x), np.diff(y) / np.ptp(y), (x[1:] + x[:-1]) / 2
        height = (y[1:] - np.median(y)) / np.ptp(y)
        detail = max(np.sqrt((height**2 * run).sum() / (rise**2 / run).sum()), run.min())
        centre = np.average(middle, weights=rise**2 / run)
        found = np.ptp(x), x[y.argmax()], x[y.argmin()], centre, detail
        return cls(*map(float, found), period)  # type: ignore[call-arg, arg-type]

    def limits(self, summary: Summary) -> dict[str, tuple]:
        shortest, longest = durations(summary)
        return {"stretch": (shortest / self.span, longest / self.span)}

    def guess(self, x: Array, y: Array, weight: Array, low: Mapping) -> dict[str, Array]:
        """Candidates that each put one ``point`` of the table at one ``place`` along the curve."""
        start, span, even = x.min(), jnp.ptp(x), np.linspace(0, 1, _NODES)
        # A stretch that the user has given is its own lower bound, far above the model's limit.
        fills = span / self.span
        given = jnp.where(low["stretch"] > 1e-5 * fills, low["stretch"], 1.0)
        high, deep = bump(x, y, weight), bump(x, -y, weight)
        if self.period:
            middle, cycle = start + span / 2, self.period * np.arange(_NODES) / _NODES
            # Slips of up to a cycle across the curve, with the peak where it is seen.
            slipped = given / (1 + (2 * even - 1) * jnp.minimum(given * self.period / span, 0.5))
            kinds = [
                (cycle, middle, 1.0),
                (cycle, middle, given),
                (self.peak, high.summit, slipped),
            ]
        else:
            factors = np.geomspace(1 / 100, 10, _NODES)
            near = (np.arange(_NODES) - _NODES // 2) * self.detail
            kinds = [
                (self.peak, high.summit, np.geomspace(0.25, 4, _NODES) * given),
                (self.trough, deep.summit, np.geomspace(0.25, 4, _NODES) * given),
                (self.peak, high.summit, factors * fills),
                (self.trough, deep.summit, factors * fills),
                (self.centre, start + span * even, given),
                (self.centre, start + span * even, fills),
                (self.centre, given * (self.centre + near), given),
            ]
        point, place, stretch = (
            jnp.stack([jnp.broadcast_to(jnp.asarray(each, x.dtype), _NODES) for each in column])
            for column in zip(*kinds, strict=True)
        )
        shift = place - stretch * point
        if self.period:  # of the shifts that give one curve, the one nearest to 0
            shift -= stretch * self.period * jnp.round(shift / (stretch * self.period))
        return {"shift": shift, "stretch": stretch}
