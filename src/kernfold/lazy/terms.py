"""The operations that a user has written, with the arrays they hold. Building one is on every call's path."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, Final

import numpy as np

from kernfold import frameworks
from kernfold.formula.dtypes import BOOL, FLOAT64, FLOATS, INT64, KIND_RANK, LARGEST, as_python
from kernfold.formula.node import COL, COMPARISONS, ROW, Shape
from kernfold.formula.ops import OPS, Takes
from kernfold.frameworks.numpy import NUMPY
from kernfold.frameworks.place import ArrayInfo, Place
from kernfold.lazy.layout import Layout, broadcast_layouts, plain_layout, points_layout, summed_layout, whole_number

# The operation, the dtype that it computes in, and its attribute: all that generated code depends on.
Step = tuple[str, str, Any]

# Larger exponents are passed at run time.
LARGEST_FIXED_EXPONENT: Final = 64
_VERBS: Final = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "where": "select between"}
_NUMBER_DTYPES: Final = {bool: BOOL, int: INT64, float: FLOAT64}
_REAL_NUMBERS: Final = (int, float, np.integer, np.floating)
_ANY_LAYOUT: Final = Layout((), 1, 1, ())
# How much say an operand has in the dtype: a weaker one counts only if it is of a higher kind.
_ARRAY, _SCALAR_ARRAY, _NUMBER = range(3)


class Term:
    """`held` is the number or the array of a leaf, and `info` what the array was like when it was taken."""

    __slots__ = ("args", "dtype", "held", "info", "layout", "place", "step")

    held: Any
    info: ArrayInfo

    def __init__(self, step: Step, args: tuple[Term, ...], layout: Layout, dtype: str, place: Place | None) -> None:
        self.step, self.args, self.layout, self.dtype, self.place = step, args, layout, dtype, place


def array_term(array: Any, info: ArrayInfo, layout: Layout) -> Term:
    place, _, dtype = info
    _, rows, cols, value = layout
    # An axis of length 1 is broadcast, so the array does not vary along it.
    term = Term(("array", dtype, ((ROW,) * (rows != 1) + (COL,) * (cols != 1), value)), (), layout, dtype, place)
    term.held, term.info = array, info
    return term


def _number_term(value: float, dtype: str) -> Term:
    term = Term(("number", dtype, None), (), _ANY_LAYOUT, dtype, None)
    if dtype in FLOATS:
        term.held = float(value)
    elif dtype == BOOL or -LARGEST[dtype] - 1 <= value <= LARGEST[dtype]:
        term.held = as_python(value, dtype)
    else:
        raise ValueError(f"The number {value} does not fit in {dtype}. Convert the lazy array with .astype first.")
    return term


def as_array(value: Any, place: Place | None = None, float_dtype: str = FLOAT64) -> tuple[Any, ArrayInfo]:
    info = frameworks.inspect(value)
    if info is None and isinstance(value, list | tuple):
        place = place or NUMPY
        value = place.from_list(value, float_dtype if float_dtype in FLOATS else place.default_float())
        info = frameworks.inspect(value)
    if info is None:
        raise TypeError(f"Cannot take a {type(value).__name__} here. Pass a NumPy array, a torch tensor or a list.")
    return value, info


def points_term(points: Any, axis: int, pair_axis: int) -> Term:
    array, info = as_array(points)
    return array_term(array, info, points_layout(info[1], whole_number(axis, "axis"), pair_axis))


def index_term(count: int, pair_axis: int) -> Term:
    layout = Layout((), count if pair_axis == ROW else 1, count if pair_axis == COL else 1, ())
    # A lone index is broadcast: it is 0 for every pair.
    return Term(("index", INT64, pair_axis) if count != 1 else ("const", INT64, 0), (), layout, INT64, None)


def shared_place(first: Place | None, second: Place | None, a: Shape, b: Shape) -> Place | None:
    if first is second or second is None:
        return first
    if first is None:
        return second
    if first.framework != second.framework:
        remedy = "Convert one of them, for instance with torch.as_tensor."
    else:
        remedy = "Move them to one device with .to(device)."
    raise ValueError(f"Cannot mix an array of shape {a} ({first}) with one of shape {b} ({second}). {remedy}")


def _has_default_float(term: Term) -> bool:
    """Whether a term of indices and numbers alone is float64 only because it has met no framework yet."""
    if term.place is not None or term.dtype != FLOAT64:
        return False
    found = {term}
    pending = [term]
    while pending:
        new = {arg for arg in pending.pop().args if arg.dtype == FLOAT64} - found
        found |= new
        pending += new
    return all(each.step[0] != "cast" for each in found)


def _plain_term(array: Any, info: ArrayInfo, trailing: int) -> Term:
    place, shape, dtype = info
    layout = plain_layout(shape, trailing)
    if layout.rows <= 1 or layout.cols <= 1:
        return array_term(array, info, layout)
    # A broadcast view would otherwise be copied at the size of all pairs.
    array, info = as_array(place.without_repeats(array, len(shape) - trailing))
    return Term(
        ("cast", dtype, None), (array_term(array, info, plain_layout(info[1], trailing)),), layout, dtype, place
    )


def _adopt(operand: Any, lead: Term) -> tuple[Term | float, int]:
    """A term or a Python number for anything that may be an operand beside `lead`, and its say in the dtype."""
    weak_scalars = (lead.place or NUMPY).scalars_are_weak
    if isinstance(operand, Term):
        return operand, _NUMBER if weak_scalars and _has_default_float(operand) else _ARRAY
    if isinstance(operand, np.generic) and operand.dtype.kind in "biuf":
        number = float(operand) if isinstance(operand, np.floating) else operand.item()
        if weak_scalars or operand.dtype.name not in KIND_RANK:
            return number, _NUMBER
        term = _number_term(number, operand.dtype.name)
        term.layout = plain_layout((), len(lead.layout.value))
        return term, _ARRAY
    for kind in _NUMBER_DTYPES:
        if isinstance(operand, kind):
            return kind(operand), _NUMBER
    array, info = as_array(operand, lead.place)
    place, shape, _ = info
    say = _ARRAY
    if place.scalars_are_weak:
        say = _NUMBER if isinstance(operand, list | tuple) else _ARRAY if shape else _SCALAR_ARRAY
    if lead.place not in (None, place) and (moved := lead.place.welcome(array, place)) is not None:
        array, info = as_array(moved)
    return _plain_term(array, info, len(lead.layout.value)), say


def product_dtype(term: Term, place: Place, dtype: str) -> str:
    """That of `term` times an array of `place` and `dtype`."""
    is_weak = place.scalars_are_weak and _has_default_float(term)
    return place.common_dtype(place.default_float() if is_weak else term.dtype, dtype)


def _promoted(operands: Sequence[tuple[Term | float, int]], place: Place) -> str:
    dtype = None
    for level in (_ARRAY, _SCALAR_ARRAY, _NUMBER):
        dtypes = [x.dtype if isinstance(x, Term) else _NUMBER_DTYPES[type(x)] for x, say in operands if say == level]
        if dtypes:
            joint = dtypes[0] if len(set(dtypes)) == 1 else reduce(place.common_dtype, dtypes)
            if dtype is None or KIND_RANK[joint] > KIND_RANK[dtype]:
                dtype = place.default_float() if level == _NUMBER and joint in FLOATS else joint
    assert dtype is not None
    return dtype


def _computing_dtype(name: str, dtype: str, place: Place) -> str:
    takes = OPS[name].takes
    if takes is Takes.BOOLEANS and dtype != BOOL:
        raise TypeError(f"The logical `{name}` takes booleans, not {dtype}. Compare first, as in (K > 0) & (K < 1).")
    if takes is Takes.BITS and dtype in FLOATS:
        raise TypeError(f"`{name}` takes booleans or integers, not {dtype}. Compare first, as in (K > 0) & (K < 1).")
    if takes is Takes.NUMBERS and dtype == BOOL:
        raise TypeError(f"`{name}` does not take booleans. Use ~ or ^, or convert with .astype.")
    if name == "pow" and dtype not in FLOATS:
        raise TypeError(f"Cannot raise {dtype} to this power. Convert the base with .astype('float64').")
    return place.default_float() if takes is Takes.FLOATS and dtype not in FLOATS else dtype


def elementwise(name: str, *operands: Any) -> Term:
    """A primitive on operands of any kind, at least one of them a term."""
    lazy = [operand for operand in operands if isinstance(operand, Term)]
    lead = next((term for term in lazy if term.place is not None), lazy[0])
    if lead.place is None and (info := next(filter(None, map(frameworks.inspect, operands)), None)):
        # An array among the operands decides whose rules apply.
        lead = Term(lead.step, lead.args, lead.layout, lead.dtype, info[0])
    adopted = [_adopt(operand, lead) for operand in operands]
    layout, place = lead.layout, lead.place
    for term, _ in adopted:
        if isinstance(term, Term) and term is not lead:
            place = shared_place(place, term.place, layout.shape, term.layout.shape)
            pair = (term.layout, layout) if term is adopted[0][0] else (layout, term.layout)
            layout = broadcast_layouts(*pair, _VERBS.get(name, "combine"))
    rules = place or NUMPY
    dtypes = [_computing_dtype(name, _promoted(adopted[name == "where" :], rules), rules)] * len(adopted)
    if name == "where":
        dtypes[0] = BOOL
    args = (x if isinstance(x, Term) else _number_term(x, dtype) for (x, _), dtype in zip(adopted, dtypes, strict=True))
    return Term((name, dtypes[-1], None), tuple(args), layout, BOOL if name in COMPARISONS else dtypes[-1], place)


def unary(name: str, term: Term) -> Term:
    """`elementwise` for a function from floats to floats, with a short cut for the usual case."""
    if term.dtype in FLOATS:
        return Term((name, term.dtype, None), (term,), term.layout, term.dtype, term.place)
    return elementwise(name, term)


def arithmetic(name: str, term: Term, other: Any, reflected: bool = False) -> Term:
    """`elementwise` for + - * /, with short cuts for the usual cases."""
    dtype, kind = term.dtype, type(other)
    if dtype in FLOATS and (kind is float or kind is int):
        layout, other = term.layout, _number_term(other, dtype)
    elif dtype in FLOATS and kind is Term and other.dtype == dtype and other.place is term.place and not reflected:
        layout = broadcast_layouts(term.layout, other.layout, _VERBS[name])
    else:
        return elementwise(name, other, term) if reflected else elementwise(name, term, other)
    return Term((name, dtype, None), (other, term) if reflected else (term, other), layout, dtype, term.place)


def power(base: Term, exponent: Any) -> Term:
    is_number = isinstance(exponent, _REAL_NUMBERS)
    if not (is_number and abs(exponent) <= LARGEST_FIXED_EXPONENT and float(2 * exponent).is_integer()):
        return elementwise("pow", base, exponent)
    dtype = base.dtype
    if dtype not in FLOATS or isinstance(exponent, np.generic):
        dtype = _promoted([(base, _ARRAY), _adopt(exponent, base)], base.place or NUMPY)
        if dtype == BOOL:
            dtype = INT64
        if dtype not in FLOATS and exponent < 0:
            raise ValueError(f"Cannot raise integers to the power {exponent}. Write it as {float(exponent)}.")
    return Term(("fixed_power", dtype, float(exponent)), (base,), base.layout, dtype, base.place)


def converted(term: Term, dtype: str) -> Term:
    return term if term.dtype == dtype else Term(("cast", dtype, None), (term,), term.layout, dtype, term.place)


def floating(term: Term) -> Term:
    return term if term.dtype in FLOATS else converted(term, (term.place or NUMPY).default_float())


def summable(term: Term) -> Term:
    return term if term.dtype in FLOATS else converted(term, INT64)


def reshaped(term: Term, value: Shape) -> Term:
    return Term(("reshape", term.dtype, value), (term,), term.layout.with_value(value), term.dtype, term.place)


def trailing_sum(term: Term, axes: tuple[int, ...], keepdims: bool) -> Term:
    """`axes` count from the first trailing axis."""
    term = summable(term)
    layout = summed_layout(term.layout, axes, keepdims)
    return Term(("sum", term.dtype, (axes, layout.value)), (term,), layout, term.dtype, term.place)


def softmax(term: Term, pair_axis: int) -> Term:
    term = floating(term)
    return Term(("softmax", term.dtype, pair_axis), (term,), term.layout, term.dtype, term.place)


def transposed(term: Term) -> Term:
    if term.step[0] == "softmax":
        # Kept on top, where a product can fuse with it.
        return softmax(transposed(term.args[0]), ROW + COL - term.step[2])
    return Term(("transpose", term.dtype, None), (term,), term.layout.transposed(), term.dtype, term.place)
