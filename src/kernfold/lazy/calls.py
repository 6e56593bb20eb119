"""From terms to a call of the runtime."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Final, NamedTuple

from kernfold import _limits as limits
from kernfold import frameworks
from kernfold.formula.dtypes import COMPLEXES
from kernfold.formula.node import COL
from kernfold.frameworks.numpy import NUMPY
from kernfold.frameworks.place import Place
from kernfold.lazy import terms
from kernfold.lazy.bounds import check_length, check_length_early
from kernfold.lazy.layout import Layout
from kernfold.lazy.pair_calls import checked_count, warn_of_missing_shift, without_tracked_matrices
from kernfold.lazy.restriction import check_fit, shared_pairs
from kernfold.lazy.selection import EVERYTHING, Selection, selected_leaf
from kernfold.lazy.terms import Step, Term
from kernfold.lazy.translate import Part, Request, Steps, Translation, translate
from kernfold.problem.problem import Extent, Problem
from kernfold.problem.reductions import LogSumExp
from kernfold.sparse.source import Pairs

# The steps that must be worked out before a formula can be translated.
_DEFERRED: Final = frozenset({"softmax", "select"})
# Fewer terms are not too many operations, even if each inverts a matrix.
_FEWEST_COUNTED: Final = 256
_NORMALISER: Final = (Part(LogSumExp, ("shift", "total")),)

_Key = tuple[Term, Selection]


class Call(NamedTuple):
    """Each operand comes from one of `leaves`. No derivative reaches those that `detached` lists."""

    place: Place
    problem: Problem
    extent: Extent
    operands: list[Any]
    gpu: int | None
    picks: tuple[int, ...] | None
    pairs: Pairs | None
    leaves: list[Term]
    detached: tuple[int, ...]

    def run(self) -> Sequence[Any]:
        return self.picked(self.place.fold(self.problem, self.extent, self.operands, self.gpu, self.pairs))

    def picked(self, results: Sequence[Any]) -> Sequence[Any]:
        return results if self.picks is None else [results[pick] for pick in self.picks]


def _chosen_gpu(place: Place, device: object) -> int | None:
    match = re.fullmatch(r"cpu|cuda(?::([0-9]+))?", str(device))
    if match is None:
        raise ValueError(f"Unknown device {device!r}. Pass 'cpu', 'cuda' or one such as 'cuda:1'.")
    gpu = None if match[0] == "cpu" else int(match[1]) if match[1] else place.default_gpu()
    if place.gpu not in (None, gpu):
        raise ValueError(f"Cannot run on {device}: the arrays are {place}. Move them first, or leave `device` out.")
    return gpu


def _changed_since(leaf: Term) -> ValueError:
    home, shape, dtype = leaf.info
    return ValueError(
        f"An array that was {dtype} of shape {shape} ({home}) when the formula was built has changed its "
        "shape, dtype or device since. Build the formula again."
    )


def _softmax_weights(whole: Term, wanted: Term, layout: Layout, axis: int, place: Place, device: object) -> Term:
    """A softmax that is not simply multiplied by values takes a pass of its own, over the `whole` score."""
    # Both passes must round the score alike, or at a low temperature the weights would be far off.
    whole, wanted = (terms.unary("exactly", terms.widened(score)) for score in (whole, wanted))
    residuals = prepare([whole], layout, place, Request(axis, _NORMALISER), device).run()
    shift, total = (terms.stored_term(array, layout.reduced(axis)) for array in residuals)
    dtype = wanted.dtype
    weights = Term(("shifted_exp", dtype, None), (wanted, shift), layout, dtype, place)
    return Term(("div", dtype, None), (weights, total), layout, dtype, place)


def _needs(term: Term, selection: Selection) -> list[_Key]:
    name, _, attr = term.step
    if name == "softmax":
        selections = [selection.without(attr), selection]
        return [(term.args[0], each.narrowed(term.args[0].layout)) for each in selections]
    passed = attr.then(selection) if name == "select" else selection.transposed() if name == "transpose" else selection
    return [(arg, passed if passed is EVERYTHING else passed.narrowed(arg.layout)) for arg in term.args]


def _rebuilt(term: Term, selection: Selection, args: list[Term], place: Place, device: object) -> Term:
    name, dtype, attr = term.step
    if name == "select":
        return args[0]
    if name == "softmax":
        layout = selection.without(attr).layout(term.layout)
        return terms.converted(_softmax_weights(args[0], args[1], layout, attr, place, device), dtype)
    if name in ("array", "index") and selection != EVERYTHING:
        if name == "array" and frameworks.inspect(term.held) != term.info:
            raise _changed_since(term)
        return selected_leaf(term, selection, place)
    if tuple(args) == term.args:
        return term
    return Term(term.step, tuple(args), term.layout, term.dtype, term.place, term.pairs)


def _all_needs(formulas: Sequence[Term]) -> dict[_Key, list[_Key]]:
    """A term is copied for each selection above it. Breadth first, too many copies show soonest."""
    order = [(formula, EVERYTHING) for formula in formulas]
    needs: dict[_Key, list[_Key]] = {}
    copies: dict[Term, int] = {}
    for key in order:
        if key not in needs:
            needs[key] = own = _needs(*key)
            order += own
            copies[key[0]] = count = copies.get(key[0], 0) + 1
            if count > limits.MOST_SLICES or len(needs) - len(copies) > limits.MOST_COPIES:
                raise ValueError(
                    f"Cannot reduce a formula that slices a shared part along pair or batch axes in over "
                    f"{limits.MOST_SLICES:,} ways, or whose slices copy over {limits.MOST_COPIES:,} operations. "
                    "Store that part with .dense(), or slice the points instead."
                )
    if len(copies) > _FEWEST_COUNTED:
        check_length_early(formulas, len(copies))
    return needs


def _resolved(formulas: Sequence[Term], place: Place, device: object) -> list[Term]:
    """The formulas with softmaxes normalised and selections applied. Only their leaves keep a true layout."""
    all_needs = _all_needs(formulas)
    done: dict[_Key, Term] = {}
    pending = [(formula, EVERYTHING) for formula in formulas]
    while pending:
        key = pending[-1]
        if key in done:
            pending.pop()
            continue
        needs = all_needs[key]
        if missing := [need for need in needs if need not in done]:
            pending += missing
        else:
            done[key] = _rebuilt(*key, [done[need] for need in needs], place, device)
    return [done[formula, EVERYTHING] for formula in formulas]


def _flatten(formulas: Sequence[Term], place: Place, device: object) -> tuple[Steps, list[Term]]:
    """The steps, breadth first, and the term of each."""
    order = list(formulas)
    positions = {term: position for position, term in enumerate(order)}
    steps: list[Step | int] = []
    count, most = len(order), limits.MOST_OPERATIONS
    for term in order:
        if (step := term.step)[0] in _DEFERRED:
            return _flatten(_resolved(formulas, place, device), place, device)
        steps.append(step)
        for arg in term.args:
            position = positions.setdefault(arg, count)
            if position == count:
                order.append(arg)
                count += 1
                if count == most:
                    check_length_early(formulas, count)
            steps.append(position)
    return tuple(steps), order


@lru_cache(maxsize=1024)
def _known(steps: Steps, request: Request) -> list[Translation]:
    """Empty until they have been translated. That takes their terms too, which a cache must not hold."""
    return []


def _diagonal_of(leaf: Term, place: Place) -> Any:
    at, rank = leaf.layout.row_axis, len(leaf.layout.shape)
    diagonal = leaf.held.reshape(leaf.layout.shape).diagonal(0, at, at + 1)
    return place.permuted(diagonal, (*range(at), rank - 2, *range(at, rank - 2)))


def prepare(formulas: Sequence[Term], layout: Layout, place: Place | None, request: Request, device: object) -> Call:
    """`layout` gives the batch and pair axes that the formulas broadcast to. The formulas are not complex."""
    place = place or NUMPY
    gpu = place.gpu if device is None else _chosen_gpu(place, device)
    pairs = formulas[0].pairs if len(formulas) == 1 else shared_pairs([formula.pairs for formula in formulas])
    if pairs:
        check_fit(pairs, layout)
        request = request._replace(repeats=True) if pairs.source.repeats else request
    steps, order = _flatten(formulas, place, device)
    if not (known := _known(steps, request)):  # type: ignore[arg-type]
        if len(order) > _FEWEST_COUNTED:
            check_length(order[: len(formulas)])
        known.append(translate(steps, request))
    problem, sources, picks, detached = known[0]
    leaves = [order[source] for source in sources]
    operands = [leaf.held for leaf in leaves]
    for slot in problem.array_slots:
        leaf = leaves[slot]
        if frameworks.inspect(leaf.held) != leaf.info:
            raise _changed_since(leaf)
        if request.diagonal and len(leaf.step[2][0]) == 2:
            operands[slot] = _diagonal_of(leaf, place)
        if leaf.dtype in COMPLEXES:
            operands[slot] = place.as_real(operands[slot])
    for slot in detached:
        operands[slot] = place.detached(operands[slot])
    rows, cols = (layout.rows, layout.cols) if request.pair_axis == COL else (layout.cols, layout.rows)
    batches = tuple([leaf.layout.batch for leaf in leaves])
    if pairs is None:
        return Call(
            place, problem, Extent(layout.batch, rows, cols, batches), operands, gpu, picks, None, leaves, detached
        )
    pairs.source.check_serves(problem)
    count = pairs.data_length((layout.rows, layout.cols))
    for leaf in leaves:
        if leaf.pairs:
            count = checked_count(leaf.pairs, count, leaf)
    extent = Extent(layout.batch, rows, cols, batches, count)
    warn_of_missing_shift(pairs, order, place)
    pairs = pairs if request.pair_axis == COL else pairs.T
    problem = without_tracked_matrices(problem, extent, operands, place, gpu, pairs)
    return Call(place, problem, extent, operands, gpu, picks, pairs, leaves, detached)
