"""One page about a whole catalog, gathered batch by batch."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from html import escape
from importlib.resources import files
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from jaxfit.inference import screening
from jaxfit.inference.diagnostics import Diagnostics
from jaxfit.inference.fits import Fits, group_labels, whole_group
from jaxfit.inference.likelihood import p_flat
from jaxfit.inference.summary import findings, tally
from jaxfit.inference.tables import with_keys
from jaxfit.inference.wording import digits_for, fitted_names, significant
from jaxfit.options import checks_keywords
from jaxfit.plot import draw, explorer
from jaxfit.plot.panels import Panel, Style, Table, flattened, make_panels, numbered, take
from jaxfit.result import FitResult
from jaxfit.status import Status, count_statuses, require

_MOST_CURVES = 10_000  # on the page, and as many plates
_MOST_POINTS = 1_500_000  # in all of their pictures, with those of the lines
_MOST_OVERLAID = 24  # curves in one picture; a larger group is not kept or shown together
_SHOWN = 4  # fits of each kind, and twice as many of the worst
_CANDIDATES = 40  # random fits, among which the typical ones are found at the end
_SAMPLED = 20_000  # fits behind the histograms
_MOST_HISTOGRAMS = 24
_MEASURES = "n_control", "n_blank", "control", "blank", "z_prime"  # of a plate
_MEANINGS = {
    "converged": "At a minimum, with every parameter pinned.",
    "undetermined": "At a minimum, but the data do not pin every parameter.",
    "overclipped": "Clipping took more than a quarter of the points.",
    "max_iterations": "Ran out of iterations short of a minimum.",
    "stalled": "Stopped short of a minimum.",
    "nonfinite": "The model is not finite at the start.",
    "too_few_points": "Fewer points than free parameters.",
    "bad_data": "A value that cannot be fitted, as a sigma of zero or a singular y_cov.",
    "no_control": "A point lies on a plate with no usable control or blank.",
}
_CALLS = {
    "down": "Falls significantly from the lowest dose to the highest.",
    "up": "Rises significantly.",
    "flat": "No effect was found.",
    "unclear": "Neither a hit nor flat, or not fitted.",
}
# Of the calls and statuses, in the order in which a scatter plot draws them.
_KINDS = {"flat": "#b0b0b0", "unclear": draw.DOUBTFUL, "up": draw.CLIPPED, "down": draw.FIT}
_KINDS |= {"undetermined": draw.DOUBTFUL, "converged": draw.FIT}
_KINDS |= {name: draw.CLIPPED for name in _MEANINGS if name not in _KINDS}


class Report:
    """A page on which to search a catalog's fits, and to open and overlay their curves.

    ``add`` each batch's result, then write ``html()`` to a file. It holds up to 10,000 curves, and
    counts them all. The memory held does not grow beyond that, but for three numbers a curve if
    hits are called. The keywords down to ``ylabel`` mean what they do in ``FitResult.plot``.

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
    normalized
        Whether y is a share of a control. All curves then have one y axis, with lines at 0 and 1.
    fdr, min_effect
        With an ``fdr``, hits are called over all batches together, as ``FitResult.hits`` does.
    intervals
        Whether the featured fits' captions have profile intervals. Those take refits, whose
        programs can take several times as long to compile as the fit's.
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
        normalized: bool = False,
        fdr: float | None = None,
        min_effect: float | None = None,
        intervals: bool = True,
    ) -> None:
        require("plotly", "plot")
        if fdr is not None:
            screening.check_calling(fdr, min_effect)
        elif min_effect is not None:
            raise ValueError("min_effect needs an fdr at which to call hits.")
        self._title, self._normalized, self._intervals = title, bool(normalized), bool(intervals)
        self._style = Style(band, level, residuals, xscale, fold, invert_y, xlabel, ylabel)
        self._fdr, self._min_effect = fdr, min_effect
        self._random = np.random.default_rng(0)
        self._statuses: Counter[str] = Counter()
        self._tally: Counter[str] = Counter()
        self._method = self._misfit = self._y_name = self._residual_name = ""
        self._columns: dict[str, bool] = {}  # the estimates and the misfit: is each logarithmic?
        self._sample = np.empty((0, 0))  # for the histograms: a random number, then the columns
        self._scores: Table = {}  # of the curves that are held: see _scores_of
        self._rows = pa.table({})  # of the same curves: see explorer
        self._captions: dict[int, Panel] = {}  # of those that may get a card, by their number
        self._tests: list[np.ndarray] = []  # (3, curves) for each batch: effect, p and offset
        self._plates: pa.Table | None = None

    def add(self, result: FitResult) -> None:
        """Take in one batch of fits.

        Parameters
        ----------
        result
            Fits of the same model, with the same options, as any before. One that does not hold
            its points is listed, but has no pictures.
        """
        if not isinstance(result, FitResult):
            raise TypeError(
                f"A report is made from results of a fit, not a {type(result).__name__}."
            )
        fits = result._fits
        self._check(fits)
        if not fits.solution.status.size:
            return
        scores = self._scores_of(fits)
        self._offer(fits, scores)
        if self._fdr:
            offset = screening.control_offsets(fits)
            self._tests.append(np.array([screening.effects(fits), scores["p"], offset]))
        self._statuses.update(count_statuses(fits.status))
        self._tally.update(tally(fits))
        values = {**fits.params, self._misfit: scores["misfit"]}
        columns = [scores["lot"], *(np.ravel(values[name]) for name in self._histograms)]
        new = np.column_stack(columns)[np.ravel(fits.ok)]
        sample = np.vstack([self._sample.reshape(-1, len(columns)), new])
        self._sample = sample[_lowest(sample[:, 0], _SAMPLED)]

    def add_plates(self, plates: Any) -> None:
        """Show the quality of each plate of a screen.

        Parameters
        ----------
        plates
            A pyarrow Table, a DataFrame or a dict, with a row for each plate: any columns that name
            it, and ``n_control``, ``n_blank``, ``control``, ``blank`` and ``z_prime``.
        """
        table = pa.table(plates)
        if missing := [name for name in _MEASURES if name not in table.column_names]:
            raise ValueError(f"The table of plates lacks {', '.join(missing)}.")
        self._plates = table if self._plates is None else pa.concat_tables([self._plates, table])

    def html(self) -> str:
        """The page for all that has been added so far. It needs no other file and no network."""
        total = self._statuses.total()
        if not total:
            return _page(self._title, [_paragraph("There are no fits.")])
        order = np.argsort(self._scores["number"])
        rows, scores = self._rows.take(order), take(self._scores, order)
        counts = {name: self._statuses[name] for name in _MEANINGS if self._statuses[name]}
        parts = [
            _paragraph(f"{total:,} fit{'s' * (total != 1)} of {self._method}."),
            f"<h2>Status</h2>\n{_counts(counts, _MEANINGS)}",
            *map(_paragraph, findings(self._tally)),
        ]
        if self._fdr:
            rows, section = self._hits(rows, scores["number"], self._fdr)
            parts.append(section)
        data = self._data(rows, scores)
        parts.append(_explorer(self._scope(len(rows)), self._key(rows)))
        if self._plates is not None and len(self._plates):
            data["plates"], section = _plates(self._plates)
            parts.append(section)
        data["histograms"], section = self._distributions()
        return _page(self._title, [*parts, section, *self._galleries(scores)], data)

    # Gathering.

    def _check(self, fits: Fits) -> None:
        method, model = f"{fits.model.name}: {fits.noise.description}", fits.model
        misfit = "χ²/dof" if fits.noise.absolute else "rms residual"
        logs = {*model.logarithmic, *model.positive_quantities}
        columns = {**{name: name in logs for name in fitted_names(fits)}, misfit: True}
        if self._method and (method, columns) != (self._method, self._columns):
            raise ValueError("The results in one report need the same model and options.")
        self._method, self._columns, self._misfit = method, columns, misfit
        self._y_name = self._style.ylabel or fits.noise.mean_name

    @property
    def _histograms(self) -> list[str]:
        *names, misfit = self._columns
        return [*names[:_MOST_HISTOGRAMS], misfit]

    def _scores_of(self, fits: Fits) -> Table:
        """What decides which curves stay on the page."""
        solution, drawn = fits.solution, fits.snapshot is not None
        count = len(solution.status)
        number = self._statuses.total() + np.arange(count)
        _, firsts, group, sizes = np.unique(group_labels(fits), True, True, True)
        with np.errstate(all="ignore"):
            dof = solution.dof * solution.n_points / whole_group(fits, "n_points")
            pinned = np.where(solution.status == Status.CONVERGED, 1, np.nan)  # as priors can
            dof = np.where(dof > 0, dof, pinned)
            mean = (solution.chi2 / dof).astype(float)
            # About the logarithm of p_flat, which itself underflows for any good fit.
            evidence = dof * np.log1p(-np.ravel(Diagnostics(fits).r_squared)) if drawn else mean
            evidence = evidence / (np.maximum(mean, 1) if fits.noise.absolute else 1)
        lengths = fits.request.curves.lengths if drawn else np.zeros(count, int)
        return {
            "number": number,
            "group": np.where(sizes[group] <= _MOST_OVERLAID, number[firsts][group], number),
            "status": solution.status,
            "drawn": np.full(count, drawn),
            "misfit": mean if fits.noise.absolute else np.sqrt(mean),
            "evidence": evidence,
            "p": p_flat(fits) if self._fdr else np.full(count, np.nan),
            "lot": self._random.uniform(size=count),
            "size": np.minimum(lengths, explorer.MOST_POINTS),  # until its line is known too
        }

    def _offer(self, fits: Fits, new: Table) -> None:
        """Draw those of a batch that earn a place, and drop any curves that they push out."""
        held, before = len(self._rows), self._statuses.total()
        scores = {name: np.r_[self._scores.get(name, own[:0]), own] for name, own in new.items()}
        order = _within_limits(_priority(scores, self._fdr), scores)
        chosen = np.sort(order[order >= held]) - held
        chosen = chosen[np.argsort(group_labels(fits)[chosen], kind="stable")]
        if not len(chosen):
            return
        made = self._rows_of(fits, chosen, new["misfit"])
        scores["size"][held + chosen] = explorer.sizes_of(made)
        order = _within_limits(order, scores)
        place = np.arange(len(scores["lot"]))
        place[held + chosen] = held + np.arange(len(chosen))
        rows = pa.concat_tables([self._rows, made], promote_options="default")
        scores = take(scores, order)

        numbers = np.unique(scores["number"][np.concatenate([*_featured(scores).values()])])
        fresh = numbers[numbers >= before]
        panels = make_panels(fits, fresh - before, self._style, self._intervals)
        for number, panel in zip(fresh.tolist(), panels, strict=True):
            label = panel.label if _is_named(fits, before) else f"curve {number}"
            self._captions[number] = replace(panel, label=label, series=())
        self._captions = {n: self._captions[n] for n in numbers.tolist()}
        self._rows, self._scores = rows.take(place[order]), scores

    def _rows_of(self, fits: Fits, chosen: np.ndarray, misfit: np.ndarray) -> pa.Table:
        before, some = self._statuses.total(), flattened(fits)[chosen]
        keys = with_keys([], fits.keys, fits.coords)
        if keys.num_columns:
            named = {name: explorer.texts(keys[name].take(chosen)) for name in keys.column_names}
        elif _is_named(fits, before):
            named = {"curve": [numbered(row, fits.shape) for row in chosen]}
        else:
            named = {"curve": [f"curve {before + row}" for row in chosen]}
        columns = {f"key {name}": own for name, own in named.items()}
        columns |= {**explorer.value_columns(some), f"value {self._misfit}": misfit[chosen]}
        if fits.snapshot is not None:
            drawn, self._residual_name = explorer.pictures(some, self._style)
            columns |= dict(zip(drawn.column_names, drawn.columns, strict=True))
        return pa.table(columns)

    # The sections.

    def _hits(self, rows: pa.Table, numbers: np.ndarray, fdr: float) -> tuple[pa.Table, str]:
        """The rows with their calls, which depend on every curve, and a section of counts."""
        effect, p, offset = np.hstack(self._tests)
        q, call = screening.call_hits(effect, p, fdr, self._min_effect, offset)
        columns = {"call": call.take(numbers), "effect": effect[numbers], "q_flat": q[numbers]}
        columns[explorer.SIGNIFICANCE] = -np.log10(np.maximum(p[numbers], np.finfo(float).tiny))
        for place, (name, column) in enumerate(columns.items()):
            if f"value {name}" in rows.column_names:
                raise ValueError(f"Two columns would be called {name!r}: rename that parameter.")
            rows = rows.add_column(place, f"value {name}", pa.array(column))
        found = {entry["values"]: entry["counts"] for entry in call.value_counts().to_pylist()}
        size = f", with an effect of at least {self._min_effect:g}" if self._min_effect else ""
        text = _paragraph(f"At a false-discovery rate of {100 * fdr:g}%{size}.")
        counts = {name: found.get(name, 0) for name in _CALLS}
        return rows, f"<h2>Hits</h2>\n{text}{_counts(counts, _CALLS)}"

    def _scope(self, held: int) -> str:
        if held == (total := self._statuses.total()):
            return ""
        hits = ", the most significant" * bool(self._fdr)
        return (
            f"There is room for {held:,} of the {total:,} curves: those pictured further down"
            f"{hits} and a random sample of the rest. The counts are of them all."
        )

    def _key(self, rows: pa.Table) -> str:
        """What the pictures of fits show."""
        style = self._style
        band = f" with its {style.band_name} band" if style.band else ""
        text = f"Each picture shows the data and the fit{band}. A fit that is not ok is amber or "
        text += "dashed, and a hollow mark at the edge of a plot lies off its scale."
        if explorer.point_values(rows, "side").any():
            text += " Arrows are limits, and those with no bar lie off the scale."
        if explorer.point_values(rows, "clipped").any():
            text += " Crosses and diamonds are clipped points."
        return text

    def _data(self, rows: pa.Table, scores: Table) -> dict[str, Any]:
        """All that the script needs for the table, the scatter plot and the curves."""
        logs = [name for name, log in self._columns.items() if log]
        data = explorer.picture_data(rows)
        data["curves"]["group"] = explorer.packed(scores["group"])
        data["columns"] = explorer.table_data(rows, [*logs, "p_flat", "q_flat"])
        # A colour for each series' label, or else for each value of the last key, such as a band.
        last_key = [column for column in data["columns"] if column.get("key")][-1]
        named = draw.colours_of(data["labels"]) or draw.colours_of(sorted(last_key["values"]))
        roles = "DATA", "FIT", "DOUBTFUL", "CLIPPED", "FAINT"
        colours = {role.lower(): getattr(draw, role) for role in roles}
        colours |= {"series": draw.COLOURS, "labels": [*named.items()], "kinds": _KINDS}
        usual = [name for name in ("ec50", "period", *self._columns) if name in self._columns]
        axes = usual[0], "auc" if "auc" in self._columns else self._misfit
        style = self._style
        return data | {
            "axes": dict(
                zip("xy", ("effect", explorer.SIGNIFICANCE) if self._fdr else axes, strict=True)
            ),
            "first": int(next(iter(_featured(scores)["best"]), 0)),
            "colours": colours,
            "common": explorer.common_range(rows, self._normalized),
            "normalized": self._normalized,
            "style": {"residuals": bool(style.residuals), "invert_y": bool(style.invert_y)},
            "y_name": self._y_name,
            "residual_name": self._residual_name,
            "meanings": _MEANINGS,
            "most_overlaid": _MOST_OVERLAID,
        }

    def _distributions(self) -> tuple[list[dict[str, Any]], str]:
        histograms: list[dict[str, Any]] = []
        cards: list[str] = []
        for name, values in zip(self._histograms, self._sample.T[1:], strict=True):
            if not len(values := values[np.isfinite(values)]):
                continue
            histograms.append(explorer.histogram(values, self._columns[name]))
            low, middle, high = np.percentile(values, [16, 50, 84])
            digits = digits_for(middle, high - low, 3, 2)
            low, middle, high = (significant(value, digits) for value in (low, middle, high))
            outside = len(values) - sum(histograms[-1]["counts"])
            remark = f"median {middle}; 68% from {low} to {high}"
            details = [f"{outside:,} off the scale"] * bool(outside)
            cards.append(_card(f'data-histogram="{len(cards)}"', name, remark, details))
        count, sampled = self._statuses["converged"], len(self._sample)
        scope = f"A random {sampled:,} of the" if sampled < count else "The"
        text = f"{scope} {count:,} converged fits. The median is dashed."
        return histograms, _section("Parameters", text, cards)

    def _galleries(self, scores: Table) -> Iterable[str]:
        featured = _featured(scores)
        median = np.median(self._sample[:, -1]) if len(self._sample) else np.nan
        random = featured.pop("random")
        typical = random[_lowest(abs(scores["misfit"][random] - median), _SHOWN)]
        found = [
            ("Best fits", "The clearest signals.", featured.pop("best")),
            ("Typical fits", f"Near the median {self._misfit}.", typical),
            ("Worst fits", f"Converged, with the largest {self._misfit}.", featured.pop("worst")),
        ]
        for name, rows in featured.items():
            text = _MEANINGS[name]
            if len(rows) < self._statuses[name]:
                text += f" These are a random {len(rows)} of {self._statuses[name]:,}."
            found.append((f"Not ok: {name}", text, rows))
        for heading, text, rows in found:
            panels = {row: self._captions[int(scores["number"][row])] for row in rows}
            cards = [
                _card(f'data-row="{row}"', panel.label, panel.remark, panel.estimates)
                for row, panel in panels.items()
            ]
            yield _section(heading, text, cards)


def _is_named(fits: Fits, before: int) -> bool:
    """Whether the curves have better labels than their numbers in the whole catalog."""
    has_keys = fits.keys is not None and fits.keys.num_columns > 0
    return has_keys or fits.coords is not None or (not before and len(fits.shape) > 1)


# Which curves are held.


def _lowest(scores: np.ndarray, count: int, among: Any = True) -> np.ndarray:
    """Where the lowest scores are, in order. With random scores that is a fair sample."""
    rows = np.flatnonzero(among & ~np.isnan(scores))
    return rows[np.argsort(scores[rows], kind="stable")[:count]]


def _featured(scores: Table) -> dict[str, np.ndarray]:
    """The curves that may get a card: the best, the worst, random ones, and failures."""
    of = {status: scores["drawn"] & (scores["status"] == status) for status in Status}
    ok = of.pop(Status.CONVERGED)
    return {
        "best": _lowest(scores["evidence"], _SHOWN, ok),
        "worst": _lowest(-scores["misfit"], 2 * _SHOWN, ok),
        "random": _lowest(scores["lot"], _CANDIDATES, ok),
        **{status.name.lower(): _lowest(scores["lot"], _SHOWN, own) for status, own in of.items()},
    }


def _priority(scores: Table, fdr: float | None) -> np.ndarray:
    """The curves in order of their claim, each with the rest of its group.

    First come the featured ones, then any that may be hits in up to half of the room, and then the
    others at random.
    """
    _, firsts, group = np.unique(scores["group"], return_index=True, return_inverse=True)
    claim = scores["lot"][firsts]
    significant = _lowest(scores["p"], _MOST_CURVES // 2, scores["p"] <= (fdr or 0))
    np.minimum.at(claim, group[significant], scores["p"][significant] - 1)
    featured = np.zeros(len(group), bool)
    featured[np.concatenate([*_featured(scores).values()])] = True
    claim[group[featured]] = -2
    return np.lexsort((group, claim[group], ~featured))


def _within_limits(order: np.ndarray, scores: Table) -> np.ndarray:
    return order[np.cumsum(scores["size"][order]) <= _MOST_POINTS][:_MOST_CURVES]


# The page. All text is escaped here.

# The page may load nothing and send nothing, whatever its scripts should try.
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
)


def _page(title: str, parts: Iterable[str], data: Mapping[str, Any] | None = None) -> str:
    style, script = (
        files("jaxfit.plot").joinpath(f"report.{kind}").read_text("utf-8") for kind in ("css", "js")
    )
    scripts = ""
    if data:
        text = json.dumps(data, allow_nan=False, separators=(",", ":")).replace("<", r"\u003c")
        scripts = (
            f'<script id="data" type="application/json">{text}</script>\n'
            f"<script>{require('plotly.offline', 'plot').get_plotlyjs()}</script>\n"
            f"<script>{script}</script>\n"
        )
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title>\n<style>{style}</style>\n</head>\n"
        f'<body aria-busy="{str(bool(data)).lower()}">\n'
        f"<h1>{escape(title)}</h1>\n{''.join(parts)}{scripts}</body>\n</html>\n"
    )


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>\n" * bool(text)


def _explorer(scope: str, key: str) -> str:
    return f"""<h2>Curves</h2>
{_paragraph(scope)}<noscript><p>The table and the pictures need JavaScript.</p></noscript>
<div id="explorer" tabindex="-1">
<div class="panes">
<div><div class="tools">
<label>y <select id="y"></select></label> <label><input id="log-y" type="checkbox">log</label>
<label>x <select id="x"></select></label> <label><input id="log-x" type="checkbox">log</label>
</div><div id="scatter"></div></div>
<div><div class="tools"><strong id="title"></strong>
<select id="with" aria-label="Show the curve"><option value="alone">alone</option></select>
<label><input id="common" type="checkbox">Common y axis</label>
</div><div id="curve"></div><div id="facts"></div></div>
</div>
<div class="tools"><input id="search" type="search" placeholder="Search" aria-label="Search">
<button id="overlay" title="The first {_MOST_OVERLAID} that match">Overlay the matches</button>
<button id="clear">Untick all</button>
<span class="hint">Click a point or a row to open its curve, and tick rows to overlay them.
Drag a box over points to list them.</span></div>
<div id="table"></div>
<p class="hint">{escape(key)}</p>
</div>
"""


def _plates(plates: pa.Table) -> tuple[dict[str, Any], str]:
    """The data and the section. If there are too many plates, the worst are kept."""
    z = plates["z_prime"].cast("float64").to_numpy()
    known, count = z[~np.isnan(z)], len(plates)
    text = "No plate has a Z′, which needs two controls and two blanks."
    if len(known):
        text = (
            f"The median Z′ of {len(known):,} plate{'s' * (len(known) != 1)} is "
            f"{np.median(known):.2f}. It is below 0.5 for {(known < 0.5).sum():,}, and below 0, "
            f"where controls and blanks overlap, for {(known < 0).sum():,}."
        )
        text += f" Another {count - len(known):,} have none." * (len(known) < count)
    if count > _MOST_CURVES:
        text += f" These are the worst {_MOST_CURVES:,}."
        plates = plates.take(np.sort(np.argsort(z)[:_MOST_CURVES]))
    keys = [name for name in plates.column_names if name not in _MEASURES]
    columns = [explorer.column_data(n, plates[n], n in keys) for n in (*keys, *_MEASURES)]
    panes = '<div class="panes"><div id="z-prime"></div><div id="plates"></div></div>\n'
    return {"columns": columns}, f"<h2>Plates</h2>\n{_paragraph(text)}{panes}"


def _section(heading: str, text: str, cards: list[str]) -> str:
    """A grid of cards under a heading, or nothing if there are none."""
    grid = f'<div class="grid">\n{"".join(cards)}</div>\n'
    return f"<h2>{escape(heading)}</h2>\n{_paragraph(text)}{grid}" if cards else ""


def _card(picture: str, name: str, remark: str, details: Iterable[str]) -> str:
    """A place for the script to draw in, with its caption as text to be searched and copied."""
    listed = " ".join(f"<span>{escape(detail)}</span>" for detail in details)
    return (
        f"<figure><figcaption><b>{escape(name)}</b><br>{escape(remark)}</figcaption>\n"
        f'<div class="small" {picture}></div>\n{listed}</figure>\n'
    )


def _counts(counts: Mapping[str, int], meanings: Mapping[str, str]) -> str:
    rows = []
    for name, count in counts.items():
        share = count / sum(counts.values())
        rows.append(
            f'<tr><td>{name}</td><td class="number">{count:,}</td>'
            f'<td class="number">{share:.1%}</td>'
            f'<td class="bar"><div style="width:{share:.1%};background:{_KINDS[name]}"></div></td>'
            f"<td>{escape(meanings[name])}</td></tr>\n"
        )
    return f'<table class="counts">\n{"".join(rows)}</table>\n'
