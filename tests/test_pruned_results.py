"""Pruned sums keep the accuracy contract, and pruned selections keep every bit. Each test sees tiles skipped."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pruning_cases import (
    COMPACT,
    KERNELS,
    SHAPES,
    SPECIAL,
    assert_same_bits,
    assert_within_contract,
    both_sides,
    points,
    sqdist,
)
from support import INF, assert_close, assert_same_derivatives, dense_sqdist, exact, lazy_sqdist, random

import kernfold as kf

M, N, S = 1001, 2003, 0.015625
SINGLE = {"dtype": torch.float32}
GAUSS = KERNELS["Gaussian"]


def assert_skipped(shares, calls=1, most=0.75):
    assert len(shares) == calls and max(shares) < most, shares


def kernels(name, x, y, s=S):
    return [KERNELS[name](*both_sides(x, y, lazy), s) for lazy in (True, False)]


def unpruned(function):
    with kf.pruning(False):
        return function()


@pytest.mark.parametrize("name", KERNELS)
def test_products(name, dtype, device, pruned):
    x, y = points("even", M, N, 2, dtype=dtype, device=device)
    b = random(N, 2, seed=3, dtype=dtype, device=device) - 0.5
    lazy, dense = kernels(name, x, y)
    assert_within_contract(lazy @ b, dense[..., None] * exact(b), axis=1, floor=10 * (name in COMPACT))
    assert_skipped(pruned, 1, 0.95 if name == "periodic" else 0.75)


@pytest.mark.parametrize("name", KERNELS)
def test_gradients(name, device, pruned):
    x, y = points("even", 900, 1000, 2, device=device, grad=True)
    b, s = random(1000, device=device, grad=True), torch.tensor(S, dtype=x.dtype, device=device, requires_grad=True)
    lazy, dense = KERNELS[name](*both_sides(x, y, True), s), KERNELS[name](*both_sides(x, y, False), exact(s))
    assert_same_derivatives(lazy @ b, dense @ exact(b), [x, y, b, s], tolerance=1e-9)
    assert_skipped(pruned, 3, 0.95 if name == "periodic" else 0.75)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_the_matern_op_to_second_order(nu, device, pruned):
    x, y = points("even", 900, 1000, 2, device=device, grad=True)
    r = (2 * nu * dense_sqdist(x, y)).sqrt() * 256
    dense = {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + r**2 / 3}[nu] * (-r).exp()
    assert_same_derivatives(kf.matern(lazy_sqdist(x, y) * 256**2, nu).sum(1), dense.sum(1), [x, y], 2, 1e-7)
    assert len(pruned) >= 7 and max(pruned) < 0.75


@pytest.mark.parametrize("shape", SHAPES)
def test_gradients_keep_the_contract_row_by_row(shape, device, pruned):
    x, y = points(shape, M, N, device=device, grad=True, **SINGLE)
    b = (random(N, device=device, **SINGLE) - 0.5).requires_grad_()
    upstream = random(M, seed=7, device=device, **SINGLE) - 0.5
    lazy, dense = kernels("Gaussian", x, y)
    (got := lazy @ b).backward(upstream)
    weighted = dense * exact(upstream)[:, None]
    pull = (weighted * exact(b))[..., None] * (exact(y) - exact(x)[:, None]) / S**2
    for result, terms, axis in [
        (got, dense * exact(b), 1),
        (x.grad, pull, 1),
        (y.grad, -pull, 0),
        (b.grad, weighted, 0),
    ]:
        assert_within_contract(result, terms, axis)
    assert_skipped(pruned, 3)


def test_an_outlier_whose_terms_are_all_tiny(device, pruned):
    x, y = points("even", M, N, 2, device=device, **SINGLE)
    x[7] = torch.tensor([1 + 11 * S, 0.5])
    lazy, dense = kernels("Gaussian", x, y)
    got = lazy.sum(1)
    assert 1e-35 < got[7] < 1e-25 and abs(got[7].item() / dense[7].sum() - 1) < 1e-4
    assert_skipped(pruned)


def test_a_distant_point_with_a_huge_weight(device, pruned):
    x, y = points("even", M, N, 2, device=device, **SINGLE)
    b = torch.ones(N, device=device)
    b[11] = 1e20
    lazy, dense = kernels("Gaussian", x, y)
    terms = dense * exact(b)
    assert ((dense[:, 11] < 1e-15) & (terms[:, 11] > 0.1)).any()
    assert_within_contract(lazy @ b, terms)
    assert_skipped(pruned)


def test_each_column_of_a_product_has_its_own_scale(device, pruned):
    x, y = points("even", M, N, 2, device=device)
    b = torch.stack([torch.ones_like(y[:, 0]), 1e-30 * (y[:, 0] < 0.1), 0 * y[:, 0]], 1)
    lazy, dense = kernels("Gaussian", x, y, S / 2)
    assert_within_contract(lazy @ b, dense[..., None] * exact(b), axis=1)
    assert_skipped(pruned)


@pytest.mark.parametrize("rtol", [None, 1e-3])
def test_many_terms_that_are_each_too_small_count_together(rtol, device, pruned):
    """Beside one term of 1, each of 20,000 is a thousandth of the tolerance. As many again are negligible."""
    level = (rtol or 1.2e-7) / 1000
    y = torch.cat([torch.zeros(1), torch.full((20_000,), -math.log(level)), torch.full((20_000,), 60)]).to(device)
    got = (-(kf.rows(0 * y[:2]) - kf.cols(y)).abs()).exp().sum(1, rtol=rtol)[0]
    assert abs(got.item() - 1 - 20_000 * level) < 0.1 * 20_000 * level
    assert_skipped(pruned)


@pytest.mark.parametrize("reduction", ["product", "logsumexp", "softmax"])
def test_a_tolerance_is_kept_and_skips_more(reduction, device, pruned):
    x, y = points("even", M, 20 * N, 2, device=device)
    v, scores, t = random(20 * N, device=device), -lazy_sqdist(x, y) / (8 * S**2), -dense_sqdist(x[:50], y) / (8 * S**2)
    call, want = {
        "product": (lambda rtol: scores.exp().matmul(v, rtol=rtol), t.exp() @ exact(v)),
        "logsumexp": (lambda rtol: scores.logsumexp(1, rtol=rtol).exp(), t.exp().sum(1)),
        "softmax": (lambda rtol: scores.softmax(1).matmul(v, rtol=rtol), t.softmax(1) @ exact(v)),
    }[reduction]
    errors = [(exact(call(rtol))[:50] / want - 1).abs().max() for rtol in (0, 1e-2)]
    assert errors[0] < 1e-13 < errors[1] < 1e-2 and pruned[1] < 0.7 * pruned[0]


@pytest.mark.parametrize("shape", SHAPES)
def test_log_sum_exp_and_softmax_with_potentials(shape, dtype, device, pruned):
    x, y = points(shape, M, N, 2, dtype=dtype, device=device)
    g, v = (random(N, seed=seed, dtype=dtype, device=device) for seed in (4, 5))
    g, v = torch.where(g < 0.05, -INF, 20 * (3 * y[:, 1]).sin() + g), v - 0.5
    lazy, t = kf.cols(g) - lazy_sqdist(x, y) * 2048, exact(g) - dense_sqdist(x, y) * 2048
    eps, want = torch.finfo(dtype).eps, t.logsumexp(1)
    rounding = 4 * (t.amax(1).abs() + 42)
    assert ((exact(lazy.logsumexp(1)) - want).abs() <= eps * (16 * (1 + want.abs()) + rounding)).all()
    weighted = lazy.logsumexp(1, weights=kf.cols(v + 0.5))
    assert ((exact(weighted) - (t + (exact(v) + 0.5).log()).logsumexp(1)).abs() <= 16 * eps * rounding).all()
    assert ((exact(lazy.softmax(1) @ v) - t.softmax(1) @ exact(v)).abs() <= 16 * eps * rounding).all()
    assert_skipped(pruned, 3)


@pytest.mark.parametrize("reduction", ["logsumexp", "softmax", "min", "kmin", "kmax"])
def test_derivatives_of_the_other_reductions(reduction, device, pruned):
    x, y = points("even", 900, 1000, 2, device=device, grad=True)
    g = random(1000, device=device, grad=True)
    lazy, t = kf.cols(g) - lazy_sqdist(x, y) * 4096, exact(g) - dense_sqdist(x, y) * 4096
    got, want = {
        "logsumexp": lambda: (lazy.logsumexp(1), t.logsumexp(1)),
        "softmax": lambda: (lazy.softmax(1) @ y, t.softmax(1) @ exact(y)),
        "min": lambda: ((-lazy).min(0), (-t).amin(0)),
        "kmin": lambda: ((-lazy).kmin(4, 1)[0], (-t).topk(4, largest=False).values),
        "kmax": lambda: (lazy.kmax(20, 1)[0], t.topk(20).values),
    }[reduction]()
    assert_same_derivatives(got, want, [x, y, g], 2, 1e-8)
    assert len(pruned) >= 7 and max(pruned) < 0.75


SELECTIONS = {
    "min": lambda d2: d2.reduce(["min", "argmin"], 1),
    "max": lambda d2: d2.reduce(["max", "argmax"], 0),
    "kmin in registers": lambda d2: d2.kmin(5, 1),
    "kmin of a root": lambda d2: d2.sqrt().kmin(5, 0),
    "kmax of a kernel": lambda d2: (-d2).exp().kmax(5, 1),
    "kmin in memory": lambda d2: d2.kmin(40, 1),
    "kmin by sorting": lambda d2: d2.kmin(130, 1),
    "kmin of a plateau": lambda d2: (d2 - 0.01).relu().kmin(5, 1),
    "kmin but for the diagonal": lambda d2: kf.where(kf.row_index(len(d2)) == kf.col_index(d2.shape[1]), INF, d2).kmin(
        3, 1
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", SELECTIONS)
def test_selections_have_the_same_bits(name, shape, dtype, device, pruned):
    d2 = lazy_sqdist(*points(shape, 2 * M, 2 * N, dtype=dtype, device=device))
    assert_same_bits(SELECTIONS[name](d2), unpruned(lambda: SELECTIONS[name](d2)))
    assert_skipped(pruned)


def test_nearest_neighbours_are_those_of_a_stable_sort(device, pruned):
    x, y = (torch.randint(12, (count, 2), generator=torch.Generator().manual_seed(count)).double() for count in (M, N))
    assert_same_bits(
        [each.cpu() for each in lazy_sqdist(x.to(device), y.to(device)).kmin(30, 1)],
        [each[:, :30] for each in dense_sqdist(x, y).sort(stable=True)],
    )
    assert_skipped(pruned)


def test_equal_points_are_not_all_visited(device, pruned):
    x = torch.zeros(5000, 3, device=device)
    assert lazy_sqdist(x, x).kmin(3, 1)[1].tolist() == [[0, 1, 2]] * 5000 and not lazy_sqdist(x, x).argmin(1).any()
    assert_skipped(pruned, 2, 0.2)


@pytest.mark.parametrize("value", SPECIAL)
@pytest.mark.parametrize("where", ["rows", "columns", "weights", "bandwidth"])
def test_special_values_spread_as_without_pruning(where, value, device, pruned):
    x, y = points("even", M, N, 2, device=device, **SINGLE)
    b, s = torch.ones(N, device=device), torch.full((1,), S, device=device)
    spoilt = {"rows": x[:, 0], "columns": y[:, 1], "weights": b, "bandwidth": s}[where]
    spoilt[::700] = SPECIAL[value]
    scores = -lazy_sqdist(x, y) / s**2

    def sums():
        return [
            scores.exp() @ b,
            (scores + kf.cols(b)).logsumexp(1),
            scores.logsumexp(1, weights=kf.cols(b)).isfinite(),
            (scores.softmax(1) @ b).isfinite(),
        ]

    def selections():
        tilted = kf.cols(b) - scores
        return [*tilted.reduce(["min", "argmin"], 1), *tilted.kmin(3, 1), *(-tilted).kmax(20, 1)]

    for got, want in zip(sums(), unpruned(sums), strict=True):
        assert_close(got, want)
    assert_same_bits(selections(), unpruned(selections))
    assert_skipped(pruned, 7, 1.1 if where == "bandwidth" else 0.75)


def test_opposite_infinities_meet_however_far_apart(device, pruned):
    x, y = points("even", M, N, 2, device=device)
    b = torch.ones_like(y[:, 0])
    b[y[:, 0].argmin()], b[y[:, 0].argmax()] = INF, -INF
    assert (((-lazy_sqdist(x, y) * 400).exp() + 1e-300) @ b).isnan().all()
    assert_skipped(pruned)


def test_counts_and_masks(device, pruned):
    x, y = points("even", M, N, 2, device=device)
    labels = torch.arange(N, device=device) % 3
    lazy, dense = (lazy_sqdist(x, y) < S**2) & (kf.cols(labels) != 1), (dense_sqdist(x, y) < S**2) & (labels.cpu() != 1)
    assert_close(lazy.sum(1), dense.sum(1))
    assert_close(lazy.any(0), dense.any(0))
    assert_close((~lazy).all(1), (~dense).all(1))
    assert_close(lazy.long() @ labels, dense.long() @ labels.cpu())
    assert_skipped(pruned, 4)


def test_dot_products_on_a_circle(device, pruned):
    x, y = (torch.cat([(7 * each).cos(), (7 * each).sin()], 1) for each in points("even", M, N, 1, device=device))
    lazy, t = (kf.rows(x) * kf.cols(y)).sum(-1) * 1000, exact(x) @ exact(y).T * 1000
    assert_close(lazy.softmax(1) @ y, t.softmax(1) @ exact(y), 1e-11)
    assert_close(lazy.argmax(1), t.argmax(1))
    assert_skipped(pruned, 2)


def test_other_types_and_several_reductions(device, pruned):
    x, y = points("even", M, N, 2, device=device, **SINGLE)
    b = random(N, dtype=torch.complex64, device=device)
    lazy, dense = kernels("Gaussian", x, y)
    assert_close(lazy @ b, dense.to(torch.complex128) @ exact(b))
    assert_close(lazy.sum(1, acc_dtype="float64", compensated=True), dense.sum(1))
    for got, want in zip(lazy.reduce(["sum", "max"], 1), (dense.sum(1), dense.amax(1)), strict=True):
        assert_close(got, want)
    halves = GAUSS(kf.rows(x.half()).float(), kf.cols(y.half()).float(), S)
    assert_close(halves.sum(0), kernels("Gaussian", x.half(), y.half())[1].sum(0))
    assert_skipped(pruned, 4)


@pytest.mark.parametrize(
    ("m", "n"), [(2, 2), (2, 700), (700, 2), (31, 33), (64, 64), (65, 129), (33, 513), (257, 2049)]
)
def test_sizes_around_those_of_tiles(m, n, device, pruned):
    x, y = points("even", m, n, 1, device=device)
    lazy, dense = kernels("Gaussian", x, y, S / 4)
    assert_within_contract(lazy.sum(1), dense)
    assert_close(lazy_sqdist(x, y).argmin(1), dense_sqdist(x, y).argmin(1))
    assert_skipped(pruned, 2, 0.75 if n > 1000 else 1.1)


@pytest.mark.parametrize(
    "batches", [((3,), (3,), (3,)), ((3,), (), ()), ((), (3,), ()), ((), (), (3,)), ((2, 1), (3,), (2, 3))]
)
def test_batches(batches, device, pruned):
    x, y, b = (
        random(*batch, *shape, seed=seed, device=device, grad=True)
        for seed, (batch, shape) in enumerate(zip(batches, [(601, 2), (703, 2), (703, 1)], strict=True))
    )
    lazy, dense = kernels("Gaussian", x, y, S / 2)
    assert_same_derivatives(lazy @ b, dense @ exact(b), [x, y, b], tolerance=1e-9)
    assert_close(lazy_sqdist(x, y).kmin(3, -1)[1], dense_sqdist(x, y).topk(3, largest=False).indices)
    assert_skipped(pruned, 4)


def test_under_vmap_and_in_forward_mode(device, pruned):
    x, y = points("even", M, N, 2, device=device)
    widths = torch.tensor([S, S / 2], dtype=x.dtype, device=device)

    def slope(s, lazy):
        return torch.func.jvp(lambda s: GAUSS(*both_sides(x, y, lazy), s).sum(1), (s,), (torch.ones_like(s),))[1]

    assert_close(
        torch.vmap(lambda s: slope(s, True))(widths), torch.stack([slope(s, False) for s in exact(widths)]), 1e-9
    )
    assert_skipped(pruned, 2)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_segments(is_sorted, batch, device, pruned):
    """One has no columns, one no rows, and one a single column."""
    a, b = (
        torch.tensor([0, 3, 4, 7, 9]).repeat_interleave(torch.tensor(n))
        for n in ([700, 40, 0, 5, 500], [900, 0, 30, 1, 613])
    )
    a, b = (each if is_sorted else each[random(len(each)).argsort()] for each in (a, b))
    x, y = (random(*batch, len(each), 2, seed=len(each), device=device, grad=True) for each in (a, b))
    pairs, mask = kf.pairs.segments(a.to(device), b.to(device)), a[:, None] == b
    lazy, dense = kernels("Gaussian", x, y, S / 2)
    assert_same_derivatives(lazy.on(pairs).sum(-1), (dense * mask).sum(-1), [x, y], tolerance=1e-9)
    d2 = lazy_sqdist(x.detach(), y.detach()).on(pairs)

    def selections():
        return [*d2.kmin(3, -1), *d2.kmin(20, -2), *d2.reduce(["min", "argmin"], -1)]

    assert_same_bits(selections(), unpruned(selections))
    assert_close((-d2 * 1e4).logsumexp(-1), (-dense_sqdist(x, y) * 1e4).masked_fill(~mask, -INF).logsumexp(-1))
    assert_close((-d2 * 1e4).softmax(-1) @ y, unpruned(lambda: (-d2 * 1e4).softmax(-1) @ y))
    assert len(pruned) == 8 and max(pruned) < 0.75


DISTANCES = [
    sqdist,
    lambda x_i, y_j: (x_i - y_j).abs().sum(-1) ** 2,
    lambda x_i, y_j: (x_i - y_j).abs().amax(-1) ** 2,
    lambda x_i, y_j: sqdist(x_i * 2, y_j * 2) / (2 + x_i[..., 0].cos() + y_j[..., 0].cos() ** 2),
    lambda x_i, y_j: torch.hypot((x_i - y_j)[..., 0], (x_i - y_j)[..., 1]) ** 2,
]
PROFILES = [
    lambda t: (-t).exp(),
    lambda t: (-t * 2).exp2() * (1 + t),
    lambda t: (-t).exp() / (1 + t.log1p()),
    lambda t: (-t).exp().tanh(),
    lambda t: (-t).exp().expm1() * (2 + t.atan()),
    lambda t: torch.nn.functional.softplus(-t),
    lambda t: 1 / t.clamp(max=700).cosh() * (-t).exp(),
    lambda t: torch.minimum((-t).exp(), (-t * 3).exp() * 50),
]
WEIGHTS = {
    "signed": lambda u: u - 0.5,
    "mostly 0": lambda u: (u < 0.1) * u,
    "over 12 decades": lambda u: 10 ** (-12 * u),
}


def test_drawn_formulas_on_drawn_points(device, pruned):
    @settings(max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
    @given(st.data())
    def check(data):
        distance, profile, weights, shape, dtype, width = (
            data.draw(st.sampled_from(list(options)))
            for options in (DISTANCES, PROFILES, WEIGHTS, SHAPES, (torch.float32, torch.float64), (2, 3))
        )
        m, n = (data.draw(st.integers(1000, 2000)) for _ in range(2))
        x, y = points(shape, m, n, width, dtype=dtype, device=device)
        b = WEIGHTS[weights](random(n, seed=m, dtype=dtype, device=device))
        lazy, dense = (distance(*both_sides(x, y, lazy)) * (2 / S) ** 2 for lazy in (True, False))
        pruned.clear()
        assert_within_contract(profile(lazy) @ b, profile(dense) * exact(b))
        scores, k = lazy - profile(lazy) * kf.cols(b), data.draw(st.sampled_from([1, 7, 33]))
        assert_same_bits(scores.kmin(k, 1), scores.kmin(k, 1, prune=False))
        assert_skipped(pruned, 2, 0.95)

    check()
