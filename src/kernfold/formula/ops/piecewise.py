"""Functions with steps and kinks: rounding, remainders, signs, and the choice between two values."""

from collections.abc import Sequence
from typing import Final

from kernfold.formula.dtypes import FLOATS
from kernfold.formula.node import Node, apply
from kernfold.formula.ops import intervals
from kernfold.formula.ops.basic import slope_of_abs
from kernfold.formula.ops.record import (
    Argument,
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


def _rounding(name: str, instruction: str, meaning: str, aliases: str = "") -> Op:
    def expansion(how: Lowering, x: Node) -> Node:
        return apply(instruction, x) if x.dtype in FLOATS else x

    manual = Manual(f"{name}(x)", meaning, name, aliases=aliases)
    return Op(name, Takes.ANY, constant, manual, argument=Argument.EXACT, expansion=expansion)


def _truncated_division(a: Node, b: Node) -> tuple[Node, Node]:
    """The quotient rounded towards 0, and what is left. For floats, the quotient may be a few roundings off."""
    if a.dtype in FLOATS:
        rest = apply("fmod", a, b)
        return (a - rest) / b, rest
    # Processors trap on a division by 0, and on the lowest integer over -1.
    is_trivial = apply("or", is_zero(b), apply("eq", b, -1))
    quotient = where(is_trivial, a * b, apply("truncated_quotient", a, where(is_trivial, 1, b)))
    return quotient, where(is_trivial, 0, a - quotient * b)


def _has_wrong_sign(rest: Node, divisor: Node) -> Node:
    return both(apply("ne", rest, 0), apply("xor", below(rest, 0), below(divisor, 0)))


def _remainder(how: Lowering, a: Node, b: Node) -> Node:
    _, rest = _truncated_division(a, b)
    rest = where(_has_wrong_sign(rest, b), rest + b, rest)
    return apply("copysign", rest, b) if a.dtype in FLOATS else rest


def _floor_divide(how: Lowering, a: Node, b: Node) -> Node:
    quotient, rest = _truncated_division(a, b)
    quotient = where(_has_wrong_sign(rest, b), quotient - 1, quotient)
    if a.dtype not in FLOATS:
        return quotient
    whole = apply("round_down", quotient)
    nearest = where(below(0.5, quotient - whole), whole + 1, whole)
    return where(is_zero(b), a / b, apply("copysign", nearest, a / b))


def _sign(how: Lowering, x: Node) -> Node:
    return where(apply("eq", x, x), slope_of_abs(x), x)


def _or_first(takes_second: Node, a: Node, b: Node) -> Node:
    """`b` where it is chosen or is NaN, else `a`."""
    return where(apply("or", takes_second, apply("ne", b, b)) if a.dtype in FLOATS else takes_second, b, a)


def maximum(how: Lowering, a: Node, b: Node) -> Node:
    return _or_first(below(a, b), a, b)


def _minimum(how: Lowering, a: Node, b: Node) -> Node:
    return _or_first(below(b, a), a, b)


def _shared_on_ties(a: Node, b: Node, a_loses: Node, b_loses: Node) -> Sequence[Factors]:
    share = where(apply("eq", a, b), like(a, 0.5), 1)
    return [[apply("not", a_loses), share], [apply("not", b_loses), share]]


TABLE: Final = [
    _rounding("floor", "round_down", "The largest whole number that is not above x"),
    _rounding("ceil", "round_up", "The smallest whole number that is not below x"),
    _rounding("trunc", "round_inwards", "x without its fraction", "fix"),
    _rounding("round", "round_to_even", "The nearest whole number; halves go to the even one", "around"),
    # The nearest value of the narrow type, still as a float32.
    Op(
        "round_to_float16",
        Takes.FLOATS,
        lambda r, a: [[]],
        cost=8,
        argument=Argument.EXACT,
        bounds=intervals.monotone(is_exact=True),
    ),
    Op(
        "round_to_bfloat16",
        Takes.FLOATS,
        lambda r, a: [[]],
        cost=7,
        argument=Argument.EXACT,
        bounds=intervals.monotone(is_exact=True),
    ),
    Op(
        "floor_divide",
        Takes.NUMBERS,
        constant,
        Manual("floor_divide(x, y)", "`x // y`; for integers, 0 if y = 0", "floor_divide", aliases="floordiv"),
        argument=Argument.EXACT,
        expansion=_floor_divide,
    ),
    Op(
        "floor_remainder",
        Takes.NUMBERS,
        lambda r, a, b: [[], [like(r, -1), apply("floor_divide", a, b)]],
        Manual("remainder(x, y)", "`x % y`, with the sign of y; for integers, 0 if y = 0", "remainder", aliases="mod"),
        argument=Argument.EXACT,
        expansion=_remainder,
    ),
    # The exact remainder of floats, with the sign of the first.
    Op("fmod", Takes.FLOATS, cost=25, bounds=intervals.left_over),
    # Of integers, rounded towards 0. The divisor is neither 0 nor -1.
    Op("truncated_quotient", Takes.BITS, cost=25),
    Op(
        "sign",
        Takes.NUMBERS,
        constant,
        Manual("sign(x)", "-1, 0 or 1; NaN for NaN", "sign", aliases="sgn"),
        argument=Argument.EXACT,
        expansion=_sign,
    ),
    Op(
        "copysign",
        Takes.FLOATS,
        lambda r, a, b: [[slope_of_abs(a), apply("copysign", 1, b)], None],
        Manual("copysign(x, y)", "`abs(x)` with the sign bit of y", "copysign", kinks="0 at x = 0"),
        argument=Argument.EXACT,
        bounds=intervals.with_any_sign,
    ),
    Op(
        "nextafter",
        Takes.FLOATS,
        lambda r, a, b: [[apply("ne", a, b)], None],
        Manual("nextafter(x, y)", "The next float after x, towards y", "nextafter", kinks="1 in x, but 0 where x = y"),
        cost=12,
        argument=Argument.EXACT,
    ),
    Op(
        "maximum",
        Takes.ANY,
        lambda r, a, b: _shared_on_ties(a, b, below(a, b), below(b, a)),
        Manual("maximum(x, y)", "The larger; NaN if either is", "maximum", kinks="1/2 each on a tie"),
        expansion=maximum,
    ),
    Op(
        "minimum",
        Takes.ANY,
        lambda r, a, b: _shared_on_ties(a, b, below(b, a), below(a, b)),
        Manual("minimum(x, y)", "The smaller; NaN if either is", "minimum", kinks="1/2 each on a tie"),
        expansion=_minimum,
    ),
    # The two halves of `clip`. On a tie the value, not the bound, gets the derivative.
    Op("at_least", Takes.ANY, lambda r, a, b: [[apply("le", b, a)], [below(a, b)]], expansion=maximum),
    Op("at_most", Takes.ANY, lambda r, a, b: [[apply("le", a, b)], [below(b, a)]], expansion=_minimum),
    Op(
        "relu",
        Takes.NUMBERS,
        lambda r, a: [[apply("not", apply("le", a, 0))]],
        Manual("relu(x)", "`maximum(x, 0)`", kinks="0 at 0"),
        expansion=lambda how, x: where(below(x, 0), 0, x),
    ),
]
