"""Constants, masks, activations and complex numbers from their parts."""

import math
from collections.abc import Callable
from typing import Any, Final

import numpy as np

from kernfold.formula.dtypes import COMPLEXES, INEXACT, complex_of
from kernfold.lazy import terms
from kernfold.lazy.array import LazyArray
from kernfold.lazy.elementwise import where
from kernfold.lazy.functions import stack
from kernfold.lazy.terms import Term

_LARGEST_BFLOAT16: Final = (2 - 2**-7) * 2.0**127


def _full_like(x: LazyArray, fill_value: Any, dtype: Any = None) -> LazyArray:
    dtype = x._term.dtype if dtype is None else dtype
    return where(False, x.isnan().astype(dtype), fill_value).astype(dtype)


def _masked_fill(x: Any, mask: Any, value: Any) -> LazyArray:
    filled = where(mask, value, x)
    return LazyArray(terms.converted(filled._term, terms.dtype_name(x.dtype)))


def _from_parts(real: Any, imag: Any) -> LazyArray:
    """Not `real + 1j * imag`, which would pass on neither infinities nor the sign of a zero."""
    joint = terms.floating(terms.elementwise("add", *(getattr(part, "_term", part) for part in (real, imag))))
    parts = [where(True, part, LazyArray(joint))._term for part in (real, imag)]
    dtype = complex_of(joint.dtype)
    if joint.dtype in COMPLEXES:
        raise TypeError(f"The parts of a complex number must be real, not {dtype}. Take .real first.")
    return LazyArray(Term(("complex", dtype, None), tuple(map(terms.widened, parts)), joint.layout, dtype, joint.place))


def _by_part(function: Callable[[LazyArray], LazyArray], x: LazyArray) -> LazyArray:
    if x._term.dtype in COMPLEXES:
        return _from_parts(function(x.real), function(x.imag))
    return function(x) if x._term.dtype in INEXACT else x


def _detach(x: LazyArray) -> LazyArray:
    return LazyArray(terms.derived(x._term, "detach")) if x._term.dtype in INEXACT else x


def _nan_to_num(x: LazyArray, nan: float = 0, posinf: float | None = None, neginf: float | None = None) -> LazyArray:
    def finite(part: LazyArray) -> LazyArray:
        dtype = part._term.dtype
        largest = _LARGEST_BFLOAT16 if dtype == "bfloat16" else float(np.finfo(dtype).max)
        bounded = where(part == math.inf, largest if posinf is None else posinf, part)
        return where(part.isnan(), nan, where(part == -math.inf, -largest if neginf is None else neginf, bounded))

    return _by_part(finite, x)


def _view_as_complex(x: LazyArray) -> LazyArray:
    if x._term.layout.value[-1:] != (2,):
        raise ValueError(f"Cannot view shape {x.shape} as complex. Give it a last trailing axis of length 2.")
    return _from_parts(x[..., 0], x[..., 1])


def _normal_cdf(x: LazyArray) -> LazyArray:
    return (x * -math.sqrt(0.5)).erfc() * 0.5


def _gelu(x: LazyArray, approximate: str = "none") -> LazyArray:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"Unknown approximation {approximate!r} of gelu. Pass 'none' or 'tanh'.")
    # Half of 1 + tanh(u) is sigmoid(2 u), which does not cancel.
    return x * (_normal_cdf(x) if approximate == "none" else (math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)).sigmoid())


def _activation(name: str, function: Callable[..., LazyArray]) -> Callable[..., LazyArray]:
    def checked(x: LazyArray, *args: Any, inplace: bool = False, **options: Any) -> LazyArray:
        if inplace:
            raise TypeError(f"Lazy arrays do not support `{name}` in place. Leave out inplace=True.")
        return function(x, *args, **options)

    return checked


FUNCTIONS: Final[dict[str, Callable[..., Any]]] = {
    "copy clone": lambda x: x,
    "detach": _detach,
    "full_like": _full_like,
    "zeros_like": lambda x, dtype=None: _full_like(x, False, dtype),
    "ones_like": lambda x, dtype=None: _full_like(x, True, dtype),
    "masked_fill": _masked_fill,
    "nan_to_num": _nan_to_num,
    "numpy_nan_to_num": lambda x, copy=True, *args, **options: _nan_to_num(x, *args, **options),
    "fabs": lambda x: LazyArray(terms.floating(x._term)).abs(),
    "is_complex iscomplexobj": lambda x: x._term.dtype in COMPLEXES,
    "isrealobj": lambda x: x._term.dtype not in COMPLEXES,
    "complex": _from_parts,
    "polar": lambda size, angle: _from_parts(size * angle.cos(), size * angle.sin()),
    "view_as_real": lambda x: stack([x.real, x.imag], -1),
    "view_as_complex": _view_as_complex,
    "ndtr special_ndtr": _normal_cdf,
    "log_sigmoid log_expit": lambda x: -(-x).softplus(),
    "gelu": _gelu,
    "silu": _activation("silu", lambda x: x * x.sigmoid()),
    "leaky_relu": _activation("leaky_relu", lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope)),
    "elu": _activation("elu", lambda x, alpha=1.0: where(x > 0, x, x.expm1() * alpha)),
}
