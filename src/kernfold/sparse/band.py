"""The pairs between two diagonals."""

from functools import lru_cache, partial
from typing import Final, NamedTuple

import numpy as np

from kernfold.runtime.steps import Itinerary
from kernfold.schedule.plan import Numbering, Outline, PairPlan, Walk
from kernfold.sparse.ranges import Ranges, range_table
from kernfold.sparse.source import RangeSource, Size
from kernfold.sparse.tools import HOST, Tools, runs

# Of rows and columns together. Bands are often built anew for each call, so small ones share their tables.
_LARGEST_SHARED: Final = 1 << 16


class _Diagonals(NamedTuple):
    """A band within an array. Its ranges depend on how many rows share them."""

    lowest: int
    highest: int
    rows: int
    cols: int
    turned: bool

    def transposed(self) -> "_Diagonals":
        return _Diagonals(-self.highest, -self.lowest, self.cols, self.rows, not self.turned)

    def _first_columns(self) -> np.ndarray:
        return (np.arange(self.rows) + self.lowest).clip(0, self.cols)

    def row_counts(self) -> np.ndarray:
        counts: np.ndarray = (np.arange(self.rows) + (self.highest + 1)).clip(0, self.cols) - self._first_columns()
        return counts

    def indices(self) -> tuple[np.ndarray, np.ndarray]:
        counts = self.row_counts()
        return np.repeat(np.arange(self.rows), counts), runs(self._first_columns(), counts)

    def _offsets(self) -> np.ndarray:
        offsets: np.ndarray = HOST.totals_before(self.row_counts())[:-1] - self._first_columns()
        return offsets

    @property
    def _numbering(self) -> Numbering:
        return Numbering.COLUMNS if self.turned else Numbering.ROWS

    def outline(self, numbered: bool) -> Outline:
        counts = self.row_counts()
        height = np.count_nonzero(counts)
        walk = Walk(False, self._numbering if numbered else Numbering.UNUSED, banded=True)
        width = int(counts.sum() // max(height, 1))
        return Outline(walk, np.array([height]), np.array([width]), width)

    def itinerary(self, plan: PairPlan, tools: Tools) -> Itinerary:
        per_task, (lowest, highest, rows, cols, turned) = plan.schedule.rows_per_task, self
        # Rows without pairs get blocks of their own.
        first, last = np.clip([-highest, cols - lowest], 0, rows)
        bounds = np.unique(np.concatenate([np.arange(first, last, per_task), [0, last, rows]]))
        top, bottom = bounds[:-1], bounds[1:]
        ends = np.stack([top + lowest, bottom - 1 + lowest, top + highest + 1, bottom + highest], 1).clip(0, cols)
        is_narrow = ends[:, 2] - ends[:, 1] < per_task
        ends[is_narrow, 1:3] = ends[is_narrow, 3:]
        block, part = np.nonzero(np.diff(ends))
        table = range_table(ends[block, part], ends[block, part + 1], 0, part != 1)
        offsets = partial(_Diagonals._offsets, self.transposed() if turned else self)
        firsts = np.searchsorted(block, np.arange(len(bounds)))
        return Ranges(bounds, firsts, table, self._numbering, offsets, band=(lowest, highest)).itinerary(plan, tools)


class Band(RangeSource):
    name = "band"

    def __init__(self, lowest: int | None, highest: int | None, shape: Size | None) -> None:
        super().__init__()
        self._ends, self.shape = (lowest, highest), shape

    @property
    def ends(self) -> tuple[int | None, int | None]:
        return self._ends

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Band) and (self.ends, self.shape) == (other.ends, other.shape)

    def __hash__(self) -> int:
        return hash(self.ends)

    def holder(self, size: Size) -> "Band":
        return _shared(*self.ends, size) if sum(size) <= _LARGEST_SHARED else self

    def count(self, size: Size) -> int:
        return int(self.row_counts(size, False).sum())

    def _new_ranges(self, size: Size, turned: bool, numbered: bool) -> _Diagonals:
        rows, cols = size
        lowest, highest = (
            far if end is None else min(max(end, -rows), cols)
            for end, far in zip(self.ends, (-rows, cols), strict=True)
        )
        diagonals = _Diagonals(lowest, highest, rows, cols, False)
        return diagonals.transposed() if turned else diagonals


_shared = lru_cache(maxsize=16)(Band)
