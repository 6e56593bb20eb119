"""Plans for calls that may skip tiles, and the share of the tiles up to which that pays."""

import math
from dataclasses import replace
from typing import Final, NamedTuple

from kernfold.formula.dtypes import FLOAT32, ITEMSIZE
from kernfold.schedule.body import Body, words
from kernfold.schedule.plan import gpu
from kernfold.schedule.plan.cpu import LONGEST_REGISTER_LIST, cpu_work
from kernfold.schedule.plan.records import BLOCK, Machine, Multiprocessors, Role, Schedule, Tiling, VectorUnit
from kernfold.schedule.plan.work import ceil_div, largest_power_of_two

PROBE_TASKS: Final = 8
# A pass of the GPU's sort merges 2 ** this many runs.
MERGE_BITS: Final = 2

# The cheapest call that is probed. In a CPU's vector instructions, about 10 ms of one core; in a GPU's cycles, 2 ms.
_CPU_LEAST: Final = 50_000_000
_GPU_LEAST: Final = 3_700_000
# Sorting and boxing, in the same units: for a call, and for each point.
_CPU_PREPARATION: Final = (2_000_000, 600)
_GPU_PREPARATION: Final = (700_000, 1)
# Near the share at which pruning stops paying: the time of a pruned fold over that of a plain one, for each unit of the
# probe's estimate. On a GPU it has fewer rows a lane and uneven tasks, too.
_CPU_DEARER: Final = 1.8
_GPU_DEARER: Final = 2.6
# A fit to the shares at which products with 8, 16 and 64 columns break even.
_BLOCKED_GAIN: Final = 1.5
_HALF_GAIN_TURNS: Final = 20
# A GPU's scheduler needs so many warps to hide their stalls.
_BUSY_WARPS: Final = 3
_FEWEST_SAMPLES: Final = 128
_MOST_SAMPLES: Final = 2048
_TILE_BYTES: Final = 16 << 10


class PruningPlan(NamedTuple):
    """`schedule` is that of the fold."""

    schedule: Schedule
    pair_cost: int  # instructions of a task for one column, roughly
    samples: int  # the columns that the probe tries
    largest_share: float

    def for_role(self, role: Role) -> Schedule:
        schedule, tiling = self.schedule, self.schedule.tiling
        assert tiling
        if role is Role.FOLD:
            return schedule
        # These kernels are the same however the fold is tuned.
        tile = schedule.tile and largest_power_of_two(_TILE_BYTES // tiling.column_bytes, _FEWEST_SAMPLES)
        plain = replace(tiling, role=role, leaf=0, fan_bits=0)
        return replace(
            schedule, rows_per_lane=1, chunk=1, tile=tile and max(tile, BLOCK), branch_free=False, tiling=plain
        )


def plain_cost(machine: Machine, tasks: int, task_cost: int, lanes: int) -> float:
    """Of the call that visits every pair, in units of the cheapest that is worth a probe."""
    if isinstance(machine, VectorUnit):
        return tasks * task_cost / _CPU_LEAST
    return tasks * task_cost * (lanes / gpu.WARP) / (machine.count * gpu.WARP_SCHEDULERS) / _GPU_LEAST


def _cpu_schedule(body: Body, unit: VectorUnit) -> Schedule:
    work, lanes = cpu_work(body), unit.vector_bytes // ITEMSIZE[body.float_dtype]
    in_flight = largest_power_of_two(400 // (work.code_size + work.state_registers), 8)
    copies = 1 if work.scored or work.list_length else min(in_flight, 2)
    chunk = 1 if work.list_length > LONGEST_REGISTER_LIST else in_flight // copies
    tiling = Tiling(Role.FOLD, leaf=32 if lanes >= 8 else 16, fan_bits=2, item_lanes=lanes, merges=False)
    return Schedule(lanes, copies, chunk, 0, LONGEST_REGISTER_LIST, tiling=tiling)


def _gpu_schedule(body: Body, machine: Multiprocessors, rows: int) -> Schedule:
    *_, single = gpu.gpu_schedules(body)
    work = gpu.gpu_work(body)
    has_rows = rows >= 8 * 2 * gpu.WARP * machine.count * gpu.WARP_SCHEDULERS
    is_light = body.float_dtype == FLOAT32 and work.code_size + work.state_registers <= 40 and not work.list_length
    copies = 2 if has_rows and is_light else 1
    column_bytes = 16 * ceil_div(words(body.columns.values) + 1, 4)
    leaf = gpu.WARP * copies
    tiling = Tiling(Role.FOLD, leaf, fan_bits=2, item_lanes=4 * gpu.WARP, merges=True, column_bytes=column_bytes)
    return replace(
        single,
        rows_per_lane=copies,
        tile=single.tile and leaf,
        branch_free=single.branch_free and copies > 1,
        tiling=tiling,
    )


def pruning_plan(
    body: Body,
    machine: Machine,
    cost: float,
    rows: int,
    cols: int,
    coordinates: int,
    blocked_turns: int = 0,
    gain: float = 1,
) -> PruningPlan:
    """`cost` is `plain_cost`. `rows` and `cols` count the points to sort.

    `blocked_turns` are those of the plain fold's blocked loops. A pruned fold has no such loops, and so is dearer.
    So it is by the `gain` of the tensor cores.
    """
    if isinstance(machine, VectorUnit):
        schedule, per_pair, dearer = _cpu_schedule(body, machine), cpu_work(body).per_pair, _CPU_DEARER
        dearer *= 1 + _BLOCKED_GAIN * blocked_turns / (blocked_turns + _HALF_GAIN_TURNS)
        preparation = (_CPU_PREPARATION[0] + _CPU_PREPARATION[1] * (rows + cols)) / _CPU_LEAST
    else:
        schedule, per_pair = _gpu_schedule(body, machine, rows), gpu.gpu_work(body).per_pair
        idling = max(_BUSY_WARPS * machine.count * gpu.WARP_SCHEDULERS / ceil_div(rows, schedule.rows_per_task), 1)
        dearer = _GPU_DEARER * idling * gain
        preparation = (_GPU_PREPARATION[0] + _GPU_PREPARATION[1] * (rows + cols)) / _GPU_LEAST
    # In many dimensions, the nearest of a few columns is much further off than the nearest of all.
    samples = largest_power_of_two(int(_FEWEST_SAMPLES * math.sqrt(cost)), _MOST_SAMPLES) if coordinates > 4 else 0
    largest_share = (1 - preparation / max(cost, preparation)) / dearer
    return PruningPlan(schedule, per_pair * schedule.rows_per_lane, max(samples, _FEWEST_SAMPLES), largest_share)
