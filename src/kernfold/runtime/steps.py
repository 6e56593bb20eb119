"""The kernel launches that one call is made of."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from kernfold.problem.problem import Extent
from kernfold.schedule.arguments import DenseSizes, Sizes, StageSizes
from kernfold.schedule.plan import Outline, PairPlan, Plan


class Step(NamedTuple):
    """The first step folds, and the later ones merge."""

    tasks: int
    task_cost: int  # instructions, roughly
    sizes: Sizes
    dearest: int = 0  # the cost of the longest task, if tasks may be short


class Ready(NamedTuple):
    """A step with its kernel."""

    kernel: Any
    step: Step
    scratch_bytes: int
    size_words: bytes
    lanes: int
    shared_bytes: int


class Stage(NamedTuple):
    """The tasks of one step over a pair set, for one batch. The first `saving` of them leave partial results."""

    tasks: int
    saving: int
    turns: int  # of all tasks together, roughly
    longest: int  # the turns of one task, at most
    stride: int = 1


class Itinerary(NamedTuple):
    """The stages take their tasks from `tables` in turn, and number their records in turn."""

    tables: Mapping[str, Any]
    stages: Sequence[Stage]
    band: tuple[int, int] = (0, 0)


class Partition(NamedTuple):
    """The pairs of equal labels. Each side has its ascending `labels`, and the `bounds` of their points."""

    sides: tuple[Any, Any]
    upload: Callable[[np.ndarray], Any]

    def bounds(self) -> np.ndarray:
        """For each label of either side, the rows and the columns before it; and then all of them."""
        labels = np.union1d(*(side.labels for side in self.sides))
        places = (np.append(np.searchsorted(side.labels, labels), len(side.labels)) for side in self.sides)
        return np.column_stack([side.bounds[own] for side, own in zip(self.sides, places, strict=True)])


class Route(Protocol):
    """A pair set, as a launch sees it."""

    def outline(self) -> Outline: ...

    def itinerary(self, plan: PairPlan) -> Itinerary: ...

    def partition(self) -> Partition | None: ...


def _merge_cost(turns: int, result_words: int) -> int:
    return 100 + 10 * turns * result_words


def dense_steps(plan: Plan, extent: Extent, result_words: int) -> tuple[list[Step], int]:
    """The steps, and the records of their workspace."""
    sizes = DenseSizes(extent.rows, extent.cols, plan.batches, plan.row_blocks, plan.splits, plan.span)
    groups = plan.batches * plan.row_blocks
    merge = Step(groups * plan.schedule.rows_per_lane, _merge_cost(plan.splits, result_words), sizes)
    fold = Step(plan.tasks, plan.task_cost, sizes, dearest=plan.task_cost)
    return [fold, merge], groups * (plan.splits + plan.schedule.split)


def staged_steps(
    plan: PairPlan, itinerary: Itinerary, extent: Extent, result_words: int, works_in_record: bool
) -> tuple[list[Step], int]:
    stages, batches = itinerary.stages, math.prod(extent.batch)
    saved = sum(stage.saving for stage in stages)
    records = saved + works_in_record * max(stage.tasks - stage.saving for stage in stages)
    common = (extent.rows, extent.cols, batches, extent.pairs, *itinerary.band, records, saved)
    steps: list[Step] = []
    first_task = first_record = 0
    for tasks, saving, turns, longest, stride in stages:
        mean, dearest = (
            _merge_cost(each, result_words) if steps else (each + 10) * plan.step_cost
            for each in (turns // max(tasks, 1), longest)
        )
        steps.append(
            Step(batches * tasks, mean, StageSizes(*common, first_task, saving, first_record, stride), dearest)
        )
        # Ranges have a table of their own, so the merge after them is the first to use that of the lists.
        first_task += tasks if plan.schedule.walk and (plan.schedule.walk.by_lists or len(steps) > 1) else 0
        first_record += saving
    return steps, batches * records
