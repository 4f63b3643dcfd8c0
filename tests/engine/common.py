"""Models, data and reference solutions that several test files use.

Compiling is most of the suite's time, so tests share these models and keep to 24 points or fewer.
"""

import jax.numpy as jnp
import numpy as np
from scipy.optimize import least_squares


def decay(x, height, rate):
    return height * jnp.exp(-rate * x)


def numpy_decay(x, height, rate):
    return height * np.exp(-rate * x)


def decays(curves, points=20, seed=0):
    """x, y and sigma for curves with heights of 5 to 20 and rates of 0.3 to 1."""
    random = np.random.default_rng(seed)
    x = np.sort(random.uniform(0, 5, (curves, points)))
    sigma = random.uniform(0.1, 0.3, x.shape)
    truth = random.uniform(5, 20, (curves, 1)), random.uniform(0.3, 1, (curves, 1))
    return x, numpy_decay(x, *truth) + sigma * random.normal(size=x.shape), sigma


def values(by_name):
    return np.stack(list(by_name.values()), -1)


def scipy_minimum(residuals, start, **options):
    """SciPy's solution at its tightest tolerances, with (JᵀJ)⁻¹ as ``cov``."""
    tight = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15, "x_scale": "jac", "jac": "3-point"}
    found = least_squares(residuals, start, **tight, **options)
    found.cov = np.linalg.pinv(found.jac.T @ found.jac)
    found.stderr = np.sqrt(np.diag(found.cov))
    return found


def scipy_fit(function, x, y, sigma, start, **options):
    return scipy_minimum(lambda p: (function(x, *p) - y) / sigma, start, **options)
