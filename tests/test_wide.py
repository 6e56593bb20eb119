"""Values of more than 64 components, which run in loops."""

import numpy as np
import pytest
import torch
from support import (
    NAN,
    as_numpy,
    assert_close,
    assert_same_derivatives,
    clouds,
    dense_sqdist,
    exact,
    lazy_sqdist,
    random,
)

import kernfold as kf

WIDTH = 70


def _code_size(launches):
    return max(len(launch.source()) for launch in launches)


@pytest.mark.parametrize(("width", "columns"), [(5000, 1), (3, 1000), (130, 130)])
def test_many_features_and_many_columns(width, columns, device, dtype, launches):
    options = {"dtype": dtype, "device": device, "grad": True}
    (x, y), b = clouds(21, 75, width, **options), random(75, columns, **options)
    got, want = (-lazy_sqdist(x, y) / width).exp() @ b, (-dense_sqdist(x, y) / width).exp() @ exact(b)
    assert_same_derivatives(got, want, [x, y, b], order=2 if dtype == torch.float64 else 1)
    assert _code_size(launches) < 1_000_000


def test_the_code_does_not_grow_with_the_width(device):
    def size(width):
        x, y = clouds(5, 6, width, device=device)
        return kf.explain(lazy_sqdist(x, y), times=y, source=True).count("\n")

    assert size(200) == size(10_000)


@pytest.mark.parametrize(("left", "right"), [((3, 2), (3, 5)), ((20, 8), (3, 64))], ids=["wide", "very wide"])
def test_a_large_contraction(left, right, device, dtype, launches):
    options = {"dtype": dtype, "device": device, "grad": True}
    a, b = random(3, *left, 27, seed=1, **options), random(5, 27, *right, seed=2, **options)
    got = kf.einsum("...abk,...kcd->...abcd", kf.rows(a, axis=0), kf.cols(b, axis=0)).sin().sum(1)
    want = torch.einsum("iabk,jkcd->ijabcd", exact(a), exact(b)).sin().sum(1)
    assert_same_derivatives(got, want, [a, b], tolerance=1e-3 if dtype == torch.float32 else None)
    assert _code_size(launches) < 1_000_000


@pytest.mark.parametrize(("m", "n", "split"), [(37, 45, False), (2, 20_011, True)])
def test_every_reduction_of_a_wide_value(m, n, split, device, launches):
    x, y = ((16 * points).round() / 16 for points in clouds(m, n, WIDTH, dtype=torch.float32, device=device))
    y[n // 2, 3] = NAN
    lazy, dense = kf.rows(x) - kf.cols(y), exact(x)[:, None] - exact(y)
    assert_close(lazy.sum(1), dense.sum(1))
    assert_close(lazy.logsumexp(1), dense.logsumexp(1))
    assert_close(lazy.logsumexp(1, weights=kf.cols(y)), (exact(y) * dense.exp()).sum(1).log())
    assert_close((1 + lazy / 1024).prod(1), (1 + dense / 1024).prod(1))
    assert_close(lazy.max(1), dense.amax(1))
    assert_close(lazy.argmin(1), np.argmin(as_numpy(dense), 1))
    assert_close((lazy > 0.9).any(1), (dense > 0.9).any(1))
    for k in (2, 20, min(n, 130)):
        want = dense.sort(dim=1, stable=True)
        for got, expected in zip(lazy.kmin(k, 1), want, strict=True):
            assert_close(got, expected[:, :k])
    assert [launch.plan.schedule.split for launch in launches[:7]] == [split] * 7
    assert_close(lazy.dense(), dense)


def test_wide_values_in_batches_and_narrow_types(device):
    x, y = random(2, 1, 5, WIDTH, device=device).half(), (100 * random(3, 9, WIDTH, device=device)).to(torch.int8)
    got = (kf.rows(x).astype(torch.float32) * kf.cols(y) * kf.cols(y > 50)).sum(-1).sum(-1)
    assert_close(got, (exact(x) @ exact(y * (y > 50)).mT).sum(-1))


def test_a_long_trailing_sum_keeps_its_digits(device):
    x, y = clouds(3, 2, 1_000_003, dtype=torch.float32, device=device)
    assert_close((kf.rows(x) * kf.cols(y)).sum(-1).dense(), exact(x) @ exact(y).T, 2e-7)


def test_a_wide_parameter_may_give_a_common_factor(device):
    (x, y), w = clouds(9, 40, device=device), random(WIDTH, device=device, grad=True)
    scale = kf.rows(w[None]).sum(-1)
    got, want = (-lazy_sqdist(x, y) / scale).exp(), (-dense_sqdist(x, y) / exact(w).sum()).exp()
    assert_same_derivatives(got.sum(1), want.sum(1), [w])


def test_every_pass_rounds_a_wide_score_alike(device):
    """At this temperature one unit in the last place of a score changes its weight by orders of magnitude."""
    x, y = clouds(40, 50, WIDTH, dtype=torch.float32, device=device)
    shift = random(50, 1, dtype=torch.float32, device=device, grad=True)
    moved = (kf.rows(x.requires_grad_()) * 1.1 - kf.cols(y)).sin() * 3 + kf.cols(y)
    (1e9 * (moved * moved.cos()).sum(-1) + kf.cols(shift)[..., 0]).logsumexp(1).sum().backward()
    assert_close(shift.grad.sum(), torch.tensor(40.0))


def test_each_thread_has_its_own_tables():
    x, y = clouds(600, 700, 200)
    before = kf.get_num_threads()
    try:
        kf.set_num_threads(4)
        assert "4 threads" in kf.explain(lazy_sqdist(x, y), times=y)
        assert_close(lazy_sqdist(x, y) @ y, torch.cdist(x, y) ** 2 @ y)
    finally:
        kf.set_num_threads(before)


def test_gpu_blocks_take_several_tasks_when_scratch_memory_is_short(gpu, monkeypatch, launches):
    monkeypatch.setattr("kernfold.runtime.cuda_launch.gpu_workers", lambda *_: 3)
    x, y = clouds(600, 700, 200, device=gpu)
    assert_close(lazy_sqdist(x, y) @ y, dense_sqdist(x, y) @ exact(y))
    assert launches[0].plan.tasks > 6


def test_a_formula_too_long_to_compile_is_refused(monkeypatch):
    monkeypatch.setattr("kernfold._limits.MOST_OPERATIONS", 1000)
    lazy = kf.rows(np.ones((2, 61)))
    for _ in range(20):
        lazy = lazy.sin()
    with pytest.raises(ValueError, match="over 1,000 operations"):
        lazy.sum(1)
