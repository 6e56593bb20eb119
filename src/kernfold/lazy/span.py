"""The axes that a reduction runs over, sorted by how each is dealt with."""

import math
from typing import Any, NamedTuple

from kernfold.formula.node import COL, ROW, Axes, Shape
from kernfold.lazy.layout import Layout, axis_positions, cached_by_shape, whole_number


class Span(NamedTuple):
    """A kernel folds `pair_axis`, which is 0 if the result is lazy. Later kernels reduce the other axes."""

    layout: Layout
    axes: Axes
    pair_axis: int
    # Those of `axes` that are trailing, counted from the first trailing axis.
    trailing: Axes
    # The shape of the result, with the reduced axes kept, and as it was asked for.
    kept: Shape
    shape: Shape

    @property
    def length(self) -> int:
        """The values that make up each result."""
        return math.prod(self.layout.shape[axis] for axis in self.axes)

    @property
    def folded(self) -> int:
        """The position of `pair_axis`."""
        return self.layout.row_axis + (self.pair_axis == COL)

    @property
    def is_one_pass(self) -> bool:
        return len(self.axes) == 1 + len(self.trailing)


@cached_by_shape
def _span(layout: Layout, axis: Any, keepdims: bool, name: str) -> Span:
    shape, first = layout.shape, layout.row_axis
    axes = tuple(sorted(axis_positions(axis, shape)))
    trailing = tuple(one - first - 2 for one in axes if one > first + 1)
    pair_axis = COL if first + 1 in axes else ROW if first in axes else 0
    if not pair_axis and len(trailing) != len(axes):
        raise ValueError(
            f"Cannot take {name} over batch axes alone (axis {axis} of shape {shape}). "
            f"Reduce a pair axis, {first} or {first + 1}, as well."
        )
    kept = tuple(1 if one in axes else length for one, length in enumerate(shape))
    asked = kept if keepdims else tuple(length for one, length in enumerate(shape) if one not in axes)
    return Span(layout, axes, pair_axis, trailing, kept, asked)


def span_of(layout: Layout, axis: Any, keepdims: bool, name: str) -> Span:
    if type(axis) is not int and axis is not None:
        axis = tuple([whole_number(one, "axis") for one in (axis if isinstance(axis, tuple | list) else (axis,))])
    return _span(layout, axis, bool(keepdims), name)
