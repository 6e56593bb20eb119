"""The operations that a user has written, with the arrays they hold. Building one is on every call's path."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, Final

import numpy as np

from kernfold import frameworks
from kernfold.formula import complex as complex_numbers
from kernfold.formula.dtypes import (
    BOOL,
    COMPLEX128,
    COMPLEXES,
    FLOAT64,
    FLOATS,
    INEXACT,
    INT64,
    INTEGER_RANGE,
    KIND_RANK,
    REALS,
    UINT64,
    WORKING,
    complex_of,
    real_of,
)
from kernfold.formula.node import COL, COMPARISONS, PAIR, ROW, Shape
from kernfold.formula.ops import OPS, Takes
from kernfold.frameworks.numpy import NUMPY
from kernfold.frameworks.place import ArrayInfo, Place
from kernfold.lazy.inputs import as_array as as_array
from kernfold.lazy.inputs import dtype_name as dtype_name
from kernfold.lazy.inputs import shared_place as shared_place
from kernfold.lazy.layout import Layout, broadcast_layouts, broadcast_pairs, plain_layout, points_layout, whole_number
from kernfold.lazy.restriction import check_fit, shared_pairs
from kernfold.lazy.stand_in import revealed
from kernfold.sparse.source import Pairs

# The operation, the dtype that it computes in, and its attribute: all that generated code depends on.
Step = tuple[str, str, Any]

# Larger exponents are passed at run time.
LARGEST_FIXED_EXPONENT: Final = 64
_VERBS: Final = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "where": "select between"}
_SPELLINGS: Final = {"at_least": "clip", "at_most": "clip", "lt": "<` or `>", "le": "<=` or `>="}
_NUMBER_DTYPES: Final = {bool: BOOL, int: INT64, float: FLOAT64, complex: COMPLEX128}
_REAL_NUMBERS: Final = (int, float, np.integer, np.floating)
_ANY_LAYOUT: Final = Layout((), 1, 1, ())
# How much say an operand has in the dtype: a weaker one counts only if it is of a higher kind.
_ARRAY, _SCALAR_ARRAY, _NUMBER = range(3)
# The attribute of a cast that the user asked for. It rounds, where arithmetic in half precision does not.
ASKED: Final = "asked"
# The operations whose result depends only on the bits of an integer, so that uint64 can run as int64.
_SIGNLESS: Final = frozenset({"add", "sub", "mul", "neg", "eq", "ne", "and", "or", "xor", "not", "where"})


class Term:
    """`held` is the number or the array of a leaf, and `info` what the array was like when it was taken.

    It is on the `pairs` given, or else on those of its arguments.
    """

    __slots__ = ("args", "dtype", "held", "info", "is_weak", "laid_along", "layout", "pairs", "place", "step")

    pairs: Pairs | None
    held: Any
    info: ArrayInfo
    # Set on points and indices: their layout does not show the pair axis if there is only one of them.
    laid_along: int
    # Set by `_has_default_float`, which would otherwise walk a long formula many times.
    is_weak: bool

    def __init__(
        self,
        step: Step,
        args: tuple[Term, ...],
        layout: Layout,
        dtype: str,
        place: Place | None,
        pairs: Pairs | None = None,
    ) -> None:
        self.step, self.args, self.layout, self.dtype, self.place = step, args, layout, dtype, place
        for arg in args:
            if arg.pairs is not None and pairs is None:
                pairs = _inherited_pairs(step[0], args, layout)
        self.pairs = pairs

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        # A pickle may come from a release without pair sets.
        for name, value in ({"pairs": None} | state[1]).items():
            setattr(self, name, value)


def _inherited_pairs(name: str, args: Sequence[Term], layout: Layout) -> Pairs:
    pairs = shared_pairs([arg.pairs for arg in args])
    assert pairs
    if name == "transpose":
        return pairs.T
    for arg in args:
        if arg.pairs and arg.layout[1:3] != layout[1:3]:
            check_fit(pairs, layout, may_grow=True)
            if any(each.step[0] == "softmax" and each.pairs for each in walk(arg)):
                raise ValueError(
                    f"Cannot broadcast a softmax on a pair set from the shape {arg.layout.shape} to {layout.shape}. "
                    "Build the set with shape=(M, N)."
                )
    return pairs


def restricted(term: Term, pairs: Pairs) -> Term:
    shared_pairs([term.pairs, pairs])
    layout = term.layout
    if shape := pairs.source.shape:
        rows, cols = (own if own != 1 else new for own, new in zip(layout[1:3], pairs.oriented(shape), strict=True))
        layout = Layout(layout.batch, rows, cols, layout.value)
    check_fit(pairs, layout, may_grow=True)
    if term.pairs:
        return term
    return Term(("cast", term.dtype, None), (term,), layout, term.dtype, term.place, pairs)


def data_term(array: Any, info: ArrayInfo, batch: Shape, value: Shape, pairs: Pairs) -> Term:
    """An array of shape (batch axes, pairs of the set, trailing axes)."""
    place, _, dtype = info
    layout = Layout(batch, *pairs.oriented(pairs.source.shape or (1, 1)), value)
    term = Term(("array", dtype, ((PAIR,), value)), (), layout, dtype, place, pairs)
    term.held, term.info = array, info
    return term


def array_term(array: Any, info: ArrayInfo, layout: Layout) -> Term:
    place, _, dtype = info
    _, rows, cols, value = layout
    # An axis of length 1 is broadcast, so the array does not vary along it.
    axes = ((ROW, COL) if cols != 1 else (ROW,)) if rows != 1 else (COL,) if cols != 1 else ()
    term = Term(("array", dtype, (axes, value)), (), layout, dtype, place)
    term.held, term.info = array, info
    return term


def _number_term(value: Any, dtype: str) -> Term:
    term = Term(("number", dtype, None), (), _ANY_LAYOUT, dtype, None)
    if type(value) is not float and dtype not in COMPLEXES and dtype != BOOL and frameworks.symbolic_kind(value):
        term.held = value
    elif dtype in REALS:
        term.held = float(value)
    elif dtype in COMPLEXES:
        return _complex_number_term(value, dtype)
    elif dtype == BOOL:
        term.held = bool(value)
    elif int(value) in INTEGER_RANGE[dtype]:
        term.held = int(value) - 2**64 * (value >= 2**63)
    else:
        raise ValueError(f"The number {value} does not fit in {dtype}. Convert the lazy array with .astype first.")
    return term


def run_time_number(dtype: str, place: Place) -> Term:
    """A real number that is given later."""
    term = Term(("number", dtype, None), (), _ANY_LAYOUT, dtype, place)
    term.held = 0.0
    return term


def _complex_number_term(value: complex, dtype: str) -> Term:
    """A part that is 0 is left out, and costs no arithmetic."""
    if frameworks.symbolic_kind(value):
        return derived(_number_term(value, WORKING[dtype]), "cast", dtype=dtype)
    real, imag = (_number_term(part, WORKING[dtype]) for part in (value.real, value.imag))
    if not value.imag:
        return derived(real, "cast", dtype=dtype)
    step, args = ("complex", (real, imag)) if value.real else ("imaginary", (imag,))
    return Term((step, dtype, None), args, _ANY_LAYOUT, dtype, None)


def derived(term: Term, name: str, attr: Any = None, value: Shape | None = None, dtype: str | None = None) -> Term:
    """An operation on one term. `value` and `dtype` are given where they change."""
    layout = term.layout if value is None else term.layout.with_value(value)
    dtype = dtype or term.dtype
    return Term((name, dtype, attr), (term,), layout, dtype, term.place)


def walk(*roots: Term, stop_at: str = "") -> list[Term]:
    """Every term under `roots` once, arguments before their users. It does not enter steps named `stop_at`."""
    done: dict[Term, None] = {}
    pending = [*roots]
    while pending:
        top = pending[-1]
        if top not in done and top.step[0] != stop_at and (missing := [arg for arg in top.args if arg not in done]):
            pending += missing
        else:
            done[pending.pop()] = None
    return list(done)


def is_tracked(term: Term) -> bool:
    """Whether the framework may ask for a derivative of `term`."""
    place = term.place
    if place is None or place is NUMPY:
        return False
    return any(place.is_tracked(each.held) for each in walk(term, stop_at="detach") if each.step[0] == "array")


def stored_term(array: Any, layout: Layout) -> Term:
    """An array of the size of `layout`, such as the result of a reduction."""
    return array_term(*as_array(np.asarray(array) if isinstance(array, np.generic) else array), layout)


def points_term(points: Any, axis: int, pair_axis: int) -> Term:
    array, info = as_array(points)
    term = array_term(array, info, points_layout(info[1], whole_number(axis, "axis"), pair_axis))
    term.laid_along = pair_axis
    return term


def index_term(count: int, pair_axis: int) -> Term:
    layout = Layout((), count if pair_axis == ROW else 1, count if pair_axis == COL else 1, ())
    # A lone index is broadcast: it is 0 for every pair.
    term = Term(("index", INT64, pair_axis) if count != 1 else ("const", INT64, 0), (), layout, INT64, None)
    term.laid_along = pair_axis
    return term


def iota(length: int, trailing: int) -> Term:
    """0, 1, 2, ... along the last of `trailing` trailing axes."""
    value = (1,) * (trailing - 1) + (length,)
    return Term(("iota", INT64, value), (), _ANY_LAYOUT.with_value(value), INT64, None)


def _has_default_float(term: Term) -> bool:
    """Whether a term of indices and numbers alone has double precision only because it has met no framework yet."""
    if term.place is not None or WORKING[term.dtype] != FLOAT64:
        return False
    pending = [term]
    while pending:
        top = pending[-1]
        args = [arg for arg in top.args if WORKING[arg.dtype] == FLOAT64]
        if unknown := [arg for arg in args if not hasattr(arg, "is_weak")]:
            pending += unknown
        else:
            pending.pop().is_weak = top.step[::2] != ("cast", ASKED) and all(arg.is_weak for arg in args)
    return term.is_weak


def plain_term(array: Any, info: ArrayInfo, trailing: int) -> Term:
    place, shape, dtype = info
    layout = plain_layout(shape, trailing)
    if layout.rows <= 1 or layout.cols <= 1:
        return array_term(array, info, layout)
    # A broadcast view would otherwise be copied at the size of all pairs.
    array, info = as_array(place.without_repeats(array, len(shape) - trailing))
    return Term(
        ("cast", dtype, None), (array_term(array, info, plain_layout(info[1], trailing)),), layout, dtype, place
    )


def _adopt(operand: Any, lead: Term, trailing: int | None = None) -> tuple[Term | complex, int]:
    """A term or a Python number for anything that may be an operand beside `lead`, and its say in the dtype."""
    rules = lead.place or NUMPY
    if isinstance(operand, Term):
        return operand, _NUMBER if rules.indices_are_weak and _has_default_float(operand) else _ARRAY
    trailing = len(lead.layout.value) if trailing is None else trailing
    if isinstance(operand, np.generic) and operand.dtype.kind in "biufc":
        number = {"b": bool, "f": float, "c": complex}.get(operand.dtype.kind, int)(operand)
        if rules.scalars_are_weak or operand.dtype.name not in KIND_RANK:
            return number, _NUMBER
        term = _number_term(number, operand.dtype.name)
        term.layout = plain_layout((), trailing)
        return term, _ARRAY
    for kind in _NUMBER_DTYPES:
        if isinstance(operand, kind):
            return kind(operand), _NUMBER
    if frameworks.symbolic_kind(operand):
        return operand, _NUMBER
    array, info = as_array(operand, lead.place)
    place, shape, _ = info
    say = _NUMBER if place.is_weak(array) else _ARRAY
    if place.scalars_are_weak:
        say = _NUMBER if isinstance(operand, list | tuple) else _ARRAY if shape else _SCALAR_ARRAY
    if lead.place not in (None, place) and (moved := lead.place.welcome(array, place)) is not None:
        array, info = as_array(moved)
    return plain_term(array, info, trailing), say


def _dtype_of(operand: Term | complex) -> str:
    if isinstance(operand, Term):
        return operand.dtype
    return _NUMBER_DTYPES[frameworks.symbolic_kind(operand) or type(operand)]


def _promoted(operands: Sequence[tuple[Term | complex, int]], place: Place) -> str:
    dtype = None
    for level in (_ARRAY, _SCALAR_ARRAY, _NUMBER):
        dtypes = [_dtype_of(x) for x, say in operands if say == level]
        if not dtypes:
            continue
        joint = dtypes[0] if len(set(dtypes)) == 1 else reduce(place.common_dtype, dtypes)
        if dtype is not None and KIND_RANK[joint] <= KIND_RANK[dtype]:
            continue
        if dtype is not None and dtype in REALS:
            dtype = complex_of(dtype)
        elif level == _NUMBER and joint in INEXACT:
            dtype = complex_of(place.default_float()) if joint in COMPLEXES else place.default_float()
        else:
            dtype = joint
    assert dtype is not None
    return dtype


def product_dtype(term: Term, values: Term) -> str:
    assert values.place is not None
    return _promoted([_adopt(term, values), (values, _ARRAY)], values.place)


def _computing_dtype(name: str, dtype: str, place: Place | None) -> str:
    takes = OPS[name].takes
    if dtype in COMPLEXES and name not in complex_numbers.FUNCTIONS:
        raise no_complex_meaning(_SPELLINGS.get(name, name), dtype)
    if takes is Takes.BITS and dtype in INEXACT:
        raise TypeError(f"`{name}` takes booleans or integers, not {dtype}. Compare first, as in (K > 0) & (K < 1).")
    if takes is Takes.NUMBERS and dtype == BOOL:
        raise TypeError(f"`{name}` does not take booleans. Use ~ or ^, or convert with .astype.")
    if name == "pow" and dtype not in INEXACT:
        raise TypeError(f"Cannot raise {dtype} to this power. Convert the base with .astype('float64').")
    if takes is Takes.FLOATS and dtype not in INEXACT:
        return FLOAT64 if place is None else place.default_float() if name == "div" else place.function_dtype(dtype)
    if dtype == UINT64 and name not in _SIGNLESS and name not in COMPARISONS:
        raise TypeError(f"`{name}` does not take uint64. Convert with .astype('int64') first.")
    return dtype


def no_complex_meaning(name: str, dtype: str) -> TypeError:
    return TypeError(f"`{name}` does not take complex numbers ({dtype}). Apply it to .real, .imag or .abs() instead.")


def _lead(operands: Sequence[Any]) -> Term:
    """The first term, with the place whose rules apply."""
    lazy = [operand for operand in operands if isinstance(operand, Term)]
    lead = next((term for term in lazy if term.place is not None), lazy[0])
    if lead.place is None and (info := next(filter(None, map(frameworks.inspect, map(revealed, operands))), None)):
        return Term(lead.step, lead.args, lead.layout, lead.dtype, info[0], lead.pairs)
    return lead


def elementwise(name: str, *operands: Any) -> Term:
    """A primitive on operands of any kind, at least one of them a term."""
    lead = _lead(operands)
    adopted = [_adopt(operand, lead) for operand in operands]
    layout, place = lead.layout, lead.place
    for term, _ in adopted:
        if isinstance(term, Term) and term is not lead:
            place = shared_place(place, term.place, layout.shape, term.layout.shape)
            pair = (term.layout, layout) if term is adopted[0][0] else (layout, term.layout)
            layout = broadcast_layouts(*pair, _VERBS.get(name, "combine"))
    dtype = _computing_dtype(name, _promoted(adopted[name == "where" :], place or NUMPY), place)
    if name in COMPARISONS and dtype in INTEGER_RANGE and dtype != UINT64:
        # A number that the dtype cannot hold can still be compared with.
        dtype = INT64 if any(type(x) is int and x not in INTEGER_RANGE[dtype] for x, _ in adopted) else dtype
    dtypes = [BOOL if name == "where" else dtype] + [dtype] * (len(adopted) - 1)
    args = (x if isinstance(x, Term) else _number_term(x, each) for (x, _), each in zip(adopted, dtypes, strict=True))
    result = BOOL if name in COMPARISONS else real_of(dtype) if name == "abs" else dtype
    return Term((name, dtype, None), tuple(args), layout, result, place)


def together(operands: Sequence[Any], ranks: Sequence[int], doing: str) -> tuple[list[Term], Layout, Place | None]:
    """Terms of one dtype for lazy and plain arrays, with the batch and pair axes and the place that they share.

    `ranks` gives each plain array its number of trailing axes.
    """
    lead = _lead(operands)
    for operand in operands:
        if isinstance(operand, int | float | complex | np.generic):
            raise TypeError(f"Cannot {doing} the number {operand!r}. Pass an array with axes.")
    adopted = [_adopt(operand, lead, rank) for operand, rank in zip(operands, ranks, strict=True)]
    found = [term for term, _ in adopted if isinstance(term, Term)]
    place = lead.place
    for term in found:
        place = shared_place(place, term.place, lead.layout.shape, term.layout.shape)
    dtype = _promoted(adopted, place or NUMPY)
    return [converted(term, dtype) for term in found], broadcast_pairs([term.layout for term in found], doing), place


def plain_shape(operand: Any) -> Shape:
    return as_array(operand)[1][1]


def unary(name: str, term: Term) -> Term:
    """`elementwise` for a function from floats to floats, with a short cut for the usual case."""
    if term.dtype in FLOATS:
        return Term((name, term.dtype, None), (term,), term.layout, term.dtype, term.place)
    return elementwise(name, term)


def arithmetic(name: str, term: Term, other: Any, reflected: bool = False) -> Term:
    """`elementwise` for + - * /, with short cuts for the usual cases."""
    dtype, kind = term.dtype, type(other)
    if dtype in FLOATS and (kind is float or kind is int):
        layout, other = term.layout, _number_term(other, dtype)
    elif dtype in FLOATS and kind is Term and other.dtype == dtype and other.place is term.place and not reflected:
        layout = broadcast_layouts(term.layout, other.layout, _VERBS[name])
    else:
        return elementwise(name, other, term) if reflected else elementwise(name, term, other)
    return Term((name, dtype, None), (other, term) if reflected else (term, other), layout, dtype, term.place)


def power(base: Term, exponent: Any) -> Term:
    is_number = isinstance(exponent, _REAL_NUMBERS)
    if not is_number and frameworks.symbolic_kind(exponent) is int:
        return power(base, int(exponent))
    if not (is_number and abs(exponent) <= LARGEST_FIXED_EXPONENT and float(2 * float(exponent)).is_integer()):
        return elementwise("pow", base, exponent)
    dtype = base.dtype
    if dtype not in FLOATS or isinstance(exponent, np.generic):
        dtype = _promoted([(base, _ARRAY), _adopt(exponent, base)], base.place or NUMPY)
        if dtype == BOOL:
            dtype = INT64
        if dtype not in INEXACT and exponent < 0:
            raise ValueError(f"Cannot raise integers to the power {exponent}. Write it as {float(exponent)}.")
    return Term(("fixed_power", dtype, float(exponent)), (base,), base.layout, dtype, base.place)


def converted(term: Term, dtype: str) -> Term:
    """A conversion that leaves half precision unrounded."""
    return term if term.dtype == dtype else derived(term, "cast", dtype=dtype)


def astype(term: Term, dtype: Any) -> Term:
    name = dtype_name(dtype)
    if term.dtype in COMPLEXES and name not in COMPLEXES and name != BOOL:
        raise TypeError(f"Converting {term.dtype} to {name} would drop the imaginary part. Take .real or .abs() first.")
    if term.place is not None:
        term.place.native_dtype(name := term.place.granted_dtype(name))
    if term.dtype == name and term.place is not None and (name in FLOATS or term.step[0] == "array"):
        return term
    return derived(term, "cast", ASKED, dtype=name)


def floating(term: Term) -> Term:
    return term if term.dtype in INEXACT else converted(term, (term.place or NUMPY).default_float())


def widened(term: Term) -> Term:
    """The same values in a dtype that kernels return."""
    return term if term.dtype in COMPLEXES else converted(term, WORKING[term.dtype])


def complex_part(term: Term, name: str) -> Term:
    """The "real" or "imag" part, the "conj" or the "angle", of numbers of any dtype."""
    if term.dtype not in COMPLEXES:
        if name in ("real", "conj"):
            return term
        if name == "imag":
            return elementwise("where", False, term, False)
        term = floating(term)
        return converted(complex_part(converted(term, complex_of(term.dtype)), name), term.dtype)
    dtype = term.dtype if name == "conj" else WORKING[term.dtype]
    return Term((name, term.dtype, None), (term,), term.layout, dtype, term.place)


def as_real(term: Term) -> Term:
    """What a kernel can return: complex numbers get a last axis of length 2."""
    if term.dtype not in COMPLEXES:
        return term
    layout = term.layout.with_value((*term.layout.value, 2))
    return Term(("as_real", term.dtype, None), (term,), layout, WORKING[term.dtype], term.place)


def softmax(term: Term, pair_axis: int) -> Term:
    return derived(term, "softmax", pair_axis)


def transposed(term: Term) -> Term:
    is_softmax = term.step[0] == "softmax"
    source = term.args[0] if is_softmax else term
    turned = Term(("transpose", source.dtype, None), (source,), term.layout.transposed(), source.dtype, term.place)
    # A softmax is kept on top, where a product can fuse with it.
    return softmax(turned, ROW + COL - term.step[2]) if is_softmax else turned
