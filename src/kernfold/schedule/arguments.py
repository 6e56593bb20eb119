"""The 64-bit words that a kernel receives: sizes, batch axes, tables, operands, results, workspace and scratch."""

import struct
from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

from kernfold.formula.dtypes import FLOATS
from kernfold.problem.batches import merged_batch_axes
from kernfold.problem.problem import Extent, Problem
from kernfold.schedule.plan import Schedule

SCRATCH_WORDS: Final = struct.Struct("=Qq")

# What describes a pair set to a kernel. The modules of `schedule.walks` say what each holds.
TABLES: Final = ("lanes", "turns", "columns", "numbers", "tasks", "ranges", "row_order", "col_order", "offsets")
_BY_OFFSETS: Final = ("columns", "numbers", "offsets")
_OFFSET_TABLES: Final = struct.Struct("=" + "".join("Q" if name in _BY_OFFSETS else "8x" for name in TABLES))
# Likewise for `schedule.pruning`. "rtol" is a float64 and no address.
PRUNING_TABLES: Final = (
    "row_order", "col_order", "segments", "probed", "coordinates", "frames", "row_keys", "col_keys", "row_points",
    "col_points", "spare_keys", "spare_points", "columns", "boxes", "counts", "gate", "rtol",
)  # fmt: skip


class DenseSizes(NamedTuple):
    rows: int
    cols: int
    batches: int
    row_blocks: int
    splits: int
    span: int


class StageSizes(NamedTuple):
    """Of one launch over a pair set. Tasks and records are counted within one batch."""

    rows: int
    cols: int
    batches: int
    pairs: int
    lowest: int  # of column less row, in a band
    highest: int
    records: int
    spare_record: int  # the first that no later launch reads
    first_task: int  # in the tables, which all launches share
    saving: int  # the first so many tasks leave partial results,
    first_record: int  # in the records from this one on
    stride: int  # between the lanes whose records a lane merges, or the rows of a task that goes by offsets


class PrunedSizes(NamedTuple):
    rows: int
    cols: int
    batches: int
    col_batches: int  # 1 if all batches have the same columns
    segments: int
    segment_bits: int  # that number them
    row_blocks: int  # the tasks of one batch
    rows_per_task: int
    leaf: int
    first_leaf: int  # the number of its node, which is that of the leaves of a full tree
    key_bits: int  # of each coordinate
    samples: int  # the probe's columns
    most_needed: int  # of the probe's pairs, for pruning to pay
    step: int = 0  # the logarithm of the length of the runs that a pass of the sort or a level of the tree has
    to_spare: int = 0  # whether it writes to the spare keys


Sizes = DenseSizes | StageSizes | PrunedSizes


class ArgumentLayout:
    def __init__(self, problem: Problem, schedule: Schedule) -> None:
        self._problem = problem
        self._sizes: tuple[str, ...] = (StageSizes if schedule.walk else DenseSizes)._fields
        self._tables: tuple[str, ...] = (*TABLES * bool(schedule.walk), *["gate"] * (schedule.gate is not None))
        self._tables += ("sheets", "retreats") * bool(schedule.cores)
        if schedule.tiling:
            self._sizes, self._tables = PrunedSizes._fields, PRUNING_TABLES
        self._words_per_axis = 1 + len(problem.array_slots)
        self._first_table = self.batch_length(schedule.batch_rank)
        self.first_operand = self._first_table + len(self._tables)
        self.first_result = self.first_operand + len(problem.operands)
        self.workspace = self.first_result + len(problem.results)
        self.count = self.workspace + 1 + SCRATCH_WORDS.size // 8

    def size(self, name: str) -> int:
        return self._sizes.index(name)

    def batch_length(self, axis: int) -> int:
        """The word of an axis's length. The strides of the array operands follow it."""
        return len(self._sizes) + axis * self._words_per_axis

    def table(self, name: str) -> int:
        return self._first_table + self._tables.index(name)

    def size_words(self, extent: Extent, sizes: Sizes) -> bytes:
        """The words before the tables, which are the same for every call of this extent."""
        words = [*sizes]
        for length, strides in zip(*merged_batch_axes(self._problem, extent), strict=True):
            words += [length, *strides]
        return struct.pack(f"={len(words)}q", *words)

    def table_words(self, addresses: Mapping[str, int]) -> bytes:
        return struct.pack(f"={len(self._tables)}Q", *[addresses.get(name, 0) for name in self._tables])

    @staticmethod
    def offset_table_words(first: int, starts: Sequence[int]) -> bytes:
        """`table_words` for a walk by offsets, whose offsets, columns and numbers begin so many bytes after `first`."""
        return _OFFSET_TABLES.pack(first + starts[1], first + starts[2], first + starts[0])

    def packer(self) -> struct.Struct:
        """Packs each operand as an address or a number, then the remaining addresses."""
        operands = "".join(
            "Q" if leaf.op == "array" else "d" if leaf.dtype in FLOATS else "q" for leaf in self._problem.operands
        )
        return struct.Struct(f"={operands}{len(self._problem.results) + 1}Q{SCRATCH_WORDS.size}x")


def with_scratch(arguments: bytes, address: int, tasks: int) -> bytes:
    return arguments[: -SCRATCH_WORDS.size] + SCRATCH_WORDS.pack(address, tasks)
