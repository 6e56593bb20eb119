"""How many pairs a warp takes at once, and what it keeps in registers and in shared memory."""

from collections.abc import Iterator
from typing import Final, NamedTuple

from kernfold.formula.node import COL
from kernfold.schedule.body import words
from kernfold.schedule.ir import GROUP_BYTES
from kernfold.schedule.tensor_cores.sheets import GROUP, OWN, PADDING, SLAB_BYTES
from kernfold.schedule.tensor_cores.study import Packed, Study, Sweep

LANES: Final = 128
# Of the 255 of a lane, for the values counted here.
_REGISTERS: Final = 190
# Every card from sm_80 on gives a block 99 KiB.
_MOST_SHARED: Final = 80 << 10
# More blocks on a multiprocessor gain more than longer stages.
_AMPLE_SHARED: Final = 72 << 10


class Tiling(NamedTuple):
    """A warp has 32 rows. A step takes `row_tiles` times 16 of them, against `groups` groups of columns.

    A stage is the columns that are in shared memory at once. Contractions that are `streamed` go through it a few
    slabs at a time, rows too. Otherwise rows stay in registers.
    """

    row_tiles: int
    groups: int
    streamed: bool
    stage: int
    stage_bytes: int
    stream_bytes: int
    registers: int

    @property
    def rows(self) -> int:
        """Of a lane."""
        return 2 * self.row_tiles

    @property
    def step(self) -> int:
        return self.groups * GROUP

    @property
    def shared_bytes(self) -> int:
        """One buffer of each kind is filled while the other is read."""
        return 2 * (self.stage_bytes + self.stream_bytes)


def slabs_at_once(packed: Packed) -> int:
    return 2 - packed.slabs % 2


def _tiling(study: Study, sweep: Sweep, row_tiles: int, groups: int, streamed: bool) -> Tiling:
    rows, step, wide = 2 * row_tiles, groups * GROUP, sweep.wide
    pairs, slabs = rows * groups * OWN, sum(packed.slabs for packed in sweep.contractions)
    registers = pairs * words(packed.leaf for packed in sweep.contractions) + 4 * rows * (2 if streamed else slabs)
    registers += rows * (sweep.body.row_words + 2 * sweep.body.result_words) + 2 * words(sweep.body.columns.values)
    column_bytes = study.scalars[COL].sheet.point_bytes + (0 if streamed else slabs * SLAB_BYTES)
    if wide:
        size = words([wide.term.weight])
        registers += rows * wide.panel // 4 * size * (3 if wide.centre else 1) + max(pairs * 3 // 2, pairs * size)
        column_bytes += wide.values.point_bytes
    stage = step
    while not streamed and stage < PADDING and 4 * stage * column_bytes <= _AMPLE_SHARED:
        stage *= 2
    stream_bytes = 2 * (step * SLAB_BYTES + rows * LANES * GROUP_BYTES) * streamed
    return Tiling(row_tiles, groups, streamed, stage, stage * column_bytes, stream_bytes, registers)


def _shapes(study: Study, sweep: Sweep) -> Iterator[tuple[int, int, bool]]:
    """From the fewest loads for each product to the most."""
    smaller = [(1, 2), (1, 1)] * (not study.selects)
    yield from ((*shape, False) for shape in [(2, 1), *smaller * bool(sweep.wide or not sweep.contractions)])
    if sweep.contractions:
        yield from ((*shape, True) for shape in [(2, 2), (2, 1), *smaller])


def tiling(study: Study, sweep: Sweep) -> Tiling:
    options = [_tiling(study, sweep, *shape) for shape in _shapes(study, sweep)]
    fitting = [each for each in options if each.shared_bytes <= _MOST_SHARED]
    return next((each for each in fitting if each.registers <= _REGISTERS), fitting[-1])
