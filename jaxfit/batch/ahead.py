"""Compiles a job's programs side by side, since compiling is most of the time of a first fit."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from jaxfit.batch.job import Job
from jaxfit.batch.schedule import cores
from jaxfit.batch.starting import guessing

_CATALOG = 500  # among this many curves, some nearly always need the sturdy solver
_seen: set[int] = set()


def compile_ahead(job: Job) -> None:
    """Where a guess comes before the fit, run each program once on one curve, all at once."""
    guess = guessing(job)
    if guess is None or job.groups is not None or not job.source.pointwise or cores() == 1:
        return
    sturdy = len(job.curves) >= _CATALOG and bool(guess.guess.linear) and not job.setup.linear
    key = hash(
        (guess, job.source.for_length(1)[0], sturdy, *job.curves.columns, *job.curves.classes)
    )
    if key in _seen:
        return
    _seen.add(key)
    rows, start = job.curves.lengths.argmax(0, keepdims=True), np.ones((len(job.start), 1))
    with ThreadPoolExecutor(3) as pool:
        runs: list[Future] = [pool.submit(job.attempt, start, 1, rows)]
        if sturdy:
            runs.append(pool.submit(job.attempt, start, 1, rows, sturdy=True))
        runs.append(pool.submit(job.run, guess, start, np.True_, rows))
    for run in runs:
        run.result()
