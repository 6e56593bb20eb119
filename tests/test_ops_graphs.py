"""knn_graph and radius_graph, against scikit-learn and dense float64."""

import itertools

import jax
import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.neighbors import kneighbors_graph, radius_neighbors_graph
from support import INF, NAN, assert_close
from test_ops_inputs import colours, host, kind, shuffled_labels, tensor, tumours  # noqa: F401

import kernfold as kf
from kernfold.ops import _radius_graph

# ruff: noqa: F811

CELL = np.array([[2.0, 0, 0], [0.7, 2.2, 0], [0.1, -0.4, 2.5]])


def as_sorted(sources, targets):
    return sorted(zip(targets.tolist(), sources.tolist(), strict=True))


def nearest_edges(x, most, loop, batch=None, radius=INF):
    table = cdist(x, x)
    if batch is not None:
        table[batch[:, None] != batch] = INF
    table[table > radius] = INF
    np.fill_diagonal(table, -1 if loop else INF)
    sources = table.argsort(1, kind="stable")[:, :most]
    targets, places = np.nonzero(np.take_along_axis(table, sources, 1) < INF)
    return np.stack([sources[targets, places], targets])


@pytest.mark.parametrize("loop", [False, True])
def test_knn_graph_as_in_scikit_learn(loop, kind):
    x = tumours().astype(np.float32)
    edges, want = kind.read(kf.ops.knn_graph(kind(x), 6, loop=loop)), kneighbors_graph(x, 6, include_self=loop).tocoo()
    assert edges.dtype == kind.index_dtype and as_sorted(*edges) == as_sorted(want.col, want.row)
    assert_close(edges, nearest_edges(x, 6, loop))
    assert_close(kind.read(kf.ops.knn_graph(kind(x), 6, None, loop, "target_to_source")), edges[::-1])


def test_knn_graph_by_another_metric(tensor):
    want = kneighbors_graph(tumours(), 4, metric="cosine").tocoo()
    assert as_sorted(*kf.ops.knn_graph(tensor(tumours()), 4, metric="cosine")) == as_sorted(want.col, want.row)


@pytest.mark.parametrize("loop", [False, True])
@pytest.mark.parametrize("is_ragged", [False, True])
def test_more_duplicates_than_neighbours_and_small_clouds(loop, is_ragged, kind, monkeypatch):
    x = np.round(colours(300) * 4).astype(np.float32)
    batch = shuffled_labels(200, 1, 3, 96) if is_ragged else None
    labels = None if batch is None else kind(batch)
    assert_close(kind.read(kf.ops.knn_graph(kind(x), 5, labels, loop)), nearest_edges(x, 5, loop, batch))
    for is_crowded in (False, True):
        monkeypatch.setattr(_radius_graph, "_is_crowded", lambda *args, answer=is_crowded: answer)
        edges = kind.read(kf.ops.radius_graph(kind(x), 1, labels, loop, 5))
        assert as_sorted(*edges) == as_sorted(*nearest_edges(x, 5, loop, batch, 1)) and (np.diff(edges[1]) >= 0).all()


@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize("loop", [False, True])
def test_fewer_points_than_neighbours(count, loop, tensor):
    x = tumours()[:count]
    want = nearest_edges(x, 5, loop)
    assert_close(kf.ops.knn_graph(tensor(x), 5, loop=loop), want)
    assert as_sorted(*kf.ops.radius_graph(tensor(x), 100, loop=loop)) == as_sorted(*want)


@pytest.mark.parametrize("loop", [False, True])
def test_radius_graph_as_in_scikit_learn(loop, kind):
    x = colours(1500).astype(np.float32)
    want = radius_neighbors_graph(x.astype(float), 0.03, include_self=loop).tocoo()
    edges = kind.read(kf.ops.radius_graph(kind(x), 0.03, loop=loop, max_num_neighbors=None))
    assert edges.dtype == kind.index_dtype and as_sorted(*edges) == as_sorted(want.col, want.row)
    assert (np.diff(edges[1]) >= 0).all()
    assert_close(kind.read(kf.ops.radius_graph(kind(x), 0.03, None, loop, None, "target_to_source")), edges[::-1])


def test_by_default_a_point_keeps_its_32_nearest(kind):
    x = tumours().astype(np.float32)
    edges = kind.read(kf.ops.radius_graph(kind(x), 0.8))
    assert edges.dtype == kind.index_dtype and np.bincount(edges[1]).max() == 32
    assert as_sorted(*edges) == as_sorted(*nearest_edges(x, 32, False, radius=0.8))


def test_a_limit_does_not_move_the_boundary(kind, monkeypatch):
    monkeypatch.setattr(_radius_graph, "_is_crowded", lambda *args: True)
    # Many are within a rounding of the radius.
    x = (0.1 * np.arange(200)).astype(np.float32)[:, None]
    want = as_sorted(*nearest_edges(x, 200, False, radius=0.2))
    for most in (8, None):
        assert as_sorted(*kind.read(kf.ops.radius_graph(kind(x), 0.2, max_num_neighbors=most))) == want


def test_a_limit_bounds_the_work_when_every_pair_is_in_range(tensor, monkeypatch, pruned):
    monkeypatch.delattr(kf.pairs, "within")
    edges = kf.ops.radius_graph(tensor(colours(20_000), np.float32), 10, max_num_neighbors=4)
    assert edges.shape == (2, 4 * 20_000) and pruned[-1] < 0.2


def test_where_few_are_in_range_the_limit_starts_no_search(tensor, monkeypatch):
    monkeypatch.delattr(_radius_graph, "nearest_nodes")
    assert np.bincount(host(kf.ops.radius_graph(tensor(tumours()), 0.5, max_num_neighbors=20)[1])).max() == 20


def test_radius_graph_in_many_dimensions(tensor):
    x = load_digits().data[:500]
    edges = kf.ops.radius_graph(tensor(x), 25)
    assert as_sorted(*edges) == as_sorted(*nearest_edges(x, 32, False, radius=25))


def test_radius_graph_of_ragged_clouds(kind):
    x, batch = tumours().astype(np.float32), shuffled_labels(300, 1, 268)
    edges = kind.read(kf.ops.radius_graph(kind(x), 0.5, kind(batch), max_num_neighbors=None))
    assert as_sorted(*edges) == as_sorted(*nearest_edges(x, len(x), False, batch, 0.5))


def image_lengths(x, cell, radius, most, loop, pbc=(True,) * 3):
    """For each point, the lengths of its edges."""
    steps = np.array(list(itertools.product(*[range(-4, 5) if is_periodic else [0] for is_periodic in pbc])))
    lengths = np.sort(cdist(x, (x[:, None] + steps @ cell).reshape(-1, 3)))[:, 0 if loop else 1 :][:, :most]
    return [row[row <= radius] for row in lengths]


def assert_same_lengths(x, edges, shifts, centres, want):
    lengths = np.linalg.norm(x[edges[0]] + shifts - x[edges[1]], axis=1)
    assert len(lengths) == sum(map(len, want)) > 0
    for point, row in enumerate(want):
        assert_close(np.sort(lengths[centres == point]), row, 1e-5)


@pytest.mark.parametrize(("most", "loop", "flow"), [(None, False, 1), (40, True, 1), (40, False, 0), (9999, True, 0)])
def test_a_periodic_cell_that_the_radius_spans(most, loop, flow, kind):
    x, pbc = (tumours()[:20] % 2).astype(np.float32), (True, True, False)
    way = ["target_to_source", "source_to_target"][flow]
    found = kf.ops.radius_graph(kind(x), 2.6, None, loop, most, way, cell=CELL, pbc=pbc, return_shifts=True)
    edges, shifts = map(kind.read, found)
    assert_same_lengths(x, edges, shifts, edges[flow], image_lengths(x, CELL, 2.6, most, loop, pbc))
    assert_close(kind.read(kf.ops.radius_graph(kind(x), 2.6, None, loop, most, way, cell=CELL, pbc=pbc)), edges)


def test_a_cell_for_each_cloud_and_its_gradient(tensor):
    x, batch, cells = tumours()[:20] % 2, np.repeat([0, 1], 10), tensor([CELL, 1.2 * CELL.T]).requires_grad_()
    edges, shifts = kf.ops.radius_graph(tensor(x), 2.1, tensor(batch), False, 12, cell=cells, return_shifts=True)
    want = [row for b in (0, 1) for row in image_lengths(x[batch == b], host(cells[b]), 2.1, 12, False)]
    assert_same_lengths(x, host(edges), host(shifts), host(edges[1]), want)
    # The shifts are linear in the cells.
    (gradient,) = torch.autograd.grad((shifts**2).sum(), cells)
    assert_close((gradient * cells).sum(), 2 * (shifts**2).sum(), 1e-10)


def test_a_loop_comes_before_periodic_duplicates(tensor):
    edges = kf.ops.radius_graph(tensor(np.zeros((5, 3))), 1, loop=True, max_num_neighbors=1, cell=CELL)
    assert edges.tolist() == [list(range(5))] * 2


def test_bad_input():
    x = tumours()
    for error, words, call in [
        (ValueError, "flow must be one of", lambda: kf.ops.knn_graph(x, 2, flow="up")),
        (ValueError, "Join the clouds", lambda: kf.ops.knn_graph(x[None], 2)),
        (ValueError, "batch must have the shape", lambda: kf.ops.knn_graph(x, 2, [0, 1])),
        (ValueError, "r must be 0 or more", lambda: kf.ops.radius_graph(x, NAN)),
        (TypeError, "r must be one real number", lambda: kf.ops.radius_graph(x, [1, 2])),
        (ValueError, "max_num_neighbors must be 1", lambda: kf.ops.radius_graph(x, 1, max_num_neighbors=0)),
        (ValueError, "NaN or infinite", lambda: kf.ops.radius_graph(x * INF, 1)),
        (ValueError, "no cell", lambda: kf.ops.radius_graph(x, 1, pbc=True)),
        (ValueError, "for a periodic cell", lambda: kf.ops.radius_graph(x, 1, return_shifts=True)),
        (TypeError, "outside jit", lambda: jax.jit(lambda x: kf.ops.radius_graph(x, 1))(x)),
    ]:
        with pytest.raises(error, match=words):
            call()
