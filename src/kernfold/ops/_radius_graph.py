"""The graph that joins the points within a radius of each other."""

from typing import Any, Final

import kernfold as kf
from kernfold.ops._arguments import check_choice, check_finite, labels, nonnegative, one_set, reals, whole_number
from kernfold.ops._arrays import (
    Array,
    arange,
    beside,
    cast,
    detached,
    namespace,
    never_compiled,
    stable_order,
    to_host,
    with_float64,
)
from kernfold.ops._clouds import within_clouds
from kernfold.ops._knn_graph import FLOWS, edge_index, nearest_nodes
from kernfold.ops._metrics import squared_distances

# A cell list uses no more.
_MOST_LISTED_AXES: Final = 3
_SAMPLE: Final = 512


@never_compiled
def radius_graph(
    x: Array,
    r: float,
    batch: Array | None = None,
    loop: bool = False,
    max_num_neighbors: int | None = 32,
    flow: str = "source_to_target",
    *,
    cell: Array | None = None,
    pbc: Any = None,
    return_shifts: bool = False,
) -> Any:
    """PyTorch Geometric's `edge_index` (2, E), with an edge to each point of `x` (N, D) from those at most `r` away.

    A point keeps its `max_num_neighbors` nearest, or all for None. `batch`, `loop` and `flow` are as in `knn_graph`.

    `cell` and `pbc` are as in `kf.pairs.within`, and each image in range is an edge. `return_shifts` adds a second
    result (E, D), differentiable in the cell: an edge's vector is `x[edge_index[0]] + shifts - x[edge_index[1]]`.
    """
    check_choice(flow, "flow", FLOWS)
    x, r = detached(one_set(x)), nonnegative(r, "r")
    batch = None if batch is None else labels(batch, "batch", x)
    most = None if max_num_neighbors is None else whole_number(max_num_neighbors, "max_num_neighbors")
    if cell is None and return_shifts:
        raise ValueError("return_shifts is for a periodic cell. Pass cell=, with its vectors as rows.")
    check_finite(x, "radius_graph")
    is_open = cell is None and pbc is None
    if most is not None and is_open and _is_crowded(x, r, batch, most):
        return _nearest_within(x, r, batch, loop, most, flow)

    cell = None if cell is None else beside(reals(cell, "cell"), x)
    pairs = kf.pairs.within(x, x, r, cell, pbc, batch_x=batch, self_pairs=loop)
    targets, sources = pairs.indices()
    is_trimmed = most is not None and bool((targets[most:] == targets[:-most]).any())
    shifts = pairs.shift(cell).values() if cell is not None and (return_shifts or is_trimmed) else None
    kept = _among_nearest(x, targets, sources, shifts, most) if most and is_trimmed else slice(None)
    edges = namespace(x).stack([sources[kept], targets[kept]][:: 1 if flow == FLOWS[0] else -1])
    if shifts is None or not return_shifts:
        return edges
    return edges, cast(shifts[kept] if flow == FLOWS[0] else -shifts[kept], x.dtype)


def _is_crowded(x: Array, r: float, batch: Array, most: int) -> bool:
    """Whether listing all the pairs in range would cost more than a search for the nearest, as a sample shows."""
    if most >= x.shape[0]:
        return False
    if x.shape[1] > _MOST_LISTED_AXES:
        return True
    some = slice(None, None, x.shape[0] // _SAMPLE + 1)
    is_near = within_clouds(squared_distances(x[some], x) <= r * r, None if batch is None else batch[some], batch)
    counts = to_host(is_near.sum(axis=1))
    return bool(counts.mean() > most)


def _nearest_within(x: Array, r: float, batch: Array, loop: bool, most: int, flow: str) -> Array:
    """Its memory follows the edges that are kept, however many points are in range."""
    index_dtype = arange(0, x).dtype
    # `kf.pairs.within` measures in float64 too, so both agree on what is in range.
    with with_float64(x):
        lengths, sources = nearest_nodes(cast(x, namespace(x).float64), most, batch, loop, "euclidean")
        return cast(edge_index(sources, (lengths <= r) & (sources >= 0), flow), index_dtype)


def _among_nearest(x: Array, targets: Array, sources: Array, shifts: Array | None, most: int) -> Array:
    """Which edges to keep. A source may come several times, so each edge of a crowded target gets its own column."""
    xp = namespace(x)
    is_contested = (xp.bincount(targets) > most)[targets]
    places = xp.where(is_contested)[0]
    # Ties then go to the lowest source.
    places = places[stable_order(sources[places])]
    i, j, count = targets[places], sources[places], places.shape[0]
    with with_float64(x):
        vectors = cast(x[j], xp.float64) - cast(x[i], xp.float64) + (0 if shifts is None else detached(shifts)[places])
        squares = (vectors * vectors).sum(1)
        # A loop comes before the point's duplicates.
        squares = xp.where((i == j) & (squares == 0), -1, squares)
        of_target = kf.pairs.edges(i, arange(count, x), shape=(x.shape[0], count))
        _, winners = kf.cols(squares).on(of_target).kmin(most, axis=1)
        return ~is_contested | (xp.bincount(places[winners[winners >= 0]], minlength=targets.shape[0]) > 0)
