"""The reductions that add or multiply. Those with later passes are given the function `reduce` for them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final

from kernfold.formula.dtypes import (
    BOOL,
    COMPLEXES,
    FLOAT32,
    INEXACT,
    INT64,
    INTEGER_RANGE,
    ITEMSIZE,
    REALS,
    WORKING,
    complex_of,
    index_dtype,
)
from kernfold.frameworks.numpy import NUMPY
from kernfold.frameworks.place import Place
from kernfold.frameworks.totals import total_to_shape
from kernfold.lazy import shapes, terms, trailing
from kernfold.lazy.calls import Call
from kernfold.lazy.jobs import Job, Options, Reduce, lazily, per_sample_size, regrouped, span_result_term
from kernfold.lazy.span import Span
from kernfold.lazy.terms import Term, elementwise
from kernfold.lazy.translate import Part
from kernfold.lazy.values import delivered, dense
from kernfold.problem import reductions as kinds

# Derivatives of a product are right to any order at so many zeros, and to this order at more.
_ORDER_AT_ZEROS: Final = 4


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


def _in_total_dtype(term: Term, name: str, options: Options) -> Term:
    if options.dtype is not None:
        return terms.astype(term, options.dtype)
    if name == "mean" or term.dtype in INEXACT:
        return terms.floating(term)
    return terms.converted(term, (term.place or NUMPY).total_dtype(term.dtype))


def _total_job(term: Term, span: Span, finish: Callable[[Any, Place], Any], is_kahan: bool = False) -> Job:
    formula = terms.as_real(trailing.total(term, span.trailing))

    def summed(results: Sequence[Any], call: Call) -> Any:
        (total,) = results
        if not span.is_one_pass:
            whole = span.layout.reduced(span.pair_axis).with_value(formula.layout.value).shape
            kept = span.kept + (2,) * (term.dtype in COMPLEXES)
            total = total_to_shape(call.place, total.reshape(whole), kept, WORKING[term.dtype], call.gpu).reshape(kept)
        return finish(call.place.as_complex(total) if term.dtype in COMPLEXES else total, call.place)

    return Job([Part(kinds.KahanSum if is_kahan else kinds.Sum)], [formula], summed)


def softmax_factors(term: Term, pair_axis: int) -> tuple[Term, Term] | None:
    """The score and the values, if `term` is the softmax of one number a pair, along `pair_axis`, times values."""
    for weights, values in (term.args, term.args[::-1]) if term.step[0] == "mul" else ():
        source = weights.args[0] if weights.step[0] == "reshape" else weights
        if source.step[0] == "softmax" and source.step[2] == pair_axis and source.pairs == term.pairs:
            layout = source.layout
            if math.prod(layout.value) == 1 and layout.length(pair_axis) == term.layout.length(pair_axis):
                return shapes.with_value(source.args[0], ()), values
    return None


def _average_job(score: Term, values: Term, dtype: str, span: Span, acc_dtype: Any) -> Job:
    wide = accumulating_dtype(dtype, acc_dtype)

    def finish(results: Sequence[Any], call: Call) -> Any:
        average = call.place.as_complex(results[0]) if wide in COMPLEXES else results[0]
        return delivered(average, call.place, dtype, span.shape)

    formulas = [terms.converted(score, WORKING[wide]), terms.as_real(terms.converted(values, wide))]
    return Job([Part(kinds.SoftmaxSum, formulas=2)], formulas, finish)


def sum_or_mean(name: str, term: Term, span: Span, options: Options) -> Term | Job:
    term = _in_total_dtype(term, name, options)
    is_plain = name == "sum" and len(span.axes) == 1 and not options.compensated
    if is_plain and (factors := softmax_factors(term, span.pair_axis)):
        return _average_job(*factors, term.dtype, span, options.acc_dtype)
    dtype = term.dtype
    if name == "mean" and dtype not in INEXACT:
        raise TypeError(f"Cannot take a mean in {dtype} (shape {term.layout.shape}). Pass a float as dtype=.")
    term = terms.converted(term, INT64 if dtype == BOOL else accumulating_dtype(dtype, options.acc_dtype))
    if not span.pair_axis:
        total = trailing.total(term, span.trailing)
        return lazily(terms.arithmetic("div", total, span.length) if name == "mean" else total, span, dtype)

    def finish(total: Any, place: Place) -> Any:
        if name == "mean" and term.pairs:
            sizes = partial(per_sample_size, term.pairs, span, place, WORKING[term.dtype])
            # A row without pairs is NaN by an addition, which leaves its derivatives 0.
            total = total.reshape(span.shape) / sizes(lambda n: n.clip(min=1)) + sizes(lambda n: 0 / n)
        elif name == "mean":
            # Not as an integer, which JAX would take for an int32.
            length = float(span.length) if type(span.length) is int else span.length
            total = total / length if span.length else total * math.nan
        return delivered(total, place, dtype, span.shape)

    return _total_job(term, span, finish, bool(options.compensated))


def any_or_all(name: str, term: Term, span: Span, options: Options) -> Term | Job:
    """`all` is that none fails."""
    found = terms.converted(term, BOOL)
    found = trailing.total(found if name == "any" else elementwise("not", found), span.trailing)
    if not span.pair_axis:
        return lazily(found if name == "any" else elementwise("not", found), span, BOOL)

    def finish(count: Any, place: Place) -> Any:
        return delivered(count != 0 if name == "any" else count == 0, place, BOOL, span.shape)

    counting = index_dtype(span.length)
    # A count in too narrow an integer could wrap round to 0.
    is_granted = (term.place or NUMPY).granted_dtype(counting) == counting
    return _total_job(terms.converted(found, counting if is_granted else FLOAT32), span, finish)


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


def prod(reduce: Reduce, name: str, term: Term, span: Span, options: Options) -> Term | Job:
    term = _in_total_dtype(term, name, options)
    dtype = term.dtype
    if dtype == BOOL:
        return any_or_all("all", term, span, options)
    term = trailing.product(terms.widened(term), span.trailing)
    if not span.pair_axis:
        return lazily(term, span, dtype)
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
                regrouped(product, span, place, term.layout.value), name, 0, False, Options(options.device)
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


def logsumexp(reduce: Reduce, name: str, term: Term, span: Span, options: Options) -> Term | Job:
    score, weights = terms.floating(term), None
    if options.weights is not None:
        score, weights = _with_weights(score, options.weights)
    dtype = score.dtype
    if dtype in COMPLEXES:
        raise terms.no_complex_meaning(name, dtype)
    wide = WORKING[accumulating_dtype(dtype, options.acc_dtype)]
    score, weights = terms.converted(score, wide), weights and terms.converted(weights, wide)
    if not span.pair_axis:
        return lazily(trailing.logsumexp(score, span.trailing, weights), span, dtype)

    def finish(results: Sequence[Any], call: Call) -> Any:
        if len(span.axes) == 1:
            return delivered(results[0], call.place, dtype, span.shape)
        # Totals rather than their logarithms go on: one may be 0, or negative.
        shift, total = (regrouped(array, span, call.place, span.layout.value) for array in results)
        value = reduce(shift, name, 0, False, Options(options.device, weights=total))
        if weights is not None and terms.is_tracked(weights):
            value = _summed_again(reduce, score, weights, span, call.place.detached(value), options.device)
        return delivered(value, call.place, dtype, span.shape)

    keep = ("value",) if len(span.axes) == 1 else ("shift", "total")
    if weights is None:
        return Job([Part(kinds.LogSumExp, keep)], [score], finish)
    return Job([Part(kinds.WeightedLogSumExp, keep, 3)], [trailing.masked(score, weights), weights, score], finish)


def _summed_again(reduce: Reduce, score: Term, weights: Term, span: Span, value: Any, device: object) -> Any:
    """The same log-sum-exp about one shift. A row whose weights are all 0 has none of its own for their gradient."""
    shift = trailing.zero_unless_finite(span_result_term(value, span))
    total = reduce(trailing.weighted_exp(score, shift, weights), "sum", span.axes, True, Options(device))
    return dense(elementwise("add", terms.unary("log", span_result_term(total, span)), shift), device)
