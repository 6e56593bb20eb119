"""Matrix products. As in dense code they act on the last two axes, be those pair axes or trailing ones."""

from typing import Any, Final

from kernfold.formula.dtypes import BOOL, COMPLEXES, FLOATS, INT64, WORKING
from kernfold.formula.node import COL, Shape
from kernfold.lazy import shapes, terms, trailing
from kernfold.lazy.accumulating import accumulating_dtype
from kernfold.lazy.calls import Call, prepare
from kernfold.lazy.einsum import einsum
from kernfold.lazy.jobs import Options
from kernfold.lazy.layout import Layout, cached_by_shape, fixed, joint_batch, points_layout
from kernfold.lazy.leaves import laid
from kernfold.lazy.restriction import check_fit
from kernfold.lazy.terms import Term
from kernfold.lazy.translate import Part, Request
from kernfold.lazy.values import delivered
from kernfold.problem.reductions import SoftmaxSum, Sum

_SUM_OVER_COLUMNS: Final = Request(COL, (Part(Sum),))
_AVERAGE_OVER_COLUMNS: Final = Request(COL, (Part(SoftmaxSum, formulas=2),))


def _refusal(left: Shape, right: Shape) -> str:
    return f"Cannot take the matrix product of shapes {left} and {right}"


@cached_by_shape
def _product_layouts(layout: Layout, shape: Shape, on_the_left: bool) -> tuple[Layout, Layout]:
    """Those of the plain array and of the product's pairs, once both factors of `plain @ lazy` are transposed."""
    refusal = _refusal(shape, layout.shape) if on_the_left else _refusal(layout.shape, shape)
    if layout.value:
        raise ValueError(f"{refusal} over the pairs: the lazy array has trailing axes. Remove them with .sum(-1).")
    if on_the_left:
        layout, shape = layout.transposed(), shape[:-2] + shape[:-3:-1]
    values = points_layout(shape, -2, COL) if shape else None
    if values is None or values.cols != layout.cols:
        raise ValueError(f"{refusal}: the plain array needs {layout.cols} entries along the summed axis. Missing a .T?")
    if (batch := joint_batch(layout.batch, values.batch)) is None:
        raise ValueError(f"{refusal}: batch axes must match or be 1. Check the axes before the last two.")
    return values, layout._replace(batch=batch, value=values.value)


def product_call(term: Term, other: Any, device: object, acc_dtype: Any, on_the_left: bool = False) -> tuple[Call, str]:
    """`term @ other` over the pairs, or the transpose of `other @ term`, and the dtype of the result."""
    array, info = terms.as_array(other, term.place, term.dtype)
    place, shape, dtype = info
    if term.place is not place:
        terms.shared_place(term.place, place, term.layout.shape, shape)
    if term.pairs:
        check_fit(term.pairs, term.layout)
    values_layout, layout = _product_layouts(term.layout, shape, on_the_left)
    if on_the_left:
        term = terms.transposed(term)
        if len(shape) > 1:
            array, info = terms.as_array(array.swapaxes(-1, -2))
    values = terms.array_term(array, info, values_layout)
    if layout.cols == 1:
        # Other processes may hold more of the columns.
        values = laid(values, COL)
    if dtype != term.dtype:
        dtype = terms.product_dtype(term, values)
    wide = dtype if acc_dtype is None and dtype != BOOL else accumulating_dtype(dtype, acc_dtype or INT64)
    if term.step[0] == "softmax" and term.step[2] == COL:
        formulas = [terms.converted(term.args[0], WORKING[wide]), terms.as_real(terms.converted(values, wide))]
        return prepare(formulas, layout, place, _AVERAGE_OVER_COLUMNS, device), dtype
    weighted = Term(("mul", wide, None), (term, values), layout, wide, place)
    formula = weighted if wide in FLOATS else terms.as_real(weighted)
    return prepare([formula], layout, place, _SUM_OVER_COLUMNS, device), dtype


def product_result(call: Call, dtype: str, acc_dtype: Any) -> Any:
    (result,) = call.run()
    if dtype in FLOATS and acc_dtype is None:
        return result
    return delivered(call.place.as_complex(result) if dtype in COMPLEXES else result, call.place, dtype)


def _over_the_pairs(term: Term, other: Any, device: object, acc_dtype: Any, on_the_left: bool) -> Any:
    call, dtype = product_call(term, other, device, acc_dtype, on_the_left)
    result = product_result(call, dtype, acc_dtype)
    return result.swapaxes(-1, -2) if on_the_left and result.ndim > len(call.extent.batch) + 1 else result


def _as_matrices(left: Any, right: Any, left_shape: Shape, right_shape: Shape) -> tuple[list[Term], bool, bool]:
    """Terms with as many trailing axes, and whether the left and the right factor are vectors."""
    rank = len((left if isinstance(left, Term) else right).layout.value)
    if rank == 1:
        # The left factor is a stack of (N, D) matrices, one for each row.
        array, info = terms.as_array(right, left.place, left.dtype)
        padded, value = (1, 1, *right_shape), fixed(right_shape[-2:])
        right = terms.array_term(array, info, Layout(right_shape[:-3], padded[-3], 1, value))
        (left, right), _, _ = terms.together([left, right], [1, 1], "multiply")
        matrix = shapes.with_value(right, value + (1,) * (len(value) == 1))
        return [shapes.with_value(left, (1, *left.layout.value)), matrix], True, len(value) == 1
    (left, right), _, _ = terms.together([left, right], [rank, rank], "multiply")
    if len(right_shape) == 1:
        right = shapes.with_value(right, (*right.layout.value[1:], 1))
    return [left, right], len(left_shape) == 1, len(right_shape) == 1


def _within_each_pair(left: Any, right: Any, left_shape: Shape, right_shape: Shape, acc_dtype: Any) -> Term:
    (left, right), is_row, is_column = _as_matrices(left, right, left_shape, right_shape)
    dtype, a, b = left.dtype, left.layout.value, right.layout.value
    wide = accumulating_dtype(dtype, acc_dtype)
    columns = shapes.with_value(terms.converted(right, wide), (*b[:-2], 1, *b[-2:]))
    products = terms.elementwise("mul", shapes.with_value(terms.converted(left, wide), (*a, 1)), columns)
    *lead, height, _, width = products.layout.value
    value = (*lead, *[height] * (not is_row), *[width] * (not is_column))
    return terms.converted(shapes.with_value(trailing.total(products, (len(lead) + 1,)), value), dtype)


def matmul(left: Any, right: Any, device: object = None, acc_dtype: Any = None) -> Any:
    """At least one factor is a term. The result is an array if a pair axis is summed, else a term."""
    is_left_lazy, is_right_lazy = isinstance(left, Term), isinstance(right, Term)
    if is_left_lazy != is_right_lazy:
        term, other = (left, right) if is_left_lazy else (right, left)
        if not term.layout.value:
            return _over_the_pairs(term, other, device, acc_dtype, is_right_lazy)
    left_shape, right_shape = (x.layout.shape if isinstance(x, Term) else terms.plain_shape(x) for x in (left, right))
    refusal = _refusal(left_shape, right_shape)
    ranks = {len(x.layout.value) for x in (left, right) if isinstance(x, Term)}
    if is_left_lazy and is_right_lazy and (len(ranks) > 1 or ranks == {1}):
        raise ValueError(
            f"{refusal}: that would mix a pair axis with another axis. Give both the same number of trailing axes, "
            "at least two, as in A @ v[..., None], or use kf.einsum."
        )
    if not left_shape or not right_shape or left_shape[-1] != right_shape[-min(len(right_shape), 2)]:
        raise ValueError(
            f"{refusal}: the last axis of the first must match the last but one of the second. "
            "To sum over the pairs instead, remove trailing axes with .sum(-1)."
        )
    if ranks == {1} and is_right_lazy:
        subscripts = "n,...nd->...d" if len(left_shape) == 1 else "...pn,...nd->...pd"
        return einsum(subscripts, [left, right], Options(device, acc_dtype=acc_dtype))
    return _within_each_pair(left, right, left_shape, right_shape, acc_dtype)
