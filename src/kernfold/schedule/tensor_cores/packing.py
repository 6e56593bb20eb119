"""The kernels that fill the sheets: one finds the centres, and one packs the points."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Final

from kernfold.formula.arithmetic import Arithmetic
from kernfold.formula.dtypes import FLOAT32, FLOAT64, INT32, INT64, SMALLEST_NORMAL
from kernfold.formula.node import COL, ROW, Node
from kernfold.formula.scalars import scalarise
from kernfold.problem.matrix_form import Factors
from kernfold.problem.problem import Problem
from kernfold.schedule.compensated import CompensatedSum
from kernfold.schedule.evaluate import Evaluator, Scope
from kernfold.schedule.ir import GROUP_BYTES, Builder, Cell, Kernel, Library, Value
from kernfold.schedule.plan import Schedule
from kernfold.schedule.storage import widened
from kernfold.schedule.task import Pair, Task, quotient_and_rest
from kernfold.schedule.tensor_cores.sheets import GROUP, LIFT, PADDING, QUAD, SLAB_BYTES, TILE, Binder, Format, Sheet
from kernfold.schedule.tensor_cores.study import Note, Packed, PackedSum, Study

LANES: Final = GROUP * QUAD
# Of a point's largest component, with the bias. Scaling takes that to `2 ** _SCALED` or more, and under twice that.
_LEAST_EXPONENT: Final = 27
_SCALED: Final = 14
# With a larger component, a sum may overflow on its way, directly or here.
_LARGEST_SAFE: Final = {FLOAT32: 2.0**55, FLOAT64: 2.0**500}
# From the error of a scaled component to the scaled dot product of which it could change a few last places.
_HARM: Final = 2.0**36


def centres(study: Study) -> dict[Sheet, Node]:
    """With the columns of each."""
    users = [(each.centre, each.contraction.difference) for each in study.contractions]
    users += [(sweep.wide.centre, sweep.wide.term.difference) for sweep in study.sweeps if sweep.wide]
    return {sheet: difference.col for sheet, difference in users if sheet and difference}


class Point:
    """Reads the operands of one point for each lane."""

    def __init__(self, task: Task, pair: Pair | None = None) -> None:
        self._task, self._pair = task, pair
        self._scope = Scope({}, pair)

    def component(self, leaf: Node, at: Value) -> Value:
        slot, axes, stored = leaf.attr
        pointer = self._task.point(slot, axes, leaf.size, self._pair).advance(at.at_most(leaf.size - 1))
        return widened(pointer.gather(), stored)

    def evaluate(self, roots: Sequence[Node]) -> list[Value]:
        return Evaluator(self._task).values_of(roots, self._scope)

    def product(self, factors: Factors, has_root: bool = False) -> Callable[[Value, Value | None], Value]:
        """The function that multiplies a value, or else 1, by one component of the factors or of their square root."""
        scalars = [node for node, _ in factors if node.size == 1]
        lowered = [node for (node,) in scalarise(scalars)]
        known = dict(zip(scalars, self.evaluate([*map(Arithmetic(lowered).exact, lowered)]), strict=True))

        def times(at: Value, value: Value | None) -> Value:
            for (node, divides), count in Counter(factors).items():
                factor = known.get(node) or self.component(node, at)
                whole, odd = divmod(count, 1 + has_root)
                # `Contraction.signed` restores a scalar's sign. A negative component gives NaN, and so a direct sum.
                roots = [at.builder.op("sqrt", abs(factor) if node.size == 1 else factor) for _ in range(odd)]
                for each in [factor] * whole + roots:
                    value = value or at.builder.const(1, each.dtype)
                    value = value / each if divides else value * each
            assert value
            return value

        return times


class _PackingTask(Task):
    def __init__(self, library: Library, problem: Problem, schedule: Schedule, study: Study) -> None:
        super().__init__(Builder(library), problem, schedule, 1)
        self.study = study
        self.number, batch = quotient_and_rest(self.builder.task(), self.batches)
        self._enter_batch(batch)
        self.binder = Binder(self, study.sheets)

    def point_at(self, side: int, position: Value) -> Point:
        walk, index = self.schedule.walk, position.at_most((self.rows if side == ROW else self.cols) - 1)
        if walk and (walk.sorted_rows if side == ROW else walk.sorted_cols):
            table = self.layout.table("row_order" if side == ROW else "col_order")
            index = self.builder.argument(table, f"*{INT64}").advance(index).gather()
        self.row = index
        return Point(self, Pair(index, index))

    def kernel(self, name: str) -> Kernel:
        return Kernel(name, LANES, self.layout.count, False, 0, self.builder.body)


def centring_kernel(library: Library, problem: Problem, schedule: Schedule, study: Study) -> Kernel:
    """A task takes one component's median over a sample. Unlike a mean it ignores outliers, and keeps zeros sparse."""
    task = _PackingTask(library, problem, schedule, study)
    b, at, lane = task.builder, task.number, task.builder.lane()
    point = task.point_at(COL, lane.cast(INT64) * task.cols / LANES)
    for sheet, leaf in centres(study).items():
        sample, value = b.shared(leaf.dtype, LANES), point.component(leaf, at)
        value = (abs(value) < math.inf).where(value, 0)
        sample.store_lanes(0, value)
        b.barrier()
        rank = Cell(b.const(0, INT32))
        for other in b.loop(0, LANES, unroll=8):
            rival = sample.advance(other).load()
            rank.set(rank.get() + ((rival < value) | (rival.equals(value) & (other < lane))).cast(INT32))
        centre = task.binder.at(sheet).cast(f"*{leaf.dtype}").advance(at)
        centre.store(0, value, rank.get().equals(LANES // 2) & (at < leaf.size))
    return task.kernel("centre")


def centred(point: Point, leaf: Node, centre: Value, at: Value) -> Value:
    return point.component(leaf, at) - centre.cast(f"*{leaf.dtype}").advance(at.at_most(leaf.size - 1)).gather()


def over_quad(value: Value, join: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    b = value.builder
    for bit in (1, 2):
        value = join(value, b.intrinsic("from_lane", value.dtype, value, b.lane() ^ bit))
    return value


def two_halves(kind: str, values: Sequence[Value]) -> list[Value]:
    b = values[0].builder
    return [b.intrinsic(f"two_{kind}", INT32, *values[at : at + 2]) for at in range(0, len(values), 2)]


def _store(slab: Value, number: Value, parts: Sequence[Value], is_column: bool) -> None:
    """The lane's share of the slab of a point, which has that number. `products` says how a tile of columns lies."""
    b, member = slab.builder, slab.builder.lane() & (QUAD - 1)
    if is_column and parts[0].dtype == INT32:
        start = slab.cast(f"*{INT32}").advance(member - (number.cast(INT32) & (TILE - 1)) * (SLAB_BYTES // 4 - QUAD))
        for at, part in enumerate(parts):
            start.store(at * TILE * QUAD, part)
    else:
        own = slab.advance(member * GROUP_BYTES).cast(f"*{parts[0].dtype}")
        b.perform("intrinsic", own, *parts, attr="store_group")


class _ContractionPacker:
    """A quad packs one point."""

    def __init__(self, task: _PackingTask, packed: Packed, side: int, position: Value) -> None:
        self._task, self._packed, self._side, self._position = task, packed, side, position
        self._b, self._dtype, contraction = task.builder, packed.leaf.dtype, packed.contraction
        self._point, self._member = task.point_at(side, position), task.builder.lane() & (QUAD - 1)
        # One side of a dot product takes the factors that are the same for all pairs.
        home = contraction.mean.depends if contraction.mean else ROW
        factors = tuple(each for each in contraction.factors if (each.node.depends or home) == side)
        is_distance = contraction.difference is not None
        self._times = self._point.product(contraction.factors if is_distance else factors, has_root=is_distance)

    def _slabs(self) -> Iterator[tuple[Value, list[Value], list[Value]]]:
        """A loop over each slab, the numbers of the lane's components in it, and their values."""
        packed, (_, _, difference, _), width = self._packed, self._packed.contraction, self._packed.contraction.width
        own, centre = packed.format.slab // QUAD, packed.centre and self._task.binder.at(packed.centre)
        for slab in self._b.loop(0, packed.slabs):
            numbers = [slab * packed.format.slab + self._member * own + at for at in range(own)]
            values = (
                self._times(at, difference and centre and centred(self._point, difference.on(self._side), centre, at))
                for at in numbers
            )
            yield slab, numbers, [(at < width).where(each, 0) for at, each in zip(numbers, values, strict=True)]

    def _largest(self) -> Value:
        """NaN if a component is."""

        def larger(held: Value, other: Value) -> Value:
            return ((other <= held) | ~held.equals(held)).where(held, other)

        largest = Cell(self._b.const(0, self._dtype))
        for _, _, values in self._slabs():
            largest.set(reduce(larger, map(abs, values), largest.get()))
        return over_quad(largest.get(), larger)

    def _words(self, values: list[Value], loss: Cell) -> list[Value]:
        b, form = self._b, self._packed.format
        if form is not Format.SPLIT:
            return values if form is Format.DOUBLE else two_halves(form.multiplied, values)
        highs = [b.op("round_to_float16", value) for value in values]
        lows = [value - high for value, high in zip(values, highs, strict=True)]
        for value, low in zip(values, lows, strict=True):
            loss.set(loss.get() + (abs(value) < 1).where(abs(low - b.op("round_to_float16", low)), 0))
        return two_halves("float16", highs + lows)

    def pack(self) -> None:
        b, packed, side, binder, largest = self._b, self._packed, self._side, self._task.binder, self._largest()
        form, (_, _, difference, mean), zero = packed.format, packed.contraction, b.const(0, self._dtype)
        scale = inverse = b.const(1, self._dtype)
        if self._dtype == FLOAT32:
            exponent = (largest.bits_as(INT32) >> 23).at_least(_LEAST_EXPONENT).at_most(254) - _SCALED
            scale, inverse = ((each << 23).bits_as(FLOAT32) for each in (exponent, -exponent + 254))
        squares, offset, loss = CompensatedSum(zero), CompensatedSum(zero), Cell(zero)
        for slab, numbers, values in self._slabs():
            scaled = [value * inverse for value in values]
            squares.add_products((each, each) for each in scaled)
            squares.settle()
            if mean and mean.depends == side:
                offset.add_products(zip(values, (self._point.component(mean, at) for at in numbers), strict=True))
                offset.settle()
            place = binder.at(packed.points[side], slab, self._position)
            _store(place, self._position, self._words(scaled if form.is_scaled else values, loss), side == COL)
        # Added in float64, the quad's shares round once.
        total = over_quad(squares.value().cast(FLOAT64)).cast(self._dtype)
        if difference:
            size = total * scale * scale
        elif self._dtype == FLOAT32:
            size = b.op("sqrt", total).at_least(2.0**_SCALED) * scale
        else:
            size = largest * math.sqrt(packed.contraction.width) + SMALLEST_NORMAL[FLOAT64]
        is_safe = largest < _LARGEST_SAFE[self._dtype]
        notes = {
            Note.SCALE: scale * -2 if difference and side == COL else scale,
            Note.SIZE: is_safe.where(size, math.nan),
            Note.LOSS: is_safe.where(over_quad(loss.get()) * _HARM, math.nan),
            Note.OFFSET: over_quad(offset.value()),
        }
        for note in packed.notes[side]:
            place = self._task.study.scalars[side].of_point((packed.leaf, note), binder, self._position)
            place.store(0, notes[note], self._member.equals(0))


def _pack_values(task: _PackingTask, wide: PackedSum, first: Value) -> None:
    """A quad packs one component of the group's columns at a time."""
    b, term, member = task.builder, wide.term, task.builder.lane() & (QUAD - 1)
    columns = (first + (member * 2 + (8 * eighth + at)).cast(INT64) for eighth in range(GROUP // 8) for at in (0, 1))
    points, factors = [task.point_at(COL, each) for each in columns], term.factors
    products = [point.product(tuple(each for each in factors if each.node.depends == COL)) for point in points]
    centre = wide.centre and task.binder.at(wide.centre)
    for component in b.loop(b.lane() >> 2, wide.panel * wide.values.sections, GROUP):
        panel, within = quotient_and_rest(component, b.const(wide.panel, INT32))
        values = [
            times(component, term.difference and centre and centred(point, term.difference.col, centre, component))
            for point, times in zip(points, products, strict=True)
        ]
        values = [value if value.dtype == FLOAT64 else value * LIFT for value in values]
        start = task.binder.at(wide.values, panel, first).advance(within * SLAB_BYTES)
        for plane in range(wide.planes):
            parts = values[2 * plane : 2 * plane + 2]
            if term.weight.dtype == FLOAT32:
                rounded = [b.op("round_to_bfloat16", value) for value in values]
                values = [value - part for value, part in zip(values, rounded, strict=True)]
                parts = two_halves("bfloat16", rounded)
            _store(start.advance(b.const(plane * wide.panel * SLAB_BYTES, INT32)), within, parts, is_column=True)


def packing_kernel(library: Library, problem: Problem, schedule: Schedule, study: Study) -> Kernel:
    """A task takes one group of points. Those of the columns come first."""
    task = _PackingTask(library, problem, schedule, study)
    b, first = task.builder, task.number * GROUP
    of_rows = first - ((task.cols + (PADDING - 1)) & -PADDING)
    with b.when(of_rows >= 0, is_rare=False):
        for packed in study.contractions:
            _ContractionPacker(task, packed, ROW, of_rows + (b.lane() >> 2).cast(INT64)).pack()
    with b.when(of_rows < 0, is_rare=False):
        position = first + (b.lane() >> 2).cast(INT64)
        for packed in study.contractions:
            _ContractionPacker(task, packed, COL, position).pack()
        nodes = [key for key in study.scalars[COL].places if isinstance(key, Node)]
        for node, value in zip(nodes, task.point_at(COL, position).evaluate(nodes), strict=True):
            place = study.scalars[COL].of_point(node, task.binder, position)
            place.store(0, value.cast(place.dtype[1:]), (b.lane() & (QUAD - 1)).equals(0))
        for sweep in study.sweeps:
            if sweep.wide:
                _pack_values(task, sweep.wide, first)
    return task.kernel("pack")
