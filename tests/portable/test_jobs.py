"""Solves, the ready-made jobs and the pykeops interface."""

import numpy as np
import pytest

import kernfold as kf
from kernfold.keops.numpy import Genred, KernelSolve, LazyTensor, cluster

from .dense import assert_close, assert_smallest, clouds, dense_sqdist, lazy_sqdist, logsumexp, random

ALIASES = ["x = Vi(3)", "y = Vj(3)", "b = Vj(1)"]


def gaussians(x, y):
    return (-lazy_sqdist(x, y)).exp(), np.exp(-dense_sqdist(x, y))


@pytest.mark.parametrize("method", ["cg", "minres"])
def test_a_solve(method):
    x, b = random(200, 3), random(200, seed=1)
    lazy, dense = gaussians(x, x)
    got = kf.linalg.solve(lazy, b, shift=0.1, method=method, rtol=1e-12)
    assert_close(got, np.linalg.solve(dense + 0.1 * np.eye(200), b), slack=1e3)


def test_eigenvalues_and_a_log_determinant():
    x = random(200, 3)
    lazy, dense = gaussians(x, x)
    spectrum = np.linalg.eigvalsh(dense)[::-1]
    assert_close(kf.linalg.eigsh(lazy, 3)[0], spectrum[:3], slack=1e3)
    assert kf.linalg.logdet(lazy, shift=0.1) == pytest.approx(np.log(spectrum + 0.1).sum(), abs=0.5)


def test_neighbours_and_graphs(precision):
    x, y = clouds(150, 200, dtype=precision)
    assert_smallest(kf.ops.knn(x, y, 5), np.sqrt(dense_sqdist(x, y)))
    d2 = dense_sqdist(x, x) + np.diag(np.full(150, np.inf))
    assert_close(kf.ops.knn_graph(x, 3), np.stack([np.argsort(d2)[:, :3].ravel(), np.arange(450) // 3]))
    j, i = kf.ops.radius_graph(x, 0.2)
    assert sorted(zip(i, j, strict=True)) == list(map(tuple, np.argwhere(d2 <= 0.04)))


def test_chamfer_and_densities(precision):
    x, y = clouds(150, 200, dtype=precision)
    d2 = dense_sqdist(x, y)
    assert_close(kf.ops.chamfer(x, y), d2.min(0).mean() + d2.min(1).mean())
    assert_close(kf.ops.kde(x, y, 0.1), logsumexp(-d2 / 0.02, 1) - np.log(200 * (0.02 * np.pi) ** 1.5))


@pytest.mark.parametrize("width", [3, 20])
def test_kmeans_ends_at_a_fixed_point(width):
    x = random(500, width)
    centres, labels, inertia, _, converged = kf.ops.kmeans(x, 6, tol=0)
    assert converged
    assert_close(labels, dense_sqdist(x, centres).argmin(1))
    assert_close(centres, np.stack([x[labels == label].mean(0) for label in range(6)]))
    assert inertia == pytest.approx(dense_sqdist(x, centres).min(1).sum())


def test_lazy_tensors_of_pykeops(precision):
    x, y = clouds(50, 60, dtype=precision)
    lazy, d2 = LazyTensor(x[:, None]).sqdist(LazyTensor(y[None])), dense_sqdist(x, y)
    assert_close((-lazy).exp() @ y, np.exp(-d2) @ y)
    assert_close(lazy.argKmin(3, axis=1), np.argsort(d2)[:, :3])
    assert_close((-lazy).logsumexp(axis=0), logsumexp(-d2, 0)[:, None])


def test_formulas_and_solves_of_pykeops():
    (x, y), b = clouds(50, 50), random(50, 1)
    gauss = np.exp(-dense_sqdist(x, y))
    pull = Genred("Grad(Exp(-SqDist(x,y)) * b, x, e)", [*ALIASES, "e = Vi(1)"], axis=1)
    assert_close(pull(x, y, b, b), 2 * b * ((gauss * b.T)[..., None] * (y - x[:, None])).sum(1))
    got = KernelSolve("Exp(-SqDist(x,y)) * b", ALIASES, "b", axis=1)(x, x, b, alpha=1.0, eps=1e-12)
    assert_close(got, np.linalg.solve(np.exp(-dense_sqdist(x, x)) + np.eye(50), b), slack=1e3)


def test_ranges_of_pykeops():
    points = random(200, 3)
    labels = cluster.grid_cluster(points, 0.5)
    ranges, centres, _ = cluster.cluster_ranges_centroids(points, labels)
    (x, labels), keep = cluster.sort_clusters(points, labels), dense_sqdist(centres, centres) < 0.4
    gauss = Genred("Exp(-SqDist(x,y)) * b", ALIASES, axis=1)
    got = gauss(x, x, x[:, :1], ranges=cluster.from_matrix(ranges, ranges, keep))
    assert not keep.all()
    assert_close(got, (np.exp(-dense_sqdist(x, x)) * keep[np.ix_(labels, labels)]) @ x[:, :1])
