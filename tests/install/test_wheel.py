"""A wheel, installed with no extras in a new environment outside the checkout."""

import io
import os
import shlex
import subprocess
import sys
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import pytest
from astropy.table import Table
from numpy.testing import assert_allclose

ROOT = Path(__file__).parents[2]
POINTS = {"x": [0, 1, 2, 3, 4], "y": [1, 3.1, 4.9, 7.2, 8.8]}
XY = "--model line --x x --y y"


@pytest.fixture(scope="module")
def run():
    """Run a program of the new environment, in a folder that has a table in several formats."""
    with TemporaryDirectory(prefix="jaxfit-wheel-") as name:
        folder = Path(name)
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

        def run(program, *arguments):
            command = [folder / "venv" / "bin" / program, *arguments]
            settings = {"cwd": folder, "env": environment, "capture_output": True, "text": True}
            return subprocess.run(command, **settings)

        build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT]
        subprocess.run(build, cwd=folder, check=True)
        venv.create(folder / "venv", with_pip=True)
        installed = run("pip", "install", "--no-compile", *folder.glob("*.whl"))
        assert installed.returncode == 0, installed.stderr

        pd.DataFrame(POINTS).to_csv(folder / "line.csv", index=False)
        pd.DataFrame(POINTS).to_excel(folder / "line.xlsx", index=False)
        for suffix in "fits", "ecsv":
            Table(POINTS).write(folder / f"line.{suffix}")
        yield run


def advice(extra):
    """The distribution is in no index, so its name would install nothing, or someone else's."""
    return f'pip install ".[{extra}]"'


def test_every_file_of_the_package_is_installed(run):
    package = Path(run("python", "-c", "import jaxfit; print(*jaxfit.__path__)").stdout.strip())
    assert not package.is_relative_to(ROOT)

    def files(folder):
        return {p.relative_to(folder) for p in folder.rglob("*.*") if p.suffix != ".pyc"}

    assert files(package) == files(ROOT / "jaxfit")


def test_the_demo(run):
    done = run("jaxfit", "demo", "--curves", "300")
    assert done.returncode == 0, done.stderr
    [fall] = [line for line in done.stdout.splitlines() if line.startswith("fall")]
    assert 58 < float(fall.split()[-1].rstrip("%")) < 78


def test_a_real_fit(run, reference_data):
    """Treloar's puromycin data, against R's `nls`."""
    flags = shlex.split("--model michaelis_menten --x conc --y rate --by state")
    done = run("jaxfit", "fit", reference_data.resolve() / "small" / "Puromycin.csv", *flags)
    assert done.returncode == 0, done.stderr
    fits = pd.read_csv(io.StringIO(done.stdout))[["vmax", "vmax_err", "km", "km_err"]]
    published = [[212.7, 6.947, 0.06412, 0.008281], [160.3, 6.480, 0.04771, 0.007782]]
    assert_allclose(fits, published, rtol=5e-4)


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        ("line.csv --report page.html", "plot"),
        ("line.xlsx", "excel"),
        ("line.csv -o fits.xlsx", "excel"),
        ("line.fits", "astro"),
        ("line.ecsv", "astro"),
        ("line.csv -o fits.fits", "astro"),
        ("line.csv --scheduler inproc://unused", "dask"),
    ],
)
def test_the_command_names_the_extra_that_it_lacks(run, arguments, extra):
    done = run("jaxfit", "fit", *shlex.split(f"{arguments} {XY}"))
    assert done.returncode == 1
    [message] = done.stderr.splitlines()
    assert advice(extra) in message


def test_a_result_names_the_extra_that_it_lacks(run):
    script = f"""
import jaxfit
x, y = {[*POINTS.values()]}
result = jaxfit.fit(jaxfit.models.line, x, y)
posterior = jaxfit.fit_mixture(jaxfit.models.line, x, y, 0.2, outliers=False)
for method in result.plot, posterior.plot, posterior.to_arviz:
    try:
        method()
    except ImportError as error:
        print(error)
"""
    done = run("python", "-c", script)
    assert done.returncode == 0, done.stderr
    for message, extra in zip(done.stdout.splitlines(), ["plot", "plot", "arviz"], strict=True):
        assert advice(extra) in message
