"""Binding isotherms and enzyme kinetics."""

from functools import cache

import jax.numpy as jnp
from jax import Array

from jaxfit.data.units import X, Y
from jaxfit.models.base import Model, built_in
from jaxfit.models.guesses import concentrations, log_range
from jaxfit.models.series import order
from jaxfit.solver.points import Summary


def _klotz_model(n: int, name: str) -> Model:
    names = tuple(f"k{i + 1}" for i in range(n))

    def function(ligand: Array, *constants: Array) -> Array:
        terms = [constants[0] * ligand]
        for constant in constants[1:]:
            terms.append(terms[-1] * constant * ligand)
        bound = sum((i + 1) / n * term for i, term in enumerate(terms))
        return jnp.divide(bound, 1 + sum(terms))

    def guess(ligand: Array, y: Array) -> dict[str, Array]:
        half = log_range(ligand, 12, 3)  # for sites that are alike and independent
        return {name: (n - i) / (i + 1) / half for i, name in enumerate(names)}

    def limits(summary: Summary) -> dict[str, tuple]:
        low, high = concentrations(summary)
        return dict.fromkeys(names, (1 / high, 1 / low))

    function.__doc__ = klotz.__doc__ if n > 1 else "k1·L / (1 + k1·L)"
    return built_in(
        function,
        name,
        names,
        guess=guess,
        limits=limits,
        logarithmic=names,
        scales=names,
        dimensions=dict.fromkeys(names, (-1, 0)),
    )


@cache
def klotz(n: int) -> Model:
    """Σ i·βᵢLⁱ / (n·(1 + Σ βᵢLⁱ)), with βᵢ = k1···ki"""
    return _klotz_model(order("klotz", n, 1), f"klotz:{n}")


klotz1 = _klotz_model(1, "klotz1")


def _michaelis_menten(x: Array, vmax: Array, km: Array) -> Array:
    """vmax·x / (km + x)"""
    return vmax * (x / (km + x))


michaelis_menten = built_in(
    _michaelis_menten,
    guess=lambda x, y: {"km": log_range(x, 12, 10)},
    limits=lambda summary: {"km": concentrations(summary)},
    linear=("vmax",),
    levels=("vmax",),
    logarithmic=("km",),
    signed=("vmax",),
    scales=("km",),
    dimensions={"vmax": Y, "km": X},
)


def _depletion(ligand: Array, bmax: Array, kd: Array, receptor: Array) -> Array:
    """bmax·2L / (S + √(S² − 4·receptor·L)), with S = receptor + L + kd"""
    root = jnp.sqrt((receptor - ligand) ** 2 + kd * (kd + 2 * (receptor + ligand)))
    return bmax * (2 * ligand / (receptor + ligand + kd + root))


depletion = built_in(
    _depletion,
    limits=lambda summary: dict.fromkeys(("kd", "receptor"), concentrations(summary)),
    linear=("bmax",),
    levels=("bmax",),
    logarithmic=("kd", "receptor"),
    signed=("bmax",),
    scales=("kd", "receptor"),
    dimensions={"bmax": Y, "kd": X, "receptor": X},
)
