"""Data sets drawn from a fit and its noise model."""

from dataclasses import replace

import numpy as np

from jaxfit.batch.curves import Curves
from jaxfit.batch.job import Job
from jaxfit.core.families import Binomial, Poisson
from jaxfit.fits import Fits
from jaxfit.inference.noise import covariance_of_used
from jaxfit.inference.traits import has_family, has_scatter, is_robust

_LARGEST_MEAN = 1e18  # NumPy draws counts as 64-bit integers


def simulate(
    fits: Fits, job: Job, count: int, random: np.random.Generator
) -> dict[str, np.ndarray]:
    """New columns for the curves of ``job``, shaped ``(count, all points)``."""
    curves = job.curves
    bare = {name: curves.columns[name] for name in curves.columns.keys() & {"x", "y", "offset"}}
    mean = np.where(curves.present(), fits.mean_at(replace(curves, columns=bare)), np.nan)
    mean = np.broadcast_to(mean, (count, len(mean)))
    if is_robust(fits):
        # A loss describes no distribution, so each residual keeps its size and takes a random sign.
        return {"y": mean + (curves.flat()["y"] - mean) * random.choice([-1.0, 1.0], mean.shape)}
    return (_from_family if has_family(fits) else _from_gaussian)(fits, curves, mean, random)


def _from_family(
    fits: Fits, curves: Curves, mean: np.ndarray, random: np.random.Generator
) -> dict[str, np.ndarray]:
    objective = fits.setup.objective
    dispersion = np.repeat(fits.solution.dispersion, curves.lengths)
    valid = (mean < _LARGEST_MEAN) & (dispersion < np.inf)
    mean = np.where(valid, np.clip(mean, *objective.domain), 0)
    y: np.ndarray
    if isinstance(objective, Poisson):
        y = random.poisson(mean)
    elif isinstance(objective, Binomial):
        trials = np.where(valid, curves.flat().get("trials", 1), 0)
        y = random.binomial(np.floor(trials).astype(np.int64), mean)
    else:
        shape = 1 / np.where(valid, np.maximum(dispersion, 1e-30), 1)
        y = random.gamma(shape, mean / shape)
    return {"y": np.where(valid, y, np.nan)}


def _from_gaussian(
    fits: Fits, curves: Curves, mean: np.ndarray, random: np.random.Generator
) -> dict[str, np.ndarray]:
    columns, size = curves.flat(), mean.shape
    unit = np.repeat(np.sqrt(fits.solution.dispersion), curves.lengths)
    noise, drawn = random.standard_normal(size), {}
    if "y_cov" in columns:
        factor = np.linalg.cholesky(covariance_of_used(curves, curves.present()))
        noise = (factor @ noise.T.reshape(*factor.shape[:2], -1)).reshape(size[::-1]).T
    if "x_sigma" in columns:
        across, correlation = random.standard_normal(size), columns.get("xy_corr", 0)
        drawn["x"] = columns["x"] + unit * columns["x_sigma"] * across
        noise = correlation * across + np.sqrt(1 - correlation**2) * noise
    noise *= unit * columns.get("sigma", 0 if has_scatter(fits) else 1)
    if has_scatter(fits):
        noise += np.repeat(np.sqrt(fits.values[-1]), curves.lengths) * random.standard_normal(size)
    return drawn | {"y": mean + noise}
