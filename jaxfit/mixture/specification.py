"""Checks a call of ``fit_mixture``, and tabulates what it says of each curve's parameters.

A normal, log-normal or flat prior becomes numbers, as a default prior is, so it needs no program of
its own and guides least squares as it does in ``fit``. Any other distribution goes to the sampler
as it is, with an axis of curves added to its arrays.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from numbers import Integral
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.distributions import Distribution, ExpandedDistribution

from jaxfit.api.constraints import per_curve, plain_value
from jaxfit.api.request import make_job
from jaxfit.batch.job import Job
from jaxfit.data.units import ONE, Y, split
from jaxfit.mixture.density import FRACTION, LOG_VARIANCE, NOISE, OUTLIERS, SCATTER, Variables
from jaxfit.models.base import as_model
from jaxfit.noise import choose_noise
from jaxfit.noise.censored import LIMITS, Censored
from jaxfit.options import Options, check_choice, check_positive
from jaxfit.parameters import Prior
from jaxfit.status import unknown

MOST_PARAMETERS = 40
FLAT = 1e4  # a normal this many times wider than its bounds is flat between them
REFUSALS = {
    name: f"fit_mixture does not take {name}: {reason}."
    for reason, names in {
        "the mixture is what deals with outliers": ("clip", "loss", "loss_scale"),
        "its noise is Gaussian": ("family", "link", "trials", "offset"),
        "its errors are independent ones in y": ("y_cov", "x_sigma", "xy_corr"),
        "it samples each curve by itself": ("shared", "groups"),
    }.items()
    for name in names
}

_FEWEST_DRAWS = 20
_MOST_LINEAR = 4  # solving for more at every step compiles too slowly
_MOST_NONLINEAR = 7  # beside more, the derivatives of that solution cost more than it saves
_MOST_OUTLIERS = 0.5  # by default, as a share of the points: they are the minority
_TAILS = 2  # times its standard deviation, the width of the normal that stands in for another prior
_ANYWHERE = -np.inf, np.inf
_DOMAINS = {NOISE: (0, np.inf), SCATTER: (0, np.inf), FRACTION: (0, 1)}


class Sampling(NamedTuple):
    """The keywords of ``fit_mixture`` that say how to sample, and what to keep."""

    method: str = "auto"
    chains: int = 4
    draws: int = 500
    keep_samples: bool | None = None

    def check(self) -> None:
        check_choice("method", self.method, ("auto", "hmc", "nuts", "svi"))
        for name, least in ("chains", 2), ("draws", _FEWEST_DRAWS):
            check_positive(name, value := getattr(self, name), Integral)
            if value < least:
                raise ValueError(f"The diagnostics need at least {least} {name}, not {value}.")


class PriorTable(NamedTuple):
    """What the call says of each curve. Arrays are ``(all parameters, curves)`` unless stated."""

    fixed: np.ndarray  # the values of the parameters that are not free
    low: np.ndarray  # the bounds, within the priors' support; infinite where there is none
    high: np.ndarray
    mean: np.ndarray  # of a normal prior, or of one like the user's; NaN leaves it to the default
    width: np.ndarray  # its standard deviation
    logged: np.ndarray  # whether that prior, or else the default, is on the logarithm
    others: dict[int, Distribution]  # by parameter, those of no normal family: leaves (..., curves)
    stream: np.ndarray  # (curves,): which random numbers the curve gets


@dataclass(frozen=True)
class Specification:
    """A call that has been checked."""

    job: Job  # least squares for the model's parameters, with their priors and any limits
    variables: Variables
    table: PriorTable
    sampling: Sampling
    linear_model: bool  # whether the model is linear in all of its free parameters
    optional_scatter: bool  # whether it stays at zero for the curves that do not need it
    open_noise: bool  # whether there is a noise or a scatter, of which the user has said nothing

    def take(self, rows: np.ndarray, job: Job | None = None) -> "Specification":
        """That of the curves numbered ``rows``. Their ``job`` may be at hand already."""
        table = jax.tree.map(lambda array: array[..., rows], self.table)
        return replace(self, job=self.job.take(rows) if job is None else job, table=table)


def specify(
    model: Any, x: Any, y: Any, sigma: Any, keywords: Mapping[str, Any], first: int = 0
) -> Specification:
    """Check a call. ``first`` numbers the first curve's random numbers."""
    keywords = {name: value for name, value in keywords.items() if value is not None}
    sampling = Sampling(**{n: keywords.pop(n) for n in Sampling._fields if n in keywords})
    sampling.check()
    outliers, options = keywords.pop("outliers", True), _read_options(keywords)
    model = as_model(model, options.p0)
    fixed, bounds = dict(options.fixed or {}), dict(options.bounds or {})
    given = {*fixed, *bounds, *(options.priors or ())}

    choose_noise(options, sigma is not None)  # which refuses what cannot be combined
    absolute = sigma is not None and options.absolute_sigma is not False
    # Left to itself, a scatter goes with an absolute sigma, unless the model has taken its name.
    automatic = "scatter" not in keywords and absolute and SCATTER not in model.names
    optional = automatic and outliers and SCATTER not in given
    scatter = options.scatter or optional or (automatic and SCATTER in given)
    noise = (SCATTER,) if scatter else () if absolute else (NOISE,)
    nuisance = (*noise, *(OUTLIERS if outliers else ()))
    roles = nuisance if absolute else (NOISE, *nuisance[1:])
    for name in set(nuisance) & set(model.names):
        raise ValueError(f"The name {name!r} is taken by the mixture: rename that parameter.")

    names = (*model.names, *nuisance)
    priors, others = _read_priors(options.priors or {}, names, fixed)
    own_fixed, own_bounds = ({n: d.pop(n) for n in nuisance if n in d} for d in (fixed, bounds))
    of_model = {
        name: prior._replace(width=_TAILS * prior.width) if name in others else prior
        for name, prior in priors.items()
        if name in model.names
    }
    options = replace(options, fixed=fixed, bounds=bounds, priors=of_model, scatter=False)
    job = _least_squares_job(make_job(model, x, y, sigma, options), absolute)

    shapes, linear = _split_linear(job)
    linear_model = not shapes
    if linear_model or len(linear) > _MOST_LINEAR or len(shapes) > _MOST_NONLINEAR:
        shapes, linear = job.parameters.free, ()
    free = (*shapes, *linear, *(names.index(name) for name in nuisance if name not in own_fixed))
    known = job.source.model
    positive = known.indices(known.logarithmic if known.limits else ())
    positive += (len(model.names),) * (NOISE in roles)
    logs = {*positive, *(names.index(name) for name, prior in priors.items() if prior.log)}
    variables = Variables(names, roles, free, len(linear), tuple(i for i in free if i in logs))

    table = _tabulate(job, variables, own_fixed, own_bounds, priors, others, positive)
    table = table._replace(stream=first + table.stream)
    open_noise = bool({*noise} - given)
    return Specification(job, variables, table, sampling, linear_model, optional, open_noise)


def _read_options(keywords: dict[str, Any]) -> Options:
    for name in keywords.keys() & REFUSALS.keys():
        raise ValueError(REFUSALS[name])
    options = Options.read(keywords)
    if options.dtype != "float64" and np.dtype(options.dtype) != np.float64:
        raise ValueError("fit_mixture does not take another dtype: it samples in float64.")
    if isinstance(options.seed, bool) or not isinstance(options.seed, Integral) or options.seed < 0:
        raise ValueError(f"seed must be a whole number from 0 up, not {options.seed!r}.")
    return options


def _least_squares_job(job: Job, absolute: bool) -> Job:
    """The job without the noise that ``fit`` would estimate for limits: the mixture has its own."""
    parameters, count = job.parameters, job.parameters.n_model
    if len(parameters.free_in_model) > MOST_PARAMETERS:
        raise ValueError(
            f"{len(parameters.free_in_model)} free parameters are over the mixture's limit of "
            f"{MOST_PARAMETERS}."
        )
    if not parameters.free_in_model:
        raise ValueError("Every parameter is fixed, so there is nothing to fit.")
    if not job.curves.columns.keys() & {*LIMITS}:
        return job
    parameters = replace(parameters, names=job.names[:count], squared=())
    parameters = parameters.with_free(parameters.free_in_model)
    return replace(
        job,
        setup=job.setup._replace(objective=Censored(absolute=absolute), parameters=parameters),
        start=job.start[:count],
        low=job.low[:count],
        high=job.high[:count],
        inputs={name: values[:count] for name, values in job.inputs.items()},
    )


def _split_linear(job: Job) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The free parameters that give the curve its shape, and those that it is then linear in."""
    function = job.source.for_length(max(int(job.curves.lengths.max(initial=0)), 1))[0]
    linear: tuple[int, ...] = ()
    for index in job.parameters.free:
        linear += (index,) * function.is_linear((*linear, index), len(job.names))
    return tuple(index for index in job.parameters.free if index not in linear), linear


def _read_priors(
    given: Mapping[str, Any], names: tuple[str, ...], fixed: Mapping[str, Any]
) -> tuple[dict[str, Prior], dict[str, Distribution]]:
    """Each prior as a normal within bounds, and the distributions for which that is not exact."""
    priors, others = {}, {}
    for name, prior in given.items():
        if name not in names:
            raise unknown("parameter in priors:", name, names)
        if name in fixed:
            raise ValueError(f"{name} is fixed, so it cannot have a prior.")
        if isinstance(prior, Distribution) and (prior.is_discrete or prior.event_shape):
            raise ValueError(
                f"The prior on {name} must be a continuous distribution of one number."
            )
        try:
            priors[name] = Prior.of(prior, name)
        except TypeError:
            if not isinstance(prior, Distribution):
                raise TypeError(
                    f"The prior on {name} must be a NumPyro distribution, such as "
                    f"numpyro.distributions.Normal(0, 1), or a pair (low, high), not {prior!r}."
                ) from None
            priors[name], others[name] = _normal_like(name, prior), prior
        low, high = priors[name].low, priors[name].high
        if np.isscalar(low) and np.isscalar(high) and not low < high:  # type: ignore[operator]
            raise ValueError(f"The prior on {name} needs low < high, not {(low, high)!r}.")
    return priors, others


def _normal_like(name: str, prior: Distribution) -> Prior:
    """A distribution's support, with its mean and standard deviation if it has them."""
    if any(split(name, leaf)[1] is not None for leaf in jax.tree.leaves(prior)):
        raise ValueError(f"The prior on {name} takes plain numbers, in the units of x and y.")
    with jax.enable_x64(True):
        low = np.asarray(getattr(prior.support, "lower_bound", -np.inf), float)
        high = np.asarray(getattr(prior.support, "upper_bound", np.inf), float)
        try:
            mean, width = np.asarray(prior.mean, float), np.asarray(prior.variance, float) ** 0.5
        except NotImplementedError:
            return Prior(low=low, high=high)
    return Prior(np.where(np.isfinite(mean + width) & (width > 0), mean, np.nan), width, low, high)


def _tabulate(
    job: Job,
    variables: Variables,
    fixed: dict[str, Any],
    bounds: dict[str, Any],
    priors: dict[str, Prior],
    others: dict[str, Distribution],
    positive: Sequence[int],
) -> PriorTable:
    """``fixed`` and ``bounds`` are the nuisance parameters', as the job has read the model's.

    The ``positive`` parameters have log-normal default priors, unless they may be negative.
    """
    names, own = variables.names, variables.n_model
    values = np.vstack([job.start, _rows("fixed", fixed, names[own:], job)])
    for name in fixed:
        _check_fixed(name, values[names.index(name)], variables.roles[names.index(name) - own])
    low = np.vstack([job.low, _rows("bounds", _side(bounds, 0), names[own:], job)])
    high = np.vstack([job.high, _rows("bounds", _side(bounds, 1), names[own:], job)])
    mean, width, least, most = (
        _rows("the prior", {name: prior[field] for name, prior in priors.items()}, names, job)
        for field in range(4)
    )

    shaped, flat = ~np.isnan(mean + width), np.isfinite(least) & np.isfinite(most)
    logged = np.zeros(low.shape, bool)
    for index, name in enumerate(names):
        prior, domain = priors.get(name, Prior()), _DOMAINS.get(name) if index >= own else None
        if name == FRACTION and name not in others and domain:
            said = np.isfinite([low[index], high[index], least[index], most[index]]).any(0)
            high[index] = np.where(said | shaped[index], high[index], _MOST_OUTLIERS)
        by_default = (index in positive) & ~(low[index] < 0) | (index >= own and index in positive)
        logged[index] = np.where(shaped[index], prior.log, by_default & ~flat[index])
        floor = np.where(by_default | prior.log, 0, -np.inf)
        for bottom, top in domain or _ANYWHERE, (floor, np.inf), (least[index], most[index]):
            low[index], high[index] = np.fmax(low[index], bottom), np.fmin(high[index], top)
        empty = low[index] >= high[index] if name in priors else low[index] > high[index]
        if empty.size and empty.all() and (name in priors or index >= own):
            raise ValueError(f"The prior and the bounds on {name} leave it no value.")
        if width.size and (shaped[index] & (width[index] <= 0)).all():
            raise ValueError(f"The prior on {name} needs a positive width.")

    flat = flat & ~shaped
    mean, width = np.where(flat, least, mean), np.where(flat, FLAT * (most - least), width)
    mean = np.where(flat | shaped, mean, np.nan)
    by_index = {names.index(n): _for_each_curve(n, others[n], job.curves.shape) for n in others}
    return PriorTable(values, low, high, mean, width, logged, by_index, np.arange(len(job.curves)))


def _for_each_curve(name: str, prior: Distribution, shape: tuple[int, ...]) -> Distribution:
    """A distribution of one number, whose arrays have gained a last axis of curves."""
    count = prod(shape)
    while isinstance(prior, ExpandedDistribution):
        prior = prior.base_dist
    if not prior.batch_shape:
        return jax.tree.map(
            lambda a: np.broadcast_to(np.asarray(a, float)[..., None], (*np.shape(a), count)), prior
        )

    def arguments(given: Any) -> Any:
        if not isinstance(given, Distribution):
            return per_curve("the prior", {name: np.asarray(given)}, (name,), shape)[0]
        keys = inspect.signature(type(given)).parameters.keys() - {"validate_args"}
        return {key: arguments(getattr(given, key)) for key in keys}

    def build(like: Any, numbers: Any) -> Any:
        if not isinstance(like, Distribution):
            return numbers
        parts = {key: build(getattr(like, key), part) for key, part in numbers.items()}
        return type(like)(**parts, validate_args=False)

    try:
        with jax.enable_x64(True):
            each = jax.vmap(lambda numbers: build(prior, numbers), out_axes=-1)(arguments(prior))
    except (AttributeError, TypeError) as error:
        raise ValueError(
            f"The prior on {name} cannot differ from curve to curve, as a {type(prior).__name__} "
            "is not made of numbers alone. Give all curves the same one."
        ) from error
    return jax.tree.map(lambda a: np.asarray(a, float), each)


def _check_fixed(name: str, value: np.ndarray, role: str) -> None:
    least, most = _DOMAINS.get(role, _ANYWHERE)
    if role == SCATTER:
        if not ((least <= value) & (value < most)).all():
            raise ValueError("A fixed scatter must be finite, and not negative.")
    elif not ((least < value) & (value < most)).all():
        raise ValueError(f"A fixed {name} must lie strictly between {least} and {most}.")


def _rows(option: str, values: dict[str, Any], names: tuple[str, ...], job: Job) -> np.ndarray:
    """``(names, curves)``, NaN where none is given. The values may have labels and units."""
    pure, plain = {FRACTION, LOG_VARIANCE, *[NOISE] * ("sigma" in job.curves.columns)}, {}
    for name, value in values.items():
        powers: Any = ONE if name in pure else Y
        powers = job.source.model.dimensions.get(name) if name in job.names else powers
        if value is not None:
            plain[name] = plain_value(f"{option} for {name}", value, powers, job.curves.form)[0]
    return per_curve(option, plain, names, job.curves.shape).reshape(len(names), len(job.curves))


def _side(bounds: dict[str, Any], side: int) -> dict[str, Any]:
    for name, pair in bounds.items():
        if np.isscalar(pair) or pair is None or len(pair) != 2:
            raise ValueError(f"The bounds on {name} must be a pair (low, high), not {pair!r}.")
    return {name: pair[side] for name, pair in bounds.items()}
