"""The graph that joins each point to its nearest."""

from typing import Final

from kernfold.ops._arguments import check_choice, labels, one_set, whole_number
from kernfold.ops._arrays import Array, arange, detached, namespace
from kernfold.ops._knn import Neighbours, knn

FLOWS: Final = ("source_to_target", "target_to_source")


def knn_graph(
    x: Array,
    k: int,
    batch: Array | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    *,
    metric: str = "euclidean",
) -> Array:
    """PyTorch Geometric's `edge_index` (2, E), with an edge to each point of `x` (N, D) from each of its `k` nearest.

    Row 0 holds the neighbours and row 1 the points, or the reverse for `flow="target_to_source"`. Edges are sorted by
    point, and then nearest first. With `loop`, a point is its own first neighbour. `metric` is as in `knn`.
    With the labels `batch` (N,), edges join only points with equal ones.
    """
    check_choice(flow, "flow", FLOWS)
    x = detached(one_set(x))
    batch = None if batch is None else labels(batch, "batch", x)
    sources = nearest_nodes(x, whole_number(k, "k"), batch, loop, metric).indices
    # Only clouds can be too small. Without them the shape does not depend on values, which suits `jit`.
    return edge_index(sources, None if batch is None else sources >= 0, flow)


def nearest_nodes(x: Array, k: int, batch: Array, loop: bool, metric: str) -> Neighbours:
    """Up to `k` for each point. Among duplicates a point need not find itself first, or at all, so we go by index."""
    xp, own = namespace(x), arange(x.shape[0], x)[:, None]
    found = knn(x, x, max(min(k if loop else k + 1, x.shape[0]), 1), metric, batch_x=batch, batch_y=batch)
    is_past_itself = (found.indices == own).cumsum(1)[:, :-1] > 0
    lengths, others = [xp.where(is_past_itself, each[:, 1:], each[:, :-1]) for each in found]
    if not loop:
        return Neighbours(lengths, others)
    return Neighbours(xp.concatenate([xp.zeros_like(x[:, :1]), lengths], 1), xp.concatenate([own, others], 1))


def edge_index(sources: Array, is_kept: Array | None, flow: str) -> Array:
    """From a row of `sources` for each target."""
    xp = namespace(sources)
    targets = xp.broadcast_to(arange(sources.shape[0], sources)[:, None], sources.shape)
    ends = [each.reshape(-1) if is_kept is None else each[is_kept] for each in (sources, targets)]
    return xp.stack(ends if flow == FLOWS[0] else ends[::-1])
