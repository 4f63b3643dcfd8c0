"""Checks a GPU against the CPU, and times both: ``python -m benchmarks.gpu [WORD ...]``.

With words, only the jobs whose titles contain one are run.
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxfit
from benchmarks import catalogs, formulas, matrix, periods, workloads
from benchmarks.timing import describe_machine, figure, heading, in_turns, once, row
from jaxfit import models

MILLION = 10**6
AGREEING = 0.99  # of the curves. Where two minima are as good, rounding can pick either.


def same_fits(found, expected):
    """For each curve: is it ok on both and within 0.01 standard errors, or ok on neither?"""
    gaps = [
        abs(found.params[name] - value) <= 0.01 * expected.stderr[name]
        for name, value in expected.params.items()
    ]
    return np.where(expected.ok, found.ok & np.all(gaps, 0), ~found.ok)


def same_power(found, expected):
    return (abs(found.power - expected.power) < 1e-4).all(-1)


def same_posteriors(found, expected):
    """The draws differ, so the medians need only be within half a standard deviation."""
    return abs(found.params["rate"] - expected.params["rate"]) < 0.5 * expected.stderr["rate"]


class Job(NamedTuple):
    call: Callable  # takes the arrays
    arrays: tuple = ()  # dense ones, which can be left on the device
    same: Callable = same_fits


def standard(make):
    work = make(MILLION)
    return Job(partial(jaxfit.fit, work.model(jnp), p0=work.p0), work[1:4])


def spots():
    x, y = workloads.spots(4 * MILLION)
    start = {"amplitude": y[:, 12] - y[:, 0], "x0": 2, "y0": 2, "width": 1, "baseline": y[:, 0]}
    call = partial(jaxfit.fit, models.gaussian2d, x, sigma=3.0, p0=start, dtype="float32")
    return Job(call, (y,))


def pulses(curves, **options):
    return Job(partial(jaxfit.fit, matrix.pulse, **options), matrix.pulses(curves))


def bazin(curves, **options):
    return Job(partial(jaxfit.fit, models.bazin, **options), workloads.bazin(curves)[1:4])


def two_sites():
    formula = formulas.PRACTICE["two-site binding"]
    return Job(partial(jaxfit.fit, formula.function(), formula.x), formula.simulate(100_000)[:1])


def periodograms():
    random = np.random.default_rng(0)
    t = np.sort(random.uniform(0, periods.SPAN, (2000, 250)))
    data = t, random.normal(np.sin(2 * np.pi * t / 0.567), 0.3), random.uniform(0.2, 0.4, t.shape)
    return Job(lambda: jaxfit.periodogram(*data, periods=periods.PERIODS), same=same_power)


def mixture():
    x, y, _ = matrix.pulses(2000)
    y[:, 7] += 20
    call = partial(jaxfit.fit_mixture, matrix.pulse, x, y, 0.3, p0=matrix.P0)
    return Job(call, same=same_posteriors)


JOBS = {
    **{name: partial(standard, make) for name, make in workloads.STANDARD.items()},
    "5×5 Gaussians, float32": spots,
    "Bazin, no starts, clipped": partial(bazin, 200_000, clip=4),
    "Huber loss": partial(pulses, MILLION, p0=matrix.P0, loss="huber"),
    "Global, groups of five": lambda: pulses(
        MILLION, p0=matrix.P0, shared="floor", groups=np.arange(MILLION) // 5
    ),
    "Two sites, searched": two_sites,
    "Periodograms of 250 points": periodograms,
    "Outlier mixture": mixture,
}
REAL = {
    "ZTF supernovae": lambda: Job(catalogs.supernovae().fit),
    "Sarcoma screen": lambda: Job(catalogs.screen().fit),
    "OGLE lenses": lambda: Job(catalogs.lenses().fit),
    "RR Lyrae periods": lambda: Job(partial(periods.search, periods.read_stars(catalogs.FOLDER))),
}


def compare(title, job):
    """Print a job's row, and return the share of its curves on which the devices agree."""

    def on_cpu():
        with jax.default_device("cpu"):
            return job.call(*job.arrays)

    with jax.enable_x64(True):
        there = jax.block_until_ready(jax.device_put(job.arrays))
    calls = [on_cpu, partial(job.call, *job.arrays), partial(job.call, *there)]
    cold = once(calls[1])[0]
    (cpu, expected), (gpu, found), *left = in_turns(*calls[: 3 if there else 2], rounds=2)
    same = job.same(found, expected)
    rates = [figure(same.size / seconds) for seconds in (cpu, gpu, *(each[0] for each in left))]
    row(title, f"{same.size:,}", *[*rates, ""][:3], f"{cold:.0f} s", f"{same.mean():.3%}")
    return same.mean()


def main(words):
    describe_machine()
    columns = "Curves", "CPU", "GPU", "GPU, data there", "GPU's first call", "The same answer"
    heading("Curves a second", "Job", *columns)
    jobs = JOBS | REAL if catalogs.FOLDER.is_dir() else JOBS
    chosen = [title for title in jobs if not words or any(word in title for word in words)]
    if min([compare(title, jobs[title]()) for title in chosen]) < AGREEING:
        sys.exit("The two devices disagree.")


if __name__ == "__main__":
    warnings.simplefilter("ignore", jaxfit.FitWarning)
    main(sys.argv[1:])
