"""Fit thousands to millions of curves at once."""

# Names load on first use, so that `jaxfit --help` does not wait for JAX.
lazy from jaxfit import models
lazy from jaxfit.api.fit import fit, fit_linear
lazy from jaxfit.api.least_squares import least_squares
lazy from jaxfit.api.periodogram import Periodogram, periodogram
lazy from jaxfit.api.solve import solve
lazy from jaxfit.catalog import fit_table
lazy from jaxfit.data.arrays import Ragged
lazy from jaxfit.mixture import fit_mixture
lazy from jaxfit.models.base import model
lazy from jaxfit.options import Clip
lazy from jaxfit.parameters import Prior
lazy from jaxfit.result import FitResult, compare
lazy from jaxfit.status import FitWarning, Status

__version__ = "0.3.0"
__all__ = [
    "Clip",
    "FitResult",
    "FitWarning",
    "Periodogram",
    "Prior",
    "Ragged",
    "Status",
    "compare",
    "fit",
    "fit_linear",
    "fit_mixture",
    "fit_table",
    "least_squares",
    "model",
    "models",
    "periodogram",
    "solve",
]
