"""The checking that turns a call of ``fit_mixture`` into a job for the engine and its priors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist

from jaxfit.batch.job import Job
from jaxfit.bayes.density import FRACTION, NOISE, OUTLIERS, Structure
from jaxfit.messages import unknown
from jaxfit.options import Options, check_choice, check_positive
from jaxfit.verbs.parameters import per_curve
from jaxfit.verbs.request import make_job

MOST_PARAMETERS = 40
_FEWEST_DRAWS = 20
_DOMAINS = {NOISE: (0, np.inf), FRACTION: (0, 1)}
_REFUSALS = {
    ("clip", "loss", "loss_scale"): "the mixture is what deals with outliers",
    ("family", "link", "trials", "offset"): "its noise is Gaussian",
    ("y_cov", "x_sigma", "xy_corr", "scatter"): "its errors are independent ones in y, given by "
    "sigma (absolute_sigma=False fits a factor on them)",
    ("shared", "groups"): "it samples each curve by itself",
}


class Sampling(NamedTuple):
    method: str
    chains: int
    draws: int
    keep_samples: bool | None

    def check(self) -> None:
        check_choice("method", self.method, ("auto", "hmc", "nuts", "svi"))
        for name, least in ("chains", 2), ("draws", _FEWEST_DRAWS):
            check_positive(name, value := getattr(self, name), Integral)
            if value < least:
                raise ValueError(f"The diagnostics need at least {least} {name}, not {value}.")


@dataclass(frozen=True)
class Request:
    """``fixed``, ``low`` and ``high`` are ``(parameters, curves)``, for the structure's names."""

    job: Job  # for least squares, within the priors' support
    structure: Structure
    priors: dict[str, dist.Distribution]
    fixed: np.ndarray
    low: np.ndarray  # infinite where there is no bound
    high: np.ndarray


def make_request(
    model: Any, x: Any, y: Any, sigma: Any, priors: Any, outliers: bool, keywords: dict[str, Any]
) -> Request:
    options = Options.read(keywords)
    _refuse_unsupported(options)
    absolute = sigma is not None and options.absolute_sigma is not False
    nuisance = (*(() if absolute else (NOISE,)), *(OUTLIERS if outliers else ()))
    fixed, bounds = dict(options.fixed or {}), dict(options.bounds or {})
    own_fixed, own_bounds = ({n: d.pop(n) for n in nuisance if n in d} for d in (fixed, bounds))
    job = make_job(model, x, y, sigma, replace(options, fixed=fixed, bounds=bounds))
    for name in set(nuisance) & set(job.names):
        raise ValueError(f"The name {name!r} is taken by the mixture: rename that parameter.")
    if len(job.setup.free) > MOST_PARAMETERS:
        raise ValueError(
            f"{len(job.setup.free)} free parameters are over the mixture's limit of "
            f"{MOST_PARAMETERS}."
        )

    names, own, shape = (*job.names, *nuisance), len(job.names), job.curves.shape
    free = (*job.setup.free, *(names.index(name) for name in nuisance if name not in own_fixed))
    priors = _read_priors(priors, names, free)
    values = np.vstack([job.start, per_curve("fixed", own_fixed, nuisance, shape)])
    low, high = (
        np.vstack([given, per_curve("bounds", _side(own_bounds, side), nuisance, shape)])
        for side, given in enumerate([job.low, job.high])
    )
    built_in = job.source.model
    logarithmic = [names.index(NOISE)] if NOISE in nuisance else []
    if built_in.limits:
        logarithmic += [i for i in built_in.indices(built_in.logarithmic) if not (low[i] < 0).any()]
    if FRACTION in nuisance and FRACTION not in {*priors, *own_bounds, *own_fixed}:
        high[names.index(FRACTION)] = 0.5  # outliers are the minority

    for index, name in enumerate(names):
        domain = _DOMAINS.get(name, (-np.inf, np.inf)) if index >= own else (-np.inf, np.inf)
        if (
            name in own_fixed
            and not ((domain[0] < values[index]) & (values[index] < domain[1])).all()
        ):
            raise ValueError(
                f"A fixed {name} must lie strictly between {domain[0]} and {domain[1]}."
            )
        if index in logarithmic and name not in priors:
            domain = 0, np.inf
        for least, most in domain, _support(priors.get(name)):
            low[index], high[index] = np.fmax(low[index], least), np.fmin(high[index], most)
        impossible = low[index] >= high[index] if name in priors else low[index] > high[index]
        if impossible.all() and impossible.size and (name in priors or index >= own):
            raise ValueError(f"The prior and the bounds on {name} leave it no value.")

    # Where neither the bounds nor a prior set a side, NaN leaves it to the model's own search.
    sides = [
        np.where(np.isinf(side) | (np.isnan(given) & _unnamed(job.names, priors)), given, side)
        for side, given in [(low[:own], job.low), (high[:own], job.high)]
    ]
    structure = Structure(names, own, free, tuple(sorted(set(logarithmic) & set(free))))
    return Request(replace(job, low=sides[0], high=sides[1]), structure, priors, values, low, high)


def _refuse_unsupported(options: Options) -> None:
    for names, reason in _REFUSALS.items():
        for name in names:
            value, default = getattr(options, name), getattr(Options, name)
            if value is not default and not (isinstance(value, str) and value == default):
                raise ValueError(f"fit_mixture does not take {name}: {reason}.")
    if options.dtype != "float64" and np.dtype(options.dtype) != np.float64:
        raise ValueError("fit_mixture does not take another dtype: it samples in float64.")
    if isinstance(options.seed, bool) or not isinstance(options.seed, Integral) or options.seed < 0:
        raise ValueError(f"seed must be a whole number from 0 up, not {options.seed!r}.")


def _read_priors(priors: Any, names: tuple[str, ...], free: tuple[int, ...]) -> dict[str, Any]:
    """Distributions whose numbers are float64 arrays, so that new ones need no compiling."""
    if not isinstance(priors, Mapping | None):
        raise TypeError("priors must be a dict by parameter: {name: numpyro distribution}.")
    checked = {}
    for name, prior in (priors or {}).items():
        if name not in names:
            raise unknown("parameter in priors:", name, names)
        if names.index(name) not in free:
            raise ValueError(f"{name} is fixed, so it cannot have a prior.")
        if isinstance(prior, tuple | list) and len(prior) == 2 and all(map(np.isscalar, prior)):
            if not -np.inf < prior[0] < prior[1] < np.inf:
                raise ValueError(f"A flat prior on {name} needs finite low < high, not {prior!r}.")
            prior = dist.Uniform(*prior, validate_args=False)
        if not isinstance(prior, dist.Distribution):
            raise TypeError(
                f"The prior on {name} must be a NumPyro distribution, such as "
                f"numpyro.distributions.Normal(0, 1), or a pair (low, high), not {prior!r}."
            )
        if prior.is_discrete or prior.shape():
            raise ValueError(
                f"The prior on {name} must be a continuous distribution of one number, the same "
                "for all curves. Bounds may differ from curve to curve."
            )
        checked[name] = jax.tree.map(lambda leaf: np.asarray(leaf, float), prior)
    return checked


def _support(prior: Any) -> tuple[float, float]:
    with jax.enable_x64(True):
        support = None if prior is None else prior.support
    low, high = getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)
    return float(low), float(high)


def _side(bounds: dict[str, Any], side: int) -> dict[str, Any]:
    for name, pair in bounds.items():
        if np.isscalar(pair) or pair is None or len(pair) != 2:
            raise ValueError(f"The bounds on {name} must be a pair (low, high), not {pair!r}.")
    return {name: pair[side] for name, pair in bounds.items()}


def _unnamed(names: tuple[str, ...], priors: dict) -> np.ndarray:
    return np.array([name not in priors for name in names])[:, None]
