"""The reductions that select values. Each is given the function `reduce`, for its later passes."""

import math
from collections.abc import Sequence
from typing import Any

from kernfold import _limits as limits
from kernfold.formula.dtypes import BOOL, INT32, INT64, INTEGER_RANGE, LARGEST, REALS, UINT64
from kernfold.formula.node import ROW
from kernfold.frameworks.numpy import NUMPY
from kernfold.frameworks.place import Place
from kernfold.lazy import terms, trailing
from kernfold.lazy.calls import Call
from kernfold.lazy.jobs import Job, Options, Reduce, lazily, regrouped
from kernfold.lazy.layout import Layout, whole_number
from kernfold.lazy.restriction import check_fit
from kernfold.lazy.span import Span
from kernfold.lazy.terms import Term, elementwise
from kernfold.lazy.translate import Part
from kernfold.lazy.values import delivered
from kernfold.problem import reductions as kinds


def _has_nothing(term: Term, span: Span) -> bool:
    """On a pair set, a row without pairs has a result all the same."""
    empty = [axis for axis in span.axes if not span.layout.shape[axis]]
    return bool(empty) and not (term.pairs and span.pair_axis and empty == [span.folded])


def _check_not_empty(name: str, term: Term, span: Span) -> None:
    if _has_nothing(term, span):
        raise ValueError(
            f"Cannot take {name} over an empty axis (shape {span.layout.shape}). Check that there are points."
        )


def _check_numbered(name: str, term: Term, span: Span) -> None:
    if (term.place or NUMPY).granted_dtype(INT64) != INT64 and span.length > LARGEST[INT32]:
        raise ValueError(
            f"The indices of {name} over {span.length:,} values do not fit in int32. Turn on jax_enable_x64, or "
            "reduce one axis at a time."
        )


def _in_own_order(values: Any, term: Term) -> Any:
    if term.dtype == UINT64:
        return values ^ trailing.SIGN_BIT
    if term.pairs and term.dtype not in (*REALS, INT32, INT64):
        # A row without pairs has the limit of the wider dtype that the kernel compared in.
        own = range(2) if term.dtype == BOOL else INTEGER_RANGE[term.dtype]
        return values.clip(own[0], own[-1])
    return values


def extremum(reduce: Reduce, name: str, term: Term, span: Span, options: Options) -> Term | Job:
    _check_not_empty(name, term, span)
    if not span.pair_axis:
        return lazily(trailing.extremum(term, name, span.trailing), span, term.dtype)
    formula = trailing.extremum(trailing.ordered(term, name), name, span.trailing)

    def finish(results: Sequence[Any], call: Call) -> Any:
        (best,) = results
        if not span.is_one_pass:
            candidates = regrouped(best, span, call.place, formula.layout.value)
            best = reduce(candidates, name, 0, False, Options(options.device))
        return delivered(_in_own_order(best, term), call.place, term.dtype, span.shape)

    return Job([Part(kinds.Min if name == "min" else kinds.Max)], [formula], finish)


def first_extremum(reduce: Reduce, name: str, term: Term, span: Span, options: Options) -> Term | Job:
    _check_not_empty(name, term, span)
    if not span.pair_axis:
        return lazily(trailing.first_extremum(term, name, span.trailing), span, INT64)
    _check_numbered(name, term, span)
    kind, later = kinds.Min if name == "argmin" else kinds.Max, Options(options.device)

    def finish(results: Sequence[Any], call: Call) -> Any:
        if len(span.axes) == 1:
            return delivered(results[0], call.place, INT64, span.shape)
        values, along = (regrouped(array, span, call.place, span.layout.value) for array in results)
        best = terms.stored_term(reduce(values, name.removeprefix("arg"), 0, False, later), values.layout.reduced(ROW))
        wins = elementwise("or", elementwise("eq", values, best), elementwise("ne", values, values))
        if term.pairs:
            wins = elementwise("and", wins, elementwise("le", 0, along))
        # The rows run over the reduced axes before the folded one, then over the `inner` entries after it.
        inner = math.prod(span.layout.value[axis] for axis in span.trailing)
        flat = row = terms.index_term(values.layout.rows, ROW)
        outer = row if inner == 1 else elementwise("floor_divide", row, inner)
        for count, step in ((outer, (span.layout.length(span.pair_axis) - 1) * inner), (along, inner)):
            flat = elementwise("add", flat, elementwise("mul", count, step))
        first = reduce(elementwise("where", wins, flat, span.length), "min", 0, False, later)
        if term.pairs:
            first = first - (first == span.length) * (span.length + 1)
        return delivered(first, call.place, INT64, span.shape)

    keep = ("index",) if len(span.axes) == 1 else ("value", "index")
    return Job([Part(kind, keep)], [trailing.ordered(term, name)], finish)


def k_part(name: str, k: int) -> Part:
    return Part(kinds.KMin if name == "kmin" else kinds.KMax, ("value", "index"), 1, k)


def _with_padding_last(name: str, values: Any, indices: Any, lists: Layout, place: Place) -> tuple[Term, Any]:
    """The entries of all rows' lists in an order in which padding loses every tie, and that order."""
    order = place.argsort(place.converted(indices < 0, INT32), lists.row_axis)
    candidates, columns = (
        terms.stored_term(place.take_along(each, order, lists.row_axis), lists)
        for each in (place.detached(values), indices)
    )
    if name == "kmin" and candidates.dtype in REALS:
        candidates = elementwise("where", elementwise("lt", columns, 0), math.nan, candidates)
    return candidates, order


def k_extrema(reduce: Reduce, name: str, term: Term, span: Span, options: Options) -> Job:
    layout, at, k = span.layout, span.layout.row_axis, whole_number(options.k, "k")
    if k > limits.WIDEST_STORED:
        raise limits.too_wide(f"keep the results of {name} as", k, limits.WIDEST_STORED)
    if not span.pair_axis or not set(span.axes) <= {at, at + 1}:
        raise ValueError(
            f"Cannot take {name} over the axes {span.axes} of a lazy array of shape {layout.shape}. "
            f"Pass axis={at} for the rows, axis={at + 1} for the columns, or both."
        )
    if k < 1 or (_has_nothing(term, span) if term.pairs else k > span.length):
        which = "smallest" if name == "kmin" else "largest"
        remedy = f"Choose k from 1 to {span.length}." if span.length else "Check that there are points to choose from."
        raise ValueError(f"Cannot take the k = {k} {which} of {span.length} values (shape {layout.shape}). {remedy}")
    _check_numbered(name, term, span)
    each = k if term.pairs or k <= (length := layout.length(span.pair_axis)) else int(length)
    if term.pairs and len(span.axes) == 2:
        check_fit(term.pairs, layout)
        each = min(k, max(term.pairs.longest(layout[1:3]), -(-k // layout.rows)))

    def finish(results: Sequence[Any], call: Call) -> tuple[Any, Any]:
        values, indices = results
        if len(span.axes) == 2:
            lists = layout._replace(rows=1, cols=layout.rows * each)
            values, indices = (array.reshape((*layout.batch, lists.cols, *layout.value)) for array in results)
            candidates, order = terms.stored_term(values, lists), None
            if term.pairs:
                candidates, order = _with_padding_last(name, values, indices, lists, call.place)
            best, entries = reduce(candidates, name, at + 1, False, Options(options.device, k=k))
            best, entries = (array.reshape((*layout.batch, k, *layout.value)) for array in (best, entries))
            if order is not None:
                entries = call.place.take_along(order, entries, at)
                best = call.place.take_along(values, entries, at)
            columns = call.place.take_along(indices, entries, at)
            values, indices = best, (columns >= 0) * (entries // each * layout.cols) + columns
        elif span.pair_axis == ROW:
            values, indices = values.swapaxes(at, at + 1), indices.swapaxes(at, at + 1)
        return delivered(_in_own_order(values, term), call.place, term.dtype), indices

    return Job([k_part(name, each)], [trailing.ordered(term, name)], finish)
