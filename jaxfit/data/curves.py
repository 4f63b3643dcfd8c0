"""A batch's points, held where the user left them, and the form that they came in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any

import jax
import numpy as np

from jaxfit.data.arrays import Ragged, each, is_complex, numeric, offsets_of, reduce_runs, spans
from jaxfit.data.labels import Labels
from jaxfit.data.units import Units
from jaxfit.solver.points import present

_MAY_BE_COMPLEX = "x", "y", "sigma", "offset"


@dataclass(frozen=True, eq=False)
class Form:
    grid: tuple[int, ...] = ()  # an image's shape, whose pixels are a curve's points
    complex: bool = False  # each of y's values is two points: its real part, then its imaginary one
    units: Units = field(default_factory=Units)
    labels: Labels = field(default_factory=Labels)
    columns: tuple[str, ...] = ()  # of a design that was a table, or of a table's several x
    dims: tuple[Any, ...] = ()  # along which a DataArray had its points
    # For each predictor that is text, by its place in x: the label of each of its codes.
    categories: Mapping[int, Mapping[float, str]] = field(default_factory=dict)

    def restore(self, values: Any) -> Any:
        """Per-point values, ``(..., points)`` or Ragged, with one for each of y's own."""
        if isinstance(values, Ragged):
            return Ragged(_joined(values.values), values.offsets // 2) if self.complex else values
        values = _joined(values) if self.complex else values
        return values.reshape(*values.shape[:-1], *self.grid) if self.grid else values

    def take(self, index: np.ndarray) -> "Form":
        if not (self.labels.curves or isinstance(self.labels.points, list)):
            return self
        return replace(self, labels=self.labels.take(index.ravel(), index.shape))

    @classmethod
    def concatenate(cls, parts: list["Form"]) -> "Form":
        first = parts[0]
        if any((part.complex, part.units) != (first.complex, first.units) for part in parts):
            raise ValueError("Results cannot be joined if their data are in different units.")
        categories = {
            place: {code: text for part in parts for code, text in part.categories[place].items()}
            for place in first.categories
        }
        return replace(first, grid=(), labels=Labels(), dims=(), categories=categories)


PLAIN = Form()


def _joined(values: np.ndarray) -> np.ndarray:
    """Each real part with its imaginary one. A flag holds if it does for both."""
    if values.dtype == bool:
        return values[..., ::2] & values[..., 1::2]
    return np.ascontiguousarray(values).view(np.result_type(values, np.complex64))


@dataclass(frozen=True)
class Curves:
    """Columns (x, y, and sigma, where or others if given) for a flattened batch of curves.

    Each is ``(curves, points, ...)`` if the batch is dense, and ``(all points, ...)`` if it is
    ragged. Per-point results are always flat, with curve i at ``offsets[i]:offsets[i + 1]``.
    """

    columns: dict[str, Any]
    shape: tuple[int, ...]  # of the batch, as the user gave it
    ragged_offsets: np.ndarray | None = None
    form: Form = PLAIN
    inherited: tuple[int, ...] = ()  # the ``widths`` of a ragged batch that these were taken from

    @classmethod
    def read(cls, columns: dict[str, Any], matrices: Sequence[str] = ()) -> "Curves":
        """Broadcast the user's arrays against y. Those in ``matrices`` have a vector per point."""
        y = numeric("y", columns["y"])
        if isinstance(y, Ragged):
            _check_offsets(y)
            shape, offsets = (len(y),), y.offsets - y.offsets[0]
        elif y.ndim == 0:
            raise ValueError("y must have an axis of points, but it is a single number.")
        else:
            shape, offsets = y.shape[:-1], None

        def align(name: str, value: Any, matrix: bool) -> Any:
            value = y if name == "y" else numeric(name, value)
            return (_align if offsets is None else _align_ragged)(name, value, y, matrix)

        aligned: dict[str, Any] = {}
        for name, value in columns.items():
            if name == "x" and isinstance(value, tuple) and not all(map(np.isscalar, value)):
                aligned[name] = tuple(align(name, each, name in matrices) for each in value)
            elif value is not None:
                aligned[name] = align(name, value, name in matrices)
        return cls(aligned, shape, offsets)

    def __len__(self) -> int:
        return prod(self.shape)

    @property
    def dense(self) -> bool:
        return self.ragged_offsets is None

    @cached_property
    def lengths(self) -> np.ndarray:
        if self.ragged_offsets is None:
            return _repeated(self.columns["y"].shape[1], len(self))
        return np.diff(self.ragged_offsets)

    @cached_property
    def offsets(self) -> np.ndarray:
        return offsets_of(self.lengths) if self.ragged_offsets is None else self.ragged_offsets

    @cached_property
    def fingerprints(self) -> dict[np.dtype, np.ndarray]:
        """Each curve's, by precision, as the first fit of the whole batch found them."""
        return {}

    @cached_property
    def widths(self) -> dict[int, int]:
        """The classes of length that ``batch.packing`` has put the curves in, once it has."""
        return {}

    def map(self, function: Callable) -> "Curves":
        return replace(self, columns=jax.tree.map(function, self.columns))

    def flat(self) -> dict[str, Any]:
        """The columns as NumPy arrays with one axis for all points."""
        lead = 2 if self.dense else 1
        size = prod(self.columns["y"].shape)
        return self.map(lambda a: np.asarray(a).reshape(size, *a.shape[lead:])).columns

    def present(self) -> np.ndarray:
        """Flat: which points have all of their values and are not excluded by ``where``."""
        return present(self.flat(), np)

    def shaped(self, values: np.ndarray) -> Any:
        """Flat per-point values in the form that y was given in."""
        if self.ragged_offsets is None:
            return self.form.restore(values.reshape(*self.shape, self.columns["y"].shape[1]))
        return self.form.restore(Ragged(values, self.ragged_offsets))

    def total(self, values: np.ndarray) -> np.ndarray:
        """Each curve's sum of flat per-point values."""
        return reduce_runs(np.add, np.ravel(values), self.offsets, 0)

    def points_of(self, index: np.ndarray) -> np.ndarray:
        """Where these curves' points are in a flat per-point array."""
        return spans(self.offsets[index], self.lengths[index])

    def take(self, index: np.ndarray) -> "Curves":
        """A copy of some of the curves, in the shape of ``index``."""
        rows, form = index.ravel(), self.form.take(index)
        if self.dense:
            return Curves(self.map(lambda a: _take_rows(a, rows)).columns, index.shape, form=form)
        points = self.points_of(rows)
        columns = self.map(lambda a: a[points]).columns
        if index.ndim == 0:
            return Curves(jax.tree.map(lambda a: a[None], columns), (), form=form)
        widths = tuple(self.widths) or self.inherited
        return Curves(columns, rows.shape, offsets_of(self.lengths[rows]), form, widths)

    def between(self, rows: slice) -> "Curves":
        """A run of the curves, without a copy of what is on the host."""
        if rows.stop - rows.start == len(self):
            return self
        if self.ragged_offsets is None:
            return Curves(
                self.map(lambda a: _take_rows(a, rows)).columns, (rows.stop - rows.start,)
            )
        offsets = self.ragged_offsets[rows.start : rows.stop + 1]
        columns = self.map(lambda a: a[offsets[0] : offsets[-1]]).columns
        return Curves(columns, (len(offsets) - 1,), offsets - offsets[0])

    def only(self, keep: np.ndarray) -> "Curves":
        """The curves with all but the flat ``keep`` points deleted."""
        columns = jax.tree.map(lambda a: a[keep], self.flat())
        return Curves(columns, (len(self),), offsets_of(self.total(keep).astype(int)))

    @classmethod
    def concatenate(cls, parts: Sequence["Curves"]) -> "Curves":
        columns = jax.tree.map(lambda *a: np.concatenate(a), *(part.flat() for part in parts))
        lengths = np.concatenate([part.lengths for part in parts])
        form = Form.concatenate([part.form for part in parts])
        return cls(columns, lengths.shape, offsets_of(lengths), form)


def compact(column: Any) -> Any:
    """A view of a column in which each axis that is only broadcast has length one."""
    if not isinstance(column, np.ndarray):
        return column
    return column[tuple(slice(None if stride else 1) for stride in column.strides)]


def _repeated(length: int, count: int) -> np.ndarray:
    """``np.broadcast_to``, in a tenth of its time."""
    return np.ndarray(count, int, np.array(length), strides=(0,))


def _take_rows(column: Any, rows: slice | np.ndarray) -> Any:
    if not isinstance(column, np.ndarray):
        with jax.enable_x64(True):  # or JAX would round it
            return column[rows]
    if isinstance(rows, slice) or not len(column):
        return column[rows]
    shape, values = (len(rows), *column.shape[1:]), compact(column)
    taken = values[rows] if column.strides[0] else values
    return taken if taken.shape == shape and column.strides[0] else np.broadcast_to(taken, shape)


def _align(name: str, value: Any, y: Any, matrix: bool) -> Any:
    if isinstance(value, Ragged):
        if y.ndim != 2 or len(value) != len(y) or (np.diff(value.offsets) != y.shape[1]).any():
            raise ValueError(f"{name} has curves of other lengths than those of y.")
        flat = value.values[value.offsets[0] : value.offsets[-1]]
        value = flat.reshape(*y.shape, *flat.shape[1:])
    inner = value.shape[-1:] if matrix else ()
    if value.shape != (*y.shape, *inner):
        try:
            value = np.broadcast_to(value, (*y.shape, *inner))  # on the host, it takes no memory
        except ValueError:
            advice = "Points go on the last axis, and curves before it."
            if name == "x":
                advice += " Several predictors go in a tuple."
            raise ValueError(
                f"{name} has shape {value.shape}, which does not broadcast against y's {y.shape}. "
                + advice
            ) from None
    shape = prod(y.shape[:-1]), y.shape[-1], *inner
    if isinstance(value, np.ndarray):
        return value.reshape(shape)
    with jax.enable_x64(True):
        return value.reshape(shape)


def _align_ragged(name: str, value: Any, y: Ragged, matrix: bool) -> np.ndarray:
    lengths = np.diff(y.offsets)
    if not isinstance(value, Ragged):
        value = np.asarray(value)
        if value.ndim == 0:
            return np.broadcast_to(value, lengths.sum())
        if value.shape == (len(y), 1):
            return np.repeat(value[:, 0], lengths)
        if len(lengths) and (lengths == lengths[0]).all():
            dense = np.broadcast_to(0, (len(y), lengths[0]))
            return _align(name, value, dense, matrix).reshape(
                -1, *value.shape[value.ndim - matrix :]
            )
        raise ValueError(
            f"y's curves differ in length, so {name} must be a list with an array for each, one "
            f"number, or shaped ({len(y)}, 1) for a number per curve. Its shape is {value.shape}."
        )
    if len(value) != len(y):
        raise ValueError(f"{name} has {len(value)} curves, but y has {len(y)}.")
    if value.offsets is not y.offsets:
        for curve in np.flatnonzero(np.diff(value.offsets) != lengths)[:1]:
            raise ValueError(
                f"Curve {curve} has {len(value[curve])} values of {name} but {lengths[curve]} of y."
            )
    _check_offsets(value)
    return value.values[value.offsets[0] : value.offsets[-1]]


def _check_offsets(ragged: Ragged) -> None:
    edges = np.concatenate([[0], ragged.offsets, [len(ragged.values)]])
    if len(edges) < 3 or (np.diff(edges) < 0).any():
        raise ValueError("A Ragged's offsets must rise, and stay within its values.")


def read_curves(columns: dict[str, Any], form: Form, design: bool = False) -> Curves:
    """The curves for columns of numbers. With ``design``, x has a row of numbers for each point."""
    matrices = ("y_cov", "x") if design else ("y_cov",)
    if form.grid:
        columns = {
            name: value if name in matrices else _unrolled(name, value, form.grid)
            for name, value in columns.items()
        }
    if not form.complex:
        curves = Curves.read(columns, matrices)
        return Curves(curves.columns, curves.shape, curves.ragged_offsets, form)

    parts = {name: columns[name] for name in _MAY_BE_COMPLEX if columns.get(name) is not None}
    real, imag = (
        Curves.read(columns | {n: _part(n, v, side, design) for n, v in parts.items()}, matrices)
        for side in ("real", "imag")
    )
    axis = 1 if real.dense else 0
    # A value that lacks one part is missing as a whole.
    real.columns["y"], imag.columns["y"] = (
        _where_known(a.columns["y"], b.columns["y"]) for a, b in ((real, imag), (imag, real))
    )
    found = jax.tree.map(lambda a, b: _interleaved(a, b, axis), real.columns, imag.columns)
    if "x" in found and not design:
        shape = found["y"].shape
        found["x"] = (*found["x"], np.broadcast_to(np.arange(shape[-1]) % 2 == 1, shape))
    offsets = None if real.ragged_offsets is None else 2 * real.ragged_offsets
    return replace(real, columns=found, ragged_offsets=offsets, form=form)


def _unrolled(name: str, value: Any, grid: tuple[int, ...]) -> Any:
    if isinstance(value, tuple):
        return tuple(_unrolled(name, item, grid) for item in value)
    if value is None or isinstance(value, Ragged) or value.ndim == 0:
        return value
    batch = value.shape[: -len(grid)]
    try:
        spread = value.__array_namespace__().broadcast_to(value, (*batch, *grid))
    except ValueError:
        raise ValueError(
            f"{name} has shape {value.shape}, which does not broadcast against the image's {grid}."
        ) from None
    return spread.reshape(*batch, prod(grid))


def _part(name: str, value: Any, side: str, design: bool) -> Any:
    """What a column holds for the points that are real parts, or for the imaginary ones."""
    if name == "x" and not design:  # both need all of x, and the model puts it together again
        predictors = value if isinstance(value, tuple) else (value,)
        sides = ((p, s) for p in predictors for s in ("real", "imag")[: 1 + is_complex(p)])
        return tuple(_side(*pair) for pair in sides)
    return value if name == "sigma" and not is_complex(value) else _side(value, side)


def _side(value: Any, side: str) -> Any:
    return each(lambda array: getattr(array, side), value)


def _where_known(values: Any, other: Any) -> Any:
    return values.__array_namespace__().where(other == other, values, np.nan)


def _interleaved(real: Any, imag: Any, axis: int) -> Any:
    shape = (*real.shape[:axis], 2 * real.shape[axis], *real.shape[axis + 1 :])
    if axis and isinstance(real, np.ndarray) and len(real) > 1 and not real.strides[0]:
        return np.broadcast_to(_interleaved(real[:1], imag[:1], axis), shape)  # common to all
    return real.__array_namespace__().stack([real, imag], axis=axis + 1).reshape(shape)
