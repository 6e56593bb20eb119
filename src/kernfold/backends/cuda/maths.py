"""The GPU's maths functions: CUDA's own, and those that it can do faster."""

from collections.abc import Callable
from typing import Final

from kernfold.backends.portable import PORTABLE
from kernfold.formula.arithmetic import MODERATE
from kernfold.formula.dtypes import FLOAT32, INT32
from kernfold.schedule.ir import Library, Value

_TOP_EXPONENT_BIT: Final = 1 << 30
# Each operation, and its name in CUDA.
_CUDA_NAMES: Final = {"precise_exp": "exp", "capped": "fmin", "floored": "fmax"} | {
    name: name
    for names in (
        "expm1 log2 log10 log1p sinh cosh tanh asinh acosh atanh erf erfc lgamma",
        "tan sinpi cospi asin acos atan atan2 fmod",
    )
    for name in names.split()
}


def _calling(function: str) -> Callable[..., Value]:
    return lambda *args: args[0].builder.call(function, *args)


def _moderate_div(numerator: Value, divisor: Value) -> Value:
    """The hardware's reciprocal flushes subnormal numbers, so both sides are first scaled away from them."""
    b = divisor.builder
    # 1 / MODERATE for a divisor of 2 or more, else MODERATE: the two differ in just that bit.
    scale = ((divisor.bits_as(INT32) & _TOP_EXPONENT_BIT) ^ b.const(MODERATE, FLOAT32).bits_as(INT32)).bits_as(FLOAT32)
    return b.op("flushing_reciprocal", divisor * scale) * (numerator * scale)


def _hypot(a: Value, b: Value) -> Value:
    """CUDA's may be a unit too large even if one side is negligible, and so overflow."""
    longer, shorter = abs(a).at_least(abs(b)), abs(b).at_most(abs(a))
    return (shorter < longer * 2.0**-27).where(longer, a.builder.call("hypot", a, b))


LIBRARY: Final[Library] = {
    **PORTABLE,
    **{op: _calling(function) for op, function in _CUDA_NAMES.items()},
    "hypot": _hypot,
    "moderate_div": _moderate_div,
    "truncated_quotient": Value.__truediv__,
}
