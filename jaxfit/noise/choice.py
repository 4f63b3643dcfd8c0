"""From the options that describe the noise to an objective, refusing what cannot be combined."""

from dataclasses import replace

import numpy as np

from jaxfit._backend.jaxprs import degrees
from jaxfit.batch.source import Source
from jaxfit.data.curves import Curves
from jaxfit.models.base import Model
from jaxfit.noise.correlated import Correlated
from jaxfit.noise.errors_in_x import Orthogonal, Scatter
from jaxfit.noise.glm import FAMILIES, LINKS, Binomial, Restricted
from jaxfit.noise.robust import LOSSES, Robust
from jaxfit.options import Options, check_choice
from jaxfit.solver.problem import Squares

_CONFLICTS = {
    "family": ("sigma", "y_cov", "x_sigma", "scatter", "loss", "absolute_sigma"),
    "link": ("y_cov", "x_sigma", "scatter", "loss"),
    "offset": ("y_cov", "x_sigma", "scatter", "loss"),
    "y_cov": ("sigma", "x_sigma", "scatter", "loss", "clip"),
    "loss": ("scatter", "clip"),
}
_NEEDS = {"xy_corr": "x_sigma", "x_sigma": "sigma", "loss_scale": "loss", "groups": "shared"}


def choose_objective(options: Options, has_sigma: bool) -> tuple[Squares, bool]:
    """The objective, and whether its variances are absolute rather than estimated."""
    check_choice("family", options.family, FAMILIES)
    check_choice("loss", options.loss, ("linear", *LOSSES))
    check_choice("link", options.link or "identity", LINKS)
    given = {name for name, value in vars(options).items() if value is not None}
    given -= {"family", "link", "loss", "scatter"}
    flags = {
        "sigma": has_sigma,
        "family": options.family != "gaussian",
        "link": options.link not in (None, "identity"),
        "loss": options.loss != "linear",
        "scatter": options.scatter,
    }
    given |= {name for name, flag in flags.items() if flag}
    _refuse_conflicts(given, options)

    measured = bool(given & {"sigma", "y_cov"})
    absolute = measured and options.absolute_sigma is not False
    if given & {"family", "link", "offset"}:
        family = FAMILIES[options.family](options.link or "identity")
        return family, absolute or options.family in ("poisson", "binomial")
    if options.scatter:
        return Scatter(measured), True
    inner = Correlated() if "y_cov" in given else Orthogonal() if "x_sigma" in given else Squares()
    if "loss" in given:
        return Robust(options.loss, inner, not absolute and options.loss_scale is None), absolute
    return inner, absolute


def within_domain(model: Model, objective: Squares) -> Model:
    """The model with its plateaus and baselines bounded to the means that the family allows."""
    if not (isinstance(objective, Restricted) and objective.edges):
        return model
    low, high = objective.domain
    allowed = low, high if high < np.inf else np.nan  # NaN leaves that side to the model's limits
    return replace(model, bounds={**dict.fromkeys(model.levels, allowed), **model.bounds})


def with_shape(objective: Squares, source: Source) -> Squares:
    """An objective with errors in x, told whether the model is a line."""
    if isinstance(objective, Robust):
        return replace(objective, inner=with_shape(objective.inner, source))
    assert isinstance(objective, Orthogonal | Scatter)
    of_x = [1, *[0] * len(source.model.names)]
    return replace(objective, straight=degrees(source.for_length(1)[0].jaxpr, of_x)[0] <= 1)


def refuse_shares(curves: Curves, objective: Squares) -> None:
    """Refuse a whole batch of shares, as a curve with only 0 and 1 among them passes for counts."""
    if isinstance(objective, Binomial) and "trials" in curves.columns:
        if np.fmax.reduce(np.asarray(curves.columns["y"]), axis=None, initial=0) > 1:
            return
        for cause, found in objective.curve_faults(curves.flat(), curves.present()).items():
            if found:
                raise ValueError(f"The data have {cause}.")


def _refuse_conflicts(given: set[str], options: Options) -> None:
    for name in given & _CONFLICTS.keys():
        for other in given.intersection(_CONFLICTS[name]):
            raise ValueError(f"{name} cannot be combined with {other}: leave out one of them.")
    for name in given & _NEEDS.keys():
        if _NEEDS[name] not in given:
            raise ValueError(
                f"{name} has no meaning without {_NEEDS[name]}: give both, or neither."
            )
    if "trials" in given and options.family != "binomial":
        raise ValueError('trials has no meaning without family="binomial".')
    if options.absolute_sigma and not given & {"sigma", "y_cov"}:
        raise ValueError("absolute_sigma=True has no meaning without sigma or y_cov.")
    if options.scatter and options.absolute_sigma is False:
        raise ValueError("scatter cannot be combined with absolute_sigma=False: it adds to sigma.")
