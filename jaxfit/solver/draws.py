"""Random values of a model's parameters, at which its curve does something within the data.

The model's formula is read from the outside in. Each operation passes a ``Goal`` to its operands:
the argument of an exponential should change by about 1 along part of the curve, what is subtracted
from x should equal x at some point, what is added to 1 should be near 1 there. A goal that reaches
a parameter gives it a value. This is dimensional analysis with numbers in place of units, so it
holds for any units, through constants such as R or 273.15, and whether x is a dose, its logarithm
or a Julian date. A parameter that no goal reaches is drawn blindly, from the scales of x and y.

Arrays are ``(C,)``, with a value for each curve.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from itertools import count
from math import isqrt
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.expressions import Expression
from jaxfit._backend.routines import once
from jaxfit.parameters import Parameters
from jaxfit.solver.structure import DEEPEST, Structure, pieces

_GUARD = 1e-6  # a literal below this is added only to keep something from zero
_WIDEST = 3.0  # the longest distance over which an argument changes by 1, in ranges of x
_EXPONENTS = 0.25, 5.0
_FEWEST_CYCLES = 0.25  # of a wave, within the range of x
_NEGATIVE = 0.3  # the share of a scale's draws that are, where it may have either sign
_FROM_BOUNDS, _FROM_PRIOR = 0.3, 0.7  # the shares of draws that come from these, where given


def quasi_random(number: Array, dtype: Any) -> Iterator[Array]:
    """The coordinates of the Kronecker point frac(number·√p), for each prime p in turn.

    Any run of numbers covers each coordinate's 0..1 evenly. ``number`` is a uint32.
    """
    for prime in (p for p in count(2) if all(p % k for k in range(2, isqrt(p) + 1))):
        turns = number * np.uint32(isqrt(prime << 64) % 2**32)
        yield (lax.shift_right_logical(turns, np.uint32(9)).astype(dtype) + 0.5) / 2**23


class Landmarks(NamedTuple):
    """What a draw knows of a curve. Each x is a list with an entry for each predictor."""

    x: list[Array]  # (N, C)
    y: Array  # (N, C)
    ends: tuple[list[Array], list[Array]]  # the least x other than zero, and the greatest
    n_points: Array
    y_size: Array


class Limits(NamedTuple):
    """What is known of each parameter beforehand, as ``(all parameters, C)``."""

    given: Array  # its value, or NaN if it is to be drawn
    low: Array
    high: Array
    boxed: Array  # whether both bounds are the user's
    prior_mean: Array | None
    prior_weight: Array | None
    best: Array  # its value in the best fit so far, or NaN


class Aim(Enum):
    NONE = "anything will do"
    EQUAL = "it equals the value at the point"
    SIZE = "its size is about the value at the point"
    CHANGE = "it changes by about 1 along some part of the curve, and passes through the value"
    PHASE = "it turns through any number of cycles that the points can resolve"


class Goal(NamedTuple):
    """What is wanted of an expression."""

    aim: Aim = Aim.NONE
    value: Any = 1.0
    point: Array | None = None  # a row number
    rate: Any = 1.0  # what stands for 1 in a CHANGE or a PHASE
    crosses: bool | None = None  # whether it should pass through zero, if that is known
    signed: bool = True  # whether its sign makes any difference


@dataclass
class Draw:
    """One set of values for the nonlinear parameters. ``complete`` makes it."""

    parameters: Parameters
    structure: Structure
    pointwise: bool
    curve: Landmarks
    limits: Limits
    points: Array  # (K, C): random row numbers
    uniform: Iterator[Array]
    either_sign: Array  # if not, every scale is positive
    values: dict[int, Array] = field(default_factory=dict)
    scales: dict[int, bool] = field(default_factory=dict)  # drawn by size: and if the sign matters
    exponents: set[int] = field(default_factory=set)  # of x, so that zero is no barrier to them
    _places: set = field(default_factory=set)  # parameters and sums that put a zero among the data
    _points_used: Counter = field(default_factory=Counter)

    def complete(self, root: Expression) -> None:
        """Fill ``values``, for the model whose formula this is."""
        linear, nonlinear = self.structure[:2]
        self.values = {i: row for i, row in enumerate(self.limits.given) if i not in nonlinear}
        added = {*root.walk(lambda node: node.operation in ("add", "sub", "neg", "same"))}
        divisors = {node.operands[1] for node in root.walk() if node.operation == "div"}
        for term in pieces(root, linear):
            if term.depth > DEEPEST or not self._is_open(term):
                continue
            goal = Goal(crosses=False if term in divisors else None)
            if term in added or not term.predictors:  # it is in the units of y
                point = self._point(term)
                goal = Goal(Aim.EQUAL, _row(self.curve.y, point), point)
            self._visit(term, goal)
        self._draw_blindly(root)

    def _visit(self, node: Expression, goal: Goal) -> None:
        """Give values to all of the node's parameters that have none."""
        if self._is_open(node):
            getattr(self, f"_{node.operation}")(node, goal)
            self._draw_blindly(node)

    # Sums and products

    def _add(self, node: Expression, goal: Goal) -> None:
        """a ± b: the two are comparable, or cancel, at some point."""
        a, b = node.operands
        sign = 1 if node.operation == "add" else -1
        if any(_is_guard(each) for each in (a, b)):
            return self._visit(b if _is_guard(a) else a, goal)
        if not node.predictors and goal.aim is not Aim.NONE:
            return self._solve_sum(a, b, sign, goal)
        first, second = self._in_order(a, b)
        turns = goal.aim in (Aim.CHANGE, Aim.PHASE)
        if not self._is_open(a) or not self._is_open(b):
            first, second = (b, a) if self._is_open(a) else (a, b)
        stretched = self._is_open(first) and not self._is_offset(first)
        self._visit(first, goal)
        if turns and second.predictors:
            return self._visit(second, goal)
        if goal.aim is Aim.PHASE and stretched:
            return self._visit(second, Goal(Aim.EQUAL, np.pi * (2 * next(self.uniform) - 1)))
        if self._order(first):  # it has its zero already, so this is a width
            size = goal.value * self._spread() if stretched and not turns else self._reach(first)
            return self._visit(second, Goal(Aim.SIZE, size))
        if first.predictors and not second.predictors:
            return self._offset(node, first, second, sign, goal)
        if goal.aim is Aim.EQUAL and not first.predictors and self._has_gain(second):
            rest = goal.value - self._at(first) * (1 if first is a else sign)
            return self._visit(second, goal._replace(value=rest * (sign if first is a else 1)))
        point = self._point(first if first.predictors else second)
        value = self._at(first, point)
        if sign < 0 and second.predictors and goal.crosses is not False:
            self._places.add(node)
            return self._visit(second, Goal(Aim.EQUAL, value, point))
        share = self._spread()
        if sign < 0 and not node.predictors:  # as in 1 − f, which stays positive
            share = 1 + share**2 if second is a else 1 / (1 + share**2)
        return self._visit(second, Goal(Aim.SIZE, value * share, point, crosses=goal.crosses))

    _sub = _add

    def _offset(
        self, node: Expression, along: Expression, offset: Expression, sign: int, goal: Goal
    ) -> None:
        """g(x) ± offset: a place on the curve, a scale of g, or a pole beyond its ends."""
        here, low, high = self._range(along, self._point(along))
        turns = goal.aim in (Aim.CHANGE, Aim.PHASE)
        if sign > 0 and not (goal.crosses or turns):
            return self._visit(offset, Goal(Aim.SIZE, here * self._spread()))
        step = (high - low) * self._spread() ** 2 / self.curve.n_points
        side = next(self.uniform)
        place = here + jnp.where(side < 0.5, step, -step)
        if goal.crosses is False and not turns:
            gap = (high - low) * self._fraction()
            place = jnp.where(side < 0.45, low - gap, jnp.where(side > 0.55, high + gap, place))
        else:
            self._places |= {node, *offset.parameters - self.values.keys()}
        level = goal.value if goal.aim is Aim.CHANGE else 0
        if sign < 0:
            value = place + (level if offset is node.operands[0] else -level)
        else:
            value = level - place
        return self._visit(offset, Goal(Aim.EQUAL, value))

    def _solve_sum(self, a: Expression, b: Expression, sign: int, goal: Goal) -> None:
        """a ± b = value, where neither depends on x."""
        if self._is_open(a) and self._is_open(b):
            self._visit(a, goal)
            return self._visit(b, Goal(Aim.SIZE, self._at(a) * self._spread()))
        value = goal.value if goal.aim is Aim.EQUAL else self._signed(goal)
        if self._is_open(a):
            return self._visit(a, Goal(Aim.EQUAL, value - sign * self._at(b)))
        return self._visit(b, Goal(Aim.EQUAL, sign * (value - self._at(a))))

    def _mul(self, node: Expression, goal: Goal) -> None:
        """a·b or a/b: one factor is settled first, and the other makes up what the goal needs."""
        a, b = node.operands
        divisor = b if node.operation == "div" else None
        first, last = self._in_order(a, b)
        turns = goal.aim in (Aim.CHANGE, Aim.PHASE)
        if not self._is_open(last):
            first, last = last, first
        elif self._is_amplitude(last, first, goal) and last is not divisor:
            self._visit(last, goal)
        elif last.predictors and self._has_gain(first) > self._has_gain(last):
            first, last = last, first
        crosses = False if first is divisor else True if turns else goal.crosses
        self._visit(first, Goal(crosses=crosses))
        if not self._is_open(last):
            return None
        if last.predictors and last is divisor:
            if turns:
                goal, turns = Goal(Aim.SIZE, goal.rate * self._spread()), False
            elif goal.aim is not Aim.SIZE and not self._has_gain(last):
                return self._visit(last, Goal(crosses=False))
        if goal.aim is Aim.NONE and (last.predictors or not node.predictors):
            return self._visit(last, goal)

        power = -1 if first is divisor else 1
        point = self._point(node) if goal.point is None and not self._order(first) else goal.point
        if turns and last.predictors:
            factor = self._at(first, point) ** power
            inner = goal._replace(value=goal.value / factor, rate=goal.rate / factor)
            return self._visit(last, inner)
        if turns or (self._order(first) and power > 0 and goal.aim is not Aim.NONE):
            value = (goal.rate if turns else goal.value) / self._reach(first, goal.aim, power)
            goal = goal._replace(aim=Aim.SIZE)
        elif goal.aim is Aim.NONE:
            size = self._reach(first) if self._order(first) else self._at(first, point)
            value, goal = self._spread() / size**power, goal._replace(aim=Aim.SIZE)
        else:
            value = goal.value / self._at(first, point) ** power
        if last is divisor:
            goal, value = goal._replace(crosses=False), 1 / value
        return self._visit(last, goal._replace(value=value, point=point))

    _div = _mul

    def _is_amplitude(self, factor: Expression, rest: Expression, goal: Goal) -> bool:
        """Whether the factor also shapes the rest, as K does in K / (1 + K·e^(−r·x))."""
        bare = factor.operation == "parameter" and factor.parameters <= rest.parameters
        return bare and goal.aim is Aim.EQUAL and bool(rest.predictors)

    # Functions

    def _same(self, node: Expression, goal: Goal) -> None:
        self._visit(node.operands[0], goal)

    def _neg(self, node: Expression, goal: Goal) -> None:
        self._visit(node.operands[0], goal._replace(value=-goal.value))

    def _abs(self, node: Expression, goal: Goal) -> None:
        self._power(node, goal, 1, even=True)

    def _power(self, node: Expression, goal: Goal, power: Any = None, even: bool = False) -> None:
        power = power or node.number
        even = even or power % 2 == 0
        if power == -1:
            goal = goal._replace(value=1 / goal.value, rate=1 / goal.rate, crosses=False)
        elif power:
            value, rate = (jnp.abs(each) ** (1 / power) for each in (goal.value, goal.rate))
            aim = Aim.SIZE if goal.aim is Aim.EQUAL else goal.aim
            goal = goal._replace(aim=aim, value=value, rate=rate)
            if even:
                goal = goal._replace(signed=False, crosses=goal.crosses or None)
            if power < 0 or power % 1:
                goal = goal._replace(crosses=False)
        self._visit(node.operands[0], goal)

    def _pow(self, node: Expression, goal: Goal) -> None:
        base, exponent = node.operands
        if not base.predictors and (exponent.predictors or not self._is_open(base)):
            self._visit(base, Goal(Aim.SIZE, self._spread(), signed=False))
            return self._exponent(exponent, goal, jnp.log(self._at(base)))
        self._visit(exponent, Goal(Aim.SIZE, self._between(*_EXPONENTS)))
        self.exponents |= exponent.parameters if base.operation != "add" else set()
        if not self._is_open(base):
            return None
        size = self._spread()
        if not base.predictors and goal.aim is not Aim.NONE:
            size = jnp.exp(jnp.log(jnp.abs(goal.value)) / self._at(exponent))
        return self._visit(base, Goal(Aim.SIZE, size, crosses=False, signed=False))

    def _exp(self, node: Expression, goal: Goal) -> None:
        self._exponent(node.operands[0], goal, 1.0)

    def _exponent(self, exponent: Expression, goal: Goal, log_base: Any) -> None:
        level = jnp.log(jnp.abs(goal.value)) if goal.aim in (Aim.EQUAL, Aim.SIZE) else 0.0
        if exponent.predictors:
            return self._visit(exponent, Goal(Aim.CHANGE, level / log_base, rate=1 / log_base))
        if goal.aim is Aim.NONE:
            level = jnp.log(self._spread())
        return self._visit(exponent, Goal(Aim.EQUAL, level / log_base))

    def _log(self, node: Expression, goal: Goal) -> None:
        if not node.predictors and goal.aim is Aim.EQUAL:
            size = jnp.exp(goal.value)
        else:
            size = self._spread()
            self._places.add(node)
        self._visit(node.operands[0], Goal(Aim.SIZE, size, crosses=False, signed=False))

    def _log1p(self, node: Expression, goal: Goal) -> None:
        self._visit(node.operands[0], Goal(Aim.SIZE, self._spread(), crosses=False))

    def _function(self, node: Expression, goal: Goal) -> None:
        """Most functions bend where their argument is within a few units of zero."""
        varies = bool(node.predictors)
        goal = Goal(Aim.CHANGE, 0.0) if varies else Goal(Aim.EQUAL, jnp.log(self._spread()) + 1)
        self._visit(node.operands[0], goal)

    _logistic = _function

    def _wave(self, node: Expression, goal: Goal) -> None:
        if node.predictors:
            return self._visit(node.operands[0], Goal(Aim.PHASE, 0.0))
        return self._visit(node.operands[0], Goal(Aim.EQUAL, np.pi * (2 * next(self.uniform) - 1)))

    def _interp(self, node: Expression, goal: Goal) -> None:
        """The curve should pass through the table, at any point of it."""
        place, table = node.operands[:2]
        if table.parameters:
            return None
        _, low, high = self._range(table, self._point(place))
        rate = (high - low) / jnp.sqrt(self.curve.n_points)
        level = low + (high - low) * next(self.uniform)
        if _has_sum(place):
            return self._visit(place, Goal(Aim.CHANGE, level, rate=rate))
        return self._visit(place, Goal(Aim.EQUAL, level, self._point(place)))

    def _compare(self, node: Expression, goal: Goal) -> None:
        """The two sides change places somewhere on the curve. A literal says nothing of where."""
        a, b = node.operands
        if a.operation == "constant" or b.operation == "constant":
            inner = goal if node.operation == "extreme" and goal.aim is not Aim.EQUAL else Goal()
            self._visit(b if a.operation == "constant" else a, inner._replace(crosses=True))
        else:
            self._add(node, Goal(crosses=True))

    _extreme = _compare

    def _select(self, node: Expression, goal: Goal) -> None:
        condition, *cases = node.operands
        if condition.operation != "logic":
            self._visit(condition, Goal())
        for case in sorted(cases, key=lambda case: -case.depth):
            self._visit(case, goal)
        self._visit(condition, Goal())

    def _opaque(self, node: Expression, goal: Goal) -> None:
        for operand in node.operands:
            if operand.predictors:
                self._visit(operand, Goal())

    _logic = _opaque

    # Parameters

    def _parameter(self, node: Expression, goal: Goal) -> None:
        if goal.aim is Aim.EQUAL:
            return self._assign(node.number, goal.value)
        if goal.aim is Aim.NONE:
            goal = goal._replace(value=self._spread())
        self.scales[node.number] = goal.signed and node.number not in self.parameters.logarithmic
        return self._assign(
            node.number, self._signed(goal._replace(signed=self.scales[node.number]))
        )

    def _draw_blindly(self, node: Expression) -> None:
        """A pure number, a length, rate or place in x, a size or slope of y, or near the best."""
        for index in sorted(node.parameters - self.values.keys()):
            (low, *_), (high, *_) = self.curve.ends
            span, y, kind = _number(high - low), self.curve.y_size, 9 * next(self.uniform)
            value: Any = 1.0
            for k, size in enumerate([span / 4, 4 / span, 4 / span, y, y, y / span], start=2):
                value = jnp.where(kind > k, size, value)
            best, spread = self.limits.best[index], self._spread()
            value = self._signed(Goal(value=value * spread))
            value = jnp.where(kind > 8, _number(low) + span * (kind - 8), value)
            nearby = jnp.isfinite(best) & (next(self.uniform) < 0.5)
            self.scales[index] = True
            self._assign(index, jnp.where(nearby, best * spread, value))

    def _assign(self, index: int, value: Any) -> None:
        """Some draws come from the prior or the bounds, as do those that fall outside them."""
        limits, share, source = self.limits, next(self.uniform), next(self.uniform)
        low, high = limits.low[index], limits.high[index]
        value = jnp.where(limits.boxed[index] & (source < _FROM_BOUNDS), jnp.nan, value)
        if index in self.parameters.priors:
            mean, weight = limits.prior_mean[index], limits.prior_weight[index]  # type: ignore
            prior = mean + 0.6 * jnp.log(share / (1 - share)) / weight  # logistic, nearly normal
            prior = jnp.exp(prior) if index in self.parameters.log_priors else prior
            value = jnp.where((weight > 0) & (source > 1 - _FROM_PRIOR), prior, value)
        within = low + share * (high - low)
        within = jnp.where((low > 0) & (high > 10 * low), _between(low, high, share), within)
        mirrored = jnp.where(value < low, 2 * low - value, 2 * high - value)
        instead = jnp.where(jnp.isfinite(within), within, mirrored)
        value = jnp.where((value >= low) & (value <= high), value, instead)
        given = limits.given[index]
        self.values[index] = once(jnp.where(jnp.isnan(given), value, given).astype(given.dtype))

    # Random numbers

    def _between(self, low: Any, high: Any) -> Array:
        return _between(low, high, next(self.uniform))

    def _spread(self) -> Array:
        """A factor about 1, log-logistic: four in five are between 1/9 and 9."""
        share = next(self.uniform)
        return share / (1 - share)

    def _fraction(self) -> Array:
        """Of the range of x: from the spacing of the points to a few times the whole."""
        return self._between(0.7 / self.curve.n_points, _WIDEST)

    def _signed(self, goal: Goal) -> Array:
        size = jnp.abs(goal.value)
        if not goal.signed:
            return size
        return jnp.where(self.either_sign & (next(self.uniform) < _NEGATIVE), -size, size)

    def _point(self, node: Expression) -> Array:
        """A random row. Each predictor gets the same ones, so that a spot is put on one pixel."""
        self._points_used[node.predictors] += 1
        return self.points[(self._points_used[node.predictors] - 1) % len(self.points)]

    # What is known of an expression

    def _is_open(self, node: Expression) -> bool:
        return not node.parameters <= self.values.keys()

    def _is_offset(self, node: Expression) -> bool:
        """Whether its parameters without values only shift it, and none stretches it."""
        factors = (each for each in node.walk() if each.operation in ("mul", "div"))
        constants = (f for each in factors if each.predictors for f in each.operands)
        return not any(self._is_open(f) and not f.predictors for f in constants)

    def _has_gain(self, node: Expression) -> bool:
        """Whether it is a product with a factor that is free to give it any size."""
        factors = node.walk(
            lambda each: each.predictors and each.operation in ("mul", "div", "neg")
        )
        return any(self._is_open(each) and not each.predictors for each in factors)

    @staticmethod
    def _in_order(a: Expression, b: Expression) -> tuple[Expression, Expression]:
        """First the one that has more to say: it depends on x, has a place, or is the deeper."""

        def rank(node: Expression) -> tuple:
            return bool(node.predictors), _has_sum(node), node.depth

        return (b, a) if rank(b) > rank(a) else (a, b)

    def _order(self, node: Expression) -> float:
        """n, if it goes as (x − place)ⁿ about some place on the curve, and otherwise 0."""
        orders: dict[Expression, float] = {}
        for each in sorted(node.walk(lambda e: e.predictors), key=lambda e: e.depth):
            inner = [orders[e] for e in each.operands if e.predictors and each.predictors]
            fixed = {i for e in each.operands if not e.predictors for i in e.parameters}
            match each.operation if inner else None:
                case "add" | "sub" | "log" if each in self._places or fixed & self._places:
                    orders[each] = 1
                case "add" | "sub" if len(inner) == 2:
                    orders[each] = min(inner)
                case "mul":
                    orders[each] = sum(inner)
                case "div":
                    orders[each] = orders[each.operands[0]]
                case "power":
                    orders[each] = max(each.number * inner[0], 0)
                case "neg" | "abs" | "same" | "select" | "extreme":
                    orders[each] = max(inner)
                case _:
                    orders[each] = 0
        return orders[node]

    def _reach(self, node: Expression, aim: Aim = Aim.CHANGE, power: int = 1) -> Array:
        """By how much it changes, raised to this power, over a random distance along the curve."""
        order = self._order(node) if power > 0 else 0
        point = self.points[0] if order else self._point(node)
        here, low, high = self._range(node, point, power)
        if aim is Aim.PHASE:
            most, share = self.curve.n_points / 2, 2 * next(self.uniform)
            cycles = jnp.where(share < 1, _between(_FEWEST_CYCLES, most, share), most * (2 - share))
            return (high - low) / (2 * np.pi * cycles)
        if order:
            return jnp.maximum(high, -low) * self._fraction() ** order
        # Points may be spaced by decades, and then each one's own size is a scale.
        size, span = jnp.abs(here), high - low
        own = size < jnp.where(next(self.uniform) < 0.3, span, span / self.curve.n_points)
        return jnp.where(own & (size > 0), size, span * self._fraction())

    def _range(self, node: Expression, point: Array, power: int = 1) -> tuple[Array, Array, Array]:
        """Its value at the point, and its least and greatest on the curve."""
        here = self._at(node, point) ** power
        if self.pointwise and node.predictors:
            first, last = (_number(self._evaluate(node, x)) ** power for x in self.curve.ends)
            return (
                here,
                jnp.fmin(jnp.fmin(first, last), here),
                jnp.fmax(jnp.fmax(first, last), here),
            )
        values = self._evaluate(node, self.curve.x if node.predictors else []) ** power
        values = jnp.where(jnp.isfinite(values), values, here).reshape(-1, len(here))
        return here, values.min(0), values.max(0)

    def _at(self, node: Expression, point: Any = None) -> Array:
        if not node.predictors:
            return _number(self._evaluate(node, []))
        point = self.points[0] if point is None else point
        if self.pointwise:
            return _number(self._evaluate(node, [_row(x, point) for x in self.curve.x]))
        values = self._evaluate(node, self.curve.x)
        return _number(_row(values, point) if values.shape[0] == len(self.curve.y) else values)

    def _evaluate(self, node: Expression, x: list[Array]) -> Array:
        def evaluate(x: list[Array], params: dict[int, Array], _: Array) -> Array:
            value = jnp.asarray(node.evaluate(x, params))
            return (jnp.abs(value) if jnp.iscomplexobj(value) else value).astype(self.curve.y.dtype)

        params = {index: self.values[index] for index in node.parameters}
        return jax.vmap(evaluate, -1, -1)(x, params, self.curve.n_points)


def _has_sum(node: Expression) -> bool:
    sums = (each for each in node.walk() if each.operation in ("add", "sub"))
    return any(each.predictors and each.parameters for each in sums)


def _is_guard(node: Expression) -> bool:
    return node.operation == "constant" and node.number is not None and abs(node.number) < _GUARD


def _between(low: Any, high: Any, share: Array) -> Array:
    """Evenly in the logarithm."""
    return low * jnp.exp(share * jnp.log(high / low))


def _row(values: Array, point: Array) -> Array:
    index = jnp.expand_dims(point, tuple(range(values.ndim - 1)))
    return jnp.take_along_axis(values, index, 0, mode="clip")[0]


def _number(values: Array) -> Array:
    """One number for each curve, where an expression has several."""
    return values.reshape(-1, values.shape[-1]).mean(0) if values.ndim > 1 else values
