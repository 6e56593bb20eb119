"""A sum whose error does not grow with its length."""

import math
from collections.abc import Iterable, Sequence
from itertools import repeat

from kernfold.formula.dtypes import BOOL, FLOATS
from kernfold.schedule.ir import Cell, NewCell, Value

# For each term, the lanes on which it counts. Empty if all terms count on all lanes.
Masks = Sequence[Value]


class CompensatedSum:
    """Terms gather in `recent`. Settling moves them to `settled` and leaves behind what was rounded off."""

    def __init__(self, zero: Value, new_cell: NewCell = Cell) -> None:
        self._is_float = zero.dtype in FLOATS
        self._recent = new_cell(zero)
        self._settled = new_cell(zero) if self._is_float else None

    def add(self, term: Value) -> None:
        self._recent.set(self._recent.get() + term)

    def add_products(self, pairs: Iterable[tuple[Value, Value]], masks: Masks = ()) -> None:
        self._recent.set(plus_products(self._recent.get(), pairs, masks))

    def recent(self) -> Value:
        return self._recent.get()

    def settle(self, recent: Value | None = None) -> None:
        """`recent` takes the place of the sum's own, if terms were added to that elsewhere."""
        if self._settled:
            before, recent = self._settled.get(), recent or self._recent.get()
            after = before + recent
            self._settled.set(after)
            # Past an infinity the remainder would be NaN.
            self._recent.set((abs(after) < math.inf).where(recent - (after - before), 0))
        elif recent:
            self._recent.set(recent)

    def scale(self, factor: Value) -> None:
        for cell in filter(None, (self._settled, self._recent)):
            cell.set(cell.get() * factor)

    def value(self) -> Value:
        return self._settled.get() + self._recent.get() if self._settled else self._recent.get()


def plus_products(total: Value, pairs: Iterable[tuple[Value, Value]], masks: Masks = ()) -> Value:
    for (term, factor), mask in zip(pairs, masks or repeat(None), strict=False):
        before = total
        if total.dtype == BOOL:
            total |= term & factor
        elif not factor.ref.name and factor.ref.constant == 1:
            total += term
        else:
            total = term.fma(factor, total) if total.dtype in FLOATS else term * factor + total
        if mask:
            total = mask.where(total, before)
    return total
