"""Plans for the CPU."""

from dataclasses import replace
from typing import Final

from kernfold.formula.dtypes import ITEMSIZE
from kernfold.problem.problem import Problem
from kernfold.schedule.blockable import blockable
from kernfold.schedule.body import Body, body_of
from kernfold.schedule.plan.records import BLOCK, Plan, Schedule, VectorUnit
from kernfold.schedule.plan.work import Work, ceil_div, largest_power_of_two, span_of

# Instructions in one step of a formula with loops.
_LOOPED_CODE_SIZE: Final = 800

# So many chains round 22 times at worst.
_CHAINS: Final = 8

_TASKS: Final = 256
# A blocked task starts by turning its rows round, which takes as long as some 20 columns.
_BLOCKED_SPAN: Final = 1024
_ENOUGH_BLOCKS: Final = 16
# In operations: a millisecond or two. Such a call takes smaller blocks, which compile in half the time.
SMALL_CALL: Final = 200_000_000
# Lanes over rows, beyond which one row a lane is faster.
_MOST_IDLING: Final = 1.25
LONGEST_REGISTER_LIST: Final = 16
# In vector instructions: about 20 microseconds and 30 milliseconds.
_SHORTEST_TASK: Final = 100_000
_LONGEST_TASK: Final = 150_000_000


def cpu_work(body: Body) -> Work:
    return Work(body, exp_cost=10)


def cpu_schedule(body: Body, work: Work, unit: VectorUnit, rows: int) -> Schedule:
    lanes = unit.vector_bytes // ITEMSIZE[body.float_dtype]
    # Independent pairs hide latency. They come from several rows if there are enough, else from several columns;
    # a log-sum-exp needs the columns anyway, to check its shift once for all of them.
    in_flight = largest_power_of_two(400 // (work.code_size + work.state_registers), 8 if work.scored else 4)
    has_rows = ceil_div(rows, lanes * in_flight) * in_flight < 2 * ceil_div(rows, lanes)
    copies, chunk = (in_flight, 1) if has_rows and not work.scored else (1, in_flight)
    if body.has_loops:
        # Each load in a loop then serves several pairs.
        copies = min(in_flight, unit.vector_bytes // 16) if has_rows else 1
        chunk = largest_power_of_two(_LOOPED_CODE_SIZE // (work.code_size * copies), 8 if copies == 1 else 4)
    if work.list_length:
        copies, chunk = 1, chunk if body.has_loops and work.list_length <= LONGEST_REGISTER_LIST else 1
    if body.is_long:
        copies = chunk = 1
    return Schedule(lanes, copies, chunk, tile=0, longest_register_list=LONGEST_REGISTER_LIST, chains=_CHAINS)


def blocked_schedule(body: Body, unit: VectorUnit, rows: int) -> Schedule:
    """See `schedule.blocks`. AVX-512 has 32 registers and AVX2 has 16. A few must be left for the operands."""
    lanes = unit.vector_bytes // ITEMSIZE[body.float_dtype]
    copies, chunk, registers = (4, 4, 24) if unit.vector_bytes == 64 else (2, 5, 12)
    if ceil_div(rows, lanes * copies) * copies > _MOST_IDLING * ceil_div(rows, lanes):
        copies, chunk, registers = 1, 8, 12
    return Schedule(lanes, copies, chunk, 0, LONGEST_REGISTER_LIST, BLOCK - BLOCK % chunk, registers, _CHAINS)


def shared_columns_schedule(problem: Problem, work: Work, unit: VectorUnit, rows: int) -> Schedule:
    """For tasks whose rows all visit the same columns."""
    body = body_of(problem)
    if study := blockable(problem):
        schedule = blocked_schedule(body, unit, rows)
        # With one row a lane, the short loops of a rolled contraction lose to its unrolled form.
        if schedule.rows_per_lane > 1 or body.has_loops or any(study.products):
            return schedule
    return cpu_schedule(body, work, unit, rows)


def cpu_span(work: Work, schedule: Schedule, steps: int, longest: int) -> int:
    """The most steps that a task should take, if all of them together take `steps` and one row `longest`."""
    cost = work.per_pair * schedule.rows_per_lane
    warm_up = schedule.rows_per_lane * work.warm_up(schedule.lanes, longest, LONGEST_REGISTER_LIST)
    return min(max(steps // _TASKS, (_SHORTEST_TASK + 4 * warm_up) // cost), _LONGEST_TASK // cost)


def cpu_plan(problem: Problem, unit: VectorUnit, batches: int, rows: int, cols: int) -> Plan:
    work = cpu_work(body_of(problem))
    schedule = shared_columns_schedule(problem, work, unit, rows)
    if schedule.registers and schedule.rows_per_lane > 2 and batches * rows * cols * work.per_pair < SMALL_CALL:
        schedule = replace(schedule, rows_per_lane=2, registers=8)
    lanes, copies = schedule.lanes, schedule.rows_per_lane
    row_blocks = ceil_div(rows, lanes * copies)
    groups = batches * row_blocks

    whole = cols * work.per_pair * copies
    worth_a_task = _SHORTEST_TASK + 4 * copies * work.warm_up(lanes, cols, LONGEST_REGISTER_LIST)
    if schedule.registers and groups >= _ENOUGH_BLOCKS:
        worth_a_task = max(worth_a_task, _BLOCKED_SPAN * work.per_pair * copies)
    splits = min(ceil_div(_TASKS, max(groups, 1)), whole // worth_a_task)
    # Ctrl-C is served between tasks.
    splits = max(splits, ceil_div(whole, _LONGEST_TASK), 1)
    span = span_of(cols, min(splits, work.most_splits(groups * lanes * copies, cols)))
    columns = min(span, cols)
    cost = copies * (columns * work.per_pair + work.warm_up(lanes, columns, LONGEST_REGISTER_LIST) + 100)
    return Plan(schedule, batches, row_blocks, max(ceil_div(cols, span), 1), span, cost)
