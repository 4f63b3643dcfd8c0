"""Lines xarray's arrays up by dimension name, and keeps their coordinates for the result."""

import sys
from collections.abc import Mapping
from typing import Any

from jaxfit.messages import unknown


def unlabel(x: Any, y: Any, sigma: Any, options: dict[str, Any]) -> tuple:
    """Plain arrays with the points last, and a DataArray that holds the batch's coordinates."""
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
    if dim is None:
        along: Any = getattr(x[0] if isinstance(x, tuple) else x, "dims", ())
        dim = along[0] if len(along) == 1 else y.dims[-1]
    if dim not in y.dims:
        raise unknown("dimension", dim, map(str, y.dims))
    y = y.transpose(..., dim)
    batch = y.isel({dim: 0}, drop=True)

    def plain(value: Any, like: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: plain(item, like) for key, item in value.items()}
        if isinstance(value, tuple):
            return tuple(plain(item, like) for item in value)
        if not isinstance(value, xarray.DataArray):
            return value
        xarray.align(value, like, join="exact", copy=False)
        return value.broadcast_like(like).transpose(*like.dims).values

    per_curve = "p0", "bounds", "fixed", "groups", "loss_scale"
    options = {
        key: plain(value, batch if key in per_curve else y) for key, value in options.items()
    }
    return plain(x, y), y.values, plain(sigma, y), options, batch
