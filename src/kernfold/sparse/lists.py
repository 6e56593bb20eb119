"""A pair set as a list of columns for each row."""

from typing import NamedTuple

from kernfold.formula.dtypes import index_dtype
from kernfold.runtime.steps import Itinerary
from kernfold.schedule.plan import Numbering, Outline, PairPlan, Walk
from kernfold.sparse.lanes import Lanes, dealt
from kernfold.sparse.tools import Table, Tools


class Lists(NamedTuple):
    """Row `i` has the entries from `offsets[i]` to `offsets[i + 1]`, and none has more than `longest`."""

    tools: Tools
    offsets: Table
    columns: Table
    longest: int
    # The place of each entry in the set, unless that is its own.
    numbers: Table | None = None
    # An order of the rows in which neighbours have similar columns.
    row_order: Table | None = None

    def moved(self, tools: Tools) -> "Lists":
        offsets, columns, numbers, row_order = (
            None if each is None else tools.taken(each, self.tools)
            for each in (self.offsets, self.columns, self.numbers, self.row_order)
        )
        return Lists(tools, offsets, columns, self.longest, numbers, row_order)

    def outline(self, numbered: bool) -> Outline:
        numbering = Numbering.ENTRIES if self.numbers is None else Numbering.TABLE
        return Outline(Walk(True, numbering if numbered else Numbering.UNUSED), entries=len(self.columns))

    def itinerary(self, plan: PairPlan, tools: Tools) -> Itinerary:
        schedule, total = plan.schedule, len(self.columns)
        rows = tools.arange(len(self.offsets) - 1) if self.row_order is None else self.row_order
        starts = tools.take(self.offsets, rows)
        lanes = Lanes(rows, starts, tools.take(self.offsets, rows + 1) - starts)
        tables, stages = dealt(tools, lanes, total, self.longest, plan.span, schedule.rows_per_task)
        for name, table in (("columns", self.columns), ("numbers", self.numbers)):
            if table is not None:
                # Lanes without a pair read the first entry.
                tables[name] = tools.cast(table if total else tools.full(1, 0), schedule.index_dtype)
        return Itinerary(tables, stages)


def listed(tools: Tools, rows: Table, cols: Table, shape: tuple[int, int], longest: int, ascending: bool) -> Lists:
    """The pairs `(rows[n], cols[n])`. Each list keeps their order, or is `ascending`."""
    by_column = tools.order(cols, shape[1]) if ascending else None
    order, offsets = tools.grouped(rows if by_column is None else tools.take(rows, by_column), shape[0])
    numbers = order if by_column is None else tools.take(by_column, order)
    dtype = index_dtype(max(*shape, len(rows)))
    longest = tools.at_most((offsets[1:] - offsets[:-1]).max(), longest) if shape[0] else 0
    return Lists(tools, offsets, tools.cast(tools.take(cols, numbers), dtype), longest, tools.cast(numbers, dtype))
