"""The kernels that draw from a chunk's posteriors: HMC, NUTS and a variational approximation.

The transitions are NumPyro's, run on every chain of a chunk at once. A curve's chains pool what
they learn in warm-up, so it is short. Between transitions each chain may jump to another of the
curve's modes, which gives the modes their right weights: see ``proposals``.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import optax
from jax import Array, lax
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.hmc import hmc
from numpyro.infer.hmc_util import dual_averaging
from numpyro.infer.util import ParamInfo

from jaxfit._backend.programs import Demands, Function
from jaxfit._backend.routines import for_each
from jaxfit._backend.sums import Tiling, add_up
from jaxfit.mixture.coordinates import ChainData, ChunkPosterior, Whitening
from jaxfit.mixture.density import Variables
from jaxfit.mixture.proposals import GaussianMixture, jump, nearest
from jaxfit.solver.points import Chunk

# Of warm-up, in draws. The last one tunes the step size alone.
_WINDOWS: tuple[int, ...] = 20, 40, 80, 30
_FITTING_WINDOWS = 300, 500  # which take the last one's place, if a mixture is fitted after each
_JITTER = 0.5  # the step size varies by up to e to this power, which breaks up periodic orbits
_TREE_DEPTH = 6
_DEPTH = 64  # numbers held for each point, which keeps a call's draws to a few megabytes

_SVI_STEPS = 250
_LEARNING_RATE = 0.1
_IMPORTANCE_DRAWS = 64  # by which each run of SVI is judged
_COMPETITIVE = 2  # how far below the best log evidence a run still gives draws


class Transitions(NamedTuple):
    """The settings of HMC and NUTS that can change without compiling again."""

    leapfrog_steps: Any  # in a transition of HMC
    thinning: Any  # transitions per draw, in warm-up too
    target_acceptance: Any  # the rate that the step size is tuned for
    mixture_moves: Any = 0  # after each transition, where a Gaussian mixture has been fitted


class Draws(NamedTuple):
    """What a sampler gives for C curves."""

    values: Any  # (D, chains, draws, C): the free parameters
    divergences: Any  # (C,): how many transitions diverged after warm-up
    efficiency: Any = None  # (C,): of an approximation, as a proposal for importance sampling


@dataclass(frozen=True)
class Sampler:
    """A kernel whose ``common`` argument is a seed and the ``Transitions``."""

    variables: Variables
    chains: int  # for each curve
    draws: int  # from each chain

    @property
    def demands(self) -> Demands:
        return Demands(heavy=True, depth=_DEPTH)

    def __call__(
        self, function: Function, tiling: Tiling, constants: Sequence, common: tuple, chunk: Chunk
    ) -> tuple[Draws, Array]:
        seed, transitions = common
        target = ChunkPosterior.of(self.variables, self.chains, function, tiling, constants, chunk)
        return self.sample(target, target.first_whitening(), target.keys(seed), transitions)

    def sample(
        self, target: ChunkPosterior, whitening: Whitening, keys: Array, transitions: Transitions
    ) -> tuple[Draws, Array]:
        """From each chain's random key: the draws, and the ``(N, C)`` outlier probabilities."""
        raise NotImplementedError


class _Variates(NamedTuple):
    """One chain's random numbers for one iteration.

    They are made an iteration ahead, or a copy of the generator would be compiled into everything
    that reads them.
    """

    momentum: Array  # (D,)
    uniform: Array  # one for the step size, and four for the jump
    key: Array  # for the transition's own choices
    next_key: Array  # for the next iteration's variates
    moves_key: Array  # for the moves by a Gaussian mixture

    @classmethod
    def draw(cls, key: Array, size: int) -> "_Variates":
        keys = jax.random.split(key, 5)
        momentum, uniform = jax.random.normal(keys[0], (size,)), jax.random.uniform(keys[1], (5,))
        return cls(momentum, uniform, *keys[2:])


class _Adaptation(NamedTuple):
    """What one window hands on to the next."""

    whitening: Whitening
    position: Array  # (C · chains, D)
    log_step: Array  # (C,): of the leapfrog integrator
    variates: _Variates
    mixture: GaussianMixture | None  # for each curve, of its positions


@dataclass(frozen=True)
class Hamiltonian(Sampler):
    """Markov chains, whose mass matrix and step size are adapted in windows, as Stan's are."""

    algorithm: str  # "HMC" or "NUTS"
    components: int = 0  # of a Gaussian mixture, if one is to be fitted for further moves

    @property
    def demands(self) -> Demands:
        return super().demands._replace(few=self.components > 0)

    def sample(
        self, target: ChunkPosterior, whitening: Whitening, keys: Array, transitions: Transitions
    ) -> tuple[Draws, Array]:
        start = target.first_positions(whitening)
        variates = jax.vmap(partial(_Variates.draw, size=start.shape[1]))(keys)
        (count, size), whitened = whitening.origin.shape, len(_WINDOWS) - 1
        windows, mixture = _WINDOWS, None
        if self.components:
            windows = (*_WINDOWS[:whitened], *_FITTING_WINDOWS)
            mixture = GaussianMixture.blank(count, self.components, size)
        adapted = _Adaptation(whitening, start, jnp.full(count, -1.0), variates, mixture)
        lengths = jnp.array([*windows, self.draws])

        # Warm-up and sampling are turns of one loop, so that the transition is compiled once.
        def window(index: Array, last: tuple) -> tuple:
            adapting, length = index < len(windows), lengths[index]
            now = transitions._replace(mixture_moves=transitions.mixture_moves * (index > whitened))
            adapted, path, divergences = self._run(target, now, length, adapting, *last[:2])
            learn = partial(_adapt_mass_matrix, target, path[: max(_WINDOWS)], length)
            adapted = lax.cond(index < whitened, learn, lambda same: same, adapted)
            if self.components:
                learn = partial(_fit_mixtures, target, path[: max(windows)], length)
                fitting = adapting & (index >= whitened)
                adapted = lax.cond(fitting, learn, lambda same: same, adapted)
            return adapted, path, divergences

        path = jnp.zeros((max(*windows, self.draws), *start.shape))
        first = adapted, path, jnp.zeros(len(start))
        adapted, path, divergences = lax.fori_loop(0, len(lengths), window, first)
        values, probability = target.report(adapted.whitening, path[: self.draws])
        return Draws(values, target.by_curve(divergences).sum(1)), probability

    def _run(
        self,
        target: ChunkPosterior,
        transitions: Transitions,
        length: Array,
        adapting: Array,
        adapted: _Adaptation,
        path: Array,
    ) -> tuple[_Adaptation, Array, Array]:
        """One window: the state after it, its positions, and each chain's divergences."""
        data = target.chain_data(adapted.whitening)
        modes = target.spread(adapted.whitening.positions(target.modes))
        begin, adapt = dual_averaging(gamma=0.1)
        steps, thinning, acceptance, moves = transitions
        mixtures = jax.tree.map(target.spread, adapted.mixture)

        def advance(chain: ChainData, arguments: tuple) -> tuple:
            state, modes, mixture, log_step, variates = arguments
            potential, (jitter, *uniforms) = partial(target.potential, chain), variates.uniform
            state = jump(potential, state, modes, self.variables.n_nonlinear, uniforms)
            if mixture is not None:
                state = mixture.moves(potential, state, variates.moves_key, moves)
            step = jnp.exp(log_step + _JITTER * (2 * jitter - 1))
            moved = self._transition(potential, state, step, steps, variates)
            return *moved, _Variates.draw(variates.next_key, len(state.z))

        def iterate(index: Array, carry: tuple) -> tuple:
            state, averaging, variates, path, divergences = carry
            log_step = target.spread(jnp.where(adapting, averaging[0], adapted.log_step))
            state, accepted, diverged, variates = target.over_chains(advance)(
                data, (state, modes, mixtures, log_step, variates)
            )
            averaging = adapt(acceptance - target.by_curve(accepted).mean(1), averaging)
            path = lax.dynamic_update_index_in_dim(path, state.z, index // thinning, 0)
            return state, averaging, variates, path, divergences + diverged

        zero = jnp.zeros(len(adapted.position))
        state = ParamInfo(adapted.position, zero + jnp.nan, 0 * adapted.position)
        log_step = adapted.log_step
        averaging = log_step, log_step, 0 * log_step, *begin(log_step)[3:]
        state, averaging, variates, path, divergences = lax.fori_loop(
            0, length * thinning, iterate, (state, averaging, adapted.variates, path, zero)
        )
        adapted = adapted._replace(position=state.z, log_step=averaging[1], variates=variates)
        return adapted, path, divergences

    def _transition(
        self, potential: Callable, state: ParamInfo, step: Array, steps: Array, variates: _Variates
    ) -> tuple[ParamInfo, Array, Array]:
        """One chain's next state, its probability of acceptance, and whether it diverged."""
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
                rng_key=variates.key,
            )._replace(r=variates.momentum, rng_key=variates.key)
        )
        state = ParamInfo(moved.z, moved.potential_energy, moved.z_grad)
        return state, moved.accept_prob, moved.diverging


def _kinetic_energy(inverse_mass: Array, momentum: Array) -> Array:
    """For the unit mass that whitening leaves, without NumPyro's matrix product."""
    return 0.5 * add_up(momentum**2)


def _adapt_mass_matrix(
    target: ChunkPosterior, path: Array, length: Array, adapted: _Adaptation
) -> _Adaptation:
    """Whiten by the covariance of a window's later positions, within each chain and mode."""
    counted = (jnp.arange(len(path)) >= length // 4) & (jnp.arange(len(path)) < length)

    def scatter(path: Array, modes: Array) -> Array:
        closest = jax.vmap(nearest, (0, None))(path, modes)
        member = jax.nn.one_hot(closest, len(modes)) * counted[:, None]
        means = member.T @ path / jnp.maximum(member.sum(0), 1)[:, None]
        offsets = jnp.where(counted[:, None], path - member @ means, 0)
        return offsets.T @ offsets

    modes = target.spread(adapted.whitening.positions(target.modes))
    count = counted.sum() * target.chains
    covariance = target.by_curve(jax.vmap(scatter, (1, 0))(path, modes)).sum(1) / count

    # Few draws leave spurious correlations, and a stuck chain leaves no spread at all.
    identity = jnp.eye(covariance.shape[-1])
    shrinkage = 2 * len(identity) / (count + 2 * len(identity))
    covariance = (1 - shrinkage) * covariance + shrinkage * (covariance + 0.1) * identity
    change = for_each(jnp.linalg.cholesky, covariance)
    change = jnp.where(jnp.isfinite(change).all((1, 2), keepdims=True), change, identity)
    origin, factor = adapted.whitening
    position = Whitening(0 * origin, change).positions(target.by_curve(adapted.position))
    return adapted._replace(
        whitening=Whitening(origin, factor @ change), position=lax.collapse(position, 0, 2)
    )


def _fit_mixtures(
    target: ChunkPosterior, path: Array, length: Array, adapted: _Adaptation
) -> _Adaptation:
    """Fit each curve's Gaussian mixture to the positions of all of its chains in a window.

    Neighbouring positions are much alike, so every second one will do.
    """
    draws = lax.collapse(target.by_curve(path[::2].swapaxes(0, 1)), 1, 3)
    counted = jnp.tile(jnp.arange(0, len(path), 2) < length, target.chains)
    components = adapted.mixture.mean.shape[1]  # type: ignore[union-attr]
    fit = partial(GaussianMixture.fit, counted=counted, components=components)
    return adapted._replace(mixture=lax.map(fit, draws))


class Variational(Sampler):
    """A Gaussian approximation in the unbounded coordinates, by NumPyro's SVI.

    Each of a curve's chains becomes a run from one of its modes. The runs that do about as well as
    the best give the draws, so R-hat shows when they disagree.
    """

    def sample(
        self, target: ChunkPosterior, whitening: Whitening, keys: Array, transitions: Transitions
    ) -> tuple[Draws, Array]:
        start = target.first_positions(whitening)
        fit_keys, draw_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        fit = target.over_chains(lambda chain, arguments: _fit_gaussian(target, chain, *arguments))
        mean, factor, log_weights = fit(target.chain_data(whitening), (start, fit_keys))

        log_weights = target.by_curve(jnp.where(jnp.isnan(log_weights), -jnp.inf, log_weights))
        evidence = jax.nn.logsumexp(log_weights, 2)
        competitive = evidence > evidence.max(1, keepdims=True) - _COMPETITIVE
        run = jnp.where(competitive, jnp.arange(self.chains), evidence.argmax(1, keepdims=True))
        chosen = (run + self.chains * jnp.arange(len(run))[:, None]).ravel()

        noise = jax.vmap(partial(jax.random.normal, shape=(self.draws, start.shape[1])))(draw_keys)
        positions = mean[chosen] + jnp.einsum("lij,ltj->tli", factor[chosen], noise)
        values, probability = target.report(whitening, positions)
        # Kish's effective sample size, (Σ w)² / Σ w², as a share of the draws.
        efficiency = jnp.exp(2 * evidence - jax.nn.logsumexp(2 * log_weights, 2))
        efficiency = jnp.take_along_axis(efficiency, run, 1).mean(1) / _IMPORTANCE_DRAWS
        return Draws(values, jnp.zeros_like(efficiency), efficiency), probability


def _fit_gaussian(
    target: ChunkPosterior, chain: ChainData, start: Array, key: Array
) -> tuple[Array, Array, Array]:
    """One run's mean and Cholesky factor, and the log importance weights of some of its draws."""
    size = len(start)
    standard = dist.Normal(validate_args=False).expand([size]).to_event(1)

    def factor(shape: Array) -> Array:
        return (jnp.tril(shape, -1) + jnp.eye(size)) * jnp.exp(jnp.diag(shape))[:, None]

    def log_density(mean: Array, shape: Array, noise: Array) -> Array:
        position = mean + add_up(factor(shape) * noise, axis=1)
        return add_up(jnp.diag(shape)) - target.potential(chain, position)

    # The Gaussian is a map from standard noise, which spares each step a triangular solve.
    def model() -> None:
        mean, shape = numpyro.param("mean", start), numpyro.param("shape", jnp.zeros((size, size)))
        noise = numpyro.sample("noise", standard.mask(False))
        numpyro.factor("posterior", log_density(mean, shape, noise))

    def guide() -> None:
        numpyro.sample("noise", standard)

    optimizer = optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, _SVI_STEPS, 0.02), b2=0.95)
    svi = SVI(model, guide, optimizer, Trace_ELBO())
    fit_key, trial_key = jax.random.split(key)
    state = lax.fori_loop(0, _SVI_STEPS, lambda _, s: svi.stable_update(s)[0], svi.init(fit_key))
    found = svi.get_params(state)
    trials = jax.random.normal(trial_key, (_IMPORTANCE_DRAWS, size))
    densities = lax.map(partial(log_density, found["mean"], found["shape"]), trials)
    return found["mean"], factor(found["shape"]), densities - standard.log_prob(trials)
