"""Learn each night's zero point with Optax, through the fits to a catalog. Saves zero_points.png.

Every simulated transient fades at its own rate, and all are seen through the same sky, whose
transparency changes from night to night. The loss is the chi2 that the best fits leave.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxfit

jax.config.update("jax_enable_x64", True)


def fading(night, peak, rate):
    return peak * jnp.exp(-rate * night)


random = np.random.default_rng(0)
nights, sigma = np.arange(20.0), 2.0
peak, rate = random.uniform([50, 0.02], [150, 0.1], (300, 2)).T[..., None]


def detrended(magnitudes):
    """A constant or a drift passes for other peaks and rates, so the data cannot tell them."""
    return magnitudes - jnp.polyval(jnp.polyfit(nights, magnitudes, 1), nights)


truth = detrended(random.normal(0, 0.1, len(nights)))
flux = random.normal(fading(nights, peak, rate) * 10 ** (-0.4 * truth), sigma)


def loss(zero_points):
    gain = 10 ** (0.4 * detrended(zero_points))
    fits = jaxfit.solve(fading, nights, gain * flux, gain * sigma, p0=[100, 0.05])
    return jnp.where(fits.ok, fits.chi2 / fits.dof, 0).sum() / fits.ok.sum()


optimizer = optax.adam(optax.cosine_decay_schedule(0.02, 150))


@jax.jit
def step(zero_points, state):
    value, gradient = jax.value_and_grad(loss)(zero_points)
    updates, state = optimizer.update(gradient, state)
    return optax.apply_updates(zero_points, updates), state, value


zero_points, history = jnp.zeros(len(nights)), []
state = optimizer.init(zero_points)
for _ in range(150):
    zero_points, state, value = step(zero_points, state)
    history.append(float(value))
learned = detrended(zero_points)
print(f"chi2 per degree of freedom fell from {history[0]:.2f} to {history[-1]:.2f}.")
print(f"Zero points that vary by {truth.std():.3f} mag are found to {np.std(learned - truth):.4f}.")

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
left.plot(history)
left.set(xlabel="step", ylabel="mean χ² per degree of freedom", ylim=0)
right.plot(nights, truth, "ko", fillstyle="none", markersize=9, label="true")
right.plot(nights, learned, ".", label="learned")
right.set(xlabel="night", ylabel="zero point (mag)", xticks=nights[::2])
right.legend()
figure.savefig("zero_points.png")
