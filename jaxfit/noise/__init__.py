"""The noise models, and which of them a call's options ask for."""

from jaxfit.noise.base import Noise
from jaxfit.noise.censored import LIMITS, Censored, censored
from jaxfit.noise.errors_in_x import ErrorsInX
from jaxfit.noise.gaussian import Correlated, Gaussian
from jaxfit.noise.glm import LINKS, Binomial, Gamma, Linked, LinkedGaussian, Poisson
from jaxfit.noise.robust import LOSSES, Robust
from jaxfit.noise.scatter import Scatter
from jaxfit.options import Options, check_choice

FAMILIES: dict[str, type[Linked]] = {
    kind.family: kind  # type: ignore[type-abstract]
    for kind in (LinkedGaussian, Poisson, Binomial, Gamma)
}
COLUMNS = tuple(
    name for kind in (Binomial, Correlated, ErrorsInX, Censored) for name in kind.columns
)
"""The options that have a value for each point, and that a noise model reads."""

_ROUT = "Clip(fdr=...)"
_CONFLICTS = {
    "family": ("sigma", "y_cov", "x_sigma", "scatter", "loss", "absolute_sigma"),
    "link": ("y_cov", "x_sigma", "scatter", "loss"),
    "offset": ("y_cov", "x_sigma", "scatter", "loss"),
    "y_cov": ("sigma", "x_sigma", "scatter", "loss", "clip"),
    "loss": ("scatter", "clip"),
    _ROUT: ("family", "link", "offset", "scatter", *LIMITS),
    **dict.fromkeys(LIMITS, ("family", "link", "offset", "y_cov", "x_sigma", "loss")),
}
_NEEDS = {"xy_corr": "x_sigma", "x_sigma": "sigma", "loss_scale": "loss", "groups": "shared"}


def choose_noise(options: Options, has_sigma: bool) -> Noise:
    """The noise model that the options describe. Those that cannot be combined are refused."""
    check_choice("family", options.family, FAMILIES)
    check_choice("loss", options.loss, ("linear", *LOSSES))
    check_choice("link", options.link or "identity", LINKS)
    given = _given(options, has_sigma)
    _refuse_conflicts(given, options)

    weighted = bool(given & {"sigma", "y_cov"})
    absolute = weighted and options.absolute_sigma is not False
    if given & {*LIMITS}:
        return censored(weighted, absolute, options.scatter)
    if given & {"family", "link", "offset"}:
        family = FAMILIES[options.family]
        return family(options.link or "identity", absolute=absolute or not family.has_dispersion)
    if options.scatter:
        return Scatter(weighted, absolute=True)
    kind = Correlated if "y_cov" in given else ErrorsInX if "x_sigma" in given else Gaussian
    if "loss" in given:
        estimates_scale = not absolute and options.loss_scale is None
        return Robust(options.loss, kind(), estimates_scale, absolute=absolute)
    return kind(absolute=absolute)


def _given(options: Options, has_sigma: bool) -> set[str]:
    """The names of the options that ask for something."""
    flags = {name: value is not None for name, value in vars(options).items()} | {
        "sigma": has_sigma,
        "family": options.family != "gaussian",
        "link": options.link not in (None, "identity"),
        "loss": options.loss != "linear",
        "scatter": options.scatter,
        _ROUT: bool(options.clip and options.clip.fdr),
    }
    return {name for name, flag in flags.items() if flag}


def _refuse_conflicts(given: set[str], options: Options) -> None:
    for name in given & _CONFLICTS.keys():
        for other in given.intersection(_CONFLICTS[name]):
            raise ValueError(f"{name} cannot be combined with {other}: leave out one of them.")
    for name in given & _NEEDS.keys():
        if _NEEDS[name] not in given:
            raise ValueError(
                f"{name} has no meaning without {_NEEDS[name]}: give both, or neither."
            )
    if "trials" in given and "trials" not in FAMILIES[options.family].columns:
        raise ValueError('trials has no meaning without family="binomial".')
    if options.absolute_sigma and not given & {"sigma", "y_cov"}:
        raise ValueError("absolute_sigma=True has no meaning without sigma or y_cov.")
    if options.scatter and options.absolute_sigma is False:
        raise ValueError("scatter cannot be combined with absolute_sigma=False: it adds to sigma.")
