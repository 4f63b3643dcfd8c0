"""Fit a batch of curves as a call asked."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfit.api.fit import fit_linear_quietly, fit_quietly
from jaxfit.catalog.curves import Curves
from jaxfit.catalog.files import FILENAME
from jaxfit.catalog.grouping import label
from jaxfit.catalog.request import PER_POINT, Request
from jaxfit.data.arrays import Ragged
from jaxfit.data.labels import Labels, is_labelled
from jaxfit.models.base import as_model

LINEAR = "linear"
"""As a model: an intercept and a coefficient for each column of x, through `fit_linear`."""
_BY_PARAMETER = ("p0", "bounds", "fixed")


@dataclass(frozen=True)
class Job:
    model: Any
    request: Request
    options: dict[str, Any]
    """The keywords of `fit`, in which names of columns still stand for their values."""
    from_mag: float | None
    mixture: bool
    batch_points: int

    @property
    def array_lengths(self) -> set[int]:
        """The lengths of any arrays that give a value for each curve."""
        return {len(value) for value in parameter_values(self.options) if np.ndim(value)}

    @property
    def parameters(self) -> tuple[str, ...]:
        if self.model == LINEAR:
            return ("intercept", *(self.request.x or ["x"]))
        return tuple(as_model(self.model, self.options.get("p0")).names)

    def data(self, curves: Curves) -> dict[str, Any]:
        """The per-point arguments of `fit`."""
        data: dict[str, Any] = {r: curves[r] for r in ("y", *PER_POINT) if r in curves.columns}
        x = tuple(curves[f"x{i}"] for i in range(max(len(self.request.x), 1)))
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

    def fit(self, curves: Curves) -> Any:
        def for_batch(value: Any) -> Any:
            if isinstance(value, str):
                return curves.constant(f"value{self.request.per_curve.index(value)}", value)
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
        options["y"] = self._without_strays(curves, options["y"])
        if self.request.share_within and curves.keys:
            within = [curves.keys[name] for name in self.request.share_within]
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

    def _without_strays(self, curves: Curves, y: Ragged) -> Ragged:
        """Rows with an empty id may belong to any curves, so infinity marks theirs as bad data."""
        keys: Any = curves.keys
        # A wide table's later labels may be notes, which most rows lack.
        labels = [name for name in keys.column_names if name != FILENAME] if keys else []
        for name in self.request.by or labels[:1]:
            if not (empty := _is_empty(keys[name])).any():
                continue
            stray = np.repeat(empty, np.diff(curves.offsets)) & curves.columns.get("keep", True)
            if (stray := stray & ~np.isnan(curves.columns["x0"] + y.values)).any():
                warnings.warn(
                    f"Some rows have an empty {name!r}. They are not fitted, and are reported "
                    "as bad_data. Give every row its id, or leave them out with `where`.",
                    stacklevel=2,
                )
                y = Ragged(np.where(stray, np.inf, y.values), curves.offsets)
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
    """The options, with each start, limit and fixed value changed."""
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
    return options


def parameter_values(options: dict[str, Any]) -> list[Any]:
    """Every start, limit and fixed value that is given."""
    values: list[Any] = []
    _map_parameter_values(values.append, options)
    return values
