"""Exact remainders of floats, and quotients of integers, for which vector units have no instruction."""

import math
from typing import Final

from kernfold.backends.cpu.maths.common import floor, out_of_line
from kernfold.backends.portable import copysign
from kernfold.formula.dtypes import EXPONENT_BIAS, FLOAT64, INT32, INT64
from kernfold.schedule.ir import Cell, Value

# One step of the long division finds this many bits of the quotient.
_STEP: Final = 24
# Enough for the largest float64 over the smallest.
_MOST_STEPS: Final = 88


def _take_away(size: Value, divisor: Value) -> Value:
    """The remainder of two positive float64 whose quotient has at most `_STEP` bits."""
    count = floor(size / divisor)
    # Both products are exact, with or without a fused multiply-add.
    leading = (divisor.bits_as(INT64) & -(1 << 26)).bits_as(FLOAT64)
    rest = count.fma(leading - divisor, count.fma(-leading, size))
    return (size < divisor).where(size, (rest < 0).where(rest + divisor, rest))


def _long_division(size: Value, divisor: Value) -> Value:
    b, rest = size.builder, Cell(size)
    for step in b.loop(0, _MOST_STEPS):
        # The whole scale would overflow, so it is applied in thirds.
        octaves = (-step.cast(INT64) + (_MOST_STEPS - 1)) * (_STEP // 3)
        third = ((octaves + EXPONENT_BIAS[FLOAT64]) << 52).bits_as(FLOAT64)
        multiple = divisor * third * third * third
        with b.when(rest.get() >= multiple):
            rest.set(_take_away(rest.get(), multiple))
    return rest.get()


def fmod(x: Value, y: Value) -> Value:
    size, divisor = abs(x).cast(FLOAT64), abs(y).cast(FLOAT64)
    rest = Cell(_take_away(size, divisor))
    with x.builder.when((size >= divisor * 2.0**_STEP) & (size < math.inf) & (divisor > 0)):
        rest.set(out_of_line(_long_division, size, divisor))
    return copysign(rest.get().cast(x.dtype), x)


def _divide_each(x: Value, y: Value) -> Value:
    return x / y


def quotient(x: Value, y: Value) -> Value:
    """A float64 quotient never rounds up to a whole number, while the dividend has under 53 bits."""
    wide = x.cast(FLOAT64)
    truncated = (wide / y.cast(FLOAT64)).cast(x.dtype)
    if x.dtype == INT32:
        return truncated
    result = Cell(truncated)
    with x.builder.when(abs(wide) >= 2.0**52):
        result.set(out_of_line(_divide_each, x, y))
    return result.get()
