"""Exponentials and the hyperbolic functions."""

import math
from typing import Final

from kernfold.backends.cpu.maths.coefficients import EXPM1, LN2
from kernfold.backends.cpu.maths.common import floor, polynomial, power_of_two
from kernfold.backends.portable import copysign, round_to_even
from kernfold.formula.dtypes import EXPONENT_BIAS, FLOAT32, FLOAT64, ITEMSIZE
from kernfold.formula.ops.elementary import LOG2_E
from kernfold.schedule.ir import Value

# fmt: off
# A minimax fit of 2^f on [0, 1], exact at both ends.
EXP2: Final = {
    FLOAT32: (1.0, 0.693151712, 0.240159273, 0.0558186695, 0.00899100397, 0.00187931419),
    FLOAT64: (1.0, 0.693147180559946, 0.24022650695906156, 0.05550410866563531, 0.009618129099245833,
              0.0013333558645588696, 0.00015403511792986714, 1.5253185634547593e-05, 1.3208229343195333e-06,
              1.0254321523205088e-07, 6.554519557451722e-09, 6.273189573374481e-10),
}
# fmt: on
# Below this, x is the nearest float to sinh(x), tanh(x) and exp(x) - 1.
_TINY: Final = 2.0**-60


def exp2(x: Value) -> Value:
    """Subnormal results become 0: producing them is very slow on some processors."""
    bias = EXPONENT_BIAS[x.dtype]
    x = x.at_least(-bias).at_most(bias + 1)
    whole = floor(x)
    return polynomial(x - whole, EXP2[x.dtype]) * power_of_two(whole)


def exp2_avx512(x: Value, lanes: int) -> Value:
    if lanes * ITEMSIZE[x.dtype] != 64:
        return exp2(x)
    b = x.builder
    mantissa = polynomial(b.op("fraction", x), EXP2[x.dtype])
    return b.define("scale_or_zero", (mantissa, x, ~(x < 1 - EXPONENT_BIAS[x.dtype])), x.dtype)


def exp_parts(x: Value, tail: Value | None = None) -> tuple[Value, Value]:
    """The whole number k and the small e with exp(x + tail) = (1 + e) 2^k. `tail` is tiny."""
    octaves = round_to_even(x * LOG2_E)
    high, low = LN2[x.dtype]
    rest = octaves.fma(-high, x) + (octaves * -low if tail is None else octaves.fma(-low, tail))
    return octaves, (rest * rest).fma(polynomial(rest, EXPM1[x.dtype]), rest)


def _capped(x: Value, octaves_past_overflow: float) -> Value:
    return x.at_most((EXPONENT_BIAS[x.dtype] + 1 + octaves_past_overflow) * math.log(2))


def precise_exp(x: Value) -> Value:
    octaves, excess = exp_parts(_capped(x, 0.4).at_least(-EXPONENT_BIAS[x.dtype] * math.log(2)))
    # 2^k may overflow although the result does not.
    spare = (x > 0).cast(x.dtype)
    return excess.fma(spare + 1, spare + 1) * power_of_two(octaves - spare)


def _expm1(x: Value) -> Value:
    """For x whose exponential is well within range."""
    octaves, excess = exp_parts(x)
    scale = power_of_two(octaves)
    return excess.fma(scale, scale - 1)


def expm1(x: Value) -> Value:
    octaves, excess = exp_parts(_capped(x, 0.4).at_least(-60))
    half = power_of_two(octaves - 1)
    return (abs(x) < _TINY).where(x, excess.fma(half, half - 0.5) * 2)


def _quarter_exp(x: Value) -> tuple[Value, Value]:
    """exp(|x|) / 4 and (exp(|x|) - 1) / 4. Both stay finite, but twice either overflows where it should."""
    octaves, excess = exp_parts(_capped(abs(x), 1.4))
    scale = power_of_two(octaves - 2)
    return excess.fma(scale, scale), excess.fma(scale, scale - 0.25)


def sinh(x: Value) -> Value:
    whole, less_one = _quarter_exp(x)
    return (abs(x) < _TINY).where(x, copysign((less_one / whole).fma(0.5, less_one * 2), x))


def cosh(x: Value) -> Value:
    whole, _ = _quarter_exp(x)
    return whole.fma(2, x.builder.op("div", 0.125, whole))


def tanh(x: Value) -> Value:
    grown = _expm1((abs(x) * 2).at_most(40))
    return copysign(grown / (grown + 2), x)
