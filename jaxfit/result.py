"""What a fit returns."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from jaxfit.inference.fits import Fits, bounds_of, is_bounded, totals_to_remember
from jaxfit.models.base import Model
from jaxfit.options import checks_keywords
from jaxfit.status import count_statuses
lazy from jaxfit.inference.bands import band
lazy from jaxfit.inference.compare import compare_fits
lazy from jaxfit.inference.derive import covariance_with_ties, read_quantities, with_quantities
lazy from jaxfit.inference.diagnostics import Diagnostics
lazy from jaxfit.inference.intervals import interval
lazy from jaxfit.inference.inverse import invert
lazy from jaxfit.inference.likelihood import information_criterion, p_flat
lazy from jaxfit.inference.screening import hit_columns
lazy from jaxfit.inference.summary import summary
lazy from jaxfit.inference.tables import columns_of, to_xarray, with_keys
lazy from jaxfit.plot import Style, plot_fits

if TYPE_CHECKING:
    import pandas
    import pyarrow
    import xarray
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from jaxfit.inference.compare import Comparison
    from jaxfit.inference.inverse import Inverse


class FitResult:
    """The fits of one curve or a batch, as NumPy arrays in the batch's shape and order.

    Below, ``...`` is that shape. For a single curve it is empty, and the values are scalars.
    ``result[index]`` is the result for some of the curves, so ``result[result.ok]`` holds the
    converged fits. Values for each point have the form that y had: an array, or a ``Ragged``.
    """

    def __init__(self, fits: Fits) -> None:
        self._fits = fits

    @property
    def model(self) -> Model:
        """The model that was fitted."""
        return self._fits.model

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the batch: that of y, less its points."""
        return self._fits.shape

    @property
    def keys(self) -> "pyarrow.Table | None":
        """From ``fit_table``, the ``by`` columns with a row for each curve. Otherwise None."""
        return self._fits.keys

    @property
    def names(self) -> tuple[str, ...]:
        """The parameters in the order of ``cov``: the model's, then any ``scatter`` or ``noise``.

        Fixed and tied ones are included, and derived quantities are not.
        """
        return self._fits.names

    @property
    def params(self) -> dict[str, np.ndarray]:
        """``{name: (...)}``: the estimates, then any derived quantities. NaN if there is no fit."""
        return self._fits.params

    @property
    def stderr(self) -> dict[str, np.ndarray]:
        """``{name: (...)}``: standard errors. Zero if fixed, and infinite if undetermined.

        For a parameter on a bound it is the error that there would be without the bound, and so
        are those of the others. They can be several times those of a fit that fixes it there, which
        is what many programs publish. ``interval`` respects the bound.
        """
        return self._fits.stderr

    @cached_property
    def cov(self) -> np.ndarray:
        """``(..., P, P)``: the covariance of the parameters, in the order of ``names``."""
        covariance = self._fits.covariance
        if self.model.ties:
            covariance = covariance_with_ties(self._fits)
        return covariance.transpose(2, 0, 1).reshape(*self.shape, *covariance.shape[:2])

    @property
    def at_bound(self) -> dict[str, np.ndarray]:
        """``{name: (...)}``: whether the parameter ended on a bound."""
        return self._fits.at_bound

    @property
    def status(self) -> np.ndarray:
        """``(...)``: how each fit ended, as the codes of ``Status``."""
        return self._fits.status

    @property
    def ok(self) -> np.ndarray:
        """``(...)``: whether the status is ``CONVERGED``."""
        return self._fits.ok

    @property
    def chi2(self) -> np.ndarray:
        """``(...)``: Σ (residual/sigma)², or for a ``family`` the deviance.

        A limit adds its own cost, and a prior adds nothing.
        """
        return self._fits.chi2

    @property
    def dof(self) -> np.ndarray:
        """``(...)``: the points less the free parameters. In a global fit, the group's."""
        return self._fits.dof

    @property
    def n_points(self) -> np.ndarray:
        """``(...)``: the points in the final fit, limits included."""
        return self._fits.n_points

    @property
    def n_clipped(self) -> np.ndarray:
        """``(...)``: the points that clipping removed."""
        return self._fits.n_clipped

    @property
    def iterations(self) -> np.ndarray:
        """``(...)``: the solver's steps, from the start that gave the answer."""
        return self._fits.iterations

    @property
    def x_min(self) -> np.ndarray:
        """``(...)``: the lowest x in the final fit."""
        return self._fits.x_min

    @property
    def x_max(self) -> np.ndarray:
        """``(...)``: the highest x in the final fit."""
        return self._fits.x_max

    @property
    def used(self) -> Any:
        """For each point, whether it entered the final fit."""
        return self._fits.request.curves.shaped(self._fits.used_points)

    @property
    def residuals(self) -> Any:
        """For each point, y minus the fitted mean."""
        return self._fits.residuals

    @cached_property
    def p_flat(self) -> np.ndarray:
        """``(...)``: the p-value of the fit against a constant."""
        return self._fits.shaped(p_flat(self._fits))

    @cached_property
    def aic(self) -> np.ndarray:
        """``(...)``: Akaike's criterion, as statsmodels counts it. NaN for a robust ``loss``."""
        return self._fits.shaped(information_criterion(self._fits, "aic"))

    @cached_property
    def bic(self) -> np.ndarray:
        """``(...)``: the Bayesian information criterion, likewise."""
        return self._fits.shaped(information_criterion(self._fits, "bic"))

    @property
    def period_rival(self) -> np.ndarray:
        """``(...)``: after a search for the period, the next best one. NaN if there is none."""
        return self._of_search("period_rival")

    @property
    def rival_delta_chi2(self) -> np.ndarray:
        """``(...)``: how much worse that fits, in units of the residual variance, or else zero."""
        return self._of_search("rival_delta_chi2")

    @property
    def false_alarm(self) -> np.ndarray:
        """``(...)``: the probability that a search of pure noise finds as good a period."""
        return self._of_search("false_alarm")

    def predict(self, x: Any, offset: ArrayLike | None = None) -> Any:
        """The fitted curves at ``x``, shaped ``(..., M)``. A GLM gives its mean.

        Parameters
        ----------
        x : (M,) or (..., M)
            In any form that the fit takes. For ``fit_linear`` it is a design matrix.
        offset : broadcasts against x
            For a GLM, what is added to the linear predictor.
        """
        return self._fits.predict(x, offset)

    def invert(
        self,
        y: Any,
        *,
        which: Literal["first", "last"] | None = None,
        kind: Literal["confidence", "prediction"] = "confidence",
        sigma: ArrayLike | None = None,
        replicates: int = 1,
    ) -> "Inverse":
        """``(x, stderr)``: where each fitted curve has the value ``y``, within its tested range.

        Parameters
        ----------
        y : a number, (M,) or (..., M)
            The values, such as the readings of unknowns on a standard curve.
        which
            The crossing to give if a curve takes the value more than once. By default it is NaN.
        kind
            ``"confidence"`` takes y as exact. ``"prediction"`` adds the noise of a reading.
        sigma : broadcasts against y
            That noise. By default it is typical of the curve's fitted points.
        replicates
            The number of readings that each y is the mean of.

        Examples
        --------
        >>> import jaxfit
        >>> standards = jaxfit.fit(jaxfit.models.line, [0, 1, 2, 3], [1.1, 2.9, 4.9, 7.1])
        >>> print(standards.invert([4, 9]).x.round(6))
        [1.5 nan]
        """
        return invert(self._fits, y, which, kind, sigma, replicates)

    def hits(self, fdr: float = 0.05, min_effect: float | None = None) -> "pandas.DataFrame":
        """Which curves respond: a table of keys, ``effect``, ``p_flat``, ``q_flat`` and ``call``.

        ``effect`` is the fitted change from the lowest x to the highest, and ``q_flat`` is
        ``p_flat`` after Benjamini and Hochberg's correction over all of these curves. ``call`` is
        ``up``, ``down``, ``flat`` or ``unclear``.

        Parameters
        ----------
        fdr
            The share of the curves that are called up or down which may be false discoveries.
        min_effect
            The least size of effect that is called, in the unit of y.
        """
        table = with_keys(hit_columns(self._fits, fdr, min_effect), self.keys, self._fits.coords)
        return table.to_pandas(integer_object_nulls=True)

    def derive(self, /, *names: str, **functions: Callable | str) -> "FitResult":
        """The result with further entries in ``params`` and ``stderr``.

        Parameters
        ----------
        *names
            The model's own quantities, such as ``"t_peak"``, ``"ic50"`` or ``"ec90"``.
        **functions
            ``jax.numpy`` functions that ask by argument name for parameters, ``x_min``, ``x_max``
            or other quantities.

        Examples
        --------
        >>> import jaxfit
        >>> result = jaxfit.fit(jaxfit.models.line, [0, 1, 2], [-4.1, -1.8, -0.1])
        >>> result = result.derive(root=lambda intercept, slope: -intercept / slope)
        >>> print(result.params["root"].round(6))
        2.0
        """
        return FitResult(with_quantities(self._fits, read_quantities(self._fits, names, functions)))

    def band(
        self,
        x: Any = None,
        level: float = 0.95,
        kind: Literal["confidence", "prediction"] = "confidence",
        *,
        sigma: ArrayLike | None = None,
        trials: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> tuple[Any, Any]:
        """The limits ``(low, high)`` at each ``x``, shaped as ``predict(x)`` is.

        Parameters
        ----------
        x, offset
            As for ``predict``. By default, the fitted points.
        level
            The probability that the band holds at any one x.
        kind
            ``"confidence"`` for the true curve, or ``"prediction"`` for a new point.
        sigma, trials : broadcast against x
            Those of the new points. By default they are typical of the curve's fitted points.
        """
        return band(self._fits, x, level, kind, sigma, trials, offset)

    def interval(
        self,
        level: float = 0.95,
        method: Literal["wald", "profile", "bootstrap"] | None = None,
        *,
        samples: int | None = None,
        seed: int | None = None,
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Confidence intervals ``{name: (low, high)}`` for every entry of ``params``.

        Parameters
        ----------
        level
            The probability that an interval holds the true value.
        method
            ``"wald"`` takes the standard errors. ``"profile"`` follows the likelihood, and is
            open-ended where the data give no limit. ``"bootstrap"`` refits simulated data. By
            default it is the profile, which for an unbounded linear fit is Wald's interval. A
            result that cannot be refitted, as one without its points, gives Wald's and warns.
        samples, seed
            The bootstrap's number of data sets (999), and its seed (that of the fit).
        """
        return interval(self._fits, level, method, samples, seed)

    def diagnostics(self) -> "Diagnostics":
        """Tests of each fit and of each point's influence, by attribute, by key or as a table."""
        return Diagnostics(self._fits)

    def summary(self, level: float = 0.95) -> str:
        """One curve's coefficients and tests, or a batch's statuses and typical values, as text.

        Parameters
        ----------
        level
            That of the intervals.
        """
        return summary(self._fits, level)

    @checks_keywords()
    def plot(
        self,
        *,
        curves: Any = None,
        ax: "Axes | None" = None,
        limit: int = 12,
        columns: int = 4,
        band: Literal["confidence", "prediction"] | bool | None = "confidence",
        level: float = 0.95,
        residuals: bool | None = None,
        xscale: Literal["linear", "log"] | None = None,
        fold: bool | float | None = None,
        invert_y: bool = False,
        xlabel: str | None = None,
        ylabel: str | None = None,
    ) -> "Figure":
        """A Matplotlib figure: one curve with its band and residuals, or a gallery of a batch.

        A limit is an arrow. Further predictors that have a few values, as a filter has, are told
        apart by colour. After a period search, the folded curve has its periodogram beside it.

        Parameters
        ----------
        curves
            An index into the batch, to choose the curves and keep their numbers as labels.
        ax
            Axes to draw a single curve on, without its residuals. By default a figure is made.
        limit, columns
            The most curves that a gallery shows, and how many go in a row.
        band, level
            The kind of band, or None for none, and the probability that it holds.
        residuals
            Whether to draw them below each curve. By default they are, unless there is an ``ax``.
        xscale
            By default it is logarithmic for a dilution series, and otherwise linear.
        fold
            True to fold on the parameter ``period``, or a period to fold on. By default a curve is
            folded after a period search, or if it spans many cycles of a built-in model.
        invert_y
            Whether y increases downwards, as magnitudes do.
        xlabel, ylabel
            The names of the axes.
        """
        below = ax is None if residuals is None else residuals
        style = Style(band, level, below, xscale, fold, invert_y, xlabel, ylabel)
        return plot_fits(self._fits, style, curves=curves, ax=ax, limit=limit, columns=columns)

    def to_arrow(self) -> "pyarrow.Table":
        """A table with a row per curve: its keys, ``NAME`` and ``NAME_err``, then statistics."""
        return with_keys(columns_of(self._fits), self.keys, self._fits.coords)

    def to_pandas(self) -> "pandas.DataFrame":
        """``to_arrow``, as a DataFrame."""
        return self.to_arrow().to_pandas(integer_object_nulls=True)

    def to_xarray(self) -> "xarray.Dataset":
        """The same columns, on the coordinates of the DataArray that was fitted."""
        return to_xarray(self._fits)

    def with_keys(self, keys: "pyarrow.Table | None") -> "FitResult":
        """The result with other ``keys``, which lead its tables and label its pictures.

        Parameters
        ----------
        keys
            A row for each curve, or None for no keys.
        """
        return FitResult(replace(self._fits, keys=keys))

    def without_data(self) -> "FitResult":
        """The result without its points, so without what needs them: plots, diagnostics, refits."""
        fits = self._fits
        remembered = self._flat("p_flat", "aic", "bic")
        if is_bounded(fits):
            remembered["bounds"] = bounds_of(fits)
        return FitResult(
            replace(fits, snapshot=None, kept=None, remembered={**fits.remembered, **remembered})
        )

    @classmethod
    def concatenate(cls, parts: Sequence["FitResult"]) -> "FitResult":
        """One flat result from several.

        Parameters
        ----------
        parts
            Fits of the same model with the same options.
        """
        return cls(Fits.concatenate([part._fits for part in parts]))

    def __len__(self) -> int:
        return len(self._fits)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> "FitResult":
        if isinstance(index, str):
            raise IndexError(f"An index chooses curves. For a parameter, use params[{index!r}].")
        return FitResult(self._divisible[index])

    def __repr__(self) -> str:
        if self.shape:
            parts = [f"{count:,} {name}" for name, count in count_statuses(self.status).items()]
            return f"<FitResult of {self.model.name}, shape {self.shape}: {', '.join(parts)}>"
        parts = [
            f"{name}={value:.6g}±{self.stderr[name]:.2g}" for name, value in self.params.items()
        ]
        status = self._fits.status.name.lower()
        return f"<FitResult of {self.model.name}, {status}: {', '.join(parts)}>"

    @cached_property
    def _divisible(self) -> Fits:
        """A curve of a global fit keeps its group's statistics when parted from the others."""
        fits = self._fits
        if fits.groups is None:
            return fits
        totals = totals_to_remember(fits) | self._flat("aic", "bic")
        return replace(fits, remembered={**fits.remembered, **totals})

    def _of_search(self, name: str) -> np.ndarray:
        if name not in self._fits.remembered:
            raise AttributeError(
                f"{name} comes from a search: fit models.fourier with bounds on its period, and no "
                "start for it."
            )
        return self._fits.shaped(self._fits.remembered[name])

    def _flat(self, *names: str) -> dict[str, np.ndarray]:
        return {name: getattr(self, name).reshape(-1) for name in names}


def compare(a: FitResult, b: FitResult) -> "Comparison":
    """Compare two fits of the same data, curve by curve.

    Parameters
    ----------
    a, b
        Results with the same points and noise model, in either order. The test takes the one with
        fewer parameters to be a special case of the other; AIC and BIC do not need that.

    Returns
    -------
    Comparison
        AIC and BIC, and an F test where the noise was estimated or else a likelihood-ratio test.
        If either is a global fit, each curve has its group's numbers. A curve that either fit
        failed on, or of which they kept different points, has NaN.

    Examples
    --------
    >>> import jaxfit
    >>> x, y = [0, 1, 2, 3, 4, 5], [0.1, 0.9, 4.2, 8.8, 16.1, 25.0]
    >>> line, bent = (jaxfit.fit(jaxfit.models.polynomial(n), x, y) for n in (1, 2))
    >>> comparison = compare(line, bent)
    >>> print(comparison.test, comparison.p_value < 0.001, comparison.delta_aic < 0)
    F True True
    """
    for result in a, b:
        if not isinstance(result, FitResult):
            raise TypeError(f"compare takes two results of a fit, not a {type(result).__name__}.")
    return compare_fits(a._fits, b._fits)
