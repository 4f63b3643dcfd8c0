"""Metropolis moves for the posteriors that trajectories explore too slowly.

Those have several modes, or a narrow ridge that bends. ``jump`` is cheap, and knows only where the
modes are. ``GaussianMixture`` is fitted to the draws of a long warm-up, and so knows their shapes.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from numpyro.infer.util import ParamInfo

from jaxfit._backend.routines import for_each, once
from jaxfit._backend.sums import add_up

_JUMP_SCALE = 2.0  # of a Cauchy step, in standard deviations
_NEARLY_ZERO = 2.0**-53  # the least uniform number, which gives a finite normal one
_EM_ROUNDS = 12
_PRIOR_DRAWS = 2  # the draws that a component's covariance borrows from the average one


class GaussianMixture(NamedTuple):
    """q(x) = Σ wₖ · N(x; μₖ, LₖLₖᵀ), with K components in D dimensions, for one curve."""

    log_weight: Array  # (K,): ln wₖ
    mean: Array  # (K, D): μₖ
    factor: Array  # (K, D, D): Lₖ, which is lower-triangular
    inverse: Array  # (K, D, D): Lₖ⁻¹, transposed so that a product runs along its rows
    log_height: Array  # (K,): ln (wₖ / det Lₖ)

    @classmethod
    def blank(cls, curves: int, components: int, size: int) -> "GaussianMixture":
        """One of standard normals for each curve, to hold the place of a fit."""
        zero = jnp.zeros((curves, components))
        identity = jnp.broadcast_to(jnp.eye(size), (curves, components, size, size))
        return cls(zero, identity[..., 0] * 0, identity, identity, zero)

    @classmethod
    def fit(cls, draws: Array, counted: Array, components: int) -> "GaussianMixture":
        """By expectation-maximisation, to those of the ``(N, D)`` draws that are ``counted``.

        It begins with the draws nearest to each of a few that are evenly spaced in their order.
        """
        spaced = (jnp.arange(components) + 0.5) * counted.sum() / components
        seeds = draws[(jnp.cumsum(counted) < spaced[:, None]).sum(1)]
        member = jax.nn.one_hot(jax.vmap(nearest, (0, None))(draws, seeds), components).T

        def refine(_: Array, mixture: GaussianMixture) -> GaussianMixture:
            standard = (draws - mixture.mean[:, None]) @ mixture.inverse
            member = jax.nn.softmax(mixture.log_height[:, None] - (standard**2).sum(2) / 2, 0)
            return cls._of_members(draws, member * counted)

        return lax.fori_loop(0, _EM_ROUNDS, refine, cls._of_members(draws, member * counted))

    @classmethod
    def _of_members(cls, draws: Array, member: Array) -> "GaussianMixture":
        """The M step, for the ``(K, N)`` shares in which the components hold the draws."""
        count, identity = member.sum(1), jnp.eye(draws.shape[1])
        mean = member @ draws / (count[:, None] + 1e-9)
        offsets = draws - mean[:, None]
        scatter = (member[..., None] * offsets).mT @ offsets
        average = scatter.sum(0) / count.sum() + 1e-6 * identity
        covariance = (scatter + _PRIOR_DRAWS * average) / (count + _PRIOR_DRAWS)[:, None, None]
        factor = for_each(jnp.linalg.cholesky, covariance)
        inverse = for_each(lambda each: solve_triangular(each, identity, lower=True).T, factor)
        log_weight = jnp.log((count + 1) / (count + 1).sum())
        log_height = log_weight - jnp.log(jnp.diagonal(factor, axis1=1, axis2=2)).sum(1)
        return cls(log_weight, mean, factor, inverse, log_height)

    def moves(self, potential: Callable, state: ParamInfo, key: Array, count: Array) -> ParamInfo:
        """The state after so many moves from component to component.

        A move draws the component i that the position x came from, and any other j. It goes to the
        like place in that one, after some refreshing by a standard normal ξ:

            x′ = μⱼ + Lⱼ (u cos a + ξ sin a),  where u = Lᵢ⁻¹ (x − μᵢ)

        That leaves q as it is, and is reversible. So it is accepted with the probability
        min(1, p(x′) q(x) / p(x) q(x′)), and the posterior p stays exact however rough q is.
        """

        def locate(position: Array) -> tuple[Array, Array]:
            standard = once(add_up(self.inverse * once(position - self.mean)[..., None], axis=1))
            return standard, once(self.log_height - add_up(standard**2, axis=1) / 2)

        def choose(log_weights: Array, uniform: Array) -> Array:
            return (jnp.cumsum(jax.nn.softmax(log_weights))[:-1] < uniform).sum()

        def variates(index: Array) -> tuple[Array, Array]:  # made a move ahead, as the chains' are
            own = jax.random.fold_in(key, index)
            uniform = once(jax.random.uniform(own, (len(state.z) + 4,), minval=_NEARLY_ZERO))
            return 2**0.5 * lax.erf_inv(2 * uniform[4:] - 1), uniform[:4]

        def move(index: Array, carry: tuple) -> tuple:
            (_, energy, standard, log_q), (noise, (for_here, for_there, for_angle, uniform)) = carry
            here, there = choose(log_q, for_here), choose(self.log_weight, for_there)
            angle = jnp.pi / 2 * for_angle**2
            cosine, sine = once((jnp.cos(angle), jnp.sin(angle)))
            turned = once(standard[here] * cosine + noise * sine)
            position = self.mean[there] + add_up(self.factor[there] * turned, axis=1)
            moved = position, potential(position), *locate(position)
            gain = energy - moved[1] + jax.nn.logsumexp(log_q) - jax.nn.logsumexp(moved[3])
            taken = once(jnp.log(uniform) < gain)
            return jax.tree.map(partial(jnp.where, taken), moved, carry[0]), variates(index + 1)

        first = (state.z, state.potential_energy, *locate(state.z)), variates(0 * count)
        position, energy, *_ = lax.fori_loop(0, count, move, first)[0]
        return ParamInfo(position, energy, jax.grad(potential)(position))


def jump(
    potential: Callable, state: ParamInfo, modes: Array, n_nonlinear: int, uniforms: list[Array]
) -> ParamInfo:
    """A Metropolis move across gaps that a trajectory would not cross.

    It draws a mode. If that is another one, it goes to the same place beside it, which is its own
    inverse provided that it lands nearest to it. Otherwise one of the nonlinear coordinates takes
    a Cauchy step. A state whose potential is not yet known (NaN) stays, and learns it.
    """
    for_mode, for_axis, for_step, for_acceptance = uniforms
    fresh = jnp.isnan(state.potential_energy)
    here, there = nearest(state.z, modes), (for_mode * len(modes)).astype(jnp.int32)
    hops = (there != here) & (nearest(modes[there], modes) == there)
    chosen = jnp.arange(len(state.z)) == jnp.floor(for_axis * n_nonlinear)
    step = chosen * _JUMP_SCALE * jnp.tan(jnp.pi * (for_step - 0.5))
    position = state.z + jnp.where(fresh, 0, jnp.where(hops, modes[there] - modes[here], step))
    energy, gradient = jax.value_and_grad(potential)(position)
    reversible = ~hops | (nearest(position, modes) == there)
    taken = once(fresh | (reversible & (jnp.log(for_acceptance) < state.potential_energy - energy)))
    moved = ParamInfo(position, jnp.where(jnp.isnan(energy), jnp.inf, energy), gradient)
    return jax.tree.map(partial(jnp.where, taken), moved, state)


def nearest(position: Array, modes: Array) -> Array:
    """The number of the nearest mode: of equal ones, the first."""
    return lax.argmin(add_up((position - modes) ** 2, axis=1), 0, jnp.int32)
