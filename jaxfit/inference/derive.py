"""Functions of the parameters, with their errors by linear propagation."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.batch.map_curves import map_curves
from jaxfit.batch.source import Source, source_for
from jaxfit.data.curves import Curves
from jaxfit.inference.bands import reading_errors
from jaxfit.inference.fits import Fits, fixed_names, has_solution
from jaxfit.inference.propagation import Root, Variance, covariance_root, scaled_error
from jaxfit.inference.refits import blocks
from jaxfit.inference.residuals import FitsSample
from jaxfit.models.base import Model, python_name
from jaxfit.models.dose_response import WithinDoses, auc, note_codes, within_doses
from jaxfit.parameters import Parameters, signature_of
from jaxfit.solver.objective import LeastSquares
from jaxfit.solver.points import Chunk
from jaxfit.solver.problem import Problem, Setup
from jaxfit.status import unknown

RANGE = "x_min", "x_max", "x_min_positive"
_BLOCK = 2**19  # points worked on at a time
_PERCENT = r"(?<=^ec)\d+(\.\d+)?"


class Quantity(NamedTuple):
    """A function of the parameters, as a model of a single point whose x is the curve's RANGE."""

    source: Source
    positive: bool  # its intervals are on the log scale
    angle: bool = False  # it is in radians, and its intervals run on across the turn's end
    extended: Source | None = None  # the same, if that differs when carried on beyond the doses
    is_auc: bool = False  # it is the curve's mean over the log doses
    notes: tuple[str, ...] = ()  # for a dose that has a value only within those: see WithinDoses

    @property
    def smooth(self) -> Source:
        """The function for a search to follow, which does not end where the doses do."""
        return self.extended or self.source


def read_quantities(
    fits: Fits, names: Sequence[Any], functions: Mapping[str, Any]
) -> dict[str, Quantity]:
    """Check and trace what ``derive`` was asked for."""
    model, earlier, found = fits.model, fits.quantities, dict(fits.quantities)
    has_doses = any(isinstance(function, WithinDoses) for function in model.quantities.values())
    fixed = fixed_names(fits) if has_doses else frozenset()
    for name in names:
        if not isinstance(name, str):
            raise TypeError(
                "derive takes the model's own quantities as strings, and functions by keyword, as "
                'in derive("ic50", ratio=function).'
            )
    for name, wanted in {**dict(zip(names, names, strict=True)), **functions}.items():
        if name in fits.names and name == wanted and _own_quantity(model, name):
            continue  # ec50 is among the ecNN, and is there already
        if name in fits.names:
            raise ValueError(
                f"{name} is a parameter already, so it cannot name a derived quantity."
            )
        if isinstance(wanted, str) and not model.quantities:
            raise ValueError(
                f"The model {model.name} has no quantities of its own. Give a function of its "
                f"parameters instead: derive({name}=function)."
            )
        if isinstance(wanted, str) and not _own_quantity(model, wanted):
            raise unknown(f"quantity of {model.name}:", wanted, model.quantities)
        if not isinstance(wanted, str) and not callable(wanted):
            raise TypeError(f"{name} must be a function of the parameters, not {wanted!r}.")
        own = isinstance(wanted, str)
        others = () if own else tuple((k, q.source.model.function) for k, q in found.items())
        formula = _Formula(model, *_noise_names(fits), fixed, name, wanted, others)
        function = _own_quantity(model, wanted) if own else wanted
        notes = function.notes if isinstance(function, WithinDoses) else ()
        found[name] = Quantity(
            _traced(formula, fits),
            positive=own and _family_of(model, wanted) in model.positive_quantities,
            angle=own and wanted in model.angles,
            extended=_traced(replace(formula, extrapolate=True), fits) if has_doses else None,
            is_auc=function is auc,
            notes=notes,
        )
    return {name: quantity for name, quantity in found.items() if quantity is not earlier.get(name)}


def _family_of(model: Model, name: str) -> str:
    """The key in the model's quantities. One such as ``ecNN`` stands for any percentage."""
    return name if name in model.quantities else re.sub(_PERCENT, "NN", name, count=1)


def _own_quantity(model: Model, name: str) -> Any:
    """The function for one of the model's own quantities, or None."""
    function = model.quantities.get(key := _family_of(model, name))
    if function is None or not re.search(r"^ecNN(_\d+)?$", key):
        return function
    percent = float(number[0]) if (number := re.search(_PERCENT, name)) else 0
    if not 0 < percent < 100:
        raise ValueError(f"{key} needs a percentage between 0 and 100, as in ec90, not {name}.")
    return partial(function, percent)


def with_ties(fits: Fits) -> Fits:
    """The fits with their tied parameters worked out, which are reported as quantities are."""
    return with_quantities(fits, tied_quantities(fits))


def tied_quantities(fits: Fits) -> dict[str, Quantity]:
    """Each tied parameter, as a function of the others."""
    model, quantities = fits.model, {}
    for name, function in model.ties.items():
        formula = _Formula(model, *_noise_names(fits), frozenset(), name, function, ())
        quantities[name] = Quantity(_traced(formula, fits), positive=False)
    return quantities


def covariance_with_ties(fits: Fits) -> np.ndarray:
    """``(P, P, curves)``: G·cov·Gᵀ, where G holds every parameter's derivatives by the free."""
    cov, free = np.array(fits.covariance), list(fits.parameters.free)
    if not cov.size:
        return cov
    root = covariance_root(fits)
    for index in fits.parameters.tied:
        name = fits.names[index]
        gradient = _propagate(fits, fits.quantities[name].source, root)[2][:, None]
        with np.errstate(invalid="ignore"):  # an undetermined one matters only if it is used
            cov[index] = cov[:, index] = np.where(gradient == 0, 0, gradient * cov[free]).sum(0)
        cov[index, index] = fits.derived[name][1] ** 2
    return cov


def _noise_names(fits: Fits) -> tuple[tuple[str, ...], tuple[int, ...]]:
    return fits.names[fits.parameters.n_model :], fits.parameters.squared


def _traced(formula: "_Formula", fits: Fits) -> Source:
    own = isinstance(formula.function, str) and fits.model.built_in
    wrapped = _own_model(formula) if own else formula.as_model()
    source = source_for(wrapped, (len(RANGE),), fits.source.dtype)
    source.for_length(1)  # now, while its closure holds what the caller meant
    return source


def with_quantities(fits: Fits, quantities: Mapping[str, Quantity]) -> Fits:
    """The fits with these quantities' values and errors, and the codes of any notes on them."""
    found, codes, solution = evaluate(fits, quantities), {}, fits.solution
    for name in (name for name, quantity in quantities.items() if quantity.notes):
        code = note_codes(found[name][0], solution.x_min_positive, solution.x_max)
        codes[note_key(name)] = np.where(has_solution(fits), code, 0).astype(np.int8)
        value, error = (np.where(code == 0, array, np.nan) for array in found[name])
        found[name] = value, error
    for name in (
        name for name, quantity in quantities.items() if quantity.is_auc and fits.snapshot
    ):
        value, error = found[name]
        for rows, part in blocks(fits, _BLOCK, ~np.ravel(fits.ok)):
            with np.errstate(all="ignore"):
                error[rows] = np.fmin(error[rows], _auc_error_bound(part))
    return replace(
        fits,
        derived={**fits.derived, **found},
        remembered={**fits.remembered, **codes},
        quantities={**fits.quantities, **quantities},
    )


def _auc_error_bound(fits: Fits) -> np.ndarray:
    """An error for the mean over log doses that needs no parameter to be determined.

    It is that of the trapezoid rule on the points, Σ w²σ², together with the doubt about where
    between two doses the curve makes its change Δ, which adds (Δ·gap)²/12.
    """
    sample = FitsSample(fits)
    curve, x = sample.each(np.arange(len(sample.curves))), sample.columns["x"].astype(float)
    points = np.flatnonzero(sample.used & (x > 0))
    points = points[np.lexsort((x[points], curve[points]))]
    curve, log, mean = curve[points], np.log(x[points]), sample.mean[points]
    variance = reading_errors(fits, mean, fits.noise.settings_of(sample.curves)[points], curve) ** 2

    # Replicates are averaged, which leaves one entry for each dose.
    firsts = np.flatnonzero(np.diff(curve, prepend=-1) | (np.diff(log, prepend=0) != 0))
    variance = 1 / np.add.reduceat(1 / variance, firsts) if len(firsts) else variance
    curve, log, mean = curve[firsts], log[firsts], mean[firsts]
    gap = np.where(np.diff(curve, append=-1) == 0, np.diff(log, append=0), 0)  # to the next dose
    terms = ((gap + np.roll(gap, 1)) / 2) ** 2 * variance + (
        np.diff(mean, append=0) * gap
    ) ** 2 / 12
    squares, span = (np.bincount(curve, each, len(sample.curves)) for each in (terms, gap))
    return np.sqrt(squares) / span


def evaluate(
    fits: Fits, quantities: Mapping[str, Quantity]
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each quantity's flat values and standard errors. One that has notes is extrapolated."""
    solution, count = fits.solution, len(fits.solution.cost)
    if not count or not quantities:
        return dict.fromkeys(quantities, (np.empty(0), np.empty(0)))
    root, found = covariance_root(fits), {}
    for name, quantity in quantities.items():
        value, variance, _ = _propagate(
            fits, quantity.smooth if quantity.notes else quantity.source, root
        )
        value = np.where(has_solution(fits), value, np.nan)
        error = scaled_error(variance, solution.dispersion)
        found[name] = value, np.where(np.isfinite(value), error, np.nan)
    return found


def x_ranges(fits: Fits) -> np.ndarray:
    """``(3, curves)``: each curve's RANGE, which is the x of a quantity."""
    return np.stack([getattr(fits.solution, name) for name in RANGE])


def _propagate(fits: Fits, source: Source, root: Root) -> tuple[np.ndarray, ...]:
    """A quantity's values, variances for a unit dispersion, and ``(P, curves)`` gradients."""
    count, size = len(fits.solution.cost), len(fits.names)
    curves = Curves(
        {"x": x_ranges(fits).T[:, None], "y": np.broadcast_to(0.0, (count, 1))}, (count,)
    )
    parameters = Parameters(fits.names, size, fits.parameters.free)
    kernel = _Propagate(Setup(None, LeastSquares(), parameters, qr=not source.model.built_in))
    chunk = Chunk({}, curves.lengths, root.inputs(fits.values[:size]))
    return map_curves(kernel, source, curves, chunk)[0]


def notes_of(fits: Fits, name: str, quantity: Quantity) -> np.ndarray:
    """For each curve, why the quantity has no value, or None."""
    if not quantity.notes:
        return np.full(len(fits.solution.cost), None)
    return np.array([None, *quantity.notes])[fits.remembered[note_key(name)]]


def note_key(name: str) -> str:
    return f"{name}_note"


class _Propagate(Variance):
    def look(self, problem: Problem, params: Array, chunk: Chunk) -> tuple[Any, None]:
        rows = problem.rows(params)[:1]
        return (0 - rows[0, -1], Root.of(chunk).variance(rows[:, :-1])[0], rows[0, :-1]), None


@dataclass(frozen=True)
class _Formula:
    """Calls a function with whatever it asks for by name."""

    model: Model
    of_noise: tuple[str, ...]  # the parameters that follow the model's
    squared: tuple[int, ...]  # those that arrive as their squares
    fixed: frozenset[str]
    name: str
    function: Callable | str
    others: tuple[tuple[str, Any], ...]  # the formulas of the quantities before it
    extrapolate: bool = False  # whether a dose has a value beyond those that were tested

    def as_model(self, built_in: bool = False) -> Model:
        names = (*self.model.names, *self.of_noise)
        return Model(self, self.name, names, built_in=built_in)

    def __call__(self, x: Array, *values: Array) -> Array:
        params = dict(zip(self.model.names, values, strict=False))
        params |= {name: function(**params) for name, function in self.model.ties.items()}
        known: dict[str, Any] = {**dict(zip(RANGE, x[0], strict=True)), **params}
        for index, name in enumerate(self.of_noise, len(params)):
            known[name] = jnp.sqrt(values[index]) if index in self.squared else values[index]
        own, others, function = self.model.quantities, dict(self.others), self.function
        if isinstance(function, str):
            function = _own_quantity(self.model, function)
        assert callable(function)
        asked, doses = {}, False
        if isinstance(function, WithinDoses):
            function, known["fixed"], doses = function.dose, self.fixed, True
        spelt = {python_name(name): name for name in known}
        for name, argument in signature_of(function).parameters.items():
            if argument.kind is argument.VAR_KEYWORD:
                asked.update(params)
            elif name in spelt:
                asked[name] = known[spelt[name]]
            elif name in others:
                asked[name] = replace(others[name], extrapolate=self.extrapolate)(x, *values)
            elif _own_quantity(self.model, name) and name != self.function:
                asked[name] = replace(self, name=name, function=name, others=())(x, *values)
            elif argument.default is argument.empty:
                raise unknown(f"argument of {self.name}:", name, [*known, *{**own, **others}])
        value = function(**asked)
        if value is None or isinstance(value, tuple | list | dict) or jnp.size(value) != 1:
            raise ValueError(f"The function for {self.name} must return one number.")
        if doses and not self.extrapolate:
            value = within_doses(value, known["x_min_positive"], known["x_max"])
        return jnp.reshape(value, ())


@lru_cache(maxsize=256)
def _own_model(formula: _Formula) -> Model:
    return formula.as_model(built_in=True)
