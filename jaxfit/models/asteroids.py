"""Phase curves of asteroids: the reduced magnitude against the phase angle α, in degrees.

The H, G system is that of Bowell et al. (1989), and H, G1, G2 that of Muinonen et al. (2010). The
constants and the range of G are as sbpy gives them, in sbpy/photometry/iau.py.
"""

from functools import cache

import jax.numpy as jnp
import numpy as np
from jax import Array
lazy from scipy.interpolate import CubicSpline

from jaxfit.data.units import ONE, Y
from jaxfit.models.base import built_in
from jaxfit.models.templates import Spline

_HG_CONSTANTS = (3.332, 0.631, 0.986), (1.862, 1.218, 0.238)  # A, B and C, for Φ₁ and for Φ₂
_VALID_G = -0.253, 1.194  # beyond these, an asteroid would brighten away from opposition

# For each of Φ₁, Φ₂ and Φ₃: α in degrees, the values there, and the slopes per radian at the ends.
_HG1G2_NODES = (
    (
        (7.5, 30, 60, 90, 120, 150),
        (0.75, 0.33486016, 0.13410560, 0.051104756, 0.021465687, 0.0036396989),
        (-1.9098593, -0.091328612),
    ),
    (
        (7.5, 30, 60, 90, 120, 150),
        (0.925, 0.62884169, 0.31755495, 0.12716367, 0.022373903, 0.00016505689),
        (-0.57295780, -8.6573138e-8),
    ),
    (
        (0, 0.3, 1, 2, 4, 8, 12, 20, 30),
        (1, 0.83381185, 0.57735424, 0.42144772, 0.2317423, 0.10348178, 0.061733473, 0.016107006, 0),
        (-1.0630097, 0),
    ),
)


def _hg_basis(alpha: Array, a: float, b: float, c: float) -> Array:
    """Bowell's equation A4: a form for small angles, which gives way to one for large angles."""
    sine, tangent = jnp.sin(alpha), jnp.abs(jnp.tan(alpha / 2))
    small = 1 - c * sine / (0.119 + 1.341 * sine - 0.754 * sine**2)
    share = jnp.exp(-90.56 * tangent**2)
    return share * small + (1 - share) * jnp.exp(-a * tangent**b)


def _hg(phase: Array, h: Array, g: Array) -> Array:
    """h − 2.5·log₁₀((1 − g)·Φ₁ + g·Φ₂), for an asteroid's phase angle in degrees"""
    first, second = (_hg_basis(_radians(phase), *constants) for constants in _HG_CONSTANTS)
    return h - 2.5 * jnp.log10((1 - g) * first + g * second)


@cache
def _hg1g2_bases() -> list[Spline]:
    """Cubic splines through the nodes, carried on to 0° and 180° as straight lines."""
    bases = []
    for degrees, values, (first, last) in _HG1G2_NODES:
        nodes = np.radians(degrees)
        spline = CubicSpline(nodes, values, bc_type=((1, first), (1, last)))
        knots = np.union1d(nodes, [0, np.pi])
        nearest = np.clip(knots, nodes[0], nodes[-1])
        slopes = spline(nearest, 1)
        bases.append(Spline.through(knots, spline(nearest) + slopes * (knots - nearest), slopes))
    return bases


def _hg1g2(phase: Array, h: Array, g1: Array, g2: Array) -> Array:
    """h − 2.5·log₁₀(g1·Φ₁ + g2·Φ₂ + (1 − g1 − g2)·Φ₃), for a phase angle in degrees"""
    first, second, third = (jnp.maximum(basis(_radians(phase)), 0) for basis in _hg1g2_bases())
    return h - 2.5 * jnp.log10(g1 * first + g2 * second + (1 - g1 - g2) * third)


def _radians(phase: Array) -> Array:
    """Some ephemerides give the angle a minus sign before opposition."""
    return jnp.radians(jnp.abs(phase))


hg = built_in(
    _hg,
    guess=lambda phase, y: {"g": np.array([0.15, -0.1, 0.45, 0.9])},
    limits=lambda summary: {"g": _VALID_G},
    linear=("h",),
    x_unit="deg",
    dimensions={"h": Y, "g": ONE},
)
hg1g2 = built_in(
    _hg1g2,
    guess=lambda phase, y: {"g1": np.array([0.26, 0.8, 0.15]), "g2": np.array([0.37, 0.05, 0.6])},
    bounds={"g1": (0, 1), "g2": (0, 1)},
    linear=("h",),
    x_unit="deg",
    dimensions={"h": Y, "g1": ONE, "g2": ONE},
)
