"""Random curves of each built-in model, from formulas written out again in NumPy."""

import numpy as np
from scipy.interpolate import CubicSpline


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


def _hg(degrees, h, g):
    sine, tangent = np.sin(np.radians(degrees)), np.tan(np.radians(degrees) / 2)
    w, bend = np.exp(-90.56 * tangent**2), sine / (0.119 + 1.341 * sine - 0.754 * sine**2)
    first = w * (1 - 0.986 * bend) + (1 - w) * np.exp(-3.332 * tangent**0.631)
    second = w * (1 - 0.238 * bend) + (1 - w) * np.exp(-1.862 * tangent**1.218)
    return h - 2.5 * np.log10((1 - g) * first + g * second)


def _hg1g2(degrees, h, g1, g2):
    """For angles of up to 150 degrees."""

    def spline(nodes, values, *slopes):
        ends = [(1, np.radians(slope)) for slope in slopes]
        straight = values[0] + ends[0][1] * (degrees - nodes[0])
        return np.where(degrees < nodes[0], straight, CubicSpline(nodes, values, 0, ends)(degrees))

    wide, near = [7.5, 30, 60, 90, 120, 150], [0, 0.3, 1, 2, 4, 8, 12, 20, 30]
    first = [7.5e-1, 3.3486016e-1, 1.3410560e-1, 5.1104756e-2, 2.1465687e-2, 3.6396989e-3]
    second = [9.25e-1, 6.2884169e-1, 3.1755495e-1, 1.2716367e-1, 2.2373903e-2, 1.6505689e-4]
    third = [1, 8.3381185e-1, 5.7735424e-1, 4.2144772e-1, 2.3174230e-1, 1.0348178e-1]
    flux = g1 * spline(wide, first, -1.9098593, -9.1328612e-2)
    flux = flux + g2 * spline(wide, second, -5.7295780e-1, -8.6573138e-8)
    surge = spline(near, [*third, 6.1733473e-2, 1.6107006e-2, 0], -1.0630097, 0)
    return h - 2.5 * np.log10(flux + (1 - g1 - g2) * surge * (degrees < 30))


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
    "hg": (_hg, np.linspace(0.2, 28, 24), [(5, 20), (0, 0.6)]),
    "hg1g2": (_hg1g2, np.linspace(0.2, 28, 24), [(5, 20), (0.2, 0.5), (0.2, 0.4)]),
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
