"""The table of elementwise primitives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Final

from kernfold.formula.node import Node, apply, cast, const

# A partial derivative is a product, given as its factors so that the reverse pass can move some out of the sum.
Factors = Sequence[Node]
Partials = Callable[..., Sequence[Factors | None]]


class Takes(Enum):
    """The dtypes that a primitive computes in."""

    ANY = "any"
    NUMBERS = "numbers"
    FLOATS = "floats"  # integers and booleans are converted
    BOOLEANS = "booleans"
    BITS = "integers or booleans"


@dataclass(frozen=True)
class Op:
    """`partials(result, *args)` gives one entry per argument, None where the derivative is absent.

    An op without `partials` is piecewise constant. `cost` is roughly its instructions, for the scheduler.
    """

    name: str
    takes: Takes
    partials: Partials | None = None
    cost: int = 1


def fixed_power(base: Node, exponent: float) -> Node:
    """`base ** exponent` for a whole or half-integer exponent."""
    if exponent == 1:
        return base
    return apply("sqrt", base) if exponent == 0.5 else apply("fixed_power", base, attr=exponent)


def _like(node: Node, value: float) -> Node:
    return const(value, node.dtype)


def _fixed_power_partials(result: Node, base: Node) -> Sequence[Factors | None]:
    exponent = result.attr
    return [None if exponent == 0 else [_like(base, exponent), fixed_power(base, exponent - 1)]]


def _pow_partials(result: Node, base: Node, exponent: Node) -> Sequence[Factors]:
    # x ** 0 is constant in x, and 0 ** y in y >= 0, although the general rules give 0 * inf there.
    lowered = apply("where", apply("eq", exponent, 0), 0, apply("pow", base, exponent - 1))
    flat = apply("and", apply("eq", base, 0), apply("le", 0, exponent))
    return [[exponent, lowered], [result, apply("where", flat, 0, apply("log", base))]]


def _sign(x: Node) -> Node:
    return cast(apply("lt", 0, x), x.dtype) - cast(apply("lt", x, 0), x.dtype)


_TABLE = [
    Op("add", Takes.ANY, lambda r, a, b: [[], []]),
    Op("sub", Takes.NUMBERS, lambda r, a, b: [[], [_like(r, -1)]]),
    Op("mul", Takes.ANY, lambda r, a, b: [[b], [a]]),
    Op("div", Takes.FLOATS, lambda r, a, b: [[1 / b], [_like(r, -1), r, 1 / b]], cost=6),
    Op("neg", Takes.NUMBERS, lambda r, a: [[_like(r, -1)]]),
    Op("abs", Takes.ANY, lambda r, a: [[_sign(a)]]),
    Op("fixed_power", Takes.NUMBERS, _fixed_power_partials),
    Op("pow", Takes.FLOATS, _pow_partials, cost=80),
    Op("sqrt", Takes.FLOATS, lambda r, a: [[_like(r, 0.5), apply("rsqrt_or_zero", a)]], cost=6),
    # The slope of a root is taken as 0 at 0, so that distances have gradients at coincident points.
    Op("rsqrt_or_zero", Takes.FLOATS, lambda r, a: [[_like(r, -0.5), r, r, r]]),
    Op("exp", Takes.FLOATS, lambda r, a: [[r]]),
    # exp(score - shift) with the score rounded first, so that every pass over a softmax sees the same weights.
    Op("shifted_exp", Takes.FLOATS, lambda r, a, b: [[r], [_like(r, -1), r]]),
    # The argument, computed with exact arithmetic in every kind of pass.
    Op("exactly", Takes.FLOATS, lambda r, a: [[]]),
    # The argument, held constant by every derivative.
    Op("detach", Takes.FLOATS),
    # The nearest value of the narrow type, still as a float32.
    Op("round_to_float16", Takes.FLOATS, lambda r, a: [[]], cost=8),
    Op("round_to_bfloat16", Takes.FLOATS, lambda r, a: [[]], cost=7),
    Op("log", Takes.FLOATS, lambda r, a: [[1 / a]], cost=25),
    Op("sin", Takes.FLOATS, lambda r, a: [[apply("cos", a)]], cost=30),
    Op("cos", Takes.FLOATS, lambda r, a: [[_like(r, -1), apply("sin", a)]], cost=30),
    Op("lt", Takes.ANY),
    Op("le", Takes.ANY),
    Op("eq", Takes.ANY),
    Op("ne", Takes.ANY),
    Op("and", Takes.BOOLEANS),
    Op("or", Takes.BOOLEANS),
    Op("xor", Takes.BOOLEANS),
    Op("not", Takes.BOOLEANS),
    # The reverse pass also restricts each branch to the pairs that take it.
    Op("where", Takes.ANY, lambda r, c, a, b: [None, [], []]),
]

OPS: Final = {op.name: op for op in _TABLE}
