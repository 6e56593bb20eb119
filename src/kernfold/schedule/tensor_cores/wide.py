"""A wide sum as a product of weights and values. float32 goes in three bfloat16 parts, which have its whole range."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Final, NamedTuple

from kernfold.formula.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, LARGEST
from kernfold.formula.node import COL
from kernfold.schedule.accumulators.base import Accumulator
from kernfold.schedule.accumulators.exponentials import HEAVIEST_CHUNK, SoftmaxSumAccumulator, weight_of
from kernfold.schedule.accumulators.sums import SumAccumulator
from kernfold.schedule.compensated import CompensatedSum
from kernfold.schedule.ir import Cell, Value, Variable
from kernfold.schedule.task import Slots, Task
from kernfold.schedule.tensor_cores.packing import Point, centred, over_quad, two_halves
from kernfold.schedule.tensor_cores.products import Chain, Grid, Product, flattened, multiply
from kernfold.schedule.tensor_cores.sheets import GROUP, LIFT, QUAD, SLAB_BYTES, TILE
from kernfold.schedule.tensor_cores.stages import Step
from kernfold.schedule.tensor_cores.study import PackedSum
from kernfold.schedule.tensor_cores.warp import Warp

# Steps whose products are added plainly before a compensated step.
_PLAIN_STEPS: Final = 32
# A row keeps a shift that its scores exceed by no more. A lane's weights are then within `HEAVIEST_CHUNK`.
_HEADROOM: Final = 2
# A sum of differences is off by some 2 eps of `|row| * weights`. That may be so many times its absolute terms.
_MOST_CANCELLATION: Final = 8


def _total(values: Sequence[Value]) -> Value:
    return values[0] if len(values) == 1 else _total(values[: len(values) // 2]) + _total(values[len(values) // 2 :])


class Handover(NamedTuple):
    """Where the owner of a row finds its sums, and for a softmax its shift and its total after them."""

    wide: PackedSum
    place: int

    @staticmethod
    def reserved(task: Task, wide: PackedSum) -> "Handover":
        return Handover(wide, task.reserve_scratch(wide.term.weight.dtype, wide.panel * wide.values.sections + 2))

    def slots(self, task: Task) -> Slots:
        return task.scratch(self.wide.term.weight.dtype, self.place)

    def give(self, task: Task, accumulator: Accumulator) -> None:
        assert isinstance(accumulator, SumAccumulator | SoftmaxSumAccumulator)
        slots, (_, term, _, panel, _, values, _), b = self.slots(task), self.wide, task.builder
        times = Point(task).product(tuple(each for each in term.factors if each.node.depends != COL))
        if isinstance(accumulator, SoftmaxSumAccumulator):
            accumulator.resume(*(slots.get(panel * values.sections + at) for at in (0, 1)))
        for component, total in accumulator.sums.some(term.start, term.width):
            at = b.const(component, INT64) if isinstance(component, int) else component
            total.add(times(at, slots.get(component)))


class _Stored(NamedTuple):
    pointer: Value
    offset: int

    def get(self) -> Value:
        return self.pointer.load(self.offset)

    def set(self, value: Value) -> None:
        self.pointer.store(self.offset, value)


class _Differences:
    """`sum(w * (x - y))` is `x * sum(w) - sum(w * y)`, step by step and about a centre. That may cancel.

    The steps' absolute values add up to at most the absolute terms, and so show whether it did.
    """

    def __init__(self, warp: Warp, wide: PackedSum, components: Sequence[Value], lift: float) -> None:
        assert wide.centre and wide.term.difference
        centre, leaf = warp.binder.at(wide.centre), wide.term.difference.row
        zero = warp.builder.const(0, leaf.dtype)
        self._rows = [[centred(Point(view), leaf, centre, at) * lift for at in components] for view in warp.rows]
        self._sizes = [[Cell(zero) for _ in components] for _ in warp.rows]
        self._weights = [Cell(zero) for _ in warp.rows]

    def weigh(self, weights: Grid) -> None:
        self._totals = [over_quad(_total(row)) for row in weights]
        for cell, row, total in zip(self._weights, weights, self._totals, strict=True):
            # Where signs differ, the errors of the terms outweigh that of their sum, but mostly cancel too.
            cell.set(_total([abs(each) for each in row]).fma(0.5, cell.get() + abs(total)))

    def term(self, row: int, component: int, weighted: Value) -> Value:
        term, size = self._rows[row][component].fma(self._totals[row], -weighted), self._sizes[row][component]
        size.set(size.get() + abs(term))
        return term

    def are_sound(self) -> list[Value]:
        # Weights of one sign were counted by each lane of the quad, and half once more.
        shares = [over_quad(cell.get()) * (1 / ((QUAD + 0.5) * _MOST_CANCELLATION)) for cell in self._weights]
        return [
            abs(own) * share <= size.get()
            for row, sizes, share in zip(self._rows, self._sizes, shares, strict=True)
            for own, size in zip(row, sizes, strict=True)
        ]


class WideProduct:
    """One panel of the components, for the rows of a warp. What is settled of a sum lies where it is handed over."""

    def __init__(self, warp: Warp, handover: Handover, panel: Value, is_fast: bool) -> None:
        self._warp, self._wide, self._is_fast = warp, handover.wide, is_fast
        b, wide, lanes = warp.builder, handover.wide, warp.task.own_rows
        self._dtype, start = wide.term.weight.dtype, handover.slots(warp.task).start
        self._lift, zero = LIFT if self._dtype == FLOAT32 else 1, b.const(0, self._dtype)
        first = panel * wide.panel + warp.member * 2
        own = [tile + odd for tile in range(0, wide.panel, TILE) for odd in (0, 1)]
        self._starts = [start.advance(owner) for owner in warp.owners]
        self._settled = [[_Stored(each.advance(first * lanes), at * lanes) for at in own] for each in self._starts]
        self._sums = [[self._new_sum(zero, stored) for stored in row] for row in self._settled]
        self._steps = Cell(b.const(0, INT32))
        self._differences = wide.centre and _Differences(warp, wide, [first + at for at in own], self._lift)
        self._shifts = [Cell(b.const(-LARGEST[self._dtype], self._dtype)) for _ in warp.rows * wide.is_softmax]
        self._totals = [CompensatedSum(zero) for _ in self._shifts]

    @staticmethod
    def _new_sum(zero: Value, stored: _Stored) -> CompensatedSum:
        stored.set(zero)
        cells: list[Variable] = [stored, Cell(zero)]
        return CompensatedSum(zero, lambda _: cells.pop())

    def softmax_weights(self, scores: Grid) -> Grid:
        """A quad shares each shift. As on the direct path, it is raised only if the weights come out too large."""
        b = self._warp.builder

        def weighed() -> Grid:
            """Each row's weights, and last their sum."""
            rows = (
                [weight_of(each, shift.get()) for each in row] for row, shift in zip(scores, self._shifts, strict=True)
            )
            return [[*row, _total(row)] for row in rows]

        cells = [[*map(Cell, row)] for row in weighed()]
        with b.when(b.on_any_row(~reduce(Value.__and__, (row[-1].get() <= HEAVIEST_CHUNK for row in cells)))):
            for row, shift, total, sums in zip(scores, self._shifts, self._totals, self._sums, strict=True):
                highest = reduce(lambda held, score: b.op("floored", held, score), row)
                best = over_quad(highest, Value.at_least).at_most(LARGEST[self._dtype])
                raised = (best - shift.get() > _HEADROOM).where(best, shift.get())
                shrink = weight_of(shift.get(), raised)
                shift.set(raised)
                for each in (total, *sums):
                    each.scale(shrink)
            for cell, value in zip(flattened(cells), flattened(weighed()), strict=True):
                cell.set(value)
        for total, own in zip(self._totals, cells, strict=True):
            total.add(own[-1].get())
            total.settle()
        return [[cell.get() for cell in own[:-1]] for own in cells]

    def _parts(self, weights: Sequence[Value]) -> Grid:
        """The words of each bfloat16 part, largest first. Truncation makes three of them exact."""
        if self._is_fast:
            return [two_halves("rounded_bfloat16", weights)]
        parts = [two_halves("bfloat16", weights)]
        for _ in range(2):
            weights = [each - (each.bits_as(INT32) & -0x10000).bits_as(FLOAT32) for each in weights]
            parts.append(two_halves("bfloat16", weights))
        return parts

    def _chain(self, weights: Grid) -> Chain:
        """The values of a group lie plane by plane."""
        wide, groups = self._wide, range(self._warp.tiling.groups)

        def offset(group: int, plane: int) -> int:
            return group * GROUP * wide.values.point_bytes + plane * wide.panel * SLAB_BYTES

        if self._dtype == FLOAT64:
            places = enumerate(product(groups, range(wide.planes), (0, 1)))
            return [
                Product([[row[at]] for row in weights], offset(group, plane), half)
                for at, (group, plane, half) in places
            ]
        parts = [*map(self._parts, weights)]
        # Small products go first. Those left out are under the last place.
        pairs = sorted((each for each in product(range(len(parts[0])), range(wide.planes)) if sum(each) < 3), key=sum)
        return [
            Product([row[part][4 * group + 2 * half :][:2] for row in parts], offset(group, plane), half)
            for (part, plane), group, half in product(reversed(pairs), groups, (0, 1))
        ]

    def absorb(self, step: Step, weights: Grid) -> None:
        warp, wide, b, differences = self._warp, self._wide, self._warp.builder, self._differences
        weights = [[each * self._lift for each in row] for row in weights] if self._lift > 1 else weights
        if differences:
            differences.weigh(weights)
        kind, values = FLOAT64 if self._dtype == FLOAT64 else "bfloat16", warp.stages.place(step, wide.values)
        (products,) = multiply(warp.task, kind, values, wide.panel // TILE, [self._chain(weights)])
        for row, (sums, own) in enumerate(zip(self._sums, products, strict=True)):
            for component, (total, value) in enumerate(zip(sums, own, strict=True)):
                total.add(differences.term(row, component, value) if differences else value)
        self._steps.set(self._steps.get() + 1)
        with b.when((self._steps.get() & (_PLAIN_STEPS - 1)).equals(0)):
            for total in flattened(self._sums):
                total.settle()

    def finish(self) -> Value:
        """Whether the sums can be trusted. The parts of an infinity are NaN, and so is a masked pair that has one."""
        verdicts = self._differences.are_sound() if self._differences and not self._is_fast else []
        for total, stored in zip(flattened(self._sums), flattened(self._settled), strict=True):
            value = total.value()
            verdicts.append(abs(value) < math.inf)
            stored.set(value * self._lift**-2)
        place, lanes = self._wide.panel * self._wide.values.sections, self._warp.task.own_rows
        for start, shift, total in zip(self._starts, self._shifts, self._totals, strict=False):
            is_first = self._warp.member.equals(0)
            start.store(place * lanes, shift.get(), is_first)
            start.store((place + 1) * lanes, over_quad(total.value()), is_first)
        return reduce(Value.__and__, verdicts).cast(BOOL)
