"""The columns of a sweep pass through shared memory in stages. One is copied while the other is read."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from kernfold.formula.dtypes import BOOL, INT32, INT64, ITEMSIZE
from kernfold.formula.node import COL
from kernfold.schedule.ir import GROUP_BYTES, Cell, Value
from kernfold.schedule.plan.gpu import WARP
from kernfold.schedule.task import Task
from kernfold.schedule.tensor_cores.products import load_group
from kernfold.schedule.tensor_cores.sheets import GROUP, OWN, QUAD, Binder, Sheet
from kernfold.schedule.tensor_cores.study import Study, Sweep
from kernfold.schedule.tensor_cores.tiling import Tiling


class Step(NamedTuple):
    first: Value  # the position of its first column
    buffer: Value  # of its stage
    offset: Value  # within that, in columns
    # The row that the lane owns has pairs from and up to so many columns after the first. Either may lie outside.
    low: Value
    high: Value


class Stages:
    def __init__(self, task: Task, study: Study, sweep: Sweep, tiling: Tiling, panel: Value | int = 0) -> None:
        self.task, self.study, self.sweep, self.tiling = task, study, sweep, tiling
        self._b, self.binder = task.builder, Binder(task, study.sheets)
        # What a stage holds: sections of sheets.
        self._staged: list[tuple[Sheet, Value | int]] = [(study.scalars[COL].sheet, 0)]
        self._staged += [(sweep.wide.values, panel)] if sweep.wide else []
        for packed in sweep.contractions * (not tiling.streamed):
            self._staged += [(packed.points[COL], slab) for slab in range(packed.slabs)]

    def copy(self, target: Value, offset: int, source: Value, size: int) -> None:
        """Start copying, with all lanes."""
        b, lanes = self._b, self.task.schedule.lanes
        # The instruction holds only a short offset. So a warp's rounds follow each other, and share their addresses.
        rounds = next((each for each in (4, 2) if not size % (each * lanes * GROUP_BYTES)), 1)
        own = ((b.lane() & -WARP) * (rounds - 1) + b.lane()) * GROUP_BYTES
        target, source, each_turn = target.advance(own), source.advance(own), rounds * lanes * GROUP_BYTES
        for done in range(0, size, each_turn):
            with b.when(own < size - done if size - done < each_turn else b.const(True, BOOL), is_rare=False):
                for at in range(done, done + rounds * WARP * GROUP_BYTES, WARP * GROUP_BYTES):
                    places = target.advance(b.const(offset + at, INT32)), source.advance(b.const(at, INT32))
                    b.perform("intrinsic", *places, attr="copy_async")

    def _fetch(self, first: Value, buffer: Value) -> None:
        offset = 0
        for sheet, section in self._staged:
            size = self.tiling.stage * sheet.point_bytes
            self.copy(buffer, offset, self.binder.at(sheet, section, first), size)
            offset += size

    def each(self, arrive: Callable[[], None]) -> Iterator[tuple[Value, Value]]:
        """Loops over the task's columns, with each stage's first position and buffer. `arrive` must be a barrier."""
        task, b, stage, size = self.task, self._b, self.tiling.stage, self.tiling.stage_bytes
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

    def steps(self, first: Value, buffer: Value) -> Iterator[Step]:
        """Those of a stage in which the task has pairs."""
        task, b, tiling, ends = self.task, self._b, self.tiling, self.task.band()

        def within(position: Value) -> Value:
            return (position - first).at_least(0).at_most(tiling.stage).cast(INT32)

        low, high = start, stop = within(task.start), within(task.stop)
        if ends:
            low, high = within(task.row + ends[0]).at_least(start), within(task.row + ends[1] + 1).at_most(stop)
        for offset in b.loop(start & -tiling.step, stop, tiling.step):
            yield Step(first + offset.cast(INT64), buffer, offset, low - offset, high - offset)

    def is_edge(self, step: Step) -> Value:
        """Whether some row of the warp lacks some pair of the step."""
        is_edge = (step.low > 0) | (step.high < self.tiling.step)
        return self._b.on_any_row(is_edge) if self.task.band() else is_edge

    def place(self, step: Step, sheet: Sheet) -> Value:
        """Where the sheet's first section has the step's first column."""
        before = self._staged[: [each for each, _ in self._staged].index(sheet)]
        start = self.tiling.stage * sum(each.point_bytes for each, _ in before)
        return step.buffer.advance(step.offset * sheet.point_bytes + start)

    def scalars(self, step: Step, key: Hashable) -> list[Value]:
        """One for each of the lane's columns."""
        b, scalars, values = self._b, self.study.scalars[COL], list[Value]()
        for group in range(self.tiling.groups):
            start = self.place(step, scalars.sheet).advance(b.const(group * GROUP * scalars.sheet.point_bytes, INT32))
            own, dtype = scalars.of_group(key, start).advance((b.lane() & (QUAD - 1)) * OWN), scalars.places[key][1]
            for offset in range(0, OWN * ITEMSIZE[dtype], GROUP_BYTES):
                values += load_group(own, offset, dtype)
        return values
