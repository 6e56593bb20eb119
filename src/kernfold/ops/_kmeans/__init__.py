"""k-means."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from kernfold.ops._arguments import (
    broadcasts_to,
    check_choice,
    check_finite,
    labels,
    nonnegative,
    point_weights,
    points,
    whole_number,
)
from kernfold.ops._arrays import (
    Array,
    arange,
    beside,
    cast,
    detached,
    is_on_host,
    namespace,
    never_compiled,
    quietly,
    to_host,
    with_float64,
)
from kernfold.ops._clouds import cloud_count
from kernfold.ops._kmeans.lloyd import Clustering, lloyd
from kernfold.ops._kmeans.samples import Samples
from kernfold.ops._kmeans.seeding import greedy_seeds
from kernfold.ops._kmeans.steps import FullSteps, SparingSteps

__all__ = ["Clustering", "kmeans"]


@never_compiled
def kmeans(
    x: Array,
    k: int,
    *,
    init: Any = "k-means++",
    n_init: int = 1,
    max_iter: int = 300,
    tol: float = 1e-4,
    weights: Array | None = None,
    batch: Array | None = None,
    seed: int | np.random.Generator | None = 0,
    progress: bool = False,
) -> Clustering:
    """Split the points `x` (..., N, D) into `k` clusters by Lloyd's algorithm. The result has no gradient.

    It starts from the centres `init` (..., k, D), or keeps the best of `n_init` starts from greedy k-means++. It stops
    when no label changes, when the squared moves of the centres add up to at most `tol` times the mean variance of the
    axes, or after `max_iter` steps. An empty cluster moves to the point that is furthest from any centre.

    Each entry of the batch axes is clustered apart, and so is each cloud of the labels `batch`, which count from 0.
    `weights` has the shape (..., N). `seed` draws the starts, and `progress=True` shows a bar, which needs tqdm.
    """
    x, k, tol = detached(points(x, "x")), whole_number(k, "k"), nonnegative(tol, "tol")
    n_init, max_iter = whole_number(n_init, "n_init"), whole_number(max_iter, "max_iter", 0)
    check_finite(x, "kmeans")
    batch = None if batch is None else labels(batch, "batch", x)
    count, lead = cloud_count(None, batch), tuple(x.shape[:-2])
    shape = lead if batch is None else (*lead, count)
    if isinstance(init, str):
        check_choice(init, "init, unless it holds centres,", ("k-means++",))
    elif n_init != 1:
        raise ValueError(f"Given centres are one start, not n_init={n_init}. Leave out init or n_init.")
    start = None if isinstance(init, str) else _given_centres(init, x, (*shape, k, x.shape[-1]))
    weights = None if weights is None else detached(point_weights(weights, x, lead))
    random, index_dtype, on_host = np.random.default_rng(seed), arange(0, x).dtype, is_on_host(x)

    with with_float64(x), _watched(progress) as watch:
        # On the host, NumPy works on the same memory, and takes arrays of a new size at each step in its stride.
        own, weights, start = (to_host(each) if on_host and each is not None else each for each in (x, weights, start))
        with quietly(own):
            samples, best = Samples(own, weights, batch, count, k), None
            for attempt in range(n_init):
                name = "kmeans" if n_init == 1 else f"kmeans {attempt + 1}/{n_init}"
                centres = greedy_seeds(samples, random, watch(f"{name}, seeds", k)) if start is None else start
                steps = SparingSteps(samples) if on_host else FullSteps(samples)
                found = lloyd(steps, centres, max_iter, tol, watch(name, max_iter))
                best = found if best is None else _better(best, found, samples)
        assert best is not None
        return Clustering(
            beside(best.centres, x).reshape(*shape, k, x.shape[-1]),
            cast(beside(samples.in_given_order(best.labels), x), index_dtype).reshape(x.shape[:-1]),
            beside(best.inertia, x).reshape(shape),
            *(each.reshape(shape) if shape else each.item() for each in (best.steps, best.converged)),
        )


def _given_centres(init: Any, x: Array, shape: tuple[int, ...]) -> Array:
    """A row for each centre of each cloud."""
    centres, xp = detached(cast(beside(points(init, "init"), x), x.dtype)), namespace(x)
    if tuple(centres.shape[-2:]) != shape[-2:] or not broadcasts_to(centres.shape, shape):
        raise ValueError(f"init must have the shape {shape}, k centres for each cloud, not {tuple(centres.shape)}.")
    if not xp.isfinite(centres).all():
        raise ValueError("Some coordinates of init are NaN or infinite.")
    # A copy, which the result may hold.
    return xp.broadcast_to(centres, shape).reshape(-1, shape[-1]) + 0


def _better(first: Clustering, second: Clustering, samples: Samples) -> Clustering:
    """For each cloud."""
    xp, wins = samples.xp, second.inertia < first.inertia
    return Clustering(
        xp.where(wins[samples.cloud_of_centre][:, None], second.centres, first.centres),
        xp.where(samples.at_points(wins), second.labels, first.labels),
        xp.where(wins, second.inertia, first.inertia),
        np.where(to_host(wins), second.steps, first.steps),
        np.where(to_host(wins), second.converged, first.converged),
    )


@contextmanager
def _watched(progress: bool) -> Iterator[Callable[[str, int], Callable[[str], None]]]:
    """Gives a function that begins a stage of so many steps. That gives one to call with a note after each."""
    if not progress:
        yield lambda name, total: lambda note: None
        return
    try:
        from tqdm.auto import tqdm
    except ImportError:
        raise ImportError('progress=True needs tqdm. Run: pip install "kernfold[progress]"') from None

    with tqdm(desc="kmeans", unit=" steps") as bar:

        def advance(note: str) -> None:
            bar.set_postfix_str(note, refresh=False)
            bar.update()

        def begin(name: str, total: int) -> Callable[[str], None]:
            bar.set_description(name, refresh=False)
            bar.set_postfix_str("", refresh=False)
            bar.reset(total)
            return advance

        yield begin
