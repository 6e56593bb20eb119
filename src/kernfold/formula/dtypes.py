"""The element types that kernels compute in, named as NumPy names them."""

import sys
from typing import Final

BOOL: Final = "bool"
INT32: Final = "int32"
INT64: Final = "int64"
FLOAT32: Final = "float32"
FLOAT64: Final = "float64"

FLOATS: Final = frozenset({FLOAT32, FLOAT64})
ITEMSIZE: Final = {BOOL: 1, INT32: 4, INT64: 8, FLOAT32: 4, FLOAT64: 8}
KIND_RANK: Final = {BOOL: 0, INT32: 1, INT64: 1, FLOAT32: 2, FLOAT64: 2}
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


def index_dtype(count: int) -> str:
    """The narrowest type that numbers `count` points."""
    return INT32 if count <= LARGEST[INT32] else INT64


def as_python(value: float, dtype: str) -> float:
    """`value` as the Python number of the same kind as `dtype`."""
    return float(value) if dtype in FLOATS else bool(value) if dtype == BOOL else int(value)
