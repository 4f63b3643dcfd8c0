"""Tests for a pattern in the residuals, for many curves at once."""

import numpy as np
from scipy import special

from jaxfit.batch.arrays import offsets_of

NAMES = "p_runs", "p_normal", "p_equal_variance", "durbin_watson", "skew", "kurtosis"


def patterns(residual: np.ndarray, fitted: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A row for each of NAMES. The curves lie end to end, each in the order of its x."""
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
