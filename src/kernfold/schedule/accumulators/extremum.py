"""Min and max with their indices. Columns come in order and must beat what is held, so ties keep the first."""

from functools import reduce
from typing import NamedTuple

from kernfold.problem.reductions import Max
from kernfold.schedule.accumulators.base import Accumulator, Chunk, PerComponent
from kernfold.schedule.evaluate import worst_value
from kernfold.schedule.ir import Value, Variable
from kernfold.schedule.task import Section


class _Best(NamedTuple):
    value: Variable
    column: Variable


class ExtremumAccumulator(Accumulator):
    """The first NaN wins, as in NumPy."""

    def start(self) -> None:
        self._largest = isinstance(self.reduction, Max)
        self._index_dtype = self.task.schedule.index_dtype
        worst = self.builder.const(worst_value(self.dtype, self._largest), self.dtype)
        first = self.task.start.cast(self._index_dtype)
        self._bests = PerComponent(self.task, self.width, lambda cell: _Best(cell(worst), cell(first)))

    def _may_win(self, held: Value, value: Value) -> Value:
        return ~(value <= held if self._largest else value >= held)

    def _offer(self, best: _Best, value: Value, column: Value) -> None:
        held = best.value.get()
        wins = self._may_win(held, value) & held.equals(held)
        best.value.set(wins.where(value, held))
        best.column.set(wins.where(column.cast(self._index_dtype), best.column.get()))

    def absorb(self, chunk: Chunk) -> None:
        for component, (values,) in chunk.components(0):
            best = self._bests[component]
            if len(values) == 1:
                self._offer(best, values[0], chunk.columns[0])
                continue
            held = best.value.get()
            with self.builder.when(reduce(Value.__or__, (self._may_win(held, value) for value in values))):
                for value, column in zip(values, chunk.columns, strict=True):
                    self._offer(best, value, column)

    def _sections(self) -> list[Section]:
        return [self.task.reserve(dtype, self.width) for dtype in (self.dtype, self._index_dtype)]

    def save(self) -> None:
        records = [section.of(self.task.record) for section in self._sections()]
        for component, best in self._bests:
            for slots, cell in zip(records, best, strict=True):
                slots.set(component, cell.get())

    def merge(self) -> None:
        values, columns = self._sections()
        for record in self.task.split_records(unroll=8 if self.width <= 4 else 1):
            for component, best in self._bests:
                self._offer(best, values.of(record).get(component), columns.of(record).get(component))

    def finish(self) -> None:
        write = self.writer()
        for component, best in self._bests:
            write(component, {"value": best.value.get(), "index": best.column.get()})
