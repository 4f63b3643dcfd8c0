"""Pictures of fits.

``panels`` works out what a curve's picture shows. ``draw`` puts that on Matplotlib's axes, which
``figures`` lays out. ``report`` gathers a catalog into one page, where ``report.js`` draws with
Plotly what ``explorer`` has packed for it.
"""

from jaxfit.status import require

require("matplotlib", "plot")

from jaxfit.plot.figures import plot_fits, plot_periodograms  # noqa: E402
from jaxfit.plot.panels import Style  # noqa: E402

__all__ = ["Style", "plot_fits", "plot_periodograms"]
