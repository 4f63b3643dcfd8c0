"""The search for each curve's best minimum: rounds of attempts, while its answer is in doubt.

An attempt is either *fresh*, or redraws one part of the best fit so far. A curve leaves the search
when enough fresh attempts have ended at its best minimum. All curves get the same sequence of
random numbers and the same rounds, so a curve's answer does not depend on the others.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxfit._backend.programs import Demands, Function
from jaxfit._backend.sums import Tiling
from jaxfit.batch.job import Job, demands_of
from jaxfit.solver.points import Chunk
from jaxfit.solver.problem import Setup
from jaxfit.solver.search import REVERSED, Effort, Found, Separable, attempt
from jaxfit.solver.structure import Structure, structure_of

_ROUNDS = 1, 2, 4, 8, 16, 32, 64, 128  # the attempts made by the end of each
_LEAP = 5.0  # the factor by which a scale is moved from its best value
_CANDIDATES = 4  # minima that are handed on, where least squares only approximates the cost
_BLOCK = 2**15  # curves times parameters that are searched at a time

# Differences of cost, in variances of the noise.
_SAME = 0.1  # within this, two attempts ended at one minimum
_RIVAL = 10.0  # within this, another minimum shows that there may be a lower one

_UNEXPLAINED = 0.25  # the share of a constant's cost below which a signal is strong
_WEAK_ATTEMPTS = 8
_SIMPLE, _MANY_POINTS, _NO_TREND = 3, 40, 1.0  # nonlinear parameters, dof and standard errors
_PATIENCE = 5  # attempts without a gain, for each nonlinear parameter
_TREND = 2.5  # standard errors of serial correlation, beyond which residuals are not noise


class Attempt(NamedTuple):
    """The kernel that makes one attempt for each curve."""

    setup: Setup
    levels: tuple[int, ...]

    @property
    def demands(self) -> Demands:
        return demands_of(self.setup, len(self.setup.parameters.free_in_model))

    def __call__(
        self, function: Function, tiling: Tiling, constants: Sequence, common: Effort, chunk: Chunk
    ) -> tuple[Found, None]:
        problem = Separable.of(self.setup._replace(function=function), tiling, constants, chunk)
        given, best, (number,) = (chunk.inputs[name] for name in ("start", "best", "number"))
        found = attempt(problem, common, number, given, best)
        return found._replace(values=problem.within_domain(found.values, self.levels, given)), None


class Searched(NamedTuple):
    """What a search found for some curves."""

    starts: np.ndarray  # (candidates, all parameters, curves): the best first, NaN where no more
    cost: np.ndarray  # of the best, by least squares
    lost: np.ndarray  # the search ran out in doubt, at a fit that plainly misses the signal


def structure(job: Job) -> Structure:
    """Which of the job's parameters are solved for, and which drawn."""
    length = 1 if job.source.pointwise else max(int(job.curves.lengths.max()), 1)
    return structure_of(job.source.for_length(length)[0], rough_setup(job).parameters)


def rough_setup(job: Job) -> Setup:
    """The least-squares problem, for each curve by itself, that stands in for the job's."""
    noise = job.noise
    bounded_mean = noise.predictor_is_mean and noise.domain[0] > -np.inf
    objective = noise if bounded_mean else noise.approximation
    parameters = replace(job.parameters, n_shared=0, constraint=None)
    resistant = job.setup.clip or noise.without_loss is not noise
    return Setup(None, objective, parameters, job.setup.linear, clip=resistant).with_absolute(False)


def levels_of(job: Job) -> tuple[int, ...]:
    """The free parameters that are values of the mean."""
    model = job.source.model
    levels = model.indices(model.levels) if job.noise.predictor_is_mean else ()
    return tuple(index for index in levels if index in job.parameters.free)


def is_exact(job: Job) -> bool:
    """Whether that problem is the job's own."""
    plain = job.noise.quadratic and job.noise.pointwise and not job.setup.clip
    return plain and not job.parameters.constraint


def search(
    job: Job,
    rows: np.ndarray,
    given: np.ndarray,
    first: np.ndarray,
    attempts: int | None = None,
    progress: Callable[[int], Any] | None = None,
) -> Searched:
    """Search the curves at ``rows``, for which ``given`` and ``first`` have a column each.

    Every attempt begins with what is ``given``, but the first with ``first``. The rest is NaN.
    With a number of ``attempts``, each curve gets exactly those.
    """
    rounds = _ROUNDS if attempts is None else (*range(4, attempts, 32), attempts)
    size = max(_BLOCK * _ROUNDS[-1] // (rounds[-1] * len(given)), 1)
    found = []
    for block in (slice(begin, begin + size) for begin in range(0, len(rows), size)):
        record = _Record(job, rows[block], rounds[-1])
        doubtful = np.arange(len(record.rows))
        drawn = np.isnan(first[list(record.structure.nonlinear), block]).any(0)
        for begin, end in zip((0, *rounds), rounds, strict=False):
            record.add(doubtful, range(begin, end), given[:, block], first[:, block])
            if attempts is None and not len(
                doubtful := doubtful[~record.settled(doubtful, end, drawn)]
            ):
                break
        found.append(record.result(end, doubtful if attempts is None else doubtful[:0]))
        if progress:
            progress(len(record.rows))
    return Searched(*(np.concatenate(parts, -1) for parts in zip(*found, strict=True)))


class _Record:
    """Every attempt on some curves, as ``(attempts, curves)``, and each curve's best."""

    def __init__(self, job: Job, rows: np.ndarray, most: int) -> None:
        self.job, self.rows, self.structure = job, rows, structure(job)
        count, size = len(rows), len(job.start)
        self.values = np.empty((most, size, count))
        self.cost, self.reversed = np.full((2, most, count), np.inf)
        self.best = Found(*np.full((2, size, count), np.nan), *np.full((5, count), np.nan))

    def add(self, which: np.ndarray, numbers: range, given: np.ndarray, first: np.ndarray) -> None:
        """Make these attempts on the curves at ``which``."""
        job, best, count = self.job, self.best.values[:, which], len(numbers)
        scales, starts = self.best.scales[:, which[0]] > 0, []
        for number in numbers:
            anew = given[:, which] if number else first[:, which]
            factors = _factors(self.structure, scales, number)[:, None]
            starts.append(np.where(np.isnan(factors), anew, factors * best))
        inputs: dict[str, Any] = {
            "best": np.tile(best if numbers[0] > 1 else first[:, which], count),
            "number": np.repeat(np.array([numbers], float), len(which), 1),
        }
        effort = Effort.of(self.structure, job.options.seed, numbers[0])
        kernel, rows = Attempt(rough_setup(job), levels_of(job)), np.tile(self.rows[which], count)
        found = job.run(kernel, np.hstack(starts), effort, rows, **inputs)[0]
        found = Found(*(a.reshape(*a.shape[:-1], count, len(which)) for a in found))

        self.values[numbers[0] : numbers[-1] + 1, :, which] = found.values.swapaxes(0, 1)
        self.cost[numbers[0] : numbers[-1] + 1, which] = np.fmin(found.cost, np.inf)
        self.reversed[numbers[0] : numbers[-1] + 1, which] = found.reversed
        self.best.flat_cost[which], self.best.n_points[which] = (
            found.flat_cost[0],
            found.n_points[0],
        )
        winner = self._scores(which, numbers[-1] + 1).argmin(0) - numbers[0]
        new = np.flatnonzero(winner >= 0)
        for held, column in zip(self.best, found, strict=True):
            held[..., which[new]] = column[..., winner[new], new]

    def settled(self, which: np.ndarray, made: int, drawn: np.ndarray) -> np.ndarray:
        """Which of these curves need no more than the attempts that were ``made``.

        ``drawn`` tells, for all curves, whether the first attempt was more than a hint refined.
        """
        best, dimensions = self.best, len(self.structure.nonlinear)
        hopeless = ~(best.n_points[which] >= dimensions) | ~(best.flat_cost[which] < np.inf)
        noise = self._leaves_noise(which)
        strong = best.cost[which] < _UNEXPLAINED * best.flat_cost[which]
        if made == 1 or not dimensions:
            # Among many points, whatever a simple model had missed would show as a trend.
            plain = (best.trend[which] < _NO_TREND) & (self._dof(which) >= _MANY_POINTS)
            simple = dimensions <= _SIMPLE and len(self.structure.parts) == 1
            return (simple & plain & noise & strong & drawn[which]) | hopeless | (not dimensions)

        excess = self._excess(which, made)
        hits = ((excess < _SAME) & _is_fresh(np.arange(made))[:, None]).sum(0)
        ladder = np.sort(np.minimum(excess, _RIVAL), 0)
        rivals = ((np.diff(ladder, axis=0) >= _SAME) & (ladder[1:] < _RIVAL)).sum(0)
        confirmed = hits >= max(2, 2 * dimensions - 4) + 2 * rivals + np.where(noise, 0, dimensions)
        usual = 2 ** min(dimensions + 1 + self.structure.rugged, 10)
        # A weak signal leaves room for narrow minima, however often a wide one has been found.
        confirmed &= strong | (made >= np.where(noise, min(usual, _WEAK_ATTEMPTS), usual))
        stale = made - (excess < 1).argmax(0) > _PATIENCE * dimensions
        return confirmed | (noise & (stale | (made >= usual))) | hopeless

    def result(self, made: int, doubtful: np.ndarray) -> Searched:
        curves = np.arange(len(self.rows))
        scores, starts = self._scores(curves, made), [self.best.values]
        for _ in range(0 if is_exact(self.job) else _CANDIDATES - 1):
            with np.errstate(invalid="ignore"):
                scores = np.where(scores > scores.min(0) + _SAME + REVERSED, scores, np.inf)
            other = self.values[scores.argmin(0), :, curves].T
            starts.append(np.where(scores.min(0) < np.inf, other, np.nan))
        lost = np.zeros(len(curves), bool)
        lost[doubtful] = ~self._leaves_noise(doubtful)
        lost &= self.best.cost > self.best.flat_cost / 2
        return Searched(np.stack(starts), self.best.cost, lost)

    def _dof(self, which: np.ndarray) -> np.ndarray:
        return np.fmax(self.best.n_points[which] - len(self.job.parameters.free_in_model), 1)

    def _excess(self, which: np.ndarray, made: int) -> np.ndarray:
        """Each attempt's cost above the least, in variances of the noise that that leaves."""
        cost = self.cost[:made, which]
        rounding = np.finfo(self.job.source.dtype).eps * self.best.flat_cost[which]
        with np.errstate(all="ignore"):
            variance = np.fmax(cost.min(0) / self._dof(which), rounding) + np.finfo(float).tiny
            return np.fmin((cost - cost.min(0)) / variance, np.inf)

    def _scores(self, which: np.ndarray, made: int) -> np.ndarray:
        return self._excess(which, made) + REVERSED * self.reversed[:made, which]

    def _leaves_noise(self, which: np.ndarray) -> np.ndarray:
        """Whether the best fit's residuals pass for noise."""
        cost, trend, dof = self.best.cost[which], self.best.trend[which], self._dof(which)
        if self.job.noise.absolute and is_exact(self.job):
            return within_errors(cost, dof) & ~(trend >= _TREND)
        # A fast wave looks like noise from one point to the next.
        explains = cost < self.best.flat_cost[which] / 2
        return (trend < _TREND) & (explains | (not self.structure.rugged))


def within_errors(chi2: np.ndarray, dof: np.ndarray) -> np.ndarray:
    """Whether chi2 is within three of its standard deviations above its mean."""
    return chi2 < dof + 3 * np.sqrt(2 * dof)


def _is_fresh(number: Any) -> Any:
    """The first four are, and then two in four from the eighth."""
    return (number < 4) | ((number >= 8) & (number % 4 < 2))


def _factors(structure: Structure, scales: np.ndarray, number: int) -> np.ndarray:
    """What this attempt multiplies each parameter of the best fit by, or NaN to draw it anew.

    By turns, one that is not fresh redraws one of the model's parts, or gives one scale a very
    different value and redraws the rest of its part: the best draws all lie in the widest basin.
    """
    factors = np.full(len(scales), np.nan)
    if _is_fresh(number):
        return factors
    turn = number - 4 if number < 8 else number // 4 * 2 + number % 2
    nonlinear, parts = structure.nonlinear, structure.parts
    apart = [part for part in parts if any({*part}.isdisjoint(other) for other in parts)]
    leaps = [(i, factor) for factor in (_LEAP, 1 / _LEAP) for i in nonlinear if scales[i]]
    factors[list(nonlinear)] = 1
    if apart and (turn % 4 < 3 or not leaps):
        factors[list(apart[(turn - turn // 4) % len(apart)])] = np.nan
    elif leaps:
        index, factor = leaps[(turn // 4 if apart else turn) % len(leaps)]
        factors[[i for part in parts if index in part for i in part]] = np.nan
        factors[index] = factor
    elif nonlinear:
        factors[nonlinear[turn % len(nonlinear)]] = np.nan
    return factors
