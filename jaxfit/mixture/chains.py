"""NumPyro's HMC and NUTS transitions, run on every chain of a chunk at once.

A curve's chains pool what they learn in warm-up, so it is short. Between transitions each chain
may jump to another of the curve's modes, which gives the modes their right weights.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpyro.infer.hmc import hmc
from numpyro.infer.hmc_util import dual_averaging
from numpyro.infer.util import ParamInfo

from jaxfit._backend.routines import for_each
from jaxfit._backend.sums import add_up
from jaxfit.mixture.sampler import Draws, Effort, Sampler
from jaxfit.mixture.target import Frame, Lane, Target

_WINDOWS = 20, 40, 80, 30  # of warm-up, in draws; the last one tunes the step size alone
_JITTER = 0.5  # the step size varies by up to e to this power, which breaks up periodic orbits
_STRIDE = 2.0  # of a jump, in standard deviations
_TREE_DEPTH = 6


class _Dice(NamedTuple):
    """One iteration's random numbers. They are made an iteration ahead, since XLA would otherwise
    compile a copy of the generator into everything that depends on them."""

    momentum: Array
    uniform: Array
    key: Array
    next_key: Array

    @classmethod
    def throw(cls, key: Array, size: int) -> "_Dice":
        keys = jax.random.split(key, 4)
        return cls(
            jax.random.normal(keys[0], (size,)), jax.random.uniform(keys[1], (5,)), *keys[2:]
        )


class _Tuning(NamedTuple):
    frame: Frame
    position: Array  # (lanes, D)
    log_step: Array  # (C,)
    dice: _Dice


@dataclass(frozen=True)
class Chains(Sampler):
    algorithm: str  # "HMC" or "NUTS"

    def sample(
        self, target: Target, frame: Frame, start: Array, keys: Array, effort: Effort
    ) -> tuple[Draws, Array]:
        dice = jax.vmap(partial(_Dice.throw, size=start.shape[1]))(keys)
        tuning = _Tuning(frame, start, jnp.full(len(frame.origin), -1.0), dice)
        lengths = jnp.array([*_WINDOWS, self.draws])

        # Warm-up and sampling are turns of one loop, so that the transition is compiled once.
        def window(index: Array, last: tuple) -> tuple:
            adapting = index < len(_WINDOWS)
            tuning, path, divergences = self._run(
                target, effort, lengths[index], adapting, *last[:2]
            )
            learn = partial(_reframe, target, path[: max(_WINDOWS)], lengths[index])
            tuning = lax.cond(index < len(_WINDOWS) - 1, learn, lambda t: t, tuning)
            return tuning, path, divergences

        path = jnp.zeros((max(*_WINDOWS, self.draws), *start.shape))
        first = tuning, path, jnp.zeros(len(start))
        tuning, path, divergences = lax.fori_loop(0, len(lengths), window, first)
        values, probability = target.report(tuning.frame, path[: self.draws])
        return Draws(values, target.by_chain(divergences).sum(1)), probability

    def _run(
        self,
        target: Target,
        effort: Effort,
        length: Array,
        adapting: Array,
        tuning: _Tuning,
        path: Array,
    ) -> tuple[_Tuning, Array, Array]:
        """One window: the tuning after it, its positions, and each lane's divergences."""
        lanes = target.lanes(tuning.frame)
        modes = target.spread(tuning.frame.locate(target.modes))
        begin, adapt = dual_averaging(gamma=0.1)

        def advance(lane: Lane, arguments: tuple) -> tuple:
            state, modes, log_step, dice = arguments
            potential, (jitter, *chances) = partial(target.potential, lane), dice.uniform
            state = _jump(potential, state, modes, self.structure.shapes, chances)
            step = jnp.exp(log_step + _JITTER * (2 * jitter - 1))
            moved = self._transition(potential, state, step, effort.steps, dice)
            return *moved, _Dice.throw(dice.next_key, len(state.z))

        def iterate(index: Array, carry: tuple) -> tuple:
            state, averaging, dice, path, divergences = carry
            log_step = target.spread(jnp.where(adapting, averaging[0], tuning.log_step))
            state, accepted, diverged, dice = target.over_lanes(advance)(
                lanes, (state, modes, log_step, dice)
            )
            averaging = adapt(effort.acceptance - target.by_chain(accepted).mean(1), averaging)
            path = lax.dynamic_update_index_in_dim(path, state.z, index // effort.thinning, 0)
            return state, averaging, dice, path, divergences + diverged

        zero = jnp.zeros(len(tuning.position))
        state = ParamInfo(tuning.position, zero + jnp.nan, 0 * tuning.position)
        log_step = tuning.log_step
        averaging = log_step, log_step, 0 * log_step, *begin(log_step)[3:]
        state, averaging, dice, path, divergences = lax.fori_loop(
            0, length * effort.thinning, iterate, (state, averaging, tuning.dice, path, zero)
        )
        return _Tuning(tuning.frame, state.z, averaging[1], dice), path, divergences

    def _transition(
        self, potential: Any, state: ParamInfo, step: Array, steps: Array, dice: _Dice
    ) -> tuple[ParamInfo, Array, Array]:
        begin, transition = hmc(potential, kinetic_fn=_kinetic_energy, algo=self.algorithm)
        moved = transition(
            begin(
                state,
                num_warmup=0,
                step_size=step,
                adapt_step_size=False,
                adapt_mass_matrix=False,
                num_steps=steps,
                trajectory_length=None,
                max_tree_depth=_TREE_DEPTH,
                rng_key=dice.key,
            )._replace(r=dice.momentum, rng_key=dice.key)
        )
        state = ParamInfo(moved.z, moved.potential_energy, moved.z_grad)
        return state, moved.accept_prob, moved.diverging


def _kinetic_energy(inverse_mass: Array, momentum: Array) -> Array:
    """For the unit mass that whitening leaves, without NumPyro's matrix product."""
    return 0.5 * add_up(momentum**2)


def _jump(
    potential: Any, state: ParamInfo, modes: Array, shapes: int, chances: list[Array]
) -> ParamInfo:
    """A Metropolis move across gaps that a trajectory would not cross.

    It draws a mode. If that is another one, it goes to the same place beside it, which is its own
    inverse provided that it lands nearest to it. Otherwise one of the first ``shapes`` coordinates
    takes a Cauchy step. A state whose potential is not yet known (NaN) stays, and learns it.
    """
    mode, axis, stride, luck = chances
    fresh = jnp.isnan(state.potential_energy)
    here, there = _nearest(state.z, modes), (mode * len(modes)).astype(jnp.int32)
    hops = (there != here) & (_nearest(modes[there], modes) == there)
    chosen = jnp.arange(len(state.z)) == jnp.floor(axis * shapes)
    stride = chosen * _STRIDE * jnp.tan(jnp.pi * (stride - 0.5))
    position = state.z + jnp.where(fresh, 0, jnp.where(hops, modes[there] - modes[here], stride))
    energy, gradient = jax.value_and_grad(potential)(position)
    reversible = ~hops | (_nearest(position, modes) == there)
    taken = fresh | (reversible & (jnp.log(luck) < state.potential_energy - energy))
    moved = ParamInfo(position, jnp.where(jnp.isnan(energy), jnp.inf, energy), gradient)
    return jax.tree.map(partial(jnp.where, taken), moved, state)


def _nearest(position: Array, modes: Array) -> Array:
    """The number of the nearest mode: of equal ones, the first."""
    return lax.argmin(add_up((position - modes) ** 2, axis=1), 0, jnp.int32)


def _reframe(target: Target, path: Array, length: Array, tuning: _Tuning) -> _Tuning:
    """Whiten by the covariance of a window's later positions, within each chain and mode."""
    counted = (jnp.arange(len(path)) >= length // 4) & (jnp.arange(len(path)) < length)

    def scatter(path: Array, modes: Array) -> Array:
        nearest = jax.vmap(_nearest, (0, None))(path, modes)
        member = jax.nn.one_hot(nearest, len(modes)) * counted[:, None]
        means = member.T @ path / jnp.maximum(member.sum(0), 1)[:, None]
        offsets = jnp.where(counted[:, None], path - member @ means, 0)
        return offsets.T @ offsets

    modes, count = target.spread(tuning.frame.locate(target.modes)), counted.sum() * target.chains
    covariance = target.by_chain(jax.vmap(scatter, (1, 0))(path, modes)).sum(1) / count

    # Few draws leave spurious correlations, and a stuck chain leaves no spread at all.
    identity = jnp.eye(covariance.shape[-1])
    doubt = 2 * len(identity) / (count + 2 * len(identity))
    change = for_each(
        jnp.linalg.cholesky, (1 - doubt) * covariance + doubt * (covariance + 0.1) * identity
    )
    change = jnp.where(jnp.isfinite(change).all((1, 2), keepdims=True), change, identity)
    origin, factor = tuning.frame
    position = Frame(0 * origin, change).locate(target.by_chain(tuning.position))
    return tuning._replace(
        frame=Frame(origin, factor @ change), position=lax.collapse(position, 0, 2)
    )
