"""Pictures of fits, drawn with Matplotlib."""

from jaxfit.status import require

require("matplotlib", "plot")

from jaxfit.plot.figures import plot  # noqa: E402

__all__ = ["plot"]
