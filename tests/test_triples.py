"""Triples and neighbourhoods against plain gathers and sums."""

import gc
import itertools
import pickle
import weakref

import jax
import numpy as np
import pytest
import torch
from aev_reference import neighbours
from support import as_numpy, assert_close, assert_same_derivatives, exact, random
from torch import func

import kernfold as kf

SHAPE = (7, 9, 5)
CELL = [[2.0, 0.1, -0.2], [0.9, 1.7, 0.3], [-0.6, 0.5, 2.4]]

pytestmark = pytest.mark.usefixtures("pieces")


def _indices(count=300, shape=SHAPE):
    """The last of each index is unused, and the first has half of the triples."""
    return [((random(count, seed=at) * 2 - 1).relu() * (length - 1)).long() for at, length in enumerate(shape)]


def _arrays(device, batch=(), width=3):
    return [random(*batch, length, width, seed=10 + length, device=device, grad=True) for length in SHAPE]


def _score(a, b, c):
    return ((a - b) * c).sum(-1).sin()


def _lazy(pairs, a, b, c):
    return _score(kf.rows(a), kf.cols(b), pairs.data(c))


def _summed(values, groups, length):
    return values.new_zeros(*values.shape[:-1], length).index_add(-1, groups, values)


def _gathered(indices, arrays):
    return _score(*(exact(array)[..., index, :] for array, index in zip(arrays, indices, strict=True)))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_sums_to_the_second_derivative_in_all_three_arrays(axis, batch, device):
    indices, arrays, scale = _indices(), _arrays(device, batch), random(1, device=device, grad=True)
    pairs = kf.pairs.triples(*(each.to(device) for each in indices), shape=SHAPE)
    want = _summed(_gathered(indices, arrays) * exact(scale), indices[1 - axis], SHAPE[1 - axis])
    assert_same_derivatives((_lazy(pairs, *arrays) * scale).sum(axis - 2), want, [*arrays, scale], order=2)


def test_a_parameter_joins_the_pass_of_the_data_and_indices_follow_it(device, launches):
    (i, j, k), c, scale = _indices(), _arrays(device)[2], random(3, device=device, grad=True)
    pairs = kf.pairs.triples(i, j, k, shape=SHAPE)
    weight = kf.row_index(SHAPE[0]) + 2 * kf.col_index(SHAPE[1])
    got = (kf.where(weight > 3, (pairs.data(c) * scale).sum(-1).exp(), 0) * weight).sum(1)
    want = _summed(torch.where(i + 2 * j > 3, (exact(c)[k] @ exact(scale)).exp(), 0) * (i + 2 * j), i, SHAPE[0])
    assert_same_derivatives(got, want, [c, scale])
    assert sum(bool(launch.itinerary) for launch in launches) == 2


def test_other_reductions(device):
    indices, arrays = _indices(), _arrays(device)
    pairs, scores = kf.pairs.triples(*indices, shape=SHAPE), _gathered(indices, arrays)
    K, rows = _lazy(pairs, *arrays), [indices[0] == row for row in range(SHAPE[0] - 1)]
    for name in ("mean", "logsumexp", "prod"):
        want = torch.stack([getattr(scores[row] / 9 + 1, name)(0) for row in rows])
        assert_same_derivatives(getattr(K / 9 + 1, name)(1)[:-1], want, arrays)
    want = torch.stack([scores[row].softmax(0) @ exact(arrays[1])[indices[1][row]] for row in rows])
    assert_same_derivatives((K.softmax(1) @ arrays[1])[:-1], want, arrays)
    assert_same_derivatives(K.T.sum(), scores.sum(), arrays)


def test_torch_func_and_jax(device):
    indices, arrays = _indices(), [each.detach() for each in _arrays(device)]
    pairs = kf.pairs.triples(*map(as_numpy, indices), shape=SHAPE)
    want = func.hessian(lambda c: _gathered(indices, [*arrays[:2], c]).sum())(arrays[2])
    assert_close(func.hessian(lambda c: _lazy(pairs, *arrays[:2], c).sum())(arrays[2]), want)
    with jax.enable_x64(True):
        a, b, c = jax.device_put([*map(as_numpy, arrays)], jax.devices(device)[0])
        assert_close(jax.jit(jax.hessian(lambda c: _lazy(pairs, a, b, c).sum()))(c), want)


def test_what_a_set_says_of_itself(device):
    indices = _indices()
    pairs = pickle.loads(pickle.dumps(kf.pairs.triples(*(each.to(device) for each in indices), shape=SHAPE)))
    assert (len(pairs), pairs.shape, pairs.T.shape) == (300, (7, 9), (9, 7))
    assert_close(torch.stack([*pairs.T.indices()[::-1], pairs.data_indices()]), torch.stack(indices))
    assert "300 of 7 kept" in kf.explain(_lazy(pairs, *_arrays(device)), axis=1)
    assert_close(kf.pairs.edges(*indices[:2]).data_indices(), torch.arange(300))
    none = kf.pairs.triples([], [], [], shape=SHAPE)
    assert_same_derivatives(_lazy(none, *(arrays := _arrays(device))).sum(1), torch.zeros(7).double(), arrays)


def test_a_compiled_function_leaves_triples_outside_its_graphs():
    torch._dynamo.reset()
    indices, arrays = _indices(), _arrays("cpu")

    def total(*arrays):
        return _lazy(kf.pairs.triples(*indices, shape=SHAPE), *arrays).sum(1)

    want = _summed(_gathered(indices, arrays), indices[0], SHAPE[0])
    assert_same_derivatives(torch.compile(total, backend="aot_eager")(*arrays), want, arrays)
    with pytest.raises(NotImplementedError, match="outside the graph"):
        torch.jit.trace(total, arrays)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda K, pairs: K.values(), "no .values"),
        (lambda K, pairs: K.dense(), "no .values"),
        (lambda K, pairs: K.argmin(1), "no minima"),
        (lambda K, pairs: (K * random(7, 9)).sum(1), "a value for each pair"),
        (lambda K, pairs: pairs.data(random(300, 3)), "300 entries .* reads 5"),
        (lambda K, pairs: kf.pairs.triples([0], [0], [5], shape=SHAPE), "data index 5"),
        (lambda K, pairs: kf.pairs.triples([0], [0], [0, 1], shape=SHAPE), r"k must have the shape \(1,\)"),
        (lambda K, pairs: kf.pairs.triples([0], [0], [0], shape=(7, 9)), r"\(M, N, L\)"),
        (lambda K, pairs: kf.pairs.neighbourhoods(random(4), 1), r"\(clouds, points, D\)"),
        (lambda K, pairs: kf.pairs.neighbourhoods(random(4, 3), 1, angle_radius=2), "within the radius"),
        (lambda K, pairs: kf.pairs.neighbourhoods(random(4, 3), 1, num_species=0), "1 or more"),
        (lambda K, pairs: kf.pairs.neighbourhoods(random(4, 3), 1).angles, "no angles"),
        (lambda K, pairs: kf.pairs.neighbourhoods(random(4, 3), 1).vectors(random(5, 3)), r"shape \(4, 3\)"),
        (lambda K, pairs: kf.pairs.neighbourhoods(random(4, 3), 1).vectors(cell=CELL), "no cell"),
        (lambda K, pairs: kf.pairs.neighbourhoods(random(4, 3), 1, CELL).vectors(cell=[CELL] * 2), "a cell of shape"),
    ],
)
def test_bad_input(call, message):
    pairs = kf.pairs.triples(*_indices(), shape=SHAPE)
    with pytest.raises(ValueError, match=message):
        call(_lazy(pairs, *_arrays("cpu")), pairs)


def _edge_term(d):
    return (d * d).sum(-1).cos() + d[..., 0]


def _angle_term(first, second):
    """It tells the two edges apart."""
    return (first * second).sum(-1).sin() * (first[..., 1] + 2)


def _grouped_densely(species, x, cell, radius, angle_radius, count):
    """Edges of one species come in no promised order, so their angles are taken both ways."""
    edges, angles = [], []
    for d, kinds in neighbours(species.cpu(), exact(x), None if cell is None else exact(cell), [True] * 3, radius):
        edges += [_edge_term(d[kinds == kind]).sum() for kind in range(count)]
        inner = [d[(kinds == kind) & (d.norm(dim=1) <= angle_radius)] for kind in range(count)]
        for a, b in itertools.combinations_with_replacement(range(count), 2):
            terms = _angle_term(inner[a][:, None], inner[b])
            angles.append(terms.sum() - (a == b) * terms.diagonal().sum())
    return torch.cat([torch.stack(edges), torch.stack(angles)])


def _grouped(around, vectors, count):
    first, second = kf.cols(vectors), around.angles.data(vectors)
    is_alike = [a == b for a, b in itertools.combinations_with_replacement(range(count), 2)]
    forth, back = (_angle_term(*both).sum(1).reshape(-1, len(is_alike)) for both in ((first, second), (second, first)))
    angles = forth + back * torch.tensor(is_alike, device=back.device)
    return torch.cat([_edge_term((first + around.edges.data(vectors)) / 2).sum(1), angles.flatten()])


@pytest.mark.parametrize(("periodic", "index_dtype"), [(False, "int32"), (True, "int32"), (True, "int64")])
def test_edges_and_angles_by_species(periodic, index_dtype, device, monkeypatch, launches):
    monkeypatch.setattr("kernfold.sparse.neighbourhoods.index_dtype", lambda _: index_dtype)
    x, species = (random(25, 3) * 3).to(device).requires_grad_(), (random(25, seed=1) * 4).long().to(device) - 1
    cell = torch.tensor(CELL, dtype=torch.float64, device=device, requires_grad=True) if periodic else None
    around = kf.pairs.neighbourhoods(x, 1.9, cell, angle_radius=1.2, species=species, num_species=3)
    want = _grouped_densely(species, x, cell, 1.9, 1.2, 3)
    assert_same_derivatives(_grouped(around, around.vectors(), 3), want, [x, *[cell] * periodic], order=2)
    assert {launch.plan.schedule.index_dtype for launch in launches if launch.itinerary} == {index_dtype}


@pytest.mark.parametrize("width", [1, 2, 5])
def test_the_edges_are_those_of_within_in_any_dimension(width, device):
    x = random(2, 150, width, device=device)
    around, flat = kf.pairs.neighbourhoods(x, radius := 0.1 * width, angle_radius=radius), x.flatten(0, 1)
    (edge, j), i, vectors = around.ends.indices(), around.ends.data_indices(), around.vectors()
    is_near = torch.block_diag(*((exact(x)[:, None] - exact(x)[:, :, None]).norm(dim=-1) <= radius)).fill_diagonal_(0)
    assert sorted(torch.stack([i, j], 1).tolist()) == is_near.nonzero().tolist()
    assert_close(vectors[edge], flat[j] - flat[i])
    assert len(edge) <= len(vectors) <= len(edge) * 9 / 8 + 64 and not vectors[len(edge) :].any()
    counts = is_near.sum(1)
    assert len(around.angles) == (counts * (counts - 1)).sum() // 2
    assert_close(kf.cols(vectors[:, 0].abs() + 1).sign().on(around.edges).mean(1).isnan(), counts == 0)


def test_neighbourhoods_serve_numpy_jax_other_points_and_pickles(device):
    x, moved, species = random(20, 3) * 2, random(20, 3) * 2 + 0.01, torch.zeros(20, dtype=torch.long)
    around = pickle.loads(pickle.dumps(kf.pairs.neighbourhoods(x.numpy(), 1.1, np.array(CELL))))
    cell = torch.tensor(CELL, dtype=torch.float64)
    want = _grouped_densely(species, moved.requires_grad_(), cell, 1.1, 0, 1)[:20]

    def total(x, cell):
        return _edge_term(kf.cols(around.vectors(x, cell))).on(around.edges).sum(1)

    assert_close(total(None, None), want)
    assert_same_derivatives(total(moved.to(device), cell.to(device)), want, [moved])
    with jax.enable_x64(True):
        own = jax.device_put([as_numpy(moved), np.array(CELL)], jax.devices(device)[0])
        assert_close(jax.jit(jax.grad(lambda *own: total(*own).sum()))(*own), torch.autograd.grad(want.sum(), moved)[0])


@pytest.mark.parametrize("library", ["numpy", "cupy"])
def test_neighbourhoods_from_the_host_go_through_the_gpu(library, gpu):
    around = kf.pairs.neighbourhoods(pytest.importorskip(library).asarray(random(50, 3).numpy()), 0.4)
    terms = _edge_term(kf.cols(around.vectors())).on(around.edges)
    want = _grouped_densely(torch.zeros(50).long(), random(50, 3), None, 0.4, 0, 1)[:50]
    assert_close(terms.sum(1, device=gpu).tolist(), want)


def test_a_prepared_sum_takes_any_set_of_its_shape_and_keeps_none(device):
    built = []
    total, arrays = kf.prepare(lambda *inputs: built.append(1) or _lazy(*inputs), "sum", 0), _arrays(device)
    for count in (300, 40):
        pairs = kf.pairs.triples(*(indices := _indices(count)), shape=SHAPE)
        want = _summed(_gathered(indices, arrays), indices[1], SHAPE[1])
        assert_same_derivatives(total(pairs, *arrays), want, arrays)
        held = weakref.ref(pairs._pairs.source)
        del pairs
        gc.collect()
        assert held() is None
    assert len(built) == 1
    with pytest.raises(ValueError, match="needs data of 6 entries, not 5"):
        total(kf.pairs.triples(*indices, shape=(7, 9, 6)), *arrays)


def test_a_prepared_reduction_takes_other_sets(device):
    a, b, _ = _arrays(device)
    distances = (exact(a)[:, None] - exact(b)).norm(dim=-1)

    def formula(pairs, a, b):
        return (kf.rows(a) - kf.cols(b)).norm(axis=-1).on(pairs)

    nearest = kf.prepare(formula, "min", 1)
    for k in (1, 3):
        mask = torch.ones(7, 9).triu().tril(k) > 0
        for pairs in (kf.pairs.band(0, k), kf.pairs.edges(*mask.nonzero().T), kf.pairs.edges(*mask.T.nonzero().T).T):
            assert_same_derivatives(nearest(pairs, a, b), distances.where(mask, np.inf).amin(1), [a, b])
    with pytest.raises(ValueError, match="does not fit"):
        nearest(kf.pairs.edges([0], [9]), a, b)
    with pytest.raises(ValueError, match="no minima"):
        nearest(kf.pairs.triples([0], [0], [0], shape=SHAPE), a, b)
    with pytest.raises(ValueError, match="no mean"):
        kf.prepare(formula, "mean", 1)(pairs, a, b)
