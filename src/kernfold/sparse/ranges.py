"""A pair set as blocks of rows that share ranges of columns, as `schedule.walks.ranges` reads it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kernfold.formula.dtypes import INT64
from kernfold.runtime.steps import Itinerary, Stage
from kernfold.schedule.plan import BLOCK, Numbering, Outline, PairPlan, Walk
from kernfold.sparse.lanes import Lanes, lane_tables
from kernfold.sparse.tools import HOST, Tools, runs


def range_table(
    starts: np.ndarray, stops: np.ndarray, shifts: np.ndarray | int, crosses: np.ndarray | int = 0
) -> np.ndarray:
    return np.stack(np.broadcast_arrays(starts, stops, shifts, crosses), 1).astype(np.int64, copy=False)


def parts(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For things that have `counts` parts: the thing that each part is of, and its number within that."""
    return np.repeat(np.arange(len(counts)), counts), runs(np.zeros_like(counts), counts)


@dataclass(frozen=True)
class Ranges:
    """Block `b` has the rows from `bounds[b]` and the ranges from `firsts[b]`, each up to the next block's.

    Every row is in a block. A block's ranges ascend and are not empty.
    """

    bounds: np.ndarray
    firsts: np.ndarray
    ranges: np.ndarray
    numbering: Numbering
    offsets: Callable[[], np.ndarray]
    row_order: np.ndarray | None = None
    col_order: np.ndarray | None = None
    band: tuple[int, int] | None = None

    def _columns_before(self) -> np.ndarray:
        before: np.ndarray = HOST.totals_before(self.ranges[:, 1] - self.ranges[:, 0])
        return before

    def outline(self, numbered: bool) -> Outline:
        numbering = self.numbering if numbered else Numbering.UNUSED
        walk = Walk(False, numbering, self.row_order is not None, self.col_order is not None)
        heights, widths = np.diff(self.bounds), np.diff(self._columns_before()[self.firsts])
        return Outline(walk, heights, widths, (heights @ widths) / max(heights @ np.diff(self.firsts), 1))

    def row_counts(self) -> np.ndarray:
        heights, widths = self.outline(False)[1:3]
        return self._in_own_order(np.repeat(widths, heights))

    def _in_own_order(self, by_position: np.ndarray) -> np.ndarray:
        if self.row_order is None:
            return by_position
        by_row = np.empty_like(by_position)
        by_row[self.row_order] = by_position
        return by_row

    def indices(self) -> tuple[np.ndarray, np.ndarray]:
        block = self._in_own_order(parts(np.diff(self.bounds))[0])
        starts, stops = self.ranges[runs(self.firsts[block], np.diff(self.firsts)[block]), :2].T
        cols = runs(starts, stops - starts)
        rows = np.repeat(np.arange(len(block)), self.row_counts())
        return rows, cols if self.col_order is None else self.col_order[cols]

    def _pieces(self, span: int) -> tuple[np.ndarray, np.ndarray]:
        """Into how many each block's columns are cut, and the last four fields of the tasks for each."""
        before = self._columns_before()
        begins, ends = before[self.firsts[:-1]], before[self.firsts[1:]]
        widths = np.maximum(ends - begins, 1)
        lengths = -(-widths // (-(-widths // span) * BLOCK)) * BLOCK
        counts = -(-widths // lengths)
        block, number = parts(counts)
        low = begins[block] + number * lengths[block]
        high = np.minimum(low + lengths[block], ends[block])
        first, last = np.searchsorted(before, low, "right") - 1, np.searchsorted(before, high, "left") - 1
        to_position = np.append(self.ranges[:, 0], 0) - before
        fields = np.stack([first, last + 1, low + to_position[first], high + to_position[last]], 1)
        return counts, fields * (high > low)[:, None]

    def itinerary(self, plan: PairPlan, tools: Tools) -> Itinerary:
        per_task, (heights, widths) = plan.schedule.rows_per_task, self.outline(False)[1:3]
        counts, pieces = self._pieces(plan.span)
        block, number = parts(-(-heights // per_task))
        # The longest first, and so those that are cut, to keep the machine full to the end.
        order = np.argsort(-widths[block], kind="stable")
        block, number = block[order], number[order]
        first_row = self.bounds[block] + number * per_task
        last_row = np.minimum(first_row + per_task, self.bounds[block + 1])
        group, piece = parts(counts[block])
        first_piece = HOST.totals_before(counts)[block]
        tasks = np.column_stack([first_row[group], last_row[group], pieces[first_piece[group] + piece]])
        tables = {"ranges": self.ranges, "row_order": self.row_order, "col_order": self.col_order, "tasks": tasks}
        if plan.schedule.walk and plan.schedule.walk.numbering is not Numbering.UNUSED:
            tables["offsets"] = self.offsets()
        turns, longest, merges = int(widths[block].sum()), min(int(widths.max(initial=0)), plan.span), []
        cut = counts[block][counts[block] > 1]
        if len(cut):
            # The first task leaves the empty record.
            tables["tasks"] = tasks = np.concatenate([[[0, 1, 0, 0, 0, 0]], tasks])
            group, lane = parts((last_row - first_row)[: len(cut)])
            rows = first_row[group] + lane
            first_lanes = (HOST.totals_before(cut)[group] + 1) * per_task + lane
            lanes = Lanes(rows if self.row_order is None else self.row_order[rows], first_lanes, cut[group])
            tables |= lane_tables(HOST, [lanes.table(HOST, per_task)], per_task)
            merges = [Stage(-(-len(rows) // per_task), 0, int(cut.sum()), int(cut.max()), per_task)]
        stages = [Stage(len(tasks), int(cut.sum()) + len(merges), turns, longest), *merges]
        uploaded = {name: tools.upload(HOST.cast(each, INT64)) for name, each in tables.items() if each is not None}
        return Itinerary(uploaded, stages, self.band or (0, 0))
