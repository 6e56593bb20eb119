"""Logarithms, powers and the inverse hyperbolic functions."""

import math
from typing import Final

from kernfold.backends.cpu.maths.coefficients import ATANH, LOG10_2
from kernfold.backends.cpu.maths.common import floor, has_sign_bit, polynomial, power_of_two, sqrt
from kernfold.backends.cpu.maths.exponential import EXP2
from kernfold.backends.portable import copysign
from kernfold.formula.dtypes import (
    EXPONENT_BIAS,
    FLOAT32,
    FLOAT64,
    INT32,
    MANTISSA_BITS,
    SAME_WIDTH_INT,
    SMALLEST_NORMAL,
)
from kernfold.formula.ops.elementary import LOG2_E
from kernfold.schedule.ir import Value

_BITS_OF_ROOT_HALF: Final = {FLOAT32: 0x3F3504F3, FLOAT64: 0x3FE6A09E667F3BCD}
# Beyond this, asinh(x) and acosh(x) are log(2 x), and the square of x may overflow.
_HUGE: Final = 2.0**60


def _normal_log_parts(x: Value) -> tuple[Value, Value]:
    """For positive normal x, the whole number e and log(m) with x = m 2^e and m within sqrt(2) of 1."""
    dtype, bits = x.dtype, MANTISSA_BITS[x.dtype]
    raw = x.bits_as(SAME_WIDTH_INT[dtype])
    shift = (raw - _BITS_OF_ROOT_HALF[dtype]) >> bits
    excess = (raw - (shift << bits)).bits_as(dtype) - 1
    s = excess / (excess + 2)
    square = s * s
    # 2 s = excess - s * excess, so the rounding of s only touches the smaller term.
    return shift.cast(INT32).cast(dtype), s.fma(square.fma(polynomial(square, ATANH[dtype]), -excess), excess)


def _log_parts(x: Value) -> tuple[Value, Value]:
    """The same for any positive finite x."""
    subnormal, bits = x < SMALLEST_NORMAL[x.dtype], MANTISSA_BITS[x.dtype]
    exponent, log_mantissa = _normal_log_parts(subnormal.where(x * 2.0**bits, x))
    return subnormal.where(exponent - bits, exponent), log_mantissa


def _or_log_limits(x: Value, logarithm: Value) -> Value:
    not_positive = x.equals(0).where(-math.inf, x.builder.const(math.nan, x.dtype))
    return (x > 0).where((x < math.inf).where(logarithm, x), not_positive)


def log(x: Value) -> Value:
    exponent, log_mantissa = _log_parts(x)
    return _or_log_limits(x, exponent.fma(math.log(2), log_mantissa))


def log2(x: Value) -> Value:
    exponent, log_mantissa = _log_parts(x)
    return _or_log_limits(x, log_mantissa.fma(LOG2_E, exponent))


def log10(x: Value) -> Value:
    exponent, log_mantissa = _log_parts(x)
    high, low = LOG10_2[x.dtype]
    return _or_log_limits(x, exponent.fma(high, log_mantissa.fma(math.log10(math.e), exponent * low)))


def log1p(x: Value) -> Value:
    rounded = x + 1
    exponent, log_mantissa = _normal_log_parts(rounded)
    lost = (x - (rounded - 1)) / rounded
    return x.equals(0).where(x, _or_log_limits(rounded, exponent.fma(math.log(2), log_mantissa + lost)))


def _log1p_or_log_of_twice(excess: Value, x: Value) -> Value:
    huge = x > _HUGE
    return log1p(huge.where(x, excess)) + huge.where(math.log(2), x.builder.const(0, x.dtype))


def asinh(x: Value) -> Value:
    size, square = abs(x), x * x
    return copysign(_log1p_or_log_of_twice(size + square / (sqrt(square + 1) + 1), size), x)


def acosh(x: Value) -> Value:
    excess = x - 1
    return (x < 1).where(math.nan, _log1p_or_log_of_twice(excess + sqrt(excess.fma(excess, excess * 2)), x))


def atanh(x: Value) -> Value:
    size = abs(x)
    twice = size * 2
    # 2 x / (1 - x), written so that for small x the rounding of the quotient hardly counts.
    return copysign(log1p(twice + twice * size / (-size + 1)) * 0.5, x)


def power(base: Value, exponent: Value) -> Value:
    dtype, bias = base.dtype, EXPONENT_BIAS[base.dtype]
    size = abs(base)
    octaves, log_mantissa = _log_parts(size)
    log2_mantissa = log_mantissa * LOG2_E
    # The leading bits of the exponent times the octaves is exact, so its whole part splits off without error.
    leading = (exponent.bits_as(SAME_WIDTH_INT[dtype]) & -(1 << 12)).bits_as(dtype)
    product = leading * octaves
    whole = floor(product)
    rest = exponent.fma(log2_mantissa, (exponent - leading).fma(octaves, product - whole))
    carry = floor(rest)
    whole = (whole + carry).at_least(2 - 2 * bias).at_most(2 * bias)
    half = floor(whole * 0.5)
    result = polynomial(rest - carry, EXP2[dtype]) * power_of_two(half) * power_of_two(whole - half)

    rough = exponent * _or_log_limits(size, octaves + log2_mantissa)
    result = (abs(rough) < 2 * bias).where(result, (rough < 0).where(0, rough * math.inf))
    is_whole = floor(exponent).equals(exponent)
    is_odd = is_whole & ~floor(exponent * 0.5).equals(exponent * 0.5)
    result = (size.equals(1) & (abs(exponent) >= math.inf)).where(1, result)
    result = (has_sign_bit(base) & is_odd).where(-result, result)
    result = ((base < 0) & (size < math.inf) & ~is_whole).where(math.nan, result)
    return (exponent.equals(0) | base.equals(1)).where(1, exponent.equals(1).where(base, result))
