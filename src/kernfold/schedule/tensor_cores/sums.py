"""Sums, products and log-sum-exps. If a task cannot vouch for its results, another kernel does it again, directly."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from kernfold.formula import node as graph
from kernfold.formula.dtypes import BOOL, INT32, INT64
from kernfold.formula.loops import Nest
from kernfold.problem.problem import Problem
from kernfold.schedule.accumulators import ACCUMULATORS
from kernfold.schedule.accumulators.base import Accumulator, Chunk
from kernfold.schedule.body import body_of, flat
from kernfold.schedule.evaluate import Evaluator, Scope
from kernfold.schedule.ir import Cell, Value
from kernfold.schedule.nest import Folding
from kernfold.schedule.task import Section, Task
from kernfold.schedule.tensor_cores.products import combined, flattened
from kernfold.schedule.tensor_cores.safeguards import Safeguards
from kernfold.schedule.tensor_cores.sheets import OWN, QUAD
from kernfold.schedule.tensor_cores.stages import Stages, Step
from kernfold.schedule.tensor_cores.study import Study, Sweep
from kernfold.schedule.tensor_cores.tiling import tiling
from kernfold.schedule.tensor_cores.warp import Warp
from kernfold.schedule.tensor_cores.wide import Handover, WideProduct


class _QuadRecords(Task):
    """To an accumulator, the lanes of a quad are splits of a row's columns. Their records lie in scratch memory."""

    def __init__(self, task: Task, places: list[int], saving: tuple[Value, Value] | None = None) -> None:
        vars(self).update(vars(task))
        self._task, self._places, self._reserved, self._saving = task, places, 0, saving
        self.record = task.builder.const(0, INT64)

    def reserve(self, dtype: str, count: int) -> Section:
        if self._reserved == len(self._places):
            self._places.append(self._task.reserve_scratch(dtype, QUAD * count))
        start = self._task.scratch(dtype, self._places[self._reserved]).start
        self._reserved += 1
        if self._saving:
            member, owner = self._saving
            start = start.advance(member * (count * self.own_rows) + (owner - self.builder.lane()))
        return Section(start, count, self.own_rows)

    def split_records(self, unroll: int = 1) -> Iterator[Value]:
        return self.builder.loop(0, self.builder.const(QUAD, INT64))


def _through(records: _QuadRecords, accumulator: Accumulator) -> Accumulator:
    """It shares its state with `accumulator`."""
    other = copy.copy(accumulator)
    other.task = records
    return other


class _Results(NamedTuple):
    """Where a sweep leaves them."""

    narrow: dict[int, list[int]]
    wide: Handover | None


class _Pass:
    """A sweep for some rows of each warp, and one panel."""

    def __init__(self, warp: Warp, results: _Results, panel: Value, is_fast: bool) -> None:
        self._warp, self._results = warp, results
        sweep, self._b = warp.sweep, warp.builder
        self._safeguards = Safeguards(warp, is_fast) if sweep.contractions else None
        reductions = sweep.body.reductions[: len(sweep.narrow)]
        self._narrow = [[ACCUMULATORS[type(each)](view, each, 0, None) for each in reductions] for view in warp.rows]
        self._wide = results.wide and WideProduct(warp, results.wide, panel, is_fast)

    def _absorb(self, scopes: Sequence[Sequence[Scope]], cells: Sequence[Sequence[Sequence[Cell]]]) -> None:
        """The cells take the weight of the wide sum at each pair, and any score."""
        warp, sweep, narrow = self._warp, self._warp.sweep, len(self._warp.sweep.narrow)
        for row, own in enumerate(scopes):
            for scope, wanted in zip(own, cells[row], strict=True):
                assert scope.pair
                warp.evaluate(row, flat(sweep.body.fast[: narrow + len(wanted)]), scope)
                for at, cell in enumerate(wanted):
                    value, present = scope.known[sweep.formula(narrow + at)], scope.pair.present
                    cell.set(present.where(value, -math.inf if at else 0) if present else value)
            for accumulator, inputs in zip(self._narrow[row], sweep.body.fast, strict=False):
                for start in range(0, len(own), OWN):
                    accumulator.absorb(Chunk(Evaluator(warp.rows[row]), own[start : start + OWN], Nest(), inputs))

    def step(self, step: Step) -> None:
        warp, b, sweep = self._warp, self._b, self._warp.sweep
        scopes, columns = warp.scopes(step), warp.columns()
        zeros = [b.const(0, sweep.wide.term.weight.dtype)] * (1 + sweep.wide.is_softmax) if sweep.wide else []
        if self._safeguards:
            self._safeguards.contract(step, scopes)
        cells = [[[*map(Cell, zeros)] for _ in columns] for _ in scopes]

        def copied(scope: Scope, present: Value | None = None) -> Scope:
            assert scope.pair
            return Scope(dict(scope.known), scope.pair._replace(present=present))

        is_edge = warp.stages.is_edge(step)
        with b.when(~is_edge, is_rare=False):
            self._absorb([[*map(copied, row)] for row in scopes], cells)
        with b.when(is_edge):
            ends = zip(warp.from_owners(step.low), warp.from_owners(step.high), scopes, strict=True)
            masked = [[*map(copied, row, ((lo <= at) & (at < hi) for at in columns))] for lo, hi, row in ends]
            self._absorb(masked, cells)
        if self._wide:
            weights = [[own[0].get() for own in row] for row in cells]
            if sweep.wide and sweep.wide.is_softmax:
                shares = self._wide.softmax_weights([[own[1].get() for own in row] for row in cells])
                is_plain = sweep.formula(len(sweep.narrow)) is graph.const(1, zeros[0].dtype)
                weights = shares if is_plain else combined(Value.__mul__, shares, weights)
            self._wide.absorb(step, weights)

    def settle(self) -> Value:
        """Whether it pays to go on."""
        for accumulator in flattened(self._narrow):
            accumulator.settle()
        return self._safeguards.have_held() if self._safeguards else self._b.const(True, BOOL)

    def finish(self) -> Value:
        """Whether the results can be trusted."""
        warp = self._warp
        for owner, accumulators in zip(warp.owners, self._narrow, strict=True):
            for places, accumulator in zip(self._results.narrow.values(), accumulators, strict=True):
                _through(_QuadRecords(warp.task, places, (warp.member, owner)), accumulator).save()
        return self._wide.finish() if self._wide else self._b.const(True, BOOL)


def _sweep(task: Task, study: Study, sweep: Sweep, is_sound: Cell, is_fast: bool) -> _Results:
    b, shape = task.builder, tiling(study, sweep, task.schedule)
    results = _Results({at: [] for at in sweep.narrow}, sweep.wide and Handover.reserved(task, sweep.wide))
    task.shared_bytes = max(task.shared_bytes, shape.shared_bytes)
    for panel in b.loop(0, sweep.wide.values.sections if sweep.wide else 1):
        for half in b.loop(0, QUAD // shape.rows // (1 + shape.together)):
            stages = Stages(task, study, sweep, shape, panel)
            passes = [_Pass(Warp(stages, half + at), results, panel, is_fast) for at in range(1 + shape.together)]
            for first, buffer in stages.each(lambda: b.leave_if(~b.on_all_rows(is_sound.get()))):
                for step in stages.steps(first, buffer):
                    for each in passes:
                        each.step(step)
                is_sound.set(reduce(Value.__and__, [each.settle() for each in passes], is_sound.get()))
            is_sound.set(reduce(Value.__and__, [each.finish() for each in passes], is_sound.get()))
    return results


def _retreat(task: Task) -> Value:
    """Where the task notes whether it gave up."""
    return task.builder.argument(task.layout.table("retreats"), f"*{INT32}").advance(task.builder.task())


def fold(task: Task, problem: Problem, study: Study, is_fast: bool) -> None:
    b = task.builder
    bodies = [body_of(problem), *(sweep.body for sweep in study.sweeps)]
    conditions = [body.may_be_fast for body in bodies if body.may_be_fast]
    is_sound = Cell(reduce(Value.__and__, Evaluator(task).values_of(conditions, Scope({})), b.const(True, BOOL)))
    results = [_sweep(task, study, sweep, is_sound, is_fast) for sweep in study.sweeps]
    are_sound = b.on_all_rows(is_sound.get())
    _retreat(task).store(0, (~are_sound).cast(INT32), b.lane().equals(0))
    with b.when(are_sound, is_rare=False):
        folding = Folding(task, problem, problem.reductions, merging=True)
        for narrow, wide in results:
            for at, places in narrow.items():
                _through(_QuadRecords(task, places), folding.accumulators[at]).merge()
            if wide:
                wide.give(task, folding.accumulators[wide.wide.position])
        folding.conclude()
    # The next task uses the same memory.
    b.barrier()


def redo(task: Task, problem: Problem) -> None:
    task.schedule = replace(task.schedule, cores=None)
    with task.builder.when(_retreat(task).load().cast(BOOL), is_rare=False):
        folding = Folding(task, problem, problem.reductions)
        folding.visit_columns()
        folding.conclude()
