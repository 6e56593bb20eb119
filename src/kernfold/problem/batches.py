"""Broadcast batch axes as lengths and strides."""

import math
from typing import NamedTuple

from kernfold.problem.problem import Extent, Problem


class BatchAxes(NamedTuple):
    """At least one axis, fastest first. `strides[axis]` holds a stride in elements for each array operand."""

    lengths: list[int]
    strides: list[list[int]]


def merged_batch_axes(problem: Problem, extent: Extent) -> BatchAxes:
    """The fewest axes that describe the batch: neighbours merge when the same operands are broadcast along both."""
    leaves = [problem.operands[slot] for slot in problem.array_slots]
    shapes = [extent.operand_batches[slot] for slot in problem.array_slots]
    steps = [leaf.size * math.prod(map(extent.length, leaf.attr[1])) for leaf in leaves]
    merged = BatchAxes([], [])
    previous: list[bool] | None = None
    for back, length in enumerate(reversed(extent.batch), start=1):
        if length == 1:
            continue
        present = [len(shape) >= back and shape[-back] != 1 for shape in shapes]
        if present == previous:
            merged.lengths[-1] *= length
        else:
            merged.lengths.append(length)
            merged.strides.append([step if here else 0 for step, here in zip(steps, present, strict=True)])
        steps = [step * length if here else step for step, here in zip(steps, present, strict=True)]
        previous = present
    return merged if merged.lengths else BatchAxes([1], [[0] * len(leaves)])
