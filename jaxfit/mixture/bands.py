"""Quantiles of a posterior's curves, and of new points about them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import ndtri

from jaxfit.batch.map_curves import per_point
from jaxfit.batch.source import Source
from jaxfit.data.curves import Curves
from jaxfit.inference.bands import check_band, noise_setting
from jaxfit.inference.refits import in_blocks
from jaxfit.inference.residuals import positions, tail_of
from jaxfit.mixture.density import NOISE, SCATTER

if TYPE_CHECKING:
    from jaxfit.mixture.posterior import Posterior

_BLOCK = 2**21  # values of the model at a time


def tails(level: float) -> list[float]:
    tail = tail_of(level)
    return [tail, 1 - tail]


def drawn_curves(source: Source, curves: Curves, values: np.ndarray) -> np.ndarray:
    """The model as ``(draws, points)``, for ``(parameters, curves, draws)`` values."""
    size, count, draws = values.shape
    copies = curves.take(np.tile(np.arange(count), draws))
    return per_point(source, copies, values.mT.reshape(size, -1)).reshape(draws, -1)


def curve_quantiles(
    posterior: "Posterior",
    x: Any,
    shares: Sequence[float],
    kind: str = "confidence",
    sigma: Any = None,
) -> list[Any]:
    """The quantiles at each x, over the draws. For a prediction, noise is added to each draw."""
    plain, own = posterior.plain, posterior.structure.own
    check_band(plain, kind, sigma)
    curves, single = (positions(plain), False) if x is None else plain.points_at(x)
    samples = {name: a.reshape(len(curves), a.shape[-1]) for name, a in posterior.samples.items()}
    count = samples[posterior.names[0]].shape[1]
    if kind == "prediction":
        if sigma is None and SCATTER in posterior.names[own:] and not plain.job.noise.absolute:
            sigma = 0  # the scatter is all of the noise
        sigma = np.sqrt(noise_setting(plain, curves, x is None, sigma))
        # Evenly spaced deviates, in a fixed order, add less Monte Carlo error than random ones.
        deviates = np.random.default_rng(0).permutation(ndtri((np.arange(count) + 0.5) / count))

    found = np.empty((len(shares), curves.offsets[-1]))
    for rows in in_blocks(np.arange(len(curves)), curves.lengths * count, _BLOCK):
        values = np.array([samples[name][rows] for name in posterior.names[:own]])
        drawn = drawn_curves(plain.source, curves.take(rows), values)
        points = curves.points_of(rows)
        if kind == "prediction":
            noise = {
                name: samples[name][rows].T.repeat(curves.lengths[rows], axis=1)
                for name in {NOISE, SCATTER}.intersection(posterior.names[own:])
            }
            deviation = np.hypot(noise.get(NOISE, 1) * sigma[points], noise.get(SCATTER, 0))
            drawn += deviates[:, None] * deviation
        with np.errstate(invalid="ignore"):  # a point that was left out may have an infinite sigma
            found[:, points] = np.quantile(drawn.T.copy(), shares, axis=1)
    shaped = map(curves.shaped, found)
    return [each[..., 0][()] if single else each for each in shaped]
