"""The pairs that are within a radius of each other."""

from collections.abc import Sequence
from typing import Any

from kernfold.formula.dtypes import INT64, index_dtype
from kernfold.sparse.cell_list import CellList, Cloud, Lattice
from kernfold.sparse.lists import Lists
from kernfold.sparse.source import ListSource, Needs, Size
from kernfold.sparse.tools import Table, Tools


class Within(ListSource):
    """Its pairs are in the order of their rows. `images` counts the cell's vectors to add to the column of each."""

    name = "within"
    # The user's own arrays, if the set is periodic.
    _positions: Sequence[Table] = ()

    def __init__(
        self, tools: Tools, rows: Cloud, cols: Cloud, radius: float, lattice: Lattice | None, self_pairs: bool
    ) -> None:
        super().__init__()
        self.tools, self.shape = tools, (len(rows.points), len(cols.points))
        self._is_symmetric = rows is cols
        if lattice:
            self._positions = (rows.points, cols.points)
        with tools.working():
            found = CellList(tools, rows, cols, radius, lattice, self_pairs)
            columns, self.images = found.written(index_dtype(max(found.count, *self.shape)))
            self.row_labels = tools.cast(rows.labels, INT64, True) if lattice and lattice.length > 1 else None
            offsets = found.offsets[: self.shape[0] + 1]
        self.repeats, self._col_order = found.is_periodic, found.col_order
        self._lists = Lists(tools, offsets, columns, found.longest, None, found.row_order)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_positions": ()}

    def has_coordinate_at(self, address: int) -> bool:
        for points in self._positions:
            between, within = self.tools.strides(points)
            for axis in range(points.shape[1]):
                row, rest = divmod(address - self.tools.address(points) - axis * within, between or 2**64)
                if not rest and 0 <= row < len(points):
                    return True
        return False

    def count(self, size: Size) -> int:
        return len(self._lists.columns)

    def indices(self, size: Size) -> tuple[Table, Table]:
        rows = self.tools.arange(size[0], index_dtype(size[0]))
        return self.tools.repeated(rows, self.row_counts(size, False), self.count(size)), self._lists.columns

    def _structure(self, size: Size, needs: Needs) -> Lists:
        if not needs.ascending and (not needs.turned or (self._is_symmetric and not needs.numbered)):
            return self._lists
        longest = self.count(size) if needs.turned and not self._is_symmetric else self._lists.longest
        order = self._col_order if needs.turned else self._lists.row_order
        return self._listed(size, needs, longest)._replace(row_order=order)
