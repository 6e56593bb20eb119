"""Transcendental functions written in the loop program, so that they run on whole vectors.

The polynomials are minimax fits in relative error, lowest degree first.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Final

from kernfold.backends.portable import PORTABLE
from kernfold.formula.arithmetic import LOG2_E
from kernfold.formula.dtypes import (
    EXPONENT_BIAS,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    ITEMSIZE,
    MANTISSA_BITS,
    SAME_WIDTH_INT,
    SMALLEST_NORMAL,
)
from kernfold.schedule.ir import Cell, Library, Value

# fmt: off
# 2^f on [0, 1], exact at both ends.
_EXP2: Final = {
    FLOAT32: (1.0, 0.693151712, 0.240159273, 0.0558186695, 0.00899100397, 0.00187931419),
    FLOAT64: (1.0, 0.693147180559946, 0.24022650695906156, 0.05550410866563531, 0.009618129099245833,
              0.0013333558645588696, 0.00015403511792986714, 1.5253185634547593e-05, 1.3208229343195333e-06,
              1.0254321523205088e-07, 6.554519557451722e-09, 6.273189573374481e-10),
}
# (2 atanh(s) - 2 s) / s^3 in s^2, for |s| < 0.172.
_ATANH: Final = {
    FLOAT32: (0.666667759, 0.399775416, 0.298717499),
    FLOAT64: (0.6666666666666734, 0.3999999999941463, 0.28571428742396404, 0.22222198572397808,
              0.18183564362754992, 0.15314049697045673, 0.1479595760928343),
}
# (sin(r) - r) / r^3 in r^2, for |r| < pi / 2.
_SINE: Final = {
    FLOAT32: (-0.166666597, 0.00833306648, -0.000198095935, 2.60575939e-06),
    FLOAT64: (-0.16666666666666666, 0.008333333333333194, -0.0001984126984120917, 2.7557319211128402e-06,
              -2.5052106871976687e-08, 1.6058939663696777e-10, -7.642990372500241e-13, 2.721163007267907e-15),
}
# Pi in pieces of 28 bits, whose products with a count of half turns are exact, then the rest.
_PI_PIECES: Final = tuple(map(float.fromhex, (
    "0x1.921fb54p+1", "0x1.10b461p-29", "0x1.a62633p-57", "0x1.45c06e0e68948p-85")))
# fmt: on
_LARGEST_REDUCED_ANGLE: Final = 2.0**25
_BITS_OF_ROOT_HALF: Final = {FLOAT32: 0x3F3504F3, FLOAT64: 0x3FE6A09E667F3BCD}


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.fma(coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        result = result.fma(x, coefficient)
    return result


def _floor(x: Value) -> Value:
    return x.builder.op("floor", x)


def _power_of_two(whole: Value) -> Value:
    """2^whole; 0 at minus the exponent bias, and infinity one above the bias."""
    bits = MANTISSA_BITS[whole.dtype]
    # The sum has the biased exponent in its lowest bits.
    biased = whole + (2.0**bits + EXPONENT_BIAS[whole.dtype])
    return (biased.bits_as(SAME_WIDTH_INT[whole.dtype]) << bits).bits_as(whole.dtype)


def _exp2(x: Value) -> Value:
    """Subnormal results become 0: producing them is very slow on some processors."""
    bias = EXPONENT_BIAS[x.dtype]
    x = x.at_least(-bias).at_most(bias + 1)
    whole = _floor(x)
    return _polynomial(x - whole, _EXP2[x.dtype]) * _power_of_two(whole)


def _exp2_avx512(x: Value, lanes: int) -> Value:
    if lanes * ITEMSIZE[x.dtype] != 64:
        return _exp2(x)
    b = x.builder
    mantissa = _polynomial(b.op("fraction", x), _EXP2[x.dtype])
    return b.define("scale_or_zero", (mantissa, x, ~(x < 1 - EXPONENT_BIAS[x.dtype])), x.dtype)


def _log_parts(x: Value) -> tuple[Value, Value]:
    """For positive finite x, the whole number e and log(m) with x = m 2^e and m within sqrt(2) of 1."""
    dtype, bits = x.dtype, MANTISSA_BITS[x.dtype]
    subnormal = x < SMALLEST_NORMAL[dtype]
    raw = subnormal.where(x * 2.0**bits, x).bits_as(SAME_WIDTH_INT[dtype])
    shift = (raw - _BITS_OF_ROOT_HALF[dtype]) >> bits
    exponent = shift.cast(INT32).cast(dtype)
    excess = (raw - (shift << bits)).bits_as(dtype) - 1
    s = excess / (excess + 2)
    square = s * s
    # 2 s = excess - s * excess, so the rounding of s only touches the smaller term.
    log_mantissa = s.fma(square.fma(_polynomial(square, _ATANH[dtype]), -excess), excess)
    return subnormal.where(exponent - bits, exponent), log_mantissa


def _or_log_limits(x: Value, logarithm: Value) -> Value:
    not_positive = x.equals(0).where(-math.inf, x.builder.const(math.nan, x.dtype))
    return (x > 0).where((x < math.inf).where(logarithm, x), not_positive)


def _log(x: Value) -> Value:
    exponent, log_mantissa = _log_parts(x)
    return _or_log_limits(x, exponent.fma(math.log(2), log_mantissa))


def _pow(base: Value, exponent: Value) -> Value:
    dtype, bias = base.dtype, EXPONENT_BIAS[base.dtype]
    size = abs(base)
    octaves, log_mantissa = _log_parts(size)
    log2_mantissa = log_mantissa * LOG2_E
    # The leading bits of the exponent times the octaves is exact, so its whole part splits off without error.
    leading = (exponent.bits_as(SAME_WIDTH_INT[dtype]) & -(1 << 12)).bits_as(dtype)
    product = leading * octaves
    whole = _floor(product)
    rest = exponent.fma(log2_mantissa, (exponent - leading).fma(octaves, product - whole))
    carry = _floor(rest)
    whole = (whole + carry).at_least(2 - 2 * bias).at_most(2 * bias)
    half = _floor(whole * 0.5)
    result = _polynomial(rest - carry, _EXP2[dtype]) * _power_of_two(half) * _power_of_two(whole - half)

    rough = exponent * _or_log_limits(size, octaves + log2_mantissa)
    result = (abs(rough) < 2 * bias).where(result, (rough < 0).where(0, rough * math.inf))
    is_whole = _floor(exponent).equals(exponent)
    is_odd = is_whole & ~_floor(exponent * 0.5).equals(exponent * 0.5)
    result = (size.equals(1) & (abs(exponent) >= math.inf)).where(1, result)
    result = ((base.bits_as(SAME_WIDTH_INT[dtype]) < 0) & is_odd).where(-result, result)
    result = ((base < 0) & (size < math.inf) & ~is_whole).where(math.nan, result)
    return (exponent.equals(0) | base.equals(1)).where(1, result)


def _sine(x: Value, name: str) -> Value:
    """sin or cos. The angle is reduced in float64; beyond 2^25 the C library takes over, one lane at a time."""
    b, angle = x.builder, x.cast(FLOAT64)
    # Adding this rounds to a whole number of half turns and leaves its parity in the lowest bit.
    rounder = 1.5 * 2.0**52
    rounded = angle.fma(1 / math.pi, rounder) if name == "sin" else angle.fma(1 / math.pi, 0.5) + rounder
    half_turns = rounded - rounder if name == "sin" else (rounded - rounder) - 0.5
    first, second, third, fourth = _PI_PIECES
    for piece in _PI_PIECES if x.dtype == FLOAT64 else (first, second, third + fourth):
        angle = half_turns.fma(-piece, angle)
    reduced = (angle.bits_as(INT64) ^ (rounded.bits_as(INT64) << 63)).bits_as(FLOAT64).cast(x.dtype)
    square = reduced * reduced
    near = (reduced * square.fma(_polynomial(square, _SINE[x.dtype]), 1)).at_most(1).at_least(-1)
    huge = abs(x) > _LARGEST_REDUCED_ANGLE
    result = Cell(near)
    with b.when(huge):
        far = b.define("library_call", (x.cast(FLOAT64),), FLOAT64, attr=name)
        result.set(huge.where(far.cast(x.dtype), near))
    return result.get()


def _on_a_vector(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """Extends a routine for vectors to uniform values, with the same bits."""
    return lambda x: function(x) if x.ref.varying else function(Cell(x).get()).first_lane()


def library(isa: str, lanes: int) -> Library:
    return {
        **PORTABLE,
        "exp2": _on_a_vector(partial(_exp2_avx512, lanes=lanes)) if isa == "avx512" else _exp2,
        "any_lane": lambda condition: condition,  # a branch on a vector asks just that
        "log": _log,
        "pow": _pow,
        "sin": _on_a_vector(partial(_sine, name="sin")),
        "cos": _on_a_vector(partial(_sine, name="cos")),
        "rough_div": Value.__truediv__,
        "moderate_div": Value.__truediv__,
        "rough_sqrt": lambda x: x.builder.op("sqrt", x),
        "rough_rsqrt": lambda x: x.builder.op("div", 1, x.builder.op("sqrt", x)),
    }
