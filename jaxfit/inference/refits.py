"""What it takes to go back to a fit's data: in blocks, in whole groups, and as they were fitted."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from jaxfit.batch.curves import Curves
from jaxfit.batch.job import Job
from jaxfit.core.losses import Robust
from jaxfit.fits import Fits
from jaxfit.inference.likelihood import group_total

GROUP_TOTALS = "chi2", "n_points", "curves"


def has_solution(fits: Fits) -> np.ndarray:
    return ~np.isnan(fits.solution.cost)


def whole_group(fits: Fits, name: str) -> np.ndarray:
    """One of GROUP_TOTALS for each curve's group, even if indexing has since split it."""
    if f"group_{name}" in fits.remembered:
        return fits.remembered[f"group_{name}"]
    own = np.ones_like(fits.solution.cost) if name == "curves" else getattr(fits.solution, name)
    return group_total(fits, own)


def in_split_group(fits: Fits) -> np.ndarray:
    """Which curves have lost, to indexing, some of those that they were fitted with."""
    held = group_total(fits, fits.solution.n_points)
    return has_solution(fits) & (held != whole_group(fits, "n_points"))


def obstacle(fits: Fits) -> str | None:
    """Why these curves cannot be fitted again, as the rest of a sentence, if they cannot."""
    if fits.snapshot is None:
        return "needs the fitted points, and this result does not hold them"
    if in_split_group(fits).any():
        return "needs every curve of a global fit: ask the whole result, and index the answer"
    if not fits.source.pointwise and fits.solution.n_clipped.any():
        return "cannot be combined with clip in a model that is not pointwise"
    return None


def settled(fits: Fits) -> Job:
    """The job that starts at the solution, with the clipped points gone and a loss's scale held."""
    job, objective = fits.job, fits.setup.objective
    curves = job.curves
    if fits.solution.n_clipped.any():
        y = np.where(
            fits.used_points.reshape(curves.columns["y"].shape), curves.columns["y"], np.nan
        )
        curves = replace(curves, columns={**curves.columns, "y": y})
    if isinstance(objective, Robust):
        objective = replace(objective, estimates_scale=False)
    return replace(
        job,
        curves=as_seen(fits, curves),
        setup=job.setup._replace(objective=objective, clip=False, robust_clip=False, readmit=False),
        start=fits.values,
        options=replace(job.options, clip=None, starts=None),
    )


def as_seen(fits: Fits, curves: Curves) -> Curves:
    """A model that is not pointwise never saw the points that were left out."""
    if fits.source.pointwise or (present := curves.present()).all():
        return curves
    return curves.only(present)


def blocks(fits: Fits, points: float) -> Iterator[tuple[np.ndarray, Fits]]:
    """The curves that have a solution, in whole groups of about so many points, and their rows."""
    rows = np.flatnonzero(has_solution(fits))
    labels = rows if fits.groups is None else fits.groups[rows]
    order = np.argsort(labels, kind="stable")
    rows, labels = rows[order], labels[order]
    lengths = fits.job.curves.lengths[rows]
    begins = (np.cumsum(lengths) - lengths)[np.searchsorted(labels, labels)]
    flat = replace(fits, shape=(prod(fits.shape),), keys=None, coords=None)
    for part in np.split(rows, np.flatnonzero(np.diff(begins // points)) + 1) if len(rows) else ():
        yield part, Fits.__getitem__(flat, part)


def copies(job: Job, rows: np.ndarray, copy: np.ndarray) -> Job:
    """The job for these curves, which may repeat. Each ``copy`` of a group stands apart."""
    taken = job.take(rows)
    if job.groups is None:
        return taken
    labels = copy * (job.groups.max() + 1) + job.groups[rows]
    return replace(taken, groups=np.unique(labels, return_inverse=True)[1])


def estimates(fits: Fits) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Flat values and errors by name, with an intrinsic scatter as the variance that was fitted."""
    errors = np.zeros_like(fits.values)
    errors[list(fits.setup.free)] = np.sqrt(np.diagonal(fits.solution.cov).T)
    return {
        **{name: (fits.values[i], errors[i]) for i, name in enumerate(fits.names)},
        **fits.derived,
    }


def reported(fits: Fits, limits: dict[str, np.ndarray]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """``(2, curves)`` limits on ``estimates``, as limits on ``params``."""
    if len(fits.names) > len(fits.model.names):
        limits = {**limits, "scatter": np.sqrt(limits["scatter"])}
    fitted = has_solution(fits)
    return {name: tuple(np.where(fitted, pair, np.nan)) for name, pair in limits.items()}
