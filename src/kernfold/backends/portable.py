"""Routines on the bits of numbers, the same for both back ends."""

import math
from typing import Final

from kernfold.formula.dtypes import FLOAT32, INT32, ITEMSIZE, SAME_WIDTH_INT
from kernfold.schedule.ir import Cell, Library, Value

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


def round_to_even(x: Value) -> Value:
    return x.builder.call("rint", x)


def _nextafter(x: Value, towards: Value) -> Value:
    bits = x.bits_as(SAME_WIDTH_INT[x.dtype])
    stepped = ((x < towards) ^ (x < 0)).where(bits + 1, bits - 1).bits_as(x.dtype)
    smallest = x.builder.const(1, bits.dtype).bits_as(x.dtype)
    moved = x.equals(0).where(copysign(smallest, towards), stepped)
    return ((x < towards) | (x > towards)).where(moved, x.equals(x).where(towards, x))


def _integer_power(base: Value, exponent: Value) -> Value:
    b = base.builder
    result, square, left = Cell(b.const(1, base.dtype)), Cell(base), Cell(exponent)
    for _ in b.loop(0, 8 * ITEMSIZE[base.dtype] - 1):
        with b.when(~left.get().equals(0)):
            result.set((left.get() & 1).equals(0).where(result.get(), result.get() * square.get()))
            square.set(square.get() * square.get())
            left.set(left.get() >> 1)
    # The low bits of a negative exponent give the right power of 1 and -1.
    power = ((exponent < 0) & ~abs(base).equals(1)).where(0, result.get())
    return power if base.ref.varying or exponent.ref.varying else power.first_lane()


PORTABLE: Final[Library] = {
    "copysign": copysign,
    "nextafter": _nextafter,
    "integer_power": _integer_power,
    "round_down": lambda x: x.builder.op("floor", x),
    "round_up": lambda x: x.builder.call("ceil", x),
    "round_inwards": lambda x: x.builder.call("trunc", x),
    "round_to_even": round_to_even,
    "round_to_float16": _round_to_float16,
    "round_to_bfloat16": _round_to_bfloat16,
}
