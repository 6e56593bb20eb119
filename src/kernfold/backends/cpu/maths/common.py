"""The pieces that the maths routines share."""

from collections.abc import Callable, Sequence

from kernfold.formula.dtypes import EXPONENT_BIAS, MANTISSA_BITS, SAME_WIDTH_INT
from kernfold.schedule.ir import Cell, Value


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.fma(coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        result = result.fma(x, coefficient)
    return result


def floor(x: Value) -> Value:
    return x.builder.op("floor", x)


def sqrt(x: Value) -> Value:
    return x.builder.op("sqrt", x)


def has_sign_bit(x: Value) -> Value:
    return x.bits_as(SAME_WIDTH_INT[x.dtype]) < 0


def power_of_two(whole: Value) -> Value:
    """2^whole; 0 at minus the exponent bias, and infinity one above the bias."""
    bits = MANTISSA_BITS[whole.dtype]
    # The sum has the biased exponent in its lowest bits.
    biased = whole + (2.0**bits + EXPONENT_BIAS[whole.dtype])
    return (biased.bits_as(SAME_WIDTH_INT[whole.dtype]) << bits).bits_as(whole.dtype)


def on_vectors(function: Callable[..., Value]) -> Callable[..., Value]:
    """Extends a routine for vectors to uniform values, with the same bits."""

    def extended(*args: Value) -> Value:
        if any(arg.ref.varying for arg in args):
            return function(*args)
        return function(*(Cell(arg).get() for arg in args)).first_lane()

    return extended


def out_of_line(function: Callable[..., Value], *args: Value) -> Value:
    """A call of a long routine that seldom runs, so that it is compiled once and not at each use."""
    name = ".".join([function.__name__, *(arg.dtype for arg in args)])
    return args[0].builder.subroutine(name, function, args, library={})
