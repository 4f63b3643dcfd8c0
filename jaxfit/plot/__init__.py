"""Pictures of fits, drawn with Matplotlib.

``panels`` works out what a curve's picture shows, ``draw`` puts that on axes, and ``figures`` and
``report`` lay the pictures out, in a figure or on a page.
"""

from jaxfit.status import require

require("matplotlib", "plot")

from jaxfit.plot.figures import plot_fits, plot_periodograms  # noqa: E402
from jaxfit.plot.panels import Style  # noqa: E402

__all__ = ["Style", "plot_fits", "plot_periodograms"]
