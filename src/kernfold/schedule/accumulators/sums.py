"""Sums."""

from functools import partial

from kernfold.formula.dtypes import BOOL, FLOATS
from kernfold.formula.ops.intervals import either
from kernfold.schedule.accumulators.allowance import Allowance
from kernfold.schedule.accumulators.base import Accumulator, Box, Chunk, PerComponent, any_of
from kernfold.schedule.compensated import CompensatedSum, plus_products
from kernfold.schedule.ir import Value
from kernfold.schedule.plan import BLOCK, CHAIN


def merge_unroll(values: int) -> int:
    """Records to load at once: a merge waits on memory more than it computes."""
    return 16 if values <= 2 else 4 if values <= 16 else 1


class SumAccumulator(Accumulator):
    def start(self) -> None:
        self.sums = PerComponent(self.task, self.width, partial(CompensatedSum, self.builder.const(0, self.dtype)))
        has_allowances = self.task.prunes and self.dtype in FLOATS
        self._allowances = [Allowance(self.task, self.dtype) for _ in range(self.width * has_allowances)]

    def absorb(self, chunk: Chunk) -> None:
        for component, (terms, factors) in chunk.components(0, 1):
            total, pairs = self.sums[component], list(zip(terms, factors, strict=True))
            if self.task.schedule.block <= BLOCK:
                total.add_products(pairs, chunk.masks)
                continue
            for start in range(0, len(pairs), CHAIN):
                total.add(plus_products(terms[start] * factors[start], pairs[start + 1 : start + CHAIN]))

    def settle(self) -> None:
        for _, total in self.sums:
            total.settle()
        for component, allowance in enumerate(self._allowances):
            allowance.note(self.sums[component].value())

    def is_moved_by(self, box: Box) -> Value:
        verdicts = []
        for component, (term, factor) in enumerate(zip(*box.ranges, strict=True)):
            sizes = box.value_of(term.size), box.value_of(factor.size)
            if self._allowances:
                unsure = box.doubt(either(term.unsure, factor.unsure))
                verdicts.append(self._allowances[component].is_exceeded_by(box, sizes[0] * sizes[1], unsure))
            else:
                verdicts.append(sizes[0].cast(BOOL) & sizes[1].cast(BOOL))
        return any_of(verdicts)

    def save(self) -> None:
        slots = self.task.reserve(self.dtype, self.width).of(self.task.record)
        for component, total in self.sums:
            slots.set(component, total.value())

    def merge(self) -> None:
        section = self.task.reserve(self.dtype, self.width)
        for record in self.task.split_records(merge_unroll(self.width)):
            slots = section.of(record)
            for component, total in self.sums:
                total.add(slots.get(component))
                total.settle()

    def finish(self) -> None:
        # An empty sum is 0 whatever multiplies it.
        factor = self.row_factor and self.task.has_pairs().where(self.row_factor, 0)
        write = self.writer()
        for component, total in self.sums:
            write(component, {"value": total.value() if factor is None else total.value() * factor})


class KahanSumAccumulator(SumAccumulator):
    def absorb(self, chunk: Chunk) -> None:
        for component, (terms, factors) in chunk.components(0, 1):
            total = self.sums[component]
            for at, pair in enumerate(zip(terms, factors, strict=True)):
                total.add_products([pair], chunk.masks[at : at + 1])
                total.settle()
