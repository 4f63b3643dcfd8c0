"""New values of x, lined up with a batch that has been fitted."""

from math import prod
from typing import Any

import numpy as np

from jaxfit.batch.arrays import numeric
from jaxfit.batch.curves import Curves
from jaxfit.batch.source import Source
from jaxfit.ragged import Ragged


def read_predictors(source: Source, shape: tuple, x: Any, offset: Any) -> tuple[Curves, bool]:
    """Curves with this x and no y, and whether x was a single value."""
    names, several = source.model.names, isinstance(source.point, list)
    design = not several and source.point != ()
    if several and not (isinstance(x, tuple) and len(x) == len(source.point)):
        raise ValueError(f"x must be a tuple of {len(source.point)} predictors, as in the fit.")
    if design:
        columns = {str(column): column for column in getattr(x, "columns", ())}
        x = x[[columns[name] for name in names]] if columns.keys() >= {*names} else x

    parts = [numeric("x", part) for part in (x if several else [x])]
    if isinstance(parts[0], Ragged):
        if len(parts[0]) != prod(shape):
            raise ValueError(f"x has {len(parts[0])} curves, but {prod(shape)} were fitted.")
        blank: Any = Ragged(np.broadcast_to(0.0, len(parts[0].values)), parts[0].offsets)
        single = False
    else:
        if design and parts[0].shape[-1:] != source.point:
            raise ValueError(f"x must be a design matrix with {len(names)} columns.")
        points = np.broadcast_shapes(*(part.shape[: part.ndim - design] for part in parts))
        blank, single = np.broadcast_to(0.0, (*shape, *(points[-1:] or (1,)))), not points
    given = {"x": tuple(parts) if several else parts[0], "y": blank, "offset": offset}
    return Curves.read(given, ("x",) if design else ()), single
