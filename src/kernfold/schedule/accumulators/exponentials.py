"""Log-sum-exp and softmax-weighted sums: sums of `exp(score - shift)`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Final

from kernfold.formula.dtypes import FLOAT64, LARGEST
from kernfold.formula.ops.elementary import LOG2_E
from kernfold.formula.ops.intervals import Range, either
from kernfold.problem.reductions import SoftmaxSum, WeightedLogSumExp
from kernfold.schedule.accumulators.allowance import Allowance
from kernfold.schedule.accumulators.base import Accumulator, Box, Chunk, PerComponent, any_of
from kernfold.schedule.accumulators.sums import merge_unroll
from kernfold.schedule.compensated import CompensatedSum
from kernfold.schedule.ir import Builder, Cell, NewCell, Value
from kernfold.schedule.task import Section

# The weights of a chunk may add up to this before the shift is raised. Higher would be rarer but cost digits.
HEAVIEST_CHUNK: Final = 256.0


def weight_of(score: Value, shift: Value) -> Value:
    return score.builder.op("exp2", (score - shift) * LOG2_E)


class _ShiftedSum:
    """The shift trails the largest score. It is raised only when a chunk's weights come out too large, so that most
    chunks need no maximum and no rescaling. It stays finite, so that infinite scores give no `inf - inf`.
    """

    def __init__(self, builder: Builder, dtype: str, new_cell: NewCell = Cell) -> None:
        self.shift = new_cell(builder.const(-LARGEST[dtype], dtype))
        self.total = CompensatedSum(builder.const(0, dtype), new_cell)

    def weigh(
        self, scores: Sequence[Value], rescale: Callable[[Value], None] | None = None
    ) -> tuple[Value, list[Value]]:
        """The sum of the weights, and each of them. `rescale` is given what older weights must be multiplied by."""
        shift = self.shift.get()
        hoped = [weight_of(score, shift) for score in scores]
        chunk_weight = Cell(sum(hoped[1:], hoped[0]))
        weights = [Cell(weight) for weight in hoped]
        too_heavy = ~(chunk_weight.get() <= HEAVIEST_CHUNK)
        with shift.builder.when(too_heavy):
            highest = shift
            for score in scores:
                highest = highest.at_least(score)
            raised = too_heavy.where(highest.at_most(LARGEST[shift.dtype]), shift)
            self.shift.set(raised)
            shrink = weight_of(shift, raised)
            self.total.scale(shrink)
            if rescale:
                rescale(shrink)
            redone = [weight_of(score, raised) for score in scores]
            chunk_weight.set(sum(redone[1:], redone[0]))
            for cell, weight in zip(weights, redone, strict=True):
                cell.set(weight)
        return chunk_weight.get(), [cell.get() for cell in weights]


class LogSumExpAccumulator(Accumulator):
    """With or without weights."""

    def start(self) -> None:
        self._totals = PerComponent(self.task, self.width, partial(_ShiftedSum, self.builder, self.dtype))
        self._allowances = self._new_allowances(self.width)

    def _new_allowances(self, count: int) -> list[Allowance]:
        # An average has the errors of its numerator and of its divisor.
        sums = 2 if isinstance(self.reduction, SoftmaxSum) else 1
        return [Allowance(self.task, self.dtype, sums) for _ in range(count * self.task.prunes)]

    def absorb(self, chunk: Chunk) -> None:
        is_weighted = isinstance(self.reduction, WeightedLogSumExp)
        for component, (scores, *factors) in chunk.components(*range(1 + is_weighted)):
            state = self._totals[component]
            rescale = self._allowances[component].scale if self._allowances and isinstance(component, int) else None
            together, weights = state.weigh(chunk.padded(scores, -math.inf), rescale)
            if is_weighted:
                state.total.add_products(zip(weights, factors[0], strict=True), chunk.masks)
            else:
                state.total.add(together)

    def settle(self) -> None:
        for _, state in self._totals:
            state.total.settle()
        for component, allowance in enumerate(self._allowances):
            allowance.note(self._totals[component].total.value())

    def start_from(self, total: Value) -> None:
        """Take the sum of some exponentials of the one score as the first state. It is 0 or far from any limit."""
        b, state, has_terms = self.builder, self._totals[0], total > 0
        shift = b.op("log", has_terms.where(total, 1))
        state.shift.set(has_terms.where(shift, state.shift.get()))
        state.total.add(total * b.op("precise_exp", -shift))
        state.total.settle()

    def _moves(self, box: Box, allowance: Allowance, component: int, factor: Range | None) -> Value:
        """Of the weights of a score, times a factor."""
        score = box.ranges[0][component]
        size = self.builder.once(
            (self, component), lambda: weight_of(box.value_of(score.high), self._totals[component].shift.get())
        )
        if factor is None:
            return allowance.is_exceeded_by(box, size, box.doubt(score.unsure))
        return allowance.is_exceeded_by(
            box, size * box.value_of(factor.size), box.doubt(either(score.unsure, factor.unsure))
        )

    def is_moved_by(self, box: Box) -> Value:
        is_weighted = isinstance(self.reduction, WeightedLogSumExp)
        return any_of(
            self._moves(box, allowance, component, box.ranges[1][component] if is_weighted else None)
            for component, allowance in enumerate(self._allowances)
        )

    def save(self) -> None:
        shifts, totals = (self.task.reserve(self.dtype, self.width).of(self.task.record) for _ in range(2))
        for component, state in self._totals:
            shifts.set(component, state.shift.get())
            totals.set(component, state.total.value())

    def _merge_shifted_sums(self) -> Section:
        """Returns where the splits left their shifts."""
        shifts, totals = (self.task.reserve(self.dtype, self.width) for _ in range(2))
        # The shift comes first, in a loop of its own: rescaling at every split would pile up roundings.
        for record in self.task.split_records(merge_unroll(self.width)):
            for component, state in self._totals:
                state.shift.set(state.shift.get().at_least(shifts.of(record).get(component)))
        for record in self.task.split_records(merge_unroll(2 * self.width)):
            for component, state in self._totals:
                shrink = weight_of(shifts.of(record).get(component), state.shift.get())
                state.total.add_products([(totals.of(record).get(component), shrink)])
                state.total.settle()
        return shifts

    def merge(self) -> None:
        self._merge_shifted_sums()

    def finish(self) -> None:
        write = self.writer()
        for component, state in self._totals:
            shift, total = state.shift.get(), state.total.value()
            # In float64, because the two terms may cancel.
            value = shift.cast(FLOAT64) + self.builder.op("log", total.cast(FLOAT64))
            write(component, {"value": value, "shift": shift, "total": total})


class SoftmaxSumAccumulator(LogSumExpAccumulator):
    """One score, and a weighted sum for each component of the values."""

    def start(self) -> None:
        super().start()
        self._count = self.reduction.formulas[1].size
        zero = self.builder.const(0, self.dtype)
        self.sums = PerComponent(self.task, self._count, partial(CompensatedSum, zero))
        self._weighted_allowances = self._new_allowances(self._count)

    def weigh(self, chunk: Chunk, rescale_waiting: Callable[[Value], None] | None = None) -> list[Value]:
        """Takes in the scores. `rescale_waiting` is given the factor for weights that are not in the sums yet."""

        def rescale(factor: Value) -> None:
            for _, total in self.sums:
                total.scale(factor)
            for allowance in self._allowances + self._weighted_allowances:
                allowance.scale(factor)
            if rescale_waiting:
                rescale_waiting(factor)

        together, weights = self._totals[0].weigh(chunk.padded(chunk.values(0), -math.inf), rescale)
        self._totals[0].total.add(together)
        return weights

    def absorb(self, chunk: Chunk) -> None:
        weights = self.weigh(chunk)
        for component, (values,) in chunk.components(1):
            self.sums[component].add_products(zip(weights, values, strict=True), chunk.masks)

    def resume(self, shift: Value, total: Value) -> None:
        """Take the weights that were summed elsewhere as the first state."""
        self._totals[0].shift.set(shift)
        self._totals[0].total.add(total)

    def settle_total(self) -> None:
        super().settle()

    def settle(self) -> None:
        self.settle_total()
        for _, total in self.sums:
            total.settle()
        for component, allowance in enumerate(self._weighted_allowances):
            allowance.note(self.sums[component].value())

    def is_moved_by(self, box: Box) -> Value:
        averaged = zip(self._weighted_allowances, box.ranges[1], strict=True)
        return any_of(
            [super().is_moved_by(box), *(self._moves(box, allowance, 0, value) for allowance, value in averaged)]
        )

    def save(self) -> None:
        super().save()
        slots = self.task.reserve(self.dtype, self._count).of(self.task.record)
        for component, total in self.sums:
            slots.set(component, total.value())

    def merge(self) -> None:
        shifts = self._merge_shifted_sums()
        section = self.task.reserve(self.dtype, self._count)
        for record in self.task.split_records(merge_unroll(1 + self._count)):
            shrink, slots = weight_of(shifts.of(record).get(0), self._totals[0].shift.get()), section.of(record)
            for component, total in self.sums:
                total.add_products([(slots.get(component), shrink)])
                total.settle()

    def finish(self) -> None:
        write, state = self.writer(), self._totals[0]
        write(0, {"shift": state.shift.get(), "total": state.total.value()})
        # Over no columns the product is an empty sum.
        divisor = self.task.has_pairs().where(state.total.value(), 1)
        for component, total in self.sums:
            weighted = total.value()
            write(component, {"value": weighted / divisor, "weighted": weighted})
