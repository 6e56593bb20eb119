"""Indexing along batch and pair axes, and diagonals."""

import re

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


def _random_entry(rng, length):
    def bound():
        return rng.choice([None, *range(-length - 1, length + 2)])

    choices = [slice(None), slice(None), slice(bound(), bound(), rng.choice([1, 2, -1, -2])), rng.random(length) < 0.6]
    if length:
        choices += [int(rng.integers(-length, length)), rng.integers(-length, length, rng.integers(1, 4))]
    return choices[rng.integers(len(choices))]


@pytest.mark.parametrize("programs", [40, pytest.param(1500, marks=pytest.mark.full)])
def test_random_keys(programs):
    """A key either gives what NumPy gives, or is refused for mixing kinds of axes."""
    rng, compared = np.random.default_rng(programs), 0
    x, y = rng.random((2, 1, 4, 2, 3)), rng.random((3, 5, 2, 3))
    i, j = kf.row_index(4)[..., None, None], kf.col_index(5)[..., None, None]
    start = (kf.rows(x, -3) * kf.cols(y, -3) + 10 * i).T.T + 100 * j
    whole = x[:, :, :, None] * y[:, None] + (10 * np.arange(4)[:, None] + 100 * np.arange(5))[..., None, None]
    for _ in range(programs):
        lazy, dense = start, whole
        while isinstance(lazy, kf.LazyArray) and rng.random() < 0.85:
            key = [_random_entry(rng, length) if rng.random() < 0.4 else slice(None) for length in dense.shape]
            key.insert(rng.integers(len(key) + 1), None if rng.random() < 0.3 else ...)
            try:
                lazy = lazy[*key]
            except (IndexError, ValueError) as error:
                assert re.search("two steps|between the pair axes|do not broadcast", str(error))
                continue
            dense = dense[*key]
            compared += 1
        assert_close(stored(lazy), dense)
    assert compared > programs
