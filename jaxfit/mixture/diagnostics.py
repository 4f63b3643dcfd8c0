"""What is kept of each parameter's draws: quantiles, and whether the chains mixed.

R-hat and the effective sample size are the split, rank-normalised ones of Vehtari, Gelman, Simpson,
Carpenter & Bürkner 2021 (arXiv:1903.08008).
"""

from typing import NamedTuple

import numpy as np
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy.special import ndtri

LEVELS = 0.5, 0.68, 0.9, 0.95, 0.99  # of the intervals that are kept without the draws
QUANTILES = np.array([0.5, *((1 + side * level) / 2 for level in LEVELS for side in (-1, 1))])


class Summary(NamedTuple):
    """Arrays that end in ``(curves,)``."""

    quantiles: np.ndarray
    stderr: np.ndarray
    r_hat: np.ndarray
    ess: np.ndarray


def summarize(draws: np.ndarray, correlated: bool) -> Summary:
    """For one parameter's ``(curves, chains, draws)``. Constant draws have no diagnostics."""
    flat = draws.reshape(len(draws), -1)
    ordered, size = np.sort(flat), flat.shape[1]
    below, share = np.divmod(QUANTILES * (size - 1), 1)
    lower, upper = (ordered[:, below.astype(int) + step] for step in (0, 1))
    with np.errstate(all="ignore"):
        quantiles = (lower + share * (upper - lower)).T
        centred = draws - quantiles[0, :, None, None]
        r_hat, ess = (
            _mixing(centred) if correlated else (gelman_rubin(centred.transpose(1, 2, 0)), size)
        )
        varies = ordered[:, -1] > ordered[:, 0]
        stderr = centred.std((1, 2), ddof=1)
    return Summary(
        quantiles, stderr, np.where(varies, r_hat, np.nan), np.where(varies, ess, np.nan)
    )


def _mixing(centred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    half, size = centred.shape[2] // 2, centred[0].size
    halves = np.concatenate([centred[..., :half], centred[..., -half:]], axis=1)
    bulk, tails = _normal_scores(halves), _normal_scores(abs(halves))
    # Antithetic chains can make the estimate any size or sign, so Stan caps it like this.
    ess = 1 / np.maximum(1 / effective_sample_size(bulk), 1 / (size * np.log10(size)))
    return np.maximum(gelman_rubin(bulk), gelman_rubin(tails)), ess


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    """Each draw replaced by the normal quantile of its rank, as ``(chains, draws, curves)``."""
    order = draws.reshape(len(draws), -1).argsort()
    size = order.shape[1]
    scores = np.empty(order.shape, np.float32)
    np.put_along_axis(scores, order, ndtri((np.arange(size) + 5 / 8) / (size + 1 / 4)), axis=1)
    return np.moveaxis(scores.reshape(draws.shape), 0, -1)
