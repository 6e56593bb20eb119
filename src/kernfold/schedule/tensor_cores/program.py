"""The kernels of a call on the tensor cores, in the order in which they run."""

from kernfold.problem.problem import Problem
from kernfold.schedule.body import body_of
from kernfold.schedule.ir import Builder, Kernel, Library
from kernfold.schedule.nest import Program, merging_kernels
from kernfold.schedule.plan import Schedule
from kernfold.schedule.task import Task
from kernfold.schedule.tensor_cores import packing, selections, sums
from kernfold.schedule.tensor_cores.study import study
from kernfold.schedule.walks import new_task


def build_program(problem: Problem, schedule: Schedule, library: Library) -> Program:
    """`centre` if there are differences, `pack`, `fold`, `redo` unless it selects, and `merge` if it splits."""
    assert schedule.cores
    found = study(problem, schedule.cores.is_fast)
    assert found
    fold, redo = (new_task(Builder(library, body_of(problem).outlined), problem, schedule, False) for _ in range(2))

    def kernel(name: str, task: Task) -> Kernel:
        return Kernel(name, schedule.lanes, task.layout.count, task is fold, task.scratch_bytes, task.builder.body)

    kernels = [packing.centring_kernel(library, problem, schedule, found)] if packing.centres(found) else []
    kernels.append(packing.packing_kernel(library, problem, schedule, found))
    works_in_record = False
    if found.selects:
        works_in_record = selections.fold(fold, problem, found)
    else:
        sums.fold(fold, problem, found, schedule.cores.is_fast)
        sums.redo(redo, problem)
    kernels.append(kernel("fold", fold)._replace(shared_bytes=fold.shared_bytes, resident=schedule.cores.resident))
    kernels += [kernel("redo", redo)] * (not found.selects) + merging_kernels(problem, schedule, library)
    return Program(kernels, fold.record_bytes, works_in_record)
