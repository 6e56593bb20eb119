"""The kernel that finds the neighbours of one point in a cell list. It runs twice: to count, then to write them."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, Final, NamedTuple, TypeVar

from kernfold.formula.dtypes import FLOAT64, INT32, INT64
from kernfold.schedule.ir import Cell, Value

Integers = TypeVar("Integers", bound=Any)

_ODD: Final = 0x2545F4914F6CDD1D
# A brick has this many bins along each axis.
BRICK: Final = 4
# The candidates that a CPU tests at once.
ROUND: Final = 16


def bucket_of(label: Integers, bins: Sequence[Integers], mask: Integers | int) -> Integers:
    """Of arrays or of a kernel's values. Bricks are hashed, so empty space takes no memory.

    Bins keep their place within the brick. So adjacent ones never share a bucket, and no neighbour is met twice.
    """
    mixed, place = label * _ODD, label * 0
    for each in bins:
        mixed = (mixed + (each >> 2)) * _ODD
        mixed = mixed ^ (mixed >> 29)
        place = place * BRICK + (each & (BRICK - 1))
    bucket: Integers = (((mixed * _ODD) >> 24) * BRICK ** len(bins) + place) & mask
    return bucket


class Words(NamedTuple):
    """The kernel's arguments. The points of both sides, with their bins and labels, are sorted by bucket."""

    unit: Any  # which multiplies each distance
    limit: Any  # of its square
    mask: Any
    cols: Any
    row_points: Any
    row_bins: Any
    row_labels: Any
    row_wraps: Any
    row_order: Any
    col_points: Any  # one axis after the other
    col_labels: Any
    col_order: Any
    col_wraps: Any
    starts: Any  # of each bucket among the columns
    reaches: Any
    vectors: Any
    divisions: Any
    totals: Any  # the counts to write, or the offsets to write at
    columns: Any = 0
    images: Any = 0


class _Query(NamedTuple):
    point: Sequence[Value]
    shift: Sequence[Value]
    label: Value
    excluded: Value


class Search(NamedTuple):
    """All that the kernel's code depends on."""

    width: int
    axes: int
    periodic: bool
    labelled: bool
    cell_by_label: bool
    self_pairs: bool
    written_dtype: str | None = None  # of the columns; None counts them

    def _words(self, position: Value, first_word: int) -> Words:
        dtypes = dict.fromkeys(("row_points", "col_points", "vectors"), f"*{FLOAT64}")
        dtypes |= {"unit": FLOAT64, "limit": FLOAT64, "mask": INT64, "cols": INT64}
        dtypes |= {"columns": f"*{self.written_dtype or INT64}", "images": f"*{INT32}"}
        fields = enumerate(Words._fields, first_word)
        return Words(*(position.builder.argument(word, dtypes.get(name, f"*{INT64}")) for word, name in fields))

    def _bins_around(self, words: Words, own: Sequence[Value], cell: Value) -> Iterator[list[tuple[Value, Value]]]:
        """Loops over the bins in reach. Each axis gives the bin within the cell, and the image that it is in."""
        if not own:
            yield []
            return
        for outer in self._bins_around(words, own[:-1], cell):
            at = cell * self.axes + (len(own) - 1)
            reach = words.reaches.advance(at).gather()
            for unwrapped in at.builder.loop(own[-1] - reach, own[-1] + reach + 1):
                image = at.builder.const(0, INT64)
                if self.periodic:
                    count = words.divisions.advance(at).gather()
                    image = (count > 0).where((unwrapped + count * reach) / count.at_least(1) - reach, 0)
                yield [*outer, (unwrapped - image * count if self.periodic else unwrapped, image)]

    def emit(self, position: Value, first_word: int, lanes: int) -> None:
        b, words, zero = position.builder, self._words(position, first_word), position.builder.const(0, INT64)
        row, one = words.row_order.advance(position).gather(), b.const(1, INT64)
        point, own_bins = _fields(words.row_points, position, self.width), _fields(words.row_bins, position, self.axes)
        label = words.row_labels.advance(position).gather() if self.labelled else zero
        cell = label if self.cell_by_label else zero
        if self.periodic:
            vectors, wraps = _fields(words.vectors, cell, self.width**2), _fields(words.row_wraps, row, self.width)
        found = Cell(words.totals.advance(row).gather() if self.written_dtype else zero)
        for around in self._bins_around(words, own_bins, cell):
            bins, images = zip(*around, strict=True)
            shift, excluded = [], row
            if self.periodic:
                for axis in range(self.width):
                    steps = (
                        image.cast(FLOAT64) * each
                        for image, each in zip(images, vectors[axis :: self.width], strict=True)
                    )
                    shift.append(reduce(Value.__add__, steps))
                images = tuple(map(Value.__add__, images, wraps))
                if not self.self_pairs:
                    is_own = map(Value.equals, images, _fields(words.col_wraps, row, self.width))
                    excluded = reduce(Value.__and__, is_own).where(row, -1)
            bucket = words.starts.advance(bucket_of(label, bins, words.mask))
            query, stop = _Query(point, shift, label, excluded), bucket.gather(1)
            for first in b.loop(bucket.gather(), stop, ROUND if lanes > 1 else 1):
                before = found.get().first_lane()
                if lanes == 1:
                    is_near = self._is_near(words, query, first)
                    found.set(before + is_near.cast(INT64))
                    if self.written_dtype:
                        with b.when(is_near):
                            self._write(words, before, first, images)
                    continue
                bits = self._round(words, query, first, lanes) & ((one << (stop - first).at_most(ROUND)) - 1)
                after = before + bits.count_bits()
                found.set(after)
                if self.written_dtype:
                    left = Cell(bits)
                    for entry in b.loop(before, after):
                        bits = left.get().first_lane()
                        left.set(bits & (bits - 1))
                        self._write(words, entry, first + ((bits & -bits) - 1).count_bits(), images)
        if not self.written_dtype:
            words.totals.advance(row).store(0, found.get().first_lane())

    def _is_near(self, words: Words, query: _Query, first: Value, ahead: int | None = None) -> Value:
        """Of the candidate `first`, or of a vector of those from `ahead` after it."""

        def load(table: Value) -> Value:
            return table.advance(first).gather() if ahead is None else table.advance(first).load_lanes(ahead)

        others = (load(words.col_points.advance(words.cols * axis)) for axis in range(self.width))
        # In this order, a pair and its mirror image have the same distance to the last bit.
        gaps = map(Value.__sub__, query.point, others)
        scaled = (gap * words.unit for gap in (map(Value.__sub__, gaps, query.shift) if query.shift else gaps))
        squares = (gap * gap for gap in scaled)
        is_near: Value = reduce(Value.__add__, squares) <= words.limit
        if self.labelled:
            is_near &= load(words.col_labels).equals(query.label)
        return is_near if self.self_pairs else is_near & ~load(words.col_order).equals(query.excluded)

    def _round(self, words: Words, query: _Query, first: Value, lanes: int) -> Value:
        """One bit for each of `ROUND` candidates."""
        b, bits = first.builder, first.builder.const(0, INT64)
        for ahead in range(0, ROUND, lanes):
            is_near = self._is_near(words, query, first, ahead)
            bits |= b.define("lane_bits", (is_near,), INT64, varying=False) << ahead
        return bits

    def _write(self, words: Words, entry: Value, candidate: Value, images: Sequence[Value]) -> None:
        column = words.col_order.advance(candidate).gather()
        words.columns.advance(entry).store(0, column.cast(self.written_dtype or INT64))
        if self.periodic:
            for axis, (image, wrap) in enumerate(
                zip(images, _fields(words.col_wraps, column, self.width), strict=True)
            ):
                words.images.advance(entry * self.width).store(axis, (image - wrap).cast(INT32))


def _fields(table: Value, position: Value, count: int) -> list[Value]:
    start = table.advance(position * count)
    return [start.gather(field) for field in range(count)]
