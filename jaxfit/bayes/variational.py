"""A Gaussian approximation in the unbounded coordinates, by NumPyro's SVI.

Each of a curve's chains becomes a run from one of its modes. The runs that do about as well as the
best give the draws, so R-hat shows when they disagree.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import optax
from jax import Array, lax
from numpyro.infer import SVI, Trace_ELBO

from jaxfit.batch.layout import Demands
from jaxfit.bayes.chains import Draws
from jaxfit.bayes.density import Structure
from jaxfit.bayes.target import DEMANDS, Lane, Target
from jaxfit.core.setup import Chunk, Function
from jaxfit.core.sums import Tiling

_STEPS = 400
_RATE = 0.1
_TRIALS = 100  # draws by which each run is judged
_COMPETITIVE = 2  # how far below the best evidence a run still gives draws


class Variational(NamedTuple):
    """The kernel. It takes what ``Chains`` does."""

    structure: Structure
    chains: int
    draws: int
    demands: Demands = DEMANDS

    def __call__(
        self, function: Function, tiling: Tiling, constants: Sequence, common: tuple, chunk: Chunk
    ) -> tuple[Draws, Array]:
        priors, seed, _ = common
        target = Target.of(self.structure, self.chains, function, tiling, constants, priors, chunk)
        frame = target.first_frame()
        start = target.first_positions(frame.locate(target.modes))
        keys = jax.vmap(jax.random.split, out_axes=1)(target.keys(seed))
        fit = target.over_lanes(lambda lane, arguments: _fit(target, lane, *arguments))
        guide, log_weights = fit(target.lanes(frame), (list(start), keys[0]))

        log_weights = target.by_chain(jnp.nan_to_num(log_weights.T, nan=-jnp.inf))
        evidence = jax.nn.logsumexp(log_weights, 0)
        run = jnp.arange(self.chains)[:, None]
        source = jnp.where(evidence > evidence.max(0) - _COMPETITIVE, run, evidence.argmax(0))

        def chosen(values: Array) -> Array:
            return jnp.take_along_axis(values.reshape(source.shape), source, 0).ravel()

        noise = jax.vmap(partial(jax.random.normal, shape=(len(start), self.draws)), out_axes=-1)
        positions = jnp.stack(_shifted(jax.tree.map(chosen, guide), list(noise(keys[1]))), 1)
        values, probability = target.report(frame, positions)
        efficiency = jnp.exp(2 * evidence - jax.nn.logsumexp(2 * log_weights, 0)) / _TRIALS
        efficiency = target.by_chain(chosen(efficiency)).mean(0)
        return Draws(values, jnp.zeros_like(efficiency), efficiency), probability


def _fit(target: Target, lane: Lane, start: list[Array], key: Array) -> tuple[dict, Array]:
    """One run's guide, and the log importance weights of some draws from it."""
    size, zero = len(start), jnp.zeros(())
    potential = partial(target.potential, lane)
    first = {
        "mean": start,
        "log_width": [zero] * size,
        "shear": [[zero] * row for row in range(size)],
    }

    def model() -> None:
        # The guide's noise is the latent variable, which keeps a position a list of scalars.
        noise = numpyro.sample("noise", dist.Normal().expand([size]).to_event(1).mask(False))
        numpyro.factor("posterior", _log_volume(potential, numpyro.param("guide", first), noise))

    def guide() -> None:
        numpyro.sample("noise", dist.Normal().expand([size]).to_event(1))

    optimizer = optax.adam(optax.cosine_decay_schedule(_RATE, _STEPS, 0.02), b2=0.95)
    svi = SVI(model, guide, optimizer, Trace_ELBO())
    fit_key, trial_key = jax.random.split(key)
    state = lax.fori_loop(0, _STEPS, lambda _, s: svi.stable_update(s)[0], svi.init(fit_key))
    found = svi.get_params(state)["guide"]

    def log_weight(noise: Array) -> Array:
        return _log_volume(potential, found, noise) + 0.5 * (noise**2).sum()

    return found, lax.map(log_weight, jax.random.normal(trial_key, (_TRIALS, size)))


def _log_volume(potential: Callable, guide: dict, noise: Any) -> Array:
    """The posterior's log density as one of the guide's noise."""
    return sum(guide["log_width"]) - potential(_shifted(guide, list(noise)))


def _shifted(guide: dict, noise: list[Array]) -> list[Array]:
    parts = zip(guide["mean"], guide["log_width"], guide["shear"], noise, strict=True)
    return [
        mean + jnp.exp(log_width) * (own + sum(map(jnp.multiply, shear, noise)))
        for mean, log_width, shear, own in parts
    ]
