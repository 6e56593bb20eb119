"""Lists dealt out to lanes, as `schedule.walks.lists` reads them.

A long list is cut into pieces, which lie side by side. The next stage lists those pieces, and may be cut in turn.
"""

from typing import Final, NamedTuple

from kernfold.runtime.steps import Stage
from kernfold.sparse.tools import Table, Tools

# The most records that a lane merges.
_FAN_IN: Final = 32
# A task takes as long as its longest list, so lists are sorted by length: only among so many, which keeps rows that
# read the same columns together.
_SORTED_TOGETHER: Final = 2048


class Lanes(NamedTuple):
    rows: Table  # -1 where a lane is idle
    starts: Table
    counts: Table

    def table(self, tools: Tools, per_task: int) -> Table:
        spare = -len(self.rows) % per_task
        padded = (
            tools.xp.concatenate([each, tools.full(spare, fill)]) for each, fill in zip(self, (-1, 0, 0), strict=True)
        )
        return tools.xp.stack(list(padded), 1)


def _owners(tools: Tools, ends: Table, slots: Table) -> tuple[Table, Table]:
    """Whose each slot is, if owners have the slots up to their `ends`, and whether it is anyone's."""
    return tools.xp.searchsorted(ends, slots, side="right").clip(max=len(ends) - 1), (slots >= 0) & (slots < ends[-1])


def _cut(tools: Tools, lanes: Lanes, limit: int, total: int, per_task: int, first_lane: int) -> tuple[Lanes, Lanes]:
    """The pieces of the lists longer than `limit`, after one empty lane, and the lists of those pieces."""
    where, (rows, starts, counts) = tools.xp.where, lanes
    is_long = counts > limit
    pieces = where(is_long, (counts + (limit - 1)) // limit, 0)
    ends = pieces.cumsum(0)
    first_piece = ends - pieces
    most_long = min(total // limit, len(rows))
    room = 1 + tools.at_most(ends[-1], total // limit + most_long)
    slots = tools.arange(room + -room % per_task) - 1
    owner, is_used = _owners(tools, ends, slots)
    before = (slots - first_piece[owner]) * limit
    cut = Lanes(rows[owner], starts[owner] + before, where(is_used, (counts[owner] - before).clip(max=limit), 0))
    long_ends = is_long.cumsum(0)
    owner, is_used = _owners(tools, long_ends, tools.arange(tools.at_most(long_ends[-1], most_long)))
    return cut, Lanes(where(is_used, rows[owner], -1), first_piece[owner] + (first_lane + 1), is_used * pieces[owner])


def _by_length(tools: Tools, lanes: Lanes, longest: int) -> Lanes:
    count = len(lanes.rows)
    keys = tools.arange(count) // _SORTED_TOGETHER * (longest + 1) + (longest - lanes.counts)
    order = tools.order(keys, (count // _SORTED_TOGETHER + 1) * (longest + 1))
    return Lanes(*(tools.take(each, order) for each in lanes))


def lane_tables(tools: Tools, tables: list[Table], per_task: int) -> dict[str, Table]:
    lanes = tools.xp.concatenate(tables)
    return {"lanes": lanes, "turns": tools.xp.amax(lanes[:, 2].reshape(-1, per_task), 1)}


def dealt(
    tools: Tools, lanes: Lanes, total: int, longest: int, limit: int, per_task: int
) -> tuple[dict[str, Table], list[Stage]]:
    """`total` and `longest` bound the entries of all lists and of one. No lane gets more than `limit`."""
    tables: list[Table] = []
    stages: list[Stage] = []
    while True:
        whole, saving = lanes, 0
        if longest > limit:
            first_lane = per_task * sum(stage.saving for stage in stages)
            is_whole = lanes.counts <= limit
            whole = Lanes(tools.xp.where(is_whole, lanes.rows, -1), lanes.starts, is_whole * lanes.counts)
            pieces, lanes = _cut(tools, lanes, limit, total, per_task, first_lane)
            tables.append(pieces.table(tools, per_task))
            saving = len(pieces.rows) // per_task
        tables.append(_by_length(tools, whole, min(longest, limit)).table(tools, per_task))
        stages.append(Stage(saving + len(tables[-1]) // per_task, saving, total // per_task, min(longest, limit)))
        if not saving:
            return lane_tables(tools, tables, per_task), stages
        total, longest, limit = saving * per_task, -(-longest // limit), _FAN_IN
