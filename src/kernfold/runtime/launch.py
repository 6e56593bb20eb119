"""A problem at one extent on one device: all that can be worked out before the arrays arrive."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kernfold.problem.problem import Extent, Problem
from kernfold.runtime.memory import Memory
from kernfold.runtime.steps import Route, Step, dense_steps, staged_steps
from kernfold.schedule.arguments import ArgumentLayout
from kernfold.schedule.body import body_of
from kernfold.schedule.nest import Program
from kernfold.schedule.plan import Machine, PairPlan, Plan, choose_pair_plan, choose_plan


class Loaded(NamedTuple):
    """Kernels that are ready to run, with the bytes of scratch memory that each needs for a worker."""

    kernels: Sequence[Any]
    scratch_bytes: Sequence[int]
    record_bytes: int
    works_in_record: bool

    @staticmethod
    def of(kernels: Sequence[Any], program: Program) -> "Loaded":
        scratch_bytes = [kernel.scratch_bytes for kernel in program.kernels]
        return Loaded(kernels, scratch_bytes, program.record_bytes, program.works_in_record)


class Ready(NamedTuple):
    """A step with its kernel."""

    kernel: Any
    step: Step
    scratch_bytes: int
    size_words: bytes


class Launch:
    """Constructing one compiles nothing. With a `route`, it visits the pairs of that set alone."""

    def __init__(self, problem: Problem, extent: Extent, machine: Machine, route: Route | None) -> None:
        self.problem, self.extent = problem, extent
        self.plan: Plan | PairPlan
        if route is None:
            self.plan, self.itinerary = choose_plan(problem, extent, machine), None
        else:
            plan = choose_pair_plan(problem, extent, machine, route.outline())
            self.itinerary = route.itinerary(plan)
            self.plan = plan._replace(schedule=replace(plan.schedule, split=len(self.itinerary.stages) > 1))
        self._results = [(extent.shape_of(result), result.dtype) for result in problem.results]
        self._layout = ArgumentLayout(problem, self.plan.schedule)
        self._pack = self._layout.packer().pack
        self._has_rows = extent.rows * math.prod(extent.batch) > 0
        self._ready: list[Ready] = []
        self._workspace_bytes = 0
        # The memory in which the tables were last found to lie as they are, and their addresses.
        self._resident: tuple[Memory | None, bytes] = (None, b"")

    def describe_device(self) -> str:
        raise NotImplementedError

    def source(self) -> str:
        raise NotImplementedError

    def _load(self) -> Loaded:
        """Compiles if need be."""
        raise NotImplementedError

    def _execute(self, arguments: bytes, memory: Memory, arrays: object) -> None:
        """Run each of `_ready`. `arguments` follow its own words."""
        raise NotImplementedError

    def steps(self, works_in_record: bool = False) -> tuple[list[Step], int]:
        """With the records of the workspace."""
        result_words = body_of(self.problem).result_words
        if isinstance(self.plan, Plan):
            return dense_steps(self.plan, self.extent, result_words)
        assert self.itinerary
        return staged_steps(self.plan, self.itinerary, self.extent, result_words, works_in_record)

    def _prepare(self) -> None:
        kernels, scratch_bytes, record_bytes, works_in_record = self._load()
        steps, records = self.steps(works_in_record)
        self._workspace_bytes = records * record_bytes
        self._ready = [
            Ready(kernels[at > 0], step, scratch_bytes[at > 0], self._layout.size_words(self.extent, step.sizes))
            for at, step in enumerate(steps if len(kernels) > 1 else steps[:1])
        ]

    def _table_words(self, memory: Memory) -> bytes:
        assert self.itinerary
        home, words = self._resident
        if home is not memory:
            tables = self.itinerary.tables
            packed = {name: memory.packed(table) for name, table in tables.items()}
            words = self._layout.table_words({name: memory.address(table) for name, table in packed.items()})
            if all(packed[name] is table for name, table in tables.items()):
                self._resident = memory, words
        return words

    def run(self, operands: Sequence[Any], memory: Memory) -> list[Any]:
        results = [memory.empty(shape, dtype) for shape, dtype in self._results]
        if not self._has_rows:
            return results
        if not self._ready:
            self._prepare()
        words = list(operands)
        arrays = [self.itinerary, *results]
        packed = memory.aligned if self.itinerary else memory.packed
        for slot in self.problem.array_slots:
            array = packed(words[slot])
            arrays.append(array)
            words[slot] = memory.address(array)
        words += map(memory.address, results)
        if self._workspace_bytes:
            arrays.append(memory.empty((self._workspace_bytes // 8,), "int64"))
        words.append(memory.address(arrays[-1]) if self._workspace_bytes else 0)
        arguments = self._pack(*words)
        self._execute(self._table_words(memory) + arguments if self.itinerary else arguments, memory, arrays)
        return results
