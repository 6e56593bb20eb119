"""Pairs that are listed one by one."""

from kernfold.formula.dtypes import INT64, index_dtype
from kernfold.sparse.lists import Lists
from kernfold.sparse.source import ListSource, Needs, Size
from kernfold.sparse.tools import Table, Tools


class Edges(ListSource):
    """It owns `rows` and `cols`, which are in range. `longest` bounds the pairs of one row, and of one column."""

    name = "edges"
    repeats = True

    def __init__(self, tools: Tools, rows: Table, cols: Table, shape: Size | None, longest: Size) -> None:
        super().__init__()
        self.tools, self.shape, self._pairs, self._longest = tools, shape, (rows, cols), longest

    def count(self, size: Size) -> int:
        return len(self._pairs[0])

    def indices(self, size: Size) -> tuple[Table, Table]:
        return self._pairs

    def _structure(self, size: Size, needs: Needs) -> Lists:
        return self._listed(size, needs, self._longest[needs.turned])


def checked_edges(tools: Tools, rows: Table, cols: Table, shape: Size | None) -> Edges:
    """From a user's indices, which are copied."""
    with tools.working():
        rows, cols = tools.cast(rows, INT64), tools.cast(cols, INT64)
        measures = (measure for each in (rows, cols) for measure in (each.min(), each.max(), tools.most_repeats(each)))
        found = tools.read(*measures) if len(rows) else [0, -1, 0] * 2
        (lowest, highest, longest), sides = (found[at::3] for at in range(3)), ("row", "column")
        for side, low, high, length in zip(sides, lowest, highest, shape or (None, None), strict=True):
            if low < 0 or (length is not None and high >= length):
                allowed = "0 or more" if length is None else f"below {length} and not negative"
                raise ValueError(f"An edge has the {side} index {low if low < 0 else high}. Each must be {allowed}.")
        least = highest[0] + 1, highest[1] + 1
        rows, cols = (tools.cast(each, index_dtype(max(least)), copy=True) for each in (rows, cols))
    edges = Edges(tools, rows, cols, shape, (longest[0], longest[1]))
    edges.least_shape = least
    return edges
