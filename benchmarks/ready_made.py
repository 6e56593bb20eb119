"""Time the jobs of kf.ops beside scikit-learn, SciPy and faiss, on the colours and the patches of two photographs."""

import argparse
import functools
import importlib.util
import math
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from timing import hardware, in_turns, median_seconds

import kernfold as kf

NEIGHBOURS, STEPS, SEEDS, BANDWIDTH, RADIUS = 10, 20, range(5), 0.05, 0.008
# In seconds. A peer that takes longer is timed by the better of two runs, or by one.
SLOW, VERY_SLOW = 1, 5
# Below this, a step of kmeans is mostly Python's time. Such rows are shown, but have no ratio to reach.
LEAST_POINTS = 50_000
# The flat index visits every pair.
MOST_FAISS_PAIRS = 10**9


def is_installed(*modules):
    return all(importlib.util.find_spec(name) for name in modules)


@functools.cache
def population(d):
    """The colours, or the grey patches of 8 by 8, of scikit-learn's photographs. Without it, points in blobs."""
    if not is_installed("sklearn", "PIL"):
        random = np.random.default_rng(0)
        return random.random((100, d))[random.integers(100, size=500_000)] + random.normal(0, 0.05, (500_000, d))
    from sklearn.datasets import load_sample_images

    photos = np.stack(load_sample_images().images) / 255
    if d == 3:
        return photos.reshape(-1, 3)
    return np.lib.stride_tricks.sliding_window_view(photos.mean(-1), (8, 8), (1, 2)).reshape(-1, 64)


def two_samples(n, d, dtype, uniform=False):
    random = np.random.default_rng(0)
    points = random.random((2 * n, d)) if uniform else population(d)[random.permutation(len(population(d)))[: 2 * n]]
    return points.astype(dtype).reshape(2, n, d)


def on(device, *arrays):
    return [torch.from_numpy(each).to(device) if device == "cuda" else each for each in arrays]


def exact(array):
    return torch.as_tensor(array).detach().to("cpu", torch.float64)


def exact_distances(x, y):
    return torch.cdist(exact(x), exact(y), compute_mode="donot_use_mm_for_euclid_dist")


def some(count):
    return slice(None, None, count // 100)


def relative(got, want):
    return float(((exact(got) - want).abs() / want.abs().clamp(min=1e-300)).max())


class Row(NamedTuple):
    """The fastest of `peers` sets the ratio. `others` are only shown. `error` takes our result and that peer's."""

    ours: Callable
    peers: dict[str, Callable]
    error: Callable
    allowed: float = 1e-6
    others: dict[str, Callable] | None = None


def knn(device, n, d, dtype):
    x, y = two_samples(n, d, dtype)
    own, peers, others = on(device, x, y), {}, {}

    def by_sklearn(algorithm):
        from sklearn.neighbors import NearestNeighbors

        return NearestNeighbors(n_neighbors=NEIGHBOURS, algorithm=algorithm, n_jobs=-1).fit(y).kneighbors(x)

    def by_faiss():
        import faiss

        index = faiss.IndexFlatL2(d)
        index.add(y)
        return index.search(x, NEIGHBOURS)

    def error(found, _):
        table = exact_distances(x[some(n)], y)
        want = table.topk(NEIGHBOURS, largest=False).values
        of_indices = table.gather(1, exact(found.indices[some(n)]).long())
        return max(relative(found.distances[some(n)], want), relative(of_indices, want))

    if is_installed("sklearn"):
        algorithms = ["kd_tree"] if d == 3 else ["brute"] if device == "cuda" else ["brute", "kd_tree"]
        peers = {f"scikit-learn, {name}": functools.partial(by_sklearn, name) for name in algorithms}
    if is_installed("faiss") and dtype == "float32" and n * n <= MOST_FAISS_PAIRS:
        others["faiss"] = by_faiss
    return Row(lambda: kf.ops.knn(*own, NEIGHBOURS), peers, error, others=others)


def graph(device, n, d, dtype, radius=None):
    x = two_samples(n, d, dtype)[0]
    (own,) = on(device, x)

    def ours():
        return kf.ops.radius_graph(own, radius, max_num_neighbors=None) if radius else kf.ops.knn_graph(own, NEIGHBOURS)

    def by_sklearn():
        from sklearn.neighbors import kneighbors_graph, radius_neighbors_graph

        return radius_neighbors_graph(x, radius, n_jobs=-1) if radius else kneighbors_graph(x, NEIGHBOURS, n_jobs=-1)

    def error(edges, _):
        """Of the sum of the lengths of a point's edges."""
        sources, targets = exact(edges).long()
        got = torch.bincount(targets, (exact(x)[sources] - exact(x)[targets]).norm(dim=1), n)[some(n)]
        table = exact_distances(x[some(n)], x)
        want = table * (table <= radius) if radius else table.topk(NEIGHBOURS + 1, largest=False).values
        return relative(got, want.sum(1))

    return Row(ours, {"scikit-learn, kd_tree": by_sklearn} if is_installed("sklearn") else {}, error)


def chamfer(device, n, d, dtype):
    x, y = two_samples(n, d, dtype)
    own = on(device, x, y)

    def by_scipy():
        from scipy.spatial import KDTree

        return sum((KDTree(b).query(a, workers=-1)[0] ** 2).mean() for a, b in ((x, y), (y, x)))

    def error(got, peer):
        return relative(got, exact(kf.ops.chamfer(exact(x), exact(y)) if peer is None else peer))

    return Row(lambda: kf.ops.chamfer(*own), {"SciPy, KDTree": by_scipy} if is_installed("scipy") else {}, error)


def sklearn_density(x, y, kernel, algorithm):
    from sklearn.neighbors import KernelDensity

    # Where it can skip nothing, larger leaves suit it better.
    leaf_size = 200 if kernel == "gaussian" else 40
    estimate = KernelDensity(bandwidth=BANDWIDTH, kernel=kernel, algorithm=algorithm, leaf_size=leaf_size)
    return estimate.fit(y).score_samples(x)


def kde(device, n, d, dtype, kernel="gaussian"):
    x, y = two_samples(n, d, dtype)
    own = on(device, x, y)

    def by_sklearn(algorithm):
        # It has no threads of its own, so each core gets a share of the points.
        from joblib import Parallel, delayed

        parts = np.array_split(x, kf.get_num_threads())
        return Parallel(len(parts))(delayed(sklearn_density)(part, y, kernel, algorithm) for part in parts)

    def by_torch():
        scores = (-(torch.cdist(part, own[1]) ** 2) / (2 * BANDWIDTH**2) for part in own[0].split(4096))
        return torch.cat([each.logsumexp(1) for each in scores]).cpu()

    def error(got, _):
        """Of the density, against the largest."""
        reach = exact_distances(x[some(n)], y) / BANDWIDTH
        if kernel == "gaussian":
            want = (-(reach**2) / 2).exp().mean(1) / (2 * math.pi) ** 1.5 / BANDWIDTH**3
        else:
            want = (1 - reach**2).clamp(min=0).mean(1) * 15 / (8 * math.pi) / BANDWIDTH**3
        return float((exact(got[some(n)]).exp() - want).abs().max() / want.max())

    peers = {"torch, dense": by_torch}
    if device == "cpu":
        from joblib import Parallel, delayed

        # The workers start before the clock does.
        Parallel(kf.get_num_threads())(delayed(sklearn_density)(x[:9], y, kernel, "auto") for _ in range(64))
        peers = {f"scikit-learn, {name}": functools.partial(by_sklearn, name) for name in ("kd_tree", "ball_tree")}
    return Row(lambda: kf.ops.kde(*own, BANDWIDTH, kernel), peers, error, 5e-6)


def true_inertia(x, centres):
    return sum(float((torch.cdist(part, exact(centres)).amin(1) ** 2).sum()) for part in exact(x).split(10_000))


def kmeans(device, n, d, dtype, k, is_whole=False, uniform=False):
    """`STEPS` steps from one start, or the whole default call for each of `SEEDS`."""
    x = two_samples(n, d, dtype, uniform)[0]
    start = kf.ops.kmeans(x, k, max_iter=0).centres
    own, own_start = on(device, x, start)

    def ours():
        if is_whole:
            return [kf.ops.kmeans(own, k, seed=seed) for seed in SEEDS]
        return [kf.ops.kmeans(own, k, init=own_start, max_iter=STEPS, tol=0)]

    def by_sklearn(algorithm):
        from sklearn.cluster import KMeans

        if is_whole:
            return [KMeans(k, random_state=seed, algorithm=algorithm).fit(x) for seed in SEEDS]
        return [KMeans(k, init=start, n_init=1, max_iter=STEPS, tol=0, algorithm=algorithm).fit(x)]

    def error(found, fitted):
        """Of the inertia that is reported. A worse clustering than the peer's, or other steps, are wrong outright."""
        truths = [true_inertia(x, each.centres) for each in found]
        if fitted:
            excess = sum(truths) / sum(true_inertia(x, each.cluster_centers_) for each in fitted) - 1
            if excess > (0.1 if is_whole else 0.003) or not (is_whole or found[0].steps >= fitted[0].n_iter_):
                return math.inf
        return max(relative(each.inertia, exact(np.float64(truth))) for each, truth in zip(found, truths, strict=True))

    algorithms = () if not is_installed("sklearn") else ("lloyd",) if device == "cuda" else ("lloyd", "elkan")
    return Row(ours, {f"scikit-learn, {name}": functools.partial(by_sklearn, name) for name in algorithms}, error)


def suite(device):
    """The name of each row, the ratio that it must reach, and the function that sets it up."""

    def row(name, must, job, n, d, dtype="float32", **options):
        title = f"{name}, N = {n:,}, D = {d}" + ", float64" * (dtype == "float64")
        return title, must, functools.partial(job, device, n, d, dtype, **options)

    if device == "cuda":
        yield row("kde", None, kde, 100_000, 3)
        yield row("knn", None, knn, 200_000, 3)
        yield row("knn", None, knn, 30_000, 64)
        yield row("radius_graph", None, graph, 50_000, 3, radius=RADIUS)
        yield row("chamfer", None, chamfer, 200_000, 3)
        yield row("kmeans steps, k = 256", None, kmeans, 100_000, 3, k=256)
        yield row("kmeans steps, k = 64", None, kmeans, 100_000, 64, k=64)
        return
    for dtype in ("float32", "float64"):
        yield row("kde", 5, kde, 20_000, 3, dtype)
    yield row("kde, Epanechnikov", 5, kde, 20_000, 3, kernel="epanechnikov")
    for d, sizes in ((3, (20_000, 200_000)), (64, (5000, 30_000))):
        for n, dtype in ((sizes[0], "float32"), (sizes[1], "float32"), (sizes[1], "float64")):
            yield row("knn", 1, knn, n, d, dtype)
    yield row("knn_graph", None, graph, 200_000, 3)
    yield row("radius_graph", None, graph, 50_000, 3, radius=RADIUS)
    yield row("chamfer", None, chamfer, 200_000, 3)
    for d in (3, 64):
        for n, k, dtype in (
            (10_000, 8, "float32"),
            (10_000, 64, "float32"),
            (30_000, 32, "float32"),
            *((100_000, k, "float32") for k in (8, 64, 256)),
            *((100_000, k, "float64") for k in (8, 64)),
        ):
            yield row(f"kmeans steps, k = {k}", n >= LEAST_POINTS, kmeans, n, d, dtype, k=k)
    for dtype in ("float32", "float64"):
        # No point can be passed over here, so both sides run at the rate of their arithmetic.
        yield row("kmeans steps, uniform, k = 64", None, kmeans, 100_000, 64, dtype, k=64, uniform=True)
    for d in (3, 64):
        for n, k, dtype in (
            (10_000, 8, "float32"),
            (100_000, 8, "float32"),
            (100_000, 64, "float32"),
            (100_000, 64, "float64"),
        ):
            yield row(f"kmeans whole, k = {k}", n >= LEAST_POINTS, kmeans, n, d, dtype, k=k, is_whole=True)


def once(call):
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def fastest(calls):
    """The seconds, name and result of the best."""
    timed = []
    for name, call in calls.items():
        seconds, result = once(call)
        # The first run may have imported the peer, or started its threads.
        for _ in range(2 if seconds < SLOW else seconds < VERY_SLOW):
            seconds = min(seconds, once(call)[0])
        timed.append((seconds, name, result))
    return min(timed, default=(None, "", None))


def measured(title, must, row, device):
    found = row.ours()
    peer_seconds, peer, peer_found = fastest(row.peers)
    other_seconds = fastest(row.others or {})[0]
    if device == "cpu" and peer_seconds < SLOW:
        seconds, peer_seconds = in_turns([(row.ours, device), (row.peers[peer], device)], 3, 0.3, least_runs=1)
    else:
        seconds = median_seconds(row.ours, device, 0.1, least_runs=3)[0]
    error, ratio = row.error(found, peer_found), peer_seconds and peer_seconds / seconds
    passed = error <= row.allowed and (not must or ratio >= must)
    times = [
        f"{1e3 * each:,.{max(2 - int(math.log10(1e3 * each)), 0)}f}" if each else ""
        for each in (peer_seconds, seconds, other_seconds)
    ]
    verdict = f"{ratio:.2f}x" if ratio else ""
    cells = [title, peer, *times[:2], verdict + " FAILED" * (not passed), f"{must:d}x" if must else "", times[2]]
    print(f"| {' | '.join(cells)} | {error:.0e} |", flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "device", nargs="?", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--only", default="", help="the rows whose names hold this")
    options = parser.parse_args()
    if not (rows := [each for each in suite(options.device) if options.only in each[0]]):
        parser.error(f"no row has {options.only!r} in its name")
    if options.device == "cpu" and not is_installed("sklearn", "PIL"):
        parser.error("the ratios on the CPU need scikit-learn and pillow")
    print(
        hardware(options.device)
        + "; points in blobs, for want of the photographs" * (not is_installed("sklearn", "PIL"))
    )
    print("| work | peer | peer, ms | kernfold, ms | ratio | must | faiss, ms | error |")
    print("|---|---|--:|--:|--:|--:|--:|--:|", flush=True)
    passed = [measured(title, must, make(), options.device) for title, must, make in rows]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
