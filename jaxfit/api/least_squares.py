"""``least_squares``: SciPy's call for residual functions, answered by the batch solver."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy from scipy.optimize import OptimizeResult

from jaxfit._backend.programs import Demands, Function
from jaxfit._backend.sums import Tiling
from jaxfit._backend.tracing import explaining, output_size, unjitted
from jaxfit.api.constraints import check_parameter_count
from jaxfit.api.request import make_job
from jaxfit.batch.job import Job, demands_of
from jaxfit.batch.rounding import check_rounding
from jaxfit.batch.source import Source
from jaxfit.batch.strategy import solve
from jaxfit.data.labels import Labels
from jaxfit.data.units import check_alike
from jaxfit.models.base import Model
from jaxfit.options import Options
from jaxfit.solver.points import Chunk, load
from jaxfit.solver.problem import Problem, Setup
from jaxfit.status import Status, warn_of_failures

_DEFAULT_TOLERANCE = 1e-8
# They choose among SciPy's algorithms and its ways of getting derivatives, not among answers.
_ALGORITHM_OPTIONS = {
    "jac",
    "method",
    "x_scale",
    "diff_step",
    "tr_solver",
    "tr_options",
    "jac_sparsity",
}
_MESSAGES = {
    -1: "No minimum was found: the residuals are not finite, or no step lowers the cost.",
    0: "The limit of max_nfev evaluations was reached.",
    1: "The gradient is below gtol.",
    2: "The cost can fall by less than ftol of itself.",
    3: "The distance to the minimum is below xtol.",
}

# The engine leaves out a point whose x is NaN, but here what NaN means is up to the function.
_STAND_INS = {"nan": 1.75e308, "posinf": 1.76e308, "neginf": -1.76e308}


def least_squares(
    fun: Callable,
    x0: Any,
    args: Any = (),
    bounds: Any = (-np.inf, np.inf),
    *,
    kwargs: dict[str, Any] | None = None,
    in_axes: Any = None,
    loss: str = "linear",
    f_scale: float = 1.0,
    ftol: float | None = _DEFAULT_TOLERANCE,
    xtol: float | None = _DEFAULT_TOLERANCE,
    gtol: float | None = _DEFAULT_TOLERANCE,
    max_nfev: int | None = None,
    verbose: int = 0,
    **algorithm: Any,
) -> Any:
    """Minimise half the sum of squares of ``fun(x, *args, **kwargs)``, as SciPy's function does.

    Parameters
    ----------
    fun
        Gives the ``(M,)`` residuals. It must be written with ``jax.numpy``.
    x0 : (P,), or for a batch (batch, P)
        The start.
    args, kwargs
        Further arguments of ``fun``.
    bounds
        ``(low, high)``, each of which broadcasts against ``x0``, or a ``scipy.optimize.Bounds``.
    in_axes
        To solve a batch: the batch axis of each of ``args``, or None for one that is common to all.
        Every field of the result then has the batch as its first axis.
    loss, f_scale
        A robust loss, and the size of residual at which it begins to bend.
    ftol, xtol, gtol
        SciPy's tolerances. The tightest that differs from its default scales ``fit``'s ``tol``.
    max_nfev
        The most evaluations of ``fun``.
    verbose
        Whether to print how the fit ended.
    **algorithm
        ``jac``, ``method``, ``x_scale``, ``diff_step``, ``tr_solver``, ``tr_options`` and
        ``jac_sparsity`` are accepted and ignored: they choose among SciPy's algorithms.

    Returns
    -------
    scipy.optimize.OptimizeResult

    Examples
    --------
    >>> def residual(k1, ligand, data):
    ...     return data - k1 * ligand / (1 + k1 * ligand)
    >>> least_squares(residual, 1.0, args=(np.array([1.0, 3.0]), np.array([0.75, 0.9]))).x.round(6)
    array([3.])
    """
    for name in algorithm.keys() - _ALGORITHM_OPTIONS:
        raise TypeError(f"least_squares does not take {name}.")
    if callable(args) or isinstance(args, str):
        raise TypeError("The third argument is args. Derivatives are automatic, so leave out jac.")
    start = np.atleast_1d(np.asarray(x0, float))
    if start.ndim > 1 + (in_axes is not None):
        raise ValueError("x0 must have one dimension, or two for a batch that in_axes describes.")
    sides = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
    low, high = (np.broadcast_arrays(np.asarray(side, float), start)[0] for side in sides)
    if (low >= high).any() or (start < low).any() or (start > high).any():
        raise ValueError("Each lower bound must be below its upper bound, with x0 between them.")

    check_parameter_count(start.shape[-1])
    residuals = Residuals.read(fun, start, tuple(args), kwargs or {}, in_axes)
    model, x, y = residuals.as_curves()
    options = {
        "p0": list(start.T),
        "bounds": dict(zip(model.names, zip(low.T, high.T, strict=True), strict=True)),
        "dim": ("residual",),  # a row for each problem, even if the arguments form a grid
        "loss": loss,
        "loss_scale": None if loss == "linear" else f_scale,
        "tol": _tolerance(ftol, xtol, gtol),
        "max_iter": None if max_nfev is None else max(max_nfev - 1, 1),
    }
    job = make_job(model, x, y, None, Options.read(options), matrices=residuals.packed)
    solution = solve(job)[0].solution
    check_rounding(job, solution, job.start)
    at_minimum = solution.status <= Status.UNDETERMINED
    if in_axes is None and np.isnan(solution.cost).any():
        raise ValueError("The residuals are not finite at x0.")
    warn_of_failures(np.where(at_minimum | (in_axes is None), 0, solution.status).astype(int))

    params = solution.params.T
    fields = _linearized(job, solution.params, residuals.size)
    active = (params >= high).astype(int) - (params <= low)
    optimality = np.abs(np.where(active * fields["grad"] < 0, 0, fields["grad"])).max(1)
    status = np.where(optimality < (gtol or 0), 1, 2 if ftol else 3)
    status = np.where(at_minimum, status, np.where(solution.status == Status.MAX_ITERATIONS, 0, -1))
    evaluations = solution.iterations.astype(int) + 1
    result = OptimizeResult(
        x=params,
        cost=solution.cost / 2,
        **fields,
        optimality=optimality,
        active_mask=active,
        nfev=evaluations,
        njev=evaluations,
        status=status,
        message=np.array(list(_MESSAGES.values()), object)[status + 1],
        success=status > 0,
    )
    if in_axes is None:
        result = OptimizeResult(
            {k: v[0] if v.ndim > 1 else v.tolist()[0] for k, v in result.items()}
        )
    if verbose:
        print(*np.unique(result.message), sep="\n")
    return result


def _tolerance(ftol: float | None, xtol: float | None, gtol: float | None) -> float:
    """SciPy's tolerances as a distance in standard errors: the tightest that the user set."""
    if not (ftol or xtol or gtol):
        raise ValueError("At least one of ftol, xtol and gtol must be positive.")
    # The cost is quadratic in that distance, and the step and the gradient are linear in it.
    powers = (ftol, 0.5), (xtol, 1), (gtol, 1)
    ratios = [(tol / _DEFAULT_TOLERANCE) ** power for tol, power in powers if tol]
    return Options.tol * min((ratio for ratio in ratios if ratio != 1), default=1)


def _linearized(job: Job, params: np.ndarray, size: int) -> dict[str, np.ndarray]:
    values = np.vstack([params, job.start[len(params) :]])
    fun, jac, grad = job.run(_Linearize(job.setup), values)[0]
    return {"fun": fun[:size].T, "jac": np.moveaxis(jac[:size], -1, 0), "grad": grad.T}


class _Linearize(NamedTuple):
    """The residuals, their Jacobian and the cost's gradient, weighted for a loss as SciPy's are."""

    setup: Setup

    @property
    def demands(self) -> Demands:
        return demands_of(self.setup, len(self.setup.parameters.free))

    def __call__(
        self, function: Function, tiling: Tiling, constants: Sequence, common: None, chunk: Chunk
    ) -> tuple[tuple[Array, Array, Array], None]:
        noise: Any = self.setup.objective
        free, values = self.setup.parameters.free, chunk.inputs["start"]
        params, own = values[: len(free)], values[len(free) :]
        plain = self.setup.least_squares(free, qr=True)._replace(function=function)
        points = load(chunk, plain.objective, tiling)[0]
        rows = Problem(plain, tiling, constants, points, chunk.length.max(), params).rows(params)
        fun, jac = -rows[:, -1], rows[:, :-1]
        slope, curvature = noise.loss_weights(fun, own)
        root = jax.lax.sqrt(jnp.maximum(curvature, jnp.finfo(fun.dtype).eps))
        return (fun, jac * root[:, None], (jac * (slope * fun)[:, None]).sum(0)), None


@dataclass(frozen=True)
class Residuals:
    """``fun(params, *args)``. The arguments in ``varying`` reach it as predictors."""

    fun: Callable
    name: str
    args: tuple
    varying: dict[int, np.ndarray]  # by position, each with the batch axis first
    parameters: int
    batch: int
    size: int

    @classmethod
    def read(
        cls, fun: Callable, start: np.ndarray, args: tuple, kwargs: dict, in_axes: Any
    ) -> "Residuals":
        axes = in_axes if isinstance(in_axes, tuple | list) else [in_axes] * len(args)
        if len(axes) != len(args):
            raise ValueError(
                f"in_axes needs an entry for each of the {len(args)} args: an axis or None."
            )
        args = _plain_arrays(args)
        pairs = enumerate(zip(args, axes, strict=True))
        varying = {
            i: np.moveaxis(np.asarray(arg), axis, 0) for i, (arg, axis) in pairs if axis is not None
        }
        sizes = {len(array) for array in varying.values()} | set(start.shape[:-1])
        if len(sizes) > 1:
            raise ValueError(f"The batched arguments and x0 differ in length: {sorted(sizes)}.")

        def flat(params: Array, *args: Any) -> Array:
            found = jnp.asarray(unjitted(fun)(params, *args, **kwargs))
            if found.ndim > 1:
                raise ValueError(f"fun must return a 1-D array, but its shape is {found.shape}.")
            return jnp.atleast_1d(found)

        name = getattr(fun, "__name__", "fun")
        self = cls(flat, name, args, varying, start.shape[-1], max(sizes, default=1), 0)
        one = {
            i: jax.ShapeDtypeStruct(a.shape[1:], a.dtype.newbyteorder("="))
            for i, a in varying.items()
        }
        with jax.enable_x64(True), explaining(f"The function {name}"):
            size = output_size(self._call, jax.ShapeDtypeStruct(start.shape[-1:], float), one)
        return replace(self, size=size)

    @property
    def packed(self) -> bool:
        """Whether the arguments must be folded into rows, not being one value per residual."""
        return self.size < self.parameters or any(
            a.shape[1:] != (self.size,) for a in self.varying.values()
        )

    def as_curves(self) -> tuple[Model, tuple[np.ndarray, ...], np.ndarray]:
        """The model, its x and its y."""
        # With the common arrays as predictors too, most functions turn out to be pointwise.
        common = {
            index: arg[None]
            for index, arg in enumerate(self.args)
            if isinstance(arg, np.ndarray) and arg.shape == (self.size,) and arg.dtype.kind == "f"
        }
        if not self.packed:
            model, x, y = replace(self, varying=common | self.varying)._recast()
            if Source(model, [()] * len(x), np.dtype(float)).pointwise:
                return model, x, y
        return self._recast()

    def _recast(self) -> tuple[Model, tuple[np.ndarray, ...], np.ndarray]:
        rows = max(self.size, self.parameters)  # zeros are added where residuals are too few
        finite = {i: bool(np.isfinite(array).all()) for i, array in self.varying.items()}

        def column(index: int, array: np.ndarray) -> np.ndarray:
            array = array if finite[index] else np.nan_to_num(array.astype(float), **_STAND_INS)  # type: ignore
            if not self.packed:
                return array
            flat = array.reshape(len(array), -1)
            return np.pad(flat, ((0, 0), (0, -flat.shape[1] % rows))).reshape(len(array), rows, -1)

        def argument(index: int, column: Array) -> Array:
            shape, dtype = self.varying[index].shape[1:], self.varying[index].dtype
            value = column.ravel()[: prod(shape)].reshape(shape) if self.packed else column
            if not finite[index]:
                for stand_in, meaning in zip(
                    _STAND_INS.values(), (np.nan, np.inf, -np.inf), strict=True
                ):
                    value = jnp.where(value == stand_in, meaning, value)
            return value if dtype.kind == "f" else value.astype(dtype.newbyteorder("="))

        def function(x: tuple[Array, ...], *params: Array) -> Array:
            given = {i: argument(i, part) for i, part in zip(self.varying, x, strict=False)}
            found = self._call(jnp.stack(params), given)
            return found if rows == self.size else jnp.pad(found, (0, rows - self.size))

        x = tuple(column(*item) for item in self.varying.items())
        names = tuple(f"x{i}" for i in range(self.parameters))
        blank = np.zeros((1, rows, 1) if self.packed else (1, rows))
        return (
            Model(function, self.name, names),
            x or (blank,),
            np.broadcast_to(0.0, (self.batch, rows)),
        )

    def _call(self, params: Array, given: dict[int, Any]) -> Array:
        return self.fun(params, *(given.get(index, arg) for index, arg in enumerate(self.args)))


def _plain_arrays(args: tuple) -> tuple:
    """Arrays as NumPy's. Under SciPy, arithmetic would have paired labels and converted units."""
    check_alike({f"args[{i}]": arg for i, arg in enumerate(args)})
    by_shape: dict[tuple, Labels] = {}

    def plain(index: int, arg: Any) -> Any:
        if not (hasattr(arg, "__array__") and np.ndim(arg)):
            return arg
        labels = by_shape.setdefault(np.shape(arg), Labels())
        return np.asarray(labels.per_point(f"args[{index}]", arg))

    return tuple(plain(*item) for item in enumerate(args))
