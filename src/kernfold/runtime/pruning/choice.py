"""Whether a launch can prune, and whether it is large enough to try."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Final

from kernfold.formula.dtypes import INT32, LARGEST
from kernfold.runtime.pruning.groups import Groups
from kernfold.runtime.pruning.pruner import Pruner
from kernfold.schedule.body import body_of
from kernfold.schedule.prunable import prunable, slots_under

if TYPE_CHECKING:
    from kernfold.runtime.launch import Launch

# Columns are listed for each batch, which may take so many times the points that the call has in and out.
_MOST_GROWTH: Final = 4


def pruner_for(launch: Launch) -> Pruner | str:
    """Or the reason why there is none."""
    problem, extent = launch.problem, launch.extent
    if launch.itinerary and not launch.partition:
        return "a pair set is visited whole, unless it has segments of some size"
    if obstacle := prunable(problem).obstacle:
        return obstacle
    if not (extent.rows * extent.cols * math.prod(extent.batch) and (extent.pairs or not launch.itinerary)):
        return "there are no pairs"
    col_batches = max(
        (math.prod(extent.operand_batches[slot]) for slot in slots_under(body_of(problem).columns.values)), default=1
    )
    groups = Groups(extent, col_batches == 1, launch.partition, launch.itinerary.tables if launch.itinerary else {})
    rows, cols = groups.totals
    if rows + cols > LARGEST[INT32] // 2:
        return "there are over 2 ** 30 points"
    if cols > _MOST_GROWTH * (rows + col_batches * extent.cols):
        return "sorting the columns for each batch would take too much memory"
    return Pruner(launch, groups, launch.cost)
