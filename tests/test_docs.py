"""The Python in the README and the manual runs, and their links lead somewhere."""

import re
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
PAGES = {str(p.relative_to(ROOT)): p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text(encoding="utf-8")


def python_of(page):
    """The page's Python blocks, each padded so that a traceback gives the page's line numbers."""
    text = read(page)
    blocks = (block for block in FENCE.finditer(text) if block[1] == "python")
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in blocks]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")
@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if python_of(page)])
def test_the_code_runs_and_its_assertions_hold(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    variables = {"__name__": "__main__"}
    for block in python_of(PAGES[name]):
        exec(compile(block, PAGES[name], "exec"), variables)
    pyplot.close("all")


@pytest.mark.parametrize("name", PAGES)
def test_relative_links_resolve(name):
    page = PAGES[name]
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", FENCE.sub("", read(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link
