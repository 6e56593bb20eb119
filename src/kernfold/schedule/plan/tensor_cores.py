"""Plans for the tensor cores."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Final

from kernfold.formula.dtypes import FLOAT64, INT32, LARGEST
from kernfold.problem.problem import Extent, Problem
from kernfold.schedule.body import body_of
from kernfold.schedule.plan import completed, gpu
from kernfold.schedule.plan.pair_sets import Outline, PairPlan, completed_pair_plan
from kernfold.schedule.plan.records import BLOCK, Cores, Multiprocessors, Plan, Schedule
from kernfold.schedule.plan.work import ceil_div
from kernfold.schedule.tensor_cores.sheets import PADDING, Format
from kernfold.schedule.tensor_cores.study import Study, Sweep, study
from kernfold.schedule.tensor_cores.tiling import tiling

LANES: Final = 128
# The architecture that has them.
WARPGROUPS: Final = 90
# The sheets may take so many times the memory of the operands and results, or else this much.
_MOST_GROWTH: Final = 4
_FREE_BYTES: Final = 64 << 20
# In issue slots for one pair: a product of one component, and what else a contraction and a wide sum cost.
_PRODUCT_COST: Final = 0.08
_DOUBLE_PRODUCT_COST: Final = 0.6
_CONTRACTION_COST: Final = 5
_WIDE_SUM_COST: Final = 8
# What the direct path spends on a component of a wide sum besides its product. Measured on sm_90 alone.
_COLUMN_COST: Final = 0.5
# In fewer dimensions, many pairs are near enough to be summed directly.
_FEW_NEAR_PAIRS: Final = 16
_NEAR_PAIRS_COST: Final = 24
# Direct kernels keep the schedulers so much busier.
LEAST_GAIN: Final = 1.1
# What a task does besides, as so many columns, and for each word of its results.
_TASK_COLUMNS: Final = 256
_WORD_COLUMNS: Final = 4
_MOST_WAVES: Final = 32
_SHORTEST_SPAN: Final = 512
# A sum of differences is vouched for by its steps, of which it needs enough.
_SHORTEST_SPAN_OF_DIFFERENCES: Final = 2048
# Of a sweep that leaves room for one more task: with contractions, and with a wide sum alone.
_LIGHT_REGISTERS: Final = (100, 136)
_LIGHT_PANEL: Final = 32
_RESIDENT: Final = (2, 3)


def pair_cost(found: Study) -> float:
    cost = 0.0
    for sweep in found.sweeps:
        each = sweep.body.operations + sweep.body.exponentials + sweep.body.result_words + 0.0
        for packed in sweep.contractions:
            unit = {Format.DOUBLE: _DOUBLE_PRODUCT_COST, Format.SPLIT: 3 * _PRODUCT_COST}.get(
                packed.format, _PRODUCT_COST
            )
            each += _CONTRACTION_COST + unit * packed.slabs * packed.format.slab
            each += _NEAR_PAIRS_COST * (
                bool(packed.centre) and packed.contraction.width < _FEW_NEAR_PAIRS and not found.selects
            )
        if wide := sweep.wide:
            unit = (
                _DOUBLE_PRODUCT_COST
                if wide.term.weight.dtype == FLOAT64
                else _PRODUCT_COST * (3, 5, 6)[wide.planes - 1]
            )
            each = (each + _WIDE_SUM_COST + unit * wide.panel) * wide.values.sections
        cost += each
    return cost


def gain(problem: Problem, found: Study, machine: Multiprocessors) -> float:
    """The instructions of the direct path over those of this one."""
    body = body_of(problem)
    # Direct loops load about as often as they compute.
    direct: float = gpu.gpu_work(body).per_pair * (1 + body.has_loops)
    if machine.architecture == WARPGROUPS and not found.contractions:
        direct += _COLUMN_COST * sum(sweep.wide.term.width for sweep in found.sweeps if sweep.wide)
    return direct / pair_cost(found)


def _fits_memory(problem: Problem, extent: Extent, found: Study) -> bool:
    """Points are packed for each batch, even if all share them."""
    arrays = [(extent.operand_batches[slot], problem.operands[slot]) for slot in problem.array_slots]
    held = sum(math.prod([*batch, *map(extent.length, leaf.attr[1]), leaf.size]) for batch, leaf in arrays)
    held += sum(math.prod(extent.shape_of(result)) for result in problem.results)
    needed = found.sheets.total_bytes(math.prod(extent.batch), extent.rows, extent.cols)
    return needed <= max(_MOST_GROWTH * held * (8 if body_of(problem).float_dtype == FLOAT64 else 4), _FREE_BYTES)


def obstacle(problem: Problem, extent: Extent, machine: Multiprocessors) -> str:
    """Why a call that `gpu.core_obstacle` lets through does not go to the tensor cores, if it does not."""
    if not ((found := study(problem, False)) and study(problem, True)):
        return "the formula is not made of wide distances, dot products and weighted sums"
    if gain(problem, found, machine) < LEAST_GAIN:
        return "too little of the work is in matrix products"
    if extent.cols > LARGEST[INT32] or not _fits_memory(problem, extent, found):
        return "packing the points would take too much memory"
    return ""


def _is_light(found: Study, sweep: Sweep, schedule: Schedule) -> bool:
    if (wide := sweep.wide) and (sweep.contractions or wide.centre or wide.panel > _LIGHT_PANEL):
        return False
    return tiling(found, sweep, schedule).registers <= _LIGHT_REGISTERS[bool(sweep.wide)]


@lru_cache(maxsize=256)
def _schedule(problem: Problem, machine: Multiprocessors, is_fast: bool) -> Schedule:
    """Its chunk and tile serve where a task sums directly."""
    found = study(problem, is_fast)
    assert found
    body, cores = body_of(problem), Cores(is_fast, machine.architecture == WARPGROUPS, _RESIDENT[0])
    direct = next(each for each in gpu.gpu_schedules(body) if each.lanes <= LANES)
    rows = 1 if found.selects else direct.rows_per_lane
    schedule = replace(gpu.with_lanes(body, direct, LANES // rows), lanes=LANES, rows_per_lane=1, cores=cores)
    if found.selects:
        return replace(schedule, tile=0, chunk=1)
    is_light = all(_is_light(found, each, schedule) for each in found.sweeps)
    return replace(schedule, cores=replace(cores, resident=_RESIDENT[is_light], direct_rows=rows))


def _shortest_span(found: Study) -> int:
    has_differences = any(sweep.wide and sweep.wide.centre for sweep in found.sweeps)
    return _SHORTEST_SPAN_OF_DIFFERENCES if has_differences else _SHORTEST_SPAN


def dense_plan(problem: Problem, extent: Extent, machine: Multiprocessors, is_fast: bool) -> Plan:
    found, work = study(problem, is_fast), gpu.gpu_work(body_of(problem))
    assert found
    schedule, cols = _schedule(problem, machine, is_fast), extent.cols
    assert schedule.cores
    batches, row_blocks, cost = math.prod(extent.batch), ceil_div(extent.rows, LANES), pair_cost(found)
    groups, at_once = batches * row_blocks, machine.count * schedule.cores.resident
    most = min(work.most_splits(groups * LANES, cols), max(cols // _shortest_span(found), 1))

    def timed(span: int) -> float:
        # Each split fills a list of its own, by direct sums.
        entries = max(work.list_length, found.selects) * (1 + math.log(span))
        columns = span + _TASK_COLUMNS + _WORD_COLUMNS * work.state_words + 3 * entries * work.per_pair / cost
        waves = ceil_div(groups * ceil_div(cols, span), at_once)
        # Tasks drift apart, so those of a later wave never end together.
        return columns * (waves + 0.25 * (waves > 1))

    wanted = {min(max(waves * at_once // groups, 1), most) for waves in range(_MOST_WAVES)}
    span = min(sorted(ceil_div(cols, splits * PADDING) * PADDING for splits in wanted), key=timed)
    plan = Plan(schedule, batches, row_blocks, ceil_div(cols, span), span, int(span * cost))
    return completed(plan, problem, extent)


def ranges_plan(
    problem: Problem, extent: Extent, machine: Multiprocessors, outline: Outline, is_fast: bool
) -> PairPlan:
    found = study(problem, is_fast)
    assert found
    schedule = replace(_schedule(problem, machine, is_fast), walk=outline.walk, block=BLOCK)
    steps = math.prod(extent.batch) * outline.steps(LANES)[0]
    plan = PairPlan(schedule, max(steps // (4 * machine.count), 2 * _shortest_span(found)), int(pair_cost(found)))
    return completed_pair_plan(plan, problem, extent, outline)
