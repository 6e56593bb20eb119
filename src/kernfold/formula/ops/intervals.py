"""Interval rules: formulas for the range of an op's values, from the ranges of its arguments.

They bound what a kernel computes. Rounding is monotone, so a correctly rounded op at the ends of its arguments' ranges
needs no margin. Any other is moved outward by far more than its error.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial, reduce
from itertools import product
from typing import Final, NamedTuple

from kernfold.formula import node as graph
from kernfold.formula.constants import scalar
from kernfold.formula.dtypes import BOOL, FLOATS, ITEMSIZE, LARGEST, MANTISSA_BITS, SMALLEST_NORMAL
from kernfold.formula.node import Node, apply, const

NEVER: Final = const(False, BOOL)
ALWAYS: Final = const(True, BOOL)

# In units of the last place.
_MARGIN: Final = 64
_LARGEST_EXPONENT: Final = 1000


class Range(NamedTuple):
    """Where `unsure` holds, the value may be anything, NaN too. Elsewhere it is from `low` to `high`.

    `size` bounds its absolute value. For a boolean, `low` is whether it must hold and `high` whether it may.
    """

    low: Node
    high: Node
    unsure: Node
    size: Node
    never_negative: bool = False

    @property
    def ends(self) -> list[Node]:
        return list(dict.fromkeys([self.low, self.high]))


# Takes the node, then the range of each argument.
Rule = Callable[..., Range]


def either(*conditions: Node) -> Node:
    return reduce(lambda a, b: scalar("or", (a, b), None, BOOL), dict.fromkeys(conditions), NEVER)


def every(*conditions: Node) -> Node:
    return reduce(lambda a, b: scalar("and", (a, b), None, BOOL), dict.fromkeys(conditions), ALWAYS)


def unless(condition: Node) -> Node:
    return scalar("not", (condition,), None, BOOL)


def _extreme(largest: bool, values: Iterable[Node]) -> Node:
    def of_two(a: Node, b: Node) -> Node:
        if a.dtype in FLOATS:
            return apply("floored" if largest else "capped", a, b)
        if a.dtype == BOOL:
            return either(a, b) if largest else every(a, b)
        return apply("where", apply("lt", a, b), *((b, a) if largest else (a, b)))

    return reduce(of_two, dict.fromkeys(values))


least, greatest = partial(_extreme, False), partial(_extreme, True)


def between(low: Node, high: Node, unsure: Node = NEVER, never_negative: bool = False) -> Range:
    """The size of an integer only tells whether it is 0."""
    if never_negative or low.dtype == BOOL:
        size = high
    elif low.dtype not in FLOATS:
        size = apply("or", low, high)
    else:
        size = apply("abs", low) if low is high else greatest([-low, high])
    return Range(low, high, unsure, size, never_negative)


def _is_nan(value: Node) -> Node:
    is_number = value.dtype not in FLOATS or (value.op == "const" and not math.isnan(value.attr))
    return NEVER if is_number else apply("ne", value, value)


def point(value: Node) -> Range:
    return between(value, value, _is_nan(value), value.op == "const" and value.attr >= 0)


def stored(low: Node, high: Node) -> Range:
    """Of values whose `low` is NaN if one of them is."""
    return between(low, high, _is_nan(low))


def anything(node: Node, *args: Range) -> Range:
    """The rule of an op that has no bound."""
    if node.dtype == BOOL:
        return between(NEVER, ALWAYS)
    if node.dtype in FLOATS:
        return between(const(-math.inf, node.dtype), const(math.inf, node.dtype), ALWAYS)
    return between(const(-LARGEST[node.dtype] - 1, node.dtype), const(LARGEST[node.dtype], node.dtype))


def _on_floats(rule: Rule) -> Rule:
    """Integers wrap around."""
    return lambda node, *args: (rule if node.dtype in FLOATS else anything)(node, *args)


def _unsure(*args: Range) -> Node:
    return either(*(arg.unsure for arg in args))


def _at(node: Node, *args: Node) -> Node:
    return graph.make(node.op, args, node.attr, (), node.dtype)


def _may_be_zero(a: Range) -> Node:
    if a.low.op == a.high.op == "const":
        return const(a.low.attr <= 0 <= a.high.attr, BOOL)
    return every(apply("le", a.low, 0), ALWAYS if a.never_negative else apply("le", 0, a.high))


def _may_be_infinite(a: Range) -> Node:
    if a.low.op == a.high.op == "const":
        return const(math.isinf(a.low.attr) or math.isinf(a.high.attr), BOOL)
    return apply("eq", a.size, math.inf)


def _widened(a: Range, flushes: bool = False, margin: Node | None = None) -> Range:
    """An exact 0 stays one. A result that is not flushed may be subnormal, where errors are not relative."""
    dtype = a.low.dtype
    unit = _MARGIN * 2.0 ** -MANTISSA_BITS[dtype]
    grow, shrink = (const(1 + step, dtype) if margin is None else margin * step + 1 for step in (unit, -unit))

    def moved(end: Node, sign: int) -> Node:
        up, down = (grow, shrink)[::sign]
        end = end * (up if a.never_negative else apply("where", apply("lt", 0, end), up, down))
        return end if flushes else apply("where", apply("eq", end, 0), end, end + sign * SMALLEST_NORMAL[dtype])

    low = moved(a.low, -1)
    if a.never_negative and not flushes:
        low = greatest([low, const(0, dtype)])
    return between(low, moved(a.high, 1), a.unsure, a.never_negative)


@_on_floats
def negative(node: Node, a: Range) -> Range:
    return Range(-a.high, -a.low, a.unsure, a.size)


@_on_floats
def absolute(node: Node, a: Range) -> Range:
    if a.never_negative:
        return a
    low = a.size if a.low is a.high else greatest([a.low, -a.high, const(0, node.dtype)])
    return between(low, a.size, a.unsure, True)


def _may_cancel_infinities(a: Range, b: Range) -> Node:
    if a.never_negative and b.never_negative:
        return NEVER
    return either(_is_nan(a.low + b.high), _is_nan(a.high + b.low))


@_on_floats
def added(node: Node, a: Range, b: Range) -> Range:
    unsure = either(_unsure(a, b), _may_cancel_infinities(a, b))
    return between(a.low + b.low, a.high + b.high, unsure, a.never_negative and b.never_negative)


@_on_floats
def subtracted(node: Node, a: Range, b: Range) -> Range:
    unsure = either(_unsure(a, b), _is_nan(a.low - b.low), _is_nan(a.high - b.high))
    return between(a.low - b.high, a.high - b.low, unsure)


class _Corners(NamedTuple):
    """The factors among which a product is least, and greatest."""

    low: list[tuple[Node, Node]]
    high: list[tuple[Node, Node]]
    unsure: Node
    never_negative: bool

    @staticmethod
    def of(node: Node, a: Range, b: Range) -> "_Corners":
        if a is b:
            a = absolute(node, a)
            return _Corners([(a.low, a.low)], [(a.high, a.high)], a.unsure, True)
        undefined = (every(_may_be_zero(x), _may_be_infinite(y)) for x, y in ((a, b), (b, a)))
        unsure = either(_unsure(a, b), *undefined)
        lows, highs = (
            list(product([a[side]] if b.never_negative else a.ends, [b[side]] if a.never_negative else b.ends))
            for side in (0, 1)
        )
        return _Corners(lows, highs, unsure, a.never_negative and b.never_negative)  # type: ignore[arg-type]


@_on_floats
def multiplied(node: Node, a: Range, b: Range) -> Range:
    lows, highs, unsure, never_negative = _Corners.of(node, a, b)
    return Range(
        least(x * y for x, y in lows), greatest(x * y for x, y in highs), unsure, a.size * b.size, never_negative
    )


def fused(node: Node, a: Range, b: Range, c: Range) -> Range:
    lows, highs, unsure, never_negative = _Corners.of(node, a, b)
    # Without the instruction, the product is rounded and may overflow.
    unsure = either(unsure, c.unsure, _may_cancel_infinities(multiplied(node, a, b), c))
    low = least(apply("fma", x, y, c.low) for x, y in lows)
    high = greatest(apply("fma", x, y, c.high) for x, y in highs)
    return between(low, high, unsure, never_negative and c.never_negative)


def divided(node: Node, a: Range, b: Range) -> Range:
    corners = [_at(node, x, y) for x, y in product(a.ends, b.ends)]
    unsure = either(_unsure(a, b), _may_be_zero(b), every(_may_be_infinite(a), _may_be_infinite(b)))
    found = between(least(corners), greatest(corners), unsure, a.never_negative and b.never_negative)
    return found if node.op == "div" else _widened(found)


def inverted(node: Node, a: Range) -> Range:
    """`1 / a`, or its root."""
    has_pole = _may_be_zero(a) if node.op == "flushing_reciprocal" else apply("le", a.low, 0)
    return _widened(between(_at(node, a.high), _at(node, a.low), either(a.unsure, has_pole), a.never_negative))


def monotone(
    domain: tuple[float, float] = (-math.inf, math.inf),
    *,
    falls: bool = False,
    is_exact: bool = False,
    flushes: bool = False,
    never_negative: bool = False,
) -> Rule:
    """The rule of a function that rises, or `falls`, throughout its `domain`."""

    def rule(node: Node, a: Range) -> Range:
        outside = []
        if domain[0] > (0 if a.never_negative else -math.inf):
            outside.append(apply("lt", a.low, domain[0]))
        if domain[1] < math.inf:
            outside.append(apply("lt", domain[1], a.high))
        low, high = (_at(node, end) for end in (a.low, a.high)[:: -1 if falls else 1])
        found = between(low, high, either(a.unsure, *outside), never_negative)
        return found if is_exact else _widened(found, flushes)

    return rule


def rising_with_size(node: Node, *args: Range) -> Range:
    sizes = [absolute(node, arg) for arg in args]
    low, high = _at(node, *(size.low for size in sizes)), _at(node, *(size.high for size in sizes))
    return _widened(between(low, high, _unsure(*args), True))


def no_larger_than(limit: float) -> Rule:
    """The rule of a bounded function that is a number wherever its arguments are finite."""

    def rule(node: Node, *args: Range) -> Range:
        end = const(limit * (1 + _MARGIN * 2.0 ** -MANTISSA_BITS[node.dtype]), node.dtype)
        return Range(-end, end, either(_unsure(*args), *map(_may_be_infinite, args)), end)

    return rule


def raised(node: Node, base: Range, exponent: Range) -> Range:
    corners = [_at(node, x, y) for x, y in product(base.ends, exponent.ends)]
    has_pole = every(apply("eq", base.low, 0), apply("lt", exponent.low, 0))
    unsure = either(
        _unsure(base, exponent), apply("lt", base.low, 0), has_pole, apply("lt", _LARGEST_EXPONENT, exponent.size)
    )
    return _widened(between(least(corners), greatest(corners), unsure, True), margin=exponent.size + 1)


def with_any_sign(node: Node, a: Range, sign: Range) -> Range:
    return Range(-a.size, a.size, a.unsure, a.size)


def left_over(node: Node, a: Range, divisor: Range) -> Range:
    size = least([a.size, divisor.size])
    return Range(-size, size, either(_unsure(a, divisor), _may_be_infinite(a), _may_be_zero(divisor)), size)


def smaller(node: Node, a: Range, b: Range) -> Range:
    return between(least([a.low, b.low]), least([a.high, b.high]), _unsure(a, b), a.never_negative and b.never_negative)


def larger(node: Node, a: Range, b: Range) -> Range:
    never_negative = a.never_negative or b.never_negative
    return between(greatest([a.low, b.low]), greatest([a.high, b.high]), _unsure(a, b), never_negative)


def compared(node: Node, a: Range, b: Range) -> Range:
    unsure = _unsure(a, b)
    if node.op in ("lt", "le"):
        must, may = apply(node.op, a.high, b.low), apply(node.op, a.low, b.high)
    elif a is b:
        must = may = ALWAYS
    else:
        must = every(apply("le", a.high, b.low), apply("le", b.high, a.low))
        may = every(apply("le", a.low, b.high), apply("le", b.low, a.high))
    must, may = every(must, unless(unsure)), either(may, unsure)
    return between(unless(may), unless(must)) if node.op == "ne" else between(must, may)


def logical(node: Node, a: Range, b: Range | None = None) -> Range:
    if node.dtype != BOOL:
        return anything(node)
    if b is None:
        return between(unless(a.high), unless(a.low))
    if node.op == "xor":
        must = either(every(a.low, unless(b.high)), every(b.low, unless(a.high)))
        return between(must, either(every(a.high, unless(b.low)), every(b.high, unless(a.low))))
    join = every if node.op == "and" else either
    return between(join(a.low, b.low), join(a.high, b.high))


def chosen(node: Node, condition: Range, a: Range, b: Range) -> Range:
    def pick(join: Callable[[list[Node]], Node], if_true: Node, if_false: Node) -> Node:
        undecided = apply("where", condition.high, join([if_true, if_false]), if_false)
        return apply("where", condition.low, if_true, undecided)

    unsure = either(every(condition.high, a.unsure), every(unless(condition.low), b.unsure))
    low, high = pick(least, a.low, b.low), pick(greatest, a.high, b.high)
    found = between(low, high, unsure, a.never_negative and b.never_negative)
    return found._replace(size=pick(greatest, a.size, b.size)) if node.dtype in FLOATS else found


def converted(node: Node, a: Range) -> Range:
    source, target = a.low.dtype, node.dtype
    if target == BOOL:
        return compared(apply("ne", a.low, 0), a, point(const(0, source)))
    if target not in FLOATS and (source in FLOATS or ITEMSIZE[target] < ITEMSIZE[source]):
        return anything(node)
    low, high = graph.cast(a.low, target), graph.cast(a.high, target)
    found = between(low, high, a.unsure, a.never_negative or source == BOOL)
    return found._replace(size=graph.cast(a.size, target)) if source in FLOATS else found
