"""The pieces of a self-contained HTML page. All text is escaped here."""

from base64 import b64encode
from collections.abc import Iterable, Mapping
from html import escape
from io import BytesIO
from typing import Any

from jaxfit.plot.style import DOUBTFUL, FIT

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
figure { margin: 0; break-inside: avoid; }
figure { font-size: .85em; color: #555; overflow-wrap: anywhere; }
figure img { display: block; width: 100%; }
figcaption b { color: #222; white-space: pre-wrap; }
figure span { display: inline-block; margin-right: 1em; }
@media (max-width: 700px) {
  table { width: 100%; }
  tr { display: grid; grid-template-columns: 8.5em 6em 4.5em 1fr; align-items: center; }
  td { padding-right: .5em; }
  td.bar { width: auto; }
  td:last-child { grid-column: 1 / -1; color: #555; font-size: .85em; padding-bottom: .6em; }
}
"""


def page(title: str, parts: Iterable[str]) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title>\n<style>{_CSS}</style>\n</head>\n<body>\n"
        f"<h1>{escape(title)}</h1>\n{''.join(parts)}</body>\n</html>\n"
    )


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>\n"


def section(heading: str, text: str, cards: list[str]) -> str:
    """A grid of cards under a heading, or nothing if there are none."""
    grid = f'<div class="grid">\n{"".join(cards)}</div>\n'
    return f"<h2>{escape(heading)}</h2>\n{paragraph(text)}{grid}" if cards else ""


def card(figure: Any, name: str, remark: str, details: Iterable[str] = ()) -> str:
    """A Matplotlib figure, with its caption as text that can be searched and copied."""
    image = BytesIO()
    figure.savefig(image, format="png", dpi=160, metadata={"Software": None})
    source = f"data:image/png;base64,{b64encode(image.getvalue()).decode()}"
    listed = " ".join(f"<span>{escape(detail)}</span>" for detail in details)
    return (
        f"<figure><figcaption><b>{escape(name)}</b><br>{escape(remark)}</figcaption>\n"
        f'<img alt="{escape(name)}" src="{source}">\n{listed}</figure>\n'
    )


def status_table(counts: Mapping[str, int], meanings: Mapping[str, str]) -> str:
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
