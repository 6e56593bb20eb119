"""Minima and neighbours. One rounded product rules out most pairs, and the owner of a row sums the rest directly."""

from functools import reduce
from typing import Final

from kernfold.formula.dtypes import BOOL, INT32, INT64
from kernfold.formula.node import apply
from kernfold.problem.problem import Problem
from kernfold.problem.reductions import Selection
from kernfold.schedule.accumulators.extremum import ExtremumAccumulator
from kernfold.schedule.accumulators.kmin import KMinAccumulator
from kernfold.schedule.ir import Cell, Value
from kernfold.schedule.nest import Folding
from kernfold.schedule.task import Task
from kernfold.schedule.tensor_cores.packing import over_quad
from kernfold.schedule.tensor_cores.products import Grid, flattened
from kernfold.schedule.tensor_cores.safeguards import enclose, ranges_of
from kernfold.schedule.tensor_cores.stages import Stages, Step
from kernfold.schedule.tensor_cores.study import Study
from kernfold.schedule.tensor_cores.tiling import QUEUE, tiling
from kernfold.schedule.tensor_cores.warp import Warp

# Candidates wait in a queue for each row, so that many lanes have one when their turn comes.
# From this length on, all warps empty their queues at the end of a stage. Otherwise they would wait for each other.
_DUE: Final = 16


class _Search:
    def __init__(self, task: Task, problem: Problem, study: Study) -> None:
        (sweep,), (reduction,), b = study.sweeps, problem.reductions, task.builder
        assert isinstance(reduction, Selection)
        self._task, self._b, self._largest_wins = task, b, reduction.largest_wins
        shape = tiling(study, sweep, task.schedule)
        self.folding = Folding(task, problem, problem.reductions)
        self._warp = Warp(Stages(task, study, sweep, shape))
        (self._range,) = ranges_of(sweep, [sweep.formula(0)])
        self._warp.evaluate_for_rows(self._range[:3])
        task.shared_bytes = shape.shared_bytes
        self._queue = b.arena().cast(f"*{INT32}").advance(b.lane() + (shape.shared_bytes // 4 - QUEUE * task.own_rows))
        self._waiting = Cell(b.const(0, INT32))
        self._limits = [*map(Cell, self._current_limits())]

    def _current_limits(self) -> list[Value]:
        (accumulator,) = self.folding.accumulators
        assert isinstance(accumulator, ExtremumAccumulator | KMinAccumulator)
        return self._warp.from_owners(accumulator.limit())

    def _empty_queues(self) -> None:
        b, waiting = self._b, self._waiting.get()
        for turn in b.forever():
            present = turn < waiting
            b.leave_if(~b.on_any_row(present))
            position = present.where(self._queue.advance(turn * self._task.own_rows).load(), 0)
            self.folding.absorb(self._task.pair_at(position.cast(INT64))._replace(present=present))
        self._waiting.set(b.const(0, INT32))
        for cell, limit in zip(self._limits, self._current_limits(), strict=True):
            cell.set(limit)

    def _ruled_out(self, step: Step) -> Grid:
        warp, sweep, span = self._warp, self._warp.sweep, self._range
        estimates = [warp.estimates(each, step) for each in sweep.contractions]
        best = span.high if self._largest_wins else span.low
        # An end that is NaN rules out nothing by itself.
        roots = [best] if span.unsure is apply("ne", best, best) else [best, span.unsure]
        found: Grid = [[] for _ in warp.rows]
        for row, (scopes, limit) in enumerate(zip(warp.scopes(step), self._limits, strict=True)):
            for column, scope in enumerate(scopes):
                enclose(sweep, [each[row][column] for each in estimates], scope)
                value, *unsure = warp.evaluate(row, roots, scope)
                is_worse = value < limit.get() if self._largest_wins else value > limit.get()
                found[row].append(is_worse & ~unsure[0] if unsure else is_worse)
        return found

    def _own_candidates(self, step: Step, ruled_out: Grid) -> Value:
        """A bit for each column of the step, for the row that the lane owns."""
        warp, b, dtype = self._warp, self._b, INT32 if self._warp.tiling.step == 32 else INT64
        own, one = b.const(0, dtype), b.const(1, INT64)
        for at, row in enumerate(ruled_out):
            bits = ((~each).cast(dtype) << (8 * (column // 2) + column % 2) for column, each in enumerate(row))
            shared = over_quad(reduce(Value.__or__, bits) << (warp.member * 2).cast(dtype), Value.__or__)
            own = warp.member.equals(at).where(shared, own)
        ends = (end.at_least(0).at_most(warp.tiling.step).cast(INT64) for end in (step.low, step.high))
        before_low, before_high = ((end < 64).where((one << (end & 63)) - 1, -1) for end in ends)
        return own.cast(INT64) & before_high & (before_low ^ -1)

    def _step(self, step: Step) -> None:
        b, ruled_out, waiting = self._b, self._ruled_out(step), self._waiting
        with b.when(b.on_any_row(~reduce(Value.__and__, flattened(ruled_out))), is_rare=False):
            left = Cell(self._own_candidates(step, ruled_out))
            for _ in b.forever():
                has_one = left.get().cast(BOOL)
                b.leave_if(~b.on_any_row(has_one))
                with b.when(b.on_any_row(has_one & waiting.get().equals(QUEUE))):
                    self._empty_queues()
                position = step.first.cast(INT32) + b.intrinsic("lowest_bit", INT32, left.get())
                self._queue.advance(waiting.get() * self._task.own_rows).store(0, position, has_one)
                waiting.set(waiting.get() + has_one.cast(INT32))
                left.set(left.get() & (left.get() - 1))

    def run(self) -> None:
        b, warp = self._b, self._warp
        is_due = Cell(b.const(False, BOOL))
        for first, buffer in warp.stages.each(lambda: is_due.set(~b.on_all_rows(self._waiting.get() < _DUE))):
            with b.when(is_due.get()):
                self._empty_queues()
            for step in warp.stages.steps(first, buffer):
                self._step(step)
        self._empty_queues()


def fold(task: Task, problem: Problem, study: Study) -> bool:
    """Whether the task works in its record."""
    search = _Search(task, problem, study)
    works_in_record = task.record_bytes > 0
    search.run()
    search.folding.conclude()
    return works_in_record
