"""The memory into which points are packed, in the form in which the matrix instructions read them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from enum import Enum
from typing import Final, NamedTuple

from kernfold.formula.dtypes import FLOAT64, INT32, INT64, ITEMSIZE
from kernfold.formula.node import COL, ROW
from kernfold.schedule.ir import Value
from kernfold.schedule.storage import held_dtype
from kernfold.schedule.task import Task

# Four lanes, a quad, share each row and each column. Together they load a slab of it, 16 bytes each.
QUAD: Final = 4
SLAB_BYTES: Final = 64
# An instruction takes columns in tiles.
TILE: Final = 8
TILE_BYTES: Final = TILE * SLAB_BYTES
# Points are packed in groups. A lane has `OWN` columns of each: two neighbours in every eight.
GROUP: Final = 32
OWN: Final = GROUP // QUAD
# Each side is filled up to a multiple of this, with copies of its last point.
PADDING: Final = 128
# bfloat16 parts are multiplied by this, so that the lowest of a normal number's is still a normal number.
LIFT: Final = 2.0**16


class Format(Enum):
    """How a contraction holds its points: the type that is multiplied, and the components of a slab."""

    SPLIT = "float16", 16, "two float16 parts"
    ROUNDED = "float16", 32, "float16, rounded"
    FLOAT16 = "float16", 32, "float16"
    BFLOAT16 = "bfloat16", 32, "bfloat16"
    DOUBLE = "float64", 8, "float64"

    def __init__(self, multiplied: str, slab: int, words: str) -> None:
        self.multiplied, self.slab, self.words = multiplied, slab, words
        self.loaded = FLOAT64 if multiplied == FLOAT64 else INT32

    @property
    def is_scaled(self) -> bool:
        """Whether each point is divided by a power of two, to fit the range of float16."""
        return self in (Format.SPLIT, Format.ROUNDED)


class Sheet(NamedTuple):
    """For each batch and each section, so many bytes of each point of `side`. Side 0 has a single point."""

    side: int
    offset: int  # the bytes that earlier sheets have of a point
    point_bytes: int
    sections: int


class Scalars(NamedTuple):
    """Single numbers of each point. Within a group, they go by key, then by lane of the quad."""

    sheet: Sheet
    places: Mapping[Hashable, tuple[int, str]]

    def of_group(self, key: Hashable, group: Value) -> Value:
        offset, dtype = self.places[key]
        return group.advance(group.builder.const(offset * GROUP, INT32)).cast(f"*{dtype}")

    def of_point(self, key: Hashable, binder: Binder, position: Value) -> Value:
        at = position & (GROUP - 1)
        group = self.of_group(key, binder.at(self.sheet, 0, position - at))
        return group.advance(((at >> 1) & 3) * OWN + (at >> 3) * 2 + (at & 1))


class Sheets:
    """Hands out sheets. In memory those of the columns come first, then those of the rows."""

    def __init__(self) -> None:
        self.point_bytes: Counter[int] = Counter()

    def new(self, side: int, point_bytes: int, sections: int = 1) -> Sheet:
        sheet = Sheet(side, self.point_bytes[side], point_bytes, sections)
        self.point_bytes[side] += point_bytes * sections
        return sheet

    def new_scalars(self, side: int, dtypes: Mapping[Hashable, str]) -> Scalars:
        places, size = {}, 0
        for key, dtype in dtypes.items():
            places[key] = size, (stored := held_dtype(dtype))
            size += ITEMSIZE[stored]
        return Scalars(self.new(side, size), places)

    def total_bytes(self, batches: int, rows: int, cols: int) -> int:
        counts = {ROW: padded(rows), COL: padded(cols), 0: 1}
        return batches * sum(counts[side] * size for side, size in self.point_bytes.items())


def padded(count: int) -> int:
    return (count + PADDING - 1) & -PADDING


class Binder:
    """Finds the sheets of a task's batch."""

    def __init__(self, task: Task, sheets: Sheets) -> None:
        b = task.builder
        self._counts = {
            side: (count + (PADDING - 1)) & -PADDING for side, count in ((COL, task.cols), (ROW, task.rows))
        }
        self._counts[0] = b.const(1, INT64)
        start, self._starts = b.argument(task.layout.table("sheets"), "*uint8"), {}
        for side, count in self._counts.items():
            size = count * sheets.point_bytes[side]
            self._starts[side] = start.advance(size * task.batch)
            start = start.advance(size * task.batches)

    def stride(self, sheet: Sheet) -> Value:
        """The bytes of a section."""
        return self._counts[sheet.side] * sheet.point_bytes

    def at(self, sheet: Sheet, section: Value | int = 0, position: Value | None = None) -> Value:
        place = self._counts[sheet.side] * sheet.offset
        if section:
            place += self.stride(sheet) * (section if isinstance(section, int) else section.cast(INT64))
        return self._starts[sheet.side].advance(place + position * sheet.point_bytes if position else place)
