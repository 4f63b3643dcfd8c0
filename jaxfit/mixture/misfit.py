"""The three rules that keep a rough model's misfit from being put down to outliers.

1. A curve gets a ``scatter`` if that makes it much likelier.
2. Rounded or tied readings have at least the noise of their step. A curve can pass exactly through
   many of them, and the likelihood would then grow without limit as the noise shrinks.
3. A run of neighbouring outliers may be signal. The mixture takes its outliers to be independent,
   so it is as ready to give up a whole peak as the same number of stray points.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import comb
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.programs import Demands, Function
from jaxfit._backend.sums import Tiling
from jaxfit.batch.job import Job
from jaxfit.batch.map_curves import map_curves
from jaxfit.batch.source import Source
from jaxfit.data.curves import Curves
from jaxfit.inference.fits import Fits
from jaxfit.mixture.density import FRACTION, NOISE, SCATTER, Variables
from jaxfit.mixture.modes import (
    Modes,
    NoiseRange,
    deviations,
    drawn_curves,
    find_modes,
    moments,
    residuals,
    sides,
)
from jaxfit.mixture.specification import Specification
from jaxfit.solver.points import Chunk
from jaxfit.solver.scale import ALONE, inspect_readings, middle_values

_EVIDENCE = 2  # the gain in log likelihood that earns a curve a scatter: chance gives 2% as much
_ROUGH = 1 / 3  # the share of the signal by which a model may miss a run, and still follow it
_NEAR = 2  # standard deviations, within which a run that is to be kept must lie on average
_CHANCE = 0.005  # a run that independent outliers would form more often than this proves nothing
_FEW_DRAWS = 15  # enough to tell on which side of the curve an outlier lies
_RIPPLE = 4  # standard deviations, by which noise can dent a smooth bump


def modes_and_bounds(
    specification: Specification, plain: Fits
) -> tuple[Modes, np.ndarray, np.ndarray]:
    """The modes, and the ``(parameters, curves)`` bounds after rules 1 and 2."""
    job, own = specification.job, specification.variables.n_model
    low, high = np.array(specification.table.low), np.array(specification.table.high)
    if NOISE in specification.variables.roles:
        least = least_noise(job.source, job.curves, residuals(job, plain.values))
        low[own] = np.where(least < high[own], np.fmax(low[own], least), low[own])
    allowed = _noise_range(specification, low, high)
    modes = find_modes(specification, plain, allowed)
    if specification.optional_scatter:
        allowed = allowed._replace(most_scatter=allowed.least_scatter)
        without = find_modes(specification, plain, allowed)
        needed = (low[own] > 0) | (modes.score - without.score > _EVIDENCE)
        modes = modes.where(needed, without, job.curves)
        high[own] = np.where(needed, high[own], 0)
    return modes, low, high


def _noise_range(specification: Specification, low: np.ndarray, high: np.ndarray) -> NoiseRange:
    variables, zero = specification.variables, np.zeros(low.shape[1])
    if variables.n_model not in variables.free:
        low = high = specification.table.fixed
    least, most = variables.nuisance(low), variables.nuisance(high)
    scatter = least.get(SCATTER, zero), most.get(SCATTER, zero)
    return NoiseRange(FRACTION in least, least.get(NOISE, zero), *scatter)


def least_noise(source: Source, curves: Curves, residual: np.ndarray) -> np.ndarray:
    """For each curve, as a factor on sigma. ``residual`` is that of least squares.

    A reading stands for an interval one step wide, so its density cannot exceed 1 / step, as that
    of a normal narrower than step / √(2π) does. Least squares' own noise is always enough.
    """
    measured = sides(curves) == 0
    columns = {"x": curves.columns["x"], "y": curves.columns["y"], "sigma": curves.columns["sigma"]}
    readings = Curves(columns | {"residual": residual}, curves.shape, curves.offsets).only(measured)
    step = map_curves(_ReadingStep(), source, readings, Chunk({}, readings.lengths, {}))[0]
    squares = readings.total((residual / columns["sigma"])[measured] ** 2)
    return np.fmin(step / np.sqrt(2 * np.pi), np.sqrt(squares / readings.lengths))


class _ReadingStep(NamedTuple):
    """The kernel that finds the step of each curve's readings, in typical sigmas.

    It is the step that they were rounded to or, where many are tied as at a detector's limit, how
    far the rest lie from those. So that a signal does not count, that is at most twice their
    distance from the fitted curve.
    """

    demands: Demands = Demands(whole=True)

    def __call__(
        self, function: Function, tiling: Tiling, constants: Sequence, common: None, chunk: Chunk
    ) -> tuple[Array, None]:
        counted = jnp.arange(len(chunk.columns["y"]))[:, None] < chunk.length
        y, sigma, residual = (
            jnp.where(counted, chunk.columns[name], 0) for name in ("y", "sigma", "residual")
        )
        step, height = inspect_readings(y, counted)
        untied = counted & (height > 0) & (height < jnp.inf)

        def median(values: Array, among: Array) -> Array:
            lower, upper = middle_values(values, among, ALONE)
            return jnp.where(among.any(0), (lower + upper) / 2, 0)

        from_ties = jnp.minimum(median(height, untied), median(2 * abs(residual), untied))
        return jnp.maximum(step.max(0), from_ties) / median(sigma, counted), None


class FittedPoints(NamedTuple):
    """What the posterior says of each point."""

    y: np.ndarray
    fitted: np.ndarray  # the model's median there
    deviation: np.ndarray  # an inlier's standard deviation
    outlier: np.ndarray  # whether it more likely is one than not
    side: np.ndarray  # 1 for an upper limit, −1 for a lower one, and 0 for a measurement

    @classmethod
    def of(
        cls, job: Job, variables: Variables, draws: np.ndarray, probability: np.ndarray
    ) -> "FittedPoints":
        """From the ``(all parameters, curves, draws)`` of the job's curves."""
        curves, values = (
            job.curves,
            draws[..., np.linspace(0, draws.shape[2] - 1, _FEW_DRAWS, dtype=int)],
        )
        fitted = np.median(drawn_curves(job.source, curves, values[: variables.n_model]), axis=0)
        noise = variables.nuisance(np.median(values, axis=2))
        deviation = deviations(curves, noise.get(NOISE, 1), noise.get(SCATTER, 0))
        return cls(curves.columns["y"], fitted, deviation, probability > 0.5, sides(curves))

    def take(self, index: np.ndarray) -> "FittedPoints":
        return FittedPoints(*(array[index] for array in self))


def signal_runs(curves: Curves, points: FittedPoints) -> np.ndarray:
    """For each point, whether it is in a run that carries the signal, along any predictor."""
    found, predictors = np.zeros(len(points.y), bool), jax.tree.leaves(curves.columns["x"])
    for curve in np.flatnonzero(curves.total(points.outlier) > 1):
        index = np.arange(*curves.offsets[curve : curve + 2])
        index = index[~_shallow_limits(points.take(index))]
        own, x = points.take(index), np.c_[*(a[index] for a in predictors)]
        for turn in range(x.shape[1]):
            place = np.unique(np.roll(x, turn, 1), axis=0, return_inverse=True)[1].ravel()
            for run, side in _runs(place, own):
                unlikely = _by_chance(run, side, place, own) < _CHANCE
                if unlikely and _carries_signal(run, side, place, own):
                    found[index[run]] = True
    return found


def noise_to_keep(
    specification: Specification, plain: Fits, run: np.ndarray, others: np.ndarray | None = None
) -> np.ndarray:
    """Each curve's noise or scatter if the points of ``run`` are inliers.

    That can be too little to keep them, if the fit gives up other points or has many precise ones.
    Given the ``others`` that must stay inliers, it is also enough to bring the run near the fit.
    It is NaN where the model does not follow the run even roughly.
    """
    job, table, curves = specification.job, specification.table, specification.job.curves
    trusted = run if others is None else run | others
    allowed = _noise_range(specification, table.low, table.high)._replace(trusted=trusted)
    modes = find_modes(specification, plain, allowed)

    def mean_square(values: np.ndarray) -> np.ndarray:
        return curves.total(np.where(run, values**2, 0)) / curves.total(run)

    residual, sigma = residuals(job, modes.values[0]), curves.columns["sigma"]
    if NOISE in specification.variables.roles:
        noise, square = modes.noise[0], mean_square(residual / sigma / _NEAR)
    else:
        noise, square = modes.scatter[0], mean_square(residual / _NEAR) - mean_square(sigma)
    if others is not None:
        noise = np.fmax(noise, np.sqrt(square))
    mean, variance = moments(curves, 1 - modes.outliers[0])
    signal = mean_square(curves.columns["y"] - np.repeat(mean, curves.lengths))
    return np.where(mean_square(residual) < _ROUGH**2 * np.fmax(signal, variance), noise, np.nan)


def _shallow_limits(own: FittedPoints) -> np.ndarray:
    """The limits that an outlier on their side would have kept to, and that so break no run."""
    shallow = np.zeros(len(own.y), bool)
    for side in 1, -1:
        beyond = own.outlier & (side * (own.y - own.fitted) > 0)
        least = np.min(side * own.y, where=beyond, initial=np.inf)
        shallow |= (own.side == side) & ~own.outlier & (side * own.y > least)
    return shallow


def _runs(place: np.ndarray, own: FittedPoints) -> Iterator[tuple[np.ndarray, int]]:
    """Each run of outliers on one side of the curve, as a mask, and that side.

    ``place`` ranks the points by x. Replicates have one place, and their majority speaks for it.
    """
    sides = np.where(own.outlier, np.sign(own.y - own.fitted), 0)
    vote = np.bincount(place, sides) / np.bincount(place)
    vote = np.where(abs(vote) > 0.5, np.sign(vote), 0)
    for side, places in groupby(range(len(vote)), vote.__getitem__):
        if side and (run := np.isin(place, list(places)) & (sides == side)).sum() > 1:
            yield run, side


def _by_chance(run: np.ndarray, side: int, place: np.ndarray, own: FittedPoints) -> float:
    """How many such runs to expect, if the outliers took their places and sides at random.

    Any m of n points are all among its k outliers with probability C(k, m) / C(n, m). A run might
    have been anywhere and on either side, unless it is just where the curve itself peaks.
    """
    n, k, m = len(run), int(own.outlier.sum()), int(run.sum())
    first, last, top = place[run].min(), place[run].max(), place[np.argmax(side * own.fitted)]
    reach = 0 < top < place.max()  # a peak lies somewhere between the neighbours of its top point
    ways = 1 if first - reach <= top <= last + reach else 2 * (place.max() + 1 - (last - first))
    return ways * (comb(k, m) / (comb(n, m) * 2**m))


def _carries_signal(run: np.ndarray, side: int, place: np.ndarray, own: FittedPoints) -> bool:
    """Whether the run is a peak that outdoes every point that was kept, or a smooth bump."""
    kept, places = own.y[~own.outlier], np.unique(place[run])
    peak = bool((side * own.y[run].mean() > side * kept).all())
    if len(places) > 1:
        return peak or (run.sum() > 2 and _is_bump(run, place, own))
    # Replicates can all be spoilt at once. Only at an end are there no neighbours to tell, as when
    # the top dose alone has an effect.
    squares = (own.y - np.median(own.y)) ** 2
    at_end = places[0] in (0, place.max()) and run[place == places[0]].all()
    return peak and at_end and squares[run].sum() > squares[~run].sum()


def _is_bump(run: np.ndarray, place: np.ndarray, own: FittedPoints) -> bool:
    """Whether the run leaves the curve and returns just once, as stray points would not."""
    order = place[run] - place[run].min()
    height, deviation = (
        np.bincount(order, part[run]) / np.bincount(order)
        for part in (abs(own.y - own.fitted), own.deviation)
    )
    rim = np.minimum(np.maximum.accumulate(height), np.maximum.accumulate(height[::-1])[::-1])
    return bool((rim - height < _RIPPLE * deviation).all())
