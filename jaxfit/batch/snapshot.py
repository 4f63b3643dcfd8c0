"""Guards a result against its inputs being overwritten, without doubling a large batch's memory."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxfit._backend.programs import Demands
from jaxfit.batch.job import Fingerprint, Job
from jaxfit.batch.map_curves import map_curves
from jaxfit.batch.source import source_for
from jaxfit.data.curves import Curves, compact
from jaxfit.models import line
from jaxfit.solver.points import Chunk

_COPIED = 2**18  # points


@dataclass(frozen=True)
class Snapshot:
    """A job that owns a copy of its data if they are small, and else knows their fingerprints."""

    job: Job
    _fingerprints: np.ndarray | None

    @classmethod
    def of(cls, job: Job) -> "Snapshot":
        curves = job.curves
        if curves.columns["y"].size <= _COPIED:
            return cls(replace(job, curves=curves.map(_copy)), None)
        known = curves.fingerprints.get(job.source.dtype)
        return cls(job, _fingerprints(curves, job.source.dtype) if known is None else known)

    def check(self) -> None:
        """Raise an error unless the job's points are still those that were fitted."""
        if self._fingerprints is not None:
            _check(self.job, self._fingerprints, range(len(self._fingerprints)))

    def take(self, index: np.ndarray) -> "Snapshot":
        """That of a copy of some of the curves. Only those need be unchanged."""
        job, rows = self.job.take(index), index.ravel()
        if self._fingerprints is not None:
            _check(job, self._fingerprints[rows], rows)
        if job.curves.columns["y"].size <= _COPIED:
            return Snapshot.of(job)
        return Snapshot(replace(job, curves=job.curves.map(_copy_if_common)), None)


def _check(job: Job, expected: np.ndarray, numbers: Any) -> None:
    changed = np.flatnonzero(_fingerprints(job.curves, job.source.dtype) != expected)
    if len(changed):
        others = f" and {len(changed) - 1:,} more" if len(changed) > 1 else ""
        raise RuntimeError(
            f"The points of curve {numbers[changed[0]]}{others} have been changed since the fit, "
            "and this needs them. A large batch is not copied, so give fit a copy if you reuse its "
            "arrays."
        )


def _copy(column: Any) -> Any:
    if not isinstance(column, np.ndarray) or column.size == 0:
        return column
    if all(column.strides):
        return column.copy()
    return np.broadcast_to(compact(column).copy(), column.shape)


def _copy_if_common(column: Any) -> Any:
    """Taking curves copies their own values, but not those that are common to all."""
    return _copy(column) if isinstance(column, np.ndarray) and not column.strides[0] else column


def _fingerprints(curves: Curves, dtype: np.dtype) -> np.ndarray:
    if not len(curves):
        return np.empty(0, dtype)
    kernel = Fingerprint(Demands(points_squared="y_cov" in curves.columns))
    # The kernel calls no model. With the same one for every fit, it is compiled only once.
    source = source_for(line, (), dtype)
    chunk = Chunk({}, curves.lengths, {})
    return map_curves(kernel, source, curves, chunk)[0]
