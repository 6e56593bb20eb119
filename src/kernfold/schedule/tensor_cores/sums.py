"""Sums, products and log-sum-exps. If a task cannot vouch for its results, another kernel does it again, directly."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import NamedTuple

from kernfold.formula.dtypes import BOOL, INT32, INT64
from kernfold.formula.loops import Nest
from kernfold.problem.problem import Problem
from kernfold.schedule.accumulators import ACCUMULATORS
from kernfold.schedule.accumulators.base import Accumulator, Chunk
from kernfold.schedule.body import body_of, flat
from kernfold.schedule.evaluate import Evaluator, Scope
from kernfold.schedule.ir import Cell, Kernel, Value
from kernfold.schedule.nest import Folding
from kernfold.schedule.task import Section, Task
from kernfold.schedule.tensor_cores.products import Grid, combined, flattened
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

    def _masks(self, step: Step) -> Grid:
        """Which pairs are present."""
        warp, columns = self._warp, self._warp.columns()
        ends = zip(warp.from_owners(step.low), warp.from_owners(step.high), strict=True)
        return [[(low <= at) & (at < high) for at in columns] for low, high in ends]

    def _absorb_narrow(self, scopes: Sequence[Sequence[Scope]], masks: Grid | None) -> None:
        warp, inputs = self._warp, self._warp.sweep.body.fast[: len(self._warp.sweep.narrow)]
        for row, accumulators in enumerate(self._narrow):
            own = []
            for column, (known, pair, _) in enumerate(scopes[row]):
                assert pair
                own.append(Scope(dict(known), pair._replace(present=masks[row][column] if masks else None)))
                warp.evaluate(row, flat(inputs), own[-1])
            for (accumulator, wanted), start in product(
                zip(accumulators, inputs, strict=True), range(0, len(own), OWN)
            ):
                accumulator.absorb(Chunk(Evaluator(warp.rows[row]), own[start : start + OWN], Nest(), wanted))

    def step(self, step: Step) -> None:
        warp, b, sweep = self._warp, self._b, self._warp.sweep
        scopes = warp.scopes(step)
        if self._safeguards:
            self._safeguards.contract(step, scopes)
        # The weight of the wide sum at each pair, and any score.
        roots = [sweep.formula(len(sweep.narrow) + at) for at in range(1 + sweep.wide.is_softmax if sweep.wide else 0)]
        cells = [
            [[Cell(warp.evaluate(row, [root], each)[0]) for each in own] for row, own in enumerate(scopes)]
            for root in roots
        ]
        # Beside a streamed contraction, masks cost less than a second version of the code takes to compile.
        is_edge = b.const(True, BOOL) if warp.tiling.streamed else warp.stages.is_edge(step)
        if sweep.narrow and not warp.tiling.streamed:
            with b.when(~is_edge, is_rare=False):
                self._absorb_narrow(scopes, None)
        with b.when(is_edge, is_rare=not warp.tiling.streamed):
            masks = self._masks(step)
            self._absorb_narrow(scopes, masks)
            for grid, absent in zip(cells, (0, -math.inf), strict=False):
                for cell, present in zip(flattened(grid), flattened(masks), strict=True):
                    cell.set(present.where(cell.get(), absent))
        if self._wide:
            weights, *scores = ([[cell.get() for cell in row] for row in grid] for grid in cells)
            if scores:
                shares = self._wide.softmax_weights(scores[0])
                weights = (
                    shares
                    if roots[0].op == "const" and roots[0].attr == 1
                    else combined(Value.__mul__, shares, weights)
                )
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


def redo(task: Task, problem: Problem) -> Kernel:
    """`task` has the rows of the fold's, on lanes of its own."""
    task.schedule = replace(task.schedule, cores=None)
    with task.builder.when(_retreat(task).load().cast(BOOL), is_rare=False):
        folding = Folding(task, problem, problem.reductions)
        folding.visit_columns()
        folding.conclude()
    return folding.kernel("redo", task.schedule.branch_free)
