"""The command on the real catalogs, as a whole process, beside a pandas and SciPy script."""

import os
import subprocess
import sys
import tempfile

from benchmarks import catalogs
from benchmarks.timing import heading, once, row

JOBS = {
    "supernovae": """ztf_snia.csv --model bazin --x mjd --y flux --sigma flux_err --by object,band
        --fix baseline=0 --bound amplitude=0: --bound rise=0.2:50 --bound fall=1:300""",
    "screen": """sarcoma.csv --model hill --x dose_nM --y viability --by name
        --bound e0=0:2 --bound einf=0:2 --bound ec50=1e-3:1e6 --bound slope=0.2:10""",
}


def main(quick):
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
                _process(arguments, folder) for arguments in (["-c", script], command, command)
            ]
        row(file, *(f"{each:.1f} s" for each in seconds))


def _process(arguments, cache):
    environment = {**os.environ, "JAXFIT_CACHE_DIR": cache}
    options = {"env": environment, "check": True, "capture_output": True}
    return once(lambda: subprocess.run([sys.executable, *arguments], **options))[0]
