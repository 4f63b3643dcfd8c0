"""The command's flags. Those of `jaxfit fit` become keywords of `fit_to_file`."""

import csv
import re
from argparse import (
    SUPPRESS,
    ArgumentParser,
    ArgumentTypeError,
    BooleanOptionalAction,
    RawDescriptionHelpFormatter,
)
from collections.abc import Callable
from typing import Any

from jaxfit import __version__

_EXAMPLES = """\
examples:
  jaxfit fit ztf.csv --model bazin --x mjd --y flux --sigma flux_err --by object,band \\
      --fix baseline=0 --bound rise=0.2:50 --derive t_peak -o fits.csv
  jaxfit fit plate.xlsx --model hill --wide --derive ic50 -o fits.csv --report plate.html
"""
_PRIOR_HELP = (
    "normal(MEAN,WIDTH), lognormal(MEAN,WIDTH) of its logarithm, "
    "truncatednormal(MEAN,WIDTH,LOW,HIGH), halfnormal(WIDTH), or LOW:HIGH for a flat one"
)


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="jaxfit", description="Fit thousands to millions of curves.")
    parser.add_argument("--version", action="version", version=f"jaxfit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, help: str, **settings: Any) -> ArgumentParser:
        parser = commands.add_parser(name, help=help, description=help, **settings)
        parser.add_argument(
            "--traceback", action="store_true", default=False, help="show where an error arose"
        )
        return parser

    fit = command(
        "fit",
        "fit a model to each curve in a table",
        epilog=_EXAMPLES,
        formatter_class=RawDescriptionHelpFormatter,
        argument_default=SUPPRESS,  # the defaults are the library's
    )
    for add_flags in _GROUPS:
        add_flags(fit)
    command("models", "list the built-in models")
    demo = command("demo", "simulate a supernova survey, fit it and compare with the truth")
    demo.add_argument("--curves", type=int, default=20_000, help="how many (default: 20000)")
    demo.add_argument("--seed", type=int, default=0, help="for the simulation")
    return parser


def _data(parser: ArgumentParser) -> None:
    parser.add_argument(
        "table",
        nargs="+",
        metavar="INPUT",
        help="a file (text, Parquet, FITS, ECSV, IPAC or xlsx), a folder or a pattern",
    )
    add = parser.add_argument_group("data").add_argument
    add(
        "--model",
        required=True,
        help="a built-in (hill, polynomial:2), a formula, or FILE.py:FUNCTION",
    )
    add("--x", **_NAMES, metavar="COLUMN", help="or several predictors, or a number for each --y")
    add("--y", action="append", metavar="COLUMN", help="as flux, lc.flux, or several: A1,A2 or '*'")
    add("--sigma", type=number_or_column, metavar="COLUMN", help="the error of y; or one number")
    add("--by", **_NAMES, metavar="COLUMNS", help="what tells curves apart; 'filename' is the file")
    add("--wide", action="store_true", help="the header holds x, and each row a curve")
    add("--where", metavar="SQL", help="use only these points, as \"flag == 0 and band == 'g'\"")
    add("--log-x", action="store_true", help="x is log10 of the dose")
    add("--from-mag", type=float, metavar="ZEROPOINT", help="fit the flux; y is in magnitudes")


def _screens(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("plates and screens").add_argument
    add("--control", metavar="SQL", help="the rows where y is 100%%; in a wide table, columns")
    add("--blank", metavar="SQL", help="and where it is 0%%")
    add("--normalize-within", **_NAMES, metavar="COLUMNS", help="what tells plates apart")
    add("--plates", metavar="FILE", help="write each plate's controls, blanks and Z'")
    add("--hits", action="store_true", help="call each curve up, down, flat or unclear")
    add("--fdr", type=float, metavar="RATE", help="of false discoveries in those (default: 0.05)")
    add("--min-effect", type=float, metavar="SIZE", help="the least change of y that is a hit")


def _parameters(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("parameters", "A value may name a column.").add_argument
    add("--p0", **_VALUES, help="a starting value")
    add("--fix", "--fixed", dest="fixed", **_VALUES, help="hold a parameter at a value")
    add("--bound", "--bounds", dest="bounds", **_RANGES, help="limits; leave one out for none")
    add("--tie", "--tied", dest="tied", **_FORMULAS, help="make it a formula of the others")
    add("--prior", "--priors", dest="priors", **_PRIORS, help=_PRIOR_HELP)
    add("--shared", **_NAMES, metavar="NAMES", help="parameters with one value across curves")
    add("--share-within", **_NAMES, metavar="COLUMNS", help="the groups that share them")


def _limits(parser: ArgumentParser) -> None:
    about = "A FLAG is a column, an SQL test, or the sign '<' or '>' for cells of y that have it."
    add = parser.add_argument_group("limits", about).add_argument
    add("--upper-limit", metavar="FLAG", help="y is at most this; with --from-mag, the flux is")
    add("--lower-limit", metavar="FLAG", help="y is at least this; with --from-mag, the flux is")
    add("--limit-y", type=number_or_column, metavar="COLUMN", help="the limits, if not in --y")
    add("--limit-sigma", type=number_or_column, metavar="COLUMN", help="their errors")


def _noise(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("noise and outliers").add_argument
    add("--clip", type=float, metavar="K", help="drop points that are K sigma or more from the fit")
    add("--clip-scale", choices=["robust"], help="widen sigma to the scatter of the residuals")
    add("--clip-readmit", action="store_true", help="let clipped points come back")
    add(
        "--rout",
        type=float,
        metavar="Q",
        help="drop outliers at this false-discovery rate, as 0.01",
    )
    add("--loss", choices=["linear", "huber", "soft_l1", "cauchy", "arctan"], help="a robust loss")
    add("--loss-scale", type=number_or_column, metavar="S", help="where the loss leaves the square")
    add("--family", choices=["gaussian", "poisson", "binomial", "gamma"], help="the noise")
    add(
        "--link",
        choices=["identity", "log", "logit", "probit", "inverse"],
        help="for --model linear",
    )
    add("--offset", type=number_or_column, metavar="COLUMN", help="added to its linear predictor")
    add("--trials", type=number_or_column, metavar="COLUMN", help="for the binomial family")
    add("--x-sigma", type=number_or_column, metavar="COLUMN", help="the standard deviation of x")
    add("--xy-corr", type=number_or_column, metavar="COLUMN", help="its correlation with that of y")
    add("--y-cov", metavar="FILE", help="the covariance matrix of every curve's y (.npy or text)")
    add("--scatter", action=BooleanOptionalAction, help="fit an intrinsic scatter")
    add("--absolute-sigma", action=BooleanOptionalAction, help="if not, errors are rescaled")


def _mixture(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the Bayesian outlier mixture").add_argument
    add("--mixture", action="store_true", help="sample its posterior instead of fitting")
    add("--outliers", action=BooleanOptionalAction, help="if not, the plain Gaussian likelihood")
    add("--chains", type=int, metavar="N", help="for each curve (default: 4)")
    add("--draws", type=int, metavar="N", help="from each chain (default: 500)")


def _solver(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("solver").add_argument
    add("--starts", type=int, metavar="N", help="starts for each curve; the best is kept")
    add("--method", help="lm (the default) or gauss-newton; for --mixture, hmc, nuts or svi")
    add("--tol", type=float, help="stop this many standard errors from the optimum")
    add("--max-iter", type=int, metavar="N", help="give up after so many iterations")
    add("--dtype", choices=["float64", "float32"], help="the precision of the arithmetic")
    add("--seed", type=int, help="for whatever is random")


def _output(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    add(
        "-o",
        "--output",
        metavar="FILE",
        help=".csv, .tsv, .parquet, .fits, .ecsv or .xlsx (default: print)",
    )
    add("--derive", **_NAMES, metavar="NAMES", help="the model's own quantities, as t_peak or ic50")
    add(
        "--interval",
        nargs="?",
        const=True,
        choices=["wald", "profile", "bootstrap"],
        help="add NAME_low and NAME_high (default: profile, or wald where that is exact)",
    )
    add("--level", type=float, help="of intervals, and of the test for --versus (default: 0.95)")
    add("--invert", action="extend", type=_numbers, metavar="Y", help="add the x that gives this y")
    add("--versus", metavar="MODEL", help="fit this model too, and say which the data support")
    add("--diagnostics", action="store_true", help="add tests of each fit")
    add("--residuals", metavar="FILE", help="write each point's residual and clipping flag")
    add("--report", metavar="FILE.html", help="write a page with pictures of the fits")
    add("--invert-y", action="store_true", help="in the report, y runs downwards, for magnitudes")
    add("--summary", action="store_true", help="describe the fits in words")


def _reading(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("where a file is ambiguous").add_argument
    add("--sheet", metavar="NAME", help="the worksheet, or the FITS extension")
    add("--delimiter", type=_delimiter, help="one character, or tab or space")
    add("--encoding", metavar="NAME", help="of a text file that is not UTF-8, as cp1252 or utf-16")
    add("--decimal-comma", action=BooleanOptionalAction, help="1,234 is a little over one, or not")
    add("--missing", action="append", metavar="TEXT", help="a further mark of a missing value")


def _running(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("large catalogs").add_argument
    add("--resume", action="store_true", help="finish a run that was stopped")
    add("--scheduler", metavar="ADDRESS", help="fit on this Dask cluster")
    add("--device", help="cpu, gpu or gpu:N, here or on each Dask worker (default: every GPU)")
    add("--batch-points", type=int, metavar="N", help="points fitted at a time (default: 2000000)")
    add("--progress", action=BooleanOptionalAction, help="by default, on a terminal")


def names(text: str) -> list[str]:
    """Names between commas. One that holds a comma goes in double quotes."""
    return next(csv.reader([text], skipinitialspace=True), [])


def number_or_column(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _numbers(text: str) -> list[float]:
    return [*map(float, names(text))]


def _pairs(
    text: str, form: str, split: Callable[[str], list[str]] = names
) -> list[tuple[str, str]]:
    pairs = [item.partition("=") for item in split(text)]
    if not all(name and value for name, _, value in pairs):
        raise ArgumentTypeError(f"{text!r} is not of the form {form}")
    return [(name.strip(), value.strip()) for name, _, value in pairs]


def _values(text: str) -> list[tuple[str, float | str]]:
    return [(name, number_or_column(value)) for name, value in _pairs(text, "NAME=VALUE")]


def _formulas(text: str) -> list[tuple[str, str]]:
    return _pairs(text, "NAME=FORMULA", _outside_brackets)


def _outside_brackets(text: str) -> list[str]:
    """Items between commas, where a comma in brackets or quotes belongs to its item."""
    items, depth = [""], 0
    for token in re.findall(r"""'[^']*'|"[^"]*"|.""", text, re.DOTALL):
        depth += (token == "(") - (token == ")")
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    return items


def _ranges(text: str) -> list[tuple[str, tuple[float | str | None, ...]]]:
    return [(name, _range(value, text)) for name, value in _pairs(text, "NAME=LOW:HIGH")]


def _range(value: str, text: str) -> tuple[float | str | None, ...]:
    if value.count(":") != 1:
        raise ArgumentTypeError(f"{text!r} is not of the form NAME=LOW:HIGH")
    return tuple(number_or_column(end) if end else None for end in value.split(":"))


def _priors(text: str) -> list[tuple[str, Any]]:
    """Flat priors as ranges. The library reads the others."""
    pairs = _pairs(text, "NAME=PRIOR", _outside_brackets)
    return [(n, _range(p, text) if ":" in p.partition("(")[0] else p) for n, p in pairs]


def _delimiter(text: str) -> str:
    delimiter = {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)
    if len(delimiter) != 1:
        raise ArgumentTypeError(f"{text!r} is not one character, or tab or space")
    return delimiter


_GROUPS = (
    _data,
    _screens,
    _parameters,
    _limits,
    _noise,
    _mixture,
    _solver,
    _output,
    _reading,
    _running,
)
_NAMES: dict[str, Any] = {"action": "extend", "type": names}
_VALUES: dict[str, Any] = {"action": "extend", "type": _values, "metavar": "NAME=VALUE"}
_FORMULAS: dict[str, Any] = {"action": "extend", "type": _formulas, "metavar": "NAME=FORMULA"}
_PRIORS: dict[str, Any] = {"action": "extend", "type": _priors, "metavar": "NAME=PRIOR"}
_RANGES: dict[str, Any] = {"action": "extend", "type": _ranges, "metavar": "NAME=LOW:HIGH"}
