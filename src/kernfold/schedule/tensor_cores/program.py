"""The kernels of a call on the tensor cores, in the order in which they run."""

from dataclasses import replace

from kernfold.problem.problem import Problem
from kernfold.schedule.body import body_of
from kernfold.schedule.ir import Builder, Kernel, Library, Program
from kernfold.schedule.nest import merging_kernels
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
    cores, works_in_record = schedule.cores, False

    def task_of(own: Schedule) -> Task:
        return new_task(Builder(library, body_of(problem).outlined), problem, own, merging=False)

    first = [packing.centring_kernel(library, problem, schedule, found)] if packing.centres(found) else []
    first.append(packing.packing_kernel(library, problem, schedule, found))
    task, last = task_of(schedule), merging_kernels(problem, schedule, library)
    if found.selects:
        works_in_record = selections.fold(task, problem, found)
    else:
        sums.fold(task, problem, found, cores.is_fast)
        direct = replace(schedule, lanes=schedule.lanes // cores.direct_rows, rows_per_lane=cores.direct_rows)
        last.insert(0, sums.redo(task_of(direct), problem))
    needs = (task.scratch_bytes, task.builder.body, task.shared_bytes, cores.resident)
    fold = Kernel("fold", schedule.lanes, task.layout.count, True, *needs)
    return Program([*first, fold, *last], task.record_bytes, works_in_record)
