"""The grid that a neighbour search lays over space. All of it is worked out where the points are, in float64."""

import sys
from typing import Final, NamedTuple

from kernfold.formula.dtypes import FLOAT64, INT64
from kernfold.sparse.tools import Checks, Table, Tools

# Points in more dimensions are binned along their widest axes.
MOST_AXES: Final = 3
# Bins are a little wider than the radius. That covers the rounding of a bin's number up to `_FARTHEST_BIN`.
_MARGIN: Final = 1 + 2.0**-10
_FARTHEST_BIN: Final = 2.0**40
_MOST_DIVISIONS: Final = 2.0**38
_MOST_IMAGES: Final = 2**24
_MOST_WRAPS: Final = 2**29
# Of a cell's height to the length of its vector.
_FLATTEST: Final = 1e-6


class Grid(NamedTuple):
    """Each array has a first axis for the cells, of which there is one, or one for each label, and then one for axes.

    A point lies in the bin `floor(scales * (duals @ (point - origin)))`.
    """

    duals: Table
    scales: Table
    reaches: Table  # how many bins away a neighbour can be
    origin: Table | float = 0.0
    vectors: Table | None = None  # those of axes that are not periodic are 0
    divisions: Table | None = None  # the bins of a periodic axis, else 0


def open_grid(tools: Tools, points: Table, radius: float) -> Grid:
    xp, width = tools.xp, points.shape[1]
    duals = xp.eye(width, dtype=xp.float64, device=tools.device)
    ones = duals[0, :MOST_AXES] * 0 + 1
    if width > MOST_AXES or radius < sys.float_info.min:
        extents = xp.amax(points, 0) - xp.amin(points, 0)
        duals = duals[xp.argsort(-extents, stable=True)[:MOST_AXES]]
    if radius < sys.float_info.min:
        scales = ones * _MOST_DIVISIONS / (extents.max() + 1e-100)
    else:
        scales = ones / (radius * _MARGIN)
    # The median of some points, which an outlier cannot drag away from the others.
    some = points[:: len(points) // 64 + 1]
    middle = xp.argsort(some, 0)[len(some) // 2]
    return Grid(duals[None], scales[None], tools.cast(ones, INT64)[None], some[middle, tools.arange(width)])


def _without(tools: Tools, projection: Table, vector: Table) -> Table:
    """The projection that also removes `vector`, which may be 0."""
    rest = (projection * vector[:, None]).sum(2)
    size = (rest * rest).sum(1)[:, None, None]
    return projection - rest[:, :, None] * rest[:, None] / tools.xp.where(size > 0, size, 1.0)


def _completed(tools: Tools, identity: Table, vectors: Table, periodic: Table) -> list[Table]:
    """The periodic vectors, with unit vectors at right angles to them in place of the others."""
    axes, projection, basis = range(vectors.shape[1]), identity, []
    for axis in axes:
        projection = _without(tools, projection, vectors[:, axis])
    for axis in axes:
        longest = projection[tools.arange(len(vectors)), (projection * projection).sum(2).argmax(1)]
        unit = tools.xp.where(periodic[:, axis, None], 0.0, longest / (longest * longest).sum(1)[:, None] ** 0.5)
        projection = _without(tools, projection, unit)
        basis.append(vectors[:, axis] + unit)
    return basis


def periodic_grid(tools: Tools, checks: Checks, cells: Table, periodic: Table, radius: float) -> Grid:
    xp, width = tools.xp, cells.shape[1]
    checks.require(xp.isfinite(cells), "The cell is not finite. Check its vectors.")
    vectors = xp.where(periodic[:, :, None], cells, 0.0)
    identity = xp.eye(width, dtype=xp.float64, device=tools.device)[None]
    basis, normals = _completed(tools, identity, vectors, periodic), []
    for axis, own in enumerate(basis):
        projection = identity
        for other in basis[:axis] + basis[axis + 1 :]:
            projection = _without(tools, projection, other)
        normals.append((projection * own[:, None]).sum(2))
    normal = xp.stack(normals, 1)
    heights = (normal * normal).sum(2) ** 0.5
    checks.require(
        heights > _FLATTEST * (vectors * vectors).sum(2) ** 0.5,
        "The cell is singular: the vectors of its periodic axes must be independent. Check that they are its rows.",
    )
    fitting = (heights / (radius * _MARGIN + 1e-300)).clip(max=_MOST_DIVISIONS)
    divisions = xp.where(periodic, xp.floor(fitting).clip(min=1), 0.0)
    reaches = xp.where(periodic & (fitting < 1), xp.floor(1 / fitting) + 1, 1.0)
    checks.require(
        (2 * reaches + 1).prod(1) <= _MOST_IMAGES,
        f"The radius {radius} reaches over {_MOST_IMAGES:,} images of the cell. Check that both are in the same units.",
    )
    scales, duals = xp.where(periodic, divisions, fitting), normal / (heights * heights)[:, :, None]
    return Grid(
        duals, scales, tools.cast(reaches, INT64), 0.0, tools.cast(vectors, FLOAT64), tools.cast(divisions, INT64)
    )


class Binned(NamedTuple):
    """Points moved into the cell by `wraps` of its vectors, and their bins."""

    points: Table
    bins: Table
    wraps: Table | None = None


def binned(tools: Tools, checks: Checks, grid: Grid, points: Table, labels: Table | None) -> Binned:
    xp = tools.xp

    def own(table: Table) -> Table:
        return table if len(table) == 1 else tools.take(table, labels)

    def times(matrices: Table, vectors: Table) -> Table:
        return vectors @ matrices[0].T if len(matrices) == 1 else xp.einsum("nab,nb->na", own(matrices), vectors)

    if grid.vectors is None:
        bins = xp.floor(times(grid.duals, points - grid.origin) * grid.scales)
        return Binned(points, tools.cast(bins.clip(-_FARTHEST_BIN, _FARTHEST_BIN), INT64))
    divisions = own(grid.divisions)
    wraps = xp.where(divisions > 0, xp.floor(times(grid.duals, points)), 0.0)
    checks.require(abs(wraps) <= _MOST_WRAPS, f"A point is over {_MOST_WRAPS:,} cells from the origin. Wrap it first.")
    points = points - times(grid.vectors.swapaxes(1, 2), wraps)
    bins = tools.cast(xp.floor(times(grid.duals, points) * own(grid.scales)).clip(-_FARTHEST_BIN, _FARTHEST_BIN), INT64)
    bins = xp.where(divisions > 0, xp.minimum(bins.clip(min=0), divisions - 1), bins)
    return Binned(points, bins, tools.cast(wraps, INT64))
