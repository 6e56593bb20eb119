"""Reductions over any axes: lazy over trailing ones, else one pass over the pairs and perhaps a small one after it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final

from kernfold.formula.dtypes import COMPLEXES, FLOATS
from kernfold.formula.node import COL, ROW
from kernfold.lazy import accumulating, extrema, shapes, terms, trailing
from kernfold.lazy.accumulating import softmax_factors
from kernfold.lazy.calls import Call, prepare
from kernfold.lazy.jobs import Job, Options
from kernfold.lazy.span import Span, span_of
from kernfold.lazy.terms import Term, elementwise
from kernfold.lazy.translate import Part, Request
from kernfold.problem import reductions as kinds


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
    if weights is None:
        return term
    joint = elementwise("mul", term, weights)
    term = term if joint.layout == term.layout else shapes.broadcast_to(term, joint.layout.shape)
    return terms.restricted(term, joint.pairs) if joint.pairs else term


def first_pass(
    term: Term, names: Sequence[str], axis: Any, options: Options, keepdims: bool = False
) -> tuple[list[Job], Call]:
    term = _as_wide_as(term, options.weights)
    span = span_of(term.layout, axis, keepdims, "a reduction")
    if not span.pair_axis:
        at = term.layout.row_axis
        raise ValueError(f"Reducing axis {axis} of shape {term.layout.shape} runs nothing. Pass axis {at} or {at + 1}.")
    jobs = _planned(term, names, span, options)
    return jobs, _call(jobs, span, options.device)


def finished(jobs: Sequence[Job], results: Sequence[Any], call: Call) -> list[Any]:
    if len(jobs) == 1:
        return [jobs[0].finish(results, call)]
    remaining = iter(results)
    return [job.finish([next(remaining) for part in job.parts for _ in part.keep], call) for job in jobs]


def reduce_each(term: Term, names: Sequence[str], axis: Any, keepdims: bool, options: Options) -> list[Any]:
    """Terms if only trailing axes are reduced, else arrays from one pass over the pairs."""
    term = _as_wide_as(term, options.weights)
    span = span_of(term.layout, axis, keepdims, ", ".join(map(str, names)))
    jobs = _planned(term, names, span, options)
    if not span.pair_axis:
        return jobs
    call = _call(jobs, span, options.device)
    return finished(jobs, call.run(), call)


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
        if request and layout.rows and layout.cols and not keepdims and not softmax_factors(term, request.pair_axis):
            return prepare([term], layout, term.place, request, None).run()[0]
    return reduce_each(term, (name,), axis, keepdims, options or Options())[0]


# Each reduction, and the options that it takes besides `device`.
REDUCTIONS: Final[dict[str, tuple[Callable[[str, Term, Span, Options], Term | Job], tuple[str, ...]]]] = {
    "sum": (accumulating.sum_or_mean, ("dtype", "acc_dtype", "compensated")),
    "mean": (accumulating.sum_or_mean, ("dtype", "acc_dtype", "compensated")),
    "prod": (partial(accumulating.prod, reduce), ("dtype",)),
    "any": (accumulating.any_or_all, ()),
    "all": (accumulating.any_or_all, ()),
    "logsumexp": (partial(accumulating.logsumexp, reduce), ("weights", "acc_dtype")),
    "min": (partial(extrema.extremum, reduce), ()),
    "max": (partial(extrema.extremum, reduce), ()),
    "argmin": (partial(extrema.first_extremum, reduce), ()),
    "argmax": (partial(extrema.first_extremum, reduce), ()),
    "kmin": (partial(extrema.k_extrema, reduce), ("k",)),
    "kmax": (partial(extrema.k_extrema, reduce), ("k",)),
}


def k_extrema(term: Term, name: str, k: Any, axis: Any, device: object) -> tuple[Any, Any]:
    """`reduce` for "kmin" and "kmax", with a short cut for the usual case."""
    layout = term.layout
    if type(k) is type(axis) is int and term.dtype in FLOATS and axis == layout.row_axis + 1 and 1 <= k <= layout.cols:
        values, indices = prepare([term], layout, term.place, Request(COL, (extrema.k_part(name, k),)), device).run()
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
