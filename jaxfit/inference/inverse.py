"""Reading x off a fitted curve, as an unknown is read off a standard curve."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.programs import Demands, Function
from jaxfit._backend.routines import once
from jaxfit._backend.sums import Tiling
from jaxfit.batch.map_curves import per_point
from jaxfit.inference.bands import check_band, linearise, noise_setting, reading_errors
from jaxfit.inference.derive import x_ranges
from jaxfit.inference.fits import Fits
from jaxfit.inference.propagation import scaled_error
from jaxfit.options import check_choice, check_positive
from jaxfit.solver.points import Chunk

_NODES = 128  # along the range, between which a crossing is looked for
_DECADES = 100.0  # the ratio of the positive x's ends, beyond which they are spaced by factors
_HALVINGS = 60


class Inverse(NamedTuple):
    """Where fitted curves take some values. Both are in the shape of those values."""

    x: Any
    """NaN where the curve does not take the value within its tested range, or is ambiguous."""
    stderr: Any
    """The standard error of x, to first order."""


def invert(
    fits: Fits, y: Any, which: str | None, kind: str, sigma: Any, replicates: int
) -> Inverse:
    if fits.source.point != () or not fits.source.pointwise:
        raise ValueError("invert needs a pointwise model of a single predictor, given to `fit`.")
    check_band(fits, kind, sigma)
    check_choice("which", which or "first", ("first", "last"))
    check_positive("replicates", replicates, Integral)
    # The values are lined up with the curves as an x would be, but are in the unit of y.
    form = replace(fits.form, units=fits.form.units._replace(x=(fits.form.units.y,)))
    curves, single = replace(fits, form=form).points_at(y)
    values, wanted = fits.values[: len(fits.model.names)], curves.flat()["x"].astype(float)
    x = per_point(fits.source, curves, {"start": values, "range": x_ranges(fits)}, _Crossing(which))

    at = replace(curves, columns=curves.columns | {"x": x.reshape(curves.columns["y"].shape)})
    owner = np.repeat(np.arange(len(curves)), curves.lengths)
    with np.errstate(all="ignore"):
        error = scaled_error(linearise(fits, at)[1], fits.solution.dispersion[owner])
        if kind == "prediction":
            noise = reading_errors(fits, wanted, noise_setting(fits, at, False, sigma), owner)
            error = np.hypot(error, noise / replicates**0.5)
        error = np.where(
            np.isnan(x), np.nan, error / abs(per_point(fits.source, at, values, _Slope()))
        )
    found = map(curves.shaped, (x, error))
    return Inverse(*(each[..., 0][()] if single else each for each in found))


class _Crossing(NamedTuple):
    """The x at which each curve takes the value in the column x: by a scan, then by bisection."""

    which: str | None
    demands: Demands = Demands()

    def __call__(
        self, function: Function, tiling: Tiling, constants: Sequence, common: None, chunk: Chunk
    ) -> tuple[Array, Array]:
        wanted, params = chunk.columns["x"], list(chunk.inputs["start"])
        low, high, lowest_positive = chunk.inputs["range"]
        model = jax.vmap(lambda x, params: function(constants, x, params))
        by_factors = (low >= 0) & (high > _DECADES * lowest_positive)

        def node(index: Array) -> Array:
            share = ((index - 1) / (_NODES - 1)).astype(low.dtype)
            logarithmic = lowest_positive * jnp.exp(share * jnp.log(high / lowest_positive))
            x = jnp.where(by_factors, logarithmic, low + share * (high - low))
            return jnp.where(index == 0, low, jnp.where(index == _NODES, high, x))

        def scan(index: Array, carry: tuple) -> tuple:
            before, found, count = carry
            side = jnp.sign(once(model(node(index), params)) - wanted)
            # A node that has the value exactly is one crossing, and not one on each side.
            crosses = (side * before < 0) | ((side == 0) & (before != 0))
            take = crosses & ((count == 0) | (self.which == "last"))
            return once((side, jnp.where(take, index, found), count + crosses))

        none = jnp.zeros(wanted.shape, jnp.int32)
        bounds = jnp.int32(0), jnp.int32(_NODES + 1)
        _, found, count = lax.fori_loop(*bounds, scan, (wanted + jnp.nan, none, none))
        left, right = once((node(jnp.maximum(found - 1, 0)), node(found)))

        def side_at(x: Array) -> Array:
            return jnp.sign(jax.vmap(model, (0, None))(x, params) - wanted)

        def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (ends[0] + ends[1]) / 2
            onward = once(side_at(middle) == first_side)
            return once((jnp.where(onward, middle, ends[0]), jnp.where(onward, ends[1], middle)))

        first_side = once(side_at(left))
        x = lax.fori_loop(0, _HALVINGS, halve, (left, right))[1]
        return chunk.length, jnp.where((count == 1) | ((count > 1) & bool(self.which)), x, jnp.nan)


class _Slope(NamedTuple):
    """The model's derivative by x."""

    demands: Demands = Demands()

    def __call__(
        self, function: Function, tiling: Tiling, constants: Sequence, common: None, chunk: Chunk
    ) -> tuple[Array, Array]:
        slope = jax.jacfwd(lambda x, params: function(constants, x, params))
        mapped = jax.vmap(jax.vmap(slope), (0, None))
        return chunk.length, mapped(chunk.columns["x"], list(chunk.inputs["start"]))
