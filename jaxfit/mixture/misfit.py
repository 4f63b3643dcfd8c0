"""Decides how much of a curve's misfit is noise, before any of it is put down to outliers."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.batch.job import Job
from jaxfit.batch.map_curves import per_point
from jaxfit.inference.fits import Fits
from jaxfit.mixture.density import FRACTION, NOISE, SCATTER
from jaxfit.mixture.request import Request
from jaxfit.mixture.resolution import least_noise
from jaxfit.mixture.search import Allowance, Found, moments, search

_EVIDENCE = 2  # the gain in log likelihood that earns a curve a scatter: chance gives 2% as much
_ROUGH = 1 / 3  # the share of the signal by which a model may miss a run, and still follow it


def find_modes(
    request: Request, job: Job, plain: Fits, rows: np.ndarray
) -> tuple[Found, np.ndarray, np.ndarray]:
    """The modes of the curves numbered ``rows``, and their bounds with those on the noise settled.

    ``job`` holds just those curves, and ``plain`` is its fit.
    """
    own, low, high = request.structure.own, request.low[:, rows], request.high[:, rows]
    if NOISE in request.structure.roles:
        least = least_noise(job.curves, _residuals(job, plain.values))
        low[own] = np.where(least < high[own], np.fmax(low[own], least), low[own])
    find = partial(search, job, plain, log_prior=partial(_log_prior, request))
    allowance = _allowance(request, rows, low, high)
    found = find(allowance)
    if request.optional_scatter:
        without = find(allowance._replace(most_scatter=allowance.least_scatter))
        needed = (low[own] > 0) | (found.score - without.score > _EVIDENCE)
        found = found.where(needed, without, job.curves)
        high[own] = np.where(needed, high[own], 0)
    return found, low, high


def noise_to_keep(
    request: Request, job: Job, plain: Fits, rows: np.ndarray, run: np.ndarray
) -> np.ndarray:
    """Each curve's noise or scatter if the points of ``run`` are inliers.

    It is NaN where the model does not follow them even roughly.
    """
    curves, y = job.curves, job.curves.columns["y"]
    allowance = _allowance(request, rows, request.low[:, rows], request.high[:, rows])
    found = search(job, plain, allowance._replace(trusted=run), partial(_log_prior, request))
    mean, variance = moments(curves, 1 - found.outliers[0])
    misfit, signal = (
        curves.total(np.where(run, part**2, 0)) / curves.total(run)
        for part in (_residuals(job, found.values[0]), y - np.repeat(mean, curves.lengths))
    )
    noise = found.noise if NOISE in request.structure.roles else found.scatter
    return np.where(misfit < _ROUGH**2 * np.fmax(signal, variance), noise[0], np.nan)


def _allowance(request: Request, rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> Allowance:
    structure, zero = request.structure, np.zeros(len(rows))
    if structure.own not in structure.free:
        low = high = request.fixed[:, rows]
    least, most = structure.nuisance(low), structure.nuisance(high)
    scatter = least.get(SCATTER, zero), most.get(SCATTER, zero)
    return Allowance(FRACTION in least, least.get(NOISE, zero), *scatter)


def _residuals(job: Job, values: np.ndarray) -> np.ndarray:
    return job.curves.columns["y"] - per_point(job.source, job.curves, values)


def _log_prior(request: Request, values: np.ndarray) -> Any:
    """The log density of the user's priors at values of the model's parameters."""
    priors = {i: request.priors[n] for i, n in enumerate(request.job.names) if n in request.priors}
    with jax.enable_x64(True):
        return np.asarray(_sum_of_log_probs(priors, values)) if priors else 0


@jax.jit
def _sum_of_log_probs(priors: dict, values: jax.Array) -> Any:
    # A candidate can sit on the edge of the support, where the density is zero or infinite.
    terms = (prior.log_prob(values[index]) for index, prior in priors.items())
    return sum(jnp.nan_to_num(term, nan=-50, neginf=-50, posinf=0) for term in terms)
