"""Time the outlier mixture against plain NumPyro, measure SVI's error, or sample real data.

    python -m benchmarks.mixture speed [--curves 1000] [--looped 3] [--vmapped 50]
    python -m benchmarks.mixture svi [--curves 1000]
    python -m benchmarks.mixture sarcoma PATH/sarcoma.csv [--bounded]
    python -m benchmarks.mixture supernovae PATH/ztf_snia.csv [--curves 652]
    python -m benchmarks.mixture two_bands PATH/ztf_snia.csv [--curves 40] [--skip 32]

The samplers of `speed` get the same lines, model and priors, and their effective sample sizes
come from one estimator. The baselines take the first curves only, since they are slow.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS

import jaxfit
from jaxfit.parameters import Prior

POINTS, FRACTION = 20, 0.15
WARMUP, DRAWS = 500, 1000  # of the baselines' one chain
PRIORS = {
    "intercept": dist.Normal(0.0, 300.0),
    "slope": dist.Normal(0.0, 5.0),
    "outlier_fraction": dist.Uniform(0.0, 0.5),
    "outlier_mean": dist.Normal(350.0, 300.0),
    "outlier_log_variance": dist.Normal(11.0, 1.5),
}


def simulate(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Lines on the scale of Hogg's table."""
    random, shape = np.random.default_rng(0), (count, POINTS)
    x, sigma = random.uniform(0, 300, shape), random.uniform(10, 40, shape)
    line = random.uniform(0, 100, (count, 1)) + random.uniform(1, 3, (count, 1)) * x
    y = np.where(random.uniform(size=shape) < FRACTION, random.normal(350, 200, shape), line)
    return x, y + random.normal(0, sigma), sigma


def numpyro_model(x: Any, y: Any, sigma: Any) -> None:
    intercept, slope, fraction, mean, log_variance = map(
        numpyro.sample, PRIORS, PRIORS.values(), strict=False
    )
    near = dist.Normal(intercept + slope * x, sigma).log_prob(y) + jnp.log1p(-fraction)
    far = dist.Normal(mean, jnp.sqrt(jnp.exp(log_variance) + sigma**2)).log_prob(y)
    numpyro.factor("y", jnp.logaddexp(near, far + jnp.log(fraction)).sum())


def sample_one(key: Any, *curve: Any) -> dict[str, Any]:
    mcmc = MCMC(NUTS(numpyro_model), num_warmup=WARMUP, num_samples=DRAWS, progress_bar=False)
    mcmc.run(key, *curve)
    return mcmc.get_samples(group_by_chain=True)


def looped(*arguments: Any) -> dict[str, np.ndarray]:
    found = [sample_one(*each) for each in zip(*arguments, strict=True)]
    return jax.tree.map(lambda *draws: np.stack(draws), *found)


def timed(function: Callable, *arguments: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return result, time.perf_counter() - started


def effective_draws(samples: dict[str, Any]) -> float:
    """The sum over curves, of the worst model parameter's. Each is ``(curves, chains, draws)``."""
    each = [effective_sample_size(np.moveaxis(samples[n], 0, -1)) for n in ("intercept", "slope")]
    return np.nansum(np.clip(np.min(each, axis=0), 0, None))


def speed(arguments: argparse.Namespace) -> None:
    jax.config.update("jax_enable_x64", True)
    data, keys = simulate(arguments.curves), jax.random.split(jax.random.key(0), arguments.curves)

    def ours() -> Any:
        return jaxfit.fit_mixture(jaxfit.models.line, *data, priors=PRIORS, scatter=False)

    _, cold = timed(ours)
    posterior, warm = timed(ours)
    chains = {name: a.reshape(len(a), 4, -1) for name, a in posterior.samples.items()}
    rows = {"fit_mixture": (arguments.curves, effective_draws(chains), cold, warm)}

    first = [array[: arguments.vmapped] for array in (keys, *data)]
    compiled, compiling = timed(lambda: jax.jit(jax.vmap(sample_one)).lower(*first).compile())
    samples, warm = timed(compiled, *first)
    rows["NUTS under vmap"] = len(first[0]), effective_draws(samples), compiling + warm, warm

    first = [array[: arguments.looped] for array in (keys, *data)]
    looped(*(array[:1] for array in first))
    samples, warm = timed(looped, *first)
    rows["MCMC in a loop"] = len(first[0]), effective_draws(samples), warm, warm

    print(f"JAX {jax.__version__}; {posterior.ok.mean():.1%} of {arguments.curves} curves are ok")
    print(f"{'':16}  curves  ms/curve  ESS/curve  ESS/s warm  ESS/s with compiling")
    for name, (count, total, cold, warm) in rows.items():
        # Compiling is paid once, so it is spread over the whole batch for all alike.
        each, overhead = warm / count, (cold - warm) / arguments.curves
        rates = f"{total / warm:10.0f}  {total / count / (each + overhead):10.0f}"
        print(f"{name:16}  {count:6}  {1e3 * each:8.1f}  {total / count:9.0f}  {rates}")


def svi(arguments: argparse.Namespace) -> None:
    data, found = simulate(arguments.curves), {}
    for method in "auto", "svi":

        def run(method: str = method) -> Any:
            return jaxfit.fit_mixture(jaxfit.models.line, *data, method=method)

        run()
        found[method], seconds = timed(run)
        print(f"{method}: {seconds:.2f} s warm, {found[method].ok.mean():.1%} ok")
    exact, rough = found.values()
    print("                      shift in errors (50%, 95%)   ratio of errors (5%, 50%, 95%)")
    for name, error in exact.stderr.items():
        shift = np.quantile(abs(rough.params[name] - exact.params[name]) / error, [0.5, 0.95])
        ratio = np.quantile(rough.stderr[name] / error, [0.05, 0.5, 0.95])
        print(f"{name:22}{shift.round(2)!s:29}{ratio.round(2)}")
    miss = abs(rough.outlier_probability - exact.outlier_probability)
    print(f"outlier probabilities differ by {np.quantile(miss, [0.5, 0.99]).round(3)} (50%, 99%)")


def sarcoma(arguments: argparse.Namespace) -> None:
    bounds = {"e0": (0, 2), "einf": (0, 2), "ec50": (1e-3, 1e6), "slope": (0.2, 10)}
    options = {"x": "dose_nM", "y": "viability", "by": "name", "mixture": True}
    options["bounds"] = bounds if arguments.bounded else None
    posterior, seconds = timed(lambda: jaxfit.fit_table("hill", arguments.path, **options))
    print(f"{posterior} in {seconds:.0f} s ({time.process_time():.0f} s of processor time)")
    for sampler in "HMC", "NUTS":
        chosen = posterior.sampler == sampler
        print(f"  {sampler}: {chosen.sum()} curves, {posterior.ok[chosen].sum()} ok")
    plain = posterior._plain.solution
    responds = plain.chi2 < 0.5 * plain.flat_cost
    print(
        f"  Hill explains half the variance of {responds.sum()}: {posterior.ok[responds].sum()} ok"
    )


def supernovae(arguments: argparse.Namespace) -> None:
    table = pd.read_csv(arguments.path).groupby(["object", "band"])
    curves = [curve for _, curve in table if len(curve) >= 12]
    if arguments.curves:
        order = np.random.default_rng(0).permutation(len(curves))
        curves = [curves[index] for index in order[: arguments.curves]]
    t, flux, error = ([c[name].to_numpy() for c in curves] for name in ("mjd", "flux", "flux_err"))
    posterior = jaxfit.fit_mixture(jaxfit.models.bazin, t, flux, error, fixed={"baseline": 0})
    outlier = posterior.outlier_probability
    lost = np.array([(outlier[i][f.argsort()[-3:]] > 0.5).all() for i, f in enumerate(flux)])
    print(f"{posterior}: {np.sum(posterior.params['scatter'] > 0)} have a scatter")
    print(f"  the 3 brightest points are outliers in {lost.sum()}: {posterior.ok[lost].sum()} ok")


def two_band_villar(
    x, amplitude, beta, gamma, t0, rise, fall, amplitude_g, beta_g, gamma_g, t0_g, rise_g, fall_g
):
    """Villar's curve in the R band. The g band has ratios to its parameters, and a shift of t0."""
    t, is_g = x

    def in_band(value: Any, ratio: Any) -> Any:
        return value * jnp.where(is_g > 0, ratio, 1)

    u, plateau = t - t0 - is_g * t0_g, in_band(gamma, gamma_g)
    level = in_band(amplitude, amplitude_g) * (1 - in_band(beta, beta_g) * jnp.minimum(u, plateau))
    decay = jnp.exp(-jnp.maximum(u - plateau, 0) / in_band(fall, fall_g))
    return level * decay * jax.nn.sigmoid(u / in_band(rise, rise_g))


def survey_priors(peak: np.ndarray, t_peak: np.ndarray) -> dict[str, Any]:
    """Those of Superphot+ for ZTF (its surveys/ztf.yaml), about each curve's brightest R point.

    Those on a logarithm are not truncated here.
    """
    log10 = {
        "amplitude": (0.0957 + np.log10(peak), 0.0575),
        "gamma": (1.4258, 0.3079),
        "rise": (0.6664, 0.4250),
        "fall": (1.5261, 0.3037),
        "amplitude_g": (-0.0766, 0.1096),
        "beta_g": (-0.2068, 0.2704),
        "gamma_g": (-0.0452, 0.1705),
        "rise_g": (-0.1510, 0.1927),
        "fall_g": (-0.1486, 0.2642),
    }
    priors = {n: Prior(m * np.log(10), s * np.log(10), log=True) for n, (m, s) in log10.items()}
    return priors | {
        "beta": Prior(0.00833, 0.00385, 0, 0.03),
        "t0": Prior(t_peak - 17.878, 9.916, t_peak - 100, t_peak + 30),
        "t0_g": Prior(-3.4065, 4.366, -50, 30),
    }


def two_bands(arguments: argparse.Namespace) -> Any:
    table = pd.read_csv(arguments.path).assign(is_g=lambda rows: 1.0 * (rows["band"] == "g"))
    curves = [c for _, c in table.groupby("object") if 12 <= c["is_g"].sum() <= len(c) - 12]
    order = np.random.default_rng(1).permutation(len(curves))[arguments.skip :][: arguments.curves]
    chosen = [curves[index] for index in order]
    names = "mjd", "is_g", "flux", "flux_err"
    t, is_g, flux, error = ([c[name].to_numpy() for c in chosen] for name in names)
    peaks = table.loc[[c[c["is_g"] == 0]["flux"].idxmax() for c in chosen]]
    priors = survey_priors(peaks["flux"].to_numpy(), peaks["mjd"].to_numpy())
    posterior = jaxfit.fit_mixture(two_band_villar, (t, is_g), flux, error, priors=priors)
    print(f"{posterior}, of the {len(curves)} that have 12 points in each band")
    print(f"  {np.sum(posterior.params['scatter'] > 0)} have a scatter")
    print(f"  {time.process_time():.0f} s of processor time")
    return posterior


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    parsers = {
        function: commands.add_parser(function.__name__)
        for function in (speed, svi, sarcoma, supernovae, two_bands)
    }
    for function, command in parsers.items():
        command.set_defaults(function=function)
    for function in speed, svi:
        parsers[function].add_argument("--curves", type=int, default=1000)
    parsers[speed].add_argument("--looped", type=int, default=3)
    parsers[speed].add_argument("--vmapped", type=int, default=50)
    for function in sarcoma, supernovae, two_bands:
        parsers[function].add_argument("path")
    parsers[sarcoma].add_argument("--bounded", action="store_true")
    parsers[supernovae].add_argument("--curves", type=int, help="so many, at random")
    parsers[two_bands].add_argument("--curves", type=int, default=40)
    parsers[two_bands].add_argument("--skip", type=int, default=32, help="of a random order")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", jaxfit.FitWarning)
    arguments.function(arguments)


if __name__ == "__main__":
    main()
