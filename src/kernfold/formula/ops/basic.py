"""Arithmetic, powers, comparisons and logic."""

from collections.abc import Sequence
from typing import Final

import numpy as np

from kernfold.formula.dtypes import ITEMSIZE
from kernfold.formula.node import Node, apply, cast
from kernfold.formula.ops import intervals
from kernfold.formula.ops.record import (
    POSITIVES,
    Argument,
    Bound,
    Factors,
    Lowering,
    Manual,
    Op,
    Takes,
    below,
    both,
    constant,
    is_zero,
    like,
    where,
)


def fixed_power(base: Node, exponent: float) -> Node:
    """`base ** exponent` for a whole or half-integer exponent."""
    if exponent == 1:
        return base
    return apply("sqrt", base) if exponent == 0.5 else apply("fixed_power", base, attr=exponent)


def _fixed_power_partials(result: Node, base: Node) -> Sequence[Factors | None]:
    exponent = result.attr
    return [None if exponent == 0 else [like(base, exponent), fixed_power(base, exponent - 1)]]


def _pow_partials(result: Node, base: Node, exponent: Node) -> Sequence[Factors]:
    # x ** 0 is constant in x, and 0 ** y in y >= 0, although the general rules give 0 * inf there.
    lowered = where(is_zero(exponent), 0, apply("pow", base, exponent - 1))
    flat = both(is_zero(base), apply("le", 0, exponent))
    return [[exponent, lowered], [result, where(flat, 0, apply("log", base))]]


def slope_of_abs(x: Node) -> Node:
    return cast(below(0, x), x.dtype) - cast(below(x, 0), x.dtype)


def _is_a_short_shift(count: Node) -> Node:
    return both(apply("le", 0, count), below(count, 8 * ITEMSIZE[count.dtype]))


def _left_shift(how: Lowering, x: Node, count: Node) -> Node:
    is_short = _is_a_short_shift(count)
    return apply("shift_left", where(is_short, x, 0), where(is_short, count, 0))


def _right_shift(how: Lowering, x: Node, count: Node) -> Node:
    return apply("shift_right", x, where(_is_a_short_shift(count), count, 8 * ITEMSIZE[x.dtype] - 1))


def _comparison(name: str, manual: Manual) -> Op:
    return Op(name, Takes.ANY, constant, manual, argument=Argument.EXACT, bounds=intervals.compared)


TABLE: Final = [
    Op("add", Takes.ANY, lambda r, a, b: [[], []], Manual("add(x, y)", "`x + y`", "add", 0.5), bounds=intervals.added),
    Op(
        "sub",
        Takes.NUMBERS,
        lambda r, a, b: [[], [like(r, -1)]],
        Manual("subtract(x, y)", "`x - y`", "subtract", 0.5, aliases="sub"),
        bounds=intervals.subtracted,
    ),
    Op(
        "mul",
        Takes.ANY,
        lambda r, a, b: [[b], [a]],
        Manual("multiply(x, y)", "`x * y`", "multiply", 0.5, aliases="mul"),
        bounds=intervals.multiplied,
    ),
    Op(
        "div",
        Takes.FLOATS,
        lambda r, a, b: [[1 / b], [like(r, -1), r, 1 / b]],
        Manual("divide(x, y)", "`x / y`", "divide", 0.5, aliases="div true_divide truediv", ulps_in_sums=3),
        cost=6,
        bounds=intervals.divided,
    ),
    Op(
        "neg",
        Takes.NUMBERS,
        lambda r, a: [[like(r, -1)]],
        Manual("negative(x)", "`-x`", "negative", aliases="neg"),
        bounds=intervals.negative,
    ),
    Op(
        "abs",
        Takes.ANY,
        lambda r, a: [[slope_of_abs(a)]],
        Manual("abs(x)", "The absolute value", "absolute", kinks="0 at 0"),
        bounds=intervals.absolute,
    ),
    Op("fixed_power", Takes.NUMBERS, _fixed_power_partials),
    Op(
        "pow",
        Takes.FLOATS,
        _pow_partials,
        Manual(
            "pow(x, y)",
            "`x ** y`",
            "power",
            Bound("4 + 2 abs(y)", lambda r, x, y: 4 + 2 * np.abs(y)),
            (POSITIVES, (-100, 100)),
            kinks="In x, 0 where y = 0; in y, 0 where x = 0 and y >= 0",
        ),
        cost=80,
        argument=Argument.RIGHT_SIGN,
        bounds=intervals.raised,
    ),
    # For an exponent known only at run time. A negative one truncates the result towards 0.
    Op("integer_power", Takes.BITS, cost=60),
    Op(
        "sqrt",
        Takes.FLOATS,
        lambda r, a: [[like(r, 0.5), apply("rsqrt_or_zero", a)]],
        Manual("sqrt(x)", "The square root", "sqrt", 0.5, (POSITIVES,), "0 at 0", ulps_in_sums=3),
        cost=6,
        argument=Argument.RIGHT_SIGN,
        bounds=intervals.monotone(POSITIVES, is_exact=True, never_negative=True),
    ),
    Op(
        "rsqrt",
        Takes.FLOATS,
        lambda r, a: [[like(r, -0.5), r, r, r]],
        Manual("rsqrt(x)", "`1 / sqrt(x)`", "", 1.5, (POSITIVES,), ulps_in_sums=3),
        argument=Argument.RIGHT_SIGN,
    ),
    # The slope of a root is taken as 0 at 0, so that distances have gradients at coincident points.
    Op("rsqrt_or_zero", Takes.FLOATS, lambda r, a: [[like(r, -0.5), r, r, r]], argument=Argument.RIGHT_SIGN),
    # The argument, computed with exact arithmetic in every kind of pass.
    Op("exactly", Takes.FLOATS, lambda r, a: [[]], argument=Argument.EXACT, expansion=lambda how, a: a),
    # The argument, held constant by every derivative.
    Op("detach", Takes.FLOATS, constant, expansion=lambda how, a: a),
    _comparison("lt", Manual("less(x, y)", "`x < y`", "less", aliases="lt")),
    _comparison("le", Manual("less_equal(x, y)", "`x <= y`", "less_equal", aliases="le")),
    _comparison("eq", Manual("equal(x, y)", "`x == y`", "equal", aliases="eq")),
    _comparison("ne", Manual("not_equal(x, y)", "`x != y`", "not_equal", aliases="ne")),
    Op(
        "and",
        Takes.BITS,
        manual=Manual("bitwise_and(x, y)", "`x & y`", "bitwise_and", aliases="and"),
        bounds=intervals.logical,
    ),
    Op(
        "or",
        Takes.BITS,
        manual=Manual("bitwise_or(x, y)", "`x | y`", "bitwise_or", aliases="or"),
        bounds=intervals.logical,
    ),
    Op(
        "xor",
        Takes.BITS,
        manual=Manual("bitwise_xor(x, y)", "`x ^ y`", "bitwise_xor", aliases="xor"),
        bounds=intervals.logical,
    ),
    Op(
        "not",
        Takes.BITS,
        manual=Manual("bitwise_invert(x)", "`~x`", "invert", aliases="bitwise_not"),
        bounds=intervals.logical,
    ),
    Op(
        "left_shift",
        Takes.BITS,
        manual=Manual(
            "bitwise_left_shift(x, y)", "`x << y`; 0 if y is negative or past the width", "left_shift", aliases="lshift"
        ),
        expansion=_left_shift,
    ),
    Op(
        "right_shift",
        Takes.BITS,
        manual=Manual(
            "bitwise_right_shift(x, y)",
            "`x >> y`; 0 or -1 if y is negative or past the width",
            "right_shift",
            aliases="rshift",
        ),
        expansion=_right_shift,
    ),
    # Each branch is also restricted to the pairs that take it.
    Op("where", Takes.ANY, lambda r, c, a, b: [None, [], []], bounds=intervals.chosen),
]
