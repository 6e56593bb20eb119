"""Launches on a GPU."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, Final, cast

import numpy as np

from kernfold.backends.cuda import driver, maths, nvrtc, printer
from kernfold.backends.cuda.bindings import CudaUnavailableError
from kernfold.problem.problem import Extent, Problem
from kernfold.runtime import disk_cache, settings
from kernfold.runtime.launch import Launch, Loaded
from kernfold.runtime.memory import Memory
from kernfold.runtime.pool import side_by_side
from kernfold.runtime.staging import DriverMemory, through_gpu
from kernfold.runtime.steps import Ready, Route
from kernfold.schedule.arguments import with_scratch
from kernfold.schedule.body import body_of
from kernfold.schedule.ir import Kernel, Program
from kernfold.schedule.plan import Multiprocessors, Schedule, gpu_workers
from kernfold.schedule.plan.gpu import core_obstacle
from kernfold.schedule.programs import build_program

_MOST_BLOCKS: Final = 2**31 - 1
# Arguments that a captured graph copies from the host at each replay.
_CAPTURED: Final[list[bytes]] = []


def generate(problem: Problem, schedule: Schedule) -> tuple[Program, str]:
    program = build_program(problem, schedule, maths.LIBRARY)
    return program, printer.print_module(program.kernels)


def cubin_for(source: str, architecture: int) -> bytes:
    return disk_cache.compiled(source, _toolchain(architecture), lambda: nvrtc.compile_cubin(source, architecture))


def _toolchain(architecture: int) -> str:
    return f"{nvrtc.version()} {nvrtc.OPTIONS} sm_{architecture}"


def _cubin(source: str, device: driver.Device) -> bytes:
    units = printer.separate_units(source)
    # A driver runs the code of a newer NVRTC of its own major version, but does not promise to link it.
    if len(units) == 1 or nvrtc.release() > driver.release():
        return cubin_for(source, device.architecture)

    def linked() -> bytes:
        cubins = side_by_side(lambda unit: nvrtc.compile_unit(unit, device.architecture), units)
        with device:
            return device.link(cubins)

    return disk_cache.compiled(source, f"{_toolchain(device.architecture)} linked by {driver.release()}", linked)


@lru_cache(maxsize=512)
def _function(cubin: bytes, name: str, device: driver.Device) -> driver.Function:
    with device:
        return device.load(cubin, [name])[0]


def usable_gpus() -> int:
    count = 0
    with suppress(CudaUnavailableError):
        nvrtc.check_against(driver.release())
        for gpu in range(driver.device_count()):
            with suppress(CudaUnavailableError):
                nvrtc.target_for(driver.architecture_of(gpu))
                count += 1
    return count


def _compiled(kernel: Kernel, device: driver.Device) -> driver.Function:
    """Each kernel is a module of its own, so that several compile side by side."""
    nvrtc.check_against(driver.release())
    function = _function(_cubin(printer.print_module([kernel]), device), kernel.name, device)
    if kernel.shared_bytes:
        with device:
            device.allow_shared(function, kernel.shared_bytes)
    return function


def load_kernel(kernel: Kernel, gpu: int) -> Callable[[int, int, bytes], None]:
    """A function that queues so many tasks of the kernel on a stream, with those arguments."""
    device = driver.device(gpu)
    function = _compiled(kernel, device)

    def queue(tasks: int, stream: int, arguments: bytes) -> None:
        with device:
            device.launch(function, tasks, kernel.lanes, stream, arguments)

    return queue


class _Kernels:
    """Those of one schedule. They are `loaded` at their first use."""

    def __init__(self, problem: Problem, schedule: Schedule, device: driver.Device) -> None:
        self._problem, self._schedule, self._device = problem, schedule, device
        self.loaded: Loaded | None = None

    def load(self) -> Loaded:
        if self.loaded is None:
            program = build_program(self._problem, self._schedule, maths.LIBRARY)
            kernels = side_by_side(lambda kernel: _compiled(kernel, self._device), program.kernels)
            self.loaded = Loaded.of(kernels, program)
        return self.loaded


_kernels: Final = lru_cache(maxsize=512)(_Kernels)


class _OnStream:
    """The same memory, for launches on another stream."""

    def __init__(self, memory: Memory, stream: int) -> None:
        self._memory, self.stream = memory, lambda: stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._memory, name)


class CudaLaunch(Launch):
    def __init__(
        self, problem: Problem, extent: Extent, gpu: int, route: Route | None, tries_cores: bool = True
    ) -> None:
        self._gpu, self._device = gpu, driver.device(gpu)
        machine = Multiprocessors(self._device.multiprocessors, self._device.architecture)
        super().__init__(problem, extent, machine, route)
        if self.first_step.tasks > _MOST_BLOCKS:
            raise ValueError(f"A batch of shape {extent.batch} is more than one GPU launch takes. Reduce it in parts.")
        self._obstacle = core_obstacle(body_of(problem), machine, extent, self.plan.schedule.walk)
        self._on_cores: dict[str, Launch | str] = {}
        if tries_cores and not self._obstacle:
            # Few programs have such a call.
            from kernfold.runtime.core_launch import core_launches

            self._on_cores = core_launches(self, gpu, route)

    def runner(self, precision: settings.Precision) -> Launch:
        return other if isinstance(other := self._on_cores.get(precision), Launch) else self

    def core_obstacle(self, precision: settings.Precision) -> str:
        reason = self._on_cores.get(precision, self._obstacle or "they are turned off")
        return reason if isinstance(reason, str) else ""

    def uncompiled(self) -> list[Launch]:
        if self._on_cores and (other := self.runner(settings.current().precision)) is not self:
            return other.uncompiled()
        if self._all_pairs or not self._has_rows or not isinstance(self.pruner(settings.current().prune), str):
            return []
        own = [] if _kernels(self.problem, self.plan.schedule, self._device).loaded else [self]
        return [*own, *[each for _, first in self._preludes for each in first.uncompiled()]]

    def describe_device(self) -> str:
        return f"cuda:{self._gpu} ({self._device})"

    def source(self, schedule: Schedule | None = None) -> str:
        return generate(self.problem, schedule or self.plan.schedule)[1]

    def load(self, schedule: Schedule) -> Loaded:
        return _kernels(self.problem, schedule, self._device).load()

    def read(self, address: int, count: int, dtype: str, memory: Memory) -> np.ndarray:
        found = np.empty(count, dtype)
        with self._device:
            self._device.download(found.ctypes.data, address, found.nbytes, memory.stream())
        return found

    def is_being_recorded(self, memory: Memory) -> bool:
        if not memory.may_wait:
            return True
        # The default stream cannot be.
        if not (stream := memory.stream()):
            return False
        with self._device:
            return self._device.is_capturing(stream)

    @contextmanager
    def aside(self, memory: Memory) -> Iterator[Memory]:
        """Kernels that find their gate shut would otherwise delay the end of a call."""
        if memory.may_wait:
            # A captured graph starts them at less cost.
            yield memory
            return
        with self._device, self._device.branch(memory.stream()) as stream:
            yield cast(Memory, _OnStream(memory, stream))

    def stages(self, memory: Memory) -> bool:
        return isinstance(memory, DriverMemory)

    def execute(self, launches: Sequence[Ready], arguments: bytes, memory: Memory, arrays: object) -> None:
        """Temporary arrays may be dropped at once: the framework reuses memory only in stream order."""
        device, stream = self._device, memory.stream()
        with device:
            for kernel, (tasks, *_), scratch_bytes, size_words, lanes, shared_bytes in launches:
                blocks, words = tasks, size_words + arguments
                if scratch_bytes:
                    blocks = min(tasks, gpu_workers(device.multiprocessors, lanes, scratch_bytes))
                    scratch = memory.empty((blocks * scratch_bytes // 8,), "int64")
                    words = with_scratch(words, memory.address(scratch), tasks)
                if len(words) > 8 * printer.MOST_WORDS_BY_VALUE:
                    block = memory.empty((len(words) // 8,), "int64")
                    device.upload(memory.address(block), words, len(words), stream)
                    if stream and device.is_capturing(stream):
                        _CAPTURED.append(words)
                    words = struct.pack("=Q", memory.address(block))
                device.launch(kernel, blocks, lanes, stream, words, shared_bytes)

    def run(self, operands: Sequence[Any], memory: Memory, into: list[Any] | None = None) -> list[Any]:
        if memory.gpu is None:
            results = into or [memory.empty(shape, dtype) for shape, dtype in self._results]
            through_gpu(self, self._gpu, operands, memory, results)
            return results
        if self._on_cores and (other := self.runner(settings.current().precision)) is not self:
            return other.run(operands, memory, into)
        return super().run(operands, memory, into)
