"""Plans for pair sets. They cut long rows into pieces, so that no task is much longer than the others."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Final, NamedTuple

import numpy as np

from kernfold.formula.dtypes import index_dtype
from kernfold.problem.batches import merged_batch_axes
from kernfold.problem.problem import Extent, Problem
from kernfold.problem.reductions import Dense
from kernfold.schedule.body import Body, body_of, words
from kernfold.schedule.plan import gpu
from kernfold.schedule.plan.cpu import cpu_schedule, cpu_span, cpu_work, shared_columns_schedule
from kernfold.schedule.plan.records import BLOCK, Machine, Multiprocessors, Schedule, VectorUnit, Walk
from kernfold.schedule.plan.work import Work, ceil_div, largest_power_of_two

# What is left of a range after its last chunk goes one column at a time, so only long ranges take longer chunks.
_LONGEST_CHUNK: Final = 8
_LONG_RANGE: Final = 512
# What a lane pays to gather a word, in instructions.
_GATHER_COST: Final = 8
# The warps that each of a GPU's schedulers should have to choose from.
_BUSY_WARPS: Final = 8
# On a GPU, a shorter piece is not worth the launch that merges it.
_SHORTEST_RANGE: Final = 256
_SHORTEST_LIST: Final = 64
# A longer list would keep the other lanes of its task waiting for longer than its pieces take to merge.
_CPU_LIST: Final = 256
_PREFETCHED_COLUMNS: Final = 16
_CPU_REGISTERS: Final = 32


class Outline(NamedTuple):
    """What the planner knows of a pair set. For ranges, that includes the rows and the columns of each block."""

    walk: Walk
    heights: np.ndarray = np.zeros(0)
    widths: np.ndarray = np.zeros(0)
    mean_range: float = 0  # in columns
    # Of lists, where the length of the data does not tell.
    entries: int | None = None
    largest_index: int = 0

    def pairs(self, extent: Extent) -> int:
        return extent.pairs if self.entries is None else self.entries

    def steps(self, rows_per_task: int) -> tuple[int, int]:
        """The columns that all tasks together visit, and the most that one does."""
        widths = self.widths + self.walk.banded * (rows_per_task - 1.0)
        return int(-(-self.heights // rows_per_task) @ widths), int(widths.max(initial=0))


class PairPlan(NamedTuple):
    schedule: Schedule
    span: int  # the most steps of a task
    step_cost: int  # instructions, roughly


def _for_ranges(schedule: Schedule, walk: Walk, are_long: bool = False) -> Schedule:
    chunk = schedule.chunk if are_long else min(schedule.chunk, _LONGEST_CHUNK)
    # With their few rows a lane, products are no cheaper than differences.
    prescaled = 0 if walk.banded else min(schedule.prescaled, 1)
    return replace(schedule, chunk=chunk, block=min(schedule.block, BLOCK), prescaled=prescaled, walk=walk)


def _only_stores(body: Body) -> bool:
    return all(isinstance(reduction, Dense) for reduction in body.reductions)


def _cpu_plan(problem: Problem, unit: VectorUnit, outline: Outline, batches: int, pairs: int) -> PairPlan:
    body, walk = body_of(problem), outline.walk
    work = cpu_work(body)
    if walk.by_lists:
        schedule = cpu_schedule(body, work, unit, 1)
        # Wide sums are in memory, where several columns can share each access.
        schedule = replace(schedule, chunk=min(schedule.chunk, 4) if body.has_loops else 1, walk=walk)
        span = min(max(_CPU_LIST, 16 * work.list_length), cpu_span(work, schedule, batches * pairs, pairs))
        return PairPlan(schedule, span, work.per_pair + _GATHER_COST * (words(body.columns.values) + 1))
    # Rows in flight hide latency, unless too many of them idle.
    many, few = (shared_columns_schedule(problem, work, unit, rows) for rows in (1 << 20, 1))
    pairs_visited = [outline.steps(each.rows_per_task)[0] * each.rows_per_task for each in (many, few)]
    schedule = _for_ranges(many if pairs_visited[0] < 1.1 * pairs_visited[1] else few, walk)
    if body.row_words > _CPU_REGISTERS and not (body.has_loops or schedule.registers):
        # A wide pair has enough independent work of its own, and more would only spill.
        schedule = replace(schedule, rows_per_lane=1, chunk=1)
    if schedule.registers and _only_stores(body):
        # A few stores at a time drain during the next contractions, where a whole tile's would stall them.
        chunk = largest_power_of_two(schedule.chunk, _LONGEST_CHUNK)
        schedule = replace(schedule, chunk=chunk, block=chunk, prefetched=_PREFETCHED_COLUMNS)
    elif walk.sorted_cols:
        schedule = replace(schedule, prefetched=BLOCK if schedule.registers else _PREFETCHED_COLUMNS)
    steps, longest = outline.steps(schedule.rows_per_task)
    return PairPlan(
        schedule, cpu_span(work, schedule, batches * steps, longest), schedule.rows_per_lane * work.per_pair
    )


def gpu_range_schedules(body: Body, walk: Walk, are_long: bool = False) -> Iterator[Schedule]:
    """Those for all pairs, and the same with one warp a task for blocks of few rows."""
    for each in gpu.gpu_schedules(body):
        fewer_rows = replace(each, rows_per_lane=min(each.rows_per_lane, 4))
        for lanes in dict.fromkeys([min(each.lanes, 4 * gpu.WARP), gpu.WARP]):
            yield _for_ranges(gpu.with_lanes(body, fewer_rows, lanes), walk, are_long)


def gpu_list_schedule(body: Body, walk: Walk) -> Schedule:
    *_, single = gpu.gpu_schedules(body)
    work = gpu.gpu_work(body)
    is_plain = not (body.has_loops or body.is_long or work.list_length)
    # Several columns at once keep more loads in flight.
    chunk = largest_power_of_two(24 // (words(body.columns.values) + 1), min(single.chunk, 4))
    lanes = 2 * gpu.WARP if is_plain else gpu.WARP
    return replace(single, lanes=lanes, chunk=chunk, tile=0, block=BLOCK, branch_free=False, walk=walk)


def _gpu_plan(body: Body, machine: Multiprocessors, outline: Outline, batches: int, pairs: int) -> PairPlan:
    work, schedulers = gpu.gpu_work(body), machine.count * gpu.WARP_SCHEDULERS
    merges = not _only_stores(body)
    if outline.walk.by_lists:
        shortest = max(_SHORTEST_LIST, 4 * work.list_length) if merges else BLOCK
        span = max(batches * pairs // (schedulers * _BUSY_WARPS * gpu.WARP), shortest)
        return PairPlan(gpu_list_schedule(body, outline.walk), span, work.per_pair)

    def timed(schedule: Schedule) -> tuple[float, PairPlan]:
        steps, longest = outline.steps(schedule.rows_per_task)
        warps, cost = schedule.lanes // gpu.WARP, gpu.step_cost(body, work, schedule)
        each_scheduler = batches * steps * warps / schedulers
        shortest = max(_SHORTEST_RANGE, 16 * work.list_length) if merges else 2 * BLOCK
        span = max(int(each_scheduler / _BUSY_WARPS), shortest)
        tasks = batches * (-(-outline.heights // schedule.rows_per_task)).sum() + batches * steps / span
        starts = tasks * warps / schedulers * gpu.TASK_START
        return (each_scheduler + min(longest, span)) * cost + starts, PairPlan(schedule, span, int(cost))

    options = gpu_range_schedules(body, outline.walk, outline.mean_range >= _LONG_RANGE)
    cycles, plan = min(map(timed, options), key=lambda option: option[0])
    return plan._replace(schedule=gpu.fitted_to_work(plan.schedule, int(cycles) * schedulers * gpu.WARP))


def _shortest_span(work: Work, plan: PairPlan, outline: Outline, pairs: int) -> int:
    """What keeps the partial results within their budget."""
    rows = plan.schedule.rows_per_task
    visited = pairs if outline.walk.by_lists else outline.steps(rows)[0] * rows
    return ceil_div(2 * visited, max(work.most_partial_results, 1))


def choose_pair_plan(problem: Problem, extent: Extent, machine: Machine, outline: Outline) -> PairPlan:
    body, batches = body_of(problem), int(np.prod(extent.batch))
    if isinstance(machine, VectorUnit):
        plan = _cpu_plan(problem, machine, outline, batches, outline.pairs(extent))
    else:
        plan = _gpu_plan(body, machine, outline, batches, outline.pairs(extent))
    return completed_pair_plan(plan, problem, extent, outline)


def completed_pair_plan(plan: PairPlan, problem: Problem, extent: Extent, outline: Outline) -> PairPlan:
    """With what any machine's plan says of the sizes."""
    body, batches = body_of(problem), int(np.prod(extent.batch))
    span = max(plan.span, batches * _shortest_span(cpu_work(body), plan, outline, outline.pairs(extent)), BLOCK)
    listed = max(extent.rows, extent.pairs, outline.pairs(extent), outline.largest_index)
    largest_index = max(extent.cols, listed if outline.walk.by_lists else 0)
    batch_rank = len(merged_batch_axes(problem, extent).lengths)
    schedule = replace(plan.schedule, batch_rank=batch_rank, index_dtype=index_dtype(largest_index))
    # Few different spans let formulas share their tables.
    return PairPlan(schedule, 1 << (span - 1).bit_length(), plan.step_cost)
