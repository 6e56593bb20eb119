"""Min, max and kmin with their indices. Columns come in order and must beat what is held, so ties keep the first."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce

from kernfold.formula.dtypes import FLOATS, INT64, ITEMSIZE, LARGEST, SAME_WIDTH_INT
from kernfold.problem.reductions import KMin, Max
from kernfold.schedule.accumulators.base import Accumulator, Column
from kernfold.schedule.ir import Cell, Value
from kernfold.schedule.task import Slots, Task


class ExtremumAccumulator(Accumulator):
    """The first NaN wins, as in NumPy."""

    def start(self) -> None:
        self._largest = isinstance(self.reduction, Max)
        highest = math.inf if self.dtype in FLOATS else LARGEST[self.dtype]
        worst = self.builder.const(-highest - 1 if self._largest else highest, self.dtype)
        self._index_dtype = self.task.schedule.index_dtype
        self._best = [Cell(worst) for _ in range(self.width)]
        self._index = [Cell(self.task.start.cast(self._index_dtype)) for _ in range(self.width)]

    def _may_win(self, component: int, value: Value) -> Value:
        best = self._best[component].get()
        return ~(value <= best if self._largest else value >= best)

    def _offer(self, component: int, value: Value, index: Value) -> None:
        best, best_index = self._best[component], self._index[component]
        wins = self._may_win(component, value) & best.get().equals(best.get())
        best.set(wins.where(value, best.get()))
        best_index.set(wins.where(index.cast(self._index_dtype), best_index.get()))

    def absorb(self, columns: Sequence[Column]) -> None:
        for component in range(self.width):
            values = [column.inputs[0][component] for column in columns]
            if len(columns) == 1:
                self._offer(component, values[0], columns[0].number)
                continue
            with self.builder.when(reduce(Value.__or__, (self._may_win(component, value) for value in values))):
                for value, column in zip(values, columns, strict=True):
                    self._offer(component, value, column.number)

    def save(self) -> None:
        for cells, dtype in ((self._best, self.dtype), (self._index, self._index_dtype)):
            slots = self.task.reserve(dtype, self.width).of(self.task.record)
            for slot, cell in enumerate(cells):
                slots.set(slot, cell.get())

    def merge(self) -> None:
        values, indices = (self.task.reserve(dtype, self.width) for dtype in (self.dtype, self._index_dtype))
        for record in self.task.split_records(unroll=8 if self.width <= 4 else 1):
            for component in range(self.width):
                self._offer(component, values.of(record).get(component), indices.of(record).get(component))

    def finish(self) -> None:
        self.write({"value": [cell.get() for cell in self._best], "index": [cell.get() for cell in self._index]})


def _flip_negatives(bits: Value) -> Value:
    """Between the bits of floats and integers in the same order; it is its own inverse."""
    return bits ^ ((bits >> (8 * ITEMSIZE[bits.dtype] - 1)) & int(LARGEST[bits.dtype]))


class _Registers:
    """Stands in for `Slots` when every slot is known at compile time."""

    def __init__(self) -> None:
        self._cells: dict[Value | int, Cell] = {}

    def get(self, slot: Value | int) -> Value:
        return self._cells[slot].get()

    def set(self, slot: Value | int, value: Value) -> None:
        if slot in self._cells:
            self._cells[slot].set(value)
        else:
            self._cells[slot] = Cell(value)


class _SortedList:
    """The k smallest values so far, as integer keys: numbers, then NaN, then the key of an empty slot.

    Those last two keys are themselves NaNs when read as floats, so every value passes `may_enter` against them.
    """

    def __init__(self, task: Task, dtype: str, k: int) -> None:
        self._task, self._dtype, self._k = task, dtype, k
        self._key_dtype, self._index_dtype = SAME_WIDTH_INT[dtype], task.schedule.index_dtype
        self._empty = int(LARGEST[self._key_dtype])
        self._in_memory = k > task.schedule.longest_register_list
        if self._in_memory or task.schedule.split:
            self._sections = task.reserve(self._key_dtype, k), task.reserve(self._index_dtype, k)
        self._keys: Slots | _Registers = _Registers()
        self._indices: Slots | _Registers = _Registers()
        if self._in_memory:
            self._keys, self._indices = (section.of(task.record) for section in self._sections)
        for slot in self._slots():
            self._keys.set(slot, task.builder.const(self._empty, self._key_dtype))
            self._indices.set(slot, task.builder.const(-1, self._index_dtype))
        self._last = Cell(task.builder.const(math.nan, dtype))

    def _slots(self) -> Iterable[Value | int]:
        return self._task.builder.loop(0, self._k, unroll=4) if self._in_memory else range(self._k)

    def _value(self, slot: Value | int) -> Value:
        return _flip_negatives(self._keys.get(slot)).bits_as(self._dtype)

    def may_enter(self, value: Value) -> Value:
        return ~(value >= self._last.get())

    def insert(self, value: Value, index: Value) -> None:
        # Adding 0 turns -0 into 0, with which it ties.
        key = value.equals(value).where(_flip_negatives((value + 0).bits_as(self._key_dtype)), self._empty - 1)
        self._insert_key(key, index.cast(self._index_dtype))

    def _insert_key(self, key: Value, index: Value) -> None:
        carried = [(self._keys, key, Cell(key)), (self._indices, index, Cell(index))]
        for slot in self._slots():
            displaced = key < self._keys.get(slot)
            for slots, newcomer, moving in carried:
                held = slots.get(slot)
                slots.set(slot, displaced.where(moving.get(), held))
                moving.set(displaced.where(held, newcomer))
        self._last.set(self._value(self._k - 1))

    def save(self) -> None:
        if not self._in_memory:
            for section, registers in zip(self._sections, (self._keys, self._indices), strict=True):
                slots = section.of(self._task.record)
                for slot in range(self._k):
                    slots.set(slot, registers.get(slot))

    def merge(self) -> None:
        b = self._task.builder
        for record in self._task.split_records():
            keys, indices = (section.of(record) for section in self._sections)
            with b.when(keys.get(0) < self._keys.get(self._k - 1)):
                for slot in b.loop(0, self._k):
                    key = keys.get(slot)
                    with b.when(key < self._keys.get(self._k - 1)):
                        self._insert_key(key, indices.get(slot))

    def write(self, name: str, pointer: Value, component: int, width: int) -> None:
        for slot in self._slots():
            value = self._value(slot) if name == "value" else self._indices.get(slot)
            if isinstance(slot, int):
                self._task.store(pointer, slot * width + component, value)
            else:
                self._task.store(pointer.advance(slot.cast(INT64) * width), component, value)


class KMinAccumulator(Accumulator):
    def start(self) -> None:
        assert isinstance(self.reduction, KMin)
        self._k = self.reduction.k
        self._lists = [_SortedList(self.task, self.dtype, self._k) for _ in range(self.width)]

    def absorb(self, columns: Sequence[Column]) -> None:
        for component, nearest in enumerate(self._lists):
            values = [column.inputs[0][component] for column in columns]
            with self.builder.when(reduce(Value.__or__, map(nearest.may_enter, values))):
                if len(columns) == 1:
                    nearest.insert(values[0], columns[0].number)
                    continue
                for value, column in zip(values, columns, strict=True):
                    with self.builder.when(nearest.may_enter(value)):
                        nearest.insert(value, column.number)

    def save(self) -> None:
        for nearest in self._lists:
            nearest.save()

    def merge(self) -> None:
        for nearest in self._lists:
            nearest.merge()

    def finish(self) -> None:
        for name, result in self.result_numbers.items():
            pointer = self.task.result_pointer(result, self._k * self.width)
            for component, nearest in enumerate(self._lists):
                nearest.write(name, pointer, component, self.width)
