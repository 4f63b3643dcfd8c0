"""A call's arguments, split into what to read and how to fit each batch of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import jaxfit
from jaxfit.catalog.curves import Curves, label
from jaxfit.catalog.request import PER_POINT, Reading, Request, as_names
from jaxfit.ragged import Ragged
from jaxfit.verbs.fit import fit_quietly
from jaxfit.verbs.linear import fit_linear_quietly

BATCH_POINTS = 2_000_000
MIXTURE_BATCH_POINTS = 50_000  # sampling is slow, and a batch is what a kill can lose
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
        return {len(value) for value in _parameter_values(self.options) if np.ndim(value)}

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
            if len(value) < curves.first + len(curves):
                raise ValueError(f"There are more curves than the {len(value)} values given.")
            return np.asarray(value)[curves.first : curves.first + len(curves)]

        options = _map_parameter_values(for_batch, self.options) | self.data(curves)
        if self.request.share_within and curves.keys:
            within = [curves.keys[name].combine_chunks() for name in self.request.share_within]
            options["groups"] = label(within, len(curves))
        if options.get("y_cov") is not None:
            options = {name: _dense(value) for name, value in options.items()}
        result: Any
        if self.model == LINEAR:
            result = fit_linear_quietly(_design(options.pop("x"), self.request.x), **options)
        elif self.mixture:
            from jaxfit.bayes import fit_mixture_quietly  # NumPyro is slow to import

            result = fit_mixture_quietly(self.model, first=curves.first, **options)
        else:
            result = fit_quietly(self.model, **options)
        return replace(result, keys=curves.keys)


@dataclass(frozen=True)
class _Design(Ragged):
    columns: tuple[str, ...]  # which name the coefficients, as a DataFrame's do


def _design(x: Ragged | tuple[Ragged, ...], names: tuple[str, ...]) -> Ragged:
    first, *rest = x if isinstance(x, tuple) else (x,)
    matrix = np.column_stack([np.ones(len(first.values)), *(p.values for p in (first, *rest))])
    return _Design(matrix, first.offsets, ("intercept", *(names or ["x"])))


def _dense(value: Any) -> Any:
    """Points as rows of one length, which is how they meet a covariance matrix."""
    if isinstance(value, tuple):
        return tuple(map(_dense, value))
    if not isinstance(value, Ragged):
        return value
    if len(set(np.diff(value.offsets))) > 1:
        raise ValueError("With y_cov, every curve needs one row of the table for each of its rows.")
    return value.values.reshape(len(value), -1)


def make_job(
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
) -> Job:
    if share_within and not options.get("shared"):
        raise ValueError("share_within groups the curves of a global fit, so it needs `shared`.")
    if "groups" in options:
        raise TypeError("For a table, name the columns that define the groups in share_within.")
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
    values = _parameter_values(options)
    request = Request(
        x=predictors,
        per_point=per_point,
        listed_x=listed_x,
        wide=wide,
        by=tuple(dict.fromkeys([*as_names(by), *as_names(share_within)])),
        per_curve=tuple(dict.fromkeys(value for value in values if isinstance(value, str))),
        share_within=as_names(share_within) if options.get("shared") else None,
        where=where,
        reading=Reading.take(options),
    )
    if isinstance(model, str) and model != LINEAR:
        model = jaxfit.models.lookup(model)
    return Job(model, request, options, from_mag, mixture, batch_points)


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
        return as_names(_columns(x)), ()
    try:
        listed = tuple(map(float, np.asarray(x)))
    except (TypeError, ValueError):
        raise ValueError("Where y is a list of columns, x is a number for each of them.") from None
    for role, names in per_point.items():
        if isinstance(names, tuple) and len(names) != len(listed):
            raise ValueError(f"x has {len(listed)} numbers, but {role} has {len(names)} columns.")
    return (), listed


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


def _parameter_values(options: dict[str, Any]) -> list[Any]:
    values: list[Any] = []
    _map_parameter_values(values.append, options)
    return values
