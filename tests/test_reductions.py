import numpy as np
import pytest
import torch
from support import (
    INF,
    NAN,
    as_numpy,
    assert_acts_as_dense,
    assert_close,
    assert_same_derivatives,
    clouds,
    dense_gauss,
    dense_sqdist,
    exact,
    lazy_gauss,
    lazy_sqdist,
    random,
)

import kernfold as kf
from kernfold.runtime.dispatch import launch_for
from kernfold.schedule.plan import Multiprocessors, choose_plan
from kernfold.schedule.plan import gpu as gpu_plans

# Around the edges of vectors, chunks, blocks, tiles and tasks.
SIZES = [(1, 1), (1, 33), (2, 7), (15, 31), (17, 32), (63, 129), (65, 511), (129, 513), (513, 1025), (2100, 2500)]
# Few rows against many columns, which are split between tasks.
SPLIT_SIZES = [(3, 200_001), (600, 20_011)]


def _check_all(scores, dense, values, k, rows=...):
    """`dense` holds only `rows` of the scores."""
    assert_close(scores.sum(axis=-1)[rows], dense.sum(-1))
    assert_close(scores.logsumexp(axis=-1)[rows], dense.logsumexp(-1))
    assert_close((scores.softmax(axis=-1) @ values)[rows], dense.softmax(-1) @ exact(values))
    for name in ("min", "max", "argmin", "argmax"):
        assert_close(getattr(scores, name)(axis=-1)[rows], getattr(np, name)(as_numpy(dense), axis=-1))
    order = np.argsort(as_numpy(dense), axis=-1, kind="stable")[..., :k]
    smallest, indices = scores.kmin(k, axis=-1)
    assert indices.dtype == torch.int64
    assert_close(indices[rows], order)
    assert_close(smallest[rows], np.take_along_axis(as_numpy(dense), order, axis=-1))


@pytest.mark.parametrize(("m", "n"), SIZES + SPLIT_SIZES)
def test_every_reduction_at_every_size(m, n, device, dtype):
    # On a grid, distances are exact in either precision and ties are frequent.
    x, y = ((16 * points).round() / 16 for points in clouds(m, n, dtype=dtype, device=device))
    _check_all(lazy_sqdist(x, y), dense_sqdist(x, y), random(n, 2, dtype=dtype, device=device), min(5, n))


@pytest.mark.parametrize(("m", "n"), [(67, 131), (3, 70_001)])
def test_every_reduction_with_the_unrolled_loops_of_larger_calls(m, n, gpu, dtype, launches, monkeypatch, request):
    monkeypatch.setattr(gpu_plans, "SMALL_CALL", 0)
    launch_for.cache_clear()
    request.addfinalizer(launch_for.cache_clear)
    test_every_reduction_at_every_size(m, n, gpu, dtype)
    assert launches[0].plan.schedule.chunk > 2


@pytest.mark.parametrize(("m", "n", "split"), [(1_013_759, 45, False), (50_687, 20_011, True)])
def test_the_schedules_for_many_rows(m, n, split, device, launches):
    """Smaller problems run one warp a block on the GPU. Only sampled rows are compared, the last ones among them."""
    x, y = ((16 * points).round() / 16 for points in clouds(m, n, dtype=torch.float32, device=device))
    values = random(n, 1, dtype=torch.float32, device=device)
    rows = [*range(0, m, 251), *range(m - 40, m)]
    assert_close((lazy_gauss(x, y) @ values)[rows], dense_gauss(x[rows], y) @ exact(values))
    _check_all(lazy_sqdist(x, y), dense_sqdist(x[rows], y), values, 5, rows)

    on_an_h100 = [choose_plan(launch.problem, launch.extent, Multiprocessors(132)).schedule for launch in launches]
    assert on_an_h100[0].rows_per_lane > 4
    # Splitting would make each kmin list fill again, so there it keeps to one warp a block.
    for schedule in on_an_h100[:-1] if split else on_an_h100:
        assert schedule.rows_per_lane > 1 and schedule.split == split


@pytest.mark.parametrize(("m", "n"), SPLIT_SIZES)
def test_few_rows_are_split_along_the_columns(m, n, device):
    plan = kf.explain(lazy_gauss(*clouds(m, n, device=device)), axis=1)
    assert "merged in order" in plan


@pytest.mark.parametrize("k", [1, 12, 13, 16, 17, 128, 129, 150])
@pytest.mark.parametrize(("m", "n"), [(70, 150), (2, 3_000_000)])
def test_kmin_for_short_and_long_lists(k, m, n, device):
    x, y = ((64 * points).round() for points in clouds(m, n, 2, dtype=torch.float32, device=device))
    want = dense_sqdist(x, y).sort(dim=1, stable=True)
    values, indices = lazy_sqdist(x, y).kmin(k, axis=1)
    assert_close(values, want.values[:, :k])
    assert_close(indices, want.indices[:, :k])


@pytest.mark.parametrize("axis", [1, 2, -3])
@pytest.mark.parametrize("keepdims", [False, True])
def test_batches_trailing_axes_and_either_pair_axis(axis, keepdims, device):
    x, y = random(2, 9, 3, device=device), random(11, 3, seed=1, device=device)
    lazy, dense = kf.rows(x) * kf.cols(y), exact(x)[:, :, None] * exact(y)
    for name in ("sum", "min", "max", "argmin", "argmax"):
        want = getattr(np, name)(as_numpy(dense), axis=axis, keepdims=keepdims)
        assert_close(getattr(lazy, name)(axis=axis, keepdims=keepdims), want)
    assert_close(lazy.logsumexp(dim=axis, keepdim=keepdims), dense.logsumexp(axis, keepdim=keepdims))
    assert_close(lazy.softmax(axis).dense(), dense.softmax(axis))
    for got, want in zip(lazy.kmin(4, axis=axis), dense.topk(4, dim=axis, largest=False), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("axis", [None, (1, 2), (0, 1), (2, 3), (0, 2, 3)])
@pytest.mark.parametrize("keepdims", [False, True])
def test_sums_over_several_axes(axis, keepdims, device):
    x, y = random(2, 9, 3, device=device), random(11, 3, seed=1, device=device)
    want = as_numpy(x[:, :, None] * y).sum(axis=axis, keepdims=keepdims)
    assert_close((kf.rows(x) * kf.cols(y)).sum(axis=axis, keepdims=keepdims), want)


@pytest.mark.parametrize(
    ("x_batch", "y_batch", "b_batch"),
    [((4,), (4,), (4,)), ((3, 1), (1, 4), ()), ((), (), (2, 3)), ((2, 1, 3), (2, 4, 3), (4, 1)), ((70_000,), (), ())],
)
def test_batch_axes_broadcast(x_batch, y_batch, b_batch, device):
    x, y = random(*x_batch, 3, 2, device=device), random(*y_batch, 5, 2, seed=1, device=device)
    b = random(*b_batch, 5, 2, seed=2, device=device)
    assert_close(lazy_gauss(x, y) @ b, dense_gauss(x, y) @ exact(b))
    assert_close(lazy_gauss(x, y).dense(), dense_gauss(x, y))


def test_batches_with_split_columns(device):
    x, y = ((16 * random(*shape, device=device)).round() for shape in [(2, 1, 2, 2), (3, 100_000, 2)])
    assert "merged in order" in kf.explain(lazy_sqdist(x, y), axis=-1)
    _check_all(lazy_sqdist(x, y) / 64, dense_sqdist(x, y) / 64, random(100_000, 1, device=device), 3)


def test_products_on_either_side(device):
    x, y = clouds(9, 11, device=device)
    lazy, dense = lazy_gauss(x, y), dense_gauss(x, y)
    for pair in [(lazy, dense), (lazy.softmax(0), dense.softmax(0)), (lazy.softmax(1), dense.softmax(1))]:
        for shape in [(11,), (11, 1), (11, 70)]:
            b = random(*shape, device=device)
            assert_close(pair[0] @ b, pair[1] @ exact(b))
        for shape in [(9,), (4, 9), (2, 4, 9)]:
            a = random(*shape, device=device)
            assert_close(a @ pair[0], exact(a) @ pair[1])
        assert_close(pair[0].T @ x, pair[1].T @ exact(x))


def test_softmax_times_values_is_one_pass(device):
    x, y = clouds(9, 11, device=device)
    assert "softmax-weighted sum" in kf.explain(lazy_sqdist(x, y).softmax(1), times=y)
    assert "softmax-weighted sum" in kf.explain(lazy_sqdist(x, y).softmax(0).T, times=x)


@pytest.mark.parametrize("temperature", [1e-4, 1e-10, 1e-18])
def test_a_cold_softmax_stays_normalised_in_any_use(temperature, device):
    weights = (-lazy_sqdist(*clouds(100, 80, dtype=torch.float32, device=device)) / temperature).softmax(1)
    for sums in (weights.dense().sum(1), weights.sum(1)):
        assert_close(sums, torch.ones(100), 1e-6)


def test_nested_softmaxes_are_each_normalised_once(device, launches):
    x, y = clouds(6, 7, device=device)
    lazy, dense = lazy_sqdist(x, y), dense_sqdist(x, y)
    for depth in range(8):
        lazy, dense = lazy.softmax(depth % 2), dense.softmax(depth % 2)
    assert_close(lazy.sum(1), dense.sum(1))
    assert len(launches) == 9


def test_an_array_beside_its_own_transpose(device):
    u = random(40, device=device)
    assert_close((kf.rows(u) - 2 * kf.rows(u).T) @ u, (u[:, None] - 2 * u) @ u)


@pytest.mark.parametrize("width", [0, 1, 40, 450])
def test_wide_points(width, device):
    x, y = clouds(37, 41, width, dtype=torch.float32, device=device)
    assert_close(lazy_sqdist(x, y).sum(axis=1), dense_sqdist(x, y).sum(1))


@pytest.mark.parametrize("n", [5, 100, 200_000])
def test_special_values_as_in_dense_code(n, device, dtype):
    huge = torch.finfo(dtype).max
    rows = [
        {0: NAN},
        {n - 1: NAN, n - 2: NAN},
        {1: INF},
        {1: INF, n - 1: -INF},
        {n // 2: -INF, 3: -INF},
        {2: huge},
        {0: -huge},
        {0: -0.0, 1: 0.0, 2: -0.0},
    ]
    matrix = random(len(rows) + 4, n, dtype=dtype)
    for row, entries in enumerate(rows):
        for column, value in entries.items():
            matrix[row, column] = value
    matrix[-4:] = torch.tensor([-INF, INF, NAN, -1e30], dtype=dtype)[:, None]
    lazy = kf.cols(torch.zeros(n, dtype=dtype, device=device)) + matrix.to(device)
    _check_all(lazy, exact(matrix), random(n, 1, dtype=dtype, device=device), 4)


def test_a_row_masked_with_the_lowest_float_has_a_uniform_softmax(device, dtype):
    x, y = clouds(4, 50, dtype=dtype, device=device)
    scores = kf.where(kf.row_index(4) == 2, torch.finfo(dtype).min, -lazy_sqdist(x, y))
    assert_close((scores.softmax(1) @ y)[2], y.mean(0))


@pytest.mark.parametrize("slope", [1e-3, 0.7, 30.0, 1e12])
def test_scores_that_keep_rising(slope, device):
    """The shift of a log-sum-exp trails the scores, so here it is raised again and again."""
    y = slope * torch.arange(5000, dtype=torch.float32, device=device)
    x = torch.tensor([1.0, -1.0, 0.5], device=device)
    lazy, dense = kf.rows(x) * kf.cols(y), exact(x)[:, None] * exact(y)
    values = random(5000, dtype=torch.float32, device=device)
    assert_close(lazy.logsumexp(1), dense.logsumexp(1), 2e-6)
    assert_close(lazy.softmax(1) @ values, dense.softmax(1) @ exact(values), 2e-6)


def test_empty_axes(device):
    x, y = clouds(5, 0, device=device)
    assert_close(lazy_gauss(x, y).sum(axis=1), torch.zeros(5))
    assert_close(lazy_gauss(x, y).logsumexp(axis=1), torch.full((5,), -INF))
    assert_close(lazy_gauss(x, y) @ y, torch.zeros(5, 3))
    assert_close(lazy_gauss(x, y).softmax(1) @ y, torch.zeros(5, 3))
    assert lazy_gauss(x, y).min(axis=0).shape == (0,)
    assert lazy_gauss(x, y).dense().shape == (5, 0)
    assert lazy_gauss(x[None][:0], x).sum(axis=1).shape == (0, 5)


def test_a_formula_of_one_axis_or_none(device):
    x = random(6, 2, device=device)
    assert_close((kf.rows(x) ** 2).sum(axis=1), x**2)
    assert_close((kf.rows(x) ** 2).sum(axis=0), (x**2).sum(0, keepdim=True))
    assert_close((kf.rows(x) + 0 * kf.cols(x) ** 0).sum(axis=1), 6 * x)
    assert_close(kf.cols(x[:1]).exp().argmin(axis=1), torch.zeros(1, 2, dtype=torch.int64))


def test_a_deep_formula_with_hundreds_of_numbers(device):
    """On the GPU they do not fit among a kernel's parameters."""
    x, y = clouds(5, 7, device=device)
    lazy, dense = lazy_sqdist(x, y), dense_sqdist(x, y)
    for step in range(600):
        lazy, dense = abs(lazy - step / 1000), abs(dense - step / 1000)
    assert_close(lazy.sum(axis=1), dense.sum(1))


@pytest.mark.parametrize(("m", "n"), [(40, 1500), (2, 600_000)])
@pytest.mark.parametrize("name", ["kmin", "kmax"])
def test_lists_of_1024(name, m, n, device):
    x, y = ((64 * points).round() for points in clouds(m, n, 2, dtype=torch.float32, device=device))
    want = dense_sqdist(x, y).sort(dim=1, stable=True, descending=name == "kmax")
    for got, expected in zip(getattr(lazy_sqdist(x, y), name)(1024, axis=1), want, strict=True):
        assert_close(got, expected[:, :1024])


@pytest.mark.parametrize("k", [4, 40, 140])
@pytest.mark.parametrize("n", [140, 3_000_000])
def test_lists_of_the_most_extreme_integers(k, n, device):
    for name, worst in (("kmin", 2**63 - 1), ("kmax", -(2**63))):
        y = torch.full((n,), worst, device=device)
        y[-2] = 0
        values, indices = getattr(kf.cols(y), name)(k, axis=1)
        assert values.tolist() == [[0] + [worst] * (k - 1)]
        assert indices.tolist() == [[n - 2, *[j for j in range(k) if j != n - 2][: k - 1]]]


@pytest.mark.parametrize("n", [3000, 1_000_000])
def test_a_product_overflows_only_if_its_result_does(n, device, dtype):
    halves = torch.full((n,), 0.5, dtype=dtype, device=device)
    y, x = torch.cat([halves, 4 * halves]), torch.tensor([1, 2, 0.5, 0, -1, INF, NAN], dtype=dtype, device=device)
    assert_close((kf.rows(x) * kf.cols(y)).prod(1), torch.tensor([1, INF, 0, 0, 1, INF, NAN]))


AVERAGES = {
    "of scalars": lambda s, d, axis: (s.softmax(axis) * d[..., 0].sin()).sum(axis),
    "of vectors": lambda s, d, axis: (d.cos() * s.softmax(axis)[..., None]).sum(axis),
    "of complex numbers": lambda s, d, axis: (s[..., None].softmax(axis) * (1j * d).exp()).sum(axis, keepdims=True),
}


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", AVERAGES)
def test_a_softmax_times_values_of_each_pair_takes_one_pass(name, axis, device, dtype, launches):
    def program(x_i, y_j):
        return AVERAGES[name](-((x_i - y_j) ** 2).sum(-1) * 3, x_i - y_j, axis)

    x, y = clouds(7, 40, dtype=dtype, device=device, grad=True)
    program(kf.rows(x), kf.cols(y))
    assert len(launches) == 1
    assert_acts_as_dense(program, x, y, order=2)


def test_a_softmax_along_another_axis_is_no_average(device):
    x, y = clouds(7, 7, device=device, grad=True)
    assert_acts_as_dense(lambda x_i, y_j: ((x_i * y_j).sum(-1).softmax(0) * (x_i - y_j)[..., 0]).sum(1), x, y)


@pytest.mark.parametrize("average", [lambda w, v: w @ v, lambda w, v: (w[..., None] * kf.cols(v)).sum(1)])
def test_an_average_may_be_changed_in_place(average, device):
    x, y = clouds(7, 8, device=device, grad=True)
    got = average(lazy_sqdist(x, y).softmax(1), y)
    got -= x
    assert_same_derivatives(got, dense_sqdist(x, y).softmax(1) @ exact(y) - exact(x), [x, y], order=2)
