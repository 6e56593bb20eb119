"""Values that lie in memory in another type than kernels compute them in."""

from typing import Final

from kernfold.formula.dtypes import BOOL, FLOAT32, INT32, INT64
from kernfold.schedule.ir import Value

_READ_AS: Final = {"float16": "uint16", "bfloat16": "uint16", "uint32": INT32}


def held_dtype(dtype: str) -> str:
    """Of a value that a kernel leaves in a tile, a table or scratch memory. A boolean takes a whole word."""
    return INT32 if dtype == BOOL else dtype


def pointer_dtype(stored: str) -> str:
    return f"*{_READ_AS.get(stored, stored)}"


def _from_float16(bits: Value) -> Value:
    size = bits & 0x7FFF
    rebias = (size < 0x7C00).where(bits.builder.const(112 << 23, INT32), 224 << 23)
    # Subnormal numbers go through an integer: as subnormal float32 they would be slow, or flushed.
    subnormal = (size.cast(FLOAT32) * 2.0**-24).bits_as(INT32)
    return ((size < 0x400).where(subnormal, (size << 13) + rebias) | ((bits ^ size) << 16)).bits_as(FLOAT32)


def widened(loaded: Value, stored: str) -> Value:
    """The number that was loaded through a pointer of `pointer_dtype(stored)`."""
    if stored == "float16":
        return _from_float16(loaded)
    if stored == "bfloat16":
        return (loaded << 16).bits_as(FLOAT32)
    return loaded.cast(INT64) & 0xFFFFFFFF if stored == "uint32" else loaded
