"""A model's values at given parameters, for a whole batch."""

import numpy as np

from jaxfit.batch import kernels, schedule
from jaxfit.batch.curves import Curves
from jaxfit.batch.programs import Kernel
from jaxfit.batch.source import Source
from jaxfit.core.setup import Chunk


def per_point(
    source: Source,
    curves: Curves,
    values: np.ndarray,
    kernel: Kernel = kernels.Evaluate(),  # noqa: B008
) -> np.ndarray:
    """A kernel's flat output for each point, given ``(rows, curves)`` values as ``chunk.start``.

    By default that is the model's value. A model that is not pointwise sees only the points that
    are present, as it did in the fit, and has NaN at the others.
    """
    if not curves.lengths.any():
        return np.empty(0)
    if not source.pointwise and not (present := curves.present()).all():
        found = np.full(len(present), np.nan)
        found[present] = per_point(source, curves.only(present), values, kernel)
        return found
    chunk = Chunk({}, curves.lengths, values, None, None)
    points = schedule.run(kernel, source, curves, chunk)[1]
    assert points is not None
    return points
