"""The functions of statistics and signal processing.

The attribute of `sinc` and of `digamma` is the order of the derivative; None stands for 0.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cache, reduce
from typing import Any, Final

import numpy as np

from kernfold.formula.dtypes import MANTISSA_BITS
from kernfold.formula.node import Node, apply
from kernfold.formula.ops import intervals
from kernfold.formula.ops.piecewise import maximum
from kernfold.formula.ops.record import (
    POSITIVES,
    REALS,
    Argument,
    Bound,
    Factors,
    Lowering,
    Manual,
    Op,
    Takes,
    below,
    both,
    is_zero,
    like,
    moderate_reciprocal,
    polynomial,
    where,
)


def next_derivative(result: Node, x: Node) -> Sequence[Factors]:
    """The rule of an op whose attribute counts derivatives."""
    return [[apply(result.op, x, attr=(result.attr or 0) + 1)]]


def _decay(x: Node) -> Node:
    """exp(-|x|). A function of x and one of -x share it."""
    return apply("precise_exp", -apply("abs", x.args[0] if x.op == "neg" else x))


def _sigmoid(how: Lowering, x: Node) -> Node:
    decay = _decay(x)
    return where(below(x, 0), decay, 1) * moderate_reciprocal(decay + 1, how)


def _softplus(how: Lowering, x: Node) -> Node:
    return where(below(x, 0), 0, x) + apply("log1p", _decay(x))


def _gap(a: Node, b: Node) -> Node:
    """a - b, but 0 for two equal infinities."""
    return where(both(apply("eq", a, b), apply("eq", apply("abs", a), math.inf)), 0, a - b)


def _logaddexp(how: Lowering, a: Node, b: Node) -> Node:
    return maximum(how, a, b) + apply("log1p", _decay(_gap(a, b)))


def _xlogy(how: Lowering, x: Node, y: Node) -> Node:
    return where(both(is_zero(x), apply("eq", y, y)), 0, x * apply("log", y))


def _xlogy_partials(result: Node, x: Node, y: Node) -> Sequence[Factors]:
    in_x, in_y = (apply("not", both(is_zero(x), edge)) for edge in (apply("le", y, 0), is_zero(y)))
    return [[in_x, apply("log", y)], [in_y, x / y]]


def _gaussian(x: Node) -> Node:
    return apply("exp", -(x * x))


def _sinc(how: Lowering, x: Node) -> Node:
    order, angle = how.attr or 0, x * math.pi
    sine, cosine = apply("sinpi", x), apply("cospi", x)
    if not order:
        return where(below(apply("abs", x), 2.0**-30), 1, sine / angle)
    # Differentiating t f(t) = sin(t) gives each derivative from the one before. That cancels for small t, by about
    # order! / t ** order, and there the Taylor series takes over.
    inverse = 1 / angle
    far = sine * inverse
    for k in range(1, order + 1):
        far = apply("fma", far, -k, (sine, cosine, -sine, -cosine)[k % 4]) * inverse
    reach = math.factorial(order) ** (1 / order) + 0.5
    series, power = [], order % 2
    while reach**power / math.factorial(power) > 2.0 ** -(MANTISSA_BITS[x.dtype] + 2):
        series.append((-1) ** ((power + order) // 2) / (math.factorial(power) * (power + order + 1)))
        power += 2
    near = polynomial(angle * angle, series)
    return where(below(apply("abs", angle), reach), near * angle if order % 2 else near, far) * math.pi**order


@cache
def _bernoulli(n: int) -> Fraction:
    return -sum((math.comb(n + 1, k) * _bernoulli(k) for k in range(n)), Fraction()) / (n + 1) if n else Fraction(1)


def _product(factors: Sequence[Node]) -> Node:
    return reduce(Node.__mul__, factors)


def _polygamma_of_positive(x: Node, order: int) -> Node:
    """A few steps of the recurrence, to where the asymptotic series converges."""
    terms = 2 + MANTISSA_BITS[x.dtype] // 8
    steps = terms + 2 + order // 2
    inverse = 1 / (x + steps)
    series = [
        float(_bernoulli(2 * k) * math.factorial(2 * k + order - 1) / math.factorial(2 * k) / math.factorial(order))
        for k in range(1, terms + 1)
    ]
    tail = apply("fma", polynomial(inverse * inverse, series), inverse, 0.5) * inverse
    total = _product([tail + 1 / order, *[inverse] * order]) if order else tail - apply("log", x + steps)
    for step in reversed(range(steps)):
        total = total + _product([1 / (x + step if step else x)] * (order + 1))
    return total * (math.factorial(order) if order % 2 else -math.factorial(order))


def _digamma(how: Lowering, x: Node) -> Node:
    order, is_negative = how.attr or 0, below(x, 0)
    positive = _polygamma_of_positive(where(is_negative, like(x, 1) - x, x), order)
    # psi(x) = psi(1 - x) - pi cot(pi x), and each derivative of the cotangent is a polynomial in it.
    in_cotangent = [0, 1]
    for _ in range(order):
        slope = [power * coefficient for power, coefficient in enumerate(in_cotangent)][1:]
        in_cotangent = [-(a + b) for a, b in zip([*slope, 0, 0], [0, 0, *slope], strict=True)]
    poles = polynomial(apply("cospi", x) / apply("sinpi", x), in_cotangent) * math.pi ** (order + 1)
    return where(is_negative, (-positive if order % 2 else positive) - poles, positive)


def _ulps_of(ulps: float, scale: Any, result: Any) -> Any:
    """`ulps` of the larger of `scale` and `result`, counted in those of `result`."""
    return ulps * np.fmax(1, np.spacing(np.abs(scale).astype(result.dtype)) / np.spacing(np.abs(result)))


def _lgamma_ulps(result: Any, x: Any) -> Any:
    return np.where(x > 0, 8, _ulps_of(8, (2 + np.abs(x)) * np.log(2 + np.abs(x)), result))


TABLE: Final = [
    Op(
        "sigmoid",
        Takes.FLOATS,
        lambda r, a: [[r, apply("sigmoid", -a)]],
        Manual("sigmoid(x)", "`1 / (1 + exp(-x))`", "expit", 6, flushed=1),
        expansion=_sigmoid,
    ),
    Op(
        "softplus",
        Takes.FLOATS,
        lambda r, a: [[apply("sigmoid", a)]],
        Manual("softplus(x)", "`log(1 + exp(x))`, without overflow", "", 6, flushed=1),
        expansion=_softplus,
    ),
    Op(
        "logaddexp",
        Takes.FLOATS,
        lambda r, a, b: [[apply("sigmoid", _gap(a, b))], [apply("sigmoid", -_gap(a, b))]],
        Manual(
            "logaddexp(x, y)",
            "`log(exp(x) + exp(y))`, without overflow",
            "logaddexp",
            Bound("3, of 1 if the result is smaller", lambda r, x, y: _ulps_of(3, 1, r)),
            kinks="1/2 each for equal infinities",
        ),
        expansion=_logaddexp,
    ),
    Op(
        "xlogy",
        Takes.FLOATS,
        _xlogy_partials,
        Manual(
            "xlogy(x, y)",
            "`x * log(y)`, but 0 where x = 0 and y is not NaN",
            "xlogy",
            4,
            (REALS, POSITIVES),
            "0 where x = 0 and y <= 0",
        ),
        argument=Argument.EXACT,
        expansion=_xlogy,
    ),
    Op(
        "erf",
        Takes.FLOATS,
        lambda r, a: [[like(r, 2 / math.sqrt(math.pi)), _gaussian(a)]],
        Manual("erf(x)", "The error function", "erf", 3),
        cost=45,
        bounds=intervals.monotone(),
    ),
    Op(
        "erfc",
        Takes.FLOATS,
        lambda r, a: [[like(r, -2 / math.sqrt(math.pi)), _gaussian(a)]],
        Manual("erfc(x)", "`1 - erf(x)`", "erfc", 7, flushed=1),
        cost=50,
        bounds=intervals.monotone(falls=True, never_negative=True),
    ),
    Op(
        "lgamma",
        Takes.FLOATS,
        lambda r, a: [[apply("digamma", a)]],
        Manual(
            "lgamma(x)",
            "`log(abs(gamma(x)))`",
            "gammaln",
            Bound("8; for x < 0, of (2 - x) log(2 - x) if the result is smaller", _lgamma_ulps),
        ),
        cost=130,
        argument=Argument.EXACT,
    ),
    Op("digamma", Takes.FLOATS, next_derivative, argument=Argument.EXACT, expansion=_digamma),
    Op(
        "sinc",
        Takes.FLOATS,
        next_derivative,
        Manual("sinc(x)", "`sin(pi x) / (pi x)`, and 1 at 0", "sinc", 5, kinks="Smooth at 0"),
        expansion=_sinc,
    ),
]
