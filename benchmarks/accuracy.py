"""Digits on NIST's problems, costs on real catalogs, and how well each model guesses."""

import warnings

import numpy as np

import jaxfit
from benchmarks import catalogs, nist, simulated
from benchmarks.timing import heading, row
from jaxfit import models


def stacked(by_name):
    return np.stack(list(by_name.values()), -1)


def certified():
    runs = {"Nonlinear": [], "Nonlinear, tol=1e-9": [], "Linear": []}

    def note(suite, result, problem):
        pairs = (result.params, problem.values), (result.stderr, problem.errors)
        runs[suite].append(
            np.column_stack([result.ok, *(nist.digits(stacked(a), b) for a, b in pairs)])
        )

    for path in sorted(catalogs.FOLDER.glob("nist_nonlinear/*.dat")):
        problem = nist.nonlinear(path)
        for suite, tol in ("Nonlinear", None), ("Nonlinear, tol=1e-9", 1e-9):
            note(
                suite,
                jaxfit.fit(problem.model, problem.x, [problem.y] * 2, p0=problem.starts.T, tol=tol),
                problem,
            )
    for path in sorted(catalogs.FOLDER.glob("nist_linear/*.dat")):
        problem = nist.linear(path)
        note("Linear", jaxfit.fit_linear(problem.x, problem.y), problem)
    heading("NIST", "Suite", "Converged", "Fewest digits in a parameter", "In a standard error")
    for suite, found in runs.items():
        ok, values, errors = np.vstack(found).T
        row(suite, f"{ok.sum():.0f} of {len(ok)}", f"{values.min():.1f}", f"{errors.min():.1f}")


def real():
    heading("Within 1% of the lowest known cost", "Catalog", "jaxfit", "SciPy loop")
    for read in catalogs.supernovae, catalogs.screen:
        catalog = read()
        shares = map(catalog.share_at_best, (catalog.fit().chi2, catalog.scipy_loop()))
        row(read.__name__, *(f"{share:.2%}" for share in shares))


def guesses(curves=10_000):
    columns = "As low as from the truth", "ok", "68% cover", "95% cover"
    heading(f"{curves:,} curves of each model, with no starts", "Model", *columns)
    for name in simulated.SHAPES:
        x, y, sigma, truth = simulated.simulate(name, curves, noise=0.003, seed=1)
        result = jaxfit.fit(models.lookup(name), x, y, sigma)
        lowest = jaxfit.fit(models.lookup(name), x, y, sigma, p0=truth.T).chi2
        pull = (abs(stacked(result.params) - truth) / stacked(result.stderr))[result.ok]
        shares = result.chi2 <= lowest * 1.01, result.ok, pull < 1, pull < 1.96
        row(name, *(f"{np.mean(share):.1%}" for share in shares))


if __name__ == "__main__":
    warnings.simplefilter("ignore", jaxfit.FitWarning)
    guesses()
    if catalogs.FOLDER.is_dir():
        certified()
        real()
