"""Features, interfaces and sizes, cold and warm, on a model that nothing was tuned to."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jaxfit
from benchmarks import workloads
from benchmarks.timing import duration, figure, heading, in_turns, once, row, warm

P0 = [10.0, 1.0, 1.0]


def pulse(t, height, rate, floor):
    return floor + height * t * jnp.exp(-rate * t)


def pulses(curves, points=40):
    random = np.random.default_rng(0)
    x = random.uniform(0, 8, (curves, points))
    height, rate = random.uniform(5, 20, (curves, 1)), random.uniform(0.6, 1.5, (curves, 1))
    return x, 2 + height * x * np.exp(-rate * x) + 0.3 * random.normal(size=x.shape), 0 * x + 0.3


def timed(title, function, units, repeats=3):
    cold, seconds = once(function)[0], min(once(function)[0] for _ in range(repeats))
    row(title, duration(cold), duration(seconds), duration(seconds / units))
    return seconds / units


def features(curves):
    heading(f"Features, {curves:,} curves of 40 points", "Fit", "First call", "Warm", "Per curve")
    x, y, sigma = pulses(curves)

    def fit(y=y, sigma=sigma, rows=None, **options):
        errors = None if sigma is None else sigma[:rows]
        return jaxfit.fit(pulse, x[:rows], y[:rows], errors, p0=P0, **options)

    wild, counts = y + 20 * (np.arange(40) == 7), np.random.default_rng(1).poisson(abs(y) * 5)
    for title, function in {
        "Linear": lambda: fit(fixed={"rate": 1}),
        "Nonlinear": fit,
        "Bounded, a third at a bound": lambda: fit(bounds={"height": (0, 15), "rate": (0, None)}),
        "Clipped": lambda: fit(wild, clip=4),
        "Clipped, no sigma": lambda: fit(wild, None, clip=4),
        "Huber loss": lambda: fit(wild, loss="huber"),
        "Poisson": lambda: fit(counts, None, family="poisson"),
        "Errors in x": lambda: fit(x_sigma=0.02),
        "Eight starts": lambda: fit(starts=8),
        "Global, groups of five": lambda: fit(shared=["floor"], groups=np.arange(curves) // 5),
    }.items():
        timed(title, function, curves)
    some = fit(rows=curves // 20)
    timed("Profile intervals, a twentieth", lambda: some.interval(method="profile"), len(some), 1)
    timed(
        "Bootstrap intervals, 100 curves", lambda: some[:100].interval(method="bootstrap"), 100, 1
    )
    timed(
        "Mixture, 100 curves",
        lambda: jaxfit.fit_mixture(pulse, x[:100], wild[:100], 0.3, p0=P0),
        100,
        1,
    )


def interfaces(curves):
    titles = "Input", "First call", "Warm", "Per point", "× dense"
    heading(f"Interfaces, {curves:,} Bazin curves", *titles)
    work = workloads.bazin(curves, points=150)
    random, model = np.random.default_rng(1), work.model(jnp)
    keep = random.uniform(size=work.y.shape) < random.uniform(1 / 3, 1, (curves, 1))
    arrays = work.x, work.y, work.sigma
    lists = [np.split(array[keep], keep.sum(1).cumsum()[:-1]) for array in arrays]
    table = pa.table(
        {"id": keep.nonzero()[0], **{k: a[keep] for k, a in zip("xys", arrays, strict=True)}}
    )
    dense = workloads.bazin(curves)[1:4]
    gaps = np.where(random.uniform(size=dense[1].shape) < 0.1, np.nan, dense[1])
    box = {"amplitude": (0, None), "rise": (0.2, 50), "fall": (1, 300)}
    columns = {"x": "x", "y": "y", "sigma": "s", "by": "id", "p0": work.p0}
    fit = partial(jaxfit.fit, model, p0=work.p0)
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(table, Path(folder, "in.parquet"))
        flags = "in.parquet --model bazin --x x --y y --sigma s --by id -o out.parquet".split()  # noqa: SIM905
        command = [sys.executable, "-m", "jaxfit", "fit", *flags]
        run = partial(subprocess.run, command, cwd=folder, check=True, capture_output=True)
        fit_table = partial(jaxfit.fit_table, model, table, **columns)
        jobs = [
            ("Dense arrays, 100 points", partial(fit, *dense), gaps.size),
            ("With bounds", partial(fit, *dense, bounds=box), gaps.size),
            ("A tenth NaN", partial(fit, dense[0], gaps, dense[2]), 0.9 * gaps.size),
            ("Lists, 50 to 150 points", partial(fit, *lists), keep.sum()),
            ("The same as an Arrow table", fit_table, keep.sum()),
            ("The command, Parquet to Parquet, no starts", run, keep.sum()),
        ]
        colds = [once(function)[0] for _, function, _ in jobs]
        times = [seconds for seconds, _ in in_turns(*(function for _, function, _ in jobs))]
    for (title, _, points), cold, seconds in zip(jobs, colds, times, strict=True):
        ratio = seconds / points / (times[0] / gaps.size)
        row(title, *map(duration, (cold, seconds, seconds / points)), figure(ratio))


def sizes(largest):
    heading("Sizes", "Batch", "First call", "Warm", "Per point")
    shapes = [
        (1, 40),
        (100, 40),
        (10_000, 40),
        (largest, 40),
        (10_000, 10),
        (1000, 1000),
        (1, largest),
    ]
    for curves, points in shapes:
        data = pulses(curves, points)
        timed(
            f"{curves:,} × {points:,} points",
            partial(jaxfit.fit, pulse, *data, p0=P0),
            curves * points,
        )
    random = np.random.default_rng(0)
    for count in 1, 8, 30:
        design, y = random.normal(size=(2000, 100, count)), random.normal(size=(2000, 100))
        timed(
            f"2,000 × 100 points, {count} coefficients",
            partial(jaxfit.fit_linear, design, y),
            y.size,
        )


def one_group(largest):
    heading("One group with a shared floor", "Curves", "Warm", "Per curve")
    for curves in 1000, 10_000, largest:
        seconds, _ = warm(partial(jaxfit.fit, pulse, *pulses(curves), p0=P0, shared=["floor"]), 1)
        row(f"{curves:,}", duration(seconds), duration(seconds / curves))


def memory(largest):
    heading("Peak memory beyond the inputs, in a new process", "Curves", "Rise", "Of which results")
    for curves in largest // 10, largest:
        code = f"from benchmarks.matrix import peak_memory; peak_memory({curves})"
        print(subprocess.check_output([sys.executable, "-c", code], text=True), end="")


def peak_memory(curves):
    x, y, sigma = (np.tile(array, (curves // 1000, 1)) for array in pulses(1000))
    warm(lambda: jaxfit.fit(pulse, x[:5000], y[:5000], sigma[:5000], p0=P0), 1)
    before = _peak_kilobytes()
    solution = jaxfit.fit(pulse, x, y, sigma, p0=P0)._fits.solution
    rise = (_peak_kilobytes() - before) / 1024
    results = sum(array.nbytes for array in solution if array is not None) / 2**20
    row(f"{curves:,}", f"{figure(rise)} MB", f"{figure(results)} MB")


def _peak_kilobytes():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def main(quick):
    largest = 100_000 if quick else 1_000_000
    features(largest // 50)
    interfaces(largest // 20)
    sizes(largest)
    one_group(largest // 10)
    if sys.platform == "linux":
        memory(largest)
