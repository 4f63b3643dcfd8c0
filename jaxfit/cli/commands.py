"""`jaxfit fit` and `jaxfit models`."""

import inspect
import runpy
import sys
import time
from argparse import Namespace
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import jaxfit
from jaxfit._backend.devices import using
from jaxfit.catalog import fit_to_file
from jaxfit.catalog.call import FDR, join_results
from jaxfit.catalog.fitting import LINEAR
from jaxfit.catalog.selection import OF_LIMITS, PER_POINT
from jaxfit.catalog.sources import locate
from jaxfit.catalog.writers import check_outputs, whole_file
from jaxfit.cli.arguments import names, number_or_column
from jaxfit.models import BUILT_IN
from jaxfit.noise import LIMITS
from jaxfit.status import require, unknown
lazy from jaxfit.plot.report import Report

_SIDE_FILES = "residuals", "plates"
_NEEDS = {
    "clip_scale": "clip",
    "clip_readmit": "clip",
    "fdr": "hits",
    "min_effect": "hits",
    "outliers": "mixture",
    "chains": "mixture",
    "draws": "mixture",
    "resume": "output",
    "invert_y": "report",
}


def fit(arguments: Namespace) -> None:
    """Fit a table, and write or print the fits."""
    options = _options(arguments)
    with using(None if "scheduler" in options else options.get("device")):
        _fit(options)


def _fit(options: dict[str, Any]) -> None:
    started = time.perf_counter()
    model, inputs = options.pop("model"), options.pop("table")
    output, page = options.pop("output", None), options.pop("report", None)
    written = [Path(path) for path in (output, page, *map(options.get, _SIDE_FILES)) if path]
    files = locate(inputs)
    check_outputs(written, files)

    title = f"{model} on {Path(inputs[0]).name}"
    report = _report(page, title, model, options) if page else None
    results: list[Any] | None = [] if options.pop("summary", False) else None

    def on_result(result: Any) -> None:
        if report is not None:
            report.add(result)
        if results is not None:
            results.append(result if len(result.ok) == 1 else result.without_data())

    with ExitStack() as stack:
        if address := options.pop("scheduler", None):
            options["client"] = stack.enter_context(require("distributed", "dask").Client(address))
        target = output or Path(stack.enter_context(TemporaryDirectory()), "fits.csv")
        if "versus" in options:
            options["versus"] = _load_model(options["versus"])
        if report is not None:
            options["on_plates"] = report.add_plates
        watch = on_result if report is not None or results is not None else None
        counts = fit_to_file(_load_model(model), files, target, on_result=watch, **options)
        if not output:
            with open(target, "rb") as printed:
                sys.stdout.buffer.writelines(printed)
            sys.stdout.flush()

    if report is not None:
        with whole_file(Path(page)) as file:
            file.write(report.html().encode())
    if results:
        whole = join_results(results)
        print((whole[0] if len(whole.ok) == 1 else whole).summary(), file=sys.stderr)
    print(describe_counts(counts, time.perf_counter() - started), file=sys.stderr)
    if written:
        print(f"Wrote {', '.join(map(str, written))}.", file=sys.stderr)


def describe_counts(counts: Counter[str], seconds: float) -> str:
    statuses = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    return f"{counts.total():,} curve{'s' * (counts.total() != 1)} in {seconds:.1f} s: {statuses}."


def _options(arguments: Namespace) -> dict[str, Any]:
    """The flags that were given, in the form that the library takes."""
    options = {k: v for k, v in vars(arguments).items() if k not in ("command", "traceback")}
    for option, needed in _NEEDS.items():
        if option in options and needed not in options:
            raise ValueError(f"--{option.replace('_', '-')} needs --{needed}.")
    if "level" in options and not options.keys() & {"interval", "versus"}:
        raise ValueError("--level needs --interval or --versus.")
    if "rout" in options:
        if "clip" in options:
            raise ValueError("--rout and --clip are two ways to drop outliers. Choose one.")
        options["clip"] = jaxfit.Clip(fdr=options.pop("rout"))
    if len(options.get("y", ())) == 1:  # the library knows if its commas part several names
        [options["y"]] = options["y"]
    if "mixture" in options and options.keys() & {"report", "summary"}:
        raise ValueError("--report and --summary describe plain fits, not a --mixture.")
    for option in {"p0", "fixed", "bounds", "priors", "tied"} & options.keys():
        options[option] = dict(options[option])
    if clip := {k.removeprefix("clip_"): options.pop(k) for k in [*options] if "clip_" in k}:
        options["clip"] = jaxfit.Clip(options["clip"], **clip)
    if path := options.get("y_cov"):
        options["y_cov"] = _read_matrix(path)

    x = [number_or_column(name) for name in options.get("x", [])]
    listed = len(x) > 1 and all(isinstance(value, float) for value in x)
    if listed:  # a wide table, with a column of y, and perhaps of sigma, for each x
        options["x"] = x
        for option in {"y", *PER_POINT, *LIMITS, *OF_LIMITS} & options.keys():
            columns = names(options[option]) if isinstance(options[option], str) else []
            if len(columns) > 1 and (option not in LIMITS or len(columns) == len(x)):
                options[option] = columns
    return options


def _read_matrix(path: str) -> np.ndarray:
    """A NumPy file, or rows of numbers between spaces or commas."""
    try:
        if path.endswith(".npy"):
            return np.load(path)
        rows = Path(path).read_text(encoding="utf-8-sig").replace(",", " ").splitlines()
        return np.loadtxt(rows)
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} must hold a square matrix, with no header: {error}") from None


def _load_model(name: str) -> Any:
    """A function from the user's file. The library looks up any other name."""
    file, _, function = name.rpartition(":")
    if name.endswith(".py"):
        raise ValueError(f"Name the function in the file too, as in {name}:my_model.")
    if not file.endswith(".py"):
        return name
    if not Path(file).is_file():
        raise FileNotFoundError(f"There is no model file {file!r}.")
    sys.path.append(str(Path(file).resolve().parent))  # it may import its neighbours
    defined = {key: value for key, value in runpy.run_path(file).items() if callable(value)}
    if function not in defined:
        raise unknown(f"function in {file}:", function, defined)
    return defined[function]


def _axis_labels(model: str, options: dict[str, Any]) -> dict[str, str]:
    """The names of the columns, where it is those that a picture shows."""
    labels = {}
    x, y = options.get("x", []), options.get("y")
    # A Fourier series is drawn against its phase, and a regression names its own axis.
    if len(x) == 1 and model.partition(":")[0] not in ("fourier", LINEAR):
        labels["xlabel"] = f"10^({x[0]})" if "log_x" in options else x[0]
    if "from_mag" in options:
        labels["ylabel"] = "flux"
    elif "control" in options:
        labels["ylabel"] = "share of control"
    elif isinstance(y, str) and "*" not in y:
        labels["ylabel"] = f"{y} / {options['trials']}" if "trials" in options else y
    return labels


def _report(page: str, title: str, model: str, options: dict[str, Any]) -> Any:
    if not page.lower().endswith((".html", ".htm")):
        raise ValueError(f"The name of the report, {page!r}, must end in .html.")
    require("matplotlib", "plot")
    settings: dict[str, Any] = {"normalized": "control" in options, **_axis_labels(model, options)}
    settings["invert_y"] = options.pop("invert_y", False)
    if "hits" in options:
        settings |= {"fdr": options.get("fdr", FDR), "min_effect": options.get("min_effect")}
    return Report(title, intervals="interval" in options, **settings)


def models(arguments: Namespace) -> None:
    """List the built-in models."""
    for name, model in BUILT_IN.items():
        if hasattr(model, "names"):
            parameters = ", ".join(model.names)
        else:
            name, parameters = f"{name}:N", f"{', '.join(model(2).names)} (for N = 2)"
        summary = (inspect.getdoc(model) or "").split("\n\n")[0].replace("\n", " ")
        print(f"{name:<18}{parameters}\n{'':<18}{summary}")
    print(f"{LINEAR:<18}intercept, and a coefficient for each column of --x")
    print(f"{'':<18}Multiple regression or, with --family and --link, a GLM.")
