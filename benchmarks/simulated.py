"""Random curves of each built-in model, from formulas written out again in NumPy."""

import numpy as np


def _klotz(ligand, *constants):
    terms = np.cumprod([k * ligand for k in constants], 0)
    return sum((i + 1) * term for i, term in enumerate(terms)) / (len(terms) * (1 + terms.sum(0)))


def _depletion(ligand, bmax, kd, receptor):
    total = receptor + ligand + kd
    return bmax * (total - np.sqrt(total**2 - 4 * receptor * ligand)) / (2 * receptor)


def _logistic5(dose, e0, einf, ec50, slope, asymmetry=1):
    with np.errstate(divide="ignore"):
        odds = (2 ** (1 / asymmetry) - 1) * (ec50 / dose) ** slope
    return e0 + (einf - e0) / (1 + odds) ** asymmetry


def _villar(t, amplitude, baseline, t0, rise, fall, plateau, drop):
    u = t - t0
    shape = (1 - drop * np.minimum(u / plateau, 1)) * np.exp(-np.maximum(u - plateau, 0) / fall)
    return baseline + amplitude * shape / (1 + np.exp(-u / rise))


def _microlens(t, t0, u0, t_e, source, blend):
    u = np.hypot(u0, (t - t0) / t_e)
    return blend + source * (u**2 + 2) / (u * np.sqrt(u**2 + 4))


def _spot(xy, height, x0, y0, width, floor):
    return floor + height * np.exp(-((xy[0] - x0) ** 2 + (xy[1] - y0) ** 2) / (2 * width**2))


DOSES = np.repeat([0, *np.logspace(-2, 2, 11)], 2)
DAYS = np.linspace(-40, 150, 48)
# The formula, x, and the range of each parameter.
SHAPES = {
    "line": (lambda x, a, b: a + b * x, DOSES, [(-5, 5), (-1, 1)]),
    "klotz1": (_klotz, DOSES, [(0.1, 10)]),
    "klotz:2": (_klotz, DOSES, [(2, 20), (0.1, 2)]),
    "michaelis_menten": (lambda x, v, k: v * x / (k + x), DOSES, [(-9, 9), (0.1, 10)]),
    "depletion": (_depletion, DOSES, [(1, 9), (0.1, 1), (1, 8)]),
    "hill": (_logistic5, DOSES, [(-9, 9), (-9, 9), (0.2, 5), (0.7, 2.5)]),
    "logistic5": (_logistic5, DOSES, [(-9, 9), (-9, 9), (0.2, 5), (0.8, 2), (0.4, 2)]),
    "bazin": (
        lambda t, a, b, t0, rise, fall: (
            b + a * np.exp((t0 - t) / fall) / (1 + np.exp((t0 - t) / rise))
        ),
        DAYS,
        [(200, 1000), (-50, 50), (-10, 40), (2, 6), (15, 45)],
    ),
    "villar": (
        _villar,
        DAYS,
        [(200, 900), (-9, 9), (-9, 9), (2, 5), (9, 25), (30, 80), (0.1, 0.5)],
    ),
    "microlens": (_microlens, DAYS, [(20, 90), (0.2, 0.7), (20, 40), (1, 9), (0, 5)]),
    "gaussian": (
        lambda x, a, c, w, b: b + a * np.exp(-0.5 * ((x - c) / w) ** 2),
        DAYS,
        [(-9, 9), (0, 110), (4, 25), (-5, 5)],
    ),
    "gaussian2d": (
        _spot,
        tuple(np.indices((5, 5), float).reshape(2, -1)),
        [(-9, 9), (1.3, 2.7), (1.3, 2.7), (0.7, 1.4), (0, 5)],
    ),
    "exponential": (
        lambda x, a, k, b: b + a * np.exp(-k * x),
        DAYS,
        [(-9, 9), (-0.08, 0.08), (-5, 5)],
    ),
    "power_law": (lambda x, a, n: a * x**n, np.linspace(1, 9, 24), [(-9, 9), (-3, 3)]),
}


def simulate(name, curves, noise=0.01, seed=0):
    """x, y, sigma and the true ``(curves, P)`` values. ``noise`` is a share of y's range."""
    formula, x, ranges = SHAPES[name]
    random = np.random.default_rng(seed)
    truth = random.uniform(*np.transpose(ranges), (curves, len(ranges)))
    exact = formula(x, *truth.T[..., None])
    sigma = noise * np.ptp(exact, axis=1, keepdims=True) * random.uniform(0.7, 1.3, exact.shape)
    return x, exact + sigma * random.normal(size=exact.shape), sigma, truth
