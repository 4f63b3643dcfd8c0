"""What it takes to fit a result's curves again, just as they were fitted."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from jaxfit.batch.job import Job
from jaxfit.inference.fits import Fits, group_labels, has_solution, in_split_group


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
    job = fits.job
    curves = job.curves
    if fits.solution.n_clipped.any():
        y = curves.columns["y"]
        y = np.where(fits.used_points.reshape(y.shape), y, np.nan)
        curves = replace(curves, columns={**curves.columns, "y": y})
    if not fits.source.pointwise and not (present := curves.present()).all():
        curves = curves.only(present)  # such a model never saw the points that were left out
    return replace(
        job,
        curves=curves,
        setup=job.setup._replace(
            objective=job.noise.settled, clip=False, robust_clip=False, readmit=False
        ),
        start=fits.values,
        options=replace(job.options, clip=None, starts=None),
    )


def copies(job: Job, rows: np.ndarray, copy: np.ndarray) -> Job:
    """The job for these curves, which may repeat. Each ``copy`` of a group stands apart."""
    taken = job.take(rows)
    if job.groups is None:
        return taken
    labels = copy * (job.groups.max() + 1) + job.groups[rows]
    return replace(taken, groups=np.unique(labels, return_inverse=True)[1])


def estimates(fits: Fits) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Flat values and errors by name, with a noise's scale as the variance that was fitted."""
    errors = np.zeros_like(fits.values)
    errors[list(fits.parameters.free)] = np.sqrt(np.diagonal(fits.solution.cov).T)
    return {
        **{name: (fits.values[i], errors[i]) for i, name in enumerate(fits.names)},
        **fits.derived,
    }


def reported(fits: Fits, limits: dict[str, np.ndarray]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """``(2, curves)`` limits on ``estimates``, as limits on ``params``."""
    squared = (fits.names[index] for index in fits.parameters.squared)
    limits = limits | {name: np.sqrt(limits[name]) for name in squared}
    fitted = has_solution(fits)
    return {name: tuple(np.where(fitted, pair, np.nan)) for name, pair in limits.items()}


def in_blocks(rows: np.ndarray, sizes: np.ndarray, room: float) -> list[np.ndarray]:
    """The rows in order, in runs whose sizes add up to about ``room``."""
    block = (np.cumsum(sizes) - sizes) // room
    return np.split(rows, np.flatnonzero(np.diff(block)) + 1) if len(rows) else []


def blocks(
    fits: Fits, points: float, among: np.ndarray | bool = True
) -> Iterator[tuple[np.ndarray, Fits]]:
    """The curves that have a solution, in whole groups of about so many points, and their rows."""
    rows, labels = np.flatnonzero(has_solution(fits) & among), group_labels(fits)
    rows = rows[np.argsort(labels[rows], kind="stable")]
    labels = labels[rows]
    # A group's points all count at its last curve, so no block ends inside it.
    last = np.searchsorted(labels, labels, "right") - 1
    sizes = np.bincount(last, fits.request.curves.lengths[rows])
    flat = replace(fits, shape=(prod(fits.shape),), keys=None, coords=None)
    for part in in_blocks(rows, sizes, points):
        yield part, Fits.__getitem__(flat, part)
