"""``fit_mixture``: a model function and one curve or a batch, with a posterior for each."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from jaxfit.api.arguments import unlabel
from jaxfit.mixture.posterior import Posterior
from jaxfit.mixture.request import Sampling, make_request
from jaxfit.mixture.sampling import sample
from jaxfit.status import warn_of_worst


def fit_mixture(
    model: Callable,
    x: Any,
    y: Any,
    sigma: Any = None,
    *,
    priors: Mapping[str, Any] | None = None,
    scatter: bool | None = None,
    outliers: bool = True,
    method: str | None = "auto",
    chains: int = 4,
    draws: int = 500,
    keep_samples: bool | None = None,
    seed: int = 0,
    **options: Any,
) -> Posterior:
    """Sample the posterior of a model whose points may be outliers, for one curve or a batch.

    A point comes from the model, or with probability ``outlier_fraction`` from a Gaussian with mean
    ``outlier_mean`` and the variance ``exp(outlier_log_variance)`` added to its own.

    Parameters
    ----------
    model, x, y, sigma
        As for ``fit``. Without ``sigma`` the standard deviation is a parameter, ``noise``. With
        ``absolute_sigma=False``, ``noise`` is a factor on ``sigma``.
    priors
        ``{name: numpyro distribution}``, or ``(low, high)`` for a flat one. The others are weak,
        and scaled to each curve's data.
    scatter
        True adds a parameter, ``scatter``, whose square is added to each point's variance, as in
        ``fit``. False takes ``sigma`` at its word. By default the curves that need a scatter get
        one, so that a rough model's misfit is not taken for outliers, and it is zero for the rest.
    outliers
        False samples the plain Gaussian likelihood.
    method : {"auto", "hmc", "nuts", "svi"}
        By default HMC, then NUTS for the curves that fail its diagnostics. ``"svi"`` is a fast
        Gaussian approximation.
    chains, draws
        The chains for each curve, and the draws from each chain.
    keep_samples
        Whether the result holds the draws. By default it does up to a gibibyte of them.
    seed
        The same call with the same seed gives the same draws.
    **options
        Of those of ``fit``: ``p0``, ``bounds``, ``fixed``, ``where``, ``absolute_sigma``,
        ``starts``, ``tol``, ``max_iter``, ``progress`` and ``dim``. See docs/mixture.md.

    Returns
    -------
    Posterior
        Arrays in the shape of the batch. ``ok`` is false for a curve that could not be sampled,
        whose chains did not mix, or whose outliers are a run of points that carries the signal.
        The call then gives one ``FitWarning``.

    Examples
    --------
    >>> def line(x, intercept, slope):
    ...     return intercept + slope * x
    >>> y = [1.1, 2.9, 5.0, 40.0, 9.1, 10.9, 13.0, 15.1]
    >>> posterior = fit_mixture(line, range(8), y, 0.1)
    >>> print(posterior.params["slope"].round(1), posterior.outlier_probability.round())
    2.0 [0. 0. 0. 1. 0. 0. 0. 0.]
    """
    options |= {"priors": priors, "scatter": scatter, "outliers": outliers, "seed": seed}
    options |= Sampling(method or "auto", chains, draws, keep_samples)._asdict()
    posterior = fit_mixture_quietly(model, x, y, sigma, **options)
    status = posterior.record.status.reshape(posterior.shape)
    warn_of_worst(status, lambda index: posterior[index].explain())
    return posterior


def fit_mixture_quietly(
    model: Callable,
    x: Any,
    y: Any,
    sigma: Any = None,
    *,
    priors: Mapping[str, Any] | None = None,
    outliers: bool = True,
    method: str | None = None,
    chains: int = 4,
    draws: int = 500,
    keep_samples: bool | None = None,
    first: int = 0,
    **options: Any,
) -> Posterior:
    """``fit_mixture`` without its warning, for callers that sample a catalog in parts.

    ``first`` is the number of curves in earlier parts, so that each has its own random numbers.
    """
    sampling = Sampling(method or "auto", chains, draws, keep_samples)
    sampling.check()
    x, y, sigma, options, coords = unlabel(model, x, y, sigma, options)
    request = make_request(model, x, y, sigma, priors, outliers, options)
    plain, found = sample(request, sampling, first)
    plain = replace(plain, coords=coords)
    return Posterior(request.structure, plain, found.record, found.draws, found.outlier_probability)
