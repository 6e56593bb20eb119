"""How many pairs a warp takes at once, and what it keeps in registers and in shared memory."""

from collections.abc import Iterator
from typing import Final, NamedTuple

from kernfold.formula.dtypes import FLOAT64
from kernfold.formula.node import COL
from kernfold.schedule.body import words
from kernfold.schedule.ir import GROUP_BYTES
from kernfold.schedule.plan import Schedule
from kernfold.schedule.tensor_cores.sheets import GROUP, OWN, PADDING, SLAB_BYTES, Format
from kernfold.schedule.tensor_cores.study import Packed, Study, Sweep

# The candidates of a selection that may wait for each row.
QUEUE: Final = 32
# Of the 255 of a lane, for the values counted here.
_REGISTERS: Final = 230
# Every card from sm_80 on gives a block this much.
_MOST_SHARED: Final = 99 << 10
# What the compiler keeps besides for a second tile of rows.
_SECOND_TILE: Final = 16


class Shape(NamedTuple):
    """A warp has 32 rows. A step takes `row_tiles` times 16 of them, against `groups` groups of columns.

    One tile is followed by the other: in each step if they go `together`, or else in a second pass over the columns.
    Contractions that are `streamed` pass through shared memory a few slabs at a time, rows too.
    """

    row_tiles: int
    groups: int
    together: bool = False
    streamed: bool = False


class Tiling(NamedTuple):
    rows: int  # that a lane works on at once
    groups: int
    together: bool
    streamed: bool
    stage: int  # the columns that are in shared memory at once
    stage_bytes: int
    stream_bytes: int
    shared_bytes: int
    registers: int

    @property
    def step(self) -> int:
        return self.groups * GROUP


def slabs_at_once(packed: Packed) -> int:
    return 2 - packed.slabs % 2


def _registers(sweep: Sweep, shape: Shape) -> int:
    rows, wide, body = 2 * shape.row_tiles, sweep.wide, sweep.body
    pairs, slabs = rows * shape.groups * OWN, sum(packed.slabs for packed in sweep.contractions)
    kept = body.row_words + 2 * body.result_words + (8 if shape.streamed else 4 * slabs)
    passing = pairs * words(packed.leaf for packed in sweep.contractions) + 2 * words(body.columns.values)
    if wide:
        size = words([wide.term.weight])
        kept += wide.panel // 4 * size * (3 if wide.centre else 1)
        passing += max(pairs * 3 // 2, pairs * size)
    else:
        doubles = sum(each.format is Format.DOUBLE and bool(each.centre) for each in sweep.contractions)
        passing += pairs * (body.result_words > 2) + 32 * (slabs > 2) + 32 * doubles
    return kept * rows + passing + (kept * rows + _SECOND_TILE + 8 * min(slabs, 4)) * shape.together


def _tiling(study: Study, sweep: Sweep, shape: Shape, schedule: Schedule) -> Tiling:
    assert schedule.cores
    rows, stage = 2 * shape.row_tiles, shape.groups * GROUP
    column_bytes = study.scalars[COL].sheet.point_bytes + (sweep.wide.values.point_bytes if sweep.wide else 0)
    column_bytes += sum(packed.slabs for packed in sweep.contractions) * SLAB_BYTES * (not shape.streamed)
    stream_bytes = 2 * (stage * SLAB_BYTES + rows * schedule.lanes * GROUP_BYTES) * shape.streamed
    # One buffer of each kind is filled while the other is read.
    besides = 2 * stream_bytes + 4 * QUEUE * schedule.lanes * study.selects
    ample = min(_MOST_SHARED, 2 * _MOST_SHARED // schedule.cores.resident)
    while not shape.streamed and stage < PADDING and 4 * stage * column_bytes + besides <= ample:
        stage *= 2
    sizes = (stage * column_bytes, stream_bytes, 2 * stage * column_bytes + besides)
    return Tiling(rows, *shape[1:], stage, *sizes, _registers(sweep, shape))


def _shapes(study: Study, sweep: Sweep, has_warpgroups: bool) -> Iterator[Shape]:
    """From the fewest loads for each product to the most. A warpgroup needs 64 columns for its full rate."""
    is_long = has_warpgroups and any(packed.leaf.dtype != FLOAT64 for packed in sweep.contractions)
    if study.selects:
        yield from [Shape(2, 2)] * is_long + [Shape(2, 1), Shape(2, 2, streamed=True), Shape(2, 1, streamed=True)]
        return
    yield from [Shape(1, 2, together=True), Shape(1, 2)] if is_long else [Shape(2, 1)]
    if sweep.wide or not sweep.contractions:
        yield from (Shape(1, 2), Shape(1, 1))
    if sweep.contractions:
        yield from (Shape(*each, streamed=True) for each in ((2, 2), (2, 1), (1, 2), (1, 1)))


def tiling(study: Study, sweep: Sweep, schedule: Schedule) -> Tiling:
    assert schedule.cores
    options = [_tiling(study, sweep, shape, schedule) for shape in _shapes(study, sweep, schedule.cores.has_warpgroups)]
    fitting = [each for each in options if each.shared_bytes <= _MOST_SHARED]
    return next((each for each in fitting if each.registers <= _REGISTERS), fitting[-1])
