"""The loop nest, built once for both back ends."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import reduce

from kernfold.formula import node as graph
from kernfold.formula.dtypes import INT32, INT64
from kernfold.formula.node import COL, Node
from kernfold.problem.problem import Problem
from kernfold.problem.reductions import Reduction
from kernfold.schedule.accumulators import ACCUMULATORS
from kernfold.schedule.accumulators.base import Accumulator, Chunk
from kernfold.schedule.accumulators.exponentials import LogSumExpAccumulator
from kernfold.schedule.blockable import Blockable, blockable
from kernfold.schedule.blocks import BlockedColumns
from kernfold.schedule.body import Centred, Inputs, arranged_as, body_of
from kernfold.schedule.evaluate import Evaluator, Scope
from kernfold.schedule.interleave import interleave
from kernfold.schedule.ir import Builder, Kernel, Library, Program, Value
from kernfold.schedule.plan import BLOCK, Schedule
from kernfold.schedule.segments import SegmentedEvaluator
from kernfold.schedule.task import Pair, Task
from kernfold.schedule.tiles import DirectColumns, StagedColumns
from kernfold.schedule.unshifted import UnshiftedSum
from kernfold.schedule.walks import new_task


class Folding:
    """The code of one task. `reductions` are those of the problem, or others of the same formulas."""

    def __init__(self, task: Task, problem: Problem, reductions: Sequence[Reduction], merging: bool = False) -> None:
        self._blocks = blockable(problem) if task.schedule.registers else None
        self._body = body = self._blocks.body if self._blocks else body_of(problem)
        self.task = task
        self._evaluator = SegmentedEvaluator(task, body.uses) if body.is_long else Evaluator(task)
        self._row_values = self._evaluator.new_scope({}).known
        self._evaluator.evaluate(body.under_row_factors if merging else body.per_row, [Scope(self._row_values)])
        self.accumulators: list[Accumulator] = []
        first_result = 0
        for reduction, factor in zip(reductions, body.row_factors, strict=True):
            row_factor = None if factor is None else self._row_values[factor]
            self.accumulators.append(ACCUMULATORS[type(reduction)](task, reduction, first_result, row_factor))
            first_result += len(reduction.keep)

    def _scope(self, first: Value, position: Value, ahead: int) -> Scope:
        base = self.task.builder.once((first.ref, position.ref), lambda: first + position.cast(INT64))
        at = base + ahead if ahead else base
        if self.task.schedule.prefetched:
            self.task.prefetch(at)
        return self._columns.read(position, ahead, self.task.pair_at(at))

    def _absorb(self, first: Value, position: Value, count: int, nodes: list[Node], inputs: Inputs) -> None:
        """Evaluate `count` columns from `position` of the tile that starts at column `first`."""
        scopes = []
        for ahead in range(count):
            scopes.append(self._scope(first, position, ahead))
            if not self._body.has_loops:
                self._evaluator.evaluate(nodes, scopes[-1:])
        if self._body.has_loops:
            self._evaluator.evaluate(nodes, scopes)
        for accumulator, nest, wanted in zip(self.accumulators, self._body.nests, inputs, strict=True):
            accumulator.absorb(Chunk(self._evaluator, scopes, nest, wanted))

    def absorb(self, pair: Pair) -> None:
        """Take in one pair for each lane, with exact arithmetic."""
        scope = self._evaluator.new_scope(self._row_values, pair)
        self._evaluator.evaluate([*self._body.columns.nodes, *self._body.exact_per_pair], [scope])
        for accumulator, nest, wanted in zip(self.accumulators, self._body.nests, self._body.exact, strict=True):
            accumulator.absorb(Chunk(self._evaluator, [scope], nest, wanted))

    def _settle(self) -> None:
        for accumulator in self.accumulators:
            accumulator.settle()

    def visit_columns(self) -> None:
        task, body, b = self.task, self._body, self.task.builder
        forms = body.centred[: task.schedule.prescaled][::-1]
        given = task, body, self._evaluator, self._row_values
        works = [body.columns, *(form.columns for form in forms)]
        self._columns = StagedColumns(*given, works) if task.schedule.tile else DirectColumns(*given)
        may_be_fast = None if body.may_be_fast is None else self._row_values[body.may_be_fast]
        if self._blocks:
            self._visit_blocks(self._blocks, may_be_fast)
            return
        choice = self._first_that_holds(forms, may_be_fast)
        if task.schedule.unshifted:
            task.start = self._visit_unshifted(may_be_fast, forms, choice)
        elif forms:
            for number, form in enumerate(forms):
                with b.when(choice.equals(number)):
                    self._columns.work = form.columns
                    self._visit_tiles(form.per_pair, arranged_as(body.fast, form.roots), None)
            with b.when(choice.equals(len(forms))):
                self._columns.work = body.columns
                self._visit_tiles(body.fast_per_pair, body.fast, may_be_fast)
            return
        self._visit_tiles(body.fast_per_pair, body.fast, may_be_fast)

    def _visit_blocks(self, study: Blockable, may_be_fast: Value | None) -> None:
        task, b = self.task, self.task.builder
        blocks = BlockedColumns(task, study, self._evaluator, self._row_values, self.accumulators)
        task.prefetch_next_rows()
        for _ in task.spans():
            blocks.visit(task.stop if may_be_fast is None else may_be_fast.where(task.stop, task.start))
            if may_be_fast is not None:
                for column in b.loop(may_be_fast.where(task.stop, task.start), task.stop, is_long=True):
                    self._absorb(column, b.const(0, INT32), 1, self._body.exact_per_pair, self._body.exact)
                    self._settle()

    def _first_that_holds(self, forms: Sequence[Centred], may_be_fast: Value | None) -> Value:
        """Its number among the forms, or else their count. It also evaluates what they need of each row."""
        b, known = self.task.builder, self._row_values
        roots = [root for form in forms for root in (*form.roots, *form.conditions)]
        nodes = [node for node in graph.walk(roots, lambda node: node not in known) if not node.depends & COL]
        for leaf in (node for node in nodes if node.op == "middle"):
            known[leaf] = b.middle_on_rows(known[leaf.attr])
        self._evaluator.evaluate([node for node in nodes if node not in known], [Scope(known)])
        choice = b.const(len(forms), INT32)
        for number, form in reversed([*enumerate(forms)]):
            holds = reduce(Value.__and__, filter(None, [may_be_fast, *(known[each] for each in form.conditions)]))
            choice = b.on_all_rows(holds).where(number, choice)
        return choice

    def _visit_unshifted(self, may_be_fast: Value | None, forms: Sequence[Centred], choice: Value) -> Value:
        """Returns the first column that is left."""
        task, term, (accumulator,) = self.task, self._body.unshifted, self.accumulators
        assert term and isinstance(accumulator, LogSumExpAccumulator)
        total = UnshiftedSum(task, term.dtype, self._evaluator, self._row_values)
        stop = task.stop if may_be_fast is None else may_be_fast.where(task.stop, 0)
        versions = [*((form.columns, form.roots[0]) for form in forms), (self._body.columns, term)]
        for number, (work, own) in enumerate(versions):
            self._columns.work = work
            own_stop = choice.equals(number).where(stop, 0) if forms else stop
            total.add_while_safe(own, own_stop, self._columns, self._scope)
        accumulator.start_from(total.accepted.get())
        return total.reached.get()

    def _visit_tiles(self, nodes: list[Node], inputs: Inputs, may_be_fast: Value | None) -> None:
        for _ in self.task.spans():
            self._visit_span(nodes, inputs, may_be_fast)

    def _visit_span(self, nodes: list[Node], inputs: Inputs, may_be_fast: Value | None) -> None:
        task, body, b = self.task, self._body, self.task.builder
        chunk, longest = task.schedule.chunk, task.schedule.block
        # Over all pairs, chunks go in multiples of `BLOCK`, which mostly keeps the innermost loop's bounds constant.
        unit = BLOCK if chunk > 1 and task.schedule.walk is None else chunk
        for first in b.loop(task.start, task.stop, self._columns.length):
            count = (task.stop - first).at_most(self._columns.length).cast(INT32)
            self._columns.prepare(first)
            fast_count = count if may_be_fast is None else may_be_fast.where(count, 0)
            in_blocks = fast_count & -unit if unit > 1 else fast_count
            for block in b.loop(0, in_blocks, longest, is_long=True):
                length = BLOCK if unit == longest == BLOCK else (in_blocks - block).at_most(longest)
                for offset in b.loop(0, length, chunk):
                    self._absorb(first, block + offset, chunk, nodes, inputs)
                self._settle()
            if chunk > 1:
                for position in b.loop(in_blocks, fast_count):
                    self._absorb(first, position, 1, nodes, inputs)
                self._settle()
            if may_be_fast is not None:
                for position in b.loop(fast_count, count, is_long=True):
                    self._absorb(first, position, 1, body.exact_per_pair, body.exact)
                    self._settle()

    def merge(self) -> None:
        reserved = self.task.record_bytes
        for accumulator in self.accumulators:
            accumulator.merge()
        # It may save in turn, to the same sections.
        self.task.record_bytes = reserved

    def conclude(self) -> None:
        saves, b = self.task.saves(), self.task.builder
        if saves:
            with nullcontext() if saves is True else b.when(saves):
                for accumulator in self.accumulators:
                    accumulator.save()
        if saves is not True:
            with b.when(~saves) if saves else nullcontext():
                for accumulator in self.accumulators:
                    accumulator.finish()

    def kernel(self, name: str, wants_registers: bool) -> Kernel:
        schedule = self.task.schedule
        code = interleave(self.task.builder.body, self.task.rows_per_lane, schedule.lanes)
        return Kernel(name, schedule.lanes, self.task.layout.count, wants_registers, self.task.scratch_bytes, code)


def _folding(problem: Problem, schedule: Schedule, library: Library, merging: bool) -> Folding:
    task = new_task(Builder(library, body_of(problem).outlined), problem, schedule, merging)
    return Folding(task, problem, problem.reductions, merging)


def merging_kernels(problem: Problem, schedule: Schedule, library: Library) -> list[Kernel]:
    """One, if tasks leave partial results."""
    if not schedule.split:
        return []
    merge = _folding(problem, schedule, library, merging=True)
    merge.merge()
    merge.conclude()
    return [merge.kernel("merge", wants_registers=True)]


def build_program(problem: Problem, schedule: Schedule, library: Library) -> Program:
    fold = _folding(problem, schedule, library, merging=False)
    works_in_record = fold.task.record_bytes > 0
    fold.visit_columns()
    fold.conclude()
    kernels = [fold.kernel("fold", schedule.branch_free)]
    if fold.task.record_bytes:
        kernels += merging_kernels(problem, schedule, library)
    return Program(kernels, fold.task.record_bytes, works_in_record)
