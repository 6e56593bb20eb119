"""Block-sparse ranges, and the helpers that build them."""

import numpy as np
import pykeops
import pytest
import torch
from pykeops.torch import Genred, Vi, Vj, cluster
from support import INF, NAN, assert_close, assert_same_derivatives, clouds, dense_gauss, exact, random

from kernfold.keops._core import ranges as ranges_module
from kernfold.keops.torch._arrays import ARRAYS

# Out of order and overlapping. Row 6 is in no block, and the block of row 5 has no columns.
VISITS = {(0, 2): [(5, 8), (0, 2), (1, 3)], (5, 6): [], (2, 5): [(7, 8), (3, 3), (2, 4)]}


def ranges_of(visits, device="cpu", dtype=torch.int32):
    """The second half is for another set, so that a mix-up shows."""
    ends = np.cumsum([len(each) for each in visits.values()])
    tables = [[*visits], ends, [span for each in visits.values() for span in each], [[1, 3]], [1], [[2, 6]]]
    return tuple(torch.tensor(each, dtype=dtype, device=device) for each in tables)


def columns_of(visits, row):
    spans = next((spans for (start, stop), spans in visits.items() if start <= row < stop), [])
    return [column for start, stop in spans for column in range(start, stop)]


def test_sums_count_each_visit(device, launches):
    x, y = clouds(7, 8, device=device, grad=True)
    counts = torch.tensor([[columns_of(VISITS, i).count(j) for j in range(8)] for i in range(7)])
    kernel, dense = (-Vi(x).sqdist(Vj(y))).exp(), dense_gauss(x, y)
    kernel.ranges = ranges_of(VISITS, device)
    assert_same_derivatives(kernel @ y, (dense * counts) @ exact(y), [x, y], order=2)
    assert_close((kernel * 2).t().sum(0), 2 * (dense * counts).sum(1, True))
    assert_close(kernel.sum(0), dense[2:6].sum(0)[:, None] * torch.tensor([0, 1, 1, 0, 0, 0, 0, 0])[:, None])
    assert all(launch.itinerary for launch in launches)
    assert_close(kernel.sum(1, ranges=None), dense.sum(1, True))


@pytest.mark.parametrize("at_once", [2**22, 3])
@pytest.mark.parametrize(
    "visits", [VISITS, {(0, 3): [(1, 2), (4, 8)], (4, 7): [(2, 4)]}], ids=["any order", "ascending"]
)
def test_ties_go_to_the_first_column_visited(visits, at_once, device, monkeypatch):
    monkeypatch.setattr(ranges_module, "_COLUMNS_AT_ONCE", at_once)
    x, y = (random(n, 2, seed=n, device=device).mul(2).round().requires_grad_() for n in (7, 8))
    lazy, dense = Vi(x) * Vj(y), exact(x)[:, None] * exact(y)
    lazy.ranges = ranges_of(visits, device)
    values, indices = torch.full((7, 4, 2), INF, dtype=x.dtype), torch.zeros(7, 4, 2, dtype=torch.int64)
    for row in range(7):
        columns = torch.tensor(columns_of(visits, row), dtype=torch.int64)
        found, order = (each[:4] for each in dense[row, columns].sort(dim=0, stable=True))
        values[row, : len(order)], indices[row, : len(order)] = found, columns[order]
    for got, want in [
        (lazy.Kmin_argKmin(4, 1), (values, indices)),
        (lazy[1].Kmin_argKmin(4, 1), (values[..., 1], indices[..., 1])),
        (lazy.min_argmin(1), (values[:, 0], indices[:, 0])),
        (((-lazy).max(1), (-lazy).argmax(1)), (-values[:, 0], indices[:, 0])),
    ]:
        assert_close(got[0], want[0])
        assert_close(got[1], want[1])
    assert_same_derivatives(lazy.Kmin(4, 1), values, [x, y])


def test_rows_without_terms(device):
    x, y = clouds(7, 8, 1, device=device, grad=True)
    score = Vi(x) * Vj(y)
    score.ranges = ranges_of(VISITS, device)
    average = score.sumsoftmaxweight(Vj(y), 1)
    assert_close(torch.cat([score.sum(1), score.logsumexp(1), average], 1)[5:], [[0, -INF, NAN]] * 2)
    seen = exact(y)[columns_of(VISITS, 2)]
    assert_same_derivatives(average[2:5], (exact(x)[2:5] * seen.T).softmax(1) @ seen, [x, y])
    score.ranges = ranges_of({(0, 7): []}, device)
    assert not score.argKmin(2, 1).any() and not score.sum(1).any()


def test_equal_ranges_are_built_once_and_changed_ones_again(monkeypatch):
    built, blocks = [], ranges_module.kf.pairs.blocks
    monkeypatch.setattr(ranges_module.kf.pairs, "blocks", lambda *a, **k: built.append(1) or blocks(*a, **k))
    count, y = Genred("y", ["x = Vi(1)", "y = Vj(1)"], axis=1), torch.ones(11, 1)
    for ranges in (ranges_of({(0, 9): [(0, 10)]}), ranges_of({(0, 9): [(0, 10)]}, dtype=torch.int64)):
        assert count(y, y, ranges=ranges)[0] == 10 and len(built) == 1
    ranges[2].numpy()[0, 1] = 4
    assert count(y, y, ranges=ranges)[0] == 4


def test_ranges_under_torch_func():
    x, y = clouds(7, 8)
    ranges = ranges_of({(0, 7): [(2, 5)]})
    gradient = torch.func.vmap(torch.func.grad(lambda x: (Vi(x) | Vj(y)).sum(1, ranges=ranges).sum()))(x[None])
    assert_close(gradient[0], y[2:5].sum(0).expand(7, 3))


@pytest.mark.parametrize(
    ("half", "words"),
    [
        (([[0, 7]], [0, 1], [[0, 8]]), "no leading 0"),
        (([[0, 7]], [2], [[0, 8]]), "slices_i"),
        (([[0, 7]], [1], [[0, 9]]), r"redranges_j has the range \[0, 9\]"),
        (([[-1, 7]], [1], [[0, 8]]), "ranges_i has the range"),
        (([[0, 4], [3, 7]], [1, 1], [[0, 8]]), "overlap"),
        (([[0.0, 7.0]], [1], [[0, 8]]), "must hold integers"),
        (([0, 7], [1], [[0, 8]]), r"shape \(n, 2\)"),
        (([[0, 7]], [1]), "six arrays"),
    ],
)
def test_bad_ranges_are_refused(half, words):
    x, y = clouds(7, 8)
    with pytest.raises(ValueError, match=words):
        (Vi(x) | Vj(y)).sum(1, ranges=tuple(map(torch.tensor, half * 2)))


def test_two_formulas_must_agree_on_their_ranges():
    x, y = map(Vi, clouds(7, 7))
    x.ranges, y.ranges = ranges_of(VISITS), ranges_of(VISITS)
    assert (x * y).ranges is not None
    y.ranges = cluster.swap_axes(y.ranges)
    with pytest.raises(ValueError, match="different ranges"):
        x * y


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_the_cluster_helpers(framework, device):
    module, points, mass = getattr(pykeops, framework).cluster, random(200, 2).numpy() - 0.3, random(200).numpy()
    x, weights = (torch.tensor(each, device=device) if framework == "torch" else each for each in (points, mass))
    cells = np.floor((points - points.min(0) * (framework == "torch")) / 0.25)
    want = np.unique(cells, axis=0, return_inverse=True)[1].ravel()
    labels, members = module.grid_cluster(x, 0.25), want == np.arange(want.max() + 1)[:, None]
    assert str(labels.dtype).endswith("int32" if framework == "torch" else "int64")
    assert_close(labels, want)
    ranges, centroids, totals = module.cluster_ranges_centroids(x, labels, weights)
    assert_close(totals, members @ mass)
    assert_close(centroids, members * mass @ points / (members @ mass)[:, None])
    assert_close(module.cluster_centroids(x, labels), members @ points / members.sum(1)[:, None])
    assert_close(module.cluster_ranges_centroids(x, labels)[2], members.sum(1) * 1.0)
    (by_label,), sorted_labels = module.sort_clusters([x], labels)
    assert_close(by_label, points[want.argsort(kind="stable")])
    for label, (start, stop) in enumerate(ranges.tolist()):
        assert stop - start == members[label].sum() and (sorted_labels[start:stop] == label).all()
    keep = centroids[:, :1] < centroids[:, 1]
    lazy = getattr(pykeops, framework).Vi(by_label) | getattr(pykeops, framework).Vj(by_label)
    lazy.ranges = module.from_matrix(ranges, ranges, keep)
    masked = (by_label @ by_label.T) * keep[sorted_labels][:, sorted_labels]
    assert_close(lazy.sum(1)[:, 0], masked.sum(1))
    assert_close(lazy.sum(0)[:, 0], masked.sum(0))


def test_cells_never_collide():
    x = torch.tensor([[0, 0, 0], [0, 0, 1024], [0, 1, 0], [1e15, 1e15, 1e15], [1e15, 1e15, 0]], dtype=torch.float64)
    assert cluster.grid_cluster(x, 1).tolist() == [0, 1, 2, 4, 3]
    assert cluster.grid_cluster(x[:0], 1).tolist() == []
    with pytest.raises(NotImplementedError):
        cluster.grid_cluster(x.repeat(1, 2), 1)
    with pytest.raises(ValueError, match="not finite"):
        cluster.grid_cluster(x, 0)


def test_weights_have_a_floor_in_torch():
    _, centroids, totals = cluster.cluster_ranges_centroids(torch.eye(2), torch.tensor([0, 0]), torch.zeros(2))
    assert centroids.tolist() == [[0.5, 0.5]] and totals.item() == pytest.approx(2e-9)


def test_ranges_on_a_gpu_are_read_only_when_they_change(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(ARRAYS, "edits", lambda array: array._version)
    reads, read = [], ARRAYS.read
    monkeypatch.setattr(ARRAYS, "read", lambda array: reads.append(1) or read(array))
    ones, ranges = torch.ones(8, 1, device=device), ranges_of({(0, 1): [(0, 3)]}, device)
    counts = [(Vi(ones) * Vj(ones)).sum(1, ranges=ranges)[0].item() for _ in range(2)]
    assert (counts, len(reads)) == ([3, 3], 3)
    ranges[2][0, 1] = 5
    assert (Vi(ones) * Vj(ones)).sum(1, ranges=ranges)[0].item() == 5
    known = {key for key in ranges_module._unread if id(ranges[0]) in key}
    del ranges
    assert known and not known & ranges_module._unread.keys()
