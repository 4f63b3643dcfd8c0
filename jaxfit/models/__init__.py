"""The built-in models: plain callables that carry a data-driven guess and physical bounds."""

import re
from collections.abc import Callable, Sequence

from jaxfit.models.assays import (
    association,
    association_dissociation,
    biphasic,
    boltzmann,
    competition,
    competitive_inhibition,
    dissociation,
    klotz_signal,
    mixed_inhibition,
    noncompetitive_inhibition,
    total_and_nonspecific,
    total_binding,
    two_sites,
    uncompetitive_inhibition,
)
from jaxfit.models.asteroids import hg, hg1g2
from jaxfit.models.base import Model
from jaxfit.models.binding import depletion, klotz, klotz1, michaelis_menten
from jaxfit.models.dose_response import hill, logistic5
from jaxfit.models.formula import Operation, Parser, formula_model
from jaxfit.models.series import fourier, line, polynomial
from jaxfit.models.shapes import exponential, gaussian, gaussian2d, power_law
from jaxfit.models.templates import template as template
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
    "biphasic": biphasic,
    "klotz_signal": klotz_signal,
    "total_binding": total_binding,
    "total_and_nonspecific": total_and_nonspecific,
    "two_sites": two_sites,
    "competition": competition,
    "competitive_inhibition": competitive_inhibition,
    "uncompetitive_inhibition": uncompetitive_inhibition,
    "noncompetitive_inhibition": noncompetitive_inhibition,
    "mixed_inhibition": mixed_inhibition,
    "boltzmann": boltzmann,
    "association": association,
    "dissociation": dissociation,
    "association_dissociation": association_dissociation,
    "bazin": bazin,
    "villar": villar,
    "microlens": microlens,
    "hg": hg,
    "hg1g2": hg1g2,
    "gaussian": gaussian,
    "gaussian2d": gaussian2d,
    "exponential": exponential,
    "power_law": power_law,
}


def lookup(name: str, predictors: Sequence[str] = ()) -> Model:
    """The model that a text describes.

    Parameters
    ----------
    name : str
        A built-in's name, as ``"hill"`` or ``"polynomial:2"``; a sum or product of such names, as
        ``"gaussian + line"``; or a formula, as ``"a * x**b"``.
    predictors : sequence of str, optional
        The names that stand in a formula for the columns of x.

    Returns
    -------
    Model

    Examples
    --------
    >>> lookup("gaussian + polynomial:1")
    (gaussian + polynomial:1)(x, amplitude, center, width, baseline, c1)
    >>> lookup("bmax * dose / (kd + dose)", predictors=["dose"]).names
    ('bmax', 'kd')
    """
    if re.fullmatch(r"\s*\w+(:[\w.-]*)?\s*", name):
        return _named(name.strip())
    # A formula has a predictor in it, so text that has none and names a built-in is not one.
    words = set(re.findall(r"\w+", name))
    has_predictor = words & {"x", "x1", *predictors} or re.search("[=~`]", name)
    if words & set(BUILT_IN) and not has_predictor:
        return _combination(name)
    for term in {term.strip() for term in re.sub(r"\(.*\)", "()", name).split("+")} & {
        *BUILT_IN
    } - {*predictors}:
        raise ValueError(
            f"In the formula {name!r}, {term} would be a constant to fit, and not the built-in "
            f"model. To add that model, write models.{term} + 'formula' in Python, or name only "
            "built-ins, as in 'gaussian + line'. For a parameter, choose another name."
        )
    return formula_model(name, tuple(predictors))


def _combination(text: str) -> Model:
    """A sum or product of built-ins, by their names."""
    quoted = re.sub(r"(\w+)(?::(\w+)|\((\d+)\))", r"`\1:\2\3`", text)
    expression = Parser(quoted).expression()
    allowed = Operation("Add", 2), Operation("Mult", 2)
    if not all(isinstance(step, str) or step in allowed for step in expression.steps):
        raise ValueError(
            f"{text!r} has no x, so it is not a formula, and built-in models can only be added or "
            "multiplied, as in 'gaussian + line'. For a dip, the amplitude is negative."
        )
    return expression({name: _named(name) for name in expression.names})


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
