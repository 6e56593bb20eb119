"""What the kernels of a pruned call share: its tables, and its groups of points.

A group is one segment of one batch. Each side lists its groups one after the other, and a *position* counts along that
list, before or after the sort. The table `segments` holds the first row, column and task of each segment, and their
totals at the end. Columns that all batches share are listed once.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from kernfold.formula import node as graph
from kernfold.formula.dtypes import INT32, INT64
from kernfold.formula.node import COL, ROW, Node
from kernfold.problem.problem import Problem
from kernfold.schedule.body import body_of
from kernfold.schedule.evaluate import Evaluator
from kernfold.schedule.ir import Builder, Cell, Kernel, Library, Value
from kernfold.schedule.plan import Schedule
from kernfold.schedule.task import Pair, Task, quotient_and_rest

# The fields of `segments`, after those that ROW and COL name.
TASKS: Final = 3
# Irrational steps, as fractions of 2 ** 32, that spread the samples of each side evenly.
_SAMPLE_STEPS: Final = {ROW: 0x6A09E667, COL: 0x9E3779B9}


def side_name(axis: int) -> str:
    return "row" if axis == ROW else "col"


class PrunedTask(Task):
    def __init__(self, problem: Problem, schedule: Schedule, library: Library) -> None:
        assert schedule.tiling
        super().__init__(Builder(library, body_of(problem).outlined), problem, schedule, schedule.rows_per_lane)
        self.tiling = schedule.tiling
        self.segment_count = self.size("segments") if self.tiling.segmented else self.builder.const(1, INT64)

    def size(self, name: str) -> Value:
        return self._size(name)

    def table(self, name: str, dtype: str) -> Value:
        return self.builder.argument(self.layout.table(name), f"*{dtype}")

    def length(self, axis: int) -> Value:
        """Of one batch."""
        return self.rows if axis == ROW else self.cols

    def total(self, axis: int) -> Value:
        """The positions of a side."""
        return self.length(axis) * (self.batches if axis == ROW else self.size("col_batches"))

    def batch_of_side(self, axis: int, batch: Value) -> Value:
        return batch if axis == ROW else batch.at_most(self.size("col_batches") - 1)

    def extent_of(self, field: int, segment: Value) -> tuple[Value, Value]:
        """The first of a segment's rows, columns or tasks within a batch, and how many it has."""
        if not self.tiling.segmented:
            return self.builder.const(0, INT64), self.size("row_blocks") if field == TASKS else self.length(field)
        entry = self.table("segments", INT64).advance(segment * TASKS)
        first = entry.load(field - 1)
        return first, entry.load(TASKS + field - 1) - first

    def segment_at(self, field: int, place: Value) -> Value:
        """The segment that holds this row, column or task of a batch."""
        b, last = self.builder, self.segment_count - 1
        if not self.tiling.segmented:
            return b.const(0, INT64)
        found = Cell(b.const(0, INT64), place.ref.varying)
        for turn in b.loop(0, bits := self.size("segment_bits")):
            further = (found.get() + (b.const(1, INT64) << (bits - turn - 1))).at_most(last)
            found.set((self.extent_of(field, further)[0] <= place).where(further, found.get()))
        return found.get()

    def point_at(self, axis: int, place: Value) -> Value:
        """The row or column at a place within a batch, before the sort."""
        is_listed = self.tiling.sorted_rows if axis == ROW else self.tiling.sorted_cols
        return self.table(f"{side_name(axis)}_order", INT64).advance(place).load() if is_listed else place

    def sample(self, axis: int, segment: Value, number: Value) -> Value:
        """A place within the segment, or near it if it is empty."""
        first, count = self.extent_of(axis, segment)
        fraction = (number.cast(INT64) * _SAMPLE_STEPS[axis]) & 0xFFFFFFFF
        return (first + ((fraction * count) >> 32)).at_most(self.length(axis) - 1)


class ItemTask(PrunedTask):
    """Each lane has one item of its own."""

    def __init__(self, problem: Problem, schedule: Schedule, library: Library) -> None:
        assert schedule.tiling
        super().__init__(problem, replace(schedule, lanes=schedule.tiling.item_lanes, rows_per_lane=1), library)
        self._item = self.builder.task() * self.schedule.lanes + self.builder.lane().cast(INT64)

    def item(self, count: Value) -> tuple[Value, Value]:
        """The lane's item among `count`, and whether it is its own. A lane that has none reads the last."""
        return self._item.at_most(count - 1), self._item < count

    def values_at(self, axis: int, position: Value, point: Value | None, nodes: Sequence[Node]) -> list[Value]:
        """Values of the `point` at a position, or else of that which is there before the sort."""
        batch, place = quotient_and_rest(position, self.length(axis))
        self._enter_batch(batch)
        self.row = point = self.point_at(axis, place) if point is None else point.cast(INT64)
        evaluator = Evaluator(self)
        scope = evaluator.new_scope({}, Pair(point, point))
        evaluator.evaluate(graph.walk(nodes), [scope])
        return [scope.known[node] for node in nodes]

    def kernel(self, name: str) -> Kernel:
        return Kernel(name, self.schedule.lanes, self.layout.count, False, 0, self.builder.body)


def narrow(value: Value) -> Value:
    return value.cast(INT32)
