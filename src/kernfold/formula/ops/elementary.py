"""Exponentials, logarithms, and the circular and hyperbolic functions."""

import math
from collections.abc import Sequence
from typing import Final

import numpy as np

from kernfold.formula.node import Node, apply
from kernfold.formula.ops import intervals
from kernfold.formula.ops.record import (
    POSITIVES,
    REALS,
    Argument,
    Bound,
    Factors,
    Interval,
    Lowering,
    Manual,
    Op,
    Partials,
    Takes,
    is_zero,
    like,
    moderate_reciprocal,
    where,
)

LOG2_E: Final = math.log2(math.e)

_GROWTH: Final = intervals.monotone(flushes=True, never_negative=True)
_WAVE: Final = intervals.no_larger_than(1)


def _function(
    name: str,
    meaning: str,
    partials: Partials,
    ulps: float,
    cost: int,
    domain: Interval = REALS,
    numpy: str = "",
    bounds: intervals.Rule | None = None,
) -> Op:
    """A function of one argument that each back end has a routine for. Unless it has `bounds` of its own, it rises."""
    argument = {REALS: Argument.ANY, POSITIVES: Argument.RIGHT_SIGN}.get(domain, Argument.EXACT)
    manual = Manual(f"{name}(x)", meaning, numpy or name, ulps, (domain,))
    return Op(name, Takes.FLOATS, partials, manual, cost, argument, bounds=bounds or intervals.monotone(domain))


def _over(numerator: Node, norm: Node) -> Node:
    return where(is_zero(norm), 0, numerator / norm)


def _atan2_partials(result: Node, y: Node, x: Node) -> Sequence[Factors]:
    # Divided twice by the norm, since its square may be out of range.
    norm = apply("hypot", y, x)
    return [[_over(_over(x, norm), norm)], [like(y, -1), _over(_over(y, norm), norm)]]


def _one_minus_square(x: Node) -> Node:
    return (like(x, 1) - x) * (x + 1)


def _sech_squared(how: Lowering, x: Node) -> Node:
    decay = apply("precise_exp", apply("abs", x) * -2)
    share = moderate_reciprocal(decay + 1, how)
    return decay * 4 * share * share


TABLE: Final = [
    Op(
        "exp",
        Takes.FLOATS,
        lambda r, a: [[r]],
        Manual("exp(x)", "`e ** x`", "exp", Bound("4 + 2 abs(x)", lambda r, x: 4 + 2 * np.abs(x)), flushed=1),
        expansion=lambda how, a: apply("exp2", a * LOG2_E),
    ),
    # exp(score - shift) with the score rounded first, so that every pass over a softmax sees the same weights.
    Op(
        "shifted_exp",
        Takes.FLOATS,
        lambda r, a, b: [[r], [like(r, -1), r]],
        expansion=lambda how, a, b: apply("exp2", (a - b) * LOG2_E),
    ),
    # Within 2 ulps however large the argument, and slower for it. A subnormal result may become 0.
    Op("precise_exp", Takes.FLOATS, lambda r, a: [[r]], cost=14, bounds=_GROWTH),
    Op(
        "exp2",
        Takes.FLOATS,
        lambda r, a: [[like(r, math.log(2)), r]],
        Manual("exp2(x)", "`2 ** x`", "exp2", 4, flushed=1),
        bounds=_GROWTH,
    ),
    _function("expm1", "`exp(x) - 1`", lambda r, a: [[apply("precise_exp", a)]], 3, 22),
    _function("log", "The natural logarithm", lambda r, a: [[1 / a]], 2, 25, POSITIVES),
    _function("log2", "The logarithm to base 2", lambda r, a: [[like(r, LOG2_E), 1 / a]], 3, 25, POSITIVES),
    _function(
        "log10", "The logarithm to base 10", lambda r, a: [[like(r, math.log10(math.e)), 1 / a]], 3, 27, POSITIVES
    ),
    _function("log1p", "`log(1 + x)`", lambda r, a: [[1 / (a + 1)]], 2, 35, (-1, math.inf)),
    _function("sin", "The sine", lambda r, a: [[apply("cos", a)]], 4, 20, bounds=_WAVE),
    _function("cos", "The cosine", lambda r, a: [[like(r, -1), apply("sin", a)]], 4, 20, bounds=_WAVE),
    _function("tan", "The tangent", lambda r, a: [[r * r + 1]], 6, 30, bounds=intervals.anything),
    # sin(pi x) and cos(pi x), with no rounding of the product.
    Op("sinpi", Takes.FLOATS, lambda r, a: [[like(r, math.pi), apply("cospi", a)]], cost=20, bounds=_WAVE),
    Op("cospi", Takes.FLOATS, lambda r, a: [[like(r, -math.pi), apply("sinpi", a)]], cost=20, bounds=_WAVE),
    _function(
        "asin", "The inverse sine", lambda r, a: [[apply("rsqrt", _one_minus_square(a))]], 3, 25, (-1, 1), "arcsin"
    ),
    _function(
        "acos",
        "The inverse cosine",
        lambda r, a: [[like(r, -1), apply("rsqrt", _one_minus_square(a))]],
        3,
        28,
        (-1, 1),
        "arccos",
        intervals.monotone((-1, 1), falls=True),
    ),
    _function("atan", "The inverse tangent", lambda r, a: [[1 / (a * a + 1)]], 3, 25, numpy="arctan"),
    Op(
        "atan2",
        Takes.FLOATS,
        _atan2_partials,
        Manual("atan2(y, x)", "The angle of the point (x, y), from -pi to pi", "arctan2", 4, kinks="0 at the origin"),
        cost=40,
        argument=Argument.EXACT,
        bounds=intervals.no_larger_than(math.pi),
    ),
    Op(
        "hypot",
        Takes.FLOATS,
        lambda r, a, b: [[_over(a, r)], [_over(b, r)]],
        Manual("hypot(x, y)", "`sqrt(x ** 2 + y ** 2)`, without overflow", "hypot", 4, kinks="0 at the origin"),
        cost=25,
        bounds=intervals.rising_with_size,
    ),
    _function("sinh", "The hyperbolic sine", lambda r, a: [[apply("cosh", a)]], 4, 30),
    _function(
        "cosh", "The hyperbolic cosine", lambda r, a: [[apply("sinh", a)]], 3, 22, bounds=intervals.rising_with_size
    ),
    _function("tanh", "The hyperbolic tangent", lambda r, a: [[apply("sech_squared", a)]], 4, 25),
    # 1 - tanh ** 2, which would cancel for large arguments.
    Op("sech_squared", Takes.FLOATS, lambda r, a: [[like(r, -2), r, apply("tanh", a)]], expansion=_sech_squared),
    _function(
        "asinh", "The inverse hyperbolic sine", lambda r, a: [[1 / apply("hypot", a, 1)]], 4, 55, numpy="arcsinh"
    ),
    _function(
        "acosh",
        "The inverse hyperbolic cosine",
        lambda r, a: [[apply("rsqrt", a - 1), apply("rsqrt", a + 1)]],
        5,
        50,
        (1, math.inf),
        "arccosh",
    ),
    _function(
        "atanh", "The inverse hyperbolic tangent", lambda r, a: [[1 / _one_minus_square(a)]], 4, 45, (-1, 1), "arctanh"
    ),
]
