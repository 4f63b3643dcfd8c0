"""The options of a picture, and its colours."""

from dataclasses import dataclass, fields
from typing import Any

from jaxfit.inference.bands import KINDS
from jaxfit.inference.residuals import tail_of
from jaxfit.options import check_choice, check_positive
from jaxfit.status import unknown

# From Okabe and Ito's palette, which is safe for colour-blind readers.
DATA, FIT, DOUBTFUL, CLIPPED, FAINT = "#222222", "#0072b2", "#e69f00", "#d55e00", "#8a8a8a"
VERBATIM = {"parse_math": False, "usetex": False}  # an id or a column's name may hold $ or _


@dataclass(frozen=True)
class Style:
    """docs/pictures.md says what each means. None leaves the choice to the data."""

    band: str | None = "confidence"
    level: float = 0.95
    residuals: bool = True
    xscale: str | None = None
    fold: bool | float | None = None
    invert_y: bool = False
    xlabel: str | None = None
    ylabel: str | None = None

    @classmethod
    def read(cls, options: dict[str, Any], *others: str) -> "Style":
        names = [option.name for option in fields(cls)]
        for name in options.keys() - names:
            raise TypeError(*unknown("option", name, [*names, *others]).args)
        if isinstance(options.get("band"), bool):
            options = {**options, "band": "confidence" if options["band"] else None}
        style = cls(**options)
        tail_of(style.level)
        if style.band is not None:
            check_choice("kind of band", style.band, KINDS)
        if style.xscale is not None:
            check_choice("xscale", style.xscale, ("linear", "log"))
        if not isinstance(style.fold, bool | None):
            check_positive("fold", style.fold)
        return style
