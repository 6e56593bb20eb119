"""The pairs that are within a radius of each other, found with a cell list."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from kernfold.formula.dtypes import FLOAT64, INT32, INT64, index_dtype
from kernfold.runtime.routines import run_routine
from kernfold.schedule.neighbours import BRICK, ROUND, Search, Words, bucket_of
from kernfold.sparse.grid import Grid, binned, open_grid, periodic_grid
from kernfold.sparse.lists import Lists
from kernfold.sparse.source import ListSource, Needs, Size
from kernfold.sparse.tools import Checks, Table, Tools


class Cloud(NamedTuple):
    points: Table
    labels: Table | None


class Lattice(NamedTuple):
    """One cell, or one for each label, and which of its axes are periodic."""

    cells: Table
    periodic: Table


class _Sorted(NamedTuple):
    """A cloud in the order of its buckets. `wraps` stay in the cloud's own."""

    points: Table
    bins: Table
    labels: Table | None
    wraps: Table | None
    order: Table
    starts: Table


def _squared_limit(radius: float) -> float:
    """The largest number whose rounded root is within the radius."""
    limit = radius * radius
    while math.sqrt(limit) > radius:
        limit = math.nextafter(limit, 0)
    while limit < math.inf and math.sqrt(larger := math.nextafter(limit, math.inf)) <= radius:
        limit = larger
    return limit


def _checked(tools: Tools, checks: Checks, cloud: Cloud, name: str, lattice: Lattice | None) -> Cloud:
    points, labels = tools.cast(cloud.points, FLOAT64), cloud.labels
    checks.require(
        tools.xp.isfinite(points), f"Some coordinates of {name} are NaN or infinite. Leave those points out."
    )
    if labels is not None:
        labels = tools.cast(labels, INT64)
        if lattice and (cells := len(lattice.cells)) > 1:
            refusal = f"There are {cells} cells, so the labels of {name} must be from 0 to {cells - 1}."
            checks.require((labels >= 0) & (labels < cells), refusal)
            labels = labels.clip(0, cells - 1)
    return Cloud(points, labels)


def _sorted(tools: Tools, checks: Checks, grid: Grid, cloud: Cloud, buckets: int) -> _Sorted:
    points, bins, wraps = binned(tools, checks, grid, *cloud)
    labels = tools.full(1, 0) if cloud.labels is None else cloud.labels
    order, starts = tools.grouped(bucket_of(labels, list(bins.T), buckets - 1), buckets)
    points, bins, labels = (None if each is None else tools.take(each, order) for each in (points, bins, cloud.labels))
    return _Sorted(points, bins, labels, wraps, tools.cast(order, INT64), starts)


def _padded(tools: Tools, table: Table | None) -> Table | None:
    """Flat, with room for a round of the search that starts at the last entry."""
    if table is None:
        return None
    flat = table.reshape(-1)
    return tools.xp.concatenate([flat, tools.xp.broadcast_to(flat[:1], (ROUND,))])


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
        self.images: Table | None = None
        if lattice:
            self._positions = (rows.points, cols.points)
        with tools.working():
            checks = Checks(tools)
            rows = _checked(tools, checks, rows, "x", lattice)
            cols = rows if self._is_symmetric else _checked(tools, checks, cols, "y", lattice)
            grid = lattice and periodic_grid(
                tools, checks, tools.cast(lattice.cells, FLOAT64), lattice.periodic, radius
            )
            self.row_labels = tools.cast(rows.labels, INT64, True) if lattice and len(lattice.cells) > 1 else None
            if all(self.shape):
                self._search(checks, grid or open_grid(tools, cols.points, radius), rows, cols, radius, self_pairs)
                return
            checks.read(tools.full(1, 0)[0])
            self._lists, self._col_order = Lists(tools, tools.full(self.shape[0] + 1, 0), tools.full(0, 0), 0), None
            self.images = grid and tools.empty((0, rows.points.shape[1]), INT32)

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

    def _search(self, checks: Checks, grid: Grid, rows: Cloud, cols: Cloud, radius: float, self_pairs: bool) -> None:
        tools, (count, width), axes = self.tools, rows.points.shape, grid.scales.shape[1]
        buckets = max(1 << len(cols.points).bit_length(), BRICK**axes)
        y = _sorted(tools, checks, grid, cols, buckets)
        x = y if rows is cols else _sorted(tools, checks, grid, rows, buckets)
        is_periodic = grid.vectors is not None
        search = Search(width, axes, is_periodic, x.labels is not None, len(grid.scales) > 1, self_pairs)
        # A GPU has yet to report bad input, on which the search might never end. Then it visits no bin.
        reaches = tools.cast(tools.xp.where(checks.all_hold(), grid.reaches, -1), INT64)
        columns = [_padded(tools, each) for each in (y.points.T, y.labels, y.order)]
        known = [*x[:5], *columns, y.wraps, y.starts, reaches, grid.vectors, grid.divisions]

        # A power of two that keeps the squares in range.
        unit = 2.0 ** min(max(-math.frexp(radius or 5e-324)[1], -1000), 1000)

        def run(search: Search, *written: Table) -> None:
            tables = [*known, *written]
            addresses = (0 if table is None else tools.address(table) for table in tables)
            words = Words(unit, _squared_limit(radius * unit), buckets - 1, len(y.order), *addresses)
            run_routine(search, count, 10 * min(len(y.order), 20_000), words, tables, tools.gpu, tools.stream())

        counts = tools.empty((count,), INT64)
        run(search, counts)
        offsets = tools.totals_before(counts)
        divisions = counts[0] * 0 if grid.divisions is None else grid.divisions.max()
        total, longest, most_divisions = checks.read(offsets[-1], counts.max(), divisions)
        # Only a periodic axis has divisions.
        self.repeats = most_divisions > 0
        dtype = index_dtype(max(total, count, len(y.order)))
        columns = tools.empty((total,), dtype)
        self.images = tools.empty((total, width), INT32) if is_periodic else None
        run(search._replace(written_dtype=dtype), offsets, columns, self.images)
        self._lists, self._col_order = Lists(tools, offsets, columns, longest, None, x.order), y.order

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
