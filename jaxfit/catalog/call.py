"""Check a call, and split its arguments into what to read and how to fit it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxfit import models
from jaxfit.catalog.job import LINEAR, Job, parameter_values
from jaxfit.catalog.request import PER_POINT, Reading, Request, as_names
from jaxfit.data.units import split, unit_of

BATCH_POINTS = 2_000_000
MIXTURE_BATCH_POINTS = 50_000  # sampling is slow, and a batch is what a kill can lose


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
    values = parameter_values(options)
    if any(unit_of(value) is not None for value in (*values, *map(options.get, PER_POINT))):
        raise TypeError(
            "A table is fitted in the units of its columns, so give p0, bounds, fixed and errors "
            "as plain numbers in those units, and not as quantities."
        )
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
        model = models.lookup(model)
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
        return as_names(x), ()
    try:
        listed = tuple(map(float, split("x", x)[0]))
    except (TypeError, ValueError):
        raise ValueError("Where y is a list of columns, x is a number for each of them.") from None
    for role, names in per_point.items():
        if isinstance(names, tuple) and len(names) != len(listed):
            raise ValueError(f"x has {len(listed)} numbers, but {role} has {len(names)} columns.")
    return (), listed
