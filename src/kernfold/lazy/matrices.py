"""Small matrices in the last two trailing axes, and norms."""

import math
from collections.abc import Callable
from typing import Any

from kernfold.formula.dtypes import COMPLEXES, real_of
from kernfold.formula.matrices import LARGEST_MATRIX
from kernfold.formula.node import COL
from kernfold.frameworks.numpy import NUMPY
from kernfold.lazy import reduce, shapes, terms
from kernfold.lazy.jobs import Options, span_result_term
from kernfold.lazy.layout import axis_positions, broadcast_layouts
from kernfold.lazy.span import span_of
from kernfold.lazy.terms import Term, elementwise
from kernfold.lazy.values import delivered, dense


def _check_square(term: Term, name: str) -> None:
    shape, value = term.layout.shape, term.layout.value
    if len(value) < 2 or value[-1] != value[-2]:
        raise ValueError(
            f"Cannot take {name} of a lazy array of shape {shape}: its last two axes must be trailing axes of one "
            "length. Give each point a matrix with kf.rows(S, axis=-3)."
        )
    if value[-1] > LARGEST_MATRIX:
        raise ValueError(
            f"Cannot take {name} of a lazy array of shape {shape}: the matrix of a pair can be at most "
            f"{LARGEST_MATRIX} by {LARGEST_MATRIX}. Factorise larger ones for each point, before kf.rows or kf.cols."
        )


def of_matrix(name: str, term: Term) -> Term:
    """`name` is inv, det, logdet or cholesky."""
    _check_square(term, name)
    value = term.layout.value
    return terms.derived(terms.floating(term), name, None, value[:-2] if name.endswith("det") else value)


def _holds_vectors(plain: Any, a: Term) -> bool:
    place, shape, _ = terms.as_array(plain)[1]
    return len(shape) == 1 or (place.framework == "torch" and shape == a.layout.shape[:-1])


def solve(a: Any, b: Any) -> Term:
    """`b` is a vector if it is lazy with one trailing axis fewer than `a`, or plain and a vector in dense code."""
    if isinstance(a, Term):
        rank = len(a.layout.value)
        is_vector = len(b.layout.value) == rank - 1 if isinstance(b, Term) else _holds_vectors(b, a)
    else:
        is_vector, rank = len(b.layout.value) == 1, max(len(b.layout.value), 2)
    (a, b), pairs, place = terms.together([a, b], [rank, rank - is_vector], "solve with")
    _check_square(a, "solve")
    given, order = b.layout, a.layout.value[-1]
    b = shapes.with_value(b, given.value + (1,) * is_vector)
    if len(b.layout.value) != rank or b.layout.value[-2] != order:
        raise ValueError(
            f"Cannot solve with shapes {a.layout.shape} and {given.shape}. The second needs a vector of length "
            f"{order} or a matrix of {order} rows for each pair."
        )
    left, right = (x.layout.with_value(x.layout.value[:-2]) for x in (a, b))
    lead = broadcast_layouts(left, right, "solve with").value
    dtype = terms.floating(a).dtype
    solved = Term(("solve", dtype, None), (a, b), pairs.with_value(lead + b.layout.value[-2:]), dtype, place)
    return shapes.with_value(solved, solved.layout.value[:-1]) if is_vector else solved


def _squared_size(term: Term) -> Term:
    if term.dtype not in COMPLEXES:
        return terms.power(term, 2)
    return elementwise("add", *(terms.power(terms.complex_part(term, part), 2) for part in ("real", "imag")))


def _power_of_size(size: Term, exponent: float) -> Term:
    """The derivative at 0 is 0, even where it would be infinite."""
    power = terms.power(size, exponent)
    return elementwise("where", elementwise("eq", size, 0), 0, power) if 0 < exponent < 1 else power


def norm(term: Term, order: Any, axis: Any, keepdims: bool, device: object) -> Any:
    """The vector norm of all values along `axis`."""
    order = 2 if order is None or order == "fro" else order
    if isinstance(order, str) or not hasattr(order, "__float__") or math.isnan(order):
        raise ValueError(f"Cannot take the norm of order {order!r} of shape {term.layout.shape}. Pass a number or inf.")
    order, term = float(order), terms.floating(term)
    span, dtype, wide = span_of(term.layout, axis, keepdims, "norm"), real_of(term.dtype), terms.widened(term)
    size, name = elementwise("abs", wide), "sum"
    root: Callable[[Term], Term] | None = None
    if math.isinf(order):
        name = "min" if order < 0 else "max" if span.length else "sum"
    elif order == 0:
        size = terms.converted(elementwise("ne", wide, 0), size.dtype)
    elif order == 2:
        size, root = _squared_size(wide), lambda total: terms.unary("sqrt", total)
    elif order != 1:
        size, root = _power_of_size(size, order), lambda total: _power_of_size(total, 1 / order)
    total = reduce.reduce(size, name, axis, keepdims, Options(device))
    if isinstance(total, Term):
        return terms.converted(root(total) if root else total, dtype)
    if name == "max" and term.pairs:
        total = total.clip(min=0)
    if root:
        total = dense(root(terms.points_term(total.reshape(-1), 0, COL)), device)
    return delivered(total, term.place or NUMPY, dtype, span.shape)


def linalg_norm(term: Term, order: Any, axis: Any, keepdims: bool) -> Any:
    """As `np.linalg.norm`, where an order and two axes mean a matrix norm."""
    shape = term.layout.shape
    axes = axis_positions(axis, shape)
    if order is None or len(axes) == 1 or (order == "fro" and len(axes) == 2):
        return norm(term, order, axis, keepdims, None)
    if len(axes) != 2 or order not in (1, -1, math.inf, -math.inf) or min(axes) < term.layout.row_axis:
        raise ValueError(
            f"Cannot take the matrix norm of order {order!r} over axis {axis} of a lazy array of shape {shape}. "
            "Pass two axes and the order 'fro', 1, -1, inf or -inf."
        )
    summed, compared = axes if abs(order) == 1 else axes[::-1]
    sums = norm(term, 1, summed, True, None)
    if not isinstance(sums, Term):
        sums = span_result_term(sums, span_of(term.layout, summed, True, "norm"))
    return reduce.reduce(sums, "max" if order > 0 else "min", (summed, compared), keepdims, None)
