"""Pair sets beside the pairs that they should hold, found by brute force, and reductions over such a list."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from support import INF, exact, random

import kernfold as kf

M, N = 150, 170


class Case(NamedTuple):
    """`rows` and `cols` are in the order that the set promises, if it promises one."""

    pairs: Any
    rows: np.ndarray
    cols: np.ndarray
    shape: tuple = (M, N)

    @property
    def T(self):  # noqa: N802
        return Case(self.pairs.T, self.cols, self.rows, self.shape[::-1])


def of_mask(pairs, mask):
    return Case(pairs, *np.nonzero(mask), mask.shape)


def _segments(device, labels, sort):
    rng = np.random.default_rng(1)
    # Each side has a label that the other lacks.
    a, b = rng.integers(0, labels, M), rng.integers(1, labels + 1, N)
    a, b = (np.sort(a), np.sort(b)) if sort else (a * 1000 - 5, b * 1000 - 5)
    return of_mask(kf.pairs.segments(torch.tensor(a, device=device), torch.tensor(b, device=device)), a[:, None] == b)


def _blocks(device, col_ranges):
    row_ranges = [[100, 141], [3, 40], [40, 40], [40, 90], [90, 91]]
    keep = np.random.default_rng(2).random((len(row_ranges), len(col_ranges))) < 0.7
    counts = np.zeros((M, N), int)
    for a, b in zip(*np.nonzero(keep), strict=True):
        counts[slice(*row_ranges[a]), slice(*col_ranges[b])] += 1
    pairs = kf.pairs.blocks(*(torch.tensor(each, device=device) for each in (row_ranges, col_ranges, keep)))
    return Case(pairs, *(np.repeat(each, counts[counts > 0]) for each in np.nonzero(counts)))


def band(lo, hi, shape=(M, N)):
    offset = np.arange(shape[1]) - np.arange(shape[0])[:, None]
    return of_mask(
        kf.pairs.band(lo, hi), (offset >= (-INF if lo is None else lo)) & (offset <= (INF if hi is None else hi))
    )


def _edges(device):
    rng = np.random.default_rng(3)
    # With repeats, rows and columns that have no edge, and one of each that has very many.
    i = np.concatenate([rng.integers(0, M - 9, 900), np.full(1100, 7), rng.integers(20, 60, 300)])
    j = np.concatenate([rng.integers(5, N - 1, 900), rng.integers(5, N - 1, 1100), np.full(300, 11)])
    order = rng.permutation(len(i))
    i, j = i[order], j[order]
    return Case(kf.pairs.edges(torch.tensor(i, device=device), torch.tensor(j, device=device)), i, j)


def _within(device):
    x, y = random(M, 3, seed=11), random(N, 3, seed=12)
    pairs = kf.pairs.within(x.to(device), y.to(device), 0.2)
    i, j = (each.numpy(force=True) for each in pairs.indices())
    assert sorted(zip(i, j, strict=True)) == list(zip(*np.nonzero(torch.cdist(x, y).numpy() <= 0.2), strict=True))
    return Case(pairs, i, j)


CASES = {
    "sorted segments": lambda device: _segments(device, 4, sort=True),
    "unsorted segments": lambda device: _segments(device, 3, sort=False),
    "tiny segments": lambda device: _segments(device, 70, sort=False),
    "blocks": lambda device: _blocks(device, [[120, 165], [0, 33], [33, 70], [75, 76], [80, 80], [81, 119]]),
    "overlapping blocks": lambda device: _blocks(device, [[0, 50], [30, 90], [30, 90], [100, 160]]),
    "band": lambda device: band(-9, 80),
    "causal": lambda device: band(None, -3),
    "thin band": lambda device: band(1, 2),
    "edges": _edges,
    "within": _within,
}


class Padded(NamedTuple):
    """The values of each row's pairs, by ascending column, along axis 1."""

    values: torch.Tensor
    columns: torch.Tensor  # -1 past the end of a row

    @staticmethod
    def of(values, case, room=1):
        """From one value for each pair, along axis 0."""
        lists = [[] for _ in range(case.shape[0])]
        for number in np.lexsort((case.cols, case.rows)):
            lists[case.rows[number]].append(number)
        length = max(room, *map(len, lists))
        numbers = torch.tensor([each + [-1] * (length - len(each)) for each in lists])
        columns = torch.tensor([*case.cols, -1])[numbers].reshape(numbers.shape + (1,) * (values.ndim - 1))
        padded = torch.cat([values, values.new_zeros(1, *values.shape[1:])])[numbers]
        return Padded(padded, columns.expand(padded.shape))

    def filled(self, identity):
        return torch.where(self.columns >= 0, self.values, identity)

    @property
    def counts(self):
        return (self.columns >= 0).sum(1)

    def logsumexp(self):
        # A row without pairs takes a harmless way round, so that its gradient is 0 and not NaN.
        is_empty = self.counts == 0
        return torch.where(is_empty, -INF, torch.where(is_empty.unsqueeze(1), 0, self.filled(-INF)).logsumexp(1))

    def softmax(self):
        return torch.where(self.counts.unsqueeze(1) == 0, 0, self.filled(-INF)).softmax(1) * (self.columns >= 0)

    def best(self, k, largest=False):
        order = self.values.detach().argsort(dim=1, descending=largest, stable=True)
        order = order.gather(1, (self.columns.gather(1, order) < 0).int().argsort(dim=1, stable=True))[:, :k]
        return self.filled(-INF if largest else INF).gather(1, order), self.columns.gather(1, order)


def periodic_images(x, y, radius, cell, pbc, reach):
    """Every (i, j, *image) within the radius, out of the images up to `reach` cells away."""
    x, y, cell = (exact(torch.as_tensor(each)).detach().numpy() for each in (x, y, cell))
    found = []
    for image in itertools.product(*(range(-reach, reach + 1) if periodic else [0] for periodic in pbc)):
        distances = np.linalg.norm(x[:, None] - y - np.array(image) @ cell, axis=-1)
        assert abs(distances - radius).min(initial=1) > 1e-9
        assert max(map(abs, image)) < reach or not (distances <= radius).any()
        found += [(i, j, *image) for i, j in np.argwhere(distances <= radius).tolist()]
    return sorted(found)
