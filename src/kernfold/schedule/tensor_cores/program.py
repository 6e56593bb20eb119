"""The kernels of a call on the tensor cores: `fold` and `merge` as for any other, then `centre` and `pack`."""

from kernfold.problem.problem import Problem
from kernfold.schedule.body import body_of
from kernfold.schedule.ir import Builder, Kernel, Library
from kernfold.schedule.nest import Program, merging_kernels
from kernfold.schedule.plan import Schedule
from kernfold.schedule.tensor_cores import packing, selections, sums
from kernfold.schedule.tensor_cores.study import study
from kernfold.schedule.walks import new_task


def build_program(problem: Problem, schedule: Schedule, library: Library) -> Program:
    assert schedule.cores
    found = study(problem, schedule.cores.is_fast)
    assert found
    task = new_task(Builder(library, body_of(problem).outlined), problem, schedule, merging=False)
    works_in_record = found.selects and selections.fold(task, problem, found)
    if not found.selects:
        sums.fold(task, problem, found, schedule.cores.is_fast)
    code = task.builder.body
    fold = Kernel(
        "fold",
        schedule.lanes,
        task.layout.count,
        True,
        task.scratch_bytes,
        code,
        task.shared_bytes,
        schedule.cores.resident,
    )
    preparing = (
        kernel(library, problem, schedule, found) for kernel in (packing.centring_kernel, packing.packing_kernel)
    )
    return Program([fold, *merging_kernels(problem, schedule, library), *preparing], task.record_bytes, works_in_record)
