"""Only the backend knows of jaxprs and XLA, and even it keeps to JAX's public modules."""

import ast
from pathlib import Path

import jaxfit

PACKAGE = Path(jaxfit.__file__).parent
BACKENDS_OWN = {
    *("jaxpr", "jaxprs", "eqns", "make_jaxpr", "eval_jaxpr", "jax.extend"),
    *("optimization_barrier", "xla_metadata", "compiler_options"),
}
NOBODYS = {"_src", "jaxlib", "clear_caches"}


def names_in(path):
    """The names, attributes, keywords and imports in a file's code."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        dotted = [getattr(node, field, None) for field in ("id", "attr", "arg", "module", "name")]
        for name in (each for each in dotted if isinstance(each, str)):
            parts = name.split(".")
            found |= {*parts, ".".join(parts[:2])}
    return found


def test_jaxprs_and_xla_stay_in_the_backend():
    used = {path.relative_to(PACKAGE): names_in(path) for path in PACKAGE.rglob("*.py")}
    assert {"jaxpr", "jax.extend"} <= used[Path("_backend/jaxprs.py")]
    for path, names in used.items():
        barred = NOBODYS if path.parts[0] == "_backend" else NOBODYS | BACKENDS_OWN
        assert not names & barred, path
