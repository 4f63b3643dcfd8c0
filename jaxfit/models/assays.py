"""The bench's standard models. None has a guess: the search finds their starts."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit.data.units import ONE, X, Y
from jaxfit.models.base import Model, built_in
from jaxfit.models.binding import klotz
from jaxfit.models.dose_response import SLOPES, hill
from jaxfit.models.guesses import concentrations, durations
from jaxfit.solver.points import Summary

RATE = (-1, 0)  # the dimension of 1/x


def _assay(
    function: Callable, levels: str, doses: str = "", others: Any = None, **known: Any
) -> Model:
    """A model whose ``levels`` are values of y, and whose ``doses`` are concentrations along x.

    ``others`` gives the dimensions of any further positive scales.
    """
    scales = (*doses.split(), *(others or ()))
    dimensions = dict.fromkeys(levels.split(), Y) | dict.fromkeys(doses.split(), X)
    defaults = {
        "levels": tuple(levels.split()),
        "logarithmic": scales,
        "scales": scales,
        "limits": lambda summary: dict.fromkeys(doses.split(), concentrations(summary)),
        "dimensions": dimensions | (others or {}) | known.pop("dimensions", {}),
    }
    return built_in(function, **defaults | known)


# Saturation and competition.


def _occupancy(ligand: Array, kd: Array) -> Array:
    return ligand / (kd + ligand)


def _total_binding(x: Array, bmax: Array, kd: Array, nonspecific: Array, baseline: Array) -> Array:
    """baseline + nonspecific·x + bmax·x / (kd + x)"""
    return baseline + nonspecific * x + bmax * _occupancy(x, kd)


def _total_and_nonspecific(
    x: tuple[Array, Array], bmax: Array, kd: Array, nonspecific: Array, baseline: Array
) -> Array:
    """total_binding of a tuple (ligand, blocked), with no specific part where blocked is not 0"""
    return _total_binding(x[0], jnp.where(x[1] == 0, bmax, 0), kd, nonspecific, baseline)


def _two_sites(x: Array, bmax1: Array, kd1: Array, bmax2: Array, kd2: Array) -> Array:
    """bmax1·x / (kd1 + x) + bmax2·x / (kd2 + x)"""
    return bmax1 * _occupancy(x, kd1) + bmax2 * _occupancy(x, kd2)


def _cheng_prusoff(ki: Array, ligand: Array, kd: Array) -> Array:
    """The competitor's concentration that displaces half of a labelled ligand."""
    return ki * (1 + ligand / kd)


def _competition(x: Array, e0: Array, einf: Array, ki: Array, ligand: Array, kd: Array) -> Array:
    """e0 + (einf − e0)·x / (x + ki·(1 + ligand/kd))"""
    return e0 + (einf - e0) * _occupancy(x, _cheng_prusoff(ki, ligand, kd))


_NONSPECIFIC: dict[str, Any] = {"dimensions": {"nonspecific": (-1, 1)}}
total_binding = _assay(_total_binding, "bmax baseline", "kd", **_NONSPECIFIC)
total_and_nonspecific = _assay(
    _total_and_nonspecific, "bmax baseline", "kd", predictors=2, **_NONSPECIFIC
)
two_sites = _assay(
    _two_sites, "bmax1 bmax2", "kd1 kd2", interchangeable=(("kd1", "bmax1"), ("kd2", "bmax2"))
)
competition = _assay(
    _competition,
    "e0 einf",
    "ki ligand kd",
    required=("ligand", "kd"),
    quantities={"ec50": _cheng_prusoff, "pki": lambda ki: -jnp.log10(ki)},
    positive_quantities=("ec50",),
)


@cache
def klotz_signal(n: int) -> Model:
    """baseline + amplitude·klotz(n), for a raw signal in place of the fraction bound"""
    fraction = klotz(n)

    def function(ligand: Array, baseline: Array, amplitude: Array, *constants: Array) -> Array:
        return baseline + amplitude * fraction.function(ligand, *constants)

    function.__doc__ = klotz_signal.__doc__
    return _assay(
        function,
        "baseline",
        others=fraction.dimensions,
        name=f"klotz_signal:{n}",
        names=("baseline", "amplitude", *fraction.names),
        limits=fraction.limits,
        dimensions={"amplitude": Y},
    )


# Enzyme inhibition, of a tuple (substrate S, inhibitor I).


def _mixed_inhibition(x: tuple, vmax: Array, km: Array, ki: Array, alpha: Array) -> Array:
    """vmax·S / (km·(1 + I/ki) + S·(1 + I/(alpha·ki))), for a tuple (S, I)"""
    return vmax * x[0] / (km * (1 + x[1] / ki) + x[0] * (1 + x[1] / (alpha * ki)))


def _competitive_inhibition(x: tuple, vmax: Array, km: Array, ki: Array) -> Array:
    """vmax·S / (km·(1 + I/ki) + S), for a tuple (S, I)"""
    return vmax * _occupancy(x[0], km * (1 + x[1] / ki))


def _uncompetitive_inhibition(x: tuple, vmax: Array, km: Array, ki: Array) -> Array:
    """vmax·S / (km + S·(1 + I/ki)), for a tuple (S, I)"""
    return vmax * x[0] / (km + x[0] * (1 + x[1] / ki))


def _noncompetitive_inhibition(x: tuple, vmax: Array, km: Array, ki: Array) -> Array:
    """vmax·S / ((km + S)·(1 + I/ki)), for a tuple (S, I)"""
    return vmax * _occupancy(x[0], km) / (1 + x[1] / ki)


competitive_inhibition, uncompetitive_inhibition, noncompetitive_inhibition = (
    _assay(function, "vmax", "km", {"ki": X}, predictors=2)
    for function in (_competitive_inhibition, _uncompetitive_inhibition, _noncompetitive_inhibition)
)
mixed_inhibition = _assay(_mixed_inhibition, "vmax", "km", {"ki": X, "alpha": ONE}, predictors=2)


# Melts, kinetics and responses.


def _boltzmann(x: Array, folded: Array, unfolded: Array, tm: Array, width: Array) -> Array:
    """folded + (unfolded − folded) / (1 + e^((tm − x)/width))"""
    return folded + (unfolded - folded) * jax.nn.sigmoid((x - tm) / width)


def _association(t: Array, baseline: Array, plateau: Array, k_obs: Array) -> Array:
    """plateau + (baseline − plateau)·e^(−k_obs·t)"""
    return plateau + (baseline - plateau) * jnp.exp(-k_obs * t)


def _dissociation(t: Array, initial: Array, baseline: Array, k_off: Array) -> Array:
    """baseline + (initial − baseline)·e^(−k_off·t)"""
    return _association(t, initial, baseline, k_off)


def _association_dissociation(
    t: Array, bmax: Array, k_on: Array, k_off: Array, baseline: Array, ligand: Array, t_off: Array
) -> Array:
    """Binding at the rate k_on·ligand + k_off from t = 0, and release at k_off from t_off"""
    k_obs = k_on * ligand + k_off
    bound = -jnp.expm1(-k_obs * jnp.clip(t, 0, t_off)) * (k_on * ligand / k_obs)
    return baseline + bmax * bound * jnp.exp(-k_off * jnp.maximum(t - t_off, 0))


def _biphasic(
    dose: Array,
    e0: Array,
    change1: Array,
    ec50_1: Array,
    slope1: Array,
    change2: Array,
    ec50_2: Array,
    slope2: Array,
) -> Array:
    """e0 + change1 / (1 + (ec50_1/dose)^slope1) + change2 / (1 + (ec50_2/dose)^slope2)"""
    first = hill.function(dose, 0, change1, ec50_1, slope1)
    return e0 + first + hill.function(dose, 0, change2, ec50_2, slope2)


def _rate_limits(name: str) -> Callable[[Summary], dict[str, tuple]]:
    return lambda summary: {name: tuple(1 / time for time in reversed(durations(summary)))}


def _biphasic_limits(summary: Summary) -> dict[str, tuple]:
    doses = concentrations(summary)
    return {"ec50_1": doses, "ec50_2": doses, "slope1": SLOPES, "slope2": SLOPES}


boltzmann = _assay(
    _boltzmann,
    "folded unfolded",
    others={"width": X},
    limits=lambda summary: {"width": durations(summary)},
    dimensions={"tm": X},
)
association = _assay(
    _association,
    "baseline plateau",
    others={"k_obs": RATE},
    limits=_rate_limits("k_obs"),
    quantities={"half_life": lambda k_obs: jnp.log(2) / k_obs},
    positive_quantities=("half_life",),
)
dissociation = _assay(
    _dissociation,
    "initial baseline",
    others={"k_off": RATE},
    limits=_rate_limits("k_off"),
    quantities={"half_life": lambda k_off: jnp.log(2) / k_off},
    positive_quantities=("half_life",),
)
association_dissociation = _assay(
    _association_dissociation,
    "bmax baseline",
    others={"k_off": RATE},
    logarithmic=("k_on", "k_off"),
    scales=("k_on", "k_off"),
    limits=_rate_limits("k_off"),
    required=("ligand", "t_off"),
    dimensions={"t_off": X},
    quantities={"kd": lambda k_on, k_off: k_off / k_on},
    positive_quantities=("kd",),
)
biphasic = _assay(
    _biphasic,
    "e0",
    "ec50_1 ec50_2",
    logarithmic=("ec50_1", "slope1", "ec50_2", "slope2"),
    limits=_biphasic_limits,
    dimensions={"change1": Y, "change2": Y, "slope1": ONE, "slope2": ONE},
    interchangeable=(("ec50_1", "slope1", "change1"), ("ec50_2", "slope2", "change2")),
)
