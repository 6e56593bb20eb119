"""The k smallest values with their indices. Columns come in order and must beat what is held, so ties keep the first.

Lists hold integer keys in the order of the values: numbers, then NaN, then the key of an empty slot. Those last two
are NaNs when read as floats, so every value passes the quick test against them.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from typing import Final, NamedTuple

from kernfold.formula.dtypes import INT64, ITEMSIZE, LARGEST, SAME_WIDTH_INT
from kernfold.problem.reductions import KMin
from kernfold.schedule.accumulators.base import Accumulator, Column
from kernfold.schedule.ir import Cell, Value
from kernfold.schedule.task import Task

_QUEUE_LENGTH: Final = 8


class _Entry(NamedTuple):
    key: Value
    column: Value

    def chosen(self, condition: Value, otherwise: "_Entry") -> "_Entry":
        return _Entry(condition.where(self.key, otherwise.key), condition.where(self.column, otherwise.column))


class _EntryCell:
    def __init__(self, entry: _Entry) -> None:
        self._key, self._column = Cell(entry.key), Cell(entry.column)

    def get(self) -> _Entry:
        return _Entry(self._key.get(), self._column.get())

    def set(self, entry: _Entry) -> None:
        self._key.set(entry.key)
        self._column.set(entry.column)


class _Insertion:
    """Puts one entry into a sorted list that streams through it, and drops the list's last."""

    def __init__(self, newcomer: _Entry) -> None:
        self._newcomer, self._moving = newcomer, _EntryCell(newcomer)

    def step(self, held: _Entry) -> _Entry:
        displaced = self._newcomer.key < held.key
        placed = self._moving.get().chosen(displaced, held)
        self._moving.set(held.chosen(displaced, self._newcomer))
        return placed


def _flip_negatives(bits: Value) -> Value:
    """Between the bits of floats and integers in the same order; it is its own inverse."""
    return bits ^ ((bits >> (8 * ITEMSIZE[bits.dtype] - 1)) & int(LARGEST[bits.dtype]))


class _SortedList:
    def __init__(self, task: Task, dtype: str, k: int, needs_record: bool) -> None:
        self.task, self.builder, self.dtype, self.k = task, task.builder, dtype, k
        key_dtype, index_dtype = SAME_WIDTH_INT[dtype], task.schedule.index_dtype
        self.empty = _Entry(self.builder.const(LARGEST[key_dtype], key_dtype), self.builder.const(-1, index_dtype))
        self.sections = [task.reserve(each, k) for each in (key_dtype, index_dtype) if needs_record]
        self.largest = Cell(self.builder.const(math.nan, dtype))

    def may_enter(self, value: Value) -> Value:
        return ~(value >= self.largest.get())

    def entry(self, value: Value, column: Value) -> _Entry:
        # Adding 0 turns -0 into 0, with which it ties.
        key = _flip_negatives((value + 0).bits_as(self.empty.key.dtype))
        return _Entry(value.equals(value).where(key, self.empty.key - 1), column.cast(self.empty.column.dtype))

    def value(self, entry: _Entry) -> Value:
        return _flip_negatives(entry.key).bits_as(self.dtype)

    def load(self, record: Value, slot: Value | int) -> _Entry:
        return _Entry(*(section.of(record).get(slot) for section in self.sections))

    def store(self, slot: Value | int, entry: _Entry) -> None:
        for section, part in zip(self.sections, entry, strict=True):
            section.of(self.task.record).set(slot, part)

    def result(self, name: str, entry: _Entry) -> Value:
        return self.value(entry) if name == "value" else entry.column


class _ShortList(_SortedList):
    """In registers."""

    def __init__(self, task: Task, dtype: str, k: int) -> None:
        super().__init__(task, dtype, k, needs_record=task.schedule.split)
        self._cells = [_EntryCell(self.empty) for _ in range(k)]

    def _insert(self, entry: _Entry) -> None:
        insertion = _Insertion(entry)
        for cell in self._cells:
            cell.set(insertion.step(cell.get()))
        self.largest.set(self.value(self._cells[-1].get()))

    def absorb(self, values: Sequence[Value], columns: Sequence[Value]) -> None:
        with self.builder.when(reduce(Value.__or__, map(self.may_enter, values))):
            for value, column in zip(values, columns, strict=True):
                with self.builder.when(self.may_enter(value)) if len(values) > 1 else nullcontext():
                    self._insert(self.entry(value, column))

    def save(self) -> None:
        for slot, cell in enumerate(self._cells):
            self.store(slot, cell.get())

    def merge(self) -> None:
        b = self.builder
        for record in self.task.split_records():
            with b.when(self.load(record, 0).key < self._cells[-1].get().key):
                for slot in b.loop(0, self.k):
                    entry = self.load(record, slot)
                    with b.when(entry.key < self._cells[-1].get().key):
                        self._insert(entry)

    def write(self, pointers: dict[str, Value], component: int, width: int) -> None:
        for name, pointer in pointers.items():
            for slot, cell in enumerate(self._cells):
                self.task.store(pointer, slot * width + component, self.result(name, cell.get()))


class _LongList(_SortedList):
    """In the task's record. A pass over it costs all lanes alike, so newcomers queue until some lane has enough."""

    def __init__(self, task: Task, dtype: str, k: int) -> None:
        super().__init__(task, dtype, k, needs_record=True)
        for slot in self.builder.loop(0, k):
            self.store(slot, self.empty)
        self._queue = [_EntryCell(self.empty) for _ in range(_QUEUE_LENGTH)]  # oldest first

    def _flush(self) -> None:
        insertions = [_Insertion(cell.get()) for cell in self._queue]
        for slot in self.builder.loop(0, self.k, unroll=2):
            entry = self.load(self.task.record, slot)
            for insertion in insertions:
                entry = insertion.step(entry)
            self.store(slot, entry)
        for cell in self._queue:
            cell.set(self.empty)
        self.largest.set(self.value(self.load(self.task.record, self.k - 1)))

    def _offer(self, value: Value, entry: Callable[[], _Entry]) -> None:
        b = self.builder
        enters = self.may_enter(value)
        with b.when(b.op("any_lane", enters)):
            behind = [*(cell.get() for cell in self._queue[1:]), entry()]
            for cell, successor in zip(self._queue, behind, strict=True):
                cell.set(successor.chosen(enters, cell.get()))
            with b.when(b.op("any_lane", self._queue[0].get().key < self.empty.key)):
                self._flush()

    def absorb(self, values: Sequence[Value], columns: Sequence[Value]) -> None:
        for value, column in zip(values, columns, strict=True):
            self._offer(value, partial(self.entry, value, column))

    def save(self) -> None:
        self._flush()

    def merge(self) -> None:
        for record in self.task.split_records():
            for slot in self.builder.loop(0, self.k):
                self._offer(self.value(self.load(record, slot)), partial(self.load, record, slot))

    def write(self, pointers: dict[str, Value], component: int, width: int) -> None:
        self._flush()
        for slot in self.builder.loop(0, self.k):
            entry = self.load(self.task.record, slot)
            for name, pointer in pointers.items():
                self.task.store(pointer.advance(slot.cast(INT64) * width), component, self.result(name, entry))


class KMinAccumulator(Accumulator):
    def start(self) -> None:
        assert isinstance(self.reduction, KMin)
        self._k = k = self.reduction.k
        kind = _ShortList if k <= self.task.schedule.longest_register_list else _LongList
        self._lists = [kind(self.task, self.dtype, k) for _ in range(self.width)]

    def absorb(self, columns: Sequence[Column]) -> None:
        for component, nearest in enumerate(self._lists):
            nearest.absorb([column.inputs[0][component] for column in columns], [column.number for column in columns])

    def save(self) -> None:
        for nearest in self._lists:
            nearest.save()

    def merge(self) -> None:
        for nearest in self._lists:
            nearest.merge()

    def finish(self) -> None:
        size = self._k * self.width
        pointers = {name: self.task.result_pointer(result, size) for name, result in self.result_numbers.items()}
        for component, nearest in enumerate(self._lists):
            nearest.write(pointers, component, self.width)
