"""The k smallest or largest values, with their indices."""

from collections.abc import Iterator
from functools import partial

from kernfold.formula.dtypes import FLOATS
from kernfold.problem.reductions import KMax, KMin
from kernfold.schedule.accumulators.base import Accumulator, Box, Chunk, Component, PerComponent, any_of
from kernfold.schedule.accumulators.kmin.bitonic import BufferedList, padded_length
from kernfold.schedule.accumulators.kmin.lists import QueuedList, Shared, ShortList, SortedList
from kernfold.schedule.accumulators.kmin.orders import FloatOrder, IntegerOrder
from kernfold.schedule.evaluate import worst_value
from kernfold.schedule.ir import Value
from kernfold.schedule.plan import LONGEST_QUEUED_LIST


class KMinAccumulator(Accumulator):
    def start(self) -> None:
        assert isinstance(self.reduction, KMin)
        task, k = self.task, self.reduction.k
        is_short = k <= task.schedule.longest_register_list
        kind: type[SortedList] = ShortList if is_short else QueuedList if k <= LONGEST_QUEUED_LIST else BufferedList
        descending = isinstance(self.reduction, KMax)
        self._order = order = (FloatOrder if self.dtype in FLOATS else IntegerOrder)(task, self.dtype, descending)
        dtypes = [part.dtype for part in order.empty]
        sections = [task.reserve(each, k * self.width) for each in dtypes if task.schedule.split or kind is QueuedList]
        buffered = 2 * padded_length(k) * self.width
        scratch = [task.scratch(each, task.reserve_scratch(each, buffered)) for each in dtypes if kind is BufferedList]
        shared = Shared(task, order, k, sections, scratch, order.value(order.empty))
        self._lists = PerComponent(task, self.width, partial(kind, shared))
        for each in self._every_list():
            each.clear()

    def _list(self, component: Component) -> SortedList:
        found = self._lists[component]
        found.component = component
        return found

    def _every_list(self) -> Iterator[SortedList]:
        return (self._list(component) for component, _ in self._lists)

    def limit(self) -> Value:
        """No worse value can enter."""
        return self._list(0).worst_held.get()

    def absorb(self, chunk: Chunk) -> None:
        for component, (values,) in chunk.components(0):
            self._list(component).absorb(values, chunk.pairs)

    def is_moved_by(self, box: Box) -> Value:
        verdicts = []
        for component, each in enumerate(box.ranges[0]):
            best = box.value_of(each.high if self._order.descending else each.low)
            verdicts.append(self._list(component).may_take(best, box.first_index) | box.doubt(each.unsure))
        return any_of(verdicts)

    def save(self) -> None:
        for each in self._every_list():
            each.save()

    def merge(self) -> None:
        for each in self._every_list():
            each.merge()

    def finish(self) -> None:
        write = self.writer()
        for each in self._every_list():
            for slot, entry in each.entries():
                value, column = self._order.value(entry), entry.column
                if self.task.may_be_empty:
                    is_padding = ~each.is_filled(entry)
                    value = is_padding.where(worst_value(self.dtype, self._order.descending), value)
                    column = is_padding.where(-1, column)
                write(slot * self.width + each.component, {"value": value, **self.task.picked(column)})
                if not isinstance(slot, int) or slot == each.k - 1:
                    write(each.component, {"limit": value})
