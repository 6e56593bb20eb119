"""Sums of stored arrays by our own kernels: a framework's sum may depend on its threads and be less accurate."""

import math
from functools import cache
from typing import Any

from kernfold.formula import node as graph
from kernfold.formula.node import COL, ROW, Axes, Shape
from kernfold.frameworks.place import Place
from kernfold.problem.problem import Extent, Problem, pose
from kernfold.problem.reductions import Sum


@cache
def _matrix_sums(dtype: str, axes: Axes) -> Problem:
    return pose([Sum((graph.array(0, axes, (), dtype),))])[0]


def total_to_shape(place: Place, array: Any, shape: Shape, dtype: str, gpu: int | None) -> Any:
    """Sum `array` over the axes along which `shape` broadcasts to it. The result has the size of `shape`."""
    lengths = list(array.shape)
    wanted = [1] * (len(lengths) - len(shape)) + list(shape)
    for axis, length in enumerate(lengths):
        if length != wanted[axis]:
            before, after = math.prod(wanted[:axis]), math.prod(lengths[axis + 1 :])
            if after == 1:
                problem, extent = _matrix_sums(dtype, (ROW, COL)), Extent((), before, length, ((),))
            else:
                problem, extent = _matrix_sums(dtype, (COL, ROW)), Extent((before,), after, length, ((before,),))
            (array,) = place.fold(problem, extent, [array], gpu)
    return array
