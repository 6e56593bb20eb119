"""Building pair sets, how the restriction travels, and how the work is shared out."""

import copy
import gc
import pickle
import re
import time
import tracemalloc
import weakref
from random import Random

import numpy as np
import pytest
import scipy.sparse
import torch
from pair_cases import CASES, M, N
from support import as_numpy, assert_close, clouds, dense_sqdist, exact, lazy_sqdist, random

import kernfold as kf
from kernfold.frameworks.torch_tools import torch_tools
from kernfold.lazy import terms
from kernfold.sparse import tools


def test_an_edge_index_has_its_sources_first(device):
    h = random(4, 2, device=device)
    pairs = kf.pairs.from_edge_index(torch.tensor([[0, 1, 1, 3], [2, 2, 2, 0]], device=device), shape=4)
    assert (pairs.shape, len(pairs), repr(pairs)) == ((4, 4), 4, "PairSet(edges of shape (4, 4), 4 pairs)")
    assert pairs.indices()[0].device == h.device
    assert_close(kf.cols(h).on(pairs).sum(1), torch.stack([h[3], 0 * h[0], h[0] + 2 * h[1], 0 * h[0]]))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
def test_sparse_matrices_keep_the_order_of_their_values(layout, device):
    matrix, b = scipy.sparse.random_array((30, 20), density=0.2, rng=0).asformat(layout), random(20, 3)
    pairs = kf.pairs.from_sparse(matrix)
    assert_close(pairs.data(matrix.data) @ b.numpy(), matrix @ b.numpy())
    tensor = torch.tensor(matrix.toarray(), device=device).to_sparse(layout=getattr(torch, f"sparse_{layout}"))
    assert_close(kf.pairs.from_sparse(tensor).data(tensor.values()).dense(), matrix.toarray())


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_tensor_may_repeat_entries():
    tensor = torch.sparse_coo_tensor([[1, 0, 1], [2, 0, 2]], [1.0, 2.0, 4.0], (2, 3))
    assert_close(kf.pairs.from_sparse(tensor).data(tensor._values()).dense(), tensor.to_dense())


def test_the_forms_of_keep_agree():
    rows, cols, keep = [[0, 2], [2, 5]], [[0, 1], [1, 3], [4, 6]], np.array([[1, 0, 1], [0, 1, 0]])
    want = np.repeat(np.repeat(np.insert(keep, 2, 0, axis=1), [2, 3], 0), [1, 2, 1, 2], 1)
    for form in (
        keep,
        keep.astype(bool).tolist(),
        np.nonzero(keep),
        scipy.sparse.csr_array(keep),
        scipy.sparse.coo_array(([1, 1, 1, 1, 0], ([0, 0, 1, 1, 1], [0, 2, 1, 1, 2]))),
        torch.tensor(keep).to_sparse(),
    ):
        assert_close(
            np.stack([*map(as_numpy, kf.pairs.blocks(rows, cols, form).indices())]), np.stack(np.nonzero(want))
        )


@pytest.mark.parametrize("seed", range(40))
def test_drawn_blocks_agree_with_their_mask(seed, pieces, device):
    """Each row block has ranges of its own, as in the `ranges` of KeOps. They may be empty, touch or overlap."""
    rng, counts = Random(seed), np.zeros((M, N))
    cuts = sorted(rng.choices(range(M + 1), k=2 * rng.randint(0, 4)))
    rows = rng.sample(list(zip(cuts[::2], cuts[1::2], strict=True)), len(cuts) // 2)
    owners, cols = [], []
    for block, span in enumerate(rows):
        ends = rng.choices(range(0, N + 1, 5), k=2 * rng.randint(0, 4))
        ends = sorted(ends) if seed % 4 else ends
        for pair in zip(ends[::2], ends[1::2], strict=True):
            owners.append(block)
            cols.append(sorted(pair))
            counts[slice(*span), slice(*cols[-1])] += 1
    pairs = kf.pairs.blocks(rows, cols, (owners, range(len(cols))))
    x, y = clouds(M, N, device=device)
    lazy, want = lazy_sqdist(x, y).on(pairs), dense_sqdist(x, y)
    i, j = pairs.indices()
    assert_close(i * N + j, np.repeat(np.arange(M * N), counts.ravel().astype(int)))
    assert_close(lazy.values(), want[i, j])
    for axis in (0, 1):
        assert_close(lazy.sum(axis), (want * torch.tensor(counts)).sum(axis))
        assert_close(lazy.mean(axis), (want * torch.tensor(counts)).sum(axis) / torch.tensor(counts).sum(axis))


@pytest.mark.parametrize("name", CASES)
def test_one_set_serves_every_framework_and_survives_pickling(name, device):
    case, (x, y) = CASES[name](device), clouds(M, N)
    want = dense_sqdist(x, y)[case.rows, case.cols]
    lazy = lazy_sqdist(x.numpy(), y.numpy()).on(case.pairs)
    assert isinstance(lazy.values(), np.ndarray)
    assert_close(lazy.values(device=device), want)
    assert_close(lazy.sum(device=device), want.sum())
    assert_close(pickle.loads(pickle.dumps(lazy)).values(), want)
    assert_close(lazy_sqdist(x.to(device), y.to(device)).on(case.pairs).values(), want)


def test_a_lazy_array_that_was_pickled_without_a_pair_set_opens():
    x = np.arange(3.0)
    lazy = kf.rows(x) * kf.cols(x)
    for term in terms.walk(lazy._term):
        del term.pairs
    assert (pickle.loads(pickle.dumps(lazy)) + 1).sum(1).tolist() == [3, 6, 9]


def test_a_set_keeps_its_own_copy_of_the_indices(device):
    i, labels = torch.tensor([0, 1], dtype=torch.int32, device=device), torch.tensor([1, 0], device=device)
    sets = [kf.pairs.edges(i, i), kf.pairs.segments(labels)]
    i += 10**6
    labels.zero_()
    for pairs in sets:
        pairs.indices()[1].fill_(10**6)
        assert (kf.row_index(2) + kf.col_index(2)).on(pairs).sum(1).tolist() == [0, 2]


@pytest.mark.parametrize("build", [lambda: kf.pairs.edges([0, 1], [1, 1]), lambda: kf.pairs.band(0, 0)])
def test_tables_go_with_their_set(build, launches):
    pairs, x = build(), np.ones(100_000)
    (kf.rows(x) * kf.cols(x)).on(pairs).sum(0)
    table = weakref.ref(launches.pop().itinerary.tables["lanes"])
    gc.disable()
    try:
        del pairs
        # A helper thread lets go of its work a moment after the call returns.
        deadline = time.monotonic() + 10
        while table() is not None and time.monotonic() < deadline:
            time.sleep(0.01)
        assert table() is None
    finally:
        gc.enable()


def test_small_bands_share_their_tables_and_copies_their_set(launches):
    x = np.ones(100)
    for _ in range(2):
        lazy = (kf.rows(x) * kf.cols(x)).on(kf.pairs.band(0, 30))
        lazy.sum(1)
    assert launches[0] is launches[1]
    lazy = lazy_sqdist(x[:, None], x[:, None]).on(kf.pairs.edges([1], [2])) + 1
    assert (copy.deepcopy(lazy) + lazy).values().tolist() == [2]


def test_staggered_blocks_transpose_to_as_few_ranges(launches):
    a, x = np.arange(3000), np.ones(3000)
    pairs = kf.pairs.blocks(np.c_[a, a + 1], np.c_[0 * a, a + 1], (a, a))
    tracemalloc.start()
    try:
        kf.explain((kf.rows(x) * kf.cols(x)).on(pairs), axis=0)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()
    assert_close((kf.rows(x) * kf.cols(x)).on(pairs).sum(0), 3000.0 - a)


def test_the_best_of_all_pairs_takes_no_longer_lists_than_the_rows_have(launches):
    values, indices = kf.rows(np.arange(10.0**5)).on(kf.pairs.edges([5, 0], [2, 1], shape=10**5)).kmin(100)
    assert values[:3].tolist() == [0, 5, np.inf] and indices[:3].tolist() == [1, 500_002, -1]
    assert launches[0].problem.reductions[0].k == 1


def test_the_restriction_passes_through_operations(device):
    case, (x, y) = CASES["band"](device), clouds(M, N, device=device)
    x_i, y_j = kf.rows(x), kf.cols(y)

    def program(a, b, names):
        steps = names.stack([a - b, a * b], -1)[..., 1:, :]
        return names.where(steps > 0, steps, 0.5).softmax(-1).cumsum(-1).norm(2, (-2, -1))

    want = program(exact(x)[case.rows], exact(y)[case.cols], torch)
    assert_close(program(x_i, y_j.on(case.pairs), kf).values(), want)
    assert_close(program(x_i.on(case.pairs), y_j.on(kf.pairs.band(-9, 80)), kf).T.T.values(), want)
    d2, steps = ((x_i - y_j) ** 2).sum(-1), exact(x)[case.rows] - exact(y)[case.cols]
    assert_close(kf.grad(d2.on(case.pairs), x_i).values(), 2 * steps)
    assert_close(kf.einsum("ij,ijd->", d2.on(case.pairs), x_i - y_j), (steps * (steps**2).sum(-1, keepdim=True)).sum())
    # A softmax that is restricted afterwards is still normalised over all pairs.
    assert_close(d2.softmax(1).on(case.pairs).values(), dense_sqdist(x, y).softmax(1)[case.rows, case.cols])
    assert_close(d2[3:, ::2].on(kf.pairs.band(0, 0)).values(), dense_sqdist(x, y)[3:, ::2].diagonal())


def _tasks(launch):
    """The steps of each task of the first stage."""
    tables, (stage, *_) = launch.itinerary.tables, launch.itinerary.stages
    if launch.plan.schedule.walk.by_lists:
        return as_numpy(tables["turns"])[: stage.tasks]
    ranges = as_numpy(tables["ranges"])
    return np.array(
        [np.diff(ranges[a:b, :2].clip(low, high)).sum() for _, _, a, b, low, high in as_numpy(tables["tasks"])]
    )


def _busy_share(launch):
    return launch.extent.pairs / (_tasks(launch).sum() * launch.plan.schedule.rows_per_task)


def test_a_node_with_a_million_edges_is_shared_out(launches, device):
    rng = np.random.default_rng(0)
    i = np.concatenate([rng.integers(0, 50_000, 200_000), np.full(10**6, 123)])
    j, y = rng.integers(0, 50_000, len(i)), random(50_000, dtype=torch.float32, device=device)
    lazy = kf.cols(y).on(kf.pairs.edges(torch.tensor(i, device=device), torch.tensor(j, device=device), shape=50_000))
    assert_close(lazy.sum(1), np.bincount(i, as_numpy(exact(y))[j], 50_000), 3e-7)
    assert lazy.argmax(1)[123] == np.argmax(as_numpy(y))
    assert _tasks(launches[0]).max() < _tasks(launches[0]).sum() / 100 and _busy_share(launches[0]) > 0.8
    assert len(launches[0].itinerary.stages) > 2


def test_a_huge_segment_among_tiny_ones_is_shared_out(launches, device):
    a, b = (np.concatenate([np.arange(1, 300).repeat(3), np.zeros(n, int)]) for n in (200, 300_000))
    x, y = clouds(len(a), len(b), dtype=torch.float32, device=device)
    got = lazy_sqdist(x, y).on(kf.pairs.segments(a, b)).sum(1)
    assert_close(got[::100], (dense_sqdist(x[::100], y) * torch.tensor(a[::100, None] == b)).sum(1))
    assert not launches[0].plan.schedule.walk.by_lists
    assert _tasks(launches[0]).max() < _tasks(launches[0]).sum() / 100 and _busy_share(launches[0]) > 0.7


@pytest.mark.parametrize(
    ("pairs", "by_lists"),
    [
        (lambda n: kf.pairs.band(0, 0), True),
        (lambda n: kf.pairs.band(-100, 100), False),
        (lambda n: kf.pairs.segments(np.arange(n) // 2), True),
        (lambda n: kf.pairs.segments(np.arange(n) // 250), False),
    ],
)
def test_work_follows_the_pairs_kept(pairs, by_lists, launches, device):
    """All 1e12 pairs would take many minutes."""
    x, pairs = torch.ones(10**6, device=device), pairs(10**6)
    lazy = (kf.rows(x) * kf.cols(x)).on(pairs)
    assert lazy.sum(1).double().sum() == launches[0].extent.pairs
    assert launches[0].plan.schedule.walk.by_lists == by_lists and _busy_share(launches[0]) > 0.6
    assert ("a list of columns" if by_lists else "ranges of columns") in kf.explain(lazy, axis=1)


@pytest.mark.parametrize("count", [999, 1000, 20_001])
def test_the_counting_sort_is_stable_and_takes_over_from_numpy(count, monkeypatch):
    calls, run = [], tools.run_routine
    monkeypatch.setattr(tools, "run_routine", lambda *args: (calls.append(args), run(*args)))
    keys = (np.random.default_rng(0).random(2 * count) ** 4 * 700).astype(np.int32)[::2]
    assert_close(tools.HOST.order(keys, 705), np.argsort(keys, kind="stable"))
    assert len(calls) == (count >= 1000)


@pytest.mark.parametrize(("count", "bound"), [(1, 1), (70, 3), (5, 700), (4096, 705), (4097, 705), (9, 40_000)])
def test_few_keys_of_torch_are_sorted_in_one_launch(count, bound, device, monkeypatch):
    calls, run = [], tools.run_routine
    monkeypatch.setattr(tools, "run_routine", lambda *args: (calls.append(args), run(*args)))
    keys = (np.random.default_rng(0).random(count) ** 4 * bound).astype(np.int64)
    order, starts = torch_tools(0 if device == "cuda" else None).grouped(torch.tensor(keys, device=device), bound)
    assert_close(order, np.argsort(keys, kind="stable"))
    assert_close(starts, np.searchsorted(np.sort(keys), np.arange(bound + 1)))
    assert len(calls) == (count <= 4096 and bound < 40_000)


def test_the_cpu_writes_a_band_by_vectors_and_prefetches_unsorted_segments(launches):
    x, y = clouds(M, N)
    for name in ("band", "unsorted segments"):
        case = CASES[name]("cpu")
        assert_close(lazy_sqdist(x, y).on(case.pairs).values(), dense_sqdist(x, y)[case.rows, case.cols])
    band, segments = (launch.source() for launch in launches)
    assert "llvm.masked.store" in band and "scatter" not in band
    # Locality 2 asks for the next line of the result, and 3 for scattered columns.
    localities = re.compile(r"call void @llvm\.prefetch\.p0\(ptr \S+, i32 0, i32 (\d)")
    assert localities.findall(band) == ["2"] * band.count("call void @llvm.masked.store")
    assert "3" in localities.findall(segments)


def test_threads_change_no_bit():
    rng = np.random.default_rng(0)
    x = rng.random((20_000, 3), np.float32)
    i, j = (rng.random((2, 10**6)) ** 4 * len(x)).astype(int)
    results = []
    for threads in (1, 3):
        kf.set_num_threads(threads)
        try:
            sets = [kf.pairs.edges(i, j), kf.pairs.within(x, x, 0.1), kf.pairs.segments(i[: len(x)] // 3000)]
            results.append(np.stack([lazy_sqdist(x, x).on(each).logsumexp(1) for each in sets]))
        finally:
            kf.set_num_threads(None)
    assert results[0].tobytes() == results[1].tobytes()


K = lazy_sqdist(np.ones((4, 2)), np.ones((5, 2)))
EDGES = kf.pairs.edges([0, 3], [4, 1])
BAD = [
    (lambda: K.on(EDGES) + K.on(kf.pairs.edges([0, 3], [4, 1])), ValueError, "different pair sets"),
    (lambda: K.on(EDGES).on(kf.pairs.band(0, 1)), ValueError, "different pair sets"),
    (lambda: (lambda S: S * S.T)(K[:, :4].on(kf.pairs.band(0, 1))), ValueError, "Transpose one"),
    (lambda: K.on(np.ones((4, 5), bool)), TypeError, "kf.where"),
    (lambda: K.T.on(EDGES), ValueError, r"column 4.*\(5, 4\)"),
    (lambda: K.on(kf.pairs.segments([0] * 4)), ValueError, r"\(4, 4\).*does not fit"),
    (lambda: kf.cols(np.ones(5)).on(EDGES).sum(1), ValueError, r"shape=\(M, N\)"),
    (lambda: EDGES.data([1.0, 2.0]) @ np.ones(5), ValueError, r"shape=\(M, N\)"),
    (lambda: kf.cols(np.ones(5)).on(kf.pairs.band(0, 1)).softmax(1) * K, ValueError, "broadcast a softmax"),
    (lambda: K[:1].on(kf.pairs.segments([0], [0] * 5)) * K, ValueError, "does not fit"),
    (lambda: K.on(EDGES)[1:], ValueError, "before .on"),
    (lambda: K[:1].on(kf.pairs.band(0, 1))[0], ValueError, "before .on"),
    (lambda: K.on(EDGES).diagonal(), ValueError, "before .on"),
    (K.values, ValueError, r"\.on\(pairs\)"),
    (lambda: K.on(EDGES).kmin(0, 1), ValueError, "k = 0"),
    (lambda: EDGES.data(np.ones(3)), ValueError, "3 entries.*2 pairs"),
    (lambda: (K * kf.pairs.band(0, 0).data(np.ones(3))).sum(1), ValueError, "3 entries.*4 pairs"),
    (EDGES.shift, ValueError, "no cell"),
    (lambda: kf.pairs.within(np.ones(3), None, 1, [[5]]).shift(np.eye(2)), ValueError, "cell of shape"),
    (lambda: kf.pairs.within(np.ones(3), torch.ones(3), 1), ValueError, "Cannot mix"),
    (lambda: kf.pairs.within(np.ones(3), None, "1"), TypeError, "one real number"),
    (lambda: kf.pairs.edges([0, -1], [0, 0]), ValueError, "row index -1"),
    (lambda: kf.pairs.edges([0], [5], shape=(4, 5)), ValueError, "column index 5"),
    (lambda: kf.pairs.edges(np.array([2**63], np.uint64), [0]), ValueError, "row index"),
    (lambda: kf.pairs.edges([0, 1], [0]), ValueError, r"shape \(2,\)"),
    (lambda: kf.pairs.edges([0.0], [0]), TypeError, "integers, not float64"),
    (lambda: kf.pairs.edges([0], [0], shape=(1, -1)), ValueError, "0 or more"),
    (lambda: kf.pairs.from_edge_index(np.zeros((3, 2), int)), ValueError, r"\(2, n\)"),
    (lambda: kf.pairs.from_sparse(np.eye(2)), TypeError, "kf.pairs.edges"),
    (lambda: kf.pairs.segments([[0, 1]]), ValueError, r"\(n,\)"),
    (lambda: kf.pairs.band(2, 1), ValueError, "lowest"),
    (lambda: kf.pairs.band(0.5, 1), TypeError, "integer"),
    (lambda: kf.pairs.band(0, 1).indices(), ValueError, "shape="),
    (lambda: kf.pairs.blocks([[3, 6], [0, 4]], [[0, 1]], [[1], [0]]), ValueError, r"\[0, 4\] and \[3, 6\] overlap"),
    (lambda: kf.pairs.blocks([[2, 1]], [[0, 1]], [[1]]), ValueError, "start <= stop"),
    (lambda: kf.pairs.blocks([[0, 1]], [[0, 6]], [[1]], shape=(4, 5)), ValueError, "stop <= 5"),
    (lambda: kf.pairs.blocks([[0, 1]], [[0, 1]], ([0], [1])), ValueError, "index 1"),
    (lambda: kf.pairs.blocks([[0, 1]], [[0, 1]], [[1, 1]]), ValueError, r"shape \(1, 1\)"),
    (lambda: K.on(kf.pairs.blocks([[0, 5]], [[0, 1]], [[1]])), ValueError, "row 4"),
]


@pytest.mark.parametrize(("action", "error", "message"), BAD)
def test_bad_input(action, error, message):
    with pytest.raises(error, match=message):
        action()
