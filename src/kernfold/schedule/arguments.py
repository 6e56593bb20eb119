"""The 64-bit words that a kernel receives: sizes, then batch axes, operands, results, workspace and scratch."""

import struct
from typing import Final, NamedTuple

from kernfold.formula.dtypes import FLOATS
from kernfold.problem.batches import merged_batch_axes
from kernfold.problem.problem import Extent, Problem
from kernfold.schedule.plan import Plan

_SCRATCH_WORDS: Final = struct.Struct("=Qq")


class Sizes(NamedTuple):
    rows: int
    cols: int
    batches: int
    row_blocks: int
    splits: int
    span: int


class ArgumentLayout:
    def __init__(self, problem: Problem, batch_rank: int) -> None:
        self._problem = problem
        self._words_per_axis = 1 + len(problem.array_slots)
        self.first_operand = self.batch_length(batch_rank)
        self.first_result = self.first_operand + len(problem.operands)
        self.workspace = self.first_result + len(problem.results)
        self.count = self.workspace + 1 + _SCRATCH_WORDS.size // 8

    def size(self, name: str) -> int:
        return Sizes._fields.index(name)

    def batch_length(self, axis: int) -> int:
        """The word of an axis's length. The strides of the array operands follow it."""
        return len(Sizes._fields) + axis * self._words_per_axis

    def fixed_words(self, extent: Extent, plan: Plan) -> bytes:
        """The words before the operands, which are the same for every call of this extent."""
        words = [*Sizes(extent.rows, extent.cols, plan.batches, plan.row_blocks, plan.splits, plan.span)]
        for length, strides in zip(*merged_batch_axes(self._problem, extent), strict=True):
            words += [length, *strides]
        return struct.pack(f"={len(words)}q", *words)

    def packer(self) -> struct.Struct:
        """Packs the fixed words, then each operand as an address or a number, then the remaining addresses."""
        operands = "".join(
            "Q" if leaf.op == "array" else "d" if leaf.dtype in FLOATS else "q" for leaf in self._problem.operands
        )
        return struct.Struct(
            f"={8 * self.first_operand}s{operands}{len(self._problem.results) + 1}Q{_SCRATCH_WORDS.size}x"
        )


def with_scratch(arguments: bytes, address: int, tasks: int) -> bytes:
    return arguments[: -_SCRATCH_WORDS.size] + _SCRATCH_WORDS.pack(address, tasks)
