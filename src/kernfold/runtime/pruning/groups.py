"""The groups of points within which a call has all pairs: its batches, and the segments of each."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from kernfold.problem.problem import Extent
from kernfold.runtime.steps import Partition
from kernfold.schedule.plan.pruning import PROBE_TASKS


class Groups:
    """`listed` holds the tables that list the points by segment, where they are not in that order."""

    def __init__(
        self, extent: Extent, shares_cols: bool, partition: Partition | None, listed: Mapping[str, Any]
    ) -> None:
        self.rows, self.cols, self.batches = extent.rows, extent.cols, math.prod(extent.batch)
        self.col_batches = 1 if shares_cols else self.batches
        self.totals = self.rows * self.batches, self.cols * self.col_batches
        self._partition = partition
        self._listed = {name: listed[name] for name in ("row_order", "col_order") if name in listed}
        self._bounds = partition.bounds() if partition else np.array([[0, 0], [self.rows, self.cols]])
        self._heights, self._widths = np.diff(self._bounds, axis=0).T
        self.segments, self.most_cols = len(self._heights), int(self._widths.max())
        self.flags: dict[str, Any] = {
            "segmented": partition is not None,
            "sorted_rows": "row_order" in listed,
            "sorted_cols": "col_order" in listed,
        }
        # What must be equal for the order of one side to serve another.
        marks = [id(side) for side in partition.sides] if partition else [None, None]
        self.sides: list[Hashable] = [
            *zip((self.rows, self.cols), (self.batches, self.col_batches), marks, strict=True)
        ]

    def tables(self, rows_per_task: int) -> tuple[dict[str, Any], int]:
        """With the tasks of one batch."""
        first_tasks = np.append(0, (-(-self._heights // rows_per_task)).cumsum())
        if self._partition is None:
            return {}, int(first_tasks[-1])
        # The probe's tasks take segments by their numbers of pairs.
        pairs = (self._heights * self._widths.astype(float)).cumsum()
        probed = np.searchsorted(pairs, (np.arange(PROBE_TASKS) + 0.5) / PROBE_TASKS * pairs[-1])
        own = {"segments": np.column_stack([self._bounds, first_tasks]), "probed": probed}
        return self._listed | {name: self._partition.upload(table) for name, table in own.items()}, int(first_tasks[-1])

    def tiles(self, rows_per_task: int, leaf: int) -> int:
        """The leaves that all tasks together would visit, if they skipped none."""
        starts = self._bounds[:-1, 1] + self.cols * (np.arange(self.batches) % self.col_batches)[:, None]
        leaves = ((starts + self._widths - 1) // leaf - starts // leaf + 1) * (self._widths > 0)
        return int((leaves * -(-self._heights // rows_per_task)).sum())
