"""Profile-likelihood intervals: hold one value, refit the rest, and find where the cost has risen.

Each limit is a search outward from the estimate, and each round of all searches is one batch.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxfit.batch.job import Job
from jaxfit.batch.starts import choose_starts, with_solution
from jaxfit.batch.strategy import solve
from jaxfit.data.arrays import offsets_of, spans
from jaxfit.inference.derive import Quantity, evaluate, x_ranges
from jaxfit.inference.fits import Fits, group_labels, whole_group
from jaxfit.inference.refits import blocks, copies, estimates, in_blocks, reported, settled
from jaxfit.inference.residuals import tail_of
from jaxfit.inference.wald import Limits
from jaxfit.parameters import Constraint

_BLOCK = 2**22  # points in a round
_ITERATIONS = 100
_FAR = 1e6  # Wald half-widths, beyond which an interval is open
_FAR_LOG = 40.0  # likewise in e-folds, for what is searched on the log scale
_STIFFNESS = 100.0  # of a Constraint: it lengthens an interval by half of its inverse square
_LOOSE = 0.15  # the relative error of a shape parameter, beyond which other starts are tried
_ATTEMPTS = 4  # of a search for another minimum, where a built-in model has no guess
_BENT = 0.2  # likewise the log of a profile's height over its parabola's
_LEEWAY = 1e3  # the factor by which one refit may change a positive parameter
_SINGULAR = 1e8  # an error over its value
_LARGE_GROUP = 16  # curves
_PAST = 1 + 1e-6  # a factor beyond the end of the doses

_ROUNDS = 40
_RETREATS = 3  # of the far side, after which it marks the reach of the arithmetic and no crossing


class _Searches(NamedTuple):
    """One entry for each limit. Steps are taken in the logarithm where ``log`` is true."""

    curve: np.ndarray
    parameter: np.ndarray
    side: np.ndarray  # -1 or 1
    log: np.ndarray
    value: np.ndarray
    error: np.ndarray
    held_error: np.ndarray  # a further error, from what the refits hold still
    bound: np.ndarray  # NaN if there is none

    def take(self, which: np.ndarray) -> "_Searches":
        return _Searches(*(array[which] for array in self))

    def at(self, step: np.ndarray) -> np.ndarray:
        move = self.side * step
        return np.where(self.log, self.value * np.exp(move), self.value + move)


def profile_limits(
    fits: Fits,
    level: float,
    quantities: Mapping[str, Quantity],
    parameters: bool = True,
    linear_cost: bool = False,
) -> Limits:
    """Those of the quantities and, if asked, of the ``parameters``.

    A profile refits a whole group for each of its curves. For a ``linear_cost``, the curves of a
    large group are profiled apart.
    """
    limits = {name: np.array([value, value], float) for name, (value, _) in estimates(fits).items()}
    free, shared = fits.parameters.free * parameters, fits.parameters.shared * parameters
    large = linear_cost & (whole_group(fits, "curves") > _LARGE_GROUP)
    passes = [
        (~large, _Profiler, free, quantities),
        (large, _Profiler, shared, {}),
        (large, _Apart, tuple(index for index in free if index not in shared), quantities),
    ]
    with np.errstate(all="ignore"):
        for among, kind, indices, wanted in passes:
            for rows, part in blocks(fits, _BLOCK / (2 * len(fits.parameters.free)), among):
                profiler = kind(part, level, wanted)
                for index, found in zip(indices, profiler.of_parameters(indices), strict=True):
                    limits[fits.names[index]][:, rows] = found
                for name, quantity in wanted.items():
                    limits[name][:, rows] = profiler.of_quantity(name, quantity)
    return reported(fits, limits)


class _Profiler:
    """The searches for some curves that all have a solution, with each group's side by side."""

    def __init__(self, fits: Fits, level: float, quantities: Mapping[str, Quantity]) -> None:
        job = settled(fits)
        # A cost is wrong by the square of the distance to its minimum.
        self.tol = min(job.options.tol**0.5 / 3, 1e-2)
        self.job = replace(job, options=replace(job.options, tol=self.tol, max_iter=_ITERATIONS))
        self.fits, self.estimates = fits, estimates(fits)
        self.held_error = dict.fromkeys(self.estimates, np.zeros(len(job.curves)))
        self.reach = fits.noise.critical_value(tail_of(level), fits.solution.dof)
        self.allowance = self.reach**2 * fits.solution.dispersion  # the cost's rise at a limit
        labels = group_labels(fits)
        self.leader = np.searchsorted(labels, labels)
        self.size = np.searchsorted(labels, labels, "right") - self.leader
        # A loose shape leaves room for another minimum, however smooth this one's profile is.
        shapes = [self.estimates[name] for name in fits.model.logarithmic]
        self.loose = np.any([~fits.ok, *(error > _LOOSE * value for value, error in shapes)], 0)

    def of_parameters(self, indices: tuple[int, ...]) -> np.ndarray:
        """``(parameters, 2, curves)``."""
        job = self.job
        grid = np.meshgrid(np.array(indices, int), [-1, 1], range(len(job.curves)), indexing="ij")
        index, side, curve = (axis.ravel() for axis in grid)
        value, low = job.start[index, curve], job.low[index, curve]
        error = np.array([error for _, error in self.estimates.values()])[index, curve]
        log = np.isin(index, job.parameters.logarithmic) & (value > 0) & ~(low < 0)
        bound = np.where(side < 0, low, job.high[index, curve])
        held_error = np.array(list(self.held_error.values()))[index, curve]
        searches = _Searches(curve, index, side, log, value, error, held_error, bound)
        # A shared parameter is searched for once, at the first curve of its group.
        shared = np.isin(index, self.fits.parameters.shared)
        twin = np.arange(len(curve)) - np.where(shared, curve - self.leader[curve], 0)
        distinct, inverse = np.unique(twin, return_inverse=True)
        return self._limits(searches.take(distinct), None)[inverse].reshape(grid[0].shape)

    def of_quantity(self, name: str, quantity: Quantity) -> np.ndarray:
        """``(2, curves)``."""
        count = len(self.job.curves)
        curve, side = np.tile(np.arange(count), 2), np.repeat([-1, 1], count)
        value, error = (array[curve] for array in self.estimates[name])
        log, bound = np.full(len(curve), quantity.positive), np.full(len(curve), np.nan)
        if quantity.notes:  # its search ends just outside the doses, where its interval is open
            solution = self.fits.solution
            bound = np.r_[solution.x_min_positive / _PAST, solution.x_max * _PAST]
        searches = _Searches(
            curve, 0 * curve, side, log, value, error, self.held_error[name][curve], bound
        )
        return self._limits(searches, quantity).reshape(2, count)

    def _limits(self, searches: _Searches, quantity: Quantity | None) -> np.ndarray:
        curve, _, side, log, value, error, held_error, bound = searches
        # An error that only rounding has kept finite is no guide to the first step.
        singular = ~np.ravel(self.fits.ok)[curve] & (error > _SINGULAR * abs(value)) & (value != 0)
        error = np.where(singular, np.inf, error)
        first = self.reach[curve] * np.where(log, error / value, error)
        first = np.where(np.isfinite(first), first, np.where(value == 0, 1, abs(value) / 2))
        first = np.where(log, np.where(np.isfinite(error), np.minimum(first, 2), 1), first)
        room = side * np.where(log, np.log(bound / value), bound - value)
        # A Constraint cannot pull as far as a bound can: the parameters run out of digits first.
        far_log = np.log(_FAR) if quantity else _FAR_LOG
        farthest = np.fmin(room, np.where(log, far_log, _FAR * first))
        if quantity and quantity.angle:
            farthest = np.fmin(farthest, np.pi)

        step = np.where((error == 0) | (room <= 0), 0, np.inf)
        todo = np.flatnonzero((step > 0) & np.isfinite(self.allowance[curve] + value))
        edges = offsets_of(self.job.curves.lengths)
        points = (edges[self.leader + self.size] - edges[self.leader])[curve[todo]]
        for which in in_blocks(todo, points, 2 * _BLOCK):
            path = _Path(self, searches.take(which), first[which], quantity)
            step[which] = find_crossings(path.height, first[which], farthest[which], self.tol)
        step = np.hypot(step, self.reach[curve] * np.where(log, held_error / value, held_error))
        return np.where(step >= room, bound, searches.at(step))


class _Apart(_Profiler):
    """Profiles each curve by itself, with the shared parameters held.

    A large group measures those well enough for their part of an error to be linear, so it is added
    in quadrature.
    """

    def __init__(self, fits: Fits, level: float, quantities: Mapping[str, Quantity]) -> None:
        super().__init__(fits, level, quantities)
        job, shared = self.job, list(fits.parameters.shared)
        low, high = np.array(job.low), np.array(job.high)
        low[shared] = high[shared] = job.start[shared]
        setup = job.setup._replace(parameters=replace(job.parameters, n_shared=0))
        self.job = replace(job, setup=setup, low=low, high=high, groups=None)
        self.leader, self.size = np.arange(len(job.curves)), np.ones_like(self.size)

        solution = fits.solution._replace(cov=_given_shared(fits.solution.cov, len(shared)))
        self.fits = replace(fits, setup=setup, solution=solution, groups=None, snapshot=None)
        whole, self.estimates = self.estimates, estimates(self.fits)
        for name, (_, error) in evaluate(self.fits, quantities).items():
            self.estimates[name] = whole[name][0], error
        self.held_error = {  # the part of each error that the shared parameters cause
            name: np.sqrt(np.fmax(error**2 - self.estimates[name][1] ** 2, 0))
            for name, (_, error) in whole.items()
        }


def _given_shared(cov: np.ndarray, shared: int) -> np.ndarray:
    """The ``(P, P, curves)`` covariance if the last parameters were known: the Schur complement."""
    for k in range(len(cov) - shared, len(cov)):
        change = cov[:, k, None] * cov[k] / cov[k, k]
        cov = cov - np.where(np.isfinite(change), change, 0)
    cov[-shared:], cov[:, -shared:] = 0, 0
    return cov


class _Path:
    """The refits of some searches. Each has a *lane* for every curve of its group."""

    def __init__(
        self, profiler: _Profiler, searches: _Searches, first: np.ndarray, quantity: Quantity | None
    ) -> None:
        job, curve = profiler.job, searches.curve
        self.job, self.solution, self.tol = job, profiler.fits.solution, profiler.tol
        self.searches, self.first, self.quantity = searches, first, quantity
        self.allowance, self.size = profiler.allowance[curve], profiler.size[curve]
        self.loose, self.shared = profiler.loose[curve], profiler.fits.parameters.shared
        self.offsets, self.x_ranges = offsets_of(self.size)[:-1], x_ranges(profiler.fits)
        self.curves = spans(profiler.leader[curve], self.size)
        self.by_factors = np.isin(range(len(job.names)), job.parameters.by_factors)
        # The parameters at the farthest point inside, and how they change with the step there.
        self.anchor = job.start[:, self.curves].astype(float)
        self.trend = np.zeros_like(self.anchor)
        if job.groups is None and quantity is None:
            free = list(job.parameters.free)
            column = self.solution.cov[:, (searches.parameter[:, None] == free).argmax(1), curve]
            rate = searches.side * np.where(searches.log, searches.value, 1) / searches.error**2
            self.trend[free] = column * rate
            self.trend[self.by_factors] /= self.anchor[self.by_factors]

    def height(self, which: np.ndarray, step: np.ndarray, inside: np.ndarray) -> np.ndarray:
        """The root of the cost's rise over its allowance: about proportional to the step."""
        lanes, owner = self._lanes(which)
        anchor, by_factors = self.anchor[:, lanes], self.by_factors[:, None]
        stride = (step - inside)[owner]
        move = np.nan_to_num(self.trend[:, lanes] * stride, posinf=0, neginf=0)
        start = np.where(by_factors, anchor * np.exp(move.clip(-10, 10)), anchor + move)
        height, values = self._refit(which, step, start)

        # Before a step is taken to be outside, see whether another minimum lies lower there.
        for start in self._other_starts(anchor):
            bent = ~(abs(np.log(height * self.first[which] / step)) < _BENT)
            doubtful = (bent | self.loose[which]) & (height > 1 - self.tol)
            if doubtful.any():
                theirs = doubtful[owner]
                rival, found = self._refit(which[doubtful], step[doubtful], start[:, theirs])
                wins = np.zeros_like(doubtful)
                wins[doubtful] = rival < height[doubtful] - self.tol / 10
                height[wins] = rival[wins[doubtful]]
                values[:, wins[owner]] = found[:, wins[owner][theirs]]

        change = np.where(by_factors, np.log(values / anchor), values - anchor)
        self.trend[:, lanes] = change / stride
        self.anchor[:, lanes] = np.where((height < 1)[owner], values, anchor)
        return height

    def _other_starts(self, anchor: np.ndarray) -> list[np.ndarray]:
        model, setup = self.job.source.model, self.job.setup
        if setup.linear:
            return []
        if not (model.guess or model.built_in) or model.required or self.quantity:
            return [anchor]
        guessed = setup.parameters.mask(setup.parameters.free_in_model)
        return [anchor, np.where(guessed, np.nan, anchor)]

    def _lanes(self, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """These searches' lanes, and the position in ``which`` that each belongs to."""
        size = self.size[which]
        return spans(self.offsets[which], size), np.repeat(np.arange(len(which)), size)

    def _refit(
        self, which: np.ndarray, step: np.ndarray, start: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        lanes, owner = self._lanes(which)
        curves, searches = self.curves[lanes], self.searches.take(which[owner])
        job = replace(copies(self.job, curves, owner), start=start.copy())
        _loosen(job)
        held, target = curves == searches.curve, searches.at(step[owner])
        if self.quantity:
            stiffness = held * _STIFFNESS * np.sqrt(self.allowance[which][owner]) / step[owner]
            target = np.where(searches.log, np.log(target), target)
            inputs = {"x_range": self.x_ranges[:, curves], "target": target, "stiffness": stiffness}
            job = _constrained(job, self.quantity, inputs)
        else:
            _pin(job, searches.parameter, held | np.isin(searches.parameter, self.shared), target)

        if job.missing and not job.source.guess:
            job = replace(job, start=choose_starts(job, attempts=_ATTEMPTS).values[0])
        outcome, values = solve(job)
        rise = np.bincount(owner, outcome.solution.cost - self.solution.cost[curves])
        height = np.sqrt(np.maximum(rise, 0) / self.allowance[which])
        values = with_solution(job, values, outcome.solution)
        return np.where(np.isnan(height), np.inf, height), values


def _loosen(job: Job) -> None:
    """A model's own limits only say where a search should end, so they must close no interval."""
    logged = job.parameters.mask(job.parameters.logarithmic)
    np.copyto(job.low, np.where(logged, job.start / _LEEWAY, -np.inf), where=np.isnan(job.low))
    np.copyto(job.high, np.where(logged, job.start * _LEEWAY, np.inf), where=np.isnan(job.high))


def _constrained(job: Job, quantity: Quantity, inputs: dict[str, np.ndarray]) -> Job:
    """The job with the quantity held at a target, as equal bounds hold a parameter."""
    function, constants = quantity.smooth.for_length(1)
    constraint = Constraint(function, quantity.positive, quantity.angle)
    parameters = replace(job.parameters, constraint=constraint)
    inputs = {
        name: np.nan_to_num(values.astype(float), posinf=1) for name, values in inputs.items()
    }
    return replace(
        job,
        setup=job.setup._replace(parameters=parameters, linear=False),
        inputs={**job.inputs, **inputs},
        constraint_constants=constants,
    )


def _pin(job: Job, index: np.ndarray, held: np.ndarray, target: np.ndarray) -> None:
    """Close the bounds on the parameter of each lane that is ``held``."""
    lanes = np.flatnonzero(held)
    for array in job.start, job.low, job.high:
        array[index[lanes], lanes] = target[lanes]


def find_crossings(
    evaluate: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray],
    first: np.ndarray,
    farthest: np.ndarray,
    tol: float,
) -> np.ndarray:
    """The steps at which functions that are 0 at 0 reach 1, or infinity if ``farthest`` is short.

    ``evaluate(which, steps, inside)`` gives the heights of the functions numbered ``which``;
    ``inside`` is the longest step known to be below 1. It may overestimate, the less so the nearer
    those two are, and gives infinity where it fails. Secants are used while they make progress.
    """
    found = np.full(len(first), np.inf)
    which, step = np.arange(len(first)), np.minimum(first, farthest)
    inside, outside = np.zeros_like(step), np.full_like(step, np.inf)
    last, last_height, streak, retreats = np.zeros((4, len(step)))
    for number in range(_ROUNDS):
        height = evaluate(which, step, inside)
        below = height < 1
        retreats += below & (step >= outside)
        outside = np.where(below, np.where(step >= outside, np.inf, outside), step)
        inside = np.where(below, step, inside)
        streak = np.where(below == (last_height < 1), streak + 1, 1)
        with np.errstate(all="ignore"):
            secant = step + (1 - height) * (step - last) / (height - last_height)
            usable = (secant > inside) & (secant < outside)
            middle = np.where(inside > 0, np.sqrt(inside) * np.sqrt(outside), outside / 4**streak)
            slow = (abs(1 - height) > 0.5 * abs(1 - last_height)) & (number > 0)
            between = np.where(usable & ~slow, secant, middle)
            # A far side that keeps being approached may have been a fit that went astray.
            between = np.where(below & slow & (streak % 2 == 0), outside, between)
            growth = 3 * 2.0 ** np.maximum(streak - 3, 0)
            onward = np.where(slow & (streak > 2), np.maximum(secant, growth / 2 * step), secant)
            onward = np.minimum(np.where(usable, onward, np.inf), growth * step)
            close = (abs(height - 1) < tol) & (abs(secant - step) < 30 * tol * step)
        narrow = (outside - inside < tol * inside) | (number == _ROUNDS - 1)
        open_ended = (inside >= farthest[which]) | (retreats >= _RETREATS)
        found[which] = np.where(open_ended, np.inf, np.where(close, secant, outside))

        last, last_height = step, height
        step = np.where(np.isinf(outside), np.minimum(onward, farthest[which]), between)
        going = ~(close | narrow | open_ended)
        if not going.any():
            break
        which, step, inside, outside, last, last_height, streak, retreats = (
            array[going]
            for array in (which, step, inside, outside, last, last_height, streak, retreats)
        )
    return found
