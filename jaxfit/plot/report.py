"""One page about a whole catalog, gathered batch by batch."""

from base64 import b64encode
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from html import escape
from io import BytesIO
from typing import Any, Literal

import numpy as np
from matplotlib.figure import Figure

from jaxfit.inference.diagnostics import Diagnostics
from jaxfit.inference.fits import Fits, whole_group
from jaxfit.inference.summary import findings, tally
from jaxfit.inference.wording import digits_for, fitted_names, significant
from jaxfit.options import checks_keywords
from jaxfit.plot.draw import DOUBTFUL, FIT, VERBATIM, draw, draw_histogram, palette
from jaxfit.plot.figures import add_axes
from jaxfit.plot.panels import Panel, Style, make_panels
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
    "no_control": "Its plate has no usable control or blank.",
}


class Report:
    """Status counts, the parameters' distributions, and the best, typical and worst fits.

    ``add`` each batch's result, then write ``html()`` to a file. The memory held does not grow with
    the number of batches. The keywords mean what they do in ``FitResult.plot``.

    Parameters
    ----------
    title
        The page's heading.
    band, level
        The kind of band, or None for none, and the probability that it and each interval holds.
    residuals
        Whether to draw them below each curve.
    xscale
        That of the curves' x axis, if it is not to be chosen from their data.
    fold
        A period to fold the curves on, or whether to fold each on its own ``period``.
    invert_y
        True for magnitudes.
    xlabel, ylabel
        The names of the axes, as plain text.
    """

    @checks_keywords()
    def __init__(
        self,
        title: str = "Fits",
        *,
        band: Literal["confidence", "prediction"] | bool | None = "confidence",
        level: float = 0.95,
        residuals: bool = True,
        xscale: Literal["linear", "log"] | None = None,
        fold: bool | float | None = None,
        invert_y: bool = False,
        xlabel: str | None = None,
        ylabel: str | None = None,
    ) -> None:
        self._title = title
        self._style = Style(band, level, residuals, xscale, fold, invert_y, xlabel, ylabel)
        self._random = np.random.default_rng(0)
        self._statuses: Counter[str] = Counter()
        self._tally: Counter[str] = Counter()
        self._method, self._misfit = "", ""
        self._columns: dict[str, bool] = {}  # of the histograms, and whether each is logarithmic
        self._values = _Lowest(_SAMPLED)
        self._best, self._worst = _Lowest(_SHOWN), _Lowest(2 * _SHOWN)
        self._candidates = _Lowest(_CANDIDATES)
        self._failures = {status: _Lowest(_SHOWN) for status in Status if status}

    def add(self, result: FitResult) -> None:
        """Take in one batch of fits.

        Parameters
        ----------
        result
            Fits of the same model, with the same options, as any before. One that does not hold
            its points is counted, but has no pictures.
        """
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
            dof = np.where(dof > 0, dof, 1)  # priors can pin a fit that has too few points
            mean = np.where(ok, solution.chi2 / dof, np.nan)
            misfit = mean if result.noise.absolute else np.sqrt(mean)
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
        """The page for all that has been added so far. It needs no other file and no network."""
        total = self._statuses.total()
        if not total:
            return _page(self._title, [_paragraph("There are no fits.")])
        counts = {name: self._statuses[name] for name in _MEANINGS if self._statuses[name]}
        parts = [
            _paragraph(f"{total:,} fit{'s' * (total != 1)} of {self._method}."),
            _status_table(counts, _MEANINGS),
            *map(_paragraph, findings(self._tally)),
        ]
        table = np.array(self._values.items)
        if len(table):
            parts.append(self._distributions(table))
        galleries = self._galleries(np.median(table[:, -1]) if len(table) else np.nan)
        panels = [panel for *_, own in galleries for panel in own]
        colours, key = palette(panels), self._key(panels)
        for heading, text, own in galleries:
            cards = [self._picture(panel, colours or palette([panel])) for panel in own]
            parts.append(_section(heading, f"{text} {key}".strip(), cards))
            key = ""  # once is enough
        return _page(self._title, parts)

    def _check(self, result: Fits) -> None:
        method, model = f"{result.model.name}: {result.noise.description}", result.model
        misfit = "χ²/dof" if result.noise.absolute else "rms residual"
        names = fitted_names(result)
        logs = {*model.logarithmic, *model.positive_quantities}
        columns = {**{name: name in logs for name in names[:_MOST_HISTOGRAMS]}, misfit: True}
        if self._method and (method, columns) != (self._method, self._columns):
            raise ValueError("The results in one report need the same model and options.")
        self._method, self._columns, self._misfit = method, columns, misfit

    def _distributions(self, table: np.ndarray) -> str:
        cards = [
            _distribution(name, values[np.isfinite(values)], log)
            for (name, log), values in zip(self._columns.items(), table.T, strict=True)
            if np.isfinite(values).any()
        ]
        count = self._statuses["converged"]
        scope = f"A random {len(table):,} of the" if len(table) < count else "The"
        text = f"{scope} {count:,} converged fits. The median is dashed."
        return _section("Parameters", text, cards)

    def _galleries(self, median: float) -> list[tuple[str, str, list[Panel]]]:
        """The heading, text and panels of each section of pictures that has any."""
        typical = sorted(self._candidates.items, key=lambda item: abs(item[0] - median))[:_SHOWN]
        found = [
            ("Best fits", "The clearest signals.", self._best.items),
            ("Typical fits", f"Near the median {self._misfit}.", typical),
            ("Worst fits", f"Converged, with the largest {self._misfit}.", self._worst.items),
        ]
        for status, examples in self._failures.items():
            name, shown = status.name.lower(), len(examples.items)
            text = _MEANINGS[name]
            if shown < self._statuses[name]:
                text += f" These are a random {shown} of {self._statuses[name]:,}."
            found.append((f"Not ok: {name}", text, examples.items))
        return [(head, text, [panel for _, panel in own]) for head, text, own in found if own]

    def _key(self, panels: list[Panel]) -> str:
        """What the pictures of fits show."""
        style = self._style
        band = f" with its {style.band_name} band" if style.band else ""
        below = ", over the residuals" * style.residuals
        text = f"Each picture shows the data and the fit{band}{below}."
        if any(panel.column("side").any() for panel in panels):
            text += " Arrows are limits, and those with no bar lie off the scale."
        if any(panel.column("clipped").any() for panel in panels):
            text += " Crosses and diamonds are clipped points."
        return text

    def _picture(self, panel: Panel, colours: Mapping[str, str]) -> str:
        figure = Figure(figsize=(3.4, 2.5))
        grid = figure.add_gridspec(bottom=0.16, **_MARGINS)
        main, below = add_axes(figure, grid[0], self._style)
        draw(panel, self._style, colours, main, below, small=True)
        (below or main).set_xlabel(panel.x_name, **_LABEL)
        main.set_ylabel(self._style.ylabel or "", **_LABEL)
        shown = {series.label for series in panel.series}
        legend = {label: colour for label, colour in colours.items() if label in shown}
        return _card(figure, panel.label, panel.remark, panel.estimates, legend)


def _distribution(name: str, values: np.ndarray, log: bool) -> str:
    figure = Figure(figsize=(3.4, 1.8))
    grid = figure.add_gridspec(bottom=0.2, **_MARGINS)
    outside = draw_histogram(figure.add_subplot(grid[0]), values, log)
    low, middle, high = np.percentile(values, [16, 50, 84])
    digits = digits_for(middle, high - low, 3, 2)
    low, middle, high = (significant(value, digits) for value in (low, middle, high))
    remark = f"median {middle}; 68% from {low} to {high}"
    return _card(figure, name, remark, [f"{outside:,} off the scale"] * bool(outside), {})


class _Lowest:
    """The items of lowest score so far, in order. With random scores that is a fair sample."""

    def __init__(self, size: int) -> None:
        self.size, self.scores = size, np.empty(0)
        self.items: list[Any] = []

    def offer(self, scores: np.ndarray, make: Callable[[np.ndarray], Sequence[Any]]) -> None:
        """``make(rows)`` gives the items for those scores that earn a place. NaN earns none."""
        held = len(self.scores)
        merged = np.concatenate([self.scores, scores])
        order = np.argsort(merged, kind="stable")[: self.size]
        order = order[~np.isnan(merged[order])]
        is_new = order >= held
        items = [*self.items, *make(order[is_new] - held)]
        positions = np.where(is_new, held + is_new.cumsum() - 1, order)
        self.scores, self.items = merged[order], [items[i] for i in positions]


# The page. All text is escaped here.

_CSS = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 1320px; margin: 2em auto; padding: 0 1.2em; }
h1 { font-size: 1.6em; overflow-wrap: anywhere; }
h2 { font-size: 1.2em; margin-top: 1.8em; border-bottom: 1px solid #ddd; }
p { margin: .3em 0; }
td { padding: .15em 1.2em .15em 0; }
td.number { text-align: right; font-variant-numeric: tabular-nums; }
td.bar { width: 14em; }
td.bar div { height: .8em; min-width: 1px; }
table { margin-bottom: .8em; }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(280px, 1fr)); gap: 2em 1em;
        margin-top: .8em; }
figure { margin: 0; break-inside: avoid; font-size: .85em; color: #555; overflow-wrap: anywhere; }
figure img { display: block; width: 100%; }
figcaption b { color: #222; white-space: pre-wrap; }
figure span { display: inline-block; margin-right: 1em; }
figure .dot { width: .7em; height: .7em; border-radius: 50%; margin-right: .3em; }
@media (max-width: 700px) {
  table { width: 100%; }
  tr { display: grid; grid-template-columns: 8.5em 6em 4.5em 1fr; align-items: center; }
  td { padding-right: .5em; }
  td.bar { width: auto; }
  td:last-child { grid-column: 1 / -1; color: #555; font-size: .85em; padding-bottom: .6em; }
}
"""


def _page(title: str, parts: Iterable[str]) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title>\n<style>{_CSS}</style>\n</head>\n<body>\n"
        f"<h1>{escape(title)}</h1>\n{''.join(parts)}</body>\n</html>\n"
    )


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>\n"


def _section(heading: str, text: str, cards: list[str]) -> str:
    """A grid of cards under a heading, or nothing if there are none."""
    grid = f'<div class="grid">\n{"".join(cards)}</div>\n'
    return f"<h2>{escape(heading)}</h2>\n{_paragraph(text)}{grid}" if cards else ""


def _card(
    figure: Figure, name: str, remark: str, details: Iterable[str], legend: Mapping[str, str]
) -> str:
    """A figure, with its caption and its legend as text that can be searched and copied."""
    image = BytesIO()
    figure.savefig(image, format="png", dpi=160, metadata={"Software": None})
    source = f"data:image/png;base64,{b64encode(image.getvalue()).decode()}"
    listed = " ".join(f"<span>{escape(detail)}</span>" for detail in details)
    colours = "".join(
        f'<span><span class="dot" style="background:{colour}"></span>{escape(label)}</span>'
        for label, colour in legend.items()
    )
    return (
        f"<figure><figcaption><b>{escape(name)}</b><br>{escape(remark)}</figcaption>\n"
        f'<img alt="{escape(name)}" src="{source}">\n<div>{colours}</div>{listed}</figure>\n'
    )


def _status_table(counts: Mapping[str, int], meanings: Mapping[str, str]) -> str:
    rows = []
    for name, count in counts.items():
        share, colour = count / sum(counts.values()), FIT if name == "converged" else DOUBTFUL
        rows.append(
            f'<tr><td>{name}</td><td class="number">{count:,}</td>'
            f'<td class="number">{share:.1%}</td>'
            f'<td class="bar"><div style="width:{share:.1%};background:{colour}"></div></td>'
            f"<td>{escape(meanings[name])}</td></tr>\n"
        )
    return f"<h2>Status</h2>\n<table>\n{''.join(rows)}</table>\n"
