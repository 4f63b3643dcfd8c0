"""Times the periodogram and the search beside their peers, and counts the periods that are right.

Run nothing else meanwhile. Each peer gets every core, by whichever of its own threads or a pool of
calls is faster.
"""

import argparse
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

import jaxfit
from benchmarks.timing import describe_machine, duration, figure, heading, in_turns, row
from jaxfit import models
from jaxfit._backend.devices import cores

PERIODS = 0.2, 1.2
SPAN = 3300  # days, as for the RR Lyrae stars
AMPLITUDES = {"u": 1.1, "g": 1, "r": 0.7, "i": 0.55, "z": 0.5}


def sawtooth(phase, draw):
    """An RR Lyrae star's magnitude: a quick rise in brightness, and a slow decline."""
    rise = draw(0.12, 0.3)
    decline = np.abs((phase - rise) / (1 - rise)) ** 0.65
    return draw(0.4, 1.2) * np.where(phase < rise, (1 + np.cos(np.pi * phase / rise)) / 2, decline)


def detached(phase, draw):
    """Two narrow eclipses of different depths."""
    width = draw(0.03, 0.06)
    first, second = (np.exp(-0.5 * (((phase + lag) % 1 - 0.5) / width) ** 2) for lag in (0.5, 0))
    return draw(0.4, 0.9) * (first + draw(0.3, 0.7) * second)


def contact(phase, draw):
    """Two broad minima of different depths."""
    once, twice, fourfold = (np.cos(2 * np.pi * k * phase) for k in (1, 2, 4))
    return draw(0.04, 0.08) * once + draw(0.15, 0.3) * twice + 0.04 * fourfold


def sinusoid(phase, draw):
    return draw(0.1, 0.3) * np.sin(2 * np.pi * phase)


def noise(phase, draw):
    return 0 * phase


def simulate(points, shape, seed=0):
    """The table with other periods and magnitudes, at its own times and with its own errors."""
    random, (star, stars) = np.random.default_rng(seed), pd.factorize(points["star"])

    def draw(low, high):
        return random.uniform(low, high, len(stars))[star]

    period = draw(0.25, 1.1)
    signal = shape((points["mjd"].to_numpy() / period + draw(0, 1)) % 1, draw)
    signal *= points["band"].map(AMPLITUDES).to_numpy() if shape in (sawtooth, sinusoid) else 1
    return points.assign(period=period, mag=random.normal(17 + signal, points["mag_err"]))


def read_stars(folder):
    points = pd.read_parquet(Path(folder, "rrlyrae.parquet"))
    return points[points["mag"] < 90].sort_values(["star", "band", "mjd"], ignore_index=True)


def search(points):
    """The search and the fit, for a table in the order of its curves."""
    lengths = points.groupby(["star", "band"]).size()
    offsets = np.r_[0, lengths.cumsum()]
    data = [jaxfit.Ragged(points[name].to_numpy(), offsets) for name in ("mjd", "mag", "mag_err")]
    options = {"bounds": {"period": PERIODS}, "shared": "period"}
    return jaxfit.fit(models.fourier(4), *data, groups=lengths.index.codes[0], **options)


def outcomes(points):
    """For each star, its period and the true one, whether they agree to 1e-4, and if it is ok."""
    result, true = search(points), points.groupby(["star", "band"])["period"].first()
    curves = pd.DataFrame({"true": true, "period": result.params["period"], "ok": result.ok})
    stars = curves.groupby("star").max()
    return stars.assign(right=abs(stars["period"] / stars["true"] - 1) < 1e-4)


def pooled(function, *arguments):
    with ThreadPoolExecutor(cores()) as pool:
        return list(pool.map(function, *arguments))


def against_nifty_ls(points, curves):
    import nifty_ls

    random = np.random.default_rng(0)
    t = np.sort(random.uniform(0, SPAN, (curves, points)))
    data = t, random.normal(np.sin(2 * np.pi * t / 0.567), 0.3), random.uniform(0.2, 0.4, t.shape)
    frequency = jaxfit.periodogram(*data, periods=PERIODS).frequency
    grid = {"fmin": frequency[0], "fmax": frequency[-1], "Nf": len(frequency)}

    def theirs(*curve, threads=1):
        return nifty_ls.lombscargle(*curve, **grid, nthreads=threads).power

    (ours, power), (by_pool, expected), (by_threads, _) = in_turns(
        lambda: jaxfit.periodogram(*data, periods=PERIODS).power,
        lambda: pooled(theirs, *data),
        lambda: [theirs(*curve, threads=cores()) for curve in zip(*data, strict=True)],
        rounds=3,
    )
    ratio, gap = min(by_pool, by_threads) / ours, abs(power - expected).max()
    row(f"{points:,}", f"{len(frequency):,}", duration(ours / curves), figure(ratio), f"{gap:.0e}")


def against_light_curve(points):
    """Its FFT takes 2ᵏ + 1 frequencies from zero: those on either side of five to a peak."""
    import light_curve

    groups = points.groupby(["star", "band"])
    curves = [(each["mjd"].to_numpy(), each["mag"].to_numpy(), None) for _, each in groups]
    sizes = 2**16 + 1, 2**17 + 1
    grids = (np.linspace(0, 2 * np.pi / PERIODS[0], size) for size in sizes)
    peers = [light_curve.Periodogram(freqs=grid, fast=True) for grid in grids]
    (ours, _), *theirs = in_turns(
        lambda: search(points),
        *(
            lambda peer=peer: peer.many(curves, n_jobs=cores(), check=False, sorted=True)
            for peer in peers
        ),
        rounds=3,
    )
    for size, (seconds, _) in zip(sizes, theirs, strict=True):
        oversample = (size - 1) * PERIODS[0] / SPAN
        row(f"{size:,}", figure(oversample), duration(ours / len(curves)), figure(seconds / ours))


def speed(points):
    columns = "Points", "Frequencies", "A curve", "Times as fast", "Largest difference"
    heading("The periodogram, against nifty-ls", *columns)
    for size, curves in (60, 200), (250, 100), (3000, 40), (30_000, 20):
        against_nifty_ls(size, curves)
    columns = "Its frequencies", "To a peak", "A band of a star", "Times as fast"
    heading("The search and the fit, against light-curve's periodogram alone", *columns)
    against_light_curve(points[points["star"].isin(points["star"].unique()[:120])])


def accuracy(points):
    heading("Periods", "Stars", "Right", "Ok", "Ok and wrong", "Half", "Twice")
    shapes = sawtooth, sinusoid, contact, detached, noise
    tables = {"published": points} | {shape.__name__: simulate(points, shape) for shape in shapes}
    for name, table in tables.items():
        stars = outcomes(table)
        ratio, right, ok = stars["period"] / stars["true"], stars["right"], stars["ok"]
        flags = right, ok, ok & ~right, abs(ratio - 0.5) < 1e-4, abs(ratio - 2) < 1e-4
        row(f"{len(stars)} {name}", *(each.sum() for each in flags))


if __name__ == "__main__":
    parts = {"speed": speed, "accuracy": accuracy}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.periods", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    warnings.simplefilter("ignore", jaxfit.FitWarning)
    describe_machine()
    for name in parser.parse_args().parts or parts:
        parts[name](read_stars(os.environ.get("JAXFIT_REFERENCE_DATA", "../shared/data")))
