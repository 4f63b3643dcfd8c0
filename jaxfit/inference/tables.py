"""A result as a table with a row per curve."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
lazy import pyarrow as pa

from jaxfit.batch import periods
from jaxfit.inference.derive import Quantity, note_key, notes_of
from jaxfit.inference.fits import Fits
from jaxfit.inference.likelihood import p_flat
from jaxfit.status import Status, require, unknown


def columns_of(fits: Fits) -> list[tuple[str, Any]]:
    """The columns after the keys, as pyarrow or flat NumPy arrays."""
    statistics = "chi2", "dof", "n_points", "n_clipped", "x_min", "x_max"
    return [
        *estimate_columns(fits.params, fits.stderr, fits),
        *((note_key(k), _note_column(fits, k, q)) for k, q in fits.quantities.items() if q.notes),
        *((name, np.ravel(getattr(fits, name))) for name in statistics),
        ("p_flat", p_flat(fits)),
        *((name, fits.remembered[name]) for name in periods.COLUMNS if name in fits.remembered),
        ("at_bound", _at_bound_column(fits)),
        ("status", status_column(fits.solution.status)),
    ]


def estimate_columns(
    params: Mapping[str, Any], stderr: Mapping[str, Any], fits: Fits
) -> list[tuple[str, Any]]:
    """Each value and its error. A fixed parameter that is also a key is left to that column."""
    keys = () if fits.keys is None else fits.keys.column_names
    found = *fits.parameters.free, *fits.parameters.tied
    shown = {n for i, n in enumerate(fits.names) if n in keys and i not in found}
    columns = []
    for name, values in params.items():
        columns += [(name, np.ravel(values))] * (name not in shown)
        columns += [(f"{name}_err", np.ravel(stderr[name]))]
    return columns


def status_column(codes: np.ndarray) -> Any:
    return pa.array([status.name.lower() for status in Status]).take(codes.astype(np.int8))


def with_keys(columns: list[tuple[str, Any]], keys: Any, coords: Any = None) -> Any:
    """A pyarrow Table of whatever identifies each curve, then the columns."""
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
    xarray = require("xarray", "arviz")
    like = xarray.DataArray(np.empty(fits.shape)) if fits.coords is None else fits.coords
    columns = columns_of(fits)
    fields = {name: (like.dims, np.asarray(a).reshape(fits.shape)) for name, a in columns}
    return xarray.Dataset(fields, like.coords)


def _note_column(fits: Fits, name: str, quantity: Quantity) -> Any:
    return pa.array(notes_of(fits, name, quantity), pa.string())


def _at_bound_column(fits: Fits) -> Any:
    """The names on a bound. They are joined once for each combination, and not for each curve."""
    flags = np.array([np.ravel(flag) for flag in fits.at_bound.values()])
    packed = np.ascontiguousarray(np.packbits(flags, axis=0).T)
    combinations = packed.view(f"V{packed.shape[1]}").ravel()
    _, examples, kind = np.unique(combinations, return_index=True, return_inverse=True)
    joined = [",".join(np.compress(flags[:, curve], fits.names)) for curve in examples]
    return pa.array(joined, pa.string()).take(kind)


class Record(Mapping):
    """Numbers about a batch of fits, by attribute or by key, and as a table."""

    per_curve: ClassVar[tuple[str, ...]]
    _others: ClassVar[tuple[str, ...]] = ()
    _fits: Fits

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(*unknown("entry", name, self).args)
        return getattr(self, name)

    def __contains__(self, name: object) -> bool:
        return name in (*self.per_curve, *self._others)

    def __iter__(self) -> Iterator[str]:
        return iter((*self.per_curve, *self._others))

    def __len__(self) -> int:
        return len(self.per_curve) + len(self._others)

    def columns(self) -> dict[str, np.ndarray]:
        """The numbers that each curve has one of, flat and without the curves' keys."""
        return {name: np.ravel(self[name]) for name in self.per_curve}

    def to_arrow(self) -> Any:
        """A ``pyarrow.Table`` with a row per curve."""
        return with_keys(list(self.columns().items()), self._fits.keys, self._fits.coords)

    def to_pandas(self) -> Any:
        """A ``pandas.DataFrame`` with a row per curve."""
        return self.to_arrow().to_pandas(integer_object_nulls=True)

    def __repr__(self) -> str:
        kind, shape = type(self).__name__, self._fits.shape
        if shape:
            return f"<{kind} of shape {shape}: {', '.join(self)}>"
        return f"<{kind}: {', '.join(f'{name}={self[name]:.4g}' for name in self.per_curve)}>"
