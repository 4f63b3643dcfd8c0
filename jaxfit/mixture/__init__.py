"""The Bayesian outlier mixture of Hogg, Bovy & Lang 2010 (arXiv:1008.4686), for whole batches.

A call goes through these modules in turn:

- ``specification`` checks it, and tabulates each curve's bounds and priors;
- ``modes`` finds each curve's modes, and ``misfit`` decides how much noise it must be allowed;
- ``initialization`` turns those into starts, and gives the remaining parameters default priors;
- ``samplers`` draw from the ``density``, in the ``coordinates`` that make it nearly normal,
  with ``proposals`` to cross between modes;
- ``stages`` judges the chains, and has the curves that fail sampled again with more care;
- ``posterior`` holds the answer, and ``pictures`` draws it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from numpy.typing import ArrayLike
from numpyro.distributions import Distribution

from jaxfit.api.arguments import unlabel
from jaxfit.mixture.posterior import Posterior
from jaxfit.mixture.specification import REFUSALS, specify
from jaxfit.mixture.stages import sample
from jaxfit.options import Options, checks_keywords
from jaxfit.parameters import Prior
from jaxfit.status import warn_of_worst

__all__ = ["Posterior", "fit_mixture", "fit_mixture_quietly"]


@checks_keywords(REFUSALS)
def fit_mixture(
    model: Callable | str,
    x: Any,
    y: Any,
    sigma: ArrayLike | None = None,
    *,
    p0: Mapping[str, ArrayLike] | Sequence[ArrayLike] | float | None = None,
    bounds: Mapping[str, tuple[ArrayLike | None, ArrayLike | None]] | None = None,
    fixed: Mapping[str, ArrayLike] | None = None,
    tied: Mapping[str, str | Callable] | None = None,
    priors: Mapping[str, Distribution | Prior | tuple[ArrayLike, ArrayLike]] | None = None,
    where: ArrayLike | None = None,
    upper_limit: ArrayLike | None = None,
    lower_limit: ArrayLike | None = None,
    absolute_sigma: bool | None = None,
    scatter: bool | None = None,
    outliers: bool = True,
    method: Literal["auto", "hmc", "nuts", "svi"] = "auto",
    chains: int = 4,
    draws: int = 500,
    keep_samples: bool | None = None,
    starts: int | None = None,
    tol: float = Options.tol,
    max_iter: int = Options.max_iter,
    dtype: Literal["float64"] = "float64",
    seed: int = 0,
    progress: bool = False,
    dim: str | tuple[str, ...] | None = None,
) -> Posterior:
    """Sample the posterior of a model whose points may be outliers, for one curve or a batch.

    A point comes from the model, or with probability ``outlier_fraction`` from a Gaussian with mean
    ``outlier_mean`` and the variance ``exp(outlier_log_variance)`` added to its own.

    A batch has the shape ``...`` and N points in each curve. A value for each *point* broadcasts
    against ``y``, and a value for each *curve* is one number or is shaped ``(...)``.

    Parameters
    ----------
    model
        A ``jax.numpy`` function of ``(x, *parameters)``, one of ``jaxfit.models``, or a formula.
    x : for each point
        A tuple is several predictors, and reaches the model as a tuple.
    y : (N,), (..., N), or a list of 1-D arrays of different lengths
        In any form that ``fit`` takes. A point is left out where ``x``, ``y`` or ``sigma`` is NaN.
    sigma : for each point
        The standard deviation of ``y``. Without it, that is a parameter, ``noise``.
    p0 : for each curve
        Where the search for modes begins, by name or in the order of the model's signature.
    bounds : for each curve
        ``{name: (low, high)}``, with None or infinity for no bound. They truncate the priors.
    fixed : for each curve
        ``{name: value}``, for parameters that are not sampled.
    tied
        ``{name: formula}``, or a function that asks for other parameters by name. A tied parameter
        is worked out for every draw.
    priors : for each curve
        ``{name: prior}``: any continuous NumPyro distribution, whose batch shape may be that of the
        curves, or ``(low, high)`` for a flat one. The others are weak, and scaled to each curve's
        data. ``noise``, ``scatter`` and the outliers' parameters take priors, bounds and fixed
        values as the model's do.
    where : for each point
        False for the points to leave out.
    upper_limit, lower_limit : for each point
        True where ``y`` is a limit and not a measurement. Under each of the two components, such a
        point has the probability Φ(±(y − mean)/deviation).
    absolute_sigma
        False takes ``sigma`` as relative weights, with ``noise`` as a factor on it.
    scatter
        True adds a parameter, ``scatter``, whose square is added to each point's variance, as in
        ``fit``. False takes ``sigma`` at its word. By default the curves that need a scatter get
        one, so that a rough model's misfit is not taken for outliers, and it is zero for the rest.
    outliers
        False samples the plain Gaussian likelihood.
    method
        By default HMC, with more care for the curves that fail its diagnostics. NUTS is slower.
        ``"svi"`` is a fast Gaussian approximation.
    chains, draws
        The chains for each curve, and the draws from each chain.
    keep_samples
        Whether the result holds the draws. By default it does up to a gibibyte of them.
    starts, tol, max_iter
        As for ``fit``, in the least-squares fit that the search for modes begins with.
    dtype
        The sampler has no other precision.
    seed
        The same call with the same seed gives the same draws.
    progress
        Whether to show a progress bar for each pass over the curves.
    dim
        For an ``xarray.DataArray``, the dimension along which the points lie.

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
    posterior = fit_mixture_quietly(**locals())
    warn_of_worst(posterior.status, lambda index: posterior[index].explain())
    return posterior


def fit_mixture_quietly(
    model: Callable | str, x: Any, y: Any, sigma: Any = None, *, first: int = 0, **options: Any
) -> Posterior:
    """``fit_mixture`` without its warning, for callers that sample a catalog in parts.

    ``first`` is the number of curves in earlier parts, so that each has its own random numbers.
    """
    priors = options.pop("priors", None)
    x, y, sigma, options, coords = unlabel(model, x, y, sigma, options)
    specification = specify(model, x, y, sigma, options | {"priors": priors}, first)
    plain, samples = sample(specification)
    specification = replace(specification, job=plain.request)  # one copy of the points is enough
    return Posterior(specification.variables, replace(plain, coords=coords), samples, specification)
