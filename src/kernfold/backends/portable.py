"""Routines on the bits of numbers, the same for both back ends."""

import math
from typing import Final

from kernfold.formula.dtypes import FLOAT32, INT32
from kernfold.schedule.ir import Library, Value

_EXPONENT_FIELD: Final = 0x7F800000
_LARGEST_FLOAT16: Final = 65504


def copysign(size: Value, sign: Value) -> Value:
    return size.builder.call("copysign", size, sign)


def _round_to_float16(x: Value) -> Value:
    size = abs(x).at_most(2.0**16)
    # Adding a power of two 13 octaves above the value pushes out just the bits that float16 lacks.
    rounder = (size.at_least(2.0**-14).bits_as(INT32) & _EXPONENT_FIELD).bits_as(FLOAT32) * 2.0**13
    rounded = (size + rounder) - rounder
    return copysign((rounded > _LARGEST_FLOAT16).where(math.inf, rounded), x)


def _round_to_bfloat16(x: Value) -> Value:
    bits = x.bits_as(INT32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
    return x.equals(x).where(rounded.bits_as(FLOAT32), math.nan)


PORTABLE: Final[Library] = {"round_to_float16": _round_to_float16, "round_to_bfloat16": _round_to_bfloat16}
