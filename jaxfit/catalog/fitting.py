"""Check a call, split it into what to read and how to fit, and fit a batch as it asks."""

import ast
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfit import models
from jaxfit.api.fit import fit_linear_quietly, fit_quietly
from jaxfit.catalog.batches import CurveBatch, label
from jaxfit.catalog.database import Condition, column_or_condition
from jaxfit.catalog.plates import lack_control, normalized, off_control
from jaxfit.catalog.selection import (
    MARKS,
    OF_LIMITS,
    PER_POINT,
    ReadOptions,
    Selection,
    as_names,
    is_number,
)
from jaxfit.catalog.sources import FILENAME
from jaxfit.data.arrays import Ragged
from jaxfit.data.categories import text_predictors
from jaxfit.data.labels import Labels, is_labelled
from jaxfit.data.units import split, unit_of
from jaxfit.inference.screening import OFF_CONTROL
from jaxfit.models.base import as_model
from jaxfit.noise import LIMITS
from jaxfit.parameters import Prior
from jaxfit.result import FitResult
from jaxfit.status import Status, unknown
lazy from jaxfit.mixture import fit_mixture_quietly

LINEAR = "linear"
"""As a model: an intercept and a coefficient for each column of x, through `fit_linear`."""
BATCH_POINTS = 2_000_000
MIXTURE_BATCH_POINTS = 50_000  # sampling is slow, and a batch is what a kill can lose
_MIXTURE_ONLY = ("outliers", "chains", "draws", "keep_samples")
_PRIOR_FORMS = {  # the arguments of each, and how many of them must be given
    "normal": (("mean", "width"), 2),
    "lognormal": (("mean", "width"), 2),
    "truncatednormal": (("mean", "width", "low", "high"), 2),
    "halfnormal": (("width",), 1),
    "flat": (("low", "high"), 0),
}
_PRIOR_SYNONYMS = {"gaussian": "normal", "truncnormal": "truncatednormal", "uniform": "flat"}
_ARGUMENT_SYNONYMS = {
    "loc": "mean",
    "mu": "mean",
    "scale": "width",
    "sigma": "width",
    "sd": "width",
}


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
        return {len(value) for value in _per_curve_values(self.options) if np.ndim(value)}

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of the model's parameters."""
        if self.model == LINEAR:
            return ("intercept", *(self.selection.x or ["x"]))
        return tuple(as_model(self.model, self.options.get("p0")).names)

    def data(self, curves: CurveBatch) -> dict[str, Any]:
        """The arguments of `fit` that have a value for each point."""
        columns = curves.columns
        points = {role: columns[role] for role in ("y", *PER_POINT, *LIMITS) if role in columns}
        if self.selection.limits:
            is_limit = np.any([columns[role] for role in self.selection.limits], axis=0)
            points |= self._of_limits(columns, is_limit)
        sigma = points.get("sigma", self.options.get("sigma"))
        if self.from_mag is not None:
            points |= _flux(points["y"], sigma, self.from_mag)
        elif self.selection.references:
            points |= normalized(points, sigma, curves)
        if self.selection.limits:
            points |= _completed_limits(points, is_limit, curves)
        if "keep" in columns:
            points["where"] = columns["keep"]
        first = (
            Ragged(10 ** columns["x0"], curves.offsets) if self.selection.log_x else curves["x0"]
        )
        x = _NamedPredictors([first, *(curves[f"x{i}"] for i in range(1, len(self.selection.x)))])
        x.columns = self.selection.x
        data = {role: Ragged(values, curves.offsets) for role, values in points.items()}
        return data | {"x": x if len(x) > 1 else x[0]}

    def fit(self, curves: CurveBatch) -> Any:
        """The result, or the posterior, of one batch, with its keys."""
        options = {name: value for name, value in self.options.items() if name not in OF_LIMITS}
        data = self.data(curves)
        options = _map_per_curve(partial(self._for_batch, curves), options) | data
        options["y"] = self._without_unkeyed(curves, options["y"])
        if self.selection.share_within and curves.keys and options.get("shared"):
            within = [curves.keys[name] for name in self.selection.share_within]
            options["groups"] = label(within, len(curves))
        if options.get("y_cov") is not None:
            options = {name: _dense(value) for name, value in options.items()}
        result: Any
        if self.model == LINEAR:
            result = fit_linear_quietly(_design(options.pop("x"), self.parameters), **options)
        elif self.mixture:
            result = fit_mixture_quietly(self.model, first=curves.first, **options)
        else:
            result = fit_quietly(self.model, **options)
        if self.selection.references:
            result = _against_controls(result, curves, data)
        return result.with_keys(curves.keys)

    def beside(self, rival: Callable | str) -> tuple["TableFit", "TableFit"]:
        """This call, and the same for another model. Each keeps the options for its parameters."""
        p0 = self.options.get("p0")
        model = _read_model(rival, self.selection.x)
        other = replace(
            self,
            model=model,
            options=self.options | {"p0": p0 if isinstance(p0, Mapping) else None},
        )
        own, others = {*self.parameters}, {*other.parameters}
        return self._without(others - own), other._without(own - others)

    def _without(self, names: set[str]) -> "TableFit":
        options = dict(self.options)
        for option in "p0", "bounds", "fixed", "tied", "priors":
            if isinstance(given := options.get(option), Mapping):
                options[option] = {name: given[name] for name in given if name not in names}
        options["shared"] = [n for n in as_names(options.get("shared")) if n not in names] or None
        return replace(self, options=options)

    def _for_batch(self, curves: CurveBatch, value: Any) -> Any:
        """A number, a column's name or an array for the whole table, as this batch's values."""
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

    def _of_limits(self, columns: dict[str, Any], is_limit: np.ndarray) -> dict[str, np.ndarray]:
        """y and sigma, where the limits take theirs from `limit_y` and `limit_sigma`."""
        given = self.options | columns
        return {
            role: np.where(is_limit & ~np.isnan(given[own]), given[own], given[role])
            for own, role in OF_LIMITS.items()
            if own in given
        }

    def _without_unkeyed(self, curves: CurveBatch, y: Ragged) -> Ragged:
        """Rows with an empty id may belong to any curves, so infinity marks theirs as bad data."""
        keys: Any = curves.keys
        # A wide table's later labels may be notes, which most rows lack.
        labels = [name for name in keys.column_names if name != FILENAME] if keys else []
        for name in self.selection.by or labels[:1]:
            if not (empty := _is_empty(keys[name])).any():
                continue
            unkeyed = empty[curves.curve_of_point] & curves.wanted & ~np.isnan(y.values)
            if unkeyed.any():
                warnings.warn(
                    f"Some rows have an empty {name!r}. They are not fitted, and are reported "
                    "as bad_data. Give every row its id, or leave them out with `where`.",
                    stacklevel=2,
                )
                y = Ragged(np.where(unkeyed, np.inf, y.values), curves.offsets)
        return y


def _against_controls(result: Any, curves: CurveBatch, data: dict[str, Any]) -> Any:
    """A result of normalised data, which knows what that adds: see `jaxfit.catalog.plates`."""
    y = data["y"].values
    lacking = lack_control(curves, y)
    if not isinstance(result, FitResult):
        return result._with_status(lacking, Status.NO_CONTROL)
    fits = result._fits
    status = np.where(lacking, Status.NO_CONTROL, fits.solution.status).astype(
        fits.solution.status.dtype
    )
    x = data["x"][0] if isinstance(data["x"], tuple) else data["x"]
    remembered = {
        **fits.remembered,
        OFF_CONTROL: off_control(curves, x.values, y, fits.used_points),
    }
    return FitResult(
        replace(fits, solution=fits.solution._replace(status=status), remembered=remembered)
    )


def _flux(magnitude: np.ndarray, sigma: Any, zero_point: float) -> dict[str, np.ndarray]:
    """f = 10^(0.4·(zero point − m)), and to first order σ_f = 0.4·ln 10·f·σ_m."""
    with np.errstate(over="ignore", invalid="ignore"):
        flux = 10 ** (0.4 * (zero_point - magnitude))
        flux[np.isinf(magnitude)] = np.inf  # bad data stays bad, not a flux of zero
        return {"y": flux} | ({} if sigma is None else {"sigma": 0.4 * np.log(10) * flux * sigma})


def _completed_limits(
    points: dict[str, np.ndarray], is_limit: np.ndarray, curves: CurveBatch
) -> dict[str, np.ndarray]:
    """Catalogs seldom give a limit an error, so one that has none takes a measurement's."""
    y, wanted = points["y"], curves.wanted
    if (wanted & is_limit & np.isnan(y)).any():
        warnings.warn(
            "Some limits have no value, and are left out. If it is in another column than y, or "
            "is one number, give that as `limit_y`.",
            stacklevel=2,
        )
    if "sigma" not in points:
        return {}
    sigma, usable = points["sigma"].copy(), wanted & np.isfinite(y)
    lacking = usable & is_limit & ~(sigma > 0)
    if not lacking.any():
        return {}
    warnings.warn(
        "Some limits have no error, so each takes that of the measurement in its curve that is "
        "nearest to it in y. To choose another, give `limit_sigma`.",
        stacklevel=2,
    )
    measured = usable & ~is_limit & (sigma > 0)
    nearest = _nearest(y, curves.curve_of_point, measured, lacking)
    sigma[lacking] = np.where(nearest < 0, np.nan, sigma[nearest])
    return {"sigma": sigma}


def _nearest(y: np.ndarray, curve: np.ndarray, among: np.ndarray, of: np.ndarray) -> np.ndarray:
    """For each point `of`, the one `among` its curve's that is nearest in y, or −1 for none."""
    place = curve + 1j * np.where(among | of, y, 0)  # NumPy orders these by curve, and then by y
    candidates = np.flatnonzero(among)
    candidates = candidates[np.argsort(place[candidates], kind="stable")]
    above = np.searchsorted(place[candidates], place[of])
    sides = np.append(candidates, -1)[[above - 1, above]]
    sides[curve[sides] != curve[of]] = -1
    gaps = np.where(sides < 0, np.inf, abs(y[sides] - y[of]))
    return np.choose(gaps.argmin(axis=0), sides)


def _is_empty(ids: pa.ChunkedArray) -> np.ndarray:
    if ids.type == pa.string():
        return pc.equal(pc.utf8_trim_whitespace(ids.fill_null("")), "").to_numpy()
    return ids.is_null(nan_is_null=True).to_numpy()


class _NamedPredictors(tuple):
    columns: tuple[str, ...]  # which name them in pictures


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


def _map_per_curve(change: Callable[[Any], Any], options: dict[str, Any]) -> dict[str, Any]:
    """The options, with each start, bound or other value for a curve changed."""

    def parts(value: Any) -> Any:
        if isinstance(value, Prior):
            return Prior(*map(change, value[:-1]), value.log)  # type: ignore[call-arg, misc]
        if getattr(value, "batch_shape", ()):  # any other distribution, for the mixture
            numbers = {name: _squeezed(getattr(value, name)) for name in value.arg_constraints}
            return type(value)(**{name: change(number) for name, number in numbers.items()})
        is_pair = np.iterable(value) and not isinstance(value, str)
        return tuple(map(change, value)) if is_pair else value

    options = dict(options)
    for option, each in {"p0": change, "fixed": change, "bounds": parts, "priors": parts}.items():
        given = options.get(option)
        if isinstance(given, Mapping):
            options[option] = {name: each(value) for name, value in given.items()}
        elif option == "p0" and given is not None:
            listed = np.iterable(given) and not isinstance(given, str)
            options[option] = [change(value) for value in (given if listed else [given])]
    if options.get("loss_scale") is not None:
        options["loss_scale"] = change(options["loss_scale"])
    return options


def _per_curve_values(options: dict[str, Any]) -> list[Any]:
    """Every start, bound and other value for a curve that is given."""
    values: list[Any] = []

    def note(value: Any) -> Any:
        values.append(value)
        return value

    _map_per_curve(note, options)
    return values


def _squeezed(value: Any) -> Any:
    """NumPyro gives a number an axis if another of its distribution's numbers has one."""
    return np.asarray(value).item() if np.size(value) == 1 else value


def read_call(
    model: Any,
    *,
    x: Any = None,
    y: Any = None,
    by: str | Sequence[str] | None = None,
    wide: bool = False,
    log_x: bool = False,
    where: str | None = None,
    normalize_within: str | Sequence[str] | None = None,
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
    for role in *PER_POINT, *OF_LIMITS:
        value: Any = options.get(role)
        if isinstance(value, str) or (np.ndim(value) and not isinstance(y, str)):
            per_point[role] = _columns(options.pop(role))
        elif np.ndim(value):
            raise TypeError(f"For a table, {role} is the name of a column, or one number.")
    predictors, listed_x = _read_x(x, per_point, wide)
    if log_x and ("x_sigma" in options or "x_sigma" in per_point):
        raise ValueError("log_x cannot convert x_sigma. Give x itself, and its error.")
    references = _read_references(options, normalize_within, from_mag)
    limits = _read_limits(options, per_point, from_mag is not None)
    if isinstance(priors := options.get("priors"), Mapping):
        options["priors"] = {name: _read_prior(name, p, mixture) for name, p in priors.items()}
    values = _per_curve_values(options)
    if any(
        unit_of(value) is not None
        for value in (*values, *map(options.get, (*PER_POINT, *OF_LIMITS)))
    ):
        raise TypeError(
            "A table is fitted in the units of its columns, so give p0, bounds, fixed and errors "
            "as plain numbers in those units, and not as quantities."
        )
    categorical: tuple[int, ...] = ()
    model = _read_model(model, predictors)
    if callable(model):
        known = as_model(model, options.get("p0"))
        categorical = tuple(text_predictors(known, len(predictors), len(predictors) > 1))
    selection = Selection(
        x=predictors,
        categorical=categorical,
        per_point=per_point,
        limits=limits,
        listed_x=listed_x,
        wide=wide and y is None,
        log_x=log_x,
        references=references,
        normalize_within=as_names(normalize_within),
        by=tuple(dict.fromkeys([*as_names(by), *as_names(share_within)])),
        per_curve=tuple(dict.fromkeys(value for value in values if isinstance(value, str))),
        share_within=as_names(share_within) if options.get("shared") else None,
        where=where,
        reading=ReadOptions.take(options),
    )
    return TableFit(model, selection, options, from_mag, mixture, batch_points)


def _read_model(model: Any, predictors: tuple[str, ...]) -> Any:
    return models.lookup(model, predictors) if isinstance(model, str) and model != LINEAR else model


def _columns(names: Any) -> str | tuple[str, ...]:
    return as_names(names) if np.ndim(names) else str(names)


def _read_x(
    x: Any, per_point: dict[str, Any], wide: bool
) -> tuple[tuple[str, ...], tuple[float, ...]]:
    """The columns of the predictors, or the numbers that go with a wide table's columns."""
    y = per_point.get("y")
    if wide:
        if x is not None:
            raise ValueError("With wide, the header gives x and its columns y. Leave out x and y.")
        return (), ()
    if x is None or y is None:
        raise ValueError("Name the columns x and y, or set wide if the header holds x.")
    names = [each for each in (x if np.ndim(x) else [x]) if isinstance(each, str)]
    if isinstance(y, str) or len(names) == 1 or not all(map(is_number, names)):
        return as_names(x), ()
    try:
        listed = tuple(map(float, split("x", x)[0]))
    except TypeError, ValueError:
        raise ValueError(
            "Where y is a list of columns, x is a column, or a number for each."
        ) from None
    for role, names in per_point.items():
        if isinstance(names, tuple) and len(names) != len(listed):
            raise ValueError(f"x has {len(listed)} numbers, but {role} has {len(names)} columns.")
    return (), listed


def _read_limits(
    options: dict[str, Any], per_point: dict[str, Any], in_magnitudes: bool
) -> dict[str, str | tuple[str, ...] | Condition]:
    """Move `upper_limit` and `lower_limit` out of the options, as `Selection.limits`."""
    limits: dict[str, Any] = {}
    y = per_point.get("y")
    for role, wrong_mark in zip(LIMITS, "><", strict=True):
        if (given := options.pop(role, None)) is None:
            continue
        if isinstance(given, str):
            if given == wrong_mark and not in_magnitudes:
                raise ValueError(
                    f"{role} cannot be {given!r}, which marks the other kind of limit."
                )
            limits[role] = given if given in MARKS else column_or_condition(given)
        elif isinstance(y, tuple) and np.shape(given) == (len(y),):
            limits[role] = as_names(given)
        else:
            raise TypeError(
                f'For a table, {role} is the name of a column or an expression, as "flux < lod"; '
                "or, where y is a list of columns, a column for each."
            )
    named = options.keys() | per_point.keys()
    if not limits and (idle := sorted(named & OF_LIMITS.keys())):
        raise ValueError(
            f"{idle[0]} needs upper_limit or lower_limit, to say which rows it is for."
        )
    if "limit_sigma" in named and "sigma" not in named:
        raise ValueError("limit_sigma needs sigma, the errors of the measurements.")
    return limits


def _read_references(
    options: dict[str, Any], within: Any, from_mag: float | None
) -> dict[str, tuple[str, ...] | Condition]:
    """Move `control` and `blank` out of the options, as `Selection.references`."""
    references: dict[str, tuple[str, ...] | Condition] = {}
    for role in "control", "blank":
        if (given := options.pop(role, None)) is not None:
            given = column_or_condition(given) if isinstance(given, str) else given
            references[role] = given if isinstance(given, Condition) else as_names(given)
    if "control" not in references and (references or within):
        raise ValueError(f"{'blank' if references else 'normalize_within'} needs control.")
    counts = options.get("family") in ("poisson", "binomial")
    if references and (from_mag is not None or "y_cov" in options or counts):
        raise ValueError("control cannot normalise magnitudes (from_mag), counts or a y_cov.")
    return references


def _read_prior(name: str, prior: Any, mixture: bool) -> Any:
    """A prior in a form whose numbers can be cut to each batch."""
    if isinstance(prior, str):
        return parse_prior(name, prior)
    if isinstance(prior, tuple | list) or (mixture and not getattr(prior, "batch_shape", ())):
        return prior
    try:
        return Prior(*map(_squeezed, Prior.of(prior, name)))
    except TypeError:
        if mixture:  # which takes any distribution
            return prior
        raise


def parse_prior(name: str, text: str) -> Prior:
    """The prior that text such as `lognormal(1, 0.5)` describes. It is parsed, and never run.

    An argument is a number, or the name of a column, in quotes if it has spaces.
    """
    subject = f"The prior on {name}, {text!r},"
    family, bracket, rest = text.replace("\N{MINUS SIGN}", "-").partition("(")
    try:
        call = ast.parse(f"f({rest.strip()}", mode="eval").body
    except SyntaxError, ValueError, RecursionError, MemoryError:
        call = None
    if not (bracket and isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise ValueError(f"{subject} is not of a form such as normal(10, 2) or flat(0, 5).")
    family = re.sub(r"[\s_-]", "", family.lower())
    if (family := _PRIOR_SYNONYMS.get(family, family)) not in _PRIOR_FORMS:
        raise unknown(f"kind of prior on {name}:", family, _PRIOR_FORMS)

    fields, required = _PRIOR_FORMS[family]
    nodes = dict(zip(fields, call.args, strict=False))
    nodes |= {_ARGUMENT_SYNONYMS.get(k.arg or "", k.arg or ""): k.value for k in call.keywords}
    distinct = len(nodes) == len(call.args) + len(call.keywords)
    if not (distinct and {*fields[:required]} <= nodes.keys() <= {*fields}):
        raise ValueError(f"{subject} must be written {family}({', '.join(fields)}).")
    given = {field: _prior_argument(node, subject) for field, node in nodes.items()}
    half = {"mean": 0.0, "low": 0.0} if family == "halfnormal" else {}
    return Prior(**half, **given, log=family == "lognormal")  # type: ignore[arg-type]


def _prior_argument(node: ast.expr, subject: str) -> float | str:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    text = ast.unparse(node)
    try:
        return float(text)
    except ValueError:
        if all(part.isidentifier() for part in text.split(".")):
            return text
    raise ValueError(f"{subject} has {text}, where a number or the name of a column is needed.")
