"""A problem at one extent on one device: all that can be worked out before the arrays arrive."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kernfold.problem.problem import Extent, Problem
from kernfold.runtime.memory import Memory
from kernfold.schedule.arguments import ArgumentLayout
from kernfold.schedule.nest import workspace_bytes
from kernfold.schedule.plan import Machine, choose_plan


class Loaded(NamedTuple):
    """Kernels that are ready to run, with the bytes of scratch memory that each needs for a worker."""

    kernels: Sequence[Any]
    scratch_bytes: Sequence[int]
    record_bytes: int


class Launch:
    """Constructing one compiles nothing."""

    def __init__(self, problem: Problem, extent: Extent, machine: Machine) -> None:
        self.problem, self.extent = problem, extent
        self.plan = plan = choose_plan(problem, extent, machine)
        self._results = [(extent.shape_of(result), result.dtype) for result in problem.results]
        self._layout = ArgumentLayout(problem, plan.schedule.batch_rank)
        self._fixed_words = self._layout.fixed_words(extent, plan)
        self._pack = self._layout.packer().pack
        # Of the folding kernel, and of the merging one if there is one.
        self._task_counts = (plan.tasks, plan.batches * plan.row_blocks * plan.schedule.rows_per_lane)
        self._kernels: list[tuple[Any, int, int]] = []  # each with its tasks and its scratch bytes
        self._workspace_bytes = 0

    def describe_device(self) -> str:
        raise NotImplementedError

    def source(self) -> str:
        raise NotImplementedError

    def _load(self) -> Loaded:
        """Compiles if need be."""
        raise NotImplementedError

    def _execute(self, arguments: bytes, memory: Memory, arrays: object) -> None:
        raise NotImplementedError

    def run(self, operands: Sequence[Any], memory: Memory) -> list[Any]:
        results = [memory.empty(shape, dtype) for shape, dtype in self._results]
        if not self._task_counts[0]:
            return results
        if not self._kernels:
            kernels, scratch_bytes, record_bytes = self._load()
            self._workspace_bytes = workspace_bytes(record_bytes, self.plan)
            self._kernels = list(zip(kernels, self._task_counts, scratch_bytes, strict=False))
        words = list(operands)
        arrays = list(results)
        for slot in self.problem.array_slots:
            array = memory.packed(words[slot])
            arrays.append(array)
            words[slot] = memory.address(array)
        words += map(memory.address, results)
        if self._workspace_bytes:
            arrays.append(memory.empty((self._workspace_bytes // 8,), "int64"))
        words.append(memory.address(arrays[-1]) if self._workspace_bytes else 0)
        self._execute(self._pack(self._fixed_words, *words), memory, arrays)
        return results
