"""Finds outliers that are really signal: a run of neighbours that the model fails to follow.

The mixture takes its outliers to be independent, so it is as ready to give up a whole peak as the
same number of stray points.
"""

from collections.abc import Iterator
from itertools import groupby
from math import comb
from typing import NamedTuple

import jax
import numpy as np

from jaxfit.batch.job import Job
from jaxfit.data.curves import Curves
from jaxfit.mixture.bands import drawn_curves
from jaxfit.mixture.density import NOISE, SCATTER, Structure
from jaxfit.mixture.search import deviations

_CHANCE = 0.005  # a run that independent outliers would form more often than this proves nothing
_FEW_DRAWS = 15  # enough to tell on which side of the curve an outlier lies
_RIPPLE = 4  # standard deviations, by which noise can dent a smooth bump


class Readings(NamedTuple):
    """Arrays with a value for each point."""

    y: np.ndarray
    fitted: np.ndarray
    deviation: np.ndarray  # an inlier's standard deviation
    outlier: np.ndarray  # whether it more likely is one than not

    @classmethod
    def of(
        cls,
        job: Job,
        structure: Structure,
        start: np.ndarray,
        draws: np.ndarray,
        probability: np.ndarray,
    ) -> "Readings":
        """From the free parameters' ``draws``. ``start`` has the values of the fixed ones."""
        draws = draws.reshape(*draws.shape[:2], -1)
        few = np.linspace(0, draws.shape[2] - 1, _FEW_DRAWS, dtype=int)
        values = np.repeat(start[..., None], _FEW_DRAWS, axis=2)
        values[list(structure.free)] = draws[..., few]
        fitted = np.median(drawn_curves(job.source, job.curves, values[: structure.own]), axis=0)
        noise = structure.nuisance(np.median(values, axis=2))
        deviation = deviations(job.curves, noise.get(NOISE, 1), noise.get(SCATTER, 0))
        return cls(job.curves.columns["y"], fitted, deviation, probability > 0.5)


def signal_runs(curves: Curves, readings: Readings) -> np.ndarray:
    """Flat: which points are in such a run, along any of the predictors."""
    found, predictors = np.zeros(len(readings.y), bool), jax.tree.leaves(curves.columns["x"])
    for curve in np.flatnonzero(curves.total(readings.outlier) > 1):
        points = slice(*curves.offsets[curve : curve + 2])
        own, x = Readings(*(a[points] for a in readings)), np.c_[*(a[points] for a in predictors)]
        for turn in range(x.shape[1]):
            place = np.unique(np.roll(x, turn, 1), axis=0, return_inverse=True)[1].ravel()
            for run, side in _runs(place, own):
                unlikely = _by_chance(run, side, place, own) < _CHANCE
                if unlikely and _carries_signal(run, side, place, own):
                    found[points] |= run
    return found


def _runs(place: np.ndarray, own: Readings) -> Iterator[tuple[np.ndarray, int]]:
    """Each run of outliers on one side of the curve, as a mask, and that side.

    ``place`` ranks the points by x. Replicates have one place, and their majority speaks for it.
    """
    sides = np.where(own.outlier, np.sign(own.y - own.fitted), 0)
    vote = np.bincount(place, sides) / np.bincount(place)
    vote = np.where(abs(vote) > 0.5, np.sign(vote), 0)
    for side, places in groupby(range(len(vote)), vote.__getitem__):
        if side and (run := np.isin(place, list(places)) & (sides == side)).sum() > 1:
            yield run, side


def _by_chance(run: np.ndarray, side: int, place: np.ndarray, own: Readings) -> float:
    """How many such runs to expect, if the outliers took their places and sides at random.

    Any m of n points are all among its k outliers with probability C(k, m) / C(n, m). A run might
    have been anywhere and on either side, unless it is just where the curve itself peaks.
    """
    n, k, m = len(run), int(own.outlier.sum()), int(run.sum())
    first, last, top = place[run].min(), place[run].max(), place[np.argmax(side * own.fitted)]
    reach = 0 < top < place.max()  # a peak lies somewhere between the neighbours of its top point
    ways = 1 if first - reach <= top <= last + reach else 2 * (place.max() + 1 - (last - first))
    return ways * (comb(k, m) / (comb(n, m) * 2**m))


def _carries_signal(run: np.ndarray, side: int, place: np.ndarray, own: Readings) -> bool:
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


def _is_bump(run: np.ndarray, place: np.ndarray, own: Readings) -> bool:
    """Whether the run leaves the curve and returns just once, as stray points would not."""
    order = place[run] - place[run].min()
    height, deviation = (
        np.bincount(order, part[run]) / np.bincount(order)
        for part in (abs(own.y - own.fitted), own.deviation)
    )
    rim = np.minimum(np.maximum.accumulate(height), np.maximum.accumulate(height[::-1])[::-1])
    return bool((rim - height < _RIPPLE * deviation).all())
