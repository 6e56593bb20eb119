"""Reductions of terms: their checks, and results shaped as dense code shapes them."""

from typing import Any, Final

from kernfold.formula.dtypes import BOOL, FLOATS
from kernfold.formula.node import COL, ROW
from kernfold.frameworks.numpy import NUMPY
from kernfold.frameworks.totals import total_to_shape
from kernfold.lazy import terms
from kernfold.lazy.calls import Call, prepare
from kernfold.lazy.layout import Layout, axis_position, broadcast_layouts, pair_axis, whole_number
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


def product_call(term: Term, other: Any, device: object, on_the_left: bool = False) -> Call:
    """`term @ other`, or the transpose of `other @ term`."""
    layout = term.layout
    if isinstance(other, Term):
        raise TypeError(
            f"Cannot multiply two lazy arrays, of shapes {layout.shape} and {other.layout.shape}, as matrices. "
            "Apply them one after the other, as in K1 @ (K2 @ b)."
        )
    array, info = terms.as_array(other, term.place, term.dtype)
    shape = info.shape
    if on_the_left:
        term = terms.transposed(term)
        if len(shape) > 1:
            array, info = terms.as_array(array.swapaxes(-1, -2))
    at = max(len(shape) - 2, 0)
    if layout.value or not shape or info.shape[at] != term.layout.cols:
        first, second = (shape, layout.shape) if on_the_left else (layout.shape, shape)
        if layout.value:
            reason = "the lazy array must hold one number a pair. Remove its trailing axes with .sum(-1)."
        else:
            reason = f"the plain array needs {term.layout.cols} entries along the summed axis. Is a .T missing?"
        raise ValueError(f"Cannot take the matrix product of shapes {first} and {second}: {reason}")

    values = terms.array_term(array, info, Layout(info.shape[:at], 1, info.shape[at], info.shape[at + 1 :]))
    place = info.place if term.place is info.place else terms.shared_place(term.place, info.place, layout.shape, shape)
    joint = term.layout
    if at:
        joint = broadcast_layouts(joint, values.layout.with_value(()), "multiply")
    dtype = term.dtype if term.dtype == info.dtype else info.place.common_dtype(term.dtype, info.dtype)
    if dtype == BOOL:
        raise TypeError("Cannot take the matrix product of two boolean arrays. Convert one to a number type.")
    if term.step[0] == "softmax" and term.step[2] == COL:
        formulas = [terms.converted(term.args[0], dtype), terms.converted(values, dtype)]
        return prepare(formulas, joint, place, Request(SoftmaxSum, COL), device)
    weighted = Term(("mul", dtype, None), (term, values), joint, dtype, place)
    return prepare([weighted], joint, place, Request(Sum, COL), device)


def product(term: Term, other: Any, device: object, on_the_left: bool = False) -> Any:
    call = product_call(term, other, device, on_the_left)
    (result,) = call.run()
    return result.swapaxes(-1, -2) if on_the_left and call.problem.results[0].shape else result
