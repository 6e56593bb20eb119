"""The pairs in chosen blocks."""

from functools import partial

import numpy as np

from kernfold.schedule.plan import Numbering
from kernfold.sparse.ranges import Ranges, parts, range_table
from kernfold.sparse.source import RangeSource, Size
from kernfold.sparse.tools import HOST, Table


def _joined(owners: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Spans that have one owner and follow each other without a gap become one."""
    is_first = np.ones(len(owners), bool)
    is_first[1:] = (owners[1:] != owners[:-1]) | (spans[1:, 0] != spans[:-1, 1])
    return owners[is_first], np.stack([spans[is_first, 0], spans[np.roll(is_first, -1), 1]], 1)


def _bounds(spans: np.ndarray, length: int) -> np.ndarray:
    """An axis cut at both ends of every span."""
    return np.unique(np.append(spans, [0, length]))


def _by_interval(bounds: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The number of each span once for each interval between `bounds` that it covers, and that interval, ascending."""
    first, last = np.searchsorted(bounds, spans).T
    span, number = parts(last - first)
    order = HOST.order(intervals := first[span] + number, len(bounds))
    return span[order], intervals[order]


def _changes(rows: np.ndarray, cols: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ascending rows that differ from the row before, each with a span of columns in which it does."""
    at_row, at_col = np.repeat(rows, 2, 1).ravel(), np.tile(cols, 2).ravel()
    order = np.lexsort((at_col, at_row))
    at_row, at_col = at_row[order], at_col[order]
    # Along one row, every corner of a block flips whether it differs.
    spans = at_col.reshape(-1, 2)
    is_used = spans[:, 0] < spans[:, 1]
    return at_row[::2][is_used], spans[is_used]


def _offsets(ranges: Ranges) -> np.ndarray:
    before: np.ndarray = HOST.totals_before(ranges.row_counts())
    return before


class Blocks(RangeSource):
    """Block `n` has the rows `rows[n, 0]` up to `rows[n, 1]`, and likewise columns. Two have the same rows or none."""

    name = "blocks"

    def __init__(self, rows: np.ndarray, cols: np.ndarray, least_shape: Size, shape: Size | None) -> None:
        super().__init__()
        self.least_shape, self.shape = least_shape, shape
        used = np.flatnonzero((rows[:, 0] < rows[:, 1]) & (cols[:, 0] < cols[:, 1]))
        order = used[np.lexsort((cols[used, 0], rows[used, 0]))]
        rows, cols = rows[order], cols[order]
        self.repeats = bool(((rows[1:, 0] == rows[:-1, 0]) & (cols[1:, 0] < cols[:-1, 1])).any())
        first_rows, self._cols = _joined(rows[:, 0], cols)
        self._rows = rows[np.searchsorted(rows[:, 0], first_rows)]
        before = HOST.totals_before(self._cols[:, 1] - self._cols[:, 0])
        self._shifts = before[:-1] - before[np.searchsorted(first_rows, first_rows)] - self._cols[:, 0]

    def indices(self, size: Size) -> tuple[Table, Table]:
        rows, cols = super().indices(size)
        return rows, cols[np.lexsort((cols, rows))] if self.repeats else cols

    def _by_rows(self, size: Size) -> Ranges:
        bounds = _bounds(self._rows, size[0])
        table = range_table(self._cols[:, 0], self._cols[:, 1], self._shifts)
        firsts = np.searchsorted(self._rows[:, 0], bounds)
        unnumbered = Ranges(bounds, firsts, table, Numbering.UNUSED, bounds.copy)
        return Ranges(bounds, firsts, table, Numbering.ROWS, partial(_offsets, unnumbered))

    def _new_ranges(self, size: Size, turned: bool, numbered: bool) -> Ranges:
        by_rows = self._by_rows(size)
        if not turned:
            return by_rows
        bounds = _bounds(self._cols, size[1])
        if numbered:
            block, owners = _by_interval(bounds, self._cols)
            table = range_table(self._rows[block, 0], self._rows[block, 1], self._shifts[block])
        else:
            rows, spans = _changes(self._rows, self._cols)
            change, owners = _by_interval(bounds, spans)
            # Down the columns of an interval, runs of rows start and stop in turn.
            table, owners = range_table(rows[change[::2]], rows[change[1::2]], 0), owners[::2]
        firsts = np.searchsorted(owners, np.arange(len(bounds)))
        return Ranges(bounds, firsts, table, Numbering.COLUMNS, by_rows.offsets)
