"""All of the checking that turns a call into a job."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxfit.api.arguments import image_shape, read_columns
from jaxfit.api.constraints import (
    Named,
    group_labels,
    plain_parameters,
    plain_value,
    read_parameters,
    tabulate,
)
from jaxfit.batch.job import Job
from jaxfit.batch.source import Source, source_for
from jaxfit.data.arrays import is_complex, numeric
from jaxfit.data.categories import with_categories
from jaxfit.data.curves import Curves, Form, read_curves
from jaxfit.data.labels import Labels
from jaxfit.data.units import ONE, Y
from jaxfit.models.base import Model, as_model, check_x_unit
from jaxfit.models.complex import Predictors, in_parts
from jaxfit.models.ties import tie
from jaxfit.noise import choose_noise
from jaxfit.noise.base import Noise
from jaxfit.noise.gaussian import check_covariance
from jaxfit.options import Options
from jaxfit.parameters import Parameters
from jaxfit.solver.problem import Setup


def make_job(
    function: Any,
    x: Any,
    y: Any,
    sigma: Any,
    options: Options,
    matrices: bool = False,
    searches: bool = False,
) -> Job:
    """Check a call. With ``matrices``, x has a row of numbers for each point.

    ``searches`` is whether the caller will search for a period that has no start.
    """
    model = read_model(function, options)
    noise = choose_noise(options, sigma is not None)
    named = read_parameters(model, noise, options, searches)
    model, columns, named, form = _read_call(model, x, y, sigma, named, options, matrices)
    curves = noise.checked(read_curves(columns, form, matrices))
    if options.y_cov is not None:
        check_covariance(columns["y_cov"], curves)
    source = _source(model, columns["x"], curves, precision(options), matrices)
    _check_source(source, curves, options)
    if options.x_sigma is not None:
        noise = noise.for_model(source.straight)

    if options.loss != "linear":
        scale = _loss_scale(options, form, sigma is not None)
        named = named._replace(fixed=named.fixed | {"loss_scale": scale})
    groups = None
    if named.parameters.shared:
        groups = group_labels(form.labels.per_curve("groups", options.groups), curves.shape)
    parameters, inputs = tabulate(named, curves.shape, groups)
    start, low, high = inputs.pop("start"), inputs.pop("low"), inputs.pop("high")

    longest = 1 if source.pointwise else max(curves.lengths.max(initial=0), 1)
    setup = make_setup(source, int(longest), noise, parameters, options)
    return Job(source, curves, setup, start, low, high, groups, options, inputs)


def read_model(function: Any, options: Options) -> Model:
    """The model that was given, with its ties."""
    model = as_model(function, options.p0)
    return tie(model, options.tied) if options.tied else model


def make_setup(
    source: Source, length: int, noise: Noise, parameters: Parameters, options: Options
) -> Setup:
    """What to compile for. A model that is not pointwise is examined at this ``length``."""
    function = source.for_length(length)[0]
    clip: Any = options.clip if options.clip and options.clip.k else None  # and not ROUT
    linear = noise.quadratic and not parameters.log_priors
    linear = linear and function.is_linear(parameters.free, parameters.n_model)
    return Setup(
        function=None,
        objective=noise,
        parameters=replace(parameters, logarithmic=(), signed=()) if linear else parameters,
        linear=linear,
        damped=options.method == "lm",
        trusted=source.model.built_in,
        clip=bool(clip),
        robust_clip=bool(clip) and (clip.scale == "robust" or not noise.absolute),
        readmit=bool(clip) and clip.readmit,
    )


def precision(options: Options) -> np.dtype:
    if options.dtype not in ("float64", "float32") and np.dtype(options.dtype).char not in "df":
        raise ValueError(f'dtype must be "float64" or "float32", not {options.dtype!r}.')
    return np.dtype(options.dtype)


def point_shape(curves: Curves, model: Model) -> Any:
    """The shape of one point's x, or a list of them if there are several predictors."""
    x, lead = curves.columns["x"], 2 if curves.dense else 1
    count = len(x) if isinstance(x, tuple) else 1
    if model.predictors not in (None, count) or (model.predictors == 1 and isinstance(x, tuple)):
        wanted = "an array" if model.predictors == 1 else f"a tuple of {model.predictors} arrays"
        raise ValueError(f"For the model {model.name}, x must be {wanted}.")
    return [column.shape[lead:] for column in x] if isinstance(x, tuple) else x.shape[lead:]


def _read_call(
    model: Model, x: Any, y: Any, sigma: Any, named: Named, options: Options, design: bool = False
) -> tuple[Model, dict[str, Any], Named, Form]:
    """The model and the other arguments in terms of plain numbers, and the form they came in."""
    columns, form = read_columns(model, x, y, sigma, options, design)
    check_x_unit(model, form.units)
    model = with_categories(model, form.categories)
    if not design and (grid := image_shape(model, columns, named, options)):
        form = replace(form, grid=grid, labels=Labels.of_images(y, len(grid)))
    return model, columns, plain_parameters(named, model, form), form


def _source(model: Model, x: Any, curves: Curves, dtype: np.dtype, design: bool) -> Source:
    if design or not curves.form.complex:
        return source_for(model, point_shape(curves, model), dtype)
    several = isinstance(x, tuple)
    predictors = Predictors(tuple(map(is_complex, x if several else [x])), several)
    point = [()] * len(curves.columns["x"])
    source = source_for(in_parts(model, predictors, True), point, dtype)
    return (
        source if source.pointwise else source_for(in_parts(model, predictors, False), point, dtype)
    )


def _loss_scale(options: Options, form: Form, weighted: bool) -> Any:
    """It is in sigmas or, without them, in the unit of y."""
    if options.loss_scale is None:
        return 1.0
    scale = plain_value("loss_scale", options.loss_scale, ONE if weighted else Y, form)[0]
    if not np.all(np.asarray(numeric("loss_scale", scale)) > 0):
        raise ValueError(f"loss_scale must be positive, not {options.loss_scale!r}.")
    return scale


def _check_source(source: Source, curves: Curves, options: Options) -> None:
    """Refuse what this kind of model, or its precision, cannot do."""
    if not source.x64:
        _check_float32(curves)
    if options.x_sigma is not None and (source.point != () or not source.pointwise):
        raise ValueError("x_sigma needs a pointwise model of a single predictor, given to `fit`.")
    if options.clip and options.clip.fdr and not source.pointwise:
        raise ValueError("Clip(fdr=...) needs a pointwise model. Give a threshold, Clip(k).")
    if options.y_cov is not None and not source.pointwise and not curves.present().all():
        raise ValueError(
            "y_cov cannot be combined with missing points in a model that is not pointwise."
        )


def _check_float32(curves: Curves) -> None:
    """Refuse an x that float32 would blur, such as Julian dates. A sample of curves tells."""
    step = max(len(curves) // 256, 1)
    sample = curves.take(np.arange(0, len(curves), step))
    filled = sample.offsets[:-1][sample.lengths > 0]
    for place, x in enumerate(jax.tree.leaves(sample.flat()["x"]) if len(filled) else ()):
        if place in curves.form.categories:  # codes are only ever compared
            continue
        x = np.where(np.isfinite(x), x, np.nan)
        low, high = np.fmin.reduceat(x, filled), np.fmax.reduceat(x, filled)
        blurred = (np.maximum(abs(low), abs(high)) > 100 * (high - low)) & (high > low)
        if np.any(blurred.mean(0) > 0.5):
            raise ValueError(
                'x is too far from zero, for its range, to be held in dtype="float32". Subtract a '
                "reference value (such as an epoch) from x first, or use float64."
            )
