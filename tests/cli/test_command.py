import os
import re
import shlex
import subprocess
import sys
from inspect import signature
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jaxfit import Clip, models
from jaxfit.catalog import fit_to_file
from jaxfit.cli import main
from jaxfit.cli.arguments import make_parser
from jaxfit.cli.commands import _axis_labels, _options

LINE = "wells.csv --model line --x t --y od --by well"


@pytest.fixture(autouse=True)
def wells(tmp_path):
    rng = np.random.default_rng(0)
    t = np.tile(np.arange(10.0), 3)
    table = pd.DataFrame({"well": np.repeat(["b", "a", "c"], 10), "t": t})
    table["od"] = rng.normal(1 + np.repeat([1, 2, 3], 10) * t, 0.1)
    table.to_csv(tmp_path / "wells.csv", index=False)
    return table


def regressions(wells):
    return [stats.linregress(well.t, well.od) for _, well in wells.groupby("well", sort=False)]


def test_fits_with_intervals_and_diagnostics(fits, wells):
    found, expected = fits(f"{LINE} --interval --level 0.9 --diagnostics"), regressions(wells)
    assert found.well.tolist() == ["b", "a", "c"]
    np.testing.assert_allclose(found.slope, [line.slope for line in expected])
    low = [line.slope - stats.t.ppf(0.95, 8) * line.stderr for line in expected]
    np.testing.assert_allclose(found.slope_low, low)
    np.testing.assert_allclose(found.r_squared, [line.rvalue**2 for line in expected])


def test_a_model_from_a_file_with_a_derived_quantity(fits, wells):
    Path("mine.py").write_text(
        "import jaxfit\n"
        "def straight(t, a, b):\n    return a + b * t\n"
        "growth = jaxfit.model(straight, quantities={'doubled': lambda b: 2 * b})\n"
    )
    found = fits(f"{LINE} --model mine.py:growth --derive doubled")
    np.testing.assert_allclose(found.doubled, [2 * line.slope for line in regressions(wells)])


def test_listed_columns_of_a_wide_table(fits):
    Path("wide.csv").write_text('name,low,"mid, raw",high\na,1,3,5.5\n')
    found = fits("""wide.csv --model line --x 0,1,2 --y 'low,"mid, raw",high' --by name""")
    assert found.slope[0] == pytest.approx(np.polyfit([0, 1, 2], [1, 3, 5.5], 1)[0])


@pytest.mark.parametrize("flag", ["", "--invert-y"])
def test_a_report_of_magnitudes_has_y_downwards(flag):
    assert main(shlex.split(f"fit {LINE} --report page.html {flag}")) == 0
    inverted = re.search(r'"invert_y": ?(\w+)', Path("page.html").read_text(encoding="utf-8"))
    assert inverted[1] == ("true" if flag else "false")


def test_output_report_and_summary(capsys):
    assert main(shlex.split(f"fit {LINE} -o fits.csv --report page.html --summary")) == 0
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "3 converged" in printed.err
    assert len(pd.read_csv("fits.csv")) == 3
    page = Path("page.html").read_text(encoding="utf-8")
    assert "<td>converged</td>" in page
    assert '"x_name":["t","t","t"]' in page and '"y_name":"od"' in page


def test_a_label_says_what_is_drawn():
    assert _axis_labels("fourier:2", {"x": ["mjd"], "y": "mag"}) == {"ylabel": "mag"}
    assert _axis_labels("hill", {"x": [1.0, 2.0], "y": ["a", "b"]}) == {}
    assert _axis_labels("linear", {"x": ["u"], "y": "k", "trials": "n"}) == {"ylabel": "k / n"}
    assert _axis_labels("bazin", {"x": ["t"], "y": "mag", "from_mag": 0})["ylabel"] == "flux"


def test_flags_become_the_options_of_the_library():
    Path("cov.txt").write_text("2 1\n1 3\n")
    flags = (
        "fit in --model m --p0 a=1,b=start --p0 c=-2 --fix d=0 --bound a=:5 --bound b=-1:top "
        "--clip 4 --clip-scale robust --clip-readmit --sigma 0.5 --by u --by v,w "
        "--no-absolute-sigma --delimiter tab --missing -99 --missing <LOD --x=-9,-8 --y lo,hi "
        "--y-cov cov.txt --mixture --prior a=0:1 --no-outliers --no-scatter --interval"
    )
    options = _options(make_parser().parse_args(flags.split()))
    assert options.pop("y_cov").tolist() == [[2, 1], [1, 3]]
    assert options == {
        "table": ["in"],
        "model": "m",
        "p0": {"a": 1, "b": "start", "c": -2},
        "fixed": {"d": 0},
        "bounds": {"a": (None, 5), "b": (-1, "top")},
        "clip": Clip(4, scale="robust", readmit=True),
        "sigma": 0.5,
        "by": ["u", "v", "w"],
        "absolute_sigma": False,
        "delimiter": "\t",
        "missing": ["-99", "<LOD"],
        "x": [-9, -8],
        "y": ["lo", "hi"],
        "mixture": True,
        "priors": {"a": (0, 1)},
        "outliers": False,
        "scatter": False,
        "interval": True,
    }


def test_priors_ties_and_limits_keep_their_commas():
    flags = [
        *["fit", "in", "--model", "m", "--x", "mjd", "--x", "band"],
        *["--prior", "a=lognormal(1,0.5), b=0:top", "--priors", "c=normal('t: (a, b', 2)"],
        *["--tie", "d=max(a,b),e=2*d", "--tied", "f=where(a==b,1,2)"],
        *["--upper-limit", "kind in ('U', 'N')", "--limit-y", "depth", "--limit-sigma", "0.2"],
    ]
    options = _options(make_parser().parse_args(flags))
    assert options["x"] == ["mjd", "band"]
    assert options["priors"] == {
        "a": "lognormal(1,0.5)",
        "b": (0, "top"),
        "c": "normal('t: (a, b', 2)",
    }
    assert options["tied"] == {"d": "max(a,b)", "e": "2*d", "f": "where(a==b,1,2)"}
    assert options["upper_limit"] == "kind in ('U', 'N')"
    assert (options["limit_y"], options["limit_sigma"]) == ("depth", 0.2)


def test_a_curve_for_each_column(fits):
    Path("melt.csv").write_text('T,A1,A2,"B, raw"\n0,1,1,1\n1,2,3,4\n2,3,5,7\n')
    for y, slopes in ("A1,A2", [1, 2]), ("A2 --y 'B, raw'", [2, 3]), ("'*'", [1, 2, 3]):
        assert fits(f"melt.csv --model line --x T --y {y}").slope.tolist() == pytest.approx(slopes)
    assert "column" not in fits("melt.csv --model line --x T --y 'B, raw'")
    flags = make_parser().parse_args(["fit", "in", "--model", "m", "--rout", "0.01"])
    assert _options(flags)["clip"] == Clip(fdr=0.01)


def test_a_formula_names_its_predictor_as_the_table_does(fits, wells):
    found = fits(f"{LINE} --model 'start + rate * T'")
    np.testing.assert_allclose(found.rate, [line.slope for line in regressions(wells)])


def test_the_flags_are_the_keywords_of_fit_to_file():
    [commands] = [action for action in make_parser()._actions if action.dest == "command"]
    flags = {action.dest for action in commands.choices["fit"]._actions}
    keywords = set(signature(fit_to_file).parameters)
    assert keywords - flags == {"on_result", "on_plates", "client", "keep_samples"}
    own = {"help", "traceback", "report", "summary", "scheduler", "clip_scale", "clip_readmit"}
    own.add("invert_y")
    own |= {"rout"}
    assert flags - keywords == own


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{LINE} --model hil", "Did you mean 'hill'"),
        (f"{LINE} --model 'a * (t + b'", "never closed.\n    a * (t + b\n        ^"),
        (f"{LINE} --prior 'slope=normal(1)'", "must be written normal(mean, width)"),
        (f"{LINE} --by wel", "Did you mean 'well'"),
        (f"{LINE} --fix slop=1", "Did you mean 'slope'"),
        (LINE.replace("--y od", "--y well"), "data row 1, column 'well', holds 'b'"),
        (f"{LINE} --clip-readmit", "--clip-readmit needs --clip"),
        (f"{LINE} --level 0.9", "--level needs --interval or --versus"),
        (f"{LINE} --y-cov wells.csv", "wells.csv must hold a square matrix"),
        (f"{LINE} --resume", "--resume needs --output"),
        (f"{LINE} --link log", "for the model 'linear'"),
        (f"{LINE} -o wells.csv", "part of the input"),
        (f"{LINE} -o nowhere/fits.csv", "no folder 'nowhere'"),
        (f"{LINE} -o a.csv --residuals a.csv", "a file of its own"),
        (f"{LINE} --model mine.py", "mine.py:my_model"),
        (f"{LINE} --model mine.py:typos", "Did you mean 'typo'"),
        (f"{LINE} --model mine.py:typo", "mine.py, line 3: NameError"),
        (f"{LINE} --model mine.py:with_numpy", "jax.numpy"),
        (LINE.replace("wells", "absent"), "no file or folder"),
    ],
)
def test_a_mistake_gives_a_message_and_a_failing_status(capsys, arguments, message):
    Path("mine.py").write_text(
        "import numpy as np\n"
        "def typo(t, a):\n    return a * time\n"
        "def with_numpy(t, a):\n    return np.exp(a * t)\n"
    )
    assert main(["fit", *shlex.split(arguments)]) == 1
    assert message in capsys.readouterr().err
    assert {path.name for path in Path().iterdir()} == {"wells.csv", "mine.py"}


def test_traceback_lets_the_error_through():
    with pytest.raises(ValueError, match="Did you mean 'hill'"):
        main(["fit", *LINE.split(), "--model", "hil", "--traceback"])


def test_models_are_listed(capsys):
    assert main(["models"]) == 0
    text = capsys.readouterr().out
    assert all(f"\n{name}" in f"\n{text}" for name in models.BUILT_IN)
    assert "e0, einf, ec50, slope" in text


def test_the_demo_recovers_its_own_truth(capsys):
    def fall(*flags):
        assert main(["demo", "--curves", "300", *flags]) == 0
        lines = capsys.readouterr().out.splitlines()
        assert lines[0].startswith("Simulated 300 supernovae")
        [row] = [line for line in lines if line.startswith("fall")]
        assert 58 < float(row.split()[-1].rstrip("%")) < 78
        return row

    assert fall() == fall("--seed", "0") != fall("--seed", "1")


def imported_by(*arguments, **environment):
    command = [sys.executable, "-X", "importtime", "-m", "jaxfit", *arguments]
    run = subprocess.run(command, capture_output=True, check=True, env=os.environ | environment)
    return {line.split("|")[-1].strip() for line in run.stderr.decode().splitlines()}


def test_help_imports_nothing_heavy():
    assert not imported_by("fit", "--help") & {"jax", "numpy", "duckdb"}


def test_a_run_keeps_its_programs_and_skips_idle_imports(tmp_path, monkeypatch):
    monkeypatch.delenv("JAXFIT_CACHE_DIR", raising=False)
    home = str(tmp_path / "home")
    imported = imported_by("fit", *LINE.split(), HOME=home, XDG_CACHE_HOME=home)
    assert "duckdb" in imported
    assert not imported & {"pandas.core", "_pytest"}
    assert list(Path(home).rglob("jaxfit/*"))


def test_a_device_is_used_or_refused(fits, capsys):
    assert (fits(f"{LINE} --device cpu").status == "converged").all()
    assert main(["fit", *LINE.split(), "--device", "cpu:99"]) == 1
    assert "There is no cpu:99" in capsys.readouterr().err
