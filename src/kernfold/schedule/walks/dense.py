"""All pairs. A task is one batch, one block of rows and one split of the columns."""

from collections.abc import Iterator
from typing import Final

from kernfold.formula.dtypes import INT64, ITEMSIZE
from kernfold.formula.node import COL, ROW
from kernfold.problem.problem import Problem
from kernfold.schedule.ir import CACHE_LINE, Builder, Value
from kernfold.schedule.plan import Schedule
from kernfold.schedule.task import Pair, Task, quotient_and_rest

# More would push the task's own rows out of the first cache.
_MOST_PREFETCHED_LINES: Final = 256
# Columns that take no more stay in the caches from one task to the next.
_CACHED_BYTES: Final = 8 << 20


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
        self._first_row = row_block * schedule.rows_per_task
        row = self._first_row + self._first_lane + b.lane().cast(INT64)
        self._is_row = row < self.rows
        self.row = self.row_position = row.at_most(self.rows - 1)
        self._enter_batch(batch)

    def pair_at(self, position: Value) -> Pair:
        return Pair(position, position)

    def prefetch_next_rows(self) -> None:
        for start, size, line, _ in self._wide_points(ROW, self._first_row + self.own_rows, self.own_rows):
            for element in self.builder.loop(0, self.builder.const(size, INT64), line):
                self.builder.perform("prefetch", start.advance(element), attr=0)

    def prefetch_columns(self, first: Value, count: int) -> None:
        for start, size, line, point_bytes in self._wide_points(COL, first, count):
            with self.builder.when((self.stop - self.start) * point_bytes > _CACHED_BYTES):
                for element in range(0, size, line):
                    self.builder.perform("prefetch", start, attr=element)

    def _wide_points(self, axis: int, first: Value, count: int) -> Iterator[tuple[Value, int, int, int]]:
        """Blocks read several at a time, in strides that the processor does not foresee.

        Of each such operand: where these points start, their elements, those of a cache line, and the bytes of one.
        """
        for slot, leaf in self._operands_along(axis):
            itemsize = ITEMSIZE[leaf.dtype]
            line = CACHE_LINE // itemsize
            if leaf.size >= line:
                size = min(count * leaf.size, _MOST_PREFETCHED_LINES * line)
                yield self._arrays[slot].advance(first * leaf.size), size, line, leaf.size * itemsize

    def has_pairs(self) -> Value:
        return self.cols > 0

    def saves(self) -> bool:
        return self.schedule.split and not self._merging

    def split_records(self, unroll: int = 1) -> Iterator[Value]:
        for split in self.builder.loop(0, self._splits, unroll=unroll):
            yield split * self._groups + self._group
