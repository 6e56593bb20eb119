"""The fold over sorted points. A task walks the tree outward from the leaf at its own rows, skipping what it can.

It writes the number of leaves that it visited to `counts`.
"""

from collections.abc import Iterator

from kernfold.formula.dtypes import INT32, INT64
from kernfold.formula.enclosure import end_of
from kernfold.formula.node import COL, ROW, Node
from kernfold.problem.problem import Problem
from kernfold.schedule.accumulators.allowance import claimants_after
from kernfold.schedule.body import ColumnWork, Inputs
from kernfold.schedule.evaluate import Scope
from kernfold.schedule.ir import Cell, Library, Program, Value
from kernfold.schedule.plan import BLOCK, Schedule
from kernfold.schedule.prunable import prunable
from kernfold.schedule.pruning.bounded import BoundedFolding
from kernfold.schedule.pruning.task import TASKS, ItemTask, PrunedTask, narrow
from kernfold.schedule.pruning.tree import Record, Tree
from kernfold.schedule.task import Pair, quotient_and_rest
from kernfold.schedule.tiles import StagedColumns


class _Task(PrunedTask):
    def __init__(self, problem: Problem, schedule: Schedule, library: Library) -> None:
        super().__init__(problem, schedule, library)
        b = self.builder
        self.record, self._records = b.task(), self.batches * self.size("row_blocks")
        batch, number = quotient_and_rest(self.record, self.size("row_blocks"))
        segment = self.segment_at(TASKS, number)
        (first_row, rows), (first_col, self._count) = (self.extent_of(axis, segment) for axis in (ROW, COL))
        before = (number - self.extent_of(TASKS, segment)[0]) * schedule.rows_per_task
        first, left = batch * self.rows + first_row + before, rows - before
        lane = b.lane().cast(INT64)
        self._is_row = lane < left
        self.row = self.table("row_points", INT32).advance(first + lane.at_most(left - 1)).load().cast(INT64)
        self._middle = first + (left.at_most(schedule.rows_per_task) >> 1)
        self.start = self.batch_of_side(COL, batch) * self.cols + first_col
        self.stop = self.start + self._count
        self._enter_batch(batch)

    def nearest_column(self, width: int) -> Value:
        """The position of the column that comes next to the middle row along the curve."""
        b = self.builder
        on_curve = (b.const(1, INT64) << (self.size("key_bits") * width)) - 1
        wanted = self.table("row_keys", INT64).advance(self._middle).load() & on_curve
        found, left = Cell(self.start, varying=False), Cell(self._count, varying=False)
        for _ in b.forever():
            b.leave_if(left.get() <= 1)
            half = left.get() >> 1
            key = self.table("col_keys", INT64).advance(found.get() + half).load() & on_curve
            found.set((key <= wanted).where(found.get() + half, found.get()))
            left.set(left.get() - half)
        return found.get()

    def has_pairs(self) -> Value:
        return self._count > 0

    def saves(self) -> bool:
        return False


class _StagedLeaf(StagedColumns):
    def stage(self, record: Record) -> None:
        self._record = record
        self.prepare(self._task.start)

    def _computed(self, first: Value, position: Value) -> dict[Node, Value]:
        record = Record(
            self._record.records, {dtype: each.advance(position) for dtype, each in self._record.pointers.items()}
        )
        return {value: record.get(value) for value in self.work.values}


class _Fold(BoundedFolding):
    task: _Task

    def __init__(self, task: _Task, problem: Problem, tree: Tree) -> None:
        super().__init__(task, problem, problem.reductions)
        self._tree, self._staged = tree, None
        if task.schedule.tile:
            self._staged = _StagedLeaf(
                task, self._body, self._evaluator, self._row_values, [ColumnWork([], tree.values)]
            )

    def _leaves(self, visited: Cell) -> Iterator[Value]:
        """A loop over those that matter when their turn comes. `step ^ seed` goes through ever larger subtrees."""
        task, b, bits = self.task, self.task.builder, self.task.tiling.fan_bits
        first, last, seed = (
            narrow(each / task.tiling.leaf)
            for each in (task.start, task.stop - 1, task.nearest_column(len(self._study.coordinates)))
        )
        last_step = first ^ last
        for shift in (1, 2, 4, 8, 16):
            last_step |= last_step >> shift
        last_step, first_leaf = task.has_pairs().where(last_step, -1), narrow(task.size("first_leaf"))
        has_doubts = self._has_doubts(self._tree.box(task, b.const(1, INT32)))
        steps, levels, found = (Cell(b.const(0, INT32), varying=False) for _ in range(3))
        for _ in b.forever():
            found.set(b.const(-1, INT32))
            claimants = claimants_after(visited.get())
            for _ in b.forever():
                step, level = steps.get(), levels.get()
                b.leave_if(step > last_step)
                leaf = step ^ seed
                node = leaf >> level
                exists = ((first >> level) <= node) & (node <= (last >> level))
                box = self._tree.box(task, (first_leaf + leaf.at_most(last)) >> level)
                leaves, first_index = b.const(1, INT32) << level, box[end_of(self._tree.values[-1], False)]
                on_rows, costs = self._test(box, first_index, leaves * task.tiling.leaf, claimants, has_doubts)
                matters = exists & b.on_any_row(on_rows)
                for allowance, cost in costs:
                    allowance.spend(cost, exists & ~matters)
                following = step + leaves
                descends = matters & (level > 0)
                steps.set(descends.where(step, following))
                levels.set(descends.where(level - bits, ((following & -following) - 1).count_bits() / bits * bits))
                is_found = matters & level.equals(0)
                found.set(is_found.where(leaf, -1))
                b.leave_if(is_found)
            b.leave_if(found.get() < 0)
            yield found.get()

    def _scope(self, first: Value, position: Value, ahead: int) -> Scope:
        """`first` is the leaf."""
        if self._staged:
            known = self._staged.read(position, ahead, Pair(position, position)).known
        else:
            record = self.task.builder.once(
                position.ref, lambda: self._tree.columns.at(self.task, "columns", first, position)
            )
            known = self._row_values | {
                value: record.get(value, ahead).cast(value.dtype) for value in self._tree.values
            }
        return Scope(known, Pair(position, known[self._tree.values[-1]]), ahead)

    def _one_by_one(self, leaf: Value, start: Value, stop: Value, nodes: list[Node], inputs: Inputs) -> None:
        for position in self.task.builder.loop(start, stop):
            self._absorb(leaf, position, 1, nodes, inputs)
            self._settle()

    def visit_columns(self) -> None:
        task, body, b, length = self.task, self._body, self.task.builder, self.task.tiling.leaf
        is_fast, visited = self._is_fast, Cell(b.const(0, INT32), varying=False)
        for leaf in self._leaves(visited):
            visited.set(visited.get() + 1)
            if self._staged:
                self._staged.stage(self._tree.columns.at(task, "columns", leaf))
            start, stop = ((narrow(end) - leaf * length).at_least(0).at_most(length) for end in (task.start, task.stop))
            is_whole = is_fast & (stop - start).equals(length)
            for block in b.loop(0, is_whole.where(b.const(length, INT32), 0), BLOCK):
                for offset in b.loop(0, min(length, BLOCK), task.schedule.chunk):
                    self._absorb(leaf, block + offset, task.schedule.chunk, body.fast_per_pair, body.fast)
                self._settle()
            with b.when(~is_whole):
                self._one_by_one(leaf, start, is_fast.where(stop, 0), body.fast_per_pair, body.fast)
                if body.may_be_fast is not None:
                    self._one_by_one(leaf, start, is_fast.where(0, stop), body.exact_per_pair, body.exact)
        task.table("counts", INT32).advance(task.record).store(0, visited.get())


def tree_of(problem: Problem, schedule: Schedule) -> Tree:
    assert schedule.tiling
    return Tree(prunable(problem).column_values(problem, schedule.index_dtype), schedule.tiling.leaf)


def build_program(problem: Problem, schedule: Schedule, library: Library) -> Program:
    tree = tree_of(problem, schedule)
    kernels = [tree.packing(ItemTask(problem, schedule, library))]
    kernels += [tree.boxing(ItemTask(problem, schedule, library), of_leaves) for of_leaves in (True, False)]
    fold = _Fold(_Task(problem, schedule, library), problem, tree)
    fold.visit_columns()
    fold.conclude()
    return Program([*kernels, fold.kernel("fold", schedule.branch_free)], fold.task.record_bytes, True)
