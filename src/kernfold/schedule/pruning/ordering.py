"""The kernels that order the points of each group along a Hilbert curve. Any order gives right results.

`coordinates` lists those of the rows and then of the columns. `frames` holds the centre and the scale of each group's
grid. `keys` and `points` list the rows and then the columns too; a key is the number of the group, followed by
`key_bits` bits of each coordinate.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Final

from kernfold.formula.dtypes import INT32, INT64
from kernfold.formula.node import COL, ROW
from kernfold.problem.problem import Problem
from kernfold.schedule.ir import Cell, Kernel, Library, Program, Value
from kernfold.schedule.plan import Schedule
from kernfold.schedule.plan.pruning import MERGE_BITS
from kernfold.schedule.prunable import Prunable, prunable
from kernfold.schedule.pruning.spread import Spread
from kernfold.schedule.pruning.task import ItemTask, narrow
from kernfold.schedule.task import quotient_and_rest

_FRAME_SAMPLES: Final = 64
# A grid reaches so many times the widest distance in its sample, unless that one is an outlier's.
_BEYOND_WIDEST: Final = 4
_BEYOND_TYPICAL: Final = 4096


def _coordinates_at(task: ItemTask, study: Prunable, axis: int, position: Value) -> Value:
    listed = position if axis == ROW else position + task.total(ROW)
    return task.table("coordinates", study.coordinate_dtype).advance(listed * len(study.coordinates))


def _coordinates(task: ItemTask, study: Prunable) -> Kernel:
    for axis, nodes in zip((ROW, COL), zip(*study.coordinates, strict=True), strict=True):
        position, is_own = task.item(task.total(axis))
        target = _coordinates_at(task, study, axis, position)
        for at, value in enumerate(task.values_at(axis, position, None, nodes)):
            target.store(at, value.cast(study.coordinate_dtype), is_own)
    return task.kernel("coordinates")


def _frames(task: ItemTask, study: Prunable) -> Kernel:
    """The centre is a column of the closest pair in the sample, which is seldom an outlier."""
    b, dtype, width = task.builder, study.coordinate_dtype, len(study.coordinates)
    group, is_own = task.item(task.size("col_batches") * task.segment_count)
    batch, segment = quotient_and_rest(group, task.segment_count)
    spread, closest = Spread(b, dtype), Cell(b.const(math.inf, dtype))
    centre = [Cell(b.const(0, dtype)) for _ in range(width)]
    for number in b.loop(0, _FRAME_SAMPLES, unroll=4):
        positions = ((axis, batch * task.length(axis) + task.sample(axis, segment, number)) for axis in (ROW, COL))
        sources = [_coordinates_at(task, study, *each) for each in positions]
        row, col = ([source.load(at, never_written=True) for at in range(width)] for source in sources)
        gap = spread.add(row, col)
        is_closer = gap < closest.get()
        for cell, value in zip([closest, *centre], [gap, *col], strict=True):
            cell.set(is_closer.where(value, cell.get()))
    reach = (spread.widest.get() * _BEYOND_WIDEST).at_most(spread.typical() * _BEYOND_TYPICAL)
    target = task.table("frames", dtype).advance(group * (width + 1))
    for at, value in enumerate([*(cell.get() for cell in centre), b.op("div", 1, reach)]):
        target.store(at, value, is_own)
    return task.kernel("frames")


def _along_hilbert_curve(cells: Sequence[Value], bits: Value) -> Value:
    """From the top bit down, the grid is mirrored and turned so that the curve enters each cell at its origin."""
    b = bits.builder
    axes, key, parity = [Cell(cell) for cell in cells], Cell(b.const(0, INT64)), Cell(b.const(0, INT32))
    for turn in b.loop(0, bits):
        level = bits - turn - 1
        lower, values = (b.const(1, INT32) << level) - 1, [axis.get() for axis in axes]
        digit, gray = b.const(0, INT32), parity.get()
        for at in range(len(values)):
            bit = (values[at] >> level) & 1
            gray ^= bit
            digit = (digit << 1) | gray
            swapped = (values[0] ^ values[at]) & lower & (bit - 1)
            values[at] ^= swapped
            values[0] ^= swapped | (lower & -bit)
        for cell, value in zip(
            [*axes, parity, key], [*values, gray, (key.get() << len(cells)) | digit.cast(INT64)], strict=True
        ):
            cell.set(value)
    return key.get()


def _buffers(task: ItemTask, are_spare: Value) -> tuple[Value, Value]:
    """The keys and the points. Each pass of the sort moves them to the other buffers."""
    keys, points = (
        are_spare.where(task.table(f"spare_{name}", dtype), task.table(f"row_{name}", dtype))
        for name, dtype in (("keys", INT64), ("points", INT32))
    )
    return keys, points


def _keys(task: ItemTask, study: Prunable) -> Kernel:
    b, dtype, width, bits = task.builder, study.coordinate_dtype, len(study.coordinates), task.size("key_bits")
    listed, is_own = task.item(task.total(ROW) + task.total(COL))
    is_row = listed < task.total(ROW)
    position = is_row.where(listed, listed - task.total(ROW))
    batch, place = quotient_and_rest(position, is_row.where(task.rows, task.cols))
    places = {axis: place.at_most(task.length(axis) - 1) for axis in (ROW, COL)}
    segment = is_row.where(*(task.segment_at(*each) for each in places.items()))
    point = is_row.where(*(task.point_at(*each) for each in places.items()))

    source = _coordinates_at(task, study, ROW, listed)
    frame = task.table("frames", dtype).advance(
        (task.batch_of_side(COL, batch) * task.segment_count + segment) * (width + 1)
    )
    half = narrow(b.const(1, INT64) << (bits - 1))
    scale, cells = frame.load(width), []
    for at in range(width):
        scaled = (source.load(at) - frame.load(at)) * scale
        within = (scaled > -1).where(scaled.at_most(1), -1)
        cells.append((narrow(b.op("floor", within * half.cast(dtype))) + half).at_most(half * 2 - 1))
    group = is_row.where(batch, batch + task.size("batches")) * task.segment_count + segment
    key = (group << (bits * width)) | _along_hilbert_curve(cells, narrow(bits))
    for table, value in zip(_buffers(task, task.size("to_spare") > 0), (key, narrow(point)), strict=True):
        table.advance(listed).store(0, value, is_own)
    return task.kernel("keys")


def _merge(task: ItemTask) -> Kernel:
    """One pass of a stable sort, over runs of `2 ** step` keys. Each key counts those before it in each run."""
    b, step, to_spare = task.builder, narrow(task.size("step")), task.size("to_spare") > 0
    total = task.total(ROW) + task.total(COL)
    listed, is_own = task.item(total)
    keys, points = _buffers(task, ~to_spare)
    key, point = (table.advance(listed).load(never_written=True) for table in (keys, points))
    own, length, total = narrow(listed), b.const(1, INT32) << step, narrow(total)
    place = (own & -(length << MERGE_BITS)) + (own & (length - 1))
    starts = [((own & -length) ^ (length * run)).at_most(total) for run in range(1, 1 << MERGE_BITS)]
    stops, ends = [(start + length).at_most(total) for start in starts], [Cell(start) for start in starts]
    # An equal key of an earlier run comes first.
    bars = [key + (start < own).cast(INT64) for start in starts]
    for turn in b.loop(0, step + 1):
        stride = length >> turn
        for end, stop, bar in zip(ends, stops, bars, strict=True):
            further = end.get() + stride
            other = keys.advance(further.at_most(stop) - 1).load(never_written=True)
            end.set(((further <= stop) & (other < bar)).where(further, end.get()))
    place = reduce(Value.__add__, (end.get() - start for end, start in zip(ends, starts, strict=True)), place)
    for table, value in zip(_buffers(task, to_spare), (key, point), strict=True):
        table.advance(place).store(0, value, is_own)
    return task.kernel("merge")


def build_program(problem: Problem, schedule: Schedule, library: Library) -> Program:
    study = prunable(problem)
    kernels = [build(ItemTask(problem, schedule, library), study) for build in (_coordinates, _frames, _keys)]
    if schedule.tiling and schedule.tiling.merges:
        kernels.append(_merge(ItemTask(problem, schedule, library)))
    return Program(kernels, 0, False)
