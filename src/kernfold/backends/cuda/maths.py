"""Operations that the GPU does faster than CUDA's own versions."""

from typing import Final

from kernfold.backends.portable import PORTABLE
from kernfold.formula.arithmetic import MODERATE
from kernfold.formula.dtypes import FLOAT32, INT32
from kernfold.schedule.ir import Library, Value

_TOP_EXPONENT_BIT: Final = 1 << 30


def _moderate_div(numerator: Value, divisor: Value) -> Value:
    """The hardware's reciprocal flushes subnormal numbers, so both sides are first scaled away from them."""
    b = divisor.builder
    # 1 / MODERATE for a divisor of 2 or more, else MODERATE: the two differ in just that bit.
    scale = ((divisor.bits_as(INT32) & _TOP_EXPONENT_BIT) ^ b.const(MODERATE, FLOAT32).bits_as(INT32)).bits_as(FLOAT32)
    return b.op("flushing_reciprocal", divisor * scale) * (numerator * scale)


LIBRARY: Final[Library] = {**PORTABLE, "moderate_div": _moderate_div}
