"""Which lanes are fitted together."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit._backend.sums import add_up


class Groups(NamedTuple):
    """Lanes with the same label have their last ``shared`` parameters in common.

    Each lane keeps its own copy of those. Without labels every lane is a group of one, and these
    methods cost nothing, so the solver is written once for both cases.

    A GPU would add by label in an order that varies from run to run. There each group has an equal
    run of lanes, and ``labels`` is ``(groups, lanes of each)``: true for a lane that holds a curve.
    """

    labels: Array | None = None  # (C,): each lane's group, numbered within the chunk
    shared: int = 0  # how many parameters a group has in common

    def total(self, values: Array) -> Array:
        """The sum over each lane's group."""
        return self._pool(jax.ops.segment_sum, _sum_of_run, values)

    def largest(self, values: Array) -> Array:
        """The maximum over each lane's group."""
        return self._pool(jax.ops.segment_max, _largest_of_run, values)

    def anywhere(self, flags: Array) -> Array:
        """Whether any lane of the group has the flag."""
        return flags if self.labels is None else self.total(flags.astype(jnp.int32)) > 0

    def join(self, parts: Array) -> Array:
        """Add the lanes' parts of a ``(P, C)`` gradient or curvature, where they are shared."""
        if not self.shared:
            return parts
        return parts.at[-self.shared :].set(self.total(parts[-self.shared :]))

    def split(self, whole: Array) -> Array:
        """The inverse of ``join``: give each lane an equal part of the shared rows."""
        if not self.shared:
            return whole
        return whole.at[-self.shared :].divide(self.total(jnp.ones_like(whole[0])))

    def dot(self, a: Array, b: Array) -> Array:
        """The inner product over a group's parameters, counting the shared ones once."""
        return self.total(add_up(self.split(a * b)))

    def _pool(self, by_label: Callable, by_run: Callable, values: Array) -> Array:
        if self.labels is None:
            return values
        if self.labels.ndim == 2:
            runs = values.reshape(*values.shape[:-1], *self.labels.shape)
            return jnp.where(self.labels, by_run(runs, self.labels), runs).reshape(values.shape)
        pooled = by_label(jnp.moveaxis(values, -1, 0), self.labels, len(self.labels))
        return jnp.moveaxis(pooled[self.labels], 0, -1)


def _sum_of_run(runs: Array, members: Array) -> Array:
    return jnp.where(members, runs, 0).sum(-1, runs.dtype, keepdims=True)


def _largest_of_run(runs: Array, members: Array) -> Array:
    return jnp.where(members, runs, runs[..., :1]).max(-1, keepdims=True)
