"""knn and chamfer, against scikit-learn, SciPy and dense float64."""

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.neighbors import NearestNeighbors
from support import INF, NAN, assert_close, assert_same_derivatives, clouds, dense_sqdist, exact
from test_ops_inputs import colours, host, kind, large, patches, shuffled_labels, tensor, tumours  # noqa: F401

import kernfold as kf

# ruff: noqa: F811

DISTANCES = ["euclidean", "sqeuclidean", "manhattan", "cosine"]


def dense(x, y, metric):
    x, y = exact(x), exact(y)
    if metric == "manhattan":
        return (x[..., None, :] - y[..., None, :, :]).abs().sum(-1)
    if metric == "cosine":
        return 1 - (x / x.norm(dim=-1, keepdim=True)) @ (y / y.norm(dim=-1, keepdim=True)).mT
    if metric == "inner_product":
        return x @ y.mT
    return dense_sqdist(x, y) ** (0.5 if metric == "euclidean" else 1)


@pytest.mark.parametrize("metric", DISTANCES)
def test_digits_as_in_scikit_learn(metric, kind):
    x, y = np.split(load_digits().data, [300])
    found = kf.ops.knn(kind(x, np.float32), kind(y, np.float32), 7, metric)
    distances, indices = map(kind.read, found)
    want, _ = NearestNeighbors(n_neighbors=7, metric=metric, algorithm="brute").fit(y).kneighbors(x)
    table = cdist(x, y, metric.replace("manhattan", "cityblock"))
    assert (distances.dtype, indices.dtype) == (np.float32, kind.index_dtype)
    np.testing.assert_allclose(distances, want, rtol=5e-6)
    np.testing.assert_allclose(np.take_along_axis(table, indices, 1), want, rtol=5e-6)
    if metric != "cosine":
        # These are sums of whole numbers, with many true ties.
        assert_close(indices, table.argsort(1, kind="stable")[:, :7])


def test_the_largest_inner_products_come_first(kind):
    x, y = np.split(load_digits().data - 8, [300])
    products, indices = map(kind.read, kf.ops.knn(kind(x, np.float32), kind(y, np.float32), 7, "inner_product"))
    assert_close(indices, (-x @ y.T).argsort(1, kind="stable")[:, :7])
    assert_close(products, np.take_along_axis(x @ y.T, indices, 1), 1e-7)


@pytest.mark.parametrize("metric", [*DISTANCES, "inner_product"])
def test_derivatives_under_batch_axes(metric, device):
    x, y = clouds(24, 17, device=device, grad=True)
    got = kf.ops.knn(x.reshape(2, 12, 3), y, 4, metric).distances
    want = dense(x.reshape(2, 12, 3), y, metric).topk(4, largest=metric == "inner_product").values
    assert_same_derivatives(got, want, [x, y], order=2, tolerance=1e-8)


def test_a_point_that_finds_itself_and_padding_add_no_gradient(device):
    x, _ = clouds(4, 1, device=device, grad=True)
    distances = kf.ops.knn(x, x, 6).distances
    (got,) = torch.autograd.grad(distances, x, torch.ones_like(distances))
    assert_close(got, torch.autograd.grad(2 * torch.pdist(exact(x)).sum(), x)[0])


@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
def test_ragged_clouds_of_any_labels_are_searched_apart_and_padded(metric, kind):
    x, y = np.split(tumours()[:150].astype(np.float32), [50])
    batch_x, batch_y = 7 * shuffled_labels(20, 25, 5) - 3, 7 * shuffled_labels(90, 3, 0, 7) - 3
    found = kf.ops.knn(kind(x), kind(y), 5, metric, batch_x=kind(batch_x), batch_y=kind(batch_y))
    sign = -1 if metric == "inner_product" else 1
    table = np.where(batch_x[:, None] == batch_y, sign * host(dense(torch.tensor(x), torch.tensor(y), metric)), INF)
    want = np.sort(table)[:, :5]
    assert_close(kind.read(found.distances), sign * want)
    assert_close(kind.read(found.indices), np.where(want < INF, table.argsort(1)[:, :5], -1))


@pytest.mark.parametrize(("m", "n"), [(4, 3), (4, 0), (0, 9)])
def test_too_few_points(m, n, kind):
    x, y = tumours()[:m], tumours()[10 : 10 + n]
    distances, indices = map(kind.read, kf.ops.knn(kind(x, np.float32), kind(y, np.float32), 5))
    table = np.concatenate([cdist(x, y), np.full((m, 5), INF)], 1)
    assert_close(distances, np.sort(table)[:, :5])
    assert_close(indices, np.where(distances < INF, table.argsort(1)[:, :5], -1))


def test_cosine_of_zero_tiny_and_huge_vectors(tensor):
    x = tensor([[0, 0], [3e-30, 0], [0, 3e30]], np.float32).requires_grad_()
    y = tensor([[-1, 0], [0, 0], [1, 0], [0, 0]], np.float32).requires_grad_()
    distances, indices = kf.ops.knn(x, y, 4, "cosine")
    assert distances.tolist() == [[1, 1, 1, 1], [0, 1, 1, 2], [1, 1, 1, 1]]
    assert indices.tolist() == [[0, 1, 2, 3], [2, 1, 3, 0], [0, 1, 2, 3]]
    by_x, by_y = torch.autograd.grad(distances.sum(), (x, y))
    assert by_x.isfinite().all() and by_y.isfinite().all() and not by_x[0].any() and not by_y[1].any()


def test_cosine_resolves_small_angles(tensor):
    angles = np.array([3e-5, 1e-5, 2e-5])
    y = np.stack([np.cos(angles), np.sin(angles)], 1)
    distances, indices = kf.ops.knn(tensor([[1, 0]], np.float32), tensor(y, np.float32), 3, "cosine")
    assert indices.tolist() == [[1, 2, 0]]
    np.testing.assert_allclose(host(distances[0]), np.sort(angles) ** 2 / 2, rtol=1e-4)


@pytest.mark.parametrize("data", [colours, patches])
def test_near_duplicates_far_from_the_origin(data, tensor):
    y = (data(2000) + 1e4).astype(np.float32)
    x = np.nextafter(y[:200], np.float32(INF))
    want = np.sort(cdist(x, y))[:, :3]
    np.testing.assert_allclose(host(kf.ops.knn(tensor(x), tensor(y), 3).distances), want, rtol=1e-6)
    np.testing.assert_allclose(
        host(kf.ops.chamfer(tensor(x), tensor(y), directed=True)), (want[:, 0] ** 2).mean(), 2e-6
    )


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_nan_comes_last(metric, tensor):
    distances, indices = kf.ops.knn(tensor([[1.0, 0]]), tensor([[NAN, 1], [1, 0], [1 / 2, 3]]), 3, metric)
    assert indices.tolist() == [[1, 2, 0]] and distances.isnan().tolist() == [[False, False, True]]


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_large_searches_are_pruned(metric, tensor, large, visited):
    x, y = (colours(large, seed) + 0.01 for seed in (0, 1))
    distances = kf.ops.knn(tensor(x, np.float32), tensor(y, np.float32), 5, metric).distances
    assert len(visited) == 1 and visited[0] < 0.2
    want = np.sort(cdist(x[:40], y, metric.replace("manhattan", "cityblock")))[:, :5]
    assert_close(distances[:40], want, 1e-6)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "inner_product"])
def test_wide_searches_on_the_cpu_go_by_register_blocks(metric, launches):
    kf.ops.knn(*np.split(load_digits().data.astype(np.float32), [300]), 7, metric)
    assert [bool(launch.plan.schedule.registers) for launch in launches] == [True]


@pytest.mark.parametrize(
    "job",
    [
        lambda x, batch: kf.ops.knn(x, x, 3, batch_x=batch, batch_y=batch),
        lambda x, batch: kf.ops.knn_graph(x, 3, batch),
        lambda x, batch: kf.ops.chamfer(x, x, batch_x=batch, batch_y=batch),
        lambda x, batch: kf.ops.kde(x, x, 0.1, batch_x=batch, batch_y=batch),
    ],
)
def test_ragged_batches_visit_only_their_own_pairs(job, tensor, launches):
    job(tensor(tumours()[:500]), tensor(shuffled_labels(*[50] * 10)))
    between_points = [each.extent.pairs for each in launches if each.extent.rows == each.extent.cols == 500]
    assert between_points and set(between_points) == {10 * 50 * 50}


def test_bad_options():
    x = tumours()
    with pytest.raises(ValueError, match=r"metric must be one of .*'inner_product'"):
        kf.ops.knn(x, x, 1, "l2")
    with pytest.raises(ValueError, match="k must be 1 or more"):
        kf.ops.knn(x, x, 0)
    with pytest.raises(TypeError, match="k must be a whole number"):
        kf.ops.knn(x, x, 2.0)
    with pytest.raises(ValueError, match="metric must be one of"):
        kf.ops.chamfer(x, x, "inner_product")
    with pytest.raises(ValueError, match="reduction must be one of"):
        kf.ops.chamfer(x, x, reduction="none")
    with pytest.raises(ValueError, match="must both have points"):
        kf.ops.chamfer(x, x[:0])


def by_scipy(x, y, power=2, p=2):
    return [KDTree(b).query(a, p=p)[0] ** power for a, b in ((x, y), (y, x))]


@pytest.mark.parametrize(("metric", "power", "p"), [("sqeuclidean", 2, 2), ("euclidean", 1, 2), ("manhattan", 1, 1)])
def test_chamfer_as_with_scipy(metric, power, p, kind):
    x, y = colours(3000).astype(np.float32), colours(2000, 1).astype(np.float32) ** 2
    there, back = by_scipy(x, y, power, p)
    for options, want in (
        ({}, there.mean() + back.mean()),
        ({"reduction": "sum"}, there.sum() + back.sum()),
        ({"directed": True}, there.mean()),
    ):
        np.testing.assert_allclose(kind.read(kf.ops.chamfer(kind(x), kind(y), metric, **options)), want, rtol=2e-6)


def test_chamfer_of_ragged_clouds(kind):
    x, y = np.split(tumours()[:300].astype(np.float32), [100])
    batch_x, batch_y = shuffled_labels(60, 0, 1, 30, 9), shuffled_labels(50, 0, 20, 130)
    labels = {"batch_x": kind(batch_x), "batch_y": kind(batch_y)}
    got = kind.read(kf.ops.chamfer(kind(x), kind(y), **labels))
    want = [sum(each.mean() for each in by_scipy(x[batch_x == b], y[batch_y == b])) for b in (0, 2, 3)]
    assert_close(got, [want[0], NAN, *want[1:], NAN])
    sums = kind.read(kf.ops.chamfer(kind(x), kind(y), reduction="sum", batch_size=6, **labels))
    assert sums[[1, 4, 5]].tolist() == [0, INF, 0]


@pytest.mark.parametrize("metric", DISTANCES)
def test_chamfer_derivatives(metric, device):
    x, y = clouds(24, 17, device=device, grad=True)
    table = dense(x.reshape(2, 12, 3), y, metric)
    want = table.amin(-1).mean(-1) + table.amin(-2).mean(-1)
    assert_same_derivatives(kf.ops.chamfer(x.reshape(2, 12, 3), y, metric), want, [x, y], tolerance=1e-9)


def test_chamfer_derivatives_on_ragged_clouds_and_at_0(tensor):
    x, y = clouds(24, 17, device=tensor.device, grad=True)
    batch_x, batch_y = shuffled_labels(20, 4), shuffled_labels(5, 12)
    tables = [dense(x, y, "euclidean")[batch_x == b][:, batch_y == b] for b in (0, 1)]
    want = torch.stack([table.amin(1).mean() + table.amin(0).mean() for table in tables])
    got = kf.ops.chamfer(x, y, "euclidean", batch_x=tensor(batch_x), batch_y=tensor(batch_y))
    assert_same_derivatives(got, want, [x, y])
    assert not torch.autograd.grad(kf.ops.chamfer(x, x.detach(), "euclidean"), x)[0].any()
