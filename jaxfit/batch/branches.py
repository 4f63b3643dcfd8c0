"""Further starts for a fit with errors in x, whose cost has many minima.

Each point can belong to any branch of the curve that passes within its error, and the weights
change with the slope. A line cannot even turn through vertical, so each sign of its slope has a
minimum of its own. These starts are least-squares fits to data that are tilted, or redrawn within
their errors, which suits a model however it is parametrised.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxfit.batch.job import Job, subset
from jaxfit.batch.starts import agreed, least_squares_start, with_solution
from jaxfit.data.arrays import offsets_of, reduce_runs
from jaxfit.data.curves import Curves
from jaxfit.solver.covariance import Solution
from jaxfit.status import Status

ROUNDS = 6
_STARTS = 16  # in a round
_POINTS = 2**20  # that are redrawn at a time
_SLIGHT = 0.01  # an error in x, as a share of the range of x, that leaves a line one minimum
_UNEVENNESS = 3.0  # the widest spread of ln sigma, at which a few points decide a fit
_RIVAL = 50.0  # how much worse a minimum can be and still show that there may be others


def has_errors_in_x(job: Job) -> bool:
    """Whether the job has them, and is not a profile's refit that should stay on its branch."""
    parameters = job.parameters
    if "x_sigma" not in job.curves.columns or parameters.constraint:
        return False
    refit = not job.missing and (job.low == job.high)[list(parameters.free)].any(0).all()
    return bool(parameters.free_in_model) and not refit


def ambiguous(job: Job, solution: Solution) -> np.ndarray:
    """The curves that may have a lower minimum: all but good fits with slight errors in x."""
    sample, spread = _Sample(job.curves), solution.x_max - solution.x_min
    errors = sample.largest(sample.columns["x_sigma"])
    with np.errstate(all="ignore"):
        room = _SLIGHT * spread
        if not job.source.straight:  # it may turn between any two of its points
            room = np.minimum(room, spread / (2 * solution.n_points))
        good = solution.chi2 < solution.dispersion * (solution.dof + 5 * np.sqrt(2 * solution.dof))
    settled = good & (errors < room) & (solution.status == Status.CONVERGED)
    return ~settled & (errors > 0) & (spread > 0) & (solution.status < Status.TOO_FEW_POINTS)


def are_rivals(new: Solution, old: Solution) -> np.ndarray:
    """Whether two fits are different minima, and the ``new`` one is not far worse."""
    with np.errstate(all="ignore"):
        excess = (new.cost - old.cost) / np.fmax(old.dispersion, old.chi2 / old.dof)
        apart = (np.abs(new.params - old.params) > 0.1 * np.sqrt(np.diagonal(old.cov).T)).any(0)
    return (apart | (np.abs(excess) > 1e-3)) & (excess < _RIVAL)


def starts(
    job: Job, rows: np.ndarray, first: np.ndarray, best: Solution, round_: int, qr: bool
) -> np.ndarray:
    """A round's ``(starts, parameters, rows)``. All curves get the same draws."""
    count, latest = len(job.source.model.names), with_solution(job, first, best)
    if round_ % 2:
        found = _hops(job, latest, best, round_)
    else:
        found = _refits(job, rows, np.stack([first, latest] * (_STARTS // 2)), round_, qr)
    found[:, count:] = first[count:]
    if count in job.parameters.free:  # an intrinsic scatter can have a minimum at zero, and another
        found[np.arange(_STARTS) % 4 < 2, count] = 0
    return agreed(replace(job, groups=subset(job.groups, rows)), found)


def _refits(job: Job, rows: np.ndarray, begin: np.ndarray, round_: int, qr: bool) -> np.ndarray:
    """The least-squares fits, from ``begin``, of altered copies of the curves at ``rows``."""
    step, found = max(_POINTS // (_STARTS * int(job.curves.lengths[rows].max())), 1), []
    for part in (slice(first, first + step) for first in range(0, len(rows), step)):
        copies = job.take(np.tile(rows[part], _STARTS))
        sample, copy = _Sample(copies.curves), np.repeat(np.arange(_STARTS), len(rows[part]))
        with np.errstate(all="ignore"):
            if round_ == 0 and job.source.straight:
                columns = sample.tilted(copy)
            else:
                columns = sample.redrawn(copy, [job.options.seed, round_])
        copies = replace(copies, curves=sample.with_columns(columns))
        moved = least_squares_start(copies, np.hstack(list(begin[..., part])), qr)
        found.append(moved.reshape(len(moved), _STARTS, -1).swapaxes(0, 1))
    return np.concatenate(found, -1)


def _hops(job: Job, latest: np.ndarray, best: Solution, round_: int) -> np.ndarray:
    """Starts around the best fit, from one to many of its standard errors away."""
    cov = np.nan_to_num(best.cov.transpose(2, 0, 1).astype(float), nan=0, posinf=0)
    errors = np.sqrt(np.abs(np.diagonal(cov, axis1=1, axis2=2)))
    scale = np.where(errors > 0, errors, 1)
    variances, axes = np.linalg.eigh(cov / scale[:, :, None] / scale[:, None])
    root = (axes * np.sqrt(np.abs(variances))[:, None]) @ axes.mT * errors[:, :, None]
    draws = np.random.default_rng([job.options.seed, round_]).normal(size=(_STARTS, cov.shape[1]))
    moves = (root @ (draws.T * np.geomspace(1, 16, _STARTS))).T
    found, free = np.stack([latest] * _STARTS), list(job.parameters.free)
    values = found[:, free]
    positive = np.isin(free, job.parameters.by_factors)[:, None] & (values != 0)
    with np.errstate(all="ignore"):
        by_factors = values * np.exp(np.clip(moves / values, -3, 3))
    found[:, free] = np.where(positive, by_factors, values + moves)
    return found


class _Sample:
    """Some curves' points, flat, with each curve's statistics repeated for its points."""

    def __init__(self, curves: Curves) -> None:
        self.curves, self.columns, self.present = curves, curves.flat(), curves.present()

    def largest(self, values: np.ndarray) -> np.ndarray:
        """For each curve."""
        counted = np.where(self.present, values, -np.inf)
        return reduce_runs(np.maximum, counted, self.curves.offsets, -np.inf)

    def tilted(self, copy: np.ndarray) -> dict[str, np.ndarray]:
        """Points on a fan of lines, each with the intercept that suits its slope best.

        A point's weight changes near the slope σy/σx, so the fan covers those of all the points.
        """
        x, y, sigma, x_sigma = self._measured()
        overall, turning = self._spread(y) / self._spread(x), sigma / x_sigma
        low = np.clip(-self._each(self.largest(-turning)), 1e-3 * overall, overall) / 3
        step, sign = np.divmod(self._each(copy), 2)
        slope = (1 - 2 * sign) * low * (20 * overall / low) ** (step / (_STARTS // 2 - 1))
        tilt = self.columns.get("xy_corr", 0) * sigma
        weight = 1 / (sigma**2 + slope * x_sigma * (slope * x_sigma - 2 * tilt))
        return {"y": slope * x + self._mean(y - slope * x, weight)}

    def redrawn(self, copy: np.ndarray, seed: list[int]) -> dict[str, np.ndarray]:
        """The points moved within their errors in x, and given uneven weights.

        Errors in x flatten a least-squares fit, so x is also drawn in towards its mean.
        """
        x, y, sigma, x_sigma = self._measured()
        before = offsets_of(self.present.astype(int))
        place = before[:-1] - self._each(before[self.curves.offsets[:-1]])
        copy = self._each(copy)
        draws = np.random.default_rng(seed).normal(size=(place.max() + 1, _STARTS, 2))[place, copy]
        moved, middle = x + x_sigma * draws[:, 0] * (copy > 1), self._mean(x)
        blur = np.minimum(self._mean(x_sigma) / self._spread(x), 0.9)
        moved = middle + (moved - middle) * (1 - blur) ** (copy // 2 % 4)
        # The model may have no value beyond the measured x, as at a negative dose.
        moved = np.clip(moved, -self._each(self.largest(-x)), self._each(self.largest(x)))
        effective = np.hypot(sigma, x_sigma * self._spread(y) / self._spread(x))
        uneven = effective * np.exp(_UNEVENNESS * draws[:, 1] * (copy // 2) / (_STARTS // 2))
        return {"x": moved, "sigma": uneven}

    def with_columns(self, columns: dict[str, np.ndarray]) -> Curves:
        shape = self.curves.columns["y"].shape
        new = {
            name: np.where(self.present, values, np.nan).reshape(shape)
            for name, values in columns.items()
        }
        return replace(self.curves, columns={**self.curves.columns, **new})

    def _measured(self) -> list[np.ndarray]:
        return [self.columns[name].astype(float) for name in ("x", "y", "sigma", "x_sigma")]

    def _each(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(values, self.curves.lengths)

    def _mean(self, values: np.ndarray, weight: Any = 1.0) -> np.ndarray:
        moment, total = (np.where(self.present, each, 0) for each in (weight * values, weight))
        return self._each(self.curves.total(moment) / self.curves.total(total))

    def _spread(self, values: np.ndarray) -> np.ndarray:
        return np.sqrt(self._mean((values - self._mean(values)) ** 2))
