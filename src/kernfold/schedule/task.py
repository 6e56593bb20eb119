"""Where a task is: its batch, rows and columns, and the memory that goes with them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kernfold.formula.dtypes import BOOL, INT64, ITEMSIZE
from kernfold.formula.node import ROW, Axes
from kernfold.problem.problem import Problem
from kernfold.schedule.arguments import ArgumentLayout
from kernfold.schedule.ir import Builder, Value
from kernfold.schedule.plan import Schedule
from kernfold.schedule.storage import pointer_dtype


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    quotient = a / b
    return quotient, a - quotient * b


class Slots(NamedTuple):
    """Values of each row in the workspace or in scratch memory. One slot of all the task's rows is contiguous."""

    start: Value
    rows: int

    def _locate(self, slot: Value | int) -> tuple[Value, int]:
        if isinstance(slot, int):
            return self.start, slot * self.rows
        return self.start.advance(slot.cast(INT64) * self.rows), 0

    def after(self, slots: Value | int) -> Slots:
        step = self.start.builder.const(slots, INT64) if isinstance(slots, int) else slots
        return Slots(self.start.advance(step * self.rows), self.rows) if slots else self

    def get(self, slot: Value | int) -> Value:
        pointer, offset = self._locate(slot)
        return pointer.load_lanes(offset)

    def set(self, slot: Value | int, value: Value) -> None:
        pointer, offset = self._locate(slot)
        pointer.store_lanes(offset, value)

    def set_apart(self, slot: Value, value: Value) -> None:
        """`set`, with a slot of its own for each row."""
        b = slot.builder
        self.start.advance(slot.cast(INT64) * self.rows + b.lane().cast(INT64)).store(0, value, b.const(True, BOOL))


class Section(NamedTuple):
    """`length` slots in every record. Each task has a record."""

    start: Value
    length: int
    rows: int

    def of(self, record: Value) -> Slots:
        return Slots(self.start.advance(record * (self.length * self.rows)), self.rows)


class Task:
    """A merging task has one row a lane, so several share the record after the last split of their rows."""

    def __init__(self, builder: Builder, problem: Problem, schedule: Schedule, merging: bool) -> None:
        self.builder = b = builder
        self.schedule = schedule
        self._problem = problem
        self.layout = layout = ArgumentLayout(problem, schedule.batch_rank)
        self.rows, self.cols, batches, row_blocks, self._splits, self.span = (
            b.argument(layout.size(name)) for name in ("rows", "cols", "batches", "row_blocks", "splits", "span")
        )
        self._groups = batches * row_blocks
        self._group = self.record = b.task()
        self.start, self.stop = b.const(0, INT64), self.cols
        self.rows_per_lane = 1 if merging else schedule.rows_per_lane
        self.own_rows = schedule.lanes * self.rows_per_lane
        self._first_lane = b.const(0, INT64)
        if merging:
            self._group, part = _divmod(self.record, b.const(schedule.rows_per_lane, INT64))
            self._first_lane = part * schedule.lanes
            self.record = self._splits * self._groups + self._group
        elif schedule.split:
            split, self._group = _divmod(self.record, self._groups)
            self.start = split * self.span
            self.stop = (self.start + self.span).at_most(self.cols)
        self._batch, row_block = _divmod(self._group, row_blocks)
        row = row_block * schedule.rows_per_task + self._first_lane + b.lane().cast(INT64)
        # Lanes past the last row repeat it, so that only stores need a mask.
        self._is_row = row < self.rows
        self.row = row.at_most(self.rows - 1)
        self._arrays = self._batch_pointers()
        self.record_bytes = self.scratch_bytes = 0

    def _batch_pointers(self) -> dict[int, Value]:
        b, problem, layout = self.builder, self._problem, self.layout
        pointers = {
            slot: b.argument(layout.first_operand + slot, pointer_dtype(self.stored_dtype(slot)))
            for slot in problem.array_slots
        }
        rest = self._batch
        for axis in range(self.schedule.batch_rank):
            word = layout.batch_length(axis)
            rest, position = (rest, rest) if axis == self.schedule.batch_rank - 1 else _divmod(rest, b.argument(word))
            for stride_word, slot in enumerate(problem.array_slots, start=word + 1):
                pointers[slot] = pointers[slot].advance(position * b.argument(stride_word))
        return pointers

    def _position(self, axes: Iterable[int], column: Value | None, outermost: Value | None = None) -> Value | None:
        """The flat position along `axes` of the pairs of this task's rows and `column`."""
        position = outermost
        for axis in axes:
            at, length = (self.row, self.rows) if axis == ROW else (column, self.cols)
            assert at is not None
            position = at if position is None else position * length + at
        return position

    def stored_dtype(self, slot: int) -> str:
        stored: str = self._problem.operands[slot].attr[2]
        return stored

    def point(self, slot: int, axes: Axes, width: int, column: Value | None) -> Value:
        """Where the `width` components of operand `slot` are, for each row and `column`."""
        position, start = self._position(axes, column), self._arrays[slot]
        return start if position is None else start.advance(position * width)

    def result_pointer(self, result: int, column: Value | None = None) -> Value:
        """Where the components of result number `result` go, for each row."""
        shape, dtype, _, axes = self._problem.results[result]
        position = self._position(axes, column, self._batch)
        assert position is not None
        start = self.builder.argument(self.layout.first_result + result, f"*{dtype}")
        return start.advance(position * math.prod(shape))

    def store(self, pointer: Value, component: Value | int, value: Value) -> None:
        if not isinstance(component, int):
            pointer, component = pointer.advance(component), 0
        pointer.store(component, value.cast(pointer.dtype[1:]), self._is_row)

    def reserve_scratch(self, dtype: str, count: int) -> int:
        """The place, in bytes, of `count` values a row that are needed only while the task runs."""
        place = self.scratch_bytes
        self.scratch_bytes += count * self.own_rows * ITEMSIZE[dtype]
        return place

    def scratch(self, dtype: str, place: int) -> Slots:
        start = self.builder.scratch(dtype).advance(self.builder.const(place // ITEMSIZE[dtype], INT64))
        return Slots(start, self.own_rows)

    def reserve(self, dtype: str, count: int) -> Section:
        """Workspace for `count` values a row. A kernel and its merging kernel must reserve in the same order."""
        rows = self.schedule.rows_per_task
        records = self._groups * (self._splits + 1) if self.schedule.split else self._groups
        workspace = self.builder.argument(self.layout.workspace, f"*{dtype}")
        start = workspace.advance(records * (self.record_bytes // ITEMSIZE[dtype]) + self._first_lane)
        self.record_bytes += count * rows * ITEMSIZE[dtype]
        return Section(start, count, rows)

    def split_records(self, unroll: int = 1) -> Iterator[Value]:
        """A loop over the records that the splits of these rows left, in column order."""
        for split in self.builder.loop(0, self._splits, unroll=unroll):
            yield split * self._groups + self._group
