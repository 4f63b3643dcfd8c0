"""Propagates the parameters' errors through a square root of their covariance.

The usual gᵀ·cov·g cancels to nothing for a polynomial in Julian dates, where |gᵀ·root|² keeps half
of the digits. So a covariance that is ill-conditioned or singular is factored again from the data.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.programs import Demands, Function
from jaxfit._backend.sums import Tiling, add_up
from jaxfit.batch.job import demands_of, subset
from jaxfit.inference.fits import Fits, group_total, has_solution
from jaxfit.inference.refits import obstacle, settled
from jaxfit.solver.groups import Groups
from jaxfit.solver.linalg import Factors, eliminate
from jaxfit.solver.normal_equations import matmul
from jaxfit.solver.points import Chunk, Points, load
from jaxfit.solver.problem import Problem, Setup


class Root(NamedTuple):
    """The free parameters' covariance is ``dispersion · root·rootᵀ``."""

    root: Any  # (P, P, curves)
    blind: Any  # (P, curves): columns of the root that are instead moves the data cannot see

    def inputs(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """What a kernel that looks at these ``values`` receives of each curve."""
        return {"start": values, "root": self.root, "blind": self.blind.astype(values.dtype)}

    @classmethod
    def of(cls, chunk: Chunk) -> "Root":
        return cls(chunk.inputs["root"], chunk.inputs["blind"] > 0)

    def variance(self, gradients: Array) -> Array:
        """In a kernel: that of quantities with ``(N, P, C)`` gradients, per unit dispersion."""
        along = matmul(gradients, self.root)
        variance = add_up(jnp.where(self.blind, 0, along**2), axis=1)
        # A blind move leaves a quantity unbounded if it changes it by more than rounding would.
        size = matmul(jnp.abs(gradients), jnp.abs(self.root)) + jnp.sqrt(variance)[:, None]
        exposed = self.blind & (jnp.abs(along) > jnp.finfo(along.dtype).eps ** 0.5 * size)
        return jnp.where(exposed.any(1), jnp.inf, variance)


@dataclass(frozen=True)
class AtSolution:
    """The base of kernels that look at a fit where it ended, which is their input ``start``."""

    setup: Setup

    @property
    def demands(self) -> Demands:
        return demands_of(self.setup._replace(qr=False), len(self.setup.parameters.free))

    def __call__(
        self, function: Function, tiling: Tiling, constants: Sequence, common: None, chunk: Chunk
    ) -> tuple[Any, Array | None]:
        setup, parameters = self.setup._replace(function=function), self.setup.parameters
        points, count, values = (
            self.points(chunk, tiling),
            chunk.length.max(),
            chunk.inputs["start"],
        )
        groups = Groups(chunk.labels, parameters.n_shared)
        problem = Problem(
            setup, tiling, constants, points, count, values, groups, inputs=chunk.inputs
        )
        return self.look(problem, jnp.stack([values[i] for i in parameters.free]), chunk)

    def points(self, chunk: Chunk, tiling: Tiling) -> Points:
        return load(chunk, self.setup.objective, tiling)[0]

    def look(self, problem: Problem, params: Array, chunk: Chunk) -> tuple[Any, Array | None]:
        raise NotImplementedError


class Variance(AtSolution):
    """The variance of the model's value at each x, per unit of dispersion."""

    def points(self, chunk: Chunk, tiling: Tiling) -> Points:
        blank = jnp.zeros_like(chunk.columns["y"])
        return Points(chunk.columns["x"], blank, blank + 1, {})

    def look(self, problem: Problem, params: Array, chunk: Chunk) -> tuple[Any, Array | None]:
        return chunk.length, Root.of(chunk).variance(problem.rows(params)[:, :-1])


def covariance_root(fits: Fits, least_squares: bool = False) -> Root:
    """With ``least_squares``, a robust fit gives the root of (JᵀJ)⁻¹ and not of its sandwich."""
    solution, robust = fits.solution, fits.noise.without_loss is not fits.noise
    dispersion = solution.dispersion
    usable = (dispersion > 0) & (dispersion < np.inf)
    found, poor = _cholesky(solution.cov / np.where(usable, dispersion, 1))
    poor |= ~usable | (robust and least_squares)
    rows = np.flatnonzero(has_solution(fits) & (group_total(fits, poor) > 0))
    if len(rows) and not obstacle(fits):
        found.root[..., rows], found.blind[:, rows] = _from_data(fits, rows, least_squares)
    return found


def scaled_error(variance: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
    """The standard error. What is exact stays so, and likewise what is unbounded."""
    with np.errstate(invalid="ignore"):
        return np.sqrt(
            np.where((variance == 0) | (variance == np.inf), variance, variance * dispersion)
        )


def _cholesky(cov: np.ndarray) -> tuple[Root, np.ndarray]:
    """The factor of each ``(P, P)`` matrix, and whether it is singular or lost half its digits."""
    index = np.arange(len(cov))
    variance = cov[index, index]
    blind, precision = np.isinf(variance), np.finfo(cov.dtype).eps
    root, poor = np.zeros_like(cov), blind.any(0)
    with np.errstate(all="ignore"):
        for k in index:
            column = cov[k:, k] - np.einsum("ijc,jc->ic", root[k:, :k], root[k, :k])
            poor |= column[0] < precision**0.5 * variance[k]
            skipped = blind[k:] | blind[k] | (variance[k] == 0)
            pivot = np.maximum(column[0], precision * variance[k])
            root[k:, k] = np.where(skipped, 0, column / np.sqrt(pivot))
            root[k, k] = np.where(skipped[0], blind[k], np.sqrt(pivot))
    return Root(root, blind), poor


def _from_data(fits: Fits, rows: np.ndarray, least_squares: bool) -> Root:
    job, given = settled(fits), fits.parameters
    noise = job.noise.without_loss if least_squares else job.noise
    parameters = replace(
        given.bare(), n_shared=given.n_shared, priors=given.priors, log_priors=given.log_priors
    )
    kernel = _Factor(Setup(None, noise, replace(parameters, squared=given.squared), qr=True))
    factors = job.run(kernel, job.start[:, rows], None, rows, subset(job.groups, rows))
    root, blind, inner = factors[0]
    if inner is not None:
        root = np.einsum("ikc,kjc->ijc", root, _cholesky(inner)[0].root)
    return Root(root, blind > 0)


class _Factor(AtSolution):
    """The root by QR and, for a robust fit, its covariance in the coordinates of that root."""

    def look(self, problem: Problem, params: Array, chunk: Chunk) -> tuple[Any, None]:
        pinned = jnp.stack(
            [chunk.inputs["low"][i] == chunk.inputs["high"][i] for i in self.setup.parameters.free]
        )
        system = problem.evaluate(params).system
        factors = eliminate(system, problem.groups, pinned)
        norms = jnp.sqrt(problem.groups.join(system.squares()[:-1]))
        blind = (factors.weights == 0) & ~pinned
        root = factors.basis * jnp.where(
            blind, 1 / jnp.where(norms > 0, norms, 1), jnp.sqrt(factors.weights)
        )
        identity = jnp.broadcast_to(jnp.eye(len(root), dtype=root.dtype)[..., None], root.shape)
        unit = Factors(factors.step, identity, (factors.weights > 0).astype(root.dtype))
        orthonormal = _Orthonormal(**vars(problem), factors=factors)
        if (own := self.setup.objective.covariance(orthonormal, params, unit)) is None:
            return (root, blind, None), None
        return (root, blind, jnp.where(blind, identity, own[0] / own[1])), None


@dataclass(frozen=True, kw_only=True)
class _Orthonormal(Problem):
    """The same problem, with derivatives along the directions that make J orthonormal."""

    factors: Factors

    def rows(self, params: Array) -> Array:
        return self._projected(super().rows(params))

    def penalty_rows(self, params: Array) -> Array:
        return self._projected(super().penalty_rows(params))

    def _projected(self, rows: Array) -> Array:
        return rows.at[:, :-1].set(self.factors.project(rows[:, :-1]))
