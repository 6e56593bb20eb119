"""Every reduction on every kind of pair set, against the same over a brute-force list of its pairs."""

import numpy as np
import pytest
import torch
from pair_cases import CASES, M, N, Padded, band
from support import INF, NAN, assert_close, assert_same_derivatives, clouds, exact, lazy_sqdist, random
from torch import func

import kernfold as kf


@pytest.fixture(params=CASES)
def case(request, pieces, device):
    return CASES[request.param](device)


def _sqdist(x, y, case):
    return ((exact(x)[..., case.rows, :] - exact(y)[..., case.cols, :]) ** 2).sum(-1)


def _finite(tensor):
    return torch.where(tensor.isfinite(), tensor, 0)


def test_values_are_in_the_order_of_the_indices(case, device):
    x, y = clouds(M, N, device=device, grad=True)
    w = random(len(case.rows), device=device, grad=True)
    lazy = lazy_sqdist(x, y).on(case.pairs) * case.pairs.data(w)
    for each, expected in ((lazy, case), (lazy.T, case.T)):
        assert_close(torch.stack(each.indices()), np.stack([expected.rows, expected.cols]))
        assert_close(torch.as_tensor(expected.pairs.indices(each.shape)[1]), expected.cols)
    want = _sqdist(x, y, case) * exact(w)
    assert_same_derivatives(lazy.values(), want, [x, y, w], order=2)
    assert_close(lazy.T.values(), want)
    assert_close((lazy > 0.2).values(), want > 0.2)
    steps = (kf.rows(x) - kf.cols(y)).on(case.pairs).values()
    assert_close(steps, exact(x)[case.rows] - exact(y)[case.cols])


@pytest.mark.parametrize("axis", [0, 1])
def test_sums_and_exponentials(case, axis, device):
    own = case if axis else case.T
    x, y = clouds(M, N, device=device, grad=True)
    v, s = random(own.shape[1], 4, device=device, grad=True), random(device=device, grad=True)
    lazy = (-lazy_sqdist(x, y) / s).on(case.pairs)
    scores, values = Padded.of(-_sqdist(x, y, case) / exact(s), own), Padded.of(exact(v)[own.cols], own).filled(0)
    turned, inputs = lazy if axis else lazy.T, [x, y, v, s]
    assert_same_derivatives(turned.exp() @ v, (scores.filled(-INF).exp()[..., None] * values).sum(1), inputs, order=2)
    assert_same_derivatives(turned.softmax(1) @ v, (scores.softmax()[..., None] * values).sum(1), inputs)
    got = lazy.logsumexp(axis)
    assert_close(got, scores.logsumexp())
    assert_same_derivatives(_finite(got), _finite(scores.logsumexp()), inputs)


@pytest.mark.parametrize("axis", [0, 1])
def test_selections(case, axis, device):
    own = case if axis else case.T
    # On a coarse grid, so that most rows have ties.
    x, y = ((each * 3).round().requires_grad_() for each in clouds(M, N, device=device))
    lazy, padded = lazy_sqdist(x, y).on(case.pairs), Padded.of(_sqdist(x, y, case), own, room=3)
    smallest, where, largest, (values, indices) = lazy.reduce(["min", "argmin", "max", "kmin"], axis, k=3)
    values, indices = (each if axis else each.T for each in (values, indices))
    want, want_indices = padded.best(3)
    assert_close(indices, want_indices)
    assert_close(where, want_indices[:, 0])
    got = torch.column_stack([smallest, largest, values])
    want = torch.column_stack([want[:, 0], padded.best(1, largest=True)[0], want])
    assert_close(got, want)
    assert_same_derivatives(_finite(got), _finite(want), [x, y])


# One of each form, for what does not depend on how a set was built.
@pytest.fixture(params=["unsorted segments", "band", "edges"])
def form(request, pieces, device):
    return CASES[request.param](device)


@pytest.mark.parametrize("k", [5, 40, 200])
@pytest.mark.parametrize("name", ["kmin", "kmax"])
def test_lists_of_every_length_are_padded_after_infinities_and_nan(form, k, name, device):
    w = (random(len(form.rows), dtype=torch.float32, device=device) * 8).floor()
    w[::3], w[::7], w[::11] = INF, -INF, NAN
    got = getattr(form.pairs.data(w).broadcast_to(M, N), name)(k, axis=1)
    for each, want in zip(got, Padded.of(exact(w), form, room=k).best(k, name == "kmax"), strict=True):
        assert_close(each, want)


def test_other_reductions(form, device):
    x, y = clouds(M, N, device=device, grad=True)
    lazy, padded = lazy_sqdist(x, y).on(form.pairs).T, Padded.of(_sqdist(x, y, form), form.T)
    counts, total = padded.counts, padded.filled(0).sum(1)
    assert_close(lazy.mean(1), total / counts)
    assert_same_derivatives(_finite(lazy.mean(1)), total / counts.clamp(min=1), [x, y], order=2)
    assert_close(lazy.mean(1, keepdims=True), (total / counts)[:, None])
    assert_close(lazy.mean(), total.sum() / counts.sum())
    assert_same_derivatives((1 + lazy / 99).prod(1), (1 + padded.filled(0) / 99).prod(1), [x, y])
    assert_close((1 + 1j * lazy / 99).prod(1), (1 + 1j * padded.filled(0) / 99).prod(1))
    assert_close((lazy < 0.1).any(1), padded.filled(1).lt(0.1).any(1))
    assert_close((lazy > 0.1).all(1), padded.filled(1).gt(0.1).all(1))
    assert_close(lazy.norm(INF, 1), padded.filled(0).amax(1))
    squares = torch.where(padded.columns >= 0, padded.values - (total / counts)[:, None], 0) ** 2
    assert_close(torch.var(lazy, 1), squares.sum(1) / (counts - 1).clamp(min=0))
    weights = Padded.of(exact(x)[form.rows, 0], form.T).filled(0)
    want = (weights * padded.values.exp()).sum(1).log()
    assert_close(lazy_sqdist(y, x).logsumexp(1, weights=kf.cols(x[:, 0]).on(form.pairs.T)), want)
    assert_same_derivatives((lazy.softmax(1) ** 2).sum(1), (padded.softmax() ** 2).sum(1), [x, y])


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.uint8, torch.int64, torch.float16])
def test_a_row_without_pairs_has_the_identity_of_its_dtype(dtype, device):
    lazy = kf.cols(torch.ones(3, dtype=dtype, device=device)).on(kf.pairs.edges([1], [2], shape=(2, 3)))
    info = None if dtype == torch.bool or dtype.is_floating_point else torch.iinfo(dtype)
    lowest, highest = (info.min, info.max) if info else (False, True) if dtype == torch.bool else (-INF, INF)
    assert (lazy.min(1).tolist(), lazy.max(1).tolist()) == ([highest, 1], [lowest, 1])
    assert lazy.argmin(1).tolist() == lazy.argmax(1).tolist() == [-1, 2]
    assert [each.tolist() for each in lazy.kmin(2, 1)] == [[[highest] * 2, [1, highest]], [[-1, -1], [2, -1]]]


def test_both_axes_at_once(form, device):
    x, y = clouds(M, N, device=device, grad=True)
    lazy, want = lazy_sqdist(x, y).on(form.pairs), _sqdist(x, y, form)
    flat = torch.tensor(form.rows * N + form.cols)
    assert_same_derivatives(
        torch.stack([lazy.sum(), lazy.max(), lazy.logsumexp()]),
        torch.stack([want.sum(), want.amax(), want.logsumexp(0)]),
        [x, y],
    )
    assert lazy.argmin().item() == flat[want.argmin()]
    values, indices = lazy.kmin(6)
    assert_same_derivatives(values, want.sort().values[:6], [x, y])
    assert_close(indices, flat[want.argsort()[:6]])


def test_padding_loses_to_every_pair_over_both_axes(device):
    pairs = kf.pairs.edges([3, 2, 3], [1, 0, 0], shape=(4, 2))
    lazy = pairs.data(torch.tensor([NAN, INF, 5.0], device=device))
    values, indices = lazy.kmin(5)
    assert_close(values, [5, INF, NAN, INF, INF])
    assert indices.tolist() == [6, 4, 7, -1, -1]
    assert kf.where(lazy == lazy, -INF, -INF).argmax().item() == 4
    assert kf.rows(torch.ones(4, device=device)).on(kf.pairs.edges([], [], shape=(4, 2))).argmin().item() == -1


def test_nan_outside_the_set_reaches_nothing(case, device):
    mask = torch.zeros(M, N, dtype=torch.bool)
    mask[case.rows, case.cols] = True
    x, y = clouds(M, N, device=device, grad=True)
    poison = torch.where(mask, 0.0, NAN).to(device)
    clean, poisoned = lazy_sqdist(x, y).on(case.pairs), lazy_sqdist(x, y).on(case.pairs) * (1 + poison)
    for axis in (0, 1):
        got, want = (torch.stack(each.reduce(["sum", "logsumexp", "max"], axis)) for each in (poisoned, clean))
        assert_close(got, want)
    assert_same_derivatives(poisoned.sum(1), Padded.of(_sqdist(x, y, case), case).filled(0).sum(1), [x, y])


def test_a_matrix_operand_gets_its_gradient_and_dense_spreads_the_values(form, device):
    W, x = random(2, M, N, device=device, grad=True), random(M, device=device, grad=True)
    counts = torch.zeros(M, N, dtype=torch.float64)
    np.add.at(counts.numpy(), (form.rows, form.cols), 1)
    lazy, want = (kf.rows(x) * W).sin().on(form.pairs), (exact(x)[:, None] * exact(W)).sin() * counts
    assert_same_derivatives(lazy.sum(1), want.sum(1), [W, x], order=2)
    assert_same_derivatives((lazy.T * W.mT).sum(1), (want * exact(W)).sum(2), [W, x])
    assert_same_derivatives(lazy.dense(), want, [W, x])
    assert_close((lazy > 0.3).T.dense(), ((want / counts.clamp(min=1)) > 0.3).mT)


def test_batch_axes(case, device):
    x, y = random(2, 1, M, 3, seed=1, device=device, grad=True), random(3, N, 3, seed=2, device=device, grad=True)
    w = random(2, 1, len(case.rows), device=device, grad=True)
    lazy, want = lazy_sqdist(x, y) * case.pairs.data(w, axis=-1), _sqdist(x, y, case) * exact(w)
    padded = Padded.of(want.movedim(-1, 0), case, room=20)
    assert_same_derivatives(lazy.sum(-1), padded.filled(0).sum(1).movedim(0, -1), [x, y, w])
    assert_close(lazy.values(), want)
    assert_close(lazy[1, ::2].values(), want[1, ::2])
    assert_close(lazy.kmin(20, -1)[1], padded.best(20)[1].movedim((0, 1), (-2, -1)))


@pytest.mark.parametrize("width", [2, 8, 64, 70, 128])
def test_wide_messages(form, width, dtype, device):
    x, y = clouds(M, N, width, dtype=dtype, device=device, grad=True)
    # A view that starts off the alignment of a vector load.
    h = random(N * width + 1, dtype=dtype, device=device, grad=True)
    weights = (-_sqdist(x, y, form) / width).exp()
    want = Padded.of(weights[:, None] * exact(h)[1:].reshape(N, width)[form.cols], form).filled(0).sum(1)
    got = (-lazy_sqdist(x, y) / width).exp().on(form.pairs) @ h[1:].reshape(N, width)
    assert_same_derivatives(got, want, [x, y, h])


def test_narrow_storage_and_indices_in_the_formula(form, device):
    x, labels = random(N, 4, device=device).half(), torch.arange(N, device=device, dtype=torch.uint8)
    lazy = (kf.cols(x).sum(-1) * (kf.cols(labels) > 9)).float() + (kf.row_index(M) - 2 * kf.col_index(N))
    want = exact(x).sum(1).half()[form.cols].double() * torch.tensor(form.cols > 9) + torch.tensor(
        form.rows - 2 * form.cols
    )
    assert_close(lazy.on(form.pairs).values(), want, 2e-3)


def test_transforms_nest(form, device):
    x, y = clouds(M, N, 2, device=device)
    w = random(len(form.rows), device=device)

    def lazy(s):
        scores = lazy_sqdist(x * s[0], y) * form.pairs.data(w * s[1])
        return _finite(scores.logsumexp(1)).sum() + (_finite(scores.min(0)) ** 2).sum() + scores.values().sin().sum()

    def dense(s):
        scores = _sqdist(exact(x) * s[0], y, form) * exact(w) * s[1]
        smallest = Padded.of(scores, form.T).best(1)[0]
        return _finite(Padded.of(scores, form).logsumexp()).sum() + (_finite(smallest) ** 2).sum() + scores.sin().sum()

    s = random(2, 2) + 0.5
    want = torch.stack([torch.autograd.functional.hessian(dense, each) for each in s])
    assert_close(func.vmap(func.hessian(lazy))(s.to(device)), want, 1e-9)
    assert_close(func.jacfwd(func.jacfwd(lazy))(s[0].to(device)), want[0], 1e-9)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (1, 1), (1, 300), (300, 1), (129, 64), (64, 257)])
@pytest.mark.parametrize("ends", [(None, None), (0, None), (-40, 40), (-(10**30), -100), (60, 10**30), (0, 0)])
def test_bands_at_the_edges(shape, ends, pieces, device):
    case, (x, y) = band(*ends, shape), clouds(*shape, device=device)
    lazy, want = lazy_sqdist(x, y).on(case.pairs), _sqdist(x, y, case)
    assert_close(lazy.values(), want)
    for axis, indices in enumerate((case.cols, case.rows)):
        assert_close(lazy.sum(axis), want.new_zeros(shape[1 - axis]).index_add(0, torch.tensor(indices), want))
