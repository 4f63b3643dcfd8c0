"""From p0, bounds, fixed and shared to arrays with a row per parameter and a column per curve."""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np

from jaxfit.batch.arrays import numeric
from jaxfit.messages import unknown
from jaxfit.models.base import Model
from jaxfit.options import Options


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
    for option, keys in ("p0", p0), ("fixed", fixed), ("bounds", bounds), ("shared", shared):
        for key in keys:
            if key not in names:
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
        if np.isscalar(low[name]) and np.isscalar(high[name]) and low[name] > high[name]:
            raise ValueError(f"The bounds on {name} are the wrong way round: {pair!r}.")
    return Named(p0, fixed, low, high, tuple(map(names.index, free)), len(set(shared)))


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
