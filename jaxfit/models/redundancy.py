"""The parameters that one model makes redundant in another.

A sum (f + c₁) + (g + c₂) shows only c₁ + c₂, and a product (a·f)·(b·g) only a·b. Such constants
and scales are found from the functions themselves, so that a formula or a user's function is as
good a part as a built-in. One that is missed leaves a fit undetermined, and not wrong.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import combinations
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.closures import Isolated
from jaxfit._backend.tracing import unjitted
from jaxfit.data.units import split
from jaxfit.models.base import Model
from jaxfit.models.formula import Formula

_MOST_PREDICTORS = 8  # of a function whose structure is looked for
_ROUNDING = 1e-9  # the relative difference of numbers that count as equal


class Structure(NamedTuple):
    """How a model's curve can be raised and rescaled."""

    constant: str | None = None  # with this at 0, no constant can be added to the curve
    scales: tuple[str, ...] = ()  # doubling all of these doubles the curve; the constant is first
    linear: tuple[str, ...] = ()  # the curve is jointly linear in these

    def plus(self, other: "Structure") -> "Structure":
        scales = self.scales + other.scales if self.scales and other.scales else ()
        constant = self.constant or other.constant
        scales = tuple(sorted(scales, key=lambda name: name != constant))
        return Structure(constant, scales, self.linear + other.linear)

    def times(self, other: "Structure") -> "Structure":
        free = (other, self)[held_factor(self.scales, other.scales)]
        return free._replace(constant=None)


def held_factor(first: Sequence[str], second: Sequence[str]) -> int:
    """Which of two factors, given their scales, gives one up.

    It is the second, unless the first alone can do so and lose no shape, by having only one.
    """
    return int(len(first) > 1 or len(second) <= len(first))


def redundant_scales(
    model: Model,
    fixed: Mapping[str, Any],
    p0: Mapping[str, Any],
    bounds: Mapping[str, Any],
    constrained: Collection[str] = (),
) -> dict[str, Any]:
    """The scales that a fit must hold, at their starts or else at 1, for the rest to be found.

    None is held in a product whose scales the user has had a say in: by fixing one, by bounds that
    rescaling would cross, or by having ``constrained`` one with a prior or by sharing it.
    """
    held: dict[str, Any] = {}
    starts, bounds = {**model.defaults, **p0}, {**model.bounds, **bounds}
    for product in model.factors:
        known = {**fixed, **held}
        factors = [[n for n in scales if _numbers(known.get(n, 1)).any()] for scales in product]
        names = [name for scales in factors for name in scales]
        if any(n in known or n in constrained or not _is_scale_free(bounds.get(n)) for n in names):
            continue
        usable = [n for n in factors[held_factor(*factors)] if _numbers(starts.get(n, 1)).all()]
        if usable:
            held[usable[0]] = starts.get(usable[0], 1.0)
    return held


def _numbers(value: Any) -> np.ndarray:
    return np.asarray(split("a scale or its bound", value)[0])


def _is_scale_free(bounds: Any) -> bool:
    """Whether bounds at most keep a parameter from being negative."""
    if bounds is None:
        return True
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        return False
    low, high = (None if side is None else _numbers(side) for side in bounds)
    open_above = high is None or np.all(high == np.inf)
    return bool(open_above and (low is None or np.all((low == 0) | (low == -np.inf))))


def find_structure(model: Model) -> Structure:
    """A model's structure, as far as its derivatives show it."""
    unchanging = model.built_in or isinstance(model.function, Formula)
    return (_probe_once if unchanging else _probe)(model)


def _probe(model: Model) -> Structure:
    """Compares the Jacobian at arbitrary parameters with those that doubling each one gives."""
    size = len(model.names)
    params = np.random.default_rng(0).uniform(0.6, 0.9, size)
    with jax.enable_x64(True):
        x = _probe_points(model)
        if x is None:
            return Structure()
        evaluate = jax.jit(partial(_with_jacobian, model, x))
        value, slopes = map(np.asarray, evaluate(params))
        moved = np.array([evaluate(params * (1 + row))[1] for row in np.eye(size)])
    usable = np.isfinite(value) & np.isfinite(slopes).all(0) & np.isfinite(moved).all((0, 1))
    if usable.sum() < 2:
        return Structure()
    value, slopes, moved = value[usable], slopes[:, usable], moved[..., usable]

    def is_scale(chosen: list[int]) -> bool:
        terms = params[chosen, None] * slopes[chosen]  # Euler's theorem: f = Σ p·∂f/∂p
        return bool((abs(terms.sum(0) - value) <= _ROUNDING * abs(terms).sum(0)).all())

    def is_constant(chosen: list[int]) -> bool:
        first = slopes[chosen].sum(0)
        if not (first[0] and _equal(first, first[0]).all()):
            return False
        steady = _equal(moved[:, chosen].sum(1), first[0]).all()
        return bool(steady) and (len(chosen) > 1 or _is_added(model, x, chosen[0]))

    with np.errstate(all="ignore"):
        unmoved = np.asarray(_equal(moved, slopes).all(-1))  # [j, k]: ∂f/∂pₖ does not depend on pⱼ
        singly = [k for k in range(size) if unmoved[k, k] and slopes[k].any()]
        linear = [k for k in singly if is_scale([k])][:1]  # an overall amplitude has first claim
        for k in singly:
            if k not in linear and unmoved[k, linear].all():
                linear.append(k)
        # Two plateaus, as Hill's e0 and einf, make a constant between them. The one at low x goes.
        groups = [[k] for k in singly] + [list(pair) for pair in combinations(linear, 2)]
        group = next(filter(is_constant, groups), [])
        constant = max(group, key=lambda k: abs(slopes[k, 0]), default=None)
        scales = linear if is_scale(linear) else []

    def named(indices: list[int]) -> tuple[str, ...]:
        return tuple(model.names[k] for k in sorted(indices, key=lambda k: (k != constant, k)))

    name = None if constant is None else model.names[constant]
    return Structure(name, named(scales), named(linear))


_probe_once = lru_cache(maxsize=256)(_probe)


def _equal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.isclose(a, b, rtol=_ROUNDING, atol=0)


def _probe_points(model: Model) -> Any:
    """An x that the model takes, with points that span 24 decades, or None.

    A function does not say how many predictors it has, so each number is tried in turn.
    """
    decades = np.geomspace(1e-12, 1e12, 97)
    points = np.concatenate([decades, np.linspace(-3, 3, 60), -decades])
    random = np.random.default_rng(0)
    columns = (points, *(random.permutation(points) for _ in range(_MOST_PREDICTORS - 1)))
    for number in [model.predictors] if model.predictors else range(1, _MOST_PREDICTORS + 1):
        x = columns[:number] if number > 1 else points
        with suppress(Exception):  # if the fault is the function's own, the fit will explain it
            value, _ = jax.eval_shape(partial(_with_jacobian, model, x), np.ones(len(model.names)))
            if value.shape == points.shape:
                return x
    return None


def _value(model: Model, x: Any, params: Any) -> Array:
    return Isolated(unjitted(model.function))(jax.tree.map(jnp.asarray, x), *params)


def _with_jacobian(model: Model, x: Any, params: Array) -> tuple[Array, Array]:
    """f and ∂f/∂p, ``(N,)`` and ``(P, N)``."""
    return _value(model, x, params), jax.jacfwd(partial(_value, model, x))(params).T


def _is_added(model: Model, x: Any, k: int) -> bool:
    """Whether ∂f/∂pₖ does not read x at all. No set of points could tell that of a·(x ≠ 400)."""

    def slope(x: Any) -> Array:
        def value(p: Array) -> Array:
            return _value(
                model, x, [p if j == k else jnp.ones(()) for j in range(len(model.names))]
            )

        return jax.jvp(value, [1.0], [1.0])[1]

    try:
        with jax.enable_x64(True):  # an output with no axis for x must not depend on it
            jax.eval_shape(jax.vmap(slope, out_axes=None), jax.tree.map(lambda a: a[None], x))
    except ValueError:
        return False
    return True
