"""Writes reference.md from the docstrings: ``make reference``."""

import re
from pathlib import Path

import griffe

import jaxfit
from jaxfit.options import Options

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "reference.md"
BESIDES = (  # what is public, though not at the top of the package
    "catalog.fit_to_file",
    "models.lookup",
    "models.template",
    "mixture.Posterior",
    "api.solve.Solved",
    "inference.diagnostics.Diagnostics",
    "inference.compare.Comparison",
    "inference.inverse.Inverse",
    "api.periodogram.Periodogram",
    "plot.report.Report",
)
WIDTH = 100


def public():
    """The public functions, then the classes."""
    package = griffe.load("jaxfit", search_paths=[ROOT], docstring_parser="numpy")
    names = [*(name for name in jaxfit.__all__ if name != "models"), *BESIDES]
    found = [package[name] for name in names]
    found = [each.final_target if each.is_alias else each for each in found]
    return sorted(found, key=lambda each: (each.is_class, each.name.lower()))


def members(cls):
    every = {**cls.inherited_members, **cls.members}.values()
    return [each for each in every if not each.name.startswith("_")]


def arguments(function):
    return [each for each in function.parameters if each.name not in ("self", "cls")]


def signature(name, function):
    kinds, parts = griffe.ParameterKind, []
    for each in arguments(function):
        star = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        if each.kind is kinds.keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        text = f"{star}{each.name}" + (f": {each.annotation}" if each.annotation else "")
        default = re.sub(
            r"Options\.(\w+)", lambda m: repr(getattr(Options, m[1])), str(each.default)
        )
        parts.append(text + (f" = {default}" if each.default and not star else ""))
    returns = f" -> {function.returns}" if function.returns and function.name != "__init__" else ""
    line = f"{name}({', '.join(parts)}){returns}"
    if len(line) > WIDTH:
        line = f"{name}(\n" + "".join(f"    {part},\n" for part in parts) + f"){returns}"
    return f"```py\n{line}\n```"


def described(item):
    """``{names: (shape, text)}`` for the entries of a docstring's Parameters section."""
    section = re.search(r"^Parameters\n-+\n(.*?)(\n\n\w+\n-+\n|\Z)", _text(item), re.M | re.S)
    entries = re.findall(r"^(\S.*)\n((?:    .*\n?)+)", section[1] if section else "", re.M)
    heads = ((*head.partition(" : ")[::2], text) for head, text in entries)
    return {names: (shape, text) for names, shape, text in heads}


def _text(item):
    return item.docstring.value if item.docstring else ""


def _cell(text):
    return " ".join(text.split()).replace("|", r"\|")


def body(item):
    first, *sections = re.split(r"^(\w+)\n-+\n", _text(item), flags=re.M)
    blocks = [first.strip()]
    for title, text in zip(sections[::2], sections[1::2], strict=True):
        if title == "Parameters":
            rows = ["| Argument | Meaning |", "|---|---|"]
            for names, (shape, meaning) in described(item).items():
                listed = ", ".join(f"`{name}`" for name in names.split(", "))
                rows.append(f"| {listed} | {f'*{_cell(shape)}.* ' * bool(shape)}{_cell(meaning)} |")
            blocks.append("\n".join(rows))
        elif title == "Examples":
            blocks.append(f"```pycon\n{text.strip()}\n```")
        else:
            kind, _, meaning = text.strip().partition("\n")
            blocks.append(f"**{title}** `{kind}`. {_cell(meaning)}".strip())
    return blocks


def entry(item):
    blocks = [f"## {item.name}"]
    if item.is_function:
        return [*blocks, signature(item.name, item), *body(item)]
    if described(item):
        blocks.append(signature(item.name, item["__init__"]))
    blocks += body(item)
    fields = [f"| `{m.name}` | {_cell(_text(m))} |" for m in members(item) if m.is_attribute]
    blocks += ["\n".join(["| Member | Meaning |", "|---|---|", *fields])] * bool(fields)
    for method in (member for member in members(item) if member.is_function):
        blocks += [f"### {item.name}.{method.name}", signature(method.name, method), *body(method)]
    return blocks


def page():
    items = public()
    contents = ", ".join(f"[`{item.name}`](#{item.name.lower()})" for item in items)
    opening = (
        "`make reference` writes this page from the docstrings. The built-in models are in "
        "[Models](models.md)."
    )
    blocks = ["# Reference", opening, contents, *(block for item in items for block in entry(item))]
    return "\n\n".join(blocks).replace("```", "\0").replace("``", "`").replace("\0", "```") + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
