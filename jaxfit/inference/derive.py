"""Functions of the parameters, with their errors by linear propagation."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.batch.map_curves import map_curves
from jaxfit.batch.source import Source, source_for
from jaxfit.data.curves import Curves
from jaxfit.inference.fits import Fits, fixed_names, has_scatter, has_solution
from jaxfit.inference.propagation import Variance, covariance_root, scaled_error
from jaxfit.models.base import Model
from jaxfit.models.dose_response import WithinDoses, note_codes, within_doses
from jaxfit.solver.points import Chunk
from jaxfit.solver.problem import Problem, Setup, Squares
from jaxfit.status import unknown

RANGE = "x_min", "x_max", "x_min_positive"


class Quantity(NamedTuple):
    """A function of the parameters, as a model of a single point whose x is the curve's RANGE."""

    source: Source
    positive: bool  # its intervals are on the log scale
    angle: bool = False  # it is in radians, and its intervals run on across the turn's end
    extended: Source | None = None  # the same, if that differs when carried on beyond the doses
    notes: tuple[str, ...] = ()  # for a dose that has a value only within those: see WithinDoses

    @property
    def smooth(self) -> Source:
        """The function for a search to follow, which does not end where the doses do."""
        return self.extended or self.source


def shortest_turn(difference: Any) -> Any:
    """A difference of angles, brought within ±π."""
    return (difference + np.pi) % (2 * np.pi) - np.pi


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
        if name in fits.names:
            raise ValueError(
                f"{name} is a parameter already, so it cannot name a derived quantity."
            )
        if isinstance(wanted, str) and not model.quantities:
            raise ValueError(
                f"The model {model.name} has no quantities of its own. Give a function of its "
                f"parameters instead: derive({name}=function)."
            )
        if isinstance(wanted, str) and wanted not in model.quantities:
            raise unknown(f"quantity of {model.name}:", wanted, model.quantities)
        if not isinstance(wanted, str) and not callable(wanted):
            raise TypeError(f"{name} must be a function of the parameters, not {wanted!r}.")
        own = isinstance(wanted, str)
        others = () if own else tuple((k, q.source.model.function) for k, q in found.items())
        formula = _Formula(model, has_scatter(fits), fixed, name, wanted, others)
        function = model.quantities[wanted] if own else wanted
        notes = function.notes if isinstance(function, WithinDoses) else ()
        found[name] = Quantity(
            _traced(formula, fits),
            positive=own and wanted in model.positive_quantities,
            angle=own and wanted in model.angles,
            extended=_traced(replace(formula, extrapolate=True), fits) if has_doses else None,
            notes=notes,
        )
    return {name: quantity for name, quantity in found.items() if quantity is not earlier.get(name)}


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
    return replace(
        fits,
        derived={**fits.derived, **found},
        remembered={**fits.remembered, **codes},
        quantities={**fits.quantities, **quantities},
    )


def evaluate(
    fits: Fits, quantities: Mapping[str, Quantity]
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each quantity's flat values and standard errors. One that has notes is extrapolated."""
    solution, count = fits.solution, len(fits.solution.cost)
    if not count or not quantities:
        return dict.fromkeys(quantities, (np.empty(0), np.empty(0)))
    x = np.stack([getattr(solution, name) for name in RANGE], -1)[:, None]
    curves = Curves({"x": x, "y": np.broadcast_to(0.0, (count, 1))}, (count,))
    rows = covariance_root(fits).under(fits.values[: len(fits.names)])
    found = {}
    for name, quantity in quantities.items():
        source = quantity.smooth if quantity.notes else quantity.source
        setup = Setup(None, Squares(), fits.setup.free, qr=not source.model.built_in)
        chunk = Chunk({}, curves.lengths, {"start": rows})
        value, variance = map_curves(_Propagate(setup, len(fits.names)), source, curves, chunk)[0]
        value = np.where(has_solution(fits), value, np.nan)
        error = scaled_error(variance, solution.dispersion)
        found[name] = value, np.where(np.isfinite(value), error, np.nan)
    return found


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
        return (0 - rows[0, -1], self.spread(chunk).variance(rows[:, :-1])[0]), None


@dataclass(frozen=True)
class _Formula:
    """Calls a function with whatever it asks for by name."""

    model: Model
    scatter: bool  # whether the intrinsic variance follows the model's parameters
    fixed: frozenset[str]
    name: str
    function: Callable | str
    others: tuple[tuple[str, Any], ...]  # the formulas of the quantities before it
    extrapolate: bool = False  # whether a dose has a value beyond those that were tested

    def as_model(self, built_in: bool = False) -> Model:
        names = (*self.model.names, *["scatter"] * self.scatter)
        return Model(self, self.name, names, built_in=built_in)

    def __call__(self, x: Array, *values: Array) -> Array:
        params = dict(zip(self.model.names, values, strict=False))
        known: dict[str, Any] = {**dict(zip(RANGE, x[0], strict=True)), **params}
        if self.scatter:
            known["scatter"] = jnp.sqrt(values[-1])
        own, others = self.model.quantities, dict(self.others)
        function = own[self.function] if isinstance(self.function, str) else self.function
        asked, doses = {}, False
        if isinstance(function, WithinDoses):
            function, known["fixed"], doses = function.dose, self.fixed, True
        for name, argument in inspect.signature(function).parameters.items():
            if argument.kind is argument.VAR_KEYWORD:
                asked.update(params)
            elif name in known:
                asked[name] = known[name]
            elif name in others:
                asked[name] = replace(others[name], extrapolate=self.extrapolate)(x, *values)
            elif name in own and name != self.function:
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
