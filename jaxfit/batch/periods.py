"""The search for a Fourier series' period, which gives the fit its start and judges its end."""

from dataclasses import replace

import numpy as np

from jaxfit._backend import devices
from jaxfit.batch.harmonics import SAME_PEAK, Doubt, Found, choose_periods
from jaxfit.batch.job import Job
from jaxfit.batch.map_curves import progress_bar
from jaxfit.batch.periodogram import (
    MOST_FREQUENCIES,
    OVERSAMPLE,
    Bands,
    Series,
    in_parallel,
    summed_power,
)
from jaxfit.data.arrays import group_sums, offsets_of
from jaxfit.data.curves import Curves
from jaxfit.models.series import harmonics_of
from jaxfit.noise.base import Noise
from jaxfit.solver.covariance import Solution
from jaxfit.status import Status

COLUMNS = "period_rival", "rival_delta_chi2", "false_alarm"
DOUBT = "period_doubt"  # the name under which a result keeps each curve's ``Doubt``


def is_searched(job: Job) -> bool:
    """Whether the job is a Fourier series whose period is free, and was given no start."""
    if not harmonics_of(job.source.model):
        return False
    index, p0 = job.names.index("period"), job.options.p0
    named = hasattr(p0, "keys") and "period" in p0.keys()  # type: ignore[union-attr]  # noqa: SIM118
    return index in job.parameters.free and not named and bool(np.isnan(job.start[index]).all())


def find_periods(job: Job) -> tuple[Job, Found]:
    """The job with a start for each period, and what else the search found."""
    index, count = job.names.index("period"), len(job.curves)
    low, high, harmonics = job.low[index], job.high[index], harmonics_of(job.source.model)
    ranged = (low > 0) & (low <= high) & (high < np.inf)
    if count and not ranged[0] and (low == low[0]).all() and (high == high[0]).all():
        raise ValueError(
            f"To search for a period, its bounds must be finite and above zero, not ({low[0]:g}, "
            f"{high[0]:g})."
        )
    found = Found._make(np.full((len(Found._fields), count), np.nan))
    found, labels = found._replace(doubt=np.where(ranged, Doubt.NONE, Doubt.NO_RANGE)), _labels(job)

    def work(rows: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            series = _series(job.noise, job.curves.take(rows))
            group = np.unique(labels[rows], return_inverse=True)[1]
            needed = 2 * OVERSAMPLE * series.span * (1 / low[rows] - 1 / high[rows])
            wide = group_sums(group, needed > MOST_FREQUENCIES) > 0
            found.doubt[rows[wide]] = Doubt.TOO_WIDE
            usable = np.flatnonzero((series.lengths > 0) & (needed > 0) & ranged[rows] & ~wide)
            searched, firsts, sizes = np.unique(group[usable], True, return_counts=True)
            if len(usable):
                bands = Bands.of(series.take(usable), sizes, _knows_errors(job))
                limits = (1 / side[rows[usable[firsts]]] for side in (high, low))
                theirs = choose_periods(bands, harmonics, *limits)
                members = np.isin(group, searched)
                for all_curves, own in zip(found, theirs, strict=True):
                    all_curves[rows[members]] = own[np.searchsorted(searched, group[members])]
        if advance:
            advance(len(rows))

    with progress_bar(job.options.progress, count) as advance:
        in_parallel(work, _parts(labels, job.curves.lengths))
    if count and (found.doubt == Doubt.TOO_WIDE).all():
        raise ValueError(
            f"Periods from {low[0]:g} to {high[0]:g} need more than the limit of "
            f"{MOST_FREQUENCIES:,} frequencies for these times. Check that the bounds are in the "
            "unit of x, or raise the lower one."
        )
    # A curve that was not searched still goes to the fit, whose status says what is wrong with it.
    start = np.array(job.start)
    start[index] = np.where(
        np.isnan(found.period), np.where(found.doubt, np.inf, high), found.period
    )
    return replace(job, start=start), found


def judged(job: Job, found: Found, solution: Solution) -> tuple[Solution, dict[str, np.ndarray]]:
    """The fit with doubtful periods ``UNDETERMINED``, and what its result keeps of the search."""
    index = job.names.index("period")
    place, span = job.parameters.free.index(index), solution.x_max - solution.x_min
    with np.errstate(all="ignore"):
        cycles = np.abs(1 / solution.params[place] - 1 / found.period) * span
    causes = {
        Doubt.NOISE: np.isnan(found.period) & (job.low[index] < job.high[index]),
        Doubt.EDGE: solution.at_bound[place] > 0,
        Doubt.STRAYED: cycles > 2 * SAME_PEAK,
    }
    doubt = np.where(found.doubt, found.doubt, np.select(list(causes.values()), list(causes)))
    status = np.where(doubt, np.maximum(solution.status, Status.UNDETERMINED), solution.status)
    kept = {name: getattr(found, name) for name in COLUMNS}
    return solution._replace(status=status), kept | {DOUBT: doubt.astype(np.int8)}


def searched_power(job: Job, row: int) -> tuple[np.ndarray, np.ndarray]:
    """The frequencies within a curve's bounds, and the power of its bands that the search saw."""
    index, labels = job.names.index("period"), _labels(job)
    series = _series(job.noise, job.curves.take(np.flatnonzero(labels == labels[row])))
    series = series.take(np.flatnonzero(series.lengths))
    with np.errstate(all="ignore"):
        low, high = 1 / job.high[index, row], 1 / job.low[index, row]
        needed = (high - low) * series.span.max(initial=0) * OVERSAMPLE
    if not 0 < needed <= MOST_FREQUENCIES or not low > 0:
        return np.empty(0), np.empty(0)
    bands, size = Bands.of(series, np.array([len(series.lengths)]), _knows_errors(job)), 2**14
    frequency, step = np.linspace(low, high, size * int(needed // size + 1), retstep=True)
    first = frequency[::size]
    with devices.jax_settings(True):
        power = summed_power(
            bands, np.zeros(len(first), int), first, np.full_like(first, step), size
        )
    return frequency, power.ravel()


def _labels(job: Job) -> np.ndarray:
    """Equal for the curves that have one period."""
    shared = job.names.index("period") in job.parameters.shared
    return job.groups if shared and job.groups is not None else np.arange(len(job.curves))


def _knows_errors(job: Job) -> bool:
    noise = job.noise
    return noise.absolute and noise.setting == "sigma" and noise.rough_sigma(job.curves) is not None


def _series(noise: Noise, curves: Curves) -> Series:
    """The measurements, in the units of the mean, and without any that are only limits."""
    given = curves.flat()
    columns = {"x": given["x"], "y": given["y"] / noise.exposure(given)}
    columns["where"] = curves.present() & noise.measured(given)
    if (sigma := noise.rough_sigma(curves)) is not None:
        columns["sigma"] = sigma
    return Series.read(Curves(columns, (len(curves),), curves.offsets))[0]


def _parts(labels: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """The curves' numbers in runs of whole groups, each enough for a worker to be efficient."""
    order = np.argsort(labels, kind="stable")
    firsts = np.unique(labels[order], return_index=True)[1]
    before = offsets_of(lengths[order] + 1)
    most = 2**20 if devices.machine().accelerated else 2**14  # points
    each = min(most, -(-before[-1] // devices.cores()) or 1)
    begins = firsts[np.unique(before[firsts] // each, return_index=True)[1]]
    return np.split(order, begins[1:]) if len(order) else []
