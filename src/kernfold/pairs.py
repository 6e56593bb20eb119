"""Pair sets: `K.on(pairs)` restricts a lazy array to one, and work then follows the pairs that are kept."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernfold.formula.dtypes import BOOL
from kernfold.frameworks.dynamo import never_traced
from kernfold.frameworks.numpy import NUMPY
from kernfold.frameworks.place import Place
from kernfold.frameworks.sparse_matrices import stored_entries
from kernfold.lazy import shapes, terms
from kernfold.lazy.array import Array
from kernfold.lazy.deferred_pairs import deferrable
from kernfold.lazy.layout import whole_number
from kernfold.lazy.neighbourhoods import Neighbourhoods
from kernfold.lazy.pair_arguments import (
    Given,
    cell_beside,
    check_not_traced,
    checked_lattice,
    checked_points,
    checked_radius,
    first_place,
    integers,
    on_host,
    reals,
)
from kernfold.lazy.pair_set import PairSet, as_size
from kernfold.lazy.traced.entries import recordable
from kernfold.sparse.band import Band
from kernfold.sparse.blocks import Blocks
from kernfold.sparse.cell_list import Cloud
from kernfold.sparse.deferred import Deferred, Recipe, Traits
from kernfold.sparse.edges import checked_edges
from kernfold.sparse.neighbourhoods import tabulated
from kernfold.sparse.segments import Segments
from kernfold.sparse.source import Pairs
from kernfold.sparse.tokens import source_of
from kernfold.sparse.tools import Table
from kernfold.sparse.triples import ListedTriples
from kernfold.sparse.within import Within

__all__ = [
    "Neighbourhoods",
    "PairSet",
    "band",
    "blocks",
    "edges",
    "from_edge_index",
    "from_sparse",
    "neighbourhoods",
    "segments",
    "triples",
    "within",
]


def _length(array: Any, axis: int = 0) -> int:
    """Of an argument that is yet to be checked."""
    return (*terms.plain_shape(np.asarray(array) if isinstance(array, range) else array), 0, 0)[axis]


def _lengths(rows: Any, cols: Any) -> tuple[int, int]:
    return _length(rows), _length(rows if cols is None else cols)


@recordable("pairs.segments")
@deferrable(lambda batch_x, batch_y: Traits("segments", _lengths(batch_x, batch_y), False, True))
def segments(batch_x: Array, batch_y: Array | None = None) -> PairSet:
    """The pairs with `batch_x[i] == batch_y[j]`: clouds of different sizes, labelled as in PyTorch Geometric.

    Labels are any integers, in any order. `batch_y` defaults to `batch_x`.
    """
    given = [integers(batch_x, "batch_x", booleans=True)]
    if batch_y is not None and batch_y is not batch_x:
        given.append(integers(batch_y, "batch_y", booleans=True))
    labels = on_host(*given)
    return PairSet(Pairs(Segments(labels[0], labels[-1])), first_place(*given))


def _check_ranges(ranges: np.ndarray, name: str, length: int | None) -> None:
    is_bad = (ranges[:, 0] < 0) | (ranges[:, 0] > ranges[:, 1]) | (length is not None and ranges[:, 1] > length)
    if is_bad.any():
        bound = "" if length is None else f" <= {length}"
        raise ValueError(f"{name} has the range {ranges[is_bad][0].tolist()}. Each needs 0 <= start <= stop{bound}.")


def _check_apart(ranges: np.ndarray) -> None:
    ranges = ranges[ranges[:, 0] < ranges[:, 1]]
    ranges = ranges[np.argsort(ranges[:, 0])]
    for at in np.flatnonzero(ranges[1:, 0] < ranges[:-1, 1])[:1]:
        raise ValueError(
            f"The row ranges {ranges[at].tolist()} and {ranges[at + 1].tolist()} overlap. A row may be in one at most."
        )


def _kept_blocks(keep: Any, counts: tuple[int, int]) -> list[Given]:
    """A mask, or the indices of blocks, perhaps followed by whether each is kept."""
    if entries := stored_entries(keep):
        if entries.shape != counts:
            raise ValueError(f"keep must have the shape {counts}, one entry for each block, not {entries.shape}.")
        return [integers(each, "keep", booleans=True) for each in (entries.rows, entries.cols, entries.values != 0)]
    if isinstance(keep, tuple) and len(keep) == 2 and Given.of(keep[0]).dtype != BOOL:
        rows = integers(keep[0], "keep[0]")
        return [rows, integers(keep[1], "keep[1]", rows.shape)]
    return [integers(keep, "keep", counts, booleans=True)]


@recordable("pairs.blocks")
@deferrable(lambda shape, **_: Traits("blocks", shape, True, True))
def blocks(row_ranges: Array, col_ranges: Array, keep: Any, *, shape: Any = None) -> PairSet:
    """The pairs in chosen blocks. Block (a, b) has the rows of `row_ranges[a]` and the columns of `col_ranges[b]`.

    A range is [start, stop). Row ranges must not overlap; where column ranges do, a pair counts once for each block.
    `keep` is a dense or sparse boolean matrix with an entry for each block, or a tuple (a, b) of index arrays.
    The ranges have the shape (blocks, 2), and `shape` is as for `edges`.
    """
    size = None if shape is None else as_size(shape)
    given = [integers(row_ranges, "row_ranges", (None, 2)), integers(col_ranges, "col_ranges", (None, 2))]
    given += _kept_blocks(keep, (given[0].shape[0], given[1].shape[0]))
    rows, cols, *kept = on_host(*given)
    if len(kept) == 3:
        # A sparse matrix may store zeros, and one entry twice.
        kept = list(np.unique(np.stack(kept[:2])[:, kept[2] != 0], axis=1))
    a, b = np.nonzero(kept[0]) if len(kept) == 1 else kept
    for ranges, picks, name, length in zip(
        (rows, cols), (a, b), ("row_ranges", "col_ranges"), size or (None, None), strict=True
    ):
        _check_ranges(ranges, name, length)
        for stray in picks[(picks < 0) | (picks >= len(ranges))][:1]:
            raise ValueError(f"keep has the index {stray}, but {name} has {len(ranges)} ranges.")
    _check_apart(rows)
    least = int(rows.max(initial=0)), int(cols.max(initial=0))
    return PairSet(Pairs(Blocks(rows[a], cols[b], least, size)), first_place(*given))


@recordable("pairs.band")
@deferrable(lambda shape, **_: Traits("band", shape, False, True))
def band(lo: int | None, hi: int | None, *, shape: Any = None) -> PairSet:
    """The pairs with `lo <= j - i <= hi`. None leaves a side open, so `band(None, 0)` is a causal mask.

    With `shape`, (M, N) or one number for both, it has a size of its own. Otherwise it takes that of the array.
    """
    lo, hi = (None if end is None else whole_number(end, "An end of a band") for end in (lo, hi))
    if lo is not None and hi is not None and lo > hi:
        raise ValueError(f"The band from {lo} to {hi} is empty. Pass the lowest j - i first.")
    return PairSet(Pairs(Band(lo, hi, None if shape is None else as_size(shape))), NUMPY)


def _edges(rows: Table, cols: Table, place: Place, shape: Any) -> PairSet:
    return PairSet(Pairs(checked_edges(place.tools, rows, cols, None if shape is None else as_size(shape))), place)


@recordable("pairs.edges")
@deferrable(lambda i, j, shape: Traits("edges", shape, True, False, _length(i)))
def edges(i: Array, j: Array, *, shape: Any = None) -> PairSet:
    """The pairs `(i[n], j[n])`, in that order. A pair that is listed twice counts twice.

    `i` and `j` are integer arrays of one length. `shape` is (M, N) or one number for both; without it, the set takes
    the shape of the array that it restricts. An index out of range raises `ValueError`.
    """
    rows = integers(i, "i")
    cols = integers(j, "j", rows.shape)
    place = first_place(rows, cols)
    with place.tools.working():
        return _edges(rows.at(place.tools), cols.at(place.tools), place, shape)


@recordable("pairs.from_edge_index")
@deferrable(lambda edge_index, shape: Traits("edges", shape, True, False, _length(edge_index, 1)))
def from_edge_index(edge_index: Array, *, shape: Any = None) -> PairSet:
    """PyTorch Geometric's edges, of shape (2, E): the sources, which are the columns, then the targets.

    So a sum along the columns gathers each target's messages. `shape` is (targets, sources), or the number of nodes.
    """
    given = integers(edge_index, "edge_index", (2, None))
    with given.place.tools.working():
        return _edges(given.table[1], given.table[0], given.place, shape)


@never_traced
def from_sparse(matrix: Any) -> PairSet:
    """The stored entries of a SciPy or torch sparse matrix, zeros and repeats too, in the order of its values."""
    if (entries := stored_entries(matrix)) is None:
        raise TypeError(
            f"from_sparse takes a SciPy or torch sparse matrix, not a {type(matrix).__name__}. "
            "For a dense mask, pass its nonzero indices to kf.pairs.edges."
        )
    return edges(entries.rows, entries.cols, shape=entries.shape)


@never_traced
def triples(i: Array, j: Array, k: Array, *, shape: Any) -> PairSet:
    """The pairs `(i[n], j[n])`, for which `.data(w)` gathers `w[k[n]]`. `shape` has the lengths of all three axes.

    A sum along the columns then adds up a formula of two gathered arrays in the groups `i`.
    """
    lengths = shapes.whole_numbers([shape], "A length in `shape`")
    if len(lengths) != 3 or min(lengths) < 0:
        raise ValueError(f"The shape of triples is (M, N, L), all 0 or more, not {shape}.")
    check_not_traced("triples", i, j, k)
    given = [first := integers(i, "i"), integers(j, "j", first.shape), integers(k, "k", first.shape)]
    place = first_place(*given)
    with place.tools.working():
        return PairSet(Pairs(ListedTriples(place.tools, [each.at(place.tools) for each in given], lengths)), place)


@recordable("pairs.within")
@deferrable(lambda x, y, cell, **_: Traits("within", _lengths(x, y), cell is not None, False))
def within(
    x: Array,
    y: Array | None,
    radius: float,
    cell: Array | None = None,
    pbc: Any = None,
    *,
    batch_x: Array | None = None,
    batch_y: Array | None = None,
    self_pairs: bool = True,
) -> PairSet:
    """The pairs with `|x[i] - y[j]| <= radius`, found in linear time. `y=None` stands for `x`.

    `x` has the shape (M, D) and `y` (N, D). `cell` (D, D) has the vectors of a periodic cell as its rows, and `pbc`
    says which of them are periodic; by default all. Then each image within the radius is a pair, and `PairSet.shift`
    says which it is.

    With the labels `batch_x` and `batch_y`, only points with equal ones pair up, and `cell` may hold one cell for each
    label. `self_pairs=False` leaves out the pairs (i, i), but not a point's own images.
    """
    is_symmetric = y is None or y is x
    rows = checked_points(x, "x")
    cols, place, radius = rows if is_symmetric else checked_points(y, "y"), rows.place, checked_radius(radius)
    terms.shared_place(place, cols.place, rows.shape, cols.shape)
    if rows.shape[1] != cols.shape[1]:
        raise ValueError(f"x of shape {rows.shape} and y of shape {cols.shape} must hold points of the same dimension.")
    if not self_pairs and rows.shape != cols.shape:
        raise ValueError(
            f"self_pairs=False is for one set of points, not for the shapes {rows.shape} and {cols.shape}."
        )
    batch_y = batch_x if is_symmetric and batch_y is None else batch_y
    if (batch_x is None) != (batch_y is None):
        raise ValueError("Only one of batch_x and batch_y was given. Pass labels for both sets of points.")

    def cloud(points: Given, labels: Any, name: str) -> Cloud:
        given = None if labels is None else integers(labels, name, points.shape[:1], booleans=True)
        return Cloud(points.table, given and given.at(place.tools))

    with place.tools.working():
        first = cloud(rows, batch_x, "batch_x")
        second = first if is_symmetric and batch_y is batch_x else cloud(cols, batch_y, "batch_y")
        lattice = checked_lattice(cell, pbc, rows, batch_x is not None)
        source = Within(place.tools, first, second, radius, lattice, bool(self_pairs))
    return PairSet(Pairs(source), place, None if cell is None else cell_beside(cell, rows))


@never_traced
def neighbourhoods(
    x: Array,
    radius: float,
    cell: Array | None = None,
    pbc: Any = None,
    *,
    angle_radius: float | None = None,
    species: Array | None = None,
    num_species: int = 1,
) -> Neighbourhoods:
    """The edges from each point to the others within `radius`, and the angles between those within `angle_radius`.

    `x` has the shape (N, D), or (B, N, D) for clouds that do not meet. `cell` and `pbc` are as for `within`, and may
    differ between clouds. `species` numbers each point from 0 to under `num_species`, or is -1 for padding.
    """
    check_not_traced("neighbourhoods", x, cell, species)
    points = reals(x, "x")
    if len(points.shape) not in (2, 3) or not points.shape[-1]:
        raise ValueError(f"x must have the shape (points, D) or (clouds, points, D), not {points.shape}.")
    radius, inner = checked_radius(radius), None if angle_radius is None else checked_radius(angle_radius)
    if inner is not None and inner > radius:
        raise ValueError(f"The angle radius {inner} must be within the radius {radius}.")
    if (kind_count := whole_number(num_species, "num_species")) < 1:
        raise ValueError(f"num_species must be 1 or more, not {num_species}.")
    place, tools, (*batch, each, width) = points.place, points.place.tools, points.shape
    clouds = math.prod(batch)
    with tools.working():
        kinds = None if species is None else integers(species, "species", points.shape[:-1]).at(tools)
        labels = tools.arange(clouds * each) // max(each, 1) if clouds > 1 else None
        lattice = checked_lattice(cell, pbc, points, True)
        if lattice and lattice.length not in (1, clouds):
            raise ValueError(
                f"There are {lattice.length} cells for x of shape {points.shape}. Pass one for each cloud."
            )
        cloud = Cloud(points.table.reshape(clouds * each, width), labels, kinds, kind_count)
        tables = tabulated(tools, cloud, radius, inner, lattice)
    return Neighbourhoods(tables, place, terms.as_array(x)[0], None if cell is None else cell_beside(cell, points))


@recordable("pairs.held_band")
def _held_band(lo: int | None, hi: int | None, shape: Any, turned: bool) -> PairSet:
    found = band(lo, hi, shape=shape)
    return found.T if turned else found


@recordable("pairs.with_cell")
def _with_cell(pairs: PairSet, cell: Array) -> PairSet:
    return PairSet(
        pairs._pairs,
        pairs._place,
        cell if cell.requires_grad or terms.as_array(cell)[1][0] is pairs._place else pairs._cell,
    )


@recordable("pairs.held")
def _held(token: Array, traits: Sequence[Any], turned: bool, cell: Array | None, gpu: int | None) -> PairSet:
    """A set from outside a compiled function. Its token is an input, so that another set needs no new graph."""
    from kernfold.frameworks.torch import place_on

    place = place_on(None if gpu is None else int(gpu))
    recipe = Recipe("held", lambda size, arrays: source_of(arrays[0]))
    source = Deferred(recipe, [token], Traits(*traits)) if place.is_traced(token) else source_of(token)
    return PairSet(Pairs(source, turned), place, cell)
