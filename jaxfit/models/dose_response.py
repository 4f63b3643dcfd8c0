"""Hill-type curves."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.data.units import ONE, X, Y
from jaxfit.models.base import built_in
from jaxfit.models.guesses import concentrations, log_range
from jaxfit.solver.points import Summary

SLOPES = 1e-2, 1e2


BEYOND = "> top dose", "< lowest dose"


@dataclass(frozen=True)
class WithinDoses:
    """A dose that has no value outside those that were tested, and a note that says why.

    ``dose`` extrapolates: it is infinite if none is enough, and NaN for the reason ``undefined``.
    Beside what any quantity can, it may ask for ``fixed``, the names of the fixed parameters.
    """

    dose: Callable
    undefined: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.dose(*args, **kwargs)

    @property
    def notes(self) -> tuple[str, ...]:
        """Those of the codes 1, 2 and 3."""
        return *BEYOND, self.undefined


def note_codes(dose: Any, lowest: Any, top: Any, xp: Any = np) -> Any:
    """0 for a dose within the range, and otherwise the number of its note."""
    return 1 * (dose > top) + 2 * ((dose < lowest) & (dose <= top)) + 3 * xp.isnan(dose)


def within_doses(dose: Any, lowest: Any, top: Any) -> Any:
    return jnp.where(note_codes(dose, lowest, top, jnp) == 0, dose, jnp.nan)


def _response(dose: Array, ec50: Array, slope: Array, of_log_odds: Callable) -> Array:
    """The share of the full effect. Dose zero never reaches the logarithm or its derivative."""
    log_odds = slope * jnp.log(jnp.where(dose == 0, 1, dose / ec50))
    return jnp.where(dose == 0, slope < 0, of_log_odds(log_odds))


def _hill(dose: Array, e0: Array, einf: Array, ec50: Array, slope: Array) -> Array:
    """e0 + (einf − e0) / (1 + (ec50/dose)^slope)"""
    return e0 + (einf - e0) * _response(dose, ec50, slope, jax.nn.sigmoid)


def _logistic5(
    dose: Array, e0: Array, einf: Array, ec50: Array, slope: Array, asymmetry: Array
) -> Array:
    """e0 + (einf − e0) / (1 + (2^(1/asymmetry) − 1)·(ec50/dose)^slope)^asymmetry"""

    def of_log_odds(log_odds: Array) -> Array:
        return jnp.exp(-asymmetry * jax.nn.softplus(_log_odds(0.5, asymmetry) - log_odds))

    return e0 + (einf - e0) * _response(dose, ec50, slope, of_log_odds)


def _log_odds(share: Array | float, asymmetry: Array | float) -> Array:
    """ln(share^(-1/asymmetry) - 1)"""
    return jnp.log(jnp.expm1(-jnp.log(share) / asymmetry))


def _ic50(
    e0: Array,
    einf: Array,
    ec50: Array,
    slope: Array,
    x_min: Array,
    fixed: frozenset[str],
    asymmetry: Array | float = 1.0,
) -> Array:
    """The dose at which a falling curve is at half of its untreated level.

    That level is e0 only if it was fixed or measured. Extrapolated, it can lie so far above the
    data that an inactive drug would pass for a potent one, so the lowest dose stands in.
    """
    lowest = jnp.zeros_like(x_min) if "e0" in fixed else x_min
    untreated = _logistic5(lowest, e0, einf, ec50, slope, jnp.asarray(asymmetry))
    share = (e0 - untreated / 2) / (e0 - einf)
    dose = ec50 * jnp.exp((_log_odds(0.5, asymmetry) - _log_odds(share, asymmetry)) / slope)
    crosses = (untreated > 0) & (share > 0) & (share < 1)
    return jnp.where((einf - e0) * slope > 0, jnp.nan, jnp.where(crosses, dose, jnp.inf))


def _ecx(percent: float, /, ec50: Array, slope: Array, asymmetry: Array | float = 1.0) -> Array:
    """The dose that gives this share of the full effect."""
    return ec50 * jnp.exp((_log_odds(0.5, asymmetry) - _log_odds(percent / 100, asymmetry)) / slope)


def _pec50(ec50: Array) -> Array:
    return -jnp.log10(ec50)


def _log_ec50(ec50: Array) -> Array:
    return jnp.log10(ec50)


def auc(
    e0: Array,
    einf: Array,
    ec50: Array,
    slope: Array,
    x_min_positive: Array,
    x_max: Array,
    asymmetry: Array | float = 1.0,
) -> Array:
    """The curve's mean over the tested log doses, by Gauss quadrature on each side of ec50."""
    nodes, weights = np.polynomial.legendre.leggauss(48)
    low, high = jnp.log(x_min_positive), jnp.log(x_max)
    edges = jnp.stack([low, jax.lax.stop_gradient(jnp.clip(jnp.log(ec50), low, high)), high])
    half_widths = jnp.diff(edges)[:, None] / 2
    doses = jnp.exp(edges[:2, None] + half_widths * (nodes + 1))
    values = _logistic5(doses, e0, einf, ec50, slope, jnp.asarray(asymmetry))
    return (values * weights * half_widths).sum() / (high - low)


def _guess_hill(dose: Array, y: Array) -> dict[str, Array]:
    return {"ec50": log_range(dose, 20, 3), "slope": jnp.asarray(1.2)}


def _limits(summary: Summary) -> dict[str, tuple]:
    # A curve that never levels off would otherwise chase its plateau out for ever.
    reach = 100 * jnp.where(summary.y_size > 0, summary.y_size, jnp.inf)
    plateaus = dict.fromkeys(("e0", "einf"), (-reach, reach))
    return {**plateaus, "ec50": concentrations(summary), "slope": SLOPES}


_COMMON: dict[str, Any] = {
    "linear": ("e0", "einf"),
    "levels": ("e0", "einf"),
    "scales": ("ec50",),
    "quantities": {
        "ic50": WithinDoses(_ic50, undefined="rising"),
        "auc": auc,
        "ecNN": _ecx,
        "pec50": _pec50,
        "log_ec50": _log_ec50,
    },
    "positive_quantities": ("ic50", "ecNN"),
    "dimensions": {"e0": Y, "einf": Y, "ec50": X, "slope": ONE, "asymmetry": ONE},
}

hill = built_in(
    _hill,
    guess=_guess_hill,
    limits=_limits,
    logarithmic=("ec50", "slope"),
    **_COMMON,
)

logistic5 = built_in(
    _logistic5,
    limits=lambda summary: {**_limits(summary), "asymmetry": SLOPES},
    logarithmic=("ec50", "slope", "asymmetry"),
    **_COMMON,
)
