"""The checking that turns a call of ``fit_mixture`` into a job for the engine and its priors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist

from jaxfit.api.constraints import per_curve, plain_value
from jaxfit.api.request import make_job
from jaxfit.batch.job import Job
from jaxfit.data.units import ONE, Y, split
from jaxfit.mixture.density import FRACTION, NOISE, OUTLIERS, SCATTER, Structure
from jaxfit.models.base import as_model
from jaxfit.noise import choose_noise
from jaxfit.options import Options, check_choice, check_positive
from jaxfit.status import unknown

MOST_PARAMETERS = 40
_FEWEST_DRAWS = 20
_MOST_LINEAR = 4  # solving for more at every step compiles too slowly
_ANYWHERE = -np.inf, np.inf
_DOMAINS = {NOISE: (0, np.inf), SCATTER: (0, np.inf), FRACTION: (0, 1)}
_REFUSALS = {
    ("clip", "loss", "loss_scale"): "the mixture is what deals with outliers",
    ("family", "link", "trials", "offset"): "its noise is Gaussian",
    ("y_cov", "x_sigma", "xy_corr"): "its errors are independent ones in y",
    ("tied", "upper_limit", "lower_limit"): "they are for fit",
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
    priors: dict[str, dist.Distribution]  # the user's, but for the flat ones
    flat: tuple[str, ...]
    positive: tuple[int, ...]  # the noise, and a built-in's concentrations and time scales
    fixed: np.ndarray
    low: np.ndarray  # infinite where there is no bound
    high: np.ndarray
    optional_scatter: bool  # whether it stays at zero for the curves that do not need it
    open_noise: bool  # whether there is a noise or a scatter, of which the user has said nothing


def make_request(
    model: Any, x: Any, y: Any, sigma: Any, priors: Any, outliers: bool, keywords: dict[str, Any]
) -> Request:
    known_options = [*Sampling._fields, "priors", "outliers", *Options.__dataclass_fields__]
    for name in keywords.keys() - set(known_options):
        raise TypeError(*unknown("option", name, known_options).args)
    options = Options.read(keywords)
    _refuse_unsupported(options)
    fixed, bounds = dict(options.fixed or {}), dict(options.bounds or {})
    model, given = as_model(model, options.p0), {*fixed, *bounds, *_read_mapping(priors)}
    absolute = choose_noise(options, sigma is not None).absolute and sigma is not None
    # Left to itself, a scatter goes with an absolute sigma, unless the model has taken its name.
    automatic = keywords.get("scatter") is None and absolute and SCATTER not in model.names
    optional = automatic and outliers and SCATTER not in given
    scatter = options.scatter or optional or (automatic and SCATTER in given)
    noise = (SCATTER,) if scatter else () if absolute else (NOISE,)
    nuisance = (*noise, *(OUTLIERS if outliers else ()))
    roles = nuisance if absolute else (NOISE, *nuisance[1:])
    own_fixed, own_bounds = ({n: d.pop(n) for n in nuisance if n in d} for d in (fixed, bounds))
    job = make_job(model, x, y, sigma, replace(options, fixed=fixed, bounds=bounds, scatter=False))
    for name in set(nuisance) & set(job.names):
        raise ValueError(f"The name {name!r} is taken by the mixture: rename that parameter.")
    if len(job.parameters.free) > MOST_PARAMETERS:
        raise ValueError(
            f"{len(job.parameters.free)} free parameters are over the mixture's limit of "
            f"{MOST_PARAMETERS}."
        )

    names, own = (*job.names, *nuisance), len(job.names)
    shapes, linear = _split_linear(job)
    free = (*shapes, *linear, *(names.index(name) for name in nuisance if name not in own_fixed))
    priors = _read_priors(priors, names, free)
    values = np.vstack([job.start, _own_values("fixed", own_fixed, nuisance, job)])
    for name in own_fixed:
        _check_fixed(name, values[names.index(name)], roles[nuisance.index(name)])
    low, high = (
        np.vstack([given, _own_values("bounds", _side(own_bounds, side), nuisance, job)])
        for side, given in enumerate([job.low, job.high])
    )

    known = job.source.model
    positive = [
        i for i in known.indices(known.logarithmic) if known.limits and not (low[i] < 0).any()
    ]
    positive += [own] if NOISE in roles else []
    if outliers and FRACTION not in {*priors, *own_bounds, *own_fixed}:
        high[names.index(FRACTION)] = 0.5  # outliers are the minority
    for index, name in enumerate(names):
        domain = _DOMAINS.get(name, _ANYWHERE) if index >= own else _ANYWHERE
        domain = (0, np.inf) if index in positive else domain
        for least, most in domain, _support(priors.get(name)):
            low[index], high[index] = np.fmax(low[index], least), np.fmin(high[index], most)
        empty = low[index] >= high[index] if name in priors else low[index] > high[index]
        if empty.size and empty.all() and (name in priors or index >= own):
            raise ValueError(f"The prior and the bounds on {name} leave it no value.")

    # A flat prior is only a pair of bounds, so it shares the program of the default priors.
    flat = tuple(name for name, prior in priors.items() if type(prior) is dist.Uniform)
    log_normal = tuple(i for i in positive if i in free and names[i] not in priors)
    structure = Structure(names, roles, free, tuple(map(free.index, linear)), log_normal)
    shaped = {name: prior for name, prior in priors.items() if name not in flat}
    job = _guided(job, priors, shaped, low, high)
    open_noise = bool({*noise} - given)
    return Request(
        job, structure, shaped, flat, tuple(positive), values, low, high, optional, open_noise
    )


def normal_like(prior: dist.Distribution) -> tuple[float, float] | None:
    """A prior's mean and standard deviation, if it has them."""
    try:
        with jax.enable_x64(True):
            mean, variance = float(prior.mean), float(prior.variance)
    except NotImplementedError:
        return None
    return (mean, variance**0.5) if 0 < variance < np.inf else None


def _guided(job: Job, priors: dict, shaped: dict, low: np.ndarray, high: np.ndarray) -> Job:
    """The job within the priors' support. A model with no guess starts at their means."""
    model, (start, lows, highs) = job.source.model, map(np.array, (job.start, job.low, job.high))
    for index, name in enumerate(job.names):
        if name in priors:
            lows[index] = np.where(np.isinf(low[index]), lows[index], low[index])
            highs[index] = np.where(np.isinf(high[index]), highs[index], high[index])
        if name in shaped and not model.guess and (normal := normal_like(shaped[name])):
            start[index, np.isnan(start[index])] = normal[0]
    return replace(job, start=start, low=lows, high=highs)


def _check_fixed(name: str, value: np.ndarray, role: str) -> None:
    least, most = _DOMAINS.get(role, _ANYWHERE)
    if role == SCATTER:
        if not ((least <= value) & (value < most)).all():
            raise ValueError("A fixed scatter must be finite, and not negative.")
    elif not ((least < value) & (value < most)).all():
        raise ValueError(f"A fixed {name} must lie strictly between {least} and {most}.")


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


def _split_linear(job: Job) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The free parameters that give the curve its shape, and a few that it is then linear in."""
    function = job.source.for_length(max(int(job.curves.lengths.max(initial=0)), 1))[0]
    linear: tuple[int, ...] = ()
    for index in job.parameters.free:
        linear += (index,) * function.is_linear((*linear, index), len(job.names))
    if len(linear) == len(job.parameters.free) or len(linear) > _MOST_LINEAR:
        linear = ()
    return tuple(index for index in job.parameters.free if index not in linear), linear


def _read_mapping(priors: Any) -> Mapping[str, Any]:
    if not isinstance(priors, Mapping | None):
        raise TypeError("priors must be a dict by parameter: {name: numpyro distribution}.")
    return priors or {}


def _read_priors(priors: Any, names: tuple[str, ...], free: tuple[int, ...]) -> dict[str, Any]:
    """Distributions whose numbers are float64 arrays, so that new ones need no compiling."""
    checked = {}
    for name, prior in _read_mapping(priors).items():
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
        if any(split(name, leaf)[1] is not None for leaf in jax.tree.leaves(prior)):
            raise ValueError(f"The prior on {name} takes plain numbers, in the units of x and y.")
        checked[name] = jax.tree.map(lambda leaf: np.asarray(leaf, float), prior)
    return checked


def _support(prior: Any) -> tuple[float, float]:
    with jax.enable_x64(True):
        support = None if prior is None else prior.support
    low, high = getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)
    return float(low), float(high)


def _own_values(option: str, values: dict[str, Any], names: tuple, job: Job) -> np.ndarray:
    """``per_curve`` for the mixture's own parameters, which may have labels and units too."""
    pure, plain = {FRACTION, OUTLIERS[-1], *[NOISE] * ("sigma" in job.curves.columns)}, {}
    for name, value in values.items():
        powers = ONE if name in pure else Y
        plain[name] = plain_value(f"{option} for {name}", value, powers, job.curves.form)[0]
    return per_curve(option, plain, names, job.curves.shape)


def _side(bounds: dict[str, Any], side: int) -> dict[str, Any]:
    for name, pair in bounds.items():
        if np.isscalar(pair) or pair is None or len(pair) != 2:
            raise ValueError(f"The bounds on {name} must be a pair (low, high), not {pair!r}.")
    return {name: pair[side] for name, pair in bounds.items()}
