"""Plans for the GPU."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from typing import Final

from kernfold.formula.dtypes import FLOAT64
from kernfold.problem.problem import Extent
from kernfold.problem.reductions import Sum
from kernfold.schedule.body import Body, Centred, words
from kernfold.schedule.plan.records import BLOCK, CHAIN, LONGEST_QUEUED_LIST, Multiprocessors, Plan, Schedule, Walk
from kernfold.schedule.plan.work import Work, ceil_div, largest_power_of_two, span_of

WARP: Final = 32
WARP_SCHEDULERS: Final = 4
_TASKS_PER_MULTIPROCESSOR: Final = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# Lanes, rows a lane and chunk for sums of a dozen operations or fewer. Measured on an H100.
_LIGHT_SUM: Final = (256, 6, 32)
_LONGEST_REGISTER_LIST: Final = 12
# What a thread may hold of its rows and their results, out of 255.
_ROW_REGISTERS: Final = 170
# In clock cycles.
TASK_START: Final = 400
_SECOND_LAUNCH: Final = 12_000
_MERGE_STEP: Final = 100
_SHARED_BYTES: Final = 48 << 10
_SHARED_BYTES_PER_LANE: Final = 128
_RESIDENT_LANES: Final = 2048
_SCRATCH_BYTES: Final = 512 << 20
# A task with more scratch memory than this leaves too few workers.
_TASK_SCRATCH_BYTES: Final = 2 << 20
# Of the tensor cores.
_FIRST_ARCHITECTURE: Final = 80
# Instructions of the direct path for all pairs: about 0.1 ms of an H100, which pays for packing and its launches.
LEAST_WORK: Final = 2e9
# Packing a point costs as much as summing it directly against so many others.
LEAST_READS: Final = 96
# Instructions for all pairs: a few microseconds of an H100, against a hundred of Python's.
SMALL_CALL: Final = 2e8


def gpu_work(body: Body) -> Work:
    return Work(body, exp_cost=30 if body.float_dtype == FLOAT64 else 1)


def core_obstacle(body: Body, gpu: Multiprocessors, extent: Extent, walk: Walk | None) -> str:
    """What rules out the tensor cores without a closer look at the formula, if anything does."""
    if gpu.architecture < _FIRST_ARCHITECTURE:
        return f"they need sm_{_FIRST_ARCHITECTURE} or newer"
    if not body.has_vectors:
        return "the formula is narrow"
    if walk and walk.by_lists:
        return "each row has its own list of columns"
    pairs = extent.pairs if walk else extent.rows * extent.cols
    is_read_often = pairs >= LEAST_READS * max(extent.rows, extent.cols)
    is_large = math.prod(extent.batch) * pairs * gpu_work(body).per_pair > LEAST_WORK
    return "" if is_large and is_read_often else "the call is too small to gain"


def _tile(column_bytes: int, lanes: int, rows_per_lane: int) -> int:
    # The margin is for padding between dtypes.
    if not 0 < column_bytes <= _SHARED_BYTES // BLOCK - 64:
        return 0
    wanted, fitting = max(lanes * rows_per_lane, 128), lanes * _SHARED_BYTES_PER_LANE // column_bytes
    return wanted if wanted <= fitting else max(largest_power_of_two(fitting, wanted), BLOCK)


def fitting_forms(body: Body, tile: int) -> int:
    """How many of `body.centred` fit a tile. They may store more of a column than the plain form does."""

    def fits(form: Centred) -> bool:
        # Each dtype may be padded by a word, and finding the rows' middle takes some memory too.
        padding = len({node.dtype for node in form.columns.values})
        return 4 * (words(form.columns.values) + padding) * tile <= _SHARED_BYTES - 1024

    return len([*takewhile(fits, body.centred)])


def gpu_schedules(body: Body) -> Iterator[Schedule]:
    """From the most rows a task to the fewest. The bounds keep registers and unrolled code in check."""
    if body.is_long:
        yield Schedule(WARP, 1, chunk=1, tile=0, longest_register_list=_LONGEST_REGISTER_LIST)
        return
    work = gpu_work(body)
    only_adds = all(isinstance(reduction, Sum) for reduction in body.reductions)
    loads = ceil_div(words(body.columns.values), 4)
    can_stage = all(node.op != "table" for node in body.columns.values)
    row_registers = max(body.row_words + work.state_registers, 1)
    most_rows = min(64 // row_registers, 100 // work.code_size)
    has_queue = work.list_length > _LONGEST_REGISTER_LIST
    longest_chunk = 4 if has_queue else 16 if only_adds else 8

    def schedule(lanes: int, rows_per_lane: int, chunk: int = 0) -> Schedule:
        fitting = min(1200 // (work.code_size * rows_per_lane), 16 // max(loads, 1))
        chunk = chunk or largest_power_of_two(fitting, longest_chunk)
        tile = _tile(16 * loads, lanes, rows_per_lane) if can_stage else 0
        # Wide sums are in memory, where compensating them often is dear.
        block = CHAIN * CHAIN if body.has_loops and only_adds and chunk >= CHAIN else BLOCK
        return Schedule(lanes, rows_per_lane, chunk, tile, _LONGEST_REGISTER_LIST, block, branch_free=only_adds)

    def scratch_fits(each: Schedule) -> bool:
        in_scratch = body.row_table_words + each.chunk * body.column_table_words + work.state_words
        return 4 * in_scratch * each.rows_per_task <= _TASK_SCRATCH_BYTES

    # Loading a wide column takes longer than its arithmetic, unless several rows share it.
    sharing_rows = min(ceil_div(32 * loads, work.code_size), _ROW_REGISTERS // row_registers, 4)
    if work.list_length > LONGEST_QUEUED_LIST:
        pass  # warps that share a tile would wait for each other's sorts
    elif body.has_loops:
        rows_per_lane = (rows for rows in (2, 1) if rows <= max(most_rows, 1))
        yield from filter(scratch_fits, (schedule(4 * WARP, rows) for rows in rows_per_lane))
    elif sharing_rows > max(most_rows, 1) and not work.list_length:
        rows = largest_power_of_two(sharing_rows, 4)
        yield schedule(4 * WARP, rows, largest_power_of_two(2000 // (work.code_size * rows), 8))
    else:
        if only_adds and most_rows >= 8 and loads <= 1:
            # With a second loop in the kernel, more resident threads measured faster than more registers.
            light = schedule(*_LIGHT_SUM)
            prescaled = fitting_forms(body, light.tile)
            yield replace(light, prescaled=prescaled, branch_free=not prescaled)
        yield schedule(4 * WARP, largest_power_of_two(most_rows, 4))
    yield schedule(WARP, 1)


def with_lanes(body: Body, schedule: Schedule, lanes: int) -> Schedule:
    tile = schedule.tile and _tile(16 * ceil_div(words(body.columns.values), 4), lanes, schedule.rows_per_lane)
    return replace(schedule, lanes=lanes, tile=tile)


def fitted_to_work(schedule: Schedule, instructions: int) -> Schedule:
    """Unrolling would save a small call microseconds, and cost NVRTC a tenth of a second or more."""
    if instructions >= SMALL_CALL:
        return schedule
    return replace(schedule, chunk=min(schedule.chunk, 2), block=BLOCK, prescaled=0)


def step_cost(body: Body, work: Work, schedule: Schedule) -> float:
    """The instructions of a lane for one column."""
    column_words = words(body.columns.values)
    loads = work.per_pair // 4 if body.has_loops else ceil_div(column_words, 4)
    # The lanes of a task share the work of staging.
    return schedule.rows_per_lane * work.per_pair + 2 * loads + 8 * column_words / schedule.lanes


def gpu_workers(multiprocessors: int, lanes: int, scratch_bytes: int) -> int:
    """How many blocks to launch at most, if each needs scratch memory."""
    return max(min(multiprocessors * _RESIDENT_LANES // lanes, _SCRATCH_BYTES // scratch_bytes), 1)


@lru_cache(maxsize=256)
def _options(body: Body) -> tuple[Work, list[tuple[Schedule, float]]]:
    """The schedules worth trying, each with its instructions for one column."""
    work = gpu_work(body)
    return work, [(each, step_cost(body, work, each)) for each in gpu_schedules(body)]


def gpu_plan(body: Body, gpu: Multiprocessors, batches: int, rows: int, cols: int) -> Plan:
    work, options = _options(body)
    best: tuple[float, Plan] | None = None
    for schedule, column_cost in options:
        row_blocks = ceil_div(rows, schedule.rows_per_task)
        groups = max(batches * row_blocks, 1)
        most = work.most_splits(groups * schedule.rows_per_task, cols)
        filling = [tasks * gpu.count // groups for tasks in _TASKS_PER_MULTIPROCESSOR]
        for wanted in sorted({1, *(min(splits, most) for splits in (2, 8, *filling) if splits)}):
            span = span_of(cols, wanted)
            splits, columns = ceil_div(cols, span) or 1, min(span, cols)
            warm_up = work.warm_up(WARP, columns, schedule.longest_register_list)
            cost = int(columns * column_cost) + schedule.rows_per_lane * warm_up
            # The busiest multiprocessor sets the time, and it takes a few warps to hide each other's stalls.
            turns = ceil_div(groups * splits, gpu.count) * schedule.lanes / (WARP * WARP_SCHEDULERS)
            cycles = (cost + TASK_START) * (turns + 1)
            if splits > 1:
                cycles += _SECOND_LAUNCH + splits * _MERGE_STEP * (1 + 4 * work.list_length)
            if best is None or cycles < best[0]:
                best = cycles, Plan(schedule, batches, row_blocks, splits, span, cost)
    assert best is not None
    plan = best[1]
    # With few rows, the longest task sets the time.
    instructions = max(batches * rows * cols * work.per_pair, plan.task_cost * gpu.count * WARP_SCHEDULERS * WARP)
    return plan._replace(schedule=fitted_to_work(plan.schedule, instructions))
