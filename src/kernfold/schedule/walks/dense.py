"""All pairs. A task is one batch, one block of rows and one split of the columns."""

from collections.abc import Iterator

from kernfold.formula.dtypes import INT64
from kernfold.problem.problem import Problem
from kernfold.schedule.ir import Builder, Value
from kernfold.schedule.plan import Schedule
from kernfold.schedule.task import Pair, Task, quotient_and_rest


class DenseTask(Task):
    """A merging task has one row a lane, so several share the record after the last split of their rows."""

    def __init__(self, builder: Builder, problem: Problem, schedule: Schedule, merging: bool) -> None:
        super().__init__(builder, problem, schedule, 1 if merging else schedule.rows_per_lane)
        b, self._merging = builder, merging
        row_blocks, self._splits, span = map(self._size, ("row_blocks", "splits", "span"))
        self._groups = self.batches * row_blocks
        self._records = self._groups * (self._splits + 1) if schedule.split else self._groups
        self._group = self.record = b.task()
        self.start, self.stop = b.const(0, INT64), self.cols
        if merging:
            self._group, part = quotient_and_rest(self.record, b.const(schedule.rows_per_lane, INT64))
            self._first_lane = part * schedule.lanes
            self.record = self._splits * self._groups + self._group
        elif schedule.split:
            split, self._group = quotient_and_rest(self.record, self._groups)
            self.start = split * span
            self.stop = (self.start + span).at_most(self.cols)
        batch, row_block = quotient_and_rest(self._group, row_blocks)
        row = row_block * schedule.rows_per_task + self._first_lane + b.lane().cast(INT64)
        self._is_row = row < self.rows
        self.row = self.row_position = row.at_most(self.rows - 1)
        self._enter_batch(batch)

    def pair_at(self, position: Value) -> Pair:
        return Pair(position, position)

    def has_pairs(self) -> Value:
        return self.cols > 0

    def saves(self) -> bool:
        return self.schedule.split and not self._merging

    def split_records(self, unroll: int = 1) -> Iterator[Value]:
        for split in self.builder.loop(0, self._splits, unroll=unroll):
            yield split * self._groups + self._group
