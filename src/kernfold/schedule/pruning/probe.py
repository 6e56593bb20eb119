"""An estimate of the share of the tiles that a pruned call would visit, before anything is sorted.

Each task folds a few rows over a few columns. It then tests each column again, in a box as large as a tile and a task's
rows would take up together if the points were even. Each lane writes how many of them matter to `counts`.
"""

from collections.abc import Iterator
from typing import Final

from kernfold.formula.dtypes import BOOL, FLOAT32, INT32, INT64
from kernfold.formula.enclosure import end_of
from kernfold.formula.node import COL, ROW, Node
from kernfold.problem.problem import Problem
from kernfold.problem.reductions import KMin, Max, Min
from kernfold.schedule.accumulators.allowance import FEWEST_CLAIMANTS
from kernfold.schedule.ir import Cell, Kernel, Library, Program, Value
from kernfold.schedule.plan import Schedule
from kernfold.schedule.plan.pruning import PROBE_TASKS
from kernfold.schedule.pruning.bounded import BoundedFolding
from kernfold.schedule.pruning.spread import Spread
from kernfold.schedule.pruning.task import ItemTask, PrunedTask, narrow
from kernfold.schedule.task import Pair
from kernfold.schedule.tiles import DirectColumns, StagedColumns

_SPREAD_SAMPLES: Final = 16
# A task's rows reach less far than the box around them does. Measured on even points.
_ROW_REACH: Final = 0.5
# Instructions of the bounds. Beyond, unrolling only adds to the time to compile.
_MOST_UNROLLED: Final = 200


class _Task(PrunedTask):
    def __init__(self, problem: Problem, schedule: Schedule, library: Library) -> None:
        super().__init__(problem, schedule, library)
        b = self.builder
        self.record = number = b.task()
        self.segment = (
            self.table("probed", INT64).advance(number).load() if self.tiling.segmented else b.const(0, INT64)
        )
        self.lane = number * schedule.lanes + b.lane().cast(INT64)
        self.row = self.point_at(ROW, self.sample(ROW, self.segment, self.lane))
        self.start, self.stop = b.const(0, INT64), self.size("samples")
        self._enter_batch((number * 2 + 1) * self.batches / (2 * PROBE_TASKS))

    def pair_at(self, position: Value) -> Pair:
        return Pair(self.point_at(COL, self.sample(COL, self.segment, self.record * self.stop + position)), position)


class _Probe(BoundedFolding):
    task: _Task

    def __init__(self, task: _Task, problem: Problem) -> None:
        # Among so few columns, the best one stands for the best k.
        reductions = [
            (Max if each.largest_wins else Min)(each.formulas) if isinstance(each, KMin) else each
            for each in problem.reductions
        ]
        super().__init__(task, problem, reductions)
        kind = StagedColumns if task.schedule.tile else DirectColumns
        self._columns = kind(task, self._body, self._evaluator, self._row_values)

    def _tiles(self) -> Iterator[tuple[Value, Value]]:
        """The first column of each, and their number. A lone tile is staged just once."""
        task, b, length = self.task, self.task.builder, self._columns.length
        for first in b.loop(0, task.stop, length):
            with b.when(task.stop > length):
                self._columns.prepare(first)
            yield first, narrow((task.stop - first).at_most(length))

    def _coordinates(self, position: Value) -> list[Value]:
        known = self._scope(self.task.start, position, 0).known
        return [known[col].cast(self._study.coordinate_dtype) for _, col in self._study.coordinates]

    def _margin(self) -> Value:
        task, b, width = self.task, self.task.builder, len(self._study.coordinates)
        spread = Spread(b, self._study.coordinate_dtype)
        for position in b.loop(0, _SPREAD_SAMPLES):
            spread.add(self._coordinates(position), self._coordinates(position + _SPREAD_SAMPLES))

        def side(axis: int, name: str) -> Value:
            """Of the cube that so many even points take up, as a share of that of all."""
            share = task.size(name).cast(FLOAT32) / task.extent_of(axis, task.segment)[1].cast(FLOAT32)
            return b.op("exp2", b.op("log2", share) * (1 / width))

        of_rows, of_leaf = side(ROW, "rows_per_task"), side(COL, "leaf")
        # Even points are typically this share of the side of their cube apart.
        apart = width / (width + 3)
        return spread.typical() * ((of_rows * _ROW_REACH + of_leaf) * (0.5 / apart)).cast(self._study.coordinate_dtype)

    def visit_columns(self) -> None:
        task, body, b = self.task, self._body, self.task.builder
        self._columns.prepare(task.start)
        margin, needed = self._margin(), Cell(b.const(0, INT32))
        unroll = 4 if self._study.instructions <= _MOST_UNROLLED else 1
        for first, count in self._tiles():
            for position in b.loop(0, count, unroll=unroll):
                self._absorb(first, position, 1, body.fast_per_pair, body.fast)
                self._settle()
        # A leaf, on the scale of sums that have only the sample's terms.
        weight = (task.size("leaf") * task.stop).cast(FLOAT32) / task.extent_of(COL, task.segment)[1].cast(FLOAT32)
        coordinates = {col for _, col in self._study.coordinates}
        for first, count in self._tiles():
            for position in b.loop(0, count, unroll=unroll):
                scope = self._scope(first, position, 0)
                ends: dict[Node, Value] = {}
                for value in body.columns.values:
                    low = high = scope.known[value]
                    if value in coordinates:
                        low, high = low - margin.cast(value.dtype), high + margin.cast(value.dtype)
                    ends |= {end_of(value, False): low, end_of(value, True): high}
                index = (first + position.cast(INT64)).cast(task.schedule.index_dtype)
                matters, _ = self._test(ends, index, weight, b.const(FEWEST_CLAIMANTS, FLOAT32), b.const(True, BOOL))
                needed.set(needed.get() + matters.cast(INT32))
        task.table("counts", INT32).advance(task.lane).store(0, needed.get(), b.const(True, BOOL))


def _verdict(task: ItemTask, lanes: int) -> Kernel:
    """Opens the gate if pruning pays, for a caller that cannot wait to read the counts."""
    b, counts = task.builder, task.table("counts", INT32)
    total = Cell(b.const(0, INT64), varying=False)
    for lane in b.loop(0, PROBE_TASKS * lanes, unroll=16):
        total.set(total.get() + counts.advance(lane).load().cast(INT64))
    task.table("gate", INT32).store(0, (total.get() <= task.size("most_needed")).cast(INT32))
    return task.kernel("verdict")


def build_program(problem: Problem, schedule: Schedule, library: Library) -> Program:
    probe = _Probe(_Task(problem, schedule, library), problem)
    probe.visit_columns()
    verdict = _verdict(ItemTask(problem, schedule, library), schedule.lanes)
    return Program([probe.kernel("probe", wants_registers=True), verdict], 0, False)
