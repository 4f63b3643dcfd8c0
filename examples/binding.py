"""Simulated ligand binding, from one curve to 100,000. Saves binding.png."""

import time

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import curve_fit

import jaxfit
from jaxfit import models

random = np.random.default_rng(0)
ligand = 0.001 * 2.0 ** np.arange(18)  # nM
figure, axes = plt.subplots(2, 2, figsize=(11, 8), layout="constrained")
single, transform, sites, screen = axes.flat


def one_site(ligand, k1):
    return k1 * ligand / (1 + k1 * ligand)


# One curve: the same function, and the same answer, as SciPy's.
bound = random.normal(one_site(ligand, 1.0), 0.02)
fit = jaxfit.fit(one_site, ligand, bound)
(scipy_k1,), scipy_cov = curve_fit(one_site, ligand, bound)
print(f"jaxfit: k1 = {fit.params['k1']:.5f} ± {fit.stderr['k1']:.5f}")
print(f"SciPy:  k1 = {scipy_k1:.5f} ± {scipy_cov[0, 0] ** 0.5:.5f}")
single.semilogx(ligand, bound, "k.")
single.plot(ligand, fit.predict(ligand), label=f"jaxfit: k1 = {fit.params['k1']:.5f}")
single.plot(ligand, one_site(ligand, scipy_k1), "--", label=f"SciPy: k1 = {scipy_k1:.5f}")
single.set(title="One site", xlabel="ligand (nM)", ylabel="fraction bound")

# Scatchard's line, bound/ligand = k1 − k1·bound, puts the noise on both axes and distorts it.
middle = ligand[7:14]
repeats = random.normal(one_site(middle, 1.0), 0.05, (10_000, len(middle)))
direct = jaxfit.fit(one_site, middle, repeats).params["k1"]
scatchard = -jaxfit.fit(models.line, repeats, repeats / middle).params["slope"]
for name, k1 in ("direct fit", direct), ("Scatchard plot", scatchard):
    label = f"{name}: mean {k1.mean():.2f}, spread {k1.std():.2f}"
    print(label)
    transform.hist(k1, np.linspace(-0.5, 2.5, 90), alpha=0.6, label=label)
transform.axvline(1, color="k", linewidth=0.8)
transform.set(title="Linearising: 10,000 repeats with k1 = 1", xlabel="fitted k1", ymargin=0.2)

# One site or two? The F test says whether the second constant earns its place.
cooperative = random.normal(models.klotz(2)(ligand, k1=0.5, k2=4), 0.02)
one, two = (jaxfit.fit(model, ligand, cooperative) for model in (one_site, models.klotz(2)))
p_value = jaxfit.compare(one, two).p_value
print(f"Two sites against one: p = {p_value:.1g}")
sites.semilogx(ligand, cooperative, "k.")
sites.plot(ligand, one.predict(ligand), label=f"one site: AIC {one.aic:.0f}")
sites.plot(ligand, two.predict(ligand), label=f"two sites: AIC {two.aic:.0f}")
sites.set(title=f"Two against one: p = {p_value:.1g}", xlabel="ligand (nM)")

# A whole screen is the same call.
truth = 10 ** random.uniform(-1, 1, 100_000)
curves = random.normal(one_site(ligand, truth[:, None]), 0.02)
started = time.perf_counter()
fits = jaxfit.fit(one_site, ligand, curves)
print(f"{fits.ok.sum():,} of {len(fits):,} converged in {time.perf_counter() - started:.2f} s.")
pulls = (fits.params["k1"] - truth) / fits.stderr["k1"]
screen.hist(pulls, np.linspace(-5, 5, 90), label=f"spread {pulls.std():.2f}")
screen.set(title="100,000 curves", xlabel="(fitted − true k1) / its error")

for ax in axes.flat:
    ax.legend(loc="upper left", fontsize="small")
figure.savefig("binding.png")
