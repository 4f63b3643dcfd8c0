"""Check a call, split it into what to read and how to fit, and fit a batch as it asks."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfit import models
from jaxfit.api.fit import fit_linear_quietly, fit_quietly
from jaxfit.catalog.batches import CurveBatch, label
from jaxfit.catalog.selection import PER_POINT, ReadOptions, Selection, as_names
from jaxfit.catalog.sources import FILENAME
from jaxfit.data.arrays import Ragged
from jaxfit.data.labels import Labels, is_labelled
from jaxfit.data.units import split, unit_of
from jaxfit.models.base import as_model

LINEAR = "linear"
"""As a model: an intercept and a coefficient for each column of x, through `fit_linear`."""
_BY_PARAMETER = ("p0", "bounds", "fixed")
BATCH_POINTS = 2_000_000
MIXTURE_BATCH_POINTS = 50_000  # sampling is slow, and a batch is what a kill can lose
_MIXTURE_ONLY = ("outliers", "chains", "draws", "keep_samples")


@dataclass(frozen=True)
class TableFit:
    """A call that has been checked. It travels to a cluster's workers."""

    model: Any
    """A function, a `Model`, or `LINEAR`."""
    selection: Selection
    options: dict[str, Any]
    """The keywords of `fit`, in which names of columns still stand for their values."""
    from_mag: float | None
    """The zero point, if y is in magnitudes."""
    mixture: bool
    batch_points: int

    @property
    def array_lengths(self) -> set[int]:
        """The lengths of any arrays that give a value for each curve."""
        return {len(value) for value in parameter_values(self.options) if np.ndim(value)}

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of the model's parameters."""
        if self.model == LINEAR:
            return ("intercept", *(self.selection.x or ["x"]))
        return tuple(as_model(self.model, self.options.get("p0")).names)

    def data(self, curves: CurveBatch) -> dict[str, Any]:
        """The per-point arguments of `fit`."""
        data: dict[str, Any] = {r: curves[r] for r in ("y", *PER_POINT) if r in curves.columns}
        x = tuple(curves[f"x{i}"] for i in range(max(len(self.selection.x), 1)))
        data["x"] = x if len(x) > 1 else x[0]
        if "keep" in curves.columns:
            data["where"] = curves["keep"]
        if self.from_mag is not None:
            magnitude = curves.columns["y"]
            with np.errstate(over="ignore", invalid="ignore"):
                flux = 10 ** (0.4 * (self.from_mag - magnitude))
                flux[np.isinf(magnitude)] = np.inf  # bad data stays bad, not a flux of zero
                data["y"] = Ragged(flux, curves.offsets)
                if (sigma := curves.columns.get("sigma", self.options.get("sigma"))) is not None:
                    data["sigma"] = Ragged(0.4 * np.log(10) * flux * sigma, curves.offsets)
        return data

    def fit(self, curves: CurveBatch) -> Any:
        def for_batch(value: Any) -> Any:
            if isinstance(value, str):
                return curves.constant(f"value{self.selection.per_curve.index(value)}", value)
            if not np.ndim(value):
                return value
            if curves.keys and is_labelled(value):
                paired = Labels.of_keys(curves.keys).by_label("a value for each curve", value)
                if paired is not None:
                    return np.asarray(paired)
            if len(value) < curves.first + len(curves):
                raise ValueError(f"There are more curves than the {len(value)} values given.")
            return np.asarray(value)[curves.first : curves.first + len(curves)]

        options = _map_parameter_values(for_batch, self.options) | self.data(curves)
        options["y"] = self._without_unkeyed(curves, options["y"])
        if self.selection.share_within and curves.keys:
            within = [curves.keys[name] for name in self.selection.share_within]
            options["groups"] = label(within, len(curves))
        if options.get("y_cov") is not None:
            options = {name: _dense(value) for name, value in options.items()}
        result: Any
        if self.model == LINEAR:
            result = fit_linear_quietly(_design(options.pop("x"), self.parameters), **options)
        elif self.mixture:
            from jaxfit.mixture import fit_mixture_quietly  # NumPyro is slow to import

            result = fit_mixture_quietly(self.model, first=curves.first, **options)
        else:
            result = fit_quietly(self.model, **options)
        return result.with_keys(curves.keys)

    def _without_unkeyed(self, curves: CurveBatch, y: Ragged) -> Ragged:
        """Rows with an empty id may belong to any curves, so infinity marks theirs as bad data."""
        keys: Any = curves.keys
        # A wide table's later labels may be notes, which most rows lack.
        labels = [name for name in keys.column_names if name != FILENAME] if keys else []
        for name in self.selection.by or labels[:1]:
            if not (empty := _is_empty(keys[name])).any():
                continue
            unkeyed = np.repeat(empty, np.diff(curves.offsets)) & curves.columns.get("keep", True)
            if (unkeyed := unkeyed & ~np.isnan(curves.columns["x0"] + y.values)).any():
                warnings.warn(
                    f"Some rows have an empty {name!r}. They are not fitted, and are reported "
                    "as bad_data. Give every row its id, or leave them out with `where`.",
                    stacklevel=2,
                )
                y = Ragged(np.where(unkeyed, np.inf, y.values), curves.offsets)
        return y


def _is_empty(ids: pa.ChunkedArray) -> np.ndarray:
    if ids.type == pa.string():
        return pc.equal(pc.utf8_trim_whitespace(ids.fill_null("")), "").to_numpy()
    return ids.is_null(nan_is_null=True).to_numpy()


@dataclass(frozen=True)
class _Design(Ragged):
    columns: tuple[str, ...]  # which name the coefficients, as a DataFrame's do


def _design(x: Ragged | tuple[Ragged, ...], names: tuple[str, ...]) -> Ragged:
    first, *rest = x if isinstance(x, tuple) else (x,)
    matrix = np.column_stack([np.ones(len(first.values)), *(p.values for p in (first, *rest))])
    return _Design(matrix, first.offsets, names)


def _dense(value: Any) -> Any:
    """Points as rows of one length, which is how they meet a covariance matrix."""
    if isinstance(value, tuple):
        return tuple(map(_dense, value))
    if not isinstance(value, Ragged):
        return value
    if len(set(np.diff(value.offsets))) > 1:
        raise ValueError("With y_cov, every curve needs one row of the table for each of its rows.")
    return value.values.reshape(len(value), -1)


def _map_parameter_values(change: Callable[[Any], Any], options: dict[str, Any]) -> dict[str, Any]:
    """The options, with each of their values for a curve changed."""
    options = dict(options)
    for option in _BY_PARAMETER:

        def entry(value: Any, pair: bool = option == "bounds") -> Any:
            return tuple(map(change, value)) if pair and np.iterable(value) else change(value)

        given = options.get(option)
        if isinstance(given, Mapping):
            options[option] = {name: entry(value) for name, value in given.items()}
        elif option == "p0" and given is not None:
            listed = np.iterable(given) and not isinstance(given, str)
            options[option] = [change(value) for value in (given if listed else [given])]
    if options.get("loss_scale") is not None:
        options["loss_scale"] = change(options["loss_scale"])
    return options


def parameter_values(options: dict[str, Any]) -> list[Any]:
    """Every start, bound and other value for a curve that is given."""
    values: list[Any] = []
    _map_parameter_values(values.append, options)
    return values


def read_call(
    model: Any,
    *,
    x: Any = None,
    y: Any = None,
    by: str | Sequence[str] | None = None,
    wide: bool = False,
    where: str | None = None,
    share_within: str | Sequence[str] | None = None,
    from_mag: float | None = None,
    mixture: bool = False,
    batch_points: int | None = None,
    **options: Any,
) -> TableFit:
    """Check the keywords of `fit_table`. `options` are those for reading and those of the fit."""
    if share_within and not options.get("shared"):
        raise ValueError("share_within groups the curves of a global fit, so it needs `shared`.")
    if not mixture and (unused := [name for name in _MIXTURE_ONLY if name in options]):
        raise ValueError(f"{unused[0]} is for the outlier mixture, so it needs mixture=True.")
    if from_mag is not None and options.get("y_cov") is not None:
        raise ValueError("from_mag cannot convert y_cov. Give the fluxes and their covariance.")
    if model == LINEAR and (mixture or options.get("y_cov") is not None):
        raise ValueError(f"The model {LINEAR!r} takes neither mixture nor y_cov. Use a function.")
    if model != LINEAR and (options.get("link") or options.get("offset") is not None):
        raise ValueError(f"link and offset are for the model {LINEAR!r}; others give the mean.")
    if batch_points is None:
        batch_points = MIXTURE_BATCH_POINTS if mixture else BATCH_POINTS
    if batch_points < 1:
        raise ValueError(f"batch_points must be at least 1, not {batch_points}.")

    per_point: dict[str, Any] = {} if y is None else {"y": _columns(y)}
    for role in PER_POINT:
        value: Any = options.get(role)
        if isinstance(value, str) or (np.ndim(value) and not isinstance(y, str)):
            per_point[role] = _columns(options.pop(role))
        elif np.ndim(value):
            raise TypeError(f"For a table, {role} is the name of a column, or one number.")
    predictors, listed_x = _read_x(x, per_point, wide)
    values = parameter_values(options)
    if any(unit_of(value) is not None for value in (*values, *map(options.get, PER_POINT))):
        raise TypeError(
            "A table is fitted in the units of its columns, so give p0, bounds, fixed and errors "
            "as plain numbers in those units, and not as quantities."
        )
    selection = Selection(
        x=predictors,
        per_point=per_point,
        listed_x=listed_x,
        wide=wide,
        by=tuple(dict.fromkeys([*as_names(by), *as_names(share_within)])),
        per_curve=tuple(dict.fromkeys(value for value in values if isinstance(value, str))),
        share_within=as_names(share_within) if options.get("shared") else None,
        where=where,
        reading=ReadOptions.take(options),
    )
    if isinstance(model, str) and model != LINEAR:
        model = models.lookup(model, predictors)
    return TableFit(model, selection, options, from_mag, mixture, batch_points)


def _columns(names: Any) -> str | tuple[str, ...]:
    return as_names(names) if np.ndim(names) else str(names)


def _read_x(
    x: Any, per_point: dict[str, Any], wide: bool
) -> tuple[tuple[str, ...], tuple[float, ...]]:
    """The columns of the predictors, or the numbers that go with a wide table's columns."""
    y = per_point.get("y")
    if wide:
        if x is not None or y is not None:
            raise ValueError("With wide, the header gives x and its columns y. Leave out x and y.")
        return (), ()
    if x is None or y is None:
        raise ValueError("Name the columns x and y, or set wide if the header holds x.")
    if isinstance(y, str):
        return as_names(x), ()
    try:
        listed = tuple(map(float, split("x", x)[0]))
    except (TypeError, ValueError):
        raise ValueError("Where y is a list of columns, x is a number for each of them.") from None
    for role, names in per_point.items():
        if isinstance(names, tuple) and len(names) != len(listed):
            raise ValueError(f"x has {len(listed)} numbers, but {role} has {len(names)} columns.")
    return (), listed
