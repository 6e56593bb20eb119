"""How far apart two points are."""

from typing import Final

import kernfold as kf
from kernfold.ops._arrays import Array, detached, namespace, quietly

DISTANCES: Final = ("euclidean", "sqeuclidean", "manhattan", "cosine")


def squared_distances(x: Array, y: Array) -> kf.LazyArray:
    squares: kf.LazyArray = ((kf.rows(x) - kf.cols(y)) ** 2).sum(-1)
    return squares


def ranking(x: Array, y: Array, metric: str) -> kf.LazyArray:
    """The distance of each pair, but squared for "euclidean": `distances` takes the root of the few that are kept."""
    found: kf.LazyArray
    if metric == "manhattan":
        found = abs(kf.rows(x) - kf.cols(y)).sum(-1)
    elif metric == "cosine":
        # Between unit vectors this is 1 - cos, without its cancellation at small angles.
        (u, is_zero_x), (v, is_zero_y) = _directions(x), _directions(y)
        has_zero = kf.rows(is_zero_x, axis=-1) | kf.cols(is_zero_y, axis=-1)
        found = kf.where(has_zero, 1, squared_distances(u, v) * 0.5)
    else:
        found = squared_distances(x, y)
    return found


def distances(ranks: Array, metric: str) -> Array:
    if metric != "euclidean":
        return ranks
    # As in kernfold's own root, the derivative at 0 is 0.
    xp, is_zero = namespace(ranks), ranks == 0
    return xp.where(is_zero, 0, xp.sqrt(xp.where(is_zero, 1, ranks)))


def _directions(x: Array) -> tuple[Array, Array]:
    """Unit vectors, and which points are 0. Scaling them first keeps the squares in range."""
    xp = namespace(x)
    largest = xp.amax(abs(detached(x)), -1)[..., None]
    is_zero = largest == 0
    with quietly(x):
        scaled = x / xp.where(is_zero, 1, largest)
        return scaled / xp.sqrt(xp.where(is_zero, 1, (scaled * scaled).sum(-1)[..., None])), is_zero[..., 0]
