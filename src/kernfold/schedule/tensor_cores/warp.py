"""Some rows of a warp, and their contractions with the columns of a step.

Each lane owns one row of the task, as in any other kernel. Here the quad of a row's owner works on it together.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Final, NamedTuple

from kernfold.formula import node as graph
from kernfold.formula.dtypes import INT32, INT64, ITEMSIZE
from kernfold.formula.node import COL, ROW, Node
from kernfold.schedule.evaluate import Evaluator, Scope
from kernfold.schedule.ir import GROUP_BYTES, Cell, Value
from kernfold.schedule.plan import BLOCK
from kernfold.schedule.task import Task
from kernfold.schedule.tensor_cores.packing import Point
from kernfold.schedule.tensor_cores.products import Chain, Grid, Product, combined, flattened, load_group, multiply
from kernfold.schedule.tensor_cores.sheets import OWN, QUAD, SLAB_BYTES, TILE, Format
from kernfold.schedule.tensor_cores.stages import Stages, Step
from kernfold.schedule.tensor_cores.study import Note, Packed
from kernfold.schedule.tensor_cores.tiling import slabs_at_once

# The instruction truncates, so its errors add up. After so many slabs, an ordinary sum takes over.
_CHAIN: Final = {Format.SPLIT: 2, Format.FLOAT16: 1, Format.BFLOAT16: 2, Format.DOUBLE: 4}


class Estimate(NamedTuple):
    """A contraction at one pair, and what bounds its error."""

    value: Value
    core: Value  # a distance without its sign, or the dot product of the points as they are packed
    notes: Callable[[Note], tuple[Value, Value]]


def _chain(form: Format, slabs: Sequence[tuple[int, Grid]]) -> Chain:
    """Each slab is where its columns are, and the words of its rows."""
    size = len(slabs[0][1][0]) // 2
    # A split slab has its high parts, then its low ones. Small products go first, while the sum can keep their digits.
    halves = ((1, 0), (0, 1), (0, 0)) if form is Format.SPLIT else ((0, 0), (1, 1))
    return [
        Product([words[size * of_row :][:size] for words in rows], offset, of_column)
        for of_row, of_column in halves
        for offset, rows in slabs
    ]


class Warp:
    """With one tile of rows, it takes the first or the second `half` of them."""

    def __init__(self, stages: Stages, half: Value | int = 0) -> None:
        self.stages, self.task, self.sweep, self.tiling = stages, stages.task, stages.sweep, stages.tiling
        self.builder, self.binder, notes = stages.task.builder, stages.binder, stages.study.scalars[ROW]
        self.member = self.builder.lane() & (QUAD - 1)
        self.owners = [self.builder.lane() - self.member + half * 2 + at for at in range(self.tiling.rows)]
        self.rows = [self._view(row) for row in self.from_owners(self.task.row)]
        self._positions = self.from_owners(self.task.row_position)
        self.row_values: list[dict[Node, Value]] = [{} for _ in self.rows]
        self.evaluate_for_rows(self.sweep.body.per_row)
        self._row_notes = [
            {key: notes.of_point(key, self.binder, at).gather() for key in notes.places} for at in self._positions
        ]
        self._signs = {each.leaf: self._sign(each) for each in self.sweep.contractions if each.contraction.signed}
        resident = self.sweep.contractions * (not self.tiling.streamed)
        self._resident = {each.leaf: self._row_words(each) for each in resident}

    def from_owners(self, value: Value) -> list[Value]:
        return [self.builder.intrinsic("from_lane", value.dtype, value, owner) for owner in self.owners]

    def _sign(self, packed: Packed) -> Value:
        b, point = self.builder, Point(self.task)
        factors = (point.product((each,))(b.const(0, INT32), None) for each in packed.contraction.signed)
        return reduce(Value.__mul__, ((each < 0).where(b.const(-1, each.dtype), 1) for each in factors))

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

    def columns(self) -> list[Value]:
        """The lane's, counted from the first of a step."""
        return [self.member * 2 + (tile + odd) for tile in range(0, self.tiling.step, TILE) for odd in (0, 1)]

    def scopes(self, step: Step) -> list[list[Scope]]:
        """What is known at each pair before its contractions."""
        task, nodes = self.task, self.sweep.body.columns.values
        loaded = {node: [each.cast(node.dtype) for each in self.stages.scalars(step, node)] for node in nodes}
        pairs = [task.pair_at((step.first + each.cast(INT64)).at_most(task.cols - 1)) for each in self.columns()]
        return [
            [Scope(known | {node: loaded[node][at] for node in nodes}, pair) for at, pair in enumerate(pairs)]
            for known in self.row_values
        ]

    def _products(self, form: Format, columns: Value, slabs: Sequence[tuple[int, Grid]]) -> Grid:
        # A selection allows for the errors of any chain.
        length = len(slabs) if self.stages.study.selects else _CHAIN.get(form, len(slabs))
        chains = [_chain(form, slabs[at : at + length]) for at in range(0, len(slabs), length)]
        sums = multiply(self.task, form.multiplied, columns, self.tiling.step // TILE, chains)
        return reduce(partial(combined, Value.__add__), sums)

    def _resident_products(self, packed: Packed, step: Step) -> Grid:
        resident, cores = self._resident[packed.leaf], self.task.schedule.cores
        if cores and cores.has_warpgroups and packed.format is not Format.DOUBLE:
            # NVRTC 13.0 may take a register for dead once `wgmma` has read it, although the next step needs it. So
            # the instruction gets copies, made with a 0 that the compiler cannot know.
            zero = (step.first >> 62).cast(INT32)
            resident = [[[word ^ zero for word in words] for words in slab] for slab in resident]
        slabs = [(at * self.tiling.stage * SLAB_BYTES, rows) for at, rows in enumerate(resident)]
        return self._products(packed.format, self.stages.place(step, packed.points[COL]), slabs)

    def _streamed_products(self, packed: Packed, step: Step) -> Grid:
        """A buffer has the columns' slabs, then 16 bytes for each lane of each slab of each row."""
        b, tiling, form, count = self.builder, self.tiling, packed.format, slabs_at_once(packed)
        slab_bytes, row_bytes = tiling.step * SLAB_BYTES, self.task.schedule.lanes * GROUP_BYTES
        starts = [count * slab_bytes + slab * tiling.rows * row_bytes for slab in range(count)]
        places = [range(start, start + tiling.rows * row_bytes, row_bytes) for start in starts]
        buffers, used = b.arena().advance(b.const(2 * tiling.stage_bytes, INT32)), Cell(b.const(0, INT32))

        def fetch(first: Value) -> None:
            buffer = buffers.advance(used.get())
            for slab in range(count):
                columns = self.binder.at(packed.points[COL], first + slab, step.first)
                self.stages.copy(buffer, slab * slab_bytes, columns, slab_bytes)
                for row, place in enumerate(places[slab]):
                    target = buffer.advance(b.lane() * GROUP_BYTES + place)
                    b.perform("intrinsic", target, self._row_slab(packed, first + slab, row), attr="copy_async")

        cells = [[Cell(b.const(0, packed.leaf.dtype)) for _ in range(tiling.groups * OWN)] for _ in self.rows]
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
            slabs = [
                (at * slab_bytes, [load_group(own, each, form.loaded) for each in places[at]]) for at in range(count)
            ]
            for cell, value in zip(flattened(cells), flattened(self._products(form, buffer, slabs)), strict=True):
                cell.set(cell.get() + value)
        return [[cell.get() for cell in row] for row in cells]

    def estimates(self, packed: Packed, step: Step) -> list[list[Estimate]]:
        products = (self._streamed_products if self.tiling.streamed else self._resident_products)(packed, step)
        of_columns = {note: self.stages.scalars(step, (packed.leaf, note)) for note in packed.notes[COL]}
        mean, sign = packed.contraction.mean, self._signs.get(packed.leaf)

        def estimate(row: int, column: int) -> Estimate:
            def notes(note: Note) -> tuple[Value, Value]:
                return self._row_notes[row][packed.leaf, note], of_columns[note][column]

            core = value = products[row][column]
            factor: Value | float = -2 if packed.contraction.difference else 1
            if packed.format.is_scaled:
                scale, factor = notes(Note.SCALE)
                value *= scale
            if packed.contraction.difference:
                core = value.fma(factor, reduce(Value.__add__, notes(Note.SIZE)))
                value = core * sign if sign else core
            elif mean:
                own = self._row_notes[row][packed.leaf, Note.OFFSET] if mean.depends == ROW else None
                value = value.fma(factor, -(own or of_columns[Note.OFFSET][column]))
            elif packed.format.is_scaled:
                value *= factor
            return Estimate(value, core, notes)

        return [[estimate(row, column) for column in range(len(each))] for row, each in enumerate(products)]
