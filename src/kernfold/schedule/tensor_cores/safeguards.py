"""Finds the pairs at which an estimate will not do, and sums their contractions directly, as other kernels would."""

import copy
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Final

from kernfold.formula import node as graph
from kernfold.formula.dtypes import BOOL, INT32, INT64, MANTISSA_BITS, SMALLEST_NORMAL
from kernfold.formula.enclosure import enclosures_around, end_of
from kernfold.formula.node import PAIR, Node, apply
from kernfold.formula.ops import intervals
from kernfold.formula.ops.intervals import Range
from kernfold.formula.slack import Slack, slacks
from kernfold.problem.reductions import LogSumExp
from kernfold.schedule.body import Body, flat
from kernfold.schedule.evaluate import Evaluator, Scope
from kernfold.schedule.ir import Cell, Value
from kernfold.schedule.tensor_cores.products import Grid, flattened
from kernfold.schedule.tensor_cores.sheets import Format
from kernfold.schedule.tensor_cores.stages import Step
from kernfold.schedule.tensor_cores.study import Note, Packed, Sweep
from kernfold.schedule.tensor_cores.warp import Estimate, Warp

# A distance's error is some 4 eps of the squared norms. These may be so many times the distance and its slack.
_MOST_CANCELLATION: Final = {Format.SPLIT: 2, Format.DOUBLE: 2, Format.ROUNDED: 64}
# Below this share of the squared norms, a distance may be that of coincident points.
_NEAR_ZERO: Final = 2.0**-9
# Up to this size, the scores of two passes differ by too little to matter.
_LARGEST_SCORE: Final = {False: 1024, True: 64}
# In a round, each lane sums one pair directly. Every column earns a unit of credit, and a warp starts with some.
_ROUND_COST: Final = 32
_FIRST_CREDIT: Final = 24 * _ROUND_COST
_MOST_CREDIT: Final = 1 << 30
_BANKRUPT: Final = -_MOST_CREDIT


def error_bound(packed: Packed, estimate: Estimate) -> Value:
    """How far from the estimate the direct sum may be, at worst."""
    width, dtype, (row, column) = packed.contraction.width, packed.leaf.dtype, estimate.notes(Note.SIZE)
    share = (width + 64) * 2.0 ** -MANTISSA_BITS[dtype] + 1.01 * 2.0**-10 * (packed.format is Format.ROUNDED)
    # Underflows add at most this.
    least = width * SMALLEST_NORMAL[dtype]
    return row.fma(share, least) + column * share if packed.contraction.difference else (row * share).fma(column, least)


def ranges_of(sweep: Sweep, roots: Sequence[Node]) -> list[Range]:
    """Of some roots, in terms of `enclose`."""
    ends = {each.leaf: (end_of(each.leaf, False), end_of(each.leaf, True)) for each in sweep.contractions}
    given = {leaf: intervals.between(low, high, apply("ne", low, low)) for leaf, (low, high) in ends.items()}
    known = enclosures_around(roots, given)
    return [known.get(root) or intervals.point(root) for root in roots]


def enclose(sweep: Sweep, estimates: Sequence[Estimate], scope: Scope) -> None:
    for packed, estimate in zip(sweep.contractions, estimates, strict=True):
        error = error_bound(packed, estimate)
        scope.known[end_of(packed.leaf, False)] = estimate.value - error
        scope.known[end_of(packed.leaf, True)] = estimate.value + error


def _slack_of_roots(sweep: Sweep) -> dict[Node, Slack]:
    """A score has that of its exponential."""
    narrow = len(sweep.narrow)
    count = len(sweep.body.fast) - len(sweep.hazards.scores) - len(sweep.hazards.steps)
    roots: dict[Node, Slack] = {}
    for at, (reduction, inputs) in enumerate(zip(sweep.body.reductions[:count], sweep.body.fast, strict=False)):
        is_scored = isinstance(reduction, LogSumExp) and at != narrow
        for place, components in enumerate(inputs):
            for node in components:
                is_score = is_scored and not place and roots.get(node, node) is not None
                roots[node] = graph.const(1, node.dtype) if is_score else None
    return roots


def _unshared(leaf: Node) -> Node:
    """An operand that is read anew at each pair, so that no table is made of it."""
    if leaf.op != "array" or not leaf.depends:
        return leaf
    slot, axes, stored = leaf.attr
    return graph.make("array", (), (slot, (*axes, 0), stored), leaf.shape, leaf.dtype, PAIR)


class Safeguards:
    def __init__(self, warp: Warp, is_fast: bool) -> None:
        self._warp, self._sweep, self._is_fast = warp, warp.sweep, is_fast
        sweep, hazards = warp.sweep, warp.sweep.hazards
        leaves, roots = [packed.leaf for packed in sweep.contractions], _slack_of_roots(sweep)
        self._slacks = {may_vary: slacks(roots, leaves, may_vary) for may_vary in (False, True)}
        steps_start = len(sweep.body.fast) - len(hazards.steps)
        self._scores = flat(sweep.body.fast[steps_start - len(hazards.scores) : steps_start])
        steps = ranges_of(sweep, flat(sweep.body.fast[steps_start:]))
        self._doubts = [intervals.either(each.unsure, _differ(each.low, each.high)) for each in steps]
        warp.evaluate_for_rows([*filter(None, [*self._slacks[False], *self._slacks[True]]), *self._doubts])
        nodes = graph.substitute([packed.contraction.node for packed in sweep.contractions], _unshared)
        self._direct = [each[0][0] for each in Body([LogSumExp((node,)) for node in nodes]).fast]
        self._credit = Cell(warp.builder.const(_FIRST_CREDIT, INT32))

    def _tests(self, row: int, scope: Scope, estimates: Sequence[Estimate], may_vary: bool) -> Iterator[Value]:
        """All hold where the estimates will do. With slacks that `may_vary`, they are dearer and hold more often."""
        warp, sweep, scope = self._warp, self._sweep, scope._replace(known=dict(scope.known))
        for packed, estimate in zip(sweep.contractions, estimates, strict=True):
            scope.known[packed.leaf] = estimate.value
        slack_of = self._slacks[may_vary]
        for packed, (_, core, notes), slack in zip(sweep.contractions, estimates, slack_of, strict=True):
            if packed.contraction.difference:
                norms = reduce(Value.__add__, notes(Note.SIZE))
                spare = norms.fma(-1 / _MOST_CANCELLATION[packed.format], core)
                yield spare >= (-warp.evaluate(row, [slack], scope)[0] if slack else 0)
                if slack and sweep.hazards.has_ends:
                    yield core >= norms * _NEAR_ZERO
            elif packed.format.is_scaled:
                yield abs(core) >= reduce(Value.__add__, notes(Note.LOSS))
        for score in warp.evaluate(row, self._scores, scope):
            yield abs(score) <= _LARGEST_SCORE[self._is_fast]
        if self._doubts:
            enclose(sweep, estimates, scope)
            yield from (~doubt for doubt in warp.evaluate(row, self._doubts, scope))

    def _sum_directly(self, step: Step, number: Value) -> list[Value]:
        """At the pair of that number among the lane's."""
        warp, task, count = self._warp, copy.copy(self._warp.task), self._warp.tiling.step // 4
        task.row = warp.rows[0].row
        for at, view in enumerate(warp.rows[1:], start=1):
            task.row = (number >= at * count).where(view.row, task.row)
        column = ((number & (count - 1)) >> 1) * 8 + (number & 1) + warp.member * 2
        scope = Scope({}, task.pair_at((step.first + column.cast(INT64)).at_most(task.cols - 1)))
        return Evaluator(task).values_of(self._direct, scope)

    def _mend(self, step: Step, doubted: Value, cells: Sequence[Sequence[Cell]]) -> None:
        """Replace the contractions of each pair that has a bit in `doubted`."""
        b, left, credit = self._warp.builder, Cell(doubted), self._credit
        for _ in b.forever():
            b.leave_if(~b.on_any_row(left.get().cast(BOOL)))
            credit.set((credit.get() < _ROUND_COST).where(b.const(_BANKRUPT, INT32), credit.get() - _ROUND_COST))
            b.leave_if(credit.get() < 0)
            number = b.intrinsic("lowest_bit", INT32, left.get())
            left.set(left.get() & (left.get() - 1))
            sums = self._sum_directly(step, number.at_least(0))
            for at, own in enumerate(cells):
                for cell, value in zip(own, sums, strict=True):
                    cell.set(number.equals(at).where(value, cell.get()))

    def contract(self, step: Step, scopes: Sequence[Sequence[Scope]]) -> None:
        """Add the value of each contraction to each scope."""
        warp, b, contractions = self._warp, self._warp.builder, self._sweep.contractions
        estimates = list(zip(*(flattened(warp.estimates(packed, step)) for packed in contractions), strict=True))
        pairs = [(row, scope) for row, each in enumerate(scopes) for scope in each]
        cells = [[Cell(each.value) for each in own] for own in estimates]

        def verdicts(may_vary: bool) -> Grid:
            return [[*self._tests(*pair, own, may_vary)] for pair, own in zip(pairs, estimates, strict=True)]

        self._credit.set(self._credit.get().at_most(_MOST_CREDIT) + warp.tiling.step)
        if quick := flattened(verdicts(False)):
            with b.when(b.on_any_row(~reduce(Value.__and__, quick))):
                doubts = (~reduce(Value.__and__, tests) for tests in verdicts(True))
                bits = (each.cast(INT64) << at for at, each in enumerate(doubts))
                self._mend(step, reduce(Value.__or__, bits), cells)
        for (_, scope), own in zip(pairs, cells, strict=True):
            scope.known.update((packed.leaf, cell.get()) for packed, cell in zip(contractions, own, strict=True))

    def have_held(self) -> Value:
        """False once pairs were left unmended, because mending cost more than the products saved."""
        return self._credit.get() >= 0


def _differ(low: Node, high: Node) -> Node:
    return apply("xor" if low.dtype == BOOL else "ne", low, high)
