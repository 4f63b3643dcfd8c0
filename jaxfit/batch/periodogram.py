"""Time series, and their periodograms in blocks of frequencies, on every core or device.

``powers`` is exact, and gives every frequency of one grid. ``highest_peaks`` serves a search: it
adds up the bands of each group on a grid of the group's own, and keeps only a few frequencies.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import jax
import numpy as np
lazy from scipy.sparse import csc_array

from jaxfit._backend import devices, products
from jaxfit.batch.packing import power_of_two
from jaxfit.data.arrays import offsets_of, reduce_runs, spans
from jaxfit.data.curves import Curves
from jaxfit.solver.periodogram import Power, exact_power
from jaxfit.solver.points import faults
from jaxfit.status import Status

LEAST_POINTS = 4  # a mean and a sinusoid pass through any three
MOST_FREQUENCIES = 2**27  # for one curve
OVERSAMPLE = 4  # in a search, at least; a parabola then gives the top of each peak

_LEAST_WIDTH = 64
_WIDEST_FOR_PRODUCTS = 512  # on a CPU, beyond which the FFT is faster
_BLOCK = 2**14  # frequencies, whose sums fit a CPU's cache
_FEW = 1 / 256  # the share of a block that is sooner worked out one by one than all in float64
_RIDGE = 1e-4  # in a search, which has no use for a power that only float64 can find

_FIRST_MISFIT = 0.1  # the share of a band's own variance that its series is expected to leave
_LEAST_SCATTER = 0.1  # of the median variance, so that no point outweighs the rest
_MOST_WEIGHT = 1e5  # of a band, against the priors, so that float32 can solve the equations


@dataclass(frozen=True)
class Series:
    """Curves with their points end to end. One that has no periodogram has no points."""

    t: np.ndarray  # since the curve's origin
    y: np.ndarray
    weight: np.ndarray
    lengths: np.ndarray
    origin: np.ndarray  # each curve's first time
    sigma: np.ndarray  # each curve's, of a point of unit weight

    @classmethod
    def read(cls, curves: Curves) -> tuple["Series", np.ndarray]:
        """The points that are present, with weights of 1/sigma², and a status for each curve."""
        columns, keep = curves.flat(), curves.present()
        wrong = reduce(np.logical_or, faults(columns, np).values()) & keep
        t, y = (columns[name][keep].astype(float, copy=False) for name in "xy")
        sigma = columns["sigma"][keep].astype(float) if "sigma" in columns else np.ones(len(y))
        lengths = curves.total(keep).astype(int)
        raw = cls(t, y, sigma, lengths, lengths, lengths)  # only to reduce over its curves
        with np.errstate(all="ignore"):
            origin, low, least_sigma = raw.least(t), raw.least(y), raw.least(sigma)
            span, height = raw.most(t) - origin, raw.most(y) - low
            causes = {
                Status.BAD_DATA: (curves.total(wrong) > 0) | np.isinf(span + height),
                Status.TOO_FEW_POINTS: lengths < LEAST_POINTS,
                Status.UNDETERMINED: (span == 0) | (height == 0),
            }
            status = np.select(list(causes.values()), list(causes), Status.CONVERGED)
            # Both are brought to order one, so that no square overflows.
            y, weight = (y - raw.each(low)) / raw.each(height), (raw.each(least_sigma) / sigma) ** 2
            series = cls(t - raw.each(origin), y, weight, lengths, origin, least_sigma / height)
        if status.any():
            t, y, weight = (each[raw.each(status == 0)] for each in (series.t, y, weight))
            series = replace(series, t=t, y=y, weight=weight, lengths=np.where(status, 0, lengths))
        return series, status.astype(np.int8)

    @cached_property
    def offsets(self) -> np.ndarray:
        return offsets_of(self.lengths)

    @cached_property
    def widths(self) -> np.ndarray:
        """What each curve is padded to. It depends on no other, and so neither does its answer."""
        return power_of_two(np.maximum(self.lengths, _LEAST_WIDTH))

    @cached_property
    def span(self) -> np.ndarray:
        return np.nan_to_num(self.most(self.t))

    def each(self, values: np.ndarray) -> np.ndarray:
        """A value for each curve, repeated for its points."""
        return np.repeat(values, self.lengths)

    def total(self, values: np.ndarray) -> np.ndarray:
        return reduce_runs(np.add, values, self.offsets, 0)

    def least(self, values: np.ndarray) -> np.ndarray:
        return reduce_runs(np.minimum, values, self.offsets, np.nan)

    def most(self, values: np.ndarray) -> np.ndarray:
        return reduce_runs(np.maximum, values, self.offsets, np.nan)

    def take(self, rows: np.ndarray) -> "Series":
        at = spans(self.offsets[rows], self.lengths[rows])
        own = self.lengths[rows], self.origin[rows], self.sigma[rows]
        return Series(self.t[at], self.y[at], self.weight[at], *own)

    def standardized(self) -> "Series":
        """With weights that add up to 1, and y of mean 0 and variance 1."""
        total = self.total(self.weight)
        weight = self.weight / self.each(total)
        y = self.y - self.each(self.total(weight * self.y))
        y -= self.each(self.total(weight * y))  # what rounding left, beside a very heavy point
        with np.errstate(all="ignore"):
            deviation = np.sqrt(self.total(weight * y**2))
            sigma = self.sigma / deviation / np.sqrt(total)
            return replace(self, y=y / self.each(deviation), weight=weight, sigma=sigma)

    def padded(self, rows: np.ndarray, width: int) -> list[np.ndarray]:
        """t, y and the weights, shaped ``(*rows.shape, width)``."""
        place, length = np.arange(width), self.lengths[rows][..., None]
        at = self.offsets[rows][..., None] + np.minimum(place, length - 1)
        return [self.t[at], self.y[at], self.weight[at] * (place < length)]


def _largest_block(width: Any) -> Any:
    """The most frequencies to take at once. A long curve spreads its points anew for each block."""
    return np.maximum(_BLOCK, 4 * width)


def _block_size(count: int, width: np.ndarray) -> np.ndarray:
    """For the fewest equal blocks that hold so many frequencies: 5 to 8 times a power of two."""
    size = np.maximum(count / np.ceil(count / _largest_block(width)), _BLOCK // 32)
    unit = power_of_two(size) // 8
    return np.ceil(size / unit).astype(int) * unit


def _task_size() -> int:
    """How many powers a worker should hold at a time."""
    return 2**24 if devices.machine().accelerated else 2**20


def _power_kernel(size: int, **settings: Any) -> Callable[[int], Power]:
    """The kernel for each width. A GPU multiplies so fast that it has no need of the FFT."""
    widest = np.inf if devices.machine().accelerated else _WIDEST_FOR_PRODUCTS
    return lambda width: Power(int(size), width > widest, **settings)


def in_parallel(work: Callable[[Any], None], tasks: list) -> None:
    """Share the tasks among the cores, or the GPUs."""
    machine = devices.machine()
    places = machine.devices * 2 if machine.accelerated else machine.devices[:1] * devices.cores()

    def worker(number: int, queue: Iterator) -> None:
        with devices.jax_settings(True), jax.default_device(places[number]):
            for task in queue:
                work(task)

    if tasks:
        devices.share(worker, [tasks], len(places))


def map_series(
    kernel_for: Callable[[int], Any], series: Series, rows: np.ndarray, *inputs: np.ndarray
) -> Iterator[tuple[np.ndarray, Any]]:
    """Apply a kernel to the curves numbered ``rows``, each with its entry of the ``inputs``.

    Each call gives some positions in ``rows``, and the outputs for those.
    """
    machine, widths = devices.machine(), series.widths[rows]
    at_once, in_a_call = (2**27, 2**27) if machine.accelerated else (2**18, 2**23)  # numbers held
    for width in np.unique(widths).tolist():
        kernel, chosen = kernel_for(width), np.flatnonzero(widths == width)
        lanes = int(power_of_two(max(at_once // kernel.cells(width) // 2 + 1, 1)))
        steps = max(in_a_call // (lanes * kernel.cells(width)), 1)
        for begin in range(0, len(chosen), steps * lanes):
            positions = chosen[begin : begin + steps * lanes]
            count = -(-len(positions) // lanes)
            slots = np.resize(positions, (count, lanes))
            arguments = [*series.padded(rows[slots], width), *(each[slots] for each in inputs)]
            arguments = [_lengthened(each, steps) for each in arguments]
            call = products.program(kernel, machine.devices[0], arguments)
            leaves, tree = jax.tree.flatten(call(np.int32(count), *arguments))
            flat = (np.asarray(a).reshape(-1, *a.shape[2:])[: len(positions)] for a in leaves)
            yield positions, jax.tree.unflatten(tree, flat)


def _lengthened(values: np.ndarray, length: int) -> np.ndarray:
    if len(values) == length:
        return values
    longer = np.zeros((length, *values.shape[1:]), values.dtype)
    longer[: len(values)] = values
    return longer


def powers(series: Series, first: float, step: float, count: int) -> np.ndarray:
    """``(curves, count)``: the periodograms at first, first + step, ..., or NaN for no points."""
    power = np.empty((len(series.lengths), count), np.float32)
    power[series.lengths == 0] = np.nan
    sizes, tasks = _block_size(count, series.widths), []
    for size in np.unique(sizes[series.lengths > 0]).tolist():
        rows = np.flatnonzero((sizes == size) & (series.lengths > 0))
        pairs = len(rows) * -(-count // size)
        each = max(min(_task_size() // size, -(-pairs // devices.cores())), 1)
        tasks += [(size, rows, range(b, min(b + each, pairs))) for b in range(0, pairs, each)]

    def work(task: tuple[int, np.ndarray, range]) -> None:
        size, rows, pairs = task
        curve, block = np.divmod(np.array(pairs), -(-count // size))
        rows = rows[curve[0] : curve[-1] + 1]
        own, curve, begin = series.take(rows).standardized(), curve - curve[0], block * size
        for at, found in _exact_blocks(own, curve, first + begin * step, step, size):
            for start in np.unique(begin[at]):
                same = begin[at] == start
                power[rows[curve[at[same]]], start : start + size] = found[same, : count - start]

    in_parallel(work, tasks)
    return power


def _exact_blocks(
    series: Series,
    rows: np.ndarray,
    first: np.ndarray,
    step: float,
    size: int,
    dtype: str = "float32",
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """``map_series`` for the power, with whatever rounding spoils worked out again.

    That happens where the phases of the points that have most of the weight nearly coincide: at
    the frequency of the sampling, near zero, or everywhere if one or two points outweigh the rest.
    """
    kernel = _power_kernel(size, dtype=dtype)
    for at, power in map_series(kernel, series, rows, first, np.full(len(rows), step)):
        if np.isnan(power.max()):
            power = np.array(power)
            many = np.flatnonzero(np.count_nonzero(np.isnan(power), 1) > _FEW * size)
            if dtype == "float32":
                again = series, rows[at[many]], first[at[many]], step, size, "float64"
                for positions, better in _exact_blocks(*again):
                    power[many[positions]] = better
            spoiled, width = np.flatnonzero(np.isnan(power)), series.lengths[rows[at]].max()
            for begin in range(0, len(spoiled), each := max(2**16 // width, 1)):
                row, column = np.divmod(spoiled[begin : begin + each], size)
                t, y, weight = series.padded(rows[at[row]], width)
                power[row, column] = exact_power(t, y, weight, first[at[row]] + column * step)
        yield at, power


@dataclass(frozen=True)
class Bands:
    """Groups of curves that have one period. A group's curves are together, and none is empty."""

    series: Series  # y has variance 1, and the weights are one over the variances
    sizes: np.ndarray  # of the groups
    cut_off: np.ndarray  # what each point's y has lost, if it is far from the rest
    errors: np.ndarray  # each point's own variance
    typical: np.ndarray  # each curve's median of those
    absolute: bool  # whether they are known, and not only their ratios

    @classmethod
    def of(cls, series: Series, sizes: np.ndarray, absolute: bool) -> "Bands":
        """With wild points tamed, and weights that expect most of the variance to be fitted."""
        errors = 1 / np.maximum(series.weight, np.finfo(float).tiny ** 0.5)
        typical = _ranked(series, errors, series.lengths // 2)[0]
        weight = 1 / (errors + series.each(_LEAST_SCATTER * typical))
        y, cut_off = _winsorized(series)
        scaled = replace(series, y=y, weight=weight).standardized()
        unit = scaled.sigma**2 * series.total(weight)  # the least variance, for the scaled y
        cut_off *= series.each(np.sqrt(unit) / series.sigma)
        bands = cls(scaled, sizes, cut_off, errors * series.each(unit), typical * unit, absolute)
        noise = np.minimum(bands.typical, 1) * absolute
        return bands.weighted(noise + _FIRST_MISFIT * (1 - noise))

    def weighted(self, variance: np.ndarray) -> "Bands":
        """With weights for residuals of this variance: the errors, and a scatter for the rest."""
        series = self.series
        excess = (variance - self.typical) * self.absolute
        scatter = np.maximum(excess, _LEAST_SCATTER * self.typical)
        weight = 1 / (self.errors + series.each(scatter))
        total = np.minimum(series.lengths / variance, _MOST_WEIGHT)
        weight *= series.each(total / series.total(weight))
        return replace(self, series=replace(series, weight=weight))

    def uncut(self) -> "Bands":
        """For a fit that can itself tell an eclipse from a wild point."""
        return replace(self, series=replace(self.series, y=self.series.y + self.cut_off))

    @cached_property
    def group(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @cached_property
    def firsts(self) -> np.ndarray:
        return offsets_of(self.sizes)[:-1]

    @cached_property
    def span(self) -> np.ndarray:
        """Each group's longest. Bands have their own phases, so a gap between them adds nothing."""
        return np.maximum.reduceat(self.series.span, self.firsts)

    @cached_property
    def dof(self) -> np.ndarray:
        """``(curves, 1)``: those of a constant."""
        return self.series.lengths[:, None] - 1.0

    @cached_property
    def standard(self) -> Series:
        return self.series.standardized()

    @cached_property
    def flat_cost(self) -> np.ndarray:
        """``(curves, 1)``: the χ² of a constant."""
        return (self.series.sigma / self.standard.sigma)[:, None] ** 2

    def moment(self, order: int) -> np.ndarray:
        """``(groups, 1)``: the skewness (3) or the kurtosis (4) of the weighted y."""
        series = self.standard
        scaled = series.y * np.sqrt(series.weight * series.each(series.lengths))
        own = series.total(scaled**order) / series.lengths
        return self.total(self.dof * own[:, None]) / self.total(self.dof)

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum over each group's curves."""
        return np.add.reduceat(values, self.firsts)


def _ranked(series: Series, values: np.ndarray, *ranks: np.ndarray) -> list[np.ndarray]:
    """Each curve's values of these ranks, counting from its least."""
    ordered = values[np.lexsort((values, series.each(np.arange(len(series.lengths)))))]
    return [ordered[series.offsets[:-1] + rank] for rank in ranks]


def _winsorized(series: Series) -> tuple[np.ndarray, np.ndarray]:
    """y cut off a little beyond the range of its middle nine tenths, and what is kept of the rest.

    That grows only as a logarithm: a wild point does little harm, and yet the deeper of two narrow
    eclipses is still the deeper.
    """
    rank = (series.lengths + 12) // 20
    low, high = map(series.each, _ranked(series, series.y, rank, series.lengths - 1 - rank))
    margin = np.where(high > low, (high - low) / 6, 1)
    inside = np.clip(series.y, low - margin, high + margin)
    return inside, 2 * margin * np.arcsinh((series.y - inside) / (2 * margin))


def summed_power(
    bands: Bands, groups: np.ndarray, first: np.ndarray, step: np.ndarray, size: int
) -> np.ndarray:
    """``(len(groups), size)``: the mean power of each one's bands, weighted by their points."""
    rows = spans(bands.firsts[groups], bands.sizes[groups])
    block = np.repeat(np.arange(len(groups)), bands.sizes[groups])
    spare = bands.series.lengths - 3.0
    share = (spare / bands.total(spare)[bands.group]).astype(np.float32)[rows]
    total = np.zeros((len(groups), size), np.float32)
    kernel = _power_kernel(size, ridge=_RIDGE)
    for at, power in map_series(kernel, bands.standard, rows, first[block], step[block]):
        if len(rows) == len(groups):
            total[at] = power
        else:
            starts = np.arange(len(at) + 1)
            total += csc_array((share[at], block[at], starts), (len(groups), len(at))) @ power
    return total


def highest_peaks(bands: Bands, low: np.ndarray, high: np.ndarray, count: int) -> np.ndarray:
    """``(2, groups, count)``: the highest peaks' frequencies and heights, or NaN.

    Each range fills a whole number of blocks, which overlap so that every frequency has both of
    its neighbours. Its ends can be peaks too.
    """
    needed = np.maximum((high - low) * bands.span * OVERSAMPLE, 0) + 3
    widest = np.maximum.reduceat(bands.series.widths, bands.firsts)
    sizes = np.minimum(power_of_two(np.maximum(needed, _BLOCK // 4)), _largest_block(widest))
    blocks = np.where(high > low, np.ceil(needed / (sizes - 2)), 0).astype(int)
    step = (high - low) / (blocks * (sizes - 2) - 1)
    found = [np.empty((3, 0))]
    for size in np.unique(sizes[blocks > 0]).tolist():
        chosen = np.flatnonzero(sizes == size)
        groups, numbers = np.repeat(chosen, blocks[chosen]), spans(0 * chosen, blocks[chosen])
        each = max(_task_size() // size // bands.sizes[chosen].max(), 1)
        for begin in range(0, len(groups), each):
            group, number = groups[begin : begin + each], numbers[begin : begin + each]
            first = low[group] + (number * (size - 2) - 1) * step[group]
            power = summed_power(bands, group, first, step[group], size)
            power[number == 0, 0] = power[number == 0, 2]
            last = number == blocks[group] - 1
            power[last, -1] = power[last, -3]
            row, place, height = _local_maxima(power, count)
            found.append(np.array([group[row], first[row] + place * step[group[row]], height]))
    group, frequency, height = np.hstack(found)
    order = np.lexsort((-height, group))
    group = group[order].astype(int)
    rank = np.arange(len(group)) - np.searchsorted(group, group)
    best, kept = np.full((2, len(low), count), np.nan), rank < count
    best[:, group[kept], rank[kept]] = frequency[order[kept]], height[order[kept]]
    return best


def _local_maxima(power: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, places and heights of at least so many of the highest in each row."""
    tops, middle = np.zeros_like(power), power[:, 1:-1]
    np.multiply(middle, (middle > power[:, :-2]) & (middle >= power[:, 2:]), out=tops[:, 1:-1])
    # At least so many tops reach this height, and it takes no sorting of them all.
    least = np.sort(tops.reshape(len(tops), -1, 256).max(1))[:, -count, None]
    row, column = np.divmod(np.flatnonzero(tops >= np.maximum(least, 1e-12)), power.shape[1])
    before, top, after = (power[row, column + k].astype(float) for k in (-1, 0, 1))
    shift = (after - before) / (2 * (2 * top - before - after))
    return row, column + shift, top + shift * (after - before) / 4
