"""New processes: a first fit, and the command on real catalogs beside a pandas and SciPy script."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import jax.numpy as jnp

import jaxfit
from benchmarks import catalogs, workloads
from benchmarks.timing import heading, once, row

JOBS = {
    "supernovae": """ztf_snia.csv --model bazin --x mjd --y flux --sigma flux_err --by object,band
        --fix baseline=0 --bound amplitude=0: --bound rise=0.2:50 --bound fall=1:300""",
    "screen": """sarcoma.csv --model hill --x dose_nM --y viability --by name
        --bound e0=0:2 --bound einf=0:2 --bound ec50=1e-3:1e6 --bound slope=0.2:10""",
}


def first_fit(name):
    """Print the seconds of a process's first fit, once all is imported."""
    work = workloads.STANDARD[name](100)
    print(once(partial(jaxfit.fit, work.model(jnp), *work[1:4], p0=work.p0))[0])


def main(quick):
    heading("A first fit in a new process", "Workload", "Empty cache", "Seen before", "Ratio")
    for name in workloads.STANDARD:
        script = ["-c", f"from benchmarks.cold import first_fit; first_fit({name!r})"]
        with tempfile.TemporaryDirectory() as folder:
            first, second = (float(_process(script, folder)[1].stdout) for _ in range(2))
        row(name, f"{first:.1f} s", f"{second:.2f} s", f"{second / first:.2f}")
    if not catalogs.FOLDER.is_dir():
        return print("\nThe cold start needs the reference data: set JAXFIT_REFERENCE_DATA.")
    heading("A whole process", "Catalog", "SciPy script", "First run, empty cache", "Second run")
    for name, flags in JOBS.items():
        file, *flags = flags.split()
        script = f"from benchmarks import catalogs; catalogs.{name}().scipy_loop()"
        with tempfile.TemporaryDirectory() as folder:
            command = [
                "-m",
                "jaxfit",
                "fit",
                catalogs.FOLDER / file,
                *flags,
                "-o",
                f"{folder}/fits.csv",
            ]
            seconds = [
                _process(arguments, folder)[0] for arguments in (["-c", script], command, command)
            ]
        row(file, *(f"{each:.1f} s" for each in seconds))


def _process(arguments, cache):
    environment = {**os.environ, "JAXFIT_CACHE_DIR": cache}
    options = {"env": environment, "check": True, "capture_output": True}
    return once(lambda: subprocess.run([sys.executable, *arguments], **options))
