"""How a task gets the values of a column: straight from the operands, or from a tile in shared memory."""

from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext

from kernfold.formula.dtypes import BOOL, INT32, INT64, ITEMSIZE
from kernfold.formula.node import Node
from kernfold.schedule.body import Body, ColumnWork
from kernfold.schedule.evaluate import Evaluator, Scope
from kernfold.schedule.ir import GROUP_BYTES, Value
from kernfold.schedule.task import Pair, Task


class DirectColumns:
    # Positions within a tile are 32-bit.
    length = 1 << 30

    def __init__(self, task: Task, body: Body, evaluator: Evaluator, row_values: dict[Node, Value]) -> None:
        self._task, self._body, self._evaluator, self._row_values = task, body, evaluator, row_values
        # It may be exchanged for work with values of the same dtypes.
        self.work = body.columns

    def prepare(self, first: Value) -> None:
        """Make the columns from `first` on available."""

    def read(self, position: Value, ahead: int, pair: Pair) -> Scope:
        """All that is known before the pair's own arithmetic. `pair` is at `position + ahead` within the tile."""
        scope = self._evaluator.new_scope(self._row_values, pair, ahead)
        self._evaluator.evaluate(self.work.nodes, [scope])
        return scope


class StagedColumns(DirectColumns):
    """Lanes compute one column each and share the results, packed so that one wide load fetches several."""

    def __init__(
        self,
        task: Task,
        body: Body,
        evaluator: Evaluator,
        row_values: dict[Node, Value],
        work: ColumnWork | None = None,
    ) -> None:
        super().__init__(task, body, evaluator, row_values)
        self.work = work or self.work
        self.length = task.schedule.tile
        counts = Counter(dtype for _, dtype, _ in self._places())
        self._pitch = {}
        for dtype, count in counts.items():
            per_load = GROUP_BYTES // ITEMSIZE[dtype]
            self._pitch[dtype] = count if count <= 2 else -(-count // per_load) * per_load
        self._tiles = {dtype: task.builder.shared(dtype, pitch * self.length) for dtype, pitch in self._pitch.items()}

    def _places(self) -> Iterator[tuple[Node, str, int]]:
        """Each value, its dtype in the tile, and its place among those of that dtype."""
        counts: Counter[str] = Counter()
        for node in self.work.values:
            dtype = INT32 if node.dtype == BOOL else node.dtype
            yield node, dtype, counts[dtype]
            counts[dtype] += 1

    def _entries(self, position: Value) -> dict[str, Value]:
        return {dtype: tile.advance(position * self._pitch[dtype]) for dtype, tile in self._tiles.items()}

    def _computed(self, first: Value, position: Value) -> dict[Node, Value]:
        pair = self._task.pair_at((first + position.cast(INT64)).at_most(self._task.stop - 1))
        return super().read(position, 0, pair).known

    def prepare(self, first: Value) -> None:
        task, b = self._task, self._task.builder
        lanes = task.schedule.rows_per_task
        b.barrier()
        for round_start in b.loop(0, self.length, lanes, unroll=1 if self._body.has_loops else 4):
            position = round_start + b.lane()
            with b.when(position < self.length) if self.length < lanes else nullcontext():
                known = self._computed(first, position)
                entries = self._entries(position)
                for node, dtype, offset in self._places():
                    entries[dtype].store(offset, known[node].cast(dtype))
        b.barrier()

    def read(self, position: Value, ahead: int, pair: Pair) -> Scope:
        known = dict(self._row_values)
        entries = self._entries(position)
        for node, dtype, offset in self._places():
            known[node] = entries[dtype].load(ahead * self._pitch[dtype] + offset).cast(node.dtype)
        return Scope(known, pair, ahead)
