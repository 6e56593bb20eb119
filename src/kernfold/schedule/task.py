"""Where a task is: its batch, rows and columns, and the memory that goes with them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kernfold.formula.dtypes import BOOL, INT64, ITEMSIZE
from kernfold.formula.node import COL, ROW, Axes, Node
from kernfold.problem.problem import Problem
from kernfold.schedule.arguments import ArgumentLayout
from kernfold.schedule.ir import Builder, Value
from kernfold.schedule.plan import Schedule
from kernfold.schedule.storage import pointer_dtype


def quotient_and_rest(a: Value, b: Value) -> tuple[Value, Value]:
    quotient = a / b
    return quotient, a - quotient * b


class Pair(NamedTuple):
    """Where each lane is at one step. A lane that is not `present` is at some other pair, and must leave no trace."""

    column: Value
    entry: Value  # what a selection remembers of it
    number: Value | None = None  # its place in a pair set
    present: Value | None = None  # None stands for every lane
    first_number: Value | None = None  # that of the first lane, if those of the others follow it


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
        return pointer.load(offset) if pointer.ref.varying else pointer.load_lanes(offset)

    def get_first(self, slot: Value) -> Value:
        """`get`, as a uniform value, of what is the same for all rows."""
        return self._locate(slot)[0].load()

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
        """A varying `record` counts lanes through all records, and gives each lane the slots of that one to read."""
        if not record.ref.varying:
            return Slots(self.start.advance(record * (self.length * self.rows)), self.rows)
        task, lane = quotient_and_rest(record, record.builder.const(self.rows, INT64))
        return Slots(self.start.advance(task * (self.length * self.rows) + lane), self.rows)


class Task:
    """What `schedule.walks` have in common. Each says which pairs a task visits, and sets the attributes below."""

    row: Value
    row_position: Value  # among the rows in the order of a pair set
    record: Value
    # The positions of the span that is being visited.
    start: Value
    stop: Value
    # Whether the lane has a row of its own. One that has none reads another's, so that only stores need a mask.
    _is_row: Value
    # Of all tasks.
    _records: Value

    def __init__(self, builder: Builder, problem: Problem, schedule: Schedule, rows_per_lane: int) -> None:
        self.builder, self.schedule, self._problem = builder, schedule, problem
        self.layout = ArgumentLayout(problem, schedule)
        self.rows, self.cols, self.batches = map(self._size, ("rows", "cols", "batches"))
        self.rows_per_lane = rows_per_lane
        self.own_rows = schedule.lanes * rows_per_lane
        self._first_lane = builder.const(0, INT64)
        self.record_bytes = self.scratch_bytes = self.shared_bytes = 0
        # Such a task visits columns in any order.
        self.prunes = schedule.tiling is not None
        self.may_be_empty = self.prunes or schedule.walk is not None

    def spans(self) -> Iterator[None]:
        """Yields inside the code that visits a span, once for each version of that code."""
        yield

    def whole_spans(self) -> Iterator[None]:
        """`spans` with one version of the code, which must itself keep to the `band`."""
        return self.spans()

    def band(self) -> tuple[Value, Value] | None:
        """The lowest and the highest of column less row."""
        return None

    def pair_at(self, position: Value) -> Pair:
        """The pair of each lane at a position within the span."""
        raise NotImplementedError

    def has_pairs(self) -> Value:
        """Whether the row has any pair at all."""
        raise NotImplementedError

    def saves(self) -> bool | Value:
        """Whether the task leaves partial results in its record, rather than final ones."""
        raise NotImplementedError

    def split_records(self, unroll: int = 1) -> Iterator[Value]:
        """A loop over the records that the splits of these rows left, in column order."""
        raise NotImplementedError

    def picked(self, entry: Value) -> dict[str, Value]:
        """The results of a selection that say which pair it took. An entry of -1 stands for none."""
        return {"index": entry}

    def prefetch(self, position: Value) -> None:
        """Start loading what the step at some later position needs."""
        raise NotImplementedError

    def prefetch_next_rows(self) -> None:
        """Start loading the rows of the task that the thread is likely to take next."""

    def prefetch_columns(self, first: Value, count: int) -> None:
        """Start loading so many columns, if they follow each other in memory."""

    def _operands_along(self, axis: int) -> list[tuple[int, Node]]:
        slots = dict.fromkeys(leaf.attr[0] for leaf in self._problem.leaves if leaf.attr[1] == (axis,))
        return [(slot, self._problem.operands[slot]) for slot in slots]

    def _size(self, name: str) -> Value:
        return self.builder.argument(self.layout.size(name))

    def _enter_batch(self, batch: Value) -> None:
        b, problem, layout = self.builder, self._problem, self.layout
        pointers = {
            slot: b.argument(layout.first_operand + slot, pointer_dtype(self.stored_dtype(slot)))
            for slot in problem.array_slots
        }
        self.batch = rest = batch
        for axis in range(self.schedule.batch_rank):
            word, is_last = layout.batch_length(axis), axis == self.schedule.batch_rank - 1
            rest, position = (rest, rest) if is_last else quotient_and_rest(rest, b.argument(word))
            for stride_word, slot in enumerate(problem.array_slots, start=word + 1):
                pointers[slot] = pointers[slot].advance(position * b.argument(stride_word))
        self._arrays = pointers

    def index(self, axis: int, pair: Pair | None) -> Value:
        if axis == ROW:
            return self.row
        at = pair and (pair.column if axis == COL else pair.number)
        assert at is not None
        return at

    def _position(self, axes: Iterable[int], pair: Pair | None, outermost: Value | None = None) -> Value | None:
        """The flat position along `axes` of each lane's pair. An axis 0 only marks a leaf."""
        position = outermost
        for axis in filter(None, axes):
            at = self.index(axis, pair)
            if position is not None:
                at = position * (self.rows if axis == ROW else self.cols if axis == COL else self._size("pairs")) + at
            position = at
        return position

    def stored_dtype(self, slot: int) -> str:
        stored: str = self._problem.operands[slot].attr[2]
        return stored

    def point(self, slot: int, axes: Axes, width: int, pair: Pair | None) -> Value:
        """Where the `width` components of operand `slot` are, for each lane."""
        position, start = self._position(axes, pair), self._arrays[slot]
        return start if position is None else start.advance(position * width)

    def result_pointer(self, result: int, pair: Pair | None = None) -> Value:
        """Where the components of result number `result` go: for each lane, or for the first if the others follow."""
        shape, dtype, _, axes = self._problem.results[result]
        if pair and pair.first_number and math.prod(shape) == 1:
            pair = pair._replace(number=pair.first_number)
        position = self._position(axes, pair, self.batch)
        assert position is not None
        start = self.builder.argument(self.layout.first_result + result, f"*{dtype}")
        return start.advance(position * math.prod(shape))

    def store(self, pointer: Value, component: Value | int, value: Value, pair: Pair | None = None) -> None:
        if not isinstance(component, int):
            pointer, component = pointer.advance(component), 0
        mask = self._is_row & pair.present if pair and pair.present else self._is_row
        store = pointer.store if pointer.ref.varying else pointer.store_lanes
        store(component, value.cast(pointer.dtype[1:]), mask)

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
        workspace = self.builder.argument(self.layout.workspace, f"*{dtype}")
        start = workspace.advance(self._records * (self.record_bytes // ITEMSIZE[dtype]) + self._first_lane)
        self.record_bytes += count * rows * ITEMSIZE[dtype]
        return Section(start, count, rows)
