"""A warp's share of one sweep: its rows, the stages of columns that pass by, and their contractions.

Each lane owns one row of the task, as in any other kernel. Here the quad of a row's owner works on it together.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import Final, NamedTuple, TypeVar

from kernfold.formula import node as graph
from kernfold.formula.dtypes import INT32, INT64, ITEMSIZE
from kernfold.formula.node import COL, ROW, Node
from kernfold.schedule.evaluate import Evaluator, Scope
from kernfold.schedule.ir import GROUP_BYTES, Cell, Value
from kernfold.schedule.plan import BLOCK
from kernfold.schedule.task import Task
from kernfold.schedule.tensor_cores.sheets import GROUP, OWN, QUAD, SLAB_BYTES, Binder, Format, Sheet
from kernfold.schedule.tensor_cores.study import Note, Packed, Study, Sweep
from kernfold.schedule.tensor_cores.tiling import Tiling, slabs_at_once

# For each of a lane's rows, a value for each of its columns in a step.
Grid = list[list[Value]]
Item = TypeVar("Item")

# The instruction truncates, so its errors add up. After so many components, or else 32, an ordinary sum takes over.
# Products of bfloat16 have few digits to lose.
_CHAIN_WIDTH: Final = {Format.BFLOAT16: 64}
# Tiles of 8 columns whose products are under way together.
_INTERLEAVED: Final = 2


def load_group(pointer: Value, offset: int, dtype: str) -> list[Value]:
    """16 bytes, from so many bytes on."""
    b = pointer.builder
    source = pointer.cast("*uint8").advance(b.const(offset, INT32)).cast(f"*{dtype}")
    return b.intrinsic_group("load_group", dtype, GROUP_BYTES // ITEMSIZE[dtype], source)


def multiplied(name: str, rows: Sequence[Sequence[Value]], column: Sequence[Value], sums: list[Value]) -> list[Value]:
    """One instruction. `rows` holds the words of the lane's two rows, and `sums` two columns of each of those."""
    words = [word for both in zip(*rows, strict=True) for word in both]
    return sums[0].builder.intrinsic_group(name, sums[0].dtype, 4, *words, *column, *sums)


class Step(NamedTuple):
    first: Value  # the position of its first column
    buffer: Value  # of its stage
    offset: Value  # within that, in columns


class Estimate(NamedTuple):
    """A contraction at one pair, and what bounds its error."""

    value: Value
    product: Value  # of the points as they are packed
    notes: Callable[[Note], tuple[Value, Value]]


class Warp:
    """With one tile of rows, it takes the first or the second `half` of them."""

    def __init__(
        self, task: Task, study: Study, sweep: Sweep, tiling: Tiling, half: Value | None, panel: Value | None
    ) -> None:
        self.task, self.sweep, self.tiling, self._study, self._panel = task, sweep, tiling, study, panel
        self.builder = b = task.builder
        self.binder, lane = Binder(task, study.sheets), b.lane()
        self.member = lane & (QUAD - 1)
        first_owner = lane - self.member
        self.owners = [(first_owner + half * 2 if half else first_owner) + at for at in range(tiling.rows)]
        self.rows = [self._view(row) for row in self.from_owners(task.row)]
        self._positions = self.from_owners(task.row_position)
        self.row_values: list[dict[Node, Value]] = [{} for _ in self.rows]
        self.evaluate_for_rows(sweep.body.per_row)
        self._row_notes = [
            {key: study.scalars[ROW].of_point(key, self.binder, at).gather() for key in study.scalars[ROW].places}
            for at in self._positions
        ]
        self._resident = {each.leaf: self._row_words(each) for each in sweep.contractions * (not tiling.streamed)}
        # The sections of a stage, each with the bytes of a column that come before it.
        self._staged: list[tuple[Sheet, Value | int]] = [(study.scalars[COL].sheet, 0)]
        self._staged += [(sweep.wide.values, panel or 0)] if sweep.wide else []
        for packed in sweep.contractions * (not tiling.streamed):
            self._staged += [(packed.points[COL], slab) for slab in range(packed.slabs)]

    def from_owners(self, value: Value) -> list[Value]:
        return [self.builder.intrinsic("from_lane", value.dtype, value, owner) for owner in self.owners]

    def _view(self, row: Value) -> Task:
        view = copy.copy(self.task)
        view.row, view.schedule = row, replace(self.task.schedule, block=BLOCK)
        return view

    def _row_slab(self, packed: Packed, slab: Value | int, row: int) -> Value:
        return self.binder.at(packed.points[ROW], slab, self._positions[row]).advance(self.member * GROUP_BYTES)

    def _row_words(self, packed: Packed) -> list[Grid]:
        """Of each slab. They are loaded singly: an instruction takes those of two rows in neighbouring registers."""
        dtype, found = packed.format.loaded, list[Grid]()
        for slab in range(packed.slabs):
            starts = (self._row_slab(packed, slab, row).cast(f"*{dtype}") for row in range(self.tiling.rows))
            found.append([[start.gather(at) for at in range(GROUP_BYTES // ITEMSIZE[dtype])] for start in starts])
        return found

    def evaluate(self, row: int, roots: Sequence[Node], scope: Scope) -> list[Value]:
        return Evaluator(self.rows[row]).values_of(roots, scope)

    def evaluate_for_rows(self, roots: Sequence[Node]) -> None:
        """Whatever under the `roots` is the same at all columns."""
        nodes = [node for node in graph.walk(roots) if not node.depends & COL]
        for row, known in enumerate(self.row_values):
            self.evaluate(row, nodes, Scope(known))

    def _copy(self, target: Value, offset: int, source: Value, size: int) -> None:
        b, each_round = self.builder, self.task.schedule.lanes * GROUP_BYTES
        for done in range(0, size, each_round):
            at = b.lane() * GROUP_BYTES + done
            with b.when(at < size if size - done < each_round else b.const(True, "bool"), is_rare=False):
                b.perform("intrinsic", target.advance(at + offset), source.advance(at), attr="copy_async")

    def _staged_at(self, sheet: Sheet) -> int:
        """The bytes of a stage before the sheet's first section."""
        before = self._staged[: [each for each, _ in self._staged].index(sheet)]
        return self.tiling.stage * sum(each.point_bytes for each, _ in before)

    def _fetch(self, first: Value, buffer: Value) -> None:
        offset = 0
        for sheet, section in self._staged:
            size = self.tiling.stage * sheet.point_bytes
            self._copy(buffer, offset, self.binder.at(sheet, section, first), size)
            offset += size

    def stages(self, arrive: Callable[[], None]) -> Iterator[tuple[Value, Value]]:
        """Loops over the task's columns, with each stage's first position and buffer. `arrive` must be a barrier."""
        task, b, stage, size = self.task, self.builder, self.tiling.stage, self.tiling.stage_bytes
        for _ in task.whole_spans():
            start, used = task.start & -stage, Cell(b.const(0, INT32))
            b.barrier()
            with b.when(task.start < task.stop, is_rare=False):
                self._fetch(start, b.arena())
            for first in b.loop(start, (task.start < task.stop).where(task.stop, start), stage):
                b.perform("intrinsic", attr="await_copies")
                arrive()
                buffer = b.arena().advance(used.get())
                used.set(-used.get() + size)
                with b.when(first + stage < task.stop, is_rare=False):
                    self._fetch(first + stage, b.arena().advance(used.get()))
                yield first, buffer

    def window(self, row: Value, first: Value) -> tuple[Value, Value]:
        """The row has pairs from and up to so many columns after `first`, within a step."""
        task, ends = self.task, self.task.band()
        low, high = task.start, task.stop
        if ends:
            low, high = low.at_least(row + ends[0]), high.at_most(row + ends[1] + 1)
        low, high = ((each - first).at_least(0).at_most(self.tiling.step).cast(INT32) for each in (low, high))
        return low, high

    def steps(self, first: Value, buffer: Value) -> Iterator[Step]:
        """Those of a stage in which the warp has pairs."""
        b, tiling = self.builder, self.tiling
        if tiling.streamed:
            yield Step(first, buffer, b.const(0, INT32))
            return
        for offset in b.loop(0, tiling.stage, tiling.step):
            step = Step(first + offset.cast(INT64), buffer, offset)
            low, high = self.window(self.task.row, step.first)
            with b.when(b.on_any_row(low < high), is_rare=False):
                yield step

    def staged(self, step: Step, sheet: Sheet) -> Value:
        """Where the sheet's first section has the step's first column."""
        return step.buffer.advance(step.offset * sheet.point_bytes + self._staged_at(sheet))

    def columns(self) -> list[Value]:
        """The lane's, counted from the first of a step."""
        return [self.member * 2 + (at + 8 * tile) for tile in range(self.tiling.step // 8) for at in (0, 1)]

    def column_scalars(self, step: Step, key: Hashable) -> list[Value]:
        scalars, values = self._study.scalars[COL], list[Value]()
        for group in range(self.tiling.groups):
            start = self.staged(step, scalars.sheet).advance(
                self.builder.const(group * GROUP * scalars.sheet.point_bytes, INT32)
            )
            own, dtype = scalars.of_group(key, start).advance(self.member * OWN), scalars.places[key][1]
            for offset in range(0, OWN * ITEMSIZE[dtype], GROUP_BYTES):
                values += load_group(own, offset, dtype)
        return values

    def scopes(self, step: Step) -> list[list[Scope]]:
        """What is known at each pair before its contractions."""
        task, nodes = self.task, self.sweep.body.columns.values
        loaded = {node: [each.cast(node.dtype) for each in self.column_scalars(step, node)] for node in nodes}
        pairs = [task.pair_at((step.first + each.cast(INT64)).at_most(task.cols - 1)) for each in self.columns()]
        return [
            [Scope(known | {node: loaded[node][at] for node in nodes}, pair) for at, pair in enumerate(pairs)]
            for known in self.row_values
        ]

    def _chain(self, form: Format, rows: Sequence[Grid], columns: Value, slab_bytes: int, sums: Grid | None) -> Grid:
        """`sums` plus the products of some slabs. `rows` has the words of each, and `columns` points to the first."""
        b, tiles, found = self.builder, self.tiling.step // 8, [list[Value]() for _ in self.rows]
        front, back = slice(2), slice(2, 4)
        if form is Format.SPLIT:
            # The small products go first, while the sum is small enough to keep their digits.
            order = [
                (slab, *parts) for parts in ((back, front), (front, back), (front, front)) for slab in range(len(rows))
            ]
        else:
            steps = (slice(1), slice(1, 2)) if form is Format.DOUBLE else (front, back)
            order = [(slab, words, words) for slab in range(len(rows)) for words in steps]
        own = columns.advance((b.lane() & 31) * GROUP_BYTES)
        for start in range(0, tiles, _INTERLEAVED):
            some = range(start, start + _INTERLEAVED)
            loaded = {
                (slab, tile): load_group(own, slab * slab_bytes + tile * 8 * SLAB_BYTES, form.loaded)
                for slab, tile in product(range(len(rows)), some)
            }
            chains = {key: [b.const(0, form.summed)] * 4 for key in product(some, range(0, len(self.rows), 2))}
            for (slab, of_row, of_column), (tile, row) in product(order, chains):
                both = [words[of_row] for words in rows[slab][row : row + 2]]
                chains[tile, row] = multiplied(form.product, both, loaded[slab, tile][of_column], chains[tile, row])
            for (_, row), chain in chains.items():
                found[row] += chain[:2]
                found[row + 1] += chain[2:]
        return [[*map(Value.__add__, *both)] for both in zip(sums, found, strict=True)] if sums else found

    def _resident_products(self, packed: Packed, step: Step) -> Grid:
        form, rows, slab_bytes = packed.format, self._resident[packed.leaf], self.tiling.stage * SLAB_BYTES
        length = len(rows) if form is Format.ROUNDED or self._study.selects else _CHAIN_WIDTH.get(form, 32) // form.slab
        start, sums = self.staged(step, packed.points[COL]), None
        for slab in range(0, len(rows), length):
            columns = start.advance(self.builder.const(slab * slab_bytes, INT32))
            sums = self._chain(form, rows[slab : slab + length], columns, slab_bytes, sums)
        assert sums
        return sums

    def _streamed_products(self, packed: Packed, step: Step) -> Grid:
        """A buffer has the columns' slabs, then 16 bytes for each lane of each slab of each row."""
        b, tiling, form, count = self.builder, self.tiling, packed.format, slabs_at_once(packed)
        slab_bytes, row_bytes = tiling.step * SLAB_BYTES, self.task.schedule.lanes * GROUP_BYTES
        places = [
            [count * slab_bytes + (slab * tiling.rows + row) * row_bytes for row in range(tiling.rows)]
            for slab in range(count)
        ]
        buffers, used = b.arena().advance(b.const(2 * tiling.stage_bytes, INT32)), Cell(b.const(0, INT32))

        def fetch(first: Value) -> None:
            buffer = buffers.advance(used.get())
            for slab in range(count):
                self._copy(
                    buffer, slab * slab_bytes, self.binder.at(packed.points[COL], first + slab, step.first), slab_bytes
                )
                for row, place in enumerate(places[slab]):
                    target = buffer.advance(b.lane() * GROUP_BYTES + place)
                    b.perform("intrinsic", target, self._row_slab(packed, first + slab, row), attr="copy_async")

        cells = [[Cell(b.const(0, form.summed)) for _ in range(tiling.groups * OWN)] for _ in self.rows]
        b.barrier()
        fetch(b.const(0, INT32))
        for first in b.loop(0, packed.slabs, count):
            b.perform("intrinsic", attr="await_copies")
            b.barrier()
            buffer = buffers.advance(used.get())
            used.set(-used.get() + tiling.stream_bytes)
            with b.when(first + count < packed.slabs, is_rare=False):
                fetch(first + count)
            own = buffer.advance(b.lane() * GROUP_BYTES)
            rows = [[load_group(own, place, form.loaded) for place in slab] for slab in places]
            sums = self._chain(form, rows, buffer, slab_bytes, [[cell.get() for cell in row] for row in cells])
            for cell, value in zip(flattened(cells), flattened(sums), strict=True):
                cell.set(value)
        return [[cell.get() for cell in row] for row in cells]

    def estimates(self, packed: Packed, step: Step) -> list[list[Estimate]]:
        products = (self._streamed_products if self.tiling.streamed else self._resident_products)(packed, step)
        of_columns = {note: self.column_scalars(step, (packed.leaf, note)) for note in packed.notes[COL]}
        mean = packed.contraction.mean

        def estimate(row: int, column: int) -> Estimate:
            def notes(note: Note) -> tuple[Value, Value]:
                return self._row_notes[row][packed.leaf, note], of_columns[note][column]

            value = products[row][column]
            factor: Value | float = -2 if packed.contraction.difference else 1
            if packed.format.is_scaled:
                scale, factor = notes(Note.SCALE)
                value *= scale
            if packed.contraction.difference:
                value = value.fma(factor, reduce(Value.__add__, notes(Note.SIZE)))
            elif mean:
                own = self._row_notes[row][packed.leaf, Note.OFFSET] if mean.depends == ROW else None
                value = value.fma(factor, -(own or of_columns[Note.OFFSET][column]))
            elif packed.format.is_scaled:
                value *= factor
            return Estimate(value, products[row][column], notes)

        return [[estimate(row, column) for column in range(len(each))] for row, each in enumerate(products)]


def flattened(grid: Sequence[Sequence[Item]]) -> list[Item]:
    return [each for row in grid for each in row]
