"""Pair sets: `K.on(pairs)` restricts a lazy array to one, and work then follows the pairs that are kept."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernfold import frameworks
from kernfold.formula.dtypes import BOOL, COMPLEXES, FLOAT64, INT64, INTEGER_RANGE, REALS
from kernfold.formula.node import Shape
from kernfold.frameworks.dynamo import never_traced
from kernfold.frameworks.numpy import NUMPY
from kernfold.frameworks.place import Place
from kernfold.frameworks.sparse_matrices import stored_entries
from kernfold.lazy import terms
from kernfold.lazy.array import Array
from kernfold.lazy.deferred_pairs import deferrable
from kernfold.lazy.layout import whole_number
from kernfold.lazy.pair_set import PairSet, as_size
from kernfold.lazy.traced.entries import recordable
from kernfold.schedule.cell_list.binning import MOST_AXES
from kernfold.sparse.band import Band
from kernfold.sparse.blocks import Blocks
from kernfold.sparse.cell_list import Cloud, Lattice
from kernfold.sparse.deferred import Deferred, Recipe, Traits
from kernfold.sparse.edges import checked_edges
from kernfold.sparse.segments import Segments
from kernfold.sparse.source import Pairs
from kernfold.sparse.tokens import source_of
from kernfold.sparse.tools import HOST, Table, Tools
from kernfold.sparse.within import Within

__all__ = ["PairSet", "band", "blocks", "edges", "from_edge_index", "from_sparse", "segments", "within"]


class _Given(NamedTuple):
    """An argument, as a table of its own place."""

    table: Table
    place: Place
    shape: Shape
    dtype: str

    @staticmethod
    def of(value: Any) -> _Given:
        array, (place, shape, dtype) = terms.as_array(np.asarray(value) if isinstance(value, range) else value)
        return _Given(place.to_table(array), place, shape, dtype)

    def at(self, tools: Tools) -> Table:
        return tools.taken(self.table, self.place.tools)


def _integers(value: Any, name: str, shape: Sequence[int | None] = (None,), booleans: bool = False) -> _Given:
    """`shape` has None for any length."""
    given = _Given.of(value)
    empty = tuple(length or 0 for length in shape)
    if given.shape == (0,) and not all(empty):
        given = given._replace(table=given.table.reshape(empty), shape=empty)
    if given.dtype not in INTEGER_RANGE and all(given.shape) and not (booleans and given.dtype == BOOL):
        raise TypeError(f"{name} must hold {'booleans or ' * booleans}integers, not {given.dtype}. Convert it first.")
    if len(given.shape) != len(shape) or any(n not in (None, own) for n, own in zip(shape, given.shape, strict=True)):
        wanted = ", ".join("n" if length is None else str(length) for length in shape) + "," * (len(shape) == 1)
        raise ValueError(f"{name} must have the shape ({wanted}), not {given.shape}.")
    return given


def _first_place(*given: _Given) -> Place:
    return next((each.place for each in given if each.place is not NUMPY), NUMPY)


def _on_host(*given: _Given) -> list[np.ndarray]:
    """As int64. Arrays on a GPU come over together, for one wait."""
    remote = [each for each in given if each.place.tools is not HOST]
    parts: Iterator[np.ndarray] = iter(())
    if remote:
        tools = remote[0].place.tools
        with tools.working():
            joined = tools.download(
                tools.xp.concatenate([tools.cast(each.at(tools), INT64).reshape(-1) for each in remote])
            )
        parts = iter(np.split(joined, np.cumsum([math.prod(each.shape) for each in remote])))
    return [
        HOST.cast(each.table, INT64) if each.place.tools is HOST else next(parts).reshape(each.shape) for each in given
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
    given = [_integers(batch_x, "batch_x", booleans=True)]
    if batch_y is not None and batch_y is not batch_x:
        given.append(_integers(batch_y, "batch_y", booleans=True))
    labels = _on_host(*given)
    return PairSet(Pairs(Segments(labels[0], labels[-1])), _first_place(*given))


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


def _kept_blocks(keep: Any, counts: tuple[int, int]) -> list[_Given]:
    """A mask, or the indices of blocks, perhaps followed by whether each is kept."""
    if entries := stored_entries(keep):
        if entries.shape != counts:
            raise ValueError(f"keep must have the shape {counts}, one entry for each block, not {entries.shape}.")
        return [_integers(each, "keep", booleans=True) for each in (entries.rows, entries.cols, entries.values != 0)]
    if isinstance(keep, tuple) and len(keep) == 2 and _Given.of(keep[0]).dtype != BOOL:
        rows = _integers(keep[0], "keep[0]")
        return [rows, _integers(keep[1], "keep[1]", rows.shape)]
    return [_integers(keep, "keep", counts, booleans=True)]


@recordable("pairs.blocks")
@deferrable(lambda shape, **_: Traits("blocks", shape, True, True))
def blocks(row_ranges: Array, col_ranges: Array, keep: Any, *, shape: Any = None) -> PairSet:
    """The pairs in chosen blocks. Block (a, b) has the rows of `row_ranges[a]` and the columns of `col_ranges[b]`.

    A range is [start, stop). Row ranges must not overlap; where column ranges do, a pair counts once for each block.
    `keep` is a dense or sparse boolean matrix with an entry for each block, or a tuple (a, b) of index arrays.
    """
    size = None if shape is None else as_size(shape)
    given = [_integers(row_ranges, "row_ranges", (None, 2)), _integers(col_ranges, "col_ranges", (None, 2))]
    given += _kept_blocks(keep, (given[0].shape[0], given[1].shape[0]))
    rows, cols, *kept = _on_host(*given)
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
    return PairSet(Pairs(Blocks(rows[a], cols[b], least, size)), _first_place(*given))


@recordable("pairs.band")
@deferrable(lambda shape, **_: Traits("band", shape, False, True))
def band(lo: int | None, hi: int | None, *, shape: Any = None) -> PairSet:
    """The pairs with `lo <= j - i <= hi`. None leaves a side open, so `band(None, 0)` is a causal mask."""
    lo, hi = (None if end is None else whole_number(end, "An end of a band") for end in (lo, hi))
    if lo is not None and hi is not None and lo > hi:
        raise ValueError(f"The band from {lo} to {hi} is empty. Pass the lowest j - i first.")
    return PairSet(Pairs(Band(lo, hi, None if shape is None else as_size(shape))), NUMPY)


def _edges(rows: Table, cols: Table, place: Place, shape: Any) -> PairSet:
    return PairSet(Pairs(checked_edges(place.tools, rows, cols, None if shape is None else as_size(shape))), place)


@recordable("pairs.edges")
@deferrable(lambda i, j, shape: Traits("edges", shape, True, False, _length(i)))
def edges(i: Array, j: Array, *, shape: Any = None) -> PairSet:
    """The pairs `(i[n], j[n])`, in that order. A pair that is listed twice counts twice."""
    rows = _integers(i, "i")
    cols = _integers(j, "j", rows.shape)
    place = _first_place(rows, cols)
    with place.tools.working():
        return _edges(rows.at(place.tools), cols.at(place.tools), place, shape)


@recordable("pairs.from_edge_index")
@deferrable(lambda edge_index, shape: Traits("edges", shape, True, False, _length(edge_index, 1)))
def from_edge_index(edge_index: Array, *, shape: Any = None) -> PairSet:
    """PyTorch Geometric's edges, of shape (2, E): the sources, which are the columns, then the targets.

    So a sum along the columns gathers each target's messages. `shape` is (targets, sources), or the number of nodes.
    """
    given = _integers(edge_index, "edge_index", (2, None))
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


def _reals(value: Any, name: str) -> _Given:
    given = _Given.of(value)
    if given.dtype in COMPLEXES or given.dtype == BOOL:
        raise TypeError(f"{name} must hold real numbers, not {given.dtype}.")
    return given


def _points(points: Any, name: str) -> _Given:
    given = _reals(points, name)
    if len(given.shape) == 1:
        with given.place.tools.working():
            return given._replace(table=given.table[:, None], shape=(*given.shape, 1))
    if len(given.shape) != 2 or not given.shape[1]:
        raise ValueError(
            f"{name} must have the shape (points, D), not {given.shape}. Join several clouds, and pass batch_x."
        )
    return given


def _radius(radius: Any) -> float:
    if info := frameworks.inspect(radius):
        radius = info[0].to_host(radius)
    if np.size(radius) != 1 or np.asarray(radius).dtype.kind not in "iuf":
        raise TypeError(f"The radius must be one real number, not {radius!r}.")
    if not (radius := float(np.asarray(radius).item())) >= 0:
        raise ValueError(f"The radius must be 0 or more, not {radius}.")
    return float(radius)


def _lattice(cell: Any, pbc: Any, x: _Given, is_labelled: bool) -> Lattice:
    given, width, tools = _reals(cell, "The cell"), x.shape[1], x.place.tools
    if width > MOST_AXES:
        raise ValueError(f"A periodic cell takes points in up to {MOST_AXES} dimensions, not x of shape {x.shape}.")
    if given.shape[-2:] != (width, width) or len(given.shape) > 3 or not math.prod(given.shape):
        raise ValueError(
            f"For x of shape {x.shape} the cell must have the shape ({width}, {width}), with its vectors as rows, or "
            f"one such for each batch label, not {given.shape}. For a box, pass the diagonal matrix of its lengths."
        )
    axes = _Given.of(np.asarray(True if pbc is None else pbc) if np.isscalar(pbc) or pbc is None else pbc)
    count = math.prod(given.shape[:-2])
    if count == 1 and len(axes.shape) == 2 and axes.shape[0]:
        count = axes.shape[0]
    if count > 1 and not is_labelled:
        raise ValueError(f"There are {count} cells. Pass batch_x, to say which is that of each point.")
    if axes.shape not in ((), (width,), (count, width)) or axes.dtype not in (BOOL, *INTEGER_RANGE):
        raise ValueError(
            f"pbc must be one boolean, or one for each of {width} axes, not {axes.dtype} of shape {axes.shape}."
        )
    if not axes.shape:
        axes = axes._replace(table=axes.place.tools.xp.broadcast_to(axes.table, (width,)))
    return Lattice(given.at(tools), axes.at(tools), count)


def _cell_beside(cell: Any, x: _Given) -> Array:
    """The cell as an array that a formula of `x` can use."""
    array, (place, _, _) = terms.as_array(cell)
    if place.is_tracked(array) or (place is x.place and array is cell):
        return array
    with x.place.tools.working():
        array = x.place.from_table(x.place.tools.cast(_Given.of(array).at(x.place.tools), FLOAT64, copy=True))
    return x.place.converted(array, x.dtype if x.dtype in REALS else x.place.default_float())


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

    `cell` has the vectors of a periodic cell as its rows, and `pbc` says which of them are periodic; by default all.
    Then each image within the radius is a pair, and `PairSet.shift` says which it is.

    With batch labels, only points with equal labels pair up, and `cell` may hold one cell for each label.
    `self_pairs=False` leaves out the pairs (i, i), but not a point's own images.
    """
    is_symmetric = y is None or y is x
    rows = _points(x, "x")
    cols, place, radius = rows if is_symmetric else _points(y, "y"), rows.place, _radius(radius)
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
    if cell is None and pbc is not None and (np.any(pbc) if np.isscalar(pbc) else _Given.of(pbc).at(HOST).any()):
        raise ValueError("pbc marks an axis as periodic, but there is no cell. Pass cell=, with its vectors as rows.")

    def cloud(points: _Given, labels: Any, name: str) -> Cloud:
        given = None if labels is None else _integers(labels, name, points.shape[:1], booleans=True)
        return Cloud(points.table, given and given.at(place.tools))

    with place.tools.working():
        first = cloud(rows, batch_x, "batch_x")
        second = first if is_symmetric and batch_y is batch_x else cloud(cols, batch_y, "batch_y")
        lattice = None if cell is None else _lattice(cell, pbc, rows, batch_x is not None)
        source = Within(place.tools, first, second, radius, lattice, bool(self_pairs))
    return PairSet(Pairs(source), place, None if cell is None else _cell_beside(cell, rows))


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
