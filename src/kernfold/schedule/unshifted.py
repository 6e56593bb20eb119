"""The first loop of a long log-sum-exp, which sums its terms with no shift for as long as that is safe."""

from collections.abc import Callable
from typing import Final

from kernfold.formula import node as graph
from kernfold.formula.dtypes import INT32, INT64
from kernfold.formula.node import COL, Node
from kernfold.schedule.compensated import CompensatedSum
from kernfold.schedule.evaluate import Evaluator, Scope
from kernfold.schedule.ir import Cell, Value
from kernfold.schedule.plan import BLOCK
from kernfold.schedule.task import Task
from kernfold.schedule.tiles import DirectColumns

# Against a smaller total, the terms that underflow in float32 could count.
_SAFE_RANGE: Final = (2.0**-70, 2.0**120)
# Between two looks at the total, where there are no tiles.
_UNTILED_COLUMNS: Final = 1024


class UnshiftedSum:
    """`accepted` is the last total within the safe range, and `reached` the first column that it lacks."""

    def __init__(self, task: Task, dtype: str, evaluator: Evaluator, row_values: dict[Node, Value]) -> None:
        self._task, self._evaluator, self._row_values = task, evaluator, row_values
        self.accepted, self.reached = Cell(task.builder.const(0, dtype)), Cell(task.start, varying=False)

    def add_while_safe(
        self, term: Node, stop: Value, columns: DirectColumns, scope_at: Callable[[Value, Value, int], Scope]
    ) -> None:
        """Sums whole blocks until some row's total leaves the safe range."""
        task, b, staged = self._task, self._task.builder, columns.work.values
        nodes = graph.walk([term], lambda node: node not in self._row_values and node not in staged)
        self._evaluator.evaluate([node for node in nodes if not node.depends & COL], [Scope(self._row_values)])
        total = CompensatedSum(b.const(0, term.dtype))
        for turn in b.forever():
            first = self.reached.get()
            # Most sums that fail do so at once.
            most = turn.equals(0).where(b.const(BLOCK, INT64), task.schedule.tile or _UNTILED_COLUMNS)
            count = (stop - first).at_most(most) & -BLOCK
            b.leave_if(count <= 0)
            columns.prepare(first)
            for block in b.loop(0, count.cast(INT32), BLOCK):
                for offset in b.loop(0, BLOCK, task.schedule.unshifted):
                    position = block + offset
                    for ahead in range(task.schedule.unshifted):
                        scope = scope_at(first, position, ahead)
                        self._evaluator.evaluate([node for node in nodes if node.depends & COL], [scope])
                        total.add(scope.known[term])
                total.settle()
            value = total.value()
            b.leave_if(~b.on_all_rows((value >= _SAFE_RANGE[0]) & (value <= _SAFE_RANGE[1])))
            self.accepted.set(value)
            self.reached.set(first + count)
