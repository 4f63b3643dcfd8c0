"""A noise model: an objective, with the statistics of the distribution that it stands for.

The statistics work on the host, in NumPy, from a ``Sample``. Nothing falls back on the Gaussian: a
noise model that lacks its likelihood, sampler, predictions or description cannot be made.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
lazy from scipy import special

from jaxfit.data.curves import Curves
from jaxfit.solver.covariance import Solution
from jaxfit.solver.objective import Objective


class Estimate(NamedTuple):
    """One of a noise model's own parameters, for each curve, as the solver holds it."""

    value: np.ndarray
    error: np.ndarray
    free: bool
    n_points: np.ndarray  # that decide it: the curve's, or if it is shared the group's


class Sample(Protocol):
    """Fitted curves. A *flat* array has a value for each of all their points, end to end."""

    @property
    def solution(self) -> Solution: ...

    @property
    def curves(self) -> Curves: ...

    @property
    def columns(self) -> dict[str, Any]:
        """The curves' columns, flat."""

    @property
    def used(self) -> np.ndarray:
        """Flat: whether the point entered the final fit."""

    @property
    def mean(self) -> np.ndarray:
        """Flat: the fitted mean, or NaN for a point that was not used."""

    @property
    def cost(self) -> np.ndarray:
        """For each curve, the objective's value over its group's points."""

    @property
    def n_points(self) -> np.ndarray:
        """For each curve, the number of those."""

    @property
    def has_points(self) -> bool:
        """Whether the result holds its points. If not, whatever is flat is an error to ask for."""

    def own(self, name: str) -> Estimate:
        """The noise model's parameter of this name."""

    def total(self, values: np.ndarray) -> np.ndarray:
        """For each curve, the sum of flat values over its group's used points."""

    def pooled(self, values: np.ndarray) -> np.ndarray:
        """For each curve, the sum over its group of a value for each curve."""

    def each(self, values: np.ndarray) -> np.ndarray:
        """A value for each curve, repeated for its points."""

    def robust_scale(self) -> np.ndarray:
        """For each curve, its group's median misfit as a standard deviation."""


Prediction = Callable[[np.ndarray, np.ndarray, np.ndarray], list[np.ndarray]]
"""``(mean, setting, curve)`` for some new points, to the low and high limits of their y."""


@dataclass(frozen=True)
class Noise(Objective):
    """The base of the noise models."""

    columns: ClassVar[tuple[str, ...]] = ()  # the arguments for each point that it reads
    setting: ClassVar[str | None] = "sigma"  # the argument that describes a new point's noise
    fewest_to_simulate: ClassVar[int] = 0  # degrees of freedom, for simulations to vary enough
    unusable: ClassVar[str | None] = None  # what a curve has, if ``prepare`` marks it as bad
    cost_name: ClassVar[str] = "chi2"
    mean_name: ClassVar[str] = "y"
    misfit_name: ClassVar[str | None] = None  # if it is not the residual, over any given sigma

    @property
    @abstractmethod
    def description(self) -> str:
        """What is minimised and where the errors come from, in a few words."""

    @abstractmethod
    def log_likelihood(self, sample: Sample) -> np.ndarray:
        """For each curve, ln L of its group's points, with every constant. NaN if there is none."""

    @abstractmethod
    def simulate(
        self, sample: Sample, count: int, random: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """New columns about ``sample.mean``, shaped ``(count, all points)``."""

    @abstractmethod
    def prediction(self, sample: Sample, tail: float) -> Prediction:
        """The limits with this probability beyond each, for a new point whose mean is known."""

    # Before the fit.

    def checked(self, curves: Curves) -> Curves:
        """The curves to fit. A fault that is the call's, and not one curve's, is raised here."""
        return curves

    def for_model(self, straight: bool) -> Self:
        """The noise model, told whether the model is a line in x."""
        return self

    @property
    def edges(self) -> tuple[int, ...]:
        """The ends of the ``domain`` at which an optimum can lie."""
        return ()

    @property
    def saturates(self) -> bool:
        """Whether a point's cost levels off as the model falls, so that a fit can abandon it."""
        return False

    # The mean.

    @property
    def predictor_is_mean(self) -> bool:
        """Whether the model's value, with any offset, is the mean itself."""
        return True

    def mean(self, predictor: np.ndarray) -> np.ndarray:
        """The mean for the model's value."""
        return predictor

    def mean_within(self, predictor: np.ndarray, width: np.ndarray) -> list[np.ndarray]:
        """The mean, and its least and greatest for a predictor within ± ``width``."""
        return [predictor, predictor - width, predictor + width]

    def exposure(self, columns: dict[str, Any]) -> Any:
        """The expected y over the mean."""
        return 1

    def measured(self, columns: dict[str, Any]) -> np.ndarray:
        """Flat: the points whose residuals are draws of the noise, as tests of those assume."""
        return np.ones(len(columns["y"]), bool)

    # The size of the noise, and how well it is known.

    @property
    def estimates_dispersion(self) -> bool:
        """Whether the cost's unit comes from the residuals, so that tests are by F and not χ²."""
        return not self.absolute

    @property
    def uses_students_t(self) -> bool:
        """Whether the errors rest on the residuals, so that they are uncertain themselves."""
        return self.estimates_dispersion

    def critical_value(self, tail: float, dof: np.ndarray) -> np.ndarray:
        """How many standard errors leave this probability beyond them."""
        if not self.uses_students_t:
            return np.full(dof.shape, -special.ndtri(tail))
        distinct = np.unique(dof)  # the quantile is slow, and most curves share their dof
        values = np.where(distinct > 0, -special.stdtrit(distinct.astype(float), tail), np.inf)
        return values[np.searchsorted(distinct, dof)]

    def understatement(self, sample: Sample) -> np.ndarray | float:
        """The factor by which the reported errors are known to be too small."""
        return 1.0

    def dispersion(self, sample: Sample) -> np.ndarray:
        """For each curve, a good point's variance as a multiple of what its row assumes."""
        return sample.solution.dispersion

    def settings_of(self, curves: Curves) -> np.ndarray:
        """Flat: the ``setting`` that each point was given. A sigma is given as its square."""
        columns = curves.columns
        if "sigma" in columns:
            return np.square(np.asarray(columns["sigma"]), dtype=float).ravel()
        return np.ones(columns["y"].size)

    def rough_sigma(self, curves: Curves) -> np.ndarray | None:
        """Flat: errors of the mean's measurements that serve before any fit, if there are any."""
        return np.asarray(curves.columns["sigma"]).ravel() if "sigma" in curves.columns else None

    def widened(self, mean: np.ndarray, first: np.ndarray, second: np.ndarray, side: int) -> Any:
        """The limit on this ``side`` of the mean, given those that two sources of error set."""
        return mean + side * np.hypot(first - mean, second - mean)

    # Tests.

    @property
    def distribution(self) -> Hashable:
        """Equal for the noise models whose fits can be compared."""
        return type(self)

    def chi2_is_testable(self, sample: Sample) -> np.ndarray | bool:
        """For each curve, whether chi2 has the χ² distribution if the model is right."""
        return False

    def r_squared(self, cost: np.ndarray, flat: np.ndarray, n_points: np.ndarray) -> np.ndarray:
        """The share of a constant's cost that the model removes."""
        return np.where(flat > 0, 1 - cost / flat, np.nan)

    # Refits.

    @property
    def settled(self) -> Self:
        """The noise model with its settings held at the values that the fit found."""
        return self

    @property
    def without_loss(self) -> "Noise":
        """The noise model that measures the misfits, before any loss is applied to them."""
        return self

    def loss_weights(self, misfit: Array, own: Array) -> tuple[Array, Array]:
        """The cost's slope and curvature by a misfit, as multiples of those of its square."""
        return jnp.ones_like(misfit), jnp.ones_like(misfit)
