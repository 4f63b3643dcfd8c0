"""The keywords that ``fit`` and its relatives have in common, and the checks of their values."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import wraps
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from jaxfit.solver.problem import Settings
from jaxfit.status import unknown

MOST_STARTS = 10_000


@dataclass(frozen=True)
class Clip:
    """Drop the points that are too far from the model, refit, and repeat."""

    k: float | None = None
    """The threshold, in standard deviations. Without ``sigma`` those are the residuals' own."""
    scale: Literal["sigma", "robust"] = "sigma"
    """``"robust"`` widens a given sigma to the residuals' scale, for a model that fits roughly."""
    readmit: bool = False
    """Whether a point that was dropped may come back."""
    fdr: float | None = None
    """In place of ``k``, the false-discovery rate Q of Motulsky and Brown's ROUT, such as 0.01."""

    def __post_init__(self) -> None:
        if self.fdr is None:
            check_positive("clip", self.k)
        elif (self.k, self.scale, self.readmit) != (None, "sigma", False):
            raise ValueError("Clip takes either fdr, or k with its scale and readmit.")
        else:
            check_rate("fdr", self.fdr)
        check_choice("clipping scale", self.scale, ("sigma", "robust"))


@dataclass(frozen=True)
class Options:
    """The keywords of ``fit`` and ``fit_linear``, which describe them."""

    p0: Mapping[str, Any] | Sequence[Any] | float | None = None
    bounds: Mapping[str, tuple] | None = None
    fixed: Mapping[str, Any] | None = None
    tied: Mapping[str, str | Callable] | None = None
    priors: Mapping[str, Any] | None = None
    shared: Sequence[str] | None = None
    groups: Any = None
    clip: Any = None
    loss: str = "linear"
    loss_scale: Any = None
    family: str = "gaussian"
    link: str | None = None
    trials: Any = None
    offset: Any = None
    y_cov: Any = None
    x_sigma: Any = None
    xy_corr: Any = None
    scatter: bool = False
    upper_limit: Any = None
    lower_limit: Any = None
    starts: int | None = None
    method: str = "lm"
    tol: float = 1e-5
    max_iter: int = 1000
    where: Any = None
    absolute_sigma: bool | None = None
    dtype: Any = "float64"
    seed: int = 0
    progress: bool = False
    dim: str | tuple[str, ...] | None = None

    @classmethod
    def read(cls, keywords: dict[str, Any]) -> "Options":
        """Check the keywords one by one. None stands for the default."""
        for name in keywords.keys() - _DEFAULT_VALUES.keys():
            raise TypeError(*unknown("option", name, _DEFAULT_VALUES).args)
        given = {
            name: value
            for name, value in keywords.items()
            if value is not None and value is not _DEFAULT_VALUES[name]
        }
        if not given:
            return _DEFAULTS
        if not isinstance(given.get("clip"), Clip | None):
            given["clip"] = Clip(given["clip"])
        if isinstance(given.get("shared"), str):
            given["shared"] = [given["shared"]]
        if isinstance(given.get("max_iter"), Integral):
            given["max_iter"] = min(given["max_iter"], 2**31 - 1)
        options = cls(**given)
        check_choice("method", options.method, ("lm", "gauss-newton"))
        check_positive("tol", options.tol)
        for name in given.keys() & {"starts", "max_iter"}:
            check_positive(name, given[name], Integral)
        if given.get("starts", 1) > MOST_STARTS:
            raise ValueError(f"starts={options.starts} is over the limit of {MOST_STARTS}.")
        for name in given.keys() & _BY_PARAMETER.keys():
            if not isinstance(given[name], Mapping):
                form = _BY_PARAMETER[name]
                raise TypeError(f"{name} must be a dict by parameter: {{name: {form}}}.")
        return options

    def settings(self, dtype: np.dtype, absolute: bool) -> Settings:
        """The numbers that the solver reads as it runs."""
        real = dtype.type
        k = real((self.clip and self.clip.k) or np.inf)
        return Settings(
            real(self.tol), np.int32(self.max_iter), np.bool_(absolute), k, np.False_, real(0)
        )


_DEFAULTS = Options()
_DEFAULT_VALUES = {option.name: option.default for option in fields(Options)}
_BY_PARAMETER = {
    "bounds": "(low, high)",
    "fixed": "value",
    "tied": "formula",
    "priors": "numpyro distribution",
}


def checks_keywords[F: Callable](refusals: Mapping[str, str] | None = None) -> Callable[[F], F]:
    """A decorator that suggests the keyword that was meant, or gives its reason in ``refusals``."""

    def decorate(function: Any) -> Any:
        known = {name: None for name in inspect.signature(function).parameters if name != "self"}

        @wraps(function)
        def checked(*args: Any, **keywords: Any) -> Any:
            for name in keywords.keys() - known.keys():
                if name not in (refusals or {}):
                    raise TypeError(*unknown("option", name, known).args)
                if keywords.pop(name) is not None:
                    raise ValueError((refusals or {})[name])
            return function(*args, **keywords)

        return checked

    return decorate


def check_choice(kind: str, value: Any, choices: Any) -> None:
    if not isinstance(value, str) or value not in choices:
        raise unknown(kind, value, choices)


def check_positive(name: str, value: Any, kind: type = Real) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not value > 0:  # type: ignore
        noun = "whole number" if kind is Integral else "number"
        raise ValueError(f"{name} must be a positive {noun}, not {value!r}.")


def check_rate(name: str, value: Any) -> None:
    if not isinstance(value, Real) or not 0 < value < 1:  # type: ignore[operator]
        raise ValueError(f"{name} must be a share between 0 and 1, as 0.05 for 5%, not {value!r}.")
