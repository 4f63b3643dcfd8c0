"""Time a Parquet catalog of ragged Bazin curves from file to file, beside its two bare steps.

    python -m benchmarks.survey [--curves 1000000] [--order together shuffled] [--folder DIR]

The command runs as a process of its own, so its time includes starting Python and JAX. The bare
steps are DuckDB's scan (for shuffled rows, its sort) and a warm `jaxfit.fit` on the whole catalog
in memory. A million curves need 10 GB of disk, and the bare fit several GB of memory.
"""

import argparse
import subprocess
import sys
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.parquet as pq

import jaxfit
from jaxfit.catalog.database import file_list, literal, open_database
from jaxfit.cli.demo import simulate_survey

CURVES_AT_A_TIME = 10_000
WARM_UP_CURVES = 100_000  # enough to meet the rare curves that need programs of their own
COLUMNS = ["--x", "mjd", "--y", "flux", "--sigma", "flux_err", "--by", "object"]
# A child's peak memory starts from its parent's, so a small process stands between the two.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
unit = 1 if sys.platform == "darwin" else 1024
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit)
"""


def catalog(folder, curves, order):
    """The catalog's file, which is written unless the folder has it already."""
    path, draft = folder / f"{order}-{curves}.parquet", folder / "draft"
    if path.exists():
        return path
    if order == "shuffled":
        rows = f"FROM read_parquet({file_list([catalog(folder, curves, 'together')])})"
        with open_database(folder) as database:
            query = f"COPY ({rows} ORDER BY hash(mjd)) TO {literal(str(draft))} (FORMAT parquet)"
            database.connection.execute(query)
    else:
        rng = np.random.default_rng(0)
        schema = simulate_survey(1, rng)[0].schema
        with pq.ParquetWriter(draft, schema, use_dictionary=["object"]) as writer:
            for first in range(0, curves, CURVES_AT_A_TIME):
                count = min(CURVES_AT_A_TIME, curves - first)
                writer.write_table(simulate_survey(count, rng, first)[0])
    return draft.rename(path)


def time_command(path, output):
    command = ["-m", "jaxfit", "fit", path, "--model", "bazin", *COLUMNS, "-o", output]
    started = time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-c", MEASURE, sys.executable, *command])
    return time.perf_counter() - started, int(peak)


def time_scan(path, sort):
    query = f"FROM read_parquet({file_list([path])}) {'ORDER BY object' if sort else ''}"
    with open_database(path.parent) as database:
        started = time.perf_counter()
        rows = sum(map(len, database.connection.sql(query).to_arrow_reader()))
        return time.perf_counter() - started, rows


def time_fit(path):
    def column(name):
        return pq.read_table(path, columns=[name])[name].to_numpy()

    offsets = np.concatenate([[0], np.cumsum(np.bincount(column("object")))])
    columns = [column(name) for name in ("mjd", "flux", "flux_err")]
    for ends in (offsets[: WARM_UP_CURVES + 1], offsets):  # the first compiles
        data = [jaxfit.Ragged(values[: ends[-1]], ends) for values in columns]
        started = time.perf_counter()
        with warnings.catch_warnings(action="ignore", category=jaxfit.FitWarning):
            result = jaxfit.fit(jaxfit.models.bazin, *data)
    return time.perf_counter() - started, result.chi2


def measure(folder, curves, orders):
    fit_seconds, chi2 = time_fit(catalog(folder, curves, "together"))
    for order in orders:
        path, output = catalog(folder, curves, order), folder / "fits.parquet"
        scan_seconds, rows = time_scan(path, sort=order == "shuffled")
        seconds, peak = time_command(path, output)
        fits = pq.read_table(output, columns=["object", "chi2"]).sort_by("object")
        same = np.isclose(fits["chi2"].to_numpy(), chi2, rtol=1e-6).mean()
        print(
            f"{curves:>9,} {rows:>11,} {order:>9} {scan_seconds:>7.1f} {fit_seconds:>7.1f} "
            f"{seconds:>9.1f} {seconds / (scan_seconds + fit_seconds):>6.2f} {peak / 1e9:>7.2f} "
            f"{same:>10.3%}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    orders = ["together", "shuffled"]
    parser.add_argument("--curves", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--order", nargs="+", choices=orders, default=orders)
    parser.add_argument("--folder", type=Path, help="keep the catalogs here, for another run")
    arguments = parser.parse_args()
    with TemporaryDirectory() as temporary:
        folder = arguments.folder or Path(temporary)
        folder.mkdir(exist_ok=True)
        # The command's first run fills its cache of compiled programs.
        time_command(catalog(folder, WARM_UP_CURVES, "together"), folder / "fits.parquet")
        print("   curves        rows     order  scan s   fit s command s  ratio peak GB  same chi2")
        for curves in arguments.curves:
            measure(folder, curves, arguments.order)


if __name__ == "__main__":
    main()
