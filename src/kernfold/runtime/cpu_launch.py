"""Launches on the CPU."""

from functools import lru_cache

from kernfold.backends.cpu import jit, maths, printer
from kernfold.backends.cpu.target import CpuTarget, host_target
from kernfold.problem.problem import Extent, Problem
from kernfold.runtime import disk_cache
from kernfold.runtime.launch import Launch, Loaded
from kernfold.runtime.memory import Memory
from kernfold.runtime.threads import run_tasks, threads_for
from kernfold.schedule.body import body_of
from kernfold.schedule.nest import Program, build_program
from kernfold.schedule.plan import Schedule


def generate(problem: Problem, schedule: Schedule, target: CpuTarget) -> tuple[Program, str]:
    program = build_program(problem, schedule, maths.library(target.isa, schedule.lanes))
    return program, printer.print_module(program.kernels, target)


@lru_cache(maxsize=512)
def _loaded(problem: Problem, schedule: Schedule, target: CpuTarget) -> Loaded:
    program, source = generate(problem, schedule, target)
    toolchain = f"{jit.VERSION} {jit.SETTINGS} {target!r}"
    code = disk_cache.compiled(source, toolchain, lambda: jit.compile_object(source, target))
    entries = jit.load(code, [kernel.name for kernel in program.kernels], target)
    return Loaded(entries, program.scratch_bytes, program.record_bytes)


class CpuLaunch(Launch):
    def __init__(self, problem: Problem, extent: Extent) -> None:
        self._target = host_target()
        super().__init__(problem, extent, self._target.unit)
        self._task_costs = (self.plan.task_cost, 100 + 10 * self.plan.splits * body_of(problem).result_words)

    def describe_device(self) -> str:
        threads = threads_for(self.plan.tasks, self.plan.task_cost)
        return f"CPU ({self._target}), {f'{threads} threads' if threads > 1 else 'in the calling thread'}"

    def source(self) -> str:
        return generate(self.problem, self.plan.schedule, self._target)[1]

    def _load(self) -> Loaded:
        return _loaded(self.problem, self.plan.schedule, self._target)

    def _execute(self, arguments: bytes, memory: Memory, arrays: object) -> None:
        for (entry, tasks, scratch_bytes), cost in zip(self._kernels, self._task_costs, strict=False):
            run_tasks(entry, arguments, tasks, cost, arrays, scratch_bytes)
