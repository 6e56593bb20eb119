"""What lets a sum do without its smallest terms."""

from kernfold.formula.dtypes import FLOAT64, LARGEST, MANTISSA_BITS
from kernfold.schedule.ir import Cell, Value
from kernfold.schedule.task import Task

# Covers the roundings of the partial sums and of the test.
_SAFETY = 1.01


class Floor:
    """The largest that a partial sum has been, which the sum of the absolute terms is at least.

    A term may be left out if as many of it as the row has terms stay within the tolerance of that.
    """

    def __init__(self, task: Task, dtype: str, sums: int = 1) -> None:
        """The tolerance is shared among so many `sums`."""
        b = task.builder

        def weight() -> Value:
            tolerance = b.argument(task.layout.table("rtol"), FLOAT64).at_least(2.0 ** -(MANTISSA_BITS[dtype] + 1))
            return (task.terms.cast(FLOAT64) * (sums * _SAFETY) / tolerance).cast(dtype)

        self._weight, self._cell = b.once((Floor, dtype, sums), weight), Cell(b.const(0, dtype))

    def note(self, partial: Value) -> None:
        self._cell.set(abs(partial).at_most(LARGEST[partial.dtype]).at_least(self._cell.get()))

    def scale(self, factor: Value) -> None:
        self._cell.set(self._cell.get() * factor)

    def is_moved_by(self, size: Value, unsure: Value) -> Value:
        """Whether terms of up to this size count. None does once the sum is NaN."""
        floor = self._cell.get()
        return (~(size * self._weight <= floor) | unsure) & floor.equals(floor)
