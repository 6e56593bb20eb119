"""Min and max with their indices. Columns come in order and must beat what is held, so ties keep the first."""

import math
from collections.abc import Sequence
from functools import reduce

from kernfold.formula.dtypes import FLOATS, LARGEST
from kernfold.problem.reductions import Max
from kernfold.schedule.accumulators.base import Accumulator, Column
from kernfold.schedule.ir import Cell, Value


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
