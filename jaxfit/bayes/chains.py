"""NumPyro's HMC and NUTS transitions, run on every chain of a chunk at once.

A curve's chains pool what they learn in warm-up, so it is short. Between transitions each chain
may jump to another of the curve's modes, which gives the modes their right weights.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpyro.infer.hmc import hmc
from numpyro.infer.hmc_util import dual_averaging
from numpyro.infer.util import ParamInfo

from jaxfit.batch.layout import Demands
from jaxfit.bayes.density import Structure
from jaxfit.bayes.target import DEMANDS, Frame, Lane, Target
from jaxfit.core.setup import Chunk, Function
from jaxfit.core.sums import Tiling

_WINDOWS = 20, 40, 80, 30  # of warm-up, in draws; the last one tunes the step size alone
_JITTER = 0.5  # the step size varies by up to e to this power, which breaks up periodic orbits
_TREE_DEPTH = 7


class Effort(NamedTuple):
    """Numbers that can change without compiling again."""

    steps: Any  # leapfrog steps in a transition of HMC
    thinning: Any  # transitions per draw, in warm-up too
    acceptance: Any  # the rate that the step size is tuned for


class Draws(NamedTuple):
    values: Any  # (D, chains, draws, C)
    divergences: Any
    efficiency: Any = None  # of an approximation, as a proposal for importance sampling


class _Tuning(NamedTuple):
    frame: Frame
    position: Array  # (D, lanes)
    log_step: Array  # (C,)
    keys: Array


class Chains(NamedTuple):
    """The kernel. Its ``common`` argument is the user's priors, a seed and an ``Effort``."""

    structure: Structure
    algorithm: str  # "HMC" or "NUTS"
    chains: int
    draws: int
    demands: Demands = DEMANDS

    def __call__(
        self, function: Function, tiling: Tiling, constants: Sequence, common: tuple, chunk: Chunk
    ) -> tuple[Draws, Array]:
        priors, seed, effort = common
        target = Target.of(self.structure, self.chains, function, tiling, constants, priors, chunk)
        frame = target.first_frame()
        position = target.first_positions(frame.locate(target.modes))
        tuning = _Tuning(frame, position, jnp.full(chunk.length.shape, -1.0), target.keys(seed))
        lengths = jnp.array([*_WINDOWS, self.draws])

        # Warm-up and sampling are turns of one loop, so that the transition is compiled once.
        def window(index: Array, last: tuple) -> tuple:
            adapting = index < len(_WINDOWS)
            tuning, path, divergences = self._run(
                target, effort, lengths[index], adapting, *last[:2]
            )
            learn = partial(_reframe, target, path[: max(_WINDOWS)], lengths[index])
            return (
                lax.cond(index < len(_WINDOWS) - 1, learn, lambda t: t, tuning),
                path,
                divergences,
            )

        path = jnp.zeros((max(*_WINDOWS, self.draws), *position.shape))
        start = tuning, path, jnp.zeros(position.shape[-1])
        tuning, path, divergences = lax.fori_loop(0, len(lengths), window, start)
        values, probability = target.report(tuning.frame, path[: self.draws])
        return Draws(values, target.by_chain(divergences).sum(0)), probability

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
        modes = [list(mode) for mode in target.spread(tuning.frame.locate(target.modes))]
        begin, adapt = dual_averaging(gamma=0.1)

        def advance(lane: Lane, arguments: tuple) -> tuple:
            state, modes, log_step, key = arguments
            key, jump_key, move_key = jax.random.split(key, 3)
            choice, luck, jitter = jax.random.uniform(jump_key, (3,))
            potential = partial(target.potential, lane)
            state = _jump(potential, state, modes, choice, luck)
            step = jnp.exp(log_step + _JITTER * (2 * jitter - 1))
            return *self._transition(potential, state, step, effort.steps, move_key), key

        def iterate(index: Array, carry: tuple) -> tuple:
            state, averaging, keys, path, divergences = carry
            log_step = target.spread(jnp.where(adapting, averaging[0], tuning.log_step))
            state, accepted, diverged, keys = target.over_lanes(advance)(
                lanes, (state, modes, log_step, keys)
            )
            averaging = adapt(effort.acceptance - target.by_chain(accepted).mean(0), averaging)
            path = lax.dynamic_update_index_in_dim(
                path, jnp.stack(state.z), index // effort.thinning, 0
            )
            return state, averaging, keys, path, divergences + diverged

        zero, position = jnp.zeros_like(tuning.position[0]), list(tuning.position)
        state = ParamInfo(position, zero + jnp.nan, [zero] * len(position))
        averaging = (
            tuning.log_step,
            tuning.log_step,
            0 * tuning.log_step,
            *begin(tuning.log_step)[3:],
        )
        state, averaging, keys, path, divergences = lax.fori_loop(
            0, length * effort.thinning, iterate, (state, averaging, tuning.keys, path, zero)
        )
        return _Tuning(tuning.frame, jnp.stack(state.z), averaging[1], keys), path, divergences

    def _transition(
        self, potential: Any, state: ParamInfo, step: Array, steps: Array, key: Array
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
                rng_key=key,
            )
        )
        state = ParamInfo(moved.z, moved.potential_energy, moved.z_grad)
        return state, moved.accept_prob, moved.diverging


def _kinetic_energy(inverse_mass: Array, momentum: list[Array]) -> Any:
    """For the unit mass that whitening leaves. NumPyro's own would gather the scalars each step."""
    return 0.5 * sum(part**2 for part in momentum)


def _jump(
    potential: Any, state: ParamInfo, modes: list[list[Array]], choice: Array, luck: Array
) -> ParamInfo:
    """A Metropolis move from the nearest mode to the same place beside another.

    It is its own inverse if it lands nearest to that other mode, and is refused otherwise. A state
    whose potential is not yet known (NaN) stays where it is, and learns it.
    """
    fresh = jnp.isnan(state.potential_energy)
    here, _ = _nearest(state.z, modes)
    there = (here + 1 + (choice * (len(modes) - 1)).astype(here.dtype)) % len(modes)
    there = jnp.where(fresh, here, there)
    position = [
        along + (lax.select_n(there, *centres) - lax.select_n(here, *centres))
        for along, *centres in zip(state.z, *modes, strict=True)
    ]
    energy, gradient = jax.value_and_grad(potential)(position)
    reversible = _nearest(position, modes)[0] == there
    taken = fresh | (reversible & (jnp.log(luck) < state.potential_energy - energy))
    moved = ParamInfo(position, jnp.where(jnp.isnan(energy), jnp.inf, energy), gradient)
    return jax.tree.map(partial(jnp.where, taken), moved, state)


def _nearest(position: Any, modes: Any) -> tuple[Array, Array]:
    """The number of the nearest mode (of equal ones, the first), and its squared distance."""
    best, least = jnp.int32(0), jnp.array(jnp.inf)
    for index, mode in enumerate(modes):
        distance = sum((a - b) ** 2 for a, b in zip(position, mode, strict=True))
        best, least = jnp.where(distance < least, index, best), jnp.minimum(distance, least)
    return best, least


def _reframe(target: Target, path: Array, length: Array, tuning: _Tuning) -> _Tuning:
    """Whiten by the covariance of a window's later positions, within each chain and mode."""
    modes = target.spread(tuning.frame.locate(target.modes))
    nearest = _nearest(list(path.swapaxes(0, 1)), modes)[0]
    row = jnp.arange(len(path))[:, None, None]
    counted = (row >= length // 4) & (row < length)
    member = (counted & (nearest[:, None] == jnp.arange(len(modes))[:, None])).astype(path.dtype)
    path = jnp.where(counted, path, 0)
    means = jnp.einsum("tml,tdl->mdl", member, path) / jnp.maximum(member.sum(0), 1)[:, None]
    offsets = target.by_chain(path - jnp.einsum("tml,mdl->tdl", member, means))
    count = counted.sum() * target.chains
    covariance = jnp.einsum("tikc,tjkc->cij", offsets, offsets) / count

    # Few draws leave spurious correlations, and a stuck chain leaves no spread at all.
    identity = jnp.eye(covariance.shape[-1])
    doubt = 2 * len(identity) / (count + 2 * len(identity))
    change = jnp.linalg.cholesky((1 - doubt) * covariance + doubt * (covariance + 0.1) * identity)
    change = jnp.where(jnp.isfinite(change).all((1, 2), keepdims=True), change, identity)
    origin, factor = tuning.frame
    position = Frame(0 * origin, change).locate(target.by_chain(tuning.position).swapaxes(0, 1))
    return tuning._replace(
        frame=Frame(origin, factor @ change), position=jnp.concatenate(list(position), axis=-1)
    )
