"""Each entry of a sum is within 16 eps * sum(|term| * (1 + c)) of the truth; c is |t| for exp(t)."""

import math

import pytest
import torch
from support import clouds, dense_sqdist, exact, lazy_sqdist, random

import kernfold as kf

EPS = torch.finfo(torch.float32).eps
SINGLE = {"dtype": torch.float32}


def assert_within_contract(got, terms, amplification, axis=1):
    allowed = 16 * EPS * (terms.abs() * (1 + amplification)).sum(axis)
    assert ((exact(got) - terms.sum(axis)).abs() <= allowed).all()


def _hard_clouds(kind, device):
    x, y = clouds(150, 3000)
    if kind == "far from the origin":
        x, y = x + 1e4, y + 1e4
    elif kind == "near-duplicates":
        y = x.repeat(20, 1) + 1e-6 * y
    return x.to(device, **SINGLE), y.to(device, **SINGLE)


@pytest.mark.parametrize("kind", ["uniform", "far from the origin", "near-duplicates"])
@pytest.mark.parametrize("bandwidth", [0.5, 0.03125])
def test_gaussian_product_and_its_gradients(kind, bandwidth, device):
    x, y = (points.requires_grad_() for points in _hard_clouds(kind, device))
    b = (random(3000, device=device, **SINGLE) - 0.5).requires_grad_()
    upstream = random(150, seed=7, device=device, **SINGLE) - 0.5
    got = (-lazy_sqdist(x, y) / (2 * bandwidth**2)).exp() @ b
    got.backward(upstream)

    t = -dense_sqdist(x, y) / (2 * bandwidth**2)
    assert_within_contract(got, t.exp() * exact(b), t.abs())
    weighted = t.exp() * exact(upstream)[:, None]
    pull = (weighted * exact(b))[..., None] * (exact(y) - exact(x)[:, None]) / bandwidth**2
    assert_within_contract(x.grad, pull, t.abs()[..., None])
    # A column whose every term is subnormal may come out as 0.
    kept = t.amax(0) > -60
    assert_within_contract(b.grad[kept], weighted[:, kept], t.abs()[:, kept], axis=0)
    assert_within_contract(y.grad[kept], -pull[:, kept], t.abs()[:, kept, None], axis=0)


@pytest.mark.parametrize("kind", ["uniform", "far from the origin", "near-duplicates"])
@pytest.mark.parametrize("temperature", [1.0, 1e-3])
def test_log_sum_exp_and_softmax(kind, temperature, device):
    x, y = _hard_clouds(kind, device)
    v = random(3000, device=device, **SINGLE) - 0.5
    lazy, t = -lazy_sqdist(x, y) / temperature, -dense_sqdist(x, y) / temperature
    want = t.logsumexp(1)
    assert ((exact(lazy.logsumexp(1)) - want).abs() <= EPS * (16 * (1 + want.abs()) + 4 * t.amax(1).abs())).all()
    assert_within_contract(lazy.softmax(1) @ v, t.softmax(1) * exact(v), t.abs())


@pytest.mark.parametrize("rows", [2, 600])
@pytest.mark.parametrize("kind", ["equal", "random", "one large"])
def test_ten_million_terms(kind, rows, device):
    n = 10**7
    terms = {"equal": torch.full((n,), 0.1), "random": random(n, **SINGLE), "one large": torch.full((n,), 5e-8)}[kind]
    terms[0] = 1
    got = (kf.rows(torch.ones(rows, device=device)) * kf.cols(terms.to(device))).sum(axis=1)
    assert (exact(got) / exact(terms).sum() - 1).abs().max() <= 16 * EPS


def test_ten_million_terms_in_float64(device):
    terms = torch.full((10**7,), 0.1, dtype=torch.float64, device=device)
    got = (kf.rows(terms[:2] * 10) * kf.cols(terms)).sum(axis=1)
    assert (exact(got) / math.fsum([0.1] * 10**7) - 1).abs().max() <= 16 * torch.finfo(torch.float64).eps


def test_log_sum_exp_of_twenty_million_terms(device):
    got = (kf.rows(torch.zeros(2, device=device)) + kf.cols(torch.zeros(2 * 10**7, device=device))).logsumexp(1)
    assert (exact(got) - math.log(2e7)).abs().max() <= 16 * EPS * (1 + math.log(2e7))


def test_an_index_that_float32_cannot_hold(device):
    y = torch.ones(2**24 + 3, device=device)
    y[2**24 + 1] = 0
    scores = kf.rows(y[:2]) + kf.cols(y)
    assert scores.argmin(1).tolist() == [2**24 + 1] * 2
    assert scores.kmin(2, 1)[1].tolist() == [[2**24 + 1, 0]] * 2


@pytest.mark.full
def test_indices_and_offsets_beyond_32_bits(device):
    n = 2**31 + 100
    flags = torch.zeros(n, dtype=torch.bool, device=device)
    flags[n - 7] = True
    scores = kf.rows(torch.ones(2, device=device)) * kf.cols(flags)
    assert scores.argmax(1).tolist() == [n - 7] * 2
    assert (-scores).kmin(2, 1)[1].tolist() == [[n - 7, 0]] * 2
    assert scores.sum(1).tolist() == [1, 1]


@pytest.mark.parametrize("rows", [1, 70])
def test_a_compensated_sum_keeps_what_a_block_rounds_away(rows, device, dtype):
    large = 2 / torch.finfo(dtype).eps
    terms = torch.tensor([large] + [1] * 127, dtype=dtype, device=device, requires_grad=True)
    lazy = kf.rows(terms.new_ones(rows)) * kf.cols(terms)
    assert lazy.sum(1).max() < large + 126
    assert kf.explain(lazy, 1, compensated=True, source=True) != kf.explain(lazy, 1, source=True)
    with pytest.raises(TypeError, match="means nothing to a matrix product"):
        kf.explain(lazy, times=terms, compensated=True)
    total = lazy.sum(1, compensated=True)
    assert (total - large - 127).abs().max() == 1
    assert lazy.mean(1, compensated=True).equal(total / 128)
    assert torch.autograd.grad(total.sum(), terms)[0].tolist() == [rows] * len(terms)


@pytest.mark.parametrize("options", [{}, {"compensated": True}, {"acc_dtype": "float64"}], ids=str)
def test_gradients_are_summed_as_the_result_is(options, device):
    terms = torch.tensor([2.0**24] + [1.0] * 20, device=device)
    column, parameter = (torch.ones(shape, device=device, requires_grad=True) for shape in ((2,), ()))
    total = (kf.rows(terms) * kf.cols(column) * parameter).sum(1, **options)
    gradients = torch.autograd.grad(total.sum(), (column, parameter))
    assert [each.dtype for each in gradients] == [torch.float32] * 2
    assert (gradients[0] - 2**24).tolist() == [20 if options else 0] * 2
