"""Each lane has a list of its own: of entries of the table `columns` or, in a merge, of lanes that left a record.

`lanes` holds the row (or -1), the first entry and the number of entries of each lane, and `turns` the length of each
task's longest list. Lane 0 of record 0 is empty.

A walk by offsets has neither: the list of row i runs from `offsets[i]` to `offsets[i + 1]`. The lanes of a task then
take rows that are `stride` apart, whose lists should be about as long.
"""

from collections.abc import Iterator

from kernfold.formula.dtypes import INT64
from kernfold.problem.problem import Problem
from kernfold.schedule.ir import Builder, Cell, Value
from kernfold.schedule.plan import Numbering, Schedule
from kernfold.schedule.task import Pair, quotient_and_rest
from kernfold.schedule.walks.stages import StageTask


class ListsTask(StageTask):
    def __init__(self, builder: Builder, problem: Problem, schedule: Schedule) -> None:
        super().__init__(builder, problem, schedule)
        self.start = builder.const(0, INT64)
        if self._walk.by_offsets:
            self._enter_by_offsets()
        else:
            lane = self._number * schedule.rows_per_task + builder.lane().cast(INT64)
            row, self._first, self._count = self._fields("lanes", lane, 3)
            self._is_row, self.row = row >= 0, row.at_least(0)
            self.stop = self._table("turns", self._number).gather()
        self._narrow_list = [each.cast(schedule.index_dtype) for each in (self._first, self._count)]

    def _enter_by_offsets(self) -> None:
        b, stride = self.builder, self._size("stride")
        block, rest = quotient_and_rest(self._number, stride)
        row = (block * self.schedule.rows_per_task + b.lane().cast(INT64)) * stride + rest
        self._is_row = row < self.rows
        self.row = self._is_row.where(row, 0)
        bounds = self._table("offsets", self.row, self.schedule.index_dtype)
        first = bounds.gather()
        count = self._is_row.where(bounds.gather(1) - first, 0)
        self._first, self._count = first.cast(INT64), count.cast(INT64)
        longest = Cell(b.const(0, count.dtype), varying=False)
        for _ in b.forever():
            b.leave_if(b.on_all_rows(count <= longest.get()))
            longest.set(longest.get() + 1)
        self.stop = longest.get().cast(INT64)

    def _looked_up(self, entry: Value, table: str) -> Value:
        return self._table(table, entry, entry.dtype).gather().cast(INT64)

    def _number_of(self, entry: Value) -> Value | None:
        if self._walk.numbering is Numbering.TABLE:
            return self._looked_up(entry, "numbers")
        return entry.cast(INT64) if self._walk.numbering is Numbering.ENTRIES else None

    def pair_at(self, position: Value) -> Pair:
        first, count = self._narrow_list
        turn = position.cast(first.dtype)
        present = turn < count
        entry = present.where(first + turn, 0)
        return Pair(self._looked_up(entry, "columns"), entry, self._number_of(entry), present)

    def has_pairs(self) -> Value:
        return self._count > 0

    def split_records(self, unroll: int = 1) -> Iterator[Value]:
        first_lane, stride = self._first_record * self.schedule.rows_per_task, self._size("stride")
        for turn in self.builder.loop(0, self.stop, unroll=unroll):
            yield first_lane + (turn < self._count).where(self._first + turn * stride, 0)

    def picked(self, entry: Value) -> dict[str, Value]:
        if not self._walk.by_lists:
            return super().picked(entry)
        exists, entry = entry >= 0, entry.at_least(0)
        found = {"index": self._looked_up(entry, "columns"), "pair": self._number_of(entry)}
        return {name: exists.where(value, -1) for name, value in found.items() if value}
