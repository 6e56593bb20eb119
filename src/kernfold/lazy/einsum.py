"""Einstein sums of lazy and plain arrays."""

import string
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any, Final, NamedTuple

import numpy as np

from kernfold.formula.node import Shape
from kernfold.frameworks.numpy import NUMPY
from kernfold.lazy import shapes, terms, trailing
from kernfold.lazy.accumulating import accumulating_dtype
from kernfold.lazy.jobs import Options
from kernfold.lazy.layout import Layout, cached_by_shape
from kernfold.lazy.reduce import reduce_each
from kernfold.lazy.selection import rebatched
from kernfold.lazy.terms import Term
from kernfold.lazy.values import delivered

# What the order of contraction assumes of a pair axis, so that the formula does not depend on the number of points.
_NOMINAL_POINTS: Final = 1000
_MOST_FOR_BEST_ORDER: Final = 5


class _Plan(NamedTuple):
    """Each string holds one letter for each axis. `batch + pair + value` is the layout of all operands."""

    inputs: tuple[str, ...]
    output: str
    batch: str
    pair: str
    value: str


def _spelled_out(subscripts: str, operand_shapes: Sequence[Shape], refuse: Any) -> tuple[list[str], str]:
    """The letters of each operand and of the output, with unused ones in place of `...`."""
    written, arrow, output = subscripts.replace(" ", "").partition("->")
    inputs = written.split(",")
    if not all(set(each.replace("...", "", 1)) <= set(string.ascii_letters) for each in [*inputs, output]):
        raise refuse("subscripts are letters and at most one `...` for each operand. Write them as in 'ij,jk->ik'.")
    if len(inputs) != len(operand_shapes):
        raise refuse(f"there are subscripts for {len(inputs)} operands. Give one group for each.")
    hidden = [len(shape) - len(each.replace("...", "")) for each, shape in zip(inputs, operand_shapes, strict=True)]
    if any(count < 0 or (count and "..." not in each) for each, count in zip(inputs, hidden, strict=True)):
        raise refuse("each operand needs one letter for each axis. Write `...` for the batch and pair axes.")
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)[: max(hidden)]
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in set(written) - set(".,") if written.count(letter) == 1))
    inputs = [each.replace("...", spare[len(spare) - count :]) for each, count in zip(inputs, hidden, strict=True)]
    output = output.replace("...", spare)
    if len(set(output)) != len(output) or not set(output) <= set("".join(inputs)):
        raise refuse("each letter of the output must appear once there, and in some operand.")
    return inputs, output


@cached_by_shape
def _plan(subscripts: str, operands: tuple[Layout | Shape, ...]) -> _Plan:
    operand_shapes = [each.shape if isinstance(each, Layout) else each for each in operands]

    def refuse(reason: str) -> ValueError:
        return ValueError(
            f"Cannot take einsum {subscripts!r} of shapes {', '.join(map(str, operand_shapes))}: {reason}"
        )

    inputs, output = _spelled_out(subscripts, operand_shapes, refuse)
    lengths: dict[str, int] = {}
    for letters, shape in zip(inputs, operand_shapes, strict=True):
        for letter, length in zip(letters, shape, strict=True):
            if length != shape[letters.index(letter)] or (length != 1 and lengths.setdefault(letter, length) != length):
                raise refuse(f"axes that share a letter must have one length, but one has {length}. Check their order.")
    lazy = [
        (letters, each.row_axis) for letters, each in zip(inputs, operands, strict=True) if isinstance(each, Layout)
    ]
    pair = lazy[0][0][lazy[0][1] :][:2]
    batch, value = ({c for letters, at in lazy for c in cut(letters, at)} for cut in (_before_pair, _after_pair))
    if pair[0] == pair[1]:
        raise refuse("it repeats a letter along the pair axes. Use .diagonal().")
    if any(set(letters[at : at + 2]) != set(pair) for letters, at in lazy):
        raise refuse("all lazy operands need the same two letters for their pair axes. Apply them one after the other.")
    if batch & value or set(pair) & (batch | value):
        raise refuse("a letter would mix a batch, a pair and a trailing axis. Give each kind its own letters.")
    ordered = "".join(dict.fromkeys(output + "".join(inputs)))
    if set(pair) <= set(output):
        at = min(map(output.index, pair))
        pair = output[at : at + 2]
        if set(pair) != set(lazy[0][0][lazy[0][1] :][:2]) or value & set(output[:at]) or not batch <= set(output[:at]):
            raise refuse(
                "a lazy result keeps its batch axes, then its pair axes side by side, then its trailing axes. "
                "Order the output so, or sum over a pair axis."
            )
        batch = set(output[:at])
    return _Plan(
        tuple(inputs),
        output,
        "".join(letter for letter in ordered if letter in batch),
        pair,
        "".join(letter for letter in ordered if letter not in batch and letter not in pair),
    )


def _before_pair(letters: str, at: int) -> str:
    return letters[:at]


def _after_pair(letters: str, at: int) -> str:
    return letters[at + 2 :]


def _repeat(letters: str) -> tuple[int, int, str] | None:
    """Two axes of one letter, and the letters once their diagonal has become the last axis."""
    for first, letter in enumerate(letters):
        if (second := letters.find(letter, first + 1)) >= 0:
            return first, second, letters.replace(letter, "", 2) + letter
    return None


def _order(letters: str, wanted: str) -> tuple[int, ...]:
    return tuple(letters.index(letter) for letter in wanted if letter in letters)


def _lengths(letters: str, shape: Sequence[int], wanted: str) -> Shape:
    return tuple(shape[letters.index(letter)] if letter in letters else 1 for letter in wanted)


def _arranged(array: Any, letters: str, wanted: str, permuted: Any) -> Any:
    """A stored array with the axes `wanted`."""
    while repeat := _repeat(letters):
        array, letters = array.diagonal(0, *repeat[:2]), repeat[2]
    return permuted(array, _order(letters, wanted)).reshape(_lengths(letters, array.shape, wanted))


def _aligned(operand: Any, letters: str, plan: _Plan) -> Any:
    if not isinstance(operand, Term):
        array, (place, _, _) = terms.as_array(operand)
        return _arranged(array, letters, plan.batch + plan.pair + plan.value, place.permuted)
    at = operand.layout.row_axis
    batch, value = letters[:at], letters[at + 2 :]
    if not plan.batch.endswith(batch):
        operand = rebatched(operand, lambda grid: _arranged(grid, batch, plan.batch, np.transpose))
    while repeat := _repeat(value):
        operand, value = shapes.diagonal(operand, *repeat[:2], 0), repeat[2]
    lengths = _lengths(value, operand.layout.value, plan.value)
    operand = shapes.with_value(shapes.with_order(operand, _order(value, plan.value)), lengths)
    return operand if letters[at] == plan.pair[0] else terms.transposed(operand)


@lru_cache(maxsize=256)
def _path(operand_shapes: tuple[Shape, ...], kept: int) -> list[tuple[int, ...]]:
    """Which operands to contract first, for shapes of one rank whose first `kept` axes are not summed."""
    if len(operand_shapes) <= 2 or any(0 in shape for shape in operand_shapes):
        return [tuple(range(len(operand_shapes)))]
    inputs = [
        "".join(c for c, n in zip(string.ascii_letters, shape, strict=False) if n != 1) for shape in operand_shapes
    ]
    output = "".join(letter for letter in string.ascii_letters[:kept] if letter in "".join(inputs))
    stand_ins = [np.broadcast_to(0, [length for length in shape if length != 1]) for shape in operand_shapes]
    search = "optimal" if len(inputs) <= _MOST_FOR_BEST_ORDER else "greedy"
    return np.einsum_path(f"{','.join(inputs)}->{output}", *stand_ins, optimize=(search, 2**62))[0][1:]


def _contracted(factors: list[Term], kept: int) -> Term:
    """The product, summed over all but the first `kept` trailing axes, each as early as possible."""
    summed = range(kept, len(factors[0].layout.value))

    def finished(term: Term, others: Sequence[Term]) -> Term:
        alone = (axis for axis in summed if all(other.layout.value[axis] == 1 for other in others))
        return trailing.total(term, tuple(axis for axis in alone if term.layout.value[axis] != 1))

    factors = [finished(term, factors[:at] + factors[at + 1 :]) for at, term in enumerate(factors)]
    nominal = tuple((*(1 if n == 1 else _NOMINAL_POINTS for n in f.layout[1:3]), *f.layout.value) for f in factors)
    for step in _path(nominal, kept + 2):
        product = reduce(lambda left, right: terms.elementwise("mul", left, right), [factors[at] for at in step])
        factors = [term for at, term in enumerate(factors) if at not in step]
        factors.append(finished(product, factors))
    return factors[0]


def einsum(subscripts: Any, operands: Sequence[Any], options: Options) -> Any:
    """A term if both pair axes are in the output, else an array."""
    if not isinstance(subscripts, str):
        raise TypeError(f"einsum takes its subscripts as a string, not a {type(subscripts).__name__}, as in 'ij,j->i'.")
    lead = next(operand for operand in operands if isinstance(operand, Term))
    operands = [x if isinstance(x, Term) else terms.as_array(x, lead.place, lead.dtype)[0] for x in operands]
    plan = _plan(subscripts, tuple(x.layout if isinstance(x, Term) else tuple(x.shape) for x in operands))
    aligned = [_aligned(operand, letters, plan) for operand, letters in zip(operands, plan.inputs, strict=True)]
    factors, _, place = terms.together(aligned, [len(plan.value)] * len(aligned), "contract")
    if options.dtype is not None:
        factors = [terms.astype(factor, options.dtype) for factor in factors]
    dtype = factors[0].dtype
    wide = accumulating_dtype(dtype, options.acc_dtype)
    value = "".join(letter for letter in plan.value if letter in plan.output)
    term = _contracted([terms.converted(factor, wide) for factor in factors], len(value))
    term = shapes.with_value(term, term.layout.value[: len(value)])
    letters = plan.batch + plan.pair + value
    if set(plan.pair) <= set(plan.output):
        return terms.converted(term, dtype)
    axes = tuple(axis for axis, letter in enumerate(letters) if letter not in plan.output)
    (total,) = reduce_each(terms.widened(term), ["sum"], axes, False, Options(options.device))
    remaining = "".join(letter for letter in letters if letter in plan.output)
    return delivered((place or NUMPY).permuted(total, _order(remaining, plan.output)), place or NUMPY, dtype)
