"""From p0, bounds, fixed and shared to arrays with a row per parameter and a column per curve."""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit.data.arrays import measure, numeric
from jaxfit.data.curves import Form
from jaxfit.data.units import Powers, Y
from jaxfit.models.base import MOST_PARAMETERS, Model
from jaxfit.options import Options
from jaxfit.status import unknown


class Named(NamedTuple):
    """The options' values by parameter name, as the user gave them."""

    p0: dict[str, Any]
    fixed: dict[str, Any]
    low: dict[str, Any]
    high: dict[str, Any]
    free: tuple[int, ...]  # with the shared ones last
    shared: int


def read_parameters(model: Model, nuisance: tuple[str, ...], options: Options) -> Named:
    names = (*model.names, *nuisance)
    if len(set(names)) < len(names):
        raise ValueError(f"The name {nuisance[0]!r} is taken by the option: rename that parameter.")
    fixed, shared = dict(options.fixed or {}), list(options.shared or ())
    p0, bounds = _starts_by_name(options.p0, model.names, fixed), dict(options.bounds or {})
    known = set(names)
    for option, keys in ("p0", p0), ("fixed", fixed), ("bounds", bounds), ("shared", shared):
        for key in keys:
            if key not in known:
                raise unknown(f"parameter in {option}:", key, names)
    for name in model.required:
        if name not in fixed and name not in p0:
            raise ValueError(
                f"{model.name} needs its {name}: give it in fixed, or in p0 to refine it."
            )
    for name in model.anchored:
        if name in p0:
            fixed.setdefault(name, p0.pop(name))
    held = {*fixed, *model.anchored, *(name for name in nuisance if name == "loss_scale")}
    for name in held.intersection(shared):
        raise ValueError(f"{name} is fixed, so it cannot be shared.")
    check_parameter_count(len(known - held))
    free = [name for name in names if name not in held and name not in shared]
    free += [name for name in names if name in shared]
    if not free:
        raise ValueError("Every parameter is fixed, so there is nothing to fit.")

    low, high = {}, {}
    for name, pair in {**model.bounds, **bounds}.items():
        if not hasattr(pair, "__len__") or len(pair) != 2:
            raise ValueError(f"The bounds on {name} must be a pair (low, high), not {pair!r}.")
        low[name] = -np.inf if pair[0] is None else pair[0]
        high[name] = np.inf if pair[1] is None else pair[1]
    return Named(p0, fixed, low, high, tuple(map(names.index, free)), len(set(shared)))


def plain_parameters(named: Named, model: Model, form: Form) -> Named:
    """The values in the order of the curves, and in the units that those of x and y imply."""
    if not (named.p0 or named.fixed or named.low):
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
    return Named(p0, fixed, low, high, named.free, named.shared)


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


def tightest(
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


def _starts_by_name(p0: Any, names: tuple[str, ...], fixed: Mapping[str, Any]) -> dict[str, Any]:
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
