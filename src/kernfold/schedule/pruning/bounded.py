"""Folding that can tell whether the columns within a box matter to a row."""

from collections.abc import Mapping, Sequence
from functools import reduce

from kernfold.formula import node as graph
from kernfold.formula.node import Node
from kernfold.problem.problem import Problem
from kernfold.problem.reductions import Reduction
from kernfold.schedule.accumulators.base import Box
from kernfold.schedule.evaluate import Scope
from kernfold.schedule.ir import Value
from kernfold.schedule.nest import Folding
from kernfold.schedule.prunable import prunable
from kernfold.schedule.pruning.task import PrunedTask


class BoundedFolding(Folding):
    def __init__(self, task: PrunedTask, problem: Problem, reductions: Sequence[Reduction]) -> None:
        super().__init__(task, problem, reductions)
        self._study = prunable(problem)

    def _matters(self, ends: Mapping[Node, Value], first_index: Value) -> Value:
        """`ends` holds those of each column value."""
        known = self._row_values | dict(ends)

        def value_of(node: Node) -> Value:
            self._evaluator.evaluate(graph.walk([node], lambda each: each not in known), [Scope(known)])
            return known[node]

        verdicts = [
            accumulator.is_moved_by(
                Box([[self._study.ranges[node] for node in each] for each in inputs], value_of, first_index)
            )
            for accumulator, inputs in zip(self.accumulators, self._body.fast, strict=True)
        ]
        if self._body.may_be_fast is not None:
            # The bounds are those of the fast form.
            verdicts.append(~known[self._body.may_be_fast])
        return reduce(Value.__or__, verdicts)
