"""Run a piece of hand-written loop program for each of many items, on the CPU's threads or the GPU's."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Final, Protocol

from kernfold.formula.dtypes import INT64
from kernfold.runtime.threads import run_tasks
from kernfold.schedule.ir import Builder, Kernel, Value

_ITEMS_PER_TASK: Final = 64


class Routine(Protocol):
    def __hash__(self) -> int: ...

    def emit(self, position: Value, first_word: int, lanes: int) -> None:
        """The code for one item, which has `lanes` to itself. On a GPU that is one thread, which goes its own way."""


def routine_kernel(routine: Routine, words: int, lanes: int) -> Kernel:
    """`lanes` is 1 for a GPU."""
    b, on_gpu = Builder({}), lanes == 1
    items, first = b.argument(0), b.task() * _ITEMS_PER_TASK
    if on_gpu:
        first = (first + b.lane().cast(INT64)).first_lane()
    for position in b.loop(first, (first + (1 if on_gpu else _ITEMS_PER_TASK)).at_most(items)):
        routine.emit(position, 1, lanes)
    return Kernel("each", _ITEMS_PER_TASK if on_gpu else lanes, 1 + words, False, 0, b.body)


@lru_cache(maxsize=64)
def _loaded(routine: Routine, words: int, gpu: int | None) -> Any:
    if gpu is None:
        from kernfold.backends.cpu.target import host_target
        from kernfold.runtime import cpu_launch

        return cpu_launch.load_kernel(routine_kernel(routine, words, host_target().unit.vector_bytes // 8))
    from kernfold.runtime import cuda_launch

    return cuda_launch.load_kernel(routine_kernel(routine, words, 1), gpu)


def run_routine(
    routine: Routine, items: int, cost: int, words: Sequence[float], arrays: object, gpu: int | None, stream: int
) -> None:
    """`words` are integers, addresses within `arrays`, and floats. `cost` is the instructions of an item, roughly."""
    kernel, tasks = _loaded(routine, len(words), gpu), -(-items // _ITEMS_PER_TASK)
    arguments = struct.pack("=q" + "".join("d" if isinstance(word, float) else "q" for word in words), items, *words)
    if gpu is None:
        run_tasks(kernel, arguments, tasks, cost * _ITEMS_PER_TASK, arrays, 0)
    else:
        kernel(tasks, stream, arguments)
