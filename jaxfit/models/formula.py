"""Formulas, such as ``"bmax * x / (kd + x)"``, as models. They are parsed and never run as Python.

The text is cut into tokens. Python's parser is shown only their pattern, ``n * n / ( n + n )``, and
gives the order of operations. Its tree becomes a list of steps in postfix order, each a number, a
name or one of the operations below, which ``Expression`` evaluates on a stack.
"""

import ast
import math
import operator
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache, reduce
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special

from jaxfit.models.base import MOST_PARAMETERS, Model

MOST_CHARACTERS = 10_000
_MOST_MULTIPLIED = 64  # a whole power up to this is taken by multiplying
_SHOWN = 60  # characters on each side of a mistake


def _number(test: Callable) -> Callable:
    """A test whose answer is 1 or 0, so that it can be negated and subtracted."""
    return lambda *args: jnp.where(test(*args), 1.0, 0.0)


def _power(base: Any, exponent: Any) -> Array:
    if isinstance(exponent, float) and exponent.is_integer() and abs(exponent) <= _MOST_MULTIPLIED:
        return jnp.asarray(base) ** int(exponent)
    return jnp.power(base, exponent)


def _log(value: Any, base: Any = None) -> Array:
    return jnp.log(value) if base is None else jnp.log(value) / jnp.log(base)


def _of_one(library: Any, names: str) -> dict[str, tuple[Callable, int, float]]:
    return {name: (getattr(library, name), 1, 1) for name in names.split()}


# Each function, with the least and the most arguments that it takes.
FUNCTIONS: dict[str, tuple[Callable, int, float]] = {
    **_of_one(jnp, "exp exp2 expm1 log2 log10 log1p sqrt cbrt square abs sign floor ceil round"),
    **_of_one(jnp, "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh radians degrees"),
    **_of_one(special, "erf erfc gamma gammaln logit"),
    "sigmoid": (jax.nn.sigmoid, 1, 1),
    "softplus": (jax.nn.softplus, 1, 1),
    "ln": (jnp.log, 1, 1),
    "log": (_log, 1, 2),
    "pow": (_power, 2, 2),
    "mod": (jnp.mod, 2, 2),
    "atan2": (jnp.atan2, 2, 2),
    "hypot": (jnp.hypot, 2, 2),
    "heaviside": (lambda value, at_zero=0.5: jnp.heaviside(value, at_zero), 1, 2),
    "min": (lambda *values: reduce(jnp.minimum, values), 2, math.inf),
    "max": (lambda *values: reduce(jnp.maximum, values), 2, math.inf),
    "clip": (jnp.clip, 3, 3),
    "where": (lambda test, a, b: jnp.where(test != 0, a, b), 3, 3),
}
_SYNONYMS = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{"minimum": "min", "maximum": "max", "power": "pow", "fabs": "abs", "absolute": "abs"},
    **{"expit": "sigmoid", "lgamma": "gammaln", "deg2rad": "radians", "rad2deg": "degrees"},
    "ifelse": "where",
}
# Operators, by the names that `ast` gives them.
_ARITHMETIC: dict[str, Callable] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Div": operator.truediv,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "Pow": operator.pow,
    "USub": operator.neg,
    "UAdd": operator.pos,
}
_OPERATIONS: dict[str, Callable] = {
    **{name: entry[0] for name, entry in FUNCTIONS.items()},
    **_ARITHMETIC,
    "Pow": _power,
    "Lt": _number(jnp.less),
    "LtE": _number(jnp.less_equal),
    "Gt": _number(jnp.greater),
    "GtE": _number(jnp.greater_equal),
    "Eq": _number(jnp.equal),
    "NotEq": _number(jnp.not_equal),
    "Not": _number(jnp.logical_not),
    "And": _number(lambda *tests: reduce(jnp.logical_and, tests)),
    "Or": _number(lambda *tests: reduce(jnp.logical_or, tests)),
}


class Operation(NamedTuple):
    """A step that replaces the last ``arguments`` values on the stack by a function of them."""

    name: str
    arguments: int


class Match(NamedTuple):
    """A step that tests whether a predictor that is text has one of these values."""

    name: str
    labels: tuple[str, ...]

    def test(self, predictor: Any) -> Array:
        if isinstance(predictor, Array):
            raise TypeError(f"The formula compares {self.name} with text, but it holds numbers.")
        return _OPERATIONS["Or"](*(predictor == label for label in self.labels))


@dataclass(frozen=True)
class Expression:
    """Arithmetic on named values. Its steps are in postfix order: 2 * a is ``2.0, "a", Mult``."""

    steps: tuple[float | str | Operation | Match, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(step for step in self.steps if isinstance(step, str)))

    def __call__(self, values: Mapping[str, Any]) -> Any:
        stack: list[Any] = []
        for step in self.steps:
            if isinstance(step, Operation):
                stack[-step.arguments :] = [_OPERATIONS[step.name](*stack[-step.arguments :])]
            elif isinstance(step, Match):
                stack.append(step.test(values[step.name]))
            else:
                stack.append(values[step] if isinstance(step, str) else step)
        return stack.pop()


@dataclass(frozen=True)
class Formula:
    """An expression as a function of ``(x, *parameters)``."""

    expression: Expression
    predictors: tuple[tuple[str, int], ...]  # each name for a predictor, and which one it is
    parameters: tuple[str, ...]

    def __call__(self, x: Any, *params: Array) -> Array:
        columns = x if isinstance(x, tuple) else (x,)
        count = len({column for _, column in self.predictors})
        if count != len(columns):
            raise ValueError(
                f"x holds {len(columns)} predictor(s), but the formula has {count}: "
                f"{', '.join(name for name, _ in self.predictors)}. For a tuple of arrays, call "
                'them x1, x2, ..., or name them, as in "f(x, y) = a * x + b * y".'
            )
        values = {name: columns[column] for name, column in self.predictors}
        return self.expression(values | dict(zip(self.parameters, params, strict=True)))


@lru_cache(maxsize=256)
def formula_model(text: str, predictors: tuple[str, ...] = ()) -> Model:
    """The model that a formula describes.

    ``predictors`` are the names of a table's x columns. A left side such as ``f(t) =`` names them
    too. ``x`` serves for a single one, and ``x1, x2, ...`` or ``x[0], x[1], ...`` for several. Any
    other name is a parameter.
    """
    parser = Parser(text, reserved=predictors)
    declared = parser.take_left_side()
    given = predictors if {*declared} <= {*predictors} else declared  # columns keep their order
    expression, names = parser.expression(), parser.names()
    columns = _find_predictors(names, given)
    parameters = tuple(name for name in names if name not in columns)
    compared = {step.name for step in expression.steps if isinstance(step, Match)}
    for name in parameters:
        if name == "x" or name in compared or not name.isidentifier():
            known = ", ".join(given) or "x"
            raise parser.mistake(names[name], f"this is not one of the predictors ({known}).")
    for column, name in enumerate(given or "x"):
        if column not in columns.values():
            raise _unused_predictor(parser, name, parameters)
    if not parameters:
        raise ValueError(f"The formula {text!r} has no parameters to fit.")
    if len(parameters) > MOST_PARAMETERS:
        raise ValueError(
            f"The formula has {len(parameters)} parameters, over the limit of {MOST_PARAMETERS}."
        )
    function = Formula(expression, tuple(columns.items()), parameters)
    return Model(function, " ".join(text.split()), parameters)


def _find_predictors(names: Collection[str], given: Sequence[str]) -> dict[str, int]:
    """Those of the names that are predictors, and the place of each in x."""
    columns = {name: given.index(name) for name in names if name in given}
    if "x" in names and len(given) < 2:
        return columns | {"x": 0}
    for spelling in (lambda k: f"x[{k}]"), (lambda k: f"x{k + 1}"):
        if not columns:
            while spelling(len(columns)) in names:
                columns[spelling(len(columns))] = len(columns)
    # As in a table, a column may be named in another case, or without the nest that it lies in.
    for column, name in enumerate(given):
        spellings = name.strip().lower(), name.rpartition(".")[2].strip().lower()
        alike = [each for each in names if each.lower() in spellings and each not in columns]
        if column not in columns.values() and len(alike) == 1:
            columns[alike[0]] = column
    return columns


def _unused_predictor(parser: "Parser", name: str, parameters: Sequence[str]) -> ValueError:
    """Such a formula has most likely taken its predictor for a parameter."""
    lowered = {each.lower(): each for each in parameters}
    close = get_close_matches(name.lower(), lowered, 1)
    usual = [each for each in parameters if each.lower() in ("t", "time", "dose", "conc")]
    spelt = name if name.isidentifier() else f"`{name}`"
    problem = f"the predictor {spelt} does not appear, and every other name is a parameter."
    for suspect in [*map(lowered.__getitem__, close), *usual]:
        advice = f"If {suspect} is the predictor, write {spelt} for it"
        advice += f', or begin with "f({suspect}) =".' if name == "x" else "."
        return parser.mistake(parser.names()[suspect], f"{problem} {advice}")
    return ValueError(f"In the formula {parser.text!r}, {problem}")


class Token(NamedTuple):
    """A number, a name or an operator, and where it stands in the text."""

    pattern: str  # what Python's parser is shown: "0", "n", "''" or the operator
    value: Any  # the number, the name or the quoted text
    start: int
    end: int


_RAISED = "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"
_TOKEN = re.compile(
    rf"""
    (?P<number> (?:[0-9]+\.?[0-9]* | \.[0-9]+) (?:[eE][-+−]?[0-9]+)? )
    | (?P<raised> ⁻?[{_RAISED[1:]}]+ )
    | (?:(?:np|jnp|numpy|jax|math|scipy|special)\.)+ (?P<library> [^\W{_RAISED}]+ )
    | (?P<name> x\[[0-9]+\] | [^\W{_RAISED}]+ (?:\.[^\W0-9{_RAISED}]+[0-9]*)* )
    | (?P<label> '[^']*' | "[^"]*" )
    | `(?P<quoted> [^`]+ )`
    | (?P<symbol> \*\* | // | [<>=!]= | && | \|\| | \S )
    """,
    re.VERBOSE,
)
_OPERATORS = {
    **{each: each for each in ("+", "-", "*", "/", "//", "%", "**", "(", ")", ",", "=")},
    **{each: each for each in ("<", "<=", ">", ">=", "==", "!=")},
    **{each: each for each in ("and", "or", "not", "if", "else")},
    **{"^": "**", "~": "=", "≤": "<=", "≥": ">=", "≠": "!=", "÷": "/"},
    **{"&": "and", "&&": "and", "|": "or", "||": "or"},  # so they bind less tightly than < does
    **dict.fromkeys("−–‐‑", "-"),
    **dict.fromkeys("×·⋅∗", "*"),
}
_ADVICE = {
    **dict.fromkeys("[]{}", "Use round brackets."),
    **dict.fromkeys("'\"`", "The quote is never closed."),
    **dict.fromkeys("?:", "For a choice, write where(test, a, b)."),
    "√": "Write sqrt(...).",
    "!": "For a factorial, write gamma(n + 1).",
    ".": "A name may have letters, digits and underscores.",
}


class Parser:
    """Reads one formula. ``reserved`` names are variables, even if they are ``e`` or ``pi``."""

    def __init__(self, text: str, reserved: Collection[str] = ()) -> None:
        if len(text) > MOST_CHARACTERS:
            raise ValueError(
                f"The formula has {len(text):,} characters, over the limit of {MOST_CHARACTERS:,}."
            )
        self.text, self.reserved = text, reserved
        self.tokens = [token for match in _TOKEN.finditer(text) for token in self._read(match)]

    def mistake(self, token: Token, problem: str) -> ValueError:
        """The error for a problem, with carets under its place."""
        first, last = max(token.start - _SHOWN, 0), token.start + _SHOWN
        before = "..." * (first > 0) + self.text[first : token.start]
        after = self.text[token.start : last] + "..." * (last < len(self.text))
        line, carets = re.sub(r"\s", " ", before + after), "^" * (token.end - token.start)
        return ValueError(
            f"In the formula, {problem}\n    {line}\n    {' ' * len(before)}{carets[:_SHOWN]}"
        )

    def names(self) -> dict[str, Token]:
        """The names that are not called, each where it first appears."""
        found: dict[str, Token] = {}
        for token, following in pairwise([*self.tokens, self._end]):
            if token.pattern == "n" and following.pattern != "(":
                found.setdefault(token.value, token)
        return found

    def take_left_side(self) -> tuple[str, ...]:
        """Remove a leading ``y =`` or ``f(t) =``, and give the predictors that it names."""
        patterns = [token.pattern for token in self.tokens]
        if "=" not in patterns:
            return ()
        place = patterns.index("=")
        left, shape = self.tokens[:place], "".join(patterns[:place])
        if shape.count("(") > shape.count(")"):
            return ()  # it is a slip for ==
        named = re.fullmatch(r"n(\(n(,n)*\))?", shape)
        if not named or (named[1] and _function_name(left[0].value) in FUNCTIONS):
            raise self.mistake(
                self.tokens[place],
                "only a name, as in y = or f(t) =, may stand left of this. Solve the equation for "
                "y, or transform the data.",
            )
        del self.tokens[: place + 1]
        if left[0].value in (names := self.names()) and left[0].value not in self.reserved:
            raise self.mistake(names[left[0].value], "this stands on both sides of the equation.")
        return tuple(token.value for token in left[2::2])

    def expression(self) -> Expression:
        """The tokens as steps. The tree is walked with a list, as it may be deep."""
        self._check_sequence()
        self._starts = [0, *accumulate(len(token.pattern) + 1 for token in self.tokens)]
        steps: list[Any] = []
        pending: list[Any] = [self._tree()]
        while pending:
            item = pending.pop()
            if isinstance(item, ast.expr):
                pending += self._expand(item)[::-1]
                self._last = item
            elif isinstance(item, Operation):
                self._apply(item, steps)
            else:
                steps.append(item)
            if len(steps) + len(pending) > MOST_CHARACTERS:
                raise ValueError("The formula is too long, or is nested too deeply.")
        return Expression(tuple(steps))

    @property
    def _end(self) -> Token:
        return Token("", None, len(self.text.rstrip()), len(self.text.rstrip()) + 1)

    def _read(self, match: re.Match) -> list[Token]:
        kind, span = match.lastgroup or "", match.span()
        word = match[kind]
        if kind in ("number", "raised"):
            number = Token("0", float(unicodedata.normalize("NFKC", word).replace("−", "-")), *span)
            if math.isinf(number.value):
                raise self.mistake(number, "this number is too large.")
            return [Token("**", None, *span)] * (kind == "raised") + [number]
        if kind == "label":
            return [Token("''", word[1:-1], *span)]
        if word == "in" and re.match(r"\s*\(\s*['\"]", self.text[span[1] :]):
            return [Token("in", None, *span)]
        if kind == "quoted" or (kind == "name" and word in self.reserved):
            return [Token("n", word, *span)]
        if word in _OPERATORS:
            return [Token(_OPERATORS[word], None, *span)]
        if kind == "symbol":
            problem = f"{word!r} has no meaning. {_ADVICE.get(word, '')}".strip()
            raise self.mistake(Token("", None, *span), problem)
        if word in ("pi", "π") or (kind, word) == ("library", "e"):
            return [Token("0", math.e if word == "e" else math.pi, *span)]
        if kind == "library" and not self.text[span[1] :].lstrip().startswith("("):
            raise self.mistake(Token("", None, *span), "the only constants are pi and numbers.")
        plain = word if word.isidentifier() else unicodedata.normalize("NFKC", word)  # k₁ is k1
        return [Token("n", plain, *span)]

    def _check_sequence(self) -> None:
        """Find the usual slips, for which Python's parser has no advice or the wrong advice."""
        if not self.tokens:
            raise ValueError("The formula is empty.")
        opened = []
        for before, token in pairwise([Token("", None, 0, 0), *self.tokens, self._end]):
            ended = before.pattern in ("0", "n", "''", ")")
            begins = token.pattern in ("0", "n", "''", "(")
            if token.pattern == "=":
                raise self.mistake(token, "a test of equality is written ==.")
            if ended and begins and (before.pattern, token.pattern) != ("n", "("):
                left, right = (self.text[each.start : each.end] for each in (before, token))
                if before.value in FUNCTIONS:
                    raise self.mistake(token, f"brackets are missing. Write {left}({right}).")
                raise self.mistake(token, f"an operator is missing. Write {left} * {right}.")
            if not ended and not begins and token.pattern not in ("+", "-", "not", "in"):
                advice = " For an absolute value, write abs(...)." * (token.pattern == "or")
                raise self.mistake(token, f"a number, a name or a bracket is missing here.{advice}")
            if token.pattern == "(":
                opened.append(token)
            elif token.pattern == ")" and not (opened and opened.pop()):
                raise self.mistake(token, "this bracket was never opened.")
        if opened:
            raise self.mistake(opened[-1], "this bracket is never closed.")

    def _tree(self) -> ast.expr:
        try:
            return ast.parse(" ".join(token.pattern for token in self.tokens), mode="eval").body
        except SyntaxError as error:
            if "too many" not in error.msg:
                token = self._token((error.offset or 1) - 1)
                advice = "Check the operators and brackets near it."
                raise self.mistake(token, f"this cannot be read. {advice}") from None
        except RecursionError, MemoryError:  # how the parser says that its stack is full
            pass
        raise ValueError("The formula is too long, or is nested too deeply.")

    def _token(self, offset: int) -> Token:
        """The token at this place in the pattern."""
        index = bisect_right(self._starts, offset) - 1
        return self.tokens[index] if index < len(self.tokens) else self._end

    def _expand(self, node: Any) -> list[Any]:
        """A node's steps in order, with its children still to be expanded."""
        match node:
            case ast.Compare(ast.Name() as name, [test], [labels]) if _is_text(test, labels):
                texts = [self._token(each.col_offset) for each in getattr(labels, "elts", [labels])]
                match = Match(self._token(name.col_offset).value, tuple(t.value for t in texts))
                return [match] + [Operation("Not", 1)] * isinstance(test, ast.NotEq | ast.NotIn)
            case ast.Compare(labels, [ast.Eq() | ast.NotEq() as test], [ast.Name() as name]) if (
                _is_text(test, labels)
            ):
                return [ast.copy_location(ast.Compare(name, [test], [labels]), node)]
            case ast.Constant(str()):
                raise self.mistake(
                    self._token(node.col_offset),
                    'text can only be compared with a predictor, as in band == "g". A column '
                    "whose name has spaces goes in backquotes: `Dose (nM)`.",
                )
            case ast.Constant() | ast.Name():
                return [self._token(node.col_offset).value]
            case ast.BinOp(left, op, right):
                if isinstance(op, ast.Pow):
                    self._check_base(left, right)
                return [left, right, Operation(type(op).__name__, 2)]
            case ast.UnaryOp(op, operand):
                return [operand, Operation(type(op).__name__, 1)]
            case ast.BoolOp(op, tests):
                return [*tests, Operation(type(op).__name__, len(tests))]
            case ast.IfExp(test, body, otherwise):
                return [test, body, otherwise, Operation("where", 3)]
            case ast.Compare(left, ops, rest):
                steps: list[Any] = []  # a < x < b is (a < x) and (x < b)
                for pair, each in zip(pairwise([left, *rest]), ops, strict=True):
                    steps += [*pair, Operation(type(each).__name__, 2)]
                return steps + [Operation("And", len(ops))] * (len(ops) > 1)
            case ast.Call(function, arguments):
                called = self._function(self._token(function.col_offset), len(arguments))
                return [*arguments, Operation(called, len(arguments))]
            case ast.Tuple(values):
                after = (
                    self._token(k) for k in self._starts if k >= (values[0].end_col_offset or 0)
                )
                raise self.mistake(
                    next(token for token in after if token.pattern == ","),
                    "a comma may only part a function's arguments. Write decimals with a point.",
                )
        raise self.mistake(self._token(node.col_offset), "this cannot be read.")

    def _function(self, token: Token, count: int) -> str:
        name = _function_name(token.value)
        if name not in FUNCTIONS:
            close = get_close_matches(name, FUNCTIONS, 1, cutoff=0.65)
            advice = f"Did you mean {close[0]}? " if close else ""
            advice += f"To multiply, write {token.value} * (...)."
            raise self.mistake(token, f"{token.value} is not a known function. {advice}")
        _, least, most = FUNCTIONS[name]
        if not least <= count <= most:
            takes = f"{least}" + {least: "", math.inf: " or more"}.get(most, f" or {most}")
            raise self.mistake(token, f"{token.value} takes {takes} argument(s), not {count}.")
        return name

    def _check_base(self, base: ast.expr, exponent: ast.expr) -> None:
        """In e^(-x), whoever meant Euler's number must not get a parameter instead."""
        if not isinstance(base, ast.Name) or isinstance(exponent, ast.Constant):
            return
        token = self._token(base.col_offset)
        if token.value in ("e", "exp") and token.value not in self.reserved:
            raise self.mistake(
                token,
                f"{token.value} would be a parameter to fit. For the exponential, write exp(...); "
                "for a parameter that is raised to a power, choose another name.",
            )

    def _apply(self, operation: Operation, steps: list[Any]) -> None:
        """Add an operation to the steps. Arithmetic on numbers alone is done now, in floats."""
        operands = steps[-operation.arguments :]
        if operation.name not in _ARITHMETIC or not all(isinstance(a, float) for a in operands):
            steps.append(operation)
            return
        with np.errstate(all="ignore"):
            value = float(_ARITHMETIC[operation.name](*map(np.float64, operands)))
        if not math.isfinite(value):
            raise self.mistake(self._token(self._last.col_offset), f"these numbers give {value}.")
        steps[-operation.arguments :] = [value]


def _is_text(test: ast.cmpop, labels: ast.expr) -> bool:
    """Whether a comparison is of the kind ``== "g"`` or ``in ("g", "r")``."""
    listed = isinstance(test, ast.In | ast.NotIn)
    items = labels.elts if listed and isinstance(labels, ast.Tuple) else [labels]
    texts = all(isinstance(item, ast.Constant) and item.value == "" for item in items)
    return texts and (listed or isinstance(test, ast.Eq | ast.NotEq))


def _function_name(name: str) -> str:
    return _SYNONYMS.get(name.lower(), name.lower())
