"""Pairs that are listed one by one."""

from collections.abc import Sequence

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


def checked_indices(
    tools: Tools, indices: Sequence[Table], lengths: Sequence[int | None], owner: str
) -> tuple[list[Table], list[int], list[int]]:
    """Copies of a user's indices, the least length that each needs, and a bound on how often each has one value."""
    with tools.working():
        indices = [tools.cast(each, INT64) for each in indices]
        measures = (measure for each in indices for measure in (each.min(), each.max(), tools.most_repeats(each)))
        found = tools.read(*measures) if len(indices[0]) else [0, -1, 0] * len(indices)
        lowest, highest, longest = (found[at::3] for at in range(3))
        for side, low, high, length in zip(("row", "column", "data"), lowest, highest, lengths, strict=False):
            if low < 0 or (length is not None and high >= length):
                allowed = "0 or more" if length is None else f"below {length} and not negative"
                raise ValueError(f"{owner} has the {side} index {low if low < 0 else high}. Each must be {allowed}.")
        least = [high + 1 for high in highest]
        return [tools.cast(each, index_dtype(max(least)), copy=True) for each in indices], least, longest


def checked_edges(tools: Tools, rows: Table, cols: Table, shape: Size | None) -> Edges:
    (rows, cols), least, longest = checked_indices(tools, (rows, cols), shape or (None, None), "An edge")
    edges = Edges(tools, rows, cols, shape, (longest[0], longest[1]))
    edges.least_shape = least[0], least[1]
    return edges
