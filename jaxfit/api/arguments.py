"""A call's arrays as plain numbers: paired with y by label, and in the units of x and y."""

import sys
from collections.abc import Mapping, Sequence, Sized
from math import prod
from operator import attrgetter
from types import NoneType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit import noise
from jaxfit._backend.devices import jax_settings
from jaxfit.api.constraints import Named
from jaxfit.data.arrays import Ragged, column_names, is_complex, measure, measured, read_design
from jaxfit.data.categories import (
    encode,
    may_be_text,
    text_predictors,
    warn_of_mismatch,
    with_categories,
)
from jaxfit.data.curves import Form
from jaxfit.data.grids import first_slab, grid_axes
from jaxfit.data.labels import Labels, with_dimensions
from jaxfit.data.units import Units, convert, unit_of
from jaxfit.models.base import Model, as_model
from jaxfit.options import Options
from jaxfit.status import unknown

_PER_POINT = "where", *noise.COLUMNS
_PER_POINT_OF = attrgetter(*_PER_POINT)
_NOT_FOR_COMPLEX = "y_cov", "x_sigma", *noise.LIMITS

_SAMPLE = 64  # points along each axis, which show whether a row determines the parameters
_SINGULAR = 1e-9  # of a Jacobian scaled by column, far above its rounding

_PER_CURVE = "p0", "bounds", "fixed", "groups", "loss_scale"


def read_columns(
    model: Model, x: Any, y: Any, sigma: Any, options: Options, design: bool
) -> tuple[dict[str, Any], Form]:
    """The per-point arguments that were given, in their own shapes."""
    if x is None or y is None:
        raise TypeError("Both x and y must be given.")
    if isinstance(options.where, str):
        raise TypeError("where must be a boolean array here. An expression is for fit_table.")
    if not design and _are_plain(x, y, sigma, options):  # as they mostly are, and this is quicker
        return {"x": x, "y": y, "sigma": sigma}, Form()
    labels, names = Labels.of(y), column_names(x) if design else ()
    numbers, y_unit = measure("y", y)
    if isinstance(numbers, Ragged) and numbers.values.ndim > 1:
        raise ValueError("y has images of different shapes: ravel each, and its coordinates.")
    categories: dict[int, Any] = {}
    if _are_several(x) and not names:
        parts, categories = _encoded(
            model, [labels.per_point("x", part) for part in x], several=True
        )
        names = getattr(x, "columns", ())
        x, x_units = _read_several(model, parts)
    elif design:
        x, x_units = read_design("design", labels.per_point("design", x, "design"), names)
    else:
        _check_plain_error("x_sigma", options.x_sigma, x)
        [x], categories = _encoded(model, [labels.per_point("x", x)], several=False)
        x, *x_units = measure("x", x)  # type: ignore[assignment]
        if _is_stacked_grid(x, numbers):
            x, x_units = tuple(x), x_units * len(x)
    units, columns = Units(tuple(x_units), y_unit), {"x": x, "y": numbers}

    for name in "sigma", *_PER_POINT:
        value = sigma if name == "sigma" else getattr(options, name)
        if value is not None:
            value = labels.per_point(name, value, "covariance" if name == "y_cov" else "values")
            columns[name] = measured(name, value, *units.conversion(name, options.link))
    _check_plain_error("sigma", sigma, y)
    if is_complex(numbers):
        _check_complex(columns, options, design)
    dims = options.dim if isinstance(options.dim, tuple) else ()
    return columns, Form((), is_complex(numbers), units, labels, names, dims, categories)


def _are_plain(x: Any, y: Any, sigma: Any, options: Options) -> bool:
    for array in x, y, y if sigma is None else sigma:
        if type(array) is not np.ndarray or array.dtype.kind != "f":
            return False
    return x.ndim < 3 and set(map(type, _PER_POINT_OF(options))) == {NoneType}


def _are_several(x: Any) -> bool:
    return isinstance(x, tuple) and not all(map(_is_single, x))


def _encoded(model: Model, x: Sequence[Any], several: bool) -> tuple[list[Any], dict[int, Any]]:
    """The predictors with codes in place of text, and ``Form.categories``."""
    parts, categories = list(x), {}
    if any(map(may_be_text, x)):
        for place, expected in text_predictors(model, len(x), several).items():
            parts[place], categories[place] = encode(x[place])
            warn_of_mismatch(expected, {*categories[place].values()})
    return parts, categories


def _is_single(value: Any) -> bool:
    return value.shape == () if hasattr(value, "shape") else not isinstance(value, Sized)


def _is_stacked_grid(x: Any, y: Any) -> bool:
    """Whether x holds an image's coordinates on its first axis, as np.mgrid gives them."""
    if isinstance(x, Ragged) or isinstance(y, Ragged) or x.ndim < 3 or len(x) != x.ndim - 1:
        return False
    return grid_axes(list(x), y.shape, lambda _: x.ndim > y.ndim) == len(x)


def _read_several(model: Model, x: list[Any]) -> tuple[tuple, tuple]:
    parts, units = zip(*(measure("x", part) for part in x), strict=True) if x else ((), ())
    if model.predictors:  # a built-in's coordinates are in one unit
        parts = tuple(measured("x", part, convert, units[0]) for part in x)
        units = units[:1] * len(x)
    return parts, units


def _check_plain_error(name: str, error: Any, values: Any) -> None:
    """A plain error is in the unit of its values, so they must have only one."""
    rows = values if error is not None and isinstance(values, list | tuple) else ()
    if set(map(type, rows)) <= {np.ndarray}:  # far quicker than asking each for its unit
        return
    units = {unit for row in rows if (unit := unit_of(row)) is not None}
    if len(units) > 1 and measure(name, error)[1] is None:
        listed = " and ".join(sorted(map(str, units)))
        raise ValueError(f"{name} needs a unit, since its values are in several: {listed}.")


def _check_complex(columns: dict[str, Any], options: Options, design: bool) -> None:
    refused = [name for name in _NOT_FOR_COMPLEX if name in columns]
    refused += ["family"] * (options.family != "gaussian")
    refused += ["link"] * (options.link not in (None, "identity"))
    for name in refused:
        raise ValueError(
            f"{name} cannot be combined with a complex y. Lay its real and imaginary parts end to "
            "end, and fit those."
        )
    if design and not is_complex(columns["x"]):
        raise TypeError(
            "y is complex, but the design and its coefficients are real. Fit the real and "
            "imaginary parts as a batch of two: np.stack([y.real, y.imag])."
        )


def image_shape(
    model: Model, columns: dict[str, Any], named: Named, options: Options
) -> tuple[int, ...]:
    """The shape of y's last axes if they are an image, which is one fit, and otherwise ()."""
    x, y = columns["x"], columns["y"]
    if options.dim is not None:
        return y.shape[-len(options.dim) :] if len(options.dim) > 1 else ()
    if not isinstance(x, tuple) or isinstance(y, Ragged):
        return ()
    count = image_axes(model, x, y.shape, named.p0, named.fixed, bool(named.parameters.shared))
    if count < 2 or getattr(columns.get("y_cov"), "shape", ())[-1:] == y.shape[-1:]:
        return ()
    # Values for each row show that the rows are meant as curves.
    sides = named.p0, named.fixed, named.low, named.high, {"loss_scale": options.loss_scale}
    shapes = [measure(name, value)[0].shape for side in sides for name, value in side.items()]
    batch = y.shape[:-count]
    for shape in *shapes, np.shape(options.groups):
        if prod(shape) > 1 and len(shape) > len(batch):
            return ()
        if any(a not in (1, b) for a, b in zip(shape[::-1], batch[::-1], strict=False)):
            return ()
    return y.shape[-count:]


def image_axes(
    model: Model, x: Sequence[Any], shape: tuple, p0: Mapping, fixed: Mapping, shared: bool
) -> int:
    """How many of the last axes of this shape hold one curve's points."""

    def needs_them_all(count: int) -> bool:
        if model.built_in:
            return True
        covariate = any(part.ndim == 1 and part.size > 1 for part in x)
        return not (covariate or shared or _determines(model, x, shape[1 - count :], p0, fixed))

    count = grid_axes(x, shape, needs_them_all)
    return 1 if shared and count == len(shape) else count


def _determines(model: Model, x: Sequence[Any], shape: tuple, p0: Mapping, fixed: Mapping) -> bool:
    """Whether the first points of this shape leave no combination of the parameters open."""
    sample = tuple(min(size, _SAMPLE) for size in shape)
    row = [first_slab(part, sample).ravel() for part in x]
    free = [index for index, name in enumerate(model.names) if name not in fixed]
    given = {**model.defaults, **p0, **fixed}
    start = np.array([measure(n, given.get(n, 1))[0].ravel()[0].real for n in model.names], float)
    # The start may be where the model is flat or overflows, so numbers near 1 are tried too.
    usual = np.random.default_rng(0).uniform(0.6, 1.4, len(start))
    near_one = [1.5 * part / (np.abs(part).max() or 1) for part in row]

    def values(params: jax.Array, row: list) -> jax.Array:
        found = jnp.ravel(model.function(tuple(map(jnp.asarray, row)), *params))
        return jnp.concatenate([found.real, found.imag])

    for params, points in (np.nan_to_num(start, nan=1), row), (usual, near_one):
        try:
            with jax_settings(True):
                slopes = np.asarray(jax.jacfwd(values)(params, points))[:, free]
        except TypeError, ValueError, IndexError:
            return False  # it needs the whole image, or has a fault that the fit will tell of
        slopes = slopes[np.isfinite(slopes).all(1)]
        sizes = np.abs(slopes).max(0, initial=0)
        if sizes.all() and np.linalg.matrix_rank(slopes / sizes, _SINGULAR) == len(free):
            return True
    return False


def unlabel(model: Any, x: Any, y: Any, sigma: Any, options: dict[str, Any]) -> tuple:
    """The arguments with the points last, and a DataArray that holds the batch's coordinates.

    y keeps its labels, for arguments from pandas, and ``dim`` becomes a tuple.
    """
    xarray, dim = sys.modules.get("xarray"), options.get("dim")
    if xarray is None or not isinstance(y, xarray.DataArray):
        if dim is not None:
            raise ValueError("dim names a dimension of an xarray.DataArray, and y is not one.")
        return x, y, sigma, options, None

    def coordinate(value: Any) -> Any:
        if isinstance(value, str) and value not in y.coords:
            raise unknown("coordinate", value, map(str, y.coords))
        return y[value] if isinstance(value, str) else value

    x = tuple(map(coordinate, x)) if isinstance(x, tuple) else coordinate(x)
    if dim is None and isinstance(x, tuple):
        dim = _image_dims(model, x, y, options)
    if dim is None:
        along: Any = getattr(x[0] if isinstance(x, tuple) else x, "dims", ())
        dim = along[0] if len(along) == 1 else y.dims[-1]
    dims = tuple(dim) if isinstance(dim, tuple | list) else (dim,)
    for name in dims:
        if name not in y.dims:
            raise unknown("dimension", name, map(str, y.dims))
    y = y.transpose(..., *dims)
    batch = y.isel(dict.fromkeys(dims, 0), drop=True)
    options = {
        key: _bare(value, batch if key in _PER_CURVE else y) for key, value in options.items()
    }
    return _bare(x, y), y, _bare(sigma, y), options | {"dim": dims}, batch


def _bare(value: Any, like: Any) -> Any:
    """``value`` with each DataArray in it as a bare array in the shape of ``like``."""
    if isinstance(value, Mapping):
        return {key: _bare(item, like) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_bare(item, like) for item in value)
    if not isinstance(value, type(like)):
        return value
    sys.modules["xarray"].align(value, like, join="exact", copy=False)
    return value.broadcast_like(like).transpose(*like.dims).data  # .values would lose a unit


def _image_dims(function: Any, x: tuple, y: Any, options: dict[str, Any]) -> tuple | None:
    """The dimensions that x lays a grid over, unless the call treats its rows as curves."""
    used = {dim for part in x for dim in getattr(part, "dims", ())}
    if not used <= {*y.dims}:
        return None
    y = y.transpose(..., *(dim for dim in y.dims if dim in used))
    parts = [with_dimensions(part, y.dims) if isinstance(part, type(y)) else part for part in x]
    model, shared = as_model(function, options.get("p0")), options.get("shared") is not None
    parts, categories = _encoded(model, parts, several=True)
    model, numbers = with_categories(model, categories), [measure("x", part)[0] for part in parts]
    count = image_axes(model, numbers, y.shape, {}, options.get("fixed") or {}, shared)
    values = jax.tree.leaves([options.get(name) for name in _PER_CURVE])
    by_row = any({*getattr(value, "dims", ())} & {*y.dims[-count:]} for value in values)
    return None if count < 2 or by_row else y.dims[-count:]
