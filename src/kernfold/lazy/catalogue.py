"""Every public elementwise function, on terms: the primitives that have a manual, and those composed of them."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Number
from typing import Any, Final, NamedTuple

import numpy as np

from kernfold.formula.dtypes import BOOL, COMPLEXES, FLOATS, HALVES, INTEGER_RANGE
from kernfold.formula.ops import OPS, Bound, Manual
from kernfold.formula.ops.matern import MATERN_OPS
from kernfold.formula.ops.record import POSITIVES
from kernfold.frameworks import symbolic_kind
from kernfold.frameworks.numpy import NUMPY, NumpyLike
from kernfold.lazy import terms
from kernfold.lazy.layout import whole_number
from kernfold.lazy.terms import Term, elementwise


class Function(NamedTuple):
    """`build` takes operands of any kind, at least one of them a term."""

    manual: Manual
    build: Callable[..., Term]


def _is_integer(term: Term) -> bool:
    return term.dtype in INTEGER_RANGE


def _is_whole(term: Term) -> bool:
    return term.dtype == BOOL or _is_integer(term)


def _arithmetic(name: str, left: Any, right: Any) -> Term:
    if isinstance(left, Term):
        return terms.arithmetic(name, left, right)
    return terms.arithmetic(name, right, left, reflected=True)


def _power(base: Any, exponent: Any) -> Term:
    if isinstance(base, Term) and base.dtype in FLOATS:
        return terms.power(base, exponent)
    is_fixed = isinstance(exponent, int | np.integer) and exponent <= terms.LARGEST_FIXED_EXPONENT
    if not is_fixed and _is_integer(elementwise("mul", base, exponent)):
        return elementwise("integer_power", base, exponent)
    return terms.power(base, exponent) if isinstance(base, Term) else elementwise("pow", base, exponent)


def _shift(name: str, x: Any, count: Any) -> Term:
    if not _is_integer(shifted := elementwise(name, x, count)):
        raise TypeError(f"`{name}` takes integers, not {shifted.dtype}. Convert with .astype first.")
    return shifted


def _nextafter(x: Any, towards: Any) -> Term:
    if (moved := elementwise("nextafter", x, towards)).dtype in HALVES:
        raise TypeError(f"`nextafter` does not take {moved.dtype}, which is computed in float32. Convert with .astype.")
    return moved


def _round(x: Term, decimals: int = 0) -> Term:
    if not whole_number(decimals, "decimals"):
        return elementwise("round", x)
    if _is_whole(x) and decimals > 0:
        return x
    if _is_whole(x) or abs(decimals) > 308:
        raise ValueError(f"Cannot round {x.dtype} to {decimals} decimals. Use floats, and from -308 to 308 decimals.")
    there, back = ("mul", "div") if decimals > 0 else ("div", "mul")
    scale = 10.0 ** abs(decimals)
    return elementwise(back, elementwise("round", elementwise(there, x, scale)), scale)


def _reciprocal(x: Term) -> Term:
    if _is_integer(x) and isinstance(x.place or NUMPY, NumpyLike):
        return elementwise("where", elementwise("eq", elementwise("abs", x), 1), x, 0)
    return elementwise("div", 1, x)


def _clip(x: Any, low: Any = None, high: Any = None) -> Term:
    if not isinstance(x, Term) and not isinstance(low, Term) and low is not None:
        # Each step needs a lazy operand, and only the upper bound is one.
        return elementwise("at_least", elementwise("at_most", x, high), elementwise("at_most", low, high))
    raised = x if low is None else elementwise("at_least", x, low)
    return raised if high is None else elementwise("at_most", raised, high)


def _parts(x: Term) -> list[Term]:
    return [terms.complex_part(x, name) for name in ("real", "imag")]


def _isinf(x: Term) -> Term:
    if x.dtype in COMPLEXES:
        return elementwise("or", *map(_isinf, _parts(x)))
    return elementwise("ne", x, x) if _is_whole(x) else elementwise("eq", elementwise("abs", x), math.inf)


def _isfinite(x: Term) -> Term:
    if x.dtype in COMPLEXES:
        return elementwise("and", *map(_isfinite, _parts(x)))
    return elementwise("eq", x, x) if _is_whole(x) else elementwise("lt", elementwise("abs", x), math.inf)


def _signbit(x: Term) -> Term:
    return elementwise("lt", x if _is_whole(x) else elementwise("copysign", 1.0, x), 0)


def _logical(name: str, *operands: Any) -> Term:
    def truth(operand: Any) -> Any:
        if isinstance(operand, Term):
            return operand if operand.dtype == BOOL else elementwise("ne", operand, 0)
        if isinstance(operand, list | tuple):
            return [truth(item) for item in operand]
        return bool(operand) if isinstance(operand, Number | np.bool_) else terms.as_array(operand)[0] != 0

    return elementwise(name, *map(truth, operands))


def _matern(d2: Term, nu: float) -> Term:
    nu = float(nu) if symbolic_kind(nu) else nu
    if not isinstance(nu, float | np.floating) or nu not in MATERN_OPS:
        raise ValueError(f"The Matern kernel takes nu = 0.5, 1.5 or 2.5, not {nu!r}. For nu = inf, write exp(-d2 / 2).")
    return terms.unary(MATERN_OPS[float(nu)], d2)


_BUILDERS: Final[dict[str, Callable[..., Term]]] = {
    **{name: partial(_arithmetic, name) for name in ("add", "sub", "mul", "div")},
    **{name: partial(_shift, name) for name in ("left_shift", "right_shift")},
    "not": partial(elementwise, "not"),
    "nextafter": _nextafter,
    "pow": _power,
    "round": _round,
}
_COMPOSED: Final = [
    Function(Manual("positive(x)", "`+x`", "positive"), lambda x: x),
    Function(Manual("square(x)", "`x * x`", "square", 0.5), lambda x: terms.power(x, 2)),
    Function(
        Manual("reciprocal(x)", "`1 / x`; truncated for NumPy's integers", "reciprocal", 0.5, ulps_in_sums=3),
        _reciprocal,
    ),
    Function(Manual("greater(x, y)", "`x > y`", "greater", aliases="gt"), lambda x, y: elementwise("lt", y, x)),
    Function(
        Manual("greater_equal(x, y)", "`x >= y`", "greater_equal", aliases="ge"), lambda x, y: elementwise("le", y, x)
    ),
    Function(
        Manual(
            "clip(x, min, max)",
            "`minimum(maximum(x, min), max)`; either bound may be None",
            "clip",
            kinks="At a bound, 1 in x and 0 in the bound",
            aliases="clamp",
        ),
        _clip,
    ),
    Function(Manual("isnan(x)", "Whether x is NaN", "isnan"), lambda x: elementwise("ne", x, x)),
    Function(Manual("isinf(x)", "Whether x is infinite", "isinf"), _isinf),
    Function(Manual("isfinite(x)", "Whether x is neither infinite nor NaN", "isfinite"), _isfinite),
    Function(Manual("signbit(x)", "Whether the sign bit is set, as it is in -0.0", "signbit"), _signbit),
    Function(Manual("logical_and(x, y)", "Whether both are nonzero", "logical_and"), partial(_logical, "and")),
    Function(Manual("logical_or(x, y)", "Whether either is nonzero", "logical_or"), partial(_logical, "or")),
    Function(Manual("logical_xor(x, y)", "Whether just one is nonzero", "logical_xor"), partial(_logical, "xor")),
    Function(Manual("logical_not(x)", "Whether x is 0", "logical_not"), partial(_logical, "not")),
    Function(
        Manual(
            "matern(d2, nu)",
            "The Matern kernel of a squared distance, for nu = 0.5, 1.5 or 2.5",
            ulps=Bound("8 + 5 sqrt(2 nu d2)", lambda r, d2, nu: 8 + 5 * np.sqrt(2 * nu) * np.sqrt(d2)),
            domain=(POSITIVES,),
            kinks="In the points, exact at distance 0 where it exists",
            flushed=2**18,
        ),
        _matern,
    ),
]


def _primitive(name: str, manual: Manual) -> Function:
    general = partial(terms.unary if len(manual.parameters) == 1 else elementwise, name)
    return Function(manual, _BUILDERS.get(name, general))


FUNCTIONS: Final = {
    function.manual.name: function
    for function in [*(_primitive(op.name, op.manual) for op in OPS.values() if op.manual), *_COMPOSED]
}
