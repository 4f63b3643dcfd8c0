"""What a fit would cost a GPU and its host, found with no card: ``make bench-cuda``."""

import time
import warnings
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np

import jaxfit
from benchmarks import cards, workloads
from benchmarks.timing import describe_machine, figure, heading, row
from jaxfit import models
from jaxfit._backend import programs
from jaxfit.batch import gpu, resident


def first_program(fit, card="H100"):
    """The first call that a fit makes, compiled for the card and not run."""
    with cards.gpu_schedule((card,), run=False) as log, patch.object(gpu, "_WORKERS", 1):
        try:
            fit()
        except cards.Stopped:
            return log.calls[0]


def iteration(call):
    """The solver's loop: the one that moves the most."""
    return max(cards.traffic(call.compiled[0].hlo).within, key=lambda loop: loop.bytes)


def bazin(curves, built_in=False):
    """A fit to call, and the arrays that its user holds."""
    work = workloads.bazin(curves)
    model = models.bazin if built_in else work.model(jnp)
    return lambda: jaxfit.fit(model, *work[1:4], p0=work.p0), work[1:4]


def spots(curves, starts="common"):
    grid, pixels = workloads.spots(curves)
    p0 = {"amplitude": 100, "x0": 2, "y0": 2, "width": 1, "baseline": 10}
    own = {"amplitude": pixels[:, 12] - pixels[:, 0], "baseline": pixels[:, 0].copy()}
    p0 = {"common": p0, "own": p0 | own, "none": None}[starts]

    def fit():
        return jaxfit.fit(models.gaussian2d, grid, pixels, 3, p0=p0, dtype="float32")

    return fit, (*grid, pixels, *(own.values() if starts == "own" else ()))


def host_costs(fit):
    """The processor time that the host spends, and the bytes that it sends.

    The fit runs once on the CPU. Then it is timed with those results played back, and with the
    transfers left out, since they are the driver's work.
    """
    tape = []
    with cards.gpu_schedule() as log, patch.object(gpu, "_WORKERS", 1):
        make_program = programs.program

        def program_that(call):
            def make(*signature):
                program = make_program(*signature)
                return program._replace(call=lambda *arguments: call(program, *arguments))

            return patch.object(programs, "program", make)

        def record(program, *arguments):
            tape.append(jax.device_get(program.call(*arguments)))
            return tape[-1]

        with program_that(record):
            fit()
        times = []
        for _ in range(7):
            played = iter(tape)
            with (
                program_that(lambda *_, played=played: next(played)),
                patch.object(resident, "send", lambda tree, device: tree),
                patch.object(resident, "gather", lambda *arguments, **static: None),
            ):
                began = time.process_time()
                fit()
                times.append(time.process_time() - began)
    return np.median(times), log.sent


def main():
    describe_machine()
    heading(
        "One iteration, compiled for an H100",
        *("Fit", "Launches", "Bytes a curve", "Each further round of the trust region"),
        "Launches to test each loop",
    )
    for title, (fit, _) in {
        "Bazin, as a user writes it": bazin(100_000),
        "Bazin, built in": bazin(100_000, built_in=True),
        "5×5 Gaussian, float32": spots(100_000),
    }.items():
        call = first_program(fit)
        loop, lanes = iteration(call), call.layout.lanes
        (inner,) = loop.within
        rounds = f"{inner.launches} launches, {inner.bytes // lanes:,} bytes"
        row(title, loop.launches, f"{loop.bytes // lanes:,}", rounds, f"{loop.test}, {inner.test}")

    heading("The host", "Fit", "Curves", "Time a curve", "Bytes sent a curve", "× the user's own")
    for title, curves, job in [
        ("Bazin", 100_000, bazin),
        ("Gaussians, one start for all", 500_000, spots),
        ("Gaussians, two starts for each", 500_000, lambda curves: spots(curves, "own")),
        ("Gaussians, no starts", 500_000, lambda curves: spots(curves, "none")),
    ]:
        fit, arrays = job(curves)
        seconds, sent = host_costs(fit)
        ratio = sent / sum(array.nbytes for array in arrays)
        nanoseconds = f"{figure(seconds / curves * 1e9)} ns"
        row(title, f"{curves:,}", nanoseconds, f"{sent / curves:,.0f}", f"{ratio:.2f}")

    heading("The first call, on an H100", "Batch", "Lanes", "Memory", "Budget")
    budget = f"{resident.program_budget(cards.FREE_MEMORY) / 2**30:.0f} GiB"
    design = np.random.default_rng(0).normal(size=(1000, 200))
    for title, fit in {
        "4,097 Bazin curves": bazin(4097)[0],
        "500,000 Bazin curves": bazin(500_000)[0],
        "1,000 points, 200 coefficients": lambda: jaxfit.fit_linear(design, design[:, 0]),
        "10,000 of those": lambda: jaxfit.fit_linear(design, np.zeros((10_000, 1000))),
    }.items():
        call = first_program(fit)
        row(title, f"{call.layout.lanes:,}", f"{call.memory / 2**20:,.0f} MiB", budget)


if __name__ == "__main__":
    warnings.simplefilter("ignore", jaxfit.FitWarning)
    jax.config.update("jax_platforms", "cpu")
    main()
