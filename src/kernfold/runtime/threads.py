"""Run the tasks of a CPU kernel on several threads. Each takes the next task from a shared counter, natively."""

import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from typing import Final, TypeVar

import numpy as np

from kernfold.runtime.cores import get_num_threads
from kernfold.schedule.arguments import with_scratch
from kernfold.schedule.ir import CACHE_LINE

# In vector instructions: the work that pays for waking a thread, and the work between two looks at Ctrl-C.
_WORK_PER_THREAD: Final = 500_000
_WORK_PER_TURN: Final = 100_000_000
# Neighbouring tasks share cache lines, so they are best left to one thread, while there are enough runs for all.
_FEWEST_RUNS: Final = 64

Entry = Callable[[bytes, int, int, int, int], None]
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


@lru_cache(maxsize=1)
def _pool(threads: int) -> ThreadPoolExecutor:
    """The helpers of the calling thread. They start as they are needed, and end once the pool is replaced."""
    return ThreadPoolExecutor(max_workers=max(threads - 1, 1), thread_name_prefix="kernfold")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def side_by_side(function: Callable[[Item], Outcome], items: Sequence[Item]) -> list[Outcome]:
    """`function` of each item, on threads that end with the call. The caller takes the first, and any that is left."""
    helpers, futures = get_num_threads() - 1, list[Future[Outcome]]()
    with ThreadPoolExecutor(max(helpers, 1), "kernfold") as pool:
        with suppress(RuntimeError):
            for item in items[1:] if helpers else ():
                futures.append(pool.submit(function, item))
        return [
            futures[at - 1].result() if 0 < at <= len(futures) and not futures[at - 1].cancel() else function(item)
            for at, item in enumerate(items)
        ]


def threads_for(tasks: int, task_cost: int) -> int:
    useful = min(tasks, tasks * task_cost // _WORK_PER_THREAD)
    return min(useful, get_num_threads()) if useful > 1 else 1


def _help(entry: Entry, arguments: bytes, counter: ctypes.c_int64, tasks: int, run: int, memory: object) -> None:
    """Holds `memory`, so that it outlives this thread's work even if the caller is interrupted twice."""
    entry(arguments, ctypes.addressof(counter), tasks, tasks, run)


def _own_arguments(arguments: bytes, tasks: int, scratch_bytes: int) -> tuple[bytes, object]:
    """One thread's arguments, and the scratch memory that they point to."""
    if not scratch_bytes:
        return arguments, None
    scratch = np.empty(scratch_bytes + CACHE_LINE, np.uint8)
    return with_scratch(arguments, (scratch.ctypes.data + CACHE_LINE - 1) & -CACHE_LINE, tasks), scratch


def run_tasks(
    entry: Entry, arguments: bytes, tasks: int, task_cost: int, memory: object, scratch_bytes: int, dearest: int = 0
) -> None:
    """`task_cost` is that of an average task. If that of the `dearest` is known, a thread takes several at once."""
    run = max(min(_WORK_PER_THREAD // dearest, tasks // _FEWEST_RUNS), 1) if dearest else 1
    arguments, _scratch = _own_arguments(arguments, tasks, scratch_bytes)
    counter = ctypes.c_int64(0)
    helpers: list[Future[None]] = []
    try:
        if (threads := threads_for(tasks, task_cost)) > 1:
            pool = _pool(get_num_threads())
            # No thread can start once the interpreter is exiting, or at the system's limit: those that did suffice.
            with suppress(RuntimeError):
                for _ in range(threads - 1):
                    own, scratch = _own_arguments(arguments, tasks, scratch_bytes)
                    helpers.append(pool.submit(_help, entry, own, counter, tasks, run, (memory, scratch)))
        while counter.value < tasks:
            entry(arguments, ctypes.addressof(counter), tasks, _WORK_PER_TURN // (run * task_cost), run)
    finally:
        counter.value = tasks
        for helper in helpers:
            if not helper.cancel():
                helper.result()
