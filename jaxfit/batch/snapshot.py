"""Guards a result against its inputs being overwritten, without doubling a large batch's memory."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxfit.batch.job import Job

_COPIED = 2**18  # points
_SAMPLED = 1021


@dataclass(frozen=True)
class Snapshot:
    """A job that owns a copy of its data if they are small, and else knows a sample of them."""

    _job: Job
    _sample: list[bytes] | None

    @classmethod
    def of(cls, job: Job) -> "Snapshot":
        if job.curves.columns["y"].size > _COPIED:
            return cls(job, _sample(job))
        return cls(replace(job, curves=job.curves.map(_copy)), None)

    def job(self) -> Job:
        if self._sample is not None and self._sample != _sample(self._job):
            raise RuntimeError(
                "The arrays that were fitted have been changed since, and this needs them. A large "
                "batch is not copied, so give fit a copy if you reuse its arrays."
            )
        return self._job


def _copy(column: Any) -> Any:
    if not isinstance(column, np.ndarray) or column.size == 0:
        return column
    return column.copy() if column.strides[0] else np.broadcast_to(column[0].copy(), column.shape)


def _sample(job: Job) -> list[bytes]:
    columns = [c for c in jax.tree.leaves(job.curves.columns) if isinstance(c, np.ndarray)]
    return [c.flat[np.linspace(0, c.size - 1, _SAMPLED).astype(int)].tobytes() for c in columns]
