"""Fit thousands to millions of curves at once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxfit import models as models
    from jaxfit.api.fit import fit as fit
    from jaxfit.api.fit import fit_linear as fit_linear
    from jaxfit.api.least_squares import least_squares as least_squares
    from jaxfit.api.periodogram import Periodogram as Periodogram
    from jaxfit.api.periodogram import periodogram as periodogram
    from jaxfit.api.solve import solve as solve
    from jaxfit.catalog import fit_table as fit_table
    from jaxfit.data.arrays import Ragged as Ragged
    from jaxfit.mixture import fit_mixture as fit_mixture
    from jaxfit.models.base import model as model
    from jaxfit.options import Clip as Clip
    from jaxfit.parameters import Prior as Prior
    from jaxfit.result import FitResult as FitResult
    from jaxfit.result import compare as compare
    from jaxfit.status import FitWarning as FitWarning
    from jaxfit.status import Status as Status

__version__ = "0.3.0.dev0"

# Names load on first use, so that `jaxfit --help` does not wait for JAX.
_HOMES = {
    "Clip": "options",
    "FitResult": "result",
    "FitWarning": "status",
    "Periodogram": "api.periodogram",
    "Prior": "parameters",
    "Ragged": "data.arrays",
    "Status": "status",
    "compare": "result",
    "fit": "api.fit",
    "fit_linear": "api.fit",
    "fit_mixture": "mixture",
    "fit_table": "catalog",
    "least_squares": "api.least_squares",
    "model": "models.base",
    "periodogram": "api.periodogram",
    "solve": "api.solve",
}
__all__ = ["models"]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name == "models":
        return import_module("jaxfit.models")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxfit' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"jaxfit.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
