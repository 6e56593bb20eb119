"""The chamfer distance."""

import kernfold as kf
from kernfold.ops._arguments import check_choice, two_labels, two_sets
from kernfold.ops._arrays import Array, quietly
from kernfold.ops._clouds import Clouds, cloud_count, within_clouds
from kernfold.ops._metrics import DISTANCES, distances, ranking


def chamfer(
    x: Array,
    y: Array,
    metric: str = "sqeuclidean",
    *,
    reduction: str = "mean",
    directed: bool = False,
    batch_x: Array | None = None,
    batch_y: Array | None = None,
    batch_size: int | None = None,
) -> Array:
    """The mean distance from a point of `x` (..., M, D) to its nearest in `y` (..., N, D), plus that from `y` to `x`.

    It is differentiable, and has the shape of the batch axes. The labels `batch_x` (M,) and `batch_y` (N,) count from 0
    and add an axis, with an entry for each cloud; while they are traced, `batch_size` must give its length. `metric` is
    "sqeuclidean", "euclidean", "manhattan" or "cosine". `reduction="sum"` adds the distances up instead, and `directed`
    leaves out those from `y`.
    """
    check_choice(metric, "metric", DISTANCES)
    check_choice(reduction, "reduction", ("mean", "sum"))
    x, y = two_sets(x, y)
    batch_x, batch_y = two_labels(batch_x, batch_y, x, y)
    count = cloud_count(batch_size, batch_x, batch_y)
    if batch_x is None and not (x.shape[-2] and y.shape[-2]):
        raise ValueError(f"x of shape {tuple(x.shape)} and y of shape {tuple(y.shape)} must both have points.")

    ranks = within_clouds(ranking(x, y, metric), batch_x, batch_y)

    def one_way(axis: int, labels: Array) -> Array:
        nearest = Clouds(labels, count).members(kf.cols(distances(ranks.min(axis=axis), metric), axis=-1))
        return nearest.mean(axis=-1) if reduction == "mean" else nearest.sum(axis=-1)

    with quietly(x):
        total = one_way(-1, batch_x) if directed else one_way(-1, batch_x) + one_way(-2, batch_y)
    return total[..., 0] if batch_x is None else total
