"""The graph that joins the points within a radius of each other."""

from typing import Any

import kernfold as kf
from kernfold.ops._arguments import check_choice, check_finite, labels, nonnegative, one_set, reals, whole_number
from kernfold.ops._arrays import Array, arange, beside, cast, detached, namespace, with_float64
from kernfold.ops._knn_graph import FLOWS, edge_index, nearest_nodes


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

    A point keeps its `max_num_neighbors` nearest, or all for None. `loop` and `flow` are as in `knn_graph`.

    `cell` and `pbc` are as in `kf.pairs.within`, and each image in range is an edge. `return_shifts` adds a second
    result (E, D), differentiable in the cell: an edge's vector is `x[edge_index[0]] + shifts - x[edge_index[1]]`.
    """
    check_choice(flow, "flow", FLOWS)
    x, r = detached(one_set(x)), nonnegative(r, "r")
    batch = None if batch is None else labels(batch, "batch", x)
    most = None if max_num_neighbors is None else whole_number(max_num_neighbors, "max_num_neighbors")
    if cell is None and return_shifts:
        raise ValueError("return_shifts is for a periodic cell. Pass cell=, with its vectors as rows.")
    xp = namespace(x)
    check_finite(x, "radius_graph")
    if most is not None and most < x.shape[0] and cell is None and pbc is None:
        return _nearest_within(x, r, batch, loop, most, flow)

    cell = None if cell is None else beside(reals(cell, "cell"), x)
    pairs = kf.pairs.within(x, x, r, cell, pbc, batch_x=batch, self_pairs=loop)
    targets, sources = pairs.indices()
    kept = slice(None) if most is None or cell is None else _nearest_images(x, pairs, targets, sources, most)
    ends = [sources[kept], targets[kept]]
    edges = xp.stack(ends if flow == FLOWS[0] else ends[::-1])
    if not return_shifts:
        return edges
    shifts = pairs.shift(cell).values()[kept]
    return edges, shifts if flow == FLOWS[0] else -shifts


def _nearest_within(x: Array, r: float, batch: Array, loop: bool, most: int, flow: str) -> Array:
    """Its memory follows the edges that are kept, however many points are in range."""
    index_dtype = arange(0, x).dtype
    # `kf.pairs.within` measures in float64 too, so both agree on what is in range.
    with with_float64(x):
        lengths, sources = nearest_nodes(cast(x, namespace(x).float64), most, batch, loop, "euclidean")
        return cast(edge_index(sources, (lengths <= r) & (sources >= 0), flow), index_dtype)


def _nearest_images(x: Array, pairs: kf.pairs.PairSet, targets: Array, sources: Array, most: int) -> Array:
    """The places of the edges to keep. A source may come several times, so each edge gets a column of its own."""
    xp, count = namespace(x), targets.shape[0]
    if not (targets[most:] == targets[: max(count - most, 0)]).any():
        return slice(None)
    lengths = ((kf.rows(x) - kf.cols(x) - pairs.shift()) ** 2).sum(-1).detach().values()
    # A loop comes before the point's duplicates.
    lengths = xp.where((targets == sources) & (lengths == 0), -1, lengths)
    of_target = kf.pairs.edges(targets, arange(count, x), shape=(x.shape[0], count))
    _, places = kf.cols(lengths).on(of_target).kmin(most, axis=1)
    return places[places >= 0]
