"""Reductions over trailing axes, which stay lazy. Axes count from the first trailing axis, and keep length 1."""

import math
from typing import Final

from kernfold.formula.dtypes import BOOL, COMPLEXES, INT32, INT64, UINT64
from kernfold.formula.node import Axes
from kernfold.lazy import terms
from kernfold.lazy.layout import summed_layout
from kernfold.lazy.terms import Term, elementwise

# Flipping it turns the order of uint64 into that of int64, and back.
SIGN_BIT: Final = -(2**63)


def _reduced(term: Term, name: str, axes: Axes) -> Term:
    return terms.derived(term, name, axes, summed_layout(term.layout, axes, True).value) if axes else term


def total(term: Term, axes: Axes, keepdims: bool = True) -> Term:
    """In the term's own dtype. For booleans it is their `or`."""
    if not axes:
        return term
    layout = summed_layout(term.layout, axes, keepdims)
    return Term(("sum", term.dtype, (axes, layout.value)), (term,), layout, term.dtype, term.place)


def product(term: Term, axes: Axes) -> Term:
    return _reduced(term, "prod", axes)


def ordered(term: Term, name: str) -> Term:
    """Numbers that kernels can compare, in the same order."""
    if term.dtype in COMPLEXES:
        raise terms.no_complex_meaning(name, term.dtype)
    if term.dtype == UINT64:
        return elementwise("xor", terms.widened(term), SIGN_BIT)
    return terms.converted(term, INT32) if term.dtype == BOOL else terms.widened(term)


def extremum(term: Term, name: str, axes: Axes) -> Term:
    """The "min" or the "max"."""
    best = _reduced(ordered(term, name), f"a{name}", axes)
    return terms.converted(elementwise("xor", best, SIGN_BIT) if term.dtype == UINT64 else best, term.dtype)


def first_extremum(term: Term, name: str, axes: Axes) -> Term:
    """The "argmin" or the "argmax", as a flat position within `axes`."""
    term = ordered(term, name)
    return Term((name, term.dtype, axes), (term,), summed_layout(term.layout, axes, True), INT64, term.place)


def masked(score: Term, weights: Term) -> Term:
    """A score of weight 0 must not set the scale of the others."""
    return elementwise("where", elementwise("eq", weights, 0), -math.inf, score)


def _largest(score: Term, axes: Axes) -> Term:
    if not math.prod(score.layout.value):
        return terms.unary("detach", total(score, axes))
    return terms.unary("detach", extremum(score, "max", axes))


def zero_unless_finite(term: Term) -> Term:
    return elementwise("where", elementwise("lt", elementwise("abs", term), math.inf), term, 0)


def weighted_exp(score: Term, shift: Term, weights: Term) -> Term:
    """`weights * exp(score - shift)`. A weight of 0 gives 0 whatever the score, and still has a derivative."""
    growth = elementwise("shifted_exp", score, shift)
    counts = elementwise("or", elementwise("ne", weights, 0), elementwise("lt", growth, math.inf))
    return elementwise("where", counts, elementwise("mul", weights, growth), 0)


def logsumexp(score: Term, axes: Axes, weights: Term | None) -> Term:
    shift = zero_unless_finite(_largest(score if weights is None else masked(score, weights), axes))
    summands = elementwise("shifted_exp", score, shift) if weights is None else weighted_exp(score, shift, weights)
    return elementwise("add", terms.unary("log", total(summands, axes)), shift)


def softmax(score: Term, axes: Axes) -> Term:
    wide = terms.widened(score)
    weights = elementwise("shifted_exp", wide, _largest(wide, axes))
    return terms.converted(elementwise("div", weights, total(weights, axes)), score.dtype)
