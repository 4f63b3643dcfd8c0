"""``periodogram``: the Lomb-Scargle power of one curve or a batch."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jaxfit.api.arguments import read_columns, unlabel
from jaxfit.api.constraints import plain_value
from jaxfit.batch.periodogram import LEAST_POINTS, MOST_FREQUENCIES, Series, powers
from jaxfit.data.curves import Curves, Form, read_curves
from jaxfit.data.units import X
from jaxfit.models.series import fourier
from jaxfit.options import Options, check_positive, checks_keywords
from jaxfit.status import Status, count_statuses, warn_of_worst
lazy from jaxfit.plot import plot_periodograms

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_POWERS = 2**30  # of a whole batch: 4 GiB

_CAUSES = {
    Status.BAD_DATA: "has an infinite value, or a sigma of zero or less",
    Status.TOO_FEW_POINTS: f"has fewer than {LEAST_POINTS} usable points",
    Status.UNDETERMINED: "has the same y, or the same time, at every point",
}


@dataclass(frozen=True, eq=False, repr=False)
class Periodogram:
    """The power of one curve or a batch. ``periodogram[index]`` is that of some of the curves."""

    frequency: np.ndarray
    """``(F,)``: in cycles for each unit of t, rising in even steps."""
    power: np.ndarray
    """``(..., F)``, in float32: the share of the weighted variance that a sinusoid explains."""
    status: np.ndarray
    """``(...)``: the codes of ``Status``. A curve that is not ``CONVERGED`` has NaN for power."""

    @property
    def period(self) -> np.ndarray:
        """``(F,)``: one over each frequency."""
        return 1 / self.frequency

    @property
    def ok(self) -> np.ndarray:
        """``(...)``: whether the curve has a periodogram."""
        return self.status == Status.CONVERGED

    @property
    def best_period(self) -> np.ndarray:
        """``(...)``: that of the highest power. It may be an alias, or half of the true period."""
        return np.where(self.ok, self.period[self.power.argmax(-1)], np.nan)[()]

    @checks_keywords()
    def plot(
        self, *, curves: Any = None, ax: "Axes | None" = None, limit: int = 12, columns: int = 4
    ) -> "Figure":
        """A Matplotlib figure of the power against the period: one curve, or a gallery.

        Parameters
        ----------
        curves
            An index into the batch, to choose the curves and keep their numbers as labels.
        ax
            Axes to draw a single curve on. By default a figure is made.
        limit, columns
            The most curves that a gallery shows, and how many go in a row.
        """
        options = {"curves": curves, "ax": ax, "limit": limit, "columns": columns}
        return plot_periodograms(self.frequency, self.power, **options)

    def __getitem__(self, index: Any) -> "Periodogram":
        along = index if isinstance(index, tuple) else (index,)
        return replace(self, status=self.status[index], power=self.power[*along, :])

    def __repr__(self) -> str:
        counts = ", ".join(f"{n:,} {name}" for name, n in count_statuses(self.status).items())
        found = counts if np.ndim(self.status) or not self.ok else f"peak at {self.best_period:.7g}"
        return f"<Periodogram of shape {self.power.shape}: {found}>"


@checks_keywords()
def periodogram(
    t: Any,
    y: Any,
    sigma: ArrayLike | None = None,
    *,
    periods: tuple[Any, Any],
    oversample: float = 5,
    where: ArrayLike | None = None,
    dim: str | None = None,
) -> Periodogram:
    """The floating-mean Lomb-Scargle periodogram of one curve or of each of a batch.

    The power is 1 − χ²/χ²₀, for the best mean and sinusoid at each frequency against the best
    constant: astropy's "standard" normalisation. It is within 0.0001 of the exact value. To find
    each curve's period, fit ``models.fourier`` with bounds on it.

    Parameters
    ----------
    t, y, sigma, where, dim
        As ``fit`` takes them, with ``t`` for ``x``.
    periods
        ``(low, high)``, in the unit of ``t``, or as durations if it has a unit.
    oversample
        How many frequencies fall within the width of a peak. The step is at most
        1/(oversample · span), for the longest span of any curve.

    Returns
    -------
    Periodogram
        With ``frequency`` and ``power``. A curve that has none gets NaN and a ``status`` that says
        why, and the call gives one ``FitWarning``.

    Examples
    --------
    >>> t = np.random.default_rng(0).uniform(0, 100, 40)
    >>> found = periodogram(t, np.sin(2 * np.pi * t / 3.7), periods=(1, 10))
    >>> print(found.best_period.round(1), found.power.shape == found.frequency.shape)
    3.7 True
    """
    check_positive("oversample", oversample)
    curves = _read(t, y, sigma, {"where": where, "dim": dim})
    low, high = _read_periods(periods, curves.form)
    series, status = Series.read(curves)
    count = _count_frequencies(series, 1 / low - 1 / high, oversample)
    frequency, step = np.linspace(1 / high, 1 / low, count, retstep=True)
    power = powers(series, 1 / high, float(step), count).reshape(*curves.shape, count)
    status = status.reshape(curves.shape)
    warn_of_worst(status, lambda index: _CAUSES[status[index]])
    return Periodogram(frequency, power, status[()])


def _read(t: Any, y: Any, sigma: Any, options: dict[str, Any]) -> Curves:
    if isinstance(t, tuple):
        t = list(t)  # its curves or its points, and not several predictors
    t, y, sigma, options, _ = unlabel(fourier(1), t, y, sigma, options)
    columns, form = read_columns(fourier(1), t, y, sigma, Options.read(options), False)
    if form.complex or isinstance(columns["x"], tuple):
        raise TypeError("A periodogram needs one real y, and one time, for each point.")
    return read_curves(columns, form)


def _read_periods(periods: Any, form: Form) -> tuple[float, float]:
    pair = hasattr(periods, "__len__") and len(periods) == 2 and not isinstance(periods, str)
    if pair and all(np.ndim(each) == 0 and each is not None for each in periods):
        low, high = (float(plain_value("periods", each, X, form)[0]) for each in periods)
        if 0 < low < high < np.inf:
            return low, high
    raise ValueError(f"periods must be two numbers (low, high) with 0 < low < high: not {periods}.")


def _count_frequencies(series: Series, bandwidth: float, oversample: float) -> int:
    span, curves = series.span.max(initial=0), len(series.lengths)
    count = max(np.ceil(bandwidth * span * oversample), 1) + 1
    if count > MOST_FREQUENCIES or count * curves > MOST_POWERS:
        raise ValueError(
            f"This needs {count:,.0f} frequencies for each of {curves:,} curves, as curve "
            f"{series.span.argmax()} spans {span:.6g}. The limits are {MOST_FREQUENCIES:,} for a "
            f"curve and {MOST_POWERS:,} in all. Check that the periods are in the unit of t, raise "
            "the shortest, or take fewer curves at a time. A fit of models.fourier with bounds on "
            "its period searches any number of curves."
        )
    return int(count)
