"""The routines that sort points into the buckets of a cell list."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final

from kernfold.formula.dtypes import INT64
from kernfold.schedule.cell_list.findings import Finding, report
from kernfold.schedule.cell_list.grid import floor
from kernfold.schedule.ir import Value
from kernfold.schedule.routines import INTEGERS, REALS, all_of, dot, entry, fields, put

# Points in more dimensions are binned along their widest axes.
MOST_AXES: Final = 3
MOST_WRAPS: Final = 2**29
# A brick has this many bins along each axis.
BRICK: Final = 4
_ODD: Final = 0x2545F4914F6CDD1D
_FARTHEST_BIN: Final = 2.0**40


def bucket_of(label: Value, bins: Sequence[Value], mask: Value) -> Value:
    """Bricks are hashed, so empty space takes no memory.

    Bins keep their place within the brick. So adjacent ones never share a bucket, and no neighbour is met twice.
    """
    mixed, place = label * _ODD, label * 0
    for each in bins:
        mixed = (mixed + (each >> 2)) * _ODD
        mixed = mixed ^ (mixed >> 29)
        place = place * BRICK + (each & (BRICK - 1))
    return (((mixed * _ODD) >> 24) * int(BRICK ** len(bins)) + place) & mask


def _bin(position: Value) -> Value:
    """NaN comes of an overflow times a scale of 0, at which all points share a bin."""
    within = floor(position).at_least(-_FARTHEST_BIN).at_most(_FARTHEST_BIN)
    return within.equals(within).where(within, 0).cast(INT64)


@dataclass(frozen=True)
class Space:
    """What the code of all routines depends on. With `kinds`, a point of kind -1 takes no part."""

    width: int
    periodic: bool
    labelled: bool = False
    cell_by_label: bool = False
    kinds: bool = False

    @property
    def axes(self) -> int:
        return min(self.width, MOST_AXES)


@dataclass(frozen=True)
class Binning:
    """An item is a point. It is moved into the cell by `wraps` of its vectors, and gets `bins` and a bucket, its key.

    An open grid has `picked` axes if there are too many, and an `origin`, unless padding might draw that away from the
    points. A point that takes no part has the key after the last bucket.
    """

    space: Space
    dtype: str
    key_dtype: str

    def words(self) -> dict[str, str]:
        space = self.space
        reals = ["points", "scales", *(("duals", "vectors") if space.periodic else ["origin"] * (not space.kinds))]
        integers = ["bins", "findings", *["wraps", "divisions"] * space.periodic, *["labels"] * space.labelled]
        integers += ["picked"] * (space.width > MOST_AXES) + ["kinds"] * space.kinds
        numbers = ["mask", "first_finding", *["cell_count"] * space.cell_by_label, *["kind_count"] * space.kinds]
        own = {"given": f"*{self.dtype}", "keys": f"*{self.key_dtype}"}
        return own | dict.fromkeys(reals, REALS) | dict.fromkeys(integers, INTEGERS) | dict.fromkeys(numbers, INT64)

    def emit(self, item: Value, words: Any, lanes: int) -> None:
        space, zero = self.space, item.builder.const(0, INT64)
        point, takes_part = fields(words.given, item, space.width), zero.equals(0)
        if space.kinds:
            kind = entry(words.kinds, item)
            report(words, Finding.KINDS, (kind < -1) | (kind >= words.kind_count))
            takes_part = kind >= 0
            point = [takes_part.where(each, 0) for each in point]
        report(words, words.first_finding, ~all_of(abs(each) < math.inf for each in point))
        label, cell = entry(words.labels, item) if space.labelled else zero, zero
        if space.cell_by_label:
            cell = label.at_least(0).at_most(words.cell_count - 1)
            report(words, words.first_finding + 1, ~cell.equals(label))
        if space.periodic:
            point, bins = self._wrapped(item, words, point, cell)
        else:
            bins = [self._open_bin(item, words, zero + axis) for axis in range(space.axes)]
        put(words.points, item, *point)
        put(words.bins, item, *bins)
        put(words.keys, item, takes_part.where(bucket_of(label, bins, words.mask), words.mask + 1))

    def _open_bin(self, item: Value, words: Any, number: Value) -> Value:
        axis = entry(words.picked, number) if self.space.width > MOST_AXES else number
        coordinate = entry(words.given, item * self.space.width + axis)
        offset = coordinate if self.space.kinds else coordinate - entry(words.origin, axis)
        return _bin(offset * words.scales.gather())

    def _wrapped(self, item: Value, words: Any, point: list[Value], cell: Value) -> tuple[list[Value], list[Value]]:
        width = self.space.width
        duals = [fields(words.duals, cell * width + axis, width) for axis in range(width)]
        vectors, divisions = fields(words.vectors, cell, width**2), fields(words.divisions, cell, width)
        wraps = [(count > 0).where(floor(dot(dual, point)), 0) for dual, count in zip(duals, divisions, strict=True)]
        report(words, Finding.TOO_FAR, ~all_of(abs(each) <= MOST_WRAPS for each in wraps))
        put(words.wraps, item, *wraps)
        point = [each - dot(wraps, vectors[axis::width]) for axis, each in enumerate(point)]
        bins = []
        for dual, scale, count in zip(duals, fields(words.scales, cell, width), divisions, strict=True):
            found = _bin(dot(dual, point) * scale)
            bins.append((count > 0).where(found.at_least(0).at_most(count - 1), found))
        return point, bins


@dataclass(frozen=True)
class Lining:
    """An item is a place in the `order` of the buckets. It lines up what a search reads of each candidate.

    `lined_points` has one axis after the other, `lined` entries apart.
    """

    space: Space

    def words(self) -> dict[str, str]:
        integers = ["order", "lined_order", *["labels", "lined_labels"] * self.space.labelled]
        return {"lined": INT64, "points": REALS, "lined_points": REALS} | dict.fromkeys(integers, INTEGERS)

    def emit(self, item: Value, words: Any, lanes: int) -> None:
        put(words.lined_order, item, point := entry(words.order, item))
        for axis, coordinate in enumerate(fields(words.points, point, self.space.width)):
            put(words.lined_points, words.lined * axis + item, coordinate)
        if self.space.labelled:
            put(words.lined_labels, item, entry(words.labels, point))
