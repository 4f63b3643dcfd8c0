"""A result as a table with a row per curve."""

from typing import Any

import numpy as np

from jaxfit.fits import Fits
from jaxfit.inference.likelihood import p_flat
from jaxfit.status import Status


def columns_of(fits: Fits) -> list[tuple[str, Any]]:
    """The columns after the keys, as pyarrow or flat NumPy arrays."""
    import pyarrow as pa

    columns = []
    for name, values in fits.params.items():
        columns += [(name, np.ravel(values)), (f"{name}_err", np.ravel(fits.stderr[name]))]
    for name in "chi2", "dof", "n_points", "n_clipped", "x_min", "x_max":
        columns.append((name, np.ravel(getattr(fits, name))))
    flags = np.packbits([np.ravel(flag) for flag in fits.at_bound.values()], axis=0)
    kinds, kind = np.unique(
        np.ascontiguousarray(flags.T).view(f"V{len(flags)}"), return_inverse=True
    )
    names = np.array(fits.names)
    bounded = [
        ",".join(names[np.unpackbits(np.frombuffer(k, np.uint8))[: len(names)] > 0]) for k in kinds
    ]
    statuses = pa.array([status.name.lower() for status in Status])
    return [
        *columns,
        ("p_flat", p_flat(fits)),
        ("at_bound", pa.array(bounded, pa.string()).take(kind.ravel())),
        ("status", statuses.take(fits.solution.status.astype(np.int8))),
    ]


def with_keys(columns: list[tuple[str, Any]], keys: Any, coords: Any = None) -> Any:
    """A pyarrow Table of whatever identifies each curve, then the columns."""
    import pyarrow as pa

    if coords is not None:
        names = [*coords.dims, *(name for name in coords.coords if name not in coords.dims)]
        spread = [coords[name].broadcast_like(coords).transpose(*coords.dims) for name in names]
        columns = [*((str(a.name), a.values.ravel()) for a in spread), *columns]
    elif keys is not None:
        columns = [*zip(keys.column_names, keys.columns, strict=True), *columns]
    names = [name for name, _ in columns]
    for name in {name for name in names if names.count(name) > 1}:
        raise ValueError(f"Two columns would be called {name!r}: rename that key or parameter.")
    return pa.table(dict(columns))


def to_xarray(fits: Fits) -> Any:
    import xarray

    like = xarray.DataArray(np.empty(fits.shape)) if fits.coords is None else fits.coords
    fields = {name: (like.dims, np.asarray(a).reshape(fits.shape)) for name, a in columns_of(fits)}
    return xarray.Dataset(fields, like.coords)
