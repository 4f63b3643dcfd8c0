"""Formulas from practice, in the units that their users keep, with random true values.

The search was developed on ``PRACTICE``. ``HELD_OUT`` was written at the same time and set aside,
so it shows what to expect of a formula that nobody has tried.
"""

import re
import warnings
from typing import NamedTuple

import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special
from numpy import geomspace, linspace
from scipy.optimize import curve_fit

_FUNCTIONS = "exp log log10 sqrt sin cos tanh arctan abs where maximum minimum sinc pi".split()  # noqa: SIM905
_NUMPY = {name: getattr(np, name) for name in _FUNCTIONS} | {"erf": scipy.special.erf}
_JAX = {name: getattr(jnp, name) for name in _FUNCTIONS} | {"erf": jax.scipy.special.erf}


class Formula(NamedTuple):
    text: str  # of x, or of x and z
    x: object
    ranges: str  # "name low high, ...": true values are log-uniform if that spans over a decade

    @property
    def truths(self):
        rows = map(str.split, self.ranges.split(","))
        return {name: (float(low), float(high)) for name, low, high in rows}

    def function(self, namespace=_JAX):
        text = self.text
        if isinstance(self.x, tuple):
            text = re.sub(r"\bz\b", "x[1]", re.sub(r"\bx\b", "x[0]", text))
        return eval(f"lambda x, {', '.join(self.truths)}: {text}", dict(namespace))

    def simulate(self, curves, noise=0.02, seed=0):
        """y, and the true ``(curves, P)`` values. ``noise`` is a share of each curve's range."""
        random, truth = np.random.default_rng(seed), []
        for low, high in self.truths.values():
            share = random.uniform(size=curves)
            decades = low > 0 and high > 10 * low
            truth.append(low * (high / low) ** share if decades else low + (high - low) * share)
        exact = self.function(_NUMPY)(self.x, *np.array(truth)[..., None])
        spread = noise * np.ptp(exact, axis=1, keepdims=True)
        return random.normal(exact, spread), np.transpose(truth)

    def scipy_loop(self, y, starts):
        """Each curve's sum of squares after ``curve_fit``, or at its start if that fails."""
        function, costs = self.function(_NUMPY), []
        with warnings.catch_warnings(action="ignore"):
            for row, start in zip(y, starts, strict=True):
                try:
                    found = curve_fit(function, self.x, row, start, full_output=True)[2]["fvec"]
                except RuntimeError:
                    found = function(self.x, *start) - row
                costs.append(found @ found)
        return np.array(costs)


def as_good(cost, reference, dof):
    """Whether a cost is above the reference by less than a tenth of one point's share of it."""
    return cost <= reference * (1 + 0.1 / dof)


def _uneven(low, high, count):
    return np.sort(np.random.default_rng(count).uniform(low, high, count))


def _grid(*axes):
    return tuple(each.ravel() for each in np.meshgrid(*axes))


def _gauss(k=""):
    return f"a{k} * exp(-0.5 * ((x - c{k}) / w{k})**2)"


MOLAR = np.repeat(np.r_[0, geomspace(1e-11, 1e-4, 15)], 2)

PRACTICE = {
    "two-site binding": Formula(
        "b1 * x / (k1 + x) + b2 * x / (k2 + x)",
        MOLAR,
        "b1 2e3 9e3, k1 1e-10 5e-9, b2 2e3 9e3, k2 2e-7 1e-5",
    ),
    "binding with a nonspecific part": Formula(
        "bmax * x / (kd + x) + ns * x",
        geomspace(1e-10, 1e-7, 16),
        "bmax 1e-13 9e-13, kd 5e-10 1e-8, ns 1e-6 4e-6",
    ),
    "tight binding": Formula(
        "f0 + df * (p + x + kd - sqrt((p + x + kd)**2 - 4 * p * x)) / (2 * p)",
        linspace(0, 4e-7, 24),
        "f0 50 90, df 80 200, p 5e-8 1.5e-7, kd 3e-9 4e-8",
    ),
    "logistic in log dose": Formula(
        "bottom + (top - bottom) / (1 + 10**((logec50 - x) * slope))",
        np.repeat(linspace(-10, -4, 11), 2),
        "bottom 0 2e4, top 1e5 3e5, logec50 -8.5 -5.5, slope -2.5 -0.6",
    ),
    "Hill in powers": Formula(
        "base + top * x**n / (k**n + x**n)", MOLAR, "base 0 1, top 2 9, n 0.6 3, k 1e-9 1e-6"
    ),
    "substrate inhibition": Formula(
        "vmax * x / (km + x * (1 + x / ki))",
        geomspace(1e-6, 1e-2, 20),
        "vmax 1e-9 9e-9, km 1e-5 2e-4, ki 3e-4 4e-3",
    ),
    "competitive inhibition": Formula(
        "vmax * x / (km * (1 + z / ki) + x)",
        _grid(geomspace(2e-6, 5e-4, 8), [0, 1e-8, 5e-8, 2e-7]),
        "vmax 100 900, km 1e-5 1e-4, ki 5e-9 1e-7",
    ),
    "Boltzmann melt": Formula(
        "low + (high - low) / (1 + exp((tm - x) / width))",
        linspace(298, 368, 71),
        "low 4e3 8e3, high 1e4 4e4, tm 312 355, width 0.8 4",
    ),
    "van 't Hoff melt with baselines": Formula(
        "(a + b * x + (c + d * x) * exp(dh / 8.314 * (1 / (tm + 273.15) - 1 / (x + 273.15))))"
        " / (1 + exp(dh / 8.314 * (1 / (tm + 273.15) - 1 / (x + 273.15))))",
        linspace(15, 95, 81),
        "a -22 -18, b 0 0.03, c -6 -3, d -0.02 0, dh 2e5 6e5, tm 40 72",
    ),
    "damped oscillation": Formula(
        "a * exp(-x / tau) * cos(2 * pi * f * x + phase) + c",
        linspace(0, 2e-5, 120),
        "a 1e-3 5e-3, tau 4e-6 2e-5, f 1.5e5 1.2e6, phase -3 3, c -1e-3 1e-3",
    ),
    "sine at Julian dates": Formula(
        "mean + a * sin(2 * pi * (x - t0) / period)",
        _uneven(2460000, 2460090, 80),
        "mean 14 16, a 0.1 0.5, t0 2460040 2460050, period 4 45",
    ),
    "Gaussian on a slope": Formula(
        _gauss() + " + m * x + b",
        linspace(6500, 6630, 130),
        "a 2e-17 9e-17, c 6520 6610, w 1.2 8, m -4e-19 4e-19, b 3e-15 4e-15",
    ),
    "Lorentzian dip": Formula(
        "base - depth / (1 + ((x - f0) / hw)**2)",
        linspace(2.80e9, 2.94e9, 141),
        "base 0.9 1.1, depth 0.01 0.05, f0 2.82e9 2.92e9, hw 1e6 1.2e7",
    ),
    "two Gaussians on a line": Formula(
        f"{_gauss(1)} + {_gauss(2)} + m * x + b",
        linspace(400, 700, 150),
        "a1 200 900, c1 450 540, w1 5 20, a2 200 900, c2 560 660, w2 5 20, m -1 1, b 700 900",
    ),
    "three Gaussians on a line": Formula(
        f"{_gauss(1)} + {_gauss(2)} + {_gauss(3)} + m * x + b",
        linspace(2e-7, 8e-7, 200),
        "a1 2 9, c1 2.8e-7 4e-7, w1 6e-9 3e-8, a2 2 9, c2 4.4e-7 5.6e-7, w2 6e-9 3e-8,"
        " a3 2 9, c3 6e-7 7.2e-7, w3 6e-9 3e-8, m -5e6 5e6, b 0 9",
    ),
    "pseudo-Voigt": Formula(
        "b + a * (eta / (1 + ((x - c) / w)**2) + (1 - eta) * exp(-log(2) * ((x - c) / w)**2))",
        linspace(27, 30, 120),
        "b 100 300, a 2e3 9e3, eta 0.2 0.8, c 27.6 29.4, w 0.05 0.25",
    ),
    "logistic growth": Formula(
        "k / (1 + (k - n0) / n0 * exp(-r * x))",
        linspace(0, 86400, 49),
        "k 5e8 4e9, n0 1e6 5e7, r 1.2e-4 3e-4",
    ),
    "Gompertz growth": Formula(
        "y0 + a * exp(-exp(mu * 2.718282 / a * (lag - x) + 1))",
        linspace(0, 1440, 60),
        "y0 0.03 0.1, a 0.6 1.6, mu 2e-3 8e-3, lag 100 600",
    ),
    "Richards growth": Formula(
        "k / (1 + nu * exp(-r * (x - t0)))**(1 / nu)",
        linspace(1950, 2020, 71),
        "k 2e6 9e6, nu 0.4 2.5, r 0.12 0.4, t0 1970 2000",
    ),
    "broken power law": Formula(
        "a * where(x < xb, (x / xb)**p, (x / xb)**q)",
        geomspace(1e8, 1e11, 40),
        "a 1e-26 9e-26, xb 5e8 2e10, p 0.3 2, q -1.2 -0.4",
    ),
    "smoothly broken power law": Formula(
        "c - log10((x / tb)**(2 * p) + (x / tb)**(2 * q)) / 2",
        geomspace(1e2, 1e7, 40),
        "c -13 -10, tb 3e3 5e5, p 0.2 0.9, q 1.6 2.6",
    ),
    "power law with a cutoff": Formula(
        "a * x**g * exp(-x / cut)",
        geomspace(1e3, 1e6, 40),
        "a 1e-12 9e-12, g 0.4 1.6, cut 2e4 3e5",
    ),
    "two lifetimes": Formula(
        "a1 * exp(-x / t1) + a2 * exp(-x / t2) + b",
        linspace(0, 5e-8, 128),
        "a1 3e3 9e3, t1 5e-10 2e-9, a2 2e3 6e3, t2 6e-9 1.5e-8, b 10 90",
    ),
    "stretched exponential": Formula(
        "b + a * exp(-(x / tau)**beta)",
        geomspace(1e-6, 10, 60),
        "b 0.99 1.01, a 0.2 0.9, tau 1e-4 0.1, beta 0.4 1.6",
    ),
    "oral dose": Formula(
        "d * ka / (ka - ke) * (exp(-ke * x) - exp(-ka * x))",
        3600 * np.array([0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 18, 24, 36, 48]),
        "d 1e-7 9e-7, ka 2e-4 8e-4, ke 1e-5 6e-5",
    ),
    "Arrhenius": Formula(
        "a * exp(-ea / (8.314 * x))", linspace(290, 350, 13), "a 1e8 1e13, ea 4e4 9e4"
    ),
    "Planck": Formula(
        "a / x**5 / (exp(0.014388 / (x * t)) - 1)",
        geomspace(2e-7, 5e-6, 30),
        "a 1e-40 1e-37, t 2500 15000",
    ),
    "driven resonator": Formula(
        "a / sqrt((f0**2 - x**2)**2 + (x * f0 / q)**2)",
        linspace(31000, 35000, 120),
        "a 1e3 9e3, f0 31800 34200, q 30 300",
    ),
    "broken stick": Formula(
        "a + b * x + c * maximum(x - knot, 0)",
        linspace(1900, 2020, 61),
        "a -9 -5, b 0.002 0.004, c 0.01 0.03, knot 1925 2000",
    ),
    "flare": Formula(
        "base + a * exp(-(x - t0) / fall) / (1 + exp(-(x - t0) / rise))",
        _uneven(59000, 59200, 70),
        "base -5 5, a 200 900, t0 59030 59110, fall 15 50, rise 1.5 6",
    ),
    "correlation of diffusion": Formula(
        "1 + (1 + f / (1 - f) * exp(-x / tt)) / (n * (1 + x / td) * sqrt(1 + x / (25 * td)))",
        geomspace(1e-7, 1, 90),
        "f 0.15 0.35, tt 1e-6 5e-6, n 1 20, td 1e-4 5e-3",
    ),
    "elliptical spot": Formula(
        "sky + a * exp(-(x - x0)**2 / (2 * sx**2) - (z - z0)**2 / (2 * sz**2))",
        _grid(linspace(1020, 1031, 12), linspace(500, 511, 12)),
        "sky 800 900, a 2e3 9e3, x0 1023 1028, sx 0.8 2.2, z0 503 508, sz 0.8 2.2",
    ),
}

HELD_OUT = {
    "bell-shaped response": Formula(
        "base + top / (1 + (up / x)**n) / (1 + (x / down)**m)",
        MOLAR[2:],
        "base 0 50, top 300 900, up 3e-10 5e-9, n 0.8 2, down 3e-7 1e-5, m 0.8 2",
    ),
    "titration with two pKa": Formula(
        "a + b / (1 + 10**(p1 - x)) + c / (1 + 10**(p2 - x))",
        linspace(2, 12, 41),
        "a 7 8, b 0.3 0.9, p1 3.5 6, c -0.9 -0.3, p2 7.5 10.5",
    ),
    "chemical denaturation": Formula(
        "(yn + sn * x + yu * exp((m * x - dg) / 2479)) / (1 + exp((m * x - dg) / 2479))",
        linspace(0, 8, 33),
        "yn 8e5 9e5, sn -1e4 0, yu 1e5 3e5, m 5e3 8e3, dg 1.5e4 3e4",
    ),
    "association and dissociation": Formula(
        "r * (1 - exp(-kobs * minimum(x, 300))) * exp(-koff * maximum(x - 300, 0))",
        linspace(0, 900, 91),
        "r 1e-10 9e-10, kobs 6e-3 5e-2, koff 5e-4 5e-3",
    ),
    "plateau, then decay": Formula(
        "where(x < x0, y0, end + (y0 - end) * exp(-k * (x - x0)))",
        linspace(0, 7200, 60),
        "x0 800 3500, y0 5e4 9e4, end 1e3 2e4, k 8e-4 4e-3",
    ),
    "Ramsey fringes": Formula(
        "0.5 + a * exp(-(x / t2)**2) * sin(w * x + phase)",
        linspace(0, 4e-6, 101),
        "a 0.2 0.45, t2 1.5e-6 4e-6, w 4e6 3e7, phase -3 3",
    ),
    "two tones": Formula(
        "a * sin(2 * pi * f * x + p) + b * sin(2 * pi * g * x + q)",
        linspace(0, 0.05, 160),
        "a 1 3, f 60 250, p -3 3, b 0.5 2, g 320 700, q -3 3",
    ),
    "Fano resonance": Formula(
        "b + a * (q + (x - e0) / g)**2 / (1 + ((x - e0) / g)**2)",
        linspace(9.5e-18, 9.8e-18, 120),
        "b 1 3, a 1 3, q -3 -0.7, e0 9.58e-18 9.72e-18, g 4e-21 2e-20",
    ),
    "tailing chromatographic peak": Formula(
        "b + a * exp(s**2 / (2 * t**2) - (x - c) / t) * (1 - erf((s / t - (x - c) / s) / sqrt(2)))",
        linspace(300, 420, 120),
        "b 0 2e3, a 1e5 9e5, s 2 4, t 4 12, c 325 370",
    ),
    "two Lorentzians": Formula(
        "b + a1 * g1 / ((x - c1)**2 + g1**2) + a2 * g2 / ((x - c2)**2 + g2**2)",
        linspace(1100, 1800, 175),
        "b 50 200, a1 2e4 6e4, g1 15 60, c1 1300 1400, a2 2e4 6e4, g2 10 35, c2 1540 1620",
    ),
    "log-normal sizes": Formula(
        "n / (x * s) * exp(-(log(x) - mu)**2 / (2 * s**2))",
        geomspace(5e-9, 2e-6, 50),
        "n 1e3 9e3, s 0.2 0.7, mu -17.5 -15",
    ),
    "Weibull dissolution with a lag": Formula(
        "top * (1 - exp(-(maximum(x - lag, 1e-9) / scale)**shape))",
        linspace(0, 14400, 40),
        "top 80 100, lag 600 3000, scale 1500 5000, shape 1.1 2.2",
    ),
    "von Bertalanffy growth": Formula(
        "linf * (1 - exp(-k * (x - t0)))",
        _uneven(200, 5000, 50),
        "linf 0.3 1.2, k 4e-4 2e-3, t0 -400 100",
    ),
    "Vogel-Fulcher viscosity": Formula(
        "a + b / (x - t0)", linspace(800, 1700, 25), "a -4 -2, b 3e3 7e3, t0 400 650"
    ),
    "Schechter function": Formula(
        "c - 0.4 * (alpha + 1) * (x - ms) - 0.4343 * 10**(-0.4 * (x - ms))",
        linspace(-23.5, -16, 26),
        "c -3 -2, alpha -1.6 -0.8, ms -22 -20.8",
    ),
    "Sersic profile": Formula(
        "sky + ie * exp(-(2 * n - 1 / 3) * ((x / re)**(1 / n) - 1))",
        linspace(2e-6, 1e-4, 50),
        "sky 0 1e-19, ie 1e-18 9e-18, n 0.7 3, re 1e-5 4e-5",
    ),
    "eclipse": Formula(
        "f * (1 - depth * (tanh((x - t0 + half) / edge) - tanh((x - t0 - half) / edge)) / 2)",
        linspace(2459500.3, 2459500.7, 150),
        "f 4e4 6e4, depth 0.005 0.03, t0 2459500.43 2459500.57, half 0.03 0.07, edge 0.004 0.012",
    ),
    "Carreau viscosity": Formula(
        "high + (zero - high) * (1 + (lam * x)**2)**((n - 1) / 2)",
        geomspace(1e-3, 1e4, 36),
        "high 0 20, zero 2e3 9e3, lam 0.05 20, n 0.2 0.6",
    ),
    "diode": Formula(
        "light - sat * (exp(x / (n * 0.02585)) - 1)",
        linspace(0, 0.65, 66),
        "light 0.02 0.04, sat 1e-9 9e-9, n 1.4 1.6",
    ),
    "single slit": Formula(
        "b + a * sinc((x - c) / w)**2",
        linspace(-0.02, 0.02, 140),
        "b 0 20, a 300 900, c -0.006 0.006, w 0.0015 0.006",
    ),
}
