"""`jaxfit demo`: fit a simulated survey, and compare the fits with the truth."""

import time
import warnings
from argparse import Namespace
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

import jaxfit
from jaxfit.cli.commands import describe_counts

_TRUTH = {
    "amplitude": (200, 1000),
    "baseline": (-10, 10),
    "t0": (59_995, 60_005),
    "rise": (2, 6),
    "fall": (15, 45),
}


def simulate_survey(
    curves: int, rng: np.random.Generator, first_id: int = 0
) -> tuple[pa.Table, dict[str, np.ndarray]]:
    """Bazin light curves of 50 to 150 points as a long table, and their true parameters."""
    truth = {name: rng.uniform(*limits, curves) for name, limits in _TRUTH.items()}
    curve = np.repeat(np.arange(curves), rng.integers(50, 151, curves))
    amplitude, baseline, t0, rise, fall = (values[curve] for values in truth.values())
    mjd = rng.uniform(59_970, 60_120, len(curve))
    flux = baseline + amplitude * np.exp((t0 - mjd) / fall) / (1 + np.exp((t0 - mjd) / rise))
    error = 15 * rng.uniform(0.7, 1.3, len(curve))
    columns = {"object": first_id + curve, "mjd": mjd, "flux": rng.normal(flux, error)}
    return pa.table(columns | {"flux_err": error}), truth


def demo(arguments: Namespace) -> None:
    if arguments.curves < 1:
        raise ValueError("--curves must be at least 1.")
    survey, truth = simulate_survey(arguments.curves, np.random.default_rng(arguments.seed))
    print(f"Simulated {arguments.curves:,} supernovae with {len(survey):,} measurements in all.")
    columns: dict[str, Any] = {"x": "mjd", "y": "flux", "sigma": "flux_err", "by": "object"}
    call = ", ".join(f"{role}={name!r}" for role, name in columns.items())
    print(f"Fitting them with no starting values:\n\n  fit_table(models.bazin, survey, {call})\n")

    seconds = []
    with warnings.catch_warnings(action="ignore", category=jaxfit.FitWarning):
        for _ in range(2):
            started = time.perf_counter()
            fits = jaxfit.fit_table(jaxfit.models.bazin, survey, **columns)
            seconds.append(time.perf_counter() - started)
    print(describe_counts(Counter(fits.to_arrow()["status"].to_pylist()), seconds[0]))
    rate = arguments.curves / seconds[1]
    print(f"Again, without compiling: {seconds[1]:.2f} s, or {rate:,.0f} fits a second.\n")

    print(f"{'parameter':<10} {'median':>10} {'its error':>10}  truth within one error (ideal 68%)")
    for name, true in truth.items():
        value, error = fits.params[name], fits.stderr[name]
        covered = np.mean(abs(value - true) < error)
        print(f"{name:<10} {np.median(value):>10.2f} {np.median(error):>10.2f}  {covered:.1%}")
    print("\nFor your own table, see: jaxfit fit --help")
