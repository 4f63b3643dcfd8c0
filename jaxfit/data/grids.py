"""Recognises predictors that are the coordinates of a grid."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxfit.data.arrays import Ragged

_CORNER = 4  # pixels on a side, which show cheaply that most batches are no grid
_EVEN = 0.01  # of a step: how far coordinates may stray, as in float32 or a sky projection


def grid_axes(x: Sequence[Any], shape: tuple[int, ...], accept: Callable[[int], bool]) -> int:
    """How many of the last axes of this shape the predictors lay a grid over; 1 if they do not.

    The grid of an ordinary meshgrid counts as it is. Others, which are uneven, sparse or rotated,
    could as well be a batch with a covariate, and count if ``accept`` says so of their axes.
    """
    if any(isinstance(part, Ragged) or part.dtype.kind == "c" for part in x):
        return 1
    for count in range(min(len(x), len(shape)), 1, -1):
        grid = shape[-count:]
        if min(grid) < 2 or not all(_fits(part.shape, shape) for part in x):
            continue
        if not any(_kinds(x, tuple(min(size, _CORNER) for size in grid))):
            continue
        mesh, lattice = _kinds(x, grid)
        full = sum(part.shape[-count:] == grid for part in x) >= count
        if (mesh and lattice and full and min(grid) > 2) or ((mesh or lattice) and accept(count)):
            return count
    return 1


def first_slab(part: Any, shape: tuple[int, ...]) -> np.ndarray:
    """The values at the start of the last axes, up to this shape."""
    own = shape[max(len(shape) - part.ndim, 0) :]
    taken = part[(0,) * (part.ndim - len(own)) + tuple(map(slice, own))]
    return np.broadcast_to(np.asarray(taken, float), shape)


def _fits(own: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    pairs = zip(own[::-1], shape[::-1], strict=False)
    return len(own) <= len(shape) and all(a in (1, b) and a for a, b in pairs)


def _kinds(x: Sequence[Any], grid: tuple[int, ...]) -> tuple[bool, bool]:
    """Whether the first points of this shape are a meshgrid, and whether they are a lattice."""
    slabs = [first_slab(part, grid) for part in x]
    with np.errstate(all="ignore"):
        steps = [[np.diff(slab, axis=axis) for axis in range(len(grid))] for slab in slabs]
        return _is_meshgrid(steps), _is_lattice(steps)


def _is_meshgrid(steps: list[list[np.ndarray]]) -> bool:
    """Whether each axis has a predictor that changes along it alone."""
    changes = np.array([[step.any() for step in each] for each in steps])
    return bool(changes[changes.sum(1) == 1].any(0).all())


def _is_lattice(steps: list[list[np.ndarray]]) -> bool:
    """Whether the points are evenly spaced, in as many directions as there are axes."""
    even = []
    for each in steps:
        means = np.array([step.mean() for step in each])
        size = np.abs(means).max()
        if 0 < size < np.inf and all(np.ptp(step) <= _EVEN * size for step in each):
            even.append(means / size)
    return bool(even) and np.linalg.matrix_rank(even, _EVEN) == len(steps[0])
