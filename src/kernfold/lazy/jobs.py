"""What the reductions of lazy arrays have in common."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kernfold.formula import node as graph
from kernfold.formula.dtypes import INT64
from kernfold.formula.node import COL, Shape
from kernfold.frameworks.place import Place
from kernfold.lazy import shapes, terms
from kernfold.lazy.calls import Call
from kernfold.lazy.layout import Layout
from kernfold.lazy.span import Span
from kernfold.lazy.terms import Term
from kernfold.lazy.translate import Part
from kernfold.problem.problem import Extent, Problem, pose
from kernfold.problem.reductions import Sum
from kernfold.sparse.deferred import Deferred
from kernfold.sparse.source import Pairs
from kernfold.sparse.tools import Table


class Options(NamedTuple):
    device: object = None
    dtype: Any = None
    acc_dtype: Any = None
    weights: Any = None
    k: Any = None
    compensated: bool | None = None


# `reduce.reduce`, which the modules under it are given for their later passes.
Reduce = Callable[[Term, str, Any, bool, Options], Any]


class Job(NamedTuple):
    """What one reduction asks of the pass over the pairs, and how it makes its result from what that returns."""

    parts: list[Part]
    formulas: list[Term]
    finish: Callable[[Sequence[Any], Call], Any]


def lazily(term: Term, span: Span, dtype: str) -> Term:
    return terms.converted(shapes.with_value(term, span.shape[span.layout.row_axis + 2 :]), dtype)


def regrouped(array: Any, span: Span, place: Place, value: Shape) -> Term:
    """What the first pass returned, with the other reduced axes along the rows and the kept ones along the columns."""
    shape = span.layout.reduced(span.pair_axis).with_value(value).shape
    kept = [axis for axis in range(len(shape)) if axis not in span.axes]
    lengths = [math.prod(shape[axis] for axis in group) for group in (span.axes, kept)]
    array = place.permuted(array.reshape(shape), (*span.axes, *kept)).reshape(lengths)
    return terms.stored_term(array, Layout((), lengths[0], lengths[1], ()))


def span_result_term(array: Any, span: Span) -> Term:
    """A result of reducing `span`, as a term that broadcasts against what was reduced."""
    at = span.layout.row_axis
    return terms.stored_term(array, Layout(span.kept[:at], span.kept[at], span.kept[at + 1], span.kept[at + 2 :]))


def _counting() -> Problem:
    return pose([Sum((graph.const(1, INT64),))])[0]


def per_sample_size(pairs: Pairs, span: Span, place: Place, dtype: str, function: Callable[[Table], Table]) -> Any:
    """`function` of how many values make up each result on a pair set, in a shape that broadcasts to `span.shape`."""
    layout, at, tools = span.layout, span.layout.row_axis, place.tools
    others = math.prod(layout.shape[axis] for axis in span.axes if axis not in (at, at + 1))
    pairs, size = (pairs, layout[1:3]) if span.pair_axis == COL else (pairs.T, (layout.cols, layout.rows))
    kept_axis = at + (span.pair_axis != COL)
    axes = [axis for axis in range(len(span.kept)) if span.shape == span.kept or axis not in span.axes]

    def sizes(counts: Any, cast: Callable[[Any, str], Any]) -> Any:
        counts = counts.sum()[None] if kept_axis in span.axes else counts
        results = cast(function(cast(counts, "float64") * others), dtype)
        return results.reshape([counts.shape[0] if axis == kept_axis else 1 for axis in axes])

    if isinstance(pairs.source, Deferred):
        extent = Extent((), *size, (), pairs.length(size))
        return sizes(place.fold(_counting(), extent, [], place.gpu, pairs)[0], place.converted)
    counts = pairs.row_counts(size, tools)
    with tools.working():
        return place.from_table(sizes(counts, tools.cast))
