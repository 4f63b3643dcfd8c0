"""Checks of what a fit assumed: its noise, its shape, and that no one point decides it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np
from scipy import special

from jaxfit.data.arrays import offsets_of
from jaxfit.inference.fits import Fits, whole_group
from jaxfit.inference.likelihood import flat_cost
from jaxfit.inference.refits import blocks
from jaxfit.inference.residuals import FitsSample, leverages, misfits, pearson_residuals, positions
from jaxfit.inference.tables import Record
from jaxfit.inference.wald import t_test

_BLOCK = 2**19  # points worked on at a time

_PATTERNS = "p_runs", "p_normal", "p_equal_variance", "durbin_watson", "skew", "kurtosis"


class Diagnostics(Record):
    """Checks of a batch of fits, by attribute or by key. Each is worked out when it is first read.

    A number for each curve is in the batch's shape, and one for each point in the form of y.
    """

    per_curve = ("p_chi2", "r_squared", "r_squared_adj", *_PATTERNS)
    """The names of the numbers that each curve has one of."""
    _others = "t_values", "p_values", "standardized_residuals", "leverage", "cooks_distance"

    def __init__(self, fits: Fits) -> None:
        self._fits, self._curves = fits, fits.request.curves

    @property
    def p_runs(self) -> np.ndarray:
        """Small if the residuals' signs are not random along x."""
        return self._pattern("p_runs")

    @property
    def p_normal(self) -> np.ndarray:
        """Small if the residuals are not Gaussian."""
        return self._pattern("p_normal")

    @property
    def p_equal_variance(self) -> np.ndarray:
        """Small if their size follows the fitted value."""
        return self._pattern("p_equal_variance")

    @property
    def durbin_watson(self) -> np.ndarray:
        """Near 2 if neighbouring residuals are independent."""
        return self._pattern("durbin_watson")

    @property
    def skew(self) -> np.ndarray:
        """Of the residuals: 0 for a Gaussian."""
        return self._pattern("skew")

    @property
    def kurtosis(self) -> np.ndarray:
        """Of the residuals: 3 for a Gaussian."""
        return self._pattern("kurtosis")

    @cached_property
    def p_chi2(self) -> Any:
        """The chance of so large a chi2 if the model and sigma are right. NaN without a sigma."""
        return self._fits.shaped(p_chi2(self._fits))

    @cached_property
    def r_squared(self) -> Any:
        """The share of a constant's cost that the model removes."""
        fits, solution = self._fits, self._fits.solution
        with np.errstate(all="ignore"):
            found = fits.noise.r_squared(solution.data_cost, flat_cost(fits), solution.n_points)
        return fits.shaped(found)

    @cached_property
    def r_squared_adj(self) -> Any:
        """R² adjusted for the degrees of freedom, of which a group's curves each take a share."""
        fits, n = self._fits, self._fits.solution.n_points
        with np.errstate(all="ignore"):
            dof = n * (1 - self._coefficients / whole_group(fits, "n_points"))
            return 1 - (1 - self.r_squared) * fits.shaped(np.where(dof > 0, (n - 1) / dof, np.nan))

    @cached_property
    def t_values(self) -> dict[str, Any]:
        """Each estimate over its standard error."""
        return {name: self._fits.shaped(t) for name, (t, _) in self._t_tests.items()}

    @cached_property
    def p_values(self) -> dict[str, Any]:
        """For each estimate, the two-sided p-value against zero."""
        return {name: self._fits.shaped(p) for name, (_, p) in self._t_tests.items()}

    @property
    def leverage(self) -> Any:
        """For each point, the diagonal of the hat matrix: how far the fit follows it."""
        return self._curves.shaped(self._leverage)

    @property
    def standardized_residuals(self) -> Any:
        """For each point, its residual over the standard deviation of that residual."""
        return self._curves.shaped(self._standardized)

    @cached_property
    def cooks_distance(self) -> Any:
        """For each point, how far the parameters would move without it."""
        count = np.repeat(self._coefficients, self._curves.lengths)
        with np.errstate(all="ignore"):
            odds = self._leverage / (1 - self._leverage)
            return self._curves.shaped(self._standardized**2 * odds / count)

    def columns(self) -> dict[str, np.ndarray]:
        """The numbers that each curve has one of, flat, with ``NAME_t`` and ``NAME_p``."""
        found = super().columns()
        for name, (t, p) in self._t_tests.items():
            found |= {f"{name}_t": t, f"{name}_p": p}
        return found

    def _pattern(self, name: str) -> np.ndarray:
        return self._fits.shaped(self._patterns[_PATTERNS.index(name)])

    @cached_property
    def _t_tests(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return {name: t_test(self._fits, name) for name in self._fits.params}

    @cached_property
    def _coefficients(self) -> np.ndarray:
        """How many parameters of the mean were fitted, in each curve's group."""
        fits = self._fits
        count = whole_group(fits, "n_points") - fits.solution.dof
        for index in fits.parameters.free_in_noise:
            count = count - (1 if index in fits.parameters.shared else whole_group(fits, "curves"))
        return count

    @cached_property
    def _leverage(self) -> np.ndarray:
        return self._at_used_points(leverages)

    @cached_property
    def _standardized(self) -> np.ndarray:
        def scaled(part: Fits) -> np.ndarray:
            sample = FitsSample(part)
            unit = sample.each(np.sqrt(part.noise.dispersion(sample)))
            return pearson_residuals(part) / unit

        with np.errstate(all="ignore"):
            room = 1 - self._leverage
            # The fit goes through a point of leverage 1, which leaves only rounding to scale.
            room[room < 1e3 * np.finfo(self._fits.source.dtype).eps] = np.nan
            return self._at_used_points(scaled) / np.sqrt(room)

    def _at_used_points(self, function: Callable[[Fits], np.ndarray]) -> np.ndarray:
        found = np.full(self._curves.lengths.sum(), np.nan)
        for rows, part in blocks(self._fits, _BLOCK):
            found[self._curves.points_of(rows)] = np.where(part.used_points, function(part), np.nan)
        return found

    @cached_property
    def _patterns(self) -> np.ndarray:
        found = np.full((len(_PATTERNS), len(self._curves)), np.nan)
        for rows, part in blocks(self._fits, _BLOCK):
            curves = part.job.curves
            tested = part.used_points & part.noise.measured(curves.flat())
            order, counts = _in_order(part, tested), curves.total(tested).astype(int)
            residual, fitted = misfits(part)[order], part.mean_at(positions(part))[order]
            if (some := counts > 0).any():
                found[:, rows[some]] = patterns(residual.astype(float), fitted, counts[some])
        return np.where(self._fits.solution.dof > 0, found, np.nan)


def p_chi2(fits: Fits) -> np.ndarray:
    """Flat. NaN where chi2 tests nothing: the noise was fitted to it, or y is only 0 or 1."""
    dof = fits.solution.dof
    testable = (dof > 0) & fits.noise.chi2_is_testable(FitsSample(fits))
    return np.where(testable, special.chdtrc(dof, whole_group(fits, "chi2")), np.nan)


def _in_order(fits: Fits, chosen: np.ndarray) -> np.ndarray:
    """The chosen points' flat positions: by x within each curve, or as given for several x."""
    curves, used = fits.job.curves, np.flatnonzero(chosen)
    if fits.source.point != () or not fits.noise.pointwise:  # whitening follows the given order
        return used
    x = jax.tree.leaves(curves.flat()["x"])[0]
    if curves.dense:
        within = np.argsort(x.reshape(len(curves), -1), axis=1, kind="stable")
        order = (within + curves.offsets[:-1, None]).ravel()
        return order[chosen[order]]
    x, owner = x[used], np.repeat(np.arange(len(curves)), curves.lengths)[used]
    ordered = ((x[1:] >= x[:-1]) | (owner[1:] != owner[:-1])).all()
    return used if ordered else used[np.lexsort((x, owner))]


def patterns(residual: np.ndarray, fitted: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A row for each of _PATTERNS. The curves lie end to end, each in the order of its x."""
    firsts, n = offsets_of(counts)[:-1], counts.astype(float)

    def total(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, firsts, dtype=float)

    def centred(values: np.ndarray) -> np.ndarray:
        return values - np.repeat(total(values) / n, counts)

    def steps(values: np.ndarray) -> np.ndarray:
        change = np.diff(values, prepend=values[:1])
        change[firsts] = 0
        return change

    with np.errstate(all="ignore"):
        above, squares = residual >= 0, residual**2
        p_runs = _runs(1 + total(steps(above)), total(above), n)
        durbin_watson = total(steps(residual) ** 2) / total(squares)

        deviation = centred(residual)
        second = deviation**2
        variance = total(second) / n
        skew, kurtosis = total(second * deviation) / n / variance**1.5, total(second**2) / n
        kurtosis /= variance**2
        p_normal = np.exp(-(_skew_score(skew, n) ** 2 + _kurtosis_score(kurtosis, n) ** 2) / 2)

        # Koenker's form of the Breusch-Pagan test, against the fitted value.
        size, trend = centred(squares), centred(fitted - np.repeat(fitted[firsts], counts))
        explained = total(size * trend) ** 2 / (total(size**2) * total(trend**2))
        p_equal_variance = special.erfc(np.sqrt(n * explained / 2))
    p_normal[n < 8] = np.nan  # the transforms hold from 8 points on
    return np.stack([p_runs, p_normal, p_equal_variance, durbin_watson, skew, kurtosis])


def _runs(runs: np.ndarray, above: np.ndarray, n: np.ndarray) -> np.ndarray:
    """The Wald-Wolfowitz test, two-sided."""
    pairs = 2 * above * (n - above)
    variance = pairs * (pairs - n) / (n**2 * (n - 1))
    return special.erfc(np.abs(runs - pairs / n - 1) / np.sqrt(2 * variance))


def _skew_score(skew: np.ndarray, n: np.ndarray) -> np.ndarray:
    """D'Agostino's (1970) transform of a normal sample's skewness to a standard normal."""
    scaled = skew * np.sqrt((n + 1) * (n + 3) / (6 * (n - 2)))
    tails = 3 * (n**2 + 27 * n - 70) * (n + 1) * (n + 3) / ((n - 2) * (n + 5) * (n + 7) * (n + 9))
    w2 = np.sqrt(2 * (tails - 1)) - 1
    return np.arcsinh(scaled * np.sqrt((w2 - 1) / 2)) / np.sqrt(np.log(w2) / 2)


def _kurtosis_score(kurtosis: np.ndarray, n: np.ndarray) -> np.ndarray:
    """Anscombe and Glynn's (1983) transform of the kurtosis."""
    variance = 24 * n * (n - 2) * (n - 3) / ((n + 1) ** 2 * (n + 3) * (n + 5))
    scaled = (kurtosis - 3 * (n - 1) / (n + 1)) / np.sqrt(variance)
    lean = 6 * (n**2 - 5 * n + 2) / ((n + 7) * (n + 9))
    lean *= np.sqrt(6 * (n + 3) * (n + 5) / (n * (n - 2) * (n - 3)))
    a = 6 + 8 / lean * (2 / lean + np.sqrt(1 + 4 / lean**2))
    root = np.cbrt((1 - 2 / a) / (1 + scaled * np.sqrt(2 / (a - 4))))
    return (1 - 2 / (9 * a) - root) / np.sqrt(2 / (9 * a))
