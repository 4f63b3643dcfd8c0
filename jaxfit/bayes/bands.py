"""Quantiles of a posterior's curves, and of new points about them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import ndtri

from jaxfit.batch.arrays import offsets_of
from jaxfit.batch.curves import Curves
from jaxfit.batch.evaluate import per_point
from jaxfit.bayes.density import NOISE
from jaxfit.inference.noise import tail_of
from jaxfit.options import check_choice

if TYPE_CHECKING:
    from jaxfit.bayes.posterior import Posterior

_BLOCK = 2**21  # values of the model at a time


def tails(level: float) -> list[float]:
    tail = tail_of(level)
    return [tail, 1 - tail]


def band(posterior: "Posterior", x: Any, level: float, kind: str, sigma: Any) -> tuple[Any, Any]:
    check_choice("kind", kind, ("confidence", "prediction"))
    if kind == "confidence" and sigma is not None:
        raise ValueError('sigma has no meaning without kind="prediction".')
    if kind == "prediction" and sigma is None:
        sigma = _typical_sigma(posterior)
    low, high = curve_quantiles(posterior, x, tails(level), sigma)
    return low, high


def curve_quantiles(
    posterior: "Posterior", x: Any, shares: Sequence[float], sigma: Any = None
) -> list[Any]:
    """The quantiles at each x, over the draws. With ``sigma``, noise is added to each draw."""
    plain, own = posterior.plain, posterior.structure.own
    curves, single = (plain.job.curves, False) if x is None else plain.points_at(x)
    samples = {name: a.reshape(len(curves), a.shape[-1]) for name, a in posterior.samples.items()}
    count = samples[posterior.names[0]].shape[1]
    if sigma is not None:
        blank = curves.shaped(np.zeros(curves.offsets[-1]))
        sigma = Curves.read({"y": blank, "sigma": sigma}).flat()["sigma"]
        # Evenly spaced deviates, in a fixed order, add less Monte Carlo error than random ones.
        deviates = np.random.default_rng(0).permutation(ndtri((np.arange(count) + 0.5) / count))

    found = np.empty((len(shares), curves.offsets[-1]))
    block = offsets_of(curves.lengths)[:-1] * count // _BLOCK
    for rows in np.split(np.arange(len(curves)), np.flatnonzero(np.diff(block)) + 1):
        values = np.array([samples[name][rows].T.ravel() for name in posterior.names[:own]])
        drawn = per_point(plain.source, curves.take(np.tile(rows, count)), values)
        drawn, points = drawn.reshape(count, -1), curves.points_of(rows)
        if sigma is not None:
            noise = (
                samples[NOISE][rows] if NOISE in posterior.names[own:] else np.ones((len(rows), 1))
            )
            drawn += np.repeat(noise * deviates, curves.lengths[rows], axis=0).T * sigma[points]
        found[:, points] = np.quantile(drawn.T.copy(), shares, axis=1)
    shaped = map(curves.shaped, found)
    return [each[..., 0][()] if single else each for each in shaped]


def _typical_sigma(posterior: "Posterior") -> Any:
    """The root mean square of each curve's own."""
    curves = posterior.plain.job.curves
    if "sigma" not in curves.columns:
        return 1.0
    present = curves.present()
    squares = curves.total(np.where(present, curves.flat()["sigma"], 0.0) ** 2)
    return np.sqrt(squares / np.maximum(curves.total(present), 1)).reshape(*curves.shape, 1)
