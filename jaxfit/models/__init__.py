"""The built-in models: plain callables that carry a data-driven guess and physical bounds."""

import re
from collections.abc import Callable

from jaxfit.models.base import Model
from jaxfit.models.binding import depletion, klotz, klotz1, michaelis_menten
from jaxfit.models.dose_response import hill, logistic5
from jaxfit.models.formula import formula_model
from jaxfit.models.series import fourier, line, polynomial
from jaxfit.models.shapes import exponential, gaussian, gaussian2d, power_law
from jaxfit.models.transients import bazin, microlens, villar
from jaxfit.status import unknown

BUILT_IN: dict[str, Model | Callable[[int], Model]] = {
    "line": line,
    "polynomial": polynomial,
    "fourier": fourier,
    "klotz1": klotz1,
    "klotz": klotz,
    "michaelis_menten": michaelis_menten,
    "hill": hill,
    "logistic5": logistic5,
    "depletion": depletion,
    "bazin": bazin,
    "villar": villar,
    "microlens": microlens,
    "gaussian": gaussian,
    "gaussian2d": gaussian2d,
    "exponential": exponential,
    "power_law": power_law,
}


def lookup(name: str, predictors: tuple[str, ...] = ()) -> Model:
    """The model that a text describes: ``"hill"``, ``"polynomial:2"`` or ``"a * x**b"``.

    In a formula, the names in ``predictors`` stand for the columns of x.
    """
    if re.fullmatch(r"\s*\w+(:\S*)?\s*", name):
        return _named(name.strip())
    return formula_model(name, tuple(predictors))


def _named(name: str) -> Model:
    family, colon, order = name.partition(":")
    if family not in BUILT_IN:
        raise unknown("model", family, BUILT_IN)
    found = BUILT_IN[family]
    if isinstance(found, Model):
        if colon:
            raise ValueError(f"The model {family} has no order: leave out {colon + order!r}.")
        return found
    if not order.isdecimal():
        raise ValueError(
            f"The model {family} needs a whole number for its order, as in {family}:2."
        )
    return found(int(order))
