"""What `numpytools` and `torchtools` spell alike."""

import math
import operator
from typing import Any

from kernfold.keops._core.arrays import Array
from kernfold.keops._core.ranges import swap_axes


class Tools:
    swap_axes = staticmethod(swap_axes)
    eq = staticmethod(operator.eq)

    @staticmethod
    def dtype(x: Array) -> Any:
        return getattr(x, "dtype", type(x))

    @staticmethod
    def size(x: Array) -> int:
        return math.prod(x.shape)

    @staticmethod
    def transpose(x: Array) -> Array:
        return x.T

    @staticmethod
    def arraysum(x: Array, axis: Any = None) -> Array:
        return x.sum() if axis is None else x.sum(axis)
