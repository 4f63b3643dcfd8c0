"""Sines and cosines fitted at many frequencies: the Lomb-Scargle power, and Fourier series.

Each kernel takes C curves of N points, whose padding has no weight. Times are float64, and
a phase is reduced to one cycle before it is rounded, so that the rest can be float32.

With weights that add up to 1, and y scaled to mean 0 and variance 1, the floating-mean periodogram
needs three trigonometric sums at each frequency f:

    Σ w·y·exp(2πi·f·t),    Σ w·exp(2πi·f·t),    Σ w·exp(4πi·f·t).

On an even grid they are matrix products, whose cost grows as N·F, or else a non-uniform FFT, whose
cost grows as N + F·log F.
"""

from math import factorial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.routines import once

_TOLERANCE = 5e-5  # the most that rounding may change a power that is called exact
_STRETCH = 2  # the cells of the FFT for each frequency
_TAIL = 2.5  # standard deviations, beyond which a residual's cost grows only as its logarithm

Pair = tuple[Array, Array]  # a sum's real and imaginary parts


class _Precision(NamedTuple):
    terms: int  # of the Taylor series of a sine and a cosine
    spread: int  # the cells of the FFT that each point reaches
    error: float  # a bound on that of a trigonometric sum


_PRECISIONS = {"float32": _Precision(7, 8, 1e-6), "float64": _Precision(11, 16, 1e-13)}


def cosine(cycles: Array, dtype: str) -> Array:
    """cos(2π·cycles), as the sine of an angle within ±π/2, by Taylor's series.

    A CPU works on a vector of these at once, and on ``jnp.cos`` one by one.
    """
    angle = 2 * np.pi * (0.25 - jnp.abs(cycles - jnp.round(cycles))).astype(dtype)
    series = jnp.zeros_like(angle)
    for k in reversed(range(_PRECISIONS[dtype].terms)):
        series = series * angle**2 + (-1) ** k / factorial(2 * k + 1)
    return series * angle


def _wave(cycles: Array, dtype: str) -> Pair:
    """exp(2πi·cycles)"""
    return cosine(cycles, dtype), cosine(cycles - 0.25, dtype)


class Power(NamedTuple):
    """The periodogram at the ``size`` frequencies first, first + step, ...."""

    size: int  # a small multiple of a power of two
    fft: bool
    dtype: str = "float32"
    ridge: float = 0  # if given, it damps what rounding could spoil, where otherwise that is NaN

    def cells(self, width: int) -> int:
        """About how many numbers it holds for a curve of so many points."""
        return 16 * self.size + width * (64 if self.fft else 8 * int(self.size**0.5))

    def __call__(self, t: Array, y: Array, weight: Array, first: Array, step: Array) -> Array:
        """``(C, size)``, for ``(C, N)`` points and a ``first`` and a ``step`` for each curve."""
        return jax.vmap(self._power)(t, y, weight, first + step * (self.size // 2), step)

    def _power(self, t: Array, y: Array, weight: Array, centre: Array, step: Array) -> Array:
        transform = _sums_by_fft if self.fft else _sums_by_products
        signal, window = transform(t, [weight * y, weight], centre, step, self.size, self.dtype)
        (double,) = transform(2 * t, [weight], centre, step, self.size, self.dtype)
        power = once(self._explained(signal, window, double).astype(jnp.float32))
        # The frequencies are put in order once, and not for each of the six sums.
        return (power.T if self.fft else jnp.concatenate([power[0, ::-1], power[1]])).ravel()

    def _explained(self, signal: Pair, window: Pair, double: Pair) -> Array:
        """bᵀM⁻¹b, for the covariances M of cos and sin with each other and b of them with y.

        Errors δ in the sums change it by about δ·(2|x| + |x|²), where x = M⁻¹b.
        """
        (yc, ys), (c, s), (c2, s2) = signal, window, double
        cc, ss = (1 + c2) / 2 - c * c + self.ridge, (1 - c2) / 2 - s * s + self.ridge
        cs = s2 / 2 - c * s
        determinant = cc * ss - cs * cs
        a, b = ss * yc - cs * ys, cc * ys - cs * yc  # x, times the determinant
        power = jnp.clip((a * yc + b * ys) / determinant, 0, 1)
        if self.ridge:
            return power
        error = _PRECISIONS[self.dtype].error
        regular = (determinant > 30 * error * (cc + ss)) & (cc + ss > 30 * error)
        modest = (a * a + b * b) * error < 0.75 * _TOLERANCE * determinant**2
        return jnp.where(regular & modest, power, jnp.nan)


def _sums_by_products(
    t: Array, weights: list[Array], centre: Array, step: Array, size: int, dtype: str
) -> list[Pair]:
    """Σ weight·exp(2πi·f·t), for f = centre + step·(−size/2, ..., size/2 − 1).

    Such an f is g ∓ h, with g one of B neighbours and h one of A steps of B. The sum is then
    Σ cos(2π·h·t)·v ∓ i·Σ sin(2π·h·t)·v with v = weight·exp(2πi·g·t): products of matrices, which
    serve both signs. The sums are shaped ``(2, A, B)``, by sign, h and g.
    """
    columns = 2 ** ((size.bit_length() - 2) // 2)
    g = centre + step * (jnp.arange(columns) - columns // 2)
    h = step * columns * (jnp.arange(size // columns // 2) + 0.5)
    fine, (cos, sin) = _wave(t[:, None] * g, dtype), _wave(h[:, None] * t, dtype)
    sign = np.array([-1, 1], dtype)[:, None, None]

    def transform(weight: Array) -> Pair:
        real, imag = (part * weight.astype(dtype)[:, None] for part in fine)
        return cos @ real - sign * (sin @ imag), cos @ imag + sign * (sin @ real)

    return [transform(weight) for weight in weights]


def _sums_by_fft(
    t: Array, weights: list[Array], centre: Array, step: Array, size: int, dtype: str
) -> list[Pair]:
    """The same sums by a non-uniform FFT, as a matrix whose columns run along the frequencies.

    Each point is spread over a few cells of an even grid of times, by FINUFFT's exponential of a
    semicircle, and the transform of that grid is divided by the transform of the spreading.
    """
    cells, spread = _STRETCH * size, _PRECISIONS[dtype].spread
    rows = 2 ** (cells.bit_length() // 2)

    def bump(distance: Any, xp: Any) -> Any:
        square = xp.minimum((2 * distance / spread) ** 2, 1)
        return xp.exp(-2.3 * spread * square / (1 + xp.sqrt(1 - square)))

    place = (step * t - jnp.floor(step * t)) * cells
    reach = np.arange(spread) - (spread // 2 - 1)
    shares = bump(reach.astype(dtype) - (place % 1).astype(dtype)[:, None], jnp)
    begin = (jnp.floor(place).astype(jnp.int32) + reach[0]) % cells
    wave = _wave(centre * t, dtype)
    transfer = np.fft.irfft(bump(np.arange(spread // 2 + 1.0), np), cells) * cells
    correction = (1 / np.roll(transfer, size // 2)[:size]).reshape(-1, rows).T.astype(dtype)

    def on_grid(values: Array) -> Array:
        grid = lax.scatter_add(
            jnp.zeros(cells + spread),  # float64, as a cell may get thousands of terms
            begin[:, None],
            (values[:, None] * shares).astype(float),
            lax.ScatterDimensionNumbers((1,), (), (0,)),
            mode="promise_in_bounds",
        )
        wrapped = lax.dynamic_update_slice(grid, grid[:spread] + grid[cells:], (0,))
        return wrapped[:cells].astype(dtype).reshape(rows, -1)

    def transform(weight: Array) -> Pair:
        grid = lax.complex(*(on_grid(part * weight.astype(dtype)) for part in wave))
        sums = _transform_in_two_steps(grid, -size // 2)[:, : size // rows]
        return sums.real * correction, sums.imag * correction

    return [transform(weight) for weight in weights]


def _transform_in_two_steps(grid: Array, lowest: int) -> Array:
    """Σ grid[m]·exp(2πi·k·m/M) for k from ``lowest``, with m along rows and k along columns.

    This is Cooley and Tukey's split. A CPU does many short FFTs several times as fast as one long
    one. ``lowest`` must be a multiple of the number of rows.
    """
    rows, columns = grid.shape
    cycles = np.outer(np.arange(columns), lowest + np.arange(rows)) / grid.size
    twiddle = (grid.size * np.exp(2j * np.pi * cycles)).astype(grid.dtype)
    return jnp.fft.ifft((jnp.fft.ifft(grid.T) * twiddle).T)


def exact_power(t: np.ndarray, y: np.ndarray, weight: np.ndarray, f: np.ndarray) -> np.ndarray:
    """The power of each of K curves ``(K, N)`` at its own frequency, however ill-conditioned.

    The cosine and sine are centred and turned to be orthogonal point by point, before any sum.
    """
    cycles = f[:, None] * t
    wave = np.exp(2j * np.pi * (cycles - np.round(cycles)))
    wave -= np.vecdot(weight, wave)[:, None]
    wave *= np.exp(-0.5j * np.angle(np.vecdot(weight, wave**2)))[:, None]
    # A term that varies only by the rounding of its phases, as at Nyquist's frequency, is dropped.
    rounding = 100 * np.finfo(float).eps * (1 + np.abs(cycles).max(1))
    floor = rounding**2 * np.vecdot(weight, 1 - weight)
    power = np.zeros(len(f))
    for term in wave.real, wave.imag:
        variance = np.vecdot(weight, term**2)
        power += np.vecdot(weight * y, term) ** 2 / np.where(variance > floor, variance, np.inf)
    return np.minimum(power, 1)


class Refitted(NamedTuple):
    """Fourier series, ``(C, K)`` for K frequencies of each curve."""

    cost: Any  # χ² or the robust loss, and the priors' share
    freedom: Any  # how many coefficients the data determine: the trace of the hat matrix
    slope: Any  # a change δ of frequency lowers the cost by 2·slope·δ − curvature·δ²
    curvature: Any
    residuals: Any  # (C, N): those at the first frequency, weighted, and cut short by the loss


class Refit(NamedTuple):
    """Least squares for a mean and so many harmonics, each with a normal prior about zero.

    The priors keep a band with few points, or a gap in phase, from fitting every frequency.
    """

    harmonics: int
    frequencies: int

    def cells(self, width: int) -> int:
        """About how many numbers it holds for a curve of so many points."""
        terms = 2 * self.harmonics + 2
        return 4 * self.frequencies * terms * (width + terms)

    def __call__(
        self, t: Array, y: Array, weight: Array, frequency: Array, precision: Array, rounds: Array
    ) -> Refitted:
        """For ``(C, N)`` points at ``(C, K)`` frequencies.

        ``precision`` is ``(C, harmonics)``: one over the prior variance of a coefficient. After the
        first of so many ``rounds``, the points are reweighted for the robust loss.
        """
        n, single = self.harmonics, jnp.float32
        t -= jnp.average(t, 1, weight, keepdims=True)
        cycles = frequency[..., None] * t[:, None]
        phase = once((cycles - jnp.round(cycles)).astype(single))
        root = once(jnp.sqrt(weight).astype(single))
        # The terms are the mean, the cosines and then the sines, which lag by a quarter of a turn.
        order, lag = np.r_[0 : n + 1, 1 : n + 1], 0.25 * (np.arange(2 * n + 1) > n)
        angles = single(order[:, None]) * phase[:, :, None] - single(lag[:, None])
        design = once(cosine(angles, "float32") * root[:, None, None])  # (C, K, terms, N)
        ridge = jnp.where(order > 0, precision[:, None, order - 1], 0).astype(single)
        y, count = (y.astype(single) * root)[:, None], (root > 0).sum(1, single)[:, None]

        prior = ridge[..., None] * np.eye(len(order), dtype=single)

        def solve(share: Array) -> tuple[Array, ...]:
            """``share`` is how much of its weight the robust loss leaves to each point."""
            weighted = once(design * share[:, :, None])
            inverse = _invert(weighted @ design.mT + prior)
            coefficients = jnp.matvec(inverse, jnp.matvec(weighted, y))
            residuals = y - jnp.vecmat(coefficients, design)
            penalty = jnp.vecdot(ridge, coefficients**2)
            variance = once(((share * residuals**2).sum(-1) + penalty) / (count - 1))
            after = jnp.fmin(_TAIL**2 * variance[..., None] / residuals**2, 1)
            after = jnp.where(rounds[:, None, None] > 1, after, 1)
            return after, share, inverse, coefficients, residuals, penalty

        begin = [jnp.ones(each.shape, single) for each in jax.eval_shape(solve, phase)]
        share, solved_with, inverse, coefficients, residuals, penalty = lax.fori_loop(
            0, rounds.max(), lambda _, state: solve(state[0]), tuple(begin)
        )

        # The model's derivative by the frequency, and the part of it that the terms can take up.
        swapped = coefficients[..., np.r_[0, n + 1 : 2 * n + 1, 1 : n + 1]]
        turned = swapped * single(2 * np.pi * np.where(lag, -order, order))
        change = t.astype(single)[:, None] * jnp.vecmat(turned, design)
        along = jnp.matvec(design, solved_with * change)
        taken_up = jnp.vecdot(along, jnp.matvec(inverse, along))
        return Refitted(
            cost=jnp.vecdot(share * (1 - jnp.log(share)), residuals**2) + penalty,
            freedom=2 * n - jnp.vecdot(ridge, jnp.diagonal(inverse, 0, -2, -1)),
            slope=jnp.vecdot(solved_with * residuals, change),
            curvature=jnp.vecdot(solved_with, change**2) - taken_up,
            residuals=(jnp.sqrt(share) * residuals)[:, 0],
        )


def _invert(matrices: Array) -> Array:
    """The inverses of positive definite matrices, by the sweep operator.

    With the batch last this fills a CPU's vectors, where LAPACK takes one small matrix at a time.
    """
    size = matrices.shape[-1]

    def sweep(k: Array, matrix: Array) -> Array:
        pivot, own = matrix[k, k], (jnp.arange(size) == k)[:, None]
        row = jnp.where(own, -1, matrix[k])
        row, scaled, others = once((row, row / pivot, 1 - own.astype(row.dtype)))
        return matrix * others * others[:, None] - row[:, None] * scaled

    last = matrices.reshape(-1, size, size).transpose(1, 2, 0)
    return -lax.fori_loop(0, size, sweep, last).transpose(2, 0, 1).reshape(matrices.shape)
