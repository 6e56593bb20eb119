"""Folding that can tell whether the columns within a box matter to a row."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from kernfold.formula import node as graph
from kernfold.formula.dtypes import BOOL
from kernfold.formula.node import Node
from kernfold.problem.problem import Problem
from kernfold.problem.reductions import Reduction
from kernfold.schedule.accumulators.allowance import Allowance
from kernfold.schedule.accumulators.base import Box, any_of
from kernfold.schedule.evaluate import Scope
from kernfold.schedule.ir import Cell, Value
from kernfold.schedule.nest import Folding
from kernfold.schedule.prunable import prunable
from kernfold.schedule.pruning.task import PrunedTask

# The value of each end of each column value.
Ends = Mapping[Node, Value]
Costs = list[tuple[Allowance, Value]]


class BoundedFolding(Folding):
    def __init__(self, task: PrunedTask, problem: Problem, reductions: Sequence[Reduction]) -> None:
        super().__init__(task, problem, reductions)
        self._study = prunable(problem)
        self._ranges = [[[self._study.ranges[node] for node in each] for each in inputs] for inputs in self._body.fast]
        # The bounds are those of the fast form.
        self._is_fast = task.builder.const(True, BOOL)
        if self._body.may_be_fast is not None:
            self._is_fast = self._row_values[self._body.may_be_fast]

    def _value_of(self, known: dict[Node, Value], node: Node) -> Value:
        self._evaluator.evaluate(graph.walk([node], lambda each: each not in known), [Scope(known)])
        return known[node]

    def _has_doubts(self, ends: Ends) -> Value:
        """Whether bounds within this box may fail, for any row."""
        value_of = partial(self._value_of, {**self._row_values, **ends})
        doubts = [value_of(each.unsure) for inputs in self._ranges for ranges in inputs for each in ranges]
        return self.task.builder.on_any_row(any_of([~self._is_fast, *doubts]))

    def _test(
        self, ends: Ends, first_index: Value, count: Value, claimants: Value, has_doubts: Value
    ) -> tuple[Value, Costs]:
        """Whether a box of `count` columns matters, and what skipping it would cost.

        Looking out for NaN is half the work, and is left out unless it `has_doubts`.
        """
        b, known = self.task.builder, {**self._row_values, **ends}
        value_of = partial(self._value_of, known)

        def verdict(doubt: Callable[[Node], Value], costs: Costs) -> Value:
            return any_of(
                accumulator.is_moved_by(Box(ranges, value_of, doubt, first_index, count, claimants, costs))
                for accumulator, ranges in zip(self.accumulators, self._ranges, strict=True)
            )

        costs: Costs = []
        matters = Cell(verdict(lambda _: b.const(False, BOOL), costs))
        with b.when(has_doubts):
            matters.set(verdict(value_of, []) | ~self._is_fast)
        return matters.get(), costs
