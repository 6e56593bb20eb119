"""The k nearest neighbours."""

from typing import NamedTuple

import kernfold as kf
from kernfold.ops._arguments import check_choice, two_labels, two_sets, whole_number
from kernfold.ops._arrays import Array
from kernfold.ops._clouds import within_clouds
from kernfold.ops._metrics import DISTANCES, distances, ranking


class Neighbours(NamedTuple):
    """What `knn` returns: the `distances` and the `indices` in `y`, best first. Both have the shape (..., M, k)."""

    distances: Array
    indices: Array


def knn(
    x: Array, y: Array, k: int, metric: str = "euclidean", *, batch_x: Array | None = None, batch_y: Array | None = None
) -> Neighbours:
    """For each point of `x` (..., M, D), its `k` nearest in `y` (..., N, D). The distances are differentiable.

    `metric` is "euclidean", "sqeuclidean", "manhattan", "cosine" or "inner_product", which gives the largest products.
    The best come first, and ties go to the lowest index. With the labels `batch_x` (M,) and `batch_y` (N,), only points
    with equal ones are neighbours. Where there are fewer than `k`, the rest have the index -1 and an infinite distance
    (-inf for a product).
    """
    check_choice(metric, "metric", (*DISTANCES, "inner_product"))
    k = whole_number(k, "k")
    x, y = two_sets(x, y)
    batch_x, batch_y = two_labels(batch_x, batch_y, x, y)

    # Negated, so that NaN comes last as it does among distances.
    scores = -(kf.rows(x) * kf.cols(y)).sum(-1) if metric == "inner_product" else ranking(x, y, metric)
    if batch_x is None and k > y.shape[-2]:
        # On a pair set, short rows are padded.
        scores = scores.on(kf.pairs.band(None, None))
    best, indices = within_clouds(scores, batch_x, batch_y).kmin(k, axis=-1)
    return Neighbours(-best if metric == "inner_product" else distances(best, metric), indices)
