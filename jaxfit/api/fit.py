"""``fit`` and ``fit_linear``: a model or a design matrix, and one curve or a batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal

from jax import Array
from numpy.typing import ArrayLike

from jaxfit.api.arguments import unlabel
from jaxfit.api.request import make_job
from jaxfit.batch.job import Job
from jaxfit.batch.map_curves import progress_bar
from jaxfit.batch.periods import find_periods, is_searched, judged
from jaxfit.batch.priors import solve_with_priors
from jaxfit.data.arrays import Ragged, column_names, read_design
from jaxfit.inference.fits import Fits
from jaxfit.inference.wording import warn_with_example
from jaxfit.models.base import Model
from jaxfit.noise import FAMILIES
from jaxfit.options import Clip, Options, checks_keywords
from jaxfit.parameters import Prior
from jaxfit.result import FitResult
lazy from jaxfit.inference.derive import with_ties
lazy from jaxfit.inference.rout import fit_with_rout

if TYPE_CHECKING:
    from numpyro.distributions import Distribution


_LINEAR_ONLY = {
    name: f"{name} is for fit_linear. In fit, the model itself gives the mean."
    for name in ("link", "offset")
}
_MODEL_ONLY = {
    "dim": "dim is for fit. Give fit_linear plain arrays, with the points last in y.",
    "x_sigma": "x_sigma needs a pointwise model of a single predictor, given to `fit`.",
    "xy_corr": "xy_corr has no meaning without x_sigma, which is for `fit`.",
}


@checks_keywords(_LINEAR_ONLY)
def fit(
    model: Callable | str,
    x: Any,
    y: Any,
    sigma: ArrayLike | None = None,
    *,
    p0: Mapping[str, ArrayLike] | Sequence[ArrayLike] | float | None = None,
    bounds: Mapping[str, tuple[ArrayLike | None, ArrayLike | None]] | None = None,
    fixed: Mapping[str, ArrayLike] | None = None,
    tied: Mapping[str, str | Callable] | None = None,
    priors: Mapping[str, "Distribution | Prior | tuple[float, float]"] | None = None,
    shared: str | Sequence[str] | None = None,
    groups: ArrayLike | None = None,
    where: ArrayLike | None = None,
    upper_limit: ArrayLike | None = None,
    lower_limit: ArrayLike | None = None,
    absolute_sigma: bool | None = None,
    scatter: bool = False,
    y_cov: ArrayLike | None = None,
    x_sigma: ArrayLike | None = None,
    xy_corr: ArrayLike | None = None,
    family: Literal["gaussian", "poisson", "binomial", "gamma"] = "gaussian",
    trials: ArrayLike | None = None,
    clip: float | Clip | None = None,
    loss: Literal["linear", "huber", "soft_l1", "cauchy", "arctan"] = "linear",
    loss_scale: ArrayLike | None = None,
    starts: int | None = None,
    method: Literal["lm", "gauss-newton"] = "lm",
    tol: float = Options.tol,
    max_iter: int = Options.max_iter,
    dtype: Literal["float64", "float32"] = "float64",
    seed: int = 0,
    progress: bool = False,
    dim: str | tuple[str, ...] | None = None,
) -> FitResult:
    """Fit a model to one curve or to each of a batch.

    A batch has the shape ``...`` and N points in each curve. A value for each *point* broadcasts
    against ``y``, and a value for each *curve* is one number or is shaped ``(...)``.

    Parameters
    ----------
    model
        A ``jax.numpy`` function of ``(x, *parameters)``, one of ``jaxfit.models``, or a formula
        such as ``"bmax * x / (kd + x)"``.
    x : for each point
        A tuple is several predictors, and reaches the model as a tuple. Dates become MJD and
        durations seconds. A meshgrid makes an image of ``y``'s last axes. A predictor may be text,
        which the model compares with ``==`` or ``.isin([...])``, or looks up with ``.map({...})``.
    y : (N,), (..., N), or a list of 1-D arrays of different lengths
        A point is left out where ``x``, ``y`` or ``sigma`` is NaN or masked. It may be complex. The
        other arguments are paired with it by pandas' labels, and converted to the astropy units of
        ``x`` and ``y``.
    sigma : for each point
        The standard deviation of ``y``. Without it, errors come from the residuals.
    p0 : for each curve
        Starting values, by name or in the order of the model's signature. A parameter that has none
        is searched for, and with all of them the fit is local.
    bounds : for each curve
        ``{name: (low, high)}``, with None or infinity for no bound. They replace the model's own.
        Those on the ``period`` of ``models.fourier`` are searched, if it has no start.
    fixed : for each curve
        ``{name: value}``, for parameters that are not fitted.
    tied
        ``{name: formula}``, as in ``{"center_2": "center_1 + 47.9"}``, or a function that asks for
        other parameters by name. A tied parameter is reported with its propagated error.
    priors : for each curve
        ``{name: prior}``: NumPyro's ``Normal``, ``TruncatedNormal`` or ``LogNormal``, or ``(low,
        high)`` for a flat one. The cost gains ((θ − μ)/s)², with ln θ for a ``LogNormal``. ``cov``
        includes the priors, and ``chi2`` does not.
    shared
        The parameters that have one value for a whole group of curves: a global fit.
    groups : (...)
        A label for each curve's group. By default a group is the last axis of the batch.
    where : for each point
        False for the points to leave out.
    upper_limit, lower_limit : for each point
        True where ``y`` is a limit and not a measurement. Such a point costs
        −2 ln Φ(±(y − model)/sigma). Without ``sigma``, a parameter ``noise`` is fitted (Tobit).
    absolute_sigma
        False takes ``sigma`` or ``y_cov`` as relative weights, and scales the errors by the
        residual variance.
    scatter
        Whether to fit an intrinsic ``scatter``, whose square is added to each point's variance.
    y_cov : (N, N) or (..., N, N)
        The full covariance of ``y``, in place of ``sigma``.
    x_sigma, xy_corr : for each point
        The standard deviation of ``x``, and the correlation of its error with that of ``y``.
    family
        The distribution of ``y`` about the model. The cost is then the deviance.
    trials : for each point
        For the binomial family, the trials of which ``y`` counts the successes.
    clip
        Drop the points that are this many sigma from the fit, refit, and repeat. See ``Clip``,
        which also has ROUT.
    loss
        A robust loss, as SciPy defines it. The errors then come from a sandwich estimate.
    loss_scale : for each curve
        Where the loss begins to bend, in sigmas or else in the unit of ``y``. By default it is one
        sigma, or without ``sigma`` it is taken from the residuals.
    starts
        How many starts to try for each curve, of which the best fit is kept.
    method
        Levenberg-Marquardt, or Gauss-Newton.
    tol
        The distance from the optimum at which to stop, in standard errors.
    max_iter
        The most iterations from one start, in each round of any clipping.
    dtype
        The precision of the arithmetic.
    seed
        For random starts, and the default for the bootstrap.
    progress
        Whether to show a progress bar.
    dim
        For an ``xarray.DataArray``, the dimension along which the points lie.

    Returns
    -------
    FitResult
        Arrays in the shape of the batch. A curve that cannot be fitted gets a ``status`` that says
        why, and the call gives one ``FitWarning``.

    Examples
    --------
    >>> def binding(ligand, k1):
    ...     return k1 * ligand / (1 + k1 * ligand)
    >>> result = fit(binding, [0.1, 1, 10], [[0.17, 0.66, 0.95], [0.05, 0.33, 0.84]])
    >>> result.params["k1"].round(1), result.ok
    (array([2. , 0.5]), array([ True,  True]))
    """
    return _with_warning(fit_quietly(**locals()))


def fit_quietly(model: Callable, x: Any, y: Any, sigma: Any = None, **options: Any) -> FitResult:
    """``fit`` without its warning, for callers that fit a catalog in parts."""
    for name, reason in _LINEAR_ONLY.items():
        if options.get(name) is not None:
            raise ValueError(reason)
    x, y, sigma, options, coords = unlabel(model, x, y, sigma, options)
    fits = run(make_job(model, x, y, sigma, Options.read(options), searches=True))
    return FitResult(fits if coords is None else replace(fits, coords=coords))


def run(job: Job) -> Fits:
    """Solve a job, and gather what its result needs."""
    job, found = find_periods(job) if is_searched(job) else (job, None)
    with progress_bar(job.options.progress, len(job.curves)) as advance:
        if job.options.clip and job.options.clip.fdr:
            fits = fit_with_rout(job, job.options.clip.fdr, advance)
        else:
            fits = Fits.of(*solve_with_priors(job, advance))
    if found:
        solution, search = judged(job, found, fits.solution)
        fits = replace(fits, solution=solution, remembered={**fits.remembered, **search})
    if fits.model.ties:
        return with_ties(fits)
    return fits


def _with_warning(result: FitResult) -> FitResult:
    warn_with_example(result._fits)
    return result


@checks_keywords(_MODEL_ONLY)
def fit_linear(
    design: Any,
    y: Any,
    sigma: ArrayLike | None = None,
    *,
    p0: Mapping[str, ArrayLike] | Sequence[ArrayLike] | float | None = None,
    bounds: Mapping[str, tuple[ArrayLike | None, ArrayLike | None]] | None = None,
    fixed: Mapping[str, ArrayLike] | None = None,
    tied: Mapping[str, str | Callable] | None = None,
    priors: Mapping[str, "Distribution | Prior | tuple[float, float]"] | None = None,
    shared: str | Sequence[str] | None = None,
    groups: ArrayLike | None = None,
    where: ArrayLike | None = None,
    upper_limit: ArrayLike | None = None,
    lower_limit: ArrayLike | None = None,
    absolute_sigma: bool | None = None,
    scatter: bool = False,
    y_cov: ArrayLike | None = None,
    family: Literal["gaussian", "poisson", "binomial", "gamma"] = "gaussian",
    trials: ArrayLike | None = None,
    link: Literal["identity", "log", "logit", "probit", "inverse"] | None = None,
    offset: ArrayLike | None = None,
    clip: float | Clip | None = None,
    loss: Literal["linear", "huber", "soft_l1", "cauchy", "arctan"] = "linear",
    loss_scale: ArrayLike | None = None,
    starts: int | None = None,
    method: Literal["lm", "gauss-newton"] = "lm",
    tol: float = Options.tol,
    max_iter: int = Options.max_iter,
    dtype: Literal["float64", "float32"] = "float64",
    seed: int = 0,
    progress: bool = False,
) -> FitResult:
    """Fit ``y ≈ design @ coefficients``, for one curve or each of a batch.

    Parameters
    ----------
    design : (N, P), (..., N, P), or a list of matrices
        Taken as given: no intercept is added. A DataFrame's columns name the coefficients;
        otherwise they are ``c0``, ``c1``, ....
    family, link
        With a family the model is a GLM. Its link is by default the canonical one.
    offset : for each point
        What is added to the linear predictor.
    y, sigma, where, upper_limit, lower_limit, absolute_sigma, scatter, y_cov, trials
        The data and their noise, as for ``fit``.
    p0, bounds, fixed, tied, priors, shared, groups
        What is known of the coefficients, as for ``fit``.
    clip, loss, loss_scale, starts, method, tol, max_iter, dtype, seed, progress
        As for ``fit``.

    Examples
    --------
    >>> result = fit_linear([[1, 0], [1, 1], [1, 2]], [1.1, 2.8, 5.1])
    >>> print(result.params["c1"].round(6))
    2.0
    """
    return _with_warning(fit_linear_quietly(**locals()))


def fit_linear_quietly(design: Any, y: Any, sigma: Any = None, **options: Any) -> FitResult:
    """``fit_linear`` without its warning."""
    names = () if isinstance(design, list | tuple) else column_names(design)
    names = names or tuple(f"c{i}" for i in range(_width(design)))
    if len(set(names)) < len(names):
        raise ValueError(f"The design's columns need different names: {', '.join(names)}.")
    if options.get("dim") is not None:
        raise ValueError(_MODEL_ONLY["dim"])
    if isinstance(design, tuple):
        design = list(design)  # its rows, and not several predictors
    if options.get("link") is None and options.get("family") in [*FAMILIES]:
        options["link"] = FAMILIES[options["family"]].canonical_link
    job = make_job(_design_model(names), design, y, sigma, Options.read(options), matrices=True)
    return FitResult(run(job))


def _width(design: Any) -> int:
    matrix = read_design("design", design, column_names(design))[0]
    shape = (0, *matrix.values.shape[1:]) if isinstance(matrix, Ragged) else matrix.shape
    if len(shape) < 2 or not shape[-1]:
        raise ValueError(
            "design must be shaped (N, P) or (..., N, P), with a column per coefficient."
        )
    return shape[-1]


@lru_cache(maxsize=64)
def _design_model(names: tuple[str, ...]) -> Model:
    return Model(_combination, "linear", names, built_in=True)


def _combination(design: Array, *coefficients: Array) -> Array:
    """design @ coefficients"""
    first, *rest = (design[..., i] * coefficient for i, coefficient in enumerate(coefficients))
    return sum(rest, first)
