"""A Gaussian approximation in the unbounded coordinates, by NumPyro's SVI.

Each of a curve's chains becomes a run from one of its modes. The runs that do about as well as the
best give the draws, so R-hat shows when they disagree.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import optax
from jax import Array, lax
from numpyro.infer import SVI, Trace_ELBO

from jaxfit._backend.sums import add_up
from jaxfit.mixture.sampler import Draws, Effort, Sampler
from jaxfit.mixture.target import Frame, Lane, Target

_STEPS = 250
_RATE = 0.1
_TRIALS = 64  # draws by which each run is judged
_COMPETITIVE = 2  # how far below the best evidence a run still gives draws


class Variational(Sampler):
    def sample(
        self, target: Target, frame: Frame, start: Array, keys: Array, effort: Effort
    ) -> tuple[Draws, Array]:
        fit_keys, draw_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        fit = target.over_lanes(lambda lane, arguments: _fit(target, lane, *arguments))
        mean, factor, log_weights = fit(target.lanes(frame), (start, fit_keys))

        log_weights = target.by_chain(jnp.where(jnp.isnan(log_weights), -jnp.inf, log_weights))
        evidence = jax.nn.logsumexp(log_weights, 2)
        competitive = evidence > evidence.max(1, keepdims=True) - _COMPETITIVE
        run = jnp.where(competitive, jnp.arange(self.chains), evidence.argmax(1, keepdims=True))
        lane = (run + self.chains * jnp.arange(len(run))[:, None]).ravel()

        noise = jax.vmap(partial(jax.random.normal, shape=(self.draws, start.shape[1])))(draw_keys)
        positions = mean[lane] + jnp.einsum("lij,ltj->tli", factor[lane], noise)
        values, probability = target.report(frame, positions)
        efficiency = jnp.exp(2 * evidence - jax.nn.logsumexp(2 * log_weights, 2)) / _TRIALS
        efficiency = jnp.take_along_axis(efficiency, run, 1).mean(1)
        return Draws(values, jnp.zeros_like(efficiency), efficiency), probability


def _fit(target: Target, lane: Lane, start: Array, key: Array) -> tuple[Array, Array, Array]:
    """One run's mean and Cholesky factor, and the log importance weights of some of its draws."""
    size = len(start)
    standard = dist.Normal(validate_args=False).expand([size]).to_event(1)

    def factor(shape: Array) -> Array:
        return (jnp.tril(shape, -1) + jnp.eye(size)) * jnp.exp(jnp.diag(shape))[:, None]

    def log_density(mean: Array, shape: Array, noise: Array) -> Array:
        position = mean + add_up(factor(shape) * noise, axis=1)
        return add_up(jnp.diag(shape)) - target.potential(lane, position)

    # The Gaussian is a map from standard noise, which spares each step a triangular solve.
    def model() -> None:
        mean, shape = numpyro.param("mean", start), numpyro.param("shape", jnp.zeros((size, size)))
        noise = numpyro.sample("noise", standard.mask(False))
        numpyro.factor("posterior", log_density(mean, shape, noise))

    def guide() -> None:
        numpyro.sample("noise", standard)

    optimizer = optax.adam(optax.cosine_decay_schedule(_RATE, _STEPS, 0.02), b2=0.95)
    svi = SVI(model, guide, optimizer, Trace_ELBO())
    fit_key, trial_key = jax.random.split(key)
    state = lax.fori_loop(0, _STEPS, lambda _, s: svi.stable_update(s)[0], svi.init(fit_key))
    found = svi.get_params(state)
    trials = jax.random.normal(trial_key, (_TRIALS, size))
    densities = lax.map(partial(log_density, found["mean"], found["shape"]), trials)
    return found["mean"], factor(found["shape"]), densities - standard.log_prob(trials)
