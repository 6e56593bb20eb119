"""How far apart points typically are, from a sample that may hold outliers."""

import math
from collections.abc import Sequence
from functools import reduce

from kernfold.schedule.ir import Builder, Cell, Value


class Spread:
    """Of the largest difference in any coordinate. Equal points, and those that are not finite, do not count."""

    def __init__(self, builder: Builder, dtype: str) -> None:
        self._logarithms, self._count, self.widest = (Cell(builder.const(0, dtype)) for _ in range(3))

    def add(self, first: Sequence[Value], second: Sequence[Value]) -> Value:
        """Returns their distance, or infinity if they do not count."""
        gaps = [abs(a - b) for a, b in zip(first, second, strict=True)]
        gap = reduce(Value.at_least, gaps)
        counts = (gap > 0) & (reduce(Value.__add__, gaps) < math.inf)
        self._logarithms.set(self._logarithms.get() + gap.builder.op("log2", counts.where(gap, 1)))
        self._count.set(self._count.get() + counts.cast(gap.dtype))
        self.widest.set(self.widest.get().at_least(counts.where(gap, 0)))
        return counts.where(gap, math.inf)

    def typical(self) -> Value:
        """The geometric mean, or 1 if nothing counted."""
        mean = self._logarithms.get() / self._count.get().at_least(1)
        return mean.builder.op("exp2", mean)
