"""Reductions of terms: their checks, and results shaped as dense code shapes them."""

from functools import lru_cache
from typing import Any, Final

import numpy as np

from kernfold.formula.dtypes import BOOL, FLOATS
from kernfold.formula.node import COL, ROW, Shape
from kernfold.frameworks.numpy import NUMPY
from kernfold.frameworks.totals import total_to_shape
from kernfold.lazy import terms
from kernfold.lazy.calls import Call, prepare
from kernfold.lazy.layout import Layout, axis_position, pair_axis, points_layout, whole_number
from kernfold.lazy.terms import Term
from kernfold.lazy.translate import Request
from kernfold.problem.reductions import Dense, KMin, LogSumExp, Max, Min, Reduction, SoftmaxSum, Sum

ALONG_ONE_AXIS: Final[dict[str, tuple[type[Reduction], tuple[str, ...]]]] = {
    "sum": (Sum, ("value",)),
    "logsumexp": (LogSumExp, ("value",)),
    "min": (Min, ("value",)),
    "max": (Max, ("value",)),
    "argmin": (Min, ("index",)),
    "argmax": (Max, ("index",)),
    "kmin": (KMin, ("value", "index")),
}


def _check_selection(term: Term, name: str, length: int, k: int) -> None:
    shape = term.layout.shape
    if term.dtype == BOOL or (name == "kmin" and term.dtype not in FLOATS):
        raise TypeError(f"{name} does not take {term.dtype} (shape {shape}). Convert with .astype('float64') first.")
    if name == "kmin" and not 1 <= k <= length:
        remedy = f"Choose k from 1 to {length}." if length else "Check that there are points to choose from."
        raise ValueError(f"Cannot take the k = {k} smallest of {length} values (shape {shape}). {remedy}")
    if not length:
        raise ValueError(f"Cannot take {name} over an empty axis (shape {shape}). Check that there are points.")


def reduction_call(term: Term, name: str, axis: int, device: object, k: Any = 0) -> Call:
    """`axis` is ROW or COL."""
    kind, keep = ALONG_ONE_AXIS[name]
    if kind is Sum:
        term = terms.summable(term)
    elif kind is LogSumExp:
        term = terms.floating(term)
    else:
        k = whole_number(k, "k")
        _check_selection(term, name, term.layout.length(axis), k)
    return prepare([term], term.layout, term.place, Request(kind, axis, keep, k), device)


def along_pair_axis(term: Term, name: str, axis: Any, keepdims: bool, device: object) -> Any:
    which = pair_axis(term.layout, axis, name)
    (result,) = reduction_call(term, name, which, device).run()
    return result.reshape(term.layout.reduced(which).shape) if keepdims else result


def kmin(term: Term, k: Any, axis: Any, device: object) -> tuple[Any, Any]:
    which, at = pair_axis(term.layout, axis, "kmin"), term.layout.row_axis
    values, indices = reduction_call(term, "kmin", which, device, k).run()
    return (values, indices) if which == COL else (values.swapaxes(at, at + 1), indices.swapaxes(at, at + 1))


def total(term: Term, axis: Any, keepdims: bool, device: object) -> Any:
    """A term if only trailing axes are summed, else an array."""
    layout = term.layout
    if type(axis) is int and -len(layout.value) <= axis < 0:
        return terms.trailing_sum(term, (axis + len(layout.value),), keepdims)
    shape, first = layout.shape, layout.row_axis
    given = range(len(shape)) if axis is None else axis if isinstance(axis, tuple | list) else (axis,)
    axes = sorted([axis_position(one, shape) for one in given])
    if len(set(axes)) != len(axes):
        raise ValueError(f"The axes {axis} of shape {shape} name one axis twice. Name each once.")
    trailing = tuple([one - first - 2 for one in axes if one > first + 1])
    if len(trailing) == len(axes):
        return terms.trailing_sum(term, trailing, keepdims)
    if first not in axes and first + 1 not in axes:
        raise ValueError(
            f"Cannot sum over batch axes alone (axis {axis} of shape {shape}). "
            f"Sum over a pair axis, {first} or {first + 1}, as well."
        )
    if trailing:
        term = terms.trailing_sum(term, trailing, keepdims=True)
    which = COL if first + 1 in axes else ROW
    call = reduction_call(term, "sum", which, device)
    (result,) = call.run()
    if len(axes) == 1 and not keepdims:
        return result
    kept = tuple(1 if position in axes else length for position, length in enumerate(shape))
    result = total_to_shape(
        call.place, result.reshape(term.layout.reduced(which).shape), kept, call.problem.results[0].dtype, call.gpu
    )
    result = result.reshape(kept if keepdims else [length for at, length in enumerate(shape) if at not in axes])
    return result[()] if call.place is NUMPY else result


def dense(term: Term, device: object) -> Any:
    # Lanes run along the axis that is not reduced, which should be the one that is adjacent in memory.
    return prepare([term], term.layout, term.place, Request(Dense, ROW), device).run()[0]


@lru_cache(maxsize=1024)
def _product_layouts(layout: Layout, shape: Shape, on_the_left: bool) -> tuple[Layout, Layout]:
    """Those of the plain array and of the product's pairs, once both factors of `plain @ lazy` are transposed."""
    shapes = (shape, layout.shape) if on_the_left else (layout.shape, shape)
    refusal = "Cannot take the matrix product of shapes {} and {}".format(*shapes)
    if layout.value:
        raise ValueError(f"{refusal}: the lazy array must hold one number a pair. Remove trailing axes with .sum(-1).")
    if on_the_left:
        layout, shape = layout.transposed(), shape[:-2] + shape[:-3:-1]
    values = points_layout(shape, -2, COL) if shape else None
    if values is None or values.cols != layout.cols:
        raise ValueError(f"{refusal}: the plain array needs {layout.cols} entries along the summed axis. Missing a .T?")
    try:
        return values, layout._replace(batch=np.broadcast_shapes(layout.batch, values.batch))
    except ValueError:
        raise ValueError(f"{refusal}: batch axes must match or be 1. Check the axes before the last two.") from None


_SUM_OVER_COLUMNS: Final = Request(Sum, COL)


def product_call(term: Term, other: Any, device: object, on_the_left: bool = False) -> Call:
    """`term @ other`, or the transpose of `other @ term`."""
    if isinstance(other, Term):
        raise TypeError(
            f"Cannot multiply two lazy arrays, of shapes {term.layout.shape} and {other.layout.shape}, as matrices. "
            "Apply them one after the other, as in K1 @ (K2 @ b)."
        )
    array, info = terms.as_array(other, term.place, term.dtype)
    place, shape, dtype = info
    if term.place is not place:
        terms.shared_place(term.place, place, term.layout.shape, shape)
    values_layout, layout = _product_layouts(term.layout, shape, on_the_left)
    if on_the_left:
        term = terms.transposed(term)
        if len(shape) > 1:
            array, info = terms.as_array(array.swapaxes(-1, -2))
    values = terms.array_term(array, info, values_layout)
    if dtype != term.dtype:
        dtype = terms.product_dtype(term, place, dtype)
    if dtype == BOOL:
        raise TypeError("Cannot take the matrix product of two boolean arrays. Convert one to a number type.")
    if term.step[0] == "softmax" and term.step[2] == COL:
        formulas = [terms.converted(term.args[0], dtype), terms.converted(values, dtype)]
        return prepare(formulas, layout, place, Request(SoftmaxSum, COL), device)
    weighted = Term(("mul", dtype, None), (term, values), layout, dtype, place)
    return prepare([weighted], layout, place, _SUM_OVER_COLUMNS, device)


def product(term: Term, other: Any, device: object, on_the_left: bool = False) -> Any:
    call = product_call(term, other, device, on_the_left)
    (result,) = call.run()
    return result.swapaxes(-1, -2) if on_the_left and call.problem.results[0].shape else result
