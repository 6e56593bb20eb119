"""Sums over each cloud of a ragged batch. They are reductions too, so no float is added atomically."""

from typing import Any, Final

import kernfold as kf
from kernfold.ops._arguments import whole_number
from kernfold.ops._arrays import Array, arange, peek
from kernfold.ops._metrics import squared_distances

# Labels that leave more clouds empty are surely identifiers, which would take all memory.
_MOST_EMPTY: Final = 1 << 20


def cloud_count(batch_size: Any, *labels: Array) -> int:
    """For the results that have an entry for each cloud. Without labels there is one."""
    if labels[0] is None:
        if batch_size is not None:
            raise ValueError("batch_size is the number of clouds in a ragged batch, but no labels were given.")
        return 1
    ends = [peek(end, wait=True) for each in labels if each.shape[0] for end in (each.min(), each.max())]
    count = None if batch_size is None else whole_number(batch_size, "batch_size", 0)
    if None in ends:
        if count is None:
            raise ValueError("The labels are being traced, so the number of clouds is unknown. Pass batch_size.")
        return count
    lowest, highest = int(min(ends, default=0)), int(max(ends, default=-1))
    if count is None and lowest >= 0 and highest < _MOST_EMPTY + sum(each.shape[0] for each in labels):
        return highest + 1
    if count is None or lowest < 0 or highest >= count:
        end = "" if count is None else f" to {count - 1}"
        raise ValueError(f"The labels run from {lowest} to {highest}. Number the clouds from 0{end}.")
    return count


def within_clouds(formula: kf.LazyArray, batch_x: Array, batch_y: Array) -> kf.LazyArray:
    return formula if batch_x is None else formula.on(kf.pairs.segments(batch_x, batch_y))


class Clouds:
    """Formulas here have a row for each cloud and a column for each point. Without labels there is one row."""

    def __init__(self, labels: Array, count: int) -> None:
        self._members = None if labels is None else kf.pairs.segments(arange(count, labels), labels)

    def members(self, formula: kf.LazyArray) -> kf.LazyArray:
        return formula if self._members is None else formula.on(self._members)

    def total(self, values: Array) -> Array:
        """From (..., points) to (..., clouds)."""
        return self.members(kf.cols(values, axis=-1)).sum(axis=-1)

    def at_points(self, values: Array) -> Array:
        """From (..., clouds) to what broadcasts with (..., points)."""
        return values if self._members is None else self.members(kf.rows(values, axis=-1)).sum(axis=-2)

    def variance(self, points: Array, shares: Array) -> Array:
        """The mean over the axes, for weights that add up to 1 in each cloud."""
        w_j, y_j = kf.cols(shares, axis=-1), kf.cols(points)
        means = self.members(w_j[..., None] * y_j).sum(axis=-2)
        # Otherwise the rounding of the weights would give equal points a variance.
        means = means + self.members(w_j[..., None] * (y_j - kf.rows(means))).sum(axis=-2, prune=False)
        return self.members(w_j * squared_distances(means, points)).sum(axis=-1, prune=False) / points.shape[-1]
