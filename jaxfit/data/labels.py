"""Pairs the arguments of a call by their labels: pandas' index and columns, xarray's coordinates.

Labels that have nothing in common, such as the columns ``flux_1 ...`` and ``err_1 ...``, are paired
by position. Nothing here imports pandas or xarray.
"""

import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Axis(NamedTuple):
    """The labels along one axis of an argument."""

    index: Any  # a pandas.Index
    owner: str
    is_column: bool  # whether it runs down a table's rows, one for each point
    leads: bool = True  # if not, y has no labels, and it is unknown whose order y is in


@dataclass
class Labels:
    """Those of a batch. Where y has none, they are the first argument's that has."""

    curves: Axis | None = None
    points: Axis | list[Axis | None] | None = None  # a list if each curve has its own

    @classmethod
    def of(cls, y: Any) -> "Labels":
        found = cls()
        found.per_point("y", y, leads=True)
        return found

    @classmethod
    def of_images(cls, y: Any, axes: int) -> "Labels":
        """Where y's last axes turn out to hold one curve."""
        return cls(_axis("y", y, -1 - axes, False, True))

    @classmethod
    def of_keys(cls, keys: Any) -> "Labels":
        """For the curves of a table, from the pyarrow.Table of their keys."""
        return cls(Axis(keys.to_pandas().set_index(keys.column_names).index, "the fits", False))

    def check_mask(self, mask: Any) -> None:
        """Curves are chosen by position, which a Series of flags in another order would betray."""
        if self.curves and is_labelled(mask) and mask.ndim == 1 and mask.dtype.kind == "b":
            own = _axis("the mask", mask, -1, False, False)
            if own and not _is_default(own.index) and _order(own, self.curves) is not None:
                raise _unpaired(own, self.curves, "is in another order than")

    def take(self, rows: np.ndarray, shape: tuple[int, ...]) -> "Labels":
        """For the curves at these flat positions, as a batch of this shape."""
        curves, points = self.curves if len(shape) == 1 else None, self.points
        if curves:
            curves = curves._replace(index=curves.index[rows % len(curves.index)])
        if isinstance(points, list):
            points = [points[row % len(points)] for row in rows] if shape else points[rows[0]]
        return Labels(curves, points)

    def per_curve(self, name: str, value: Any, axis: int = -1, leads: bool = False) -> Any:
        """``value`` with this axis in the order of the curves."""
        own = _axis(name, value, axis, False, leads)
        if own and not self.curves:
            self.curves = own
        elif own and self.curves:
            if _is_default(own.index) and _is_shuffled_default(self.curves.index):
                # A result's table is numbered in the order of the curves, whatever their labels.
                raise _unpaired(own, self.curves, "may or may not be in the same order as")
            return _paired(value, axis, own, self.curves)
        return value

    def by_label(self, name: str, value: Any) -> Any:
        """The entries of ``value`` for these curves, or None if its labels do not name them."""
        own = _axis(name, value, -1, False, False)
        if not (own and self.curves) or _is_default(own.index):
            return None
        if own.index.equals(self.curves.index):
            return value
        order = _order(own, self.curves)
        return None if order is None else getattr(value, "iloc", value)[order]

    def per_point(self, name: str, value: Any, kind: str = "values", leads: bool = False) -> Any:
        """``value`` in the order of the curves and their points.

        A ``"design"`` has its points on the last axis but one, and a ``"covariance"`` on both.
        """
        if type(value) is np.ndarray:
            return value
        if _holds_curves(value):
            return self.per_curve(name, value, leads=leads)
        axes = {"values": (-1,), "design": (-2,), "covariance": (-2, -1)}[kind]
        ndim = 1 if kind == "values" else 2
        if isinstance(value, list | tuple) and _has_labelled(value):
            return self._each_curve(name, value, axes, ndim, leads)
        if not is_labelled(value) or value.ndim < ndim:
            return value
        last = _axis(name, value, axes[0], value.ndim == ndim, leads)
        self._refuse_transposed(last)
        if value.ndim > ndim:
            value = self.per_curve(name, value, -1 - ndim, leads)
        if isinstance(self.points, list):
            rows = [value] * len(self.points) if value.ndim == ndim else _rows(value)
            return self._each_curve(name, rows, axes, ndim, leads)
        if not self.points:
            self.points = last
            axes = axes[1:]
        return _along(name, value, axes, self.points, value.ndim == ndim)

    def settled(self, points: bool) -> "Labels":
        """A copy for a fitted batch, whose order is known. Without ``points``, for new ones."""

        def leading(axis: Any) -> Any:
            if isinstance(axis, list):
                return list(map(leading, axis))
            return axis and axis._replace(leads=True)

        return Labels(leading(self.curves), leading(self.points) if points else None)

    def _each_curve(self, name: str, rows: Any, axes: tuple, ndim: int, leads: bool) -> Any:
        whole = [is_labelled(row) and row.ndim == ndim for row in rows]
        if not self.points:
            pairs = zip(rows, whole, strict=True)
            self.points = [
                _axis(name, row, axes[0], True, leads) if w else None for row, w in pairs
            ]
        wanted = self.points if isinstance(self.points, list) else [self.points] * len(rows)
        if len(wanted) != len(rows):
            return rows  # the shapes are checked later
        triples = zip(rows, whole, wanted, strict=True)
        return [_along(name, row, axes, axis, True) if w else row for row, w, axis in triples]

    def _refuse_transposed(self, own: Axis | None) -> None:
        if not (own and self.curves and isinstance(self.points, Axis)):
            return
        index, rows = own.index, self.curves.index
        like_rows = len(index) == len(rows) and not _is_default(index) and index.isin(rows).all()
        if like_rows and not index.isin(self.points.index).any():
            raise ValueError(
                f"{own.owner} has the labels of the index of {self.curves.owner}, whose rows are "
                "curves, where it needs those of the columns, which are points. Transpose a table "
                "that has a curve in each column, or use .to_frame() for one value per curve."
            )


def is_labelled(value: Any) -> bool:
    return isinstance(value, _labelled_types())


def by_dimension(values: list[Any], batch: Any, order: tuple = ()) -> list[Any]:
    """DataArrays with a fitted batch's dimensions first, then the points' in this ``order``."""
    xarray = sys.modules.get("xarray")
    named = [value for value in values if xarray and isinstance(value, xarray.DataArray)]
    if not xarray or not named:
        return values
    leading = () if batch is None else batch.dims
    xarray.align(*named, *[batch] * bool(leading), join="exact", copy=False)
    used = dict.fromkeys(dim for value in named for dim in value.dims)
    points = [dim for dim in dict.fromkeys((*order, *used)) if dim in used and dim not in leading]
    dims = [*(leading if used.keys() & {*leading} else ()), *(points or ["_point"] * bool(used))]
    return [
        with_dimensions(value, dims) if isinstance(value, xarray.DataArray) else value
        for value in values
    ]


def with_dimensions(value: Any, dims: Any) -> Any:
    """A DataArray with these dimensions in this order, of length one where it lacks them."""
    lacking = [dim for dim in dims if dim not in value.dims]
    return value.drop_vars(lacking, errors="ignore").expand_dims(lacking).transpose(*dims)


def _labelled_types() -> tuple[type, ...]:
    pandas, xarray = sys.modules.get("pandas"), sys.modules.get("xarray")
    if not pandas:
        return ()
    return pandas.Series, pandas.DataFrame, *([xarray.DataArray] if xarray else [])


def _has_labelled(items: Any) -> bool:
    kinds = _labelled_types()
    return bool(kinds) and any(issubclass(kind, kinds) for kind in set(map(type, items)))


def _holds_curves(value: Any) -> bool:
    """Whether this is a Series with an array in each row."""
    if not is_labelled(value) or value.ndim != 1 or value.dtype.kind != "O":
        return False
    first = next((item for item in np.asarray(value) if item is not None), 0)
    return np.ndim(first) > 0


def _rows(value: Any) -> list[Any]:
    return [getattr(value, "iloc", value)[row] for row in range(len(value))]


def _axis(name: str, value: Any, axis: int, is_column: bool, leads: bool) -> Axis | None:
    if not is_labelled(value) or value.ndim < -axis:
        return None
    if value.shape[axis] == 1 and name != "y":  # it broadcasts
        return None
    if hasattr(type(value), "iloc"):
        return Axis(value.axes[axis], name, is_column, leads)
    index = value.indexes.get(value.dims[axis])
    return None if index is None else Axis(index, name, False, leads)


def _along(name: str, value: Any, axes: tuple, wanted: Axis | None, is_column: bool) -> Any:
    for axis in axes:
        if wanted and (own := _axis(name, value, axis, is_column, False)):
            value = _paired(value, axis, own, wanted)
    return value


def _paired(value: Any, axis: int, own: Axis, wanted: Axis) -> Any:
    order = _order(own, wanted)
    if order is None:
        return value
    return getattr(value, "iloc", value)[(slice(None),) * (value.ndim + axis) + (order,)]


def _order(own: Axis, wanted: Axis) -> np.ndarray | None:
    """Where each wanted label is among an argument's own, or None to pair them by position."""
    index, target = own.index, wanted.index
    if index.equals(target):
        return None
    if index.nlevels > 1 and len({*index.names} & {*target.names}) == index.nlevels:
        index = index.reorder_levels(target.names)
    numbered = _is_default(index), _is_default(target)
    if all(numbered) or (any(numbered) and {index.dtype.kind, target.dtype.kind} - {"i", "u"}):
        return None
    order = index.unique().get_indexer(target)
    if (order < 0).all():
        return None
    same_size = len(index) == len(target)
    if index.is_unique and (order >= 0).all() and (target.is_unique or not same_size):
        if wanted.leads or (order == np.arange(len(order))).all():
            return order
        raise _unpaired(own, wanted, "is in another order than")
    # 0, 1, 2, ... is what pandas gives to values that have no labels.
    if same_size and any(numbered) and not (own.is_column and wanted.is_column):
        return None
    cause = "has other labels than" if index.is_unique else "repeats labels, and differs from"
    raise _unpaired(own, wanted, cause)


def _is_default(index: Any) -> bool:
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))


def _is_shuffled_default(index: Any) -> bool:
    return index.dtype.kind in "iu" and not _is_default(index) and _is_default(index.sort_values())


def _unpaired(own: Axis, wanted: Axis, cause: str) -> ValueError:
    return ValueError(
        f"The index of {own.owner} {cause} that of {wanted.owner}, so it is unclear which values "
        "belong together. Give them the same index, or pass .to_numpy() to pair them by position."
    )
