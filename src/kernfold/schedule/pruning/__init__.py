"""Kernels that skip tiles of columns: a probe for whether that pays, a sort along a curve, and the fold itself."""

from kernfold.problem.problem import Problem
from kernfold.schedule.ir import Library, Program
from kernfold.schedule.plan import Role, Schedule
from kernfold.schedule.pruning import fold, ordering, probe


def build_program(problem: Problem, schedule: Schedule, library: Library) -> Program:
    assert schedule.tiling
    module = {Role.PROBE: probe, Role.SORT: ordering, Role.FOLD: fold}[schedule.tiling.role]
    program: Program = module.build_program(problem, schedule, library)
    return program
