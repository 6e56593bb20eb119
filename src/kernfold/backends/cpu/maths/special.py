"""The error function and the logarithm of the gamma function."""

import math
from typing import Final

from kernfold.backends.cpu.maths.circular import half_turns
from kernfold.backends.cpu.maths.coefficients import ERF, ERFC, LGAMMA, STIRLING
from kernfold.backends.cpu.maths.common import polynomial, power_of_two
from kernfold.backends.cpu.maths.exponential import exp_parts
from kernfold.backends.cpu.maths.logarithm import log
from kernfold.backends.portable import copysign
from kernfold.formula.dtypes import EXPONENT_BIAS, MANTISSA_BITS, SAME_WIDTH_INT
from kernfold.schedule.ir import Cell, Value

_FITTED_UP_TO: Final = 2.75
_STEPS_TO_STIRLING: Final = 5


def _erfc_of_size(x: Value) -> Value:
    dtype = x.dtype
    size = abs(x).at_most(math.sqrt(EXPONENT_BIAS[dtype] * math.log(2)))
    # The square of the leading bits is exact, and the rest of the square is too small for its rounding to count.
    leading = (size.bits_as(SAME_WIDTH_INT[dtype]) & -(1 << (MANTISSA_BITS[dtype] // 2 + 1))).bits_as(dtype)
    octaves, excess = exp_parts(-(leading * leading), (leading - size) * (leading + size))
    # (x - 3) / (x + 3), which near 0 is best found from its distance to -1.
    variable = (size / (size + 3)).fma(2, -1)
    scaled = polynomial(variable, ERFC[dtype]) / (size + 0.5)
    return excess.fma(scaled, scaled) * power_of_two(octaves)


def _erf_below_one(x: Value) -> Value:
    return x.fma(polynomial(x * x, ERF[x.dtype]), x)


def erf(x: Value) -> Value:
    return copysign((abs(x) < 1).where(_erf_below_one(x), -_erfc_of_size(x) + 1), x)


def erfc(x: Value) -> Value:
    tail = _erfc_of_size(x)
    return (abs(x) < 0.5).where(-_erf_below_one(x) + 1, (x < 0).where(-tail + 2, tail))


def _lgamma_of_size(x: Value) -> Value:
    # The recurrence moves x into the range of the fit: up one step, or down a few.
    is_small, is_large = x < _FITTED_UP_TO - 2, x >= _FITTED_UP_TO + _STEPS_TO_STIRLING
    moved, product = x, x.builder.const(1, x.dtype)
    for _ in range(_STEPS_TO_STIRLING):
        steps = moved >= _FITTED_UP_TO
        moved = steps.where(moved - 1, moved)
        product = steps.where(product * moved, product)
    logarithm = log((is_small | is_large).where(x, product))
    from_one = is_small.where(x, moved - 1)
    fitted = from_one * (from_one - 1) * polynomial(from_one - 0.75, LGAMMA[x.dtype])
    inverse = x.builder.op("div", 1, x)
    tail = inverse.fma(polynomial(inverse * inverse, STIRLING[x.dtype]), (math.log(2 * math.pi) - 1) / 2)
    return is_large.where((x - 0.5).fma(logarithm - 1, tail), fitted + is_small.where(-logarithm, logarithm))


def lgamma(x: Value) -> Value:
    positive = _lgamma_of_size(abs(x))
    result = Cell(positive)
    # Nearer to 0, x and -x have the same result.
    is_reflected = (x < -(2.0**-60)) & (x > -math.inf)
    with x.builder.when(is_reflected):
        sine = half_turns(x).sin()
        reflected = -log(abs(x * sine) * (1 / math.pi)) - positive
        result.set(is_reflected.where(sine.equals(0).where(math.inf, reflected), positive))
    return result.get()
