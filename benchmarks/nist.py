"""NIST's Statistical Reference Datasets, read from their own files."""

import re
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

FUNCTIONS = {name: getattr(jnp, name) for name in ("exp", "sin", "cos", "arctan", "pi")}


class Problem(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    values: np.ndarray
    errors: np.ndarray
    model: object = None
    starts: np.ndarray = None
    cost: float = None


def nonlinear(path):
    text = path.read_text()
    table = np.array([line.split() for line in re.findall(r"^ +b\d+ = +(.*)", text, re.M)], float)
    formula = re.search(r"^ +(?:y|log\[y\]) += (.*?)\+ +e\s", text, re.M | re.S)[1]
    formula = " ".join(formula.split()).replace("[", "(").replace("]", ")")
    formula = formula.replace("x1", "x[0]").replace("x2", "x[1]")
    names = ", ".join(f"b{i + 1}" for i in range(len(table)))
    y, *x = _columns(text)
    return Problem(
        x=x[0] if len(x) == 1 else tuple(x),
        y=np.log(y) if "log[y]" in text else y,
        values=table[:, 2],
        errors=table[:, 3],
        model=eval(f"lambda x, {names}: {formula}", FUNCTIONS),
        starts=table[:, :2].T,
        cost=float(re.search(r"Residual Sum of Squares: +(\S+)", text)[1]),
    )


def linear(path):
    """Here x is the design matrix."""
    text = path.read_text()
    table = np.array(re.findall(r"^ +B(\d+) +(\S+) +(\S+)\s*$", text, re.M), float)
    y, *x = _columns(text)
    design = x[0][:, None] ** table[:, 0] if len(x) == 1 else np.column_stack([y**0, *x])
    return Problem(design, y, table[:, 1], table[:, 2])


def reaches(cost, problem):
    """Whether a cost is the certified one, to six digits or to the rounding error of y."""
    rounding = np.finfo(float).eps * np.sqrt(problem.cost * (problem.y**2).sum())
    return cost <= problem.cost * (1 + 1e-6) + 10 * rounding


def digits(found, certified):
    """How many digits agree, in the value that agrees least."""
    error = np.abs(np.asarray(found) - certified) / np.where(certified == 0, 1, np.abs(certified))
    return -np.log10(np.maximum(np.nan_to_num(error, nan=1), 1e-16).max(-1))


def _columns(text):
    return np.loadtxt(text.rpartition("Data:")[2].splitlines()[1:], unpack=True)
