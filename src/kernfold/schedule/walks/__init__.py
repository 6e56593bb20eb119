"""Which pairs a task visits: all of them, ranges of columns, or a list for each lane."""

from kernfold.problem.problem import Problem
from kernfold.schedule.ir import Builder
from kernfold.schedule.plan import Schedule
from kernfold.schedule.task import Task
from kernfold.schedule.walks.dense import DenseTask
from kernfold.schedule.walks.lists import ListsTask
from kernfold.schedule.walks.ranges import RangesTask


def new_task(builder: Builder, problem: Problem, schedule: Schedule, merging: bool) -> Task:
    if schedule.walk is None:
        return DenseTask(builder, problem, schedule, merging)
    return (ListsTask if merging or schedule.walk.by_lists else RangesTask)(builder, problem, schedule)
