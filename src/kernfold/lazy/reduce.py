"""Reductions over any axes: lazy over trailing ones, else one pass over the pairs and perhaps a small one after it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

from kernfold.formula.dtypes import (
    BOOL,
    COMPLEXES,
    FLOATS,
    INEXACT,
    INT64,
    INTEGER_RANGE,
    ITEMSIZE,
    REALS,
    UINT64,
    WORKING,
    complex_of,
    index_dtype,
)
from kernfold.formula.node import COL, ROW, Shape
from kernfold.frameworks.numpy import NUMPY
from kernfold.frameworks.place import Place
from kernfold.frameworks.totals import total_to_shape
from kernfold.lazy import shapes, terms, trailing
from kernfold.lazy.calls import Call, prepare
from kernfold.lazy.layout import Layout, whole_number
from kernfold.lazy.span import Span, span_of
from kernfold.lazy.terms import Term, elementwise
from kernfold.lazy.translate import Part, Request
from kernfold.lazy.values import delivered, dense
from kernfold.problem import reductions as kinds

# Derivatives of a product are right to any order at so many zeros, and to this order at more.
_ORDER_AT_ZEROS: Final = 4


class Options(NamedTuple):
    device: object = None
    dtype: Any = None
    acc_dtype: Any = None
    weights: Any = None
    k: Any = None


class Job(NamedTuple):
    """What one reduction asks of the pass over the pairs, and how it makes its result from what that returns."""

    parts: list[Part]
    formulas: list[Term]
    finish: Callable[[Sequence[Any], Call], Any]


def accumulating_dtype(dtype: str, acc_dtype: Any) -> str:
    if acc_dtype is None:
        return dtype
    asked = terms.dtype_name(acc_dtype)
    wide = complex_of(asked) if dtype in COMPLEXES and asked in REALS else asked
    kind = next((each for each in (REALS, COMPLEXES) if dtype in each), INTEGER_RANGE)
    if wide not in kind or ITEMSIZE[WORKING[wide]] < ITEMSIZE[WORKING[dtype]]:
        widest = "float64" if dtype in INEXACT else "int64"
        raise TypeError(
            f"acc_dtype={asked} does not widen a sum in {dtype}. Pass '{widest}', or use dtype= to convert."
        )
    return wide if wide in COMPLEXES else WORKING[wide]


def _lazily(term: Term, span: Span, dtype: str) -> Term:
    return terms.converted(shapes.with_value(term, span.shape[span.layout.row_axis + 2 :]), dtype)


def _regrouped(array: Any, span: Span, place: Place, value: Shape) -> Term:
    """What the first pass returned, with the other reduced axes along the rows and the kept ones along the columns."""
    shape = span.layout.reduced(span.pair_axis).with_value(value).shape
    kept = [axis for axis in range(len(shape)) if axis not in span.axes]
    lengths = [math.prod(shape[axis] for axis in group) for group in (span.axes, kept)]
    array = place.permuted(array.reshape(shape), (*span.axes, *kept)).reshape(lengths)
    return terms.stored_term(array, Layout((), lengths[0], lengths[1], ()))


def _in_total_dtype(term: Term, name: str, options: Options) -> Term:
    if options.dtype is not None:
        return terms.astype(term, options.dtype)
    if name == "mean" or term.dtype in INEXACT:
        return terms.floating(term)
    return terms.converted(term, (term.place or NUMPY).total_dtype(term.dtype))


def _total_job(term: Term, span: Span, finish: Callable[[Any, Place], Any]) -> Job:
    formula = terms.as_real(trailing.total(term, span.trailing))

    def summed(results: Sequence[Any], call: Call) -> Any:
        (total,) = results
        if not span.is_one_pass:
            whole = span.layout.reduced(span.pair_axis).with_value(formula.layout.value).shape
            kept = span.kept + (2,) * (term.dtype in COMPLEXES)
            total = total_to_shape(call.place, total.reshape(whole), kept, WORKING[term.dtype], call.gpu).reshape(kept)
        return finish(call.place.as_complex(total) if term.dtype in COMPLEXES else total, call.place)

    return Job([Part(kinds.Sum)], [formula], summed)


def _sum(name: str, term: Term, span: Span, options: Options) -> Term | Job:
    term = _in_total_dtype(term, name, options)
    dtype = term.dtype
    if name == "mean" and dtype not in INEXACT:
        raise TypeError(f"Cannot take a mean in {dtype} (shape {term.layout.shape}). Pass a float as dtype=.")
    term = terms.converted(term, INT64 if dtype == BOOL else accumulating_dtype(dtype, options.acc_dtype))
    if not span.pair_axis:
        total = trailing.total(term, span.trailing)
        return _lazily(terms.arithmetic("div", total, span.length) if name == "mean" else total, span, dtype)

    def finish(total: Any, place: Place) -> Any:
        if name == "mean":
            total = total / span.length if span.length else total * math.nan
        return delivered(total, place, dtype, span.shape)

    return _total_job(term, span, finish)


def _any_or_all(name: str, term: Term, span: Span, options: Options) -> Term | Job:
    """`all` is that none fails."""
    found = terms.converted(term, BOOL)
    found = trailing.total(found if name == "any" else elementwise("not", found), span.trailing)
    if not span.pair_axis:
        return _lazily(found if name == "any" else elementwise("not", found), span, BOOL)

    def finish(count: Any, place: Place) -> Any:
        return delivered(count != 0 if name == "any" else count == 0, place, BOOL, span.shape)

    return _total_job(terms.converted(found, index_dtype(span.length)), span, finish)


def _product_of_zeros(count: Any, power_sums: Sequence[Any]) -> Any:
    """The product of `count` terms that are 0, as a polynomial in their power sums, by Newton's identities.

    Its derivatives are those of the product. With more zeros than power sums, those up to that order are 0. The next
    would be missed, so a fractional power makes it infinite or NaN.
    """
    symmetric: list[Any] = [1]
    for k in range(1, len(power_sums) + 1):
        symmetric.append(sum((-1) ** at * symmetric[-1 - at] * power_sums[at] for at in range(k)) / k)
    too_many = count > len(power_sums)
    beyond = too_many * (too_many * power_sums[0] + ~too_many) ** (len(power_sums) + 0.5)
    return sum((count == k) * polynomial for k, polynomial in enumerate(symmetric)) + beyond


def _prod(name: str, term: Term, span: Span, options: Options) -> Term | Job:
    term = _in_total_dtype(term, name, options)
    dtype = term.dtype
    if dtype == BOOL:
        return _any_or_all("all", term, span, options)
    term = trailing.product(terms.widened(term), span.trailing)
    if not span.pair_axis:
        return _lazily(term, span, dtype)
    is_complex, sums = dtype in COMPLEXES, []
    if dtype in INEXACT and terms.is_tracked(term):
        # The kernel's derivative divides by each term, so zeros are taken out and counted.
        term = terms.unary("exactly", term)
        is_zero = elementwise("eq", term, 0)
        zeros, term = elementwise("where", is_zero, term, 0), elementwise("where", is_zero, 1, term)
        sums = [terms.converted(is_zero, index_dtype(span.length))]
        sums += [terms.as_real(terms.power(zeros, order)) for order in range(1, _ORDER_AT_ZEROS + 1)]
    factors = [terms.complex_part(term, part) for part in ("real", "imag")] if is_complex else [term]

    def finish(results: Sequence[Any], call: Call) -> Any:
        place = call.place
        product = place.from_parts(*results[:2]) if is_complex else results[0]
        if sums:
            count, *power_sums = results[len(factors) :]
            product = product * _product_of_zeros(
                count, [*map(place.as_complex, power_sums)] if is_complex else power_sums
            )
        if not span.is_one_pass:
            product = reduce(
                _regrouped(product, span, place, term.layout.value), name, 0, False, Options(options.device)
            )
        return delivered(product, place, dtype, span.shape)

    part = Part(kinds.ComplexProd, ("real", "imag"), 2) if is_complex else Part(kinds.Prod)
    return Job([part, *[Part(kinds.Sum)] * len(sums)], factors + sums, finish)


def _with_weights(score: Term, weights: Any) -> tuple[Term, Term]:
    """Both in the dtype and the shape of their product."""
    joint = elementwise("mul", score, weights)
    value = joint.layout.value
    score, weights = (
        Term(("broadcast", joint.dtype, value), (arg,), joint.layout, joint.dtype, joint.place) for arg in joint.args
    )
    return score, weights


def _logsumexp(name: str, term: Term, span: Span, options: Options) -> Term | Job:
    score, weights = terms.floating(term), None
    if options.weights is not None:
        score, weights = _with_weights(score, options.weights)
    dtype = score.dtype
    if dtype in COMPLEXES:
        raise terms.no_complex_meaning(name, dtype)
    wide = WORKING[accumulating_dtype(dtype, options.acc_dtype)]
    score, weights = terms.converted(score, wide), weights and terms.converted(weights, wide)
    if not span.pair_axis:
        return _lazily(trailing.logsumexp(score, span.trailing, weights), span, dtype)

    def finish(results: Sequence[Any], call: Call) -> Any:
        if len(span.axes) == 1:
            return delivered(results[0], call.place, dtype, span.shape)
        # Totals rather than their logarithms go on: one may be 0, or negative.
        shift, total = (_regrouped(array, span, call.place, span.layout.value) for array in results)
        value = reduce(shift, name, 0, False, Options(options.device, weights=total))
        if weights is not None and terms.is_tracked(weights):
            value = _summed_again(score, weights, span, call.place.detached(value), options.device)
        return delivered(value, call.place, dtype, span.shape)

    keep = ("value",) if len(span.axes) == 1 else ("shift", "total")
    if weights is None:
        return Job([Part(kinds.LogSumExp, keep)], [score], finish)
    return Job([Part(kinds.WeightedLogSumExp, keep, 3)], [trailing.masked(score, weights), weights, score], finish)


def _summed_again(score: Term, weights: Term, span: Span, value: Any, device: object) -> Any:
    """The same log-sum-exp about one shift. A row whose weights are all 0 has none of its own for their gradient."""
    shift = trailing.zero_unless_finite(span_result_term(value, span))
    total = reduce(trailing.weighted_exp(score, shift, weights), "sum", span.axes, True, Options(device))
    return dense(elementwise("add", terms.unary("log", span_result_term(total, span)), shift), device)


def span_result_term(array: Any, span: Span) -> Term:
    """A result of reducing `span`, as a term that broadcasts against what was reduced."""
    at = span.layout.row_axis
    return terms.stored_term(array, Layout(span.kept[:at], span.kept[at], span.kept[at + 1], span.kept[at + 2 :]))


def _check_not_empty(name: str, span: Span) -> None:
    if not span.length:
        raise ValueError(
            f"Cannot take {name} over an empty axis (shape {span.layout.shape}). Check that there are points."
        )


def _in_own_order(values: Any, dtype: str) -> Any:
    return values ^ trailing.SIGN_BIT if dtype == UINT64 else values


def _extremum(name: str, term: Term, span: Span, options: Options) -> Term | Job:
    _check_not_empty(name, span)
    if not span.pair_axis:
        return _lazily(trailing.extremum(term, name, span.trailing), span, term.dtype)
    formula = trailing.extremum(trailing.ordered(term, name), name, span.trailing)

    def finish(results: Sequence[Any], call: Call) -> Any:
        (best,) = results
        if not span.is_one_pass:
            candidates = _regrouped(best, span, call.place, formula.layout.value)
            best = reduce(candidates, name, 0, False, Options(options.device))
        return delivered(_in_own_order(best, term.dtype), call.place, term.dtype, span.shape)

    return Job([Part(kinds.Min if name == "min" else kinds.Max)], [formula], finish)


def _first_extremum(name: str, term: Term, span: Span, options: Options) -> Term | Job:
    _check_not_empty(name, span)
    if not span.pair_axis:
        return _lazily(trailing.first_extremum(term, name, span.trailing), span, INT64)
    kind, later = kinds.Min if name == "argmin" else kinds.Max, Options(options.device)

    def finish(results: Sequence[Any], call: Call) -> Any:
        if len(span.axes) == 1:
            return delivered(results[0], call.place, INT64, span.shape)
        values, along = (_regrouped(array, span, call.place, span.layout.value) for array in results)
        best = terms.stored_term(reduce(values, name.removeprefix("arg"), 0, False, later), values.layout.reduced(ROW))
        wins = elementwise("or", elementwise("eq", values, best), elementwise("ne", values, values))
        # The rows run over the reduced axes before the folded one, then over the `inner` entries after it.
        inner = math.prod(span.layout.value[axis] for axis in span.trailing)
        flat = row = terms.index_term(values.layout.rows, ROW)
        outer = row if inner == 1 else elementwise("floor_divide", row, inner)
        for count, step in ((outer, (span.layout.length(span.pair_axis) - 1) * inner), (along, inner)):
            flat = elementwise("add", flat, elementwise("mul", count, step))
        first = reduce(elementwise("where", wins, flat, span.length), "min", 0, False, later)
        return delivered(first, call.place, INT64, span.shape)

    keep = ("index",) if len(span.axes) == 1 else ("value", "index")
    return Job([Part(kind, keep)], [trailing.ordered(term, name)], finish)


def _k_part(name: str, k: int) -> Part:
    return Part(kinds.KMin if name == "kmin" else kinds.KMax, ("value", "index"), 1, k)


def _k_extrema(name: str, term: Term, span: Span, options: Options) -> Job:
    layout, at, k = span.layout, span.layout.row_axis, whole_number(options.k, "k")
    if not span.pair_axis or not set(span.axes) <= {at, at + 1}:
        raise ValueError(
            f"Cannot take {name} over the axes {span.axes} of a lazy array of shape {layout.shape}. "
            f"Pass axis={at} for the rows, axis={at + 1} for the columns, or both."
        )
    if not 1 <= k <= span.length:
        which = "smallest" if name == "kmin" else "largest"
        remedy = f"Choose k from 1 to {span.length}." if span.length else "Check that there are points to choose from."
        raise ValueError(f"Cannot take the k = {k} {which} of {span.length} values (shape {layout.shape}). {remedy}")
    each = min(k, layout.length(span.pair_axis))

    def finish(results: Sequence[Any], call: Call) -> tuple[Any, Any]:
        values, indices = results
        if len(span.axes) == 2:
            lists = layout._replace(rows=1, cols=layout.rows * each)
            shape = (*layout.batch, lists.cols, *layout.value)
            later = Options(options.device, k=k)
            values, entries = reduce(terms.stored_term(values, lists), name, at + 1, False, later)
            values, entries = (array.reshape((*layout.batch, k, *layout.value)) for array in (values, entries))
            indices = entries // each * layout.cols + call.place.take_along(indices.reshape(shape), entries, at)
        elif span.pair_axis == ROW:
            values, indices = values.swapaxes(at, at + 1), indices.swapaxes(at, at + 1)
        return delivered(_in_own_order(values, term.dtype), call.place, term.dtype), indices

    return Job([_k_part(name, each)], [trailing.ordered(term, name)], finish)


# Each reduction, and the options that it takes besides `device`.
REDUCTIONS: Final[dict[str, tuple[Callable[[str, Term, Span, Options], Term | Job], tuple[str, ...]]]] = {
    "sum": (_sum, ("dtype", "acc_dtype")),
    "mean": (_sum, ("dtype", "acc_dtype")),
    "prod": (_prod, ("dtype",)),
    "any": (_any_or_all, ()),
    "all": (_any_or_all, ()),
    "logsumexp": (_logsumexp, ("weights", "acc_dtype")),
    "min": (_extremum, ()),
    "max": (_extremum, ()),
    "argmin": (_first_extremum, ()),
    "argmax": (_first_extremum, ()),
    "kmin": (_k_extrema, ("k",)),
    "kmax": (_k_extrema, ("k",)),
}


def _planned(term: Term, names: Sequence[str], span: Span, options: Options) -> list[Any]:
    for name in names:
        if not isinstance(name, str) or name not in REDUCTIONS:
            raise ValueError(f"Unknown reduction {name!r}. Choose one of: {', '.join(REDUCTIONS)}.")
    for option, value in zip(options._fields[1:], options[1:], strict=True):
        if value is not None and not any(option in REDUCTIONS[name][1] for name in names):
            takers = ", ".join(name for name, (_, taken) in REDUCTIONS.items() if option in taken)
            raise TypeError(f"`{option}` means nothing to {', '.join(names)}. It is for {takers}.")
    return [REDUCTIONS[name][0](name, term, span, options) for name in names]


def _call(jobs: Sequence[Job], span: Span, device: object) -> Call:
    formulas = [formula for job in jobs for formula in job.formulas]
    place = next((formula.place for formula in formulas if formula.place is not None), None)
    request = Request(span.pair_axis, tuple([part for job in jobs for part in job.parts]))
    return prepare(formulas, span.layout, place, request, device)


def _as_wide_as(term: Term, weights: Any) -> Term:
    layout = term.layout if weights is None else elementwise("mul", term, weights).layout
    return term if layout == term.layout else shapes.broadcast_to(term, layout.shape)


def first_pass(term: Term, names: Sequence[str], axis: Any, options: Options) -> Call:
    term = _as_wide_as(term, options.weights)
    span = span_of(term.layout, axis, False, "a reduction")
    if not span.pair_axis:
        at = term.layout.row_axis
        raise ValueError(f"Reducing axis {axis} of shape {term.layout.shape} runs nothing. Pass axis {at} or {at + 1}.")
    return _call(_planned(term, names, span, options), span, options.device)


def reduce_each(term: Term, names: Sequence[str], axis: Any, keepdims: bool, options: Options) -> list[Any]:
    """Terms if only trailing axes are reduced, else arrays from one pass over the pairs."""
    term = _as_wide_as(term, options.weights)
    span = span_of(term.layout, axis, keepdims, ", ".join(map(str, names)))
    jobs = _planned(term, names, span, options)
    if not span.pair_axis:
        return jobs
    call = _call(jobs, span, options.device)
    results = iter(call.run())
    return [job.finish([next(results) for part in job.parts for _ in part.keep], call) for job in jobs]


# The reductions of floats along one pair axis that are just what a kernel returns.
_DIRECT: Final = {
    (name, axis): Request(axis, (Part(kind, (keep,)),))
    for axis in (ROW, COL)
    for name, kind, keep in [
        ("sum", kinds.Sum, "value"),
        ("logsumexp", kinds.LogSumExp, "value"),
        ("min", kinds.Min, "value"),
        ("max", kinds.Max, "value"),
        ("argmin", kinds.Min, "index"),
        ("argmax", kinds.Max, "index"),
    ]
}


def reduce(term: Term, name: str, axis: Any, keepdims: bool, options: Options | None) -> Any:
    """`reduce_each` for one reduction, with short cuts for the usual cases."""
    if options is None and type(axis) is int and term.dtype in FLOATS:
        layout = term.layout
        if name == "sum" and -len(layout.value) <= axis < 0:
            return trailing.total(term, (axis + len(layout.value),), keepdims)
        request = _DIRECT.get((name, span_of(layout, axis, False, name).pair_axis))
        if request and layout.rows and layout.cols and not keepdims:
            return prepare([term], layout, term.place, request, None).run()[0]
    return reduce_each(term, (name,), axis, keepdims, options or Options())[0]


def k_extrema(term: Term, name: str, k: Any, axis: Any, device: object) -> tuple[Any, Any]:
    """`reduce` for "kmin" and "kmax", with a short cut for the usual case."""
    layout = term.layout
    if type(k) is type(axis) is int and term.dtype in FLOATS and axis == layout.row_axis + 1 and 1 <= k <= layout.cols:
        values, indices = prepare([term], layout, term.place, Request(COL, (_k_part(name, k),)), device).run()
    else:
        values, indices = reduce(term, name, axis, False, Options(device, k=k))
    return values, indices


def softmax(term: Term, axis: Any) -> Term:
    term, span = terms.floating(term), span_of(term.layout, axis, True, "softmax")
    if term.dtype in COMPLEXES:
        raise terms.no_complex_meaning("softmax", term.dtype)
    if not span.pair_axis:
        return trailing.softmax(term, span.trailing)
    if len(span.axes) > 1:
        at = term.layout.row_axis
        raise ValueError(
            f"Cannot take softmax over axis {axis} of a lazy array of shape {term.layout.shape}. Pass one pair axis, "
            f"{at} or {at + 1}, or write (K - K.logsumexp(axes, keepdims=True)).exp()."
        )
    return terms.softmax(term, span.pair_axis)
