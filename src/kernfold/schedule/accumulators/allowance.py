"""What lets a sum do without its smallest terms."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from kernfold.formula.dtypes import FLOAT32, FLOAT64, LARGEST, MANTISSA_BITS
from kernfold.schedule.ir import Cell, Value
from kernfold.schedule.task import Task

if TYPE_CHECKING:
    from kernfold.schedule.accumulators.base import Box

# Covers the roundings of the partial sums and of the test.
_SAFETY: Final = 1.01
# One box may take just a part of what is left, so that some always remains for the others.
FEWEST_CLAIMANTS: Final = 4
# The leaves that barely matter grow in number with those that do. Given a fixed part each, they would use it all up.
_VISITS_PER_CLAIMANT: Final = 32


def claimants_after(visited: Value) -> Value:
    """Among how many boxes a row divides what is left, once it has visited so many leaves."""
    return visited.cast(FLOAT32).fma(1 / _VISITS_PER_CLAIMANT, FEWEST_CLAIMANTS)


class Allowance:
    """All that is skipped must stay within the tolerance of the sum of the absolute terms.

    That sum is at least the largest that a partial sum has been. What is skipped is counted over the tolerance.
    """

    def __init__(self, task: Task, dtype: str, sums: int = 1) -> None:
        """The tolerance is shared among so many `sums`."""
        b, self._eps = task.builder, 2.0 ** -MANTISSA_BITS[dtype]

        def price() -> Value:
            tolerance = b.argument(task.layout.table("rtol"), FLOAT64).at_least(self._eps / 2)
            return b.op("div", sums * _SAFETY, tolerance).cast(dtype)

        self._price = b.once((Allowance, dtype, sums), price)
        self._largest, self._spent = (Cell(b.const(0, dtype)) for _ in range(2))

    def note(self, partial: Value) -> None:
        self._largest.set(abs(partial).at_most(LARGEST[partial.dtype]).at_least(self._largest.get()))

    def scale(self, factor: Value) -> None:
        for cell in (self._largest, self._spent):
            cell.set(cell.get() * factor)

    def is_exceeded_by(self, box: Box, size: Value, unsure: Value) -> Value:
        """Whether the terms of `box` count, if each has up to this size. None does once the sum is NaN."""
        b, largest = size.builder, self._largest.get()
        cost = size * b.once((self._price.ref, box.columns.ref), lambda: box.columns.cast(size.dtype) * self._price)
        box.costs.append((self, cost))
        left = (largest - self._spent.get()).at_least(0)
        return (~(cost * box.claimants.cast(cost.dtype) <= left) | unsure) & largest.equals(largest)

    def spend(self, cost: Value, is_skipped: Value) -> None:
        """Rounded up, so that no cost is too small to count."""
        spent = self._spent.get()
        self._spent.set(is_skipped.where(spent.fma(1 + 2 * self._eps, cost), spent))
