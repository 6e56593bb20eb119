"""Launches on the CPU."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from kernfold.backends.cpu import jit, maths, printer
from kernfold.backends.cpu.target import CpuTarget, host_target
from kernfold.formula.dtypes import ITEMSIZE
from kernfold.problem.hoisting import hoisting
from kernfold.problem.problem import Extent, Problem
from kernfold.runtime import disk_cache
from kernfold.runtime.host_memory import LARGE, check_compiler_room
from kernfold.runtime.launch import Launch, Loaded
from kernfold.runtime.memory import Memory, host_view
from kernfold.runtime.pool import Job
from kernfold.runtime.steps import Ready, Route
from kernfold.runtime.threads import Entry, run_tasks, threads_for
from kernfold.schedule.blockable import blockable
from kernfold.schedule.ir import Kernel, Program
from kernfold.schedule.plan import Schedule
from kernfold.schedule.programs import build_program


def generate(problem: Problem, schedule: Schedule, target: CpuTarget) -> tuple[Program, str]:
    program = build_program(problem, schedule, maths.library(target.isa, schedule.lanes))
    return program, printer.print_module(program.kernels, target)


def _compiled(source: str, names: Sequence[str], target: CpuTarget) -> list[Entry]:
    toolchain = f"{jit.VERSION} {jit.SETTINGS} {target!r}"

    def compile_source() -> bytes:
        check_compiler_room(len(source))
        return jit.compile_object(source, target)

    def load() -> list[Entry]:
        code = disk_cache.compiled(source, toolchain, compile_source)
        check_compiler_room(0)
        return jit.load(code, names, target)

    # Ctrl-C would wait for LLVM, or else come between the steps by which llvmlite hands its objects over.
    return Job(load).result_from_aside()


def load_kernel(kernel: Kernel) -> Entry:
    return _compiled(printer.print_module([kernel], host_target()), [kernel.name], host_target())[0]


@lru_cache(maxsize=512)
def _loaded(problem: Problem, schedule: Schedule, target: CpuTarget) -> Loaded:
    program, source = generate(problem, schedule, target)
    return Loaded.of(_compiled(source, [kernel.name for kernel in program.kernels], target), program)


class CpuLaunch(Launch):
    def __init__(self, problem: Problem, extent: Extent, route: Route | None) -> None:
        self._target = host_target()
        if (parts := hoisting(problem)) and parts.pays(extent) and blockable(parts.rest):
            first, extent = parts.extents(extent)
            self._preludes, problem = [(parts, CpuLaunch(parts.first, first, None))], parts.rest
        super().__init__(problem, extent, self._target.unit, route)
        # The first task may touch every page of a result, which the system then has to clear.
        self._fills_much = sum(math.prod(shape) * ITEMSIZE[dtype] for shape, dtype in self._results) >= LARGE

    def describe_device(self) -> str:
        threads = threads_for(*self.first_step[:2])
        return f"CPU ({self._target}), {f'{threads} threads' if threads > 1 else 'in the calling thread'}"

    def source(self, schedule: Schedule | None = None) -> str:
        return generate(self.problem, schedule or self.plan.schedule, self._target)[1]

    def load(self, schedule: Schedule) -> Loaded:
        return _loaded(self.problem, schedule, self._target)

    def execute(self, launches: Sequence[Ready], arguments: bytes, memory: Memory, arrays: object) -> None:
        for entry, (tasks, cost, _, dearest), scratch_bytes, size_words, *_ in launches:
            run_tasks(entry, size_words + arguments, tasks, cost, arrays, scratch_bytes, dearest, self._fills_much)

    def read(self, address: int, count: int, dtype: str, memory: Memory) -> np.ndarray:
        return host_view(address, (count,), dtype)
