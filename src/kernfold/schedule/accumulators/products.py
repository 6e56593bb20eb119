"""Products. Those of floats are held in float64 with the exponent apart, so that only the result can overflow."""

from collections.abc import Sequence
from functools import partial
from typing import Final

from kernfold.formula.dtypes import FLOAT64, FLOATS, INT64
from kernfold.schedule.accumulators.base import Accumulator, Chunk, PerComponent
from kernfold.schedule.ir import Builder, NewCell, Value
from kernfold.schedule.task import Section

_BIAS: Final = 1023
_MANTISSA_BITS: Final = 52
# Each of three powers of two that together take any mantissa out of range.
_LARGEST_STEP: Final = 1000


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + _BIAS) << _MANTISSA_BITS).bits_as(FLOAT64)


class _Product:
    """`parts * 2 ** exponent`, where `parts` holds a real or a complex number."""

    def __init__(self, builder: Builder, dtype: str, parts: int, new_cell: NewCell) -> None:
        self.parts = [new_cell(builder.const(value, dtype)) for value in (1, 0)[:parts]]
        self.exponent = new_cell(builder.const(0, INT64))

    def multiply(self, factor: Sequence[Value]) -> None:
        held = [cell.get() for cell in self.parts]
        factor = [part.cast(held[0].dtype) for part in factor]
        if len(held) == 1:
            parts = [held[0] * factor[0]]
        else:
            parts = [held[0] * factor[0] - held[1] * factor[1], held[0] * factor[1] + held[1] * factor[0]]
        if held[0].dtype in FLOATS:
            size = abs(parts[0]) if len(parts) == 1 else abs(parts[0]).at_least(abs(parts[1]))
            # To about a quarter. 0, infinities and NaN stay what they are.
            excess = ((size.bits_as(INT64) >> _MANTISSA_BITS) - (_BIAS - 2)).at_most(_BIAS - 1)
            parts = [part * _power_of_two(-excess) for part in parts]
            self.exponent.set(self.exponent.get() + excess)
        for cell, part in zip(self.parts, parts, strict=True):
            cell.set(part)

    def value(self) -> list[Value]:
        parts, exponent = [cell.get() for cell in self.parts], self.exponent.get()
        if parts[0].dtype in FLOATS:
            exponent = exponent.at_most(3 * _LARGEST_STEP).at_least(-3 * _LARGEST_STEP)
            third = exponent / 3
            for step in (third, third, exponent - third * 2):
                parts = [part * _power_of_two(step) for part in parts]
        return parts


class ProductAccumulator(Accumulator):
    """Of one formula, or of the real and the imaginary part of one."""

    def start(self) -> None:
        self._held_dtype = FLOAT64 if self.dtype in FLOATS else self.dtype
        self._parts = len(self.reduction.formulas)
        create = partial(_Product, self.builder, self._held_dtype, self._parts)
        self._products = PerComponent(self.task, self.width, create)

    def absorb(self, chunk: Chunk) -> None:
        for component, parts in chunk.components(*range(self._parts)):
            for factor in zip(*map(chunk.padded, parts, (1, 0)), strict=True):
                self._products[component].multiply(factor)

    def _sections(self) -> list[Section]:
        return [self.task.reserve(dtype, self.width) for dtype in [self._held_dtype] * self._parts + [INT64]]

    def save(self) -> None:
        records = [section.of(self.task.record) for section in self._sections()]
        for component, product in self._products:
            for slots, cell in zip(records, [*product.parts, product.exponent], strict=True):
                slots.set(component, cell.get())

    def merge(self) -> None:
        sections = self._sections()
        for record in self.task.split_records():
            for component, product in self._products:
                *parts, exponent = (section.of(record).get(component) for section in sections)
                product.multiply(parts)
                product.exponent.set(product.exponent.get() + exponent)

    def finish(self) -> None:
        write = self.writer()
        for component, product in self._products:
            held = [cell.get() for cell in (*product.parts, product.exponent)] if self.dtype in FLOATS else []
            write(component, dict(zip(self.reduction.offers(), [*product.value(), *held], strict=True)))
