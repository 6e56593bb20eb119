"""The routine that finds the neighbours of one point in a cell list. It runs twice: to count, then to write them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

from kernfold.formula.dtypes import FLOAT64, INT32, INT64, ITEMSIZE
from kernfold.schedule.cell_list.binning import Space, bucket_of
from kernfold.schedule.cell_list.findings import is_sound
from kernfold.schedule.ir import CACHE_LINE, Cell, Value
from kernfold.schedule.routines import INTEGERS, REALS, all_of, dot, entry, fields, put, total

# The candidates that a CPU tests at once.
ROUND: Final = 16
# How many rows ahead it prefetches, and how much of a list.
_AHEAD: Final = 4
_MOST_LINES: Final = 8


class _Query(NamedTuple):
    point: Sequence[Value]
    shift: Sequence[Value]
    label: Value
    excluded: Value


@dataclass(frozen=True)
class Search:
    """An item is a place in the `order` of the rows. Distances times `unit` are squared, and compared with `limit`.

    It counts into `tallies`, after one entry, and writes at the `offsets` that are their running totals. With two
    `shells`, the neighbours up to `inner_limit` come first. Their number goes to `inner_counts`, and that of their
    pairs to a second run of tallies.
    """

    space: Space
    self_pairs: bool
    shells: int = 1
    written_dtype: str | None = None  # of the columns; None counts them

    def words(self) -> dict[str, str]:
        space, has_inner = self.space, self.shells > 1
        integers = ["order", "bins", "lined_order", "starts", "findings", *["inner_counts"] * has_inner]
        integers += ["labels", "lined_labels"] * space.labelled + ["kinds"] * space.kinds
        integers += ["wraps", "col_wraps", "reaches", "divisions"] * space.periodic
        found = dict.fromkeys(["unit", "limit", *["inner_limit"] * has_inner], FLOAT64)
        found |= dict.fromkeys(("mask", "lined", "rows"), INT64) | dict.fromkeys(integers, INTEGERS)
        found |= dict.fromkeys(["points", "lined_points", *["vectors"] * space.periodic], REALS)
        if not self.written_dtype:
            return found | {"tallies": INTEGERS}
        found |= {"offsets": INTEGERS, "columns": f"*{self.written_dtype}"}
        return found | {"images": f"*{INT32}"} if space.periodic else found

    def _bins_around(
        self, words: Any, own: Sequence[Value], cell: Value, searches: Value
    ) -> Iterator[list[tuple[Value, Value]]]:
        """Loops over the bins in reach. Each axis gives the bin within the cell, and the image that it is in."""
        if not own:
            yield []
            return
        b, is_periodic = cell.builder, self.space.periodic
        for outer in self._bins_around(words, own[:-1], cell, searches):
            at = cell * self.space.axes + (len(own) - 1)
            reach = searches.where(entry(words.reaches, at) if is_periodic else b.const(1, INT64), -1)
            centre = searches.where(own[-1], 0)
            for unwrapped in b.loop(centre - reach, centre + reach + 1):
                image = b.const(0, INT64)
                if is_periodic:
                    count = entry(words.divisions, at)
                    image = (count > 0).where((unwrapped + count * reach) / count.at_least(1) - reach, 0)
                yield [*outer, (unwrapped - image * count if is_periodic else unwrapped, image)]

    def _cursors(self, words: Any, row: Value) -> list[Cell]:
        if not self.written_dtype:
            return [Cell(row * 0, varying=False) for _ in range(self.shells)]
        first = entry(words.offsets, row)
        later = [first + entry(words.inner_counts, row)] if self.shells > 1 else []
        return [Cell(each, varying=False) for each in (first, *later)]

    def _prefetch(self, item: Value, words: Any) -> None:
        """The entries of later rows lie anywhere in memory, and a CPU has no other threads to hide that."""
        b, space = item.builder, self.space
        later, sooner = (entry(words.order, (item + ahead).at_most(words.rows - 1)) for ahead in (_AHEAD, _AHEAD // 2))
        totals = words.offsets if self.written_dtype else words.tallies
        for table, width in ((words.points, space.width), (words.bins, space.axes), (totals, 2)):
            start = table.advance(later if table is totals else later * width)
            b.perform("prefetch", start, attr=0)
            b.perform("prefetch", start, attr=width - 1)
        if self.written_dtype:
            first, stop = entry(words.offsets, sooner), entry(words.offsets, sooner + 1)
            line = CACHE_LINE // ITEMSIZE[self.written_dtype]
            for place in b.loop(first, (stop + line).at_most(first + _MOST_LINES * line), line):
                b.perform("prefetch", words.columns.advance(place), attr=0)

    def emit(self, item: Value, words: Any, lanes: int) -> None:
        b, space, width = item.builder, self.space, self.space.width
        if lanes > 1:
            self._prefetch(item, words)
        row, zero = entry(words.order, item), b.const(0, INT64)
        # A fault is yet to be reported, and the search might never end on one.
        searches = is_sound(words) & (entry(words.kinds, row) >= 0) if space.kinds else is_sound(words)
        point, label = fields(words.points, row, width), entry(words.labels, row) if space.labelled else zero
        cell = searches.where(label, 0) if space.cell_by_label else zero
        if space.periodic:
            vectors, wraps = fields(words.vectors, cell, width**2), fields(words.wraps, row, width)
        cursors = self._cursors(words, row)
        for around in self._bins_around(words, fields(words.bins, row, space.axes), cell, searches):
            bins, images = zip(*around, strict=True)
            shift, excluded = [], row
            if space.periodic:
                steps = [image.cast(FLOAT64) for image in images]
                shift = [dot(steps, vectors[axis::width]) for axis in range(width)]
                images = tuple(map(Value.__add__, images, wraps))
                if not self.self_pairs:
                    excluded = all_of(map(Value.equals, images, fields(words.col_wraps, row, width))).where(row, -1)
            bucket = words.starts.advance(bucket_of(label, bins, words.mask))
            query, stop = _Query(point, shift, label, excluded), bucket.gather(1)
            for first in b.loop(bucket.gather(), stop, ROUND if lanes > 1 else 1, 1 if lanes > 1 else 4):
                if lanes == 1:
                    self._take_one(words, query, first, cursors, images)
                else:
                    self._take_round(words, query, first, stop, lanes, cursors, images)
        if not self.written_dtype:
            put(words.tallies, row + 1, total(cursor.get() for cursor in cursors))
            if self.shells > 1:
                put(words.inner_counts, row, inner := cursors[0].get())
                put(words.tallies, words.rows + row + 1, (inner * (inner - 1)) >> 1)

    def _shells(self, words: Any, query: _Query, first: Value, ahead: int | None = None) -> list[Value]:
        """Whether the candidate `first` lies in each, or a vector of those from `ahead` after it."""

        def load(table: Value) -> Value:
            return table.advance(first).gather() if ahead is None else table.advance(first).load_lanes(ahead)

        others = (load(words.lined_points.advance(words.lined * axis)) for axis in range(self.space.width))
        # In this order, a pair and its mirror image have the same distance to the last bit.
        gaps = map(Value.__sub__, query.point, others)
        scaled = [gap * words.unit for gap in (map(Value.__sub__, gaps, query.shift) if query.shift else gaps)]
        square = dot(scaled, scaled)
        is_near = square <= words.limit
        if self.space.labelled:
            is_near &= load(words.lined_labels).equals(query.label)
        if not self.self_pairs:
            is_near &= ~load(words.lined_order).equals(query.excluded)
        if self.shells == 1:
            return [is_near]
        is_inner = square <= words.inner_limit
        return [is_near & is_inner, is_near & ~is_inner]

    def _take_one(self, words: Any, query: _Query, first: Value, cursors: list[Cell], images: Sequence[Value]) -> None:
        shells, before = self._shells(words, query, first), [cursor.get() for cursor in cursors]
        for cursor, place, is_in in zip(cursors, before, shells, strict=True):
            cursor.set(place + is_in.cast(INT64))
        if self.written_dtype:
            with first.builder.when(shells[0] | shells[-1]):
                self._write(words, shells[0].where(before[0], before[-1]), first, images)

    def _take_round(
        self,
        words: Any,
        query: _Query,
        first: Value,
        stop: Value,
        lanes: int,
        cursors: list[Cell],
        images: Sequence[Value],
    ) -> None:
        """Each shell has one bit for each of `ROUND` candidates."""
        b = first.builder
        found = [b.const(0, INT64)] * self.shells
        for ahead in range(0, ROUND, lanes):
            for shell, is_in in enumerate(self._shells(words, query, first, ahead)):
                found[shell] |= b.define("lane_bits", (is_in,), INT64, varying=False) << ahead
        in_bucket = (b.const(1, INT64) << (stop - first).at_most(ROUND)) - 1
        for cursor, bits in zip(cursors, found, strict=True):
            left, before = Cell(bits & in_bucket, varying=False), cursor.get()
            cursor.set(after := before + left.get().count_bits())
            for place in b.loop(before, after) if self.written_dtype else ():
                rest = left.get()
                left.set(rest & (rest - 1))
                self._write(words, place, first + ((rest & -rest) - 1).count_bits(), images)

    def _write(self, words: Any, place: Value, candidate: Value, images: Sequence[Value]) -> None:
        put(words.columns, place, column := entry(words.lined_order, candidate))
        if self.space.periodic:
            put(words.images, place, *map(Value.__sub__, images, fields(words.col_wraps, column, self.space.width)))
