"""The pairs whose labels are equal."""

from functools import partial
from typing import NamedTuple

import numpy as np

from kernfold.schedule.plan import Numbering
from kernfold.sparse.ranges import Ranges, range_table
from kernfold.sparse.source import RangeSource, Size
from kernfold.sparse.tools import HOST


class _Side(NamedTuple):
    """The points of each of the ascending `labels` lie between two `bounds` of `order`, which is None if sorted."""

    labels: np.ndarray
    bounds: np.ndarray
    order: np.ndarray | None

    @staticmethod
    def of(labels: np.ndarray) -> "_Side":
        order = None
        if (labels[1:] < labels[:-1]).any():
            low, high = int(labels.min()), int(labels.max())
            order = HOST.order(labels - low if high - low < 2**62 else labels, high - low + 1)
            labels = labels[order]
        starts = np.flatnonzero(np.concatenate([np.ones_like(labels[:1], bool), labels[1:] != labels[:-1]]))
        return _Side(labels[starts], np.append(starts, len(labels)), order)


def _offsets(rows: _Side, cols: _Side) -> np.ndarray:
    counts = _ranges(rows, cols, turned=False).row_counts()
    before: np.ndarray = HOST.totals_before(counts)
    return before if rows.order is None else before[rows.order]


def _ranges(rows: _Side, cols: _Side, turned: bool) -> Ranges:
    _, own, other = np.intersect1d(rows.labels, cols.labels, assume_unique=True, return_indices=True)
    starts = cols.bounds[other]
    table = range_table(starts, cols.bounds[other + 1], -(rows.bounds[own] if turned else starts))
    firsts = np.searchsorted(own, np.arange(len(rows.bounds)))
    numbering, sides = (Numbering.COLUMNS, (cols, rows)) if turned else (Numbering.ROWS, (rows, cols))
    return Ranges(rows.bounds, firsts, table, numbering, partial(_offsets, *sides), rows.order, cols.order)


class Segments(RangeSource):
    name = "segments"

    def __init__(self, row_labels: np.ndarray, col_labels: np.ndarray) -> None:
        super().__init__()
        self.shape = len(row_labels), len(col_labels)
        self._rows = _Side.of(row_labels)
        self._cols = self._rows if col_labels is row_labels else _Side.of(col_labels)

    def labelled_sides(self) -> tuple[_Side, _Side]:
        return self._rows, self._cols

    def _new_ranges(self, size: Size, turned: bool, numbered: bool) -> Ranges:
        return _ranges(self._cols, self._rows, True) if turned else _ranges(self._rows, self._cols, False)
