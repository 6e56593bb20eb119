"""Reductions over each kind of pair set, beside a dense matrix that counts the pairs."""

import itertools

import numpy as np
import pytest

import kernfold as kf

from .dense import assert_close, clouds, dense_sqdist, lazy_sqdist, logsumexp, random

M, N = 70, 90


def _segments(labels, order=np.asarray):
    a, b = (order(np.random.default_rng(count).integers(0, labels, count)) for count in (M, N))
    return kf.pairs.segments(a, b), a[:, None] == b


def _blocks():
    mask = np.zeros((M, N), bool)
    mask[3:40, :33] = mask[40:69, 50:] = mask[40:69, :33] = True
    return kf.pairs.blocks([[3, 40], [40, 69]], [[0, 33], [50, N]], [[True, False], [True, True]]), mask


def _band():
    offset = np.arange(N) - np.arange(M)[:, None]
    return kf.pairs.band(-9, 30), (offset >= -9) & (offset <= 30)


def _edges():
    mask = random(M, N) < 0.1
    mask[7], mask[8] = True, False
    return kf.pairs.edges(*np.random.default_rng(0).permutation(np.argwhere(mask)).T), mask


SETS = {
    "sorted segments": lambda: _segments(2, np.sort),
    "tiny segments": lambda: _segments(40),
    "blocks": _blocks,
    "band": _band,
    "edges": _edges,
    "within": lambda: (kf.pairs.within(*clouds(M, N), 0.3), dense_sqdist(*clouds(M, N)) <= 0.09),
}
every_set = pytest.mark.parametrize("name", SETS)


@every_set
def test_sums_along_both_axes(name, precision):
    (pairs, mask), (x, y) = SETS[name](), clouds(M, N, dtype=precision)
    lazy, dense = (-lazy_sqdist(x, y)).exp().on(pairs), np.exp(-dense_sqdist(x, y)) * mask
    assert_close(lazy @ y, dense @ y)
    assert_close(lazy.sum(0), dense.sum(0))


@every_set
def test_log_sum_exp_and_selections(name, precision):
    (pairs, mask), (x, y) = SETS[name](), clouds(M, N, dtype=precision)
    lazy, dense = lazy_sqdist(x, y).on(pairs), np.where(mask, dense_sqdist(x, y), np.inf)
    assert_close((-lazy).logsumexp(1), logsumexp(-dense, 1))
    (values, indices), best = lazy.kmin(4, 1), np.sort(dense)[:, :4]
    assert_close(values, best)
    assert_close(indices, np.where(np.isinf(best), -1, np.argsort(dense)[:, :4]))


@every_set
def test_values_and_wide_messages(name):
    (pairs, mask), (x, y), h = SETS[name](), clouds(M, N), random(N, 64, dtype=np.float32)
    lazy = lazy_sqdist(x, y).on(pairs)
    i, j = lazy.indices()
    assert i.dtype == j.dtype == np.int64 and sorted(zip(i, j, strict=True)) == list(map(tuple, np.argwhere(mask)))
    assert_close(lazy.values(), dense_sqdist(x, y)[i, j])
    assert_close(kf.cols(h).broadcast_to(M, N, 64).on(pairs).sum(1), mask @ h.astype(np.float64))


def test_clusters_whose_cells_are_beyond_32_bits():
    x = random(60, 3) + 1e10 * np.repeat([-1, 0, 1], 20)[:, None]
    i, j = kf.pairs.within(x, x, 0.4).indices()
    assert sorted(zip(i, j, strict=True)) == list(map(tuple, np.argwhere(dense_sqdist(x, x) <= 0.16)))


def test_periodic_images():
    cell = np.array([[1, 0, 0], [0.2, 1, 0], [0, 0.1, 1]])
    x, images = random(40, 3) @ cell, np.array(list(itertools.product(range(-2, 3), repeat=3))) @ cell
    pairs = kf.pairs.within(x, x, 0.7, cell)
    got = (-((kf.rows(x) - (kf.cols(x) + pairs.shift())) ** 2).sum(-1)).exp().sum(1)
    d2 = dense_sqdist(x, (x + images[:, None]).reshape(-1, 3))
    assert_close(got, (np.exp(-d2) * (d2 <= 0.49)).sum(1))


def test_angles_between_neighbours():
    x = random(50, 3)
    around = kf.pairs.neighbourhoods(x, 0.4, angle_radius=0.4)
    d = around.vectors()
    got = (kf.cols(d) * around.angles.data(d)).sum(-1).sum(1)
    offsets = (x - x[:, None]) * (dense_sqdist(x, x) <= 0.16)[..., None]
    assert_close(got, ((offsets.sum(1) ** 2).sum(-1) - (offsets**2).sum((1, 2))) / 2)
