"""Greedy k-means++: each new centre is the best of a few points, drawn in proportion to their squared distance."""

import math
from collections.abc import Callable

import numpy as np

import kernfold as kf
from kernfold.ops._arrays import Array, arange, beside, cast
from kernfold.ops._kmeans.samples import Samples


def greedy_seeds(samples: Samples, random: np.random.Generator, advance: Callable[[str], None]) -> Array:
    """A row for each centre of each cloud. All clouds get the same draws, so none depends on the others."""
    xp, x, weights, clouds = samples.xp, samples.x, samples.weights, arange(samples.count, samples.x)
    draws = beside(random.random((samples.k, 2 + int(math.log(samples.k)))), x)
    chosen = [_drawn(samples, weights, samples.total_weight, draws[0, :1])[:, 0]]
    nearest = xp.full_like(weights, math.inf)
    advance("")
    for step in range(1, samples.k):
        nearest = xp.minimum(nearest, samples.squares_to(x[chosen[-1]]).sum(axis=1))
        costs = weights * nearest
        candidates = _drawn(samples, costs, samples.clouds.total(costs), draws[step])
        remaining = kf.minimum(samples.squares_to(x[candidates.reshape(-1)]), kf.rows(nearest))
        inertias = (kf.rows(weights) * remaining).sum(axis=0, prune=False)
        chosen.append(candidates[clouds, inertias.reshape(samples.count, -1).argmin(1)])
        advance("")
    return x[xp.stack(chosen, 1).reshape(-1)]


def _drawn(samples: Samples, masses: Array, totals: Array, draws: Array) -> Array:
    """For each cloud, a point for each of the uniform `draws`, in proportion to `masses`. If all are 0, its first."""
    xp = samples.xp
    shares = masses / samples.at_points(xp.where(totals > 0, totals, 1))
    # A running sum of integers is exact. One of floats would lose small masses, and on a GPU differ between runs.
    tickets = cast(shares * 2.0 ** (61 - samples.count.bit_length()), xp.int64)
    ends = tickets.cumsum(0)
    first = (ends[samples.starts] - tickets[samples.starts])[:, None]
    sold = ends[samples.stops - 1][:, None] - first
    winners = xp.searchsorted(ends, first + xp.minimum(cast(draws * sold, xp.int64), sold - 1), side="right")
    return xp.where(sold > 0, winners, samples.starts[:, None])
