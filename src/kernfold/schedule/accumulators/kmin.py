"""The k smallest or largest values, with their indices.

Columns come in order and must beat what is held, so ties keep the first.
Lists hold integer keys that ascend from the best value to the worst, and then to the key of an empty slot.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from typing import Final, NamedTuple

from kernfold.formula.dtypes import FLOATS, INT64, ITEMSIZE, LARGEST, SAME_WIDTH_INT
from kernfold.problem.reductions import KMax, KMin
from kernfold.schedule.accumulators.base import Accumulator, Chunk, Component, PerComponent
from kernfold.schedule.ir import Cell, NewCell, Value
from kernfold.schedule.task import Section, Task

_QUEUE_LENGTH: Final = 8


class _Entry(NamedTuple):
    key: Value
    column: Value

    def chosen(self, condition: Value, otherwise: "_Entry") -> "_Entry":
        return _Entry(condition.where(self.key, otherwise.key), condition.where(self.column, otherwise.column))


class _EntryCell:
    def __init__(self, entry: _Entry, new_cell: NewCell = Cell) -> None:
        self._key, self._column = new_cell(entry.key), new_cell(entry.column)

    def get(self) -> _Entry:
        return _Entry(self._key.get(), self._column.get())

    def set(self, entry: _Entry) -> None:
        self._key.set(entry.key)
        self._column.set(entry.column)


class _IntegerOrder:
    """An integer may have the key of an empty slot, which only the column then tells apart."""

    def __init__(self, task: Task, dtype: str, descending: bool) -> None:
        self.dtype, self.descending = dtype, descending
        key_dtype, b = SAME_WIDTH_INT.get(dtype, dtype), task.builder
        self.empty = _Entry(b.const(LARGEST[key_dtype], key_dtype), b.const(-1, task.schedule.index_dtype))

    def _directed(self, key: Value) -> Value:
        return key ^ -1 if self.descending else key

    def entry(self, value: Value, column: Value) -> _Entry:
        return _Entry(self._directed(value), column.cast(self.empty.column.dtype))

    def value(self, entry: _Entry) -> Value:
        return self._directed(entry.key)

    def precedes(self, newcomer: _Entry, held: _Entry) -> Value:
        return (newcomer.key < held.key) | ((held.column < 0) & (newcomer.column >= 0))

    def may_enter(self, value: Value, worst_held: Value) -> Value:
        """The quick test, which may let through a value that `precedes` then refuses."""
        return value >= worst_held if self.descending else value <= worst_held


def _flip_negatives(bits: Value) -> Value:
    """Between the bits of floats and integers in the same order; it is its own inverse."""
    return bits ^ ((bits >> (8 * ITEMSIZE[bits.dtype] - 1)) & int(LARGEST[bits.dtype]))


class _FloatOrder(_IntegerOrder):
    """NaN is larger than any number. Its key and that of an empty slot read as NaN, which any value may replace."""

    def entry(self, value: Value, column: Value) -> _Entry:
        # Adding 0 turns -0 into 0, with which it ties.
        key = _flip_negatives((value + 0).bits_as(self.empty.key.dtype))
        return super().entry(value.equals(value).where(key, self.empty.key - 1), column)

    def value(self, entry: _Entry) -> Value:
        return _flip_negatives(super().value(entry)).bits_as(self.dtype)

    def precedes(self, newcomer: _Entry, held: _Entry) -> Value:
        return newcomer.key < held.key

    def may_enter(self, value: Value, worst_held: Value) -> Value:
        return ~(value <= worst_held if self.descending else value >= worst_held)


class _Insertion:
    """Puts one entry into a sorted list that streams through it, and drops the list's last."""

    def __init__(self, order: _IntegerOrder, newcomer: _Entry) -> None:
        self._order, self._newcomer, self._moving = order, newcomer, _EntryCell(newcomer)

    def step(self, held: _Entry) -> _Entry:
        displaced = self._order.precedes(self._newcomer, held)
        placed = self._moving.get().chosen(displaced, held)
        self._moving.set(held.chosen(displaced, self._newcomer))
        return placed


class _Shared(NamedTuple):
    """What the lists of all components have in common."""

    task: Task
    order: _IntegerOrder
    k: int
    sections: Sequence[Section]
    nothing_held: Value


class _SortedList:
    """`start` is where the list lies in a record."""

    start: Component

    def __init__(self, shared: _Shared, new_cell: NewCell) -> None:
        self.task, self.order, self.k, self._sections, nothing_held = shared
        self.builder = self.task.builder
        self.worst_held = new_cell(nothing_held)

    def slots(self, unroll: int = 1) -> Iterator[Value]:
        return self.builder.loop(0, self.builder.const(self.k, INT64), unroll=unroll)

    def may_enter(self, value: Value) -> Value:
        return self.order.may_enter(value, self.worst_held.get())

    def load(self, record: Value, slot: Component) -> _Entry:
        return _Entry(*(section.of(record).after(self.start).get(slot) for section in self._sections))

    def store(self, slot: Component, entry: _Entry) -> None:
        for section, part in zip(self._sections, entry, strict=True):
            section.of(self.task.record).after(self.start).set(slot, part)


class _ShortList(_SortedList):
    """In cells."""

    def __init__(self, shared: _Shared, new_cell: NewCell) -> None:
        super().__init__(shared, new_cell)
        self._cells = [_EntryCell(self.order.empty, new_cell) for _ in range(self.k)]

    def _insert(self, entry: _Entry) -> None:
        insertion = _Insertion(self.order, entry)
        for cell in self._cells:
            cell.set(insertion.step(cell.get()))
        self.worst_held.set(self.order.value(self._cells[-1].get()))

    def absorb(self, values: Sequence[Value], columns: Sequence[Value]) -> None:
        with self.builder.when(reduce(Value.__or__, map(self.may_enter, values))):
            for value, column in zip(values, columns, strict=True):
                with self.builder.when(self.may_enter(value)) if len(values) > 1 else nullcontext():
                    self._insert(self.order.entry(value, column))

    def save(self) -> None:
        for slot, entry in self.entries():
            self.store(slot, entry)

    def merge(self) -> None:
        b = self.builder
        for record in self.task.split_records():
            with b.when(self.order.precedes(self.load(record, 0), self._cells[-1].get())):
                for slot in self.slots():
                    entry = self.load(record, slot)
                    with b.when(self.order.precedes(entry, self._cells[-1].get())):
                        self._insert(entry)

    def entries(self) -> Iterator[tuple[Component, _Entry]]:
        return ((slot, cell.get()) for slot, cell in enumerate(self._cells))


class _LongList(_SortedList):
    """In the task's record. A pass over it costs all lanes alike, so newcomers queue until some lane has enough."""

    def __init__(self, shared: _Shared, new_cell: NewCell) -> None:
        super().__init__(shared, new_cell)
        self._queue = [_EntryCell(self.order.empty, new_cell) for _ in range(_QUEUE_LENGTH)]  # oldest first

    def clear(self) -> None:
        for slot in self.slots():
            self.store(slot, self.order.empty)

    def _flush(self) -> None:
        insertions = [_Insertion(self.order, cell.get()) for cell in self._queue]
        for slot in self.slots(unroll=2):
            entry = self.load(self.task.record, slot)
            for insertion in insertions:
                entry = insertion.step(entry)
            self.store(slot, entry)
        for cell in self._queue:
            cell.set(self.order.empty)
        self.worst_held.set(self.order.value(self.load(self.task.record, self.k - 1)))

    def _offer(self, value: Value, entry: Callable[[], _Entry]) -> None:
        b = self.builder
        enters = self.may_enter(value)
        with b.when(b.op("any_lane", enters)):
            behind = [*(cell.get() for cell in self._queue[1:]), entry()]
            for cell, successor in zip(self._queue, behind, strict=True):
                cell.set(successor.chosen(enters, cell.get()))
            with b.when(b.op("any_lane", self._queue[0].get().column >= 0)):
                self._flush()

    def absorb(self, values: Sequence[Value], columns: Sequence[Value]) -> None:
        for value, column in zip(values, columns, strict=True):
            self._offer(value, partial(self.order.entry, value, column))

    def save(self) -> None:
        self._flush()

    def merge(self) -> None:
        for record in self.task.split_records():
            for slot in self.slots():
                self._offer(self.order.value(self.load(record, slot)), partial(self.load, record, slot))

    def entries(self) -> Iterator[tuple[Component, _Entry]]:
        self._flush()
        return ((slot, self.load(self.task.record, slot)) for slot in self.slots())


class KMinAccumulator(Accumulator):
    def start(self) -> None:
        assert isinstance(self.reduction, KMin)
        task, k = self.task, self.reduction.k
        is_short = k <= task.schedule.longest_register_list
        kind = _FloatOrder if self.dtype in FLOATS else _IntegerOrder
        self._order = order = kind(task, self.dtype, descending=isinstance(self.reduction, KMax))
        needs_record = task.schedule.split or not is_short
        sections = [task.reserve(part.dtype, k * self.width) for part in order.empty if needs_record]
        shared = _Shared(task, order, k, sections, order.value(order.empty))
        self._lists: PerComponent[_ShortList | _LongList] = PerComponent(
            task, self.width, partial(_ShortList if is_short else _LongList, shared)
        )
        if not is_short:
            for _, each in self._every_list():
                assert isinstance(each, _LongList)
                each.clear()

    def _list(self, component: Component) -> _ShortList | _LongList:
        found = self._lists[component]
        found.start = component * found.k
        return found

    def _every_list(self) -> Iterator[tuple[Component, _ShortList | _LongList]]:
        return ((component, self._list(component)) for component, _ in self._lists)

    def absorb(self, chunk: Chunk) -> None:
        for component, (values,) in chunk.components(0):
            self._list(component).absorb(values, chunk.columns)

    def save(self) -> None:
        for _, each in self._every_list():
            each.save()

    def merge(self) -> None:
        for _, each in self._every_list():
            each.merge()

    def finish(self) -> None:
        write = self.writer()
        for component, each in self._every_list():
            for slot, entry in each.entries():
                write(slot * self.width + component, {"value": self._order.value(entry), "index": entry.column})
