"""What nvcc takes from the host's C library. NVRTC has the functions that work on a GPU, but no types or macros."""

import math
import re
from collections.abc import Mapping
from typing import Final

import numpy as np

# As in NVIDIA's C++ library, which declares them again.
_WIDTHS: Final = {8: "char", 16: "short", 32: "int", 64: "long long", "ptr": "long long"}
_INTEGERS: Final = {
    f"{prefix}int{bits}_t": f"{sign} {kind}"
    for bits, kind in _WIDTHS.items()
    for prefix, sign in (("", "signed"), ("u", "unsigned"))
}
# A declaration that would conflict with ours.
_OTHERWISE: Final = r"\b(?:typedef\s+{0}\s+{1}\s*;|using\s+{1}\s*=\s*{0}\s*;)"
_OTHER_TYPES: Final = r"(?:(?:(?:un)?signed\s+)?long(?:\s+int)?|char)"

_LIMITS: Final = {"INT8": (8, ""), "INT16": (16, ""), "INT32": (32, ""), "INT": (32, ""), "INT64": (64, "LL")}
_MATHS: Final = {"E": math.e, "LN2": math.log(2), "LN10": math.log(10), "LOG2E": math.log2(math.e), "PI": math.pi}
_ROOTS: Final = {"PI_2": math.pi / 2, "2_SQRTPI": 2 / math.pi**0.5, "SQRT2": 2**0.5, "SQRT1_2": 0.5**0.5}
_MACROS: Final = {
    "INFINITY": "__builtin_bit_cast(float, 0x7f800000)",
    "NAN": "__builtin_bit_cast(float, 0x7fc00000)",
    **{f"M_{name}": value.hex() for name, value in (_MATHS | _ROOTS).items()},
    **{
        f"{prefix}_{name}": float(getattr(np.finfo(dtype), attribute)).hex() + suffix
        for prefix, dtype, suffix in (("FLT", "f4", "f"), ("DBL", "f8", ""))
        for name, attribute in (("MAX", "max"), ("MIN", "tiny"), ("EPSILON", "eps"))
    },
    **{f"{name}_MAX": f"{2 ** (bits - 1) - 1}{suffix}" for name, (bits, suffix) in _LIMITS.items()},
    **{f"{name}_MIN": f"(-{name}_MAX - 1)" for name in _LIMITS},
    **{f"U{name}_MAX": f"{2**bits - 1:#x}{suffix}" for name, (bits, suffix) in _LIMITS.items()},
}
_FUNCTIONS: Final = (
    "abs acos asin atan atan2 cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fabs floor fma fmax fmin fmod hypot "
    "isfinite isinf isnan log log10 log1p log2 pow round sin sinh sqrt tan tanh trunc"
)
_IN_STD: Final = {"math": _FUNCTIONS.split(), "stddef": ["size_t", "ptrdiff_t"], "stdint": [*_INTEGERS, "size_t"]}
_NAMES: Final = ("assert", "float", "limits", "math", "stddef", "stdint", "stdio", "stdlib", "string")

C_HEADERS: Final = {f"{name}.h": "" for name in _NAMES} | {
    f"c{name}": f"namespace std {{{''.join(f'using ::{each};' for each in _IN_STD.get(name, ()))}}}" for name in _NAMES
}


def prelude(code: str, defines: Mapping[str, str]) -> str:
    """What comes before `code`. As options, the `defines` would also rewrite NVRTC's own header."""
    integers = _INTEGERS | {"uint": "unsigned", "ushort": "unsigned short"}
    taken = {name for name in integers if name in code and re.search(_OTHERWISE.format(_OTHER_TYPES, name), code)}
    lines = [
        # Both compilations must see the same code, though one is for debugging.
        "#undef __CUDACC_DEBUG__",
        # NVIDIA's C++ library defines the macros again, and a static kernel looks unused.
        "#pragma nv_diag_suppress 47, 177",
        *(f"typedef {kind} {name};" for name, kind in integers.items() if name not in taken),
        *(f"#define {name} {value}" for name, value in (_MACROS | dict(defines)).items()),
    ]
    return "\n".join([*lines, ""])
