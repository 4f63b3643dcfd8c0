"""What is minimised: an objective maps a prediction to a cost, a slope and a curvature.

An objective names the ``outputs`` that depend on the parameters, usually just the model's value.
For each it gives a ``residual`` and a ``factor`` such that, with J the output's Jacobian, the cost
falls along 2·residual·factor·J and curves as 2·(factor·J)². That is a least-squares row, so one
solver serves them all. The noise models in ``jaxfit.noise`` are objectives with statistics.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxfit.parameters import Box
from jaxfit.solver import levenberg_marquardt as lm
from jaxfit.solver.linalg import Factors
from jaxfit.solver.points import Points, Summary

if TYPE_CHECKING:
    from jaxfit.solver.problem import Problem

Predict = Callable[[Any], Array]
"""The model as a function of x alone."""

MakeTask = Callable[["Problem", Summary, Array], lm.Task]
"""The minimisation of a problem, given the summary of its points and each curve's status."""


class Terms(NamedTuple):
    """The objective at one point."""

    cost: Array
    misfit: Array  # the signed residual in sigmas, which clipping and chi2 read
    rows: list[tuple[Array, Array]]  # a (residual, factor) for each output


class NoiseParameter(NamedTuple):
    """A parameter of the objective's own, which follows those of the model."""

    name: str
    squared: bool = False  # it is a standard deviation, and the solver holds its square
    setting: bool = False  # it tunes the cost, and is neither fitted nor reported


@dataclass(frozen=True)
class Objective(ABC):
    """A cost for each point. Only ``terms`` must be written: the other methods change nothing."""

    absolute: bool = field(default=False, kw_only=True)
    """Whether the cost is −2 ln L as it stands. If not, its unit is taken from the residuals.

    Within the solver it is a traced value, so there it goes in a ``jnp.where`` and not an ``if``.
    """

    parameters: ClassVar[tuple[NoiseParameter, ...]] = ()
    domain: ClassVar[tuple[float, float]] = (-jnp.inf, jnp.inf)  # of the mean
    pointwise: ClassVar[bool] = True  # whether a point's terms depend on no other point
    quadratic: ClassVar[bool] = False  # whether the cost is quadratic in the model's values
    cost_is_squares: ClassVar[bool] = False  # whether it is the sum of the rows' squared residuals

    # For each point, with ``own`` the values of the objective's parameters.

    def locate(self, predict: Predict, own: Sequence[Array], point: Points) -> Points:
        """Whatever is worked out once for a set of parameters, and is not differentiated."""
        return point

    def outputs(self, predict: Predict, own: Sequence[Array], point: Points) -> list[Array]:
        """The values that the cost depends on, which the solver differentiates."""
        return [predict(point.x)]

    @abstractmethod
    def terms(self, outputs: Sequence[Array], point: Points) -> Terms:
        """The cost, and its rows. They must be zero for a point of no weight."""

    def size(self, point: Points) -> Array:
        """The point's y in units of its noise, which sets the rounding error of its residual."""
        return point.y * point.weight

    def sensitivity(self, point: Points) -> Array:
        """The change in a misfit for a unit change in y."""
        return point.weight

    # For a chunk, before it is fitted.

    def faults(self, columns: dict[str, Any]) -> dict[str, Any]:
        """The points that this objective cannot use, by cause."""
        return {}

    def curve_faults(self, columns: dict[str, Any], keep: Any) -> dict[str, Any]:
        """The curves whose points to ``keep`` cannot be used together, by cause."""
        return {}

    def prepare(self, points: Points, columns: dict[str, Any]) -> Points:
        """Whatever is worked out once for a chunk. A NaN marks a curve that cannot be fitted."""
        return points

    def with_starts(self, problem: "Problem", summary: Summary) -> "Problem":
        """The problem with a start for any of the objective's own parameters that has none."""
        return problem

    @property
    def approximation(self) -> "Objective":
        """A quadratic objective whose minimum is a good start for this one."""
        return LeastSquares()

    # The minimisation.

    def largest_variance(self, problem: "Problem") -> Array:
        """The variance that the misfits are known not to exceed, outliers apart."""
        return jnp.where(self.absolute, 1, jnp.inf)

    def stages(self, problem: "Problem") -> Callable | None:
        """A way to the minimum through easier costs, as ``lm.Task.stages``."""
        return None

    def minimize(
        self,
        problem: "Problem",
        summary: Summary,
        make_task: MakeTask,
        state: lm.State,
        stragglers: Array,
    ) -> tuple[lm.State, "Problem"]:
        """The minimum, and the problem that it is the minimum of."""
        return lm.minimize(make_task(problem, summary, state.status), state, stragglers), problem

    def score(self, solution: Any) -> Any:
        """What ranks one curve's solutions from different starts: the lowest is the best."""
        return solution.cost

    # At the minimum.

    def at_minimum(
        self, problem: "Problem", task: lm.Task, state: lm.State, box: Box
    ) -> tuple["Problem", lm.Task, Box]:
        """What the errors are to be worked out from."""
        return problem, task, box

    def covariance(
        self, problem: "Problem", params: Array, factors: Factors
    ) -> tuple[Array, Array] | None:
        """The covariance and the dispersion, unless they are those of the cost's curvature."""
        return None

    def one_sided(self, points: Points) -> Array | None:
        """The points whose cost can fall to zero only as the model runs off to infinity."""
        return None

    @property
    def of_constant(self) -> "Objective | None":
        """The objective for a constant mean, if the best constant is the weighted mean of y."""
        return None


@dataclass(frozen=True)
class LeastSquares(Objective):
    """Σ ((y − model)/sigma)²"""

    quadratic = True
    cost_is_squares = True

    def terms(self, outputs: Sequence[Array], point: Points) -> Terms:
        residual = (point.y - outputs[0]) * point.weight
        return Terms(residual**2, residual, [(residual, point.weight)])

    @property
    def of_constant(self) -> Objective | None:
        return self if self.quadratic and self.pointwise else None
