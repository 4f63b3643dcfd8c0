"""Which of a periodogram's peaks is the period, once all of the harmonics are fitted.

1. The Lomb-Scargle periodograms of a group's bands are added, and the highest peaks taken.
2. The series is fitted at each peak and at twice its period, and the frequency is polished.
3. The best few are fitted again with a robust loss, and with the leader's misfit added to the
   errors. Each period is doubled if the odd harmonics that this allows are significant.
4. The best is the winner. It is in doubt if a rival fits nearly as well, or noise could have.

Each band has its own coefficients and its own unknown scale of noise. With N points in a band, a
series is scored by an information criterion,

    score = Σ over the bands of (N − 1)·ln(cost) + penalty·(coefficients that the data determine),

whose differences, while they are small, are those of χ² in units of the residual variance. Nothing
here depends on another group, nor on the fit's noise model beyond its sigma.
"""

from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
lazy from scipy import special

from jaxfit.batch.periodogram import Bands, highest_peaks, map_series
from jaxfit.data.arrays import spans
from jaxfit.solver.periodogram import Refit, Refitted

_FALSE_ALARM = 1e-3  # the probability above which a period may be that of noise
_CLOSE = 10.0  # the lead within which a rival is close, for independent residuals
SAME_PEAK = 0.3  # cycles over the whole span, by which two periods must differ to be rivals
_POSSIBLE, _LIKELY, _SURE = 3e-3, 1e-3, 1e-5  # p-values of odd harmonics, for doubling a period
_ECLIPSING = 1  # the skewness beyond which a curve is mostly flat, with a few deep points
_TREND_CYCLES = 20  # over the whole span, up to which a variation far below the bounds is a trend
_TREND_GAIN = 0.75  # the share of the winner's gain over a constant, that makes one a rival
_LEAK = 4  # times what the sampling carries over from another period, below which one is its alias

_WITHIN, _ABOVE, _BELOW = 32, 14, 2  # peaks, by where their frequency is against the bounds
_LEAST_HEIGHT = 0.25  # of a peak that is refitted, against the highest within the bounds
_FINALISTS = 7
_MOST_HARMONICS = 12  # more would add nothing to a search
_PENALTY = 3  # between Akaike's and Schwarz's
_ODD_VARIANCE = 0.4  # of the odd harmonics at a doubled period, against that of the even ones
_LONGEST_STEP = 0.2  # of the polishing, in cycles over the whole span
_ROBUST_ROUNDS = 4


class Doubt(IntEnum):
    """Why a period that was searched for is not ok."""

    NONE = 0
    RIVAL = 1
    OUTSIDE = 2  # the rival is beyond the bounds
    NOISE = 3
    EDGE = 4  # it is on a bound
    STRAYED = 5  # the fit left the peak that the search found
    NO_RANGE = 6
    TOO_WIDE = 7


class Found(NamedTuple):
    """What a search found, for each curve or each group."""

    period: np.ndarray
    period_rival: np.ndarray
    rival_delta_chi2: np.ndarray
    false_alarm: np.ndarray
    doubt: np.ndarray


class Form(NamedTuple):
    """The harmonics of a series at a peak's period, or at a multiple of it."""

    precision: np.ndarray  # of each one's prior, for a y of variance 1
    multiple: int

    @classmethod
    def of(cls, harmonics: int, multiple: int = 1) -> "Form":
        """Amplitudes are expected to fall as 1/k, as those of a sawtooth do."""
        k = np.arange(1, harmonics + 1)
        odd = np.where(k % multiple, _ODD_VARIANCE, 1)
        return cls(np.ceil(k / multiple) ** 2 / odd, multiple)


class Trials(NamedTuple):
    """Series fitted at K peaks of each group."""

    peak: np.ndarray  # (groups, K): its frequency, or NaN where there is none
    score: np.ndarray  # (groups, K)
    cost: np.ndarray  # (curves, K)
    freedom: np.ndarray  # (curves, K)

    def or_better(self, other: "Trials", bands: Bands) -> "Trials":
        better = other.score < self.score
        masks = better, better, better[bands.group], better[bands.group]
        return Trials(*map(np.where, masks, other, self, strict=False))

    def at(self, columns: np.ndarray, bands: Bands) -> "Trials":
        indices = columns, columns, columns[bands.group], columns[bands.group]
        return Trials(*map(_at, self, indices, strict=False))


class Overlap(NamedTuple):
    """``(groups, 1)``: how many residuals count as one, because they are nearly simultaneous."""

    in_band: np.ndarray
    in_all: np.ndarray

    @property
    def close(self) -> np.ndarray:
        """The lead in score within which a rival is close."""
        return _CLOSE * self.in_all


class Periods(NamedTuple):
    """``(groups, K)``: the periods among which the winner is chosen."""

    frequency: np.ndarray
    score: np.ndarray  # infinite for one that is out of the running
    doubled: np.ndarray  # whether odd harmonics show it to be twice its peak's
    gain: np.ndarray  # in score, by those
    above: np.ndarray  # whether its peak's frequency is above the bounds
    unsure: np.ndarray  # whether it is unclear if it should be doubled
    too_long: np.ndarray  # whether it should be, but for the bounds


def choose_periods(bands: Bands, harmonics: int, low: np.ndarray, high: np.ndarray) -> Found:
    """Each group's period, for frequencies from ``low`` to ``high``."""
    harmonics = min(harmonics, _MOST_HARMONICS)
    finalists, limits = _finalists(bands, harmonics, low, high)
    mean_weight = bands.series.total(bands.series.weight) / bands.series.lengths
    closer = bands.weighted(finalists.cost[:, 0] / bands.dof[:, 0] / mean_weight).uncut()

    # The fuller series, at twice the period, has the plain one's harmonics and those between.
    form = Form.of(harmonics)
    plain = fuller = _polished(closer, form, finalists.peak, limits, 3, _ROBUST_ROUNDS)
    if harmonics > 1:
        form = Form.of(2 * harmonics, 2)
        fuller = _polished(closer, form, plain.peak, limits, 2, _ROBUST_ROUNDS)
    leader = _at(fuller.peak, np.minimum(plain.score, fuller.score).argmin(1))
    overlap = _overlap(closer, _refit(closer, form, leader, _ROBUST_ROUNDS), leader, harmonics)

    low, high = bounds = np.array([low, high])[..., None]
    periods = _periods(closer, harmonics, plain, fuller, overlap, bounds)
    won = _winner(closer, harmonics, plain, periods, overlap.close)
    rival, lead, doubt = _rival(closer, plain, periods, won, overlap.close, low)
    both = np.hstack([_at(periods.frequency, won), _at(plain.peak, won)])
    alarm = _false_alarm(bands, harmonics, both, (high - low) * min(harmonics, 2), overlap)
    dof, exists = bands.total(bands.dof), np.isfinite(_at(periods.score, won))
    found = Found(
        period=np.where(exists, 1 / both[:, :1], np.nan),
        period_rival=np.where(exists & np.isfinite(lead), 1 / rival, np.nan),
        rival_delta_chi2=np.where(exists, dof * np.expm1(np.maximum(lead, 0) / dof), np.nan),
        false_alarm=np.where(exists, alarm, np.nan),
        doubt=np.where(alarm > _FALSE_ALARM, Doubt.NOISE, doubt) * exists,
    )
    return Found(*(each[:, 0] for each in found))


def _finalists(
    bands: Bands, harmonics: int, low: np.ndarray, high: np.ndarray
) -> tuple[Trials, np.ndarray]:
    """The peaks that fit best, followed by the best below the bounds, and the limits of each.

    A period within the bounds may show only at its half, so the scan goes on to twice ``high``.
    """
    ranges = [
        (low, high, _WITHIN),
        (np.maximum(high, 2 * low), 2 * high * (harmonics > 1), _ABOVE),
        (0.25 / bands.span, np.minimum(low, high - low), _BELOW),
    ]
    peak, height = np.concatenate([highest_peaks(bands, *each) for each in ranges], -1)
    limits = np.repeat([each[:2] for each in ranges], [each[2] for each in ranges], 0)
    limits = limits.transpose(1, 2, 0)
    tall = (height >= _LEAST_HEIGHT * height[:, :1]) | (np.arange(peak.shape[1]) <= _FINALISTS)
    peak = np.clip(np.where(tall, peak, np.nan), *limits)
    best = _polished(bands, Form.of(harmonics), peak, limits, 2)
    if harmonics > 1:
        best = best.or_better(_polished(bands, Form.of(harmonics, 2), peak, limits, 2), bands)
    order = np.argsort(best.score[:, :-_BELOW], kind="stable")[:, :_FINALISTS]
    order = np.column_stack([order, _WITHIN + _ABOVE + best.score[:, -_BELOW:].argmin(1)])
    return best.at(order, bands), np.array([_at(side, order) for side in limits])


def _periods(
    bands: Bands,
    harmonics: int,
    plain: Trials,
    fuller: Trials,
    overlap: Overlap,
    bounds: np.ndarray,
) -> Periods:
    """The period that each finalist stands for: its peak's, or twice that."""
    p_odd = _p_of_further_terms(bands, plain, fuller, overlap)
    wanted = _needs_doubling(bands, harmonics, plain, fuller, p_odd)
    can_double, above = fuller.peak >= 2 * bounds[0], plain.peak > bounds[1]
    doubled = wanted & can_double
    frequency = np.where(doubled, fuller.peak / 2, plain.peak / (1 + above))
    # A peak above the bounds serves only doubled. With no sign of odd harmonics it must be clearly
    # the best, since even sampling gives every period such an alias.
    handicap = 2 * overlap.close * above
    score = np.where(doubled, np.fmin(plain.score, fuller.score), plain.score + handicap)
    score[:, _FINALISTS:] = np.inf
    score[_repeats(frequency, score, overlap.close, bands.span)] = np.inf
    gain = bands.total(bands.dof * np.log(plain.cost / fuller.cost))
    unsure = np.where(doubled, p_odd > _SURE, (p_odd < _POSSIBLE) & can_double) & ~above
    return Periods(frequency, score, doubled, gain, above, unsure, wanted & ~can_double)


def _winner(
    bands: Bands, harmonics: int, plain: Trials, periods: Periods, close: np.ndarray
) -> np.ndarray:
    """Its column. Among close rivals, the χ² that the user will see has an equal say."""
    score, best = periods.score, periods.score.argmin(1)
    near = (score < _at(score, best) + close) & ~periods.doubled
    jointly = np.where(near, score + _score_as_given(bands, harmonics, plain.peak), np.inf)
    return np.where(_at(periods.doubled, best)[:, 0], best, jointly.argmin(1))


def _rival(
    bands: Bands,
    plain: Trials,
    periods: Periods,
    won: np.ndarray,
    close: np.ndarray,
    low: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """``(groups, 1)``: its frequency, the winner's lead in score over it, and any doubt."""
    winner = Periods._make(_at(each, won) for each in periods)
    lead = periods.score - winner.score
    apart = np.abs(periods.frequency - winner.frequency) * bands.span[:, None] > SAME_PEAK
    handicapped = periods.above & ~periods.doubled & (lead >= close)
    lead = np.where(apart & ~handicapped, lead, np.inf)
    rival, lead = _at(periods.frequency, lead.argmin(1)), lead.min(1, keepdims=True)
    doubt = np.where(lead < close, Doubt.RIVAL, Doubt.NONE)

    # Its own half or double can be the rival, and so can a slower variation. The last has priority.
    own, slow = plain.at(won, bands), plain.at(np.full_like(won, _FINALISTS), bands)
    aliased = (slow.score < winner.score - close) & _is_alias(bands, own, slow)
    half_is_next = winner.doubled & ~winner.above & (winner.gain < lead) & (lead >= close)
    other = winner.frequency * np.where(winner.doubled, 2, 0.5)
    cases: list[tuple] = [
        (half_is_next, other, winner.gain, Doubt.NONE),
        (winner.unsure, other, winner.gain * winner.doubled, Doubt.RIVAL),
        (winner.too_long, other, 0, Doubt.OUTSIDE),
        (aliased | _is_trend(bands, own, slow, low), slow.peak, 0, Doubt.OUTSIDE),
    ]
    for holds, *instead in cases:
        pairs = zip(instead, (rival, lead, doubt), strict=True)
        rival, lead, doubt = (np.where(holds, *pair) for pair in pairs)
    return rival, lead, doubt


def _at(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Some columns of each row."""
    return np.take_along_axis(values, columns.reshape(len(values), -1), 1)


def _refit(bands: Bands, form: Form, peak: np.ndarray, rounds: int = 1) -> Refitted:
    """The series at ``(groups, K)`` peaks, for each band, with flat residuals if K is 1."""
    series, count = bands.series, peak.shape[1]
    each = 8 if series.lengths.max() <= 2**14 else 1  # frequencies at a time
    frequency = np.pad(peak / form.multiple, ((0, 0), (0, -count % each)), constant_values=np.nan)
    frequency = frequency[bands.group].reshape(len(bands.group), -1, each)
    rows, part = np.nonzero(~np.isnan(frequency).all(-1))
    precision = np.broadcast_to(form.precision, (len(rows), len(form.precision)))
    inputs = frequency[rows, part], precision, np.full(len(rows), rounds)
    found, residuals = np.full((4, *frequency.shape), np.nan), np.zeros(len(series.t))
    kernel = Refit(len(form.precision), each)
    for at, refitted in map_series(lambda _: kernel, series, rows, *inputs):
        found[:, rows[at], part[at]] = refitted[:-1]
        if count == 1:
            lengths = series.lengths[rows[at]]
            filled = np.arange(refitted.residuals.shape[1]) < lengths[:, None]
            residuals[spans(series.offsets[rows[at]], lengths)] = refitted.residuals[filled]
    cost, freedom, slope, curvature = found.reshape(4, len(bands.group), -1)[..., :count]
    return Refitted(cost, freedom, slope, curvature, residuals)


def _polished(
    bands: Bands, form: Form, peak: np.ndarray, limits: np.ndarray, tries: int, rounds: int = 1
) -> Trials:
    """The best of a few Gauss-Newton steps in frequency, with the coefficients projected out."""
    unfitted = np.full((len(bands.group), peak.shape[1]), np.nan)
    best = Trials(peak, np.full(peak.shape, np.inf), unfitted, unfitted)
    longest = _LONGEST_STEP / bands.span[:, None]
    for _ in range(tries):
        fit = _refit(bands, form, peak, rounds)
        score = bands.total(bands.dof * np.log(fit.cost) + _PENALTY * fit.freedom)
        best = best.or_better(Trials(peak, score, fit.cost, fit.freedom), bands)
        unit = bands.dof / fit.cost
        step = form.multiple * bands.total(unit * fit.slope) / bands.total(unit * fit.curvature)
        onward = peak + np.clip(np.nan_to_num(step), -longest, longest)
        peak = np.clip(np.where(peak == best.peak, onward, (peak + best.peak) / 2), *limits)
    return best


def _score_as_given(bands: Bands, harmonics: int, peak: np.ndarray) -> np.ndarray:
    """The score by the given errors alone, and with one scale of noise for all bands."""
    series = bands.series
    weight = 1 / (bands.errors + series.each(bands.typical) / 100)  # which float32 can bear
    scale = series.total(series.weight) / series.total(weight)
    given = replace(bands, series=replace(series, weight=weight * series.each(scale)))
    chi2 = bands.total(_refit(given, Form.of(harmonics), peak).cost / scale[:, None])
    return np.nan_to_num(bands.total(bands.dof) * np.log(chi2), nan=1e300)


def _overlap(bands: Bands, fit: Refitted, frequency: np.ndarray, harmonics: int) -> Overlap:
    """Kish's design effect, for the points that fall in one short stretch of one cycle.

    A star's misfit is the same in bands that were observed together, and in a run of exposures.
    """
    series = bands.series
    curve = series.each(np.arange(len(series.lengths)))
    group, start = bands.group[curve], np.minimum.reduceat(series.origin, bands.firsts)
    time = series.t + series.each(series.origin - start[bands.group])
    stretch = np.floor(time * np.nan_to_num(frequency[group, 0]) * 4 * max(harmonics, 4))
    residuals = fit.residuals * series.each(np.sqrt(bands.dof / fit.cost)[:, 0])

    def effect(unit: np.ndarray) -> np.ndarray:
        order = np.lexsort((stretch, unit))
        begins = np.flatnonzero((np.diff([unit[order], stretch[order]], prepend=-1) != 0).any(0))
        together = np.bincount(group[order[begins]], np.add.reduceat(residuals[order], begins) ** 2)
        return np.fmax(together / np.bincount(group, residuals**2), 1)[:, None]

    in_band = effect(curve)
    return Overlap(in_band, np.maximum(in_band, effect(group)))


def _p_of_further_terms(
    bands: Bands, plain: Trials, fuller: Trials, overlap: Overlap
) -> np.ndarray:
    """The p-value of the F test of a fuller series against one that it contains.

    Overlap within a band inflates F. That between bands only takes away degrees of freedom.
    """
    unit = bands.dof / plain.cost
    added = bands.total(fuller.freedom - plain.freedom)
    left = bands.total(bands.dof - fuller.freedom)
    ratio = bands.total(unit * (plain.cost - fuller.cost)) / bands.total(unit * fuller.cost)
    statistic = np.maximum(ratio * left / added / overlap.in_band, 0)
    p = special.fdtrc(added * overlap.in_band / overlap.in_all, left / overlap.in_all, statistic)
    return np.nan_to_num(p, nan=1)


def _needs_doubling(
    bands: Bands, harmonics: int, plain: Trials, fuller: Trials, p_odd: np.ndarray
) -> np.ndarray:
    """Where odd harmonics are sure, or are likely and have something else to speak for them.

    That is an eclipsing shape, or a better fit with no more harmonics than were asked for.
    """
    held = np.array([fuller.peak] * 2)
    longer = _polished(bands, Form.of(harmonics, 2), fuller.peak, held, 1, _ROBUST_ROUNDS)
    plausible = (longer.score < plain.score) | (np.abs(bands.moment(3)) > _ECLIPSING)
    return p_odd < np.where(plausible, _LIKELY, _SURE)


def _repeats(
    frequency: np.ndarray, score: np.ndarray, close: np.ndarray, span: np.ndarray
) -> np.ndarray:
    """Which periods are a multiple of another that fits about as well, and so add nothing."""
    own, other = frequency[:, :, None], frequency[:, None]
    multiple = np.round(other / own)
    related = (multiple > 1) & (np.abs(other - multiple * own) * span[:, None, None] < SAME_PEAK)
    return (related & (score[:, None] < (score + close)[:, :, None])).any(-1)


def _is_trend(bands: Bands, own: Trials, slow: Trials, low: np.ndarray) -> np.ndarray:
    """Whether a trend explains nearly as much. The bounds rule out a period, but not that.

    Nightly sampling makes periods of about a day out of any slow event.
    """
    gain, its = (bands.total(bands.dof * np.log(bands.flat_cost / t.cost)) for t in (own, slow))
    is_slow = slow.peak < np.minimum(_TREND_CYCLES / bands.span[:, None], low / 10)
    return is_slow & (its > _TREND_GAIN * gain)


def _is_alias(bands: Bands, own: Trials, other: Trials) -> np.ndarray:
    """Whether the sampling alone carries about as much power from the other peak to this one.

    The share that it carries is the spectral window |Σ w·exp(2πi·f·t)|², at their beat frequencies.
    """
    series, window = bands.standard, np.zeros(len(bands.group))
    for beat in own.peak - other.peak, own.peak + other.peak:
        phase = 2 * np.pi * series.each(np.nan_to_num(beat)[bands.group, 0]) * series.t
        parts = (series.total(series.weight * part(phase)) for part in (np.cos, np.sin))
        window = np.maximum(window, np.hypot(*parts) ** 2)
    power, others = 1 - own.cost / bands.flat_cost, 1 - other.cost / bands.flat_cost
    return bands.total(bands.dof * (power - _LEAK * window[:, None] * others)) < 0


def _false_alarm(
    bands: Bands, harmonics: int, frequency: np.ndarray, bandwidth: np.ndarray, overlap: Overlap
) -> np.ndarray:
    """The probability that noise is fitted as well somewhere in a range, after Baluev (2008).

    If d terms explain a share z of ν degrees of freedom, the expected number of such peaks is

        τ = W · z^((d − 1)/2) · (1 − z)^((ν − d − 1)/2) · Γ(ν/2) / (Γ(d/2) · Γ((ν − d + 1)/2)),

    where W = bandwidth · √(4π · variance of t), times the harmonics' root mean square. A weak
    signal shows best in few harmonics, so 1, 2 and all are tried, and the least is multiplied by
    their number. Where a few points hold most of the variance, some period will fit those, so ν
    is divided by the root of the kurtosis over a Gaussian's, which simulations show to be enough.
    """
    series, orders = bands.standard, sorted({1, min(2, harmonics), harmonics})
    spread = series.total(series.weight * series.t**2) - series.total(series.weight * series.t) ** 2
    dof = bands.total(bands.dof)
    width = bandwidth * np.sqrt(4 * np.pi * bands.total(bands.dof * spread[:, None]) / dof)
    heavy = np.sqrt(np.maximum(bands.moment(4) / 3, 1))
    least, k = np.ones_like(dof), np.arange(1, harmonics + 1)
    forms = (Form(np.where(k <= order, k**2 / 10, 1e12), 1) for order in (0, *orders))
    flat, *costs = (_refit(bands, form, frequency, _ROBUST_ROUNDS).cost for form in forms)
    for order, cost in zip(orders, costs, strict=True):
        z = np.clip(1 - bands.total(bands.dof * cost / flat) / dof, 0, 1)
        d = bands.total(np.minimum(bands.dof, 2 * order)) * overlap.in_band / overlap.in_all
        rest = dof / overlap.in_all / heavy - d
        log_tau = special.xlogy((d - 1) / 2, z) + special.xlog1py((rest - 1) / 2, -z)
        log_tau += special.gammaln((d + rest) / 2) - special.gammaln([d / 2, (rest + 1) / 2]).sum(0)
        tau = width * np.sqrt(np.mean(k[:order] ** 2)) * np.exp(log_tau)
        p = -np.expm1(-tau) + special.betaincc(d / 2, rest / 2, z) * np.exp(-tau)
        least = np.fmin(least, np.fmin.reduce(p, 1, keepdims=True))
    return np.minimum(len(orders) * least, 1)
