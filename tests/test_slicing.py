"""Indexing along batch and pair axes, and diagonals."""

import numpy as np
import pytest
import torch
from support import assert_close, assert_same_derivatives, exact, lazy_sqdist, random, stored

import kernfold as kf

KEYS = [
    np.s_[:, :, 1:5, 2:],
    np.s_[..., ::2, ::-1],
    np.s_[..., 5:0:-2, -1::-3],
    np.s_[..., 3:4, :],
    np.s_[..., 4:2, :],
    np.s_[..., 2, :],
    np.s_[..., -1],
    np.s_[1, 2, 3, 4],
    np.s_[..., 2, None, 1:],
    np.s_[..., [4, 0, 0, -1], :],
    np.s_[..., np.arange(7) % 3 == 1],
    np.s_[..., 1, [[0, 6], [2, 2]]],
    np.s_[..., [0, 5, 5], [1, 6, 2]],
    np.s_[..., *np.ix_([3, 1], [0, 2, 6])],
    np.s_[..., np.eye(6, 7, 1, dtype=bool)],
    np.s_[1],
    np.s_[None, :, None, ::-1],
    np.s_[:, [2, 0, 2, 1], :, 1:3],
    np.s_[[1, 0, 1], [0, 2, 2]],
    np.s_[:, 3:],
    np.s_[0, 1, [1, 2]],
]


def _formula(x, y, w, i, j, softmax):
    """Every kind of leaf, transposed terms, and a softmax along each axis."""
    d2 = ((x - y) ** 2).sum(-1)
    turned = (y * x).sum(-1).mT * j.mT
    return d2 * w + turned.mT + (i - 2 * j) + softmax(d2, -1) + softmax(turned, -1).mT


def _both(xp, device="cpu"):
    x, y, w = (
        random(*shape, seed=seed, device=device, grad=xp is torch)
        for seed, shape in enumerate([(2, 1, 6, 2), (3, 7, 2), (2, 3, 6, 7)])
    )
    i, j = torch.arange(6)[:, None], torch.arange(7)[None]
    dense = _formula(exact(x)[..., None, :], exact(y)[:, None], exact(w), i, j, torch.softmax)
    inputs = [x, y, w] if xp is torch else [each.numpy() for each in (x, y, w)]
    lazy = _formula(kf.rows(inputs[0]), kf.cols(inputs[1]), inputs[2], kf.row_index(6), kf.col_index(7), kf.softmax)
    return lazy, dense, inputs


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_keys(key, device):
    for lazy, dense, _ in (_both(np), _both(torch, device)):
        want = dense.detach().numpy()[key]
        assert lazy[key].shape == want.shape
        assert_close(stored(lazy[key]), want)


def test_keys_compose(device):
    lazy, dense, _ = _both(torch, device)
    programs = [
        lambda a: a[..., ::-1, 1:].mT[:, 1:, [0, 3, 2], 1::2][..., ::-1, :][1],
        lambda a: a[..., [5, 1, 2], :][..., 1:, :] + a[0, :, 4:5, ::-1],
        lambda a: a[..., 1:, :] - a[..., :-1, :],
        lambda a: a[..., 2:3, :][..., [0, 0, 0], :],
        lambda a: a.swapaxes(0, 1).reshape(6, 6, 7)[1::2][None][:, [1, 0]],
    ]
    for program in programs:
        assert_close(program(lazy).sum(-1), program(dense.detach().numpy()).sum(-1))


def test_slices_have_derivatives(device):
    lazy, dense, inputs = _both(torch, device)
    cols = torch.tensor([6, 1, 1], device=device)
    got, want = lazy[1, :, 1::2][..., cols].flip(-2).sum(-1), dense[1, :, 1::2][..., cols.cpu()].flip(-2).sum(-1)
    assert_same_derivatives(got, want, inputs)
    assert_same_derivatives(lazy.diagonal(2), dense.diagonal(2, -2, -1), inputs)


@pytest.mark.parametrize("offset", [0, 1, -2, 6, 7, -9])
def test_diagonals(offset, device):
    lazy, dense, _ = _both(np)
    lazy, dense = (xp.stack([a, a * a], -1) for xp, a in ((kf, lazy), (np, dense.numpy())))
    assert_close(lazy.diagonal(offset, device=device), dense.diagonal(offset, 2, 3))
    assert_close(np.diagonal(lazy, offset, 3, 2), np.diagonal(dense, offset, 3, 2))
    assert_close(lazy[..., 0].trace(offset), np.linalg.trace(dense[..., 0], offset=offset))


def test_a_diagonal_and_a_slice_visit_only_their_pairs(launches):
    x = np.random.default_rng(0).random((10**6, 2))
    d2 = lazy_sqdist(x, x[::-1])
    assert_close(d2.diagonal(), ((x - x[::-1]) ** 2).sum(-1))
    assert_close(d2[:3, -4:].sum(1), ((x[:3, None] - x[:4]) ** 2).sum((1, 2)))
    assert [launch.extent.rows * launch.extent.cols for launch in launches] == [10**6, 12]
    far = (kf.row_index(2**40) - kf.col_index(2**40))[-2:, 5:8]
    assert_close(far.dense(), 2**40 + np.arange(-2, 0)[:, None] - np.arange(5, 8))


def test_rows_of_a_softmax_still_multiply_in_one_pass(launches):
    x, y = random(6, 2), random(7, 2, seed=1)
    assert_close(lazy_sqdist(x, y).softmax(1)[1:4] @ y, torch.cdist(x, y).square().softmax(1)[1:4] @ y)
    assert len(launches) == 1


def test_a_slice_holds_its_arrays_by_reference():
    x = np.zeros(4)
    part = kf.rows(x)[[3, 1]]
    x += np.arange(4)
    assert_close(part.sum(1), [3, 1])
