"""What a call says of the parameters: their starts, bounds and priors, and which are not free."""

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit.data.arrays import measure, numeric
from jaxfit.data.curves import Form
from jaxfit.data.units import Powers, Y
from jaxfit.models.base import MOST_PARAMETERS, Model
from jaxfit.models.redundancy import redundant_scales
from jaxfit.models.series import harmonics_of
from jaxfit.noise.base import Noise
from jaxfit.options import Options
from jaxfit.parameters import Parameters, Prior
from jaxfit.status import unknown

_ROUNDING_OF_PRIOR = 0.01  # the share of its width by which a mean may have been rounded


class Named(NamedTuple):
    """The options' values by parameter name, as the user gave them."""

    p0: dict[str, Any]
    fixed: dict[str, Any]
    low: dict[str, Any]
    high: dict[str, Any]
    priors: dict[str, Prior]
    parameters: Parameters


def read_parameters(model: Model, noise: Noise, options: Options, searches: bool = False) -> Named:
    """Check the options that name parameters. ``model`` has had its ties applied.

    A caller that ``searches`` for periods needs only bounds on that of a Fourier series.
    """
    own = noise.parameters
    names = (*model.names, *(each.name for each in own))
    if len(set(names)) < len(names):
        raise ValueError(f"The name {own[0].name!r} is taken by the option: rename that parameter.")
    fixed, shared = dict(options.fixed or {}), list(options.shared or ())
    p0 = _starts_by_name(options.p0, model.names, {*fixed, *model.ties})
    bounds, priors = dict(options.bounds or {}), dict(options.priors or {})
    given = {"p0": p0, "fixed": fixed, "bounds": bounds, "shared": shared, "priors": priors}
    _check_names(given, names, model)
    _check_required(given, model, searches and harmonics_of(model) > 0)
    for name in model.anchored:
        if name in p0:
            fixed.setdefault(name, p0.pop(name))
    for name, value in redundant_scales(model, fixed, p0, bounds, {*shared, *priors}).items():
        fixed[name] = p0.pop(name, value)

    held = {*fixed, *model.anchored, *model.ties, *(each.name for each in own if each.setting)}
    for name in held.intersection(shared):
        raise ValueError(f"{name} is fixed, so it cannot be shared.")
    for name in held.intersection(priors):
        raise ValueError(f"{name} is fixed, so it cannot have a prior.")
    check_parameter_count(len({*names} - held))
    free = [name for name in names if name not in held and name not in shared]
    free += [name for name in names if name in shared]
    if not free:
        raise ValueError("Every parameter is fixed, so there is nothing to fit.")

    def numbers(chosen: Any) -> tuple[int, ...]:
        return tuple(map(names.index, chosen))

    parameters = Parameters(
        names,
        len(model.names),
        numbers(free),
        n_shared=len(set(shared)),
        tied=numbers(model.ties),
        squared=numbers(each.name for each in own if each.squared),
        n_settings=sum(each.setting for each in own),
        logarithmic=numbers(model.logarithmic),
        signed=() if p0 or shared or priors else numbers(model.signed),
        scales=numbers(model.scales),
        limits=model.own_limits(),
    )
    fixed |= dict.fromkeys(model.ties, 1.0)  # any number will do, as the model never reads it
    low, high = _sides({**_within_domain(model, noise), **model.bounds, **bounds})
    read = {name: _checked(Prior.of(prior, name), name) for name, prior in priors.items()}
    return Named(p0, fixed, low, high, read, parameters)


def _check_names(given: dict[str, Any], names: tuple[str, ...], model: Model) -> None:
    for option, keys in given.items():
        for key in keys:
            if key not in names:
                raise unknown(f"parameter in {option}:", key, names)
            if key in model.ties and option != "p0":
                raise ValueError(f"{key} is tied, so it cannot be in {option} as well.")


def _check_required(given: dict[str, Any], model: Model, searchable: bool) -> None:
    bounded = {*given["bounds"], *given["priors"], *model.bounds} if searchable else set()
    for name in {*model.required} - {*given["fixed"], *given["p0"], *model.ties, *bounded}:
        search = " To search for it, give its bounds." * searchable
        raise ValueError(
            f"{model.name} needs its {name}: give it in fixed, or in p0 to refine it.{search}"
        )


def _within_domain(model: Model, noise: Noise) -> dict[str, tuple]:
    """Bounds that keep a model's plateaus and baselines to the means that the noise allows."""
    low, high = noise.domain
    allowed = low, high if high < np.inf else np.nan  # NaN leaves that side to the model's limits
    return dict.fromkeys(model.levels, allowed) if noise.edges else {}


def _sides(bounds: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    low, high = {}, {}
    for name, pair in bounds.items():
        if not hasattr(pair, "__len__") or len(pair) != 2:
            raise ValueError(f"The bounds on {name} must be a pair (low, high), not {pair!r}.")
        low[name] = -np.inf if pair[0] is None else pair[0]
        high[name] = np.inf if pair[1] is None else pair[1]
    return low, high


def _checked(prior: Prior, name: str) -> Prior:
    if _is_number(prior.width) and not prior.width > 0 and not np.isnan(prior.mean).all():
        raise ValueError(f"The prior on {name} needs a positive width, not {prior.width}.")
    if isinstance(prior.mean, jax.Array) and prior.mean.dtype == np.float32:
        rounding = np.abs(np.spacing(np.asarray(prior.mean))) / 2
        if np.any(rounding > _ROUNDING_OF_PRIOR * np.asarray(prior.width)):
            raise ValueError(
                f"The mean of the prior on {name} is a float32, whose rounding is not small beside "
                "its width. Give the mean and the width as float64 NumPy arrays of one shape."
            )
    return prior


def plain_parameters(named: Named, model: Model, form: Form) -> Named:
    """The values in the order of the curves, and in the units that those of x and y imply."""
    if not (named.p0 or named.fixed or named.low or named.priors):
        return named
    seen: dict[Any, tuple[str, Any]] = {}

    def plain(option: str, name: str, value: Any) -> Any:
        if value is None or type(value) in (float, int) or is_traced(value):
            return value
        label, powers = f"{option} for {name}", model.dimensions.get(name)
        powers = powers if name in model.names else Y  # a noise's own parameter
        numbers, unit = plain_value(label, value, powers, form)
        if unit is not None and form.units.leaves_open(unit, powers):
            other, first = seen.setdefault(powers or name, (label, unit))
            if first != unit:
                raise ValueError(
                    f"{label} is in the unit '{unit}' and {other} in '{first}', and x and y do not "
                    "tell which the model expects. Give them in one unit."
                )
        return numbers

    given = ("p0", named.p0), ("fixed", named.fixed), ("bounds", named.low), ("bounds", named.high)
    p0, fixed, low, high = (
        {name: plain(option, name, value) for name, value in values.items()}
        for option, values in given
    )
    for name, least in low.items():
        most = high[name]
        if _is_number(least) and _is_number(most) and least > most:
            raise ValueError(f"The bounds on {name} are the wrong way round: {least} > {most}.")
    priors = {
        name: Prior._make([*(plain("the prior", name, value) for value in prior[:4]), prior.log])
        for name, prior in named.priors.items()
    }
    return Named(p0, fixed, low, high, priors, named.parameters)


def tabulate(
    named: Named, shape: tuple[int, ...], groups: np.ndarray | None
) -> tuple[Parameters, dict[str, np.ndarray]]:
    """The structure with its priors, and the inputs for each curve: see ``jaxfit.parameters``."""
    parameters, names = named.parameters, named.parameters.names
    inputs = {
        "start": per_curve("p0 or fixed", named.p0 | named.fixed, names, shape),
        "low": per_curve("bounds", named.low, names, shape),
        "high": per_curve("bounds", named.high, names, shape),
    }
    if named.priors:
        parameters, inputs = _with_priors(named, inputs, shape)
    if parameters.squared:
        squared = parameters.mask(parameters.squared)
        inputs["low"] = np.where(squared, np.fmax(inputs["low"], 0), inputs["low"])
        for name in "start", "low", "high":
            inputs[name] = np.where(squared, np.maximum(inputs[name], 0) ** 2, inputs[name])
    if groups is not None:
        for name, pick in ("low", np.fmax), ("high", np.fmin):
            inputs[name] = _tightest(inputs[name], parameters.shared, groups, pick)
    return parameters, inputs


def _with_priors(
    named: Named, inputs: dict[str, np.ndarray], shape: tuple[int, ...]
) -> tuple[Parameters, dict[str, np.ndarray]]:
    parameters, names = named.parameters, named.parameters.names
    mean, width, least, most = (
        per_curve("the prior", {k: p[field] for k, p in named.priors.items()}, names, shape)
        for field in range(4)
    )
    # A flat prior is only a pair of bounds, so it needs no program of its own.
    shaped = [k for k in names if k in named.priors and not _is_flat(named.priors[k])]
    priors = tuple(map(names.index, shaped))
    logs = tuple(names.index(name) for name in shaped if named.priors[name].log)
    logarithmic = tuple(sorted({*parameters.logarithmic, *logs}))
    parameters = replace(parameters, priors=priors, log_priors=logs, logarithmic=logarithmic)

    # A prior takes the place of a model's own limits, which only say where a search should end.
    known = ~np.isnan(mean + width)
    least = np.where(np.isinf(least) & ~known, np.nan, least)
    most = np.where(np.isinf(most) & ~known, np.nan, most)
    positive = parameters.mask(logs) | (parameters.mask(logarithmic) & known & ~(inputs["low"] < 0))
    low = np.fmax(inputs["low"], np.where(positive, np.fmax(least, 0), least))
    high = np.fmin(inputs["high"], most)
    for index in np.flatnonzero((low > high).all(1) & bool(prod(shape))):
        raise ValueError(f"The prior and the bounds on {names[index]} leave it no value.")
    inputs = inputs | {"low": low, "high": high}
    if priors:
        with np.errstate(all="ignore"):  # a weight of NaN makes its curve bad data
            weight = np.where((width > 0) & np.isfinite(mean), 1 / width, np.nan)
        inputs |= {"prior_mean": mean, "prior_weight": np.where(known, weight, 0)}
    return parameters, inputs


def _is_flat(prior: Prior) -> bool:
    return _is_number(prior.mean) and bool(np.isnan(prior.mean))


def plain_value(label: str, value: Any, powers: Powers | None, form: Form) -> tuple[Any, Any]:
    """One number or one per curve, ready for the model, and the unit that it was given in."""
    numbers, unit = measure(label, form.labels.per_curve(label, value))
    return form.units.of_parameter(label, numbers, unit, powers), unit


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def check_parameter_count(count: int) -> None:
    if count > MOST_PARAMETERS:
        raise ValueError(f"{count} free parameters are over the limit of {MOST_PARAMETERS}.")


def per_curve(
    option: str, values: dict[str, Any], names: tuple[str, ...], shape: tuple
) -> np.ndarray:
    """``(parameters, curves)``, with NaN where there is no value. Scalars take no memory."""
    rows = [np.nan if values.get(name) is None else values[name] for name in names]
    if all(isinstance(row, float | int) for row in rows):
        column = np.array(rows, float)
        return np.ndarray((len(rows), prod(shape)), float, column, strides=(8, 0))
    table = np.empty((len(names), *shape))
    for index, (name, row) in enumerate(zip(names, rows, strict=True)):
        row = np.asarray(numeric(f"{option} for {name}", row))
        try:
            table[index] = row.reshape(()) if row.size == 1 else np.broadcast_to(row, shape)
        except ValueError:
            raise ValueError(
                f"{option} for {name} must be one number or one per curve, shaped {shape}, "
                f"but its shape is {row.shape}."
            ) from None
    return table.reshape(len(names), -1)


def group_labels(groups: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Each curve's group, numbered from zero. By default a group is the last batch axis."""
    if groups is None:
        return np.arange(prod(shape)) // max(shape[-1] if shape else 1, 1)
    if np.shape(groups) != shape:
        raise ValueError(f"groups needs a label per curve, shaped {shape}, not {np.shape(groups)}.")
    return np.unique(np.asarray(groups).ravel(), return_inverse=True)[1]


def _tightest(
    bound: np.ndarray, rows: tuple[int, ...], groups: np.ndarray, pick: np.ufunc
) -> np.ndarray:
    """The bounds with those on shared parameters made the same throughout each group."""
    bound = np.array(bound)
    for row in rows:
        common = np.full(groups.max(initial=0) + 1, np.nan)
        pick.at(common, groups, bound[row])
        bound[row] = common[groups]
    return bound


def _is_number(value: Any) -> bool:
    return isinstance(value, float | int) or (isinstance(value, np.ndarray) and not value.ndim)


def _starts_by_name(p0: Any, names: tuple[str, ...], fixed: set[str]) -> dict[str, Any]:
    if p0 is None or hasattr(p0, "keys"):
        return {} if p0 is None else {key: p0[key] for key in p0.keys()}  # noqa: SIM118
    values = list(p0) if isinstance(p0, list | tuple) or np.ndim(p0) else [p0]
    moving = [name for name in names if name not in fixed]
    if len(values) > len(names):
        raise ValueError(
            f"p0 has {len(values)} entries, but the parameters are {', '.join(names)}. Give one "
            "entry per parameter, each a number or one value per curve."
        )
    if len(values) == len(moving) and moving != list(names[: len(values)]):
        raise ValueError(
            f"p0 has {len(values)} entries for {len(names)} parameters, some of them fixed, so "
            "it is unclear which they belong to. Give p0 as a dict by name."
        )
    return dict(zip(names, values, strict=False))
