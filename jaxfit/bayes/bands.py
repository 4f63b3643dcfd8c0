"""Quantiles of a posterior's curves, and of new points about them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import ndtri

from jaxfit.batch.evaluate import per_point
from jaxfit.bayes.density import NOISE
from jaxfit.inference.bands import check_band
from jaxfit.inference.blocks import in_blocks
from jaxfit.inference.noise import tail_of
from jaxfit.inference.prediction import noise_setting
from jaxfit.inference.residuals import positions

if TYPE_CHECKING:
    from jaxfit.bayes.posterior import Posterior

_BLOCK = 2**21  # values of the model at a time


def tails(level: float) -> list[float]:
    tail = tail_of(level)
    return [tail, 1 - tail]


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
        sigma = np.sqrt(noise_setting(plain, curves, x is None, sigma))
        # Evenly spaced deviates, in a fixed order, add less Monte Carlo error than random ones.
        deviates = np.random.default_rng(0).permutation(ndtri((np.arange(count) + 0.5) / count))

    found = np.empty((len(shares), curves.offsets[-1]))
    for rows in in_blocks(np.arange(len(curves)), curves.lengths * count, _BLOCK):
        values = np.array([samples[name][rows].T.ravel() for name in posterior.names[:own]])
        drawn = per_point(plain.source, curves.take(np.tile(rows, count)), values)
        drawn, points = drawn.reshape(count, -1), curves.points_of(rows)
        if kind == "prediction":
            noise = (
                samples[NOISE][rows] if NOISE in posterior.names[own:] else np.ones((len(rows), 1))
            )
            drawn += np.repeat(noise * deviates, curves.lengths[rows], axis=0).T * sigma[points]
        with np.errstate(invalid="ignore"):  # a point that was left out may have an infinite sigma
            found[:, points] = np.quantile(drawn.T.copy(), shares, axis=1)
    shaped = map(curves.shaped, found)
    return [each[..., 0][()] if single else each for each in shaped]
