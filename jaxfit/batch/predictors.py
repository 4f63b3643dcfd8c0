"""New values of x, lined up with a batch that has been fitted, and in its units."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from jaxfit.batch.source import Source
from jaxfit.data.arrays import Ragged, each, is_complex, measured, numeric, read_design
from jaxfit.data.categories import encode_like
from jaxfit.data.curves import Curves, Form, read_curves
from jaxfit.data.grids import grid_axes
from jaxfit.data.labels import Labels
from jaxfit.data.units import convert
from jaxfit.models.complex import Parts, Predictors


def read_predictors(
    source: Source, shape: tuple, form: Form, x: Any, offset: Any, link: str
) -> tuple[Curves, bool]:
    """Curves with this x and no y, and whether x was a single value."""
    names, kinds = source.model.names, _predictors_of(source)
    design = not isinstance(source.point, list) and source.point != ()
    if (
        form.grid
        and kinds.several
        and not isinstance(x, tuple)
        and np.ndim(x) == len(form.grid) + 1
    ):
        x = tuple(x)  # as from np.mgrid
    if kinds.several and not (isinstance(x, tuple) and len(x) == len(kinds.complex)):
        raise ValueError(f"x must be a tuple of {len(kinds.complex)} predictors, as in the fit.")
    given = x if kinds.several else (x,)
    labels = Labels() if form.grid else form.labels.settled(points=False)
    kind = "design" if design else "values"
    given = [labels.per_point("x", part, kind, leads=not i) for i, part in enumerate(given)]
    for place, known in form.categories.items():
        given[place] = encode_like(given[place], known)
    if offset is not None:
        offset = labels.per_point("offset", offset)
        offset = measured("offset", offset, *form.units.conversion("offset", link))
    if design:
        parts = [read_design("x", given[0], form.columns or names, form.units.x)[0]]
    else:
        triples = zip(given, form.units.x, kinds.complex, strict=True)
        parts = [_predictor(*triple) for triple in triples]

    grid: tuple[int, ...] = ()
    if isinstance(parts[0], Ragged):
        if len(parts[0]) != prod(shape):
            raise ValueError(f"x has {len(parts[0])} curves, but {prod(shape)} were fitted.")
        blank: Any = Ragged(np.broadcast_to(0.0, len(parts[0].values)), parts[0].offsets)
        single = False
    else:
        if design and parts[0].shape[-1:] != source.point:
            raise ValueError(f"x must be a design matrix with {len(names)} columns.")
        points = np.broadcast_shapes(*(part.shape[: part.ndim - design] for part in parts))
        grid = _grid(parts, points, shape, form.grid) if kinds.several else ()
        blank, single = np.broadcast_to(0.0, (*shape, *(grid or points[-1:] or (1,)))), not points
    columns = {"x": tuple(parts) if kinds.several else parts[0], "y": blank, "offset": offset}
    return read_curves(columns, replace(form, grid=grid, labels=labels), design), single


def read_setting(curves: Curves, name: str, value: Any) -> np.ndarray:
    """A ``sigma`` or ``trials`` for these curves' points, flat."""
    form, blank = curves.form, curves.shaped(np.zeros(curves.lengths.sum()))
    value = (Labels() if form.grid else form.labels.settled(points=True)).per_point(name, value)
    value = measured(name, value, *form.units.conversion(name))
    return read_curves({"y": blank, name: value}, form).flat()[name].astype(float)


def _predictors_of(source: Source) -> Predictors:
    if isinstance(source.model.function, Parts):
        return source.model.function.predictors
    several = isinstance(source.point, list)
    return Predictors((False,) * (len(source.point) if several else 1), several)


def _predictor(value: Any, unit: Any, was_complex: bool) -> Any:
    numbers = measured("x", value, convert, unit)
    if was_complex:
        return numbers if is_complex(numbers) else each(lambda array: array + 0j, numbers)
    return numeric("x", numbers)


def _grid(parts: list, points: tuple, batch: tuple, fitted: tuple) -> tuple[int, ...]:
    """The shape of the image that is asked for, or () for a row of points for each curve."""
    if len(points) < 2 or not batch:
        return points if len(points) > 1 else ()
    if not fitted:
        return ()
    rows = points[:-1] == batch[len(batch) + 1 - len(points) :]
    count = grid_axes(parts, points, lambda _: True) if rows and points != fitted else len(fitted)
    return points[-count:] if count > 1 else ()
