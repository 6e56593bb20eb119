"""Choose a schedule from the formula, the sizes and the machine: never from timings or the number of threads."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Final, NamedTuple

from kernfold.formula.dtypes import FLOAT64, ITEMSIZE, index_dtype
from kernfold.problem.batches import merged_batch_axes
from kernfold.problem.problem import Extent, Problem
from kernfold.problem.reductions import KMin, LogSumExp, Sum
from kernfold.schedule.body import Body, body_of, words

# Terms added plainly before a compensated step: at worst 31 roundings, under 16 eps.
BLOCK: Final = 32
# A longer block is added as up to this many chains of this many terms, which rounds no more often.
CHAIN: Final = 16

# A longer kmin list sorts its newcomers in, rather than inserting them.
LONGEST_QUEUED_LIST: Final = 128

_MAX_PARTIAL_BYTES: Final = 64 << 20
# Wide results would otherwise leave no room to split the columns of a few thousand rows.
_MAX_WIDE_PARTIAL_BYTES: Final = 256 << 20
# Instructions in one step of a formula with loops.
_LOOPED_CODE_SIZE: Final = 800

_CPU_TASKS: Final = 256
_CPU_LONGEST_REGISTER_LIST: Final = 16
# In vector instructions: about 20 microseconds and 30 milliseconds.
_CPU_SHORTEST_TASK: Final = 100_000
_CPU_LONGEST_TASK: Final = 150_000_000

_WARP: Final = 32
_WARP_SCHEDULERS: Final = 4
_GPU_TASKS_PER_MULTIPROCESSOR: Final = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# Lanes, rows a lane and chunk for sums of a dozen operations or fewer. Measured on an H100.
_GPU_LIGHT_SUM: Final = (256, 6, 32)
_GPU_LONGEST_REGISTER_LIST: Final = 12
# What a thread may hold of its rows and their results, out of 255.
_GPU_ROW_REGISTERS: Final = 170
# In clock cycles.
_GPU_TASK_START: Final = 400
_GPU_SECOND_LAUNCH: Final = 12_000
_GPU_MERGE_STEP: Final = 100
_GPU_SHARED_BYTES: Final = 48 << 10
_GPU_SHARED_BYTES_PER_LANE: Final = 128
_GPU_RESIDENT_LANES: Final = 2048
_GPU_SCRATCH_BYTES: Final = 512 << 20
# A task with more scratch memory than this leaves too few workers.
_GPU_TASK_SCRATCH_BYTES: Final = 2 << 20


@dataclass(frozen=True)
class VectorUnit:
    """A CPU core."""

    vector_bytes: int


@dataclass(frozen=True)
class Multiprocessors:
    """A GPU."""

    count: int


Machine = VectorUnit | Multiprocessors


@dataclass(frozen=True)
class Schedule:
    """With the problem, all that the code depends on. It changes speed and the order of sums, and nothing else."""

    lanes: int
    rows_per_lane: int
    chunk: int  # columns evaluated together
    tile: int  # columns staged in shared memory at once; 0 reads them where they are
    longest_register_list: int  # a longer kmin list lives in memory
    block: int = BLOCK  # columns between compensated steps; only plain sums may take more than `BLOCK`
    branch_free: bool = False  # the inner loop, which then gains more from registers than from resident threads
    prescaled: bool = False  # with a second loop, for rows near the origin
    split: bool = False  # tasks leave partial results, which a second kernel merges
    batch_rank: int = 1
    index_dtype: str = "int32"

    @property
    def rows_per_task(self) -> int:
        return self.lanes * self.rows_per_lane


class Plan(NamedTuple):
    """A task is one batch, one block of rows and one split of `span` columns."""

    schedule: Schedule
    batches: int
    row_blocks: int
    splits: int
    span: int
    task_cost: int  # instructions, roughly

    @property
    def tasks(self) -> int:
        return self.batches * self.row_blocks * self.splits


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class _Work:
    """Estimates, in instructions, of what one lane does."""

    def __init__(self, body: Body, exp_cost: int) -> None:
        reductions = body.reductions
        self.scored = any(isinstance(reduction, LogSumExp) for reduction in reductions)
        scores = sum(r.formulas[0].size for r in reductions if isinstance(r, LogSumExp))
        self.per_pair = max(body.operations + body.result_words + exp_cost * (body.exponentials + scores) + scores, 1)
        self.list_length = max((r.k for r in reductions if isinstance(r, KMin)), default=0)
        self._lists = sum(r.formulas[0].size for r in reductions if isinstance(r, KMin))
        self.state_words = body.result_words * 2 * max(self.list_length, 1)
        # The same, of what is unrolled. A loop costs registers and code only once.
        self.code_size, self.state_registers = self.per_pair, self.state_words
        self._partial_bytes = _MAX_PARTIAL_BYTES if self.state_words < 256 else _MAX_WIDE_PARTIAL_BYTES
        if body.has_loops:
            self.per_pair += body.column_operations
            self.code_size = body.code_size + body.register_words + exp_cost * bool(body.exponentials + scores) + 1
            self.state_registers = body.register_words * 2 * max(self.list_length, 1)

    def warm_up(self, lanes: int, span: int, longest_register_list: int) -> int:
        """A kmin list starts empty, so its first columns mostly enter it on one lane or another."""
        if not (k := self.list_length):
            return 0

        def entries(room: int) -> float:
            return span if span <= room else room * (1 + math.log(span / room))

        if k <= longest_register_list:
            return int(self._lists * entries(lanes * k) * (5 * k + 20))
        # A sort costs about as much for each newcomer as inserting it in the longest list that does so.
        return int(self._lists * (entries(lanes * k) * 25 + entries(k) * 9 * min(k, LONGEST_QUEUED_LIST)))

    def most_splits(self, rows: int, cols: int) -> int:
        return max(min(self._partial_bytes // max(2 * self.state_words * rows, 1), cols // BLOCK), 1)


def _span(cols: int, splits: int) -> int:
    return max(_ceil_div(_ceil_div(cols, splits), BLOCK), 1) * BLOCK


def _largest_power_of_two(at_most: int, limit: int) -> int:
    return 1 << (max(min(at_most, limit), 1).bit_length() - 1)


def _cpu_plan(body: Body, unit: VectorUnit, batches: int, rows: int, cols: int) -> Plan:
    work = _Work(body, exp_cost=10)
    lanes = unit.vector_bytes // ITEMSIZE[body.float_dtype]
    # Independent pairs hide latency. They come from several rows if there are enough, else from several columns;
    # a log-sum-exp needs the columns anyway, to check its shift once for all of them.
    in_flight = _largest_power_of_two(400 // (work.code_size + work.state_registers), 8 if work.scored else 4)
    has_rows = _ceil_div(rows, lanes * in_flight) * in_flight < 2 * _ceil_div(rows, lanes)
    copies, chunk = (in_flight, 1) if has_rows and not work.scored else (1, in_flight)
    if body.has_loops:
        # Each load in a loop then serves several pairs.
        copies = min(in_flight, unit.vector_bytes // 16) if has_rows else 1
        chunk = _largest_power_of_two(_LOOPED_CODE_SIZE // (work.code_size * copies), 8 if copies == 1 else 4)
    if work.list_length:
        copies, chunk = 1, chunk if body.has_loops and work.list_length <= _CPU_LONGEST_REGISTER_LIST else 1
    row_blocks = _ceil_div(rows, lanes * copies)
    groups = batches * row_blocks

    whole = cols * work.per_pair * copies
    worth_a_task = _CPU_SHORTEST_TASK + 4 * copies * work.warm_up(lanes, cols, _CPU_LONGEST_REGISTER_LIST)
    splits = min(_ceil_div(_CPU_TASKS, max(groups, 1)), whole // worth_a_task)
    # Ctrl-C is served between tasks.
    splits = max(splits, _ceil_div(whole, _CPU_LONGEST_TASK), 1)
    span = _span(cols, min(splits, work.most_splits(groups * lanes * copies, cols)))
    columns = min(span, cols)
    cost = copies * (columns * work.per_pair + work.warm_up(lanes, columns, _CPU_LONGEST_REGISTER_LIST) + 100)
    schedule = Schedule(lanes, copies, chunk, tile=0, longest_register_list=_CPU_LONGEST_REGISTER_LIST)
    return Plan(schedule, batches, row_blocks, max(_ceil_div(cols, span), 1), span, cost)


def _gpu_work(body: Body) -> _Work:
    return _Work(body, exp_cost=30 if body.float_dtype == FLOAT64 else 1)


def _gpu_tile(column_bytes: int, lanes: int, rows_per_lane: int) -> int:
    # The margin is for padding between dtypes.
    if not 0 < column_bytes <= _GPU_SHARED_BYTES // BLOCK - 64:
        return 0
    wanted, fitting = max(lanes * rows_per_lane, 128), lanes * _GPU_SHARED_BYTES_PER_LANE // column_bytes
    return wanted if wanted <= fitting else max(_largest_power_of_two(fitting, wanted), BLOCK)


def gpu_schedules(body: Body) -> Iterator[Schedule]:
    """From the most rows a task to the fewest. The bounds keep registers and unrolled code in check."""
    work = _gpu_work(body)
    only_adds = all(isinstance(reduction, Sum) for reduction in body.reductions)
    loads = _ceil_div(words(body.columns.values), 4)
    can_stage = all(node.op != "table" for node in body.columns.values)
    row_registers = max(body.row_words + work.state_registers, 1)
    most_rows = min(64 // row_registers, 100 // work.code_size)
    has_queue = work.list_length > _GPU_LONGEST_REGISTER_LIST
    longest_chunk = 4 if has_queue else 16 if only_adds else 8

    def schedule(lanes: int, rows_per_lane: int, chunk: int = 0) -> Schedule:
        fitting = min(1200 // (work.code_size * rows_per_lane), 16 // max(loads, 1))
        chunk = chunk or _largest_power_of_two(fitting, longest_chunk)
        tile = _gpu_tile(16 * loads, lanes, rows_per_lane) if can_stage else 0
        # Wide sums are in memory, where compensating them often is dear.
        block = CHAIN * CHAIN if body.has_loops and only_adds and chunk >= CHAIN else BLOCK
        return Schedule(lanes, rows_per_lane, chunk, tile, _GPU_LONGEST_REGISTER_LIST, block, branch_free=only_adds)

    def scratch_fits(each: Schedule) -> bool:
        in_scratch = body.row_table_words + each.chunk * body.column_table_words + work.state_words
        return 4 * in_scratch * each.rows_per_task <= _GPU_TASK_SCRATCH_BYTES

    # Loading a wide column takes longer than its arithmetic, unless several rows share it.
    sharing_rows = min(_ceil_div(32 * loads, work.code_size), _GPU_ROW_REGISTERS // row_registers, 4)
    if work.list_length > LONGEST_QUEUED_LIST:
        pass  # warps that share a tile would wait for each other's sorts
    elif body.has_loops:
        rows_per_lane = (rows for rows in (2, 1) if rows <= max(most_rows, 1))
        yield from filter(scratch_fits, (schedule(4 * _WARP, rows) for rows in rows_per_lane))
    elif sharing_rows > max(most_rows, 1) and not work.list_length:
        rows = _largest_power_of_two(sharing_rows, 4)
        yield schedule(4 * _WARP, rows, _largest_power_of_two(2000 // (work.code_size * rows), 8))
    else:
        if only_adds and most_rows >= 8 and loads <= 1:
            # With two loops in one kernel, more resident threads measured faster than more registers.
            prescaled = body.near_origin is not None
            yield replace(schedule(*_GPU_LIGHT_SUM), prescaled=prescaled, branch_free=not prescaled)
        yield schedule(4 * _WARP, _largest_power_of_two(most_rows, 4))
    yield schedule(_WARP, 1)


def gpu_workers(multiprocessors: int, lanes: int, scratch_bytes: int) -> int:
    """How many blocks to launch at most, if each needs scratch memory."""
    return max(min(multiprocessors * _GPU_RESIDENT_LANES // lanes, _GPU_SCRATCH_BYTES // scratch_bytes), 1)


@lru_cache(maxsize=256)
def _gpu_options(body: Body) -> tuple[_Work, list[tuple[Schedule, float]]]:
    """The schedules worth trying, each with its instructions for one column."""
    work, column_words = _gpu_work(body), words(body.columns.values)
    loads = work.per_pair // 4 if body.has_loops else _ceil_div(column_words, 4)
    # The lanes of a task share the work of staging.
    return work, [
        (each, each.rows_per_lane * work.per_pair + 2 * loads + 8 * column_words / each.lanes)
        for each in gpu_schedules(body)
    ]


def _gpu_plan(body: Body, gpu: Multiprocessors, batches: int, rows: int, cols: int) -> Plan:
    work, options = _gpu_options(body)
    best: tuple[float, Plan] | None = None
    for schedule, column_cost in options:
        row_blocks = _ceil_div(rows, schedule.rows_per_task)
        groups = max(batches * row_blocks, 1)
        most = work.most_splits(groups * schedule.rows_per_task, cols)
        filling = [tasks * gpu.count // groups for tasks in _GPU_TASKS_PER_MULTIPROCESSOR]
        for wanted in sorted({1, *(min(splits, most) for splits in (2, 8, *filling) if splits)}):
            span = _span(cols, wanted)
            splits, columns = _ceil_div(cols, span) or 1, min(span, cols)
            warm_up = work.warm_up(_WARP, columns, schedule.longest_register_list)
            cost = int(columns * column_cost) + schedule.rows_per_lane * warm_up
            # The busiest multiprocessor sets the time, and it takes a few warps to hide each other's stalls.
            turns = _ceil_div(groups * splits, gpu.count) * schedule.lanes / (_WARP * _WARP_SCHEDULERS)
            cycles = (cost + _GPU_TASK_START) * (turns + 1)
            if splits > 1:
                cycles += _GPU_SECOND_LAUNCH + splits * _GPU_MERGE_STEP * (1 + 4 * work.list_length)
            if best is None or cycles < best[0]:
                best = cycles, Plan(schedule, batches, row_blocks, splits, span, cost)
    assert best is not None
    return best[1]


def choose_plan(problem: Problem, extent: Extent, machine: Machine) -> Plan:
    body = body_of(problem)
    batch_axes = merged_batch_axes(problem, extent)
    sizes = (math.prod(extent.batch), extent.rows, extent.cols)
    plan = _cpu_plan(body, machine, *sizes) if isinstance(machine, VectorUnit) else _gpu_plan(body, machine, *sizes)
    schedule = replace(
        plan.schedule, split=plan.splits > 1, batch_rank=len(batch_axes.lengths), index_dtype=index_dtype(extent.cols)
    )
    return plan._replace(schedule=schedule)
