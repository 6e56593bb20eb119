"""Choose a schedule from the formula, the sizes and the machine: never from timings or the number of threads."""

import math
from dataclasses import replace
from typing import Final

from kernfold.formula.dtypes import index_dtype
from kernfold.problem.batches import merged_batch_axes
from kernfold.problem.problem import Extent, Problem
from kernfold.schedule.body import body_of
from kernfold.schedule.plan.cpu import cpu_plan
from kernfold.schedule.plan.gpu import fitting_forms, gpu_plan, gpu_schedules, gpu_workers
from kernfold.schedule.plan.pair_sets import Outline, PairPlan, choose_pair_plan
from kernfold.schedule.plan.records import (
    BLOCK,
    CHAIN,
    LONGEST_QUEUED_LIST,
    Machine,
    Multiprocessors,
    Numbering,
    Plan,
    Role,
    Schedule,
    VectorUnit,
    Walk,
)

__all__ = [
    "BLOCK",
    "CHAIN",
    "LONGEST_QUEUED_LIST",
    "Machine",
    "Multiprocessors",
    "Numbering",
    "Outline",
    "PairPlan",
    "Plan",
    "Role",
    "Schedule",
    "VectorUnit",
    "Walk",
    "choose_pair_plan",
    "choose_plan",
    "completed",
    "gpu_schedules",
    "gpu_workers",
]

# A first block that must be summed again is then a small part of a task.
_UNSHIFTED_SPAN: Final = 32 * BLOCK


def completed(plan: Plan, problem: Problem, extent: Extent) -> Plan:
    """With what any machine's schedule says of the sizes."""
    batch_rank = len(merged_batch_axes(problem, extent).lengths)
    schedule = replace(
        plan.schedule, split=plan.splits > 1, batch_rank=batch_rank, index_dtype=index_dtype(extent.cols)
    )
    return plan._replace(schedule=schedule)


def choose_plan(problem: Problem, extent: Extent, machine: Machine) -> Plan:
    body = body_of(problem)
    sizes = (math.prod(extent.batch), extent.rows, extent.cols)
    plan = cpu_plan(problem, machine, *sizes) if isinstance(machine, VectorUnit) else gpu_plan(body, machine, *sizes)
    schedule = completed(plan, problem, extent).schedule
    if plan.span >= _UNSHIFTED_SPAN and body.unshifted and not schedule.registers:
        # Scaling a column pays only where a tile shares the work.
        prescaled = fitting_forms(body, schedule.tile) if schedule.tile else 0
        schedule = replace(schedule, unshifted=BLOCK if schedule.tile else schedule.chunk, prescaled=prescaled)
    return plan._replace(schedule=schedule)
