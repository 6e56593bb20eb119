"""Min and max with their indices. Ties keep the lowest, which is the one held if columns come in order."""

from contextlib import nullcontext
from typing import NamedTuple

from kernfold.problem.reductions import Max
from kernfold.schedule.accumulators.base import Accumulator, Box, Chunk, PerComponent, any_of
from kernfold.schedule.evaluate import worst_value
from kernfold.schedule.ir import Value, Variable
from kernfold.schedule.task import Section


class _Best(NamedTuple):
    value: Variable
    entry: Variable


class ExtremumAccumulator(Accumulator):
    """The first NaN wins, as in NumPy. A row that may be empty holds the entry -1 until it has met a pair."""

    def start(self) -> None:
        self._largest = isinstance(self.reduction, Max)
        self._index_dtype = self.task.schedule.index_dtype
        worst = self.builder.const(worst_value(self.dtype, self._largest), self.dtype)
        self._may_be_empty = self.task.may_be_empty
        first = self.builder.const(-1, self._index_dtype) if self._may_be_empty else self.task.start
        first = first.cast(self._index_dtype)
        self._bests = PerComponent(self.task, self.width, lambda cell: _Best(cell(worst), cell(first)))

    def limit(self) -> Value:
        """No worse value can win."""
        return self._bests[0].value.get()

    def _may_win(self, best: _Best, value: Value, present: Value | None) -> Value:
        held = best.value.get()
        if self.task.prunes:
            # It starts at the worst value, with which any first pair ties.
            return ~(value < held if self._largest else value > held)
        may_win = ~(value <= held if self._largest else value >= held)
        if self._may_be_empty:
            may_win |= best.entry.get() < 0
        return may_win & present if present else may_win

    def _beats(self, best: _Best, value: Value, is_nan: Value, entry: Value) -> Value:
        """For columns in any order."""
        held, held_entry = best.value.get(), best.entry.get()
        is_earlier = (entry.cast(self._index_dtype) < held_entry) | (held_entry < 0)
        is_better = (value > held if self._largest else value < held) | (value.equals(held) & is_earlier)
        return is_better | (is_nan & (held.equals(held) | is_earlier))

    def is_moved_by(self, box: Box) -> Value:
        return any_of(
            self._beats(
                self._bests[component],
                box.value_of(each.high if self._largest else each.low),
                box.doubt(each.unsure),
                box.first_index,
            )
            for component, each in enumerate(box.ranges[0])
        )

    def _offer(self, best: _Best, value: Value, entry: Value, present: Value | None) -> None:
        held = best.value.get()
        if self.task.prunes:
            wins = self._beats(best, value, ~value.equals(value), entry)
        else:
            wins = self._may_win(best, value, present) & held.equals(held)
        best.value.set(wins.where(value, held))
        best.entry.set(wins.where(entry.cast(self._index_dtype), best.entry.get()))

    def absorb(self, chunk: Chunk) -> None:
        for component, (values,) in chunk.components(0):
            best, offers = self._bests[component], list(zip(values, chunk.pairs, strict=True))
            hopes = (self._may_win(best, value, pair.present) for value, pair in offers)
            with self.builder.when(any_of(hopes)) if len(offers) > 1 else nullcontext():
                for value, pair in offers:
                    self._offer(best, value, pair.entry, pair.present)

    def _sections(self) -> list[Section]:
        return [self.task.reserve(dtype, self.width) for dtype in (self.dtype, self._index_dtype)]

    def save(self) -> None:
        records = [section.of(self.task.record) for section in self._sections()]
        for component, best in self._bests:
            for slots, cell in zip(records, best, strict=True):
                slots.set(component, cell.get())

    def merge(self) -> None:
        values, entries = self._sections()
        for record in self.task.split_records(unroll=8 if self.width <= 4 else 1):
            for component, best in self._bests:
                self._offer(best, values.of(record).get(component), entries.of(record).get(component), None)

    def finish(self) -> None:
        write = self.writer()
        for component, best in self._bests:
            value = best.value.get()
            write(component, {"value": value, "limit": value, **self.task.picked(best.entry.get())})
