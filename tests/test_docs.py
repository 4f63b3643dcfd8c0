"""The Python in the README, the manual and the docstrings runs, and links lead somewhere."""

import doctest
import re
from importlib import import_module
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

from docs import reference

ROOT = Path(__file__).parents[1]
PAGES = {str(p.relative_to(ROOT)): p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MODULES = [path for path in sorted(ROOT.glob("jaxfit/**/*.py")) if b">>>" in path.read_bytes()]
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
@pytest.mark.slow
def test_the_code_runs_and_its_assertions_hold(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    variables = {"__name__": "__main__"}
    for block in python_of(PAGES[name]):
        exec(compile(block, PAGES[name], "exec"), variables)
    pyplot.close("all")


@pytest.mark.parametrize("path", MODULES, ids=lambda path: path.stem)
def test_a_docstring_prints_what_it_shows(path):
    module = import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    failed, attempted = doctest.testmod(module)
    assert attempted
    assert not failed


@pytest.mark.parametrize("name", PAGES)
def test_relative_links_resolve(name):
    page = PAGES[name]
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", FENCE.sub("", read(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_reference_is_that_of_the_docstrings():
    assert read(reference.PAGE) == reference.page(), "run: make reference"


def test_every_public_keyword_and_member_is_typed_and_described():
    items = reference.public()
    items += [member for item in items if item.is_class for member in reference.members(item)]
    assert not [item.path for item in items if not item.docstring]
    for function in (item for item in items if item.is_function):
        listed = {name for names in reference.described(function) for name in names.split(", ")}
        arguments = reference.arguments(function)
        assert {name.strip("*") for name in listed} == {a.name for a in arguments}, function.path
        assert all(argument.annotation for argument in arguments), function.path
        assert "options" not in {argument.name for argument in arguments}, function.path
