"""A problem at one extent on one device: all that can be worked out before the arrays arrive."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kernfold._concurrency import cached_property
from kernfold.problem.hoisting import Hoisting
from kernfold.problem.problem import Extent, Problem
from kernfold.runtime import settings
from kernfold.runtime.memory import Memory
from kernfold.runtime.pool import side_by_side
from kernfold.runtime.steps import Ready, Route, Step, dense_steps, staged_steps
from kernfold.schedule.arguments import ArgumentLayout
from kernfold.schedule.body import body_of
from kernfold.schedule.ir import Program
from kernfold.schedule.plan import Machine, Outline, PairPlan, Plan, Schedule, choose_pair_plan, choose_plan
from kernfold.schedule.plan.pruning import plain_cost

if TYPE_CHECKING:
    from kernfold.runtime.pruning.pruner import Pruner


class Loaded(NamedTuple):
    """Kernels that are ready to run, with their lanes and the bytes of scratch and of shared memory of a worker."""

    kernels: Sequence[Any]
    needs: Sequence[tuple[int, int, int]]
    record_bytes: int
    works_in_record: bool

    @staticmethod
    def of(kernels: Sequence[Any], program: Program) -> Loaded:
        needs = [(kernel.lanes, kernel.scratch_bytes, kernel.shared_bytes) for kernel in program.kernels]
        return Loaded(kernels, needs, program.record_bytes, program.works_in_record)

    def ready(self, number: int, step: Step, size_words: bytes) -> Ready:
        lanes, scratch_bytes, shared_bytes = self.needs[number]
        return Ready(self.kernels[number], step, scratch_bytes, size_words, lanes, shared_bytes)


class Arguments(NamedTuple):
    """The words of a call's operands and results, and the arrays that they point to."""

    words: list[Any]
    arrays: list[Any]
    pack: Callable[..., bytes]

    def packed(self, workspace: int) -> bytes:
        return self.pack(*self.words, workspace)


class _AllPairs(NamedTuple):
    """The launches that skip nothing."""

    layout: ArgumentLayout
    launches: list[Ready]
    workspace_bytes: int


class Launch:
    """Constructing one compiles nothing. With a `route`, it visits the pairs of that set alone."""

    # How many times cheaper a pair is here than in a pruned fold, for a reason that its schedule does not show.
    gain = 1.0
    # Each computes wide values of one side, which then are operands.
    _preludes: Sequence[tuple[Hoisting, Launch]] = ()
    _shared_table: tuple[Any, Sequence[int]] | None = None

    def __init__(self, problem: Problem, extent: Extent, machine: Machine, route: Route | None) -> None:
        self.problem, self.extent, self.machine = problem, extent, machine
        self.plan: Plan | PairPlan
        self.partition = None
        if route is None:
            self.plan, self.itinerary = self._dense_plan(), None
        else:
            plan = self._pair_plan(outline := route.outline())
            self.itinerary = route.itinerary(plan)
            self.plan = plan._replace(schedule=replace(plan.schedule, split=len(self.itinerary.stages) > 1))
            self.partition = None if outline.walk.by_lists else route.partition()
        self.first_step = first = self.steps()[0][0]
        # From 1 on, it is worth asking whether to prune.
        self.cost = plain_cost(machine, first.tasks, first.task_cost, self.plan.schedule.lanes)
        self._results = [(extent.shape_of(result), result.dtype) for result in problem.results]
        self._pack = ArgumentLayout(problem, self.plan.schedule).packer().pack
        self._has_rows = extent.rows * math.prod(extent.batch) > 0
        # Without a gate, and with one.
        self._all_pairs: dict[bool, _AllPairs] = {}
        # The memory in which the tables were last found to lie as they are, and their addresses.
        self._resident: tuple[Memory | None, bytes] = (None, b"")

    def with_tables(self, whole: Any, starts: Sequence[int]) -> Launch:
        """For a walk by offsets, whose tables are parts of `whole`. It shares what it prepares with this launch."""
        twin = object.__new__(type(self))
        twin.__dict__ = vars(self) | {"_shared_table": (whole, starts)}
        return twin

    def _dense_plan(self) -> Plan:
        return choose_plan(self.problem, self.extent, self.machine)

    def _pair_plan(self, outline: Outline) -> PairPlan:
        return choose_pair_plan(self.problem, self.extent, self.machine, outline)

    def runner(self, precision: settings.Precision) -> Launch:
        """The launch that takes this one's place on tensor cores, or else this one."""
        return self

    def core_obstacle(self, precision: settings.Precision) -> str:
        """Why it is its own `runner`. The CPU gives no reason."""
        return ""

    def uncompiled(self) -> list[Launch]:
        """The launches that `run` is sure to compile, if those can compile side by side."""
        return []

    def describe_device(self) -> str:
        raise NotImplementedError

    def source(self, schedule: Schedule | None = None) -> str:
        raise NotImplementedError

    def load(self, schedule: Schedule) -> Loaded:
        """Compiles if need be."""
        raise NotImplementedError

    def execute(self, launches: Sequence[Ready], arguments: bytes, memory: Memory, arrays: object) -> None:
        """`arguments` follow the words of each launch's own."""
        raise NotImplementedError

    def read(self, address: int, count: int, dtype: str, memory: Memory) -> np.ndarray:
        """What kernels have written there. On the CPU it is the memory itself, and on a GPU it waits for them."""
        raise NotImplementedError

    def is_being_recorded(self, memory: Memory) -> bool:
        """Whether launches go into a graph or a compiled program, so that nothing can be read."""
        return False

    def aside(self, memory: Memory) -> AbstractContextManager[Memory]:
        """For launches that need not wait for those that the block queues on `memory`."""
        return nullcontext(memory)

    def stages(self, memory: Memory) -> bool:
        """Whether `memory` holds copies of host arrays for this call alone."""
        return False

    def steps(self, works_in_record: bool = False) -> tuple[list[Step], int]:
        """With the records of the workspace."""
        result_words = body_of(self.problem).result_words
        if isinstance(self.plan, Plan):
            return dense_steps(self.plan, self.extent, result_words)
        assert self.itinerary
        return staged_steps(self.plan, self.itinerary, self.extent, result_words, works_in_record)

    @cached_property
    def _pruner(self) -> Pruner | str:
        # Few programs have a call that large.
        from kernfold.runtime.pruning.choice import pruner_for

        return pruner_for(self)

    def pruner(self, prune: settings.Prune) -> Pruner | str:
        """Or the reason why every pair is visited without a look at the data."""
        if not prune:
            return "it is turned off"
        if prune is True:
            return self._pruner
        if self.cost < 1:
            return "the call is too small to gain"
        pruner = self._pruner
        return pruner if isinstance(pruner, str) or pruner.may_pay else "sorting would cost more than it could save"

    def _numbered(self, steps: list[Step], loaded: Loaded) -> list[tuple[int, Step]]:
        """Those that run, each with the number of its kernel."""
        return [
            (min(at, 1), step)
            for at, step in enumerate(steps)
            if not at or (loaded.record_bytes and self.plan.schedule.split)
        ]

    def _prepared(self, is_gated: bool) -> _AllPairs:
        schedule = replace(self.plan.schedule, gate=False) if is_gated else self.plan.schedule
        loaded, layout = self.load(schedule), ArgumentLayout(self.problem, schedule)
        steps, records = self.steps(loaded.works_in_record)
        launches = [
            loaded.ready(number, step, layout.size_words(self.extent, step.sizes))
            for number, step in self._numbered(steps, loaded)
        ]
        self._all_pairs[is_gated] = _AllPairs(layout, launches, records * loaded.record_bytes)
        return self._all_pairs[is_gated]

    def _table_words(self, layout: ArgumentLayout, memory: Memory, own: Mapping[str, int]) -> bytes:
        if self._shared_table:
            whole, starts = self._shared_table
            return layout.offset_table_words(memory.address(memory.packed(whole)), starts)
        home, words = self._resident
        if home is not memory or own:
            tables = self.itinerary.tables if self.itinerary else {}
            packed = {name: memory.packed(table) for name, table in tables.items()}
            words = layout.table_words({name: memory.address(table) for name, table in packed.items()} | dict(own))
            if not own and all(packed[name] is table for name, table in tables.items()):
                self._resident = memory, words
        return words

    def visit_all(self, arguments: Arguments, memory: Memory, gate: int = 0) -> None:
        """With the address of a `gate`, nothing is done if that is open."""
        self._visit(arguments, memory, {"gate": gate} if gate else {})

    def _visit(self, arguments: Arguments, memory: Memory, own: Mapping[str, int]) -> None:
        """`own` has the addresses of the tables that serve this call alone."""
        layout, launches, workspace_bytes = self._all_pairs.get("gate" in own) or self._prepared("gate" in own)
        workspace = memory.empty((workspace_bytes // 8,), "int64") if workspace_bytes else None
        words = arguments.packed(memory.address(workspace) if workspace_bytes else 0)
        if self.itinerary or own:
            words = self._table_words(layout, memory, own) + words
        self.execute(launches, words, memory, (arguments, workspace))

    def run(self, operands: Sequence[Any], memory: Memory, into: list[Any] | None = None) -> list[Any]:
        """The results, in new arrays unless the framework has made them."""
        results = into or [memory.empty(shape, dtype) for shape, dtype in self._results]
        if not self._has_rows:
            return results
        for parts, first in self._preludes:
            known = [*operands, *first.run([operands[source] for source in parts.first_sources], memory)]
            operands = [known[source] for source in parts.rest_sources]
        words = list(operands)
        arrays = [self, *results]
        packed = memory.aligned if self.itinerary or self.plan.schedule.cores else memory.packed
        for slot in self.problem.array_slots:
            array = packed(words[slot])
            arrays.append(array)
            words[slot] = memory.address(array)
        words += map(memory.address, results)
        arguments, chosen = Arguments(words, arrays, self._pack), settings.current()
        if isinstance(pruner := self.pruner(chosen.prune), str):
            self.visit_all(arguments, memory)
        else:
            pruner.run(self, chosen, operands, arguments, memory)
        return results


def compile_together(launches: Sequence[Launch]) -> None:
    """Ahead of running them in turn."""
    if len(waiting := [each for launch in launches for each in launch.uncompiled()]) > 1:
        side_by_side(lambda launch: launch.load(launch.plan.schedule), waiting)
