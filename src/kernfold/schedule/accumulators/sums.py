"""Sums, log-sum-exp and softmax-weighted sums."""

import math
from collections.abc import Sequence
from typing import Final

from kernfold.formula.arithmetic import LOG2_E
from kernfold.formula.dtypes import FLOAT64, FLOATS, LARGEST
from kernfold.problem.reductions import SoftmaxSum
from kernfold.schedule.accumulators.base import Accumulator, Column
from kernfold.schedule.ir import Builder, Cell, Value

# The weights of a chunk may add up to this before the shift is raised. Higher would be rarer but cost digits.
_HEAVIEST_CHUNK: Final = 256.0


def _merge_unroll(values: int) -> int:
    """Records to load at once: a merge waits on memory more than it computes."""
    return 16 if values <= 2 else 4 if values <= 16 else 1


class CompensatedSum:
    """Terms gather in `recent`. Settling moves them to `settled` and leaves behind what was rounded off."""

    def __init__(self, builder: Builder, dtype: str) -> None:
        self._is_float = dtype in FLOATS
        self._settled, self._recent = Cell(builder.const(0, dtype)), Cell(builder.const(0, dtype))

    def add(self, term: Value, factor: Value | None = None) -> None:
        recent = self._recent.get()
        if factor is None or (not factor.ref.name and factor.ref.constant == 1):
            self._recent.set(recent + term)
        else:
            self._recent.set(term.fma(factor, recent) if self._is_float else term * factor + recent)

    def settle(self) -> None:
        if self._is_float:
            before, recent = self._settled.get(), self._recent.get()
            after = before + recent
            self._settled.set(after)
            # Past an infinity the remainder would be NaN.
            self._recent.set((abs(after) < math.inf).where(recent - (after - before), 0))

    def scale(self, factor: Value) -> None:
        for cell in (self._settled, self._recent):
            cell.set(cell.get() * factor)

    def value(self) -> Value:
        return self._settled.get() + self._recent.get()


class SumAccumulator(Accumulator):
    def start(self) -> None:
        self._sums = [CompensatedSum(self.builder, self.dtype) for _ in range(self.width)]

    def absorb(self, columns: Sequence[Column]) -> None:
        for column in columns:
            for total, term, factor in zip(self._sums, *column.inputs, strict=True):
                total.add(term, factor)

    def settle(self) -> None:
        for total in self._sums:
            total.settle()

    def save(self) -> None:
        slots = self.task.reserve(self.dtype, self.width).of(self.task.record)
        for slot, total in enumerate(self._sums):
            slots.set(slot, total.value())

    def merge(self) -> None:
        section = self.task.reserve(self.dtype, self.width)
        for record in self.task.split_records(_merge_unroll(self.width)):
            slots = section.of(record)
            for slot, total in enumerate(self._sums):
                total.add(slots.get(slot))
            self.settle()

    def finish(self) -> None:
        values = [total.value() for total in self._sums]
        if self.row_factor is not None:
            # An empty sum is 0 whatever multiplies it.
            factor = (self.task.cols > 0).where(self.row_factor, 0)
            values = [value * factor for value in values]
        self.write({"value": values})


def _weight(score: Value, shift: Value) -> Value:
    return score.builder.op("exp2", (score - shift) * LOG2_E)


class _ShiftedSums:
    """Sums of `exp(score - shift)`: alone first, then times each value.

    The shift trails the largest score. It is raised only when a chunk's weights come out too large, so that most
    chunks need no maximum and no rescaling. It stays finite, so that infinite scores give no `inf - inf`.
    """

    def __init__(self, builder: Builder, dtype: str, values: int) -> None:
        self.shift = Cell(builder.const(-LARGEST[dtype], dtype))
        self.sums = [CompensatedSum(builder, dtype) for _ in range(1 + values)]

    def absorb(self, scores: Sequence[Value], values: Sequence[Sequence[Value]]) -> None:
        shift = self.shift.get()
        hoped = [_weight(score, shift) for score in scores]
        chunk_weight = Cell(sum(hoped[1:], hoped[0]))
        weights = [Cell(weight) for weight in hoped]
        too_heavy = ~(chunk_weight.get() <= _HEAVIEST_CHUNK)
        with shift.builder.when(too_heavy):
            highest = shift
            for score in scores:
                highest = highest.at_least(score)
            raised = too_heavy.where(highest.at_most(LARGEST[shift.dtype]), shift)
            self.shift.set(raised)
            shrink = _weight(shift, raised)
            for total in self.sums:
                total.scale(shrink)
            redone = [_weight(score, raised) for score in scores]
            chunk_weight.set(sum(redone[1:], redone[0]))
            for cell, weight in zip(weights, redone, strict=True):
                cell.set(weight)
        self.sums[0].add(chunk_weight.get())
        for cell, components in zip(weights, values, strict=True):
            for total, component in zip(self.sums[1:], components, strict=True):
                total.add(cell.get(), component)


class LogSumExpAccumulator(Accumulator):
    """Also the softmax-weighted sum, which has one score and some values."""

    def start(self) -> None:
        self._averages = isinstance(self.reduction, SoftmaxSum)
        self._values = self.reduction.formulas[1].size if self._averages else 0
        self._states = [_ShiftedSums(self.builder, self.dtype, self._values) for _ in range(self.width)]

    def absorb(self, columns: Sequence[Column]) -> None:
        values = [column.inputs[1] if self._averages else [] for column in columns]
        for component, state in enumerate(self._states):
            state.absorb([column.inputs[0][component] for column in columns], values)

    def settle(self) -> None:
        for state in self._states:
            for total in state.sums:
                total.settle()

    def save(self) -> None:
        for state in self._states:
            slots = self.task.reserve(self.dtype, 2 + self._values).of(self.task.record)
            for slot, value in enumerate([state.shift.get(), *(total.value() for total in state.sums)]):
                slots.set(slot, value)

    def merge(self) -> None:
        for state in self._states:
            section = self.task.reserve(self.dtype, 2 + self._values)
            # The shift comes first, in a loop of its own: rescaling at every split would pile up roundings.
            for record in self.task.split_records(_merge_unroll(1)):
                state.shift.set(state.shift.get().at_least(section.of(record).get(0)))
            for record in self.task.split_records(_merge_unroll(2 + self._values)):
                slots = section.of(record)
                shrink = _weight(slots.get(0), state.shift.get())
                for slot, total in enumerate(state.sums, start=1):
                    total.add(slots.get(slot), shrink)
                    total.settle()

    def finish(self) -> None:
        shifts = [state.shift.get() for state in self._states]
        totals = [state.sums[0].value() for state in self._states]
        if self._averages:
            # Over no columns the product is an empty sum.
            divisor = (self.task.cols > 0).where(totals[0], 1)
            values = [weighted.value() / divisor for weighted in self._states[0].sums[1:]]
        else:
            # In float64, because the two terms may cancel.
            logs = [self.builder.op("log", total.cast(FLOAT64)) for total in totals]
            values = [shift.cast(FLOAT64) + log for shift, log in zip(shifts, logs, strict=True)]
        self.write({"value": values, "shift": shifts, "total": totals})
