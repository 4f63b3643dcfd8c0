"""One page about a whole catalog, gathered batch by batch."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jaxfit.inference.diagnostics import Diagnostics
from jaxfit.inference.fits import Fits, whole_group
from jaxfit.inference.summary import findings, tally
from jaxfit.inference.wording import digits_for, fitted_names, significant
from jaxfit.plot import page
from jaxfit.plot.draw import draw
from jaxfit.plot.figures import add_axes, describe
from jaxfit.plot.histogram import histogram
from jaxfit.plot.panel import Panel, make_panels
from jaxfit.plot.sample import Lowest
from jaxfit.plot.style import VERBATIM, Style
from jaxfit.result import FitResult
from jaxfit.status import Status, count_statuses

_SHOWN = 4  # fits of each kind, and twice as many of the worst
_CANDIDATES = 40  # random fits, among which the typical ones are found at the end
_SAMPLED = 20_000  # fits behind the histograms
_MOST_HISTOGRAMS = 24
_LABEL = {"fontsize": 8, "labelpad": 1, **VERBATIM}
_MARGINS: dict[str, Any] = {"left": 0.19, "right": 0.94, "top": 0.93}
_MEANINGS = {
    "converged": "At a minimum, with every parameter pinned.",
    "undetermined": "At a minimum, but the data do not pin every parameter.",
    "overclipped": "Clipping took more than a quarter of the points.",
    "max_iterations": "Ran out of iterations short of a minimum.",
    "stalled": "Stopped short of a minimum.",
    "nonfinite": "The model is not finite at the start.",
    "too_few_points": "Fewer points than free parameters.",
    "bad_data": "A value that cannot be fitted, as a sigma of zero or a singular y_cov.",
}


class Report:
    """Status counts, the parameters' distributions, and the best, typical and worst fits.

    ``add`` each batch's result, then write ``html()`` to a file. The memory held does not grow with
    the number of batches. ``options`` are those of ``FitResult.plot``.
    """

    def __init__(self, title: str = "Fits", **options: Any) -> None:
        self.title, self._style = title, Style.read(options)
        self._random = np.random.default_rng(0)
        self._statuses: Counter[str] = Counter()
        self._tally: Counter[str] = Counter()
        self._method, self._misfit = "", ""
        self._columns: dict[str, bool] = {}  # of the histograms, and whether each is logarithmic
        self._values = Lowest(_SAMPLED)
        self._best, self._worst = Lowest(_SHOWN), Lowest(2 * _SHOWN)
        self._candidates = Lowest(_CANDIDATES)
        self._failures = {status: Lowest(_SHOWN) for status in Status if status}

    def add(self, result: FitResult) -> None:
        """Take in one batch of fits of the same model."""
        if not isinstance(result, FitResult):
            raise TypeError(
                f"A report is made from results of a fit, not a {type(result).__name__}."
            )
        self._add(result._fits)

    def _add(self, result: Fits) -> None:
        before, ok, solution = self._statuses.total(), np.ravel(result.ok), result.solution
        self._check(result)
        self._statuses.update(count_statuses(result.status))
        self._tally.update(tally(result))
        with np.errstate(all="ignore"):
            dof = solution.dof * solution.n_points / whole_group(result, "n_points")
            misfit = np.where(
                ok,
                solution.chi2 / dof if result.noise.absolute else np.sqrt(solution.chi2 / dof),
                np.nan,
            )
        lot = self._random.uniform(size=len(ok))
        values = {**result.params, self._misfit: misfit}
        table = np.column_stack([np.ravel(values[name]) for name in self._columns])
        self._values.offer(np.where(ok, lot, np.nan), lambda rows: table[rows].tolist())
        if result.snapshot is None or not len(ok):
            return

        def panels(rows: np.ndarray) -> list[tuple[float, Panel]]:
            made = make_panels(result, rows, self._style, intervals=True)
            if result.keys is None and result.coords is None and (before or len(result.shape) < 2):
                made = [
                    replace(p, label=f"curve {before + r}") for p, r in zip(made, rows, strict=True)
                ]
            return list(zip(misfit[rows], made, strict=True))

        with np.errstate(all="ignore"):
            # About the logarithm of p_flat, which itself underflows for any good fit.
            evidence = dof * np.log1p(-np.ravel(Diagnostics(result).r_squared))
            evidence /= np.maximum(misfit, 1) if result.noise.absolute else 1
        self._best.offer(np.where(ok, evidence, np.nan), panels)
        self._worst.offer(-misfit, panels)
        self._candidates.offer(np.where(ok, lot, np.nan), panels)
        for code in np.unique(solution.status[~ok]):
            self._failures[Status(int(code))].offer(
                np.where(solution.status == code, lot, np.nan), panels
            )

    def html(self) -> str:
        """The page, which needs no other file and no network."""
        total = self._statuses.total()
        if not total:
            return page.page(self.title, [page.paragraph("There are no fits.")])
        counts = {name: self._statuses[name] for name in _MEANINGS if self._statuses[name]}
        parts = [
            page.paragraph(f"{total:,} fit{'s' * (total != 1)} of {self._method}."),
            page.status_table(counts, _MEANINGS),
            *map(page.paragraph, findings(self._tally)),
        ]
        if self._values.items:
            parts += self._converged(np.array(self._values.items))
        for status, examples in self._failures.items():
            name, shown = status.name.lower(), len(examples.items)
            text = _MEANINGS[name]
            if shown < self._statuses[name]:
                text += f" These are a random {shown} of {self._statuses[name]:,}."
            parts.append(self._gallery(f"Not ok: {name}", text, examples.items))
        return page.page(self.title, parts)

    def _check(self, result: Fits) -> None:
        method, model = f"{result.model.name}: {result.noise.description}", result.model
        misfit = "χ²/dof" if result.noise.absolute else "rms residual"
        names = fitted_names(result)
        logs = {*model.logarithmic, *model.positive_quantities}
        columns = {**{name: name in logs for name in names[:_MOST_HISTOGRAMS]}, misfit: True}
        if self._method and (method, columns) != (self._method, self._columns):
            raise ValueError("The results in one report need the same model and options.")
        self._method, self._columns, self._misfit = method, columns, misfit

    def _converged(self, table: np.ndarray) -> list[str]:
        cards = [
            _distribution(name, values[np.isfinite(values)], log)
            for (name, log), values in zip(self._columns.items(), table.T, strict=True)
            if np.isfinite(values).any()
        ]
        count, middle = self._statuses["converged"], np.median(table[:, -1])
        scope = f"A random {len(table):,} of the" if len(table) < count else "The"
        typical = sorted(self._candidates.items, key=lambda item: abs(item[0] - middle))[:_SHOWN]
        return [
            page.section(
                "Parameters", f"{scope} {count:,} converged fits. The median is dashed.", cards
            ),
            self._gallery("Best fits", f"The clearest signals. {self._key()}", self._best.items),
            self._gallery("Typical fits", f"Near the median {self._misfit}.", typical),
            self._gallery(
                "Worst fits", f"Converged, with the largest {self._misfit}.", self._worst.items
            ),
        ]

    def _key(self) -> str:
        """What the pictures of fits show."""
        style = self._style
        band = f" with its {100 * style.level:g}% {style.band} band" if style.band else ""
        below = ", over the residuals" * style.residuals
        clipped = " Crosses and diamonds are clipped points." * bool(self._tally["clipped"])
        return f"Each picture shows the data and the fit{band}{below}.{clipped}"

    def _gallery(self, heading: str, text: str, items: list[tuple[float, Panel]]) -> str:
        cards = []
        for _, panel in items:
            figure = Figure(figsize=(3.4, 2.5))
            grid = figure.add_gridspec(bottom=0.16, **_MARGINS)
            main, below = add_axes(figure, grid[0], self._style)
            draw(panel, self._style, main, below, small=True)
            (below or main).set_xlabel(panel.x_name, **_LABEL)
            main.set_ylabel(self._style.ylabel, **_LABEL)
            cards.append(page.card(figure, panel.label, describe(panel), panel.estimates))
        return page.section(heading, text, cards)


def _distribution(name: str, values: np.ndarray, log: bool) -> str:
    figure = Figure(figsize=(3.4, 1.8))
    grid = figure.add_gridspec(bottom=0.2, **_MARGINS)
    outside = histogram(figure.add_subplot(grid[0]), values, log)
    low, middle, high = np.percentile(values, [16, 50, 84])
    digits = digits_for(middle, high - low, 3, 2)
    low, middle, high = (significant(value, digits) for value in (low, middle, high))
    remark = f"median {middle}; 68% from {low} to {high}"
    return page.card(figure, name, remark, [f"{outside:,} off the scale"] * bool(outside))
