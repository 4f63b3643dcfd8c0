"""Digits on NIST's problems, costs on real catalogs, and how well fits with no starts do.

``python -m benchmarks.accuracy [PART ...]`` runs some of the parts that ``PARTS`` names.
"""

import sys
import warnings

import numpy as np

import jaxfit
from benchmarks import catalogs, formulas, nist, simulated
from benchmarks.timing import heading, row
from jaxfit import Status, models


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


def unstarted():
    problems = {p.stem: nist.nonlinear(p) for p in catalogs.FOLDER.glob("nist_nonlinear/*.dat")}
    fits = {name: jaxfit.fit(p.model, p.x, p.y) for name, p in sorted(problems.items())}
    missed = [name for name, fit in fits.items() if not nist.reaches(fit.chi2, problems[name])]
    heading("NIST with no starts", "At the certified cost", "ok", "Missed")
    ok = sum(fit.ok for fit in fits.values())
    row(f"{len(fits) - len(missed)} of {len(fits)}", ok, ", ".join(missed))


def events():
    columns = "Within 1", "ok and over 4 above", "Most above", "Stopped short"
    heading("Above the reference, in chi2", "Catalog", *columns)
    for read in catalogs.plateaus, catalogs.lenses:
        catalog = read()
        excess = catalog.excess(result := catalog.fit())
        short = np.isin(result.status, (Status.STALLED, Status.MAX_ITERATIONS))
        shares = [f"{np.mean(each):.1%}" for each in (excess < 1, result.ok & (excess > 4), short)]
        row(read.__name__, *shares[:2], f"{excess.max():.1f}", shares[2])


def written(table, curves=200):
    """Each formula with no starts, against SciPy's fit from the true values."""
    heading(f"{curves} curves of each formula", "Formula", "As low", "ok, but not as low")
    shares = []
    for name, formula in table.items():
        y, truth = formula.simulate(curves, seed=1)
        result = jaxfit.fit(formula.function(), formula.x, y)
        good = formulas.as_good(result.chi2, formula.scipy_loop(y, truth), result.dof)
        shares.append([good.mean(), (result.ok & ~good).mean()])
        row(name, *(f"{share:.1%}" for share in shares[-1]))
    row(f"All {len(table)}", *(f"{share:.2%}" for share in np.mean(shares, 0)))


def built_in(curves=10_000):
    columns = "As low as from the truth", "ok", "68% cover", "95% cover"
    heading(f"{curves:,} curves of each model, with no starts", "Model", *columns)
    for name in simulated.SHAPES:
        x, y, sigma, truth = simulated.simulate(name, curves, noise=0.02, seed=1)
        result = jaxfit.fit(models.lookup(name), x, y, sigma)
        lowest = jaxfit.fit(models.lookup(name), x, y, sigma, p0=truth.T).chi2
        pull = (abs(stacked(result.params) - truth) / stacked(result.stderr))[result.ok]
        shares = result.chi2 <= lowest * 1.01, result.ok, pull < 1, pull < 1.96
        row(name, *(f"{np.mean(share):.1%}" for share in shares))


PARTS = {
    "built-in": built_in,
    "practice": lambda: written(formulas.PRACTICE),
    "held-out": lambda: written(formulas.HELD_OUT),
}
if catalogs.FOLDER.is_dir():
    PARTS |= {"certified": certified, "unstarted": unstarted, "real": real, "events": events}

if __name__ == "__main__":
    warnings.simplefilter("ignore", jaxfit.FitWarning)
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
