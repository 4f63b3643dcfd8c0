"""Each kind of fit beside the tool that people use for it today."""

import os
from functools import partial
from itertools import product

import numpy as np
from scipy.optimize import least_squares

import jaxfit
from benchmarks import catalogs, workloads
from benchmarks.standard import with_jaxfit, with_scipy
from benchmarks.timing import duration, figure, heading, in_turns, once, row, warm
from jaxfit import models


def weighted_lines(size):
    x, y, sigma = _lines(size)

    def normal_equations():
        weight = sigma**-2
        weighted_x = weight * x
        sums = [weight.sum(1), weighted_x.sum(1), weighted_x.sum(1), np.vecdot(weighted_x, x)]
        cov = np.linalg.inv(np.stack(sums, 1).reshape(-1, 2, 2))
        return np.vecdot(
            cov, np.stack([np.vecdot(weight, y), np.vecdot(weighted_x, y)], 1)[:, None]
        )

    (ours, result), (theirs, expected) = in_turns(
        lambda: jaxfit.fit(models.line, x, y, sigma), normal_equations
    )
    agree = np.isclose(result.params["slope"], expected[:, 1])
    return "Weighted lines, 50 points", "NumPy's batched sums", ours / size, theirs / size, agree


def clipped_lines(size):
    from astropy.modeling import fitting
    from astropy.modeling.models import Linear1D
    from astropy.stats import sigma_clip

    x, y, _ = _lines(size, spread=0)
    y[:, ::25] += 30
    fitter = fitting.FittingWithOutlierRemoval(
        fitting.LinearLSQFitter(), sigma_clip, sigma=4, stdfunc="mad_std"
    )
    (ours, result), (theirs, found) = in_turns(
        lambda: jaxfit.fit(models.line, x, y, 1.0, clip=4),
        lambda: [fitter(Linear1D(), x[i], y[i]) for i in range(100)],
    )
    agree = abs(result.params["slope"][:100] - [line.slope.value for line, _ in found]) < 0.05
    return "Clipped lines, 50 points", "astropy loop", ours / size, theirs / 100, agree


def supernovae_without_starts(size):
    os.environ["GLOG_minloglevel"] = "3"  # noqa: SIM112 - Ceres logs each overflow
    import light_curve

    work, looped = workloads.bazin(size, seed=1), 500
    fit = partial(jaxfit.fit, models.bazin, work.x, work.y, work.sigma)
    curves = list(zip(work.x, work.y, work.sigma, strict=True))[:looped]
    reached = lowest = fit().chi2[:looped]
    rivals = {}
    for algorithm, steps in product(("lmsder", "ceres", "mcmc-lmsder"), (10, 20, 50)):
        fitter = light_curve.BazinFit(algorithm, lmsder_niter=steps, ceres_niter=steps)
        rival = partial(fitter.many, curves, sorted=True, check=False, n_jobs=-1)
        seconds, found = once(rival)
        chi2 = work.first(looped).chi2(found[:, :5])
        lowest = np.fmin(lowest, chi2)
        if np.mean(chi2 <= lowest * (1 + 1e-4)) >= 0.99:
            rivals[seconds] = f"light-curve ({algorithm}, {steps} steps)", rival
    peer, rival = rivals[min(rivals)]
    (ours, _), (theirs, _) = in_turns(fit, rival)
    agree = reached <= lowest * (1 + 1e-6)
    return "Bazin with no starts", peer, ours / size, theirs / looped, agree


def poisson_glms(size):
    import statsmodels.api as sm

    random = np.random.default_rng(0)
    design = np.column_stack([np.ones(40), random.normal(size=(40, 2))])
    counts = random.poisson(
        np.exp(random.uniform([1, -0.5, -0.5], [3, 0.5, 0.5], (size, 3)) @ design.T)
    )
    (ours, result), (theirs, found) = in_turns(
        lambda: jaxfit.fit_linear(design, counts, family="poisson"),
        lambda: [sm.GLM(y, design, sm.families.Poisson()).fit() for y in counts[:200]],
    )
    agree = np.isclose(result.chi2[:200], [each.deviance for each in found])
    return "Poisson GLMs, 40 points", "statsmodels loop", ours / size, theirs / 200, agree


def small_groups(size):
    x, y = workloads.plates(1000, 5)
    start = [1.0] * 10 + [0.0, 1.0]

    def stacked(group):
        def residuals(p):
            return (
                workloads.hill(x[group], p[10], p[11], p[:5, None], p[5:10, None]) - y[group]
            ).ravel()

        with np.errstate(all="ignore"):
            return 2 * least_squares(residuals, start, method="lm").cost

    p0 = [0, 1, 1, 1]
    (ours, result), (theirs, costs) = in_turns(
        lambda: jaxfit.fit(workloads.hill, x, y, p0=p0, shared=["e0", "einf"]),
        lambda: np.array([stacked(group) for group in range(100)]),
    )
    agree = ~(result.chi2[:100].sum(1) > costs * (1 + 1e-6))
    return "1,000 groups of five curves", "stacked SciPy loop", ours / 1000, theirs / 100, agree


def one_small_curve(size):
    work = workloads.bazin(200)
    curves = list(zip(work.x, work.y, work.sigma, strict=True))
    (ours, found), (theirs, expected) = in_turns(
        lambda: [jaxfit.fit(models.bazin, *curve, p0=work.p0).chi2 for curve in curves],
        lambda: with_scipy(work),
    )
    agree = found <= work.chi2(expected) * (1 + 1e-6)
    return "One curve a call, 100 points", "curve_fit", ours / 200, theirs / 200, agree


def one_long_curve(size):
    work = workloads.bazin(1, points=10 * size)
    (ours, found), (theirs, expected) = in_turns(
        lambda: with_jaxfit(work), lambda: with_scipy(work)
    )
    agree = work.chi2(found[0]) <= work.chi2(expected) * (1 + 1e-6)
    return f"One curve of {10 * size:,} points", "curve_fit", ours, theirs, agree


def real_catalog(read, title):
    catalog = read()
    (ours, result), (theirs, chi2) = warm(catalog.fit), once(catalog.scipy_loop)
    agree = (result.chi2 <= 1.01 * chi2 + 1e-9)[np.isfinite(chi2)]
    return title, "bounded curve_fit loop", ours / len(chi2), theirs / len(chi2), agree


def _lines(size, spread=0.3):
    random = np.random.default_rng(0)
    x, sigma = random.uniform(0, 10, (size, 50)), random.uniform(1 - spread, 1 + spread, (size, 50))
    return x, 1 + 2 * x + sigma * random.normal(size=x.shape), sigma


def main(quick):
    size = 10_000 if quick else 100_000
    heading(
        "Beside each peer, warm, per fit", "Job", "Peer", "jaxfit", "Peer's", "Ratio", "As good"
    )

    def report(title, peer, ours, theirs, agree):
        row(
            title,
            peer,
            duration(ours),
            duration(theirs),
            figure(theirs / ours),
            f"{np.mean(agree):.1%}",
        )

    jobs = weighted_lines, clipped_lines, supernovae_without_starts, poisson_glms, small_groups
    for job in *jobs, one_small_curve, one_long_curve:
        report(*job(size))
    if catalogs.FOLDER.is_dir() and not quick:
        report(*real_catalog(catalogs.supernovae, "ZTF supernovae, no starts"))
        report(*real_catalog(catalogs.screen, "Sarcoma screen, no starts"))
