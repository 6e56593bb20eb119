"""The entries of a list. Their integer keys ascend from the best value to the worst, and then to an empty slot's."""

from typing import NamedTuple

from kernfold.formula.dtypes import ITEMSIZE, LARGEST, SAME_WIDTH_INT
from kernfold.schedule.ir import Cell, NewCell, Value
from kernfold.schedule.task import Task


class Entry(NamedTuple):
    key: Value
    column: Value

    def chosen(self, condition: Value, otherwise: "Entry") -> "Entry":
        return Entry(condition.where(self.key, otherwise.key), condition.where(self.column, otherwise.column))


class EntryCell:
    def __init__(self, entry: Entry, new_cell: NewCell = Cell) -> None:
        self._key, self._column = new_cell(entry.key), new_cell(entry.column)

    def get(self) -> Entry:
        return Entry(self._key.get(), self._column.get())

    def set(self, entry: Entry) -> None:
        self._key.set(entry.key)
        self._column.set(entry.column)


class IntegerOrder:
    """An integer may have the key of an empty slot, which only the column then tells apart."""

    def __init__(self, task: Task, dtype: str, descending: bool) -> None:
        self.dtype, self.descending, self.in_any_order = dtype, descending, task.prunes
        key_dtype, b = SAME_WIDTH_INT.get(dtype, dtype), task.builder
        self.empty = Entry(b.const(LARGEST[key_dtype], key_dtype), b.const(-1, task.schedule.index_dtype))

    def _directed(self, key: Value) -> Value:
        return key ^ -1 if self.descending else key

    def entry(self, value: Value, column: Value) -> Entry:
        return Entry(self._directed(value), column.cast(self.empty.column.dtype))

    def value(self, entry: Entry) -> Value:
        return self._directed(entry.key)

    def precedes(self, newcomer: Entry, held: Entry) -> Value:
        return (newcomer.key < held.key) | ((held.column < 0) & (newcomer.column >= 0))

    def may_enter(self, value: Value, worst_held: Value) -> Value:
        """The quick test, which may let through a value that `precedes` then refuses."""
        return value >= worst_held if self.descending else value <= worst_held


def _flip_negatives(bits: Value) -> Value:
    """Between the bits of floats and integers in the same order; it is its own inverse."""
    return bits ^ ((bits >> (8 * ITEMSIZE[bits.dtype] - 1)) & int(LARGEST[bits.dtype]))


class FloatOrder(IntegerOrder):
    """NaN is larger than any number. Its key and that of an empty slot read as NaN, which any value may replace."""

    def entry(self, value: Value, column: Value) -> Entry:
        # Adding 0 turns -0 into 0, with which it ties.
        key = _flip_negatives((value + 0).bits_as(self.empty.key.dtype))
        return super().entry(value.equals(value).where(key, self.empty.key - 1), column)

    def value(self, entry: Entry) -> Value:
        return _flip_negatives(super().value(entry)).bits_as(self.dtype)

    def precedes(self, newcomer: Entry, held: Entry) -> Value:
        if self.in_any_order:
            return (newcomer.key < held.key) | (newcomer.key.equals(held.key) & (newcomer.column < held.column))
        return newcomer.key < held.key

    def may_enter(self, value: Value, worst_held: Value) -> Value:
        if self.in_any_order:
            return ~(value < worst_held if self.descending else value > worst_held)
        return ~(value <= worst_held if self.descending else value >= worst_held)
