"""Lloyd's algorithm: label each point with its nearest centre, move each centre to the mean of its points."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernfold.ops._arrays import Array, beside, cast, library, namespace, stable_order, to_host
from kernfold.ops._kmeans.samples import Samples
from kernfold.ops._kmeans.steps import Steps


class Clustering(NamedTuple):
    """What `kmeans` returns: the `centres` (..., k, D), and in `labels` (..., N) each point's nearest.

    `inertia` adds up the weighted squared distances. `steps` and `converged` are an int and a bool for one cloud, and
    NumPy arrays for several.
    """

    centres: Array
    labels: Array
    inertia: Array
    steps: Any
    converged: Any


def lloyd(steps: Steps, centres: Array, max_iter: int, tol: float, advance: Callable[[str], None]) -> Clustering:
    """From a row for each centre of each cloud. A cloud that has converged stays as it is while the others go on."""
    samples, xp = steps.samples, steps.samples.xp
    is_running, taken = np.ones(samples.count, bool), np.zeros(samples.count, np.int64)
    least_move = tol * samples.variance if tol else 0
    for _ in range(max_iter):
        means, is_empty, relabelled = steps.take(centres, is_running)
        moves = ((means - centres) ** 2).reshape(samples.count, -1).sum(1)
        moves, relabelled, has_empty = _read(moves, relabelled, is_empty.reshape(samples.count, -1).any(1))
        goes_on = (relabelled > 0) & (moves > least_move)
        if (is_running & (has_empty > 0)).any():
            means, has_moved = _refilled(samples, means, is_empty)
            goes_on |= has_moved
        if not is_running.all():
            means = xp.where(beside(is_running.repeat(samples.k), centres)[:, None], means, centres)
        centres, taken = means, taken + is_running
        advance(f"{relabelled[is_running].sum():.0f} points relabelled")
        is_running = is_running & goes_on
        if not is_running.any():
            break
    centres = steps.polished(centres)
    squares, nearest = samples.squares_to(centres).reduce(["min", "argmin"], axis=1)
    inertia = samples.clouds.total(samples.weights * squares)
    if not xp.isfinite(inertia).all():
        raise ValueError("The squared distances between the points overflow. Scale them down, or use float64.")
    return Clustering(centres, nearest % samples.k, inertia, taken, ~is_running)


def _read(*arrays: Array) -> Sequence[np.ndarray]:
    """All at once, so that a step waits for a GPU just once."""
    if library(arrays[0]) == "NumPy":
        return arrays
    return list(to_host(namespace(arrays[0]).stack([cast(each, arrays[0].dtype) for each in arrays])))


def _refilled(samples: Samples, centres: Array, is_empty: Array) -> tuple[Array, np.ndarray]:
    """Empty clusters move to the points that are furthest from any centre. Also, the clouds in which one did."""
    xp, is_empty = samples.xp, is_empty.reshape(samples.count, -1)
    squares = xp.where(samples.weights > 0, samples.squares_to(centres).min(axis=1), 0)
    order = stable_order(-squares)
    if samples.cloud_of_point is not None:
        order = order[stable_order(samples.cloud_of_point[order])]
    furthest = order[samples.starts[:, None] + xp.where(is_empty, is_empty.cumsum(1) - 1, 0)]
    # With fewer distinct points than clusters, some must stay empty.
    does_move = is_empty & (squares[furthest] > 0)
    return xp.where(does_move.reshape(-1, 1), samples.x[furthest.reshape(-1)], centres), to_host(does_move.any(1))
