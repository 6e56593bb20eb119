"""The Matern kernels, as functions of a squared distance. The attribute is the order of the derivative, or None.

With s = sqrt(2 nu d2), let g(p) be s ** p K_p(s), scaled so that g(1/2) = exp(-s). The kernel is g(nu) over its value
at 0, the derivative of g(p) in d2 is -nu g(p - 1), and g(-p) = g(p) / s ** (2 p). For half-integer p each is exp(-s)
times powers of s with positive coefficients, so nothing cancels near 0.
"""

import math
from functools import partial
from typing import Final

from kernfold.formula.dtypes import EXPONENT_BIAS, FLOAT32, SMALLEST_NORMAL
from kernfold.formula.node import Node, apply
from kernfold.formula.ops.elementary import LOG2_E
from kernfold.formula.ops.record import Argument, Lowering, Op, Takes, both, polynomial, where
from kernfold.formula.ops.special import next_derivative

MATERN_OPS: Final = {0.5: "matern12", 1.5: "matern32", 2.5: "matern52"}

# A distance at which every kernel has underflowed. Larger ones would overflow its polynomial.
_FAR: Final = 1000.0


def _bessel_polynomial(degree: int) -> list[int]:
    """exp(s) g(degree + 1/2), lowest power first."""
    return [
        math.factorial(2 * degree - k) // (2 ** (degree - k) * math.factorial(k) * math.factorial(degree - k))
        for k in range(degree + 1)
    ]


def _matern(nu: float, how: Lowering, d2: Node) -> Node:
    order, rate, is_rough = how.attr or 0, math.sqrt(2 * nu), how.fast and d2.dtype == FLOAT32
    index = nu - order
    scale = (-nu) ** order / _bessel_polynomial(int(nu))[0]
    coefficients = [scale * c * rate**power for power, c in enumerate(_bessel_polynomial(int(abs(index))))]
    # Up to its rounding, the decay is 1 for a subnormal d2.
    distance = apply("flushing_sqrt" if is_rough else "sqrt", d2)
    decay = apply("exp2", distance * (-rate * LOG2_E))
    if d2.dtype != FLOAT32:
        # The GPU leaves it subnormal, with too few digits to be multiplied.
        decay = where(apply("lt", decay, SMALLEST_NORMAL[d2.dtype]), 0, decay)
    if index > 0:
        return decay if coefficients == [1] else polynomial(apply("capped", distance, _FAR), coefficients) * decay
    inverse = apply("rough_rsqrt", d2) if is_rough else 1 / distance
    pole = int(-2 * index)
    powers = polynomial(inverse, [c / rate**pole for c in reversed(coefficients)])
    for _ in range(pole - len(coefficients) + 1):
        powers = powers * inverse
    # In a derivative that exists at distance 0, this term is multiplied by a higher power of the distance. It is
    # dropped there, and so near there that it would overflow.
    nearest = 2.0 ** (0.75 * EXPONENT_BIAS[d2.dtype] / index)
    return where(both(apply("le", 0, d2), apply("le", d2, nearest if pole > 1 else 0)), 0, powers * decay)


TABLE: Final = [
    Op(name, Takes.FLOATS, next_derivative, argument=Argument.RIGHT_SIGN, expansion=partial(_matern, nu))
    for nu, name in MATERN_OPS.items()
]
