"""Element types, named as NumPy names them: those that kernels compute in, and those that arrays may have."""

import sys
from typing import Final

BOOL: Final = "bool"
INT32: Final = "int32"
INT64: Final = "int64"
FLOAT32: Final = "float32"
FLOAT64: Final = "float64"

FLOATS: Final = frozenset({FLOAT32, FLOAT64})
ITEMSIZE: Final = {BOOL: 1, INT32: 4, INT64: 8, FLOAT32: 4, FLOAT64: 8}
SAME_WIDTH_INT: Final = {FLOAT32: INT32, FLOAT64: INT64}
MANTISSA_BITS: Final = {FLOAT32: 23, FLOAT64: 52}
EXPONENT_BIAS: Final = {FLOAT32: 127, FLOAT64: 1023}
SMALLEST_NORMAL: Final = {FLOAT32: 2.0**-126, FLOAT64: sys.float_info.min}
LARGEST: Final[dict[str, float]] = {
    INT32: 2**31 - 1,
    INT64: 2**63 - 1,
    FLOAT32: (2 - 2.0**-23) * 2.0**127,
    FLOAT64: sys.float_info.max,
}

UINT64: Final = "uint64"
COMPLEX64: Final = "complex64"
COMPLEX128: Final = "complex128"

HALVES: Final = frozenset({"float16", "bfloat16"})
REALS: Final = FLOATS | HALVES
COMPLEXES: Final = frozenset({COMPLEX64, COMPLEX128})
INEXACT: Final = REALS | COMPLEXES
INTEGER_RANGE: Final = {f"int{bits}": range(-(2 ** (bits - 1)), 2 ** (bits - 1)) for bits in (8, 16, 32, 64)} | {
    f"uint{bits}": range(2**bits) for bits in (8, 16, 32, 64)
}
# For each dtype that an array may have, the one that kernels compute in. A complex number is two of them.
WORKING: Final = (
    {BOOL: BOOL}
    | dict.fromkeys(("int8", "uint8", "int16", "uint16", INT32), INT32)
    | dict.fromkeys(("uint32", INT64, UINT64), INT64)
    | dict.fromkeys(("float16", "bfloat16", FLOAT32, COMPLEX64), FLOAT32)
    | dict.fromkeys((FLOAT64, COMPLEX128), FLOAT64)
)
KIND_RANK: Final = {BOOL: 0} | dict.fromkeys(INTEGER_RANGE, 1) | dict.fromkeys(REALS, 2) | dict.fromkeys(COMPLEXES, 3)


def complex_of(dtype: str) -> str:
    """The narrowest complex dtype that holds a float or complex `dtype`."""
    return COMPLEX128 if WORKING[dtype] == FLOAT64 else COMPLEX64


def real_of(dtype: str) -> str:
    return WORKING[dtype] if dtype in COMPLEXES else dtype


def index_dtype(count: int) -> str:
    """The narrowest type that numbers `count` points."""
    return INT32 if count <= LARGEST[INT32] else INT64


def as_python(value: float, dtype: str) -> float:
    """`value` as the Python number of the same kind as `dtype`."""
    return float(value) if dtype in FLOATS else bool(value) if dtype == BOOL else int(value)
