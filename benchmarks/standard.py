"""The standard workloads, beside a ``curve_fit`` loop and a vmapped optimistix solve."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import curve_fit

import jaxfit
from benchmarks.timing import figure, heading, in_turns, once, row
from benchmarks.workloads import STANDARD


def with_jaxfit(work, **options):
    result = jaxfit.fit(work.model(jnp), work.x, work.y, work.sigma, p0=work.p0, **options)
    return np.stack(list(result.params.values()), -1), result.cov


def with_scipy(work):
    function, curves = work.model(np), zip(work.x, work.y, work.sigma, strict=True)
    with warnings.catch_warnings(action="ignore"):
        return np.array(
            [curve_fit(function, x, y, work.p0, sigma, True)[0] for x, y, sigma in curves]
        )


def optimistix_solver(work):
    import optimistix

    function, solver = work.model(jnp), optimistix.LevenbergMarquardt(rtol=1e-8, atol=1e-8)

    def residuals(params, curve):
        return (function(curve[0], *params) - curve[1]) / curve[2]

    @jax.jit
    @jax.vmap
    def solve(*curve):
        return optimistix.least_squares(
            residuals, solver, jnp.array(work.p0), curve, throw=False
        ).value

    def run():
        with jax.enable_x64(True):
            return np.asarray(solve(work.x, work.y, work.sigma))

    return run


def measure(work, looped):
    """Fits per second for each fitter, jaxfit's cold time, and its share at SciPy's cost."""
    few = work.first(looped)
    cold = once(lambda: with_jaxfit(work.first(100)))[0]
    (seconds, (params, _)), (scipy_seconds, expected), (optimistix_seconds, _) = in_turns(
        lambda: with_jaxfit(work), lambda: with_scipy(few), optimistix_solver(few)
    )
    rates = {
        "jaxfit": len(work.y) / seconds,
        "curve_fit loop": looped / scipy_seconds,
        "vmapped optimistix": looped / optimistix_seconds,
    }
    return rates, cold, np.mean(few.chi2(params[:looped]) <= few.chi2(expected) * (1 + 1e-6))


def main(quick):
    curves, looped = (20_000, 500) if quick else (100_000, 3000)
    columns = "Fits per second", "× curve_fit", "× optimistix", "Cold", "At SciPy's cost"
    heading(f"Standard workloads, {curves:,} curves", "Workload", *columns)
    found = {}
    for name, make in STANDARD.items():
        found[name], cold, share = measure(make(curves), looped)
        ours, *peers = found[name].values()
        row(
            name,
            figure(ours),
            *(figure(ours / peer) for peer in peers),
            f"{cold:.1f} s",
            f"{share:.2%}",
        )
    return found


def chart(found, path):
    from matplotlib.figure import Figure

    picture = Figure(figsize=(7, 3), layout="constrained")
    axes = picture.subplots()
    for offset, fitter in enumerate(next(iter(found.values()))):
        rates = [each[fitter] for each in found.values()]
        bars = axes.barh(np.arange(len(found)) + 0.28 * (offset - 1), rates, 0.26, label=fitter)
        axes.bar_label(bars, map(figure, rates), padding=3, fontsize=8)
    axes.set(xscale="log", xlim=(1e3, 1e7), xlabel=f"Fits per second (JAX {jax.__version__})")
    axes.set_yticks(range(len(found)), found)
    axes.invert_yaxis()
    picture.legend(loc="outside upper center", ncols=3, frameon=False)
    picture.savefig(path, dpi=110)
